// A consumer warpgroup, and its product of 128 weight rows with a tile whose tokens are columns.
#pragma once

#include "cuda/gemm/wgmma/pipeline.cuh"
#include "cuda/gemm/wgmma/wgmma.cuh"

namespace moefuse::cuda::wgmma {

// An offset into shared memory, as wgmma takes it.
__device__ __forceinline__ std::uint32_t operand_at(int offset) {
  return Pipeline::address(offset) / 16 & 0x3FFF;
}

// A consumer thread's place in the block.
struct Consumer {
  const Gemm& gemm;
  Pipeline pipeline;
  int group;                  // Which warpgroup.
  int warp;                   // Within it.
  std::uint32_t other_block;  // How far it is to the same address in the other block of a cluster.
  RingCursor stage;

  // In place: which 64 of a stage's rows are this warpgroup's first or second MMA.
  __device__ int row_group(int mma) const {
    return gemm.weights.gated ? 2 * mma + group : 2 * group + mma;
  }

  __device__ void wait_for_stage() const { wait(pipeline.stage_full(stage.index), stage.parity); }

  // Between the wait for a stage and the wgmma that reads its input: see "Proxies" in pipeline.cuh.
  __device__ void fence_gathered_input() const {
    if (!gemm.input.sorted) fence_async_proxy();
  }

  // Moves on, and returns the stage left behind.
  __device__ int next_stage() {
    const int left = stage.index;
    stage.advance(pipeline.geometry.stages);
    return left;
  }

  // Tells each block of the cluster that this warp has finished with a stage.
  template <typename Policy>
  __device__ void release(int index, bool wanted = true) const {
    __syncwarp();
    const bool leads = wanted && threadIdx.x % 32 == 0;
    arrive_if(kReleasingLanes<Policy> == 1 ? leads : wanted, pipeline.stage_free(index));
    if constexpr (!Packed<Policy>) {
      arrive_in_cluster(other_block + pipeline.stage_free(index),
                        leads && pipeline.geometry.cluster > 1);
    }
  }

  __device__ const float* scales() const {
    return reinterpret_cast<const float*>(wgmma_shared + pipeline.scales(stage.index));
  }
  __device__ std::uint32_t input_operand() const { return operand_at(pipeline.input(stage.index)); }
  __device__ std::uint32_t weight_operand(int mma) const {
    return operand_at(pipeline.weights(stage.index) + row_group(mma) * 64 * kStepBytes);
  }
};

// BF16 straight from shared memory. One step's MMAs stay in flight while the next is issued.
template <typename Policy, int kWidth>
__device__ __forceinline__ void multiply_band(Consumer& self, Sums (&sums)[2]) {
  int previous = 0;
#pragma unroll 1
  for (int step = 0; step < self.pipeline.geometry.steps; ++step) {
    const std::uint32_t input = self.input_operand();
    const std::uint32_t weights[] = {self.weight_operand(0), self.weight_operand(1)};
    self.wait_for_stage();
    self.fence_gathered_input();
    begin_mmas();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      Wgmma<kWidth>::bf16(sums[i % 2], weights[i % 2] + i / 2 * 2, input + i / 2 * 2, true);
    }
    commit_mmas();
    wait_for_mmas<1>();
    self.release<Policy>(previous, step > 0);
    previous = self.next_stage();
  }
  wait_for_mmas<0>();
  pin<kWidth>(sums[0]);
  pin<kWidth>(sums[1]);
  self.release<Policy>(previous);
}

// Packed weights from registers. One slab is decoded while the one before it multiplies, and is
// read a slab earlier still. There are no registers to spare for promotion, so sums of FP8 stay in
// the MMA's own accumulator.
//
// No MMA is in flight where the loop goes round. If one were, ptxas would reserve its fragments
// throughout the kernel, for every width at once, and then serialise for want of registers. Each
// decode follows or precedes a barrier wait, whose branch keeps ptxas from moving it out of the
// shadow of the MMAs. That is the only purpose of the second wait, which returns at once.
template <Packed Policy, int kWidth>
__device__ __forceinline__ void multiply_band(Consumer& self, Sums (&sums)[2]) {
  static_assert(kBandUnits == kConsumerWarps, "A warp decodes one unit");
  const ScaleLayout layout = self.gemm.weights.layout;
  const int unit_offset = (4 * self.group + self.warp) * chunk_bytes<Policy>(layout);
  const auto load = [&](int stage, int slab) {
    const int offset = self.pipeline.weights(stage) + unit_offset;
    return Policy::load(wgmma_shared + offset, slab, threadIdx.x % 32, layout);
  };
  const auto decode = [&](const typename Policy::Stored& stored) {
    Slab slab = Policy::decode(stored, layout);
#pragma unroll
    for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(slab.fragment[i / 4][i % 4]));
    return slab;
  };
  const auto multiply = [&](const Slab& slab, std::uint32_t input) {
    begin_mmas();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      Wgmma<kWidth>::template decoded<Policy>(sums[i % 2], slab.fragment[i], input + i / 2 * 2);
    }
    commit_mmas();
  };

  self.wait_for_stage();
  self.fence_gathered_input();
  Slab first = Policy::decode(load(self.stage.index, 0), layout);
  auto second = load(self.stage.index, 1);
#pragma unroll 1
  for (int left = self.pipeline.geometry.steps - 1; left >= 0; --left) {
    const std::uint32_t input = self.input_operand();
    const RingCursor current = self.stage;
    self.next_stage();
    const RingCursor next = left > 0 ? self.stage : current;  // The last step decodes in vain.
    multiply(first, input);
    Slab decoded = decode(second);
    wait(self.pipeline.stage_full(next.index), next.parity);
    const auto stored = load(next.index, 0);
    multiply(decoded, input + 4);
    self.fence_gathered_input();
    second = load(next.index, 1);
    wait_for_mmas<1>();
    first = decode(stored);
    wait(self.pipeline.stage_full(current.index), current.parity);
    wait_for_mmas<0>();
    self.release<Policy>(current.index);
  }
  pin<kWidth>(sums[0]);
  pin<kWidth>(sums[1]);
}

// FP8 MMAs accumulate with fewer bits than FP32, so each step's sum is added to a true FP32 one,
// and block scales ride on that addition. The other warpgroup multiplies meanwhile.
template <Fp8InPlace Policy, int kWidth>
__device__ __forceinline__ void multiply_band(Consumer& self, Sums (&sums)[2]) {
#pragma unroll 1
  for (int step = 0; step < self.pipeline.geometry.steps; ++step) {
    const std::uint32_t input = self.input_operand();
    const float* scales = self.scales();
    self.wait_for_stage();
    self.fence_gathered_input();
    Words<4> tokens[kWidth / 16];
    float strips[2];
    if constexpr (BlockScaled<Policy>) {
#pragma unroll
      for (int i = 0; i < kWidth / 16; ++i) {
        tokens[i] = reinterpret_cast<const Words<4>*>(scales)[4 * i + threadIdx.x % 4];
      }
#pragma unroll
      for (int mma = 0; mma < 2; ++mma) {
        strips[mma] = scales[kMaxFp8TileTokens + 4 * self.row_group(mma) + self.warp];
      }
    }
    Sums partial[2] = {};
    begin_mmas();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      Wgmma<kWidth>::fp8(partial[i % 2], self.weight_operand(i % 2) + i / 2 * 2, input + i / 2 * 2,
                         i > 1);
    }
    commit_mmas();
    wait_for_mmas<0>();
    self.release<Policy>(self.next_stage());
#pragma unroll
    for (int mma = 0; mma < 2; ++mma) {
      pin<kWidth>(partial[mma]);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i) {
        const std::uint32_t token = tokens[i / 8].word[i / 4 % 2 * 2 + i % 2];
        const float factor = BlockScaled<Policy> ? float_from_bits(token) * strips[mma] : 1.0F;
        sums[mma][i] += partial[mma][i] * factor;
      }
    }
  }
}

}  // namespace moefuse::cuda::wgmma
