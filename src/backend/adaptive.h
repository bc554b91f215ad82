// ActFormat::kAdaptive: two back ends of one kind read the same rows, each in one activation
// format.
#pragma once

#include <memory>

#include "backend/backend.h"

namespace moefuse {

// The mean rows of an expert from which a pass is large.
int least_fp8_rows(const ExpertWeights& weights);

// The format in which a pass runs. It follows from the shape alone, and is the same on every
// device.
ActFormat act_format_of(const LayerSpec& spec, const PassShape& shape);

// `large` runs in kFp8Token and owns the layout of the rows. `small` runs in kBf16.
std::unique_ptr<Backend> make_adaptive_backend(const LayerSpec& spec,
                                               std::unique_ptr<Backend> small,
                                               std::unique_ptr<Backend> large);

}  // namespace moefuse
