// The GPU back ends, as the layer sees them: no CUDA types.
#pragma once

#include <memory>

#include "backend/backend.h"

namespace moefuse::cuda {

// "hopper" on compute capability 9.0 unless `portable` is set, and "portable" on 8.0 and later.
std::unique_ptr<Backend> make_backend(const LayerSpec& spec, const ExpertWeights& weights,
                                      bool portable);

}  // namespace moefuse::cuda
