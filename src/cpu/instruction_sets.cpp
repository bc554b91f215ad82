#include "cpu/instruction_sets.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "cpu/backend.h"

namespace moefuse::cpu {

constexpr InstructionSet kScalar = {"scalar", &kScalarKernel, &kScalarKernel, [] { return true; }};

#ifdef __x86_64__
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

bool has_amx() {
  constexpr unsigned kBf16AndTiles = 1U << 22 | 1U << 24;
  unsigned unused = 0;
  unsigned features = 0;
  __get_cpuid_count(7, 0, &unused, &unused, &unused, &features);
  return has_avx512_bf16() && (features & kBf16AndTiles) == kBf16AndTiles;
}

// Asks Linux, once, to let this process use the tiles. Returns 0 or the error.
int tile_refusal() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, from Linux 5.16 on.
  constexpr int kTileData = 18;
  static const int error = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0 ? 0 : errno;
  return error;
}

constexpr std::array<InstructionSet, 5> kInstructionSets = {{
    {"amx", &kAmxKernel, &kAvx512Kernel, [] { return has_amx() && tile_refusal() == 0; }},
    {"avx512_bf16", &kAvx512Bf16Kernel, &kAvx512Kernel, has_avx512_bf16},
    {"avx512", &kAvx512Kernel, &kAvx512Kernel, has_avx512},
    {"avx2", &kAvx2Kernel, &kAvx2Kernel, has_avx2},
    kScalar,
}};

}  // namespace

std::span<const InstructionSet> instruction_sets() { return kInstructionSets; }

// Zen 5 decodes four-bit codes on spare pipes, in the shadow of six tokens' BF16 dot products, so
// a decoded panel only adds work. Zen 4 stores too slowly for such tiles. Of the processors with
// BF16, only Zen 5 has VP2INTERSECT.
bool decodes_nibbles_for_free() { return __builtin_cpu_supports("avx512vp2intersect"); }

std::string why_no_amx() {
  if (!has_amx() || tile_refusal() == 0) return {};
  const std::string cause = tile_refusal() == ENOSPC
                                ? "a thread's signal stack is too small for them"
                                : "they need Linux 5.16 or later, and a sandbox that allows them";
  return "the kernel refused this process the tiles (" +
         std::generic_category().message(tile_refusal()) + "): " + cause;
}
#else
std::span<const InstructionSet> instruction_sets() { return {&kScalar, 1}; }
bool decodes_nibbles_for_free() { return false; }
std::string why_no_amx() { return {}; }
#endif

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
