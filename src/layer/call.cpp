// One call: check everything, then run it pass by pass.
#include <algorithm>
#include <limits>

#include "cuda/routing/list_pairs.h"
#include "layer/checks.h"
#include "layer/matrices.h"
#include "layer/routing.h"
#include "layer/state.h"

namespace moefuse {
namespace {

constexpr std::size_t kRowAlignment = 16;

bool finalizes(const Call& call) {
  return !call.pair_weights.present() && !call.pair_rows.present();
}

void check_rows(std::string_view name, const TensorView& tensor, std::int64_t rows,
                std::int64_t columns) {
  if (tensor.rank > 0 && row_count(tensor) == rows && last_dimension(tensor) == columns) return;
  throw ValueError(message(name, " has shape ", shape_text(shape_of(tensor)), "; it must be [",
                           rows, ", ", columns, "]"));
}

void check_count(std::string_view name, const TensorView& tensor, std::int64_t count) {
  if (element_count(tensor) == count) return;
  throw ValueError(
      message(name, " has ", element_count(tensor), " elements; it must have ", count));
}

// On a GPU the host cannot see the values, and the kernels skip those out of range.
void check_host_range(std::string_view name, const TensorView& ids, int shift, std::int64_t least,
                      std::int64_t end) {
  if (ids.device.type != DeviceType::kCpu) return;
  const std::int64_t count = element_count(ids);
  for (std::int64_t index = 0; index < count; ++index) {
    const std::int64_t stored = ids.dtype == DType::kInt64
                                    ? static_cast<const std::int64_t*>(ids.data)[index]
                                    : static_cast<const std::int32_t*>(ids.data)[index];
    const std::int64_t id = stored >> shift;
    if (id >= least && id < end) continue;
    throw ValueError(message(name, " holds ", id, " at element ", index, "; ids must be from ",
                             least, " to ", end - 1));
  }
}

// Returns top_k.
int check_routes(const LayerState& layer, const Call& call, int tokens) {
  const auto& [ids, weights] = call.routes;
  const Device device = layer.spec.device;
  if (call.logits.present() || call.input_ids.present()) {
    throw ValueError(
        "routes are given together with logits or input_ids; give one kind of routing");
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

// Returns top_k.
int check_logits(const LayerState& layer, const Call& call, int tokens) {
  if (!layer.router) {
    throw ValueError(
        "the layer has no router, so it cannot take logits; give it one, or pass Routes");
  }
  const Device device = layer.spec.device;
  check_tensor("logits", call.logits, device, {DType::kFloat32, DType::kBFloat16, DType::kFloat16});
  check_rows("logits", call.logits, tokens, layer.spec.num_experts);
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

void check_workspace(const LayerState& layer, const Call& call, int tokens, int top_k) {
  const std::size_t needed = layer.planner->workspace_size(tokens, top_k);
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
  constexpr std::size_t kWritten = 4;  // These come first.
  const std::array<Named, 11> tensors = {{{"out", call.out},
                                          {"workspace", call.workspace},
                                          {"pair_weights", call.pair_weights},
                                          {"pair_rows", call.pair_rows},
                                          {"x", call.x.data},
                                          {"x.scale", call.x.scale},
                                          {"x.tensor_scale", call.x.tensor_scale},
                                          {"logits", call.logits},
                                          {"input_ids", call.input_ids},
                                          {"routes.ids", call.routes.ids},
                                          {"routes.weights", call.routes.weights}}};
  for (std::size_t one = 0; one < kWritten; ++one) {
    for (std::size_t other = one + 1; other < tensors.size(); ++other) {
      check_disjoint(tensors[one].name, tensors[one].tensor, tensors[other].name,
                     tensors[other].tensor);
    }
  }
}

// The address of element `index`, or null for an absent tensor.
template <typename T = void>
T* element_at(const TensorView& tensor, std::int64_t index) {
  if (!tensor.present()) return nullptr;
  return reinterpret_cast<T*>(static_cast<std::byte*>(tensor.data) + index * size_of(tensor.dtype));
}

// The caller's routes for tokens [first, first + shape.tokens), or the router's.
RouteTable route_pass(const LayerState& layer, const Call& call, std::int64_t first,
                      const PassShape& shape, const WorkspaceLayout& workspace) {
  RouteTable table = layer.placement;
  table.top_k = shape.top_k;
  if (call.routes.ids.present() || !layer.router) {
    table.ids = element_at(call.routes.ids, first * shape.top_k);
    table.id_dtype = call.routes.ids.dtype;
    table.weights = element_at(call.routes.weights, first * shape.top_k);
    table.weight_dtype = call.routes.weights.dtype;
    return table;
  }
  run_routing({.rule = *layer.router,
               .tokens = shape.tokens,
               .logits = element_at(call.logits, first * layer.spec.num_experts),
               .logit_dtype = call.logits.dtype,
               .input_ids = element_at(call.input_ids, first),
               .input_id_dtype = call.input_ids.dtype,
               .ids = workspace.ids,
               .weights = workspace.weights},
              layer.spec.device, call.stream);
  table.ids = workspace.ids;
  table.weights = workspace.weights;
  return table;
}

void write_pairs(const PairList& list, [[maybe_unused]] Device device,
                 [[maybe_unused]] Stream stream) {
#ifdef MOEFUSE_WITH_CUDA
  if (device.type == DeviceType::kCuda) return cuda::list_pairs(list, device.index, stream);
#endif
  for (int pair = 0; pair < list.pairs; ++pair) list.write(pair);
}

}  // namespace

void MoE::run(const Call& call) const {
  const LayerState& layer = *state_;
  const LayerSpec& spec = layer.spec;
  const Planner& planner = *layer.planner;

  const Matrix x = activation_matrix("x", call.x, spec.act_format, spec.device);
  if (x.columns != spec.hidden) {
    throw ValueError(message("x has rows of ", x.columns, " elements; the layer's hidden size is ",
                             spec.hidden));
  }
  if (spec.device.type == DeviceType::kCpu) check_tensor_scale("x", call.x, call.stream);
  const int tokens = x.rows;
  const bool is_routed = call.routes.ids.present() || call.routes.weights.present();
  const int top_k =
      is_routed ? check_routes(layer, call, tokens) : check_logits(layer, call, tokens);
  const int slots = top_k + spec.shared_experts;
  check_outputs(layer, call, tokens, slots);
  check_workspace(layer, call, tokens, top_k);
  check_no_overlap(call);
  if (layer.expert_map != nullptr) {
    check_host_range("expert_map", expert_map().bytes, 0, -1, spec.routed_experts);
  }
  if (tokens == 0) return;

  // Both tactics are settled before any work starts, since a forced one may be refused.
  const PassShape full = planner.first_pass(tokens, top_k);
  const PassShape rest{tokens % full.tokens, top_k, full.chunk_size};
  const Tactic full_tactic = planner.plan_pass(full).tactic;
  const Tactic rest_tactic = rest.tokens > 0 ? planner.plan_pass(rest).tactic : Tactic{};
  const WorkspaceLayout workspace = planner.lay_out(call.workspace.data, full);
  const bool finalize = finalizes(call);

  for (std::int64_t first = 0; first < tokens; first += full.tokens) {
    const bool is_full = first + full.tokens <= tokens;
    const PassShape& shape = is_full ? full : rest;
    const std::int64_t first_row = finalize ? first : first * slots;
    const RouteTable routes = route_pass(layer, call, first, shape, workspace);
    layer.backend.run({.x = token_slice(x, static_cast<int>(first), shape.tokens),
                       .routes = routes,
                       .tactic = is_full ? full_tactic : rest_tactic,
                       .out = element_at(call.out, first_row * spec.hidden),
                       .out_dtype = call.out.dtype,
                       .finalize = finalize,
                       .workspace = workspace.backend,
                       .stream = call.stream});
    if (finalize) continue;
    write_pairs({.routes = routes,
                 .pairs = shape.tokens * slots,
                 .first_row = static_cast<int>(first_row),
                 .unit_weights = spec.weight_on_input,
                 .weights = element_at<float>(call.pair_weights, first_row),
                 .rows = element_at<std::int32_t>(call.pair_rows, first_row)},
                spec.device, call.stream);
  }
}

}  // namespace moefuse
