// Kernels that read rows of values or codes, and how their threads share the rows out.
#pragma once

#include <cstdint>

#include "cuda/rows/stage_rows.h"
#include "cuda/runtime/launch.cuh"
#include "cuda/weights/codecs/bf16x2.h"
#include "formats/quantizers.h"
#include "formats/route_table.h"

namespace moefuse::cuda {

// A thread works on chunks of 8 columns: 16 bytes of BF16, and never more than one scale block.
inline constexpr int kChunkColumns = 8;
inline constexpr int kChunkWarp = 32;

struct Chunk {
  float values[kChunkColumns];
};

// What the rows are to a layer. Those that no local expert reads may be left out.
struct RowFilter {
  RowRole role = RowRole::kNone;
  RouteTable routes;
  const int* sorted_rows = nullptr;

  // Lives as long as its kernel, whose end the successor takes for that of all earlier ones.
  struct Link {
    bool waits;
    __device__ ~Link() {
      if (waits) wait_for_predecessor();
    }
  };

  // With kTokens, GEMM1 takes its start for the end of whatever precedes this kernel.
  [[nodiscard]] __device__ Link join_chain() const {
    if (role != RowRole::kTokens) release_successor();
    if (role != RowRole::kReadyTokens) wait_for_predecessor();
    release_successor();
    return {role == RowRole::kReadyTokens && blockIdx.x + 1 == gridDim.x};
  }

  // The whole warp calls it, with one row.
  __device__ bool skips(int row) const {
    if (sorted_rows != nullptr) return row >= *sorted_rows;
    if (role == RowRole::kPairs) {
      return routes.local_expert(row / routes.slots(), row % routes.slots()) < 0;
    }
    const bool often_absent = routes.routed_experts < routes.num_experts &&
                              routes.top_k * routes.routed_experts < 2 * routes.num_experts;
    if (role != RowRole::kTokens || routes.shared_experts > 0 || !often_absent) return false;
    const int slot = threadIdx.x % kChunkWarp;
    return !__any_sync(~0U, slot < routes.top_k && routes.local_expert(row, slot) >= 0);
  }
};

// A row is cut into segments, and a segment belongs to whole warps of one block. A thread's chunks
// lie `row_threads` apart, so a warp's loads are contiguous and a scale block is adjacent lanes.
struct RowLayout {
  int rows = 0;  // Of all experts.
  int chunks = 0;
  int segments = 1;
  int thread_chunks = 1;
  int row_threads = kChunkWarp;
  int rows_per_block = 1;

  RowLayout(const Matrix& matrix, int most_thread_chunks, int most_row_threads)
      : rows(matrix.experts * matrix.rows),
        chunks(matrix.columns / kChunkColumns),
        segments(ceil_div(chunks, most_thread_chunks * most_row_threads)),
        thread_chunks(most_thread_chunks),
        row_threads(round_up(ceil_div(chunks, segments * thread_chunks), kChunkWarp)),
        rows_per_block(ceil_div(128, row_threads)) {}

  [[nodiscard]] Grid grid() const {
    return {static_cast<unsigned>(ceil_div(rows, rows_per_block)) * segments,
            static_cast<unsigned>(rows_per_block * row_threads)};
  }

  struct Place {
    int row;          // May be past the last.
    int first_chunk;  // May be past the row's end.
  };

  __device__ Place place() const {
    return {static_cast<int>(blockIdx.x / segments * rows_per_block + threadIdx.x / row_threads),
            static_cast<int>(blockIdx.x % segments * thread_chunks * row_threads +
                             threadIdx.x % row_threads)};
  }
};

__device__ __forceinline__ Chunk unpack_bf16(uint4 packed) {
  const std::uint32_t words[] = {packed.x, packed.y, packed.z, packed.w};
  Chunk chunk;
#pragma unroll
  for (int i = 0; i < kChunkColumns; ++i) {
    chunk.values[i] = i % 2 == 0 ? low_value(words[i / 2]) : high_value(words[i / 2]);
  }
  return chunk;
}

__device__ __forceinline__ uint4 pack_bf16(const Chunk& chunk) {
  std::uint32_t words[kChunkColumns / 2];
#pragma unroll
  for (int i = 0; i < kChunkColumns / 2; ++i) {
    words[i] = round_pair(chunk.values[2 * i], chunk.values[2 * i + 1]);
  }
  return {words[0], words[1], words[2], words[3]};
}

// Chunk `index` of all of the job's values, which are BF16, FP16 or FP32.
__device__ __forceinline__ Chunk load_chunk(const QuantizeJob& job, std::int64_t index) {
  const auto* packed = reinterpret_cast<const uint4*>(job.source.data);
  if (job.source.element == Element::kBf16) return unpack_bf16(packed[index]);
  Chunk chunk;
  if (job.source.element == Element::kFp16) {
    const uint4 halves = packed[index];
    const std::uint32_t words[] = {halves.x, halves.y, halves.z, halves.w};
#pragma unroll
    for (int i = 0; i < kChunkColumns; ++i) {
      chunk.values[i] = fp16_value(words[i / 2], i % 2);
    }
  } else {
    const float4 low = reinterpret_cast<const float4*>(packed)[2 * index];
    const float4 high = reinterpret_cast<const float4*>(packed)[2 * index + 1];
    chunk = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }
  return job.round_source ? unpack_bf16(pack_bf16(chunk)) : chunk;
}

template <Format kFormat>
__device__ __forceinline__ std::uint32_t chunk_peak(const Chunk& chunk) {
  std::uint32_t peak = 0;
#pragma unroll
  for (const float value : chunk.values) peak = max(peak, Quantizer<kFormat>::peak(value));
  return peak;
}

// The largest peak among `lanes` adjacent lanes, a power of two. The whole warp calls it.
__device__ __forceinline__ std::uint32_t shared_peak(std::uint32_t peak, int lanes) {
#pragma unroll
  for (int step = 1; step < kChunkWarp; step *= 2) {
    if (step < lanes) peak = max(peak, __shfl_xor_sync(~0U, peak, step));
  }
  return peak;
}

// Where the scale of a chunk is, for scale blocks of more than one row.
__device__ __forceinline__ std::int64_t tile_index(const QuantizeJob& job, int row, int chunk) {
  const int rows = job.source.rows;
  const int band = row / rows * ceil_div(rows, job.block_rows) + row % rows / job.block_rows;
  return std::int64_t{band} * ceil_div(job.source.columns, job.block_columns) +
         chunk * kChunkColumns / job.block_columns;
}

// Each of these is one kernel.

// Scales that span rows (a computed tensor scale, or scale blocks of more than one row) must
// already hold their peaks, and are left alone. A `scale` given with fp8_tensor takes each row's
// multiplier. With `products`, BF16 code * block scale is written there, and nothing else.
void quantize_rows(const QuantizeJob& job, void* products, const RowFilter& filter,
                   const Queue& queue, ColumnOrder order = {});

// Writes the values of `source` as BF16 or FP32.
void convert_rows(const Matrix& source, void* out, DType dtype, const RowFilter& filter,
                  const Queue& queue);

}  // namespace moefuse::cuda
