// Deferred stores, for a GEMM2 whose bands are short. The consumers leave a whole band's results
// in shared memory and go on, and two warps have the copy engine store them row by row.
#pragma once

#include "cuda/gemm/wgmma/pipeline.cuh"

namespace moefuse::cuda::wgmma {

// Calls `stage` with the address of the band's first row, once the last band has left.
template <typename Stage>
__device__ __forceinline__ void stage_band(const Pipeline& pipeline, std::uint32_t parity,
                                           const Stage& stage) {
  wait(pipeline.band_stored(), parity ^ 1);
  stage(Pipeline::address(pipeline.geometry.staging_offset));
  fence_async_proxy();
  arrive_as_warp(pipeline.band_staged());
}

// `warp` is 0 or 1, and has every other eight rows.
template <typename Policy>
__device__ __forceinline__ void store_bands(const Gemm& gemm, const Pipeline& pipeline, int warp) {
  static_assert(kStorerWarps == 2);
  const int row_bytes = 2 * gemm.weights.features;
  const std::uint32_t staging = Pipeline::address(pipeline.geometry.staging_offset);
  for (TaskCursor cursor;; ++cursor.count) {
    wait(pipeline.task_posted(cursor.index()), cursor.parity());
    const TaskBuffer<Policy>& task = pipeline.task<Policy>(cursor.index());
    const int rows = uniform(task.rows);
    if (rows < 0) break;
    wait(pipeline.task_described(cursor.index()), cursor.parity());
#pragma unroll 1
    for (int band = uniform(task.first_band), end = uniform(task.end_band); band < end; ++band) {
      const int offset = 2 * kBandRows * band;
      const int bytes = min(2 * kBandRows, row_bytes - offset);
      wait(pipeline.band_staged(), task.parity_of(band));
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
        arrive(pipeline.band_stored());
      }
      __syncwarp();
    }
    arrive(pipeline.task_free(cursor.index()));
  }
  wait_for_bulk_stores();
}

}  // namespace moefuse::cuda::wgmma
