// The quantisers, once, for the host and the device. Each line is one FP32 operation and the order
// is part of the format. No product feeds a sum, so a compiler has nothing to contract into an FMA.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "formats/activation.h"
#include "formats/matrix.h"
#include "formats/scalars.h"
#include "formats/table.h"

namespace moefuse {

inline constexpr float kE4M3Max = 448.0F;
inline constexpr float kE2M1Max = 6.0F;
inline constexpr std::uint32_t kInfinityBits = 0x7F800000U;

MOEFUSE_HD float round_to_bf16(float value) { return decode_bf16(encode_bf16(value)); }

MOEFUSE_HD std::uint16_t encode_fp16(float value) {
  const float magnitude = at_most(std::fabs(value), 0x1p16F);  // Which encodes as infinity.
  const std::uint32_t bits = bits_of(magnitude);
  // The last place of 1/2 is 2^-24, so adding it rounds to the subnormal grid.
  const std::uint32_t subnormal = bits_of(magnitude + 0.5F) & 0x7FFU;
  const std::uint32_t normal = ((bits + 0xFFFU + ((bits >> 13) & 1U)) >> 13) - (112U << 10);
  const std::uint32_t sign = (bits_of(value) >> 16) & 0x8000U;
  return bits > kInfinityBits ? 0x7E00U : sign | (magnitude < 0x1p-14F ? subnormal : normal);
}

// The narrow encoders round to nearest even and saturate. NaN becomes 0x7F here and 0 in four bits.
MOEFUSE_HD std::uint8_t encode_e4m3(float value) {
  const float magnitude = at_most(std::fabs(value), kE4M3Max);
  const std::uint32_t bits = bits_of(magnitude);
  // The last place of 2^14 is 2^-9, so adding it rounds to the subnormal grid.
  const std::uint32_t subnormal = bits_of(magnitude + 0x1p14F) & 0xFU;
  const std::uint32_t normal = ((bits + 0x7FFFFU + ((bits >> 20) & 1U)) >> 20) - (120U << 3);
  const std::uint32_t sign = (bits_of(value) >> 24) & 0x80U;
  return bits > kInfinityBits ? 0x7FU : sign | (magnitude < 0x1p-6F ? subnormal : normal);
}

MOEFUSE_HD std::uint8_t encode_e2m1(float value) {
  const float magnitude = std::fabs(value);
  return int{magnitude > 0.25F} + int{magnitude >= 0.75F} + int{magnitude > 1.25F} +
         int{magnitude >= 1.75F} + int{magnitude > 2.5F} + int{magnitude >= 3.5F} +
         int{magnitude > 5.0F} + (value < 0 ? 8 : 0);
}

MOEFUSE_HD std::uint8_t encode_int4(float value) {
  // Adding 1.5 * 2^23 leaves the rounded integer in the low bits, in two's complement.
  const float shifted = at_least(at_most(value, 7.0F), -8.0F) + 0x1.8p23F;
  return std::isnan(value) ? 0 : bits_of(shifted) & 0xFU;
}

// The least power of two that is at least `magnitude`.
MOEFUSE_HD std::uint8_t encode_e8m0(float magnitude) {
  if (std::isnan(magnitude)) return 0xFF;
  if (magnitude <= 0x1p-127F) return 0;
  return at_most((bits_of(magnitude) + 0x7FFFFFU) >> 23, 254U);
}

// The two directions of a tensor scale. Their product is 1 only to within rounding.
struct GlobalScale {
  float quantizing = 1.0F;
  float stored = 1.0F;
};

MOEFUSE_HD GlobalScale given_global_scale(float stored) { return {1.0F / stored, stored}; }

// A "peak" is the bit pattern of a magnitude. Peaks compare as integers, and a NaN is the largest.
MOEFUSE_HD GlobalScale global_scale_for_peak(Format format, std::uint32_t peak) {
  if (peak == 0) return {};
  const float range = format == Format::kNvfp4 ? kE4M3Max * kE2M1Max : kE4M3Max;
  const float quantizing = at_most(range * (1.0F / float_from_bits(peak)), 0x1p100F);
  return {quantizing, 1.0F / quantizing};
}

struct BlockScale {
  float value = 1.0F;       // What multiplies the codes on the way back.
  std::uint32_t bits = 0;   // `value` as the format stores it.
  float multiplier = 1.0F;  // What takes values to codes.
};

// Equals value / divisor for BF16 values and the scales of their FP8 blocks, down to quotients far
// below E4M3's range, at a third of a division's cost on a GPU. The signs keep -0.
MOEFUSE_HD float divide_by_reciprocal(float value, float divisor, float reciprocal) {
  const float estimate = value * reciprocal;
  return std::fma(-std::fma(divisor, estimate, -value), reciprocal, estimate);
}

template <Format kFormat>
struct Quantizer {
  static constexpr Element kElement = element_of(kFormat);
  static constexpr int kBits = bits_per_element(kElement);
  static constexpr int kBlockColumns = format_info(kFormat).block_columns;
  static constexpr DType kScaleDtype = format_info(kFormat).scale_dtype;
  static constexpr bool kHasTensorScale = format_info(kFormat).has_tensor_scale;
  static_assert(!kHasTensorScale || kFormat == Format::kFp8Tensor || kFormat == Format::kNvfp4,
                "global_scale_for_peak() needs this format's range");
  // These divide by the scale, where the others multiply by its reciprocal.
  static constexpr bool kDivides = kFormat == Format::kFp8Channel || kFormat == Format::kFp8Block;

  // A scale block's peak is the largest peak of its values.
  MOEFUSE_HD static std::uint32_t peak(float value) {
    // INT4 reaches -8 but only +7.
    if constexpr (kElement == Element::kInt4) value = value > 0 ? value * (8.0F / 7.0F) : value;
    return bits_of(value) & 0x7FFFFFFFU;
  }

  MOEFUSE_HD static BlockScale scale(std::uint32_t block_peak, GlobalScale global) {
    const float largest = float_from_bits(block_peak);
    if constexpr (kDivides) {
      const float least = kFormat == Format::kFp8Block ? 1e-12F : 1e-20F;
      const float value = block_peak >= kInfinityBits ? float_from_bits(kQuietNanBits)
                                                      : at_least(largest / kE4M3Max, least);
      return {value, bits_of(value), 1.0F / value};
    } else if constexpr (kFormat == Format::kMxfp8 || kFormat == Format::kMxfp4) {
      const std::uint8_t code = encode_e8m0(largest / (kBits == 8 ? kE4M3Max : kE2M1Max));
      return {decode_e8m0(code), code, decode_e8m0(254 - code)};
    } else if constexpr (kFormat == Format::kNvfp4) {
      const std::uint8_t code = encode_e4m3(global.quantizing * (largest * (1.0F / kE2M1Max)));
      const float value = decode_e4m3(code);
      return {value, code, code == 0 ? 0.0F : 1.0F / (value * global.stored)};
    } else if constexpr (kFormat == Format::kMxInt4) {
      const float step = largest / 8.0F;
      const float unrounded = step == 0 ? 1.0F : step;
      return {round_to_bf16(unrounded), encode_bf16(unrounded), 1.0F / unrounded};
    } else {
      static_assert(kFormat == Format::kFp8Tensor, "this format needs a rule for its scales");
      return {1.0F, 0, global.quantizing};
    }
  }

  MOEFUSE_HD static float scaled(float value, const BlockScale& scale) {
    return kDivides ? value / scale.value : value * scale.multiplier;
  }

  MOEFUSE_HD static std::uint8_t encode(float scaled_value) {
    if constexpr (kElement == Element::kE4M3) {
      return encode_e4m3(scaled_value);
    } else if constexpr (kElement == Element::kE2M1) {
      return encode_e2m1(scaled_value);
    } else {
      static_assert(kElement == Element::kInt4, "this element needs an encoder");
      return encode_int4(scaled_value);
    }
  }

  MOEFUSE_HD static float decode(std::uint8_t code) { return decode_element(kElement, &code, 0); }
};

// Calls `body` with a quantised `format` as a std::integral_constant. int4 is the mxint4 rule.
template <typename Body>
void with_quantized_format(Format format, const Body& body) {
  with_enumerator<kFormats.size()>(format, [&](auto constant) {
    if constexpr (constant() == Format::kInt4) {
      body(std::integral_constant<Format, Format::kMxInt4>{});
    } else if constexpr (constant() != Format::kBf16) {
      body(constant);
    }
  });
}

// One validated call of quantize() or quantize_activations().
struct QuantizeJob {
  Matrix source;  // Whole experts of BF16, FP16 or FP32 values.
  Format format = Format::kBf16;
  bool round_source = false;  // To BF16, as activations are.
  bool compute_tensor_scale = false;
  int block_rows = 1;
  int block_columns = 0;  // The row's length in the formats without scale blocks.

  std::uint8_t* codes = nullptr;
  void* scale = nullptr;          // In the format's own scale dtype, or null.
  float* tensor_scale = nullptr;  // [experts], or null.
};

template <Format kFormat>
MOEFUSE_HD void store_scale(void* scales, std::int64_t index, const BlockScale& scale) {
  using Rule = Quantizer<kFormat>;
  constexpr int kBytes =
      Rule::kBlockColumns == FormatInfo::kNoBlocks ? 0 : float_bytes(Rule::kScaleDtype);
  if constexpr (kBytes == 4) {
    static_cast<float*>(scales)[index] = scale.value;
  } else if constexpr (kBytes == 2) {
    static_cast<std::uint16_t*>(scales)[index] = scale.bits;
  } else if constexpr (kBytes == 1) {
    static_cast<std::uint8_t*>(scales)[index] = scale.bits;
  }
}

}  // namespace moefuse
