// Routing in two steps, so that a layer validates its router once and routes slice by slice.
#pragma once

#include "formats/routing.h"
#include "moefuse/router.h"

namespace moefuse {

// Validates `router` for logits of `num_experts` columns. The rule points at the router's tensors.
RoutingRule routing_rule(const Router& router, int num_experts, Device device);

// Checks nothing and allocates nothing. On a GPU it enqueues one kernel, or none without tokens.
void run_routing(const RoutingJob& job, Device device, Stream stream);

}  // namespace moefuse
