// The wgmma family, for compute capability 9.0.
#pragma once

#include "cuda/gemm/family.h"

namespace moefuse::cuda::wgmma {

std::unique_ptr<Family> make_family(const Problem& problem);

}  // namespace moefuse::cuda::wgmma
