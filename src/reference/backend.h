// The layer's maths written plainly: slow, and the yardstick for the other back ends.
#pragma once

#include <memory>

#include "backend/backend.h"

namespace moefuse::reference {

// Runs on the CPU, in every format and with every option. It borrows all the weights and biases.
std::unique_ptr<Backend> make_backend(const LayerSpec& spec);

// The same steps, but BF16 weights are summed in FP32. For a few tokens that is faster than
// packing, which suits weights that may change between calls. backends() does not list it.
inline constexpr std::string_view kInPlace = "_in_place";
std::unique_ptr<Backend> make_in_place_backend(const LayerSpec& spec);

}  // namespace moefuse::reference
