#include "backend/parallel.h"

#include <omp.h>
#include <unistd.h>
#include <xmmintrin.h>

#include <atomic>
#include <exception>

namespace moefuse {
namespace {

// A forked child inherits libgomp's pool without its threads, and would wait for them for ever.
const pid_t kLoadingProcess = getpid();

// Sets round-to-nearest with subnormals for a scope. The setting is per thread, so a caller's
// flush-to-zero would otherwise make results depend on which thread took a task.
class DefaultFloatMode {
 public:
  DefaultFloatMode() { _mm_setcsr(_MM_MASK_MASK); }
  ~DefaultFloatMode() { _mm_setcsr(saved_); }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
  unsigned saved_ = _mm_getcsr();
};

}  // namespace

int thread_count() { return getpid() == kLoadingProcess ? omp_get_max_threads() : 1; }

void run_tasks(std::int64_t tasks, const std::function<void(std::int64_t)>& body) {
  std::atomic<std::int64_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto work = [&] {
    const DefaultFloatMode mode;
    try {
      for (std::int64_t task = next++; task < tasks && !failed; task = next++) body(task);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  // The team does not shrink to the number of tasks: libgomp would end the spare threads.
  if (tasks > 1 && thread_count() > 1) {
#pragma omp parallel
    work();
  } else {
    work();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace moefuse
