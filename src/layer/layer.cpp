// Building a layer, and asking it questions. Calls are in call.cpp, and tuning in tuner.cpp.
#include "moefuse/layer.h"

#include <algorithm>

#include "backend/memory.h"
#include "layer/checks.h"
#include "layer/routing.h"
#include "layer/spec.h"
#include "layer/state.h"
#include "layer/support.h"

namespace moefuse {

MoE::MoE(const Weights& weights, const LayerOptions& options, Stream stream)
    : state_(std::make_unique<State>()) {
  State& state = *state_;
  const Device device = weights.w1.data.device;
  require_device(device);
  refuse_during_capture("building a layer", device, stream);
  const std::string backend = choose_backend(options.backend, device);
  const ActFormat act_format = resolve_act_format(options.act_format, weights, device);
  const ExpertWeights experts =
      expert_weights(weights, options.activation.kind, options.gate_up, act_format, stream);
  state.spec = layer_spec(options, experts, act_format, device);
  const LayerSpec& spec = state.spec;
  if (options.router) state.router = routing_rule(*options.router, spec.num_experts, device);
  if (!options.expert_map.empty()) {
    state.expert_map = upload(options.expert_map, spec.allocate, device, stream);
  }
  state.gate_up = options.gate_up;
  state.built = weights;
  state.placement = {.num_experts = spec.num_experts,
                     .routed_experts = spec.routed_experts,
                     .shared_experts = spec.shared_experts,
                     .expert_offset = options.expert_offset,
                     .expert_map = state.expert_map.get()};
  state.backend = make_backend(backend, spec, experts, stream);
  synchronize(device, stream);
  state.planner = std::make_unique<Planner>(*state.backend, options);
  state.info = {.device = device,
                .backend = std::string(state.backend->name()),
                .hidden = spec.hidden,
                .intermediate = spec.intermediate,
                .num_experts = spec.num_experts,
                .local_experts = spec.routed_experts,
                .shared_experts = spec.shared_experts,
                .w1_format = weights.w1.format,
                .w2_format = weights.w2.format,
                .act_format = act_format};
}

MoE::MoE(MoE&&) noexcept = default;
MoE& MoE::operator=(MoE&&) noexcept = default;
MoE::~MoE() = default;

const LayerInfo& MoE::info() const { return state_->info; }

bool MoE::borrows_weights(int gemm) const {
  if (gemm != 1 && gemm != 2) throw ValueError(message("gemm is ", gemm, "; it must be 1 or 2"));
  return state_->backend->borrows_weights(gemm);
}

void MoE::load_weights(const Weights& weights, Stream stream) {
  State& state = *state_;
  const LayerSpec& spec = state.spec;
  refuse_during_capture("load_weights", spec.device, stream);
  Weights fresh = weights;
  if (!fresh.x_scale) fresh.x_scale = state.built.x_scale;
  if (!fresh.h_scale) fresh.h_scale = state.built.h_scale;
  const auto validated = [&](const Weights& candidate) {
    return expert_weights(candidate, spec.activation, state.gate_up, spec.act_format, stream);
  };

  // Nothing is overwritten until everything has passed.
  check_same_layout(fresh, state.built);
  state.backend->check_weights(validated(fresh), stream);
  const Weights merged = overwrite_borrowed(fresh, state.built, *state.backend, stream);
  state.backend->reload(validated(merged), stream);
  synchronize(spec.device, stream);
  state.built = merged;
}

std::size_t MoE::workspace_size(std::int64_t max_tokens, std::optional<int> top_k) const {
  return state_->planner->workspace_size(max_tokens, state_->top_k_or_default(top_k));
}

Plan MoE::plan(std::int64_t tokens, std::optional<int> top_k) const {
  const Planner& planner = *state_->planner;
  PassShape shape = planner.first_pass(tokens, state_->top_k_or_default(top_k));
  constexpr std::int64_t kMaxPasses = 1 << 16;
  if (tokens > kMaxPasses * shape.tokens) {
    throw ValueError(message("tokens is ", tokens, ", in passes of ", shape.tokens,
                             "; the limit for a plan is ", kMaxPasses, " passes"));
  }
  Plan plan{.top_k = shape.top_k,
            .chunk_size = shape.chunk_size,
            .workspace_bytes = planner.workspace_size(tokens, shape.top_k)};
  for (int first = 0; first < tokens; first += shape.tokens) {
    shape.tokens = std::min(shape.tokens, static_cast<int>(tokens) - first);
    plan.passes.push_back(planner.plan_pass(shape));
    plan.passes.back().first_token = first;
  }
  return plan;
}

std::vector<Tactic> MoE::tactics(std::int64_t tokens, std::optional<int> top_k) const {
  const PassShape shape = state_->planner->first_pass(tokens, state_->top_k_or_default(top_k));
  return tokens == 0 ? std::vector<Tactic>{} : state_->backend->tactics(shape);
}

void MoE::force_tactic(std::optional<Tactic> tactic) { state_->planner->force(tactic); }

}  // namespace moefuse
