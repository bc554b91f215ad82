// One call: check everything, then run it pass by pass.
#include "layer/call.h"

#include <algorithm>
#include <limits>

#include "cuda/routing/list_pairs.h"
#include "layer/adapters.h"
#include "layer/matrices.h"
#include "layer/routing.h"

namespace moefuse {
namespace {

bool finalizes(const Call& call) {
  return !call.pair_weights.present() && !call.pair_rows.present();
}

void check_rows(std::string_view name, const TensorView& tensor, std::int64_t rows,
                std::int64_t columns) {
  if (tensor.rank > 0 && row_count(tensor) == rows && last_dimension(tensor) == columns) return;
  throw ValueError(message(name, " has shape ", shape_text(shape_of(tensor)), "; it must be [",
                           rows, ", ", columns, "]"));
}

// Returns top_k.
int check_routes(const LayerState& layer, const Call& call, int tokens) {
  const auto& [ids, weights] = call.routes;
  const Device device = layer.spec.device;
  if (call.logits.present() || call.input_ids.present() || call.router_input.present()) {
    throw ValueError(
        "routes are given together with logits or input_ids or router_input; give one kind of "
        "routing");
  }
  if (weights.present()) {
    check_tensor("routes.ids", ids, device, {DType::kInt32, DType::kInt64});
    check_tensor("routes.weights", weights, device, {DType::kFloat32, DType::kBFloat16});
    check_rows("routes.weights", weights, tokens, last_dimension(ids));
  } else {
    check_tensor("packed routes", ids, device, {DType::kInt32});
  }
  const std::int64_t top_k = last_dimension(ids);
  check_rows("routes.ids", ids, tokens, top_k);
  if (top_k < 1 || top_k > kMaxTopK) {
    throw ValueError(message("routes.ids has ", top_k,
                             " slots for each token; top_k must be from 1 to ", kMaxTopK));
  }
  check_host_range("routes.ids", ids, weights.present() ? 0 : 16, -1, layer.spec.num_experts);
  return static_cast<int>(top_k);
}

const TensorView& router_input(const Call& call) {
  return call.router_input.present() ? call.router_input : call.x.data;
}

// For a call that brings neither logits nor routes.
void check_own_logits(const LayerState& layer, const Call& call, int tokens) {
  if (layer.logits.experts == 0) {
    throw ValueError(
        "routing is missing; pass logits or Routes, or build the layer with a router that has a "
        "weight");
  }
  const bool is_given = call.router_input.present();
  if (!is_given && call.x.format != Format::kBf16) {
    throw ValueError("x is quantised, which could change its routes; pass router_input too");
  }
  const std::string_view name = is_given ? "router_input" : "x";
  check_router_input(name, router_input(call), layer.logits, layer.spec.device);
  check_rows(name, router_input(call), tokens, layer.logits.depth);
}

// Returns top_k.
int check_logits(const LayerState& layer, const Call& call, int tokens) {
  const Device device = layer.spec.device;
  if (!call.logits.present()) check_own_logits(layer, call, tokens);
  if (!layer.router) {
    throw ValueError(
        "the layer has no router, so it cannot take logits; give it one, or pass Routes");
  }
  if (call.logits.present()) {
    if (call.router_input.present()) {
      throw ValueError("logits are given together with router_input; give one kind of routing");
    }
    check_tensor("logits", call.logits, device,
                 {DType::kFloat32, DType::kBFloat16, DType::kFloat16});
    check_rows("logits", call.logits, tokens, layer.spec.num_experts);
  }
  if (layer.router->table != nullptr) {
    check_tensor("input_ids", call.input_ids, device, {DType::kInt32, DType::kInt64});
    check_count("input_ids", call.input_ids, tokens);
    check_host_range("input_ids", call.input_ids, 0, 0, layer.router->vocabulary);
  } else if (call.input_ids.present()) {
    throw ValueError("input_ids is given, but only hash routing reads it");
  }
  return layer.router->top_k;
}

void check_outputs(const LayerState& layer, const Call& call, int tokens, int slots) {
  const Device device = layer.spec.device;
  std::int64_t rows = tokens;
  if (!finalizes(call)) {
    rows *= slots;
    if (rows > std::numeric_limits<int>::max()) {
      throw ValueError(message("a call that is not finalized would have ", rows,
                               " rows; it must have fewer than 2^31"));
    }
    check_tensor("out", call.out, device, {DType::kBFloat16});
    check_tensor("pair_weights", call.pair_weights, device, {DType::kFloat32});
    check_rows("pair_weights", call.pair_weights, tokens, slots);
    check_tensor("pair_rows", call.pair_rows, device, {DType::kInt32});
    check_count("pair_rows", call.pair_rows, rows);
  } else if (call.x.format == Format::kBf16) {
    check_tensor("out", call.out, device, {call.x.data.dtype});
  } else {
    check_tensor("out", call.out, device, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  }
  check_rows("out", call.out, rows, layer.spec.hidden);
  check_aligned("out", call.out, kRowAlignment);
}

// A job for the tokens of `pass`, which start at row `first` of `input`.
LogitsJob job_for(LogitsJob job, const TensorView& input, std::int64_t first, const Pass& pass,
                  float* logits) {
  job.tokens = pass.x.rows;
  job.input = element_at(input, first * job.depth);
  job.input_dtype = input.dtype;
  job.logits = logits;
  return job;
}

// Gives the pass from token `first` the caller's routes, or the jobs that make them.
void route_pass(const LayerState& layer, const Call& call, std::int64_t first,
                const WorkspaceLayout& workspace, Pass& pass) {
  RouteTable& table = pass.routes;
  if (call.routes.ids.present() || !layer.router) {
    table.ids = element_at(call.routes.ids, first * table.top_k);
    table.id_dtype = call.routes.ids.dtype;
    table.weights = element_at(call.routes.weights, first * table.top_k);
    table.weight_dtype = call.routes.weights.dtype;
    return;
  }
  pass.routing = {.rule = *layer.router,
                  .tokens = pass.x.rows,
                  .logits = element_at(call.logits, first * layer.spec.num_experts),
                  .logit_dtype = call.logits.dtype,
                  .input_ids = element_at(call.input_ids, first),
                  .input_id_dtype = call.input_ids.dtype,
                  .ids = workspace.ids,
                  .weights = workspace.weights};
  if (!call.logits.present()) {
    pass.logits = job_for(layer.logits, router_input(call), first, pass, workspace.logits);
    pass.routing.logits = workspace.logits;
    pass.routing.logit_dtype = DType::kFloat32;
  }
  table.ids = workspace.ids;
  table.weights = workspace.weights;
}

// `rows` takes the results.
SharedPass shared_pass(const SharedState& shared, const Call& call, std::int64_t first,
                       const WorkspaceLayout& workspace, const Pass& pass, std::uint16_t* rows) {
  const bool is_gated = shared.gate().experts > 0;
  return {&shared.backend(),
          job_for(shared.gate(), call.x.data, first, pass, workspace.gate_logits),
          {rows, is_gated ? workspace.gate_logits : nullptr},
          workspace.shared_backend};
}

void write_pairs(const PairList& list, [[maybe_unused]] Device device,
                 [[maybe_unused]] Stream stream) {
#ifdef MOEFUSE_WITH_CUDA
  if (device.type == DeviceType::kCuda) return cuda::list_pairs(list, device.index, stream);
#endif
  for (int entry = 0; entry < list.tokens * list.slots(); ++entry) list.write(entry);
}

}  // namespace

Matrix checked_input(const LayerSpec& spec, const Call& call) {
  const Matrix x = activation_matrix("x", call.x, spec.act_format, spec.device);
  if (x.columns != spec.hidden) {
    throw ValueError(message("x has rows of ", x.columns, " elements; the layer's hidden size is ",
                             spec.hidden));
  }
  if (spec.device.type == DeviceType::kCpu) check_tensor_scale("x", call.x, call.stream);
  return x;
}

void check_host_range(std::string_view name, const TensorView& values, int shift,
                      std::int64_t least, std::int64_t end, std::string_view what) {
  if (values.device.type != DeviceType::kCpu) return;
  const std::int64_t count = element_count(values);
  for (std::int64_t index = 0; index < count; ++index) {
    const std::int64_t stored = values.dtype == DType::kInt64
                                    ? static_cast<const std::int64_t*>(values.data)[index]
                                    : static_cast<const std::int32_t*>(values.data)[index];
    const std::int64_t id = stored >> shift;
    if (id >= least && id < end) continue;
    throw ValueError(message(name, " holds ", id, " at element ", index, "; ", what,
                             " must be from ", least, " to ", end - 1));
  }
}

void check_workspace(const LayerState& layer, const Call& call, int tokens, int top_k) {
  const std::size_t needed = layer.planner->workspace_size(tokens, top_k, uses_adapters(call));
  if (needed == 0 && !call.workspace.present()) return;
  check_tensor("workspace", call.workspace, layer.spec.device, {DType::kUInt8});
  if (byte_count(call.workspace) >= needed) return;
  throw ValueError(message("workspace has ", byte_count(call.workspace), " bytes, but ", tokens,
                           " tokens with top_k ", top_k, " need ", needed));
}

void check_no_overlap(const Call& call) {
  struct Named {
    std::string_view name;
    const TensorView& tensor;
  };
  constexpr std::size_t kWritten = 5;  // These come first.
  const std::array<Named, 15> tensors = {{{"out", call.out},
                                          {"workspace", call.workspace},
                                          {"pair_weights", call.pair_weights},
                                          {"pair_rows", call.pair_rows},
                                          {"h_out", call.h_out},
                                          {"adapter_ids", call.adapter_ids},
                                          {"w1_delta", call.w1_delta},
                                          {"x", call.x.data},
                                          {"x.scale", call.x.scale},
                                          {"x.tensor_scale", call.x.tensor_scale},
                                          {"logits", call.logits},
                                          {"router_input", call.router_input},
                                          {"input_ids", call.input_ids},
                                          {"routes.ids", call.routes.ids},
                                          {"routes.weights", call.routes.weights}}};
  for (std::size_t one = 0; one < kWritten; ++one) {
    for (std::size_t other = one + 1; other < tensors.size(); ++other) {
      if (!tensors[one].tensor.present() || !tensors[other].tensor.present()) continue;
      check_disjoint(tensors[one].name, tensors[one].tensor, tensors[other].name,
                     tensors[other].tensor);
    }
  }
}

Passes::Passes(const LayerState& layer, const Call& call, const Matrix& x, int top_k,
               int expected_rows)
    : layer_(layer), call_(call), x_(x), full_(layer.planner->first_pass(x.rows, top_k)) {
  const Planner& planner = *layer.planner;
  full_.expected_rows = expected_rows;
  full_tactic_ = planner.plan_pass(full_).tactic;
  PassShape last = full_;
  last.tokens = x.rows % full_.tokens;
  if (last.tokens > 0) last_tactic_ = planner.plan_pass(last).tactic;
  workspace_ = planner.lay_out(call.workspace.data, full_);
}

Pass Passes::at(std::int64_t first, std::int64_t first_row, bool finalize) const {
  const int tokens = std::min(full_.tokens, x_.rows - static_cast<int>(first));
  Pass pass{.x = token_slice(x_, static_cast<int>(first), tokens),
            .routes = layer_.placement,
            .tactic = tokens == full_.tokens ? full_tactic_ : last_tactic_,
            .out = element_at(call_.out, first_row * x_.columns),
            .out_dtype = call_.out.dtype,
            .finalize = finalize,
            .workspace = workspace_.backend,
            .stream = call_.stream};
  pass.routes.top_k = full_.top_k;
  return pass;
}

void MoE::run(const Call& call) const {
  const LayerState& layer = *state_;
  const LayerSpec& spec = layer.spec;

  const Matrix x = checked_input(spec, call);
  const int tokens = x.rows;
  const bool is_routed = call.routes.ids.present() || call.routes.weights.present();
  const int top_k =
      is_routed ? check_routes(layer, call, tokens) : check_logits(layer, call, tokens);
  const int slots = top_k + spec.shared_experts;
  const SharedState* shared = layer.shared && !call.routed_only ? &*layer.shared : nullptr;
  if (shared != nullptr) shared->check_input(call.x);
  const int all_slots = slots + (shared == nullptr ? 0 : 1);
  check_outputs(layer, call, tokens, all_slots);
  if (uses_adapters(call)) check_adapter_call(layer, call, tokens, slots);
  check_workspace(layer, call, tokens, top_k);
  check_no_overlap(call);
  if (layer.expert_map != nullptr) {
    check_host_range("expert_map", expert_map().bytes, 0, -1, spec.routed_experts);
  }
  if (tokens == 0) return;

  const Passes passes(layer, call, x, top_k);
  const WorkspaceLayout& workspace = passes.workspace();
  const bool finalize = finalizes(call);

  for (std::int64_t first = 0; first < tokens; first += passes.stride()) {
    const std::int64_t first_row = finalize ? first : first * slots;
    // The shared expert's rows follow those of all the pairs.
    const std::int64_t first_shared_row = std::int64_t{tokens} * slots + first;
    Pass pass = passes.at(first, first_row, finalize);
    route_pass(layer, call, first, workspace, pass);
    if (shared != nullptr) {
      pass.shared = shared_pass(
          *shared, call, first, workspace, pass,
          finalize ? workspace.shared_rows
                   : element_at<std::uint16_t>(call.out, first_shared_row * spec.hidden));
    }
    if (uses_adapters(call)) pass.adapters = adapter_job(layer, call, first, slots);
    layer.backend.run(pass);
    if (finalize) continue;
    write_pairs({.routes = pass.routes,
                 .shared = pass.shared.results,
                 .tokens = pass.x.rows,
                 .first_row = static_cast<int>(first_row),
                 .first_shared_row = static_cast<int>(first_shared_row),
                 .unit_weights = spec.weight_on_input,
                 .weights = element_at<float>(call.pair_weights, first * all_slots),
                 .rows = element_at<std::int32_t>(call.pair_rows, first * all_slots)},
                spec.device, call.stream);
  }
}

}  // namespace moefuse
