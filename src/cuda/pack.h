// Fills a GEMM's packed weights and tables from the caller's tensors, with no scratch memory.
#pragma once

#include "cuda/gemm.h"
#include "formats/matrix.h"

namespace moefuse::cuda {

// Without gating, `second` is `first` again.
void pack(const GemmWeights& target, const Projection& first, const Projection& second,
          Stream stream);

// The first expert whose MXFP4 scales pack() could not keep exactly, or -1. Waits for the stream.
// `scratch` is on the device.
int find_unpackable_expert(const Matrix& mxfp4, int* scratch, Stream stream);

}  // namespace moefuse::cuda
