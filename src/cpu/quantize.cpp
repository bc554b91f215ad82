#include "cpu/quantize.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <span>

#include "backend/host_rows.h"
#include "backend/parallel.h"

namespace moefuse::cpu {
namespace {

constexpr int kRowsPerTask = 128;  // A multiple of every scale block's height.
constexpr int kPieceColumns = 256;

struct Region {
  int expert;
  int first_row;
  int rows;
  int first_column;
  int columns;
};

// Calls body(band) for bands of whole rows that cover the given experts.
template <typename Body>
void for_each_band(const Matrix& matrix, int first_expert, int experts, const Body& body) {
  const std::int64_t bands = ceil_div(matrix.rows, kRowsPerTask);
  parallel_for(experts * bands, [&](std::int64_t task) {
    const int first_row = static_cast<int>(task % bands) * kRowsPerTask;
    body(Region{first_expert + static_cast<int>(task / bands), first_row,
                std::min(kRowsPerTask, matrix.rows - first_row), 0, matrix.columns});
  });
}

// Calls body(index, values) for pieces of the region's rows. `index` counts the matrix's elements.
template <typename Body>
void for_each_piece(const Matrix& matrix, bool round, const Region& region, const Body& body) {
  std::array<float, kPieceColumns> buffer;
  const int end = region.first_column + region.columns;
  for (int row = region.first_row; row < region.first_row + region.rows; ++row) {
    for (int column = region.first_column; column < end; column += kPieceColumns) {
      const auto values = std::span(buffer).first(std::min(kPieceColumns, end - column));
      read_values(matrix, region.expert, row, column, values);
      if (round) {
        for (float& value : values) value = round_to_bf16(value);
      }
      body((std::int64_t{region.expert} * matrix.rows + row) * matrix.columns + column, values);
    }
  }
}

template <Format kFormat>
std::uint32_t peak_of(const QuantizeJob& job, const Region& region) {
  std::uint32_t peak = 0;
  for_each_piece(job.source, job.round_source, region, [&](std::int64_t, std::span<float> values) {
    for (const float value : values) peak = std::max(peak, Quantizer<kFormat>::peak(value));
  });
  return peak;
}

template <Format kFormat>
void write_codes(std::span<const float> values, BlockScale scale, std::uint8_t* codes) {
  using Rule = Quantizer<kFormat>;
  std::array<std::uint8_t, kPieceColumns> unpacked;
  for (std::size_t i = 0; i < values.size(); ++i) {
    unpacked[i] = Rule::encode(Rule::scaled(values[i], scale));
  }
  if constexpr (Rule::kBits == 8) {
    std::copy_n(unpacked.begin(), values.size(), codes);
  } else {
    static_assert(Rule::kBits == 4);
    for (std::size_t i = 0; i < values.size() / 2; ++i) {
      codes[i] = unpacked[2 * i] | unpacked[2 * i + 1] << 4;
    }
  }
}

template <Format kFormat>
void quantize_band(const QuantizeJob& job, const Region& band, GlobalScale global) {
  const int scale_columns = ceil_div(band.columns, job.block_columns);
  const int end_row = band.first_row + band.rows;
  std::int64_t index = (std::int64_t{band.expert} * ceil_div(job.source.rows, job.block_rows) +
                        band.first_row / job.block_rows) *
                       scale_columns;
  for (int row = band.first_row; row < end_row; row += job.block_rows) {
    for (int column = 0; column < band.columns; column += job.block_columns) {
      const Region region{band.expert, row, std::min(job.block_rows, end_row - row), column,
                          std::min(job.block_columns, band.columns - column)};
      const std::uint32_t peak = job.scale == nullptr ? 0 : peak_of<kFormat>(job, region);
      const BlockScale scale = Quantizer<kFormat>::scale(peak, global);
      store_scale<kFormat>(job.scale, index++, scale);
      for_each_piece(
          job.source, job.round_source, region, [&](std::int64_t first, std::span<float> values) {
            write_codes<kFormat>(values, scale, job.codes + first * Quantizer<kFormat>::kBits / 8);
          });
    }
  }
}

template <Format kFormat>
GlobalScale settle_global_scale(const QuantizeJob& job, int expert) {
  if (job.tensor_scale == nullptr) return {};
  if (!job.compute_tensor_scale) return given_global_scale(job.tensor_scale[expert]);
  std::atomic<std::uint32_t> peak = 0;
  for_each_band(job.source, expert, 1, [&](const Region& band) {
    const std::uint32_t band_peak = peak_of<kFormat>(job, band);
    std::uint32_t seen = peak;
    while (seen < band_peak && !peak.compare_exchange_weak(seen, band_peak)) {
    }
  });
  const GlobalScale global = global_scale_for_peak(kFormat, peak);
  job.tensor_scale[expert] = global.stored;
  return global;
}

}  // namespace

void quantize(const QuantizeJob& job) {
  with_quantized_format(job.format, [&](auto format) {
    for (int expert = 0; expert < job.source.experts; ++expert) {
      const GlobalScale global = settle_global_scale<format()>(job, expert);
      for_each_band(job.source, expert, 1,
                    [&](const Region& band) { quantize_band<format()>(job, band, global); });
    }
  });
}

void dequantize(const Matrix& matrix, void* out, DType dtype) {
  for_each_band(matrix, 0, matrix.experts, [&](const Region& band) {
    for_each_piece(matrix, false, band, [&](std::int64_t first, std::span<float> values) {
      write_values(values, out, dtype, first);
    });
  });
}

}  // namespace moefuse::cpu
