#pragma once

#include "formats/routing.h"

namespace moefuse::cuda {

// One kernel, for at least one token.
void route(const RoutingJob& job, int device, Stream stream);

}  // namespace moefuse::cuda
