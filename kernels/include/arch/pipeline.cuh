#pragma once
// A pipeline of stages in shared memory between a producer and its consumers, on sm_90a.
//
// The producer acquires a stage and starts its loads, which complete the stage's `full` barrier. Each consumer
// warp waits for the stage, reads it, and releases it. All of them step through the stages with a Cursor.

#include "arch/mbarrier.cuh"

namespace ls {

template <u32 STAGES, u32 CLUSTER = 1>
struct Pipeline {
  u32 barriers;  // their address: a full and an empty one for each stage

  struct Cursor {
    u32 stage = 0, parity = 0;

    LS_DEVICE void next() {
      if (++stage == STAGES) stage = 0, parity ^= 1;
    }

    LS_DEVICE void skip(u32 k_tiles) {
      parity ^= (stage + k_tiles) / STAGES % 2;
      stage = (stage + k_tiles) % STAGES;
    }
  };

  LS_DEVICE Mbarrier full(u32 stage) const { return {barriers + 8 * stage}; }
  LS_DEVICE Mbarrier empty(u32 stage) const { return full(STAGES + stage); }
  LS_DEVICE u32 end() const { return barriers + 16 * STAGES; }

  // By one thread, followed by publish_mbarriers(). `consumer_warps` counts those of one block.
  LS_DEVICE void init(u32 producer_arrivals, u32 consumer_warps) const {
#pragma unroll
    for (u32 stage = 0; stage < STAGES; ++stage) {
      full(stage).init(producer_arrivals);
      empty(stage).init(CLUSTER * consumer_warps);
    }
  }

  // Waits until the stage is free, and returns the barrier on which its loads must count.
  LS_DEVICE Mbarrier acquire(Cursor cursor) const {
    empty(cursor.stage).wait(cursor.parity ^ 1);
    return full(cursor.stage);
  }

  // Once every stage is free, no peer will signal this block again and no copy is in flight.
  LS_DEVICE void drain(Cursor cursor) const {
#pragma unroll 1
    for (u32 i = 0; i < STAGES; ++i, cursor.next()) acquire(cursor);
  }

  LS_DEVICE void wait(Cursor cursor) const { full(cursor.stage).wait(cursor.parity); }

  // A whole warp calls this. It tells every producer that writes the stage.
  LS_DEVICE void release(u32 stage, bool does = true) const {
    const u32 lane = threadIdx.x % 32;
    if constexpr (CLUSTER > 1) empty(stage).arrive_in(lane % CLUSTER, does && lane < CLUSTER);
    else empty(stage).arrive(does && lane == 0);
  }
};

// The value, of which the compiler then knows nothing.
LS_DEVICE u32 opaque(u32 value) {
  asm("" : "+r"(value));
  return value;
}

// The swizzle is a function of the address. The launch must ask for 1024 bytes to spare.
LS_DEVICE u8* aligned_for_swizzle(u8* memory) { return memory + (0 - opaque(shared_address(memory))) % 1024; }

// The shuffle tells ptxas that this is the same in all lanes, so descriptors stay in uniform registers.
LS_DEVICE u32 uniform_warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

}  // namespace ls
