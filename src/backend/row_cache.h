// Experts in pinned host memory, some of which are also in rows on a GPU.
#pragma once

#include <cstddef>
#include <span>

#include "moefuse/cache_stats.h"
#include "moefuse/tensor.h"

namespace moefuse {

class RowCache {
 public:
  virtual ~RowCache() = default;

  // The address of each tensor: with a row for every stored expert, which kernels too can reach,
  [[nodiscard]] virtual std::span<std::byte* const> host_tensors() const = 0;

  // and with the resident rows, and then those of the shared experts.
  [[nodiscard]] virtual std::span<std::byte* const> device_tensors() const = 0;

  // After the host's rows have changed. No call may be running.
  virtual void forget(Stream stream) = 0;

  // Waits for `stream`.
  [[nodiscard]] virtual CacheStats stats(Stream stream) const = 0;
};

}  // namespace moefuse
