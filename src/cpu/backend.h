// The vectorised CPU back ends: one for each instruction set.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "backend/backend.h"

namespace moefuse::cpu {

// Fastest first.
std::vector<std::string> all_backends();

// Those that this processor and its operating system can run.
std::vector<std::string> available_backends();

// Why a processor that has AMX cannot use it. Otherwise empty.
std::string why_no_amx();

// `name` is one of available_backends(). The weights are packed, and none is borrowed.
std::unique_ptr<Backend> make_backend(std::string_view name, const LayerSpec& spec,
                                      const ExpertWeights& weights);

}  // namespace moefuse::cpu
