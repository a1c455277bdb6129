#pragma once
// How a work tile's queries reach shared memory. Q is an operand with the hooks that gemm/shared_tile.cuh states.

#include "gemm/shared_tile.cuh"

namespace ls {

template <class Tile, int COUNT>
struct FirstLines : Tile {
  static constexpr int LINES = COUNT;
};

// The caller commits the copies. A wide head that passes through registers would not fit them all at once.
template <class Tile, int THREADS, class Problem, class Index>
LS_DEVICE void load_queries(const Problem& problem, u32 thread, int batch, Index first_row, u8* tile) {
  using Q = typename Problem::Q;
  constexpr int LINES = !Q::ASYNC && Tile::K_MAJOR && Tile::LINE_LENGTH > 256 ? 16 : Tile::LINES;
#pragma unroll 1
  for (int line = 0; line < Tile::LINES; line += LINES) {
    OperandLoad<Q, FirstLines<Tile, LINES>, THREADS> q;
    q.start(problem, thread, batch, Index(first_row + line), Index(problem.rows()));
    q.template begin<1>(problem, 0, tile + Tile::offset(line, 0), 0, true);
    q.end(problem, tile + Tile::offset(line, 0), 0, true);
  }
}

}  // namespace ls
