// What the layer's parts of the binding share.
#pragma once

#include <vector>

#include "binding/convert.h"
#include "moefuse/layer.h"

namespace moefuse::binding {

inline MoE& layer_of(Handle handle) { return *from_handle<MoE>(handle); }

// Calls that do no work on a tensor of their own take an `anchor`, which is any tensor on the
// layer's device, so that tvm-ffi passes that device's current stream, and torch's allocator.
Stream stream_of(ffi::AnyView anchor);

Activation to_activation(const Record& record);
Weights to_weights(const Record& record);
std::vector<ExpertTensor> to_expert_tensors(const Record& tensors);

}  // namespace moefuse::binding
