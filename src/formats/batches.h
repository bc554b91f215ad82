// The tokens of a batched pass, which come grouped by expert.
#pragma once

#include <cstdint>

#include "formats/host_device.h"

namespace moefuse {

// Expert e has rows [e * capacity, (e + 1) * capacity) of the call, of which the first counts[e]
// are in use. The pass has `tokens` rows, from `first`.
struct Batches {
  const std::int32_t* counts = nullptr;  // Null: the pass is not batched.
  int capacity = 0;
  int expected_rows = 0;
  int first = 0;
  int tokens = 0;
  std::int32_t* routes = nullptr;  // [tokens], packed. The back end fills them before all else.

  struct Range {
    int begin;
    int end;
  };

  // The expert's rows that are in use, as tokens of the pass.
  [[nodiscard]] MOEFUSE_HD Range rows_of(int expert) const {
    const int begin = expert * capacity - first;
    return {within(begin, tokens), within(begin + within(counts[expert], capacity), tokens)};
  }

  // Writes the token's route, with a weight of 1. Returns its expert, or -1 if its row is idle.
  MOEFUSE_HD int route(int token) const {
    constexpr int kOneInBf16 = 0x3F80;
    const int expert = (first + token) / capacity;
    const bool is_used = token < rows_of(expert).end;
    routes[token] = is_used ? expert << 16 | kOneInBf16 : -1;
    return is_used ? expert : -1;
  }

 private:
  MOEFUSE_HD static int within(int value, int most) {
    return value < 0 ? 0 : value < most ? value : most;
  }
};

}  // namespace moefuse
