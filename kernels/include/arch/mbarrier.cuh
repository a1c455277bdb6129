#pragma once
// Hopper's barriers in shared memory, and the fences and cluster instructions that go with them.

namespace ls {

// A phase ends when all its arrivals, and all the bytes that they announced, have come.
struct Mbarrier {
  u32 address;

  LS_DEVICE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }

  // Returns once the latest phase of this parity has ended. On a fresh barrier, 1 returns at once.
  LS_DEVICE void wait(u32 parity) const {
    asm volatile(
        "{ .reg .pred done;\n"
        "  RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "  @!done bra RETRY; }" ::"r"(address), "r"(parity) : "memory");
  }

  LS_DEVICE void arrive(bool does) const {
    asm volatile(
        "{ .reg .pred does; setp.ne.u32 does, %1, 0;\n"
        "  @does mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address), "r"(u32(does)) : "memory");
  }

  // Arrives at the same barrier of a block of the cluster. The caller must have no writes to publish:
  // a release at cluster scope would put a GPU-wide fence in the main loop.
  LS_DEVICE void arrive_in(u32 rank, bool does) const {
    asm volatile(
        "{ .reg .pred does; .reg .b32 remote; setp.ne.u32 does, %2, 0;\n"
        "  mapa.shared::cluster.u32 remote, %0, %1;\n"
        "  @does mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address), "r"(rank), "r"(u32(does))
        : "memory");
  }

  // The same barrier of a block of the cluster, for loads to count on.
  LS_DEVICE Mbarrier of_block(u32 rank) const {
    Mbarrier remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote.address) : "r"(address), "r"(rank));
    return remote;
  }

  LS_DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }

  // Arrives when this thread's cp.async copies so far have landed. The thread does not wait.
  LS_DEVICE void arrive_after_copies() const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
  }
};

// wgmma and TMA see ordinary stores and cp.async only through this.
LS_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

LS_DEVICE void publish_mbarriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  fence_async_proxy();
}

LS_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// True in one lane of the warp, the same one each time. ptxas then knows that the lane runs alone.
LS_DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

}  // namespace ls
