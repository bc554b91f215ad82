// The one door to threads.
#pragma once

#include <cstdint>
#include <functional>

namespace moefuse {

// How many threads parallel_for() would use here: OpenMP's setting, or 1 in a forked child.
int thread_count();

void run_tasks(std::int64_t tasks, const std::function<void(std::int64_t)>& body);

// Calls body(task) for every task, handing them out in order as threads become free. Subnormals
// are honoured whatever the threads' own settings, and the first exception reaches the caller.
template <typename Body>
void parallel_for(std::int64_t tasks, const Body& body) {
  run_tasks(tasks, std::cref(body));  // Wrapping a reference never allocates.
}

}  // namespace moefuse
