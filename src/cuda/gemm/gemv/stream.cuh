// One warp's share of a job: it streams weights through a ring of its own, and meets no other warp.
#pragma once

#include "cuda/gemm/gemv/input.cuh"
#include "cuda/gemm/mma/operands.cuh"
#include "cuda/runtime/launch.cuh"

namespace moefuse::cuda::gemv {

// Where a warp's next weights are in global memory. Whatever lies past an edge is copied as zeros,
// which every codec decodes to zeros.
class Cursor {
 public:
  // `slice` is within the item.
  __device__ __forceinline__ void start(const Job& job, bool is_packed, int index, int slice) {
    const Item& item = item_of(job, index);
    const int lane = lane_index();
    index_ = index;
    slice_ = slice;
    const int offset =
        is_packed ? slice * job.weight_bytes + 16 * lane : slice * 128 + lane % 8 * 16;
    const int row = is_packed ? 0 : lane / 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      from_[half] =
          item.strips[half] + (row * static_cast<int>(job.gemm.weights.row_stride[half]) + offset);
    }
    bytes_left_ = job.row_bytes - offset;
  }

  __device__ __forceinline__ void advance(const Job& job, bool is_packed) {
    slice_ += 1 << job.split_log2;
    if (slice_ >= row_slices(job))
      return start(job, is_packed, index_ + 1, slice_ - row_slices(job));
    const int bytes = (is_packed ? job.weight_bytes : 128) << job.split_log2;
    from_[0] += bytes;
    from_[1] += bytes;
    bytes_left_ -= bytes;
  }

  __device__ __forceinline__ void copy(const Job& job, bool is_packed, std::uint32_t to) const {
    const GemmWeights& weights = job.gemm.weights;
    const std::uint64_t policy = weight_cache_policy(gridDim.y > 1);
    const int lane = lane_index();
    if (is_packed) {
      constexpr int kLeastBytes = 2048;
      constexpr int kMostBytes = 2 * chunk_bytes<Int4>({DType::kFloat32, true, true});
#pragma unroll
      for (int i = 0; i < kMostBytes; i += 512) {
        if (i >= kLeastBytes && i + 16 * lane >= job.weight_bytes) break;
        copy_weights_async(unsplittable(to + 16 * lane) + i, from_[0] + i, i < bytes_left_, policy);
      }
      return;
    }
#pragma unroll
    for (int row = 0; row < kUnitRows; row += 4) {
      const int half = row / kStripRows;
      const int stride = static_cast<int>(weights.row_stride[half]);
      copy_weights_async(
          unsplittable(to + swizzled(row % 8 + lane / 8, lane % 8, 128)) + row / 8 * 1024,
          from_[half] + row % kStripRows * stride, bytes_left_ > 0, policy);
    }
    if (weights.policy == PolicyId::kFp8BlockRows && lane < 2) {
      copy_word_async(to + job.weight_bytes + 4 * lane,
                      weights.strip_scales + (item_of(job, index_).strip_scales[lane] + slice_));
    }
  }

  // A lane asks for one line of the step.
  __device__ __forceinline__ void prefetch(const Job& job) const {
    const int lane = lane_index();
    if (job.is_packed) {
      const int more = (128 - 16) * lane;
      if (128 * lane < job.weight_bytes && more < bytes_left_) prefetch_to_l2(from_[0] + more);
    } else if (bytes_left_ > 0) {
      const int half = lane / 4 % 2;
      prefetch_to_l2((half == 0 ? from_[0] : from_[1]) +
                     lane % 4 * 4 * job.gemm.weights.row_stride[half]);
    }
  }

 private:
  const std::uint8_t* from_[2] = {};
  int bytes_left_ = 0;
  int index_ = 0;
  int slice_ = 0;
};

class WeightStream {
 public:
  // Fills the ring.
  __device__ __forceinline__ WeightStream(const Work& work, int which)
      : work_(work), which_(which), warp_(warp_index()) {
    const int share = __shfl_sync(kAllLanes, local_slots().team_steps[which], 0);
    const int first = team() * share;
    left_ = min(share, local_slots().items[which] * job().steps - first);
    left_ = __shfl_sync(kAllLanes, left_, 0);
    if (left_ <= 0) return;
    item_ = static_cast<unsigned>(first) / job().steps;
    slice_ = ((first - item_ * job().steps) << job().split_log2) + member();
    cursor_.start(job(), job().is_packed, item_, slice_);
#pragma unroll 1
    for (int stage = 0; stage < job().stages; ++stage) load(stage, left_ - stage, job().is_packed);
    Cursor ahead = cursor_;
#pragma unroll 1
    for (int more = min(work.prefetched, left_ - job().stages); more > 0; --more) {
      ahead.prefetch(job());
      if (more > 1) ahead.advance(job(), job().is_packed);
    }
  }

  // Leaves the warp's sums of each of its items in shared memory. With `releases`, the next kernel
  // may start shortly before that, so that its first loads queue behind this one's last.
  __device__ __forceinline__ void run(bool releases) {
    switch (job().gemm.weights.policy) {
#define MOEFUSE_CASE(Policy)    \
  case PolicyId::k##Policy:     \
    run_with<Policy>(releases); \
    break;
      MOEFUSE_POLICIES(MOEFUSE_CASE)
#undef MOEFUSE_CASE
    }
    if (releases) release_successor();
  }

 private:
  template <typename Policy>
  __device__ __forceinline__ void run_with(bool releases) {
    const Job& job = this->job();
    mma::Sums<1> sums = {};
    int stage = 0;
#pragma unroll 1
    for (; left_ > 0; --left_) {
      if (releases && left_ <= work_.release_lead) release_successor();
      const int slice = item_of(job, item_).row * row_slices(job) + slice_;
      const std::uint8_t* weights = gemv_shared + ring(stage);
      const mma::StepOperands operands{
          weights, shared_address(gemv_shared) + job.input_offset + slice * job.slice_bytes,
          reinterpret_cast<const float*>(weights + job.weight_bytes),
          shared_at<float>(job.scales_offset) + slice, 1};
      wait_for_copies<kMaxStages - 1>(job.stages - 1);
      __syncwarp();
      mma::multiply_step<Policy, 1>(operands, job.gemm.weights.layout, sums);
      __syncwarp();
      load(stage, left_ - job.stages, Packed<Policy>);
      if (++stage == job.stages) stage = 0;
      slice_ += 1 << job.split_log2;
      if (slice_ < row_slices(job) && left_ > 1) continue;

      // Every column of the MMA holds the one token, so lane t of four takes the t-th row's sum.
      const int part = lane_index() % 4;
      shared_at<float>(
          job.sums_offset)[(((item_ + team()) << job.split_log2) + member()) * kUnitRows +
                           part * 8 + lane_index() / 4] =
          part < 2 ? (part == 0 ? sums[0][0][0] : sums[0][0][2])
                   : (part == 2 ? sums[1][0][0] : sums[1][0][2]);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i / 4][0][i % 4] = 0;
      slice_ = member();
      ++item_;
    }
  }

  __device__ __forceinline__ const Job& job() const { return work_.jobs[which_]; }
  __device__ __forceinline__ int team() const {
    return (warp_ - job().first_warp) >> job().split_log2;
  }
  __device__ __forceinline__ int member() const { return warp_ & ((1 << job().split_log2) - 1); }
  __device__ __forceinline__ int ring(int stage) const {
    return work_.ring_offset + warp_ * work_.ring_bytes + stage * job().stage_bytes;
  }

  // `unloaded` counts this step and those after it.
  __device__ __forceinline__ void load(int stage, int unloaded, bool is_packed) {
    if (unloaded > 0) cursor_.copy(job(), is_packed, shared_address(gemv_shared) + ring(stage));
    commit_copies();
    if (unloaded > 1) cursor_.advance(job(), is_packed);
  }

  const Work& work_;
  int which_;
  int warp_;
  Cursor cursor_;
  int left_ = 0;  // Steps not yet multiplied.
  int item_ = 0;
  int slice_ = 0;
};

}  // namespace moefuse::cuda::gemv
