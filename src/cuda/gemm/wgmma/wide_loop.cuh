// FP8 tiles of more than 80 tokens, which are the MMA's rows instead of its columns. A warpgroup
// multiplies 64 tokens by both halves of a band of weights.
//
// Shared memory and the registers' ports bound FP8 loops. This way round, a thread needs the scales
// of 2 tokens and not of 32, and the tokens are read once for all the weights.
#pragma once

#include "cuda/gemm/wgmma/main_loop.cuh"

namespace moefuse::cuda::wgmma {

// For each half of the weights and each 8 of its rows, `sums` has (token g, row 2t), (g, 2t + 1),
// (g + 8, 2t) and (g + 8, 2t + 1).
//
// A warpgroup promotes one half while the other warpgroup multiplies. Smaller pieces could overlap
// their own MMAs, but each costs a meeting of the four warps, and reads the tokens' registers
// again. wgmma reads the tokens from registers, so gathered rows need no proxy fence.
template <typename Policy>
__device__ __forceinline__ void multiply_wide_band(Consumer& self, Sums (&sums)[2]) {
  static_assert(kMaxTileTokensOf<Policy> == 2 * 64, "Each warpgroup has one MMA's rows");
  const Pipeline& pipeline = self.pipeline;
  const unsigned thread = thread_index();
  const int fragment_at = swizzled(thread / 32 * 16 + thread % 16, thread / 16 % 2, kStepBytes);
  const int scale_at = scale_index(thread / 32 * 16 + thread / 4 % 8);
  std::uint32_t fragments[4][4];
  const auto load_fragments = [&](int stage) {
    const std::uint32_t input = Pipeline::address(pipeline.input(stage)) + fragment_at;
#pragma unroll
    for (int i = 0; i < 4; ++i) load_matrices(fragments[i], input ^ 32 * i);
  };

  self.wait_for_stage();
  load_fragments(self.stage.index);
#pragma unroll 1
  for (int left = pipeline.geometry.steps - 1; left >= 0; --left) {
    const float* scales = self.scales();
    const std::uint32_t weights = operand_at(pipeline.weights(self.stage.index));
    const RingCursor current = self.stage;
    self.next_stage();
    const RingCursor next = left > 0 ? self.stage : current;  // The last step loads in vain.

    float factors[2][2] = {{1.0F, 1.0F}, {1.0F, 1.0F}};  // [half][token g, token g + 8]
    Sums partial = {};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      begin_mmas();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Wgmma<kHalfRows>::decoded<Policy>(
            partial, fragments[i], weights + half * kHalfRows * kStepBytes / 16 + 2 * i, i > 0);
      }
      commit_mmas();
      if (BlockScaled<Policy> && half == 0) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          factors[i / 2][i % 2] = scales[scale_at + i % 2 * 2] *
                                  scales[kMaxFp8TileTokens + i / 2 * kHalfRows / kStripRows];
        }
      }
      if (half == 1) wait(pipeline.stage_full(next.index), next.parity);
      wait_for_mmas<0>();
      pin<kHalfRows>(partial);
      if (half == 1) {
        load_fragments(next.index);
        self.release<Policy>(current.index);
      }
      // One token's sums and then the other's, so that the factor need not be read each time.
#pragma unroll
      for (int turn = 0; turn < kHalfRows / 2; ++turn) {
        const int i = turn % 32 / 2 * 4 + turn / 32 * 2 + turn % 2;
        sums[half][i] += partial[i] * factors[half][turn / 32];
        asm volatile("" : "+f"(sums[half][i]));
      }
    }
  }
}

}  // namespace moefuse::cuda::wgmma
