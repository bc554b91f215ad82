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
    Lease(ExpertCache& cache, const RouteTable& routes, int tokens, const Queue& queue);
    ~Lease();
    Lease(const Lease&) = delete;
    Lease& operator=(const Lease&) = delete;

    [[nodiscard]] int waves() const { return waves_; }

    // Enqueues what must precede the wave's GEMMs. Its routes name rows, and leave out the experts
    // of other waves.
    RouteTable start(int wave);

   private:
    [[nodiscard]] std::int32_t* map_of(int wave) const;

    ExpertCache& cache_;
    std::scoped_lock<std::mutex> lock_;
    const RouteTable& routes_;
    Queue queue_;
    int waves_;
    bool is_captured_;
    bool translates_;  // Few routes are written anew, which saves the GEMMs a look at a map.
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
