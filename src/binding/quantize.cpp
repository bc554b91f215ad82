#include "binding/quantize.h"

#include <string>

#include "layer/checks.h"
#include "layer/matrices.h"

namespace moefuse::binding {
namespace {

std::string_view text_of(const ffi::String& text) { return {text.data(), text.size()}; }

ffi::Array<ffi::Any> from_layouts(const QuantizedView& tensor) {
  return {from_layout(tensor.data), from_layout(tensor.scale), from_layout(tensor.tensor_scale)};
}

TensorScale to_tensor_scale(bool given) {
  return given ? TensorScale::kGiven : TensorScale::kCompute;
}

}  // namespace

ffi::Any from_layout(const TensorView& tensor) {
  if (!tensor.present()) return nullptr;
  // These two are stored as bytes, which every torch operation accepts.
  const bool bytes = tensor.dtype == DType::kFloat4E2M1x2 || tensor.dtype == DType::kFloat8E8M0;
  ffi::Array<ffi::Any> layout{std::string(name_of(bytes ? DType::kUInt8 : tensor.dtype))};
  for (const std::int64_t size : shape_of(tensor)) layout.push_back(size);
  return layout;
}

QuantizedView to_quantized(ffi::AnyView tensor, std::string_view name) {
  const auto parts = tensor.as<ffi::Array<ffi::Any>>();
  if (!parts) return {.data = to_view(tensor, name)};
  const auto part = [&](int index, const char* suffix) {
    return to_view((*parts)[index], std::string(name) + suffix);
  };
  return {.format = parse_format(text_of((*parts)[0].cast<ffi::String>())),
          .data = part(1, ".data"),
          .scale = part(2, ".scale"),
          .tensor_scale = part(3, ".tensor_scale"),
          .zero_point = part(4, ".zero_point"),
          .block_offset = {(*parts)[5].cast<int>(), (*parts)[6].cast<int>()}};
}

// Every name that a QuantizedTensor accepts, with the bits of one code.
Record format_bits() {
  Record bits;
  for (const FormatInfo& info : kFormats) bits.Set(std::string(info.name), info.bits);
  bits.Set(std::string(name_of(ActFormat::kFp8Token)),
           format_info(storage_format(ActFormat::kFp8Token)).bits);
  return bits;
}

double format_bytes(const ffi::String& format, int columns, ffi::AnyView group_size) {
  return bytes_per_element(parse_format(text_of(format)), columns, to_optional<int>(group_size));
}

ffi::Array<ffi::Any> weights_layout(ffi::AnyView weights, const ffi::String& format,
                                    ffi::AnyView group_size) {
  return from_layouts(quantized_layout(to_view(weights, "tensor"), parse_format(text_of(format)),
                                       to_optional<int>(group_size)));
}

ffi::Array<ffi::Any> activations_layout(ffi::AnyView x, const ffi::String& format) {
  return from_layouts(quantized_layout(to_view(x, "x"), parse_act_format(text_of(format))));
}

void check_multipliers(ffi::AnyView tensor_scale) {
  check_tensor_scale("out", {.tensor_scale = to_view(tensor_scale, "tensor_scale")}, nullptr);
}

void quantize_weights(ffi::AnyView weights, ffi::AnyView out, bool scale_given) {
  const TensorView values = to_view(weights, "tensor");
  quantize(values, to_quantized(out, "out"), to_tensor_scale(scale_given),
           current_stream(values.device));
}

void quantize_tokens(ffi::AnyView x, ffi::AnyView out, bool scale_given) {
  const TensorView values = to_view(x, "x");
  quantize_activations(values, to_quantized(out, "out"), to_tensor_scale(scale_given),
                       current_stream(values.device));
}

void dequantize_into(ffi::AnyView out, ffi::AnyView tensor) {
  const TensorView values = to_view(out, "out");
  dequantize(to_quantized(tensor, "tensor"), values, current_stream(values.device));
}

MOEFUSE_EXPORT(format_bits)
MOEFUSE_EXPORT(format_bytes)
MOEFUSE_EXPORT(weights_layout)
MOEFUSE_EXPORT(activations_layout)
MOEFUSE_EXPORT(check_multipliers)
MOEFUSE_EXPORT(quantize_weights)
MOEFUSE_EXPORT(quantize_tokens)
MOEFUSE_EXPORT(dequantize_into)

}  // namespace moefuse::binding
