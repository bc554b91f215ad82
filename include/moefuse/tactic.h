// The choices that change a call's speed and leave its meaning alone.
#pragma once

#include <cstdint>

namespace moefuse {

enum class Kernel : std::uint8_t {
  kHost,   // The CPU back ends.
  kMma,    // mma.sync: every GPU, and Hopper when experts have few rows.
  kWgmma,  // Hopper's warpgroup MMA.
  kGemv,   // Hopper, for one token.
};

struct Tactic {
  Kernel kernel = Kernel::kHost;
  int tile_tokens = 0;  // Most rows of one expert that form a tile or task.
  int gemm1_split = 1;  // Warps that share one dot product.
  int gemm2_split = 1;

  bool operator==(const Tactic&) const = default;
};

}  // namespace moefuse
