#include "cuda/runtime/side_stream.h"

#include <map>
#include <utility>

namespace moefuse::cuda {
namespace {

void follow(cudaStream_t later, cudaStream_t earlier, cudaEvent_t event) {
  check(cudaEventRecord(event, earlier), "cudaEventRecord");
  check(cudaStreamWaitEvent(later, event), "cudaStreamWaitEvent");
}

}  // namespace

Owned<cudaEvent_t> make_event(int device) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreate");
  return own(event, cudaEventDestroy, device);
}

// Its kernels are the short ones, so they go first when both streams wait for room.
SideStream::SideStream(Stream main, int device) : main_(static_cast<cudaStream_t>(main)) {
  int least = 0;
  int greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), "reading stream priorities");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest), "cudaStreamCreate");
  side_ = own(stream, cudaStreamDestroy, device);
  event_ = make_event(device);
}

const SideStream& SideStream::of(Stream main, int device) {
  thread_local std::map<std::pair<int, Stream>, SideStream> streams;
  return streams.try_emplace({device, main}, main, device).first->second;
}

Stream SideStream::fork() const {
  follow(side_.get(), main_, event_.get());
  return side_.get();
}

void SideStream::join() const { follow(main_, side_.get(), event_.get()); }

}  // namespace moefuse::cuda
