// Validates quantize() and dequantize(), and hands them to the tensors' device.
#include "cpu/quantize.h"

#include "cuda/rows/quantize.h"
#include "layer/checks.h"
#include "layer/matrices.h"
#include "moefuse/quantized.h"

namespace moefuse {
namespace {

std::string_view source_name(Role role) { return role == Role::kWeights ? "weights" : "x"; }

void convert(const Matrix& matrix, const TensorView& out, [[maybe_unused]] Stream stream) {
  if (element_count(out) == 0) return;
  if (out.device.type == DeviceType::kCpu) return cpu::dequantize(matrix, out.data, out.dtype);
#ifdef MOEFUSE_WITH_CUDA
  cuda::dequantize(matrix, out.data, out.dtype, out.device.index, stream);
#else
  refuse_cuda();
#endif
}

void run(const QuantizeJob& job, Device device, [[maybe_unused]] Stream stream) {
  if (device.type == DeviceType::kCpu) return cpu::quantize(job);
#ifdef MOEFUSE_WITH_CUDA
  cuda::quantize(job, device.index, stream);
#else
  refuse_cuda();
#endif
}

void check_separate(std::string_view name, const TensorView& tensor, const QuantizedView& other,
                    std::string_view other_name) {
  for (const TensorView& part : {other.data, other.scale, other.tensor_scale, other.zero_point}) {
    check_disjoint(name, tensor, other_name, part);
  }
}

QuantizedView layout_for(const TensorView& values, Format format, int group, Role role) {
  check_tensor(source_name(role), values, values.device,
               {DType::kBFloat16, DType::kFloat16, DType::kFloat32});
  return layout_of(source_name(role), values, format, group, role);
}

void quantize_as(Role role, const TensorView& values, const QuantizedView& out,
                 TensorScale tensor_scale, Stream stream) {
  const Device device = values.device;
  const Matrix source = checked_matrix(source_name(role), {.data = values}, role, device);
  const Matrix target = checked_matrix("out", out, role, device);
  const FormatInfo& info = format_info(out.format);
  check_shape("out", value_shape(out), shape_of(values));
  check_separate(source_name(role), values, out, "out");
  if (out.format == Format::kBf16) check_tensor("out", out.data, device, {DType::kBFloat16});
  if (out.format == Format::kInt4) check_tensor("out.scale", out.scale, device, {info.scale_dtype});
  if (out.zero_point.present() || out.block_offset != std::array{0, 0}) {
    throw ValueError("out has a zero_point or a block_offset; quantize() produces neither");
  }
  if (role == Role::kActivations && !stores_activations(out.format)) {
    throw ValueError(message("out has the format ", info.name, ", which is for weights only"));
  }
  const bool given = tensor_scale == TensorScale::kGiven;
  if (given && !info.has_tensor_scale) {
    throw ValueError(message("tensor_scale was given, but ", info.name, " has none"));
  }
  // Reading a GPU's scale would stall its stream. A layer checks the weights that it is given.
  if (given && device.type == DeviceType::kCpu) check_tensor_scale("out", out, stream);

  if (out.format == Format::kBf16) return convert(source, out.data, stream);
  run({.source = source,
       .format = out.format,
       .round_source = role == Role::kActivations,
       .compute_tensor_scale = info.has_tensor_scale && !given,
       .block_rows = target.block_rows,
       .block_columns = target.block_columns,
       .codes = static_cast<std::uint8_t*>(out.data.data),
       .scale = out.scale.data,
       .tensor_scale = static_cast<float*>(out.tensor_scale.data)},
      device, stream);
}

// The roles differ only in the shapes of the scales. Where both fit, both give the same values.
Matrix matrix_in_either_role(const QuantizedView& tensor) {
  const int rank = tensor.data.rank;
  bool per_token = rank != 2 && rank != 3;
  if (!per_token && tensor.format == Format::kFp8Block) {
    per_token = tensor.scale.shape[rank - 2] == tensor.data.shape[rank - 2] &&
                tensor.block_offset == std::array{0, 0};
  } else if (!per_token) {
    per_token = tensor.tensor_scale.rank == 0 ||
                (tensor.tensor_scale.rank == 1 && tensor.tensor_scale.shape[0] == 1);
  }
  return checked_matrix("tensor", tensor, per_token ? Role::kActivations : Role::kWeights,
                        tensor.data.device);
}

}  // namespace

QuantizedView quantized_layout(const TensorView& weights, Format format,
                               std::optional<int> group_size) {
  return layout_for(weights, format, group_columns(format, group_size), Role::kWeights);
}

QuantizedView quantized_layout(const TensorView& x, ActFormat format) {
  const Format stored = storage_format(format);
  return layout_for(x, stored, group_columns(stored, {}), Role::kActivations);
}

void quantize(const TensorView& weights, const QuantizedView& out, TensorScale tensor_scale,
              Stream stream) {
  quantize_as(Role::kWeights, weights, out, tensor_scale, stream);
}

void quantize_activations(const TensorView& x, const QuantizedView& out, TensorScale tensor_scale,
                          Stream stream) {
  quantize_as(Role::kActivations, x, out, tensor_scale, stream);
}

void dequantize(const QuantizedView& tensor, const TensorView& out, Stream stream) {
  const Matrix matrix = matrix_in_either_role(tensor);
  check_tensor("out", out, tensor.data.device, {DType::kFloat32, DType::kBFloat16});
  check_shape("out", out, shape_of(value_shape(tensor)));
  check_aligned("out", out, 16);
  check_separate("out", out, tensor, "tensor");
  convert(matrix, out, stream);
}

TensorView dequantized_layout(const QuantizedView& tensor) {
  matrix_in_either_role(tensor);
  return value_shape(tensor);
}

}  // namespace moefuse
