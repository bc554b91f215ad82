// What the two routing kernels share. They add with __fadd_rn, which is never fused with a
// multiplication, so that both round alike.
#pragma once

#include "cuda/routing/loads.cuh"
#include "formats/routing.h"

namespace moefuse::cuda {

inline constexpr int kLanes = 32;
inline constexpr unsigned kAllLanes = ~0U;

// A lane's elements of a row, as loaded. Decoding them later lets all the loads overlap.
template <int kHeld>
struct RawRow {
  std::uint32_t bits[kHeld] = {};

  __device__ __forceinline__ void load(const void* data, DType dtype, std::int64_t start, int count,
                                       int lane) {
    const auto load_from = [&](const auto* row) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (i * kLanes + lane < count) bits[i] = row[i * kLanes + lane];
      }
    };
    if (dtype == DType::kFloat32) {
      load_from(static_cast<const std::uint32_t*>(data) + start);
    } else {
      load_from(static_cast<const std::uint16_t*>(data) + start);
    }
  }

  __device__ __forceinline__ float decode(DType dtype, int i) const {
    return decode_float(bits[i], dtype);
  }
};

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
