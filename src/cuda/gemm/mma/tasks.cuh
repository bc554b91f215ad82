// The batch of tasks that a block of the mma.sync kernel is working through.
#pragma once

#include "cuda/gemm/mma/block_sort.cuh"
#include "cuda/runtime/ptx.cuh"

namespace moefuse::cuda::mma {

struct alignas(16) TaskHeader {
  int expert;  // Its row of Gemm::weights_in(in_host).
  int rows;
  int part;
  bool shares_weights;
  bool in_host;
};

template <int kGroups>
struct TaskTable {
  static constexpr int kTokens = kGroups * kGroupTokens;
  static constexpr int kTasks = kThreads / kTokens;

  TaskHeader headers[kTasks];
  ExpertTerms terms[kTasks];  // They arrive with the first stage.
  int pairs[kTasks][kTokens];
  int sources[kTasks][kTokens];  // Rows of the input.

  unsigned ticket;

  // Looks up `count` tasks, and returns a bit for each one that has rows.
  template <bool kUsesHost>
  __device__ unsigned fill(const Gemm& gemm, unsigned parts, unsigned first, unsigned stride,
                           int count, BlockSort& sort) {
    const int entry = threadIdx.x / kTokens;
    const int row = threadIdx.x % kTokens;
    const unsigned index = entry < count ? first + entry * stride : ~0U;
    const TileList& list = gemm.tiles;
    Task task{};
    unsigned pair = index / parts;
    if (list.entries != nullptr) {
      task = list.task(index, parts);
      if (row < task.rows) pair = list.pairs[task.first_row + row];
    } else if (kGroups == 1 && list.unsorted_pairs > 0) {
      if (pair < sort.run(gemm.routes, list.unsorted_pairs, list.tile_tokens)) {
        const BlockSort::Tile& tile = sort.tiles[pair];
        task = {.expert = tile.expert,
                .rows = tile.rows,
                .part = static_cast<int>(index - pair * parts)};
        if (row < task.rows) pair = tile.pairs[row];
      }
    } else if (pair < list.capacity) {
      const unsigned slots = gemm.routes.slots();
      task.part = index - pair * parts;
      task.expert = gemm.routes.local_expert(pair / slots, pair % slots);
      task.rows = task.expert >= 0 ? 1 : 0;
    }
    bool in_host = false;
    if (kUsesHost && gemm.cached_rows != nullptr && task.rows > 0) {
      // The shared experts end both sets of rows.
      const int cached = task.expert < gemm.routes.routed_experts
                             ? gemm.cached_rows[task.expert]
                             : task.expert - gemm.host_weights.experts + gemm.weights.experts;
      in_host = cached < 0;
      if (!in_host) task.expert = cached;
    }
    pairs[entry][row] = pair;
    sources[entry][row] = pair / gemm.input.pairs_per_row;
    if (row == 0)
      headers[entry] = {task.expert, task.rows, task.part, task.shares_weights, in_host};
    if (row < ExpertTerms::kWords && task.rows > 0) {
      float* to = reinterpret_cast<float*>(&terms[entry]) + row;
      if (const float* term = gemm.term_address(task.expert, row, in_host); term != nullptr) {
        copy_word_async(shared_address(to), term);
      } else {
        *to = gemm.weights.deficit;
      }
    }
    __syncthreads();
    const int lane = threadIdx.x % 32;
    return __ballot_sync(0xFFFFFFFFU, lane < kTasks && headers[lane].rows > 0);
  }
};

// A warp's share of every task: one unit, and one turn among the warps that split its depth.
struct WarpRole {
  int warp;
  int unit;
  int turn;
  int block_units;

  __device__ explicit WarpRole(const Geometry& geometry)
      : warp(threadIdx.x / 32),
        unit(warp >> geometry.split_log2),
        turn(warp - (unit << geometry.split_log2)),
        block_units(kWarps >> geometry.split_log2) {}
};

// Where a warp's operands are within a stage.
template <typename Policy>
struct StageOffsets {
  int weights;
  int input;
  int strip_scales;
  int token_scales;

  __device__ StageOffsets(const Geometry& geometry, const WarpRole& role, int tile_tokens)
      : weights(role.warp * geometry.warp_bytes),
        input(kWarps * geometry.warp_bytes + role.turn * tile_tokens * kStepBytes<Policy>),
        strip_scales(geometry.scales_offset + 8 * role.warp),
        token_scales(geometry.scales_offset + 8 * kWarps + 4 * role.turn * tile_tokens) {}
};

}  // namespace moefuse::cuda::mma
