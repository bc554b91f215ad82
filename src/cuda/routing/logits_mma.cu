// The router's GEMM, by mma.sync straight from global memory. It is small, so what counts is that
// every multiprocessor has a share and that few loads wait for each other.
//
// A lane loads eight adjacent columns of a row, on both sides alike, so they can stand for any of
// an MMA's columns. A block has one tile of tokens by experts, and its warps take the depth in
// turns. On Hopper, long rows are first cut into parts, one for each block of a cluster. So the
// order of the sums depends on the depth alone.
#include <algorithm>
#include <span>

#include "cuda/gemm/wgmma/ptx.cuh"
#include "cuda/routing/loads.cuh"
#include "cuda/routing/logits_kernels.h"

namespace moefuse::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kStepColumns = 32 * kWarps;
constexpr int kGroupRows = 8;
constexpr int kParts = 4;
constexpr int kFewTokens = 64;

struct Jobs {
  LogitsJob job[2];
  int first_tiles;
  int parts;  // 1 or kParts.
  int part_columns;
};

// A lane's view of a tile's rows on one side. Past the last row it repeats that one.
template <typename Piece, int kGroups>
struct Side {
  const std::uint8_t* rows[kGroups];
  DType dtype;

  __device__ __forceinline__ Side(const void* data, DType dtype, int depth, int first_row,
                                  int count, int2 columns, bool prefetches)
      : dtype(dtype) {
    const auto at = [&](int row, int column) {
      return static_cast<const std::uint8_t*>(data) +
             (std::int64_t{row} * depth + column) * Piece::bytes(dtype);
    };
    if (prefetches && threadIdx.x % 32 == 0) {
      const int end = min(count, first_row + kGroups * kGroupRows);
#pragma unroll 1
      for (int row = first_row + threadIdx.x / 32; row < end; row += kWarps) {
        prefetch_range(at(row, columns.x), (columns.y - columns.x) * Piece::bytes(dtype));
      }
    }
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const int row = first_row + i * kGroupRows + threadIdx.x % 32 / 4;
      rows[i] = at(min(row, count - 1), columns.x + threadIdx.x / 32 * 32 + threadIdx.x % 4 * 8);
      settle(rows[i]);
    }
  }

  __device__ __forceinline__ void load(Piece (&pieces)[kGroups], int column, bool wanted) const {
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      pieces[i].load(rows[i] + column * Piece::bytes(dtype), dtype, wanted);
    }
  }

  __device__ __forceinline__ void advance(int columns) {
#pragma unroll
    for (int i = 0; i < kGroups; ++i) rows[i] += columns * Piece::bytes(dtype);
  }
};

// Tokens are an MMA's 16 rows. MMA m has tokens m / kExperts and experts m % kExperts.
template <typename Piece, int kTokens, int kExperts, int kMmas>
__device__ __forceinline__ void multiply(float (&sums)[kMmas][4], const Piece (&inputs)[kTokens],
                                         const Piece (&weights)[kExperts], const LogitsJob& job) {
#pragma unroll 1
  for (int weight_term = 0; weight_term < Piece::terms(job.weight_dtype); ++weight_term) {
#pragma unroll 1
    for (int input_term = 0; input_term < Piece::terms(job.input_dtype); ++input_term) {
      uint4 rows[round_up(kTokens, 2)] = {};
#pragma unroll
      for (int i = 0; i < kTokens; ++i) rows[i] = inputs[i].term(job.input_dtype, input_term);
#pragma unroll
      for (int group = 0; group < kExperts; ++group) {
        const uint4 columns = weights[group].term(job.weight_dtype, weight_term);
#pragma unroll
        for (int i = 0; i < kTokens; i += 2) {
          const uint4& top = rows[i];
          const uint4& low = rows[i + 1];
          float(&sum)[4] = sums[i / 2 * kExperts + group];
          mma_bf16(sum, {top.x, low.x, top.y, low.y}, columns.x, columns.y);
          mma_bf16(sum, {top.z, low.z, top.w, low.w}, columns.z, columns.w);
        }
      }
    }
  }
}

// Adds up the warps' sums. Thread t gets element t % 128 of MMAs t / 128, t / 128 + 2, and so on.
template <int kMmas, int kTotals>
__device__ __forceinline__ void add_warps(const float (&sums)[kMmas][4], float (&totals)[kTotals]) {
  __shared__ float4 shares[kWarps][2][32];
#pragma unroll
  for (int i = 0; i < kTotals; ++i) {
    if (i > 0) __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float(&sum)[4] = sums[min(2 * i + half, kMmas - 1)];
      shares[threadIdx.x / 32][half][threadIdx.x % 32] = {sum[0], sum[1], sum[2], sum[3]};
    }
    __syncthreads();
    const float* own = reinterpret_cast<const float*>(shares) + threadIdx.x;
    totals[i] = own[0];
#pragma unroll
    for (int warp = 1; warp < kWarps; ++warp) totals[i] += own[warp * kThreads];
  }
}

// Where a cluster's blocks add up their totals. Those of warp w go to block w % kParts.
template <int kTotals>
struct Inbox {
  float totals[kTotals][kParts][kThreads / kParts];
  std::uint64_t barrier;

#if __CUDA_ARCH__ >= 900
  __device__ __forceinline__ void open() {
    if (threadIdx.x == 0) wgmma::init_barrier(shared_address(&barrier), 1);
    __syncwarp();  // To racecheck, the whole warp has written it.
    if (threadIdx.x == 0) wgmma::arrive_expecting(shared_address(&barrier), sizeof(totals));
    __syncwarp();
    // A plain arrival would be a fence on all of memory.
    asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed;" ::
                     : "memory");
  }

  // True in the warps that get the sums.
  __device__ __forceinline__ bool add(float (&own)[kTotals], int part) {
    asm volatile("barrier.cluster.wait;" ::: "memory");  // Until every inbox is open.
    const int owner = threadIdx.x / 32 % kParts;
    const int place = threadIdx.x / (32 * kParts) * 32 + threadIdx.x % 32;
    const std::uint32_t to = wgmma::in_block(shared_address(&totals[0][part][place]), owner);
    const std::uint32_t theirs = wgmma::in_block(shared_address(&barrier), owner);
#pragma unroll
    for (int i = 0; i < kTotals; ++i) {
      wgmma::send_word(to + i * sizeof(totals[0]), bits_of(own[i]), theirs);
    }
    if (owner != part) return false;
    wgmma::wait(shared_address(&barrier), 0);
#pragma unroll
    for (int i = 0; i < kTotals; ++i) {
      own[i] = totals[i][0][place];
#pragma unroll
      for (int other = 1; other < kParts; ++other) own[i] += totals[i][other][place];
    }
    return true;
  }
#endif
};

// A tile is kTokens by kExperts groups of eight rows, and a warp loads kSteps steps at once.
template <typename Piece, int kTokens, int kExperts, int kSteps, int kResident>
__global__ void __launch_bounds__(kThreads, kResident)
    logits_mma_kernel(const __grid_constant__ Jobs jobs) {
  constexpr int kMmas = ceil_div(kTokens, 2) * kExperts;
  __shared__ float biases[kExperts * kGroupRows];
  const int thread = threadIdx.x % kThreads;
  const bool is_cut = jobs.parts > 1;
  const int part = is_cut ? blockIdx.x % kParts : 0;
  unsigned tile = is_cut ? blockIdx.x / kParts : blockIdx.x;
  const int which = tile >= jobs.first_tiles;
  tile -= which * jobs.first_tiles;
  const LogitsJob& job = jobs.job[which];
  const unsigned expert_tiles = ceil_div(job.experts, kExperts * kGroupRows);
  const int first_expert = tile % expert_tiles * kExperts * kGroupRows;
  const int first_token = tile / expert_tiles * kTokens * kGroupRows;
  const int2 columns{part * jobs.part_columns, min(job.depth, (part + 1) * jobs.part_columns)};
  Side<Piece, kExperts> weight(job.weight, job.weight_dtype, job.depth, first_expert, job.experts,
                               columns, first_token == 0);
  Side<Piece, kTokens> input(job.input, job.input_dtype, job.depth, first_token, job.tokens,
                             columns, first_expert == 0);
  Element bias(job.bias, job.bias_dtype, first_expert + thread,
               thread < min(kExperts * kGroupRows, job.experts - first_expert));
#if __CUDA_ARCH__ >= 900
  __shared__ Inbox<ceil_div(kMmas, 2)> inbox;
  if (is_cut) inbox.open();
#endif
  wait_for_predecessor();
  release_successor();

  bias.load();
  float sums[kMmas][4] = {};
  const int own_column = thread / 32 * 32 + thread % 4 * 8;
  int left = columns.y - columns.x;
#pragma unroll 1
  do {
    Piece inputs[kSteps][kTokens];
    Piece weights[kSteps][kExperts];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int column = step * kStepColumns;
      weight.load(weights[step], column, column < left - own_column);
      input.load(inputs[step], column, column < left - own_column);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) multiply(sums, inputs[step], weights[step], job);
    weight.advance(kSteps * kStepColumns);
    input.advance(kSteps * kStepColumns);
    left -= kSteps * kStepColumns;
  } while (left > 0);

  if (thread < kExperts * kGroupRows) biases[thread] = bias.value();
  float totals[ceil_div(kMmas, 2)];
  add_warps(sums, totals);
#if __CUDA_ARCH__ >= 900
  if (is_cut && !inbox.add(totals, part)) return;
#endif
  const int tokens = min(kTokens * kGroupRows, job.tokens - first_token);
  float* logits = job.logits + std::int64_t{first_token} * job.experts + first_expert;
#pragma unroll
  for (int i = 0; i < ceil_div(kMmas, 2); ++i) {
    const unsigned mma = 2 * i + threadIdx.x / 128;
    const int token = mma / kExperts * 16 + (threadIdx.x & 2) * 4 + threadIdx.x / 16 % 8;
    const int expert = mma % kExperts * kGroupRows + threadIdx.x / 4 % 4 * 2 + threadIdx.x % 2;
    if (token < tokens && first_expert + expert < job.experts) {
      logits[token * job.experts + expert] = totals[i] + biases[expert];
    }
  }
}

struct Variant {
  void (*kernel)(Jobs);
  int tokens;
  int experts;
  bool is_large;  // It has a multiprocessor's registers to itself.

  [[nodiscard]] int tiles(const LogitsJob& job) const {
    return ceil_div(job.tokens, tokens) * ceil_div(job.experts, experts);
  }
};

template <typename Piece, int kTokens, int kExperts, int kSteps, int kResident = 2>
constexpr Variant kVariant{logits_mma_kernel<Piece, kTokens, kExperts, kSteps, kResident>,
                           kTokens* kGroupRows, kExperts* kGroupRows, kResident == 1};

constexpr Variant kNarrow[] = {kVariant<Narrow, 1, 1, 8>, kVariant<Narrow, 1, 2, 7>,
                               kVariant<Narrow, 2, 2, 4>, kVariant<Narrow, 4, 2, 3>,
                               kVariant<Narrow, 4, 3, 2>, kVariant<Narrow, 8, 8, 1, 1>};
constexpr Variant kWide[] = {kVariant<Wide, 1, 1, 4>, kVariant<Wide, 2, 2, 2>,
                             kVariant<Wide, 4, 4, 2, 1>};

}  // namespace

void logits_by_mma(const LogitsJob& first, const LogitsJob& second, int multiprocessors,
                   bool is_hopper, const Queue& queue) {
  const int parts = is_hopper && first.depth >= 4096 ? kParts : 1;
  // The rows that a multiprocessor reads from L2, and a few for each block's latency.
  const auto cost = [&](const Variant& variant) {
    const int rows =
        std::min(first.tokens, variant.tokens) + std::min(first.experts, variant.experts);
    const auto waves =
        ceil_div<std::int64_t>(variant.tiles(first), std::max(1, multiprocessors / parts));
    return std::pair{variant.is_large && first.tokens <= kFewTokens, waves * (rows + 4)};
  };
  using Variants = std::span<const Variant>;
  const Variants variants = is_wide(first) || is_wide(second) ? Variants(kWide) : Variants(kNarrow);
  const Variant& variant = *std::ranges::min_element(variants, {}, cost);
  const Jobs jobs{
      {first, second}, variant.tiles(first), parts, round_up(first.depth / parts, kStepColumns)};
  const unsigned blocks = (jobs.first_tiles + variant.tiles(second)) * parts;
  launch("the router's GEMM", variant.kernel, {blocks, kThreads, 0, static_cast<unsigned>(parts)},
         queue, jobs);
}

}  // namespace moefuse::cuda
