#pragma once

#include "formats/quantizers.h"

namespace moefuse::cpu {

void quantize(const QuantizeJob& job);

// Writes every value of a non-empty `matrix` to `out`, which is FP32 or BF16.
void dequantize(const Matrix& matrix, void* out, DType dtype);

}  // namespace moefuse::cpu
