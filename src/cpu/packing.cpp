#include "cpu/packing.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <memory>

#include "backend/parallel.h"
#include "formats/table.h"

namespace moefuse::cpu {
namespace {

constexpr std::size_t kHugePage = 2 << 20;

ScaleKind scale_kind_of(const Geometry& geometry, const Projection& projection) {
  const Matrix& weights = projection.weights;
  if (weights.scale == nullptr || has_row_scales(projection.format)) return ScaleKind::kNone;
  const bool two_blocks_are_smaller = sizeof(TwoBlocks) < sizeof(float) * geometry.lanes;
  if (projection.format == Format::kFp8Block && two_blocks_are_smaller)
    return ScaleKind::kTwoBlocks;
  switch (weights.scale_dtype) {
    case DType::kFloat8E8M0:
      return ScaleKind::kE8M0;
    case DType::kFloat8E4M3:
      return ScaleKind::kE4M3;
    case DType::kBFloat16:
      return ScaleKind::kBf16;
    case DType::kFloat16:
      return ScaleKind::kFp16;
    case DType::kFloat32:
      return ScaleKind::kFp32;
    case DType::kUInt8:
    case DType::kInt8:
    case DType::kInt32:
    case DType::kInt64:
    case DType::kFloat4E2M1x2:
      break;
  }
  __builtin_unreachable();  // formats/table.h allows no such scales.
}

// Of one row's scale, where each row has its own.
int scale_size(ScaleKind kind) {
  switch (kind) {
    case ScaleKind::kE8M0:
    case ScaleKind::kE4M3:
      return 1;
    case ScaleKind::kBf16:
    case ScaleKind::kFp16:
      return 2;
    case ScaleKind::kFp32:
      return 4;
    case ScaleKind::kNone:
    case ScaleKind::kTwoBlocks:
      break;
  }
  return 0;
}

BandFormat band_format(const Geometry& geometry, const Projection& projection) {
  const Matrix& weights = projection.weights;
  const int rows = geometry.vectors * geometry.lanes;
  const ScaleKind kind = scale_kind_of(geometry, projection);
  const bool zero_points = weights.zero_point != nullptr;
  const bool bias = projection.bias.data != nullptr;
  const int group = kind == ScaleKind::kNone ? kSlabColumns : weights.block_columns;
  const int header = kind == ScaleKind::kTwoBlocks
                         ? geometry.vectors * static_cast<int>(sizeof(TwoBlocks))
                         : rows * (scale_size(kind) + (zero_points ? 1 : 0));
  const std::int64_t groups = ceil_div(weights.columns + weights.column_offset, group);
  return {.element = weights.element,
          .scale_kind = kind,
          .zero_points = zero_points,
          .bias = bias,
          .columns = weights.columns,
          .group_columns = group,
          .column_offset = weights.column_offset,
          .header_bytes = header,
          .band_bytes = groups * header + rows * (weights.row_bytes() + (bias ? 8 : 4))};
}

// Moves eight four-bit codes, lowest first, from 0 1 2 3 4 5 6 7 to 0 2 4 6 1 3 5 7, or back.
template <bool kForwards>
std::uint32_t evens_then_odds(std::uint32_t codes) {
  const auto swap_bits = [&](std::uint32_t mask, int distance) {
    const std::uint32_t difference = (codes ^ (codes >> distance)) & mask;
    codes ^= difference | difference << distance;
  };
  if (!kForwards) swap_bits(0x0000FF00U, 8);
  swap_bits(0x00F000F0U, 4);
  if (kForwards) swap_bits(0x0000FF00U, 8);
  return codes;
}

// Packs or unpacks one row of a band: lane `lane` of vector `vector`.
template <bool kPacks>
struct RowPacker {
  Geometry geometry;
  BandFormat format;
  const Projection& projection;
  int expert;
  int row;
  int vector;
  int lane;

  [[nodiscard]] int band_rows() const { return geometry.vectors * geometry.lanes; }
  [[nodiscard]] int position() const { return vector * geometry.lanes + lane; }

  // Copies between a band and the caller's tensor, changing the value as `change` does.
  template <typename T, typename Change = std::identity>
  static void move(std::uint8_t* packed, const void* plain, const Change& change = {}) {
    T value;
    std::memcpy(&value, kPacks ? plain : packed, sizeof value);
    value = change(value);
    std::memcpy(kPacks ? packed : const_cast<void*>(plain), &value, sizeof value);
  }

  void transfer(std::uint8_t* band) const {
    const Matrix& weights = projection.weights;
    const int line_columns = 32 / bits_per_element(format.element);
    const std::uint8_t* codes = weights.row_data(expert, row);
    std::int64_t scale_index = weights.scale_index(expert, row, 0);
    for (int column = 0, end = format.group_columns - format.column_offset; column < format.columns;
         column = end, end += format.group_columns) {
      transfer_header(band, scale_index++);
      band += format.header_bytes;
      const std::ptrdiff_t lines = (std::min(end, format.columns) - column) / line_columns;
      transfer_lines(band + std::ptrdiff_t{4} * vector * geometry.lanes, codes, lines);
      codes += 4 * lines;
      band += 4 * lines * band_rows();
    }
    if (kPacks) write_footer(band);
  }

  void write_footer(std::uint8_t* after_lines) const {
    auto* footer = reinterpret_cast<float*>(after_lines);
    footer[position()] = multiplier();
    if (format.bias) footer[band_rows() + position()] = projection.bias.value(expert, row, 0);
  }

  void transfer_header(std::uint8_t* header, std::int64_t index) const {
    const Matrix& weights = projection.weights;
    if (!kPacks && weights.block_rows > 1) return;
    if (format.scale_kind == ScaleKind::kTwoBlocks) {
      // Lanes are written in order, and their scale changes at most once.
      TwoBlocks& blocks = reinterpret_cast<TwoBlocks*>(header)[vector];
      const float scale = static_cast<const float*>(weights.scale)[index];
      if (lane == 0) blocks.first = scale;
      if (bits_of(scale) == bits_of(blocks.first)) blocks.lanes_in_first = lane + 1;
      blocks.second = scale;
    } else if (const std::ptrdiff_t size = scale_size(format.scale_kind); size > 0) {
      const auto* scale = static_cast<const std::uint8_t*>(weights.scale) + index * size;
      for (int byte = 0; byte < size; ++byte) {
        move<std::uint8_t>(header + position() * size + byte, scale + byte);
      }
    }
    if (format.zero_points) {
      move<std::uint8_t>(header + format.header_bytes - band_rows() + position(),
                         weights.zero_point + index, [](std::uint8_t zero) { return zero ^ 128; });
    }
  }

  // A paired line of bytes suits the byte unpacks, which work on 16 bytes, here of rows a to d:
  //
  //   a0 a1 b0 b1 c0 c1 d0 d1 a2 a3 b2 b3 c2 c3 d2 d3
  void transfer_lines(std::uint8_t* line, const std::uint8_t* codes, std::ptrdiff_t lines) const {
    const std::ptrdiff_t stride = std::ptrdiff_t{4} * band_rows();
    const std::uint8_t* end = codes + 4 * lines;
    if (const int bits = bits_per_element(format.element); bits != 8) {
      const bool nibbles = bits == 4;
      for (line += std::ptrdiff_t{4} * lane; codes < end; codes += 4, line += stride) {
        move<std::uint32_t>(line, codes, [&](std::uint32_t word) {
          return nibbles ? evens_then_odds<kPacks>(word) : word;
        });
      }
    } else if (geometry.paired) {
      for (line += lane / 4 * 16 + lane % 4 * 2; codes < end; codes += 4, line += stride) {
        move<std::uint16_t>(line, codes);
        move<std::uint16_t>(line + 8, codes + 2);
      }
    } else {
      const std::ptrdiff_t lanes = geometry.lanes;
      for (line += lane; codes < end; codes += 4, line += stride) {
        for (int column = 0; column < 4; ++column) {
          move<std::uint8_t>(line + column * lanes, codes + column);
        }
      }
    }
  }

  // The kernels' decoders have no NaN. A row that holds one gives NaN for every input anyway.
  [[nodiscard]] bool has_nan() const {
    static_assert(every_format([](const FormatInfo& info) {
                    const Element element = element_of(info.format);
                    return info.bits != 8 || element == Element::kE4M3 ||
                           element_info(element).is_integer;
                  }),
                  "this element's NaN must be looked for");
    const auto holds = [](const void* data, std::int64_t first, int count, std::uint8_t ignored) {
      std::uint8_t largest = 0;
      for (int i = 0; i < count; ++i) {
        largest = std::max<std::uint8_t>(
            largest, static_cast<const std::uint8_t*>(data)[first + i] | ignored);
      }
      return largest == 0xFF;
    };
    const Matrix& weights = projection.weights;
    if (format.element == Element::kE4M3 &&
        holds(weights.row_data(expert, row), 0, format.columns, 0x80)) {
      return true;
    }
    return scale_size(format.scale_kind) == 1 &&
           holds(weights.scale, weights.scale_index(expert, row, 0), weights.scale_columns,
                 format.scale_kind == ScaleKind::kE4M3 ? 0x80 : 0);
  }

  [[nodiscard]] float multiplier() const {
    static_assert(every_format([](const FormatInfo& info) {
                    return info.scale_dtype != DType::kFloat8E4M3 ||
                           (info.data_dtype != DType::kFloat8E4M3 && info.block_columns > 0);
                  }),
                  "kE4M3Shortfall is made up once, for codes or for a group's scales");
    if (has_nan()) return NAN;
    const Matrix& weights = projection.weights;
    const float scale =
        format.scale_kind == ScaleKind::kNone ? weights.block_scale(expert, row, 0) : 1.0F;
    const bool falls_short = (format.element == Element::kE4M3 && !geometry.matrices) ||
                             format.scale_kind == ScaleKind::kE4M3;
    return scale * weights.expert_scale(expert) * (falls_short ? kE4M3Shortfall : 1.0F);
  }
};

// The same as transfer() for four adjacent BF16 rows, whose lines are a plain transpose.
void pack_four(const std::array<RowPacker<true>, 4>& rows, std::uint8_t* band) {
  using Four = std::uint32_t __attribute__((vector_size(16)));
  const std::ptrdiff_t stride = rows[0].band_rows();
  const std::ptrdiff_t words = rows[0].format.columns / 2;
  std::array<const float*, 4> from{};
  std::ranges::transform(rows, from.begin(), [](const RowPacker<true>& each) {
    return reinterpret_cast<const float*>(each.projection.weights.row_data(each.expert, each.row));
  });
  float* to = reinterpret_cast<float*>(band) + rows[0].position();
  for (std::ptrdiff_t word = 0; word < words; word += 4, to += 4 * stride) {
    __builtin_prefetch(from[3] + words + 4 * word);  // The next four rows.
    std::array<Four, 4> in{};
    for (int row = 0; row < 4; ++row) std::memcpy(&in[row], from[row] + word, sizeof(Four));
    const auto zip = [](Four left, Four right) {
      return std::array<Four, 2>{__builtin_shufflevector(left, right, 0, 4, 1, 5),
                                 __builtin_shufflevector(left, right, 2, 6, 3, 7)};
    };
    const auto [even_low, even_high] = zip(in[0], in[2]);
    const auto [odd_low, odd_high] = zip(in[1], in[3]);
    const auto [first, second] = zip(even_low, odd_low);
    const auto [third, fourth] = zip(even_high, odd_high);
    const std::array<Four, 4> out = {first, second, third, fourth};
    for (int line = 0; line < 4; ++line) std::memcpy(to + line * stride, &out[line], sizeof(Four));
  }
  for (const RowPacker<true>& each : rows) each.write_footer(band + 4 * words * stride);
}

}  // namespace

void ask_for_huge_pages(void* memory, std::size_t bytes) {
  if (std::align(kHugePage, kHugePage, memory, bytes) != nullptr) {
    madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
}

PackedWeights::PackedWeights(const Geometry& geometry, const GemmSource& shape)
    : geometry_(geometry),
      format_(band_format(geometry, shape.first)),
      outputs_(shape.first.weights.rows),
      band_outputs_(geometry.vectors * geometry.lanes / (shape.gated ? 2 : 1)) {}

void PackedWeights::bind(std::byte* rows, int experts) {
  rows_ = reinterpret_cast<std::uint8_t*>(rows);
  // Streaming crosses a small page every fraction of a microsecond.
  ask_for_huge_pages(rows, row_bytes() * experts);
}

template <bool kPacks>
void PackedWeights::transfer(int first_row, const GemmSource& plain) const {
  parallel_for(std::int64_t{plain.first.weights.experts} * bands(), [&](std::int64_t task) {
    const int expert = static_cast<int>(task / bands());
    const int index = static_cast<int>(task % bands());
    const auto packer = [&](int position) {
      // Rows past the matrix's end repeat its last one, and their results are dropped.
      const int row = std::min(index * band_outputs_ + position % band_outputs_, outputs_ - 1);
      return RowPacker<kPacks>{geometry_,
                               format_,
                               position < band_outputs_ ? plain.first : plain.second,
                               expert,
                               row,
                               position / geometry_.lanes,
                               position % geometry_.lanes};
    };
    std::uint8_t* start = band(first_row + expert, index);
    const int rows = geometry_.vectors * geometry_.lanes;
    int at = 0;
    if constexpr (kPacks) {
      for (; format_.element == Element::kBf16 && at + 4 <= rows; at += 4) {
        pack_four({packer(at), packer(at + 1), packer(at + 2), packer(at + 3)}, start);
      }
    }
    for (; at < rows; ++at) packer(at).transfer(start);
  });
}

void PackedWeights::pack(int first_row, const GemmSource& source) {
  transfer<true>(first_row, source);
}

void PackedWeights::unpack(int first_row, const GemmSource& out) const {
  transfer<false>(first_row, out);
}

}  // namespace moefuse::cpu
