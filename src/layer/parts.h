// The tensors that make up a layer's weights, one by one.
#pragma once

#include <string>
#include <vector>

#include "backend/backend.h"
#include "moefuse/layer.h"

namespace moefuse {

struct Part {
  std::string name;  // In messages: "w1 (up).scale".
  std::string key;   // As an ExpertTensor: "w1_up_scale".
  int gemm;
  bool is_packed;  // A back end that packs the matrix can give this part back.
  TensorView& tensor;
};

// All of them, present or not, in a fixed order.
std::vector<Part> parts_of(Weights& weights);

// Checks that `fresh` has the formats, dtypes, shapes and device of `layout`.
void check_same_layout(Weights fresh, Weights layout);

// `shapes` with the addresses and the number of experts of `weights`, which have the same layout.
ExpertWeights placed_weights(ExpertWeights shapes, const Weights& weights);

}  // namespace moefuse
