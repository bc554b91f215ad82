// Copies the input rows into shared memory, whole, and quantises them on the way if asked.
#pragma once

#include "cuda/gemm/gemv/steps.cuh"
#include "cuda/gemm/mma/quantize.cuh"

namespace moefuse::cuda::gemv {

// A lane's 16 bytes of one segment of a row. Rows are padded with zeros to whole slices.
class Piece {
 public:
  // `source` is the row's index in the input, and `row` its index in shared memory.
  __device__ __forceinline__ void place(const Job& job, int source, int row, int segment) {
    const GemmInput& input = job.gemm.input;
    const int byte = segment * kSegmentBytes + 16 * lane_index();
    const int staged = input.unquantized ? byte / 2 : byte;
    const int row_bytes = job.row_slices * job.slice_bytes;
    if (byte < input.row_bytes) from_ = input.rows + source * input.row_bytes + byte;
    if (staged >= row_bytes) return;
    to_ = job.input_offset + row * row_bytes + staged;
    if (is_block_scaled(job) && staged % 128 == 0) {
      scale_to_ = job.scales_offset + sizeof(float) * (row * job.row_slices + staged / 128);
      if (!input.unquantized)
        scale_from_ = input.block_scales + source * job.row_slices + staged / 128;
    } else if (!is_block_scaled(job) && input.unquantized) {
      scale_from_ = input.tensor_scale;
    }
  }

  __device__ __forceinline__ void load() {
    if (from_ != nullptr) words_ = load_as<Words<4>>(from_, 0);
    if (scale_from_ != nullptr) scale_ = *scale_from_;
  }

  __device__ __forceinline__ void store(const Job& job) {
    if (job.gemm.input.unquantized) {
      const Words<2> codes = is_block_scaled(job)
                                 ? mma::quantize_piece<true>(words_, scale_)
                                 : mma::quantize_piece<false>(words_, scale_ = 1.0F / scale_);
      if (to_ != 0) *shared_at<Words<2>>(to_) = codes;
    } else if (to_ != 0) {
      *shared_at<Words<4>>(to_) = words_;
    }
    if (scale_to_ != 0) *shared_at<float>(scale_to_) = scale_;
  }

 private:
  Words<4> words_{};
  float scale_ = 1.0F;
  const std::uint8_t* from_ = nullptr;
  const float* scale_from_ = nullptr;
  int to_ = 0;
  int scale_to_ = 0;
};

// The whole block calls it. Addresses are worked out before `wait`, the first rows are asked for
// after it, and `meanwhile` runs before they are used.
template <bool kIsGemm2, typename Wait, typename Meanwhile>
__device__ __forceinline__ void stage_input(const Work& work, const Entries& entries,
                                            bool has_shared, int warp, const Wait& wait,
                                            const Meanwhile& meanwhile) {
  constexpr int kLoads = kIsGemm2 ? 1 : 3;
  const Job& main = work.jobs[0];
  const int rows =
      kIsGemm2 ? (entries.count + work.cluster - 1 - cluster_rank(work)) >> cluster_log2(work) : 1;
  const int routed = rows * main.row_segments;
  const int segments = routed + (has_shared ? work.jobs[1].row_segments : 0);
  int first = warp;
#pragma unroll 1
  do {
    Piece pieces[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const unsigned segment = first + i * work.warps;
      if (segment >= segments) break;
      const bool is_routed = segment < routed;
      int row = 0;
      int source = 0;
      if (kIsGemm2 && is_routed) {
        row = segment / main.row_segments;
        source = __shfl_sync(kAllLanes, entries.slot, entry_of(work, row));
      }
      pieces[i].place(work.jobs[is_routed ? 0 : 1], source, row,
                      segment - (is_routed ? row * main.row_segments : routed));
    }
    if (first == warp) wait();
#pragma unroll
    for (Piece& piece : pieces) piece.load();
    if (first == warp) meanwhile();
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int segment = first + i * work.warps;
      if (segment < segments) pieces[i].store(work.jobs[segment < routed ? 0 : 1]);
    }
    first += kLoads * work.warps;
  } while (first < segments);
  __syncthreads();
}

}  // namespace moefuse::cuda::gemv
