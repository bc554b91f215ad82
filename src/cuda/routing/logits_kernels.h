// The three kernels of the router's GEMM. Those that take two jobs take an empty second one too,
// and a job's bits never depend on the other.
#pragma once

#include "cuda/routing/logits.h"

namespace moefuse::cuda {

// For jobs of one token or one expert.
void logits_by_dots(const LogitsJob& first, const LogitsJob& second, int multiprocessors,
                    const Queue& queue);

// For any jobs of one depth. A token's bits do not depend on the batch.
void logits_by_mma(const LogitsJob& first, const LogitsJob& second, int multiprocessors,
                   bool is_hopper, const Queue& queue);

// For BF16 on Hopper.
void logits_by_wgmma(const LogitsJob& job, int multiprocessors, const Queue& queue);

inline bool is_wide(const LogitsJob& job) {
  return job.experts > 0 &&
         (job.weight_dtype != DType::kBFloat16 || job.input_dtype != DType::kBFloat16);
}

}  // namespace moefuse::cuda
