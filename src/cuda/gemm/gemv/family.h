// The gemv family, for a token or two on compute capability 9.0. Its two launches also run the
// shared expert, and the second does the last sum.
#pragma once

#include "cuda/gemm/family.h"

namespace moefuse::cuda::gemv {

std::unique_ptr<Family> make_family(const Problem& problem);

}  // namespace moefuse::cuda::gemv
