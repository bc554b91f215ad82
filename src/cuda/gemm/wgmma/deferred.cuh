// Deferred stores, for a GEMM2 whose blocks are short. The consumers leave a whole block's results
// in shared memory and go on, and two warps have the copy engine store them row by row.
#pragma once

#include "cuda/gemm/wgmma/pipeline.cuh"

namespace moefuse::cuda::wgmma {

// Calls `stage` with the address of the block's first row, once the last block has left.
template <typename Stage>
__device__ __forceinline__ void stage_block(const Pipeline& pipeline, std::uint32_t parity,
                                            const Stage& stage) {
  wait(pipeline.block_stored(), parity ^ 1);
  stage(Pipeline::address(pipeline.geometry.staging_offset));
  fence_async_proxy();
  arrive_as_warp(pipeline.block_staged());
}

// `warp` is 0 or 1, and has every other eight rows.
template <typename Policy>
__device__ __forceinline__ void store_blocks(const Gemm& gemm, const Pipeline& pipeline, int warp) {
  const int row_bytes = 2 * gemm.weights.features;
  const std::uint32_t staging = Pipeline::address(pipeline.geometry.staging_offset);
  for (TaskCursor slot;; ++slot.count) {
    wait(pipeline.task_posted(slot.index()), slot.parity());
    const TaskSlot<Policy>& task = pipeline.task<Policy>(slot.index());
    const int rows = uniform(task.rows);
    if (rows < 0) break;
    wait(pipeline.task_described(slot.index()), slot.parity());
#pragma unroll 1
    for (int block = uniform(task.first_block), end = uniform(task.end_block); block < end;
         ++block) {
      const int offset = 2 * kBlockRows * block;
      const int bytes = min(2 * kBlockRows, row_bytes - offset);
      wait(pipeline.block_staged(), task.parity_of(block));
      if (elect_one()) {
        const auto store = [&](int row, int target) {
          store_bulk(row_address(gemm.output.rows + offset, target, row_bytes),
                     staging + row * kDeferredRowBytes, bytes);
        };
        int row = 8 * warp;
#pragma unroll 1
        for (; row + 8 <= rows; row += 16) {
          const auto* fours = reinterpret_cast<const Words<4>*>(task.unsorted + row);
          const Words<4> targets[] = {fours[0], fours[1]};
#pragma unroll
          for (int i = 0; i < 8; ++i) store(row + i, targets[i / 4].word[i % 4]);
        }
#pragma unroll 1
        for (; row < rows; ++row) store(row, task.unsorted[row]);
        wait_for_bulk_reads();
        arrive(pipeline.block_stored());
      }
      __syncwarp();
    }
    arrive(pipeline.task_free(slot.index()));
  }
  wait_for_bulk_stores();
}

}  // namespace moefuse::cuda::wgmma
