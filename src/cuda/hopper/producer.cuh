// The loading warpgroup. Its first warp draws tasks and starts the weights' bulk copies. The other
// three gather input rows, which the copy engine cannot do.
#pragma once

#include "cuda/hopper/gemm.h"
#include "cuda/hopper/pipeline.cuh"

namespace moefuse::cuda::hopper {

template <typename Policy>
__device__ __forceinline__ void stream_block(const Gemm& gemm, const WeightMaps& maps,
                                             const Pipeline& pipeline, const Task& task, int block,
                                             int step, int stage) {
  const GemmWeights& weights = gemm.weights;
  const int lane = threadIdx.x % 32;
  const std::uint32_t to = Pipeline::address(pipeline.weights(stage));
  const std::uint32_t full = pipeline.stage_full(stage);
  const std::uint64_t policy = weight_cache_policy(task.shares_weights || (gemm.knobs & 1));
  if constexpr (Packed<Policy>) {
    // Units past the last are not copied. The stale bytes in their place give sums that no one reads.
    const int units = min(kBlockUnits, weights.units() - block * kBlockUnits);
    const int bytes = chunk_bytes<Policy>(weights.layout);
    if (lane == 0) arrive_expecting(full, units * bytes);
    if (lane < units) {
      const std::uint8_t* from = weights.data[0] + task.expert * weights.expert_stride[0] +
                                 (block * kBlockUnits + lane) * weights.row_stride[0];
      copy_bulk(to + lane * bytes, from + step * bytes, bytes, full, policy);
    }
  } else if (lane == 0) {
    constexpr int kHalfRows = kBlockRows / 2;
    arrive_expecting(full, kBlockRows * kStepBytes);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = (weights.gated ? block : 2 * block + half) * kHalfRows;
      copy_box(to + half * kHalfRows * kStepBytes, maps.halves[half],
               {step * kStepBytes, row, task.expert}, full, policy);
    }
  }
}

// Tasks are drawn from a counter as late as possible, so a slow or absent block delays no other.
template <typename Policy>
__device__ __forceinline__ void schedule(const Gemm& gemm, const WeightMaps& maps,
                                         const Pipeline& pipeline) {
  const Geometry& geometry = pipeline.geometry;
  const bool leader = threadIdx.x % 32 == 0;
  if (!Packed<Policy> && leader) {
    prefetch_map(maps.halves[0]);
    prefetch_map(maps.halves[1]);
  }
  RingCursor stage;
  unsigned index = blockIdx.x;
  for (RingCursor slot;; slot.advance(kTaskSlots)) {
    const Task task = gemm.tiles.task(index, geometry.parts);
    const int first_block = task.part * geometry.run;
    const int end_block = min(first_block + geometry.run, geometry.blocks);
    wait(pipeline.task_free(slot.index), slot.parity ^ 1);
    if (leader) {
      TaskSlot& posted = pipeline.control().tasks[slot.index];
      posted.expert = task.expert;
      posted.first_row = task.first_row;
      posted.rows = task.rows;
      posted.first_block = first_block;
      posted.end_block = end_block;
      arrive(pipeline.task_posted(slot.index));
    }
    if (task.rows == 0) return;

    constexpr int kLookahead = 3;  // Steps that hide the counter's latency.
    unsigned ticket = 0;
    for (int block = first_block; block < end_block; ++block) {
#pragma unroll 1
      for (int step = 0; step < geometry.steps; ++step, stage.advance(geometry.stages)) {
        if (leader && block == end_block - 1 && step == max(geometry.steps - kLookahead, 0)) {
          ticket = atomicInc(gemm.ticket, ~0U);
        }
        wait(pipeline.stage_free(stage.index), stage.parity ^ 1);
        stream_block<Policy>(gemm, maps, pipeline, task, block, step, stage.index);
      }
    }
    index = gridDim.x + __shfl_sync(0xFFFFFFFFU, ticket, 0);
  }
}

// copy_async from row `row`, or nothing if that is negative. A predicate, where C++ would branch.
__device__ __forceinline__ void copy_row_piece(std::uint32_t to, const void* first_row, int row,
                                               int row_bytes, bool present) {
  asm volatile(
      "{\n.reg .pred wanted;\n.reg .b64 from;\n"
      "setp.ge.s32 wanted, %2, 0;\n"
      "mad.wide.s32 from, %2, %3, %1;\n"
      "@wanted cp.async.cg.shared.global [%0], [from], 16, %4;\n}" ::"r"(to),
      "l"(first_row), "r"(row), "r"(row_bytes), "r"(present ? 16 : 0)
      : "memory");
}

// Leaves in the slot what the epilogue would otherwise wait for.
__device__ __forceinline__ void describe_task(const Gemm& gemm, TaskSlot& task, int thread) {
#pragma unroll 1
  for (int row = thread; row < task.rows; row += kGatherThreads) {
    const int pair = gemm.tiles.pairs[task.first_row + row];
    task.factors[row] = gemm.row_factor(pair, gemm.tiles.tokens[task.first_row + row]);
    task.pairs[row] = pair;
  }
}

template <typename Policy>
__device__ __forceinline__ void gather(const Gemm& gemm, const Pipeline& pipeline) {
  // Eight lanes copy a row. A warp takes every third group of eight rows, in two passes.
  constexpr int kPasses = 2 * ceil_div(kMaxWidth<Policy>, 8 * kGatherWarps);
  const auto pass_row = [](int pass) { return pass / 2 * 8 * kGatherWarps + pass % 2 * 4; };
  const Geometry& geometry = pipeline.geometry;
  const GemmWeights& weights = gemm.weights;
  const GemmInput& input = gemm.input;
  const int thread = threadIdx.x - (kThreads - kGatherThreads);
  const int first_row = thread / 32 * 8 + thread % 32 / 8;
  const int piece = thread % 8;

  RingCursor stage;
  for (RingCursor slot;; slot.advance(kTaskSlots)) {
    wait(pipeline.task_posted(slot.index), slot.parity);
    TaskSlot& task = pipeline.control().tasks[slot.index];
    const int rows = task.rows;
    if (rows == 0) return;
    const int expert = task.expert;
    const int end_block = task.end_block;
    const int* sorted = (input.by_token ? gemm.tiles.tokens : gemm.tiles.pairs) + task.first_row;
    // Lane 4 * (pass % 8) + i keeps the source of the pass's i-th row, or -1.
    int sources[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = thread / 32 * 8 + pass_row(8 * i + thread % 32 / 4) + thread % 4;
      sources[i] = row < rows ? sorted[row] : -1;
    }
    std::uint32_t scale_sources[2];
    if constexpr (BlockScaled<Policy>) {
      scale_sources[0] = sorted[min(thread, rows - 1)];
      scale_sources[1] = sorted[min(thread + kGatherThreads, rows - 1)];
    }
    if (thread >= kGatherThreads - 5) {
      static_assert(offsetof(TaskSlot, activation) == offsetof(TaskSlot, expert_scales) + 8);
      const int i = kGatherThreads - 1 - thread;
      const auto* params = reinterpret_cast<const float*>(weights.activation_params + expert);
      copy_word_async(shared_address(task.expert_scales) + 4 * i,
                      i < 2 ? weights.expert_scales + 2 * expert + i : params + (i - 2));
    }
    int block = task.first_block;
    describe_task(gemm, task, thread);
    arrive_as_warp(pipeline.task_described(slot.index));

    for (; block < end_block; ++block) {
#pragma unroll 1
      for (int step = 0; step < geometry.steps; ++step, stage.advance(geometry.stages)) {
        const int offset = step * kStepBytes + piece * 16;
        const std::uint8_t* from = input.rows + offset;
        const std::uint32_t to = Pipeline::address(pipeline.input(stage.index));
        wait(pipeline.stage_free(stage.index), stage.parity ^ 1);
#pragma unroll
        for (int pass = 0; pass < kPasses; ++pass) {
          if (pass % 4 == 2 && rows <= pass_row(pass)) break;
          const int source =
              __shfl_sync(0xFFFFFFFFU, sources[pass / 8], pass % 8 * 4 + thread % 32 / 8);
          copy_row_piece(to + swizzled(first_row + pass % 2 * 4, piece, kStepBytes) +
                             pass_row(pass / 2 * 2) * kStepBytes,
                         from, source, input.row_bytes, offset < input.row_bytes);
        }
        if constexpr (BlockScaled<Policy>) {
          const std::uint32_t scales = Pipeline::address(pipeline.scales(stage.index));
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            if (thread + i * kGatherThreads >= rows) continue;
            copy_word_async(scales + 4 * (thread + i * kGatherThreads),
                            input.block_scales +
                                std::uint64_t{scale_sources[i]} * unsigned(geometry.steps) + step);
          }
          if (const int strip = thread - (kGatherThreads - 16); strip >= 0) {
            const float* strip_scales = weights.gated
                                            ? weights.scales_of(expert, strip / 8, block * 8 + strip % 8)
                                            : weights.scales_of(expert, 0, block * 16 + strip);
            copy_word_async(scales + 4 * (kMaxFp8TileTokens + strip), strip_scales + step);
          }
        }
        arrive_after_copies(pipeline.stage_full(stage.index));
      }
    }
  }
}

}  // namespace moefuse::cuda::hopper
