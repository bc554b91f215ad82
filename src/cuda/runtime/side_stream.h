// A second stream, for work that runs beside a call's own. A graph captures it as a branch.
#pragma once

#include "cuda/runtime/launch.cuh"

namespace moefuse::cuda {

// Only for ordering. `device` is current.
Owned<cudaEvent_t> make_event(int device);

class SideStream {
 public:
  // Each thread has one for each stream that it calls on, so that no two captures, and no two
  // streams, ever meet in one. `device` is current.
  static const SideStream& of(Stream main, int device);

  // What is enqueued on the result follows what the main stream holds now.
  [[nodiscard]] Stream fork() const;

  // What the main stream gets from now on follows all that.
  void join() const;

  SideStream(Stream main, int device);

 private:
  cudaStream_t main_;
  Owned<cudaStream_t> side_;
  Owned<cudaEvent_t> event_;
};

}  // namespace moefuse::cuda
