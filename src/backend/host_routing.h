// What the host's back ends do before the routed experts.
#pragma once

#include "backend/backend.h"

namespace moefuse {

// A token's logits depend on neither the processor, the threads nor the rest of the batch.
void compute_logits(const LogitsJob& job);

void choose_routes(const RoutingJob& job);

// The pass's logits, its routing and its shared expert, as far as it has them. Each step keeps all
// the threads busy, so they take turns.
void run_preludes(const Pass& pass);

}  // namespace moefuse
