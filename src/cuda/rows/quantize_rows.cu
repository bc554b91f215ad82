// The GPU's one quantising kernel, for weights, for activations and for a layer's own operands.
#include <algorithm>

#include "cuda/rows/rows.cuh"
#include "cuda/runtime/ptx.cuh"

namespace moefuse::cuda {
namespace {

constexpr int kHeldChunks = 4;  // Loads that a thread has in flight.
constexpr int kMaxThreads = 512;

// Up to here the GPU has a thread for every chunk, and latency matters more than bandwidth.
constexpr std::int64_t kFewChunks = 1 << 16;

struct RowJob : QuantizeJob {
  uint4* products;
  RowFilter filter;
  RowLayout layout;
  ColumnOrder order;
};

// The chunk's codes, the first in the lowest bits.
template <Format kFormat>
__device__ __forceinline__ std::uint64_t encode_chunk(const Chunk& scaled) {
  using Rule = Quantizer<kFormat>;
  if constexpr (Rule::kElement == Element::kE4M3) {
    const float* v = scaled.values;
    return narrow_to_e4m3(v[0], v[1], v[2], v[3]) |
           std::uint64_t{narrow_to_e4m3(v[4], v[5], v[6], v[7])} << 32;
  }
  std::uint64_t codes = 0;
#pragma unroll
  for (int i = 0; i < kChunkColumns; ++i) {
    codes |= std::uint64_t{Rule::encode(scaled.values[i])} << (i * Rule::kBits);
  }
  return codes;
}

// Two adjacent lanes have 16 codes, and the whole warp calls it.
__device__ __forceinline__ std::uint64_t reorder(std::uint64_t codes, ColumnOrder order) {
  const bool is_second = threadIdx.x % 2 == 1;
  const std::uint32_t own = codes >> (is_second ? 32 : 0);
  const auto other =
      __shfl_xor_sync(~0U, static_cast<std::uint32_t>(codes >> (is_second ? 0 : 32)), 1);
  const std::uint32_t bytes = (order.run == 1 ? 0x5140 : 0x5410) ^ (is_second ? 0x4444 : 0);
  return __byte_perm(own, other, bytes) | std::uint64_t{__byte_perm(own, other, bytes + 0x2222)}
                                              << 32;
}

// Activations are BF16 values, for which divide_by_reciprocal() is exact. With a scale for each
// row, the whole warp calls it.
template <Format kFormat, bool kActivations>
__device__ __forceinline__ void write_chunk(const RowJob& job, std::int64_t index, Chunk chunk,
                                            const BlockScale& scale, bool wanted = true) {
  using Rule = Quantizer<kFormat>;
#pragma unroll
  for (float& value : chunk.values) {
    value = Rule::kDivides && kActivations
                ? divide_by_reciprocal(value, scale.value, scale.multiplier)
                : Rule::scaled(value, scale);
  }
  std::uint64_t codes = encode_chunk<kFormat>(chunk);
  if (kFormat == Format::kFp8Channel && !job.order.is_natural()) codes = reorder(codes, job.order);
  if (!wanted) return;
  if (job.products == nullptr) {
    using Codes = std::conditional_t<Rule::kBits == 8, std::uint64_t, std::uint32_t>;
    reinterpret_cast<Codes*>(job.codes)[index] = static_cast<Codes>(codes);
    return;
  }
#pragma unroll
  for (int i = 0; i < kChunkColumns; ++i) {
    const auto code = (codes >> (i * Rule::kBits)) & ((1U << Rule::kBits) - 1);
    chunk.values[i] = Rule::decode(code) * scale.value;
  }
  job.products[index] = pack_bf16(chunk);
}

// The largest peak among the threads of one row. The whole block calls it, once.
__device__ __forceinline__ std::uint32_t row_peak(std::uint32_t peak, int row_threads) {
  __shared__ std::uint32_t warp_peaks[kMaxThreads / kChunkWarp];
  const int lane = threadIdx.x % kChunkWarp;
  const int row_warps = row_threads / kChunkWarp;
  peak = __reduce_max_sync(~0U, peak);
  if (lane == 0) warp_peaks[threadIdx.x / kChunkWarp] = peak;
  __syncthreads();
  const int first_warp = threadIdx.x / row_threads * row_warps;
  return __reduce_max_sync(~0U, lane < row_warps ? warp_peaks[first_warp + lane] : 0U);
}

template <Format kFormat, bool kActivations>
__global__ void __launch_bounds__(kMaxThreads, 2) quantize_kernel(const RowJob job) {
  using Rule = Quantizer<kFormat>;
  constexpr bool kWholeRow = Rule::kBlockColumns == FormatInfo::kWholeRow;
  constexpr bool kHasTensorScale = Rule::kHasTensorScale;
  const RowLayout& layout = job.layout;
  const auto [row, first] = layout.place();
  const int step = layout.row_threads;
  const std::int64_t row_start = std::int64_t{row} * layout.chunks;
  const int expert = kHasTensorScale ? row / job.source.rows : 0;
  const auto link = job.filter.join_chain();

  // Threads without work keep going, with no chunks, because shuffles and the barrier need them.
  const bool active = row < layout.rows && !job.filter.skips(row);
  const int end = active ? layout.chunks : 0;
  const auto holds = [&](int i, int chunk) { return i < layout.thread_chunks && chunk < end; };

  // Every load is issued before the first result is needed.
  float stored_scale = 1.0F;
  if (kHasTensorScale && active) stored_scale = job.tensor_scale[expert];
  Chunk held[kHeldChunks];
  if (job.source.element == Element::kBf16) {
    const uint4* source = reinterpret_cast<const uint4*>(job.source.data) + row_start;
    uint4 packed[kHeldChunks] = {};
#pragma unroll
    for (int i = 0; i < kHeldChunks; ++i) {
      if (holds(i, first + i * step)) packed[i] = source[first + i * step];
    }
#pragma unroll
    for (int i = 0; i < kHeldChunks; ++i) held[i] = unpack_bf16(packed[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kHeldChunks; ++i) {
      const int chunk = first + i * step;
      held[i] = holds(i, chunk) ? load_chunk(job, row_start + chunk) : Chunk{};
    }
  }

  GlobalScale global;
  if constexpr (kHasTensorScale) {
    global = job.compute_tensor_scale ? global_scale_for_peak(kFormat, bits_of(stored_scale))
                                      : given_global_scale(stored_scale);
  }

  if constexpr (kWholeRow || Rule::kBlockColumns == FormatInfo::kNoBlocks) {
    static_assert(Rule::kScaleDtype == DType::kFloat32);
    std::uint32_t peak = 0;
    // A row too long for the registers has a tail, which is read twice.
    const int tail = kWholeRow ? first + layout.thread_chunks * step : end;
    if constexpr (kWholeRow) {
#pragma unroll
      for (const Chunk& chunk : held) peak = max(peak, chunk_peak<kFormat>(chunk));
#pragma unroll 1
      for (int chunk = tail; chunk < end; chunk += step) {
        peak = max(peak, chunk_peak<kFormat>(load_chunk(job, row_start + chunk)));
      }
      peak = row_peak(peak, step);
    }
    const BlockScale scale = Rule::scale(peak, global);
    if (active && first == 0 && job.scale != nullptr) {
      static_cast<float*>(job.scale)[row] = kWholeRow ? scale.value : global.stored;
    }
#pragma unroll
    for (int i = 0; i < kHeldChunks; ++i) {
      const int chunk = first + i * step;
      if (!holds(i, chunk & -kChunkWarp)) break;  // For the whole warp.
      write_chunk<kFormat, kActivations>(job, row_start + chunk, held[i], scale, chunk < end);
    }
#pragma unroll 1
    for (int chunk = tail; kWholeRow && (chunk & -kChunkWarp) < end; chunk += step) {
      const std::int64_t index = row_start + min(chunk, end - 1);
      write_chunk<kFormat, kActivations>(job, index, load_chunk(job, index), scale, chunk < end);
    }
  } else {
    // The mxint4 rule also serves int4's groups.
    const int lanes =
        (kFormat == Format::kMxInt4 ? job.block_columns : Rule::kBlockColumns) / kChunkColumns;
    const std::int64_t first_scale = std::int64_t{row} * ceil_div(layout.chunks, lanes);
    constexpr bool kTiled = kFormat == Format::kFp8Block && !kActivations;
#pragma unroll
    for (int i = 0; i < kHeldChunks; ++i) {
      const int chunk = first + i * step;
      if (!holds(i, chunk & -kChunkWarp)) break;  // For the whole warp.
      std::uint32_t peak = shared_peak(chunk_peak<kFormat>(held[i]), lanes);
      if (chunk < end) {
        if (kTiled)
          peak = static_cast<const std::uint32_t*>(job.scale)[tile_index(job, row, chunk)];
        const BlockScale scale = Rule::scale(peak, global);
        if (!kTiled && job.scale != nullptr && chunk % lanes == 0) {
          store_scale<kFormat>(job.scale, first_scale + chunk / lanes, scale);
        }
        write_chunk<kFormat, kActivations>(job, row_start + chunk, held[i], scale);
      }
    }
  }
}

RowLayout layout_for(const QuantizeJob& job) {
  const Matrix& source = job.source;
  const int chunks = source.columns / kChunkColumns;
  const bool few = std::int64_t{source.experts} * source.rows * chunks <= kFewChunks;
  if (!has_row_scales(job.format)) return {source, few ? 1 : kHeldChunks, few ? 128 : 256};
  RowLayout layout(source, few ? std::min(ceil_div(chunks, kMaxThreads), kHeldChunks) : kHeldChunks,
                   kMaxThreads);
  layout.segments = 1;  // One block finds the row's scale; the other segments are its tail.
  return layout;
}

}  // namespace

void quantize_rows(const QuantizeJob& job, void* products, const RowFilter& filter,
                   const Queue& queue, ColumnOrder order) {
  const RowJob row_job{job, static_cast<uint4*>(products), filter, layout_for(job), order};
  with_quantized_format(job.format, [&](auto format) {
    constexpr Format kFormat = decltype(format)::value;
    auto* kernel = quantize_kernel<kFormat, true>;
    if constexpr (Quantizer<kFormat>::kDivides) {  // The other formats treat weights alike.
      if (!job.round_source) kernel = quantize_kernel<kFormat, false>;
    }
    launch("quantising", kernel, row_job.layout.grid(), queue, row_job);
  });
}

}  // namespace moefuse::cuda
