// An adaptive layer's small passes: the chunks of to_fp8.h to BF16, with the same values as e2m1.h
// and int4.h give. A slab there is a chunk here, and its columns are in the order that suits this.
#pragma once

#include "cuda/weights/codecs/e2m1.h"
#include "cuda/weights/codecs/int4.h"
#include "cuda/weights/codecs/to_fp8.h"

namespace moefuse::cuda {

// Each codec below gives:
//   kDeficit                   the power of two by which its values fall short of Packer's
//   pair_of(word, p)           the codes of a row's columns 2t + 8p and 2t + 8p + 1, as BF16
//   factor_of(scales, row, p)  their multiplier, in both halves
template <typename Codec, typename Packer>
struct FromFp8Layout : NoGain {
  static constexpr int kCodeBytes = Packer::kCodeBytes / 2;

  struct Stored {
    Words<4> codes;
    typename Packer::Scales scales;
  };

  MOEFUSE_HD static constexpr int scale_bytes(ScaleLayout layout) {
    return Packer::scale_bytes(layout) / 2;
  }

  MOEFUSE_HD static Stored load(const std::uint8_t* chunk, int slab, int lane,
                                ScaleLayout /*layout*/) {
    return {load_as<Words<4>>(chunk, slab * 32 + lane),
            load_as<typename Packer::Scales>(chunk + kCodeBytes, slab * 8 + lane / 4)};
  }

  MOEFUSE_HD static Slab decode(const Stored& stored, ScaleLayout /*layout*/) {
    Slab slab;
    for (int i = 0; i < 4; ++i) {
      for (int reg = 0; reg < 4; ++reg) {
        const int row = i % 2 * 2 + reg % 2;
        const int p = i / 2 * 2 + reg / 2;
        slab.fragment[i][reg] = multiply(Codec::pair_of(stored.codes.word[row], p),
                                         Codec::factor_of(stored.scales, row, p));
      }
    }
    return slab;
  }
};

// A pair is a code times 2^-126, as in e2m1.h. The first and the last have their signs equally far
// from where they belong, so one turn of the word serves both, and the second's magnitudes too.
struct E2M1Pairs {
  MOEFUSE_HD static std::uint32_t pair_of(std::uint32_t word, int p) {
    constexpr std::uint32_t kMagnitudes = 0x01C001C0U;
    const std::uint32_t turned = rotate_left(word, 2);
    if (p == 1) return mask_and_fill(turned, kMagnitudes, word & kNegativeZeros);
    if (p == 2) return mask_and_fill(word >> 2, kMagnitudes, shift_left(word, 4) & kNegativeZeros);
    const std::uint32_t both = select_bits(0x70077007U, word, turned);
    return (p == 0 ? shift_left(both, 6) : rotate_left(both, -6)) & (kNegativeZeros | kMagnitudes);
  }
};

struct AdaptiveMxfp4 : FromFp8Layout<AdaptiveMxfp4, AdaptiveMxfp4ToFp8>, E2M1Pairs {
  static constexpr float kDeficit = 0x1p12F;

  // It is exact wherever Mxfp4 is.
  static constexpr bool kGainNeedsScales = true;
  MOEFUSE_HD static float gain(float largest) { return Mxfp4::gain(largest); }
  MOEFUSE_HD static bool keeps(float scale, float gain) { return Mxfp4::keeps(scale, gain); }

  MOEFUSE_HD static std::uint32_t factor_of(Words<1> scales, int row, int /*p*/) {
    const std::uint32_t bytes = pick_bytes(scales.word[0], 0, 0x4140 + row / 2 * 0x0202);
    return broadcast(shift_left(bytes, 7) + Mxfp4ToFp8::kFieldExcess * 0x00800080U, row % 2);
  }
};

struct AdaptiveNvfp4 : FromFp8Layout<AdaptiveNvfp4, AdaptiveNvfp4ToFp8>, E2M1Pairs {
  static constexpr float kDeficit = 0x1p7F;

  MOEFUSE_HD static std::uint32_t factor_of(Words<2> scales, int row, int p) {
    const std::uint32_t bytes = pick_bytes(scales.word[row / 2], 0, 0x4140 + row % 2 * 0x0202);
    return broadcast(shift_left(bytes, 4) + 0x70807080U, p / 2);
  }
};

struct AdaptiveMxInt4 : FromFp8Layout<AdaptiveMxInt4, MxInt4ToFp8> {
  static constexpr float kDeficit = 1;

  MOEFUSE_HD static std::uint32_t pair_of(std::uint32_t word, int p) {
    return Int4Codes::codes_of(word, p);
  }

  MOEFUSE_HD static std::uint32_t factor_of(Words<2> scales, int row, int /*p*/) {
    return broadcast(scales.word[row / 2], row % 2);
  }
};

}  // namespace moefuse::cuda
