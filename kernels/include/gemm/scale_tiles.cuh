#pragma once
// Scales that the tensor cores apply themselves. A Problem's K_BLOCK_SCALES, those of one row over 32 bytes of K, name
// the format: 1 for MXFP8, 2 for MXFP4, 4 for NVFP4, and 0 for none. fp4 operands are bytes of two codes.
//
// Scales lie in tiles of 128 rows by 4, of 512 bytes. A strip is the tiles of the same rows, one after another.

#include "gemm/shared_tile.cuh"

namespace ls {

// The scales of OUTER rows or columns in a k-tile of K_BYTES: whole strips, however few rows there are.
template <class Problem, int OUTER, int K_BYTES>
struct ScaleTiles {
  static constexpr int STRIPS = (OUTER + 127) / 128, TILES = Problem::K_BLOCK_SCALES * K_BYTES / 128;
  static constexpr int STRIP_BYTES = TILES * 512, BYTES = STRIPS * STRIP_BYTES;
  static_assert(Problem::K_BLOCK_SCALES * K_BYTES % 128 == 0 && (!TILES || 128 % OUTER == 0 || OUTER % 128 == 0));
};

// How cp.async brings both operands' scales, to the end of a stage. The Problem has the operands ScalesA and ScalesB.
template <class Problem, int THREADS, bool SCALED = (Problem::K_BLOCK_SCALES > 0)>
struct ScaleLoads {
  static constexpr int BYTES = 0;
  template <class Work> LS_DEVICE void start(const Problem&, const Work&) {}
  LS_DEVICE void begin(const Problem&, u8*, int, bool) {}
};

template <class Problem, int THREADS>
struct ScaleLoads<Problem, THREADS, true> {
  template <int OUTER, class Tiles = ScaleTiles<Problem, OUTER, Problem::BLOCK_K>>
  using Strips = SharedTile<u8, Tiles::STRIPS, Tiles::STRIP_BYTES, true>;
  using TileA = Strips<Problem::BLOCK_M>;
  using TileB = Strips<Problem::BLOCK_N>;
  using Index = typename Problem::Index;
  static constexpr int BYTES = TileA::BYTES + TileB::BYTES;
  OperandLoad<typename Problem::ScalesA, TileA, THREADS> a;
  OperandLoad<typename Problem::ScalesB, TileB, THREADS> b;

  template <class Work>
  LS_DEVICE void start(const Problem& problem, const Work& work) {
    a.start(problem, threadIdx.x, work.batch, Index(work.row / 128), Index((problem.rows() - 1) / 128 + 1));
    b.start(problem, threadIdx.x, work.batch, Index(work.column / 128), Index((problem.columns() - 1) / 128 + 1));
  }

  LS_DEVICE void begin(const Problem& problem, u8* scales, int k_tile, bool live) {
    a.template begin<1>(problem, 0, scales, k_tile, live);
    b.template begin<1>(problem, 0, scales + TileA::BYTES, k_tile, live);
  }
};

}  // namespace ls
