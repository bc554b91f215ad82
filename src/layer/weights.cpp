#include <algorithm>
#include <cmath>

#include "backend/memory.h"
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

// One tensor of two sets of weights.
struct Part {
  std::string name;
  int gemm;
  const TensorView& fresh;
  const TensorView& built;
};

std::vector<Part> parts_of(const Weights& fresh, const Weights& built) {
  std::vector<Part> parts;
  const auto add = [&](const std::string& name, int gemm, QuantizedView Weights::*field) {
    const QuantizedView& one = fresh.*field;
    const QuantizedView& other = built.*field;
    if (other.data.present() && one.data.present() &&
        (one.format != other.format || one.block_offset != other.block_offset)) {
      throw ValueError(message(name, " is ", name_of(one.format), "; it must have the format (",
                               name_of(other.format), ") and block_offset that the layer has"));
    }
    parts.push_back({name, gemm, one.data, other.data});
    parts.push_back({name + ".scale", gemm, one.scale, other.scale});
    parts.push_back({name + ".tensor_scale", gemm, one.tensor_scale, other.tensor_scale});
    parts.push_back({name + ".zero_point", gemm, one.zero_point, other.zero_point});
  };
  add("w1", 1, &Weights::w1);
  add("w1 (up)", 1, &Weights::w1_up);
  add("w2", 2, &Weights::w2);
  parts.push_back({"w1_bias", 1, fresh.w1_bias, built.w1_bias});
  parts.push_back({"w2_bias", 2, fresh.w2_bias, built.w2_bias});
  return parts;
}

// Plain bytes stand for the two dtypes that older frameworks lack.
DType stored_dtype(DType dtype) {
  return dtype == DType::kFloat4E2M1x2 || dtype == DType::kFloat8E8M0 ? DType::kUInt8 : dtype;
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

void check_same_layout(const Weights& fresh, const Weights& built) {
  for (const Part& part : parts_of(fresh, built)) {
    if (part.fresh.present() != part.built.present()) {
      throw ValueError(message(part.name, part.fresh.present() ? " is given" : " is missing",
                               ", but the layer was built ",
                               part.built.present() ? "with it" : "without it"));
    }
    if (!part.built.present()) continue;
    const bool same_bytes = stored_dtype(part.fresh.dtype) == stored_dtype(part.built.dtype);
    check_tensor(part.name, part.fresh, part.built.device,
                 {same_bytes ? part.fresh.dtype : part.built.dtype});
    check_shape(part.name, part.fresh, shape_of(part.built));
  }
}

Weights overwrite_borrowed(const Weights& fresh, const Weights& built, const Backend& backend,
                           Stream stream) {
  const std::vector<Part> parts = parts_of(fresh, built);
  const auto is_copied = [&](const Part& part) {
    return backend.borrows_weights(part.gemm) && part.built.present() &&
           part.fresh.data != part.built.data;
  };
  for (const Part& target : parts) {
    if (!is_copied(target)) continue;
    const std::string name = "the layer's " + target.name;
    for (const Part& other : parts) {
      check_disjoint(other.name, other.fresh, name, target.built);
      if (&other != &target && is_copied(other)) {
        check_disjoint("the layer's " + other.name, other.built, name, target.built);
      }
    }
  }
  for (const Part& part : parts) {
    if (!is_copied(part)) continue;
    copy_and_wait(part.built.data, part.fresh.data, byte_count(part.built), part.built.device,
                  stream);
  }

  Weights merged = fresh;
  if (backend.borrows_weights(1)) {
    merged.w1 = built.w1;
    merged.w1_up = built.w1_up;
    merged.w1_bias = built.w1_bias;
  }
  if (backend.borrows_weights(2)) {
    merged.w2 = built.w2;
    merged.w2_bias = built.w2_bias;
  }
  return merged;
}

}  // namespace moefuse
