#include "binding/layer.h"

#include <string>

#include "binding/quantize.h"
#include "binding/router.h"
#include "layer/checks.h"

namespace moefuse::binding {
namespace {

template <typename T>
T field(const Record& record, const char* name) {
  return record[name].cast<T>();
}

template <typename T>
std::vector<T> to_vector(const ffi::Any& list) {
  const auto values = list.cast<ffi::Array<T>>();
  return {values.begin(), values.end()};
}

}  // namespace

Stream stream_of(ffi::AnyView anchor) { return current_stream(to_view(anchor, "anchor").device); }

Activation to_activation(const Record& record) {
  return {parse_activation(field<std::string>(record, "name")), to_vector<float>(record["alpha"]),
          to_vector<float>(record["beta"]), to_vector<float>(record["limit"])};
}

Weights to_weights(const Record& record) {
  return {.w1 = to_quantized(record["w1"], "w1"),
          .w1_up = to_quantized(record["w1_up"], "w1 (up)"),
          .w2 = to_quantized(record["w2"], "w2"),
          .w1_bias = to_view(record["w1_bias"], "w1_bias"),
          .w2_bias = to_view(record["w2_bias"], "w2_bias"),
          .x_scale = to_optional<float>(record["x_scale"]),
          .h_scale = to_optional<float>(record["h_scale"])};
}

namespace {

SharedExpert to_shared(const Record& record) {
  SharedExpert shared{.weights = to_weights(record),
                      .gate_weight = to_view(record["gate_weight"], "gate_weight")};
  if (record["activation"] != nullptr) {
    shared.activation = to_activation(field<Record>(record, "activation"));
  }
  if (const auto name = to_optional<std::string>(record["gate_up"])) {
    shared.gate_up = parse_gate_up(*name);
  }
  if (const auto name = to_optional<std::string>(record["act_format"])) {
    shared.act_format = parse_act_format(*name);
  }
  return shared;
}

LayerOptions to_options(const Record& record) {
  LayerOptions options{.activation = to_activation(field<Record>(record, "activation")),
                       .gate_up = parse_gate_up(field<std::string>(record, "gate_up")),
                       .num_experts = to_optional<int>(record["num_experts"]),
                       .expert_offset = field<int>(record, "expert_offset"),
                       .expert_map = to_vector<std::int32_t>(record["expert_map"]),
                       .shared_experts = field<int>(record, "shared_experts"),
                       .weight_on_input = field<bool>(record, "weight_on_input"),
                       .act_format = parse_act_format(field<std::string>(record, "act_format")),
                       .allow_requantize = field<bool>(record, "allow_requantize"),
                       .slice_tokens = to_optional<int>(record["slice_tokens"]),
                       .batch_invariant = field<bool>(record, "batch_invariant"),
                       .backend = field<std::string>(record, "backend"),
                       .allocate = allocate_from_torch,
                       .capacity = to_optional<int>(record["capacity"]),
                       .expert_tensors = to_expert_tensors(field<Record>(record, "expert_tensors")),
                       .resident_experts = to_optional<int>(record["resident_experts"])};
  if (record["router"] != nullptr) {
    options.router = to_router(field<ffi::Array<ffi::Any>>(record, "router"));
  }
  if (record["shared"] != nullptr) options.shared = to_shared(field<Record>(record, "shared"));
  for (const auto& entry : field<ffi::Array<ffi::Array<int>>>(record, "chunk_table")) {
    options.chunk_table.push_back({entry[0], entry[1]});
  }
  return options;
}

ffi::Array<ffi::Any> from_tactic(const Tactic& tactic) {
  return {std::string(name_of(tactic.kernel)), tactic.tile_tokens, tactic.gemm1_split,
          tactic.gemm2_split};
}

bool pair_is_supported(const std::string& format, const std::string& act_format) {
  return is_supported(parse_format(format), parse_act_format(act_format));
}

void validate_activation(const Record& activation) { validate(to_activation(activation)); }

ffi::ObjectRef layer_create(ffi::AnyView anchor, const Record& weights, const Record& options) {
  return make_handle(
      std::make_shared<MoE>(to_weights(weights), to_options(options), stream_of(anchor)));
}

void layer_load_weights(ffi::AnyView anchor, Handle layer, const Record& weights) {
  layer_of(layer).load_weights(to_weights(weights), stream_of(anchor));
}

std::int64_t w1_rows(const Weights& layout) {
  return layout.w1.data.shape[1] * (layout.w1_up.data.present() ? 2 : 1);
}

Record layer_info(Handle handle) {
  const MoE& layer = layer_of(handle);
  const LayerInfo& info = layer.info();
  return {{"backend", info.backend},
          {"hidden", info.hidden},
          {"intermediate", info.intermediate},
          {"w1_rows", w1_rows(layer.expert_layout())},
          {"num_experts", info.num_experts},
          {"local_experts", info.local_experts},
          {"shared_experts", info.shared_experts},
          {"w1_format", std::string(name_of(info.w1_format))},
          {"w2_format", std::string(name_of(info.w2_format))},
          {"act_format", std::string(name_of(info.act_format))},
          {"has_shared_expert", info.has_shared_expert},
          {"resident_experts", info.resident_experts},
          {"borrows_shared", layer.borrows_shared_weights()},
          {"borrows_w1", layer.borrows_weights(1)},
          {"borrows_w2", layer.borrows_weights(2)}};
}

// Leaves it to run() to name what is wrong with the call.
std::size_t workspace_size_of(const MoE& layer, const Call& call) {
  const bool routed = call.routes.ids.rank > 0;
  const TensorView& rows = routed                  ? call.routes.ids
                           : call.logits.present() ? call.logits
                                                   : call.x.data;
  if (rows.rank <= 0 || (routed && (rows.shape[1] < 1 || rows.shape[1] > kMaxTopK))) return 0;
  return layer.workspace_size(row_count(rows),
                              routed ? std::optional<int>(rows.shape[1]) : std::nullopt);
}

void layer_run(Handle handle, ffi::AnyView out, ffi::AnyView workspace, ffi::AnyView x,
               ffi::AnyView logits, ffi::AnyView input_ids, ffi::AnyView ids, ffi::AnyView weights,
               ffi::AnyView router_input, ffi::AnyView pair_weights, ffi::AnyView pair_rows,
               bool routed_only, ffi::AnyView adapter_ids, ffi::AnyView w1_delta,
               ffi::AnyView h_out) {
  const MoE& layer = layer_of(handle);
  Call call{.x = to_quantized(x, "x"),
            .logits = to_rows(logits, "logits"),
            .input_ids = to_view(input_ids, "input_ids"),
            .routes = {to_rows(ids, "routes.ids"), to_rows(weights, "routes.weights")},
            .out = to_rows(out, "out"),
            .workspace = to_view(workspace, "workspace"),
            .stream = current_stream(layer.info().device),
            .pair_weights = to_view(pair_weights, "pair_weights"),
            .pair_rows = to_view(pair_rows, "pair_rows"),
            .router_input = to_rows(router_input, "router_input"),
            .routed_only = routed_only,
            .adapter_ids = to_view(adapter_ids, "adapter_ids"),
            .w1_delta = to_view(w1_delta, "w1_delta"),
            .h_out = to_view(h_out, "h_out")};
  ffi::Tensor scratch;
  if (workspace == nullptr) {
    scratch = torch_bytes(workspace_size_of(layer, call), layer.info().device);
    call.workspace = to_view(scratch, "workspace");
  }
  layer.run(call);
}

void layer_run_batched(Handle handle, ffi::AnyView out, ffi::AnyView workspace, ffi::AnyView x,
                       ffi::AnyView counts, ffi::AnyView expected_rows) {
  const MoE& layer = layer_of(handle);
  BatchedCall call{.x = to_quantized(x, "x"),
                   .counts = to_view(counts, "counts"),
                   .out = to_view(out, "out"),
                   .workspace = to_view(workspace, "workspace"),
                   .stream = current_stream(layer.info().device),
                   .expected_rows = to_optional<int>(expected_rows)};
  ffi::Tensor scratch;
  if (workspace == nullptr) {
    scratch = torch_bytes(layer.workspace_size(row_count(call.x.data), 1), layer.info().device);
    call.workspace = to_view(scratch, "workspace");
  }
  layer.run_batched(call);
}

ffi::Array<int> adapter_ranks() { return {kAdapterRankStep, kMaxAdapterRank}; }

void layer_set_adapters(Handle layer, ffi::AnyView w1_a, ffi::AnyView w1_b, ffi::AnyView w2_a,
                        ffi::AnyView w2_b) {
  layer_of(layer).set_adapters(Adapters{to_view(w1_a, "w1_a"), to_view(w1_b, "w1_b"),
                                        to_view(w2_a, "w2_a"), to_view(w2_b, "w2_b")});
}

void layer_release_adapters(Handle layer) { layer_of(layer).set_adapters(std::nullopt); }

std::int64_t layer_workspace_size(Handle layer, std::int64_t tokens, ffi::AnyView top_k) {
  return static_cast<std::int64_t>(layer_of(layer).workspace_size(tokens, to_optional<int>(top_k)));
}

Record layer_plan(Handle layer, std::int64_t tokens, ffi::AnyView top_k) {
  const Plan plan = layer_of(layer).plan(tokens, to_optional<int>(top_k));
  ffi::Array<ffi::Array<ffi::Any>> passes;
  for (const PassPlan& pass : plan.passes) {
    passes.push_back({pass.first_token, pass.tokens, from_tactic(pass.tactic), pass.tuned,
                      std::string(name_of(pass.act_format))});
  }
  return {{"top_k", plan.top_k},
          {"chunk_size", plan.chunk_size},
          {"workspace_bytes", static_cast<std::int64_t>(plan.workspace_bytes)},
          {"passes", passes}};
}

ffi::Array<ffi::Any> layer_tactics(Handle layer, std::int64_t tokens, ffi::AnyView top_k) {
  ffi::Array<ffi::Any> tactics;
  for (const Tactic& tactic : layer_of(layer).tactics(tokens, to_optional<int>(top_k))) {
    tactics.push_back(from_tactic(tactic));
  }
  return tactics;
}

void layer_force_tactic(Handle layer, const std::string& kernel, int tile_tokens, int gemm1_split,
                        int gemm2_split) {
  layer_of(layer).force_tactic(Tactic{parse_kernel(kernel), tile_tokens, gemm1_split, gemm2_split});
}

void layer_release_tactic(Handle layer) { layer_of(layer).force_tactic(std::nullopt); }

ffi::Array<ffi::Array<ffi::Any>> layer_tune(ffi::AnyView anchor, Handle layer,
                                            const ffi::Any& token_counts, ffi::AnyView top_k,
                                            bool skewed) {
  ffi::Array<ffi::Array<ffi::Any>> records;
  const TuneOptions options{to_optional<int>(top_k), skewed, stream_of(anchor), check_signals};
  for (const TuneResult& result : layer_of(layer).tune(to_vector<int>(token_counts), options)) {
    records.push_back({result.tokens, result.top_k, result.chunk_size, from_tactic(result.tactic),
                       result.microseconds, result.default_microseconds, result.measured});
  }
  return records;
}

// The number of results adopted, and the warnings, as bytes because they quote the path.
ffi::Array<ffi::Any> layer_load_tuning(Handle layer, const ffi::Bytes& path) {
  ffi::Array<ffi::Bytes> warnings;
  const int adopted = layer_of(layer).load_tuning(
      std::string(path), [&](const std::string& text) { warnings.push_back(text); });
  return {adopted, warnings};
}

void layer_save_tuning(Handle layer, const ffi::Bytes& path) {
  layer_of(layer).save_tuning(std::string(path));
}

}  // namespace

MOEFUSE_EXPORT(pair_is_supported)
MOEFUSE_EXPORT(validate_activation)
MOEFUSE_EXPORT(layer_create)
MOEFUSE_EXPORT(layer_load_weights)
MOEFUSE_EXPORT(layer_info)
MOEFUSE_EXPORT(layer_run)
MOEFUSE_EXPORT(layer_run_batched)
MOEFUSE_EXPORT(adapter_ranks)
MOEFUSE_EXPORT(layer_set_adapters)
MOEFUSE_EXPORT(layer_release_adapters)
MOEFUSE_EXPORT(layer_workspace_size)
MOEFUSE_EXPORT(layer_plan)
MOEFUSE_EXPORT(layer_tactics)
MOEFUSE_EXPORT(layer_force_tactic)
MOEFUSE_EXPORT(layer_release_tactic)
MOEFUSE_EXPORT(layer_tune)
MOEFUSE_EXPORT(layer_load_tuning)
MOEFUSE_EXPORT(layer_save_tuning)

}  // namespace moefuse::binding
