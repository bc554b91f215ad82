// Warpgroup MMAs of 64 weight rows by 32 bytes of depth, at every width that a tile can have.
// wide_loop.cuh passes tokens for the weights and weights for the input.
#pragma once

#include <cstdint>

#include "cuda/gemm/wgmma/geometry.h"

namespace moefuse::cuda::wgmma {

// For each 8 tokens: (row g, token 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1), where the rows
// are the warp's strip. A narrower MMA leaves the rest alone, and the rest then costs no register.
using Sums = float[kMaxBf16TileTokens / 2];

// An operand in shared memory is rows of 128 swizzled bytes. Its descriptor's low word is the
// address in units of 16 bytes. The high word says: 1024 bytes between groups of 8 rows, and the
// 128-byte swizzle.
__device__ __forceinline__ std::uint64_t describe(std::uint32_t address_in_16s) {
  return std::uint64_t{0x40000040U} << 32 | address_in_16s;
}

__device__ __forceinline__ void begin_mmas() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_mmas() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wait_for_mmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of the sums across the wait before this call.
template <int kWidth>
__device__ __forceinline__ void pin(Sums& sums) {
#pragma unroll
  for (int i = 0; i < kWidth / 2; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

template <int kWidth>
struct Wgmma;

// Every width binds all 96 sums, so that the other operands have the same numbers throughout.
static_assert(sizeof(Sums) == 96 * sizeof(float) && kWidthStep == 16);
#define MOEFUSE_SUMS_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define MOEFUSE_SUMS_32 MOEFUSE_SUMS_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define MOEFUSE_SUMS_48 MOEFUSE_SUMS_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define MOEFUSE_SUMS_64 MOEFUSE_SUMS_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define MOEFUSE_SUMS_80 MOEFUSE_SUMS_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define MOEFUSE_SUMS_96 MOEFUSE_SUMS_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define MOEFUSE_SUMS_112 MOEFUSE_SUMS_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define MOEFUSE_SUMS_128 MOEFUSE_SUMS_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define MOEFUSE_SUMS_144 MOEFUSE_SUMS_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define MOEFUSE_SUMS_160 MOEFUSE_SUMS_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define MOEFUSE_SUMS_176 MOEFUSE_SUMS_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define MOEFUSE_SUMS_192 MOEFUSE_SUMS_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define MOEFUSE_BIND_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define MOEFUSE_BIND_16(i) \
  MOEFUSE_BIND_4(i), MOEFUSE_BIND_4(i + 4), MOEFUSE_BIND_4(i + 8), MOEFUSE_BIND_4(i + 12)

#define MOEFUSE_WGMMA(width, shape, weights, flags, ...)                                   \
  asm volatile(                                                                            \
      "{\n.reg .pred add;\nsetp.ne.b32 add, %96, "                                         \
      "0;\nwgmma.mma_async.sync.aligned.m64n" #width shape " {" MOEFUSE_SUMS_##width       \
      "}, " weights ", %97, add, " flags ";\n}"                                            \
      : MOEFUSE_BIND_16(0), MOEFUSE_BIND_16(16), MOEFUSE_BIND_16(32), MOEFUSE_BIND_16(48), \
        MOEFUSE_BIND_16(64), MOEFUSE_BIND_16(80)                                           \
      : "r"(int{add}), "l"(describe(input)), __VA_ARGS__)

#define MOEFUSE_FROM_REGISTERS(width, shape, flags)                                              \
  MOEFUSE_WGMMA(width, shape, "{%98, %99, %100, %101}", flags, "r"(weights[0]), "r"(weights[1]), \
                "r"(weights[2]), "r"(weights[3]))

// sums = weights * input, plus sums if `add`. Operands in shared memory are addresses in 16s.
#define MOEFUSE_DEFINE_WIDTH(width)                                                               \
  template <>                                                                                     \
  struct Wgmma<width> {                                                                           \
    __device__ __forceinline__ static void bf16(Sums& sums, std::uint32_t weights,                \
                                                std::uint32_t input, bool add) {                  \
      MOEFUSE_WGMMA(width, "k16.f32.bf16.bf16", "%98", "1, 1, 0, 0", "l"(describe(weights)));     \
    }                                                                                             \
    template <typename Codec>                                                                     \
    __device__ __forceinline__ static void decoded(Sums& sums, const std::uint32_t (&weights)[4], \
                                                   std::uint32_t input, bool add = true) {        \
      if constexpr (E5M2Weights<Codec>) {                                                         \
        MOEFUSE_FROM_REGISTERS(width, "k32.f32.e5m2.e4m3", "1, 1");                               \
      } else if constexpr (Fp8Operands<Codec>) {                                                  \
        MOEFUSE_FROM_REGISTERS(width, "k32.f32.e4m3.e4m3", "1, 1");                               \
      } else {                                                                                    \
        MOEFUSE_FROM_REGISTERS(width, "k16.f32.bf16.bf16", "1, 1, 0");                            \
      }                                                                                           \
    }                                                                                             \
    __device__ __forceinline__ static void fp8(Sums& sums, std::uint32_t weights,                 \
                                               std::uint32_t input, bool add) {                   \
      MOEFUSE_WGMMA(width, "k32.f32.e4m3.e4m3", "%98", "1, 1", "l"(describe(weights)));           \
    }                                                                                             \
  };

MOEFUSE_DEFINE_WIDTH(16)
MOEFUSE_DEFINE_WIDTH(32)
MOEFUSE_DEFINE_WIDTH(48)
MOEFUSE_DEFINE_WIDTH(64)
MOEFUSE_DEFINE_WIDTH(80)
MOEFUSE_DEFINE_WIDTH(96)
MOEFUSE_DEFINE_WIDTH(112)
MOEFUSE_DEFINE_WIDTH(128)
MOEFUSE_DEFINE_WIDTH(144)
MOEFUSE_DEFINE_WIDTH(160)
MOEFUSE_DEFINE_WIDTH(176)
MOEFUSE_DEFINE_WIDTH(192)

}  // namespace moefuse::cuda::wgmma
