#pragma once

#include "formats/logits.h"
#include "moefuse/tensor.h"

namespace moefuse::cuda {

struct Queue;

// One of the jobs may be empty. On a few tokens they share a kernel. It releases its successor only
// once its predecessor has ended, so the successor can read the call's inputs at once.
void compute_logits(const LogitsJob& first, const LogitsJob& second, int multiprocessors,
                    const Queue& queue);

// The same, on its own.
void compute_logits(const LogitsJob& job, int device, Stream stream);

}  // namespace moefuse::cuda
