#include "backend/host_routing.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "backend/parallel.h"
#include "moefuse/router.h"

namespace moefuse {
namespace {

constexpr std::int64_t kTokensPerTask = 16;

// The first of the best ranks, which then leaves the race.
int take_best(std::span<std::uint32_t> ranks) {
  std::uint32_t best = kOutOfRace;
  for (const std::uint32_t rank : ranks) best = std::max(best, rank);
  const auto position = std::ranges::find(ranks, best);
  *position = kOutOfRace;
  return static_cast<int>(position - ranks.begin());
}

SoftmaxTerms softmax_terms(Score score, std::span<const float> logits) {
  if (!is_softmax(score)) return {};
  float largest = -INFINITY;
  for (const float logit : logits) largest = std::max(largest, logit);
  if (score == Score::kSoftmaxSelected) return {largest, 1.0F};
  double sum = 0;
  for (const float logit : logits) sum += std::exp(logit - largest);
  return {largest, static_cast<float>(1 / sum)};
}

void discard_groups(const RoutingRule& rule, std::span<const float> keys,
                    std::span<std::uint32_t> ranks) {
  const std::size_t size = rule.num_experts / rule.groups;
  std::array<std::uint32_t, kMaxRouterGroups> group_ranks{};
  for (int group = 0; group < rule.groups; ++group) {
    GroupScore score;
    for (const float key : keys.subspan(group * size, size)) score.add(key);
    group_ranks[group] = score.rank();
  }
  for (int kept = 0; kept < rule.kept_groups; ++kept) take_best(group_ranks);
  for (int group = 0; group < rule.groups; ++group) {
    if (group_ranks[group] != kOutOfRace) {
      std::ranges::fill(ranks.subspan(group * size, size), kOutOfRace);
    }
  }
}

// Fills `ids` with the token's best experts, best first.
SoftmaxTerms select(const RoutingJob& job, std::int64_t token, std::span<int> ids) {
  const RoutingRule& rule = job.rule;
  std::array<float, kMaxRouterExperts> key_buffer;
  std::array<std::uint32_t, kMaxRouterExperts> rank_buffer;
  const auto keys = std::span(key_buffer).first(rule.num_experts);
  const auto ranks = std::span(rank_buffer).first(rule.num_experts);
  for (int id = 0; id < rule.num_experts; ++id) {
    keys[id] = load_float(job.logits, job.logit_dtype, token * rule.num_experts + id);
  }
  const SoftmaxTerms row = softmax_terms(rule.score, keys);
  for (int id = 0; id < rule.num_experts; ++id) {
    if (rule.rank_by_score) keys[id] = score_of(rule.score, keys[id], row);
    if (rule.bias != nullptr) keys[id] += load_float(rule.bias, rule.bias_dtype, id);
    ranks[id] = rank_of(keys[id]);
  }
  if (rule.groups > 1) discard_groups(rule, keys, ranks);
  for (int& id : ids) id = take_best(ranks);
  return row;
}

void route_token(const RoutingJob& job, std::int64_t token) {
  const int top_k = job.rule.top_k;
  std::array<int, kMaxRouterTopK> ids{};
  SoftmaxTerms row;
  if (job.rule.table == nullptr) {
    row = select(job, token, std::span(ids).first(top_k));
  } else {
    for (int slot = 0; slot < top_k; ++slot) ids[slot] = table_expert(job, token, slot);
  }
  std::array<float, kMaxRouterTopK> scores{};
  for (int slot = 0; slot < top_k; ++slot) scores[slot] = slot_score(job, token, ids[slot], row);
  const float sum = std::accumulate(scores.begin(), scores.end(), 0.0F);
  for (int slot = 0; slot < top_k; ++slot) {
    store_route(job, token, slot, ids[slot], final_weight(job.rule, scores[slot], sum));
  }
}

}  // namespace

void choose_routes(const RoutingJob& job) {
  parallel_for(ceil_div<std::int64_t>(job.tokens, kTokensPerTask), [&](std::int64_t task) {
    const std::int64_t end = std::min<std::int64_t>(job.tokens, (task + 1) * kTokensPerTask);
    for (std::int64_t token = task * kTokensPerTask; token < end; ++token) route_token(job, token);
  });
}

void run_preludes(const Pass& pass) {
  if (pass.logits.experts > 0) compute_logits(pass.logits);
  if (pass.routing.tokens > 0) choose_routes(pass.routing);
  for (int token = 0; token < pass.batches.tokens; ++token) pass.batches.route(token);
  if (pass.shared.backend == nullptr) return;
  if (pass.shared.gate.experts > 0) compute_logits(pass.shared.gate);
  pass.shared.backend->run(pass.shared.pass(pass));
}

}  // namespace moefuse
