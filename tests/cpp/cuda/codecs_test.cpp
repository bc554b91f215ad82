// Packs and decodes on the host, with the code that the kernels run.
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <random>
#include <vector>

#include "cuda/weights/codecs/unpack.h"

namespace moefuse::cuda {
namespace {

// One expert whose codes are set by `code(row, column)` and whose scales by `scale(index)`.
class Weights {
 public:
  template <typename Code, typename Scale>
  Weights(Element element, int rows, int columns, DType dtype, int block_columns, const Code& code,
          const Scale& scale)
      : data_(static_cast<std::size_t>(rows) * columns) {
    matrix = {.element = element,
              .experts = 1,
              .rows = rows,
              .columns = columns,
              .data = data_.data(),
              .stored_rows = rows,
              .scale_dtype = dtype,
              .scale_rows = rows,
              .scale_columns = ceil_div(columns, block_columns),
              .block_columns = block_columns};
    const int bits = bits_per_element(element);
    for (int i = 0; i < rows * columns; ++i) {
      data_[i * bits / 8] |= (code(i / columns, i % columns) & ((1 << bits) - 1)) << (i * bits % 8);
    }
    for (int i = 0; i < rows * matrix.scale_columns; ++i) {
      const auto value = scale(i);
      const auto* bytes = reinterpret_cast<const std::uint8_t*>(&value);
      scales_.insert(scales_.end(), bytes, bytes + sizeof value);
    }
    matrix.scale = scales_.data();
  }

  Matrix matrix;

 private:
  std::vector<std::uint8_t> data_;
  std::vector<std::uint8_t> scales_;
};

// The place and value of a lane's weight `i` of a slab.
template <typename Codec>
std::pair<Position, float> element(const Slab& slab, int slab_index, int lane, int i) {
  const int fragment = i % 4;
  const int reg = i / 4 % 4;
  const std::uint32_t word = slab.fragment[fragment][reg];
  if constexpr (Fp8Operands<Codec>) {
    const auto code = static_cast<std::uint8_t>(word >> (i / 16 * 8));
    const int column = slab_index * 64 + fragment / 2 * 32 + reg / 2 * 16 + lane % 4 * 4 + i / 16;
    return {{fragment % 2, lane / 4 + reg % 2 * 8, column},
            Codec::kE5M2 ? decode_fp16(code << 8) : decode_e4m3(code)};
  } else {
    return {position_of(slab_index, fragment, lane, reg, i / 16),
            i < 16 ? low_value(word) : high_value(word)};
  }
}

void expect_rounded_once(float got, float exact) {
  if (std::isnan(exact)) {
    ASSERT_FALSE(std::isfinite(got));
  } else {
    ASSERT_EQ(got, decode_bf16(encode_bf16(exact)));
  }
}

float value_at(const ChunkSource& source, Position at) {
  return source.holds(at) ? source.of(at).value(0, source.row(at), source.column(at)) : 0.0F;
}

// An adaptive layer's small passes must see every product, rounded to BF16 once.
template <typename View>
void check_view(const std::uint8_t* chunk, const ChunkSource& source, float gain) {
  for (int share = 0; share < 128; ++share) {
    const int slab_index = share / 32 % 2;
    const auto* half = chunk + std::ptrdiff_t{share / 64} * chunk_bytes<View>({});
    const Slab slab = View::decode(View::load(half, slab_index, share % 32, {}), {});
    for (int i = 0; i < 32; ++i) {
      const auto [at, value] = element<View>(slab, slab_index, share % 32, i);
      expect_rounded_once(value * (gain * View::kDeficit),
                          value_at(source, at.right(share / 64 * 64)));
    }
  }
}

// Calls check(decoded value times the gain, value of the source) for every place in every chunk.
// Returns how many bytes would unpack differently.
template <typename Codec, typename View = void, typename Check>
int round_trip(const std::array<Matrix, 2>& halves, bool gated, ScaleLayout layout, float gain,
               const Check& check) {
  const std::array gains{gain, gain};
  const int words = chunk_bytes<Codec>(layout) / 4;
  const int chunks = ceil_div(halves[0].columns, kChunkDepth<Codec>);
  const int units = ceil_div(halves[0].rows, gated ? kStripRows : 2 * kStripRows);
  int lost = 0;
  for (int index = 0; index < units * chunks; ++index) {
    const ChunkSource source = chunk_source(halves.data(), gated, gains.data(), layout, 0,
                                            index / chunks, index % chunks * kChunkDepth<Codec>);
    std::vector<Words<4>> chunk(words / 4);
    for (int i = 0; i < words; ++i) chunk[i / 4].word[i % 4] = chunk_word<Codec>(source, i);
    const auto* bytes = reinterpret_cast<const std::uint8_t*>(chunk.data());
    for (int share = 0; share < 64; ++share) {
      const Slab slab = Codec::decode(Codec::load(bytes, share / 32, share % 32, layout), layout);
      for (int i = 0; i < kChunkDepth<Codec> / 2; ++i) {
        const auto [place, value] = element<Codec>(slab, share / 32, share % 32, i);
        check(value * gain,
              value_at(source, {place.strip, place.row, layout.order.column_at(place.column)}));
      }
    }
    if constexpr (!std::is_void_v<View>) check_view<View>(bytes, source, gain);
    for (int piece = 0; piece < kChunkPieces<Codec>; ++piece) {
      unpack_piece<Codec>(bytes, source, piece_at(piece),
                          [&](const std::uint8_t* place, auto byte) { lost += *place != byte; });
    }
  }
  EXPECT_TRUE(Codec::kMayLose || lost == 0);
  return lost;
}

void expect_exact(float got, float exact) {
  expect_rounded_once(got, exact);
  ASSERT_TRUE(std::isnan(exact) || got == exact) << got << " for " << exact;
}

template <typename Codec, typename Check>
int round_trip(const Weights& weights, const Check& check, float gain = 1.0F,
               ScaleLayout layout = {}) {
  return round_trip<Codec>({weights.matrix, weights.matrix}, false, layout, gain, check);
}

// Sixteen successive rows or columns hold all sixteen codes.
int every_nibble(int row, int column) { return row + column + column / 16; }

TEST(Codecs, Mxfp4DecodesEveryCodeUnderEveryScale) {
  for (const auto& [least, largest] : {std::pair{0, 128}, {29, 129}, {100, 135}, {152, 252}}) {
    const int span = largest - least + 1;
    const Weights weights(Element::kE2M1, 80, 160, DType::kFloat8E8M0, 32, every_nibble,
                          [first = least, span](int i) {
                            return static_cast<std::uint8_t>(i == 399 ? 0xFF : first + i % span);
                          });
    round_trip<Mxfp4>(weights, expect_exact, Mxfp4::gain(decode_e8m0(largest)));
  }
}

TEST(Codecs, Nvfp4DecodesEveryCodeUnderEveryScale) {
  const Weights weights(Element::kE2M1, 112, 80, DType::kFloat8E4M3, 16, every_nibble,
                        [](int i) { return static_cast<std::uint8_t>(i); });
  round_trip<Nvfp4>(weights, expect_exact, Nvfp4::gain(0));
}

TEST(Codecs, MxInt4RoundsEachProductOnce) {
  for (const int group : {32, 64, 128}) {
    const Weights weights(
        Element::kInt4, 48, 3 * group, DType::kBFloat16, group, every_nibble,
        [](int i) { return static_cast<std::uint16_t>(0x3A00 + 7 * i + i % 2 * 0x8000); });
    round_trip<MxInt4>(weights, expect_rounded_once);
  }
}

TEST(Codecs, Int4KeepsEveryZeroPointAndTheBitsThatItsScalesHaveBeyondBf16) {
  std::mt19937 random(1);
  std::vector<std::int8_t> zero_points(std::size_t{48} * 8);
  for (std::size_t i = 0; i < zero_points.size(); ++i) zero_points[i] = static_cast<std::int8_t>(i);
  // Rounding the scale to BF16 first would be off by up to twice this.
  const auto near = [](float got, float exact) {
    ASSERT_LE(std::abs(got - exact), std::abs(exact) * (0x1p-8F + 0x1p-14F));
  };
  for (const int group : {32, 64, 128}) {
    const auto check = [&](DType dtype, const auto& scale) {
      Weights weights(Element::kInt4, 48, 256, dtype, group, every_nibble, scale);
      round_trip<Int4>(weights, near, 1.0F, {dtype, false, group == 32});
      weights.matrix.zero_point = zero_points.data();
      round_trip<Int4>(weights, near, 1.0F, {dtype, true, group == 32});
    };
    Weights plain(Element::kInt4, 48, 256, DType::kBFloat16, group, every_nibble,
                  [&](int) { return static_cast<std::uint16_t>(0x3800 + random() % 2048); });
    plain.matrix.zero_point = zero_points.data();
    round_trip<OffsetInt4>(plain, expect_rounded_once, 1.0F, {DType::kBFloat16, true, group == 32});
    check(DType::kFloat16, [&](int) { return static_cast<std::uint16_t>(random() % 0x7C00); });
    check(DType::kFloat32,
          [&](int) { return static_cast<std::uint32_t>(0x38000000 + random() % 0x8000000); });
  }
}

TEST(Codecs, Mxfp4IsExactInFp8UnderTwentySevenScalesAndRoundsBelowThem) {
  for (const int largest : {40, 127, 250}) {
    const float gain = Mxfp4ToFp8::gain(decode_e8m0(largest));
    const auto spanning = [&](int span) {
      return Weights(Element::kE2M1, 80, 160, DType::kFloat8E8M0, 32, every_nibble, [&](int i) {
        return static_cast<std::uint8_t>(i == 399 ? 0xFF : largest - i % span);
      });
    };
    round_trip<Mxfp4ToFp8>(spanning(27), expect_exact, gain);
    EXPECT_TRUE(Mxfp4ToFp8::keeps(decode_e8m0(largest - 26), gain));
    EXPECT_FALSE(Mxfp4ToFp8::keeps(decode_e8m0(largest - 27), gain));
    const auto near = [&](float got, float exact) {
      ASSERT_TRUE(std::isnan(exact) ? std::isnan(got)
                                    : std::abs(got - exact) <= decode_e8m0(largest - 27));
    };
    round_trip<Mxfp4ToFp8>(spanning(37), near, gain);
  }
}

// Checks that a weight is the nearest E4M3 value, or under `floor` within `step` of itself.
auto expect_e4m3(float gain, float floor = 0, float step = 0) {
  return [=](float got, float exact) {
    if (std::isnan(exact)) {
      ASSERT_TRUE(std::isnan(got));
    } else if (got != decode_e4m3(encode_e4m3(exact / gain)) * gain) {
      ASSERT_LT(std::abs(exact), floor) << got;
      ASSERT_LE(std::abs(got - exact), step) << exact;
    }
  };
}

TEST(Codecs, Nvfp4RoundsToFp8UnderEveryScale) {
  const Weights weights(Element::kE2M1, 112, 176, DType::kFloat8E4M3, 16, every_nibble,
                        [](int i) { return static_cast<std::uint8_t>(i); });
  const float gain = Nvfp4ToFp8::gain(448);
  const float least = gain * Nvfp4ToFp8::kLeastScale;
  round_trip<Nvfp4ToFp8>(weights, expect_e4m3(gain, 6 * least, least), gain);
  EXPECT_TRUE(Nvfp4ToFp8::keeps(320, gain));
  EXPECT_FALSE(Nvfp4ToFp8::keeps(448, gain));
  EXPECT_FALSE(Nvfp4ToFp8::keeps(least / 2, gain));
}

TEST(Codecs, MxInt4RoundsToFp8Once) {
  const Weights weights(Element::kInt4, 48, 160, DType::kBFloat16, 32, every_nibble, [](int i) {
    return static_cast<std::uint16_t>(i == 239 ? 0x7FC0 : 0x3F80 - 9 * i + i % 2 * 0x8000);
  });
  const float gain = MxInt4ToFp8::gain(1);
  round_trip<MxInt4ToFp8>(weights, expect_e4m3(gain), gain);
  EXPECT_TRUE(MxInt4ToFp8::keeps(0.25F, gain));
  EXPECT_FALSE(MxInt4ToFp8::keeps(0.75F, gain));
}

// Returns how many bytes would unpack differently.
template <typename Codec, typename View, typename Check>
int adaptive_round_trip(const Weights& weights, float gain, const Check& large_pass) {
  return round_trip<Codec, View>({weights.matrix, weights.matrix}, false,
                                 {.order = Codec::kAdaptiveOrder}, gain, large_pass);
}

// Every seventh row is zeros.
int nibbles_and_zeros(int row, int column) {
  return row % 7 == 3 ? 0 : every_nibble(row, column) + column / 4;
}

TEST(Codecs, AdaptiveMxfp4IsExactInBf16AndInFp8OrElseZero) {
  for (const int largest : {100, 127, 250}) {
    const float gain = Mxfp4ToFp8::gain(decode_e8m0(largest));
    const Weights weights(
        Element::kE2M1, 400, 160, DType::kFloat8E8M0, 32, nibbles_and_zeros, [&](int i) {
          return static_cast<std::uint8_t>(i / 5 % 7 == 3 ? i : i == 399 ? 0xFF : largest - i % 97);
        });
    const auto large_pass = [&](float got, float exact) {
      if (std::isnan(exact) || got == exact) return;
      ASSERT_EQ(got, 0);
      ASSERT_LE(std::abs(exact), 6 * decode_e8m0(largest - 27));
    };
    // Only the codes under the two NaN scales change.
    EXPECT_LE((adaptive_round_trip<AdaptiveMxfp4ToFp8, AdaptiveMxfp4>(weights, gain, large_pass)),
              32);
  }
}

TEST(Codecs, AdaptiveNvfp4IsExactInBf16UnderEveryScale) {
  const float gain = Nvfp4ToFp8::gain(448);
  const float floor = 6 * gain * Nvfp4ToFp8::kLeastScale;
  const auto with_scales = [&](int first, int count) {
    const Weights weights(Element::kE2M1, 112, 176, DType::kFloat8E4M3, 16, nibbles_and_zeros,
                          [&](int i) { return static_cast<std::uint8_t>(first + i % count); });
    return adaptive_round_trip<AdaptiveNvfp4ToFp8, AdaptiveNvfp4>(weights, gain,
                                                                  expect_e4m3(gain, floor, floor));
  };
  EXPECT_EQ(with_scales(1, 126), 0);
  with_scales(0, 256);
}

TEST(Codecs, AdaptiveMxInt4RoundsOnceInEitherFormat) {
  const Weights weights(
      Element::kInt4, 48, 160, DType::kBFloat16, 32, nibbles_and_zeros, [](int i) {
        return static_cast<std::uint16_t>(i / 5 % 7 == 3 ? 0x7000 + i
                                                         : 0x3F80 - 41 * i + i % 2 * 0x8000);
      });
  const float gain = MxInt4ToFp8::gain(1);
  EXPECT_EQ((adaptive_round_trip<MxInt4ToFp8, AdaptiveMxInt4>(weights, gain, expect_e4m3(gain))),
            0);
}

// Every third row is zeros of either sign, or for INT4 just zeros.
template <typename Codec, typename Scale>
int lost_with_zero_rows(Element element, DType dtype, int group, float largest,
                        const Scale& scale) {
  const auto code = [&](int row, int column) {
    return every_nibble(row, column) & (row % 3 != 0 ? 15 : element == Element::kE2M1 ? 8 : 0);
  };
  const int row_scales = 256 / group;
  const Weights weights(element, 96, 256, dtype, group, code,
                        [&](int i) { return scale(i, i / row_scales % 3 == 0); });
  const auto zero_stays_zero = [](float got, float exact) { ASSERT_TRUE(exact != 0 || got == 0); };
  return round_trip<Codec>(weights, zero_stays_zero, Codec::gain(largest));
}

TEST(Codecs, BlocksOfZerosUnpackWithAnyScale) {
  const auto e8m0 = [](int i, bool zero) -> std::uint8_t { return zero ? i % 255 : 135 - i % 27; };
  EXPECT_EQ(lost_with_zero_rows<Mxfp4>(Element::kE2M1, DType::kFloat8E8M0, 32, 256, e8m0), 0);
  EXPECT_EQ(lost_with_zero_rows<Mxfp4ToFp8>(Element::kE2M1, DType::kFloat8E8M0, 32, 256, e8m0), 0);
  const auto e4m3 = [](int i, bool zero) -> std::uint8_t { return zero ? i % 127 : 40 + i % 87; };
  EXPECT_EQ(lost_with_zero_rows<Nvfp4>(Element::kE2M1, DType::kFloat8E4M3, 16, 448, e4m3), 0);
  EXPECT_EQ(lost_with_zero_rows<Nvfp4ToFp8>(Element::kE2M1, DType::kFloat8E4M3, 16, 448, e4m3), 0);
  const auto bf16 = [](int i, bool zero) -> std::uint16_t { return zero ? 41 * i : 0x3A00 - i; };
  EXPECT_EQ(lost_with_zero_rows<MxInt4ToFp8>(Element::kInt4, DType::kBFloat16, 32, 0x1p-11F, bf16),
            0);
}

TEST(Codecs, CodesThatPackingChangedAreNoticed) {
  const auto e8m0 = [](int i, bool /*zero*/) -> std::uint8_t { return 135 - i % 28; };
  EXPECT_GT(lost_with_zero_rows<Mxfp4ToFp8>(Element::kE2M1, DType::kFloat8E8M0, 32, 256, e8m0), 0);
  for (const std::uint8_t odd : {0x00, 0xB8}) {
    const auto e4m3 = [&](int i, bool /*zero*/) -> std::uint8_t { return i == 17 ? odd : 0x38; };
    EXPECT_GT(lost_with_zero_rows<Nvfp4>(Element::kE2M1, DType::kFloat8E4M3, 16, 1, e4m3), 0);
  }
}

// Eight successive rows of 32 columns hold all 256 codes.
int every_byte(int row, int column) { return 32 * row + column + row / 8; }

TEST(Codecs, Mxfp8DecodesEveryCode) {
  const Weights weights(Element::kE4M3, 80, 96, DType::kFloat8E8M0, 32, every_byte,
                        [](int i) { return static_cast<std::uint8_t>(i == 239 ? 0xFF : 5 + i); });
  round_trip<Mxfp8>(weights, expect_exact);
}

TEST(Codecs, Fp8BlocksFollowAShardsOffset) {
  Weights weights(Element::kE4M3, 144, 208, DType::kFloat32, 128, every_byte,
                  [](int i) { return 0.013F * static_cast<float>(i + 1); });
  weights.matrix.block_rows = 128;
  weights.matrix.scale_rows = 2;
  weights.matrix.row_offset = 48;
  weights.matrix.column_offset = 16;
  round_trip<ScaledE4M3>(weights, expect_rounded_once);
}

TEST(Codecs, GateAndUpKeepTheirOwnRowsAndScales) {
  const Weights weights(Element::kE2M1, 96, 96, DType::kFloat8E8M0, 32, every_nibble,
                        [](int i) { return static_cast<std::uint8_t>(100 + i % 23); });
  Matrix gate = weights.matrix;
  gate.rows = 48;
  gate.row_step = 2;
  Matrix up = gate;
  up.first_row = 1;
  round_trip<Mxfp4>({gate, up}, true, {}, 1.0F, expect_exact);
}

TEST(Codecs, FragmentsCoverAChunkOnce) {
  std::array<int, std::size_t{2} * kStripRows * kChunkDepth<Mxfp4>> seen{};
  for (int i = 0; i < static_cast<int>(seen.size()); ++i) {
    const Position at = position_of(i / 1024, i / 256 % 4, i / 8 % 32, i / 2 % 4, i % 2);
    ++seen.at((at.strip * kStripRows + at.row) * kChunkDepth<Mxfp4> + at.column);
  }
  for (const int count : seen) ASSERT_EQ(count, 1);
}

}  // namespace
}  // namespace moefuse::cuda
