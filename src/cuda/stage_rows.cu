#include "cuda/rows.cuh"
#include "cuda/stage_rows.h"
#include "formats/table.h"

namespace moefuse::cuda {
namespace {

// Copies E4M3 codes, and folds the tensor scale into one FP32 multiplier for each block.
__global__ void copy_codes(const Matrix source, const RowLayout layout, const RowFilter filter,
                           int block_chunks, uint2* codes, float* scales) {
  const auto [row, chunk] = layout.place();
  filter.join_chain();
  if (row >= layout.rows || filter.skips(row) || chunk >= layout.chunks) return;
  const uint2 chunk_codes = reinterpret_cast<const uint2*>(source.row_data(0, row))[chunk];
  if (chunk % block_chunks == 0) {
    scales[std::int64_t{row} * ceil_div(layout.chunks, block_chunks) + chunk / block_chunks] =
        source.block_scale(0, row, chunk * kChunkColumns) * source.expert_scale(0);
  }
  codes[std::int64_t{row} * layout.chunks + chunk] = chunk_codes;
}

}  // namespace

void stage_rows(const StageRows& job, const Queue& queue) {
  const RowFilter filter{job.role, job.routes};
  const Format format = stored_as(job.format);
  const int block_columns = block_columns_of(format, job.source.columns);
  const bool has_values = bits_per_element(job.source.element) >= 16;
  const bool wants_codes = job.scales != nullptr;

  if (has_values && format != Format::kBf16) {
    quantize_rows({.source = job.source,
                   .format = format,
                   .round_source = true,
                   .block_columns = block_columns,
                   .codes = static_cast<std::uint8_t*>(job.out),
                   .scale = job.scales,
                   .tensor_scale = const_cast<float*>(job.static_scale)},  // Given, so only read.
                  wants_codes ? nullptr : job.out, filter, queue);
  } else if (wants_codes) {
    const RowLayout layout(job.source, 1, 256);
    launch("copying FP8 activations", copy_codes, layout.grid(), queue, job.source, layout, filter,
           block_columns / kChunkColumns, static_cast<uint2*>(job.out), job.scales);
  } else {
    Matrix unscaled = job.source;
    unscaled.tensor_scale = nullptr;
    convert_rows(unscaled, job.out, DType::kBFloat16, filter, queue);
  }
}

}  // namespace moefuse::cuda
