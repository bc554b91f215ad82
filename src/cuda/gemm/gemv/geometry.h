// How the gemv kernel cuts up a GEMM and its shared memory.
//
// A block works for one token. An *item* is one unit of one expert's weights times one input row,
// and a block's items, laid end to end, are shared evenly among its *teams* of warps. A team's
// warps take the depth in turns, so that together they read long runs of each row.
//
//   GEMM1   A block has every `blocks`-th of the token's items.
//   GEMM2   A cluster has every so-many-th unit, for all the slots, so it can finish the token's
//           sum. Its blocks take the slots in turns.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "cuda/gemm/gemm.h"
#include "cuda/gemm/mma/geometry.h"
#include "cuda/rows/combine.h"
#include "formats/routing.h"

namespace moefuse::cuda::gemv {

inline constexpr int kUnitRows = 2 * kStripRows;
inline constexpr int kMaxStages = 4;
inline constexpr int kMaxSlots = 32;
inline constexpr int kMaxRoutedExperts = 512;  // That the kernel chooses among itself.
inline constexpr int kMaxWarps = 32;

// The token's local slots, in order, and the block's share of each job.
struct Slots {
  int count;
  int items[2];
  int input_rows[2];
  int team_steps[2];
  float shared_weight;
  int slot[kMaxSlots];
  int expert[kMaxSlots];
  float weight[kMaxSlots];
};

// Followed by its RowTerms, if the weights have them.
struct alignas(16) Item {
  const std::uint8_t* strips[2];  // Packed: the unit, in the first.
  int strip_scales[2];            // Indices.
  int expert;
  int entry;  // In Slots. The shared expert's is the next after them.
  int unit;
  int turn;  // GEMM2: which of the cluster's units it is.
  int row;   // Of the staged input.

  // These arrive with the weights.
  float scales[2];
  ActivationParams activation;
};

// The routed experts' part of a launch, or the shared expert's. Offsets are into shared memory.
struct Job {
  Gemm gemm;
  int units = 0;  // 0: there is no such job.
  bool is_packed = false;
  int slice_bytes = 0;   // Of the input, in one step of one warp.
  int weight_bytes = 0;  // Of a stage. Two strip scales may follow.
  int stage_bytes = 0;
  int stages = 0;
  int row_bytes = 0;  // Of a row of weights in place, or of a packed unit.
  int steps = 0;      // Of a team, in one item.
  int split_log2 = 0;
  int first_warp = 0;
  int teams = 0;

  int input_offset = 0;   // [input rows][steps << split_log2] slices
  int scales_offset = 0;  // The same shape in floats, then a factor for each row.
  int input_rows = 0;
  int items_offset = 0;
  int item_bytes = 0;
  int sums_offset = 0;  // [items + teams][split][kUnitRows]
};

struct Work {
  Job jobs[2];  // Routed, then shared.
  RoutingJob routing;
  Combine combine;
  bool is_gemm2 = false;
  bool x_is_ready = false;
  int blocks = 0;  // For each token.
  int cluster = 1;
  int warps = 0;
  int release_lead = 0;  // Steps before a warp's last at which GEMM2 may start.
  int prefetched = 0;    // Steps beyond the ring that a warp asks L2 for.
  int ring_offset = 0;
  int ring_bytes = 0;      // Of one warp.
  int results_offset = 0;  // [units of the cluster][slots + 1][kUnitRows]
  int shared_bytes = 0;    // 0: the shape does not fit.
};

// Fills in all but the jobs' input and output, `routing`, `combine` and `x_is_ready`.
void plan_work(Work& work, const GemmWeights& routed, const GemmWeights* shared, int tokens,
               int slots, const GpuLimits& limits);

// Once for each device, before the first launch.
void configure(const GpuLimits& limits);

void launch_work(const Work& work, int tokens, const Queue& queue);

}  // namespace moefuse::cuda::gemv
