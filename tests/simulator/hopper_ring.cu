// C[M, 64] = A[M, K] * B[64, K]^T in float16, by persistent two-block clusters.
// A producer warpgroup fills an mbarrier ring; each block loads half of B and multicasts it to both.
// Two consumer warpgroups multiply 64 rows each and store them with TMA.
// FAULT plants one mistake. With CP_ASYNC the producer copies A itself.

enum Fault {
  NONE, CONSUMER_PARITY, PRODUCER_PARITY, TOO_MANY_BYTES, TOO_FEW_BYTES, EARLY_RELEASE, NO_EMPTY_WAIT,
  LOCAL_RELEASE, NO_WGMMA_WAIT, NO_WGMMA_FENCE, NO_PROXY_FENCE, NO_COPY_FENCE, NO_EPILOGUE_BARRIER, NO_STORE_WAIT,
  NO_FINAL_STORE_WAIT, NO_EXIT_SYNC, NO_INIT_SYNC, BARRIER_COUNT, ARRIVAL_COUNT, TOO_MANY_REGISTERS, MISALIGNED_TILE
};

struct alignas(128) TensorMap { char bytes[128]; };

constexpr int STAGES = 2, A_BYTES = 128 * 128, B_BYTES = 64 * 128, STAGE_BYTES = A_BYTES + B_BYTES;

__device__ void wait(unsigned barrier, unsigned parity) {
  asm volatile("{ .reg .pred done;\n RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
               "@!done bra RETRY; }" ::"r"(barrier), "r"(parity) : "memory");
}

__device__ void arrive_at(unsigned barrier, unsigned rank) {
  asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;\n"
               "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [remote]; }" ::"r"(barrier), "r"(rank) : "memory");
}

__device__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

__device__ bool elect() {
  unsigned elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

__device__ unsigned long long descriptor(unsigned address) { return 0x4000004000010000ull | (address & 0x3FFFF) >> 4; }

#define D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define D32 D4(0), D4(4), D4(8), D4(12), D4(16), D4(20), D4(24), D4(28)

__device__ void wgmma(float (&d)[32], unsigned a, unsigned b, int accumulate) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %34, 0;\n wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
               "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,"
               "%27,%28,%29,%30,%31}, %32, %33, p, 1, 1, 0, 0; }"
               : D32 : "l"(descriptor(a)), "l"(descriptor(b)), "r"(accumulate));
}

extern "C" __global__ void __launch_bounds__(384) __cluster_dims__(2, 1, 1)
ring(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const __grid_constant__ TensorMap c,
     const unsigned short* raw_a, int tiles, int steps) {
  extern __shared__ char memory[];
  const unsigned start = __cvta_generic_to_shared(memory);
  const unsigned base = (start + 1023) / 1024 * 1024 + (FAULT == MISALIGNED_TILE ? 64 : 0);
  const unsigned staging = base + STAGES * STAGE_BYTES, full = staging + 2 * 8192, empty = full + 8 * STAGES;
  const int warpgroup = threadIdx.x / 128, thread = threadIdx.x % 128;
  unsigned rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));

  if (threadIdx.x == 0) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&a));
    const int consumers = FAULT == LOCAL_RELEASE ? 2 : FAULT == ARRIVAL_COUNT ? 5 : 4;
    for (int s = 0; s < STAGES; ++s) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(full + 8 * s), "r"(CP_ASYNC ? 129 : 1));
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(empty + 8 * s), "r"(consumers));
    }
    asm volatile("fence.mbarrier_init.release.cluster;");
  }
  if (FAULT == NO_INIT_SYNC) __syncthreads(); else sync_cluster();

  int i = 0;
  if (warpgroup == 0) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    const bool leader = thread < 32 && elect();
    if (leader || CP_ASYNC)
      for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x)
        for (int step = 0; step < steps; ++step, ++i) {
          const unsigned s = i % STAGES, stage = base + s * STAGE_BYTES;
          if (FAULT != NO_EMPTY_WAIT) wait(empty + 8 * s, (i / STAGES & 1) ^ (FAULT != PRODUCER_PARITY));
          if (CP_ASYNC) {
            for (int chunk = 0; chunk < 8; ++chunk)
              asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(stage + thread * 128 + (chunk ^ thread % 8) * 16),
                           "l"(raw_a + ((tile * 128 + thread) * steps + step) * 64 + chunk * 8) : "memory");
            asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full + 8 * s) : "memory");
          }
          if (!leader) continue;
          const int error = FAULT == TOO_MANY_BYTES ? 128 : FAULT == TOO_FEW_BYTES ? -B_BYTES / 2 : 0;
          asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full + 8 * s),
                       "r"((CP_ASYNC ? B_BYTES : STAGE_BYTES) + error) : "memory");
          if (!CP_ASYNC)
            asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                         " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(stage), "l"(&a), "r"(step * 64), "r"(tile * 128),
                         "r"(full + 8 * s), "l"(0x1000000000000000ull) : "memory");
          asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                       " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(stage + A_BYTES + rank * B_BYTES / 2), "l"(&b),
                       "r"(step * 64), "r"(rank * 32), "r"(full + 8 * s), "h"((unsigned short)3) : "memory");
        }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(FAULT == TOO_MANY_REGISTERS ? 240 : 232));
    const unsigned mine = staging + (warpgroup - 1) * 8192;
    auto release = [&](int use) {
      if (FAULT == LOCAL_RELEASE ? thread == rank : thread < 2) arrive_at(empty + 8 * (use % STAGES), thread);
    };
    auto sync_warpgroup = [&] {
      asm volatile("bar.sync %0, %1;" ::"r"(warpgroup), "r"(FAULT == BARRIER_COUNT ? 160 : 128) : "memory");
    };
    for (int tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      float d[32] = {};
      for (int step = 0; step < steps; ++step, ++i) {
        const unsigned s = i % STAGES, stage = base + s * STAGE_BYTES;
        wait(full + 8 * s, FAULT == CONSUMER_PARITY ? 0 : i / STAGES & 1);
        if (CP_ASYNC && FAULT != NO_COPY_FENCE) asm volatile("fence.proxy.async;" ::: "memory");
        if (FAULT != NO_WGMMA_FENCE) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        for (int k = 0; k < 4; ++k) wgmma(d, stage + (warpgroup - 1) * 8192 + 32 * k, stage + A_BYTES + 32 * k, step + k);
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
        if (FAULT == EARLY_RELEASE) release(i); else if (step > 0) release(i - 1);
      }
      if (FAULT != NO_WGMMA_WAIT) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
      asm volatile("" : D32 :: "memory");
      if (FAULT != EARLY_RELEASE) release(i - 1);

      if (thread == 0 && FAULT != NO_STORE_WAIT) asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
      sync_warpgroup();
#pragma unroll
      for (int j = 0; j < 32; j += 2) {
        const int row = thread / 32 * 16 + thread % 32 / 4 + j / 2 % 2 * 8;
        unsigned pair;
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(d[j + 1]), "f"(d[j]));
        *(unsigned*)(memory + (mine - start) + row * 128 + (j / 4 ^ row % 8) * 16 + thread % 4 * 4) = pair;
      }
      if (FAULT != NO_PROXY_FENCE) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      if (FAULT != NO_EPILOGUE_BARRIER) sync_warpgroup();
      if (thread == 0)
        asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {0, %1}], [%2]; cp.async.bulk.commit_group;"
                     ::"l"(&c), "r"(tile * 128 + (warpgroup - 1) * 64), "r"(mine) : "memory");
    }
    if (thread == 0 && FAULT != NO_FINAL_STORE_WAIT) asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  }
  __syncwarp();
  if (FAULT != NO_EXIT_SYNC) sync_cluster();
}
