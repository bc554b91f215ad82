// What runs where: the choice of back end and of activation format.
#pragma once

#include <memory>
#include <string>

#include "backend/backend.h"
#include "moefuse/layer.h"

namespace moefuse {

// Replaces kAuto, and refuses a format that the support table lacks for either matrix.
ActFormat resolve_act_format(ActFormat requested, const Weights& weights, Device device);

// `requested`, else $MOEFUSE_BACKEND if it is for this kind of device, else the default.
std::string choose_backend(const std::string& requested, Device device);

// `name` comes from choose_backend().
std::unique_ptr<Backend> make_backend(const std::string& name, const LayerSpec& spec,
                                      const ExpertWeights& weights);

}  // namespace moefuse
