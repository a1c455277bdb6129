#pragma once
// Solves lower triangular systems by forward substitution. A thread has one column of unknowns, and keeps PANEL of
// them in registers. Its block shares the matrix through shared memory, one tile of PANEL x PANEL at a time.
//
// The Problem supplies
//   types      Value
//   constants  PANEL (a multiple of 4), THREADS, IS_UNIT (the diagonal is all ones), HAS_PANELS (more than one)
//   sizes      rows(), columns()
//   matrix(system, i, k)               only for k <= i
//   right_side(system, i, column)
//   store(system, i, column, x)
//   keep(at, x), kept(at)              with HAS_PANELS: scratch space for the unknowns that later panels need

namespace ls {

template <class Problem>
struct Substitution {
  using Value = typename Problem::Value;
  static constexpr int PANEL = Problem::PANEL, THREADS = Problem::THREADS, RUN = 16 / sizeof(Value);
  struct alignas(16) Run { Value at[RUN]; };
  using Tile = Run[PANEL][PANEL / RUN];

  const Problem& problem;
  Tile& tile;
  i64 system, column;
  Value x[PANEL];

  // Rows past the last are those of the identity.
  LS_DEVICE void load_tile(int top, int left) {
    if constexpr (Problem::HAS_PANELS) __syncthreads();
#pragma unroll 8
    for (int first = 0; first < PANEL * PANEL; first += THREADS) {
      const u32 place = first + threadIdx.x, i = place / PANEL, k = place % PANEL;
      if (PANEL * PANEL % THREADS == 0 || i < PANEL) {
        const bool exists = top + i < problem.rows() && left + k <= top + i;
        tile[i][k / RUN].at[k % RUN] = exists ? problem.matrix(system, top + i, left + k) : Value(i == k);
      }
    }
    __syncthreads();
  }

  LS_DEVICE i64 place_of(int row) const { return (system * problem.rows() + row) * problem.columns() + column; }

  LS_DEVICE void subtract_panel(int left, bool is_spare) {
#pragma unroll 1
    for (int run = 0; run < PANEL / RUN; ++run) {
      Run solved;
#pragma unroll
      for (int k = 0; k < RUN; ++k) solved.at[k] = is_spare ? Value(0) : problem.kept(place_of(left + run * RUN + k));
#pragma unroll
      for (int i = 0; i < PANEL; ++i) {
        const Run factors = tile[i][run];
#pragma unroll
        for (int k = 0; k < RUN; ++k) x[i] -= factors.at[k] * solved.at[k];
      }
    }
  }

  // By runs of columns, so that the rows below are independent work between the steps that wait for each other.
  LS_DEVICE void solve_panel() {
#pragma unroll
    for (int left = 0; left < PANEL; left += RUN) {
#pragma unroll
      for (int i = left; i < PANEL; ++i) {
        const Run factors = tile[i][left / RUN];
#pragma unroll
        for (int k = 0; k < RUN; ++k) {
          if (left + k < i) x[i] -= factors.at[k] * x[left + k];
          else if (left + k == i && !Problem::IS_UNIT) x[i] /= factors.at[k];
        }
      }
    }
  }

  LS_DEVICE void run() {
    const bool is_spare = column >= problem.columns();  // it only helps to load the tiles
#pragma unroll 1
    for (int top = 0; top < (Problem::HAS_PANELS ? problem.rows() : 1); top += PANEL) {
#pragma unroll
      for (int i = 0; i < PANEL; ++i) {
        x[i] = !is_spare && top + i < problem.rows() ? problem.right_side(system, top + i, column) : Value(0);
      }
      if constexpr (Problem::HAS_PANELS) {
#pragma unroll 1
        for (int left = 0; left < top; left += PANEL) {
          load_tile(top, left);
          subtract_panel(left, is_spare);
        }
      }
      load_tile(top, top);
      solve_panel();
#pragma unroll
      for (int i = 0; i < PANEL; ++i) {
        if (!is_spare && top + i < problem.rows()) {
          problem.store(system, top + i, column, x[i]);
          if constexpr (Problem::HAS_PANELS) problem.keep(place_of(top + i), x[i]);
        }
      }
    }
  }
};

template <class Problem>
LS_DEVICE void solve_triangular(const Problem& problem) {
  __shared__ typename Substitution<Problem>::Tile tile;
  const u32 blocks_each = (problem.columns() - 1) / Problem::THREADS + 1;
  const i64 column = i64(blockIdx.x % blocks_each) * Problem::THREADS + threadIdx.x;
  Substitution<Problem>{problem, tile, blockIdx.x / blocks_each, column}.run();
}

}  // namespace ls
