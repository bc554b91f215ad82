// Tables that are made once for a group's scales, and then turn a code into bf16(code * scale).
#pragma once

#include "cpu/isa/avx512_bf16.h"

namespace moefuse::cpu {
namespace {

using Amx = Avx512Bf16;
using Floats = Amx::Floats;
using Words = Amx::Words;

// The operand of a permute.
template <typename T>
struct alignas(64) Indices {
  T values[64 / sizeof(T)] = {};

  template <typename Rule>
  constexpr explicit Indices(const Rule& rule) {
    for (unsigned i = 0; i < 64 / sizeof(T); ++i) values[i] = rule(i);
  }
};

constexpr Indices<std::uint8_t> kLowBytes([](unsigned i) { return 2 * i; });
constexpr Indices<std::uint8_t> kHighBytes([](unsigned i) { return 2 * i + 1; });

constexpr Fp8Table kFullFp8Table(1.0F);

struct alignas(64) Fp8Values {
  float values[128] = {};

  constexpr Fp8Values() {
    for (int code = 0; code < 128; ++code) {
      values[code] =
          __builtin_bit_cast(float, kFullFp8Table.high[code] << 24 | kFullFp8Table.low[code] << 16);
    }
  }
};

constexpr Fp8Values kFp8Values;

// The 16 values of `first` and then those of `second`.
inline __m512i round_to_halves(Floats first, Floats second) {
  return same_bits<__m512i>(_mm512_cvtne2ps_pbh(second, first));
}

inline void scale_table(float scale, Fp8Table& table) {
  const auto scaled = [&](int code) {
    return round_to_halves(load<Floats>(kFp8Values.values + code) * scale,
                           load<Floats>(kFp8Values.values + code + 16) * scale);
  };
#pragma GCC unroll 2
  for (int code = 0; code < 128; code += 64) {
    const __m512i first = scaled(code);
    const __m512i second = scaled(code + 32);
    store(table.low + code, _mm512_permutex2var_epi8(first, load<__m512i>(&kLowBytes), second));
    store(table.high + code, _mm512_permutex2var_epi8(first, load<__m512i>(&kHighBytes), second));
  }
}

// The table of each vector of E4M3 codes.
class Fp8Tables {
 public:
  const Fp8Table& operator[](int vector) const { return *table_of_[vector]; }

  // Folds in a header of TwoBlocks. Returns false if a vector's rows have two scales.
  bool scale(const std::uint8_t* header) {
    const auto* blocks = reinterpret_cast<const TwoBlocks*>(header);
    for (int v = 0; v < Amx::kVectors; ++v) {
      if (blocks[v].lanes_in_first != Amx::kLanes) return false;
      if (v > 0 && same_bits<int>(blocks[v].first) == same_bits<int>(blocks[v - 1].first)) {
        table_of_[v] = table_of_[v - 1];
      } else {
        scale_table(blocks[v].first, tables_[v]);
        table_of_[v] = &tables_[v];
      }
    }
    return true;
  }

 private:
  const Fp8Table* table_of_[Amx::kVectors] = {&kFullFp8Table, &kFullFp8Table, &kFullFp8Table,
                                              &kFullFp8Table};
  Fp8Table tables_[Amx::kVectors];
};

// An INT4 code other than zero is +-2^j (1 + k/4), with j and k below 4. So a row has only four
// products to round, one for each k, and their bits differ by less than 128. A weight's bits are
//
//   the code's entry    sign, kInt4Top + (j << 7) + k
//   - the row's drop    leaves bits a little below the product's, which end in 4 * row + k
//   + the rest          a byte that those six bits look up, under the scale's sign
//
// Zero's entry is 0 and the subtraction saturates. The first rest is below 128, so that weight is
// subnormal, which AMX reads as zero.
constexpr int kInt4Top = 0x7E00;
constexpr NibbleTable kInt4Entries = [] {
  NibbleTable table(kInt4Values);
  for (std::uint16_t& bits : table.values) {
    if (bits != 0) bits = (bits & 0xFF80) - high_half(1.0F) + kInt4Top + (bits >> 5 & 3);
  }
  return table;
}();

constexpr Indices<std::uint8_t> kLowBytesByRow([](unsigned i) { return i % 4 * 32 + i / 4 * 2; });
constexpr Indices<std::uint32_t> kFourTimesRow([](unsigned row) { return 4 * row * 0x10001; });

struct Int4Table {
  __m512i drops;
  __m512i rests;
  __m512i signs;

  void scale(Floats scales) {
    constexpr unsigned kTwice = 0x10001;
    const Words halves = (same_bits<Words>(scales) & 0xFFFF0000U) | same_bits<Words>(scales) >> 16;
    const Words below = ((halves - 60 * kTwice) & 0x7FC0 * kTwice) | load<Words>(&kFourTimesRow);
    const Words low_bytes = ((below & 0x00FF00FFU) | (below << 8 & 0xFF00FF00U)) + 0x03020100U;
    const __m512i products = _mm512_permutex2var_epi8(
        round_to_halves(scales, scales * 1.25F), load<__m512i>(&kLowBytesByRow),
        round_to_halves(scales * 1.5F, scales * 1.75F));
    drops = same_bits<__m512i>(kInt4Top * kTwice - below);
    rests = _mm512_sub_epi8(products, same_bits<__m512i>(low_bytes));
    signs = same_bits<__m512i>(halves & 0x8000 * kTwice);
  }

  [[nodiscard]] __m512i decode(__m512i codes, int step) const {
    constexpr std::uint64_t kLowOfEachPair = 0x5555555555555555;
    const __m512i below = _mm512_subs_epu16(Amx::decode_nibbles(kInt4Entries, codes, step), drops);
    return _mm512_add_epi16(below,
                            _mm512_mask_permutexvar_epi8(signs, kLowOfEachPair, below, rests));
  }
};

// The table of each vector of INT4 codes without zero points.
class Int4Tables {
 public:
  // Member by member: a copy of the whole would go through the stack.
  Int4Table operator[](int v) const {
    return {tables_[v].drops, tables_[v].rests, tables_[v].signs};
  }

  // Returns false unless every scale is between 2^-63 and 2^65 in size.
  bool scale(const BandRow<Amx>& scales) {
    Words strays{};
#pragma GCC unroll 4
    for (int v = 0; v < Amx::kVectors; ++v) {
      strays |= same_bits<Words>(scales.vectors[v]) - same_bits<unsigned>(0x1p-63F);
      tables_[v].scale(scales.vectors[v]);
    }
    return _mm512_cmpge_epu8_mask(same_bits<__m512i>(strays & 1U << 30), _mm512_set1_epi8(1)) == 0;
  }

 private:
  Int4Table tables_[Amx::kVectors];
};

}  // namespace
}  // namespace moefuse::cpu
