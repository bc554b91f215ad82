#include "cuda/sort.h"

#include <algorithm>
#include <cub/block/block_scan.cuh>

namespace moefuse::cuda {
namespace {

// Up to here one block is faster than two launches.
constexpr int kSingleBlockPairs = 6144;
constexpr int kPairsPerBlock = 2048;

__host__ __device__ int stored_experts(const Sort& sort) {
  return sort.routes.routed_experts + sort.routes.shared_experts;
}

// Calls visit(expert, pair, token) for the local pairs of this block's share.
template <typename Visit>
__device__ void for_each_local_pair(const Sort& sort, const Visit& visit) {
  const unsigned slots = sort.routes.slots();
  for (unsigned pair = blockIdx.x * blockDim.x + threadIdx.x; pair < sort.pairs;
       pair += gridDim.x * blockDim.x) {
    const unsigned token = pair / slots;
    const int expert = sort.routes.local_expert(token, pair - token * slots);
    if (expert >= 0) visit(expert, pair, token);
  }
}

// Waits for the predecessor and counts this block's share.
__device__ void count_share(const Sort& sort, int* counts) {
  for (int expert = threadIdx.x; expert < stored_experts(sort); expert += blockDim.x) {
    counts[expert] = 0;
  }
  __syncthreads();
  wait_for_predecessor();
  for_each_local_pair(sort, [&](int expert, int, int) { atomicAdd(&counts[expert], 1); });
  __syncthreads();
}

__global__ void __launch_bounds__(1024) count_kernel(const __grid_constant__ Sort sort) {
  extern __shared__ int counts[];
  release_successor();
  count_share(sort, counts);
  for (int expert = threadIdx.x; expert < stored_experts(sort); expert += blockDim.x) {
    sort.block_counts[blockIdx.x * stored_experts(sort) + expert] = counts[expert];
  }
}

// Every block works out the whole prefix sum, then places its own share of pairs and of tiles.
template <int kThreads>
__global__ void __launch_bounds__(kThreads) place_kernel(const __grid_constant__ Sort sort) {
  using Scan = cub::BlockScan<std::uint64_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan_storage;
  extern __shared__ int cursors[];
  const int experts = stored_experts(sort);
  const TileList& list = sort.tiles;

  release_successor();
  if (gridDim.x == 1) {
    count_share(sort, cursors);
  } else {
    wait_for_predecessor();
  }

  std::uint64_t placed = 0;  // Tiles in the high half and rows in the low: one scan sums both.
  for (int first = 0; first < experts; first += kThreads) {
    const int expert = first + threadIdx.x;
    int rows = 0;
    int earlier_rows = 0;
    if (expert < experts && gridDim.x == 1) {
      rows = cursors[expert];
    } else if (expert < experts) {
#pragma unroll 16
      for (int block = 0; block < gridDim.x; ++block) {
        const int count = sort.block_counts[block * experts + expert];
        rows += count;
        if (block < blockIdx.x) earlier_rows += count;
      }
    }
    const int tiles = ceil_div<unsigned>(rows, list.tile_tokens);
    std::uint64_t before;
    std::uint64_t total;
    Scan(scan_storage).ExclusiveSum(std::uint64_t(tiles) << 32 | rows, before, total);
    before += placed;
    placed += total;

    const TileGroup whole{expert, static_cast<int>(before), rows, static_cast<int>(before >> 32)};
    if (expert < experts) cursors[expert] = whole.first_row + earlier_rows;
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      list.entries[whole.first_tile + tile] =
          tiles == 1 ? whole : group_of(whole, tile, list.tile_tokens);
    }
    __syncthreads();
  }

  for_each_local_pair(sort, [&](int expert, int pair, int token) {
    const int row = atomicAdd(&cursors[expert], 1);
    list.pairs[row] = pair;
    list.tokens[row] = token;
  });
  const unsigned thread = blockIdx.x * kThreads + threadIdx.x;
  for (unsigned tile = (placed >> 32) + thread; tile < list.capacity;
       tile += gridDim.x * kThreads) {
    list.entries[tile] = {};
  }
  if (thread < 2) sort.tickets[thread] = 0;
}

}  // namespace

void sort_pairs(const Sort& sort, const Queue& queue) {
  const std::size_t shared_bytes = stored_experts(sort) * sizeof(int);
  if (std::max(sort.pairs, stored_experts(sort)) <= 512) {
    launch("sort", place_kernel<512>, {1, 512, shared_bytes}, queue, sort);
    return;
  }
  Grid grid{1, 1024, shared_bytes};
  if (sort.pairs > kSingleBlockPairs) {
    grid.blocks = std::min(kMaxSortBlocks, sort.pairs / kPairsPerBlock);
    launch("count", count_kernel, grid, queue, sort);
  }
  launch("sort", place_kernel<1024>, grid, queue, sort);
}

}  // namespace moefuse::cuda
