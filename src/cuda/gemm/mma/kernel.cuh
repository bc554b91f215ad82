// The mma.sync kernel. A fixed grid strides over the tasks. A block looks up a batch of them at
// once, then streams their steps through one ring of stages, so that the next task's weights are
// in flight while this one finishes.
#pragma once

#include "cuda/gemm/mma/epilogue.cuh"
#include "cuda/gemm/mma/loader.cuh"
#include "cuda/gemm/mma/quantize.cuh"
#include "cuda/runtime/launch.cuh"

namespace moefuse::cuda::mma {

extern __shared__ __align__(128) std::uint8_t mma_shared[];

// With `early`, the predecessor may still be running, and the first weights load meanwhile.
template <typename Policy, int kGroups>
__device__ __forceinline__ void run_batch(const Gemm& gemm, const Geometry& geometry,
                                          const TaskTable<kGroups>& table, unsigned batch,
                                          bool early) {
  const WarpRole role(geometry);
  const StageOffsets<Policy> offsets(geometry, role, gemm.tiles.tile_tokens);
  std::uint8_t* ring = mma_shared + kTaskTableBytes;
  Loader<Policy, kGroups> loader(gemm, geometry, table, role, shared_address(ring), batch);
  if (early) {
    auto ahead = loader;
#pragma unroll 1
    for (int i = 1; i < geometry.stages; ++i, ahead.advance()) ahead.load_weights();
    wait_for_predecessor();
  }
#pragma unroll 1
  for (int i = 1; i < geometry.stages; ++i, loader.advance()) {
    if (!early) loader.load_weights();
    loader.load_input();
    commit_copies();
  }

  const float static_multiplier =
      kQuantizes<Policy> && !BlockScaled<Policy> ? 1.0F / *gemm.input.tensor_scale : 1.0F;
  int next_stage = 0;
  for (; batch != 0; batch &= batch - 1) {
    const int entry = __ffs(batch) - 1;
    const int rows = table.headers[entry].rows;
    constexpr bool kSpareRegisters = kGroups <= 2;
    Epilogue<kGroups, kReadsHost<Policy, kGroups>> epilogue(gemm, geometry, table, entry);
    if (kSpareRegisters) epilogue.load_terms();
    Sums<kGroups> sums = {};
    std::uint8_t* stage;
    int steps_left = geometry.steps;
#pragma unroll 1
    do {
      wait_for_copies<kMaxStages - 2>(geometry.stages - 2);
      stage = ring + next_stage;
      if constexpr (kQuantizes<Policy>) {
        quantize_input<Policy>(stage + offsets.input,
                               reinterpret_cast<float*>(stage + offsets.token_scales), role, rows,
                               static_multiplier);
      }
      __syncthreads();  // This stage is full, and the one before it is free.
      loader.load_weights();
      loader.load_input();
      commit_copies();

      next_stage += geometry.stage_bytes;
      if (next_stage == geometry.ring_bytes) next_stage = 0;
      const StepOperands operands{stage + offsets.weights, shared_address(stage) + offsets.input,
                                  reinterpret_cast<const float*>(stage + offsets.strip_scales),
                                  reinterpret_cast<const float*>(stage + offsets.token_scales),
                                  rows};
      multiply_step<Policy, kGroups>(operands, gemm.weights.layout, sums);
      loader.advance();
    } while (--steps_left > 0);
    if (!kSpareRegisters) epilogue.load_terms();
    epilogue.run(sums, rows, stage);
  }
  wait_for_copies<0>(0);
}

template <typename Policy, int kGroups>
__global__ void __launch_bounds__(kThreads, resident_blocks(kGroups* kGroupTokens))
    mma_gemm_kernel(const __grid_constant__ Gemm gemm, const __grid_constant__ Geometry geometry) {
  using Table = TaskTable<kGroups>;
  static_assert(sizeof(Table) <= kTaskTableBytes);
  Table& table = *reinterpret_cast<Table*>(mma_shared);

  auto& sort = *reinterpret_cast<BlockSort*>(mma_shared + kTaskTableBytes);

  bool early = gemm.routes_are_ready;
  prefetch_by_grid(gemm.weights.data[0], gemm.likely_bytes);
  if (!early) wait_for_predecessor();
  release_successor();
  // Most tasks are dealt out in rounds. The last ones are drawn from a counter, because
  // multiprocessors get unequal shares of the memory bandwidth.
  for (int round = 0;;) {
    unsigned first = blockIdx.x + round * gridDim.x;
    unsigned stride = gridDim.x;
    int count = min(geometry.fixed_rounds - round, Table::kTasks);
    round += count;
    if (count == 0) {
      if (geometry.drawn_tasks == 0) break;
      count = min(geometry.drawn_tasks, Table::kTasks);
      if (threadIdx.x == 0) table.ticket = atomicAdd(gemm.ticket, count);
      __syncthreads();
      first = round * gridDim.x + table.ticket;
      stride = 1;
    }
    const unsigned batch = table.template fill<kReadsHost<Policy, kGroups>>(
        gemm, geometry.parts, first, stride, count, sort);
    if (batch != 0) {
      run_batch<Policy>(gemm, geometry, table, batch, early);
      early = false;
    }
    // A sorted list has no gaps.
    if (!gemm.tiles.is_one_token() && __popc(batch) < count) break;
    __syncthreads();
  }
  // Even an idle block waits: the successor takes this kernel's end for all earlier ones'.
  wait_for_predecessor();
}

}  // namespace moefuse::cuda::mma
