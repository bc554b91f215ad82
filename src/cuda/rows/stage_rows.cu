#include "cuda/rows/rows.cuh"
#include "cuda/rows/stage_rows.h"
#include "formats/table.h"

namespace moefuse::cuda {

void stage_rows(const StageRows& job, const Queue& queue) {
  const RowFilter filter{job.role, job.routes, job.sorted_rows};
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
                  wants_codes ? nullptr : job.out, filter, queue, job.order);
  } else {
    Matrix unscaled = job.source;
    unscaled.tensor_scale = nullptr;
    convert_rows(unscaled, job.out, DType::kBFloat16, filter, queue);
  }
}

}  // namespace moefuse::cuda
