// The routing formulas, once, for the host and the device. Every method is the same four steps:
// score each logit, rank by a key, keep the best top_k, and turn their scores into weights.
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/scalars.h"

namespace moefuse {

enum class Score : std::uint8_t {
  kLogit,
  kSoftmax,          // Over all experts.
  kSoftmaxSelected,  // Over the selected experts.
  kSigmoid,
  kSqrtSoftplus,
};

struct RoutingRule {
  int num_experts = 0;
  int top_k = 0;
  Score score = Score::kLogit;
  bool rank_by_score = false;  // The key is score + bias; otherwise it is the logit.
  bool renormalize = false;
  bool floor_sum = false;  // Divide by max(sum, epsilon), not by sum + epsilon.
  float scale = 1.0F;
  int groups = 1;  // With 1, every expert competes.
  int kept_groups = 1;

  const void* bias = nullptr;  // [num_experts], or null.
  DType bias_dtype = DType::kFloat32;
  const void* table = nullptr;  // [vocabulary, top_k] ids that replace the ranking, or null.
  DType table_dtype = DType::kInt32;
  std::int64_t vocabulary = 0;
};

struct RoutingJob {
  RoutingRule rule;
  int tokens = 0;
  const void* logits = nullptr;  // [tokens, num_experts] in FP32, BF16 or FP16.
  DType logit_dtype = DType::kFloat32;
  const void* input_ids = nullptr;  // [tokens], with a table.
  DType input_id_dtype = DType::kInt32;

  std::int32_t* ids = nullptr;  // [tokens, top_k]
  float* weights = nullptr;     // [tokens, top_k]. Null: `ids` takes the packed form.
};

}  // namespace moefuse
