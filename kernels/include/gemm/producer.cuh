#pragma once
// A persistent matrix product, whatever multiplies: its shared memory, its loop over work tiles, and the producer,
// which fills a pipeline of stages. A main loop derives from it and adds the consumers. No block waits for any outside
// its cluster, so the grid need not be resident at once.
//
// The Problem supplies
//   constants  BLOCK_M, BLOCK_N, CLUSTER_M, CLUSTER_N, STAGES, EPILOGUE_BYTES for each consumer warp
//              PAIRED, if each of two blocks holds half of B, and the first block's barriers count the loads of both
//   blocks     block_index() and block_count() of block.cuh. In a shared launch they start at a whole cluster
//   work tiles what gemm/work_tiles.cuh states. Clusters take them in turn
//   operands   A and B, with Element, K_MAJOR and RAGGED. One whose A_BOX or B_BOX is 0 is of gemm/shared_tile.cuh
//   scales     K_BLOCK_SCALES, of gemm/scale_tiles.cuh. Each block of a pair needs all of B's

#include "arch/tma.cuh"
#include "gemm/scale_tiles.cuh"
#include "gemm/work_tiles.cuh"
#include "warp_specialised.cuh"

namespace ls {

// An operand that TMA loads, in boxes of BOX rows or columns. The SHARERS blocks that need the same
// tile each load a part of it for all.
template <class Problem, class Operand, class Tile, int BOX, int SHARERS>
struct ProducerLoad {
  using Index = typename Problem::Index;
  LS_HOOK(true, coordinates, AnyCoordinates(Operand, int batch, int box, int k_tile));
  static constexpr int BOXES = Tile::OUTER / BOX / SHARERS;
  u32 first_offset;
  int batch, boxes[BOXES];

  // A box that lies wholly past the edge repeats the last one. Those results are never stored.
  LS_DEVICE void start(const Problem&, u32, int batch_, Index first, Index size) {
    const int own = blockIdx.x % SHARERS * BOXES;
    batch = batch_, first_offset = own * BOX * 128;
#pragma unroll
    for (int i = 0; i < BOXES; ++i) {
      const Index box = first / BOX + own + i;
      boxes[i] = Operand::RAGGED ? min_of<Index>(box, (size - 1) / BOX) : box;
    }
  }

  LS_DEVICE void request(const Problem& problem, u8* tile, int k_tile, Mbarrier full) const {
#pragma unroll
    for (int i = 0; i < BOXES; ++i) {
      load_box<SHARERS, Problem::PAIRED>(shared_address(tile) + first_offset + i * BOX * 128,
                                         problem.coordinates(Operand{}, batch, boxes[i], k_tile), full);
    }
  }
};

// An operand that no tensor map describes: all the producer's threads copy it with cp.async.
template <class Problem, class Operand, class Tile, int SHARERS>
struct ProducerLoad<Problem, Operand, Tile, 0, SHARERS> : OperandLoad<Operand, Tile, 128> {};

template <class Problem>
struct MatmulProducer {
  using A = typename Problem::A;
  using B = typename Problem::B;
  using Index = typename Problem::Index;
  static constexpr u32 GROUP = Problem::PAIRED ? 2 : 1;
  using TileA = SwizzledTile<typename A::Element, Problem::BLOCK_M, A::K_MAJOR>;
  using TileB = SwizzledTile<typename B::Element, Problem::BLOCK_N / GROUP, B::K_MAJOR>;
  static constexpr u32 CLUSTER = Problem::CLUSTER_M * Problem::CLUSTER_N, STAGE_BYTES = TileA::BYTES + TileB::BYTES;
  using ScalesA = ScaleTiles<Problem, Problem::BLOCK_M, 128>;
  using ScalesB = ScaleTiles<Problem, Problem::BLOCK_N, 128>;
  static constexpr u32 SCALE_BYTES = ScalesA::BYTES + ScalesB::BYTES;  // of a stage
  static constexpr u32 TMA_BYTES = (Problem::A_BOX ? TileA::BYTES : 0) + (Problem::B_BOX ? TileB::BYTES : 0) + SCALE_BYTES;
  static constexpr bool COPIES = !Problem::A_BOX || !Problem::B_BOX;
  static constexpr u32 ARRIVALS = (TMA_BYTES > 0) + 128 * COPIES, EPILOGUES = Problem::STAGES * STAGE_BYTES;
  static constexpr u32 SCALES = EPILOGUES + Problem::CONSUMER_WARPS * Problem::EPILOGUE_BYTES;
  static constexpr u32 BARRIERS = SCALES + Problem::STAGES * SCALE_BYTES;
  LS_HOOK(SCALE_BYTES > 0, a_scales, TmaCoordinates<3>(int batch, int strip, int k_tile));
  LS_HOOK(SCALE_BYTES > 0, b_scales, TmaCoordinates<3>(int batch, int strip, int k_tile));
  LS_HOOK(Problem::HAS_BORDER, border, void(u32 block));  // for each of border_blocks()
  static_assert(CLUSTER <= 2, "a block's rank is its place along one side of the cluster");
  static_assert(!Problem::PAIRED || (Problem::CLUSTER_M == 2 && !COPIES), "only TMA can signal the other block");

  const Problem& problem;
  u8* memory;  // the stages, each consumer warp's results, each stage's scales, then the barriers

  using Stages = Pipeline<Problem::STAGES, CLUSTER / GROUP>;
  using Cursor = typename Stages::Cursor;
  LS_DEVICE Stages pipeline() const { return {shared_address(memory) + BARRIERS}; }
  LS_DEVICE u32 scales_of(u32 stage) const { return shared_address(memory) + SCALES + stage * SCALE_BYTES; }

  // Calls take(work, row, column), with where this block's part starts. A cluster shares a work tile: both its blocks
  // go through the same k-tiles, even if one lies past the edge.
  template <class Take>
  LS_DEVICE void for_each_work_tile(Take take) const {
    const u32 first = problem.block_index() / CLUSTER, clusters = problem.block_count() / CLUSTER;
#pragma unroll 1
    for (u32 index = first; index < WorkTile<Problem>::count(problem); index += clusters) {
      const auto work = WorkTile<Problem>::of(problem, index);
      take(work, work.row + int(blockIdx.x % Problem::CLUSTER_M * TileA::OUTER),
           work.column + int(blockIdx.x % Problem::CLUSTER_N * TileB::OUTER));
    }
  }

  // With COPIES the whole warpgroup takes part, and else one thread.
  LS_DEVICE void produce(u32 warp) const {
    if (!COPIES && (warp != 0 || !elect_one())) return;
    Cursor cursor;
    ProducerLoad<Problem, A, TileA, Problem::A_BOX, Problem::CLUSTER_N> a;
    ProducerLoad<Problem, B, TileB, Problem::B_BOX, Problem::CLUSTER_M / GROUP> b;
    for_each_work_tile([&](const WorkTile<Problem>& work, Index row, Index column) {
      a.start(problem, threadIdx.x % 128, work.batch, row, Index(problem.rows()));
      b.start(problem, threadIdx.x % 128, work.batch, column + int(blockIdx.x % GROUP * TileB::OUTER), Index(problem.columns()));
#pragma unroll 1
      for (int k_tile = work.first_k_tile; k_tile < work.end_k_tile; ++k_tile, cursor.next()) {
        u8* const stage = memory + cursor.stage * STAGE_BYTES;
        const Mbarrier full = pipeline().acquire(cursor);
        if (TMA_BYTES > 0 && (!COPIES || (warp == 0 && elect_one()))) {
          if (blockIdx.x % GROUP == 0) full.arrive_expecting(GROUP * TMA_BYTES);
          const Mbarrier counter = Problem::PAIRED ? full.of_block(0) : full;
          if constexpr (Problem::A_BOX > 0) a.request(problem, stage, k_tile, counter);
          if constexpr (Problem::B_BOX > 0) b.request(problem, stage + TileA::BYTES, k_tile, counter);
          if constexpr (SCALE_BYTES > 0) {
            const u32 scales = scales_of(cursor.stage);
            load_box<1, Problem::PAIRED>(scales, problem.a_scales(work.batch, row / 128, k_tile), counter);
            load_box<1, Problem::PAIRED>(scales + ScalesA::BYTES, problem.b_scales(work.batch, column / 128, k_tile), counter);
          }
        }
        if constexpr (Problem::A_BOX == 0) a.template begin<1>(problem, 0, stage, k_tile, true);
        if constexpr (Problem::B_BOX == 0) b.template begin<1>(problem, 0, stage + TileA::BYTES, k_tile, true);
        if (COPIES) full.arrive_after_copies();
      }
    });
    if (CLUSTER > 1 || COPIES) pipeline().drain(cursor);
  }

  // Waits for the cursor's stage, and returns how far its descriptors lie past the first stage's.
  LS_DEVICE u32 wait_for_stage(Cursor cursor) const {
    pipeline().wait(cursor);
    // Fencing here, not in the producer, means that the producer never waits for its copies.
    if (COPIES) fence_async_proxy();
    return cursor.stage * (STAGE_BYTES / 16);
  }

  // By all the consumers, while the first loads are on their way.
  LS_DEVICE void write_border() const {
    if constexpr (Problem::HAS_BORDER) {
      for (u32 block = problem.block_index(); block < problem.border_blocks(); block += problem.block_count()) {
        problem.border(block);
      }
      __syncwarp();
    }
  }
};

}  // namespace ls
