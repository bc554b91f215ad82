// GEMM1 of a pass that has adapters, which must be added before the activation. The usual kernels
// run W1 as a plain matrix, and those of kernels.h do the rest.
#pragma once

#include <memory>
#include <vector>

#include "cuda/adapters/kernels.h"
#include "cuda/chain.h"

namespace moefuse::cuda {

class AdapterStage {
 public:
  AdapterStage(const Problem& problem, bool hopper);

  // Whenever the weights have moved.
  void bind();

  [[nodiscard]] std::size_t workspace_size(int tokens, int top_k, const AdapterJob& job) const;

  // Enqueues all from the sort to GEMM2's results. `stored` are the routes to the adapters'
  // experts.
  void run(Chain& chain, const RouteTable& stored, double gpu_share) const;

 private:
  // Gate and up, or one of them, as the first matrix of a layer without an activation.
  struct Plain {
    Plain(Problem from, bool hopper) : problem(std::move(from)), planner(problem, hopper) {}

    Problem problem;
    Planner planner;
  };

  struct Space;
  Space lay_out(Arena& arena, int tokens, int top_k, const AdapterJob& job) const;

  const Problem& problem_;
  bool hopper_;
  std::vector<std::unique_ptr<Plain>> plains_;
};

}  // namespace moefuse::cuda
