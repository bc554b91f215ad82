// What a layer's cache of experts has done since it was built.
#pragma once

#include <cstdint>

namespace moefuse {

// An expert counts once in each pass that needs it.
struct CacheStats {
  std::int64_t hits = 0;
  std::int64_t misses = 0;
  std::int64_t bytes_copied = 0;
  std::int64_t row_bytes = 0;  // Of one expert, on the host and on the GPU alike.
};

}  // namespace moefuse
