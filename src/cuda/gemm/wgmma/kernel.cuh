// The wgmma kernel: a fixed grid of resident blocks, which draw tasks until none is left.
//
// Read geometry.h for what a task is, then pipeline.cuh for the warps' roles and their barriers.
#pragma once

#include "cuda/gemm/wgmma/epilogue.cuh"
#include "cuda/gemm/wgmma/loader.cuh"
#include "cuda/gemm/wgmma/scheduler.cuh"
#include "cuda/gemm/wgmma/wide_epilogue.cuh"
#include "cuda/gemm/wgmma/wide_loop.cuh"

namespace moefuse::cuda::wgmma {

template <typename Policy>
__device__ __forceinline__ void run_band(Consumer& self, TaskCursor cursor, int band) {
  const Pipeline& pipeline = self.pipeline;
  const TaskBuffer<Policy>& task = pipeline.task<Policy>(cursor.index());
  const int rows = uniform(task.rows);
  const Epilogue<Policy> epilogue(self, task, band);
  epilogue.prefetch_terms();
  Sums sums[2] = {};
  if constexpr (Fp8InPlace<Policy>) {
    if (rows > kMaxColumnsOf<Policy>) {
      multiply_wide_band<Policy>(self, sums);
      wait(pipeline.task_described(cursor.index()), cursor.parity());
      return WideEpilogue<Policy>(self, task, band).run(sums);
    }
  }
  // A warpgroup that has only padding keeps step at the cheapest width.
  const bool idle = epilogue.group_feature() >= self.gemm.weights.features;
  const int widths = uniform(idle ? 0 : max(rows - 1, 0) / kWidthStep);
  with_constant<0, kMaxColumnsOf<Policy> / kWidthStep>(
      widths, [&](auto index) { multiply_band<Policy, (index + 1) * kWidthStep>(self, sums); });
  wait(pipeline.task_described(cursor.index()), cursor.parity());
  Epilogue<Policy>(self, task, band).run(sums);
  // A wide tile may follow, whose warps stage without waiting for each other.
  if (Fp8InPlace<Policy> && !pipeline.geometry.defers_stores) {
    sync_threads(kConsumersBarrier, 2 * kGroupThreads);
  }
}

template <typename Policy>
__device__ __forceinline__ void consume(Consumer self) {
  const Pipeline& pipeline = self.pipeline;
  __builtin_assume(pipeline.geometry.steps > 0);
  for (TaskCursor cursor;; ++cursor.count) {
    wait(pipeline.task_posted(cursor.index()), cursor.parity());
    const TaskBuffer<Policy>& task = pipeline.task<Policy>(cursor.index());
    if (uniform(task.rows) < 0) return;
    for (int band = uniform(task.first_band); band < uniform(task.end_band); ++band) {
      run_band<Policy>(self, cursor, band);
    }
    arrive(pipeline.task_free(cursor.index()));
  }
}

template <typename Policy>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Policy>)
    wgmma_gemm_kernel(const __grid_constant__ Gemm gemm, const __grid_constant__ Geometry geometry,
                      const __grid_constant__ Maps maps) {
  const Pipeline pipeline{geometry};
  pipeline.init<Policy>();
  prefetch_by_grid(gemm.weights.data[0], gemm.likely_bytes);
  if (!gemm.routes_are_ready) wait_for_predecessor();
  release_successor();

  constexpr int kLoaderRegisters = kResidentBlocks<Policy> == 1 ? 40 : 48;
  // What the launch bounds allot to three warpgroups. Asking for more would wait for ever.
  constexpr int kGroupsRegisters = 3 * (65536 / (kThreads * kResidentBlocks<Policy>) / 8 * 8);
  constexpr int kConsumerRegisters = (kGroupsRegisters - kLoaderRegisters) / 2;
  static_assert(kLoaderRegisters % 8 == 0 && kConsumerRegisters % 8 == 0);
  static_assert(kMaxTileTokensOf<Policy> < kConsumerRegisters, "A thread has a sum for each token");
  static_assert(kMaxColumnsOf<Policy> % kWidthStep == 0);
  const int warp = uniform(threadIdx.x / 32);
  if (warp >= kConsumerWarps) {
    give_up_registers<kLoaderRegisters>();
    const int loader = warp - kConsumerWarps - 1;
    if (loader < 0) {
      schedule<Policy>(gemm, pipeline);
    } else if (loader < pipeline.loading_warps()) {
      load<Policy>(gemm, maps, pipeline, loader);
    } else {
      store_bands<Policy>(gemm, pipeline, loader - 1);
    }
  } else {
    take_registers<kConsumerRegisters>();
    const std::uint32_t here = Pipeline::address(0);
    consume<Policy>({gemm, pipeline, warp / 4, warp % 4,
                     in_block(here, ~blockIdx.x & (geometry.cluster - 1)) - here});
  }
  // A block's shared memory must outlive the other's last arrival.
  if (geometry.cluster > 1) sync_cluster();
}

template <typename Policy>
KernelPointer kernel_of(bool narrow) {
  if constexpr (HasNarrowKernel<Policy>) {
    if (narrow) return wgmma_gemm_kernel<Narrow<Policy>>;
  }
  return wgmma_gemm_kernel<Policy>;
}

}  // namespace moefuse::cuda::wgmma
