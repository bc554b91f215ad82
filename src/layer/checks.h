// Argument checks, and the words for their messages. Checks that pass allocate nothing.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <sstream>
#include <string>
#include <string_view>

#include "moefuse/error.h"
#include "moefuse/tensor.h"

namespace moefuse {

// Joins whatever a stream can print: throw ValueError(message("top_k is ", top_k, ...)).
template <typename... Parts>
std::string message(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

std::string_view name_of(DType dtype);                        // As torch spells it: "bfloat16".
std::string name_of(Device device);                           // "cpu", "cuda:0".
std::string shape_text(std::span<const std::int64_t> shape);  // "[4, 128]".

// Valid only for a tensor that has passed check_tensor().
inline std::span<const std::int64_t> shape_of(const TensorView& tensor) {
  return {tensor.shape.data(), static_cast<std::size_t>(tensor.rank)};
}

std::size_t size_of(DType dtype);
std::int64_t element_count(const TensorView& tensor);
std::size_t byte_count(const TensorView& tensor);
std::int64_t last_dimension(const TensorView& tensor);  // 1 for a scalar.
std::int64_t row_count(const TensorView& tensor);       // The product of the other dimensions.

// The tensor is present, on `device`, of one of `dtypes` (else TypeError), of a legal rank and
// shape, not null unless empty, and aligned to its element size.
void check_tensor(std::string_view name, const TensorView& tensor, Device device,
                  std::initializer_list<DType> dtypes);

void check_shape(std::string_view name, const TensorView& tensor,
                 std::span<const std::int64_t> expected);

inline void check_shape(std::string_view name, const TensorView& tensor,
                        std::initializer_list<std::int64_t> expected) {
  check_shape(name, tensor, std::span(expected.begin(), expected.size()));
}

void check_count(std::string_view name, const TensorView& tensor, std::int64_t count);

void check_aligned(std::string_view name, const TensorView& tensor, std::size_t bytes);

// Refuses two tensors that share memory. Either may be absent.
void check_disjoint(std::string_view name, const TensorView& tensor, std::string_view other_name,
                    const TensorView& other);

// The position of `name` in `names`; otherwise a ValueError about `argument` that lists them.
std::size_t find_name(std::string_view argument, std::string_view name,
                      std::span<const std::string_view> names);

// The name of an enum value; otherwise a ValueError about `argument` that lists the names.
std::string_view name_at(std::string_view argument, std::size_t value,
                         std::span<const std::string_view> names);

// What a build without CUDA says to a tensor on a GPU.
[[noreturn]] void refuse_cuda();

}  // namespace moefuse
