// One warp's steps of a job. Step s arrives in stage s % stages, by the copy engine, and whoever
// has multiplied it asks for the step that takes its place. So warps never wait for each other's
// arithmetic, only for weights.
#pragma once

#include "cuda/gemm/gemv/steps.cuh"
#include "cuda/gemm/mma/operands.cuh"
#include "cuda/runtime/launch.cuh"

namespace moefuse::cuda::gemv {

class WeightStream {
 public:
  // `expert` is that of entry `lane`.
  __device__ __forceinline__ WeightStream(const Work& work, int which, int warp, int items,
                                          int expert)
      : work_(work), which_(which), warp_(warp), steps_(items * job().slices), expert_(expert) {}

  __device__ __forceinline__ float2 first_scales() const {
    return is_block_scaled(job()) && warp_ < steps_ ? scales(warp_) : float2{};
  }

  [[nodiscard]] __device__ __forceinline__ bool is_short() const {
    return steps_ <= job().stages + work_.lead;
  }

  __device__ __forceinline__ void fill_ring() const {
#pragma unroll 1
    for (int step = warp_; step < min(steps_, job().stages); step += work_.warps) {
      request(step, step);
    }
  }

  // Leaves the warp's sums in shared memory. With `releases`, the next kernel may start shortly
  // before the last weights are asked for, so that its first ones follow without a gap.
  __device__ __forceinline__ void run(float2 strip_scales, bool releases) const {
    switch (job().gemm.weights.policy) {
#define MOEFUSE_CASE(Policy)                  \
  case PolicyId::k##Policy:                   \
    run_with<Policy>(strip_scales, releases); \
    break;
      MOEFUSE_POLICIES(MOEFUSE_CASE)
#undef MOEFUSE_CASE
    }
    if (releases) release_successor();
  }

 private:
  __device__ __forceinline__ const Job& job() const { return work_.jobs[which_]; }
  __device__ __forceinline__ Step step_at(int index) const {
    return shared_at<Step>(job().steps_offset)[index];
  }

  // A warp holds the scales of its next steps: one in each lane, or if folded, one in each of the
  // four lanes that share a part.
  __device__ __forceinline__ int held_turns() const { return 32 >> job().fold_log2; }

  // Those of the two strips, from step `first` of the block on.
  __device__ __forceinline__ float2 scales(int first) const {
    const GemmWeights& weights = job().gemm.weights;
    const int turn = lane_index() & (held_turns() - 1);
    const Step step = step_at(min(first + turn * work_.warps, steps_ - 1));
    const int expert = __shfl_sync(kAllLanes, expert_, step.entry);
    const auto scale = [&](int i) {
      const int strip = (weights.gated ? step.unit : 2 * step.unit + i) >> job().fold_log2;
      return weights.scales_of(expert, weights.gated ? i : 0,
                               strip)[step.slice + lane_index() / 4 * job().part_slices];
    };
    return {scale(0), scale(1)};
  }

  __device__ __forceinline__ void request(int index, int stage) const {
    const Job& job = this->job();
    const Step step = step_at(index);
    const int expert = __shfl_sync(kAllLanes, expert_, step.entry);
    if (wgmma::elect_one()) copy(job, step, expert, index, stage);
    __syncwarp();
  }

  __device__ __forceinline__ void copy(const Job& job, const Step& step, int expert, int index,
                                       int stage) const {
    const WeightMaps& maps = work_.maps[which_];
    const std::uint32_t to = address_at(job.ring_offset + stage * job.stage_bytes);
    const std::uint32_t full = address_at(job.barriers_offset) + 8 * index;
    const std::uint64_t policy = weight_cache_policy(false);
    wgmma::arrive_expecting(full, job.box_bytes);
    if (job.is_packed) {
      const int piece = step.slice * (2 * job.slice_bytes / kChunkInputBytes);
      return wgmma::copy_box(to, maps[0], {0, piece, step.unit, expert}, full, policy);
    }
    const int strip_rows = kStripRows >> job.fold_log2;
    const int second = job.gemm.weights.gated ? 0 : strip_rows;
    const int row = step.unit * (strip_rows + second);
    wgmma::copy_box(to, maps[0], {128 * step.slice, 0, row, expert}, full, policy);
    wgmma::copy_box(to + 128 * kStripRows, maps[1], {128 * step.slice, 0, row + second, expert},
                    full, policy);
  }

  template <typename Policy>
  __device__ __forceinline__ void run_with(float2 strip_scales, bool releases) const {
    const Job& job = this->job();
    mma::Sums<1> sums = {};
    int stage = warp_;
#pragma unroll 1
    for (int index = warp_, turn = 0; index < steps_; index += work_.warps, ++turn) {
      const int next = index + job.stages;
      if (releases && next + work_.lead >= steps_) release_successor();
#pragma unroll 1
      while (stage >= job.stages) stage -= job.stages;
      const Step step = step_at(index);
      float scales[2] = {};
      if constexpr (BlockScaled<Policy>) {
        const int held = turn & (held_turns() - 1);
        if (turn > 0 && held == 0) strip_scales = this->scales(index);
        const int holder = (lane_index() & -held_turns()) + held;
        scales[0] = __shfl_sync(kAllLanes, strip_scales.x, holder);
        scales[1] = __shfl_sync(kAllLanes, strip_scales.y, holder);
      }
      // A lane names the input of column lane % 8, and keeps the sums of column lane / 4.
      const int slice = step.input_slice + lane_index() % 8 * job.part_slices;
      const mma::StepOperands operands{
          gemv_shared + job.ring_offset + stage * job.stage_bytes,
          address_at(job.input_offset + slice * mma::kStepBytes<Policy>), scales,
          shared_at<float>(job.scales_offset) + step.input_slice +
              lane_index() / 4 * job.part_slices,
          1};
      wgmma::wait(address_at(job.barriers_offset) + 8 * index, 0);
      mma::multiply_step<Policy, 1>(operands, job.gemm.weights.layout, sums);
      if (next < steps_) {
        __syncwarp();
        request(next, stage);
      }
      stage += work_.warps;
      if (step.sums_offset == 0) continue;
      // Row r takes column r % 8. Unless the job is folded, all columns are the same.
      const int row = lane_index() / 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = sums[i / 2][0] + i % 2 * 2;
        const float sum = row % 2 == 0 ? pair[0] : pair[1];
        if (lane_index() % 4 == row / 2) shared_at<float>(step.sums_offset)[row + 8 * i] = sum;
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i / 4][0][i % 4] = 0;
    }
  }

  const Work& work_;
  int which_;
  int warp_;
  int steps_;
  int expert_;
};

}  // namespace moefuse::cuda::gemv
