// Launches the mma.sync kernel.
#pragma once

#include "cuda/gemm/gemm.h"
#include "cuda/gemm/mma/geometry.h"
#include "cuda/runtime/launch.cuh"

namespace moefuse::cuda::mma {

// Once for each policy and device, before the first launch.
void configure(PolicyId policy, const GpuLimits& limits);

void launch_gemm(const Gemm& gemm, int split, int expected_tiles, double gpu_share,
                 const GpuLimits& limits, const Queue& queue);

}  // namespace moefuse::cuda::mma
