#include "layer/tuner.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdio>
#include <numeric>

#include "backend/cuda_device.h"
#include "backend/memory.h"
#include "cuda/runtime/stopwatch.h"
#include "layer/checks.h"
#include "layer/tuning_file.h"

namespace moefuse {
namespace {

constexpr int kFewestRounds = 5;
constexpr int kMostRounds = 15;
constexpr double kBudgetMicroseconds = 2e5;  // For one shape; kFewestRounds may exceed it.
constexpr double kHopeless = 1.3;            // Times the best, after which a candidate is dropped.
constexpr double kClearWin = 0.985;          // Of the default's time. Less is noise.

constexpr std::array<int, 6> kUsualTopKs = {1, 2, 4, 6, 8, 10};

double median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

// Inputs and buffers on which passes of one shape can be timed.
class Trial {
 public:
  Trial(const LayerState& layer, const PassShape& shape, const TuneOptions& options)
      : layer_(layer), shape_(shape), passes_(std::clamp(kTokensPerSample / shape.tokens, 1, 8)) {
    const LayerSpec& spec = layer.spec;
    const auto send = [&](const auto& values) {
      return upload(values, spec.allocate, spec.device, options.stream);
    };
    std::mt19937 random(shape.tokens);

    // BF16 values of either sign in [0.5, 1). Zeros would draw less power, and so run faster.
    std::vector<std::uint16_t> x(static_cast<std::size_t>(shape.tokens) * spec.hidden);
    std::ranges::generate(x, [&] { return (random() & 0x807FU) | 0x3F00U; });
    x_ = send(x);
    ids_ = send(
        draw_routes(passes_ * shape.tokens, shape.top_k, spec.num_experts, options.skewed, random));
    weights_ = send(std::vector<float>(pairs(), 1.0F / static_cast<float>(shape.top_k)));
    out_ = spec.allocate(x.size() * sizeof(x[0]), spec.device);
    workspace_ =
        spec.allocate(layer.backend.workspace_size(shape.tokens, shape.top_k), spec.device);
#ifdef MOEFUSE_WITH_CUDA
    if (spec.device.type == DeviceType::kCuda) {
      flush_bytes_ = 2 * cuda::device_properties(spec.device.index).l2_bytes;
      flush_ = spec.allocate(flush_bytes_, spec.device);
    }
#endif
    synchronize(spec.device, options.stream);  // The stopwatches have streams of their own.
  }

  [[nodiscard]] Stopwatch stopwatch(const Tactic& tactic) const {
#ifdef MOEFUSE_WITH_CUDA
    if (const Device device = layer_.spec.device; device.type == DeviceType::kCuda) {
      const Stopwatch all_passes = cuda::make_stopwatch(
          device.index, [&](Stream stream) { run(tactic, stream); }, flush_.get(), flush_bytes_);
      return [all_passes, this] { return all_passes() / passes_; };
    }
#endif
    return [tactic, this] {
      const auto start = std::chrono::steady_clock::now();
      run(tactic, nullptr);
      const auto elapsed = std::chrono::steady_clock::now() - start;
      return std::chrono::duration<double, std::micro>(elapsed).count() / passes_;
    };
  }

 private:
  // A sample of a short pass repeats it with other routes, so that no one draw decides.
  static constexpr int kTokensPerSample = 32;

  [[nodiscard]] std::size_t pairs() const {
    return static_cast<std::size_t>(shape_.tokens) * shape_.top_k;
  }

  void run(const Tactic& tactic, Stream stream) const {
    Pass pass{.x = {.experts = 1,
                    .rows = shape_.tokens,
                    .columns = layer_.spec.hidden,
                    .data = reinterpret_cast<const std::uint8_t*>(x_.get()),
                    .stored_rows = shape_.tokens,
                    .block_columns = layer_.spec.hidden},
              .routes = layer_.placement,
              .tactic = tactic,
              .out = out_.get(),
              .workspace = static_cast<std::byte*>(workspace_.get()),
              .stream = stream};
    pass.routes.top_k = shape_.top_k;
    pass.routes.weights = weights_.get();
    for (int index = 0; index < passes_; ++index) {
      pass.routes.ids = ids_.get() + index * pairs();
      layer_.backend.run(pass);
    }
  }

  const LayerState& layer_;
  PassShape shape_;
  int passes_;
  std::shared_ptr<std::uint16_t> x_;
  std::shared_ptr<std::int32_t> ids_;
  std::shared_ptr<float> weights_;
  std::shared_ptr<void> out_;
  std::shared_ptr<void> workspace_;  // Serves every candidate, so none can run out of memory.
  [[maybe_unused]] std::shared_ptr<void> flush_;
  [[maybe_unused]] std::size_t flush_bytes_ = 0;
};

TuneResult measure(const LayerState& layer, const PassShape& shape, const TuneOptions& options) {
  const std::vector<Tactic> tactics = layer.backend.tactics(shape);
  const Trial trial(layer, shape, options);
  std::vector<Stopwatch> stopwatches;
  stopwatches.reserve(tactics.size());
  for (const Tactic& tactic : tactics) stopwatches.push_back(trial.stopwatch(tactic));
  const Race outcome = race(stopwatches);
  return {shape.tokens,         shape.top_k,
          shape.chunk_size,     tactics[outcome.winner],
          outcome.microseconds, outcome.default_microseconds};
}

}  // namespace

Race race(std::span<const Stopwatch> candidates) {
  for (const Stopwatch& warm_up : candidates) warm_up();

  // Candidates take turns, so that a change of clock speed falls on all alike.
  std::vector<std::vector<double>> samples(candidates.size());
  std::vector<std::size_t> running(candidates.size());
  std::iota(running.begin(), running.end(), 0);
  const auto time_of = [&](std::size_t candidate) { return median(samples[candidate]); };
  double spent = 0;
  for (int round = 0; round < kMostRounds; ++round) {
    if (round >= kFewestRounds && spent > kBudgetMicroseconds) break;
    for (const std::size_t candidate : running) {
      spent += samples[candidate].emplace_back(candidates[candidate]());
    }
    if (round == 0) continue;  // One slow sample may be an accident.
    const double best = time_of(std::ranges::min(running, {}, time_of));
    std::erase_if(running, [&](std::size_t candidate) {
      return candidate != 0 && std::ranges::min(samples[candidate]) > kHopeless * best;
    });
  }
  const std::size_t fastest = std::ranges::min(running, {}, time_of);
  const std::size_t winner = time_of(fastest) < kClearWin * time_of(0) ? fastest : 0;
  return {winner, time_of(winner), time_of(0)};
}

std::vector<std::int32_t> draw_routes(int tokens, int top_k, int num_experts, bool skewed,
                                      std::mt19937& random) {
  std::vector<double> popularity(num_experts, 1.0);
  for (int rank = 0; skewed && rank < num_experts; ++rank) popularity[rank] /= rank + 1;
  std::ranges::shuffle(popularity, random);
  std::discrete_distribution<std::int32_t> expert(popularity.begin(), popularity.end());

  std::vector<std::int32_t> ids;
  ids.reserve(static_cast<std::size_t>(tokens) * top_k);
  for (int token = 0; token < tokens; ++token) {
    for (int slot = 0; slot < top_k;) {
      const std::int32_t id = expert(random);
      if (slot < num_experts && std::find(ids.end() - slot, ids.end(), id) != ids.end()) continue;
      ids.push_back(id);
      ++slot;
    }
  }
  return ids;
}

std::vector<TuneResult> MoE::tune(std::span<const int> token_counts, const TuneOptions& options) {
  State& layer = *state_;
  refuse_during_capture("tuning", layer.spec.device, options.stream);
  if (layer.spec.resident_experts > 0) {
    throw UnsupportedError(
        "with resident_experts, tuning would time the copies; tune a layer without it, and load "
        "its tuning file here");
  }
  std::vector<int> top_ks = {layer.top_k_or_default(options.top_k)};
  if (!options.top_k && !layer.router) {
    top_ks.assign(kUsualTopKs.begin(),
                  std::ranges::upper_bound(kUsualTopKs, layer.spec.num_experts));
  }
  std::vector<PassShape> shapes;
  for (const int tokens : token_counts) {
    if (tokens < 1) {
      throw ValueError(message("token_counts holds ", tokens, "; each must be positive"));
    }
    for (const int top_k : top_ks) shapes.push_back(layer.planner->first_pass(tokens, top_k));
    if (shapes.back().tokens > kMaxTunedTokens) {
      throw ValueError(message("token_counts holds ", tokens, "; the limit for a tuned pass is ",
                               kMaxTunedTokens, " tokens"));
    }
  }

  std::vector<TuneResult> results;
  for (const PassShape& shape : shapes) {
    if (options.check_interrupt) options.check_interrupt();
    const std::optional<TuneResult> known = layer.planner->tuned(shape);
    results.push_back(known ? *known : measure(layer, shape, options));
    if (!known) layer.planner->adopt(results.back());
    results.back().measured = !known;
  }
  return results;
}

int MoE::load_tuning(const std::filesystem::path& path) {
  return load_tuning(path, [](const std::string& text) {
    std::fprintf(stderr, "moefuse: warning: %s\n", text.c_str());
  });
}

int MoE::load_tuning(const std::filesystem::path& path, const Warn& warn) {
  const std::vector<TuneResult> results = read_tuning(path, *state_, warn);
  for (const TuneResult& result : results) state_->planner->adopt(result);
  return static_cast<int>(results.size());
}

void MoE::save_tuning(const std::filesystem::path& path) const {
  write_tuning(path, *state_, state_->planner->tuned());
}

}  // namespace moefuse
