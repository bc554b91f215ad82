// How the wgmma kernel cuts up a GEMM and its shared memory.
//
// Weights are usually the MMA's rows and tokens its columns. A band of weights is 256 rows: 256
// features, or the gate and up rows of 128. A task is one tile times a run of bands. Shared memory
// is:
//
//   [stage] input    [stage] weights    [stage] block scales    epilogue staging    control
#pragma once

#include <algorithm>

#include "cuda/gemm/gemm.h"

namespace moefuse::cuda::wgmma {

inline constexpr int kGroupThreads = 128;
inline constexpr int kThreads = 3 * kGroupThreads;  // Two warpgroups multiply; one moves data.
inline constexpr int kBandRows = 256;
inline constexpr int kHalfRows = kBandRows / 2;
inline constexpr int kBandUnits = kBandRows / (2 * kStripRows);
inline constexpr int kStepBytes = 128;  // Of one input row in one stage.
inline constexpr int kWidthStep = 16;   // A tile is multiplied at the next multiple of this.
inline constexpr int kMaxStages = 12;

// As wide as the registers allow beside decoded weights. Wider tiles read each weight less often,
// and loads which scatter around a power of two rarely need one more of them.
inline constexpr int kMaxTileTokens = 160;
// BF16 needs no registers for weights. FP8 needs more: for sums that await promotion, or for codes.
inline constexpr int kMaxBf16TileTokens = kMaxBlockTokens;
inline constexpr int kMaxFp8TileTokens = 128;

inline constexpr int kRoundTokens = 32;     // The epilogue stores this many rows at a time,
inline constexpr int kRoundRowBytes = 256;  // each 128 features of BF16.
inline constexpr int kStagingBytes = 2 * kRoundTokens * kRoundRowBytes;
// Or it stages a whole band. The padding spreads successive rows over the banks.
inline constexpr int kDeferredRowBytes = 2 * kBandRows + 16;
inline constexpr int kStageScales = kMaxFp8TileTokens + kBandRows / kStripRows;
inline constexpr int kControlBytes = 3072;

static_assert(kBandRows == 2 * 2 * 64, "Two warpgroups have two MMAs of 64 rows each");
static_assert(kStepBytes == 128, "Tensor maps and wgmma's descriptors name the 128-byte swizzle");
static_assert(kWidthStep * kStepBytes % 1024 == 0, "Stages must start where the swizzle does");
static_assert(kDeferredRowBytes % 16 == 0, "A bulk store reads from a multiple of 16 bytes");

struct Geometry {
  int resident = 0;  // Blocks on a multiprocessor.
  int cluster = 0;   // Blocks that share a task. Each of two takes half of its tile.
  int bands = 0;     // Of weights, in one expert.
  int run = 0;       // Bands in a task.
  int parts = 0;     // Tasks in a tile.
  int steps = 0;     // Stages in a band.
  int stages = 0;
  bool keeps_input = false;    // Bands fill the ring evenly, so a task loads its input once.
  bool defers_stores = false;  // The copy engine stores a band while the next is multiplied.
  int input_bytes = 0;         // Of one stage.
  int weight_bytes = 0;
  int weights_offset = 0;
  int scales_offset = 0;
  int staging_offset = 0;
  int control_offset = 0;
  int shared_bytes = 0;
};

template <typename Policy>
inline constexpr int kMaxTileTokensOf =
    Fp8Operands<Policy> ? kMaxFp8TileTokens : kMaxBf16TileTokens;
template <Packed Policy>
inline constexpr int kMaxTileTokensOf<Policy> =
    Policy::kCodeBytes > 1024 && !Fp8Operands<Policy> ? kMaxFp8TileTokens : kMaxTileTokens;

// The most tokens that are the MMA's columns. Wider tiles of FP8 are its rows: see wide_loop.cuh.
template <typename Policy>
inline constexpr int kMaxColumnsOf = Fp8InPlace<Policy> ? 80 : kMaxTileTokensOf<Policy>;

// On few tokens, four-bit weights are bound by the latency of decoding to BF16. Narrow tiles need
// so few registers that two blocks fit a multiprocessor, and each hides the other's.
inline constexpr int kNarrowTileTokens = 32;

template <typename Policy>
concept HasNarrowKernel = Policy::kCodeBytes == 1024;

template <typename Codec>
struct Narrow : Codec {};

template <typename Codec>
inline constexpr int kMaxTileTokensOf<Narrow<Codec>> = kNarrowTileTokens;

template <typename Policy>
inline constexpr int kResidentBlocks = kMaxTileTokensOf<Policy> == kNarrowTileTokens ? 2 : 1;

inline bool has_narrow_kernel(PolicyId policy) {
  return with_policy(policy, []<typename Policy>(Policy) { return HasNarrowKernel<Policy>; });
}

// A wide tile of FP8 has one scale for each half of a band.
inline int max_tile_tokens(const GemmWeights& weights) {
  return with_policy(weights.policy, [&]<typename Policy>(Policy) {
    return weights.splits_scale_blocks ? kMaxColumnsOf<Policy> : kMaxTileTokensOf<Policy>;
  });
}

inline Geometry geometry_of(const Gemm& gemm, int expected_tiles, const GpuLimits& limits) {
  const GemmWeights& weights = gemm.weights;
  const int tile_tokens = gemm.tiles.tile_tokens;
  Geometry geometry;
  geometry.resident = tile_tokens <= kNarrowTileTokens && has_narrow_kernel(weights.policy) ? 2 : 1;
  geometry.cluster = tile_tokens > max_tile_tokens(weights) ? 2 : 1;
  geometry.bands = ceil_div(weights.units(), kBandUnits);
  geometry.steps = ceil_div(input_row_bytes(weights), kStepBytes);

  // Fetching a task takes three trips to L2, so short bands go in runs while tasks are plentiful.
  constexpr int kTaskSteps = 16;
  constexpr int kTasksPerMultiprocessor = 8;
  const std::int64_t affordable =
      std::int64_t{expected_tiles} * geometry.bands * geometry.cluster /
      (kTasksPerMultiprocessor * geometry.resident * limits.multiprocessors);
  const auto longest =
      std::clamp<std::int64_t>(affordable, 1, ceil_div(kTaskSteps, geometry.steps));
  geometry.parts = ceil_div(geometry.bands, static_cast<int>(longest));
  geometry.run = ceil_div(geometry.bands, geometry.parts);

  const int width = round_up(ceil_div(tile_tokens, geometry.cluster), kWidthStep);
  geometry.input_bytes = kStepBytes * with_policy(weights.policy, [&]<typename Policy>(Policy) {
                           return width > kMaxColumnsOf<Policy> ? kMaxTileTokensOf<Policy> : width;
                         });
  geometry.weight_bytes =
      is_packed(weights.policy) ? kBandUnits * weights.chunk_bytes : kBandRows * kStepBytes;
  const int scale_bytes = weights.policy == PolicyId::kFp8BlockRows ? 4 * kStageScales : 0;
  const auto stages_beside = [&](int staging_bytes) {
    constexpr int kAlignmentBytes = 64;
    const int budget = limits.shared_bytes_for(geometry.resident) - kControlBytes - staging_bytes -
                       (scale_bytes > 0 ? kAlignmentBytes : 0);
    return std::min(kMaxStages,
                    budget / (geometry.input_bytes + geometry.weight_bytes + scale_bytes));
  };

  // A multiprocessor stores about 25 bytes a cycle, which is much of a short band's time.
  // Deferring pays if another band follows, and if that time is worth the stages that it costs.
  const bool has_long_queue = std::int64_t{expected_tiles} * geometry.bands * geometry.cluster >
                              std::int64_t{geometry.resident} * limits.multiprocessors;
  const int most_deferred_steps = expected_tiles > weights.experts ? 16 : 4;
  const int deferred_bytes = geometry.input_bytes / kStepBytes * kDeferredRowBytes;
  geometry.defers_stores = gemm.input.sorted && !gemm.output.sorted && has_long_queue &&
                           geometry.steps <= most_deferred_steps &&
                           stages_beside(deferred_bytes) >= std::clamp(geometry.steps, 2, 4);
  const int staging_bytes = geometry.defers_stores ? deferred_bytes : kStagingBytes;
  geometry.stages = stages_beside(staging_bytes);
  geometry.keeps_input = geometry.run > 1 && geometry.steps <= geometry.stages;
  if (geometry.keeps_input) geometry.stages -= geometry.stages % geometry.steps;
  geometry.weights_offset = geometry.stages * geometry.input_bytes;
  geometry.scales_offset = geometry.weights_offset + geometry.stages * geometry.weight_bytes;
  geometry.staging_offset = round_up(geometry.scales_offset + geometry.stages * scale_bytes, 128);
  geometry.control_offset = geometry.staging_offset + staging_bytes;
  geometry.shared_bytes = geometry.control_offset + kControlBytes;
  return geometry;
}

}  // namespace moefuse::cuda::wgmma
