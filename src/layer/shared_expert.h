// A layer's shared expert: one more set of rows, with a back end of its own, that every token uses.
#pragma once

#include "formats/logits.h"
#include "layer/expert_rows.h"

namespace moefuse {

class SharedState {
 public:
  // Errors begin with "shared expert: ".
  SharedState(const SharedExpert& shared, const LayerOptions& layer, const ExpertRows& routed,
              Stream stream);

  [[nodiscard]] const LayerSpec& spec() const { return rows_.spec(); }
  [[nodiscard]] const Backend& backend() const { return rows_.backend(); }
  [[nodiscard]] ExpertRows& rows() { return rows_; }

  // Without its tokens. Empty if there is no gate.
  [[nodiscard]] const LogitsJob& gate() const { return gate_; }

  // Refuses quantised x that it cannot take.
  void check_input(const QuantizedView& x) const;

 private:
  ExpertRows rows_;
  LogitsJob gate_;
};

}  // namespace moefuse
