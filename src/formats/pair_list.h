// What a caller who does the last sum needs to know of each pair.
#pragma once

#include <cstdint>

#include "formats/route_table.h"

namespace moefuse {

struct PairList {
  RouteTable routes;
  int pairs = 0;
  int first_row = 0;          // Where this pass's pairs begin in the whole call's output.
  bool unit_weights = false;  // The weights were applied to the input.
  float* weights = nullptr;   // [pairs]
  std::int32_t* rows = nullptr;

  MOEFUSE_HD void write(int pair) const {
    const int token = pair / routes.slots();
    const int slot = pair % routes.slots();
    weights[pair] = unit_weights ? 1.0F : routes.weight(token, slot);
    rows[pair] = routes.local_expert(token, slot) < 0 ? -1 : first_row + pair;
  }
};

}  // namespace moefuse
