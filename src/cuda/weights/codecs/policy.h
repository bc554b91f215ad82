// The table of ways in which a GEMM reads its weights.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/weights/codecs/e2m1.h"
#include "cuda/weights/codecs/e4m3.h"
#include "cuda/weights/codecs/from_fp8_layout.h"
#include "cuda/weights/codecs/int4.h"
#include "cuda/weights/codecs/to_fp8.h"

namespace moefuse::cuda {

// The caller's rows, which the tensor cores take as they are.
template <bool kIsFp8, bool kHasScaleBlocks>
struct InPlace : NoGain {
  static constexpr bool kFp8 = kIsFp8;
  static constexpr bool kBlockScaled = kHasScaleBlocks;
};

using Bf16Rows = InPlace<false, false>;
using Fp8Rows = InPlace<true, false>;
using Fp8BlockRows = InPlace<true, true>;

template <typename Policy>
concept Packed = requires {
  Policy::kCodeBytes;
};

// It reads what another policy has packed.
template <typename Policy>
concept OnlyDecodes = requires {
  Policy::kDeficit;
};

template <typename Policy>
concept Fp8Operands = Policy::kFp8;

template <typename Policy>
concept Fp8InPlace = Fp8Operands<Policy> && !Packed<Policy>;

template <typename Policy>
concept E5M2Weights = Policy::kE5M2;

template <typename Policy>
concept BlockScaled = Policy::kBlockScaled;

template <Packed Policy>
inline constexpr int kChunkDepth = kChunkInputBytes / (Fp8Operands<Policy> ? 1 : 2);

// X(type) for every policy.
// clang-format off
#define MOEFUSE_POLICIES(X)                                    \
  X(Bf16Rows) X(Fp8Rows) X(Fp8BlockRows)                       \
  X(ScaledE4M3) X(Mxfp8) X(Nvfp4) X(Mxfp4) X(MxInt4) X(Int4)   \
  X(OffsetInt4)                                                \
  X(Nvfp4ToFp8) X(Mxfp4ToFp8) X(MxInt4ToFp8)                   \
  X(AdaptiveNvfp4) X(AdaptiveMxfp4) X(AdaptiveMxInt4)        \
  X(AdaptiveNvfp4ToFp8) X(AdaptiveMxfp4ToFp8)
// clang-format on

enum class PolicyId : std::uint8_t {
#define MOEFUSE_ENUMERATOR(Policy) k##Policy,
  MOEFUSE_POLICIES(MOEFUSE_ENUMERATOR)
#undef MOEFUSE_ENUMERATOR
};

// Calls `body` with a value of the policy's type.
template <typename Body>
auto with_policy(PolicyId id, const Body& body) {
  switch (id) {
#define MOEFUSE_CASE(Policy) \
  case PolicyId::k##Policy:  \
    return body(Policy{});
    MOEFUSE_POLICIES(MOEFUSE_CASE)
#undef MOEFUSE_CASE
  }
  __builtin_unreachable();
}

inline bool is_packed(PolicyId id) {
  return with_policy(id, []<typename Policy>(Policy) { return Packed<Policy>; });
}

inline bool has_fp8_operands(PolicyId id) {
  return with_policy(id, []<typename Policy>(Policy) { return Fp8Operands<Policy>; });
}

}  // namespace moefuse::cuda
