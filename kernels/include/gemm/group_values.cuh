#pragma once
// Scales, zero points and whatever else a group of weights shares. Each warp keeps a table of them for its own columns,
// eight groups at a time, and has the next eight on their way in registers. So any layout or formula will do for them,
// and the main loop only reads shared memory.
//
// A Value is an Operand of gemm/shared_tile.cuh that is not ASYNC. Its K counts groups, and its k-tile is a table.

#include "gemm/shared_tile.cuh"

namespace ls {

constexpr int TABLE_GROUPS = 8;

template <class Value, int WARP_N>
struct GroupTable {
  using T = typename Value::Element;
  using Pieces = Cursors<Value, SharedTile<T, WARP_N, TABLE_GROUPS, Value::K_MAJOR>, 32>;
  static constexpr int BYTES = TABLE_GROUPS * WARP_N * sizeof(T);
  static_assert(Value::WIDTH == TABLE_GROUPS, "a piece is one column, or eight columns of one group");
  Pieces pieces;
  typename Value::Raw raw[Pieces::COPIES];
  T* table;
  Vec<T, WARP_N / 8> values;  // of the lane's columns, in the current group

  template <class Problem>
  LS_DEVICE void request(const Problem& problem, int index) {
#pragma unroll
    for (int i = 0; i < Pieces::COPIES; ++i) raw[i] = problem.fetch(pieces.cursors[i], index);
  }

  template <class Problem>
  LS_DEVICE void fill(const Problem& problem, int index) {
#pragma unroll
    for (int i = 0; i < Pieces::COPIES; ++i) {
      const u32 place = i * 32 + threadIdx.x % 32;
      const auto piece = problem.transform(pieces.cursors[i], index, raw[i]);
      if constexpr (Value::K_MAJOR) {
#pragma unroll
        for (int group = 0; group < TABLE_GROUPS; ++group) table[group * WARP_N + place] = piece[group];
      } else {
        store_shared(table + place * 8, piece);
      }
    }
  }

  template <class Reader>
  LS_DEVICE void read(u32 group) {
    constexpr int WIDTH = Reader::ARE_ADJACENT ? 4 : 1;
#pragma unroll
    for (int i = 0; i < WARP_N / 8; i += WIDTH) {
      const auto some = load_vec<WIDTH>(table + group * WARP_N + Reader::column(i));
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) values[i + j] = some[j];
    }
  }
};

template <int WARP_N, class... Values>
struct GroupTables : GroupTable<Values, WARP_N>... {
  static constexpr int BYTES = (GroupTable<Values, WARP_N>::BYTES + ... + 0);
  static constexpr bool IN_BLOCKS = false;
  template <class Value> LS_DEVICE GroupTable<Value, WARP_N>& of() { return *this; }

  template <class Problem, class Index>
  LS_DEVICE void start(const Problem& problem, u8* memory, int batch, Index first_column) {
    (of<Values>().pieces.start(problem, threadIdx.x % 32, batch, first_column, Index(problem.columns())), ...);
    ((of<Values>().table = reinterpret_cast<typename Values::Element*>(memory),
      memory += GroupTable<Values, WARP_N>::BYTES), ...);
  }

  template <class Problem>
  LS_DEVICE void request(const Problem& problem, int index) { (of<Values>().request(problem, index), ...); }

  template <class Problem>
  LS_DEVICE void fill(const Problem& problem, int index) {
    __syncwarp();
    (of<Values>().fill(problem, index), ...);
    __syncwarp();
  }

  template <class Reader>
  LS_DEVICE void read(u32 group) { (of<Values>().template read<Reader>(group), ...); }

  // Two weights of the lane's i-th column.
  template <class Problem>
  LS_DEVICE u32 weights(const Problem& problem, u32 word, int field, int i) {
    return bit_cast<u32>(problem.weights(word, field, of<Values>().values[i]...));
  }
};

}  // namespace ls
