#include <cmath>

#include "layer/checks.h"
#include "layer/matrices.h"
#include "layer/spec.h"

namespace moefuse {
namespace {

Matrix expert_matrix(std::string_view name, const QuantizedView& weights, Device device,
                     Stream stream) {
  const Matrix matrix = weight_matrix(name, weights, device);
  if (weights.data.rank != 3 || element_count(weights.data) == 0) {
    throw ValueError(message(name, " has shape ", shape_text(shape_of(weights.data)),
                             "; it must be [experts, rows, columns], none of them 0"));
  }
  check_tensor_scale(name, weights, stream);
  return matrix;
}

// Sizes count elements, also where two of them share a byte.
void check_size(std::string_view name, const Matrix& matrix, const Matrix& w2, std::int64_t rows,
                std::string_view reason) {
  if (matrix.experts == w2.experts && matrix.rows == rows && matrix.columns == w2.rows) return;
  throw ValueError(message(name, " holds [", matrix.experts, ", ", matrix.rows, ", ",
                           matrix.columns, "] elements and w2 [", w2.experts, ", ", w2.rows, ", ",
                           w2.columns, "]; ", reason, name, " must hold [", w2.experts, ", ", rows,
                           ", ", w2.rows, "]"));
}

Matrix bias_matrix(std::string_view name, const TensorView& bias, int experts, int rows,
                   Device device) {
  if (!bias.present()) return {};
  check_tensor(name, bias, device, {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  check_shape(name, bias, {experts, rows});
  const Element half = bias.dtype == DType::kFloat16 ? Element::kFp16 : Element::kBf16;
  return {.element = bias.dtype == DType::kFloat32 ? Element::kFp32 : half,
          .experts = experts,
          .rows = rows,
          .columns = 1,
          .data = static_cast<const std::uint8_t*>(bias.data),
          .stored_rows = rows};
}

enum class Half : std::uint8_t { kGate, kUp };

Matrix half_of(Matrix stacked, Half half, GateUp order) {
  if (stacked.data == nullptr) return stacked;
  const int position = (half == Half::kUp) != (order == GateUp::kUpFirst) ? 1 : 0;
  stacked.rows /= 2;
  stacked.row_step = order == GateUp::kInterleaved ? 2 : 1;
  stacked.first_row = order == GateUp::kInterleaved ? position : position * stacked.rows;
  return stacked;
}

void check_halves_agree(const Weights& weights, const Matrix& gate, const Matrix& up) {
  if (weights.w1.format != weights.w1_up.format) {
    throw ValueError(message("w1's gate is ", name_of(weights.w1.format), " and its up is ",
                             name_of(weights.w1_up.format), "; they must have one format"));
  }
  if (gate.block_columns != up.block_columns || gate.column_offset != up.column_offset) {
    throw ValueError(message("w1's gate has groups of ", gate.block_columns, " at offset ",
                             gate.column_offset, " and its up groups of ", up.block_columns,
                             " at offset ", up.column_offset, "; they must agree"));
  }
  if (gate.scale_dtype != up.scale_dtype ||
      (gate.zero_point == nullptr) != (up.zero_point == nullptr)) {
    throw ValueError(
        "w1's gate and up must have scales of one dtype, and zero points in both or neither");
  }
}

float static_scale(std::string_view name, std::optional<float> scale, bool other_is_given,
                   ActFormat act_format) {
  const bool used = act_format == ActFormat::kFp8Tensor || act_format == ActFormat::kNvfp4;
  if (!scale && (used || other_is_given)) {
    throw ValueError(message(name,
                             " is missing; fp8_tensor and nvfp4 activations need both "
                             "x_scale and h_scale"));
  }
  if (scale && !(std::isnormal(*scale) && *scale > 0)) {
    throw ValueError(message(name, " is ", *scale, "; it must be positive and finite"));
  }
  return used ? scale.value_or(1.0F) : 1.0F;
}

}  // namespace

ExpertWeights expert_weights(const Weights& weights, ActivationKind activation, GateUp order,
                             ActFormat act_format, Stream stream) {
  const Device device = weights.w1.data.device;
  const bool paired = weights.w1_up.data.present();
  const bool gated = is_gated(activation);
  const std::string_view activation_name = name_of(activation);
  const std::string_view order_name = name_of(order);
  if (!gated && (paired || order != GateUp::kGateFirst)) {
    throw ValueError(
        message(paired ? "w1 is a (gate, up) pair" : message("gate_up is ", order_name),
                ", but activation ", activation_name, " is not gated"));
  }

  const Matrix w1 = expert_matrix(paired ? "w1 (gate)" : "w1", weights.w1, device, stream);
  const Matrix w2 = expert_matrix("w2", weights.w2, device, stream);
  const std::int64_t w1_rows = std::int64_t{w2.columns} * (gated ? 2 : 1);
  Matrix gate = w1;
  Matrix up;
  if (paired) {
    up = expert_matrix("w1 (up)", weights.w1_up, device, stream);
    check_size("w1 (gate)", gate, w2, w2.columns, "");
    check_size("w1 (up)", up, w2, w2.columns, "");
    check_halves_agree(weights, gate, up);
  } else {
    check_size("w1", w1, w2, w1_rows,
               message(activation_name, gated ? " is gated, so " : " is not gated, so "));
    if (gated) {
      gate = half_of(w1, Half::kGate, order);
      up = half_of(w1, Half::kUp, order);
    }
  }

  const Matrix w1_bias =
      bias_matrix("w1_bias", weights.w1_bias, w2.experts, static_cast<int>(w1_rows), device);
  const Format format = weights.w1.format;
  return {
      .gate = {format, gate, gated ? half_of(w1_bias, Half::kGate, order) : w1_bias},
      .up = {format, up, gated ? half_of(w1_bias, Half::kUp, order) : Matrix{}},
      .down = {weights.w2.format, w2,
               bias_matrix("w2_bias", weights.w2_bias, w2.experts, w2.rows, device)},
      .x_scale = static_scale("x_scale", weights.x_scale, weights.h_scale.has_value(), act_format),
      .h_scale = static_scale("h_scale", weights.h_scale, weights.x_scale.has_value(), act_format)};
}

}  // namespace moefuse
