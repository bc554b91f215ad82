// Converts tensors, streams, objects and errors between tvm-ffi and the library.
#pragma once

#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/map.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <any>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "moefuse/tensor.h"

namespace moefuse::binding {

namespace ffi = tvm::ffi;

using Record = ffi::Map<ffi::String, ffi::Any>;

// Views a tensor argument; None gives an absent view. Refuses, by `name`, what is not a tensor, is
// not contiguous, or has a dtype, device or rank that a TensorView cannot describe.
TensorView to_view(ffi::AnyView tensor, std::string_view name);

// The same, with every dimension but the last merged into one.
TensorView to_rows(ffi::AnyView tensor, std::string_view name);

// A tensor that shares `owner`'s memory, or None without an owner.
ffi::Any from_view(const TensorView& view, std::shared_ptr<void> owner);

template <typename T>
std::optional<T> to_optional(ffi::AnyView value) {
  return value == nullptr ? std::nullopt : std::optional(value.cast<T>());
}

// A GPU's index, or -1 for the CPU, as torch's get_device() gives it.
Device to_device(int index);
int from_device(Device device);

// torch's current stream. Valid in a call whose first GPU tensor argument is on `device`; a tensor
// inside a list or dict counts.
Stream current_stream(Device device);

// Bytes from torch, in a call that has a tensor argument. No Python code runs: an exception raised
// there, such as KeyboardInterrupt, would lose its type on the way through C++.
ffi::Tensor torch_bytes(std::size_t bytes, Device device);

// The same, as the library's Allocator.
std::shared_ptr<void> allocate_from_torch(std::size_t bytes, Device device);

// Runs Python's signal handlers. What one of them raises ends the call, and arrives unchanged.
void check_signals();

// Keeps a C++ object alive for Python, which sees an opaque value.
class HandleObj : public ffi::Object {
 public:
  explicit HandleObj(std::any object) : object(std::move(object)) {}
  std::any object;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("moefuse.Handle", HandleObj, ffi::Object);
};

using Handle = const HandleObj*;

template <typename T>
ffi::ObjectRef make_handle(std::shared_ptr<T> object) {
  return ffi::ObjectRef(ffi::make_object<HandleObj>(std::move(object)));
}

// T must be exactly the type that make_handle was given.
template <typename T>
const std::shared_ptr<T>& from_handle(Handle handle) {
  return std::any_cast<const std::shared_ptr<T>&>(handle->object);
}

// Turns the exception being handled into the matching Python one.
[[noreturn]] void rethrow_for_python();

template <auto kFunction>
struct Translated;

template <typename Result, typename... Args, Result (*kFunction)(Args...)>
struct Translated<kFunction> {
  static Result call(Args... args) {
    try {
      return kFunction(std::forward<Args>(args)...);
    } catch (...) {
      rethrow_for_python();
    }
  }
};

}  // namespace moefuse::binding

// Makes a function callable as _native.lib.<function>. Use it outside any anonymous namespace.
#define MOEFUSE_EXPORT(function) \
  TVM_FFI_DLL_EXPORT_TYPED_FUNC(function, ::moefuse::binding::Translated<function>::call)
