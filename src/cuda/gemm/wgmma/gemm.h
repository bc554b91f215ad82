// Launches the wgmma kernel.
#pragma once

#include <cuda.h>

#include "cuda/gemm/gemm.h"
#include "cuda/gemm/wgmma/geometry.h"
#include "cuda/runtime/launch.cuh"

namespace moefuse::cuda::wgmma {

// How the copy engine finds each half of in-place weights.
struct WeightMaps {
  CUtensorMap halves[2];
};

// And sorted input rows, in boxes of kWidthStep rows and of kInputBoxRows.
struct InputMaps {
  CUtensorMap boxes[2];
};
inline constexpr int kInputBoxRows = 64;

struct Maps {
  WeightMaps weights;
  InputMaps input;
};

// Once for each matrix, before the first launch.
WeightMaps configure(const GemmWeights& weights, const GpuLimits& limits);

// `expected_tiles` only steers how finely the work is handed out.
void launch_gemm(const Gemm& gemm, const WeightMaps& maps, int pairs, int expected_tiles,
                 const GpuLimits& limits, const Queue& queue);

using KernelPointer = void (*)(Gemm, Geometry, Maps);

// Defined by kernel.cuh, which the build compiles once for each policy.
template <typename Policy>
KernelPointer kernel_of(bool narrow);

}  // namespace moefuse::cuda::wgmma
