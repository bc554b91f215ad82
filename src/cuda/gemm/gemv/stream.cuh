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

  // Asks for the warp's first step. Returns the scales of the two strips in its step `lane`.
  __device__ __forceinline__ float2 start() const {
    if (warp_ < min(steps_, job().stages)) request(warp_, warp_);
    const GemmWeights& weights = job().gemm.weights;
    if (weights.policy != PolicyId::kFp8BlockRows || warp_ >= steps_) return {};
    const Step step = step_at(min(warp_ + lane_index() * work_.warps, steps_ - 1));
    const int expert = __shfl_sync(kAllLanes, expert_, step.entry);
    const auto scale = [&](int i) {
      return weights.scales_of(expert, weights.gated ? i : 0,
                               weights.gated ? step.unit : 2 * step.unit + i)[step.slice];
    };
    return {scale(0), scale(1)};
  }

  // Small loads would queue behind these, so start them first.
  __device__ __forceinline__ void fill_ring() const {
#pragma unroll 1
    for (int step = warp_ + work_.warps; step < min(steps_, job().stages); step += work_.warps) {
      request(step, step);
    }
  }

  // Leaves the warp's sums in shared memory. With `releases`, the next kernel may start once the
  // last weights are asked for, so that its first ones follow without a gap.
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
    const std::uint64_t policy = weight_cache_policy(gridDim.y > 1);
    wgmma::arrive_expecting(full, job.box_bytes);
    if (job.is_packed) {
      const int piece = step.slice * (2 * job.slice_bytes / kChunkInputBytes);
      return wgmma::copy_box(to, maps[0], {0, piece, step.unit, expert}, full, policy);
    }
    const int second = job.gemm.weights.gated ? 0 : kStripRows;
    const int row = step.unit * (kStripRows + second);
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
        scales[0] = __shfl_sync(kAllLanes, strip_scales.x, turn);
        scales[1] = __shfl_sync(kAllLanes, strip_scales.y, turn);
      }
      const mma::StepOperands operands{
          gemv_shared + job.ring_offset + stage * job.stage_bytes,
          address_at(job.input_offset + step.input_slice * mma::kStepBytes<Policy>), scales,
          shared_at<float>(job.scales_offset) + step.input_slice, 1};
      wgmma::wait(address_at(job.barriers_offset) + 8 * index, 0);
      mma::multiply_step<Policy, 1>(operands, job.gemm.weights.layout, sums);
      if (next < steps_) {
        __syncwarp();
        request(next, stage);
      }
      stage += work_.warps;
      if (step.sums_offset == 0) continue;
      // Every column of the MMA holds the one token.
      float* rows = shared_at<float>(step.sums_offset) + lane_index() / 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (lane_index() % 4 == 0) rows[8 * i] = sums[i / 2][0][i % 2 * 2];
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
