// Routing in two steps, so that a layer validates its router once and routes slice by slice.
#pragma once

#include "formats/logits.h"
#include "formats/routing.h"
#include "moefuse/router.h"

namespace moefuse {

inline constexpr std::string_view kWeightName = "the router's weight";

// Validates `router` for logits of `num_experts` columns. The rule points at the router's tensors.
RoutingRule routing_rule(const Router& router, int num_experts, Device device);

// Validates a weight and its optional bias into a job without tokens. Empty without a weight.
LogitsJob logits_job(std::string_view name, const TensorView& weight, const TensorView& bias,
                     Device device);

// Validates the rows that a job's weight multiplies.
void check_router_input(std::string_view name, const TensorView& input, const LogitsJob& job,
                        Device device);

}  // namespace moefuse
