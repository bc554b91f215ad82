#pragma once

#include <string_view>

#include "binding/convert.h"
#include "moefuse/quantized.h"

namespace moefuse::binding {

// Views what _quantized.to_native() returns: a tensor of values, or the list
// [format, data, scale, tensor_scale, zero_point, row offset, column offset].
QuantizedView to_quantized(ffi::AnyView tensor, std::string_view name);

// [dtype, size, size, ...], or None for an absent tensor.
ffi::Any from_layout(const TensorView& tensor);

}  // namespace moefuse::binding
