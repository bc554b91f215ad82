// The gemv family, for a few tokens on compute capability 9.0. Its two launches are a whole block:
// the first also chooses the routes, the second also combines, and both run the shared expert.
#pragma once

#include "cuda/gemm/family.h"

namespace moefuse::cuda::gemv {

std::unique_ptr<Family> make_family(const Problem& problem);

}  // namespace moefuse::cuda::gemv
