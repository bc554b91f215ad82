// The shared expert's results, as the last sum takes them.
#pragma once

#include <cstdint>

#include "formats/activation.h"

namespace moefuse {

struct SharedRows {
  std::uint16_t* rows = nullptr;       // BF16 [tokens, hidden]. Null: there is no shared expert.
  const float* gate_logits = nullptr;  // [tokens], or null for a weight of 1.

  [[nodiscard]] MOEFUSE_HD float weight(std::int64_t token) const {
    return gate_logits == nullptr ? 1.0F : sigmoid(gate_logits[token]);
  }
};

}  // namespace moefuse
