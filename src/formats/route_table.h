// The routes of one pass as a back end reads them, on the host or the device.
#pragma once

#include <cstdint>

#include "formats/scalars.h"

namespace moefuse {

// A token has top_k routed slots and then one for each shared expert. A pair is a slot of a token,
// numbered token * slots() + slot.
struct RouteTable {
  const void* ids = nullptr;  // [tokens, top_k]
  DType id_dtype = DType::kInt32;
  const void* weights = nullptr;  // [tokens, top_k]. Null: `ids` holds the packed form.
  DType weight_dtype = DType::kFloat32;
  int top_k = 0;

  int num_experts = 0;     // Routed experts over all ranks.
  int routed_experts = 0;  // Routed experts held here. The shared ones are stored after them.
  int shared_experts = 0;
  int expert_offset = 0;
  const std::int32_t* expert_map = nullptr;  // [num_experts] on the layer's device, or null.

  [[nodiscard]] MOEFUSE_HD int slots() const { return top_k + shared_experts; }

  // Which of the stored experts serves the slot: -1 if it is empty, out of range or another rank's.
  [[nodiscard]] MOEFUSE_HD int local_expert(std::int64_t token, int slot) const {
    if (slot >= top_k) return routed_experts + slot - top_k;
    return local_of(stored_id(token * top_k + slot));
  }

  [[nodiscard]] bool has_local_expert(std::int64_t token) const {
    for (int slot = 0; slot < slots(); ++slot) {
      if (local_expert(token, slot) >= 0) return true;
    }
    return false;
  }

  // local_expert() for a routed slot in two steps, so that a kernel can have several loads in
  // flight.
  [[nodiscard]] MOEFUSE_HD std::int64_t stored_id(std::int64_t index) const {
    return id_dtype == DType::kInt64 ? static_cast<const std::int64_t*>(ids)[index]
                                     : static_cast<const std::int32_t*>(ids)[index];
  }

  [[nodiscard]] MOEFUSE_HD int local_of(std::int64_t id) const {
    if (weights == nullptr) id >>= 16;
    if (id < 0 || id >= num_experts) return -1;
    const int local = expert_map != nullptr ? expert_map[id] : static_cast<int>(id) - expert_offset;
    return local >= 0 && local < routed_experts ? local : -1;
  }

  [[nodiscard]] MOEFUSE_HD float weight(std::int64_t token, int slot) const {
    if (slot >= top_k) return 1.0F;
    const std::int64_t index = token * top_k + slot;
    if (weights == nullptr) {
      return decode_bf16(static_cast<const std::uint32_t*>(ids)[index] & 0xFFFFU);
    }
    return weight_dtype == DType::kBFloat16
               ? decode_bf16(static_cast<const std::uint16_t*>(weights)[index])
               : static_cast<const float*>(weights)[index];
  }
};

}  // namespace moefuse
