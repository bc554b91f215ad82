// A sort of a few pairs that every block repeats for itself, which is faster than another kernel.
// Blocks must agree on the result, so it uses no atomics.
#pragma once

#include "cuda/gemm/mma/geometry.h"

namespace moefuse::cuda::mma {

// Lies in the ring of stages while that is empty. A thread has one pair.
//
//   tiles | warp_tiles | counts: for each expert, a byte for each warp | first_tiles: one for each
struct alignas(16) BlockSort {
  struct Tile {
    std::uint16_t expert;
    std::uint16_t rows;
    std::uint8_t pairs[kGroupTokens];
  };

  Tile tiles[kThreads];
  int warp_tiles[kWarps];  // A warp has the experts whose first pair it holds.

  // Returns the number of tiles, once the whole block can read them.
  __device__ __forceinline__ int run(const RouteTable& routes, int pairs, unsigned tile_tokens) {
    const unsigned lane = threadIdx.x % 32;
    const unsigned warp = threadIdx.x / 32;
    const unsigned slots = routes.slots();
    const int expert =
        threadIdx.x < pairs ? routes.local_expert(threadIdx.x / slots, threadIdx.x % slots) : -1;

    // An expert's first tile is counted among those of the warp that has it.
    static_assert(kWarps == sizeof(std::uint64_t) && sizeof(BlockSort) == block_sort_bytes(0));
    const int experts = routes.routed_experts + routes.shared_experts;
    auto* counts = reinterpret_cast<std::uint64_t*>(this + 1);
    auto* first_tiles = reinterpret_cast<std::uint16_t*>(counts + experts);
#pragma unroll 1
    for (int i = threadIdx.x; i < experts; i += kThreads) counts[i] = 0;
    __syncthreads();
    const unsigned peers = __match_any_sync(0xFFFFFFFFU, expert);
    const unsigned before = __popc(peers & ((1U << lane) - 1));
    if (expert >= 0 && before == 0) {
      reinterpret_cast<std::uint8_t*>(counts + expert)[warp] = __popc(peers);
    }
    __syncthreads();

    const std::uint64_t count = expert >= 0 ? counts[expert] : 0;
    const unsigned rows = sum_bytes(count);
    const unsigned rank = sum_bytes(count & ((std::uint64_t{1} << 8 * warp) - 1)) + before;
    const unsigned own_tiles = rank == 0 ? ceil_div(rows, tile_tokens) : 0;
    unsigned so_far = own_tiles;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const unsigned other = __shfl_up_sync(0xFFFFFFFFU, so_far, distance);
      if (lane >= distance) so_far += other;
    }
    if (own_tiles > 0) first_tiles[expert] = so_far - own_tiles;
    if (lane == 31) warp_tiles[warp] = so_far;
    __syncthreads();

    const int first_warp = (__ffsll(count) - 1) / 8;
    int total = 0;
    int tile = rank / tile_tokens;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      if (i == first_warp) tile += total;
      total += warp_tiles[i];
    }
    if (expert >= 0) {
      Tile& mine = tiles[tile + first_tiles[expert]];
      mine.pairs[rank % tile_tokens] = threadIdx.x;
      if (rank % tile_tokens == 0) {
        mine.expert = expert;
        mine.rows = min(tile_tokens, rows - rank);
      }
    }
    __syncthreads();
    return total;
  }

 private:
  // No byte is above 32, so adding the halves carries nothing from one byte to the next.
  __device__ __forceinline__ static unsigned sum_bytes(std::uint64_t bytes) {
    return __dp4a(static_cast<unsigned>(bytes) + static_cast<unsigned>(bytes >> 32), 0x01010101U,
                  0U);
  }
};

}  // namespace moefuse::cuda::mma
