// Decodes a band to lines of BF16 pairs with their scales folded in, which are the rows of AMX's
// tiles. Every route gives bf16((code - zero point) * scale).
#pragma once

#include "cpu/isa/amx_tables.h"
#include "cpu/isa/multiply.h"

namespace moefuse::cpu {
namespace {

constexpr int kLineBytes = Decoded<Amx>::kLineBytes;
constexpr int kPairBytes = Amx::kVectors * kLineBytes;  // Two columns of a band, or a token's sums.
constexpr int kStepColumns = 32;
constexpr int kStepBytes = kStepColumns / 2 * kPairBytes;

template <int kBytes>
[[gnu::always_inline]] inline void prefetch(const std::uint8_t* from) {
#pragma GCC unroll 16
  for (int offset = 0; offset < kBytes; offset += kCacheLine) __builtin_prefetch(from + offset);
}

constexpr Indices<std::uint16_t> kInterleave([](unsigned i) { return i / 2 + i % 2 * 16; });

// E2M1's values at the largest E8M0 scale that leaves them finite. An unsigned, saturating
// subtraction lowers their exponents and leaves zero alone, which is why there is no -0.
constexpr int kLargestExponent = 252;
constexpr NibbleTable kLargestE2M1Table = [] {
  float values[16] = {};
  for (int code = 0; code < 16; ++code) values[code] = kE2M1Values[code] * 0x1p125F + 0.0F;
  return NibbleTable(values);
}();

inline Floats load_zero_points(const std::uint8_t* stored) {
  return __builtin_convertvector(same_bits<Amx::Ints>(Amx::load_bytes(stored)) - 128, Floats);
}

template <Element kElement, bool kZeroPoints>
class BandDecoder {
 public:
  BandDecoder(const BandFormat& format, const std::uint8_t* band) : format_(format), next_(band) {}

  [[nodiscard]] const std::uint8_t* next() const { return next_; }

  // Returns the next step's lines, a band's last padded with zeros. On the way it calls
  // between(vector) for each vector in turn.
  template <typename Between>
  [[gnu::always_inline]] const std::uint8_t* decode_step(std::uint8_t* panel,
                                                         const Between& between) {
    if (column_ == group_end_) start_group();
    if (group_end_ - column_ >= kStepColumns) {
      decode<kStepColumns>(panel, between);
      return panel;
    }
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      std::uint8_t* to = panel + half * kStepBytes / 2;
      if (half == 1 && column_ == format_.columns) {
        std::memset(to, 0, kStepBytes / 2);
        between(2);
        between(3);
      } else {
        if (half == 1 && column_ == group_end_) start_group();
        decode<kStepColumns / 2>(to, [&](int v) {
          if (v % 2 == 0) between(2 * half + v / 2);
        });
      }
    }
    return panel;
  }

 private:
  using Codes = Packed<Amx, kElement>;

  [[gnu::always_inline]] void start_group() {
    header_ = next_;
    next_ += format_.header_bytes;
    group_end_ = run_end(format_, column_, format_.group_columns, format_.columns);
    has_shortcut_ = false;
    if constexpr (kElement == Element::kE2M1) {
      // The exponents of the products must stay within BF16's.
      has_shortcut_ =
          format_.scale_kind == ScaleKind::kE8M0 &&
          _mm512_cmpge_epu8_mask(_mm512_sub_epi8(load<__m512i>(header_), _mm512_set1_epi8(1)),
                                 _mm512_set1_epi8(static_cast<char>(kLargestExponent))) == 0;
    } else if constexpr (kElement == Element::kE4M3) {
      has_shortcut_ = format_.scale_kind == ScaleKind::kNone ||
                      (format_.scale_kind == ScaleKind::kTwoBlocks && tables_.scale(header_));
    } else if constexpr (!kZeroPoints) {
      has_shortcut_ = tables_.scale(group_scales<Amx>(format_.scale_kind, header_));
    }
  }

  template <int kColumns, typename Between>
  [[gnu::always_inline]] void decode(std::uint8_t* panel, const Between& between) {
    constexpr int kLines = kColumns / 2 / Codes::kLineSteps;
    const std::uint8_t* from = next_;
    // decoder_of(vector) gives a function from a line of codes and a step to the pairs.
    const auto write_lines = [&](const auto& decoder_of) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int v = 0; v < Amx::kVectors; ++v) {
        between(v);
        const auto decoder = decoder_of(v);
#pragma GCC unroll 8
        for (int line = 0; line < kLines; ++line) {
          const auto codes = load<__m512i>(from + line * kPairBytes + v * kLineBytes);
#pragma GCC unroll 4
          for (int pair = 0; pair < Codes::kLineSteps; ++pair) {
            store(panel + (line * Codes::kLineSteps + pair) * kPairBytes + v * kLineBytes,
                  decoder(codes, pair));
          }
        }
      }
    };
    if (!has_shortcut_) {
      write_lines(by_multiplying());
    } else if constexpr (kElement == Element::kE4M3) {  // NOLINT(bugprone-branch-clone)
      write_lines([&](int v) {
        return [table = Amx::ByteTable(tables_[v])](__m512i codes, int step) {
          return table.decode(codes, step);
        };
      });
    } else if constexpr (kElement == Element::kE2M1) {
      write_lines([header = header_](int v) {
        const Words drop = (kLargestExponent - Amx::load_bytes(header + v * Amx::kLanes)) << 7;
        return [drops = same_bits<__m512i>(drop | drop << 16)](__m512i codes, int step) {
          return _mm512_subs_epu16(Amx::decode_nibbles(kLargestE2M1Table, codes, step), drops);
        };
      });
    } else if constexpr (!kZeroPoints) {
      write_lines([&](int v) {
        return [table = tables_[v]](__m512i codes, int step) { return table.decode(codes, step); };
      });
    }
    next_ += kLines * kPairBytes;
    column_ += kColumns;
  }

  [[gnu::always_inline]] auto by_multiplying() const {
    return [this, scales = group_scales<Amx>(format_.scale_kind, header_)](int v) {
      Floats zero{};
      if constexpr (kZeroPoints) {
        zero = load_zero_points(header_ + format_.header_bytes - (Amx::kVectors - v) * Amx::kLanes);
      }
      return [zero, scale = scales.vectors[v]](__m512i codes, int step) {
        Floats even;
        Floats odd;
        if constexpr (kElement == Element::kE4M3) {
          const auto pairs = same_bits<Words>(Amx::ByteTable(kFullFp8Table).decode(codes, step));
          even = same_bits<Floats>(pairs << 16);
          odd = same_bits<Floats>(pairs & 0xFFFF0000U);
        } else {
          even = Amx::decode_nibble<kElement>(same_bits<Words>(codes), 4 * step);
          odd = Amx::decode_nibble<kElement>(same_bits<Words>(codes), 4 * step + 16);
        }
        even = (kZeroPoints ? even - zero : even) * scale;
        odd = (kZeroPoints ? odd - zero : odd) * scale;
        if constexpr (kElement == Element::kE2M1) {  // Its products are exact in BF16.
          return same_bits<__m512i>(same_bits<Words>(even) >> 16 |
                                    (same_bits<Words>(odd) & 0xFFFF0000U));
        } else {
          return _mm512_permutexvar_epi16(load<__m512i>(&kInterleave), round_to_halves(even, odd));
        }
      };
    };
  }

  BandFormat format_;
  const std::uint8_t* next_;
  const std::uint8_t* header_ = nullptr;
  int column_ = 0;
  int group_end_ = 0;
  bool has_shortcut_ = false;
  std::conditional_t<kElement == Element::kE4M3, Fp8Tables, Int4Tables> tables_;
};

// A band's BF16 lines are read in place, except for a last half step.
class PlainBand {
 public:
  PlainBand(const BandFormat& format, const std::uint8_t* band)
      : next_(band), left_(format.columns) {}

  [[nodiscard]] const std::uint8_t* next() const { return next_; }

  template <typename Between>
  [[gnu::always_inline]] const std::uint8_t* decode_step(std::uint8_t* panel,
                                                         const Between& between) {
#pragma GCC unroll 4
    for (int v = 0; v < Amx::kVectors; ++v) between(v);
    const std::uint8_t* lines = next_;
    next_ += kStepBytes;
    left_ -= kStepColumns;
    if (left_ >= 0) return lines;
    std::memcpy(panel, lines, kStepBytes / 2);
    std::memset(panel + kStepBytes / 2, 0, kStepBytes / 2);
    return panel;
  }

 private:
  const std::uint8_t* next_;
  int left_;
};

template <Element kElement, bool kZeroPoints>
using Decoder =
    std::conditional_t<kElement == Element::kBf16, PlainBand, BandDecoder<kElement, kZeroPoints>>;

}  // namespace
}  // namespace moefuse::cpu
