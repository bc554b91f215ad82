// Choosing each token's experts.
#pragma once

#include <optional>
#include <string_view>

#include "moefuse/options.h"
#include "moefuse/tensor.h"

namespace moefuse {

inline constexpr int kMaxRouterExperts = 2048;
inline constexpr int kMaxRouterTopK = 32;
inline constexpr int kMaxRouterGroups = 32;

// Each of these refuses an unknown name or value with a ValueError that lists the known ones.
std::string_view name_of(RoutingMethod method);
RoutingMethod parse_routing_method(std::string_view name);

// An option is either obeyed or refused, never ignored.
struct Router {
  RoutingMethod method = RoutingMethod::kSoftmax;
  int top_k = 0;
  TensorView bias;  // [E] in FP32, BF16 or FP16. It affects the choice, never the weight.
  int n_group = 1;  // kDeepSeekV3: the number of groups (0 or 1 for none), and how many are kept.
  int topk_group = 1;
  float scale = 1.0F;               // Multiplies the final weights.
  std::optional<bool> renormalize;  // Overrides whether the method's weights sum to one.
  TensorView table;                 // kHash: the experts of each token id, [vocabulary, top_k].

  // With a weight [E, K], a layer computes the logits itself, as input * weight^T + logit_bias.
  // Both are FP32, BF16 or FP16. K is a multiple of 16, and the weight is aligned to 16 bytes.
  TensorView weight;
  TensorView logit_bias;  // [E]
};

// Global expert ids [T, k] in int32 or int64, with -1 for an empty slot, and final weights [T, k]
// in FP32 or BF16. Without `weights`, `ids` is the packed form: int32, with the id in the high
// half and a BF16 weight in the low half.
struct Routes {
  TensorView ids;
  TensorView weights;
};

// Checks whatever does not depend on the logits.
void validate(const Router& router);

// The FP32 logits [..., E] that a layer would compute from `input` [..., K] with this router's
// weight. Nothing is rounded to fewer bits than FP32. Allocates nothing and, on a GPU, only
// enqueues.
void router_logits(const Router& router, const TensorView& input, const TensorView& out,
                   Stream stream = nullptr);

// Routes logits [..., E] in FP32, BF16 or FP16 to int32 ids and FP32 weights, or to the packed
// form, shaped [..., top_k]. kHash also takes the tokens' vocabulary ids [...]; on a GPU, a token
// id outside the table gets empty slots. Allocates nothing and, on a GPU, only enqueues.
void route(const Router& router, const TensorView& logits, const Routes& out,
           Stream stream = nullptr, const TensorView& input_ids = {});

}  // namespace moefuse
