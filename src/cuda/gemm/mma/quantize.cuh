// Quantises a stage's BF16 input to FP8 where it lies, bit for bit as quantize_activations does.
#pragma once

#include "cuda/gemm/mma/tasks.cuh"
#include "formats/quantizers.h"

namespace moefuse::cuda::mma {

// Eight values. `scale` is the static multiplier, or with kBlockScaled takes the scale of the 128
// values that sixteen adjacent lanes hold; the whole warp then calls it.
template <bool kBlockScaled>
__device__ __forceinline__ Words<2> quantize_piece(const Words<4>& words, float& scale) {
  using Rule = Quantizer<Format::kFp8Block>;
  float values[8];
  std::uint32_t peak = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    values[i] = i % 2 == 0 ? low_value(words.word[i / 2]) : high_value(words.word[i / 2]);
    peak = max(peak, Rule::peak(values[i]));
  }
  if constexpr (kBlockScaled) {
#pragma unroll
    for (int distance = 1; distance < 16; distance *= 2) {
      peak = max(peak, __shfl_xor_sync(0xFFFFFFFFU, peak, distance));
    }
    // A zero would take the division's slow path, and gives the same scale as any tiny peak.
    const BlockScale found = Rule::scale(max(peak, bits_of(1e-20F)), {});
    for (float& value : values) value = divide_by_reciprocal(value, found.value, found.multiplier);
    scale = found.value;
  } else {
    for (float& value : values) value *= scale;
  }
  return {narrow_to_e4m3(values[0], values[1], values[2], values[3]),
          narrow_to_e4m3(values[4], values[5], values[6], values[7])};
}

// Each thread converts the pieces that it copied, so no barrier is needed first. Sixteen lanes hold
// a row's 128 values, and the codes take the place of the row's first 64.
template <typename Policy>
__device__ __forceinline__ void quantize_input(std::uint8_t* input, float* scales,
                                               const WarpRole& role, int rows,
                                               float static_multiplier) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int first = 2 * role.unit; first < rows; first += 2 * role.block_units) {
    const int row = first + lane / 16;
    Words<4> words{};
    if (row < rows) words = load_as<Words<4>>(input + swizzled(row, lane % 16, 256), 0);
    float scale = static_multiplier;
    const Words<2> codes = quantize_piece<BlockScaled<Policy>>(words, scale);
    if (BlockScaled<Policy> && row < rows && lane % 16 == 0) scales[row] = scale;
    __syncwarp();
    if (row < rows) {
      *reinterpret_cast<Words<2>*>(input + swizzled(row, lane % 16 / 2, 256) + lane % 2 * 8) =
          codes;
    }
  }
}

}  // namespace moefuse::cuda::mma
