// How a call is cut into passes, which tactic each takes, and how much workspace they need.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <shared_mutex>
#include <tuple>
#include <vector>

#include "backend/arena.h"
#include "backend/backend.h"
#include "moefuse/layer.h"

namespace moefuse {

// The regions of one pass's workspace.
struct WorkspaceLayout {
  std::int32_t* ids = nullptr;  // The router's results, if the layer has one, or Batches::routes.
  float* weights = nullptr;
  float* logits = nullptr;  // If the router has a weight.
  std::byte* backend = nullptr;

  // If the layer has a SharedExpert.
  float* gate_logits = nullptr;
  std::uint16_t* shared_rows = nullptr;
  std::byte* shared_backend = nullptr;
};

// What a layer has beside its routed experts.
struct Extras {
  int logits = 0;  // That the layer computes for each token.
  int hidden = 0;
  const Backend* shared = nullptr;
};

// Works from shapes alone. Thread-safe.
class Planner {
 public:
  static constexpr std::size_t kDefaultWorkspaceLimit = 4'000'000'000;

  Planner(const Backend& backend, const LayerOptions& options, const Extras& extras = {});

  // The first pass of a call. Later passes are alike, but for a shorter last one.
  [[nodiscard]] PassShape first_pass(std::int64_t tokens, int top_k) const;

  // Without `adapted`, it serves only the calls that use no adapters.
  [[nodiscard]] std::size_t workspace_size(std::int64_t max_tokens, int top_k,
                                           bool adapted = true) const;

  // The job has no call's tensors. Shortens the default passes to make room. Not thread-safe.
  void set_adapters(const std::optional<AdapterJob>& job);
  [[nodiscard]] const std::optional<AdapterJob>& adapters() const { return adapters_; }

  // `workspace` has workspace_size() bytes, at any alignment.
  [[nodiscard]] WorkspaceLayout lay_out(void* workspace, const PassShape& first) const;

  // The forced tactic, else a tuned one, else the cost model's.
  [[nodiscard]] PassPlan plan_pass(const PassShape& shape) const;

  [[nodiscard]] bool is_candidate(const Tactic& tactic, const PassShape& shape) const;
  void force(std::optional<Tactic> tactic);

  // The result's tactic is a candidate for its shape.
  void adopt(const TuneResult& result);
  [[nodiscard]] std::optional<TuneResult> tuned(const PassShape& shape) const;
  [[nodiscard]] std::vector<TuneResult> tuned() const;

 private:
  struct Tuned {
    TuneResult result;
    int fewest_tokens;  // It serves passes of [fewest_tokens, result.tokens] tokens.
  };

  WorkspaceLayout cut(Arena& arena, int tokens, int top_k) const;
  [[nodiscard]] std::size_t pass_bytes(int tokens, int top_k, bool adapted) const;
  [[nodiscard]] int default_slice(int top_k) const;

  const Backend& backend_;
  Extras extras_;
  bool has_router_;
  int shared_experts_;
  std::vector<ChunkEntry> chunk_table_;
  std::optional<int> given_slice_;
  std::optional<AdapterJob> adapters_;
  std::array<int, kMaxTopK + 1> slice_tokens_{};  // By top_k.

  mutable std::shared_mutex mutex_;  // Guards the two below.
  std::optional<Tactic> forced_;
  std::map<std::tuple<int, int, int>, Tuned> tuned_;  // By top_k, chunk size and tokens.
};

}  // namespace moefuse
