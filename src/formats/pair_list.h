// What a caller who does the last sum needs to know of each slot.
#pragma once

#include <cstdint>

#include "formats/route_table.h"
#include "formats/shared_rows.h"

namespace moefuse {

// A SharedExpert takes one more slot, after all that the routes have.
struct PairList {
  RouteTable routes;
  SharedRows shared;
  int tokens = 0;
  int first_row = 0;  // Where this pass's pairs begin in the whole call's output.
  int first_shared_row = 0;
  bool unit_weights = false;  // The weights were applied to the input.
  float* weights = nullptr;   // [tokens, slots()]
  std::int32_t* rows = nullptr;

  [[nodiscard]] MOEFUSE_HD int slots() const {
    return routes.slots() + (shared.rows == nullptr ? 0 : 1);
  }

  MOEFUSE_HD void write(int entry) const {
    const int token = entry / slots();
    const int slot = entry % slots();
    if (slot == routes.slots()) {
      weights[entry] = shared.weight(token);
      rows[entry] = first_shared_row + token;
      return;
    }
    weights[entry] = unit_weights ? 1.0F : routes.weight(token, slot);
    rows[entry] =
        routes.local_expert(token, slot) < 0 ? -1 : first_row + token * routes.slots() + slot;
  }
};

}  // namespace moefuse
