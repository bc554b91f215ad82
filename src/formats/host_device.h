#pragma once

// Marks a formula that the CPU and the GPU both compile.
#ifdef __CUDACC__
#define MOEFUSE_HD __host__ __device__ __forceinline__
#else
#define MOEFUSE_HD inline
#endif

namespace moefuse {

template <typename T>
MOEFUSE_HD constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
MOEFUSE_HD constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace moefuse
