#pragma once

#include "formats/routing.h"

namespace moefuse::cuda {

struct Queue;

// For a warp whose lanes hold `held` experts each. Four spare words after every 32 keep eight teams
// of four lanes on different banks.
constexpr int route_scratch_bytes(int held) { return held * (32 + 4) * 4; }

// One kernel, for at least one token.
void route(const RoutingJob& job, const Queue& queue);
void route(const RoutingJob& job, int device, Stream stream);

}  // namespace moefuse::cuda
