#include "layer/matrices.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "backend/memory.h"
#include "formats/quantizers.h"
#include "formats/table.h"
#include "layer/checks.h"

namespace moefuse {
namespace {

constexpr int kColumnMultiple = 16;
constexpr std::size_t kDataAlignment = 16;
constexpr std::int64_t kMaxRows = std::numeric_limits<int>::max() - 1024;  // Room to round up.
constexpr std::int64_t kMaxColumns = 1 << 24;

// "w1" and "scale" as "w1.scale", on the stack.
class PartName {
 public:
  PartName(std::string_view tensor, std::string_view part) {
    for (const std::string_view piece : {tensor, std::string_view("."), part}) {
      size_ += piece.copy(text_.data() + size_, text_.size() - size_);
    }
  }
  operator std::string_view() const { return {text_.data(), size_}; }

 private:
  std::array<char, 64> text_{};
  std::size_t size_ = 0;
};

TensorView described(TensorView like, DType dtype) {
  like.data = nullptr;
  like.dtype = dtype;
  return like;
}

std::int64_t experts_of(const TensorView& values, Role role) {
  return role == Role::kWeights && values.rank == 3 ? values.shape[0] : 1;
}

int block_rows_of(Format format, Role role) {
  return role == Role::kWeights ? format_info(format).block_rows : 1;
}

void check_dimensions(std::string_view name, const TensorView& values, Format format, int group,
                      Role role) {
  const auto refuse = [&](const auto&... reason) {
    throw ValueError(message(name, " has shape ", shape_text(shape_of(values)), "; ", reason...));
  };
  if (role == Role::kWeights && values.rank != 2 && values.rank != 3) {
    refuse("expected [experts, rows, columns] or [rows, columns]");
  }
  const int multiple =
      format == Format::kFp8Block ? kColumnMultiple : std::max(group, kColumnMultiple);
  const std::int64_t columns = last_dimension(values);
  if (columns == 0 || columns % multiple != 0) {
    refuse("the rows of ", name_of(format), " hold a positive multiple of ", multiple, " values");
  }
  if (columns > kMaxColumns || row_count(values) > kMaxRows || values.shape[0] > kMaxRows) {
    refuse("the limits are ", kMaxRows, " rows of ", kMaxColumns, " values");
  }
}

// `dtype`, or plain bytes if it is one of the two that older frameworks cannot name.
void check_codes(std::string_view name, const TensorView& tensor, Device device, DType dtype) {
  if (dtype == DType::kFloat4E2M1x2 || dtype == DType::kFloat8E8M0) {
    check_tensor(name, tensor, device, {DType::kUInt8, dtype});
  } else {
    check_tensor(name, tensor, device, {dtype});
  }
}

void check_floats(std::string_view name, const TensorView& tensor, Device device) {
  check_tensor(name, tensor, device, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
}

// Checks the scale's dtype, and returns how many columns share one.
int scale_group(std::string_view name, const QuantizedView& tensor, Device device) {
  const FormatInfo& info = format_info(tensor.format);
  if (info.block_columns == FormatInfo::kNoBlocks) return info.block_columns;
  if (tensor.format != Format::kInt4) {
    check_codes(name, tensor.scale, device, info.scale_dtype);
    return info.block_columns;
  }
  check_floats(name, tensor.scale, device);
  const std::int64_t columns = last_dimension(value_shape(tensor));
  for (const int group : kInt4Groups) {
    if (last_dimension(tensor.scale) * group == columns) return group;
  }
  throw ValueError(message(
      name, " has shape ", shape_text(shape_of(tensor.scale)), " for rows of ", columns,
      " values; int4 has one scale for every 32, 64 or 128, so cut rows at a multiple of the group",
      columns % kInt4Groups.back() == 0
          ? std::string()
          : message(", such as ", columns / 128 * 128, " or ", columns / 128 * 128 + 128,
                    " for groups of 128")));
}

void refuse_extra(std::string_view name, const TensorView& part, Format format) {
  if (part.present()) {
    throw ValueError(message(name, " was given, but ", name_of(format), " has none"));
  }
}

void check_block_offset(std::string_view name, const QuantizedView& tensor, Role role) {
  const bool allowed = tensor.format == Format::kFp8Block && role == Role::kWeights;
  const int limit = allowed ? format_info(tensor.format).block_columns : 1;
  const auto [row, column] = tensor.block_offset;
  if (std::min(row, column) >= 0 && std::max(row, column) < limit &&
      column % kColumnMultiple == 0) {
    return;
  }
  throw ValueError(message(name, ".block_offset is (", row, ", ", column, "); ",
                           allowed ? "both must be from 0 to 127, and the second a multiple of 16"
                                   : "only fp8_block weights can start inside a block"));
}

void attach_scale(std::string_view name, const QuantizedView& tensor, TensorView expected,
                  Matrix& matrix) {
  matrix.row_offset = tensor.block_offset[0];
  matrix.column_offset = tensor.block_offset[1];
  matrix.scale_rows = ceil_div(matrix.rows + matrix.row_offset, matrix.block_rows);
  matrix.scale_columns = ceil_div(matrix.columns + matrix.column_offset, matrix.block_columns);
  if (matrix.block_rows > 1) expected.shape[expected.rank - 2] = matrix.scale_rows;
  expected.shape[expected.rank - 1] = matrix.scale_columns;
  check_shape(name, tensor.scale, shape_of(expected));
  matrix.scale = tensor.scale.data;
  matrix.scale_dtype = tensor.format == Format::kInt4 ? tensor.scale.dtype : expected.dtype;
}

Element element_in(const QuantizedView& tensor) {
  if (tensor.data.dtype == DType::kFloat16) return Element::kFp16;
  return tensor.data.dtype == DType::kFloat32 ? Element::kFp32 : element_of(tensor.format);
}

}  // namespace

QuantizedView layout_of(std::string_view name, const TensorView& values, Format format, int group,
                        Role role) {
  check_dimensions(name, values, format, group, role);
  const FormatInfo& info = format_info(format);
  const int last = values.rank - 1;
  QuantizedView layout{.format = format, .data = described(values, info.data_dtype)};
  if (info.bits == 4) layout.data.shape[last] /= 2;
  if (group != FormatInfo::kNoBlocks) {
    layout.scale = described(values, info.scale_dtype);
    layout.scale.shape[last] = group > 0 ? ceil_div<std::int64_t>(values.shape[last], group) : 1;
    if (const std::int64_t height = block_rows_of(format, role); height > 1) {
      layout.scale.shape[last - 1] = ceil_div(values.shape[last - 1], height);
    }
  }
  if (info.has_tensor_scale) {
    layout.tensor_scale = {.device = values.device, .rank = 1, .shape = {experts_of(values, role)}};
  }
  return layout;
}

TensorView value_shape(const QuantizedView& tensor) {
  TensorView values = described(tensor.data, DType::kFloat32);
  if (format_info(tensor.format).bits == 4 && values.rank > 0) values.shape[values.rank - 1] *= 2;
  return values;
}

Matrix checked_matrix(std::string_view name, const QuantizedView& tensor, Role role,
                      Device device) {
  const Format format = tensor.format;
  name_of(format);  // Refuses an unknown value.
  if (format == Format::kBf16) {
    check_floats(name, tensor.data, device);
  } else {
    check_codes(PartName(name, "data"), tensor.data, device, format_info(format).data_dtype);
  }
  check_aligned(name, tensor.data, kDataAlignment);
  check_block_offset(name, tensor, role);

  const PartName scale_name(name, "scale");
  const TensorView values = value_shape(tensor);
  const int group = scale_group(scale_name, tensor, device);
  const QuantizedView layout = layout_of(name, values, format, group, role);
  const auto rows =
      static_cast<int>(role == Role::kWeights ? values.shape[values.rank - 2] : row_count(values));
  const auto columns = static_cast<int>(last_dimension(values));
  Matrix matrix{.element = element_in(tensor),
                .experts = static_cast<int>(experts_of(values, role)),
                .rows = rows,
                .columns = columns,
                .data = static_cast<const std::uint8_t*>(tensor.data.data),
                .stored_rows = rows,
                .block_rows = block_rows_of(format, role),
                .block_columns = group > 0 ? group : columns};

  if (layout.scale.present()) {
    attach_scale(scale_name, tensor, layout.scale, matrix);
  } else {
    refuse_extra(scale_name, tensor.scale, format);
  }

  const PartName tensor_scale_name(name, "tensor_scale");
  if (layout.tensor_scale.present()) {
    check_tensor(tensor_scale_name, tensor.tensor_scale, device, {DType::kFloat32});
    if (matrix.experts != 1 || element_count(tensor.tensor_scale) != 1) {
      check_shape(tensor_scale_name, tensor.tensor_scale, {matrix.experts});
    }
    matrix.tensor_scale = static_cast<const float*>(tensor.tensor_scale.data);
  } else {
    refuse_extra(tensor_scale_name, tensor.tensor_scale, format);
  }

  if (tensor.zero_point.present()) {
    const PartName zero_point_name(name, "zero_point");
    if (!takes_zero_points(format)) refuse_extra(zero_point_name, tensor.zero_point, format);
    check_tensor(zero_point_name, tensor.zero_point, device, {DType::kInt8});
    check_shape(zero_point_name, tensor.zero_point, shape_of(tensor.scale));
    matrix.zero_point = static_cast<const std::int8_t*>(tensor.zero_point.data);
  }
  return matrix;
}

Matrix weight_matrix(std::string_view name, const QuantizedView& weights, Device device) {
  if (weights.format == Format::kBf16) check_tensor(name, weights.data, device, {DType::kBFloat16});
  return checked_matrix(name, weights, Role::kWeights, device);
}

void check_tensor_scale(std::string_view name, const QuantizedView& tensor, Stream stream) {
  const TensorView& view = tensor.tensor_scale;
  if (element_count(view) == 0) return;
  const std::vector<float> scales =
      download(static_cast<const float*>(view.data), element_count(view), view.device, stream);
  for (std::size_t expert = 0; expert < scales.size(); ++expert) {
    if (!std::isnormal(scales[expert]) || scales[expert] < 0) {
      throw ValueError(message(name, ".tensor_scale is ", scales[expert], " for expert ", expert,
                               "; expected a positive, finite multiplier of at least 2^-126"));
    }
  }
}

Matrix activation_matrix(std::string_view name, const QuantizedView& x, ActFormat format,
                         Device device) {
  if (x.format != Format::kBf16 && x.format != stored_as(format)) {
    const std::string_view given =
        x.format == Format::kFp8Channel ? name_of(ActFormat::kFp8Token) : name_of(x.format);
    throw ValueError(message(name, " is quantised as ", given, ", but the layer's act_format is ",
                             name_of(format), "; pass unquantised values",
                             stored_as(format) == Format::kBf16 ? "" : " or that format"));
  }
  return checked_matrix(name, x, Role::kActivations, device);
}

Matrix token_slice(const Matrix& x, int first, int count) {
  Matrix slice = x;
  slice.data = x.row_data(0, first);
  slice.rows = slice.stored_rows = count;
  if (x.scale != nullptr) {
    slice.scale = static_cast<const std::byte*>(x.scale) +
                  x.scale_index(0, first, 0) * size_of(x.scale_dtype);
    slice.scale_rows = count;
  }
  return slice;
}

}  // namespace moefuse
