// MxInt4 and grouped int4 to BF16.
//
// A nibble holds code + 8, and register r takes nibbles r and r + 4 of the word. In the mantissa of
// 128.0 it reads 136 + code, so one exact subtraction gives the code. Merging that with the scale
// would round 136 * scale and bias the whole group.
//
//   bit   15 14 ..... 7  6 5 4  3 2 1 0
//          0  10000110   0 0 0  code + 8
#pragma once

#include "cuda/weights/codecs/chunk.h"

namespace moefuse::cuda {

struct Int4Codes : NoGain {
  static constexpr int kCodeBytes = 1024;

  MOEFUSE_HD static std::uint32_t code_word(const ChunkSource& source, int index) {
    return pack_nibbles(index,
                        [&](Position at, int reg) { return (source.code(at) ^ 8U) << (4 * reg); });
  }

  MOEFUSE_HD static std::uint32_t code_at(const std::uint8_t* chunk, Position at) {
    return (nibble_word(chunk, at) >> (4 * at.reg()) & 0xFU) ^ 8U;
  }

  MOEFUSE_HD static std::uint32_t codes_of(std::uint32_t word, int reg) {
    constexpr std::uint32_t kMinus136 = 0xC308C308U;
    return multiply_add(mask_and_fill(word >> (4 * reg), 0x000F000FU, 0x43004300U), kOnes,
                        kMinus136);
  }

  // Code minus zero point, given -(72 + zero point), which BF16 holds exactly for every int8. One
  // place higher in the mantissa of 64.0, a nibble reads 72 + code.
  MOEFUSE_HD static std::uint32_t codes_of(std::uint32_t word, int reg, std::uint32_t offsets) {
    const std::uint32_t raised = reg == 0 ? shift_left(word, 1) : word >> (4 * reg - 1);
    return multiply_add(mask_and_fill(raised, 0x001E001EU, 0x42804280U), kOnes,
                        broadcast(offsets, reg % 2));
  }

  MOEFUSE_HD static std::uint32_t offsets_of(int top, int bottom) {
    return round_pair(static_cast<float>(-72 - top), static_cast<float>(-72 - bottom));
  }

  // The 16-bit scales of `at` and of the row 8 below it.
  MOEFUSE_HD static std::uint32_t scale_pair(const ChunkSource& source, Position at) {
    return source.scale_bits<std::uint16_t>(at) |
           source.scale_bits<std::uint16_t>({at.strip, at.row + 8, at.column}) << 16;
  }
};

// Scales are [g][slab][strip] words: the BF16 scales of row g and row g + 8.
struct MxInt4 : Int4Codes {
  struct Stored {
    Words<4> codes;
    Words<2> scales;
  };

  MOEFUSE_HD static constexpr int scale_bytes(ScaleLayout /*layout*/) { return 128; }

  MOEFUSE_HD static std::uint32_t scale_word(const ChunkSource& source, int index) {
    return scale_pair(source, {index % 2, index / 4, index / 2 % 2 * kSlabDepth});
  }

  MOEFUSE_HD static std::uint32_t scale_at(const std::uint8_t* chunk, Position at,
                                           ScaleLayout /*layout*/, float /*gain*/) {
    return load_as<std::uint16_t>(chunk + kCodeBytes,
                                  (at.row % 8 * 2 + at.slab()) * 4 + at.lane_row());
  }

  MOEFUSE_HD static Stored load(const std::uint8_t* chunk, int slab, int lane,
                                ScaleLayout /*layout*/) {
    return {load_as<Words<4>>(chunk, slab * 32 + lane),
            load_as<Words<2>>(chunk + kCodeBytes, lane / 4 * 2 + slab)};
  }

  MOEFUSE_HD static Slab decode(const Stored& stored, ScaleLayout /*layout*/) {
    Slab slab;
    for (int i = 0; i < 4; ++i) {
      for (int reg = 0; reg < 4; ++reg) {
        slab.fragment[i][reg] = multiply(codes_of(stored.codes.word[i], reg),
                                         broadcast(stored.scales.word[i % 2], reg % 2));
      }
    }
    return slab;
  }
};

// BF16 scales with zero points, at MxInt4's cost. A set of them is [g][strip][scales, offsets],
// each a pair for row g and row g + 8.
struct OffsetInt4 : Int4Codes {
  static constexpr int kSetBytes = 128;

  struct Stored {
    Words<4> codes;
    Words<4> terms;
  };

  MOEFUSE_HD static constexpr int scale_bytes(ScaleLayout layout) {
    return kSetBytes * (layout.per_slab ? 2 : 1);
  }

  MOEFUSE_HD static std::uint32_t scale_word(const ChunkSource& source, int index) {
    const Position at{index / 2 % 2, index / 4 % 8, index / 32 * kSlabDepth};
    if (index % 2 == 0) return scale_pair(source, at);
    return offsets_of(source.zero_point(at), source.zero_point({at.strip, at.row + 8, at.column}));
  }

  MOEFUSE_HD static std::uint32_t scale_at(const std::uint8_t* chunk, Position at,
                                           ScaleLayout layout, float /*gain*/) {
    return term_at(chunk, at, layout, 0);
  }

  MOEFUSE_HD static std::uint32_t zero_point_at(const std::uint8_t* chunk, Position at,
                                                ScaleLayout layout) {
    return (-72 - static_cast<int>(low_value(term_at(chunk, at, layout, 1)))) & 0xFF;
  }

  MOEFUSE_HD static Stored load(const std::uint8_t* chunk, int slab, int lane, ScaleLayout layout) {
    return {load_as<Words<4>>(chunk, slab * 32 + lane),
            load_as<Words<4>>(set_of(chunk, slab, layout), lane / 4)};
  }

  MOEFUSE_HD static Slab decode(const Stored& stored, ScaleLayout /*layout*/) {
    Slab slab;
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t* terms = stored.terms.word + i % 2 * 2;
      for (int reg = 0; reg < 4; ++reg) {
        slab.fragment[i][reg] =
            multiply(codes_of(stored.codes.word[i], reg, terms[1]), broadcast(terms[0], reg % 2));
      }
    }
    return slab;
  }

 private:
  MOEFUSE_HD static const std::uint8_t* set_of(const std::uint8_t* chunk, int slab,
                                               ScaleLayout layout) {
    return chunk + kCodeBytes + (layout.per_slab ? slab * kSetBytes : 0);
  }

  MOEFUSE_HD static std::uint32_t term_at(const std::uint8_t* chunk, Position at,
                                          ScaleLayout layout, int which) {
    return load_as<std::uint16_t>(set_of(chunk, at.slab(), layout),
                                  at.row % 8 * 8 + at.strip * 4 + which * 2 + at.row / 8);
  }
};

// FP16 and FP32 scales keep their dtype. A set of them is [g][strip][row g, row g + 8], followed by
// the zero points in the same order if there are any. A scale is applied as the sum of two BF16
// values, so its further bits reach the product before it is rounded.
struct Int4 : Int4Codes {
  struct Stored {
    Words<4> codes;
    const std::uint8_t* scales;
    int g;
  };

  MOEFUSE_HD static constexpr int zero_point_offset(ScaleLayout layout) {
    return layout.dtype == DType::kFloat32 ? 128 : 64;
  }
  MOEFUSE_HD static constexpr int set_bytes(ScaleLayout layout) {
    return zero_point_offset(layout) + (layout.zero_points ? 32 : 0);
  }
  MOEFUSE_HD static constexpr int scale_bytes(ScaleLayout layout) {
    return set_bytes(layout) * (layout.per_slab ? 2 : 1);
  }

  MOEFUSE_HD static std::uint32_t scale_word(const ChunkSource& source, int index) {
    const int set_words = set_bytes(source.layout) / 4;
    const int column = index / set_words * kSlabDepth;
    const int i = index % set_words;
    const int g = i - zero_point_offset(source.layout) / 4;
    if (g >= 0) {
      std::uint32_t word = 0;
      for (int byte = 0; byte < 4; ++byte) {
        word |= (source.zero_point({byte / 2, g + byte % 2 * 8, column}) & 0xFFU) << (8 * byte);
      }
      return word;
    }
    if (source.layout.dtype != DType::kFloat32) return scale_pair(source, {i % 2, i / 2, column});
    return bits_of(source.scale({i / 2 % 2, i / 4 + i % 2 * 8, column}));
  }

  MOEFUSE_HD static std::uint32_t scale_at(const std::uint8_t* chunk, Position at,
                                           ScaleLayout layout, float /*gain*/) {
    const std::uint8_t* set = set_of(chunk, at.slab(), layout);
    const int index = at.row % 8 * 4 + at.lane_row();
    return layout.dtype == DType::kFloat32 ? load_as<std::uint32_t>(set, index)
                                           : load_as<std::uint16_t>(set, index);
  }

  MOEFUSE_HD static std::uint32_t zero_point_at(const std::uint8_t* chunk, Position at,
                                                ScaleLayout layout) {
    return set_of(chunk, at.slab(),
                  layout)[zero_point_offset(layout) + at.row % 8 * 4 + at.lane_row()];
  }

  MOEFUSE_HD static Stored load(const std::uint8_t* chunk, int slab, int lane, ScaleLayout layout) {
    return {load_as<Words<4>>(chunk, slab * 32 + lane), set_of(chunk, slab, layout), lane / 4};
  }

  MOEFUSE_HD static Slab decode(const Stored& stored, ScaleLayout layout) {
    Slab slab;
    for (int strip = 0; strip < 2; ++strip) {
      const int index = stored.g * 2 + strip;
      const Words<2> scales = scales_of(stored.scales, index, layout.dtype);
      const float top = float_from_bits(scales.word[0]);
      const float bottom = float_from_bits(scales.word[1]);
      const std::uint32_t coarse = round_pair(top, bottom);
      const std::uint32_t fine = round_pair(top - low_value(coarse), bottom - high_value(coarse));
      const int zeros = layout.zero_points ? load_as<std::int16_t>(
                                                 stored.scales + zero_point_offset(layout), index)
                                           : 0;
      const std::uint32_t offsets = offsets_of(static_cast<std::int8_t>(zeros), zeros >> 8);
      for (int i = strip; i < 4; i += 2) {
        for (int reg = 0; reg < 4; ++reg) {
          const std::uint32_t codes = codes_of(stored.codes.word[i], reg, offsets);
          slab.fragment[i][reg] = multiply_add(codes, broadcast(coarse, reg % 2),
                                               multiply(codes, broadcast(fine, reg % 2)));
        }
      }
    }
    return slab;
  }

 private:
  MOEFUSE_HD static const std::uint8_t* set_of(const std::uint8_t* chunk, int slab,
                                               ScaleLayout layout) {
    return chunk + kCodeBytes + (layout.per_slab ? slab * set_bytes(layout) : 0);
  }

  // The FP32 bits of pair `index` of a set.
  MOEFUSE_HD static Words<2> scales_of(const std::uint8_t* set, int index, DType dtype) {
    if (dtype == DType::kFloat32) return load_as<Words<2>>(set, index);
    const auto pair = load_as<std::uint32_t>(set, index);
    return {bits_of(fp16_value(pair, 0)), bits_of(fp16_value(pair, 1))};
  }
};

}  // namespace moefuse::cuda
