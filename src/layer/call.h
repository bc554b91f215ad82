// What the ordinary and the batched call share.
#pragma once

#include <cstdint>
#include <string_view>

#include "layer/checks.h"
#include "layer/state.h"

namespace moefuse {

inline constexpr std::size_t kRowAlignment = 16;

Matrix checked_input(const LayerSpec& spec, const Call& call);

// Each of `values`, shifted right, is in [least, end). On a GPU the host cannot see them, and the
// kernels cope with any.
void check_host_range(std::string_view name, const TensorView& values, int shift,
                      std::int64_t least, std::int64_t end, std::string_view what = "ids");

void check_workspace(const LayerState& layer, const Call& call, int tokens, int top_k);
void check_no_overlap(const Call& call);

// The address of element `index`, or null for an absent tensor.
template <typename T = void>
T* element_at(const TensorView& tensor, std::int64_t index) {
  if (!tensor.present()) return nullptr;
  return reinterpret_cast<T*>(static_cast<std::byte*>(tensor.data) + index * size_of(tensor.dtype));
}

// A checked call of at least one token, cut into passes. Both tactics are settled before any work
// starts, since a forced one may be refused.
class Passes {
 public:
  Passes(const LayerState& layer, const Call& call, const Matrix& x, int top_k,
         int expected_rows = 0);

  [[nodiscard]] int stride() const { return full_.tokens; }
  [[nodiscard]] const WorkspaceLayout& workspace() const { return workspace_; }

  // The pass from token `first`, whose results start at row `first_row` of `out`. It lacks routes.
  [[nodiscard]] Pass at(std::int64_t first, std::int64_t first_row, bool finalize) const;

 private:
  const LayerState& layer_;
  const Call& call_;
  const Matrix& x_;
  PassShape full_;
  Tactic full_tactic_;
  Tactic last_tactic_;
  WorkspaceLayout workspace_;
};

}  // namespace moefuse
