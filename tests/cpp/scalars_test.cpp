// The number formats, on every code.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "formats/quantizers.h"

namespace moefuse {
namespace {

// A small float from its definition.
float small_float(unsigned code, int exponent_bits, int mantissa_bits) {
  const int bias = (1 << (exponent_bits - 1)) - 1;
  const int exponent = (code >> mantissa_bits) & ((1 << exponent_bits) - 1);
  const int mantissa = code & ((1 << mantissa_bits) - 1);
  const int significand = exponent == 0 ? mantissa : mantissa + (1 << mantissa_bits);
  const float magnitude = std::ldexp(significand, std::max(exponent, 1) - bias - mantissa_bits);
  return code >> (exponent_bits + mantissa_bits) != 0 ? -magnitude : magnitude;
}

// Every finite code decodes to its definition and encodes to itself, and everything between two
// neighbours goes to the nearer, or at the middle to the even one.
template <typename Decode, typename Encode>
void check_codec(int exponent_bits, int mantissa_bits, unsigned largest, Decode decode,
                 Encode encode) {
  const unsigned sign = 1U << (exponent_bits + mantissa_bits);
  for (unsigned code = 0; code <= largest; ++code) {
    const float value = small_float(code, exponent_bits, mantissa_bits);
    ASSERT_EQ(bits_of(decode(code)), bits_of(value)) << code;
    ASSERT_EQ(bits_of(decode(code | sign)), bits_of(-value)) << code;
    ASSERT_EQ(encode(value), code);
    if (code == largest) break;
    const float next = small_float(code + 1, exponent_bits, mantissa_bits);
    const float middle = value + (next - value) / 2;
    ASSERT_EQ(encode(std::nextafter(middle, value)), code);
    ASSERT_EQ(encode(middle), code + code % 2);
    ASSERT_EQ(encode(std::nextafter(middle, next)), code + 1);
    ASSERT_EQ(encode(-next), (code + 1) | sign);
  }
}

TEST(Scalars, E4M3) {
  check_codec(4, 3, 0x7E, decode_e4m3, encode_e4m3);
  EXPECT_TRUE(std::isnan(decode_e4m3(0x7F)) && std::isnan(decode_e4m3(0xFF)));
  EXPECT_EQ(encode_e4m3(INFINITY), 0x7E);
  EXPECT_EQ(encode_e4m3(-1e9F), 0xFE);
  EXPECT_EQ(encode_e4m3(-NAN), 0x7F);
}

TEST(Scalars, E2M1) {
  check_codec(2, 1, 7, decode_e2m1, encode_e2m1);
  EXPECT_EQ(encode_e2m1(INFINITY), 7);
  EXPECT_EQ(encode_e2m1(NAN), 0);
}

TEST(Scalars, Fp16) {
  check_codec(5, 10, 0x7BFF, decode_fp16, encode_fp16);
  EXPECT_EQ(encode_fp16(65519.0F), 0x7BFF);
  EXPECT_EQ(decode_fp16(encode_fp16(65520.0F)), INFINITY);
  EXPECT_EQ(decode_fp16(encode_fp16(-1e30F)), -INFINITY);
  EXPECT_TRUE(std::isnan(decode_fp16(encode_fp16(NAN))));
}

TEST(Scalars, Bf16) {
  check_codec(8, 7, 0x7F7F, decode_bf16, encode_bf16);
  EXPECT_TRUE(std::isnan(round_to_bf16(float_from_bits(0x7F800001U))));
}

TEST(Scalars, E8M0RoundsUp) {
  for (int code = 0; code < 255; ++code) {
    const float value = std::ldexp(1.0F, code - 127);
    ASSERT_EQ(decode_e8m0(code), value);
    ASSERT_EQ(encode_e8m0(value), code);
    ASSERT_EQ(encode_e8m0(std::nextafter(value, INFINITY)), std::min(code + 1, 254));
  }
  EXPECT_EQ(encode_e8m0(0.0F), 0);
  EXPECT_TRUE(std::isnan(decode_e8m0(encode_e8m0(NAN))));
}

TEST(Scalars, Int4) {
  for (int quarters = -40; quarters <= 40; ++quarters) {
    const float value = static_cast<float>(quarters) / 4;
    ASSERT_EQ(decode_int4(encode_int4(value)), std::clamp(std::nearbyint(value), -8.0F, 7.0F));
  }
  EXPECT_EQ(encode_int4(NAN), 0);
}

// The GPU quantises activations this way, and must give the codes of a true division. Scaling by
// a power of two changes nothing, so a few exponents of the peak stand for all: both ends of the
// range, and those around the least scale.
template <Format kFormat>
void check_division_by_reciprocal() {
  for (const unsigned exponent : {0, 1, 68, 69, 70, 95, 96, 97, 127, 254}) {
    for (unsigned peak = exponent << 7; peak < (exponent + 1) << 7; ++peak) {
      const BlockScale scale = Quantizer<kFormat>::scale(peak << 16, {});
      // Values more than 2^24 times smaller than the peak quantise to zero.
      for (unsigned code = peak > 24 << 7 ? peak - (24 << 7) : 0; code <= peak; ++code) {
        const float value = code % 2 == 0 ? -decode_bf16(code) : decode_bf16(code);
        ASSERT_EQ(encode_e4m3(divide_by_reciprocal(value, scale.value, scale.multiplier)),
                  encode_e4m3(value / scale.value))
            << value << " under a peak of " << decode_bf16(peak);
      }
    }
  }
}

TEST(Scalars, DivisionByReciprocalGivesTheSameCodes) {
  check_division_by_reciprocal<Format::kFp8Block>();
  check_division_by_reciprocal<Format::kFp8Channel>();
}

}  // namespace
}  // namespace moefuse
