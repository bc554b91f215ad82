// The tuning file: JSON that holds results for one model of device. Every later release reads it.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "layer/state.h"

namespace moefuse {

// The longest pass that is tuned. No default slice is longer.
inline constexpr int kMaxTunedTokens = 1 << 20;

// The results for this kind of layer. Those whose tactic is no candidate go to `warn` instead.
std::vector<TuneResult> read_tuning(const std::filesystem::path& path, const LayerState& layer,
                                    const Warn& warn);

// Merges `results` into the file, keeping every other entry as it is. A damaged or foreign file is
// refused and left alone.
void write_tuning(const std::filesystem::path& path, const LayerState& layer,
                  std::span<const TuneResult> results);

}  // namespace moefuse
