// A layer's cache of experts: its memory, and the kernels that it puts around a pass's GEMMs.
#pragma once

#include <mutex>
#include <vector>

#include "backend/backend.h"
#include "backend/row_cache.h"
#include "cuda/cache/kernels.h"

namespace moefuse::cuda {

class ExpertCache final : public RowCache {
 public:
  ExpertCache(const LayerSpec& spec, std::span<const std::size_t> row_bytes, Stream stream);

  [[nodiscard]] std::span<std::byte* const> host_tensors() const override { return host_; }
  [[nodiscard]] std::span<std::byte* const> device_tensors() const override { return device_; }
  void forget(Stream stream) override;
  [[nodiscard]] CacheStats stats(Stream stream) const override;

  // Has the cache to itself for one pass, on the host and on the GPU. The device is current.
  class Lease {
   public:
    // `reads_host` is that of its GEMMs' Forms.
    Lease(ExpertCache& cache, const Pass& pass, bool reads_host, const Queue& queue);
    ~Lease();
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;

    [[nodiscard]] int waves() const { return waves_; }

    // For Combine::lock, which saves a kernel if the pass has a last sum.
    [[nodiscard]] unsigned* lock() const { return &cache_.view_.control->lock; }

    // For Gemm::cached_rows.
    [[nodiscard]] const int* cached_rows() const {
      return way_ == Way::kInPlace ? cache_.view_.policy.row_of : nullptr;
    }

    // Enqueues what must precede the wave's GEMMs. Without cached_rows(), its routes name rows, and
    // leave out the experts of other waves.
    RouteTable start(int wave);

   private:
    // How the GEMMs find the experts.
    enum class Way : std::uint8_t {
      kTranslated,  // They all fit, and the routes are written anew.
      kInPlace,     // Those that are not admitted are read from host memory.
      kStreamed,    // Each wave has a map.
    };

    [[nodiscard]] std::int32_t* map_of(int wave) const;

    ExpertCache& cache_;
    std::scoped_lock<std::mutex> lock_;
    const RouteTable& routes_;
    Queue queue_;
    Way way_ = Way::kTranslated;
    int waves_ = 1;
    bool is_captured_;
    bool has_last_sum_;
  };

 private:
  void clear_tables(Stream stream) const;

  LayerSpec spec_;
  std::shared_ptr<void> host_memory_;
  std::shared_ptr<void> device_memory_;
  std::vector<std::byte*> host_;
  std::vector<std::byte*> device_;
  CacheView view_;
  std::int32_t* translated_ = nullptr;  // [rows]
  std::int32_t* maps_ = nullptr;        // [2, num_experts], for even and odd waves.

  std::mutex mutex_;
  Owned<cudaEvent_t> last_pass_;
};

}  // namespace moefuse::cuda
