// The router's GEMM, as every back end takes it.
#pragma once

#include "formats/scalars.h"

namespace moefuse {

// logits = input * weight^T + bias. Products are exact, or FP32 where both sides are, and sums are
// FP32. Each tensor is FP32, BF16 or FP16, and the two matrices are aligned to 16 bytes.
struct LogitsJob {
  int experts = 0;  // 0: there is no job.
  int depth = 0;    // A multiple of 16.
  const void* weight = nullptr;
  DType weight_dtype = DType::kBFloat16;
  const void* bias = nullptr;  // [experts], or null.
  DType bias_dtype = DType::kFloat32;
  bool batch_invariant = false;

  int tokens = 0;
  const void* input = nullptr;
  DType input_dtype = DType::kBFloat16;
  float* logits = nullptr;  // [tokens, experts]

  [[nodiscard]] MOEFUSE_HD float bias_of(int expert) const {
    return bias == nullptr ? 0.0F : load_float(bias, bias_dtype, expert);
  }
};

}  // namespace moefuse
