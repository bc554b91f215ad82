// Checks a layer's LoRA adapters and a call's use of them, and describes both to the back end.
#pragma once

#include <cstdint>

#include "layer/state.h"

namespace moefuse {

inline bool uses_adapters(const Call& call) {
  return call.adapter_ids.present() || call.w1_delta.present() || call.h_out.present();
}

// For a call that uses_adapters(). `slots` is without the SharedExpert's.
void check_adapter_call(const LayerState& layer, const Call& call, int tokens, int slots);

// That call's job for the pass from token `first`.
AdapterJob adapter_job(const LayerState& layer, const Call& call, std::int64_t first, int slots);

}  // namespace moefuse
