// What the two AVX-512 kernels share.
#pragma once

// GCC 12 takes the deliberately undefined vectors in its own header for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/isa/vectors.h"
#include "formats/matrix.h"

namespace moefuse::cpu {
namespace {

struct Avx512 : Vectors<16> {
  static constexpr int kVectors = 4;
  static constexpr int kTileTokens = 6;  // 24 of the 32 registers hold sums.
  static constexpr int kResidentTokens = 3;
  static constexpr int kShortGroupTokens = 3;
  static constexpr int kStreamTokens = 6;

  static Floats fma(Floats left, Floats right, Floats addend) {
    return _mm512_fmadd_ps(left, right, addend);
  }

  static Words load_bytes(const std::uint8_t* from) {
    return same_bits<Words>(_mm512_cvtepu8_epi32(load<__m128i>(from)));
  }

  static Words load_halves(const std::uint8_t* from) {
    return same_bits<Words>(_mm512_cvtepu16_epi32(load<__m256i>(from)));
  }

  static void store_halves(std::uint16_t* to, Words halves) {
    store(to, _mm512_cvtepi32_epi16(same_bits<__m512i>(halves)));
  }

  static Floats load_fp16(const std::uint8_t* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

  static Floats load_e4m3(const std::uint8_t* from) {
    const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(from)), 7);
    return _mm512_cvtph_ps(shifted & _mm256_set1_epi16(kE4M3AsFp16));
  }

  template <Element kElement>
  static Floats nibble_values() {
    return load<Floats>(kElement == Element::kInt4 ? kInt4Values : kE2M1Values);
  }

  template <Element kElement>
  static Floats decode_nibble(Words words, int position) {
    return _mm512_permutexvar_ps(same_bits<__m512i>(words >> position), nibble_values<kElement>());
  }
};

}  // namespace
}  // namespace moefuse::cpu
