#include "cpu/instruction_sets.h"

#include <algorithm>
#include <array>

#include "cpu/backend.h"

namespace moefuse::cpu {
namespace {

// __builtin_cpu_supports also checks that the operating system saves the registers. Every
// processor with AVX2 and FMA has F16C.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool has_avx512_bf16() {
  return has_avx512() && __builtin_cpu_supports("avx512bf16") &&
         __builtin_cpu_supports("avx512vbmi");
}

constexpr std::array<InstructionSet, 4> kInstructionSets = {{
    {"avx512_bf16", &kAvx512Bf16Kernel, &kAvx512Kernel, has_avx512_bf16},
    {"avx512", &kAvx512Kernel, &kAvx512Kernel, has_avx512},
    {"avx2", &kAvx2Kernel, &kAvx2Kernel, has_avx2},
    {"scalar", &kScalarKernel, &kScalarKernel, [] { return true; }},
}};

}  // namespace

std::span<const InstructionSet> instruction_sets() { return kInstructionSets; }

// Zen 5 decodes four-bit codes on spare pipes, in the shadow of six tokens' BF16 dot products, so
// a decoded panel only adds work. Zen 4 stores too slowly for such tiles. Of the processors with
// BF16, only Zen 5 has VP2INTERSECT.
bool decodes_nibbles_for_free() { return __builtin_cpu_supports("avx512vp2intersect"); }

std::vector<std::string> all_backends() {
  std::vector<std::string> names(instruction_sets().size());
  std::ranges::transform(instruction_sets(), names.begin(), &InstructionSet::name);
  return names;
}

std::vector<std::string> available_backends() {
  std::vector<std::string> names;
  for (const InstructionSet& set : instruction_sets()) {
    if (set.is_available()) names.emplace_back(set.name);
  }
  return names;
}

}  // namespace moefuse::cpu
