#pragma once

#include "formats/routing.h"

namespace moefuse::cuda {

struct Queue;

// One kernel, for at least one token.
void route(const RoutingJob& job, const Queue& queue);
void route(const RoutingJob& job, int device, Stream stream);

}  // namespace moefuse::cuda
