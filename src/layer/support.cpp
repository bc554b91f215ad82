#include "layer/support.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "backend/adaptive.h"
#include "cpu/backend.h"
#include "cuda/backend.h"
#include "layer/checks.h"
#include "moefuse/devices.h"
#include "reference/backend.h"

namespace moefuse {
namespace {

struct SupportRow {
  Format format;
  ActFormat act_format;
  bool automatic;  // kAuto picks the first such row on a GPU with FP8 tensor cores.
};

// The support table. BF16 activations go with every format and have no rows.
constexpr std::array<SupportRow, 14> kSupport = {{
    {Format::kFp8Tensor, ActFormat::kFp8Tensor, true},
    {Format::kFp8Tensor, ActFormat::kFp8Token, true},
    {Format::kFp8Channel, ActFormat::kFp8Token, true},
    {Format::kFp8Block, ActFormat::kFp8Block, true},
    {Format::kMxfp8, ActFormat::kMxfp8, false},
    {Format::kNvfp4, ActFormat::kFp8Token, false},
    {Format::kNvfp4, ActFormat::kAdaptive, false},
    {Format::kNvfp4, ActFormat::kNvfp4, false},
    {Format::kMxfp4, ActFormat::kFp8Token, false},
    {Format::kMxfp4, ActFormat::kAdaptive, false},
    {Format::kMxfp4, ActFormat::kMxfp8, false},
    {Format::kMxfp4, ActFormat::kMxfp4, false},
    {Format::kMxInt4, ActFormat::kFp8Token, false},
    {Format::kMxInt4, ActFormat::kAdaptive, false},
}};

constexpr int kFirstFp8Capability = 89;

constexpr std::array<std::string_view, 2> kGpuBackends = {"hopper", "portable"};

ActFormat automatic_act_format(const Weights& weights, Device device) {
  if (device_info(device).compute_capability < kFirstFp8Capability) return ActFormat::kBf16;
  for (const SupportRow& row : kSupport) {
    if (!row.automatic || row.format != weights.w1.format) continue;
    if (row.act_format == ActFormat::kFp8Tensor && !weights.x_scale) continue;
    if (is_supported(weights.w2.format, row.act_format)) return row.act_format;
  }
  return ActFormat::kBf16;
}

void require_support(std::string_view name, Format format, ActFormat act_format) {
  if (is_supported(format, act_format)) return;
  std::string choices = "bf16";
  for (const SupportRow& row : kSupport) {
    if (row.format == format) choices += message(", ", name_of(row.act_format));
  }
  throw UnsupportedError(message("act_format is ", name_of(act_format), ", but ", name, " is ",
                                 name_of(format), ", which runs with: ", choices));
}

}  // namespace

bool is_supported(Format format, ActFormat act_format) {
  name_of(format);  // These two refuse values outside the enums.
  name_of(act_format);
  if (act_format == ActFormat::kAuto || act_format == ActFormat::kBf16) return true;
  return std::ranges::any_of(kSupport, [&](const SupportRow& row) {
    return row.format == format && row.act_format == act_format;
  });
}

ActFormat resolve_act_format(ActFormat requested, const Weights& weights, Device device) {
  if (requested == ActFormat::kAuto) return automatic_act_format(weights, device);
  require_support("w1", weights.w1.format, requested);
  require_support("w2", weights.w2.format, requested);
  return requested;
}

std::string choose_backend(const std::string& requested, Device device) {
  const std::vector<std::string> available = backends(device);
  if (available.empty()) {
    throw UnsupportedError(message("the weights are on ", device_info(device).name,
                                   "; moefuse needs compute capability 8.0 or later"));
  }
  if (requested == reference::kInPlace && device.type == DeviceType::kCpu) return requested;
  const char* variable = std::getenv("MOEFUSE_BACKEND");
  std::string name = requested.empty() && variable != nullptr ? variable : requested;
  if (name.empty()) return available.front();
  if (std::ranges::count(available, name) != 0) return name;

  const std::string_view source = requested.empty() ? "MOEFUSE_BACKEND" : "backend";
  std::vector<std::string> cpu_backends = cpu::all_backends();
  cpu_backends.emplace_back("reference");
  std::vector<std::string_view> known(kGpuBackends.begin(), kGpuBackends.end());
  known.insert(known.end(), cpu_backends.begin(), cpu_backends.end());
  const bool for_gpu = find_name(source, name, known) < kGpuBackends.size();
  if (requested.empty() && for_gpu != (device.type == DeviceType::kCuda)) return available.front();

  std::string choices;
  for (const std::string& choice : available) choices += (choices.empty() ? "" : ", ") + choice;
  throw UnsupportedError(message(source, " is ", name, ", but the weights are on ", name_of(device),
                                 ", which runs: ", choices));
}

std::unique_ptr<Backend> make_backend(const std::string& name, const LayerSpec& spec,
                                      const ExpertWeights& weights) {
  if (spec.act_format == ActFormat::kAdaptive) {
    const auto in_format = [&](ActFormat format) {
      LayerSpec mode = spec;
      mode.act_format = format;
      mode.is_adaptive = true;
      return make_backend(name, mode, weights);
    };
    return make_adaptive_backend(spec, in_format(ActFormat::kBf16),
                                 in_format(ActFormat::kFp8Token));
  }
#ifdef MOEFUSE_WITH_CUDA
  if (spec.device.type == DeviceType::kCuda) {
    return cuda::make_backend(spec, weights, name == "portable");
  }
#endif
  if (name == "reference") return reference::make_backend(spec);
  if (name == reference::kInPlace) return reference::make_in_place_backend(spec);
  return cpu::make_backend(name, spec, weights);
}

}  // namespace moefuse
