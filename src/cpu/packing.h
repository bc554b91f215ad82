// Reorders weights into the bands of cpu/kernel.h, and back.
#pragma once

#include "backend/backend.h"
#include "cpu/kernel.h"

namespace moefuse::cpu {

// Linux may decline.
void ask_for_huge_pages(void* memory, std::size_t bytes);

// W1 or W2 of every expert. An expert's row is its bands.
class PackedWeights {
 public:
  PackedWeights(const Geometry& geometry, const GemmSource& shape);

  void bind(std::byte* rows, int experts);

  // These take weights of the format and shape that the constructor saw.
  void pack(int first_row, const GemmSource& source);
  void unpack(int first_row, const GemmSource& out) const;

  [[nodiscard]] std::size_t row_bytes() const { return format_.band_bytes * bands(); }
  [[nodiscard]] const BandFormat& format() const { return format_; }
  [[nodiscard]] int outputs() const { return outputs_; }
  [[nodiscard]] int band_outputs() const { return band_outputs_; }
  [[nodiscard]] int bands() const { return ceil_div(outputs_, band_outputs_); }

  [[nodiscard]] std::uint8_t* band(int expert, int band) const {
    return rows_ + (std::int64_t{expert} * bands() + band) * format_.band_bytes;
  }

 private:
  template <bool kPacks>
  void transfer(int first_row, const GemmSource& plain) const;

  Geometry geometry_;
  BandFormat format_;
  int outputs_;
  int band_outputs_;
  std::uint8_t* rows_ = nullptr;
};

}  // namespace moefuse::cpu
