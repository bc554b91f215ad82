// AVX2 with FMA and F16C.
#include <immintrin.h>

#include "cpu/isa/float_operands.h"
#include "cpu/isa/multiply.h"

namespace moefuse::cpu {
namespace {

struct Avx2 : Vectors<8> {
  static constexpr int kVectors = 2;
  static constexpr int kTileTokens = 6;  // 12 of the 16 registers hold sums.
  static constexpr int kResidentTokens = 1;
  static constexpr int kShortGroupTokens = 6;
  static constexpr int kStreamTokens = 4;

  static Floats fma(Floats left, Floats right, Floats addend) {
    return _mm256_fmadd_ps(left, right, addend);
  }

  static Words load_bytes(const std::uint8_t* from) {
    return same_bits<Words>(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
  }

  static Words load_halves(const std::uint8_t* from) {
    return same_bits<Words>(_mm256_cvtepu16_epi32(load<__m128i>(from)));
  }

  static void store_halves(std::uint16_t* to, Words halves) {
    const auto words = same_bits<__m256i>(halves);
    store(to, _mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
  }

  static Floats load_fp16(const std::uint8_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

  static Floats load_e4m3(const std::uint8_t* from) {
    const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(from)), 7);
    return _mm256_cvtph_ps(shifted & _mm_set1_epi16(kE4M3AsFp16));
  }

  template <Element kElement>
  static Floats decode_nibble(Words words, int position) {
    if constexpr (kElement == Element::kInt4) return signed_nibble<Avx2>(words, position);
    // The permute reads a code's three low bits. Its table holds those bits in bits 28 to 30 too,
    // so that one XOR with the code at the top clears them and brings in the sign.
    const Words table = load<Words>(kE2M1Values) ^ (Words{0, 1, 2, 3, 4, 5, 6, 7} << 28);
    const Words codes = words >> position;
    const __m256i found =
        _mm256_permutevar8x32_epi32(same_bits<__m256i>(table), same_bits<__m256i>(codes));
    return same_bits<Floats>(same_bits<Words>(found) ^ (codes << 28));
  }
};

}  // namespace

const BandKernel kAvx2Kernel = kKernelFor<FloatOperands<Avx2>>;

}  // namespace moefuse::cpu
