// The mma.sync family: every batch size on GPUs without wgmma, and few rows per expert on Hopper.
#pragma once

#include "cuda/gemm/family.h"

namespace moefuse::cuda::mma {

std::unique_ptr<Family> make_family(const Problem& problem);

}  // namespace moefuse::cuda::mma
