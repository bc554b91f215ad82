// Building a layer, and asking it questions. Calls are in call.cpp, and tuning in tuner.cpp.
#include "moefuse/layer.h"

#include <algorithm>

#include "backend/adaptive.h"
#include "backend/memory.h"
#include "layer/checks.h"
#include "layer/routing.h"
#include "layer/state.h"

namespace moefuse {
namespace {

ExpertRows& shared_rows(LayerState& state) {
  if (!state.shared) throw ValueError("the layer has no SharedExpert");
  return state.shared->rows();
}

}  // namespace

LayerState::LayerState(const Weights& weights, const LayerOptions& options, Stream stream)
    : experts(weights, options, stream) {
  if (const std::optional<Router>& given = options.router) {
    router = routing_rule(*given, spec.num_experts, spec.device);
    logits = logits_job(kWeightName, given->weight, given->logit_bias, spec.device);
    logits.batch_invariant = spec.batch_invariant;
  }
  if (options.shared) shared.emplace(*options.shared, options, experts, stream);
  if (!options.expert_map.empty()) {
    expert_map = upload(options.expert_map, spec.allocate, spec.device, stream);
  }
  placement = {.num_experts = spec.num_experts,
               .routed_experts = spec.routed_experts,
               .shared_experts = spec.shared_experts,
               .expert_offset = options.expert_offset,
               .expert_map = expert_map.get()};
  planner = std::make_unique<Planner>(
      backend, options, Extras{logits.experts, spec.hidden, shared ? &shared->backend() : nullptr});
  info = {.device = spec.device,
          .backend = std::string(backend.name()),
          .hidden = spec.hidden,
          .intermediate = spec.intermediate,
          .num_experts = spec.num_experts,
          .local_experts = spec.routed_experts,
          .shared_experts = spec.shared_experts,
          .w1_format = weights.w1.format,
          .w2_format = weights.w2.format,
          .act_format = spec.act_format,
          .has_shared_expert = shared.has_value(),
          .resident_experts = spec.resident_experts};
}

MoE::MoE(const Weights& weights, const LayerOptions& options, Stream stream) {
  require_device(weights.w1.data.device);
  refuse_during_capture("building a layer", weights.w1.data.device, stream);
  state_ = std::make_unique<State>(weights, options, stream);
}

MoE::MoE(MoE&&) noexcept = default;
MoE& MoE::operator=(MoE&&) noexcept = default;
MoE::~MoE() = default;

const LayerInfo& MoE::info() const { return state_->info; }

bool MoE::borrows_weights(int gemm) const {
  if (gemm != 1 && gemm != 2) throw ValueError(message("gemm is ", gemm, "; it must be 1 or 2"));
  return state_->backend.borrows_weights(gemm) && state_->experts.cache() == nullptr;
}

bool MoE::borrows_shared_weights() const {
  const std::optional<SharedState>& shared = state_->shared;
  return shared && (shared->backend().borrows_weights(1) || shared->backend().borrows_weights(2));
}

void MoE::load_weights(const Weights& weights, Stream stream) {
  refuse_during_capture("load_weights", state_->spec.device, stream);
  state_->experts.load(weights, stream);
}

std::vector<ExpertTensor> MoE::expert_tensors() const { return state_->experts.tensors(); }

ExpertTensor MoE::expert_map() const {
  const State& state = *state_;
  if (state.expert_map == nullptr) return {};
  return {"expert_map",
          {state.expert_map.get(), DType::kInt32, state.spec.device, 1, {state.spec.num_experts}},
          state.expert_map};
}

CacheStats MoE::cache_stats(Stream stream) const {
  const RowCache* cache = state_->experts.cache();
  if (cache == nullptr) throw ValueError("the layer has no cache; build it with resident_experts");
  refuse_during_capture("cache_stats", state_->spec.device, stream);
  return cache->stats(stream);
}

void MoE::bind(std::span<const ExpertTensor> tensors) { state_->experts.bind(tensors); }

Weights MoE::expert_layout(int experts) const {
  if (experts < 1) throw ValueError(message("experts is ", experts, "; it must be positive"));
  return state_->experts.layout(experts);
}

void MoE::pack_experts(int first_row, const Weights& weights,
                       const std::optional<Activation>& activation, Stream stream) {
  refuse_during_capture("packing an expert", state_->spec.device, stream);
  state_->experts.pack(first_row, weights, activation, stream);
}

void MoE::unpack_experts(int first_row, const Weights& out, Stream stream) const {
  refuse_during_capture("unpacking an expert", state_->spec.device, stream);
  state_->experts.unpack(first_row, out, stream);
}

Weights MoE::shared_layout() const { return shared_rows(*state_).layout(1); }

void MoE::load_shared(const Weights& weights, Stream stream) {
  refuse_during_capture("load_shared", state_->spec.device, stream);
  shared_rows(*state_).load(weights, stream);
}

void MoE::unpack_shared(const Weights& out, Stream stream) const {
  refuse_during_capture("unpacking an expert", state_->spec.device, stream);
  shared_rows(*state_).unpack(0, out, stream);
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
    plan.passes.back().act_format = act_format_of(state_->spec, shape);
  }
  return plan;
}

std::vector<Tactic> MoE::tactics(std::int64_t tokens, std::optional<int> top_k) const {
  const PassShape shape = state_->planner->first_pass(tokens, state_->top_k_or_default(top_k));
  return tokens == 0 ? std::vector<Tactic>{} : state_->backend.tactics(shape);
}

void MoE::force_tactic(std::optional<Tactic> tactic) { state_->planner->force(tactic); }

}  // namespace moefuse
