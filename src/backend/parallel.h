// The one door to threads.
#pragma once

#include <cstdint>
#include <functional>

namespace moefuse {

// How many threads parallel_for() would use here: OpenMP's setting, or 1 in a forked child.
int thread_count();

using TaskBody = std::function<void(std::int64_t task, int worker)>;

void run_tasks(std::int64_t tasks, int max_workers, const TaskBody& body);

// Calls body(task, worker) for every task, handing tasks out in order as workers become free.
// `worker` is below `max_workers`. Subnormals are honoured whatever the threads' own settings, and
// the first exception reaches the caller.
template <typename Body>
void parallel_for(std::int64_t tasks, int max_workers, const Body& body) {
  run_tasks(tasks, max_workers, std::cref(body));  // Wrapping a reference never allocates.
}

// The same, for a body(task) that keeps nothing per worker.
template <typename Body>
void parallel_for(std::int64_t tasks, const Body& body) {
  parallel_for(tasks, thread_count(), [&](std::int64_t task, int /*worker*/) { body(task); });
}

}  // namespace moefuse
