// Validates the caller's quantised tensors into the Matrix that back ends read. `name` is the
// argument's name in messages, such as "w1".
#pragma once

#include <string_view>

#include "formats/matrix.h"
#include "moefuse/quantized.h"

namespace moefuse {

inline constexpr std::array kInt4Groups = {32, 64, 128};

// The format's block_columns, or int4's `group_size`. Refuses a group that the format lacks.
int group_columns(Format format, std::optional<int> group_size);

// Weights have a tensor scale for each expert, and FP8 scale blocks of 128 rows. Activations have
// one tensor scale, and scale blocks of one row.
enum class Role : std::uint8_t { kWeights, kActivations };

// Validates the shape of a tensor's `values`, and gives the dtypes and shapes of its parts.
QuantizedView layout_of(std::string_view name, const TensorView& values, Format format, int group,
                        Role role);

// The shape that the codes stand for.
TensorView value_shape(const QuantizedView& tensor);

// What the next functions share: any format, in either role, and unquantised in any float dtype.
Matrix checked_matrix(std::string_view name, const QuantizedView& tensor, Role role, Device device);

// All the rows of [E, N, K] or [N, K] weights on `device`. Unquantised weights must be BF16, K is
// a multiple of 16 and of the format's group, and `data` is aligned to 16 bytes. Reads no memory.
Matrix weight_matrix(std::string_view name, const QuantizedView& weights, Device device);

// Refuses a tensor_scale that is not positive and finite, naming the expert. Call it after
// weight_matrix(). On a GPU it waits for `stream`.
void check_tensor_scale(std::string_view name, const QuantizedView& tensor, Stream stream);

// x [..., H] as one expert's [T, H] matrix: BF16, FP16 or FP32 values, or codes of `format` (never
// kAuto). `data` is aligned to 16 bytes. Reads no memory and allocates nothing.
Matrix activation_matrix(std::string_view name, const QuantizedView& x, ActFormat format,
                         Device device);

// Tokens [first, first + count) of an activation_matrix(), with the pointers advanced.
Matrix token_slice(const Matrix& x, int first, int count);

}  // namespace moefuse
