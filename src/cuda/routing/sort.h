// Groups a pass's pairs by expert and lists the tiles, without the host.
#pragma once

#include "cuda/routing/tiles.h"
#include "cuda/runtime/launch.cuh"
#include "formats/batches.h"
#include "formats/route_table.h"

namespace moefuse::cuda {

inline constexpr int kMaxSortBlocks = 64;
inline constexpr int kTickets = 3;  // Of GEMM1, GEMM2, and GEMM1's second launch if it has one.

struct Sort {
  RouteTable routes;
  int pairs = 0;
  TileList tiles;
  int* block_counts = nullptr;  // Scratch: [kMaxSortBlocks, stored experts].
  unsigned* tickets = nullptr;  // The GEMMs' counters, to be zeroed.
  int* local_pairs = nullptr;   // Takes their number.
  int* places = nullptr;        // Takes the sorted row of each local pair, unless null.
  Batches batches;              // With them nothing needs counting, and the sort writes the routes.
};

// The order of an expert's rows varies from run to run. No result depends on it.
void sort_pairs(const Sort& sort, const Queue& queue);

}  // namespace moefuse::cuda
