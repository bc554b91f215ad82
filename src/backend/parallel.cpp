#include "backend/parallel.h"

#include <omp.h>
#include <unistd.h>

#include <atomic>
#include <exception>

namespace moefuse {
namespace {

// A forked child inherits libgomp's pool without its threads, and would wait for them for ever.
const pid_t kLoadingProcess = getpid();

#ifdef __x86_64__
constexpr unsigned kDefaultFloatMode = 0x1F80;  // Every exception is masked.
unsigned float_mode() { return __builtin_ia32_stmxcsr(); }
void set_float_mode(unsigned mode) { __builtin_ia32_ldmxcsr(mode); }
#else
constexpr unsigned kDefaultFloatMode = 0;
unsigned float_mode() {
  std::uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(unsigned mode) { asm volatile("msr fpcr, %0" : : "r"(std::uint64_t{mode})); }
#endif

// Sets round-to-nearest with subnormals for a scope. The setting is per thread, so a caller's
// flush-to-zero would otherwise make results depend on which thread took a task.
class DefaultFloatMode {
 public:
  DefaultFloatMode() { set_float_mode(kDefaultFloatMode); }
  ~DefaultFloatMode() { set_float_mode(saved_); }
  DefaultFloatMode(const DefaultFloatMode&) = delete;
  DefaultFloatMode& operator=(const DefaultFloatMode&) = delete;

 private:
  unsigned saved_ = float_mode();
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
