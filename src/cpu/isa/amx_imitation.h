// AMX's sums to the bit, in AVX-512, where decoding a panel would take longer than memory does.
#pragma once

#include "cpu/isa/amx_decoder.h"

namespace moefuse::cpu {
namespace {

// Whether all the values are zero, or between 2^-kRange and 2^kRange in size.
template <int kRange>
class RangeCheck {
 public:
  void add(Floats values) {
    const Words size = same_bits<Words>(values) & 0x7FFFFFFFU;
    least_ = size - 1 < least_ ? size - 1 : least_;
    most_ = size > most_ ? size : most_;
  }

  [[nodiscard]] bool holds() const {
    bool all = true;
    for (int lane = 0; lane < Amx::kLanes; ++lane) {
      all &= least_[lane] >= (127U - kRange) << 23 && most_[lane] <= (127U + kRange) << 23;
    }
    return all;
  }

 private:
  Words least_ = ~Words{};
  Words most_{};
};

// MXFP4 for a token or two, without a panel. AMX sums a step's even and odd columns apart, by FMAs,
// adds the two, and adds that to the total. So does this, and a scale that is a power of two can
// wait until the end. Returns false if something could have left FP32's range, where they differ.
template <int kTokens>
[[gnu::noinline]] bool imitate_tiles(const BandTask& task, const std::uint8_t* band,
                                     BandRow<Amx>* totals) {
  BandRow<Amx> sums[kTokens] = {};
  RangeCheck<60> range;
  __m512i strays{};
  for (int column = 0; column < task.format.columns; column += kStepColumns) {
    alignas(kCacheLine) float x[kTokens][kStepColumns];
    for (int t = 0; t < kTokens; ++t) {
      for (int first = 0; first < kStepColumns; first += Amx::kLanes) {
        const Floats values =
            load_floats<Amx>(static_cast<const std::uint16_t*>(task.inputs[t]) + column + first);
        range.add(values);
        store(x[t] + first, values);
      }
    }
    const std::uint8_t* header = band;
    prefetch<kLineBytes>(header + kPrefetchBytes);
    band += kLineBytes;
    Floats chains[kTokens][2][Amx::kVectors] = {};
#pragma GCC unroll 1
    for (int first = 0; first < kStepColumns; first += kUnitColumns, band += kPairBytes) {
      prefetch<kPairBytes>(band + kPrefetchBytes);
#pragma GCC unroll 8
      for (int i = 0; i < kUnitColumns; ++i) {
#pragma GCC unroll 4
        for (int v = 0; v < Amx::kVectors; ++v) {
          const Floats codes = Amx::decode_nibble<Element::kE2M1>(
              load<Words>(band + v * kLineBytes), i / 2 * 4 + i % 2 * 16);
#pragma GCC unroll 2
          for (int t = 0; t < kTokens; ++t) {
            chains[t][i % 2][v] = Amx::fma(codes, splat<Amx>(x[t][first + i]), chains[t][i % 2][v]);
          }
        }
      }
    }
    // Exponents from 96 to 159 leave the top two bits clear.
    strays |= _mm512_sub_epi8(load<__m512i>(header), _mm512_set1_epi8(96));
#pragma GCC unroll 4
    for (int v = 0; v < Amx::kVectors; ++v) {
      const auto scale = same_bits<Floats>(Amx::load_bytes(header + v * Amx::kLanes) << 23);
#pragma GCC unroll 2
      for (int t = 0; t < kTokens; ++t) {
        sums[t].vectors[v] = Amx::fma(chains[t][0][v] + chains[t][1][v], scale, sums[t].vectors[v]);
      }
    }
  }
  for (int t = 0; t < kTokens; ++t) copy_row(sums[t], totals[t]);
  return range.holds() && _mm512_cmpge_epu8_mask(strays, _mm512_set1_epi8(64)) == 0;
}

}  // namespace
}  // namespace moefuse::cpu
