// Hopper's barriers, bulk copies and register controls. Addresses are in shared memory.
#pragma once

#include <cuda.h>

#include "cuda/runtime/ptx.cuh"

namespace moefuse::cuda::wgmma {

__device__ __forceinline__ void init_barrier(std::uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void arrive(std::uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// A predicate, where C++ would branch.
__device__ __forceinline__ void arrive_if(bool wanted, std::uint32_t barrier) {
  asm volatile(
      "{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %1, 0;\n"
      "@wanted mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(barrier),
      "r"(int{wanted})
      : "memory");
}

// True in one lane of the warp.
__device__ __forceinline__ bool elect_one() {
  int elected;
  asm volatile("{\n.reg .pred one;\nelect.sync _|one, 0xFFFFFFFF;\nselp.b32 %0, 1, 0, one;\n}"
               : "=r"(elected));
  return elected != 0;
}

// One arrival for the warp, once all its lanes are here.
__device__ __forceinline__ void arrive_as_warp(std::uint32_t barrier) {
  __syncwarp();
  if (elect_one()) arrive(barrier);
}

// The same place in the shared memory of block `rank` of the cluster.
__device__ __forceinline__ std::uint32_t in_block(std::uint32_t address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Arrives at an address from in_block(), if `wanted`.
__device__ __forceinline__ void arrive_in_cluster(std::uint32_t barrier, bool wanted) {
  asm volatile(
      "{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %1, 0;\n"
      "@wanted mbarrier.arrive.shared::cluster.b64 _, [%0];\n}" ::"r"(barrier),
      "r"(int{wanted})
      : "memory");
}

// Stores a word in another block, and counts its bytes on a barrier there.
__device__ __forceinline__ void send_word(std::uint32_t to, unsigned word, std::uint32_t barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(to),
      "r"(word), "r"(barrier)
      : "memory");
}

__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// Arrives, and holds the phase open until bulk copies have delivered `bytes`.
__device__ __forceinline__ void arrive_expecting(std::uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// The same, without arriving.
__device__ __forceinline__ void expect(std::uint32_t barrier, int bytes) {
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Arrives when this thread's earlier cp.async copies have landed.
__device__ __forceinline__ void arrive_after_copies(std::uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits for the end of the phase of that parity. On a new barrier, parity 1 has already ended.
__device__ __forceinline__ void wait(std::uint32_t barrier, std::uint32_t parity) {
  asm volatile(
      "{\n.reg .pred done;\n"
      "again:\n"
      "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

__device__ __forceinline__ void sync_threads(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// Orders ordinary accesses to shared memory before those of wgmma and the copy engine.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// The copy engine's transfer of the box at `corner`.
__device__ __forceinline__ void copy_box(std::uint32_t to, const CUtensorMap& map, int4 corner,
                                         std::uint32_t barrier, std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier),
      "l"(policy)
      : "memory");
}

// The same, to the same addresses in both blocks of a cluster.
__device__ __forceinline__ void copy_box_to_cluster(std::uint32_t to, const CUtensorMap& map,
                                                    int4 corner, std::uint32_t barrier,
                                                    std::uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(to),
      "l"(&map), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w), "r"(barrier),
      "h"(std::uint16_t{3}), "l"(policy)
      : "memory");
}

// The copy engine's transfer of `bytes` to global memory.
__device__ __forceinline__ void store_bulk(void* to, std::uint32_t from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}

// Waits until this thread's bulk stores have read their sources.
__device__ __forceinline__ void wait_for_bulk_reads() {
  asm volatile("cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::: "memory");
}

// And then until they are complete.
__device__ __forceinline__ void wait_for_bulk_stores() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// In one instruction. ptxas would split a mad.wide in three.
template <typename T>
__device__ __forceinline__ T* row_address(T* first_row, int row, int row_bytes) {
  T* address;
  asm volatile(
      "{\n.reg .b32 low, high;\nmov.b64 {low, high}, %3;\nmad.lo.cc.u32 low, %1, %2, low;\n"
      "madc.hi.u32 high, %1, %2, high;\nmov.b64 %0, {low, high};\n}"
      : "=l"(address)
      : "r"(row), "r"(row_bytes), "l"(first_row));
  return address;
}

// Tells the compiler that a warp's lanes agree on a value, as wgmma and the copy engine need.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(0xFFFFFFFFU, value, 0); }

// threadIdx.x, read anew. The compiler would otherwise work out an epilogue's addresses once, and
// hold them in registers that the main loop needs.
__device__ __forceinline__ unsigned thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// The inverse of load_matrices.
__device__ __forceinline__ void store_matrices(std::uint32_t row, const std::uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

// The same, with each matrix transposed.
__device__ __forceinline__ void store_transposed(std::uint32_t row,
                                                 const std::uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

template <int kRegisters>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace moefuse::cuda::wgmma
