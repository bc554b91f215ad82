// How the mma.sync kernel cuts up a GEMM and its shared memory.
//
// A block has eight warps. `split` of them share a unit of weights and take its depth in turns, so
// a task covers 8 / split units of one tile. A stage holds one step for every warp:
//
//   [warp] weights    [split][tile_tokens] input    block scales: [warp][2], [split][tile_tokens]
#pragma once

#include <algorithm>

#include "cuda/gemm/gemm.h"

namespace moefuse::cuda::mma {

inline constexpr int kWarps = 8;
inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kGroupTokens = 8;  // The width of one MMA.
inline constexpr int kMaxTileTokens = 64;
inline constexpr int kMaxStages = 6;
inline constexpr int kTaskTableBytes = 3456;

// What a block's own sort needs of the ring of stages.
MOEFUSE_HD constexpr int block_sort_bytes(int experts) {
  return 12 * kThreads + 4 * kWarps + 10 * experts;
}

// Input bytes of one token in one step. Four-bit weights take two chunks, to spread a step's
// fixed cost over as many bytes of weights as the other formats have.
template <typename Policy>
inline constexpr int kStepBytes = 128;
template <Packed Policy>
inline constexpr int kStepBytes<Policy> = Policy::kCodeBytes == 1024 ? 256 : 128;

// Packed weights are light on L2, and gain more from a second resident block than from width.
// Those that become FP8 have registers for less still.
template <typename Policy>
inline constexpr int kMaxTileTokensOf = !Packed<Policy>       ? kMaxTileTokens
                                        : Fp8Operands<Policy> ? 16
                                                              : 32;

inline int max_tile_tokens(PolicyId policy) {
  return with_policy(policy, []<typename Policy>(Policy) { return kMaxTileTokensOf<Policy>; });
}

// Other kernels lack the registers to choose between two sets of weights.
template <typename Policy>
constexpr bool reads_host(Policy, int tile_tokens) {
  return tile_tokens <= kGroupTokens && !(Packed<Policy> && Fp8Operands<Policy>);
}

template <typename Policy, int kGroups>
inline constexpr bool kReadsHost = reads_host(Policy{}, kGroups* kGroupTokens);

// The widest tiles need more registers than two blocks can have.
constexpr int resident_blocks(int tile_tokens) { return tile_tokens <= 32 ? 2 : 1; }

// In-place FP8 weights whose input arrives as BF16. With few rows, quantising them again in every
// block is cheaper than another kernel in the chain.
template <typename Rows>
struct Quantizing : Rows {};

template <typename Rows>
inline constexpr int kStepBytes<Quantizing<Rows>> = 256;

template <typename Policy>
inline constexpr bool kQuantizes = false;
template <typename Rows>
inline constexpr bool kQuantizes<Quantizing<Rows>> = true;

struct Geometry {
  int split_log2 = 0;
  int features_log2 = 0;  // Of a task.
  int units = 0;
  int parts = 0;         // Tasks in a tile.
  int fixed_rounds = 0;  // Tasks that a block takes without drawing, then the number it draws.
  int drawn_tasks = 0;
  int slices = 0;  // Warps' steps along the depth.
  int steps = 0;   // Stages in a task.
  int warp_bytes = 0;
  int scales_offset = 0;
  int stage_bytes = 0;
  int stages = 0;  // Under 2: the shape does not fit.
  int ring_bytes = 0;
  int blocks_per_multiprocessor = 0;
};

inline bool quantizes_input(const GemmWeights& weights, ActFormat format, int tokens,
                            int tile_tokens) {
  constexpr int kMostTokens = 16;
  return has_fp8_operands(weights.policy) && format != ActFormat::kFp8Token &&
         tokens <= kMostTokens && tile_tokens <= kGroupTokens;
}

inline Geometry geometry_of(const GemmWeights& weights, bool quantizes, int tile_tokens, int split,
                            const GpuLimits& limits) {
  return with_policy(weights.policy, [&]<typename Policy>(Policy) {
    const int row_bytes = quantizes ? 256 : kStepBytes<Policy>;
    Geometry geometry;
    geometry.split_log2 = __builtin_ctz(split);
    geometry.features_log2 = __builtin_ctz(weights.unit_features() * kWarps / split);
    geometry.units = weights.units();
    geometry.parts = ceil_div(weights.units(), kWarps / split);
    geometry.slices = ceil_div(input_row_bytes(weights), kStepBytes<Policy>);
    geometry.steps = ceil_div(geometry.slices, split);
    geometry.warp_bytes = Packed<Policy> ? weights.chunk_bytes * (row_bytes / 128) : 32 * 128;
    geometry.scales_offset = kWarps * geometry.warp_bytes + split * tile_tokens * row_bytes;
    const int scale_bytes = BlockScaled<Policy> ? 4 * (2 * kWarps + split * tile_tokens) : 0;
    geometry.stage_bytes = round_up(geometry.scales_offset + scale_bytes, 128);

    for (int blocks = resident_blocks(tile_tokens); blocks >= 1 && geometry.stages < 2; --blocks) {
      const int budget = limits.shared_bytes_for(blocks);
      geometry.stages = std::min(kMaxStages, (budget - kTaskTableBytes) / geometry.stage_bytes);
      geometry.blocks_per_multiprocessor = blocks;
    }
    geometry.ring_bytes = geometry.stages * geometry.stage_bytes;
    return geometry;
  });
}

}  // namespace moefuse::cuda::mma
