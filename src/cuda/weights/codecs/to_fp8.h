// Four-bit weights to FP8, for layers whose activations are FP8 codes.
//
// A fragment is 32 columns wide here, so a slab is 64 and a chunk 128. A register holds four
// adjacent columns, and a word of codes is a lane's two registers of one row:
//
//                  columns 4t..4t+3    columns 4t+16..4t+19
//     row g           register 0           register 2
//     row g + 8       register 1           register 3
//
// A chunk's words are [slab][32 columns][lane][strip][row g, row g + 8]. Scales follow in the same
// order, with g in the place of the lane. Block scales go into the FP8 values, less the gain.
// Zeros decode to zeros under any stored scale, so a scale block of them keeps its own scale.
#pragma once

#include "cuda/weights/codecs/chunk.h"
#include "formats/quantizers.h"

namespace moefuse::cuda {

// Byte i of the result is the byte of (low, high) that nibble i of `selectors` names, from 0 to 7.
MOEFUSE_HD std::uint32_t pick_bytes(std::uint32_t low, std::uint32_t high,
                                    std::uint32_t selectors) {
  std::uint32_t bytes = 0;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selectors));
#else
  for (int i = 0; i < 4; ++i) {
    const std::uint32_t index = selectors >> (4 * i) & 7U;
    bytes |= ((index < 4 ? low : high) >> (index % 4 * 8) & 0xFFU) << (8 * i);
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
//   weight_of(word, i), scale_of(stored, gain)      the inverses of row_codes and row_scales
template <typename Codec, int kScaleBits>
struct ToFp8 {
  static constexpr bool kFp8 = true;
  static constexpr bool kBlockScaled = false;
  static constexpr bool kGainNeedsScales = true;
  static constexpr bool kMayLose = true;
  static constexpr int kCodeBytes = 2048;
  static constexpr int kRowsPerWord = 32 / kScaleBits;
  using Scales = Words<4 / kRowsPerWord>;

  struct Stored {
    Words<4> codes[2];
    Scales scales[2];
  };

  MOEFUSE_HD static constexpr int scale_bytes(ScaleLayout /*layout*/) { return 16 * kScaleBits; }

  MOEFUSE_HD static std::uint32_t code_word(const ChunkSource& source, int index) {
    const int lane = index / 4 % 32;
    return Codec::row_codes(
        source, {index / 2 % 2, lane / 4 + index % 2 * 8, index / 128 * 32 + lane % 4 * 4});
  }

  MOEFUSE_HD static std::uint32_t scale_word(const ChunkSource& source, int index) {
    std::uint32_t word = 0;
    for (int i = 0; i < kRowsPerWord; ++i) {
      const int field = index * kRowsPerWord + i;
      const Position at{field / 2 % 2, field / 4 % 8 + field % 2 * 8, field / 32 * 32};
      word |= Codec::row_scales(source, at) << (i * kScaleBits);
    }
    return word;
  }

  MOEFUSE_HD static std::uint32_t code_at(const std::uint8_t* chunk, Position at) {
    const int lane = at.row % 8 * 4 + at.column % 16 / 4;
    return Codec::weight_of(
        load_as<std::uint32_t>(chunk, (at.column / 32 * 32 + lane) * 4 + at.lane_row()),
        at.column / 16 % 2 * 4 + at.column % 4);
  }

  MOEFUSE_HD static std::uint32_t scale_at(const std::uint8_t* chunk, Position at,
                                           ScaleLayout /*layout*/, float gain) {
    constexpr int kBlockBits = kScaleBits * Codec::kBlockColumns / 32;
    const int field = at.column / 32 * 32 + at.row % 8 * 4 + at.lane_row();
    const int bit = field * kScaleBits + at.column % 32 / Codec::kBlockColumns * kBlockBits;
    const std::uint32_t stored =
        load_as<std::uint32_t>(chunk + kCodeBytes, bit / 32) >> bit % 32 & ((1U << kBlockBits) - 1);
    std::uint32_t codes = 0;
    for (int i = 0; i < Codec::kBlockColumns; ++i) codes |= code_at(chunk, at.right(i));
    return (codes & Codec::kMagnitudeBits) == 0 ? stored : Codec::scale_of(stored, gain);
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
      stored.codes[i] = load_as<Words<4>>(chunk, (2 * slab + i) * 32 + lane);
      stored.scales[i] = load_as<Scales>(chunk + kCodeBytes, (2 * slab + i) * 8 + lane / 4);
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

// E2M1 codes select among eight FP8 magnitudes, which already hold the scale. A word's nibble i is
// the magnitude of weight i, and its top bit is a sign that one mask moves into place:
//
//   nibble       7 6 5 4 3 2 1 0
//   sign of      3 7 2 6 1 5 0 4
template <typename Codec, int kScaleBits>
struct E2M1ToFp8 : ToFp8<Codec, kScaleBits> {
  static constexpr std::uint32_t kMagnitudeBits = 7;

  // The scale that the table is made from: relative to the gain, and within the table's range.
  MOEFUSE_HD static float table_scale(const ChunkSource& source, Position at) {
    const float scale = std::fabs(source.scale(at)) / source.gain_of(at);
    return at_least(at_most(scale, Codec::kLargestScale), Codec::kLeastScale);
  }

  MOEFUSE_HD static std::uint32_t row_codes(const ChunkSource& source, Position first) {
    std::uint32_t word = 0;
    for (int half = 0; half < 2; ++half) {
      const Position start = E2M1ToFp8::place(first, 4 * half);
      const float scale = source.scale(start);
      float ratio = at_most(scale / source.gain_of(start) / table_scale(source, start), 1.0F);
      if (ratio != 1.0F && E2M1ToFp8::is_zero(source, start)) ratio = 1.0F;
      for (int i = 4 * half; i < 4 * half + 4; ++i) {
        std::uint32_t code = source.code(E2M1ToFp8::place(first, i));
        // Under a NaN scale, the last magnitude is NaN.
        if (ratio != 1.0F) code = std::isnan(scale) ? 7 : encode_e2m1(decode_e2m1(code) * ratio);
        word |= (code & 7U) << (4 * i) | (code & 8U) << (i % 4 * 8 + 4 - 4 * half);
      }
    }
    return word;
  }

  MOEFUSE_HD static std::uint32_t weight_of(std::uint32_t word, int i) {
    return (word >> (4 * i) & 7U) | (word >> (i % 4 * 8 + 4 - i / 4 * 4) & 8U);
  }

  MOEFUSE_HD static Words<2> look_up(std::uint32_t word, Words<2> first, Words<2> second) {
    const std::uint32_t magnitudes = word & 0x77777777U;
    return {mask_and_fill(word, 0x80808080U, pick_bytes(first.word[0], first.word[1], magnitudes)),
            mask_and_fill(word << 4, 0x80808080U,
                          pick_bytes(second.word[0], second.word[1], magnitudes >> 16))};
  }
};

// To E5M2, which holds every code exactly under 27 successive scales. The stored scale is the byte
// s for 0.5, which is 4 * (FP32's exponent field - 127 + 15 - 1). With 4 for a doubling:
//
//   magnitude   0   0.5   1     1.5   2     3      4      6
//   byte        0   s     s+4   s+6   s+8   s+10   s+12   s+14
//
// A NaN scale is stored as the s whose last byte is NaN, here and below.
struct Mxfp4ToFp8 : E2M1ToFp8<Mxfp4ToFp8, 8> {
  static constexpr bool kE5M2 = true;
  static constexpr int kBlockColumns = 32;
  static constexpr float kLeastScale = 0x1p-13F;
  static constexpr float kLargestScale = 0x1p13F;

  MOEFUSE_HD static float gain(float largest) {
    return power_of_two_above(largest / kLargestScale);
  }
  MOEFUSE_HD static bool keeps(float scale, float gain) { return !(scale / gain < kLeastScale); }

  MOEFUSE_HD static std::uint32_t row_scales(const ChunkSource& source, Position at) {
    if (std::isnan(source.scale(at))) return 0x70;
    if (is_zero(source, at)) return source.scale_bits<std::uint8_t>(at);
    return 4 * ((bits_of(table_scale(source, at)) >> 23) - 113);
  }

  MOEFUSE_HD static std::uint32_t scale_of(std::uint32_t stored, float gain) {
    return stored / 4 + 113 + (bits_of(gain) >> 23) - 127;
  }

  MOEFUSE_HD static Words<2> decode_row(std::uint32_t word, std::uint32_t scales, int index) {
    const std::uint32_t least = pick_bytes(scales, 0, 0x4440 + index);
    const Words<2> table{least * 0x01010100U + 0x06040000U, least * 0x01010101U + 0x0E0C0A08U};
    return look_up(word, table, table);
  }
};

// To E4M3. A stored scale is the byte s for 0.5, with bit 7 set if 1.5 rounds to s + 13 and not to
// s + 12. With t for s plus that bit, and 8 for a doubling:
//
//   magnitude   0   0.5   1     1.5    2      3      4      6
//   byte        0   s     s+8   t+12   s+16   t+20   s+24   t+28
struct Nvfp4ToFp8 : E2M1ToFp8<Nvfp4ToFp8, 16> {
  static constexpr bool kE5M2 = false;
  static constexpr int kBlockColumns = 16;
  static constexpr float kLeastScale = 0x1p-5F;
  static constexpr float kLargestScale = 72.0F;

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
      const Position at = place(first, 4 * half);
      const float scale = table_scale(source, at);
      const std::uint32_t least = encode_e4m3(0.5F * scale);
      const std::uint32_t byte = is_zero(source, at)
                                     ? source.scale_bits<std::uint8_t>(at)
                                     : least | (encode_e4m3(1.5F * scale) - least - 12) << 7;
      bytes |= (std::isnan(source.scale(at)) ? 0x63U : byte) << (8 * half);
    }
    return bytes;
  }

  MOEFUSE_HD static std::uint32_t scale_of(std::uint32_t stored, float gain) {
    return encode_e4m3(2 * decode_e4m3(stored & 0x7FU) * gain);
  }

  MOEFUSE_HD static Words<2> decode_row(std::uint32_t word, std::uint32_t scales, int index) {
    const std::uint32_t s = scales & 0x7F7F7F7FU;
    const std::uint32_t t = s + (scales >> 7 & 0x01010101U);
    const auto table = [&](int byte) {
      return Words<2>{pick_bytes(s, t, 0x0400 + 0x1111 * byte) * 256 + 0x0C080000U,
                      pick_bytes(s, t, 0x4040 + 0x1111 * byte) + 0x1C181410U};
    };
    return look_up(word, table(2 * index), table(2 * index + 1));
  }
};

// To E4M3 through FP16, in which code times scale is exact. A nibble holds code + 8, and two of
// them, 16 bits apart, become a pair of FP16 values in one instruction:
//
//   nibble   7 6 5 4 3 2 1 0        even nibbles   0 11001 000000 uuuu  =  1024 + u
//   weight   7 5 3 1 6 4 2 0        odd nibbles    0 10101 00 uuuu 0000 =    64 + u
struct MxInt4ToFp8 : ToFp8<MxInt4ToFp8, 16> {
  static constexpr bool kE5M2 = false;
  static constexpr int kBlockColumns = 32;
  static constexpr std::uint32_t kMagnitudeBits = 15;

  MOEFUSE_HD static float gain(float largest) { return power_of_two_above(largest / 56.0F); }
  MOEFUSE_HD static bool keeps(float scale, float gain) {
    const float step = scale / gain;
    return std::isnan(scale) || (is_e4m3(step) && is_e4m3(3 * step) && is_e4m3(7 * step));
  }

  // FP16. A finite scale that is too large belongs to a scale block of zeros.
  MOEFUSE_HD static std::uint32_t row_scales(const ChunkSource& source, Position at) {
    const float scale = source.scale(at);
    if (!std::isfinite(scale)) return encode_fp16(float_from_bits(kQuietNanBits));
    const std::uint32_t bits = source.scale_bits<std::uint16_t>(at);
    if (std::isfinite(decode_fp16(bits)) && is_zero(source, at)) return bits;
    return encode_fp16(at_least(at_most(scale / source.gain_of(at), 56.0F), -56.0F));
  }

  MOEFUSE_HD static std::uint32_t scale_of(std::uint32_t stored, float gain) {
    return encode_bf16(decode_fp16(stored) * gain);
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
    const std::uint32_t scale = broadcast(scales, index);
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
      return encode_e4m3((fp16_value(values, half) - fp16_value(offsets, 0)) *
                         fp16_value(scales, 0));
    };
    return code(0) | code(1) << 8;
#endif
  }
};

}  // namespace moefuse::cuda
