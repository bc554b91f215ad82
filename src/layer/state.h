// What a built layer holds.
#pragma once

#include <memory>
#include <optional>

#include "backend/backend.h"
#include "formats/routing.h"
#include "layer/expert_rows.h"
#include "layer/planner.h"
#include "layer/shared_expert.h"
#include "moefuse/layer.h"

namespace moefuse {

// What calls and the tuner read.
struct LayerState {
  LayerState(const Weights& weights, const LayerOptions& options, Stream stream);

  ExpertRows experts;
  const LayerSpec& spec = experts.spec();
  const Backend& backend = experts.backend();
  LayerInfo info;
  std::optional<RoutingRule> router;
  LogitsJob logits;  // Without its tokens. Empty unless the router has a weight.
  std::optional<SharedState> shared;
  RouteTable placement;  // The fields that do not depend on a call.
  std::shared_ptr<std::int32_t> expert_map;
  std::unique_ptr<Planner> planner;

  [[nodiscard]] int top_k_or_default(std::optional<int> top_k) const {
    return top_k.value_or(router ? router->top_k : kMaxTopK);
  }
};

struct MoE::State : LayerState {
  using LayerState::LayerState;
};

}  // namespace moefuse
