// The closed sets of choices that describe a layer.
#pragma once

#include <cstdint>

namespace moefuse {

// How weights are stored.
enum class Format : std::uint8_t {
  kBf16,
  kFp8Tensor,
  kFp8Channel,
  kFp8Block,
  kMxfp8,
  kNvfp4,
  kMxfp4,
  kMxInt4,
  kInt4,
};

// How the layer's input and its intermediate are quantised.
enum class ActFormat : std::uint8_t {
  kAuto,
  kBf16,
  kFp8Tensor,
  kFp8Token,
  kFp8Block,
  kMxfp8,
  kNvfp4,
  kMxfp4,
  kAdaptive,  // kBf16 in small passes and kFp8Token in large ones, for four-bit weights.
};

enum class ActivationKind : std::uint8_t {
  // Gated: W1 has gate rows and up rows.
  kSwiglu,
  kGeglu,
  kGegluTanh,
  kSwigluStep,
  kSitu,
  // Not gated.
  kRelu2,
  kRelu,
  kGelu,
  kSilu,
  kIdentity,
  kClampedRelu2,
  // Gated.
  kPowlu,
};

// Row order of a stacked, gated W1 and of its bias.
enum class GateUp : std::uint8_t { kGateFirst, kUpFirst, kInterleaved };

enum class RoutingMethod : std::uint8_t {
  kSoftmax,
  kRenormalize,
  kDeepSeekV3,
  kLlama4,
  kRenormalizeNaive,
  kTopK,
  kSigmoidRenorm,
  kMiniMax2,
  kSigmoid,
  kTopKSigmoid,
  kHash,
  kSqrtSoftplus,
  kLogitBiasSigmoidRenorm,
  kLogitBiasSigmoid,
};

}  // namespace moefuse
