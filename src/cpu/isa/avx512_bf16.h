// AVX-512 with BF16 dot products and VBMI's byte permutes: one step is two columns.
#pragma once

#include "cpu/isa/avx512.h"
#include "cpu/kernel.h"

namespace moefuse::cpu {
namespace {

constexpr std::uint16_t high_half(float value) {
  return __builtin_bit_cast(std::uint32_t, value) >> 16;
}

// A 16-bit permute reads five bits, so the 16 values appear twice and a code needs no mask.
struct alignas(64) NibbleTable {
  std::uint16_t values[32] = {};

  constexpr explicit NibbleTable(const float (&numbers)[16]) {
    for (int index = 0; index < 32; ++index) values[index] = high_half(numbers[index % 16]);
  }
};

// The two bytes of the BF16 for each E4M3 magnitude.
struct alignas(64) Fp8Table {
  std::uint8_t low[128] = {};
  std::uint8_t high[128] = {};

  Fp8Table() = default;

  constexpr explicit Fp8Table(float divisor) {
    for (int code = 0; code < 128; ++code) {
      const int units = code < 8 ? code : (8 + code % 8) << (code / 8 - 1);  // Of 2^-9.
      const std::uint16_t bits = high_half(static_cast<float>(units) / 512 / divisor);
      low[code] = bits & 0xFFU;
      high[code] = bits >> 8;
    }
  }
};

constexpr NibbleTable kE2M1Table(kE2M1Values);
constexpr NibbleTable kInt4Table(kInt4Values);
constexpr Fp8Table kFp8Table(kE4M3Shortfall);

struct Avx512Bf16 : Avx512 {
  using Input = std::uint16_t;
  using Operand = __m512bh;  // As __m512i, each use would be a copy that takes a register.
  static constexpr int kStepColumns = 2;

  static Operand broadcast(const Input* input) {
    return same_bits<Operand>(_mm512_set1_epi32(load<int>(input)));
  }

  static Operand ones() { return same_bits<Operand>(_mm512_set1_epi16(high_half(1.0F))); }

  static Floats dot(Floats sums, Operand weights, Operand inputs) {
    return _mm512_dpbf16_ps(sums, weights, inputs);
  }

  // An Fp8Table in registers.
  struct ByteTable {
    __m512i low[2];
    __m512i high[2];

    explicit ByteTable(const Fp8Table& table)
        : low{load<__m512i>(table.low), load<__m512i>(table.low + 64)},
          high{load<__m512i>(table.high), load<__m512i>(table.high + 64)} {}

    // The sign of each code flips that of its entry.
    [[nodiscard]] __m512i decode(__m512i codes, int step) const {
      constexpr int kFirstXorBothOthers = 0x78;
      const __m512i lows = _mm512_permutex2var_epi8(low[0], codes, low[1]);
      const __m512i highs =
          _mm512_ternarylogic_epi32(_mm512_permutex2var_epi8(high[0], codes, high[1]), codes,
                                    _mm512_set1_epi8(-128), kFirstXorBothOthers);
      return step == 0 ? _mm512_unpacklo_epi8(lows, highs) : _mm512_unpackhi_epi8(lows, highs);
    }
  };

  static __m512i decode_nibbles(const NibbleTable& table, __m512i codes, int step) {
    const auto shifted = same_bits<__m512i>(same_bits<Words>(codes) >> (4 * step));
    return _mm512_permutexvar_epi16(shifted, load<__m512i>(table.values));
  }

  template <Element kElement>
  static Operand decode(const std::uint8_t* line, int step) {
    return same_bits<Operand>(decode_bits<kElement>(line, step));
  }

  template <Element kElement>
  static __m512i decode_bits(const std::uint8_t* line, int step) {
    const auto codes = load<__m512i>(line);
    if constexpr (kElement == Element::kBf16) {
      return codes;
    } else if constexpr (kElement == Element::kE4M3) {
      return ByteTable(kFp8Table).decode(codes, step);
    } else {
      static_assert(kElement == Element::kE2M1 || kElement == Element::kInt4,
                    "this element needs a decoder");
      return decode_nibbles(kElement == Element::kInt4 ? kInt4Table : kE2M1Table, codes, step);
    }
  }
};

}  // namespace
}  // namespace moefuse::cpu
