// Picks the fastest of a back end's candidates by timing them on made-up input.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <random>
#include <span>
#include <vector>

#include "layer/state.h"

namespace moefuse {

// Runs one candidate once and returns the microseconds it took.
using Stopwatch = std::function<double()>;

struct Race {
  std::size_t winner = 0;
  double microseconds = 0;  // Medians.
  double default_microseconds = 0;
};

// The first candidate is the default, and stays unless another is clearly faster.
Race race(std::span<const Stopwatch> candidates);

// Global ids [tokens, top_k], distinct within a token if there are enough experts. With `skewed`,
// the expert of rank r is drawn in proportion to 1 / r.
std::vector<std::int32_t> draw_routes(int tokens, int top_k, int num_experts, bool skewed,
                                      std::mt19937& random);

}  // namespace moefuse
