// The shared memory and barriers through which the wgmma kernel's warps hand work to each other.
#pragma once

#include "cuda/gemm/wgmma/geometry.h"
#include "cuda/gemm/wgmma/ptx.cuh"

namespace moefuse::cuda::wgmma {

inline constexpr int kConsumerWarps = 8;
inline constexpr int kLoaderWarps = 3;
inline constexpr int kStorerWarps = kLoaderWarps - 1;  // Of those, if stores are deferred.
inline constexpr int kLoaderThreads = 32 * kLoaderWarps;
inline constexpr int kGatherRows = kLoaderThreads / 8 * 2;
inline constexpr int kTaskBuffers = 2;
inline constexpr int kMailboxes = 4;

static_assert(32 * kConsumerWarps == 2 * kGroupThreads && 32 + kLoaderThreads == kGroupThreads,
              "Registers are handed over by whole warpgroups");

template <typename Policy>
inline constexpr int kMaxWidth = round_up(kMaxTileTokensOf<Policy>, kRoundTokens);

// Lanes that read what cp.async wrote each arrive for themselves, so that racecheck sees the order.
template <typename Policy>
inline constexpr int kReleasingLanes = Fp8InPlace<Policy> ? 32 : 1;

// Only FP8 activations commonly have a scale for each row.
template <typename Policy>
inline constexpr bool kKeepsRowFactors = Fp8Operands<Policy> && !BlockScaled<Policy>;

// A block's share of a task, in shared memory.
template <typename Policy>
struct alignas(16) TaskBuffer {
  // Ready when the task is posted.
  int expert;
  int rows;  // Negative: there are no more tasks. The second block of a cluster may have none.
  int first_row;
  int first_band;
  int end_band;
  bool shares_weights;
  std::uint8_t earlier_bands;  // Of earlier tasks, modulo 256.
  // Ready when it is described. Rows past the last are -1.
  ExpertTerms terms;
  float factors[kKeepsRowFactors<Policy> ? kMaxWidth<Policy> : 1];
  // GEMM1's rows of an input that is not sorted, or GEMM2's rows of the output. One list
  // serves both, so the input or the output must be sorted.
  alignas(16) int unsorted[round_up(kMaxWidth<Policy>, kGatherRows)];

  __device__ int sorted_row(int row) const { return row < rows ? first_row + row : -1; }
  __device__ int source(const GemmInput& input, int row) const {
    return input.sorted ? sorted_row(row) : unsorted[row];
  }
  __device__ int target(const GemmOutput& output, int row) const {
    return output.sorted ? sorted_row(row) : unsorted[row];
  }

  // Of the barriers that have one phase for each band.
  __device__ std::uint32_t parity_of(int band) const {
    return (earlier_bands + band - first_band) & 1;
  }
};

// The product of the scales of one of a task's rows.
template <typename Policy>
__device__ __forceinline__ float row_factor(const Gemm& gemm, const TaskBuffer<Policy>& task,
                                            int row) {
  if constexpr (kKeepsRowFactors<Policy>) return task.factors[row];
  if (!gemm.has_row_factors() || row >= task.rows) return 1.0F;
  return gemm.row_factor(gemm.tiles.pairs[task.first_row + row], task.source(gemm.input, row));
}

// Where a token's scale is among a stage's. Of every 16 tokens, the four that a thread's sums
// belong to (2t, 2t + 1, 2t + 8, 2t + 9) are adjacent.
__device__ __forceinline__ int scale_index(unsigned token) {
  return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
}

// The protocol.
//
//   Warps 0-7   consumers  Two warpgroups, which multiply (*_loop.cuh) and store (*epilogue.cuh).
//   Warp 8      scheduler  Draws tasks and fills their buffers (scheduler.cuh).
//   Warps 9-11  loaders    Fill the stages (loader.cuh). If stores are deferred, the input is
//                          sorted, warp 9 loads alone, and 10 and 11 are storers (deferred.cuh).
//
// An mbarrier's phase ends when its count of arrivals, and all the bytes it expects, have come.
// Use n of a barrier is awaited with parity n % 2. Those marked * give memory back, so their waiter
// asks for use n - 1, which on a new barrier returns at once. Pipeline::init sets the counts.
//
//   Barrier         Count   Who arrives                             Who waits, before what
//
//   For each task buffer. A phase is one task in it.
//   task_posted     1       The scheduler, after the first fields   All others, before the task
//   task_described  32      Its lanes, after the other fields       Consumers, before an epilogue;
//                                                                   storers; loaders that gather
//                                                                   or await progress
//   task_wanted     1       The last loader, with kLookahead steps  The scheduler, before it draws
//                           or fewer left to load
//   task_free *     352     Every thread but the scheduler's,       The scheduler, before it posts
//                           after the task                          or reports progress
//
//   For each stage. A phase is one step in it.
//   stage_full      1       The first loader, expecting the         Consumers, before they read it
//                           weights' bytes, from either block
//                   + 96    Each loader's lanes, once their
//                   (or 32) cp.async copies land. Before that, one
//                           expects a sorted input's bytes.
//   stage_free *    8       Each consumer warp, after its reads     Loaders, before they fill it
//                   (256)   and MMAs (Fp8InPlace: each lane)
//                   + 8     In a cluster, each of the other block's
//                           too, as a loader writes to both blocks
//
//   If stores are deferred. A phase is one band, counted across tasks.
//   band_staged     8       Each consumer warp, after staging       Storers, before they store
//   band_stored *   2       Each storer, once its stores have read  Consumers, before they stage
//
//   For each mailbox of a cluster's second block. A phase is one ticket in it.
//   ticket_sent     1       Its scheduler, expecting the 4 bytes    The same thread, before it
//                           that the first block's sends            reads the ticket
//
// The last task has negative rows and is only posted. Consumers may wait for a stage before they
// free the one before it, so there must be two. Packed weights never run in a cluster, as their
// consumers do not arrive in the other block. No barrier frees a mailbox: the first block posts
// task n only after it has multiplied task n - kTaskBuffers, for which the second block has read
// its ticket and loaded half of the weights.
//
// Barriers at which every thread both arrives and waits. A phase is one meeting.
//
//   __syncthreads,      384  After Pipeline::init. A cluster meets again at the end, so that
//   or the cluster's    768  neither block leaves while the other can still arrive in it.
//   kFirstGroupBarrier  128  Twice in each round of stores that are not deferred: before staging,
//   + warpgroup              and between staging and storing. Wide tiles have no rounds.
//   kConsumersBarrier   256  In their place, if the warpgroups store jointly. Fp8InPlace: also
//                            after a band's rounds, since a wide tile stages without waiting.
//
// Proxies. Bulk copies and wgmma use shared memory in the async proxy, and all else, cp.async too,
// in the generic one. The PTX manual ("Async Proxy") implies a fence only where a bulk copy or a
// wgmma completes, so fence_async_proxy() stands between these writes and their readers:
//
//   New barriers, bulk copies  In Pipeline::init.
//   Gathered rows, wgmma       In each consumer, after stage_full. Loaders cannot place it, as they
//                              move on before their copies land. Wide tiles use ldmatrix instead.
//   Staged rows, bulk stores   In each consumer, before band_staged.
//
// Programmatic dependent launch. Unless Gemm::routes_are_ready, every thread first waits for the
// predecessor. The successor is released only then, so it too finds the routes ready. With ready
// routes, only the tiles, their pairs, the weights and ExpertTerms are read early. Loaders wait
// before they copy input, and the scheduler before it reads row factors, or leaves. Consumers and
// storers never wait themselves: their stores follow task_described, and so the scheduler's wait.
//
// Progress. With TileList::progress, GEMM2 waits for its predecessor only before it leaves. GEMM1's
// scheduler adds each task's rows to its group's count once the task is free, with release order.
// GEMM2's acquires the full count and fences the proxies before task_described, which its loaders
// then await.
struct Barriers {
  std::uint64_t stage_full[kMaxStages];
  std::uint64_t stage_free[kMaxStages];
  std::uint64_t task_posted[kTaskBuffers];
  std::uint64_t task_described[kTaskBuffers];
  std::uint64_t task_free[kTaskBuffers];
  std::uint64_t task_wanted[kTaskBuffers];
  std::uint64_t band_staged;
  std::uint64_t band_stored;
  std::uint64_t ticket_sent[kMailboxes];
  unsigned tickets[kMailboxes];
};

inline constexpr int kFirstGroupBarrier = 1;
inline constexpr int kConsumersBarrier = kFirstGroupBarrier + 2;

static_assert(kMailboxes > kTaskBuffers, "A ticket would overwrite one that is still unread");

// A place in a ring of barriers.
struct RingCursor {
  int index = 0;
  std::uint32_t parity = 0;

  __device__ __forceinline__ void advance(int size) {
    if (++index < size) return;
    index = 0;
    parity ^= 1;
  }
};

// The same for the ring of tasks, in one register.
struct TaskCursor {
  unsigned count = 0;

  __device__ __forceinline__ int index() const { return count % kTaskBuffers; }
  __device__ __forceinline__ std::uint32_t parity() const { return count / kTaskBuffers % 2; }
};

// Calls `body` with a run-time index in [kFirst, kEnd) as a constant. Registers have no run-time
// index, so this is how a loop that is not unrolled reaches the sums.
template <int kFirst, int kEnd, typename Body>
__device__ __forceinline__ void with_constant(int index, const Body& body) {
  constexpr int kMiddle = (kFirst + kEnd) / 2;
  if constexpr (kEnd - kFirst == 1) {
    body(std::integral_constant<int, kFirst>{});
  } else if (index < kMiddle) {
    with_constant<kFirst, kMiddle>(index, body);
  } else {
    with_constant<kMiddle, kEnd>(index, body);
  }
}

extern __shared__ __align__(1024) std::uint8_t wgmma_shared[];

// Offsets into wgmma_shared, and the barriers' addresses.
struct Pipeline {
  const Geometry& geometry;

  __device__ Barriers& control() const {
    return *reinterpret_cast<Barriers*>(wgmma_shared + geometry.control_offset);
  }
  template <typename Policy>
  __device__ TaskBuffer<Policy>& task(int buffer) const {
    static_assert(sizeof(Barriers) % 16 == 0);
    static_assert(sizeof(Barriers) + kTaskBuffers * sizeof(TaskBuffer<Policy>) <= kControlBytes);
    return reinterpret_cast<TaskBuffer<Policy>*>(&control() + 1)[buffer];
  }
  __device__ int rank() const { return blockIdx.x & (geometry.cluster - 1); }
  __device__ static std::uint32_t address(int offset) {
    return shared_address(wgmma_shared) + offset;
  }

  __device__ int input(int stage) const { return stage * geometry.input_bytes; }
  __device__ int weights(int stage) const {
    return geometry.weights_offset + stage * geometry.weight_bytes;
  }
  // One for each token, then one for each strip in the order of the stage's weights.
  __device__ int scales(int stage) const {
    return geometry.scales_offset + stage * 4 * kStageScales;
  }

  __device__ std::uint32_t stage_full(int i) const { return at(control().stage_full, i); }
  __device__ std::uint32_t stage_free(int i) const { return at(control().stage_free, i); }
  __device__ std::uint32_t task_posted(int i) const { return at(control().task_posted, i); }
  __device__ std::uint32_t task_described(int i) const { return at(control().task_described, i); }
  __device__ std::uint32_t task_free(int i) const { return at(control().task_free, i); }
  __device__ std::uint32_t task_wanted(int i) const { return at(control().task_wanted, i); }
  __device__ std::uint32_t ticket_sent(int i) const { return at(control().ticket_sent, i); }
  __device__ std::uint32_t band_staged() const { return at(&control().band_staged, 0); }
  __device__ std::uint32_t band_stored() const { return at(&control().band_stored, 0); }

  // Deferred stores take all but one of the loading warps.
  __device__ int loading_warps() const {
    return geometry.defers_stores ? kLoaderWarps - kStorerWarps : kLoaderWarps;
  }

  template <typename Policy>
  __device__ void init() const {
    static_assert(std::max({kMaxStages, kTaskBuffers, kMailboxes}) <= kThreads);
    const int i = threadIdx.x;
    if (i < kMaxStages) {
      init_barrier(stage_full(i), 1 + 32 * loading_warps());
      init_barrier(stage_free(i),
                   kConsumerWarps * (kReleasingLanes<Policy> + geometry.cluster - 1));
    }
    if (i < kTaskBuffers) {
      init_barrier(task_posted(i), 1);
      init_barrier(task_described(i), 32);
      init_barrier(task_wanted(i), 1);
      init_barrier(task_free(i), 32 * kConsumerWarps + kLoaderThreads);
    }
    if (i == 0) {
      init_barrier(band_staged(), kConsumerWarps);
      init_barrier(band_stored(), kStorerWarps);
    }
    if (i < kMailboxes) init_barrier(ticket_sent(i), 1);
    fence_async_proxy();
    if (geometry.cluster > 1) {
      sync_cluster();
    } else {
      __syncthreads();
    }
  }

 private:
  __device__ static std::uint32_t at(const std::uint64_t* barriers, int i) {
    return shared_address(barriers) + 8 * i;
  }
};

}  // namespace moefuse::cuda::wgmma
