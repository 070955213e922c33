// Hopper's barriers, copy engine (TMA) and clusters.
#pragma once
#include "common/intrinsics.cuh"

struct __align__(64) TensorMap { u64 opaque[16]; };

__device__ inline void barrier_init(u32 barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

// Between a thread's own accesses to shared memory and TMA's later ones.
__device__ inline void order_with_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ inline void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void barrier_arrive_at(int rank, u32 barrier) {
  asm volatile("{ .reg .b32 bar; mapa.shared::cluster.u32 bar, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [bar]; }"
               ::"r"(barrier), "r"(rank) : "memory");
}

__device__ inline void barrier_expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

__device__ inline void barrier_wait(u32 barrier, int parity) {
  asm volatile("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }"
               ::"r"(barrier), "r"(parity) : "memory");
}

__device__ inline void sync_warpgroup(int warpgroup) {
  asm volatile("bar.sync %0, 128;" ::"r"(warpgroup + 1) : "memory");
}

// The first `count` warpgroups, all together.
__device__ inline void sync_warpgroups(int count) { asm volatile("bar.sync 15, %0;" ::"r"(128 * count) : "memory"); }

__device__ inline void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// True in one lane of a converged warp; the compiler then keeps that lane's work in uniform registers.
__device__ inline bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}

// One warpgroup of three leaves most of its registers to the other two.
__device__ inline void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 40;"); }
__device__ inline void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 232;"); }

__device__ inline u32 load_shared(u32 address) {
  u32 value;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

__device__ inline void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ inline void load_tile(u32 to, const TensorMap& map, u32 barrier, int x, int y, int z) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5}], [%2];"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z) : "memory");
}

// The same into both blocks of a cluster of two.
__device__ inline void load_tile_for_pair(u32 to, const TensorMap& map, u32 barrier, int x, int y, int z) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               " [%0], [%1, {%3, %4, %5}], [%2], %6;"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "h"((u16)3) : "memory");
}

// Loads one tap of consecutive windows, starting with the window whose corner is (h, w) in image n.
__device__ inline void load_unrolled(u32 to, const TensorMap& map, u32 barrier, int c, int w, int h, int n,
                                     u16 tap_w, u16 tap_h) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(c), "r"(w), "r"(h), "r"(n), "h"(tap_w), "h"(tap_h)
               : "memory");
}

// The same of a signal, where corners and a tap's offset have 16 bits.
__device__ inline void load_unrolled(u32 to, const TensorMap& map, u32 barrier, int c, int w, int n, u16 tap_w) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5}], [%2], {%6};"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(c), "r"(w), "r"(n), "h"(tap_w) : "memory");
}

// The same of a volume, where corners are from -16 to 15 and a tap's offsets under 32.
__device__ inline void load_unrolled(u32 to, const TensorMap& map, u32 barrier, int c, int w, int h, int d, int n,
                                     u16 tap_w, u16 tap_h, u16 tap_d) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], {%8, %9, %10};"
               ::"r"(to), "l"(&map), "r"(barrier), "r"(c), "r"(w), "r"(h), "r"(d), "r"(n), "h"(tap_w), "h"(tap_h),
               "h"(tap_d) : "memory");
}

// Writes four floats to the shared memory of the cluster's block `rank`, and counts them on its barrier.
__device__ inline void send(int rank, u32 address, u32 barrier, const float* v) {
  asm volatile("{ .reg .b32 to, bar; mapa.shared::cluster.u32 to, %1, %0; mapa.shared::cluster.u32 bar, %2, %0;"
               " st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [to], {%3, %4, %5, %6}, [bar]; }"
               ::"r"(rank), "r"(address), "r"(barrier), "r"(__float_as_uint(v[0])), "r"(__float_as_uint(v[1])),
               "r"(__float_as_uint(v[2])), "r"(__float_as_uint(v[3])) : "memory");
}

#define HAS_STORE_MATRICES
template <bool TRANSPOSED>
__device__ inline void store_matrices(u32 address, u32 a, u32 b, u32 c, u32 d) {
  if constexpr (TRANSPOSED)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}
