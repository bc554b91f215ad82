// quantize() and dequantize() on the GPU. Neither needs memory of its own: a scale that spans rows
// first collects its peak in its own place, and becomes a scale once the codes are written.
#include "cuda/rows/quantize.h"
#include "cuda/rows/rows.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTileLanes = 16;  // The chunks of one row of a 128 x 128 scale block.

__global__ void collect_peaks(const QuantizeJob job, const RowLayout layout, std::uint32_t* peaks) {
  const auto [row, chunk] = layout.place();
  const bool active = row < layout.rows && chunk < layout.chunks;
  const Chunk values =
      active ? load_chunk(job, std::int64_t{row} * layout.chunks + chunk) : Chunk{};
  const int lanes = job.compute_tensor_scale ? kChunkWarp : kTileLanes;
  const std::uint32_t peak = shared_peak(chunk_peak<Format::kFp8Block>(values), lanes);
  if (!active || chunk % lanes != 0) return;
  atomicMax(&peaks[job.compute_tensor_scale ? row / job.source.rows : tile_index(job, row, chunk)],
            peak);
}

__global__ void peaks_to_scales(Format format, std::uint32_t* peaks, std::int64_t count) {
  const std::int64_t index = std::int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index >= count) return;
  peaks[index] = format == Format::kFp8Block
                     ? Quantizer<Format::kFp8Block>::scale(peaks[index], {}).bits
                     : bits_of(global_scale_for_peak(format, peaks[index]).stored);
}

template <Element kElement>
__global__ void convert_kernel(Matrix source, const RowLayout layout, const RowFilter filter,
                               void* out, bool to_bf16) {
  source.element = kElement;
  const auto [row, chunk] = layout.place();
  const int expert = row / source.rows;
  const int expert_row = row % source.rows;
  const auto link = filter.join_chain();
  if (row >= layout.rows || filter.skips(row) || chunk >= layout.chunks) return;

  const int column = chunk * kChunkColumns;
  const float block_scale = source.block_scale(expert, expert_row, column);
  const float expert_scale = source.expert_scale(expert);
  Chunk result;
#pragma unroll
  for (int i = 0; i < kChunkColumns; ++i) {
    result.values[i] = source.code(expert, expert_row, column + i) * block_scale * expert_scale;
  }
  const std::int64_t index = std::int64_t{row} * layout.chunks + chunk;
  if (to_bf16) {
    static_cast<uint4*>(out)[index] = pack_bf16(result);
  } else {
    const float* values = result.values;
    static_cast<float4*>(out)[2 * index] = {values[0], values[1], values[2], values[3]};
    static_cast<float4*>(out)[2 * index + 1] = {values[4], values[5], values[6], values[7]};
  }
}

}  // namespace

void convert_rows(const Matrix& source, void* out, DType dtype, const RowFilter& filter,
                  const Queue& queue) {
  const RowLayout layout(source, 1, kThreads);
  with_element(source.element, [&](auto element) {
    launch("dequantising", convert_kernel<decltype(element)::value>, layout.grid(), queue, source,
           layout, filter, out, dtype == DType::kBFloat16);
  });
}

void quantize(const QuantizeJob& job, int device, Stream stream) {
  const DeviceGuard guard(device);
  const Queue queue{stream};
  const Matrix& source = job.source;
  auto* peaks = reinterpret_cast<std::uint32_t*>(job.tensor_scale);
  std::int64_t count = job.compute_tensor_scale ? source.experts : 0;
  if (job.block_rows > 1) {
    peaks = static_cast<std::uint32_t*>(job.scale);
    count = std::int64_t{source.experts} * ceil_div(source.rows, job.block_rows) *
            ceil_div(source.columns, job.block_columns);
  }

  if (count > 0) {
    check(cudaMemsetAsync(peaks, 0, count * sizeof *peaks, static_cast<cudaStream_t>(stream)),
          "clearing the scales");
  }
  if (const RowLayout layout(source, 1, kThreads); layout.rows > 0) {
    if (count > 0)
      launch("finding scales", collect_peaks, layout.grid(), queue, job, layout, peaks);
    quantize_rows(job, nullptr, {}, queue);
  }
  if (count > 0) {
    const Grid grid{static_cast<unsigned>(ceil_div<std::int64_t>(count, kThreads)), kThreads};
    launch("writing scales", peaks_to_scales, grid, queue, job.format, peaks, count);
  }
}

void dequantize(const Matrix& matrix, void* out, DType dtype, int device, Stream stream) {
  const DeviceGuard guard(device);
  convert_rows(matrix, out, dtype, {}, {stream});
}

}  // namespace moefuse::cuda
