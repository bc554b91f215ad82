// Quantised tensors, the table of their formats, and the quantisers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>

#include "moefuse/options.h"
#include "moefuse/tensor.h"

namespace moefuse {

// Plain row-major codes. Every scale multiplies:
//
//   value = (code - zero_point) * scale * tensor_scale
//
// Unquantised values are `data` alone, with the format kBf16. Quantised activations have the
// format that storage_format() gives, and no block of theirs spans two rows.
struct QuantizedView {
  Format format = Format::kBf16;
  TensorView data;
  TensorView scale;
  TensorView tensor_scale;
  TensorView zero_point;
  std::array<int, 2> block_offset{};  // Where element (0, 0) lies in its fp8_block scale block.
};

struct FormatInfo {
  static constexpr int kNoBlocks = 0;
  static constexpr int kWholeRow = -1;

  Format format;
  std::string_view name;
  int bits;          // Of one code.
  DType data_dtype;  // Four-bit codes and E8M0 scales may always come as kUInt8.
  int block_rows;
  int block_columns;  // For int4, the default: groups of 32, 64 and 128 are accepted.
  DType scale_dtype;  // For int4, the default: FP16 and FP32 are accepted too.
  bool has_tensor_scale;
};

namespace detail {

// The format table. It is a switch, so that a Format without a row does not compile.
constexpr FormatInfo format_row(Format format) {
  constexpr int kNoBlocks = FormatInfo::kNoBlocks;
  constexpr int kWholeRow = FormatInfo::kWholeRow;
  switch (format) {
    case Format::kBf16:
      return {format, "bf16", 16, DType::kBFloat16, 1, kNoBlocks, DType::kFloat32, false};
    case Format::kFp8Tensor:
      return {format, "fp8_tensor", 8, DType::kFloat8E4M3, 1, kNoBlocks, DType::kFloat32, true};
    case Format::kFp8Channel:
      return {format, "fp8_channel", 8, DType::kFloat8E4M3, 1, kWholeRow, DType::kFloat32, false};
    case Format::kFp8Block:
      return {format, "fp8_block", 8, DType::kFloat8E4M3, 128, 128, DType::kFloat32, false};
    case Format::kMxfp8:
      return {format, "mxfp8", 8, DType::kFloat8E4M3, 1, 32, DType::kFloat8E8M0, false};
    case Format::kNvfp4:
      return {format, "nvfp4", 4, DType::kFloat4E2M1x2, 1, 16, DType::kFloat8E4M3, true};
    case Format::kMxfp4:
      return {format, "mxfp4", 4, DType::kFloat4E2M1x2, 1, 32, DType::kFloat8E8M0, false};
    case Format::kMxInt4:
      return {format, "mxint4", 4, DType::kUInt8, 1, 32, DType::kBFloat16, false};
    case Format::kInt4:
      return {format, "int4", 4, DType::kUInt8, 1, 128, DType::kBFloat16, false};
  }
  return {};
}

// The rows that `kRow` gives for an enum's values, up to the first that has no name.
template <typename Enum, auto kRow, typename... Rows>
constexpr auto table_of(Rows... rows) {
  constexpr auto kNext = kRow(static_cast<Enum>(sizeof...(Rows)));
  if constexpr (kNext.name.empty()) {
    return std::array{rows...};
  } else {
    return table_of<Enum, kRow>(rows..., kNext);
  }
}

}  // namespace detail

// A std::array of FormatInfo, in the order of Format.
inline constexpr auto kFormats = detail::table_of<Format, detail::format_row>();

constexpr const FormatInfo& format_info(Format format) {
  return kFormats.at(static_cast<std::size_t>(format));
}

// Each of these refuses an unknown name or value with a ValueError that lists the known ones.
std::string_view name_of(Format format);
std::string_view name_of(ActFormat format);
Format parse_format(std::string_view name);  // "fp8_token" is kFp8Channel.
ActFormat parse_act_format(std::string_view name);

// The format in which activations are stored. Refuses kAuto.
Format storage_format(ActFormat format);

// Codes and block scales of weights, for rows of `columns` elements. `group_size` is int4's.
double bytes_per_element(Format format, int columns, std::optional<int> group_size = {});

// The dtypes, shapes and device of the tensors that quantize() or quantize_activations() fills.
// Their `data` pointers are null, for the caller to set.
QuantizedView quantized_layout(const TensorView& weights, Format format,
                               std::optional<int> group_size = {});
QuantizedView quantized_layout(const TensorView& x, ActFormat format);

// Where the multiplier of fp8_tensor and nvfp4 comes from.
enum class TensorScale : std::uint8_t {
  kCompute,  // From the largest magnitude of each expert, or of all of x.
  kGiven,    // The caller has already written it to `out.tensor_scale`.
};

// Quantises [N, K] or [E, N, K] weights in BF16, FP16 or FP32. The CPU and the GPU give the same
// bits. These three allocate nothing and, on a GPU, only enqueue.
void quantize(const TensorView& weights, const QuantizedView& out,
              TensorScale tensor_scale = TensorScale::kCompute, Stream stream = nullptr);

// Quantises x [..., H] as a layer does: rounded to BF16 first, then token by token.
void quantize_activations(const TensorView& x, const QuantizedView& out,
                          TensorScale tensor_scale = TensorScale::kCompute,
                          Stream stream = nullptr);

// Writes the values of weights or activations to `out`, which is FP32 or BF16.
void dequantize(const QuantizedView& tensor, const TensorView& out, Stream stream = nullptr);

// Checks that the parts of weights or activations fit together, and returns the `out` that
// dequantize() takes, in FP32 and with a null `data` pointer.
TensorView dequantized_layout(const QuantizedView& tensor);

}  // namespace moefuse
