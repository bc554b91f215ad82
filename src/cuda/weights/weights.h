// One GEMM's weights on the GPU: the choice of policy, and the copies and tables that it needs.
#pragma once

#include <memory>

#include "backend/backend.h"
#include "cuda/gemm/gemm.h"

namespace moefuse::cuda {

class DeviceWeights {
 public:
  // `second` is the up projection of a gated W1, and null otherwise. Nothing is loaded yet.
  DeviceWeights(const LayerSpec& spec, const Projection& first, const Projection* second);

  // Throws if load() could not keep the projection's values exactly, and may not round them.
  void require_packable(const char* name, const Projection& projection, Stream stream) const;

  void load(const Projection& first, const Projection* second, Stream stream);

  [[nodiscard]] const GemmWeights& view() const { return view_; }
  void set_activation(ActivationKind kind, const ActivationParams* params);

 private:
  GemmWeights view_;
  bool may_round_;
  int* flag_ = nullptr;
  std::shared_ptr<void> memory_;
};

}  // namespace moefuse::cuda
