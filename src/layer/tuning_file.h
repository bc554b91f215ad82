// The tuning file: JSON that holds results for one model of device and one version of the library.
#pragma once

#include <filesystem>
#include <span>
#include <vector>

#include "layer/state.h"

namespace moefuse {

// The longest pass that is tuned. No default slice is longer.
inline constexpr int kMaxTunedTokens = 1 << 20;

// The results for this kind of layer, each checked against the back end's candidates.
std::vector<TuneResult> read_tuning(const std::filesystem::path& path, const LayerState& layer);

// Merges `results` into the file. A damaged or foreign file is refused and left as it is.
void write_tuning(const std::filesystem::path& path, const LayerState& layer,
                  std::span<const TuneResult> results);

}  // namespace moefuse
