#include "cuda/runtime/stopwatch.h"

#include <type_traits>

#include "cuda/runtime/launch.cuh"

namespace moefuse::cuda {
namespace {

template <typename Handle>
using Owned = std::shared_ptr<std::remove_pointer_t<Handle>>;

Owned<cudaStream_t> make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  return {stream, cudaStreamDestroy};
}

Owned<cudaEvent_t> make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "cudaEventCreate");
  return {event, cudaEventDestroy};
}

Owned<cudaGraphExec_t> capture(const std::function<void(Stream)>& enqueue, cudaStream_t stream) {
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "cudaStreamBeginCapture");
  try {
    enqueue(stream);
  } catch (...) {
    if (cudaStreamEndCapture(stream, &graph) == cudaSuccess) cudaGraphDestroy(graph);
    cudaGetLastError();
    throw;
  }
  check(cudaStreamEndCapture(stream, &graph), "cudaStreamEndCapture");
  const Owned<cudaGraph_t> owner(graph, cudaGraphDestroy);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph, 0), "cudaGraphInstantiate");
  return {executable, cudaGraphExecDestroy};
}

}  // namespace

std::function<double()> make_stopwatch(int device, const std::function<void(Stream)>& enqueue,
                                       void* flush, std::size_t flush_bytes) {
  const DeviceGuard guard(device);
  const Owned<cudaStream_t> stream = make_stream();
  return [device, flush, flush_bytes, stream, graph = capture(enqueue, stream.get()),
          start = make_event(), stop = make_event()] {
    const DeviceGuard guard(device);
    // The flush also keeps the GPU busy while the host launches the graph.
    check(cudaMemsetAsync(flush, 0, flush_bytes, stream.get()), "cudaMemsetAsync");
    check(cudaEventRecord(start.get(), stream.get()), "cudaEventRecord");
    check(cudaGraphLaunch(graph.get(), stream.get()), "cudaGraphLaunch");
    check(cudaEventRecord(stop.get(), stream.get()), "cudaEventRecord");
    check(cudaEventSynchronize(stop.get()), "a timed call");
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, start.get(), stop.get()), "cudaEventElapsedTime");
    return 1e3 * milliseconds;
  };
}

}  // namespace moefuse::cuda
