#include "layer/spec.h"

#include <algorithm>

#include "backend/adaptive.h"
#include "backend/memory.h"
#include "layer/checks.h"

namespace moefuse {
namespace {

constexpr int kMaxSharedExperts = 32;
constexpr int kMaxExperts = 1 << 15;  // What the 16 signed bits of a packed route can name.

void check_expert_map(const LayerOptions& options, const LayerSpec& spec) {
  const std::vector<std::int32_t>& map = options.expert_map;
  if (options.expert_offset != 0) {
    throw ValueError(message("expert_offset is ", options.expert_offset,
                             " and expert_map is given too; give one of them"));
  }
  if (std::ssize(map) != spec.num_experts) {
    throw ValueError(message("expert_map has ", map.size(), " entries, but num_experts is ",
                             spec.num_experts, "; it needs one for each global id"));
  }
  std::vector<int> owners(spec.routed_experts, -1);
  for (int id = 0; id < spec.num_experts; ++id) {
    const int local = map[id];
    if (local == -1) continue;
    if (local < 0 || local >= spec.routed_experts) {
      throw ValueError(message("expert_map[", id, "] is ", local, "; it must be -1 or one of the ",
                               spec.routed_experts, " local experts"));
    }
    if (owners[local] != -1) {
      throw ValueError(message("expert_map sends both ", owners[local], " and ", id,
                               " to local expert ", local, "; each must appear exactly once"));
    }
    owners[local] = id;
  }
  if (const auto unused = std::ranges::find(owners, -1); unused != owners.end()) {
    throw ValueError(message("expert_map omits local expert ", unused - owners.begin(),
                             "; each must appear exactly once"));
  }
}

void check_expert_range(const LayerOptions& options, const LayerSpec& spec) {
  const std::int64_t offset = options.expert_offset;
  if (offset >= 0 && offset + spec.routed_experts <= spec.num_experts) return;
  throw ValueError(message("expert_offset is ", offset, " and w1 holds ", spec.routed_experts,
                           " routed experts, but num_experts is ", spec.num_experts,
                           "; the local experts must lie in [0, num_experts)"));
}

int resident_experts(const LayerOptions& options, const LayerSpec& spec) {
  if (!options.resident_experts) return 0;
  const int resident = *options.resident_experts;
  if (spec.device.type != DeviceType::kCuda) {
    throw ValueError(
        "resident_experts is given, but the layer is on the CPU; name a GPU as device");
  }
  // One row is filled while another is multiplied.
  const int least =
      std::min(std::max(options.router ? options.router->top_k : 0, 2), spec.routed_experts);
  if (resident < least || resident > spec.routed_experts) {
    throw ValueError(message("resident_experts is ", resident, "; it must be from ", least,
                             " (top_k, and at least 2) to ", spec.routed_experts,
                             " (the local experts)"));
  }
  if (!options.expert_tensors.empty()) {
    throw UnsupportedError(
        "expert_tensors is given, but a layer with resident_experts owns its rows");
  }
  return resident;
}

}  // namespace

LayerSpec layer_spec(const LayerOptions& options, const ExpertWeights& weights,
                     ActFormat act_format, Device device) {
  const int given = weights.down.weights.experts;
  if (given > kMaxStoredExperts) {
    throw ValueError(message("w1 holds ", given, " experts; the limit is ", kMaxStoredExperts));
  }
  const int stored = options.capacity.value_or(given);
  if (stored < given || stored > kMaxStoredExperts) {
    throw ValueError(message("capacity is ", stored, "; it must be from ", given,
                             ", the experts in w1, to ", kMaxStoredExperts));
  }
  const int most_shared = std::min(stored - 1, kMaxSharedExperts);
  if (options.shared_experts < 0 || options.shared_experts > most_shared) {
    throw ValueError(message("shared_experts is ", options.shared_experts, "; with ", stored,
                             " experts in w1 it must be from 0 to ", most_shared));
  }
  if (act_format == ActFormat::kAdaptive && options.batch_invariant) {
    throw ValueError(
        "batch_invariant is set, but with act_format adaptive a token's result depends on the size "
        "of its batch; use bf16 or fp8_token");
  }
  const int routed = stored - options.shared_experts;
  const bool mapped = !options.expert_map.empty();
  LayerSpec spec{
      .device = device,
      .hidden = weights.down.weights.rows,
      .intermediate = weights.down.weights.columns,
      .num_experts = options.num_experts.value_or(mapped ? options.expert_map.size() : routed),
      .routed_experts = routed,
      .shared_experts = options.shared_experts,
      .activation = options.activation.kind,
      .act_format = act_format,
      .least_fp8_rows = least_fp8_rows(weights),
      .allow_requantize = options.allow_requantize,
      .weight_on_input = options.weight_on_input,
      .batch_invariant = options.batch_invariant,
      .allocate = options.allocate ? options.allocate : allocate_memory};
  if (spec.num_experts > kMaxExperts) {
    throw ValueError(message("num_experts is ", spec.num_experts, "; the limit is ", kMaxExperts));
  }
  if (mapped) {
    check_expert_map(options, spec);
  } else {
    check_expert_range(options, spec);
  }
  spec.resident_experts = resident_experts(options, spec);
  return spec;
}

}  // namespace moefuse
