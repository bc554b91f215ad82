// The two low-rank products, on mma.sync with tokens as rows. Operands go from global memory
// straight to registers: both list the depth in the same shuffled order, so a lane's loads are
// wide.
#pragma once

#include "cuda/adapters/kernels.h"
#include "cuda/runtime/ptx.cuh"

namespace moefuse::cuda::adapters {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kRankStep = 16;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFU;

// A * input for each row of a tile, in BF16. The padding spreads eight rows over the banks.
using Shrunk = std::uint16_t[kAdapterTileRows][128 + 16];

// Volatile, or every address that follows from it would be worked out early, and hold a register.
__device__ __forceinline__ unsigned thread() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < kThreads);
  return index;
}

__device__ __forceinline__ int lane() { return thread() % 32; }

template <int kCount>
__device__ __forceinline__ Words<kCount> load_if(bool present, const std::uint16_t* from) {
  return present ? *reinterpret_cast<const Words<kCount>*>(from) : Words<kCount>{};
}

// Those of a tile's rows that have one adapter. Lane i knows of row i.
struct Rows {
  int pair;  // -1: not one of them.
  unsigned mask;
  int weight_row;
  std::int64_t matrix;  // Among the adapters' [adapters, stored experts], or -1 for none.

  // What a lane knows of row 8 * group + lane / 4, which is how the MMA deals out rows.
  template <typename T>
  __device__ __forceinline__ static T of_group(T value, int group) {
    return __shfl_sync(kAllLanes, value, 8 * group + lane() / 4);
  }
};

// The whole block calls body(rows) for each adapter in the tile.
template <typename Body>
__device__ __forceinline__ void for_each_adapter(const AdapterWork& work, int tile,
                                                 const Body& body) {
  const TileList& tiles = work.tiles;
  int pair = lane() == 0 ? tile : -1;
  if (tiles.entries != nullptr) {
    const Task task = tiles.task(tile, 1);
    pair = lane() < task.rows ? tiles.pairs[task.first_row + lane()] : -1;
  }
  const int first = __shfl_sync(kAllLanes, pair, 0);
  if (first < 0) return;
  const unsigned slots = work.routes.slots();
  const int adapter = pair < 0 ? -1 : work.job.of(pair / slots);
  const int weight_row = work.routes.local_expert(first / slots, first % slots);
  const int expert = work.stored.local_expert(first / slots, first % slots);
  if (weight_row < 0) return;
  const int experts = work.stored.routed_experts + work.stored.shared_experts;
#pragma unroll 1
  for (unsigned left = __ballot_sync(kAllLanes, pair >= 0); left != 0;) {
    const int chosen = __shfl_sync(kAllLanes, adapter, __ffs(left) - 1);
    const bool is_chosen = pair >= 0 && adapter == chosen;
    const unsigned mask = __ballot_sync(kAllLanes, is_chosen);
    body(Rows{is_chosen ? pair : -1, mask, weight_row,
              chosen < 0 ? -1 : std::int64_t{chosen} * experts + expert});
    left &= ~mask;
    if (left != 0) __syncthreads();
  }
}

// One thread asks L2 for `bytes`, a multiple of 16, that the block will soon read.
__device__ __forceinline__ void prefetch_run(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  prefetch_bulk(from, bytes);
#else
#pragma unroll 1
  for (int at = 0; at < bytes; at += 128) prefetch_to_l2(static_cast<const char*>(from) + at);
#endif
}

// The same for `rows` rows of `values`, `pitch` apart, by the whole block.
__device__ __forceinline__ void prefetch(const std::uint16_t* from, int values, int rows = 1,
                                         int pitch = 0) {
  constexpr int kRun = 1024;
  const int runs = ceil_div(values, kRun);
#pragma unroll 1
  for (int index = thread(); index < rows * runs; index += kThreads) {
    const int at = index % runs * kRun;
    prefetch_run(from + std::int64_t{index / runs} * pitch + at, 2 * min(values - at, kRun));
  }
}

static __shared__ float2 shares[kWarps][kAdapterTileRows][kRankStep / 2];

// The block multiplies `depth` columns of `input` by those of A, and calls store(row, place in the
// rank, two sums). `source` is the lane's row of the input, or -1.
template <typename Store>
__device__ __forceinline__ void shrink(const std::uint16_t* input, int pitch, int source,
                                       const std::uint16_t* a, int width, int rank, int depth,
                                       const Store& store) {
  const int warp = thread() / 32;
  int sources[4];
#pragma unroll
  for (int group = 0; group < 4; ++group) sources[group] = Rows::of_group(source, group);
#pragma unroll 1
  for (int first = 0; first < rank; first += kRankStep) {
    const std::uint16_t* a_row = a + std::int64_t{first + lane() / 4} * width;
    float sums[2][2][4] = {};
#pragma unroll 1
    for (int at = 64 * warp; at < depth; at += 64 * kWarps) {
      Words<4> rows[2][4];
      Words<4> ranks[2][2];
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const int column = at + 32 * step + lane() % 4 * 8;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          rows[step][i] = load_if<4>(column < depth && sources[i] >= 0,
                                     input + std::int64_t{sources[i]} * pitch + column);
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          ranks[step][i] = load_if<4>(column < depth, a_row + 8 * i * width + column);
        }
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int step = i / 8, word = i / 4 % 2 * 2, m = i / 2 % 2, n = i % 2;
        const Words<4>& upper = rows[step][2 * m];
        const Words<4>& lower = rows[step][2 * m + 1];
        mma_bf16(sums[m][n],
                 {upper.word[word], lower.word[word], upper.word[word + 1], lower.word[word + 1]},
                 ranks[step][n].word[word], ranks[step][n].word[word + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int group = i / 2, n = i % 2;
      const float* two = sums[group / 2][n] + group % 2 * 2;
      shares[warp][8 * group + lane() / 4][4 * n + lane() % 4] = {two[0], two[1]};
    }
    __syncthreads();
    static_assert(kThreads == kAdapterTileRows * kRankStep / 2, "A thread adds up two sums");
    float2 total{};
#pragma unroll
    for (const auto& share : shares) {
      total.x += share[thread() / 8][thread() % 8].x;
      total.y += share[thread() / 8][thread() % 8].y;
    }
    store(thread() / 8, first + thread() % 8 * 2, total);
    __syncthreads();
  }
}

// A lane's results for 16 rows and 32 features of each of kParts matrices: eight neighbouring
// features, from 8 * (lane % 4), of row lane / 4 and of the row eight below.
template <int kParts>
struct Expanded {
  float sums[kParts][4][4] = {};

  __device__ __forceinline__ float at(int part, int lower, int feature) const {
    return sums[part][feature / 2][2 * lower + feature % 2];
  }

  // Adds shrunk rows, from `first_row`, times B. Feature i < `features` has its row at
  // b + part * part_step + i * step.
  __device__ __forceinline__ void add(const Shrunk& shrunk, int first_row, const std::uint16_t* b,
                                      int part_step, int step, int features, int rank) {
    const int own = lane();
    const int feature = own / 8 * 8 + own / 4 % 2;
#pragma unroll 1
    for (int at = own % 4 * 4; at < rank; at += kRankStep) {
      Words<2> weights[kParts][4];
#pragma unroll
      for (int i = 0; i < 4 * kParts; ++i) {
        weights[i / 4][i % 4] = load_if<2>(
            feature < features, b + (i / 4 * part_step + (feature + i % 4 * 2) * step + at));
      }
      const Words<2> upper = load_if<2>(true, &shrunk[first_row + own / 4][at]);
      const Words<2> lower = load_if<2>(true, &shrunk[first_row + 8 + own / 4][at]);
#pragma unroll
      for (int i = 0; i < 4 * kParts; ++i) {
        mma_bf16(sums[i / 4][i % 4], {upper.word[0], lower.word[0], upper.word[1], lower.word[1]},
                 weights[i / 4][i % 4].word[0], weights[i / 4][i % 4].word[1]);
      }
    }
  }
};

__device__ __forceinline__ float value_at(const Words<4>& values, int index) {
  return index % 2 == 0 ? low_value(values.word[index / 2]) : high_value(values.word[index / 2]);
}

}  // namespace moefuse::cuda::adapters
