// The batched call: passes with one slot for each row, whose routes follow from the counts.
#include <algorithm>

#include "layer/call.h"
#include "layer/matrices.h"

namespace moefuse {
namespace {

// A transport has room for every token to choose one expert, and about one in 32 does.
constexpr int kUsualVacancy = 32;

// Returns the capacity.
int check_batches(const LayerState& layer, const BatchedCall& call) {
  const LayerSpec& spec = layer.spec;
  if (spec.shared_experts > 0 || layer.shared) {
    throw ValueError(
        "the layer has a shared expert, but a batched call has no tokens to pass through it; "
        "build a layer without one");
  }
  if (spec.resident_experts > 0) {
    throw UnsupportedError("a batched call is not offered with resident_experts; pass Routes");
  }
  const TensorView values = value_shape(call.x);
  if (values.rank != 3 || values.shape[0] != spec.routed_experts) {
    throw ValueError(message("x has shape ", shape_text(shape_of(values)), "; it must be [",
                             spec.routed_experts, ", capacity, ", spec.hidden, "]"));
  }
  check_tensor("counts", call.counts, spec.device, {DType::kInt32});
  check_shape("counts", call.counts, {spec.routed_experts});
  check_host_range("counts", call.counts, 0, 0, values.shape[1] + 1, "counts");
  check_tensor("out", call.out, spec.device, {DType::kBFloat16});
  check_shape("out", call.out, shape_of(values));
  check_aligned("out", call.out, kRowAlignment);
  check_disjoint("out", call.out, "counts", call.counts);
  if (call.expected_rows && *call.expected_rows < 1) {
    throw ValueError(message("expected_rows is ", *call.expected_rows, "; it must be positive"));
  }
  return static_cast<int>(values.shape[1]);
}

}  // namespace

void MoE::run_batched(const BatchedCall& call) const {
  const LayerState& layer = *state_;
  const Call plain{
      .x = call.x, .out = call.out, .workspace = call.workspace, .stream = call.stream};
  const Matrix x = checked_input(layer.spec, plain);
  const int capacity = check_batches(layer, call);
  check_workspace(layer, plain, x.rows, 1);
  check_no_overlap(plain);
  check_disjoint("workspace", plain.workspace, "counts", call.counts);
  if (x.rows == 0) return;

  const int experts = layer.spec.routed_experts;
  const int expected_rows =
      std::min(call.expected_rows.value_or(ceil_div(capacity, kUsualVacancy)), capacity);
  const Passes passes(layer, plain, x, 1, expected_rows);
  for (std::int64_t first = 0; first < x.rows; first += passes.stride()) {
    Pass pass = passes.at(first, first, false);
    pass.batches = {.counts = element_at<std::int32_t>(call.counts, 0),
                    .capacity = capacity,
                    .expected_rows = expected_rows,
                    .first = static_cast<int>(first),
                    .tokens = pass.x.rows,
                    .routes = passes.workspace().ids};
    // As on a rank with a small share of the experts, most tokens have none here.
    pass.routes = {.ids = pass.batches.routes,
                   .top_k = 1,
                   .num_experts = experts * kUsualVacancy,
                   .routed_experts = experts};
    layer.backend.run(pass);
  }
}

}  // namespace moefuse
