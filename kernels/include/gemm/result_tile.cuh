#pragma once
// The way out for a warp's results: 16 rows at a time through shared memory, from which each
// thread takes consecutive columns, so that the epilogue loads and stores whole vectors.
// The hooks are WorkTile's.

#include "gemm/work_tiles.cuh"

namespace ls {

LS_DEVICE void request_in_l2(const void* address, bool valid) {
  if (valid) asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Has L2 fetch what the epilogue will read for ROWS x COLUMNS results, so that the main loop hides the wait for memory.
// That takes no registers, of which a main loop has none to spare. THREADS threads call this together.
template <u32 ROWS, u32 COLUMNS, u32 THREADS, class Problem, class Index>
LS_DEVICE void request_residuals(const Problem& problem, const WorkTile<Problem>& work, Index first_row,
                                 Index first_column) {
  if constexpr (Problem::RESIDUAL_STEP > 0) {
    constexpr u32 PER_ROW = (COLUMNS + Problem::RESIDUAL_STEP - 1) / Problem::RESIDUAL_STEP;
#pragma unroll 1
    for (u32 i = threadIdx.x % THREADS; i < ROWS * PER_ROW && !work.is_slice(); i += THREADS) {
      const Index m = first_row + int(i / PER_ROW), n = first_column + int(i % PER_ROW * Problem::RESIDUAL_STEP);
      if (m < problem.rows() && n < problem.columns()) problem.request_residual(work.batch, m, n);
    }
    __syncwarp();
  }
}

template <class T, int COLUMNS, int ROWS_ = 16, bool WRITES_CHUNKS = false>
struct EpilogueSubtile {
  static constexpr int ROWS = ROWS_;
  static constexpr int BYTES = ROWS * COLUMNS * sizeof(T);
  static constexpr u32 CHUNK = 16 / sizeof(T), CHUNKS = COLUMNS / CHUNK;
  T* elements;

  // Writers touch two chunks in each of four rows, and readers every other chunk; the XORs part both.
  // With WRITES_CHUNKS, writers touch four chunks in each of two rows.
  LS_DEVICE T* at(u32 row, u32 column) const {
    const u32 chunk = column / CHUNK;
    const u32 twist = (WRITES_CHUNKS ? row % 2 * 6 : row % 4 * 2) ^ (row * CHUNKS + chunk) / 8 % 2;
    return elements + row * COLUMNS + (chunk ^ twist % CHUNKS) * CHUNK + column % CHUNK;
  }

  // Passes the subtile, which starts at (first_row, first_column) of the result, to the epilogue or the partial sums.
  template <bool MAY_BE_WHOLE = true, class Problem, class Index>
  LS_DEVICE void drain(const Problem& problem, const WorkTile<Problem>& work, Index first_row,
                       Index first_column) const {
    if constexpr (Problem::HAS_SLICES) {
      if (!MAY_BE_WHOLE || work.is_slice()) {
        const auto keep = [&](Index m, Index n, const Vec<T, CHUNK>& acc) {
          store_vec(work.partial(problem, m, n), acc);
        };
        return each_vector<CHUNK, 8>(problem, work, first_row, first_column, keep);
      }
    }
    if constexpr (MAY_BE_WHOLE && Problem::HAS_WHOLE_TILES) {
      constexpr int WIDTH = Problem::STORE_WIDTH;
      const auto store = [&](Index m, Index n, const Vec<T, WIDTH>& acc) {
        problem.store(work.batch, m, n / WIDTH, acc);
      };
      each_vector<WIDTH, Problem::STORE_UNROLL>(problem, work, first_row, first_column, store);
    }
  }

  // Calls take(row, column, acc) for each vector that starts within the result.
  template <u32 WIDTH, int UNROLL, class Problem, class Index, class Take>
  LS_DEVICE void each_vector(const Problem& problem, const WorkTile<Problem>& work, Index first_row, Index first_column,
                             Take take) const {
    constexpr u32 PER_ROW = COLUMNS / WIDTH, PIECES = ROWS * PER_ROW;
    constexpr int PART = WIDTH < CHUNK ? WIDTH : CHUNK;
    const u32 lane = threadIdx.x % 32;
#pragma unroll UNROLL
    for (u32 i = 0; i < (PIECES + 31) / 32; ++i) {
      const u32 row = lane / PER_ROW + i * 32 / PER_ROW, column = (lane % PER_ROW + i * 32 % PER_ROW) * WIDTH;
      if (PIECES < 32 && lane >= PIECES) break;
      Vec<Vec<T, PART>, WIDTH / PART> parts;
#pragma unroll
      for (int j = 0; j < WIDTH / PART; ++j) parts[j] = load_vec<PART>(at(row, column + j * PART));
      const Index m = first_row + int(row), n = first_column + int(column);
      if ((!Problem::A::RAGGED || m < problem.rows()) && (!Problem::B::RAGGED || n < problem.columns()) &&
          work.owns(m)) {
        take(m, n, bit_cast<Vec<T, WIDTH>>(parts));
      }
    }
  }
};

}  // namespace ls
