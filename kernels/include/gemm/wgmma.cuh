#pragma once
// A persistent matrix product for sm_90a. Warpgroup 2, the producer, fills a pipeline of stages. Warpgroups 0
// and 1, the consumers, multiply: either half of every tile each, or, in PING_PONG, every other tile,
// so that one runs its epilogue while the other has the tensor cores. No block waits for any outside its
// cluster, so the grid need not be resident at once.
//
// The Problem supplies
//   constants  BLOCK_M, BLOCK_N, PING_PONG, CLUSTER_M, CLUSTER_N, STAGES, EPILOGUE_BYTES for each warp,
//              MAY_HAVE_NO_K_TILES
//              LAST_K_BLOCKS, the k-blocks of each work tile's last k-tile that are more than padding
//   work tiles what gemm/work_tiles.cuh states. Clusters take them in turn
//   operands   A and B. With an A_BOX or B_BOX of 0, the hooks of gemm/shared_tile.cuh; otherwise Element, K_MAJOR, RAGGED
//              and coordinates(Operand, batch, box, k_tile), where a box of that many rows or columns comes from
//   promotion  PROMOTES, and then the hooks that gemm/promotion.cuh states
//   epilogue   the hooks of gemm/wgmma_epilogue.cuh; with HAS_BORDER, border(block) for each of border_blocks()

#include "gemm/promotion.cuh"
#include "gemm/wgmma_epilogue.cuh"
#include "arch/wgmma.cuh"
#include "warp_specialised.cuh"

namespace ls {

// An operand that TMA loads, in boxes of BOX rows or columns. The SHARERS blocks that need the same
// tile each load a part of it for all.
template <class Operand, class Tile, int BOX, int SHARERS>
struct ProducerLoad {
  static constexpr int TMA_BYTES = Tile::BYTES, BOXES = Tile::OUTER / BOX / SHARERS;
  u32 first_offset;
  int batch, boxes[BOXES];

  // A box that lies wholly past the edge repeats the last one. Those results are never stored.
  template <class Problem, class Index>
  LS_DEVICE void start(const Problem&, int batch_, Index first, Index size) {
    const int own = blockIdx.x % SHARERS * BOXES;
    batch = batch_, first_offset = own * BOX * 128;
#pragma unroll
    for (int i = 0; i < BOXES; ++i) {
      const Index box = first / BOX + own + i;
      boxes[i] = Operand::RAGGED ? min_of<Index>(box, (size - 1) / BOX) : box;
    }
  }

  template <class Problem>
  LS_DEVICE void request(const Problem& problem, u8* tile, int k_tile, Mbarrier full) const {
#pragma unroll
    for (int i = 0; i < BOXES; ++i) {
      load_box<SHARERS>(shared_address(tile) + first_offset + i * BOX * 128,
                        problem.coordinates(Operand{}, batch, boxes[i], k_tile), full);
    }
  }

  template <class Problem>
  LS_DEVICE void copy(const Problem&, u8*, int) {}
};

// An operand that no tensor map describes: all the producer's threads copy it with cp.async.
template <class Operand, class Tile, int SHARERS>
struct ProducerLoad<Operand, Tile, 0, SHARERS> {
  static constexpr int TMA_BYTES = 0;
  OperandLoad<Operand, Tile, 128> load;

  template <class Problem, class Index>
  LS_DEVICE void start(const Problem& problem, int batch, Index first, Index size) {
    load.start(problem, threadIdx.x % 128, batch, first, size);
  }

  template <class Problem>
  LS_DEVICE void request(const Problem&, u8*, int, Mbarrier) const {}

  template <class Problem>
  LS_DEVICE void copy(const Problem& problem, u8* tile, int k_tile) {
    load.template begin<1>(problem, 0, tile, k_tile, true);
  }
};

template <class Problem>
struct WgmmaMatmul {
  using A = typename Problem::A;
  using B = typename Problem::B;
  using Index = typename Problem::Index;
  using TileA = SwizzledTile<typename A::Element, Problem::BLOCK_M, A::K_MAJOR>;
  using TileB = SwizzledTile<typename B::Element, Problem::BLOCK_N, B::K_MAJOR>;
  using LoadA = ProducerLoad<A, TileA, Problem::A_BOX, Problem::CLUSTER_N>;
  using LoadB = ProducerLoad<B, TileB, Problem::B_BOX, Problem::CLUSTER_M>;
  static constexpr u32 CLUSTER = Problem::CLUSTER_M * Problem::CLUSTER_N;
  static constexpr u32 STAGES = Problem::STAGES, STAGE_BYTES = TileA::BYTES + TileB::BYTES;
  static constexpr u32 TMA_BYTES = LoadA::TMA_BYTES + LoadB::TMA_BYTES;
  static constexpr bool COPIES = TMA_BYTES < STAGE_BYTES, PING_PONG = Problem::PING_PONG;
  static constexpr u32 CONSUMER_WARPS = Problem::CONSUMER_WARPS, EPILOGUES = STAGES * STAGE_BYTES;
  static constexpr u32 BARRIERS = EPILOGUES + CONSUMER_WARPS * Problem::EPILOGUE_BYTES;
  static_assert(CLUSTER <= 2, "a block's rank is its place along one side of the cluster");

  const Problem& problem;
  u8* memory;  // the stages, each consumer warp's results, then the barriers

  using Stages = Pipeline<STAGES, CLUSTER>;
  using Cursor = typename Stages::Cursor;
  LS_DEVICE Stages pipeline() const { return {shared_address(memory) + BARRIERS}; }
  LS_DEVICE Mbarrier turn(u32 consumer) const { return {pipeline().end() + 8 * consumer}; }

  // A cluster shares a work tile. Both its blocks go through the same k-tiles, even if one lies past the edge.
  using Work = WorkTile<Problem>;
  LS_DEVICE static Index first_row(const Work& work) {
    return work.row + int(blockIdx.x % Problem::CLUSTER_M * TileA::OUTER);
  }
  LS_DEVICE static Index first_column(const Work& work) {
    return work.column + int(blockIdx.x % Problem::CLUSTER_N * TileB::OUTER);
  }

  LS_DEVICE void init_barriers() const {
    pipeline().init((TMA_BYTES > 0) + 128 * COPIES, PING_PONG ? 4 : CONSUMER_WARPS);
    if (PING_PONG) turn(0).init(4), turn(1).init(4);
  }

  LS_DEVICE void produce(u32 warp) const {
    if (!COPIES && (warp != 0 || !elect_one())) return;
    Cursor cursor;
    LoadA a;
    LoadB b;
#pragma unroll 1
    for (u32 index = blockIdx.x / CLUSTER; index < Work::count(problem); index += gridDim.x / CLUSTER) {
      const Work work = Work::of(problem, index);
      a.start(problem, work.batch, first_row(work), Index(problem.rows()));
      b.start(problem, work.batch, first_column(work), Index(problem.columns()));
#pragma unroll 1
      for (int k_tile = work.first_k_tile; k_tile < work.end_k_tile; ++k_tile, cursor.next()) {
        u8* const stage = memory + cursor.stage * STAGE_BYTES;
        const Mbarrier full = pipeline().acquire(cursor);
        if (TMA_BYTES > 0 && (!COPIES || (warp == 0 && elect_one()))) {
          full.arrive_expecting(TMA_BYTES);
          a.request(problem, stage, k_tile, full);
          b.request(problem, stage + TileA::BYTES, k_tile, full);
        }
        a.copy(problem, stage, k_tile);
        b.copy(problem, stage + TileA::BYTES, k_tile);
        if (COPIES) full.arrive_after_copies();
      }
    }
    if (CLUSTER > 1 || COPIES) pipeline().drain(cursor);
  }

  // Waits for the cursor's stage, and returns how far its descriptors lie past the first stage's.
  LS_DEVICE u32 wait_for_stage(Cursor cursor) const {
    pipeline().wait(cursor);
    // Fencing here, not in the producer, means that the producer never waits for its copies.
    if (COPIES) fence_async_proxy();
    return cursor.stage * (STAGE_BYTES / 16);
  }

  // Starts the cursor's k-tile, and frees the stage of the one before if there is one.
  template <int K_BLOCKS, class Math>
  LS_DEVICE void multiply(Math& math, Cursor& cursor, u32& previous, u32 a, u32 b, bool follows) const {
    const u32 shift = wait_for_stage(cursor);
    math.template multiply<K_BLOCKS>(a + shift, b + shift, follows);
    math.wait_for_all_but_last();
    pipeline().release(previous, follows);
    previous = cursor.stage, cursor.next();
  }

  // A consumer's main loop, with one k-tile in flight while it starts the next.
  template <int ROWS>
  LS_DEVICE auto accumulate(const Work& work, Cursor& cursor, u32 a, u32 b, u32 consumer) const {
    TensorCoreWarpgroup<typename Problem::Accumulator, TileA, TileB, ROWS> math;
    if (Problem::MAY_HAVE_NO_K_TILES) math.clear();
    u32 previous = 0;
    constexpr bool ENDS_SHORT = Problem::LAST_K_BLOCKS < 4;
#pragma unroll 1
    for (int k_tile = work.first_k_tile; k_tile < work.end_k_tile - ENDS_SHORT; ++k_tile) {
      multiply<4>(math, cursor, previous, a, b, k_tile > work.first_k_tile);
    }
    if (ENDS_SHORT) {
      multiply<Problem::LAST_K_BLOCKS>(math, cursor, previous, a, b, work.end_k_tile - 1 > work.first_k_tile);
    }
    if (PING_PONG) turn(1 - consumer).arrive(threadIdx.x % 32 == 0);
    math.wait_for_all();
    pipeline().release(previous, work.first_k_tile < work.end_k_tile);
    return math;
  }

  // The same where each k-tile's sums are promoted. The other consumer has the tensor cores meanwhile.
  template <int ROWS>
  LS_DEVICE auto accumulate_promoted(const Work& work, Cursor& cursor, u32 a, u32 b, Index row) const {
    static_assert(!PING_PONG, "both consumers must be in their main loops");
    Promotion<Problem, ROWS / 64, 64, TileB::OUTER> promotion;
    TensorCoreWarpgroup<float, TileA, TileB, 64> math;
#pragma unroll 1
    for (int k_tile = work.first_k_tile; k_tile < work.end_k_tile; ++k_tile, cursor.next()) {
      promotion.load(problem, work.batch, row, first_column(work), k_tile);
      const u32 shift = wait_for_stage(cursor);
#pragma unroll
      for (int i = 0; i < ROWS / 64; ++i) {
        math.multiply(a + shift + i * (64 * 128 / 16), b + shift, false);
        math.wait_for_all();
        if (i == ROWS / 64 - 1) pipeline().release(cursor.stage);
        promotion.add(i, math.acc[0]);
      }
    }
    return promotion;
  }

  LS_DEVICE void consume(u32 warp) const {
    if constexpr (Problem::HAS_BORDER) {  // while the first loads are on their way
      for (u32 block = blockIdx.x; block < problem.border_blocks(); block += gridDim.x) problem.border(block);
      __syncwarp();
    }
    constexpr int ROWS = PING_PONG ? TileA::OUTER : TileA::OUTER / 2;
    const u32 consumer = warp / 4, own_row = PING_PONG ? 0 : consumer * ROWS;
    const u32 a = TileA::describe(shared_address(memory) + own_row * 128);
    const u32 b = TileB::describe(shared_address(memory) + TileA::BYTES);
    WgmmaEpilogue<Problem> epilogue(memory + EPILOGUES + warp * Problem::EPILOGUE_BYTES);
    Cursor cursor;
    u32 count = 0;
#pragma unroll 1
    for (u32 index = blockIdx.x / CLUSTER; index < Work::count(problem); index += gridDim.x / CLUSTER, ++count) {
      const Work work = Work::of(problem, index);
      if (PING_PONG && count % 2 != consumer) {
        cursor.skip(work.end_k_tile - work.first_k_tile);
        continue;
      }
      epilogue.prepare(problem, work, first_column(work));
      request_residuals<ROWS, TileB::OUTER, 128>(problem, work, first_row(work) + int(own_row), first_column(work));
      // A parity names a phase only if the one before has ended, so the other's k-tiles must come first.
      if (PING_PONG) turn(consumer).wait((count + 3) / 2 % 2);

      const Index row = first_row(work) + int(own_row + warp % 4 * 16);
      const auto write = [&](const auto& acc) {
#pragma unroll
        for (int i = 0; i < ROWS / 64; ++i) epilogue.write(problem, acc[i], work, row + i * 64, first_column(work));
      };
      if constexpr (Problem::PROMOTES) write(accumulate_promoted<ROWS>(work, cursor, a, b, row).totals);
      else write(accumulate<ROWS>(work, cursor, a, b, consumer).acc);
    }
    epilogue.close();
  }
};

}  // namespace ls
