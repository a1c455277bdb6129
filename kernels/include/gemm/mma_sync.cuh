#pragma once
// A tiled matrix product with a multi-stage pipeline. `Warp` is TensorCoreWarp, ScaledWarp or FmaWarp.
//
// The Problem supplies
//   constants  BLOCK_M, BLOCK_N, BLOCK_K, WARP_M, WARP_N, STAGES
//   types      Accumulator, Index (of a row or column)
//   work tiles what gemm/work_tiles.cuh states. Each block has one
//   operands   A and B, with the hooks that gemm/shared_tile.cuh states
//   promotion  PROMOTES, and then the hooks that gemm/promotion.cuh states
//   scales     K_BLOCK_SCALES, and then the operands that gemm/scale_tiles.cuh states
//   epilogue   the hooks that gemm/result_tile.cuh states

#include "gemm/promotion.cuh"
#include "gemm/scale_tiles.cuh"
#include "gemm/result_tile.cuh"

namespace ls {

template <template <class, class, class, int, int> class Warp, class Problem>
LS_DEVICE void matmul(const Problem& problem, u32 block = blockIdx.x) {
  using A = typename Problem::A;
  using B = typename Problem::B;
  using Accumulator = typename Problem::Accumulator;
  using Index = typename Problem::Index;
  using TileA = SharedTile<typename A::Element, Problem::BLOCK_M, Problem::BLOCK_K, A::K_MAJOR>;
  using TileB = SharedTile<typename B::Element, Problem::BLOCK_N, Problem::BLOCK_K, B::K_MAJOR>;
  constexpr int WARP_M = Problem::WARP_M, WARP_N = Problem::WARP_N;
  constexpr int WARPS_ACROSS = TileB::OUTER / WARP_N, THREADS = 32 * WARPS_ACROSS * TileA::OUTER / WARP_M;
  using Scales = ScaleLoads<Problem, THREADS>;
  constexpr int STAGES = Problem::STAGES, SCALES = TileA::BYTES + TileB::BYTES, STAGE_BYTES = SCALES + Scales::BYTES;
  using Mma = Warp<Problem, TileA, TileB, WARP_M, WARP_N>;
  constexpr int K_BLOCKS = Mma::K_BLOCKS;
  static_assert(K_BLOCKS % 2 == 0, "the two sets of fragments alternate");

  const auto work = WorkTile<Problem>::of(problem, block);
  const int first_k_tile = work.first_k_tile, end_k_tile = work.end_k_tile;

  OperandLoad<A, TileA, THREADS> a;
  OperandLoad<B, TileB, THREADS> b;
  a.start(problem, threadIdx.x, work.batch, work.row, Index(problem.rows()));
  b.start(problem, threadIdx.x, work.batch, work.column, Index(problem.columns()));
  Scales scales;
  scales.start(problem, work);

#pragma unroll(A::ASYNC && B::ASYNC ? STAGES : 1)
  for (int i = 0; i < STAGES - 1; ++i) {
    u8* stage = shared_memory + i * STAGE_BYTES;
    const int k_tile = first_k_tile + i;
    a.template begin<1>(problem, 0, stage, k_tile, k_tile < end_k_tile);
    b.template begin<1>(problem, 0, stage + TileA::BYTES, k_tile, k_tile < end_k_tile);
    scales.begin(problem, stage + SCALES, k_tile, k_tile < end_k_tile);
    a.end(problem, stage, k_tile, k_tile < end_k_tile);
    b.end(problem, stage + TileA::BYTES, k_tile, k_tile < end_k_tile);
    commit_copies();
  }
  request_residuals<TileA::OUTER, TileB::OUTER, THREADS>(problem, work, work.row, work.column);

  const u32 warp = threadIdx.x / 32;
  const u32 warp_row = warp / WARPS_ACROSS * WARP_M, warp_column = warp % WARPS_ACROSS * WARP_N;
  Mma mma(warp_row, warp_column);
  if constexpr (Scales::BYTES > 0) mma.find_scales(work, warp_row, warp_column);
  typename Mma::Fragments fragments[2];
  Promotion<Problem, WARP_M / 16, 16, WARP_N> promotion;

  // Asynchronous loads fill the stages past the end with zeros, so reading ahead needs no test.
  constexpr bool ALWAYS_FILLED = A::ASYNC && B::ASYNC;
  int reading = 0, writing = (STAGES - 1) * STAGE_BYTES;
  wait_copies<STAGES - 2>();
  __syncthreads();
  if (ALWAYS_FILLED || first_k_tile < end_k_tile) {
    mma.load(fragments[0], shared_memory, shared_memory + TileA::BYTES, 0);
  }

#pragma unroll 1
  for (int k_tile = first_k_tile; k_tile < end_k_tile; ++k_tile) {
    const int ahead = k_tile + STAGES - 1;
    u8* const stage = shared_memory + writing;
#pragma unroll
    for (int k_block = 0; k_block < K_BLOCKS; ++k_block) {
      if constexpr (Problem::PROMOTES) {
        constexpr int EACH = K_BLOCKS / Problem::PROMOTIONS;
        const int block = k_tile * Problem::PROMOTIONS + k_block / EACH;
        if (k_block % EACH == 0) {
          promotion.load(problem, work.batch, work.row + int(warp_row), work.column + int(warp_column), block);
        }
      }
      const bool is_last = k_block == K_BLOCKS - 1;
      if (is_last) {
        // The last k-block is already in registers, so the barrier frees this stage and opens the next.
        a.end(problem, stage, ahead, ahead < end_k_tile);
        b.end(problem, stage + TileA::BYTES, ahead, ahead < end_k_tile);
        commit_copies();
        wait_copies<STAGES - 2>();
        __syncthreads();
        writing = reading;
        reading = reading == (STAGES - 1) * STAGE_BYTES ? 0 : reading + STAGE_BYTES;
      }
      if (!is_last || ALWAYS_FILLED || k_tile + 1 < end_k_tile) {
        const u8* const tiles = shared_memory + reading;
        mma.load(fragments[(k_block + 1) % 2], tiles, tiles + TileA::BYTES, (k_block + 1) % K_BLOCKS);
      }
      if (!is_last) {
        a.template begin<K_BLOCKS - 1>(problem, k_block, stage, ahead, ahead < end_k_tile);
        b.template begin<K_BLOCKS - 1>(problem, k_block, stage + TileA::BYTES, ahead, ahead < end_k_tile);
      }
      if (k_block == 0) scales.begin(problem, stage + SCALES, ahead, ahead < end_k_tile);
      mma.multiply(fragments[k_block % 2]);
      if constexpr (Problem::PROMOTES) {
        if ((k_block + 1) * Problem::PROMOTIONS % K_BLOCKS == 0) mma.promote(promotion);
      }
    }
  }
  if constexpr (Problem::PROMOTES) mma.take_totals(promotion);

  // The results leave through the pipeline's memory.
  wait_copies<0>();
  __syncthreads();
  using Subtile = EpilogueSubtile<Accumulator, WARP_N>;
  static_assert(STAGES * STAGE_BYTES <= Problem::SHARED_BYTES);
  static_assert(THREADS / 32 * Subtile::BYTES <= Problem::SHARED_BYTES);
  const Subtile subtile{reinterpret_cast<Accumulator*>(shared_memory + warp * Subtile::BYTES)};
#pragma unroll
  for (int i = 0; i < WARP_M / Subtile::ROWS; ++i) {
    mma.write(subtile, i);
    __syncwarp();
    subtile.drain(problem, work, work.row + int(warp_row + i * Subtile::ROWS), work.column + int(warp_column));
    __syncwarp();
  }
}

}  // namespace ls
