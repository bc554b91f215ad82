// FP8 tiles of more than 80 tokens, which are the MMA's rows instead of its columns. A warpgroup
// multiplies 64 tokens by both halves of a band of weights.
//
// Shared memory and the registers' ports bound FP8 loops. This way round, a thread needs the scales
// of 2 tokens and not of 32, and the tokens are read once for all the weights.
#pragma once

#include "cuda/gemm/wgmma/main_loop.cuh"

namespace moefuse::cuda::wgmma {

inline constexpr int kQuarterRows = kBandRows / 4;

// For each half of the weights and each 8 of its rows, `sums` has (token g, row 2t), (g, 2t + 1),
// (g + 8, 2t) and (g + 8, 2t + 1).
//
// A quarter of the weights is promoted while the next multiplies, and the last one while the next
// step's tokens load. wgmma reads them from registers, so gathered rows need no proxy fence.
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

    Sums partials[2] = {};
    float factors[2][2] = {{1.0F, 1.0F}, {1.0F, 1.0F}};  // [half][token g, token g + 8]
    const auto multiply = [&](int quarter) {
      begin_mmas();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Wgmma<kQuarterRows>::decoded<Policy>(
            partials[quarter % 2], fragments[i],
            weights + quarter * kQuarterRows * kStepBytes / 16 + 2 * i, i > 0);
      }
      commit_mmas();
    };
    const auto promote = [&](int quarter) {
      pin<kQuarterRows>(partials[quarter % 2]);
#pragma unroll
      for (int i = 0; i < kQuarterRows / 2; ++i) {
        float& sum = sums[quarter / 2][quarter % 2 * kQuarterRows / 2 + i];
        sum += partials[quarter % 2][i] * factors[quarter / 2][i / 2 % 2];
        asm volatile("" : "+f"(sum));
      }
    };

    multiply(0);
    if constexpr (BlockScaled<Policy>) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        factors[i / 2][i % 2] = scales[scale_at + i % 2 * 2] *
                                scales[kMaxFp8TileTokens + i / 2 * kHalfRows / kStripRows];
      }
    }
#pragma unroll
    for (int quarter = 1; quarter < 4; ++quarter) {
      multiply(quarter);
      wait_for_mmas<1>();
      promote(quarter - 1);
    }
    wait(pipeline.stage_full(next.index), next.parity);
    wait_for_mmas<0>();
    load_fragments(next.index);
    self.release<Policy>(current.index);
    promote(3);
  }
}

}  // namespace moefuse::cuda::wgmma
