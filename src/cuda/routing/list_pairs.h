#pragma once

#include "formats/pair_list.h"
#include "moefuse/tensor.h"

namespace moefuse::cuda {

// Enqueues one kernel that writes every pair of the list.
void list_pairs(const PairList& list, int device, Stream stream);

}  // namespace moefuse::cuda
