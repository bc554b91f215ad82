// Times GPU work as a server meets it: replayed from a graph, with nothing left in L2.
#pragma once

#include <functional>
#include <memory>

#include "moefuse/tensor.h"

namespace moefuse::cuda {

// Captures what `enqueue` puts on the stream it is given, and returns a function that runs that
// once and gives the microseconds it took. Before each run it overwrites `flush`, of `flush_bytes`.
std::function<double()> make_stopwatch(int device, const std::function<void(Stream)>& enqueue,
                                       void* flush, std::size_t flush_bytes);

}  // namespace moefuse::cuda
