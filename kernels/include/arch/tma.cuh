#pragma once
// TMA: one thread moves a whole box between global and shared memory.

#include "arch/mbarrier.cuh"

namespace ls {

struct alignas(128) TensorMap { u64 opaque[16]; };

// A box's coordinates, innermost first. Outside the map a load gives zeros and a store does nothing.
template <int RANK>
struct TmaCoordinates {
  const TensorMap* map;
  int at[RANK];
};

LS_DEVICE void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

#define LS_TMA_LOAD(RANK, MODIFIER, COORDINATES, MASK)                                                        \
  asm volatile("cp.async.bulk.tensor." RANK ".shared::cluster.global.mbarrier::complete_tx::bytes" MODIFIER   \
               " [%0], [%1, " COORDINATES "], [%2]" MASK ";" ::"r"(destination), "l"(box.map),                \
               "r"(barrier.address), "h"(u16((1 << BLOCKS) - 1)), "r"(box.at[0]), "r"(box.at[1]),             \
               "r"(box.at[RANK_ - 1]) : "memory")

#define LS_FOR_BLOCKS(LOAD, RANK, COORDINATES, TAP)                                          \
  if constexpr (BLOCKS > 1) LOAD(RANK, ".multicast::cluster", COORDINATES, TAP ", %3");      \
  else if constexpr (PAIRED) LOAD(RANK, ".cta_group::2", COORDINATES, TAP);                  \
  else LOAD(RANK, "", COORDINATES, TAP);

// The box lands at `destination`, and its bytes count on `barrier`, in each of the cluster's first BLOCKS
// blocks; with 1, in this block. A PAIRED load lands in this block, and may count on its peer's barrier.
template <int BLOCKS, bool PAIRED = false, int RANK_>
LS_DEVICE void load_box(u32 destination, const TmaCoordinates<RANK_>& box, Mbarrier barrier) {
  if constexpr (RANK_ == 2) { LS_FOR_BLOCKS(LS_TMA_LOAD, "2d", "{%4, %5}", "") }
  if constexpr (RANK_ == 3) { LS_FOR_BLOCKS(LS_TMA_LOAD, "3d", "{%4, %5, %6}", "") }
}

// A run of a convolution's windows, for one tap: the first one's channel, origin and image, and the tap's offsets.
// The run goes on through rows and images, as the map says.
template <int RANK>
struct Windows {
  const TensorMap* map;
  int at[RANK];
  u16 tap[RANK - 2];
};

struct AnyCoordinates { template <class Box, class = decltype(Box::at)> AnyCoordinates(Box); };  // either of those

#define LS_TMA_IM2COL(RANK, MODIFIER, COORDINATES, TAP_AND_MASK)                                              \
  asm volatile("cp.async.bulk.tensor." RANK ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes"     \
               MODIFIER " [%0], [%1, " COORDINATES "], [%2], " TAP_AND_MASK ";" ::"r"(destination),           \
               "l"(box.map), "r"(barrier.address), "h"(u16((1 << BLOCKS) - 1)), "r"(box.at[0]),               \
               "r"(box.at[1]), "r"(box.at[2]), "r"(box.at[RANK_ - 2]), "r"(box.at[RANK_ - 1]),                \
               "h"(box.tap[0]), "h"(box.tap[RANK_ == 5]), "h"(box.tap[RANK_ - 3]) : "memory")

template <int BLOCKS, bool PAIRED = false, int RANK_>
LS_DEVICE void load_box(u32 destination, const Windows<RANK_>& box, Mbarrier barrier) {
  if constexpr (RANK_ == 3) { LS_FOR_BLOCKS(LS_TMA_IM2COL, "3d", "{%4, %5, %6}", "{%9}") }
  if constexpr (RANK_ == 4) { LS_FOR_BLOCKS(LS_TMA_IM2COL, "4d", "{%4, %5, %6, %8}", "{%9, %11}") }
  if constexpr (RANK_ == 5) { LS_FOR_BLOCKS(LS_TMA_IM2COL, "5d", "{%4, %5, %6, %7, %8}", "{%9, %10, %11}") }
}

#define LS_TMA_STORE(RANK, COORDINATES)                                                                       \
  asm volatile("cp.async.bulk.tensor." RANK ".global.shared::cta.bulk_group.L2::cache_hint"                   \
               " [%0, " COORDINATES "], [%1], %2;" ::"l"(box.map), "r"(source), "l"(policy), "r"(box.at[0]),  \
               "r"(box.at[1]), "r"(box.at[RANK_ - 1]) : "memory")

// A STREAMING store is the first that L2 evicts. A box in a negative plane is not stored.
template <bool STREAMING, int RANK_>
LS_DEVICE void store_box(u32 source, const TmaCoordinates<RANK_>& box) {
  constexpr u64 policy = STREAMING ? 0x12f0000000000000 : 0x1000000000000000;  // the encodings that CUTLASS uses
  if constexpr (RANK_ == 2) LS_TMA_STORE("2d", "{%3, %4}");
  else if (box.at[2] >= 0) LS_TMA_STORE("3d", "{%3, %4, %5}");
}

LS_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once at most the newest PENDING groups of this thread's stores are still reading shared memory.
template <int PENDING>
LS_DEVICE void wait_stores() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

}  // namespace ls
