// MXFP4 and NVFP4 to BF16, exactly, in 13 instructions for 8 weights.
//
// An E2M1 code with its sign at bit 15 and its magnitude at bits 8..6 is a BF16 worth the code
// times 2^-126, the subnormal included. One multiplication by scale * 2^126 finishes it. Codes are
// scattered when packing, so that one mask finds them in the word rotated left:
//
//   bit         15 14 13 12 11 10  9  8  7  6  5  4  3  2  1  0      (and the same from bit 16)
//   register     0  3  3  2  2  2  1  0  0  0  3  3  2  1  1  1
//   holds        s  e  e  e  e  m  s  e  e  m  s  m  s  e  e  m
//   rotation     0 10 10 12 12 12  6  0  0  0 10  2 12  6  6  6
#pragma once

#include "cuda/weights/codecs/chunk.h"
#include "formats/quantizers.h"

namespace moefuse::cuda {

struct E2M1Codes {
  static constexpr int kCodeBytes = 1024;
  static constexpr std::uint32_t kSignAndExponent = 0x81808180U;
  static constexpr std::uint32_t kMantissa = 0x00400040U;

  MOEFUSE_HD static std::uint32_t scatter(std::uint32_t code, int reg) {
    const std::uint32_t bits = (code & 8U) << 12 | (code & 7U) << 6;
    if (reg < 3) return rotate_left(bits, -6 * reg);
    return rotate_left(bits & kSignAndExponent, -10) | (bits & kMantissa) >> 2;
  }

  // The codes of register `reg`, where BF16 has them.
  MOEFUSE_HD static std::uint32_t gather(std::uint32_t word, int reg) {
    if (reg == 1) return shift_left(word, 6) & (kSignAndExponent | kMantissa);
    if (reg < 3) return rotate_left(word, 6 * reg) & (kSignAndExponent | kMantissa);
    return mask_and_fill(rotate_left(word, 10), kSignAndExponent, shift_left(word, 2) & kMantissa);
  }

  MOEFUSE_HD static std::uint32_t code_at(const std::uint8_t* chunk, Position at) {
    const std::uint32_t bits = gather(nibble_word(chunk, at), at.reg());
    return (bits >> 12 & 8U) | (bits >> 6 & 7U);
  }

  // The scale byte of `at`, in word `index` of scales whose first is at bit `first_bit`.
  MOEFUSE_HD static std::uint32_t scale_field(const std::uint8_t* chunk, int index, Position at,
                                              int first_bit) {
    const auto word = load_as<std::uint32_t>(chunk + kCodeBytes, index);
    return rotate_left(word, at.strip * 8 - first_bit - at.row / 8 * 16) & 0xFFU;
  }

  // `scales` holds the multipliers of row g and row g + 8.
  MOEFUSE_HD static void decode_word(std::uint32_t word, std::uint32_t scales,
                                     std::uint32_t (&fragment)[4]) {
    const std::uint32_t last = gather(word, 3);
    for (int reg = 0; reg < 3; ++reg) {
      fragment[reg] = multiply(gather(word, reg), broadcast(scales, reg % 2));
    }
    fragment[3] = multiply(last, broadcast(scales, 1));
  }
};

// Scales are [g][slab] words of four BF16 exponent fields. Strip 0's sit where BF16 has them, and
// strip 1's are rotated right by 8. scale * 2^126 overflows from a scale of 4, so an expert's
// excess over 2 is its gain.
struct Mxfp4 : E2M1Codes {
  static constexpr bool kGainNeedsScales = true;
  static constexpr bool kMayLose = false;

  struct Stored {
    Words<4> codes;
    std::uint32_t scales;
  };

  MOEFUSE_HD static constexpr int scale_bytes(ScaleLayout /*layout*/) { return 64; }

  MOEFUSE_HD static float gain(float largest) { return largest > 2 ? largest / 2 : 1.0F; }

  // With a gain, scales more than 2^100 below the largest would lose bits or vanish.
  MOEFUSE_HD static bool keeps(float scale, float gain) {
    return gain == 1 || !(scale < gain * 0x1p-99F);
  }

  MOEFUSE_HD static std::uint32_t code_word(const ChunkSource& source, int index) {
    return pack_nibbles(index, [&](Position at, int reg) { return scatter(source.code(at), reg); });
  }

  MOEFUSE_HD static std::uint32_t scale_word(const ChunkSource& source, int index) {
    std::uint32_t word = 0;
    for (int i = 0; i < 4; ++i) {
      const Position at{i / 2, index / 2 + i % 2 * 8, index % 2 * kSlabDepth};
      const std::uint32_t byte = source.scale_bits<std::uint8_t>(at);
      const std::uint32_t excess = (bits_of(source.gain_of(at)) >> 23) - 127;
      // A NaN scale becomes an infinite one, which leaves no product finite either. Any other that
      // is too large belongs to a scale block of zeros, and wraps round to a field that none uses.
      const std::uint32_t field = byte == 0xFF ? byte : (byte + 126 - excess) % 0xFF;
      word |= rotate_left(field, 7 + i % 2 * 16 - at.strip * 8);
    }
    return word;
  }

  MOEFUSE_HD static std::uint32_t scale_at(const std::uint8_t* chunk, Position at,
                                           ScaleLayout /*layout*/, float gain) {
    const std::uint32_t field = scale_field(chunk, at.row % 8 * 2 + at.slab(), at, 7);
    const std::uint32_t excess = (bits_of(gain) >> 23) - 127;
    return field == 0xFF ? field : (field + 0xFF - 126 + excess) % 0xFF;
  }

  MOEFUSE_HD static Stored load(const std::uint8_t* chunk, int slab, int lane,
                                ScaleLayout /*layout*/) {
    return {load_as<Words<4>>(chunk, slab * 32 + lane),
            load_as<Words<2>>(chunk + kCodeBytes, lane / 4).word[slab]};
  }

  MOEFUSE_HD static Slab decode(const Stored& stored, ScaleLayout /*layout*/) {
    Slab slab;
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t scales = rotate_left(stored.scales, i % 2 * 8) & 0x7F807F80U;
      decode_word(stored.codes.word[i], scales, slab.fragment[i]);
    }
    return slab;
  }
};

// Scales are [g][slab][16 columns] words of four bytes, each bits 11..4 of the BF16 scale * 2^118,
// whose top four bits are always 0111. Strip 1's are rotated right by 8. Every E4M3 magnitude but
// zero fits, so the codes take the scale's sign, and become zeros under a zero scale.
struct Nvfp4 : E2M1Codes {
  static constexpr bool kGainNeedsScales = false;
  static constexpr bool kMayLose = true;

  struct Stored {
    Words<4> codes;
    Words<2> scales;
  };

  MOEFUSE_HD static constexpr int scale_bytes(ScaleLayout /*layout*/) { return 128; }

  MOEFUSE_HD static float gain(float /*largest*/) { return 0x1p8F; }

  MOEFUSE_HD static std::uint32_t code_word(const ChunkSource& source, int index) {
    return pack_nibbles(index, [&](Position at, int reg) {
      const std::uint32_t scale = source.scale_bits<std::uint8_t>(at);
      return scatter(
          (scale & 0x7FU) == 0 ? source.code(at) & 8U : source.code(at) ^ (scale >> 4 & 8U), reg);
    });
  }

  MOEFUSE_HD static std::uint32_t scale_word(const ChunkSource& source, int index) {
    std::uint32_t word = 0;
    for (int i = 0; i < 4; ++i) {
      const Position at{i / 2, index / 4 + i % 2 * 8, index % 4 * 16};
      const std::uint32_t byte = bits_of(source.scale(at) * 0x1p118F) >> 20 & 0xFFU;
      word |= rotate_left(byte, 4 + i % 2 * 16 - at.strip * 8);
    }
    return word;
  }

  MOEFUSE_HD static std::uint32_t scale_at(const std::uint8_t* chunk, Position at,
                                           ScaleLayout /*layout*/, float /*gain*/) {
    const std::uint32_t byte = scale_field(chunk, at.row % 8 * 4 + at.column / 16, at, 4);
    return byte == 0 ? 0 : encode_e4m3(float_from_bits(0x70000000U | byte << 20) * 0x1p-118F);
  }

  MOEFUSE_HD static Stored load(const std::uint8_t* chunk, int slab, int lane,
                                ScaleLayout /*layout*/) {
    return {load_as<Words<4>>(chunk, slab * 32 + lane),
            load_as<Words<2>>(chunk + kCodeBytes, lane / 4 * 2 + slab)};
  }

  MOEFUSE_HD static Slab decode(const Stored& stored, ScaleLayout /*layout*/) {
    Slab slab;
    for (int i = 0; i < 4; ++i) {
      const std::uint32_t scales = mask_and_fill(rotate_left(stored.scales.word[i / 2], i % 2 * 8),
                                                 0x0FF00FF0U, 0x70007000U);
      decode_word(stored.codes.word[i], scales, slab.fragment[i]);
    }
    return slab;
  }
};

}  // namespace moefuse::cuda
