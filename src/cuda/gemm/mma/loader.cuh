// Copies a batch's steps into the ring of stages, some steps ahead of their use.
//
// With four-bit weights the kernel is bound by issuing instructions, so addresses are worked out
// once for each task and a step has no branch: whatever lies past an edge is copied as zeros, which
// every codec decodes to zeros.
#pragma once

#include "cuda/gemm/mma/tasks.cuh"
#include "cuda/runtime/launch.cuh"

namespace moefuse::cuda::mma {

template <typename Policy, int kGroups>
class Loader {
 public:
  __device__ __forceinline__ Loader(const Gemm& gemm, const Geometry& geometry,
                                    const TaskTable<kGroups>& table, const WarpRole& role,
                                    std::uint32_t ring, unsigned batch)
      : gemm_(gemm),
        geometry_(geometry),
        table_(table),
        role_(role),
        offsets_(geometry, role, gemm.tiles.tile_tokens),
        ring_(ring),
        waiting_(batch) {
    start_task();
  }

  __device__ __forceinline__ void load_weights() const {
    const std::uint32_t to = ring_ + stage_ + offsets_.weights;
    if constexpr (Packed<Policy>) {
      constexpr int kChunks = kStepBytes<Policy> / 128;
      const int bytes = kChunks * chunk_bytes<Policy>(gemm_.weights.layout);
#pragma unroll
      for (int i = 0; i < kChunks * (Policy::kCodeBytes + 512); i += 512) {
        if (i < kChunks * Policy::kCodeBytes || i + 16 * lane() < bytes) {
          copy_weights_async(unsplittable(to + 16 * lane()) + i, weights_[0] + i,
                             i < weight_bytes_left_, cache_policy_);
        }
      }
    } else {
#pragma unroll
      for (int row = 0; row < 2 * kStripRows; row += 4) {
        const int half = row / kStripRows;
        const int stride = static_cast<int>(gemm_.weights.row_stride[half]);
        copy_weights_async(
            unsplittable(to + swizzled(row % 8 + lane() / 8, lane() % 8, 128)) + row / 8 * 1024,
            weights_[half] + row % kStripRows * stride, weight_bytes_left_ > 0, cache_policy_);
      }
      if (BlockScaled<Policy> && lane() < 2) {
        copy_word_async(ring_ + stage_ + offsets_.strip_scales + 4 * lane(),
                        strip_scales_ + depth_ / kStepBytes<Policy>,
                        depth_ - 16 * lane() < gemm_.input.row_bytes);
      }
    }
  }

  // The warps that have the same turn copy their slice of the input together.
  __device__ __forceinline__ void load_input() const {
    if (first_row() < rows_) load_row(first_row(), first_source_);
    const int stride = role_.block_units * (32 / kPieces);
    if (stride >= rows_) return;
#pragma unroll 1
    for (int row = first_row() + stride; row < rows_; row += stride) {
      load_row(row, table_.sources[entry_][row]);
    }
  }

  __device__ __forceinline__ void advance() {
    stage_ += geometry_.stage_bytes;
    if (stage_ == geometry_.ring_bytes) stage_ = 0;
    depth_ += kStepBytes<Policy> << geometry_.split_log2;
    const int step_bytes = (Packed<Policy> ? geometry_.warp_bytes : 128) << geometry_.split_log2;
    weights_[0] += step_bytes;
    weights_[1] += step_bytes;
    weight_bytes_left_ -= step_bytes;
    if (--steps_left_ == 0) start_task();
  }

 private:
  static constexpr int kPieces = kStepBytes<Policy> / 16;

  __device__ __forceinline__ static int lane() { return threadIdx.x % 32; }
  __device__ __forceinline__ int first_row() const { return (role_.unit * 32 + lane()) / kPieces; }
  __device__ __forceinline__ bool has_input() const { return depth_ < gemm_.input.row_bytes; }

  __device__ __forceinline__ void load_row(int row, int source) const {
    const GemmInput& input = gemm_.input;
    copy_async(
        ring_ + stage_ + offsets_.input + swizzled(row, lane() % kPieces, kStepBytes<Policy>),
        input.rows + depth_ + std::int64_t{source} * input.row_bytes, has_input());
    if (BlockScaled<Policy> && !kQuantizes<Policy> && lane() % kPieces == 0) {
      copy_word_async(
          ring_ + stage_ + offsets_.token_scales + 4 * row,
          input.block_scales + depth_ / 128 + std::int64_t{source} * gemm_.weights.depth_blocks(),
          has_input());
    }
  }

  __device__ __forceinline__ void start_task() {
    const GemmWeights& weights = gemm_.weights;
    steps_left_ = geometry_.steps;
    if (waiting_ == 0) {
      rows_ = 0;
      weight_bytes_left_ = 0;
      depth_ = gemm_.input.row_bytes + kStepBytes<Policy>;  // Past the end in every lane.
      return;
    }
    entry_ = __ffs(waiting_) - 1;
    waiting_ &= waiting_ - 1;
    const TaskHeader task = table_.headers[entry_];
    rows_ = task.rows;
    first_source_ = table_.sources[entry_][first_row() % TaskTable<kGroups>::kTokens];
    const std::uint64_t keep = weight_cache_policy(true);  // A branch would spill on sm_80.
    const std::uint64_t stream = weight_cache_policy(false);
    cache_policy_ = task.shares_weights ? keep : stream;
    depth_ = role_.turn * kStepBytes<Policy> + lane() % kPieces * 16;

    const GemmWeights& source = gemm_.weights_in(kReadsHost<Policy, kGroups> && task.in_host);

    // A unit past the last repeats it, and its sums are dropped.
    const int unit = min(task.part * role_.block_units + role_.unit, geometry_.units - 1);
    if constexpr (Packed<Policy>) {
      const int unit_bytes = static_cast<int>(weights.row_stride[0]);
      const int offset = role_.turn * geometry_.warp_bytes + 16 * lane();
      weights_[0] =
          source.data[0] + offset + std::int64_t{task.expert * geometry_.units + unit} * unit_bytes;
      weight_bytes_left_ = unit_bytes - offset;
    } else {
      const int offset = role_.turn * 128 + lane() % 8 * 16;
      weight_bytes_left_ = weights.depth * (Fp8Operands<Policy> ? 1 : 2) - offset;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int strip = weights.gated ? unit : min(2 * unit + half, weights.strips() - 1);
        weights_[half] = source.data[half] + task.expert * weights.expert_stride[half] +
                         (strip * kStripRows + lane() / 8) * weights.row_stride[half] + offset;
      }
      if constexpr (BlockScaled<Policy>) {
        strip_scales_ = weights.gated ? source.scales_of(task.expert, lane() % 2, unit)
                                      : source.scales_of(task.expert, 0, 2 * unit + lane() % 2);
      }
    }
  }

  const Gemm& gemm_;
  const Geometry& geometry_;
  const TaskTable<kGroups>& table_;
  const WarpRole& role_;
  StageOffsets<Policy> offsets_;
  std::uint32_t ring_;
  unsigned waiting_;  // A bit for each task not yet started.
  int stage_ = 0;     // Its offset in the ring.

  int entry_ = 0;
  int rows_ = 0;
  int steps_left_ = 0;
  int depth_ = 0;  // Of this lane's piece, in bytes of an input row.
  int first_source_ = 0;
  int weight_bytes_left_ = 0;
  const std::uint8_t* weights_[2] = {};
  const float* strip_scales_ = nullptr;
  std::uint64_t cache_policy_ = weight_cache_policy(true);
};

}  // namespace moefuse::cuda::mma
