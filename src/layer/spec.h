// Validates what a layer is built from into what a back end is built from.
#pragma once

#include "backend/backend.h"
#include "moefuse/layer.h"

namespace moefuse {

// Checks the weights against each other, and splits W1 into gate and up. Waits for `stream`.
ExpertWeights expert_weights(const Weights& weights, ActivationKind activation, GateUp order,
                             ActFormat act_format, Stream stream);

// Checks the options against the weights.
LayerSpec layer_spec(const LayerOptions& options, const ExpertWeights& weights,
                     ActFormat act_format, Device device);

// The constants of each of `experts` experts, with the defaults filled in.
std::vector<ActivationParams> activation_params(const Activation& activation, int experts);

}  // namespace moefuse
