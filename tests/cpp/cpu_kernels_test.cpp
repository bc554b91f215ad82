// Each CPU kernel that can run here against the plain values of its weights, and AMX's on a model
// of its instructions. These serve where Python's tests cannot: on the model, and under qemu.
#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <utility>
#include <vector>

#include "cpu/instruction_sets.h"
#include "cpu/packing.h"
#include "formats/quantizers.h"
#include "formats/table.h"

namespace moefuse::cpu {

extern const BandKernel kModelledAmxKernel;

namespace {

constexpr int kRows = 80;
constexpr int kTokens = 37;

// Random codes and scales, none of them NaN.
struct RandomWeights {
  Projection projection;
  std::vector<std::uint8_t> codes;
  std::vector<std::uint8_t> scales;
  std::vector<std::int8_t> zero_points;

  RandomWeights(const FormatInfo& info, int columns, int offset, std::mt19937& random)
      : projection{info.format,
                   {.element = element_of(info.format),
                    .experts = 1,
                    .rows = kRows,
                    .columns = columns,
                    .stored_rows = kRows}} {
    Matrix& matrix = projection.weights;
    codes.resize(kRows * matrix.row_bytes());
    for (std::uint8_t& byte : codes) byte = random() & (info.bits == 4 ? 0xFFU : 0xBFU);
    matrix.data = codes.data();
    if (info.block_columns == FormatInfo::kNoBlocks) return;

    matrix.block_rows = info.block_rows;
    matrix.block_columns = info.block_columns > 0 ? info.block_columns : columns;
    if (info.block_rows > 1) matrix.row_offset = matrix.column_offset = offset;
    if (matrix.row_offset > 0) matrix.row_offset += 3;  // A vector's rows then meet two blocks.
    matrix.scale_rows = ceil_div(kRows + matrix.row_offset, matrix.block_rows);
    matrix.scale_columns = ceil_div(columns + matrix.column_offset, matrix.block_columns);
    matrix.scale_dtype = info.scale_dtype;
    for (int index = 0; index < matrix.scale_rows * matrix.scale_columns; ++index) {
      add_scale(std::uniform_real_distribution(0.25F, 4.0F)(random), offset > 0 && index % 7 == 0);
      zero_points.push_back(static_cast<std::int8_t>(random() % 16 - 8));
    }
    matrix.scale = scales.data();
    if (takes_zero_points(info.format) && offset > 0) matrix.zero_point = zero_points.data();
  }

  void add_scale(float value, bool least_exponent) {
    const DType dtype = projection.weights.scale_dtype;
    const std::uint32_t bits = bits_of(value);
    if (dtype == DType::kFloat8E8M0) return scales.push_back(least_exponent ? 0 : bits >> 23);
    if (dtype == DType::kFloat8E4M3) return scales.push_back(encode_e4m3(value));
    for (int shift = dtype == DType::kBFloat16 ? 16 : 0; shift < 32; shift += 8)
      scales.push_back(bits >> shift);
  }
};

// The weights times tokens [first, first + count) of x, as [count, kRows] in BF16.
std::vector<std::uint16_t> multiply(const BandKernel& kernel, const Projection& projection,
                                    const std::vector<float>& x, int first, int count) {
  PackedWeights packed(kernel.geometry, {"w2", false, projection, projection});
  std::vector<std::byte> memory(packed.row_bytes());
  packed.bind(memory.data(), 1);
  packed.pack(0, {"w2", false, projection, projection});

  const std::size_t columns = projection.weights.columns;
  const std::size_t stride = round_up<std::size_t>(columns, 32);
  std::vector<std::uint16_t> halves(count * stride);
  halves.resize((count + kMatrixRows) * stride, 0xFFFF);
  std::vector<std::uint16_t> out(std::size_t{kRows} * count);
  std::vector<const void*> inputs;
  std::vector<void*> outputs;
  for (std::size_t token = 0; std::cmp_less(token, count); ++token) {
    const float* row = &x[(first + token) * columns];
    std::transform(row, row + columns, &halves[token * stride],
                   [](float value) { return encode_bf16(value); });
    inputs.push_back(kernel.geometry.paired ? static_cast<const void*>(&halves[token * stride])
                                            : row);
    outputs.push_back(&out[token * kRows]);
  }
  const std::vector<float> ones(count, 1.0F);
  kernel.run({.format = packed.format(),
              .weights = packed.band(0, 0),
              .end_output = kRows,
              .tokens = count,
              .inputs = inputs.data(),
              .input_scales = ones.data(),
              .input_stride = static_cast<std::int64_t>(2 * stride),
              .outputs = outputs.data(),
              .activation = ActivationKind::kIdentity});
  return out;
}

void check(const BandKernel& kernel, const FormatInfo& info, int columns, int offset) {
  SCOPED_TRACE(testing::Message() << info.name << ", " << columns << " columns");
  std::mt19937 random(columns);
  const RandomWeights weights(info, columns, offset, random);
  const Matrix& matrix = weights.projection.weights;
  std::vector<float> x(std::size_t{kTokens} * columns);
  for (float& value : x) value = round_to_bf16(std::normal_distribution<float>()(random));

  const std::vector<std::uint16_t> batch = multiply(kernel, weights.projection, x, 0, kTokens);
  const bool rounds = kernel.geometry.matrices && info.block_columns > 0;
  for (int row = 0; row < kRows; ++row) {
    std::vector<float> values(columns);
    for (int column = 0; column < columns; ++column) values[column] = matrix.value(0, row, column);
    if (rounds) std::ranges::transform(values, values.begin(), round_to_bf16);
    for (int token = 0; token < kTokens; ++token) {
      double sum = 0;
      double magnitudes = 0;
      for (int column = 0; column < columns; ++column) {
        const double term = double{values[column]} * x[token * columns + column];
        sum += term;
        magnitudes += std::abs(term);
      }
      // The result's rounding to BF16, those of the FP32 sums, and what underflows.
      const double allowed = 0x1p-8 * std::abs(sum) + 0x1p-24 * columns * magnitudes + 0x1p-110;
      ASSERT_NEAR(decode_bf16(batch[token * kRows + row]), sum, allowed) << token << ", " << row;
    }
  }
  for (const int count : {1, 2, 3, 5}) {
    const auto few = multiply(kernel, weights.projection, x, kTokens - count, count);
    EXPECT_TRUE(std::equal(few.rbegin(), few.rend(), batch.rbegin())) << count << " tokens";
  }
}

void check_every_format(const BandKernel& kernel) {
  for (const FormatInfo& info : kFormats) {
    check(kernel, info, 16, 0);
    check(kernel, info, 304, 0);
    check(kernel, info, 576, 80);
  }
}

TEST(CpuKernels, ThoseOfThisProcessorMultiplyEveryFormat) {
  for (const InstructionSet& set : instruction_sets()) {
    SCOPED_TRACE(set.name);
    if (set.is_available()) check_every_format(*set.kernel);
  }
}

TEST(CpuKernels, AmxMultipliesEveryFormatOnAModel) { check_every_format(kModelledAmxKernel); }

}  // namespace
}  // namespace moefuse::cpu
