// A persistent product: four epilogue warps, one that loads and one that issues. `fault` plants one mistake.
enum Fault {
  NONE, ODD_COLUMNS, GROWING_ALLOCATION, ALLOCATION_AFTER_PERMIT, TOO_MANY_COLUMNS, NO_RELEASE, WRONG_RELEASE,
  EARLY_RELEASE, HALF_WARP_ALLOCATES, HALF_WARP_LOADS, ADDRESS_PER_LANE, ASSUMES_ADDRESS_ZERO, PAST_THE_COLUMNS,
  OTHER_WARPS_LANES, ADDS_AT_FIRST_STEP, EVERY_LANE_ISSUES, OTHER_LANE_COMMITS, COMMIT_BEFORE_LAST_STEP,
  NO_SUMS_WAIT, NO_FENCE_BEFORE_LOAD, NO_FENCE_AFTER_LOAD, NO_FENCE_BEFORE_PRODUCT, NO_LOAD_WAIT, NO_DRAIN_WAIT,
  STAGE_FREED_BY_ARRIVAL, STAGE_FREED_FIRST, NO_FULL_WAIT, BOTH_BLOCKS_ISSUE, ONLY_OWN_DRAIN, PEER_LEAVES,
  NO_CLUSTER_BARRIER, RELEASES_ASTRIDE_BARRIER, ONE_BLOCK_RELEASES, COMMIT_AS_PEER_EXITS,
};
struct alignas(64) TensorMap { u64 words[16]; };
constexpr int N = 32, STAGES = 2, STEPS = 3, TILES = 2, A_BYTES = 128 * 128, B_BYTES = N / BLOCKS * 128;
constexpr u32 EVEN_BLOCK = ~(1u << 24);

__device__ void sync_cluster() { PLAIN("barrier.cluster.arrive; barrier.cluster.wait;"); }
__device__ void arrive(u32 barrier) { PTX("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier)); }
__device__ void fetch(u32 to, const TensorMap& map, int k, int row, u32 barrier) {
  PTX("cp.async.bulk.tensor.2d" GROUP ".shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
      ::"r"(to), "l"(&map), "r"(k), "r"(row), "r"(barrier));
}

extern "C" __global__ void __cluster_dims__(BLOCKS, 1, 1)
ring(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, uint4* c, u32 columns, int fault) {
  __shared__ __align__(1024) char tiles[STAGES][A_BYTES + B_BYTES];
  __shared__ u64 full[STAGES], empty[STAGES], summed, drained;
  __shared__ u32 base, spare;
  const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, rank = blockIdx.x % BLOCKS;
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < STAGES; ++stage)
      initialise(shared(full + stage), 1), initialise(shared(empty + stage), 1);
    initialise(shared(&summed), 1);
    initialise(shared(&drained), fault == ONLY_OWN_DRAIN ? 4 : 4 * BLOCKS);
  }
  sync_cluster();
  if (warp == 5 && (fault != HALF_WARP_ALLOCATES || lane < 16)) {
    allocate(&base, fault == ODD_COLUMNS ? 3 * columns : fault == TOO_MANY_COLUMNS ? 16 * columns : columns);
    if (fault == GROWING_ALLOCATION || fault == TOO_MANY_COLUMNS) allocate(&spare, 2 * columns);
    PLAIN("tcgen05.relinquish_alloc_permit" GROUP ".sync.aligned;");
    if (fault == ALLOCATION_AFTER_PERMIT) allocate(&spare, columns);
  }
  __syncthreads();
  if (fault == PEER_LEAVES && rank == 1) return;
  const u32 sums = fault == ASSUMES_ADDRESS_ZERO ? 0 : base;

  if (warp == 4 && lane == 0) {
    for (int turn = 0; turn < TILES * STEPS; ++turn) {
      const u32 stage = turn % STAGES, barrier = shared(full + stage) & EVEN_BLOCK, to = shared(tiles[stage]);
      wait(shared(empty + stage), turn / STAGES % 2 ^ 1);
      if (rank == 0)
        PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(BLOCKS * (A_BYTES + B_BYTES)));
      fetch(to, a, turn % STEPS * 64, (turn / STEPS * BLOCKS + rank) * 128, barrier);
      fetch(to + A_BYTES, b, turn % STEPS * 64, rank * N / BLOCKS, barrier);
    }
  } else if (warp == 5 && (rank == 0 || fault == BOTH_BLOCKS_ISSUE)) {
    for (int turn = 0; turn < TILES * STEPS; ++turn) {
      const u32 stage = turn % STAGES, step = turn % STEPS, from = shared(tiles[stage]);
      if (step == 0 && fault != NO_DRAIN_WAIT) wait(shared(&drained), turn / STEPS % 2 ^ 1);
      if (fault != NO_FENCE_BEFORE_PRODUCT) fence_after();
      if (fault != NO_FULL_WAIT && rank == 0) wait(shared(full + stage), turn / STAGES % 2);
      if (lane == 0 || fault == EVERY_LANE_ISSUES) {
        if (fault == STAGE_FREED_FIRST) commit(shared(empty + stage));
        if (fault == COMMIT_BEFORE_LAST_STEP && step == STEPS - 1) commit(shared(&summed));
        for (int k = 0; k < 128; k += 32)
          MMA("f16", "[%0], %1, %3, %4", sums, describe(from + k, 16, 1024, 2),
              describe(from + A_BYTES + k, 16, 1024, 2), 1 << 4 | N / 8 << 17 | 8 * BLOCKS << 24,
              step || k || fault == ADDS_AT_FIRST_STEP, 0, 0);
        if (fault == STAGE_FREED_BY_ARRIVAL) {
          for (u32 block = 0; block < BLOCKS; ++block) arrive(shared(empty + stage) | block << 24);
        } else if (fault != STAGE_FREED_FIRST) commit(shared(empty + stage));
      }
      __syncwarp();
      if (step == STEPS - 1 && lane == (fault == OTHER_LANE_COMMITS) && fault != COMMIT_BEFORE_LAST_STEP)
        commit(shared(&summed));
    }
  } else if (warp < 4) {
    for (int tile = 0; tile < TILES; ++tile) {
      if (fault != NO_SUMS_WAIT || tile == 0) wait(shared(&summed), tile % 2);
      if (fault != NO_FENCE_BEFORE_LOAD) fence_after();
      const u32 own = sums + (fault == OTHER_WARPS_LANES ? 0 : 32 * warp << 16) + (fault == PAST_THE_COLUMNS) +
                      (fault == ADDRESS_PER_LANE ? lane << 16 : 0);
      if (fault != HALF_WARP_LOADS || lane < 16)
        for (int n = 0; n < N; n += 4) c[(((tile * BLOCKS + rank) * 128 + threadIdx.x) * N + n) / 4] = load(own + n);
      if (fault != NO_LOAD_WAIT) PLAIN("tcgen05.wait::ld.sync.aligned;");
      if (fault != NO_FENCE_AFTER_LOAD) fence_before();
      __syncwarp();
      if (lane == 0 && (fault != ONLY_OWN_DRAIN || rank == 0)) arrive(shared(&drained) & EVEN_BLOCK);
    }
  }

  __syncwarp();
  const bool is_early = fault == EARLY_RELEASE || (fault == RELEASES_ASTRIDE_BARRIER && rank == 0);
  if (warp == 5 && is_early) release(base, columns);
  if (fault == NO_CLUSTER_BARRIER) __syncthreads();
  else sync_cluster();
  if (warp == 5 && !is_early && fault != NO_RELEASE && (fault != ONE_BLOCK_RELEASES || rank == 0))
    release(base, fault == WRONG_RELEASE ? 2 * columns : columns);
  if (fault == COMMIT_AS_PEER_EXITS && rank == 0 && threadIdx.x == 5 * 32) commit(shared(&summed));
}
