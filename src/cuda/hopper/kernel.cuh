// The wgmma kernel: a fixed grid of resident blocks, which draw tasks until none is left.
#pragma once

#include "cuda/hopper/epilogue.cuh"
#include "cuda/hopper/producer.cuh"

namespace moefuse::cuda::hopper {

template <typename Policy>
__device__ __forceinline__ void consume(Consumer self) {
  const Pipeline& pipeline = self.pipeline;
  __builtin_assume(pipeline.geometry.steps > 0);
  std::uint32_t turn_parity = self.group ^ 1;
  for (RingCursor slot;; slot.advance(kTaskSlots)) {
    wait(pipeline.task_posted(slot.index), slot.parity);
    const TaskSlot<Policy>& task = pipeline.task<Policy>(slot.index);
    if (task.rows < 0) return;
    for (int block = task.first_block; block < task.end_block; ++block) {
      const Epilogue<Policy> epilogue(self, task, block);
      epilogue.prefetch_terms();

      // A warpgroup that has only padding keeps step at the cheapest width.
      const bool idle = epilogue.group_feature() >= self.gemm.weights.features;
      const int widths = __shfl_sync(0xFFFFFFFFU, idle ? 0 : max(task.rows - 1, 0) / kWidthStep, 0);
      Sums sums[2] = {};
      with_constant<0, kMaxTileTokensOf<Policy> / kWidthStep>(widths, [&](auto index) {
        multiply_block<Policy, (index + 1) * kWidthStep>(self, sums);
      });

      // The warpgroups take turns in the epilogue. That puts one a little ahead of the other, so
      // the tensor cores have work while either stores.
      wait(pipeline.task_described(slot.index), slot.parity);
      const bool turns = !stores_jointly<Policy>(self.gemm.weights.gated, self.gemm.output.kind);
      if (turns) wait(pipeline.epilogue_turn(self.group), turn_parity);
      epilogue.run(sums);
      if (turns) arrive_as_warp(pipeline.epilogue_turn(self.group ^ 1));
      turn_parity ^= 1;
    }
    arrive(pipeline.task_free(slot.index));
  }
}

template <typename Policy>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Policy>)
    wgmma_gemm_kernel(const __grid_constant__ Gemm gemm, const __grid_constant__ Geometry geometry,
                      const __grid_constant__ WeightMaps maps) {
  const Pipeline pipeline{geometry};
  pipeline.init();
  if (!gemm.routes_are_ready) wait_for_predecessor();
  release_successor();

  constexpr int kLoaderRegisters = kResidentBlocks<Policy> == 1 ? 40 : 48;
  // What the launch bounds allot to three warpgroups. Asking for more would wait for ever.
  constexpr int kGroupsRegisters = 3 * (65536 / (kThreads * kResidentBlocks<Policy>) / 8 * 8);
  // The shuffle tells the compiler that a warp's lanes agree, which wgmma's operands need.
  const int warp = __shfl_sync(0xFFFFFFFFU, threadIdx.x / 32, 0);
  if (warp >= kConsumerWarps) {
    give_up_registers<kLoaderRegisters>();
    if (warp == kConsumerWarps) {
      schedule<Policy>(gemm, pipeline);
    } else if (warp == kConsumerWarps + 1) {
      if (elect_one()) stream_weights<Policy>(gemm, maps, pipeline);
    } else {
      gather<Policy>(gemm, pipeline);
    }
  } else {
    take_registers<(kGroupsRegisters - kLoaderRegisters) / 2>();
    consume<Policy>({gemm, pipeline, warp / 4, warp % 4,
                     in_block(pipeline.stage_free(0), threadIdx.x & (geometry.cluster - 1))});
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

}  // namespace moefuse::cuda::hopper
