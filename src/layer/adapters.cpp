#include "layer/adapters.h"

#include <limits>

#include "layer/call.h"

namespace moefuse {
namespace {

std::int64_t w1_height(const LayerSpec& spec) {
  return std::int64_t{spec.intermediate} * (is_gated(spec.activation) ? 2 : 1);
}

void check_values(std::string_view name, const TensorView& tensor, Device device) {
  check_tensor(name, tensor, device, {DType::kBFloat16});
  check_aligned(name, tensor, kRowAlignment);
}

// The adapters of a matrix [rows, columns].
LowRank low_rank(const std::string& name, const TensorView& a, const TensorView& b,
                 const LayerSpec& spec, std::int64_t count, std::int64_t rows,
                 std::int64_t columns) {
  if (!a.present() && !b.present()) return {};
  check_values(name + "_a", a, spec.device);
  check_values(name + "_b", b, spec.device);
  const std::int64_t rank = last_dimension(b);
  check_shape(name + "_b", b, {count, spec.stored_experts(), rows, rank});
  check_shape(name + "_a", a, {count, spec.stored_experts(), rank, columns});
  if (rank % kAdapterRankStep != 0 || rank > kMaxAdapterRank) {
    throw ValueError(message(name, " has rank ", rank, "; it must be a multiple of ",
                             kAdapterRankStep, ", up to ", kMaxAdapterRank));
  }
  if (count == 0 || rank == 0) return {};
  return {static_cast<const std::uint16_t*>(a.data), static_cast<const std::uint16_t*>(b.data),
          static_cast<int>(rank)};
}

AdapterJob checked_job(const LayerState& layer, const Adapters& given) {
  const LayerSpec& spec = layer.spec;
  const TensorView& first = given.w1_a.present() ? given.w1_a : given.w2_a;
  const std::int64_t count = first.rank > 0 ? first.shape[0] : 0;
  if (count > std::numeric_limits<int>::max()) {
    throw ValueError(message("there are ", count, " adapters; there must be fewer than 2^31"));
  }
  return {
      static_cast<int>(count),
      low_rank("adapters.w1", given.w1_a, given.w1_b, spec, count, w1_height(spec), spec.hidden),
      low_rank("adapters.w2", given.w2_a, given.w2_b, spec, count, spec.hidden, spec.intermediate),
      layer.experts.gate_up()};
}

// [tokens * slots, columns], or [..., slots, columns].
void check_pair_rows(std::string_view name, const TensorView& tensor, Device device,
                     std::int64_t tokens, int slots, std::int64_t columns) {
  check_values(name, tensor, device);
  if (tensor.rank >= 2 && row_count(tensor) == tokens * slots &&
      last_dimension(tensor) == columns &&
      (tensor.rank == 2 || tensor.shape[tensor.rank - 2] == slots)) {
    return;
  }
  throw ValueError(message(name, " has shape ", shape_text(shape_of(tensor)), "; it must be [",
                           tokens, ", ", slots, ", ", columns, "] or [", tokens * slots, ", ",
                           columns, "]"));
}

}  // namespace

void MoE::set_adapters(const std::optional<Adapters>& adapters) {
  state_->planner->set_adapters(adapters ? std::optional(checked_job(*state_, *adapters))
                                         : std::nullopt);
}

void check_adapter_call(const LayerState& layer, const Call& call, int tokens, int slots) {
  const LayerSpec& spec = layer.spec;
  const std::optional<AdapterJob>& held = layer.planner->adapters();
  if (const TensorView& ids = call.adapter_ids; ids.present()) {
    if (!held || held->adapters == 0) {
      throw ValueError("adapter_ids is given, but the layer has no adapters; reserve some first");
    }
    if (call.x.format != Format::kBf16) {
      throw ValueError("x is quantised, but adapter_ids needs unquantised values");
    }
    check_tensor("adapter_ids", ids, spec.device, {DType::kInt32});
    check_count("adapter_ids", ids, tokens);
    check_host_range("adapter_ids", ids, 0, -1, held->adapters);
  }
  if (!held) {
    throw ValueError(message(call.w1_delta.present() ? "w1_delta" : "h_out",
                             " is given, but the layer is not set up for adapters; reserve some "
                             "first, or zero of them"));
  }
  if (call.w1_delta.present()) {
    check_pair_rows("w1_delta", call.w1_delta, spec.device, tokens, slots, w1_height(spec));
  }
  if (call.h_out.present()) {
    check_pair_rows("h_out", call.h_out, spec.device, tokens, slots, spec.intermediate);
  }
}

AdapterJob adapter_job(const LayerState& layer, const Call& call, std::int64_t first, int slots) {
  AdapterJob job = layer.planner->adapters().value_or(AdapterJob{});
  if (job.w1.rank + job.w2.rank > 0) job.ids = element_at<std::int32_t>(call.adapter_ids, first);
  job.delta = element_at<std::uint16_t>(call.w1_delta, first * slots * w1_height(layer.spec));
  job.h = element_at<std::uint16_t>(call.h_out, first * slots * layer.spec.intermediate);
  return job;
}

}  // namespace moefuse
