// The layer's maths written plainly: slow, and the yardstick for the other back ends.
#pragma once

#include <memory>

#include "backend/backend.h"

namespace moefuse::reference {

// Runs on the CPU, in every format and with every option. It borrows all the weights and biases.
std::unique_ptr<Backend> make_backend(const LayerSpec& spec);

}  // namespace moefuse::reference
