// Instructions that every supported GPU has.
#pragma once

#include <cstdint>

#include "formats/quantizers.h"

namespace moefuse::cuda {

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

// Piece `piece` (16 bytes) of row `row`, where rows are permuted so that one piece of eight
// successive rows covers all banks. For 128-byte rows this is the swizzle that wgmma and TMA use.
__device__ __forceinline__ int swizzled(int row, int piece, int row_bytes) {
  return row * row_bytes + ((piece ^ (row & 7)) << 4);
}

// An L2 policy for operands: weights that no other tile reads should not displace activations.
// Volatile, or both policies would be made early and hold registers.
__device__ __forceinline__ std::uint64_t weight_cache_policy(bool shared) {
  std::uint64_t policy;
  if (shared) {
    asm volatile("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  } else {
    asm volatile("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  }
  return policy;
}

// Copies 16 bytes to shared memory, or zeros if `present` is false.
__device__ __forceinline__ void copy_async(std::uint32_t to, const void* from, bool present) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(present ? 16 : 0)
               : "memory");
}

// ptxas 13.0 emits an illegal instruction for a copy with a cache policy if it can split the
// destination into a per-thread and a uniform part. This returns an address that it cannot split.
__device__ __forceinline__ std::uint32_t unsplittable(std::uint32_t address) {
  return max(address, threadIdx.x % 2);
}

// `to` must be a constant distance from an unsplittable address.
__device__ __forceinline__ void copy_weights_async(std::uint32_t to, const void* from, bool present,
                                                   std::uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
               "l"(from), "r"(present ? 16 : 0), "l"(policy)
               : "memory");
}

__device__ __forceinline__ void copy_word_async(std::uint32_t to, const void* from,
                                                bool present = true) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
               "r"(present ? 4 : 0)
               : "memory");
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// One thread asks L2 for `bytes` that are aligned to 16, on Hopper.
__device__ __forceinline__ void prefetch_bulk(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

// The same by all blocks together, but for a remainder.
__device__ __forceinline__ void prefetch_by_grid(const std::uint8_t* from, int bytes) {
  constexpr int kRun = 4096;
#pragma unroll 1
  for (int end = (threadIdx.x * gridDim.x + blockIdx.x + 1) * kRun;
       threadIdx.x < 32 && end <= bytes; end += 32 * gridDim.x * kRun) {
    prefetch_bulk(from + end - kRun, kRun);
  }
}

__device__ __forceinline__ void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits until at most `pending` groups, up to kMost, are still in flight.
template <int kMost>
__device__ __forceinline__ void wait_for_copies(int pending) {
  asm volatile("cp.async.wait_group %0;" ::"n"(kMost) : "memory");
  if constexpr (kMost > 0) {
    if (pending < kMost) wait_for_copies<kMost - 1>(pending);
  }
}

// Four 8 x 16-byte matrices. Lanes 8m to 8m + 7 give the row addresses of matrix m.
__device__ __forceinline__ void load_matrices(std::uint32_t (&to)[4], std::uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(row)
               : "memory");
}

// Four E4M3 codes, the first in the low byte.
__device__ __forceinline__ std::uint32_t narrow_to_e4m3(float a, float b, float c, float d) {
#if __CUDA_ARCH__ >= 890
  std::uint32_t codes;
  asm("{\n.reg .b16 low, high;\ncvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\nmov.b32 %0, {low, high};\n}"
      : "=r"(codes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return codes;
#else
  return encode_e4m3(a) | encode_e4m3(b) << 8 | encode_e4m3(c) << 16 | encode_e4m3(d) << 24;
#endif
}

#define MOEFUSE_DEFINE_MMA(name, type)                                                    \
  __device__ __forceinline__ void name(float(&sums)[4], const std::uint32_t(&weights)[4], \
                                       std::uint32_t low, std::uint32_t high) {           \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                            \
        ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"            \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                      \
        : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(low),   \
          "r"(high));                                                                     \
  }
MOEFUSE_DEFINE_MMA(mma_bf16, "bf16")
MOEFUSE_DEFINE_MMA(mma_fp16, "f16")
#undef MOEFUSE_DEFINE_MMA

}  // namespace moefuse::cuda
