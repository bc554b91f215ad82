// Two BF16 values in a 32-bit word, the unit that tensor cores read. The host versions round the
// same way, so that decoders can be tested without a GPU.
#pragma once

#include <cstdint>

#include "formats/scalars.h"

namespace moefuse::cuda {

inline constexpr std::uint32_t kOnes = 0x3F803F80U;
inline constexpr std::uint32_t kNegativeZeros = 0x80008000U;

MOEFUSE_HD float low_value(std::uint32_t pair) { return float_from_bits(pair << 16); }
MOEFUSE_HD float high_value(std::uint32_t pair) { return float_from_bits(pair & 0xFFFF0000U); }

// One half of a pair of FP16 values.
MOEFUSE_HD float fp16_value(std::uint32_t pair, int half) {
  const auto code = static_cast<std::uint16_t>(pair >> (16 * half));
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
  return value;
#else
  return decode_fp16(code);
#endif
}

MOEFUSE_HD std::uint32_t round_pair(float low, float high) {
#ifdef __CUDA_ARCH__
  std::uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return encode_bf16(low) | static_cast<std::uint32_t>(encode_bf16(high)) << 16;
#endif
}

MOEFUSE_HD std::uint32_t multiply_add(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
#ifdef __CUDA_ARCH__
  std::uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
#else
  return round_pair(low_value(a) * low_value(b) + low_value(c),
                    high_value(a) * high_value(b) + high_value(c));
#endif
}

MOEFUSE_HD std::uint32_t multiply(std::uint32_t a, std::uint32_t b) {
  return multiply_add(a, b, kNegativeZeros);
}

// One half in both places. It costs no instruction when it feeds a multiplication.
MOEFUSE_HD std::uint32_t broadcast(std::uint32_t pair, int half) {
#ifdef __CUDA_ARCH__
  std::uint32_t both;
  if (half == 0) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {low, low};}"
        : "=r"(both)
        : "r"(pair));
  } else {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %1; mov.b32 %0, {high, high};}"
        : "=r"(both)
        : "r"(pair));
  }
  return both;
#else
  return (pair >> (16 * half) & 0xFFFFU) * 0x10001U;
#endif
}

// (word & mask) | fill in one instruction: the compiler spends two when both are constants.
MOEFUSE_HD std::uint32_t mask_and_fill(std::uint32_t word, std::uint32_t mask, std::uint32_t fill) {
#ifdef __CUDA_ARCH__
  std::uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xEA;" : "=r"(result) : "r"(word), "r"(mask), "r"(fill));
  return result;
#else
  return (word & mask) | fill;
#endif
}

// The bits of `ones` where the mask has ones, and elsewhere those of `zeros`.
MOEFUSE_HD std::uint32_t select_bits(std::uint32_t mask, std::uint32_t ones, std::uint32_t zeros) {
#ifdef __CUDA_ARCH__
  std::uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE2;" : "=r"(result) : "r"(ones), "r"(mask), "r"(zeros));
  return result;
#else
  return (ones & mask) | (zeros & ~mask);
#endif
}

#ifdef MOEFUSE_MULTIPLY_TO_SHIFT
static __constant__ std::uint32_t powers_of_two[] = {1, 2, 4, 8, 16, 32, 64, 128, 256};
#endif

// Decoders are bound by the pipe for bit operations, so this is best a multiplication. ptxas
// chooses from the whole kernel's counts, so one with long epilogues must hide the factor from it.
MOEFUSE_HD std::uint32_t shift_left(std::uint32_t word, int bits) {
#if defined(MOEFUSE_MULTIPLY_TO_SHIFT) && defined(__CUDA_ARCH__)
  return word * powers_of_two[bits];
#else
  return word << bits;
#endif
}

MOEFUSE_HD constexpr std::uint32_t rotate_left(std::uint32_t word, int bits) {
  return word << (bits & 31) | word >> (-bits & 31);
}

}  // namespace moefuse::cuda
