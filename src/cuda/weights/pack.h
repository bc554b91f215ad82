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

// The first expert with a scale that the policy cannot keep exactly, or -1. Waits for the stream.
// `scratch` is on the device.
int find_inexact_expert(PolicyId policy, const Matrix& matrix, int* scratch, Stream stream);

}  // namespace moefuse::cuda
