#include "layer/shared_expert.h"

#include <algorithm>

#include "formats/table.h"
#include "layer/checks.h"
#include "layer/parts.h"
#include "layer/routing.h"

namespace moefuse {
namespace {

constexpr std::string_view kPrefix = "shared expert: ";

// A stack of one, which is how rows take it.
Weights stacked(Weights weights, const LayerSpec& routed) {
  for (const Part& part : parts_of(weights)) {
    TensorView& tensor = part.tensor;
    if (!tensor.present()) continue;
    check_tensor(part.name, tensor, routed.device, {tensor.dtype});
    if (part.key.ends_with("tensor_scale")) continue;
    if (const int rank = part.key.ends_with("bias") ? 1 : 2; tensor.rank != rank) {
      throw ValueError(message(part.name, " has shape ", shape_text(shape_of(tensor)),
                               "; one expert's has ", rank, " dimensions"));
    }
    std::shift_right(tensor.shape.begin(), tensor.shape.end(), 1);
    tensor.shape[0] = 1;
    ++tensor.rank;
  }
  if (const TensorView& w2 = weights.w2.data; w2.present() && w2.shape[1] != routed.hidden) {
    throw ValueError(
        message("w2 has ", w2.shape[1], " rows, but the layer's hidden size is ", routed.hidden));
  }
  return weights;
}

LayerOptions options_of(const SharedExpert& shared, const LayerOptions& layer,
                        const LayerSpec& routed, const Backend& backend) {
  const Activation activation = shared.activation.value_or(layer.activation);
  if (!shared.activation &&
      std::max({activation.alpha.size(), activation.beta.size(), activation.limit.size()}) > 1) {
    throw ValueError("activation is missing, and the layer's has constants for each expert");
  }
  if (shared.act_format == ActFormat::kAdaptive) {
    throw UnsupportedError("act_format is adaptive, which is for routed experts; name one format");
  }
  const bool takes_layers = layer.act_format != ActFormat::kAdaptive &&
                            is_supported(shared.weights.w1.format, layer.act_format) &&
                            is_supported(shared.weights.w2.format, layer.act_format);
  return {
      .activation = activation,
      .gate_up =
          shared.gate_up.value_or(is_gated(activation.kind) ? layer.gate_up : GateUp::kGateFirst),
      .act_format = shared.act_format.value_or(takes_layers ? layer.act_format : ActFormat::kAuto),
      .allow_requantize = layer.allow_requantize,
      .batch_invariant = layer.batch_invariant,
      .backend = std::string(backend.name()),
      .allocate = routed.allocate};
}

}  // namespace

SharedState::SharedState(const SharedExpert& shared, const LayerOptions& layer,
                         const ExpertRows& routed, Stream stream) try
    : rows_(stacked(shared.weights, routed.spec()),
            options_of(shared, layer, routed.spec(), routed.backend()), stream, true) {
  if (!shared.gate_weight.present()) return;
  gate_ = logits_job("gate_weight", shared.gate_weight, {}, spec().device);
  check_shape("gate_weight", shared.gate_weight, {1, spec().hidden});
  gate_.batch_invariant = layer.batch_invariant;
} catch (const ValueError& error) {
  throw ValueError(message(kPrefix, error.what()));
} catch (const TypeError& error) {
  throw TypeError(message(kPrefix, error.what()));
} catch (const UnsupportedError& error) {
  throw UnsupportedError(message(kPrefix, error.what()));
}

void SharedState::check_input(const QuantizedView& x) const {
  if (x.format == Format::kBf16) return;
  if (gate_.experts > 0) {
    throw ValueError(message(kPrefix, "x is quantised, but the gate needs unquantised values"));
  }
  if (x.format != stored_as(spec().act_format)) {
    throw ValueError(message(kPrefix, "x is quantised, but not as ", name_of(spec().act_format),
                             ", which it reads; pass unquantised values"));
  }
}

}  // namespace moefuse
