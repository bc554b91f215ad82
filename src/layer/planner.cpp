#include "layer/planner.h"

#include <algorithm>
#include <limits>
#include <mutex>

#include "backend/memory.h"
#include "layer/checks.h"

namespace moefuse {
namespace {

constexpr std::array<std::string_view, 4> kKernelNames = {"host", "mma", "wgmma", "gemv"};

constexpr int kIntMax = std::numeric_limits<int>::max();

// Longer default passes would be no faster.
constexpr int kLongestDefaultSlice = 1 << 20;

std::tuple<int, int, int> key_of(const PassShape& shape) {
  return {shape.top_k, shape.chunk_size, shape.tokens};
}

void check_chunk_table(const std::vector<ChunkEntry>& table) {
  for (std::size_t row = 0; row < table.size(); ++row) {
    const std::int64_t previous = row == 0 ? 0 : table[row - 1].token_boundary;
    if (table[row].token_boundary > previous && table[row].chunk_size > 0) continue;
    throw ValueError(message("chunk_table[", row, "] is (", table[row].token_boundary, ", ",
                             table[row].chunk_size,
                             "); both must be positive, and the boundaries must rise"));
  }
}

std::string text_of(const Tactic& tactic) {
  return message("(", name_of(tactic.kernel), ", ", tactic.tile_tokens, ", ", tactic.gemm1_split,
                 ", ", tactic.gemm2_split, ")");
}

}  // namespace

std::string_view name_of(Kernel kernel) {
  return name_at("kernel", static_cast<std::size_t>(kernel), kKernelNames);
}

Kernel parse_kernel(std::string_view name) {
  return static_cast<Kernel>(find_name("kernel", name, kKernelNames));
}

Planner::Planner(const Backend& backend, const LayerOptions& options, const Extras& extras)
    : backend_(backend),
      extras_(extras),
      has_router_(options.router.has_value()),
      shared_experts_(options.shared_experts),
      chunk_table_(options.chunk_table),
      given_slice_(options.slice_tokens) {
  check_chunk_table(chunk_table_);
  if (given_slice_ && *given_slice_ < 0) {
    throw ValueError(
        message("slice_tokens is ", *given_slice_, "; it must be positive, or 0 for one pass"));
  }
  set_adapters(std::nullopt);
}

void Planner::set_adapters(const std::optional<AdapterJob>& job) {
  adapters_ = job;
  for (int top_k = 1; top_k <= kMaxTopK; ++top_k) {
    slice_tokens_[top_k] = given_slice_ ? *given_slice_ : default_slice(top_k);
    if (slice_tokens_[top_k] == 0) slice_tokens_[top_k] = kIntMax;
  }
}

// The routed back end's share comes last, and is not taken: a call asks for its size only once.
WorkspaceLayout Planner::cut(Arena& arena, int tokens, int top_k) const {
  const std::size_t rows = tokens;
  const std::size_t routes = has_router_ ? rows * top_k : 0;
  WorkspaceLayout layout{arena.take<std::int32_t>(std::max(routes, rows)),
                         arena.take<float>(routes), arena.take<float>(rows * extras_.logits)};
  if (extras_.shared != nullptr) {
    layout.gate_logits = arena.take<float>(rows);
    layout.shared_rows = arena.take<std::uint16_t>(rows * extras_.hidden);
    layout.shared_backend = arena.take<std::byte>(extras_.shared->workspace_size(tokens, 0));
  }
  layout.backend = arena.take<std::byte>(0);
  return layout;
}

std::size_t Planner::pass_bytes(int tokens, int top_k, bool adapted) const {
  Arena arena;
  cut(arena, tokens, top_k);
  return kAlignment + arena.size() + backend_.workspace_size(tokens, top_k) +
         (adapted && adapters_ ? backend_.adapter_workspace_size(tokens, top_k, *adapters_) : 0);
}

int Planner::default_slice(int top_k) const {
  int tokens = 0;
  for (int step = kLongestDefaultSlice; step > 0 && tokens < kLongestDefaultSlice; step /= 2) {
    if (pass_bytes(tokens + step, top_k, true) < kDefaultWorkspaceLimit) tokens += step;
  }
  constexpr int kRound = 256;
  return tokens > kRound ? tokens / kRound * kRound : std::max(tokens, 1);
}

PassShape Planner::first_pass(std::int64_t tokens, int top_k) const {
  if (top_k < 1 || top_k > kMaxTopK) {
    throw ValueError(message("top_k is ", top_k, "; it must be from 1 to ", kMaxTopK));
  }
  if (tokens < 0 || tokens > kIntMax) {
    throw ValueError(message("the token count is ", tokens, "; it must be from 0 to ", kIntMax));
  }
  PassShape shape{.tokens = std::min(static_cast<int>(tokens), slice_tokens_[top_k]),
                  .top_k = top_k};
  if (const int most = kIntMax / (top_k + shared_experts_); shape.tokens > most) {
    throw ValueError(message("a pass would have ", shape.tokens, " tokens; with top_k ", top_k,
                             ", slice_tokens must be from 1 to ", most));
  }
  for (const ChunkEntry& entry : chunk_table_) {
    shape.chunk_size = entry.chunk_size;
    if (tokens <= entry.token_boundary) break;
  }
  return shape;
}

std::size_t Planner::workspace_size(std::int64_t max_tokens, int top_k, bool adapted) const {
  const int tokens = first_pass(max_tokens, top_k).tokens;
  if (tokens == 0) return 0;
  std::size_t bytes = pass_bytes(tokens, top_k, adapted);
  // Calls with fewer slots have longer default slices, which can need slightly more.
  for (int fewer = 1; tokens < max_tokens && fewer < top_k; ++fewer) {
    bytes = std::max(bytes, pass_bytes(first_pass(max_tokens, fewer).tokens, fewer, adapted));
  }
  return bytes;
}

WorkspaceLayout Planner::lay_out(void* workspace, const PassShape& first) const {
  const auto address = reinterpret_cast<std::uintptr_t>(workspace);
  Arena arena(static_cast<std::byte*>(workspace) + (round_up(address, kAlignment) - address));
  return cut(arena, first.tokens, first.top_k);
}

bool Planner::is_candidate(const Tactic& tactic, const PassShape& shape) const {
  return std::ranges::count(backend_.tactics(shape), tactic) != 0;
}

PassPlan Planner::plan_pass(const PassShape& shape) const {
  const std::shared_lock lock(mutex_);
  if (forced_) {
    if (is_candidate(*forced_, shape)) return {.tokens = shape.tokens, .tactic = *forced_};
    std::string choices;
    for (const Tactic& tactic : backend_.tactics(shape)) choices += message(" ", text_of(tactic));
    throw ValueError(message("the forced tactic is ", text_of(*forced_), ", but a pass of ",
                             shape.tokens, " tokens with top_k ", shape.top_k, " runs:", choices));
  }
  if (const auto next = tuned_.lower_bound(key_of(shape));
      next != tuned_.end() && shape.expected_rows == 0) {
    const auto& [result, fewest_tokens] = next->second;
    if (result.top_k == shape.top_k && result.chunk_size == shape.chunk_size &&
        fewest_tokens <= shape.tokens) {
      return {.tokens = shape.tokens, .tactic = result.tactic, .tuned = true};
    }
  }
  return {.tokens = shape.tokens, .tactic = backend_.default_tactic(shape)};
}

void Planner::force(std::optional<Tactic> tactic) {
  if (tactic) name_of(tactic->kernel);  // Refuses a value outside the enum.
  const std::unique_lock lock(mutex_);
  forced_ = tactic;
}

void Planner::adopt(const TuneResult& result) {
  const PassShape measured{result.tokens, result.top_k, result.chunk_size};
  // The measurement says only that its tactic beats this default, so it reaches no further.
  const Tactic beaten = backend_.default_tactic(measured);
  PassShape below = measured;
  do {
    --below.tokens;
  } while (below.tokens > measured.tokens / 2 && backend_.default_tactic(below) == beaten &&
           (result.tactic == beaten || is_candidate(result.tactic, below)));
  const std::unique_lock lock(mutex_);
  tuned_.insert_or_assign(key_of(measured), Tuned{result, below.tokens + 1});
}

std::optional<TuneResult> Planner::tuned(const PassShape& shape) const {
  const std::shared_lock lock(mutex_);
  const auto found = tuned_.find(key_of(shape));
  if (found == tuned_.end()) return std::nullopt;
  return found->second.result;
}

std::vector<TuneResult> Planner::tuned() const {
  const std::shared_lock lock(mutex_);
  std::vector<TuneResult> results;
  results.reserve(tuned_.size());
  for (const auto& entry : tuned_) results.push_back(entry.second.result);
  return results;
}

}  // namespace moefuse
