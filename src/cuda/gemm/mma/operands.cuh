// One warp's step in the mma.sync kernel: the product of its operands in shared memory.
#pragma once

#include "cuda/gemm/mma/geometry.h"
#include "cuda/runtime/ptx.cuh"

namespace moefuse::cuda::mma {

// [strip][group of 8 tokens]: (row g, token 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1).
template <int kGroups>
using Sums = float[2][kGroups][4];

// A warp's view of a full stage.
struct StepOperands {
  const std::uint8_t* weights;
  std::uint32_t input;
  const float* strip_scales;
  const float* token_scales;
  int rows;

  // 64 bytes of eight tokens. Missing tokens repeat the last one, and their sums are dropped.
  template <typename Policy>
  __device__ __forceinline__ void load_input(std::uint32_t (&to)[4], int group, int part) const {
    const int lane = threadIdx.x % 32;
    const int row = min(group * kGroupTokens + lane % 8, rows - 1);
    load_matrices(to, input + swizzled(row, part * 4 + lane / 8, kStepBytes<Policy>));
  }

  [[nodiscard]] __device__ __forceinline__ bool has(int group) const {
    return group == 0 || group * kGroupTokens < rows;
  }

  // The weights for those 64 bytes.
  template <typename Policy>
  __device__ __forceinline__ Slab load_slab(int part, ScaleLayout layout) const {
    const int lane = threadIdx.x % 32;
    if constexpr (Packed<Policy>) {
      const std::uint8_t* chunk = weights + part / 2 * chunk_bytes<Policy>(layout);
      return Policy::decode(Policy::load(chunk, part % 2, lane, layout), layout);
    } else {
      Slab slab;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int piece = part * 4 + i / 2 * 2 + lane / 16;
        load_matrices(slab.fragment[i], shared_address(weights) +
                                            swizzled(i % 2 * kStripRows + lane % 16, piece, 128));
      }
      return slab;
    }
  }
};

template <typename Policy, int kGroups>
__device__ __forceinline__ void multiply_step(const StepOperands& step, ScaleLayout layout,
                                              Sums<kGroups>& sums) {
#pragma unroll
  for (int part = 0; part < kStepBytes<Policy> / 64; ++part) {
    const Slab slab = step.load_slab<Policy>(part, layout);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (kGroups > 2 && group % 2 == 0 && !step.has(group)) break;
      std::uint32_t input[4];
      step.load_input<Policy>(input, group, part);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        mma_bf16(sums[i % 2][group], slab.fragment[i], input[i / 2 * 2], input[i / 2 * 2 + 1]);
      }
    }
  }
}

// 32 columns of FP8 codes. The sums come out divided by kFp16Deficit for each E4M3 operand.
template <typename Policy>
__device__ __forceinline__ void multiply_codes(float (&sums)[4], const std::uint32_t (&codes)[4],
                                               std::uint32_t low, std::uint32_t high) {
#if __CUDA_ARCH__ == 890
#define MOEFUSE_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k32.row.col.f32." type                               \
      ".e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                \
      : "r"(codes[0]), "r"(codes[1]), "r"(codes[2]), "r"(codes[3]), "r"(low), "r"(high))
  if constexpr (E5M2Weights<Policy>) {
    MOEFUSE_MMA("e5m2");
  } else {
    MOEFUSE_MMA("e4m3");
  }
#undef MOEFUSE_MMA
#else
  // Ampere lacks that instruction and Hopper emulates it, but codes multiply exactly as FP16, of
  // which E5M2 is the top byte. A lane's four adjacent codes stand for columns 2t, 2t + 1, 2t + 8
  // and 2t + 9 in both operands, so the sum is the same.
  const auto widen = [](std::uint32_t word, int half) {
    return E5M2Weights<Policy> ? pick_bytes(word, 0, half == 0 ? 0x1404 : 0x3424)
                               : widen_e4m3(word, half);
  };
#pragma unroll
  for (int j = 0; j < 2; ++j) {
    const std::uint32_t wide[4] = {widen(codes[2 * j], 0), widen(codes[2 * j + 1], 0),
                                   widen(codes[2 * j], 1), widen(codes[2 * j + 1], 1)};
    const std::uint32_t tokens = j == 0 ? low : high;
    mma_fp16(sums, wide, widen_e4m3(tokens, 0), widen_e4m3(tokens, 1));
  }
#endif
}

template <Fp8Operands Policy, int kGroups>
__device__ __forceinline__ void multiply_step(const StepOperands& step, ScaleLayout layout,
                                              Sums<kGroups>& sums) {
#if __CUDA_ARCH__ >= 890
  constexpr int kUnrolledParts = 2;
#else
  constexpr int kUnrolledParts = Packed<Policy> ? 1 : 2;  // Converting FP8 takes registers here.
#endif
#pragma unroll
  for (int group = 0; group < kGroups; ++group) {
    if (!step.has(group)) break;
    float partial[2][4] = {};
#pragma unroll kUnrolledParts
    for (int part = 0; part < 2; ++part) {
      std::uint32_t input[4];
      step.load_input<Policy>(input, group, part);
      const Slab slab = step.load_slab<Policy>(part, layout);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        multiply_codes<Policy>(partial[i % 2], slab.fragment[i], input[i / 2 * 2],
                               input[i / 2 * 2 + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float scale = (E5M2Weights<Policy> ? 1.0F : kFp16Deficit) * kFp16Deficit;
      if constexpr (Policy::kBlockScaled) {
        const int token = min(group * kGroupTokens + threadIdx.x % 4 * 2 + i % 2, step.rows - 1);
        scale *= step.strip_scales[i / 4] * step.token_scales[token];
      }
      sums[i / 4][group][i % 4] += partial[i / 4][i % 4] * scale;
    }
  }
}

}  // namespace moefuse::cuda::mma
