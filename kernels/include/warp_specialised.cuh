#pragma once
// The entry of every kernel whose warps have roles: CONSUMER_WARPS consumers, and then PRODUCER_WARPS producers.
//
// The Kernel is made of the Problem and its shared memory, where its data ends at BARRIERS and BARRIER_COUNT barriers
// follow. It has CLUSTER, init_barriers(), produce(warp) and consume(warp); each role counts its warps from 0.
// Any CORRECTION_WARPS come last, and run correct(warp).

#include "arch/pipeline.cuh"
#include "gemm/shared_tile.cuh"

namespace ls {

template <template <class> class KernelOf, class Problem>
LS_DEVICE void warp_specialised(const Problem& problem) {
  using Kernel = KernelOf<Problem>;
  constexpr u32 CONSUMER_WARPS = Problem::CONSUMER_WARPS, CORRECTORS = CONSUMER_WARPS + Problem::PRODUCER_WARPS;
  constexpr u32 WARPS = CORRECTORS + Problem::CORRECTION_WARPS;
  static_assert(Problem::PRODUCER_WARPS * Problem::PRODUCER_REGISTERS + CONSUMER_WARPS * Problem::CONSUMER_REGISTERS +
                Problem::CORRECTION_WARPS * Problem::CORRECTION_REGISTERS <= WARPS * (65536 / 32 / WARPS / 8 * 8),
                "the block starts with fewer registers: setmaxnreg would hang");
  static_assert(1024 + Kernel::BARRIERS + 8 * Kernel::BARRIER_COUNT <= Problem::SHARED_BYTES);
  const Kernel kernel{problem, aligned_for_swizzle(shared_memory)};
  const u32 warp = uniform_warp_index();
  if (warp == 0 && elect_one()) kernel.init_barriers(), publish_mbarriers();
  if (warp == CONSUMER_WARPS && elect_one()) problem.prefetch_maps();
  __syncwarp();
  if constexpr (Kernel::CLUSTER > 1) sync_cluster();
  else __syncthreads();

  if constexpr (Problem::CORRECTION_WARPS > 0) {
    if (warp >= CORRECTORS) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Problem::CORRECTION_REGISTERS));
      return kernel.correct(warp - CORRECTORS);
    }
  }
  if (warp >= CONSUMER_WARPS) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Problem::PRODUCER_REGISTERS));
    kernel.produce(warp - CONSUMER_WARPS);
  } else {  // which waits until the producers have given theirs up
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Problem::CONSUMER_REGISTERS));
    kernel.consume(warp);
  }
}

}  // namespace ls
