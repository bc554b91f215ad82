#include <array>
#include <cmath>
#include <limits>

#include "layer/checks.h"
#include "layer/spec.h"

namespace moefuse {
namespace {

constexpr std::array<std::string_view, 12> kActivationNames = {
    "swiglu", "geglu", "geglu_tanh", "swiglu_step", "situ",          "relu2",
    "relu",   "gelu",  "silu",       "identity",    "clamped_relu2", "powlu"};
constexpr std::array<std::string_view, 3> kGateUpNames = {"gate_first", "up_first", "interleaved"};

constexpr float kNoLimit = std::numeric_limits<float>::infinity();

ActivationParams defaults(ActivationKind kind) {
  if (kind == ActivationKind::kSitu) return {1.0F, 1.0F, kNoLimit};
  if (kind == ActivationKind::kPowlu) return {2.5F, 0.0F, kNoLimit};
  if (kind == ActivationKind::kClampedRelu2) return {1.0F, 0.0F, 0.5F};
  return {1.0F, 0.0F, kind == ActivationKind::kSwigluStep ? 7.0F : kNoLimit};
}

template <typename Rule>
void check_constant(std::string_view name, const std::vector<float>& values, ActivationKind kind,
                    bool exists, std::string_view rule_text, const Rule& rule) {
  if (!values.empty() && !exists) {
    throw ValueError(message("activation ", name_of(kind), " has no ", name, "; leave it unset"));
  }
  for (std::size_t expert = 0; expert < values.size(); ++expert) {
    if (rule(values[expert])) continue;
    throw ValueError(message("activation ", name, " is ", values[expert],
                             values.size() > 1 ? message(" for expert ", expert) : "",
                             "; it must be ", rule_text));
  }
}

}  // namespace

std::string_view name_of(ActivationKind activation) {
  return name_at("activation", static_cast<std::size_t>(activation), kActivationNames);
}

std::string_view name_of(GateUp order) {
  return name_at("gate_up", static_cast<std::size_t>(order), kGateUpNames);
}

ActivationKind parse_activation(std::string_view name) {
  return static_cast<ActivationKind>(find_name("activation", name, kActivationNames));
}

GateUp parse_gate_up(std::string_view name) {
  return static_cast<GateUp>(find_name("gate_up", name, kGateUpNames));
}

void validate(const Activation& activation) {
  const ActivationKind kind = activation.kind;
  name_of(kind);  // Refuses a value outside the enum.
  const bool divides = kind == ActivationKind::kSitu;
  const bool shaped = divides || kind == ActivationKind::kSwiglu;
  const auto usable = [&](float value) { return std::isfinite(value) && (!divides || value != 0); };
  const auto positive = [](float value) { return value > 0; };
  const std::string_view rule = divides ? "finite and not zero" : "finite";
  const bool is_powlu = kind == ActivationKind::kPowlu;
  check_constant("alpha", activation.alpha, kind, shaped || is_powlu, rule, usable);
  if (is_powlu) check_constant("alpha", activation.alpha, kind, true, "positive", positive);
  check_constant("beta", activation.beta, kind, shaped, rule, usable);
  if (kind == ActivationKind::kClampedRelu2) {  // It needs the limit's reciprocal too.
    return check_constant("limit", activation.limit, kind, true, "from 1e-30 to 1e30",
                          [](float value) { return value >= 1e-30F && value <= 1e30F; });
  }
  check_constant("limit", activation.limit, kind,
                 shaped || is_powlu || kind == ActivationKind::kSwigluStep, "positive", positive);
}

std::vector<ActivationParams> activation_params(const Activation& activation, int experts) {
  validate(activation);
  std::vector<ActivationParams> params(experts, defaults(activation.kind));
  const auto fill = [&](std::string_view name, const std::vector<float>& values,
                        float ActivationParams::*field) {
    if (values.empty()) return;
    if (values.size() != 1 && values.size() != params.size()) {
      throw ValueError(message("activation ", name, " has ", values.size(),
                               " values; it must have 1, or one for each of the ", experts,
                               " experts in w1"));
    }
    for (int expert = 0; expert < experts; ++expert) {
      params[expert].*field = values[expert % values.size()];
    }
  };
  fill("alpha", activation.alpha, &ActivationParams::alpha);
  fill("beta", activation.beta, &ActivationParams::beta);
  fill("limit", activation.limit, &ActivationParams::limit);
  return params;
}

}  // namespace moefuse
