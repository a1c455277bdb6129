#pragma once
// Sums that leave the tensor cores after every block of K, to be scaled and added to float32 totals. fp8 needs that,
// since tensor cores keep about 13 bits of its sums, and so do scales that change along K.
//
// A Problem that PROMOTES cuts each k-tile into PROMOTIONS blocks. Each SCALE_SPAN neighbouring columns share a scale.

#include "problem.cuh"

namespace ls {

// For one warp, which has TILES times 16 rows, ROW_STRIDE apart, laid out as mma.sync leaves them.
template <class Problem, int TILES, int ROW_STRIDE, int COLUMNS, bool PROMOTES = Problem::PROMOTES>
struct Promotion {};

template <class Problem, int TILES, int ROW_STRIDE, int COLUMNS>
struct Promotion<Problem, TILES, ROW_STRIDE, COLUMNS, true> {
  using Index = typename Problem::Index;
  LS_HOOK(true, row_scale, float(int batch, Index row, int block));  // the factor for its sums over that block of K
  LS_HOOK(true, column_scale, float(int batch, Index span, int block));
  static constexpr int SPAN = Problem::SCALE_SPAN, SCALES = SPAN == 1 ? COLUMNS / 4 : (COLUMNS + SPAN - 1) / SPAN;
  float totals[TILES][COLUMNS / 2] = {};
  float row_scales[TILES][2], column_scales[SCALES];

  // Ahead of the block's multiplications, which hide the wait. Past the edge, the last row or column is repeated.
  LS_DEVICE void load(const Problem& problem, int batch, Index first_row, Index first_column, int block) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2 * TILES; ++i) {
      const Index row = first_row + i / 2 * ROW_STRIDE + i % 2 * 8 + lane / 4;
      row_scales[i / 2][i % 2] =
          problem.row_scale(batch, Problem::A::RAGGED ? min_of<Index>(row, problem.rows() - 1) : row, block);
    }
#pragma unroll
    for (int j = 0; j < SCALES; ++j) {
      const Index column = first_column + (SPAN == 1 ? j / 2 * 8 + lane % 4 * 2 + j % 2 : j * SPAN);
      const Index inside = Problem::B::RAGGED ? min_of<Index>(column, problem.columns() - 1) : column;
      column_scales[j] = problem.column_scale(batch, inside / SPAN, block);
    }
  }

  LS_DEVICE void add(int tile, const float* acc) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; ++i) {
      const float scale = row_scales[tile][i / 2 % 2] * column_scales[SPAN == 1 ? i / 4 * 2 + i % 2 : i / 4 * 8 / SPAN];
      totals[tile][i] = fmaf(acc[i], scale, totals[tile][i]);
    }
  }
};

}  // namespace ls
