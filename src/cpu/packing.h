// Reorders weights into the bands of cpu/kernel.h.
#pragma once

#include <memory>

#include "backend/backend.h"
#include "cpu/kernel.h"

namespace moefuse::cpu {

// W1 or W2 of every expert. `up` is null unless the matrix is gated.
class PackedWeights {
 public:
  PackedWeights(const Geometry& geometry, const Projection& main, const Projection* up,
                const Allocator& allocate);

  // Takes weights of the format and shape that the constructor saw.
  void pack(const Projection& main, const Projection* up);

  [[nodiscard]] const BandFormat& format() const { return format_; }
  [[nodiscard]] int outputs() const { return outputs_; }
  [[nodiscard]] int band_outputs() const { return band_outputs_; }
  [[nodiscard]] int bands() const { return ceil_div(outputs_, band_outputs_); }

  [[nodiscard]] std::uint8_t* band(int expert, int band) const {
    return memory_.get() + (std::int64_t{expert} * bands() + band) * format_.band_bytes;
  }

 private:
  Geometry geometry_;
  BandFormat format_;
  int outputs_;
  int band_outputs_;
  std::shared_ptr<std::uint8_t> memory_;
};

}  // namespace moefuse::cpu
