#include "cuda/runtime/stopwatch.h"

#include "cuda/runtime/launch.cuh"

namespace moefuse::cuda {
namespace {

Owned<cudaStream_t> make_stream(int device) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  return own(stream, cudaStreamDestroy, device);
}

Owned<cudaEvent_t> make_event(int device) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "cudaEventCreate");
  return own(event, cudaEventDestroy, device);
}

Owned<cudaGraphExec_t> capture(const std::function<void(Stream)>& enqueue, cudaStream_t stream,
                               int device) {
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
  return own(executable, cudaGraphExecDestroy, device);
}

}  // namespace

std::function<double()> make_stopwatch(int device, const std::function<void(Stream)>& enqueue,
                                       void* flush, std::size_t flush_bytes) {
  const DeviceGuard guard(device);
  const Owned<cudaStream_t> stream = make_stream(device);
  return [device, flush, flush_bytes, stream, graph = capture(enqueue, stream.get(), device),
          start = make_event(device), stop = make_event(device)] {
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
