// AMX's sums to the bit, in AVX-512, for so few tokens that writing a panel and loading it into the
// tiles would take longer than memory does.
//
// AMX sums a step's even and odd columns apart, by FMAs, adds the two, and adds that to the total.
// So does this. A scale that is a power of two can wait until the end of the step. The two differ
// only where a value leaves FP32's normal range, so inputs and scales must stay well inside it.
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

// Below, `unit` points to a vector's first line of eight columns.
inline Floats look_up_nibbles(Floats values, const std::uint8_t* unit, int column) {
  const int position = column / 2 * 4 + column % 2 * 16;
  // A load does the whole bytes of the shift. It ends inside the band, whose footer follows.
  const Words codes = load<Words>(unit + position / 8) >> position % 8;
  return _mm512_permutexvar_ps(same_bits<__m512i>(codes), values);
}

inline Floats look_up_bytes(const Fp8Table& table, const std::uint8_t* unit, int column) {
  const auto codes = load<__m512i>(unit + column / 4 * kPairBytes);
  const auto pairs = same_bits<Words>(Amx::ByteTable(table).decode(codes, column / 2 % 2));
  return same_bits<Floats>(column % 2 == 0 ? pairs << 16 : pairs & 0xFFFF0000U);
}

// What a kind of weights does unless it says otherwise. Each adds multiplier(header, vector), which
// gives a function that adds the product of a column and an input to a chain.
template <Element kKind>
struct Imitated {
  static constexpr Element kElement = kKind;
  static constexpr int kRunColumns = kStepColumns;  // Of a step, that share a header.

  static bool start_group(const std::uint8_t* /*header*/) { return true; }
  static bool stayed_in_range() { return true; }

  static Floats add_step(Floats sum, Floats total, const std::uint8_t* /*header*/, int /*v*/) {
    return total + sum;
  }
};

template <Element kElement>
struct Unscaled : Imitated<kElement> {
  static auto multiplier(const std::uint8_t* /*header*/, int /*v*/) {
    return [](const std::uint8_t* unit, int column, Floats x, Floats chain) {
      return Amx::fma(kElement == Element::kE4M3
                          ? look_up_bytes(kFullFp8Table, unit, column)
                          : look_up_nibbles(Amx::nibble_values<kElement>(), unit, column),
                      x, chain);
    };
  }
};

template <Element kElement>
struct PowerScaled : Unscaled<kElement> {
  // Exponents from 96 to 159.
  static bool start_group(const std::uint8_t* header) {
    return _mm512_cmpge_epu8_mask(_mm512_sub_epi8(load<__m512i>(header), _mm512_set1_epi8(96)),
                                  _mm512_set1_epi8(64)) == 0;
  }

  static Floats add_step(Floats sum, Floats total, const std::uint8_t* header, int v) {
    return Amx::fma(sum, same_bits<Floats>(Amx::load_bytes(header + v * Amx::kLanes) << 23), total);
  }
};

struct Fp8Blocks : Imitated<Element::kE4M3> {
  Fp8Tables tables;

  bool start_group(const std::uint8_t* header) {
    const auto* blocks = reinterpret_cast<const TwoBlocks*>(header);
    for (int v = 0; v < Amx::kVectors; ++v) {
      if (!(blocks[v].first >= 0x1p-32F && blocks[v].first <= 0x1p32F)) return false;
    }
    return tables.scale(header);
  }

  [[nodiscard]] auto multiplier(const std::uint8_t* /*header*/, int v) const {
    return [&table = tables[v]](const std::uint8_t* unit, int column, Floats x, Floats chain) {
      return Amx::fma(look_up_bytes(table, unit, column), x, chain);
    };
  }
};

// A code times its scale is exact, and so is a code times an input. One token takes the second
// product, which the band's vectors share.
template <bool kOneToken>
struct Nvfp4 : Imitated<Element::kE2M1> {
  static constexpr int kRunColumns = 16;

  static auto multiplier(const std::uint8_t* header, int v) {
    return [scale = Amx::load_e4m3(header + v * Amx::kLanes)](const std::uint8_t* unit, int column,
                                                              Floats x, Floats chain) {
      const Floats values = Amx::nibble_values<kElement>();
      return kOneToken ? Amx::fma(look_up_nibbles(values * x, unit, column), scale, chain)
                       : Amx::fma(look_up_nibbles(values, unit, column) * scale, x, chain);
    };
  }
};

// A weight w is rounded to BF16 by adding it to 2^16 w, and taking that away again.
template <ScaleKind kKind>
struct Int4WithZeroPoints : Imitated<Element::kInt4> {
  RangeCheck<32> range;

  [[nodiscard]] bool stayed_in_range() const { return range.holds(); }

  auto multiplier(const std::uint8_t* header, int v) {
    constexpr int kScaleBytes = (kKind == ScaleKind::kFp32 ? 4 : 2) * Amx::kLanes;
    const Floats scale = group_scales<Amx>(kKind, header + v * kScaleBytes).vectors[0];
    const Floats zero = load_zero_points(header + Amx::kVectors * kScaleBytes + v * Amx::kLanes);
    range.add(scale);
    return [scale, zero, offset = -zero * scale](const std::uint8_t* unit, int column, Floats x,
                                                 Floats chain) {
      const Floats code = look_up_nibbles(Amx::nibble_values<kElement>(), unit, column);
      if constexpr (kKind == ScaleKind::kFp32) {
        // The sum may reach the next power of two, where 2^16 w would lose its last bit.
        const Floats weight = (code - zero) * scale;
        const Floats sum = weight * 65537.0F;
        return Amx::fma(sum - (sum - weight), x, chain);
      } else {  // The offset and the weight are exact.
        const Floats weight = Amx::fma(code, scale, offset);
        return Amx::fma(Amx::fma(weight, splat<Amx>(-65536.0F), weight * 65537.0F), x, chain);
      }
    };
  }
};

// Adds one step of `kWidth` vectors to the totals. Returns the step's end.
template <int kTokens, int kWidth, typename Weights>
[[gnu::always_inline]] inline const std::uint8_t* imitate_step(
    Weights& weights, const std::uint8_t* header, const std::uint8_t* unit, int first_vector,
    const float (&x)[kTokens][kStepColumns], BandRow<Amx>* totals) {
  constexpr int kUnitBytes = Packed<Amx, Weights::kElement>::kUnitBytes;
  constexpr int kShareBytes = kUnitBytes / Amx::kVectors;
  Floats chains[kTokens][2][kWidth] = {};
#pragma GCC unroll 2
  for (int run = 0; run < kStepColumns; run += Weights::kRunColumns) {
    if (run > 0) {
      header = unit;
      unit += kLineBytes;
      prefetch<kLineBytes>(header + kPrefetchBytes);
    }
    const auto of = [&](int v) { return weights.multiplier(header, first_vector + v % kWidth); };
    const decltype(of(0)) multipliers[] = {of(0), of(1), of(2), of(3)};
    int first = run;
    asm("" : "+r"(first));  // Hides the count, or the compiler would unroll this and spill.
    for (; first < run + Weights::kRunColumns; first += kUnitColumns) {
      prefetch<kWidth * kShareBytes>(unit + first_vector * kShareBytes + kPrefetchBytes);
#pragma GCC unroll 8
      for (int column = 0; column < kUnitColumns; ++column) {
#pragma GCC unroll 4
        for (int v = 0; v < kWidth; ++v) {
#pragma GCC unroll 4
          for (int t = 0; t < kTokens; ++t) {
            Floats& chain = chains[t][column % 2][v];
            chain = multipliers[v](unit + (first_vector + v) * kLineBytes, column,
                                   splat<Amx>(x[t][first + column]), chain);
          }
        }
      }
      unit += kUnitBytes;
    }
  }
#pragma GCC unroll 4
  for (int v = 0; v < kWidth; ++v) {
#pragma GCC unroll 4
    for (int t = 0; t < kTokens; ++t) {
      Floats& total = totals[t].vectors[first_vector + v];
      total = weights.add_step(chains[t][0][v] + chains[t][1][v], total, header, first_vector + v);
    }
  }
  return unit;
}

template <typename Weights, int kTokens>
[[gnu::noinline, gnu::flatten]] bool imitate_band(const BandTask& task, const std::uint8_t* band,
                                                  BandRow<Amx>* __restrict totals) {
  constexpr int kWidth = kTokens == 1 ? 4 : 2;  // As many as the registers allow.
  const BandFormat format = task.format;
  Weights weights;
  RangeCheck<60> range;
  const std::uint8_t* header = nullptr;
  std::memset(totals, 0, kTokens * sizeof *totals);
  for (int column = 0; column < format.columns; column += kStepColumns) {
    alignas(kCacheLine) float x[kTokens][kStepColumns];
    for (int t = 0; t < kTokens; ++t) {
      for (int first = 0; first < kStepColumns; first += Amx::kLanes) {
        const Floats values =
            load_floats<Amx>(static_cast<const std::uint16_t*>(task.inputs[t]) + column + first);
        range.add(values);
        store(x[t] + first, values);
      }
    }
    if (column == 0 || ((column + format.column_offset) & (format.group_columns - 1)) == 0) {
      header = band;
      band += format.header_bytes;
      for (const std::uint8_t* line = header; line < band; line += kCacheLine)
        __builtin_prefetch(line + kPrefetchBytes);
      if (!weights.start_group(header)) return false;
    }
    const std::uint8_t* step = band;
#pragma GCC unroll 1
    for (int v = 0; v < Amx::kVectors; v += kWidth) {
      band = imitate_step<kTokens, kWidth>(weights, header, step, v, x, totals);
    }
  }
  return range.holds() && weights.stayed_in_range();
}

template <typename Weights, int kMostTokens>
bool imitate(const BandTask& task, const std::uint8_t* band, BandRow<Amx>* totals) {
  if (task.tokens == kMostTokens) return imitate_band<Weights, kMostTokens>(task, band, totals);
  if constexpr (kMostTokens > 1) return imitate<Weights, kMostTokens - 1>(task, band, totals);
  return false;
}

// Returns false if the tiles must do the band. Each kind of weights is imitated for as many tokens
// as that is the faster way. BF16 and INT4 without zero points never are.
template <Element kElement, bool kZeroPoints>
bool imitate_tiles(const BandTask& task, const std::uint8_t* band, BandRow<Amx>* totals) {
  using enum ScaleKind;
  if ((task.format.columns | task.format.column_offset) % kStepColumns != 0) return false;
  const ScaleKind kind = task.format.scale_kind;
  if constexpr (kElement == Element::kE4M3) {
    if (kind == kNone) return imitate<Unscaled<kElement>, 2>(task, band, totals);
    if (kind == kE8M0) return imitate<PowerScaled<kElement>, 4>(task, band, totals);
    if (kind == kTwoBlocks) return imitate<Fp8Blocks, 1>(task, band, totals);
  } else if constexpr (kElement == Element::kE2M1) {
    if (kind == kE8M0) return imitate<PowerScaled<kElement>, 2>(task, band, totals);
    if (kind == kE4M3 && task.tokens == 1) return imitate_band<Nvfp4<true>, 1>(task, band, totals);
    if (kind == kE4M3 && task.tokens == 2) return imitate_band<Nvfp4<false>, 2>(task, band, totals);
  } else if constexpr (kElement == Element::kInt4 && kZeroPoints) {
    if (kind == kBf16) return imitate<Int4WithZeroPoints<kBf16>, 3>(task, band, totals);
    if (kind == kFp16) return imitate<Int4WithZeroPoints<kFp16>, 3>(task, band, totals);
    if (kind == kFp32) return imitate<Int4WithZeroPoints<kFp32>, 2>(task, band, totals);
  }
  return false;
}

}  // namespace
}  // namespace moefuse::cpu
