// What a pass's adapters add to one local pair, on the host. formats/adapters.h has the maths.
#pragma once

#include <span>

#include "backend/backend.h"

namespace moefuse {

// Fills `terms` [N] with all that is added to W1 x + bias, in the order of w1_rows(). `x` is the
// token's, rounded to BF16, and is read only if the token has an adapter.
void w1_terms(const LayerSpec& spec, const Pass& pass, int pair, std::span<const float> x,
              std::span<float> terms);

// Fills `terms` [H] with what is added to W2 h + bias, and hands `h` to the job if it asks. `h` is
// rounded to BF16.
void w2_terms(const LayerSpec& spec, const Pass& pass, int pair, std::span<const float> h,
              std::span<float> terms);

struct W1Rows {
  int gate;  // Without gating, the only row.
  int up;
};

// The rows of W1 that make one column of h.
inline W1Rows w1_rows(GateUp order, int intermediate, int column) {
  if (order == GateUp::kInterleaved) return {2 * column, 2 * column + 1};
  if (order == GateUp::kUpFirst) return {intermediate + column, column};
  return {column, intermediate + column};
}

}  // namespace moefuse
