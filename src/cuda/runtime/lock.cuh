// A word that one pass at a time holds, whatever its stream or graph. Zero is free.
#pragma once

#include <cuda/atomic>

namespace moefuse::cuda {

inline constexpr unsigned kLocked = 1U << 30;

using Lock = ::cuda::atomic_ref<unsigned, ::cuda::thread_scope_device>;

// By one thread. It gives up after a minute, rather than hang.
__device__ __forceinline__ void take_lock(unsigned& word) {
  for (int tries = 0;; ++tries) {
    unsigned found = 0;
    if (Lock(word).compare_exchange_strong(found, kLocked, ::cuda::memory_order_acquire)) return;
    if (tries == 100'000'000) __trap();
    __nanosleep(200);
  }
}

// By one thread in each of a kernel's first `blocks` blocks, once that has read all that the lock
// guards. What the holder wrote, it wrote in kernels that have ended.
__device__ __forceinline__ void give_up_lock(unsigned& word, unsigned blocks = 1) {
  Lock(word).fetch_sub(blockIdx.x == 0 ? kLocked - (blocks - 1) : 1, ::cuda::memory_order_relaxed);
}

}  // namespace moefuse::cuda
