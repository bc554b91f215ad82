#pragma once

#include "formats/quantizers.h"

namespace moefuse::cuda {

void quantize(const QuantizeJob& job, int device, Stream stream);

// Writes every value of a non-empty `matrix` to `out`, which is FP32 or BF16.
void dequantize(const Matrix& matrix, void* out, DType dtype, int device, Stream stream);

}  // namespace moefuse::cuda
