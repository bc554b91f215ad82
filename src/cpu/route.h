#pragma once

#include "formats/routing.h"

namespace moefuse::cpu {

void route(const RoutingJob& job);

}  // namespace moefuse::cpu
