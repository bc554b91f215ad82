#include <string>

#include "binding/layer.h"
#include "binding/quantize.h"

namespace moefuse::binding {

std::vector<ExpertTensor> to_expert_tensors(const Record& tensors) {
  std::vector<ExpertTensor> converted;
  for (const auto& [name, tensor] : tensors) {
    converted.push_back({name, to_view(tensor, "expert tensor " + std::string(name))});
  }
  return converted;
}

namespace {

// None where the memory is the caller's, who knows it.
Record layer_expert_tensors(Handle layer) {
  Record tensors;
  for (const ExpertTensor& tensor : layer_of(layer).expert_tensors()) {
    tensors.Set(tensor.name, from_view(tensor.bytes, tensor.owner));
  }
  return tensors;
}

ffi::Any layer_expert_map(Handle layer) {
  const ExpertTensor map = layer_of(layer).expert_map();
  return from_view(map.bytes, map.owner);
}

void layer_bind(Handle layer, const Record& tensors) {
  layer_of(layer).bind(to_expert_tensors(tensors));
}

ffi::Array<std::int64_t> layer_cache_stats(ffi::AnyView anchor, Handle layer) {
  const CacheStats stats = layer_of(layer).cache_stats(stream_of(anchor));
  return {stats.hits, stats.misses, stats.bytes_copied, stats.row_bytes};
}

Record from_weights_layout(const Weights& weights) {
  const auto matrix = [](const QuantizedView& view) -> ffi::Any {
    if (!view.data.present()) return nullptr;
    return ffi::Array<ffi::Any>{std::string(name_of(view.format)),
                                from_layout(view.data),
                                from_layout(view.scale),
                                from_layout(view.tensor_scale),
                                from_layout(view.zero_point),
                                view.block_offset[0],
                                view.block_offset[1]};
  };
  const auto number = [](std::optional<float> value) {
    return value ? ffi::Any(*value) : ffi::Any();
  };
  return {{"w1", matrix(weights.w1)},
          {"w1_up", matrix(weights.w1_up)},
          {"w2", matrix(weights.w2)},
          {"w1_bias", from_layout(weights.w1_bias)},
          {"w2_bias", from_layout(weights.w2_bias)},
          {"x_scale", number(weights.x_scale)},
          {"h_scale", number(weights.h_scale)}};
}

Record layer_expert_layout(Handle layer) {
  return from_weights_layout(layer_of(layer).expert_layout());
}

Record layer_shared_layout(Handle layer) {
  return from_weights_layout(layer_of(layer).shared_layout());
}

void layer_load_shared(ffi::AnyView anchor, Handle layer, const Record& weights) {
  layer_of(layer).load_shared(to_weights(weights), stream_of(anchor));
}

void layer_unpack_shared(ffi::AnyView anchor, Handle layer, const Record& out) {
  layer_of(layer).unpack_shared(to_weights(out), stream_of(anchor));
}

void layer_pack_experts(ffi::AnyView anchor, Handle layer, int first_row, const Record& weights,
                        const ffi::Any& activation) {
  std::optional<Activation> constants;
  if (activation != nullptr) constants = to_activation(activation.cast<Record>());
  layer_of(layer).pack_experts(first_row, to_weights(weights), constants, stream_of(anchor));
}

void layer_unpack_experts(ffi::AnyView anchor, Handle layer, int first_row, const Record& out) {
  layer_of(layer).unpack_experts(first_row, to_weights(out), stream_of(anchor));
}

}  // namespace

MOEFUSE_EXPORT(layer_expert_tensors)
MOEFUSE_EXPORT(layer_expert_map)
MOEFUSE_EXPORT(layer_bind)
MOEFUSE_EXPORT(layer_cache_stats)
MOEFUSE_EXPORT(layer_expert_layout)
MOEFUSE_EXPORT(layer_shared_layout)
MOEFUSE_EXPORT(layer_load_shared)
MOEFUSE_EXPORT(layer_unpack_shared)
MOEFUSE_EXPORT(layer_pack_experts)
MOEFUSE_EXPORT(layer_unpack_experts)

}  // namespace moefuse::binding
