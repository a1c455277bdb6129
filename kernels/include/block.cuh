#pragma once
// The block as a skeleton sees it. A Problem that derives from OwnBlock, and whose skeleton asks it in place of
// blockIdx, threadIdx, __syncthreads and __shared__, can derive from a SubBlock instead, and so share a launch.

namespace ls {

extern __shared__ uint4 block_shared[];

struct OwnBlock {
  static LS_DEVICE u32 block_index() { return blockIdx.x; }
  static LS_DEVICE u32 block_count() { return gridDim.x; }
  static LS_DEVICE u32 thread_index() { return threadIdx.x; }
  static LS_DEVICE void sync_block() { __syncthreads(); }
  static LS_DEVICE uint4* shared_memory() { return block_shared; }
};

// A block of THREADS inside one of OUTER_THREADS, which runs AT_ONCE of them. Each has whole warps, its own barrier
// and its own BYTES of shared memory; one with no shared memory needs no barrier.
template <int OUTER_THREADS, int THREADS, int AT_ONCE, int BYTES>
struct SubBlock {
  static_assert(THREADS % 32 == 0 && THREADS * AT_ONCE <= OUTER_THREADS && BYTES % 16 == 0);
  static_assert(THREADS == 32 || BYTES == 0 || AT_ONCE < 16, "a block has 16 barriers, and the first is its own");
  u32 sub_block, sub_blocks;

  static LS_DEVICE u32 seat() { return AT_ONCE == 1 ? 0 : threadIdx.x / THREADS; }
  static LS_DEVICE bool is_seated() { return THREADS * AT_ONCE == OUTER_THREADS || threadIdx.x < THREADS * AT_ONCE; }

  LS_DEVICE u32 block_index() const { return sub_block; }
  LS_DEVICE u32 block_count() const { return sub_blocks; }
  static LS_DEVICE u32 thread_index() { return AT_ONCE == 1 ? threadIdx.x : threadIdx.x % THREADS; }
  static LS_DEVICE uint4* shared_memory() { return block_shared + seat() * (BYTES / 16); }
  LS_DEVICE i64 grid_thread() const { return i64(sub_block) * THREADS + thread_index(); }
  LS_DEVICE i64 grid_threads() const { return i64(sub_blocks) * THREADS; }

  static LS_DEVICE void sync_block() {
    if constexpr (THREADS == OUTER_THREADS) __syncthreads();
    else if constexpr (THREADS == 32) __syncwarp();
    else if constexpr (BYTES > 0) asm volatile("bar.sync %0, %1;" ::"r"(seat() + 1), "n"(THREADS) : "memory");
  }

  // Runs those of `count` blocks that fall to the outer block of this number.
  template <class Run>
  static LS_DEVICE void run_some(u32 outer, u32 count, Run run) {
    const u32 index = outer * AT_ONCE + seat();
    if (is_seated() && index < count) run(SubBlock{index, count});
  }

  // Runs one stripe of COUNT blocks in this one. A stripe is LENGTH blocks in a row.
  template <u32 COUNT, u32 LENGTH, class Run>
  static LS_DEVICE void run_stripe(u32 stripe, Run run) {
    const u32 first = stripe * LENGTH, end = min_of(first + LENGTH, COUNT);
    run_every<AT_ONCE, (LENGTH > AT_ONCE)>(first + seat(), end, COUNT, run);
  }

  // Runs this block's share of COUNT, in a grid of OUTERS.
  template <u32 COUNT, u32 OUTERS, class Run>
  static LS_DEVICE void run_share(Run run) {
    run_every<OUTERS * AT_ONCE, (COUNT > OUTERS * AT_ONCE)>(blockIdx.x * AT_ONCE + seat(), COUNT, COUNT, run);
  }

  template <u32 STEP, bool REPEATS, class Run>
  static LS_DEVICE void run_every(u32 index, u32 end, u32 count, Run run) {
    if (!is_seated()) return;
#pragma unroll 1
    for (; index < end; index += STEP) {
      run(SubBlock{index, count});
      if constexpr (!REPEATS) return;
      if constexpr (BYTES > 0) sync_block();
    }
  }
};

// Of a result that every block holds, the first stores its copy.
template <u32 COUNT, class T>
LS_DEVICE void publish(T* destination, const T* held) {
  if (blockIdx.x > 0) return;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < COUNT; i += blockDim.x) destination[i] = held[i];
}

}  // namespace ls
