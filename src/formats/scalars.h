// Exact decoding of every stored number type, and rounding to BF16.
#pragma once

#include <cstdint>
#include <cstring>

#include "formats/host_device.h"
#include "moefuse/tensor.h"

namespace moefuse {

MOEFUSE_HD float float_from_bits(std::uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

MOEFUSE_HD std::uint32_t bits_of(float value) {
  std::uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline constexpr std::uint32_t kQuietNanBits = 0x7FC00000U;

MOEFUSE_HD float decode_bf16(std::uint16_t code) {
  return float_from_bits(static_cast<std::uint32_t>(code) << 16);
}

MOEFUSE_HD std::uint16_t encode_bf16(float value) {
  const std::uint32_t bits = bits_of(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return kQuietNanBits >> 16;
  return static_cast<std::uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
}

// The small floats decode alike: place exponent and mantissa at the bottom of FP32's exponent
// field, where subnormals stay subnormal, and multiply by 2^(127 - bias).
MOEFUSE_HD float decode_fp16(std::uint16_t code) {
  const std::uint32_t bits = (code & 0x8000U) << 16 | (code & 0x7FFFU) << 13;
  if ((code & 0x7C00U) == 0x7C00U) return float_from_bits(bits | 0x7F800000U);
  return float_from_bits(bits) * 0x1p112F;
}

MOEFUSE_HD float decode_e4m3(std::uint8_t code) {
  if ((code & 0x7FU) == 0x7FU) return float_from_bits(kQuietNanBits);
  return float_from_bits((code & 0x80U) << 24 | (code & 0x7FU) << 20) * 0x1p120F;
}

MOEFUSE_HD float decode_e2m1(std::uint8_t code) {
  return float_from_bits((code & 8U) << 28 | (code & 7U) << 22) * 0x1p126F;
}

MOEFUSE_HD float decode_e8m0(std::uint8_t code) {
  if (code == 0xFF) return float_from_bits(kQuietNanBits);
  return code == 0 ? 0x1p-127F : float_from_bits(static_cast<std::uint32_t>(code) << 23);
}

MOEFUSE_HD int decode_int4(std::uint8_t code) { return (code ^ 8) - 8; }

// Of one of the dtypes that load_float() reads, or else 0.
MOEFUSE_HD constexpr int float_bytes(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return 4;
    case DType::kBFloat16:
    case DType::kFloat16:
      return 2;
    case DType::kFloat8E4M3:
    case DType::kFloat8E8M0:
      return 1;
    case DType::kUInt8:
    case DType::kInt8:
    case DType::kInt32:
    case DType::kInt64:
    case DType::kFloat4E2M1x2:
      break;
  }
  return 0;
}

// Element `index` of an array of FP32, FP16, BF16, E4M3 or E8M0. Validation refuses the rest.
MOEFUSE_HD float load_float(const void* data, DType dtype, std::int64_t index) {
  switch (dtype) {
    case DType::kBFloat16:
      return decode_bf16(static_cast<const std::uint16_t*>(data)[index]);
    case DType::kFloat16:
      return decode_fp16(static_cast<const std::uint16_t*>(data)[index]);
    case DType::kFloat8E4M3:
      return decode_e4m3(static_cast<const std::uint8_t*>(data)[index]);
    case DType::kFloat8E8M0:
      return decode_e8m0(static_cast<const std::uint8_t*>(data)[index]);
    case DType::kFloat32:
    case DType::kUInt8:
    case DType::kInt8:
    case DType::kInt32:
    case DType::kInt64:
    case DType::kFloat4E2M1x2:
      break;
  }
  return static_cast<const float*>(data)[index];
}

}  // namespace moefuse
