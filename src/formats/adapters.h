// LoRA adapters in one pass. For a pair whose token names adapter s, and whose expert is e:
//
//   z = W1 x + bias + delta + B1[s, e] * bf16(A1[s, e] * bf16(x))
//   h = bf16(activation(z))
//   y = W2 h + bias + B2[s, e] * bf16(A2[s, e] * h)
//
// The adapters see x and h before they are quantised. A GPU rounds W1 x + bias and W2 h + bias to
// BF16 before it adds to them.
#pragma once

#include <cstdint>

#include "formats/host_device.h"
#include "moefuse/options.h"

namespace moefuse {

// The adapters of one matrix [N, K], in BF16 and aligned to 16, with their scales folded in.
struct LowRank {
  const std::uint16_t* a = nullptr;  // [adapters, stored experts, rank, K]
  const std::uint16_t* b = nullptr;  // [adapters, stored experts, N, rank]
  int rank = 0;                      // A multiple of 16, up to 128. 0: the matrix has none.
};

struct AdapterJob {
  int adapters = 0;
  LowRank w1;
  LowRank w2;
  GateUp gate_up = GateUp::kGateFirst;   // The order of B1's rows, and of delta's columns.
  const std::int32_t* ids = nullptr;     // [tokens]. With them, x is not quantised.
  const std::uint16_t* delta = nullptr;  // BF16 [pairs, N], optional.
  std::uint16_t* h = nullptr;            // BF16 [pairs, I], optional: takes the local pairs' rows.

  [[nodiscard]] MOEFUSE_HD bool present() const {
    return ids != nullptr || delta != nullptr || h != nullptr;
  }

  // The token's adapter, or -1.
  [[nodiscard]] MOEFUSE_HD int of(int token) const {
    if (ids == nullptr) return -1;
    const int id = ids[token];
    return id >= 0 && id < adapters ? id : -1;
  }
};

}  // namespace moefuse
