// How the gemv kernels cut up a GEMM and their shared memory.
//
// The pass has one token, whose local slots are its *entries*. An *item* is one unit of one entry's
// weights, and a *step* is one slice of an item's depth. A block's steps, laid end to end, go to
// its warps in turn.
//
//   GEMM1   A block has every `blocks`-th of the token's items.
//   GEMM2   A cluster has every so-many-th unit, for all the entries, so it can finish the token's
//           sum. Its blocks take the entries in turn.
//
// Items are in order of entry, so a token with fewer local slots only shortens the list.
//
// A lone expert's W1 may have fewer units than the GPU has multiprocessors. It is then *folded*:
// the eighths of a row count as eight rows, and the eighths of x as the MMA's eight columns. That
// gives eight times the units, and a feature is the sum of a diagonal.
#pragma once

#include <array>

#include "cuda/gemm/gemm.h"
#include "cuda/rows/combine.h"
#include "cuda/runtime/tensor_map.h"

namespace moefuse::cuda::gemv {

inline constexpr int kUnitRows = 2 * kStripRows;
inline constexpr int kSumsBytes = kUnitRows * sizeof(float);
inline constexpr int kFoldLog2 = 3;
inline constexpr int kSegmentBytes = 512;  // What a warp loads of the input at once.

// A lane holds one entry, or one item.
inline constexpr int kMaxPerWarp = 32;

// Shared memory starts with the barrier of a cluster's results, and then the items' entries.
inline constexpr int kEntriesOffset = 64;
inline constexpr int kHeaderBytes = kEntriesOffset + 2 * kMaxPerWarp;

struct alignas(16) Step {
  int unit;
  int sums_offset;  // Where the warp leaves its sums after this step, or 0 if it goes on adding.
  std::uint16_t slice;
  std::uint16_t input_slice;  // Over all the staged rows.
  std::uint8_t entry;
  std::uint8_t turn;  // GEMM2: which of the cluster's units it is.
};

using WeightMaps = std::array<CUtensorMap, 2>;

// The routed experts' part of a launch, or the shared expert's. Offsets are into shared memory.
struct Job {
  int units = 0;  // 0: there is no such job.
  int fold_log2 = 0;
  int slices = 0;       // Of an item.
  int part_slices = 0;  // The same if it is folded, and otherwise 0.
  int row_slices = 0;
  int slice_bytes = 0;  // Of the input.
  int row_segments = 0;
  int box_bytes = 0;  // Of a step's weights.
  int stage_bytes = 0;
  int stages = 0;
  int shares = 0;  // Warps that have steps of one item.
  bool is_packed = false;

  int steps_offset = 0;
  int barriers_offset = 0;  // One for each step, so none has a second phase.
  int ring_offset = 0;
  int input_offset = 0;   // [rows][row_slices]
  int scales_offset = 0;  // One for each of those.
  int sums_offset = 0;    // [items][shares][kUnitRows]
  Gemm gemm;
};

struct Work {
  int lead = 0;  // GEMM1: steps not yet asked for, at which GEMM2 may start.
  int blocks = 0;
  int cluster = 1;
  int warps = 0;
  int results_offset = 0;  // GEMM2: [turns][slots + 1][kUnitRows].
  int shared_bytes = 0;    // 0: the shape does not fit.
  bool is_gemm2 = false;
  bool x_is_ready = false;
  Combine combine;  // Without `out`, GEMM2 stores each pair's row.
  Job jobs[2];      // Routed, then shared.
  WeightMaps maps[2];
};

// Takes `is_gemm2` and `cluster`, and fills in the sizes and offsets.
void plan_work(Work& work, const GemmWeights& routed, const GemmWeights* shared, int slots,
               const GpuLimits& limits);

WeightMaps maps_of(const GemmWeights& weights, bool is_gemm2, const GpuLimits& limits);

// Once for each device, before the first launch.
void configure(const GpuLimits& limits);

void launch_work(const Work& work, const Queue& queue);

}  // namespace moefuse::cuda::gemv
