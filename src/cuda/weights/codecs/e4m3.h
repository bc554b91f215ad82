// FP8 weights to BF16, for layers whose activations are not FP8 codes.
#pragma once

#include "cuda/weights/codecs/chunk.h"

namespace moefuse::cuda {

// Two E4M3 codes, half `half` of the word, as two FP16 values divided by kFp16Deficit.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
inline constexpr float kFp16Deficit = 1.0F;

MOEFUSE_HD std::uint32_t widen_e4m3(std::uint32_t word, int half) {
  std::uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
      : "=r"(pair)
      : "h"(static_cast<std::uint16_t>(word >> (16 * half))));
  return pair;
}
#else
inline constexpr float kFp16Deficit = 256.0F;

//   s eeee mmm  ->  s n eeee mmm 0000000,  where n is the carry out of magnitude + 1: set for NaN
MOEFUSE_HD std::uint32_t widen_e4m3(std::uint32_t word, int half) {
#ifdef __CUDA_ARCH__
  const std::uint32_t codes = __byte_perm(word, 0, half == 0 ? 0x1404 : 0x3424);
#else
  const std::uint32_t codes = (word >> (16 * half) & 0xFFU) << 8 | (word >> (16 * half + 8)) << 24;
#endif
  const std::uint32_t magnitudes = codes >> 1 & 0x3F803F80U;
  return (codes & 0x80008000U) | magnitudes | ((magnitudes + 0x00800080U) & 0x40004000U);
}
#endif

// A word is registers 0 and 1 or registers 2 and 3 of a fragment, and a chunk's words are
// [slab][16 columns][lane][strip][2].
struct E4M3Codes : NoGain {
  static constexpr int kCodeBytes = 2048;

  MOEFUSE_HD static std::uint32_t code_word(const ChunkSource& source, int index) {
    const int fragment = index / 128 % 2 * 2 + index / 2 % 2;
    std::uint32_t word = 0;
    for (int byte = 0; byte < 4; ++byte) {
      const Position at =
          position_of(index / 256, fragment, index / 4 % 32, index % 2 * 2 + byte / 2, byte % 2);
      word |= source.code(at) << (8 * byte);
    }
    return word;
  }

  MOEFUSE_HD static std::uint32_t code_at(const std::uint8_t* chunk, Position at) {
    return chunk[(at.column / 16 * 32 + at.lane()) * 16 + at.strip * 8 + at.reg() * 2 +
                 at.column % 2];
  }

  struct Codes {
    Words<4> columns[2];
  };

  MOEFUSE_HD static Codes load_codes(const std::uint8_t* chunk, int slab, int lane) {
    return {{load_as<Words<4>>(chunk, slab * 64 + lane),
             load_as<Words<4>>(chunk, slab * 64 + 32 + lane)}};
  }

  // `scale(fragment, half)` is the multiplier of row g + 8 * half.
  template <typename Scale>
  MOEFUSE_HD static Slab decode_codes(const Codes& codes, const Scale& scale) {
    Slab slab;
    for (int i = 0; i < 4; ++i) {
      for (int reg = 0; reg < 4; ++reg) {
        const std::uint32_t pair =
            widen_e4m3(codes.columns[i / 2].word[i % 2 * 2 + reg / 2], reg % 2);
        const float multiplier = scale(i, reg % 2) * kFp16Deficit;
        slab.fragment[i][reg] =
            round_pair(fp16_value(pair, 0) * multiplier, fp16_value(pair, 1) * multiplier);
      }
    }
    return slab;
  }
};

// Scales are [g][slab] words of E8M0 bytes: [strip][row g, row g + 8].
struct Mxfp8 : E4M3Codes {
  struct Stored {
    Codes codes;
    std::uint32_t scales;
  };

  MOEFUSE_HD static constexpr int scale_bytes(ScaleLayout /*layout*/) { return 64; }

  MOEFUSE_HD static std::uint32_t scale_word(const ChunkSource& source, int index) {
    std::uint32_t word = 0;
    for (int i = 0; i < 4; ++i) {
      const Position at{i / 2, index / 2 + i % 2 * 8, index % 2 * kSlabDepth};
      word |= source.scale_bits<std::uint8_t>(at) << (8 * i);
    }
    return word;
  }

  MOEFUSE_HD static std::uint32_t scale_at(const std::uint8_t* chunk, Position at,
                                           ScaleLayout /*layout*/, float /*gain*/) {
    return chunk[kCodeBytes + (at.row % 8 * 2 + at.slab()) * 4 + at.lane_row()];
  }

  MOEFUSE_HD static Stored load(const std::uint8_t* chunk, int slab, int lane,
                                ScaleLayout /*layout*/) {
    return {load_codes(chunk, slab, lane),
            load_as<std::uint32_t>(chunk + kCodeBytes, lane / 4 * 2 + slab)};
  }

  MOEFUSE_HD static Slab decode(const Stored& stored, ScaleLayout /*layout*/) {
    return decode_codes(stored.codes, [&](int fragment, int half) {
      return decode_e8m0(stored.scales >> (fragment % 2 * 16 + half * 8) & 0xFFU);
    });
  }
};

// Scales are [slab][fragment] FP32: fp8_block's, or ones where the epilogue applies the scale.
struct ScaledE4M3 : E4M3Codes {
  struct Stored {
    Codes codes;
    Words<4> scales;
  };

  MOEFUSE_HD static constexpr int scale_bytes(ScaleLayout /*layout*/) { return 32; }

  MOEFUSE_HD static std::uint32_t scale_word(const ChunkSource& source, int index) {
    return bits_of(source.scale({index % 2, 0, index / 2 * 16}));
  }

  MOEFUSE_HD static Stored load(const std::uint8_t* chunk, int slab, int lane,
                                ScaleLayout /*layout*/) {
    return {load_codes(chunk, slab, lane), load_as<Words<4>>(chunk + kCodeBytes, slab)};
  }

  MOEFUSE_HD static Slab decode(const Stored& stored, ScaleLayout /*layout*/) {
    return decode_codes(stored.codes, [&](int fragment, int /*half*/) {
      return float_from_bits(stored.scales.word[fragment]);
    });
  }
};

}  // namespace moefuse::cuda
