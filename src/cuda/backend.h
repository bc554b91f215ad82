// The GPU back ends, as the layer sees them: no CUDA types.
#pragma once

#include <memory>

#include "backend/backend.h"

namespace moefuse::cuda {

// "hopper" where that code runs unless `portable` is set, and "portable" on 8.0 and later.
std::unique_ptr<Backend> make_backend(const LayerSpec& spec, const ExpertWeights& weights,
                                      bool portable);

// For a layer with LayerSpec::resident_experts, whose tensors have rows of these sizes.
std::unique_ptr<RowCache> make_cache(const LayerSpec& spec, std::span<const std::size_t> row_bytes,
                                     Stream stream);

}  // namespace moefuse::cuda
