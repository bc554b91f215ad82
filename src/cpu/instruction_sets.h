// The kernels that this build has, and which of them this processor can run.
#pragma once

#include <span>
#include <string_view>

#include "cpu/kernel.h"

namespace moefuse::cpu {

struct InstructionSet {
  std::string_view name;
  const BandKernel* kernel;
  const BandKernel* fp32_kernel;  // For inputs that BF16 cannot hold.
  bool (*is_available)();
};

// Fastest first.
std::span<const InstructionSet> instruction_sets();

// Whether a panel of decoded four-bit weights only adds work, up to about a hundred tokens.
bool decodes_nibbles_for_free();

}  // namespace moefuse::cpu
