// What the two routing kernels share. They add with __fadd_rn, which is never fused with a
// multiplication, so that both round alike.
#pragma once

#include "cuda/routing/loads.cuh"
#include "formats/routing.h"

namespace moefuse::cuda {

inline constexpr int kLanes = 32;
inline constexpr unsigned kAllLanes = ~0U;

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int step = kLanes / 2; step > 0; step /= 2) {
    value = __fadd_rn(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

// Undoes rank_of().
__device__ __forceinline__ float key_of(std::uint32_t rank) {
  return float_from_bits((rank >> 31) != 0 ? rank & 0x7FFFFFFFU : ~rank);
}

bool suits_blocks(const RoutingJob& job);
void route_by_blocks(const RoutingJob& job, const Queue& queue);

}  // namespace moefuse::cuda
