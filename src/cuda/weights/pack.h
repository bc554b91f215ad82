// Fills a GEMM's packed weights and tables from the caller's tensors and back, with no scratch
// memory. The caller's expert e is row `first_row` + e.
#pragma once

#include "cuda/gemm/gemm.h"
#include "formats/matrix.h"

namespace moefuse::cuda {

// Without gating, `second` is `first` again.
void pack(const GemmWeights& target, int first_row, const Projection& first,
          const Projection& second, Stream stream);

// Writes the codes of packed weights, and the scales and zero points of their groups.
void unpack(const GemmWeights& packed, int first_row, const Matrix& first, const Matrix& second,
            Stream stream);

enum class Loss : std::uint8_t {
  kAny,     // A scale block that does not decode exactly.
  kZeroed,  // Scale blocks too small for FP8's tables hold over 2^-10 of the sum of the scales.
};

// The first expert in which the policy has such a loss, or -1. Waits for the stream. `scratch` is
// on the device.
int find_lossy_expert(PolicyId policy, Loss loss, const Matrix& matrix, int* scratch,
                      Stream stream);

}  // namespace moefuse::cuda
