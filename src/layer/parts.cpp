#include "layer/parts.h"

#include "layer/checks.h"

namespace moefuse {
namespace {

struct MatrixField {
  const char* name;
  const char* key;
  int gemm;
  QuantizedView Weights::*field;
};

constexpr std::array<MatrixField, 3> kMatrices = {{{"w1", "w1", 1, &Weights::w1},
                                                   {"w1 (up)", "w1_up", 1, &Weights::w1_up},
                                                   {"w2", "w2", 2, &Weights::w2}}};

// Plain bytes stand for the two dtypes that older frameworks lack.
DType stored_dtype(DType dtype) {
  return dtype == DType::kFloat4E2M1x2 || dtype == DType::kFloat8E8M0 ? DType::kUInt8 : dtype;
}

void place(Projection& projection, const QuantizedView& weights, const TensorView& bias) {
  Matrix& matrix = projection.weights;
  matrix.experts = projection.bias.experts = static_cast<int>(weights.data.shape[0]);
  matrix.data = static_cast<const std::uint8_t*>(weights.data.data);
  matrix.scale = weights.scale.data;
  matrix.zero_point = static_cast<const std::int8_t*>(weights.zero_point.data);
  matrix.tensor_scale = static_cast<const float*>(weights.tensor_scale.data);
  projection.bias.data = static_cast<const std::uint8_t*>(bias.data);
}

}  // namespace

std::vector<Part> parts_of(Weights& weights) {
  std::vector<Part> parts;
  for (const MatrixField& entry : kMatrices) {
    QuantizedView& matrix = weights.*entry.field;
    const std::string name = entry.name;
    const std::string key = entry.key;
    name_of(matrix.format);  // Refuses a value outside the enum.
    const FormatInfo& info = format_info(matrix.format);
    const bool has_groups = info.block_rows == 1 && info.block_columns > 0;
    parts.push_back({name, key, entry.gemm, true, matrix.data});
    parts.push_back({name + ".scale", key + "_scale", entry.gemm, has_groups, matrix.scale});
    parts.push_back(
        {name + ".tensor_scale", key + "_tensor_scale", entry.gemm, false, matrix.tensor_scale});
    parts.push_back(
        {name + ".zero_point", key + "_zero_point", entry.gemm, true, matrix.zero_point});
  }
  parts.push_back({"w1_bias", "w1_bias", 1, false, weights.w1_bias});
  parts.push_back({"w2_bias", "w2_bias", 2, false, weights.w2_bias});
  return parts;
}

void check_same_layout(Weights fresh, Weights layout) {
  for (const MatrixField& entry : kMatrices) {
    QuantizedView& one = fresh.*entry.field;
    QuantizedView& other = layout.*entry.field;
    if (other.data.present() && one.data.present() &&
        (one.format != other.format || one.block_offset != other.block_offset)) {
      throw ValueError(message(entry.name, " is ", name_of(one.format),
                               "; it must have the format (", name_of(other.format),
                               ") and block_offset that the layer has"));
    }
    // One expert's tensor scale may have any shape.
    for (TensorView* scale : {&one.tensor_scale, &other.tensor_scale}) {
      if (scale->rank > TensorView::kMaxRank || element_count(*scale) == 0) continue;
      *scale = {scale->data, scale->dtype, scale->device, 1, {element_count(*scale)}};
    }
  }
  const std::vector<Part> parts = parts_of(fresh);
  const std::vector<Part> wanted = parts_of(layout);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const TensorView& tensor = parts[i].tensor;
    const TensorView& like = wanted[i].tensor;
    if (tensor.present() != like.present()) {
      throw ValueError(message(parts[i].name, tensor.present() ? " is given" : " is missing",
                               ", but the layer was built ",
                               like.present() ? "with it" : "without it"));
    }
    if (!like.present()) continue;
    const bool same_bytes = stored_dtype(tensor.dtype) == stored_dtype(like.dtype);
    check_tensor(parts[i].name, tensor, like.device, {same_bytes ? tensor.dtype : like.dtype});
    check_shape(parts[i].name, tensor, shape_of(like));
  }
}

ExpertWeights placed_weights(ExpertWeights shapes, const Weights& weights) {
  place(shapes.gate, weights.w1, weights.w1_bias);
  place(shapes.up, weights.w1_up.data.present() ? weights.w1_up : weights.w1, weights.w1_bias);
  place(shapes.down, weights.w2, weights.w2_bias);
  return shapes;
}

}  // namespace moefuse
