// Chooses among the kernel families' tactics, from shapes alone.
#pragma once

#include <memory>
#include <vector>

#include "cuda/gemm/family.h"

namespace moefuse::cuda {

class Planner {
 public:
  // `problem` must outlive it. Without `hopper`, only the families that every GPU has take part.
  Planner(const Problem& problem, bool hopper);

  [[nodiscard]] Tactic choose(const PassShape& shape) const;
  [[nodiscard]] std::vector<Tactic> candidates(const PassShape& shape) const;

  // `tactic` is one of the candidates.
  [[nodiscard]] const Family& family_of(const Tactic& tactic) const;

  [[nodiscard]] const std::vector<std::unique_ptr<Family>>& families() const { return families_; }

 private:
  [[nodiscard]] std::size_t cheapest(const PassShape& shape) const;

  std::vector<std::unique_ptr<Family>> families_;
};

}  // namespace moefuse::cuda
