#include "layer/checks.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

namespace moefuse {
namespace {

constexpr std::array<std::string_view, 10> kDTypeNames = {
    "uint8",    "int8",    "int32",         "int64",          "float16",
    "bfloat16", "float32", "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2"};
constexpr std::array<std::size_t, 10> kDTypeSizes = {1, 1, 4, 8, 2, 2, 4, 1, 1, 1};

// More than any memory holds, and few enough that no byte offset overflows.
constexpr double kMaxElements = 0x1p56;

template <typename Items>
std::string joined(const Items& items, std::string_view separator) {
  std::string text;
  for (const auto& item : items) text += message(text.empty() ? "" : separator, item);
  return text;
}

std::int64_t product(std::span<const std::int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), std::int64_t{1}, std::multiplies<>());
}

std::uintptr_t address_of(const TensorView& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.data);
}

}  // namespace

std::string_view name_of(DType dtype) {
  return name_at("dtype", static_cast<std::size_t>(dtype), kDTypeNames);
}

std::string name_of(Device device) {
  return device.type == DeviceType::kCpu ? "cpu" : message("cuda:", device.index);
}

std::string shape_text(std::span<const std::int64_t> shape) {
  return message("[", joined(shape, ", "), "]");
}

std::size_t size_of(DType dtype) { return kDTypeSizes.at(static_cast<std::size_t>(dtype)); }

std::int64_t element_count(const TensorView& tensor) {
  return tensor.present() ? product(shape_of(tensor)) : 0;
}

std::size_t byte_count(const TensorView& tensor) {
  return element_count(tensor) * size_of(tensor.dtype);
}

std::int64_t last_dimension(const TensorView& tensor) {
  return tensor.rank > 0 ? shape_of(tensor).back() : 1;
}

std::int64_t row_count(const TensorView& tensor) {
  return tensor.rank > 0 ? product(shape_of(tensor).first(tensor.rank - 1)) : 1;
}

void check_tensor(std::string_view name, const TensorView& tensor, Device device,
                  std::initializer_list<DType> dtypes) {
  if (!tensor.present()) throw ValueError(message(name, " is missing"));
  if (std::ranges::find(dtypes, tensor.dtype) == dtypes.end()) {
    std::string expected;
    for (const DType dtype : dtypes) {
      expected += message(expected.empty() ? "" : " or ", name_of(dtype));
    }
    throw TypeError(message(name, " has dtype ", name_of(tensor.dtype), "; expected ", expected));
  }
  if (tensor.device != device) {
    throw ValueError(
        message(name, " is on ", name_of(tensor.device), "; expected ", name_of(device)));
  }
  if (tensor.rank > TensorView::kMaxRank) {
    throw ValueError(message(name, " has ", tensor.rank, " dimensions; at most ",
                             TensorView::kMaxRank, " are supported"));
  }
  double elements = 1;
  for (const std::int64_t size : shape_of(tensor)) {
    elements *= static_cast<double>(std::max<std::int64_t>(size, 1));
    if (size < 0 || elements > kMaxElements) {
      throw ValueError(message(name, " has the impossible shape ", shape_text(shape_of(tensor))));
    }
  }
  if (tensor.data == nullptr && element_count(tensor) > 0) {
    throw ValueError(message(name, " has shape ", shape_text(shape_of(tensor)), " but no data"));
  }
  check_aligned(name, tensor, size_of(tensor.dtype));
}

void check_shape(std::string_view name, const TensorView& tensor,
                 std::span<const std::int64_t> expected) {
  if (std::ranges::equal(shape_of(tensor), expected)) return;
  throw ValueError(message(name, " has shape ", shape_text(shape_of(tensor)), "; expected ",
                           shape_text(expected)));
}

void check_count(std::string_view name, const TensorView& tensor, std::int64_t count) {
  if (element_count(tensor) == count) return;
  throw ValueError(
      message(name, " has ", element_count(tensor), " elements; it must have ", count));
}

void check_aligned(std::string_view name, const TensorView& tensor, std::size_t bytes) {
  const std::size_t excess = address_of(tensor) % bytes;
  if (excess == 0 || element_count(tensor) == 0) return;
  throw ValueError(message(name, " starts ", excess, " bytes past a multiple of ", bytes,
                           "; pass a copy that is aligned to ", bytes, " bytes"));
}

void check_disjoint(std::string_view name, const TensorView& tensor, std::string_view other_name,
                    const TensorView& other) {
  const std::uintptr_t start = std::max(address_of(tensor), address_of(other));
  const std::uintptr_t end =
      std::min(address_of(tensor) + byte_count(tensor), address_of(other) + byte_count(other));
  if (start < end) {
    throw ValueError(message(name, " overlaps ", other_name, "; each needs memory of its own"));
  }
}

std::size_t find_name(std::string_view argument, std::string_view name,
                      std::span<const std::string_view> names) {
  const auto found = std::ranges::find(names, name);
  if (found != names.end()) return found - names.begin();
  throw ValueError(message(argument, " is '", name, "'; expected one of ", joined(names, ", ")));
}

std::string_view name_at(std::string_view argument, std::size_t value,
                         std::span<const std::string_view> names) {
  if (value < names.size()) return names[value];
  throw ValueError(message(argument, " has the unknown value ", value, "; expected one of ",
                           joined(names, ", ")));
}

void refuse_cuda() {
  throw UnsupportedError(
      "this build of moefuse has no CUDA support; use CPU tensors, or rebuild with nvcc");
}

}  // namespace moefuse
