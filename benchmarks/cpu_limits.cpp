// What the processor can do at all: its read bandwidth and its rate of BF16 dot products, on
// OpenMP's threads. `moefuse bench` measures both with torch, which may fall short of them.
//
//   g++ -std=c++20 -O3 -march=native -fopenmp benchmarks/cpu_limits.cpp -o limits && ./limits
#include <immintrin.h>
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

constexpr std::size_t kBytesPerThread = std::size_t{256} << 20;
constexpr std::size_t kHugePage = std::size_t{2} << 20;
constexpr std::size_t kPrefetchBytes = 3072;
constexpr int kChains = 24;  // Enough independent sums to hide the instruction's latency.
constexpr int kTrips = 2'000'000;
constexpr double kFlopsPerDot = 64;

// The median rate, in 10^9 a second, when every thread does `amount` in `work(thread)`.
template <typename Work>
double giga_rate(double amount, const Work& work) {
  std::array<double, 21> rates{};
  for (double& rate : rates) {
    const double start = omp_get_wtime();
#pragma omp parallel
    work(omp_get_thread_num());
    rate = amount * omp_get_max_threads() / (omp_get_wtime() - start) / 1e9;
  }
  std::ranges::sort(rates);
  return rates[rates.size() / 2];
}

void read(const char* bytes) {
  __m512i sum{};
  for (std::size_t offset = 0; offset < kBytesPerThread; offset += sizeof sum) {
    __builtin_prefetch(bytes + offset + kPrefetchBytes);
    sum ^= _mm512_load_si512(bytes + offset);
  }
  asm volatile("" : : "v"(sum));
}

void multiply() {
  const auto operand = __builtin_bit_cast(__m512bh, _mm512_set1_epi16(0x3F9D));
  __m512 sums[kChains] = {};
  for (int trip = 0; trip < kTrips; ++trip) {
#pragma GCC unroll 24
    for (__m512& sum : sums) asm volatile("vdpbf16ps %1, %1, %0" : "+v"(sum) : "v"(operand));
  }
}

}  // namespace

int main() {
  const std::size_t size = kBytesPerThread * omp_get_max_threads() + kHugePage;
  auto* memory = static_cast<char*>(std::aligned_alloc(kHugePage, size));
  madvise(memory, size, MADV_HUGEPAGE);
  std::memset(memory, 1, size);
  std::printf("read: %.1f GB/s\n", giga_rate(kBytesPerThread, [&](int thread) {
                read(memory + thread * kBytesPerThread);
              }));
  std::printf("BF16 dot products: %.0f GFLOP/s\n",
              giga_rate(kFlopsPerDot * kChains * kTrips, [](int /*thread*/) { multiply(); }));
  std::free(memory);
}
