#include "cuda/routing/sort.h"

#include <algorithm>
#include <cub/block/block_scan.cuh>

namespace moefuse::cuda {
namespace {

// Up to here every block counts all the pairs itself, which is faster than a second launch.
constexpr int kRecountedPairs = 8192;
constexpr int kLoadsInFlight = 4;

__host__ __device__ int stored_experts(const Sort& sort) {
  return sort.routes.routed_experts + sort.routes.shared_experts;
}

// Calls visit(expert, pair) for the local pairs in [begin, end).
template <int kBatch, typename Visit>
__device__ __forceinline__ void for_each_local_pair(const Sort& sort, unsigned begin, unsigned end,
                                                    const Visit& visit) {
  // Without shared experts a pair's number is the index of its id, which saves a division.
  const RouteTable& routes = sort.routes;
  const unsigned slots = routes.slots();
#pragma unroll 1
  for (unsigned first = begin + threadIdx.x; first < end; first += kBatch * blockDim.x) {
    if (routes.shared_experts > 0) {
#pragma unroll 1
      for (unsigned pair = first; pair < min(end, first + kBatch * blockDim.x);
           pair += blockDim.x) {
        const int expert = routes.local_expert(pair / slots, pair % slots);
        if (expert >= 0) visit(expert, pair);
      }
      continue;
    }
    std::int64_t ids[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      ids[i] = first + i * blockDim.x < end ? routes.stored_id(first + i * blockDim.x) : -1;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int expert = routes.local_of(ids[i]);
      if (expert >= 0) visit(expert, first + i * blockDim.x);
    }
  }
}

// Where block `block`'s share of the pairs begins.
__device__ unsigned share_begin(const Sort& sort, unsigned block) {
  return min(block * ceil_div<unsigned>(sort.pairs, gridDim.x), sort.pairs);
}

__device__ void clear(int* counts, int size) {
  for (int i = threadIdx.x; i < size; i += blockDim.x) counts[i] = 0;
  __syncthreads();
}

__global__ void __launch_bounds__(1024) count_kernel(const __grid_constant__ Sort sort) {
  extern __shared__ int counts[];
  release_successor();
  clear(counts, stored_experts(sort));
  const unsigned begin = share_begin(sort, blockIdx.x);
  const unsigned end = share_begin(sort, blockIdx.x + 1);
  wait_for_predecessor();
  for_each_local_pair<kLoadsInFlight>(sort, begin, end,
                                      [&](int expert, unsigned) { atomicAdd(&counts[expert], 1); });
  __syncthreads();
  for (int expert = threadIdx.x; expert < stored_experts(sort); expert += blockDim.x) {
    sort.block_counts[blockIdx.x * stored_experts(sort) + expert] = counts[expert];
  }
}

// Every block works out the whole prefix sum, then places its own share of pairs and of tiles.
template <int kThreads, int kBatch, bool kHasCounts = false>
__global__ void __launch_bounds__(kThreads) place_kernel(const __grid_constant__ Sort sort) {
  using Scan = cub::BlockScan<std::uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  extern __shared__ int cursors[];  // At first, each expert's rows in earlier blocks' shares.
  const int experts = stored_experts(sort);
  int* other_rows = cursors + experts;
  const TileList& list = sort.tiles;
  const unsigned begin = share_begin(sort, blockIdx.x);
  const unsigned end = share_begin(sort, blockIdx.x + 1);

  release_successor();
  clear(cursors, 2 * experts);
  wait_for_predecessor();
  if constexpr (kHasCounts) {
    for (int expert = threadIdx.x; expert < experts; expert += kThreads) {
      const Batches::Range rows = sort.batches.rows_of(expert);
      other_rows[expert] = rows.end - rows.begin;
    }
  } else if (sort.pairs <= kRecountedPairs) {
    for_each_local_pair<kBatch>(sort, 0, sort.pairs, [&](int expert, unsigned pair) {
      atomicAdd((pair < begin ? cursors : other_rows) + expert, 1);
    });
  } else {
    // Threads share out the blocks' counts as well as the experts.
    const int columns = min(experts, kThreads);
    const int stripes = kThreads / columns;
    const int stripe = threadIdx.x / columns;
    for (int expert = threadIdx.x % columns; expert < experts && stripe < stripes;
         expert += columns) {
      int sums[2] = {};
#pragma unroll 16
      for (int block = stripe; block < kMaxSortBlocks; block += stripes) {
        const int count = block < gridDim.x ? sort.block_counts[block * experts + expert] : 0;
        sums[0] += block < blockIdx.x ? count : 0;
        sums[1] += count;
      }
      atomicAdd(cursors + expert, sums[0]);
      atomicAdd(other_rows + expert, sums[1] - sums[0]);
    }
  }
  __syncthreads();

  std::uint64_t placed = 0;  // Tiles in the high half and rows in the low: one scan sums both.
  for (int first = 0; first < experts; first += kThreads) {
    const int expert = first + threadIdx.x;
    const int rows = expert < experts ? cursors[expert] + other_rows[expert] : 0;
    const int tiles = ceil_div<unsigned>(rows, list.tile_tokens);
    std::uint64_t before;
    std::uint64_t total;
    Scan(scan_storage).ExclusiveSum(std::uint64_t(tiles) << 32 | rows, before, total);
    before += placed;
    placed += total;

    const TileGroup whole{expert, static_cast<int>(before), rows, static_cast<int>(before >> 32)};
    if (expert < experts) cursors[expert] += whole.first_row;
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      list.entries[whole.first_tile + tile] =
          tiles == 1 ? whole : group_of(whole, tile, list.tile_tokens);
      if (list.progress != nullptr) list.progress[whole.first_tile + tile] = 0;
    }
    __syncthreads();
  }

  const auto place = [&](unsigned pair, int row) {
    list.pairs[row] = pair;
    if (sort.places != nullptr) sort.places[pair] = row;
  };
  if constexpr (kHasCounts) {
    for (unsigned pair = begin + threadIdx.x; pair < end; pair += kThreads) {
      const int expert = sort.batches.route(pair);
      if (expert >= 0) place(pair, cursors[expert] + pair - sort.batches.rows_of(expert).begin);
    }
  } else {
    for_each_local_pair<kBatch>(sort, begin, end, [&](int expert, unsigned pair) {
      place(pair, atomicAdd(&cursors[expert], 1));
    });
  }
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  for (unsigned tile = (placed >> 32) + thread; tile < list.capacity;
       tile += gridDim.x * kThreads) {
    list.entries[tile] = {};
  }
  if (thread < kTickets) sort.tickets[thread] = 0;
  if (thread == 0) *sort.local_pairs = static_cast<int>(placed);
}

}  // namespace

void sort_pairs(const Sort& sort, const Queue& queue) {
  const std::size_t shared_bytes = 2 * stored_experts(sort) * sizeof(int);
  if (sort.batches.counts != nullptr) {
    const unsigned blocks = std::min(kMaxSortBlocks, ceil_div(sort.pairs, 256));
    launch("sort", place_kernel<256, 1, true>, {blocks, 256, shared_bytes}, queue, sort);
    return;
  }
  if (std::max(sort.pairs, stored_experts(sort)) <= 512) {
    launch("sort", place_kernel<512, 1>, {1, 512, shared_bytes}, queue, sort);
    return;
  }
  // Scattered stores are slow, so even a short list is spread over many multiprocessors.
  const bool recount = sort.pairs <= kRecountedPairs;
  const int blocks = std::min(kMaxSortBlocks, ceil_div(sort.pairs, recount ? 256 : 2048));
  const Grid grid{static_cast<unsigned>(blocks), 1024, shared_bytes};
  if (!recount) launch("count", count_kernel, grid, queue, sort);
  launch("sort", place_kernel<1024, kLoadsInFlight>, grid, queue, sort);
}

}  // namespace moefuse::cuda
