// Four-bit weights to FP8, for layers whose activations are FP8 codes.
//
// A fragment is 32 columns wide here, so a slab is 64 and a chunk 128. A register holds four
// adjacent columns, and a word of codes is a lane's two registers of one row:
//
//                  columns 4t..4t+3    columns 4t+16..4t+19
//     row g           register 0           register 2
//     row g + 8       register 1           register 3
//
// Each slab is its words, [32 columns][lane][strip][row g, row g + 8], and then its scales in the
// same order, with g in the place of the lane. Block scales go into the FP8 values, less the gain.
// Zeros decode to zeros under any stored scale, so a scale block of them keeps its own scale.
//
// An adaptive layer decodes the same bytes to BF16 too, so it changes no code or scale. Its columns
// are in the codec's kAdaptiveOrder, in which a lane's codes are also those of its BF16 fragments.
#pragma once

#include "cuda/weights/codecs/chunk.h"
#include "formats/quantizers.h"

namespace moefuse::cuda {

// Byte i of the result is the byte of (low, high) that nibble i of `selectors` names, from 0 to 7.
// With 8 added, it is eight copies of that byte's top bit.
MOEFUSE_HD std::uint32_t pick_bytes(std::uint32_t low, std::uint32_t high,
                                    std::uint32_t selectors) {
  std::uint32_t bytes = 0;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
#else
  for (int i = 0; i < 4; ++i) {
    const std::uint32_t index = selectors >> (4 * i) & 7U;
    const std::uint32_t byte = (index < 4 ? low : high) >> (index % 4 * 8) & 0xFFU;
    bytes |= ((selectors >> (4 * i) & 8U) == 0 ? byte : (byte >> 7) * 0xFFU) << (8 * i);
  }
#endif
  return bytes;
}

// The least power of two that is at least `value`, and far from FP32's subnormals.
MOEFUSE_HD float power_of_two_above(float value) {
  return float_from_bits((bits_of(at_least(value, 0x1p-110F)) + 0x7FFFFFU) & kInfinityBits);
}

MOEFUSE_HD bool is_e4m3(float value) { return decode_e4m3(encode_e4m3(value)) == value; }

// What the codecs below share. Each has kScaleBits for one row of a fragment, and gives:
//   row_scales(source, at), row_codes(source, at)   of the row of a fragment that starts at `at`
//   decode_row(word, scales, index)                 its registers; its scales are field `index`
//   weight_of(word, i), scale_of(stored, gain, is_zero)   the inverses of row_codes and row_scales
template <typename Codec, int kScaleBits>
struct ToFp8 {
  static constexpr bool kFp8 = true;
  static constexpr bool kBlockScaled = false;
  static constexpr bool kGainNeedsScales = true;
  static constexpr bool kMayLose = true;
  static constexpr int kCodeBytes = 2048;
  static constexpr int kSlabCodeBytes = kCodeBytes / 2;
  static constexpr int kSlabBytes = kSlabCodeBytes + 8 * kScaleBits;
  static constexpr int kRowsPerWord = 32 / kScaleBits;
  using Scales = Words<4 / kRowsPerWord>;

  struct Stored {
    Words<4> codes[2];
    Scales scales[2];
  };

  MOEFUSE_HD static constexpr int scale_bytes(ScaleLayout /*layout*/) { return 16 * kScaleBits; }

  MOEFUSE_HD static std::uint32_t code_word(const ChunkSource& source, int index) {
    const int first_column = index / (kSlabBytes / 4) * 64;
    index %= kSlabBytes / 4;
    if (index < kSlabCodeBytes / 4) {
      const int lane = index / 4 % 32;
      return Codec::row_codes(source, {index / 2 % 2, lane / 4 + index % 2 * 8,
                                       first_column + index / 128 * 32 + lane % 4 * 4});
    }
    std::uint32_t word = 0;
    for (int i = 0; i < kRowsPerWord; ++i) {
      const int field = (index - kSlabCodeBytes / 4) * kRowsPerWord + i;
      const Position at{field / 2 % 2, field / 4 % 8 + field % 2 * 8,
                        first_column + field / 32 * 32};
      word |= Codec::row_scales(source, at) << (i * kScaleBits);
    }
    return word;
  }

  MOEFUSE_HD static std::uint32_t scale_word(const ChunkSource& source, int index) {
    return code_word(source, kCodeBytes / 4 + index);
  }

  MOEFUSE_HD static const std::uint8_t* slab_of(const std::uint8_t* chunk, int slab) {
    return chunk + std::ptrdiff_t{slab} * kSlabBytes;
  }

  MOEFUSE_HD static std::uint32_t code_at(const std::uint8_t* chunk, Position at) {
    const int lane = at.row % 8 * 4 + at.column % 16 / 4;
    return Codec::weight_of(
        load_as<std::uint32_t>(slab_of(chunk, at.column / 64),
                               (at.column / 32 % 2 * 32 + lane) * 4 + at.lane_row()),
        at.column / 16 % 2 * 4 + at.column % 4);
  }

  MOEFUSE_HD static std::uint32_t scale_at(const std::uint8_t* chunk, Position at,
                                           ScaleLayout /*layout*/, float gain) {
    constexpr int kBlockBits = kScaleBits * Codec::kBlockColumns / 32;
    const int field = at.column / 32 % 2 * 32 + at.row % 8 * 4 + at.lane_row();
    const int bit = field * kScaleBits + at.column % 32 / Codec::kBlockColumns * kBlockBits;
    const auto word =
        load_as<std::uint32_t>(slab_of(chunk, at.column / 64) + kSlabCodeBytes, bit / 32);
    std::uint32_t codes = 0;
    for (int i = 0; i < Codec::kBlockColumns; ++i) codes |= code_at(chunk, at.right(i));
    return Codec::scale_of(word >> bit % 32 & ((1U << kBlockBits) - 1), gain,
                           (codes & Codec::kMagnitudeBits) == 0);
  }

  // Whether the scale block of `at` is zeros, under a finite scale.
  MOEFUSE_HD static bool is_zero(const ChunkSource& source, Position at) {
    return std::isfinite(source.scale(at)) &&
           source.is_zero(at.right(-(at.column % Codec::kBlockColumns)), Codec::kBlockColumns,
                          Codec::kMagnitudeBits);
  }

  MOEFUSE_HD static Stored load(const std::uint8_t* chunk, int slab, int lane,
                                ScaleLayout /*layout*/) {
    Stored stored;
    for (int i = 0; i < 2; ++i) {
      stored.codes[i] = load_as<Words<4>>(slab_of(chunk, slab), i * 32 + lane);
      stored.scales[i] = load_as<Scales>(slab_of(chunk, slab) + kSlabCodeBytes, i * 8 + lane / 4);
    }
    return stored;
  }

  MOEFUSE_HD static Slab decode(const Stored& stored, ScaleLayout /*layout*/) {
    Slab slab;
    for (int i = 0; i < 8; ++i) {
      const Words<2> row =
          Codec::decode_row(stored.codes[i / 4].word[i % 4],
                            stored.scales[i / 4].word[i % 4 / kRowsPerWord], i % kRowsPerWord);
      slab.fragment[i / 2][i % 2] = row.word[0];
      slab.fragment[i / 2][i % 2 + 2] = row.word[1];
    }
    return slab;
  }

  // Weight i of the eight in the word that starts at `at`.
  MOEFUSE_HD static Position place(Position at, int i) {
    return {at.strip, at.row, at.column + i / 4 * 16 + i % 4};
  }
};

// E2M1 codes select among eight FP8 magnitudes, which already hold the scale. A nibble is a
// magnitude, and its top bit a sign that one mask finds, in the word or the word moved by 4.
// kAdaptive costs three more instructions a word, and saves BF16's decoder about as many.
//
//                                   kAdaptive
//   nibble         7 6 5 4 3 2 1 0  7 6 5 4 3 2 1 0
//   magnitude of   7 6 5 4 3 2 1 0  7 6 3 2 5 4 1 0
//   sign of        3 7 2 6 1 5 0 4  3 6 2 5 1 4 0 7
//
// A stored scale has bit 7 set if it is at least kLeastScale. Under a smaller one kAdaptive decodes
// zeros, and otherwise packing rounds the codes to that scale.
template <typename Codec, int kScaleBits, bool kAdaptive>
struct E2M1ToFp8 : ToFp8<Codec, kScaleBits> {
  static constexpr std::uint32_t kMagnitudeBits = 7;
  static constexpr ColumnOrder kAdaptiveOrder{1};

  // The scale that is stored, relative to the gain.
  MOEFUSE_HD static float table_scale(const ChunkSource& source, Position at) {
    const float scale = std::fabs(source.scale(at)) / source.gain_of(at);
    return at_least(at_most(scale, Codec::kLargestScale),
                    kAdaptive ? Codec::kLeastStored : Codec::kLeastScale);
  }

  MOEFUSE_HD static constexpr int magnitude_bit(int i) {
    return kAdaptive ? i % 2 * 4 + i / 2 % 2 * 16 + i / 4 * 8 : 4 * i;
  }
  MOEFUSE_HD static constexpr int sign_bit(int i) {
    return (i % 4 * 8 + 7 + i / 4 * (kAdaptive ? 4 : -4)) % 32;
  }

  MOEFUSE_HD static std::uint32_t row_codes(const ChunkSource& source, Position first) {
    std::uint32_t word = 0;
    for (int half = 0; half < 2; ++half) {
      const Position start = E2M1ToFp8::place(first, 4 * half);
      const float scale = source.scale(start);
      float ratio = at_most(scale / source.gain_of(start) / table_scale(source, start), 1.0F);
      if (ratio != 1.0F && E2M1ToFp8::is_zero(source, start)) ratio = 1.0F;
      if (kAdaptive && scale > 0) ratio = 1.0F;
      for (int i = 4 * half; i < 4 * half + 4; ++i) {
        std::uint32_t code = source.code(E2M1ToFp8::place(first, i));
        if (ratio != 1.0F) {
          code = std::isnan(scale) ? Codec::kNanCode : encode_e2m1(decode_e2m1(code) * ratio);
        }
        word |= (code & 7U) << magnitude_bit(i) | code >> 3 << sign_bit(i);
      }
    }
    return word;
  }

  MOEFUSE_HD static std::uint32_t weight_of(std::uint32_t word, int i) {
    return (word >> magnitude_bit(i) & 7U) | (word >> sign_bit(i) & 1U) << 3;
  }

  // `kept` is 0xFF in the bytes whose scales are large enough.
  MOEFUSE_HD static Words<2> look_up(std::uint32_t word, std::uint32_t kept, Words<2> first,
                                     Words<2> second) {
    const std::uint32_t magnitudes = word & (kAdaptive ? kept : ~0U) & 0x77777777U;
    const auto values = [&](Words<2> table, int half) {
      const std::uint32_t selectors =
          kAdaptive ? pick_bytes(magnitudes, 0, 0x4420 + 0x11 * half) : magnitudes >> 16 * half;
      return pick_bytes(table.word[0], table.word[1], selectors);
    };
    return {mask_and_fill(word, 0x80808080U, values(first, 0)),
            mask_and_fill(kAdaptive ? rotate_left(word, -4) : shift_left(word, 4), 0x80808080U,
                          values(second, 1))};
  }
};

// To E5M2, which holds every code exactly under 27 successive scales, stored as 0x80 to 0x9A. With
// s for 4 * (stored - 0x7F):
//
//   magnitude   0   0.5   1     1.5   2     3      4      6
//   byte        0   s     s+4   s+6   s+8   s+10   s+12   s+14
//
// A NaN scale is stored so that kNanCode's byte is NaN, here and below.
template <bool kAdaptive>
struct Mxfp4Tables : E2M1ToFp8<Mxfp4Tables<kAdaptive>, 8, kAdaptive> {
  static constexpr bool kE5M2 = true;
  static constexpr int kBlockColumns = 32;
  static constexpr float kLeastScale = 0x1p-13F;
  static constexpr float kLeastStored = 0x1p-126F;
  static constexpr float kLargestScale = 0x1p13F;
  static constexpr std::uint32_t kNanCode = 7;
  // Added to a stored scale, it gives an exponent field: 254 for the largest, and 255 for NaN
  // alone.
  static constexpr std::uint32_t kFieldExcess = 100;

  MOEFUSE_HD static float gain(float largest) {
    return power_of_two_above(largest / kLargestScale);
  }
  MOEFUSE_HD static bool keeps(float scale, float gain) { return !(scale / gain < kLeastScale); }

  // From E8M0 to that field. The scales of zeros may wrap round.
  MOEFUSE_HD static std::uint32_t shift(float gain) { return 241 - (bits_of(gain) >> 23); }

  MOEFUSE_HD static std::uint32_t row_scales(const ChunkSource& source, Position at) {
    const std::uint32_t byte = source.scale_bits<std::uint8_t>(at);
    if (byte == 0xFF) return byte - kFieldExcess;
    if (!kAdaptive && !keeps(source.scale(at), source.gain_of(at)) &&
        !Mxfp4Tables::is_zero(source, at))
      return 0x80;
    return ((byte + shift(source.gain_of(at))) % 0xFF - kFieldExcess) & 0xFFU;
  }

  MOEFUSE_HD static std::uint32_t scale_of(std::uint32_t stored, float gain, bool /*is_zero*/) {
    const std::uint32_t field = (stored + kFieldExcess) & 0xFFU;
    return field == 0xFF ? field : (field + 0xFF - shift(gain)) % 0xFF;
  }

  MOEFUSE_HD static Words<2> decode_row(std::uint32_t word, std::uint32_t scales, int index) {
    const std::uint32_t stored = pick_bytes(scales, 0, 0x4440 + index);
    const Words<2> table{stored * 0x04040400U + (0x06040000U - 0x7FU * 0x04040400U),
                         stored * 0x04040404U + (0x0E0C0A08U - 0x7FU * 0x04040404U)};
    return Mxfp4Tables::look_up(word, pick_bytes(scales, 0, 0x8888 + 0x1111 * index), table, table);
  }
};

// To E4M3. A stored scale is 120 more than the byte s for 0.5. With 8 for a doubling, and t for
// s + 1 where s has a mantissa from 1 to 5, whose product with 1.5 rounds that much higher:
//
//   magnitude   0   0.5   1     1.5    2      3      4      6
//   byte        0   s     s+8   t+12   s+16   t+20   s+24   t+28
template <bool kAdaptive>
struct Nvfp4Tables : E2M1ToFp8<Nvfp4Tables<kAdaptive>, 16, kAdaptive> {
  static constexpr bool kE5M2 = false;
  static constexpr int kBlockColumns = 16;
  static constexpr float kLeastScale = 0x1p-5F;
  static constexpr float kLeastStored = 0x1p-21F;
  static constexpr float kLargestScale = 72.0F;
  static constexpr std::uint32_t kNanCode = 1;

  MOEFUSE_HD static float gain(float largest) {
    return power_of_two_above(largest / kLargestScale);
  }
  MOEFUSE_HD static bool keeps(float scale, float gain) {
    return scale == 0 || std::isnan(scale) ||
           (scale / gain >= kLeastScale && is_e4m3(1.5F * scale / gain));
  }

  MOEFUSE_HD static std::uint32_t row_scales(const ChunkSource& source, Position first) {
    std::uint32_t bytes = 0;
    for (int half = 0; half < 2; ++half) {
      const Position at = Nvfp4Tables::place(first, 4 * half);
      const std::uint32_t byte =
          Nvfp4Tables::is_zero(source, at)
              ? source.scale_bits<std::uint8_t>(at) & 0x7FU
              : (bits_of(Nvfp4Tables::table_scale(source, at)) - bits_of(kLeastStored)) >> 20;
      bytes |= (std::isnan(source.scale(at)) ? 0xF7U : byte) << (8 * half);
    }
    return bytes;
  }

  MOEFUSE_HD static std::uint32_t scale_of(std::uint32_t stored, float gain, bool is_zero) {
    return is_zero ? stored
                   : encode_e4m3(float_from_bits(bits_of(kLeastStored) + (stored << 20)) * gain);
  }

  MOEFUSE_HD static Words<2> decode_row(std::uint32_t word, std::uint32_t scales, int index) {
    const std::uint32_t s = scales & 0x7F7F7F7FU;  // Less 8, as t is.
    const std::uint32_t t = s + ((((s + 0x07070707U) ^ (s + 0x02020202U)) & 0x08080808U) >> 3);
    const auto table = [&](int byte) {
      return Words<2>{shift_left(pick_bytes(s, t, 0x0400 + 0x1111 * byte), 8) + 0x14100800U,
                      shift_left(pick_bytes(s, t, 0x4040 + 0x1111 * byte), 0) + 0x24201C18U};
    };
    return Nvfp4Tables::look_up(word, pick_bytes(scales, 0, 0x9898 + 0x2222 * index),
                                table(2 * index), table(2 * index + 1));
  }
};

using Mxfp4ToFp8 = Mxfp4Tables<false>;
using Nvfp4ToFp8 = Nvfp4Tables<false>;
using AdaptiveMxfp4ToFp8 = Mxfp4Tables<true>;
using AdaptiveNvfp4ToFp8 = Nvfp4Tables<true>;

// To E4M3 through FP16, in which code times scale is exact. A nibble holds code + 8, and two of
// them, 16 bits apart, become a pair of FP16 values in one instruction:
//
//   nibble   7 6 5 4 3 2 1 0        even nibbles   0 11001 000000 uuuu  =  1024 + u
//   weight   7 5 3 1 6 4 2 0        odd nibbles    0 10101 00 uuuu 0000 =    64 + u
struct MxInt4ToFp8 : ToFp8<MxInt4ToFp8, 16> {
  static constexpr bool kE5M2 = false;
  static constexpr int kBlockColumns = 32;
  static constexpr std::uint32_t kMagnitudeBits = 15;
  static constexpr ColumnOrder kAdaptiveOrder{2};
  static constexpr float kLeastScale = 0;  // Small weights round as any others.

  MOEFUSE_HD static float gain(float largest) { return power_of_two_above(largest / 56.0F); }
  MOEFUSE_HD static bool keeps(float scale, float gain) {
    const float step = scale / gain;
    return std::isnan(scale) || (is_e4m3(step) && is_e4m3(3 * step) && is_e4m3(7 * step));
  }

  // BF16.
  MOEFUSE_HD static std::uint32_t row_scales(const ChunkSource& source, Position at) {
    const float scale = source.scale(at);
    if (!std::isfinite(scale)) return kQuietNanBits >> 16;
    return is_zero(source, at) ? source.scale_bits<std::uint16_t>(at)
                               : encode_bf16(scale / source.gain_of(at));
  }

  MOEFUSE_HD static std::uint32_t scale_of(std::uint32_t stored, float gain, bool is_zero) {
    return is_zero ? stored : encode_bf16(decode_bf16(stored) * gain);
  }

  MOEFUSE_HD static std::uint32_t weight_of(std::uint32_t word, int i) {
    return (word >> (i / 2 * 4 + i % 2 * 16) & 0xFU) ^ 8U;
  }

  MOEFUSE_HD static std::uint32_t row_codes(const ChunkSource& source, Position first) {
    std::uint32_t word = 0;
    for (int i = 0; i < 8; ++i) {
      word |= (source.code(place(first, i)) ^ 8U) << (i / 2 * 4 + i % 2 * 16);
    }
    return word;
  }

  MOEFUSE_HD static Words<2> decode_row(std::uint32_t word, std::uint32_t scales, int index) {
    const std::uint32_t scale = broadcast(narrowed_scales(scales), index);
    Words<2> row;
    for (int i = 0; i < 2; ++i) {
      const std::uint32_t nibbles = word >> (8 * i);
      row.word[i] =
          join(narrow(mask_and_fill(nibbles, 0x000F000FU, 0x64006400U), 0x64086408U, scale),
               narrow(mask_and_fill(nibbles, 0x00F000F0U, 0x54005400U), 0x54805480U, scale));
    }
    return row;
  }

 private:
  // From BF16 to what narrow() takes. One that FP16 cannot hold is that of zeros, or gives zeros.
  MOEFUSE_HD static std::uint32_t narrowed_scales(std::uint32_t pair) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;"
        : "=r"(pair)
        : "f"(high_value(pair)), "f"(low_value(pair)));
#endif
    return pair;
  }

  // In this form it costs no instruction after two conversions.
  MOEFUSE_HD static std::uint32_t join(std::uint16_t low, std::uint16_t high) {
    std::uint32_t word = low | static_cast<std::uint32_t>(high) << 16;
#ifdef __CUDA_ARCH__
    asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(low), "h"(high));
#endif
    return word;
  }

  // (values - offsets) * scales, from pairs of FP16 to a pair of E4M3 codes.
  MOEFUSE_HD static std::uint16_t narrow(std::uint32_t values, std::uint32_t offsets,
                                         std::uint32_t scales) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    std::uint16_t codes;
    asm("{\n.reg .b32 pair;\nsub.rn.f16x2 pair, %1, %2;\nmul.rn.f16x2 pair, pair, %3;\n"
        "cvt.rn.satfinite.e4m3x2.f16x2 %0, pair;\n}"
        : "=h"(codes)
        : "r"(values), "r"(offsets), "r"(scales));
    return codes;
#else
    const auto code = [&](int half) {
      return encode_e4m3((fp16_value(values, half) - fp16_value(offsets, 0)) * low_value(scales));
    };
    return code(0) | code(1) << 8;
#endif
  }
};

}  // namespace moefuse::cuda
