// The routing formulas, once, for the host and the device. Every method is the same four steps:
// score each logit, rank by a key, keep the best top_k, and turn their scores into weights.
#pragma once

#include <cmath>
#include <cstdint>

#include "formats/activation.h"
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
  bool rank_by_score = false;  // The key is score + bias; otherwise logit + bias.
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

// What softmax needs from the whole row: its largest logit, and 1 / sum of exp(logit - largest).
// Over the selected experts that stays 1, and renormalising does the rest.
struct SoftmaxTerms {
  float largest = 0.0F;
  float inverse_sum = 1.0F;
};

MOEFUSE_HD constexpr bool is_softmax(Score score) {
  return score == Score::kSoftmax || score == Score::kSoftmaxSelected;
}

// softplus(v) = max(v, 0) + log(1 + e), with e = exp(-|v|). The logarithm is 2 atanh(z) with
// z = e / (2 + e) <= 1/3, whose series has no branch, so a GPU lane's experts overlap.
MOEFUSE_HD float sqrt_softplus(float logit) {
  const float small = std::exp(-std::fabs(logit));
#ifdef __CUDA_ARCH__
  const float z = __fdividef(small, 2.0F + small);
#else
  const float z = small / (2.0F + small);
#endif
  float series = 0;
  for (int power = 15; power > 0; power -= 2) {
    series = series * (z * z) + 2.0F / static_cast<float>(power);
  }
  float softplus = at_least(logit, 0.0F) + z * series;
#ifdef __CUDA_ARCH__
  asm("sqrt.approx.f32 %0, %0;" : "+f"(softplus));
  return softplus;
#else
  return std::sqrt(softplus);
#endif
}

MOEFUSE_HD float score_of(Score score, float logit, const SoftmaxTerms& row) {
  if (score == Score::kSigmoid) return sigmoid(logit);
  if (is_softmax(score)) return std::exp(logit - row.largest) * row.inverse_sum;
  return score == Score::kLogit ? logit : sqrt_softplus(logit);
}

MOEFUSE_HD float final_weight(const RoutingRule& rule, float score, float selected_sum) {
  constexpr float kEpsilon = 1e-20F;
  if (!rule.renormalize) return score * rule.scale;
  const float divisor = rule.floor_sum ? at_least(selected_sum, kEpsilon) : selected_sum + kEpsilon;
  return score / divisor * rule.scale;
}

// The rank of an expert that is taken, discarded with its group, or past the row's end.
inline constexpr std::uint32_t kOutOfRace = 0;

// An integer that orders like `key` and is above kOutOfRace. NaN ranks as -infinity, -0 as +0.
MOEFUSE_HD std::uint32_t rank_of(float key) {
  const std::uint32_t bits = bits_of(std::fmax(key, -INFINITY) + 0.0F);
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000U;
}

// A group ranks by the sum of its two largest keys.
struct GroupScore {
  float first = -INFINITY;
  float second = -INFINITY;

  MOEFUSE_HD void add(float key) {
    key = std::fmax(key, -INFINITY);
    second = std::fmax(second, std::fmin(first, key));
    first = std::fmax(first, key);
  }

  [[nodiscard]] MOEFUSE_HD std::uint32_t rank() const { return rank_of(first + second); }
};

MOEFUSE_HD std::int64_t load_integer(const void* data, DType dtype, std::int64_t index) {
  return dtype == DType::kInt64 ? static_cast<const std::int64_t*>(data)[index]
                                : static_cast<const std::int32_t*>(data)[index];
}

// The expert that the table gives a slot, or -1 if the token id or the entry is out of range.
MOEFUSE_HD int table_expert(const RoutingJob& job, std::int64_t token, int slot) {
  const RoutingRule& rule = job.rule;
  const std::int64_t word = load_integer(job.input_ids, job.input_id_dtype, token);
  if (word < 0 || word >= rule.vocabulary) return -1;
  const std::int64_t id = load_integer(rule.table, rule.table_dtype, word * rule.top_k + slot);
  return id >= 0 && id < rule.num_experts ? static_cast<int>(id) : -1;
}

// The score of a token's expert, or 0 for an empty slot.
MOEFUSE_HD float slot_score(const RoutingJob& job, std::int64_t token, int id,
                            const SoftmaxTerms& row) {
  if (id < 0) return 0.0F;
  const float logit = load_float(job.logits, job.logit_dtype, token * job.rule.num_experts + id);
  return score_of(job.rule.score, logit, row);
}

MOEFUSE_HD void store_route(const RoutingJob& job, std::int64_t token, int slot, int id,
                            float weight) {
  const std::int64_t index = token * job.rule.top_k + slot;
  if (job.weights == nullptr) {
    job.ids[index] =
        static_cast<std::int32_t>(static_cast<std::uint32_t>(id) << 16 | encode_bf16(weight));
  } else {
    job.ids[index] = id;
    job.weights[index] = weight;
  }
}

}  // namespace moefuse
