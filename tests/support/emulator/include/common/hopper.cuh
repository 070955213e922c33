// The host's version of kernels/common/hopper.cuh. There are no clusters.
#pragma once
#include "common/intrinsics.cuh"

struct __align__(64) TensorMap { u64 opaque[16]; };

using emulator::barrier_init;
using emulator::barrier_wait;
using emulator::load_shared;

inline void barrier_arrive(u32 barrier) { emulator::barrier_arrive(barrier, 0); }
inline void barrier_expect(u32 barrier, int bytes) { emulator::barrier_arrive(barrier, bytes); }
inline void sync_warpgroup(int warpgroup) { emulator::named_barrier(warpgroup + 1, 128); }
inline void sync_warpgroups(int count) { emulator::named_barrier(15, 128 * count); }
inline bool elected() { return threadIdx.x % 32 == 0; }

inline void publish_barriers() {}
inline void order_with_copy_engine() {}
inline void give_registers() {}
inline void take_registers() {}
inline void prefetch(const TensorMap&) {}

inline void load_tile(u32 to, const TensorMap& map, u32 barrier, int x, int y, int z) {
  const int corner[5] = {x, y, z};
  emulator::load_box(to, &map, barrier, corner, nullptr, 0);
}

inline void load_unrolled(u32 to, const TensorMap& map, u32 barrier, int c, int w, int n, u16 tap_w) {
  const int corner[5] = {c, w, n}, tap[3] = {tap_w};
  emulator::load_box(to, &map, barrier, corner, tap, 1);
}

inline void load_unrolled(u32 to, const TensorMap& map, u32 barrier, int c, int w, int h, int n, u16 tap_w, u16 tap_h) {
  const int corner[5] = {c, w, h, n}, tap[3] = {tap_w, tap_h};
  emulator::load_box(to, &map, barrier, corner, tap, 2);
}

inline void load_unrolled(u32 to, const TensorMap& map, u32 barrier, int c, int w, int h, int d, int n, u16 tap_w,
                          u16 tap_h, u16 tap_d) {
  const int corner[5] = {c, w, h, d, n}, tap[3] = {tap_w, tap_h, tap_d};
  emulator::load_box(to, &map, barrier, corner, tap, 3);
}

inline void barrier_arrive_at(int, u32) { __builtin_trap(); }
inline void sync_cluster() { __builtin_trap(); }
inline void load_tile_for_pair(u32, const TensorMap&, u32, int, int, int) { __builtin_trap(); }
inline void send(int, u32, u32, const float*) { __builtin_trap(); }
