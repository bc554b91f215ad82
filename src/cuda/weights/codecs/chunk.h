// The packed weight layout, which wgmma and mma.sync share.
//
//   strip   16 rows: the row operand of one warp's MMA
//   unit    two strips: 16 gate rows and their up rows, or 32 rows when not gated
//   slab    a unit's 32 columns
//   chunk   two slabs' codes, and then their scales
//
// Packed weights are [expert][unit][chunk], padded with zeros to whole units and chunks. A slab is
// four fragments of 16 x 16, numbered 2 * (column / 16) + strip. Lane 4 * g + t of a warp holds
// four registers of each, with two adjacent columns in a register:
//
//                  columns 2t, 2t+1    columns 2t+8, 2t+9
//     row g           register 0           register 2
//     row g + 8       register 1           register 3
//
// Codes are stored lane by lane, so that one 16-byte load feeds several MMAs.
//
// A codec is a type with:
//   kCodeBytes, scale_bytes(layout)   the two parts of a chunk
//   code_word(source, index)          word `index` of the codes
//   scale_word(source, index)         word `index` of the scales
//   load(chunk, slab, lane, layout)   a lane's share of a slab, as stored
//   decode(stored, layout)            the same as BF16 fragments
//   gain(largest)                     a power of two that decoding leaves out, for an expert whose
//                                     largest scale over codes that are not zero is `largest`
//   keeps(scale, gain)                whether a scale block with that scale decodes exactly, if
//                                     kGainNeedsScales
//   code_at(chunk, at), scale_at(chunk, at, layout, gain)
//                                     the bits that went in, unless kMayLose and packing lost them
//
// The codecs of to_fp8.h give FP8 fragments, which are twice as deep. Those of from_fp8_layout.h
// only decode.
#pragma once

#include <cstdint>

#include "cuda/weights/codecs/bf16x2.h"
#include "formats/matrix.h"

namespace moefuse::cuda {

inline constexpr int kStripRows = 16;
inline constexpr int kSlabDepth = 32;
inline constexpr int kChunkInputBytes = 128;  // Of the input row that a chunk multiplies.

template <int kCount>
struct alignas(kCount < 4 ? 4 * kCount : 16) Words {
  std::uint32_t word[kCount];
};

template <typename T>
MOEFUSE_HD T load_as(const std::uint8_t* base, int index) {
  return reinterpret_cast<const T*>(base)[index];
}

struct Slab {
  std::uint32_t fragment[4][4];
};

// The order of every 16 columns, in FP8 weights and in their input alike: the first eight and the
// last eight take turns, `run` columns at a time. Only an adaptive layer's is not the natural one.
struct ColumnOrder {
  std::uint8_t run = 8;

  [[nodiscard]] MOEFUSE_HD bool is_natural() const { return run == 8; }
  [[nodiscard]] MOEFUSE_HD int column_at(int place) const {
    return place / 16 * 16 + place % 16 / (2 * run) * run + place % run + place / run % 2 * 8;
  }
  [[nodiscard]] MOEFUSE_HD int place_of(int column) const {
    return column / 16 * 16 + column % 8 / run * 2 * run + column % run + column / 8 % 2 * run;
  }
};

// What a codec leaves open. All but the order concerns int4 alone.
struct ScaleLayout {
  DType dtype = DType::kBFloat16;
  bool zero_points = false;
  bool per_slab = true;  // Otherwise one set of scales serves the chunk.
  ColumnOrder order;
};

// A place in a chunk.
struct Position {
  int strip;
  int row;
  int column;

  [[nodiscard]] MOEFUSE_HD Position right(int columns) const {
    return {strip, row, column + columns};
  }

  // What position_of() takes.
  [[nodiscard]] MOEFUSE_HD int slab() const { return column / kSlabDepth; }
  [[nodiscard]] MOEFUSE_HD int fragment() const { return column / 16 % 2 * 2 + strip; }
  [[nodiscard]] MOEFUSE_HD int lane() const { return row % 8 * 4 + column % 8 / 2; }
  [[nodiscard]] MOEFUSE_HD int reg() const { return column / 8 % 2 * 2 + row / 8; }

  // Among the four rows that a lane has: [strip][row g, row g + 8].
  [[nodiscard]] MOEFUSE_HD int lane_row() const { return strip * 2 + row / 8; }
};

// Where half `half` of register `reg` of a lane's fragment comes from.
MOEFUSE_HD constexpr Position position_of(int slab, int fragment, int lane, int reg, int half) {
  return {fragment % 2, lane / 4 + 8 * (reg % 2),
          slab * kSlabDepth + fragment / 2 * 16 + reg / 2 * 8 + lane % 4 * 2 + half};
}

// The part of the caller's weights that one chunk is packed from. Padding reads as zero.
struct ChunkSource {
  const Matrix* matrix[2];  // For each strip.
  int first_row[2];
  float gain[2];  // The power of two that the GEMM's epilogue restores.
  int expert;
  int first_column;
  ScaleLayout layout;

  [[nodiscard]] MOEFUSE_HD const Matrix& of(Position at) const {
    return at.strip == 0 ? *matrix[0] : *matrix[1];
  }
  [[nodiscard]] MOEFUSE_HD float gain_of(Position at) const {
    return at.strip == 0 ? gain[0] : gain[1];
  }
  [[nodiscard]] MOEFUSE_HD int row(Position at) const {
    return (at.strip == 0 ? first_row[0] : first_row[1]) + at.row;
  }
  [[nodiscard]] MOEFUSE_HD int column(Position at) const { return first_column + at.column; }
  [[nodiscard]] MOEFUSE_HD bool holds(Position at) const {
    return row(at) < of(at).rows && column(at) < of(at).columns;
  }

  [[nodiscard]] MOEFUSE_HD std::uint32_t code(Position at) const {
    if (!holds(at)) return 0;
    const std::uint8_t* codes = of(at).row_data(expert, row(at));
    const int from = layout.order.column_at(column(at));
    return bits_per_element(of(at).element) == 8 ? codes[from] : nibble_at(codes, from);
  }

  // Whether `columns` codes from `at` have none of `bits` set.
  [[nodiscard]] MOEFUSE_HD bool is_zero(Position at, int columns, std::uint32_t bits) const {
    for (int i = 0; i < columns; ++i) {
      if ((code(at.right(i)) & bits) != 0) return false;
    }
    return true;
  }

  [[nodiscard]] MOEFUSE_HD float scale(Position at) const {
    return holds(at) ? of(at).block_scale(expert, row(at), column(at)) : 0.0F;
  }

  // The scale as stored, which must be a Bits wide.
  template <typename Bits>
  [[nodiscard]] MOEFUSE_HD std::uint32_t scale_bits(Position at) const {
    return holds(at) ? static_cast<const Bits*>(of(at).scale)[scale_index(at)] : 0;
  }

  [[nodiscard]] MOEFUSE_HD int zero_point(Position at) const {
    if (!holds(at) || of(at).zero_point == nullptr) return 0;
    return of(at).zero_point[scale_index(at)];
  }

  [[nodiscard]] MOEFUSE_HD std::int64_t scale_index(Position at) const {
    return of(at).scale_index(expert, row(at), column(at));
  }
};

// `halves` is gate and up, or the only matrix twice. `gains` is the expert's pair.
MOEFUSE_HD ChunkSource chunk_source(const Matrix* halves, bool gated, const float* gains,
                                    ScaleLayout layout, int expert, int unit, int first_column) {
  const int first_row = unit * (gated ? kStripRows : 2 * kStripRows);
  return {{halves, halves + 1}, {first_row, gated ? first_row : first_row + kStripRows},
          {gains[0], gains[1]}, expert,
          first_column,         layout};
}

// Four-bit codes: a word is a lane's fragment, and a chunk's words are [slab][lane][fragment].
// `place(position, reg)` gives an element's bits where the low half of that register takes them.
template <typename Place>
MOEFUSE_HD std::uint32_t pack_nibbles(int index, const Place& place) {
  std::uint32_t word = 0;
  for (int reg = 0; reg < 4; ++reg) {
    for (int half = 0; half < 2; ++half) {
      const Position at = position_of(index / 128, index % 4, index / 4 % 32, reg, half);
      word |= rotate_left(place(at, reg), 16 * half);
    }
  }
  return word;
}

// The word that pack_nibbles() gave for `at`, turned so that `at` is in the low half.
MOEFUSE_HD std::uint32_t nibble_word(const std::uint8_t* chunk, Position at) {
  const int index = at.slab() * 128 + at.lane() * 4 + at.fragment();
  return rotate_left(load_as<std::uint32_t>(chunk, index), at.column % 2 * 16);
}

// Defaults for a codec whose products need no power of two taken out.
struct NoGain {
  static constexpr bool kGainNeedsScales = false;
  static constexpr bool kMayLose = false;
  MOEFUSE_HD static float gain(float /*largest*/) { return 1.0F; }
};

template <typename Codec>
MOEFUSE_HD constexpr int chunk_bytes(ScaleLayout layout) {
  return Codec::kCodeBytes + Codec::scale_bytes(layout);
}

template <typename Codec>
MOEFUSE_HD std::uint32_t chunk_word(const ChunkSource& source, int index) {
  constexpr int kCodeWords = Codec::kCodeBytes / 4;
  return index < kCodeWords ? Codec::code_word(source, index)
                            : Codec::scale_word(source, index - kCodeWords);
}

}  // namespace moefuse::cuda
