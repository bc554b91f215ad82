// From a packed chunk back to the caller's codes and scales.
#pragma once

#include "cuda/weights/codecs/policy.h"

namespace moefuse::cuda {

inline constexpr int kPieceColumns = 16;  // Rows, and groups of scales, are whole pieces.

template <Packed Codec>
inline constexpr int kCodesPerByte = 2 * kStripRows* kChunkDepth<Codec> / Codec::kCodeBytes;

// Calls visit(address, byte) with each byte that was packed from the piece at `at`, and its place
// in the source. Scales that span rows, or a whole row, are not in the chunks.
template <Packed Codec, typename Visit>
MOEFUSE_HD void unpack_piece(const std::uint8_t* chunk, const ChunkSource& source, Position at,
                             const Visit& visit) {
  if (!source.holds(at)) return;
  const Matrix& matrix = source.of(at);
  const std::uint8_t* codes =
      matrix.row_data(source.expert, source.row(at)) + source.column(at) / kCodesPerByte<Codec>;
  const auto code = [&](int column) {
    return Codec::code_at(chunk, at.right(source.layout.order.place_of(column)));
  };
  for (int i = 0; i < kPieceColumns / kCodesPerByte<Codec>; ++i) {
    std::uint32_t byte = code(i * kCodesPerByte<Codec>);
    if (kCodesPerByte<Codec> == 2) byte |= code(2 * i + 1) << 4;
    visit(codes + i, byte);
  }
  if constexpr (!std::is_same_v<Codec, ScaledE4M3>) {
    if (source.column(at) % matrix.block_columns != 0) return;
    const std::int64_t index = source.scale_index(at);
    const std::uint32_t bits = Codec::scale_at(chunk, at, source.layout, source.gain_of(at));
    const int size = float_bytes(matrix.scale_dtype);
    for (int i = 0; i < size; ++i) {
      visit(static_cast<const std::uint8_t*>(matrix.scale) + index * size + i,
            bits >> (8 * i) & 0xFFU);
    }
    if constexpr (requires { Codec::zero_point_at(chunk, at, source.layout); }) {
      if (matrix.zero_point == nullptr) return;
      visit(reinterpret_cast<const std::uint8_t*>(matrix.zero_point) + index,
            Codec::zero_point_at(chunk, at, source.layout));
    }
  }
}

// The pieces of a chunk, by number.
template <Packed Codec>
inline constexpr int kChunkPieces = 2 * kStripRows* kChunkDepth<Codec> / kPieceColumns;

MOEFUSE_HD constexpr Position piece_at(int piece) {
  return {piece / kStripRows % 2, piece % kStripRows, piece / (2 * kStripRows) * kPieceColumns};
}

}  // namespace moefuse::cuda
