#pragma once
// The entry of a kernel whose warps have roles and share tensor memory.
//
// The Kernel is one for warp_specialised.cuh that also states its COLUMNS of tensor memory. Their address takes the
// place of its last barrier. A CLUSTER of two is a pair.

#include "arch/tcgen05.cuh"
#include "warp_specialised.cuh"

namespace ls {

template <class Kernel>
LS_DEVICE u8* tensor_memory_slot(u8* memory) { return memory + Kernel::BARRIERS + 8 * (Kernel::BARRIER_COUNT - 1); }

// Where the block's tensor memory starts.
template <class Kernel>
LS_DEVICE u32 tensor_memory_of(u8* memory) {
  fence_after_sync();
  return *reinterpret_cast<const u32*>(tensor_memory_slot<Kernel>(memory));
}

template <template <class> class KernelOf, class Problem>
LS_DEVICE void with_tensor_memory(const Problem& problem) {
  using Kernel = KernelOf<Problem>;
  constexpr bool PAIRED = Kernel::CLUSTER > 1;
  const u32 slot = shared_address(tensor_memory_slot<Kernel>(aligned_for_swizzle(shared_memory)));
  if (PAIRED) sync_cluster();  // the peer has started
  if (threadIdx.x / 32 == 1) allocate_tensor_memory<Kernel::CLUSTER, Kernel::COLUMNS>(slot);
  fence_before_sync();
  if (PAIRED) __syncthreads();  // the cluster's barrier is relaxed, and would not publish the address

  warp_specialised<KernelOf>(problem);

  __syncwarp();
  fence_before_sync();
  // Not relaxed: each block frees the columns of both, so the peer's loads must be ordered before this.
  if (PAIRED) asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  else __syncthreads();
  if (threadIdx.x / 32 == 1) {  // all found afresh, so that no register is held through the roles
    u32 start = shared_address(shared_memory);
    asm volatile("" : "+r"(start));
    free_tensor_memory<Kernel::CLUSTER, Kernel::COLUMNS>(tensor_memory_of<Kernel>(shared_memory + (0 - start) % 1024));
  }
}

}  // namespace ls
