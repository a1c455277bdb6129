#pragma once
// The Mma of gemm/packed.cuh for weights in blocks of bytes, as GGUF has them. A column's k-tile is four blocks, which
// reach shared memory as they lie. Codes need not start on a word, and their scale may be read from the same block.
//
// The Problem supplies, besides what gemm/packed.cuh states
//   constants  BLOCK_BYTES; FIRST_CODE, the byte of a block at which its codes begin; IN_HALVES, as in PackedReader
//   Tables     may be BlockValues, whose Values have an Element and the hook value(Value, block)

#include "gemm/packed_mma_sync.cuh"

namespace ls {

template <class Problem>
struct BlockTile {
  static constexpr int COLUMNS_PER_ELEMENT = 1;
  static constexpr u32 LINE_BYTES = PACKED_K_TILE / PACKED_K_BLOCK * Problem::BLOCK_BYTES;
  static constexpr int BYTES = Problem::BLOCK_N * LINE_BYTES;

  // A warp reads 16 bytes of the columns 4 g + j together. So many lines apart, those cover all the banks.
  static constexpr u32 APART = LINE_BYTES % 16 == 0 ? 1 : LINE_BYTES % 8 == 0 ? 2 : 4;
  LS_DEVICE static constexpr u32 line_of(u32 column) {
    return column / 32 * 32 + column % 4 / APART * 8 * APART + column % 32 / 4 * APART + column % APART;
  }
  LS_DEVICE static constexpr u32 column_of(u32 line) {
    return line / 32 * 32 + line / APART % 8 * 4 + line % 32 / (8 * APART) * APART + line % APART;
  }
};

// Neighbouring threads copy neighbouring pieces, though a line has an odd number of them.
template <class Problem, int THREADS>
struct BlockLoad {
  using B = typename Problem::B;
  using Tile = BlockTile<Problem>;
  static constexpr u32 PER_LINE = Tile::LINE_BYTES / B::WIDTH, COPIES = Tile::BYTES / B::WIDTH / THREADS;
  static_assert(COPIES * THREADS * B::WIDTH == Tile::BYTES);
  typename B::Cursor cursors[COPIES];
  u32 first_offset;

  template <class Index>
  LS_DEVICE void start(const Problem& problem, u32 thread, int batch, Index first, Index size) {
    first_offset = thread * B::WIDTH;
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      const u32 piece = i * THREADS + thread;
      const Index column = first + Tile::column_of(piece / PER_LINE);
      cursors[i] = problem.locate(B{}, batch, B::RAGGED ? min_of<Index>(column, size - 1) : column, piece % PER_LINE);
    }
  }

  template <int PARTS>
  LS_DEVICE void begin(const Problem& problem, int, u8* tile, int k_tile, bool live) {
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      const auto from = problem.source(cursors[i], k_tile);
      const u32 place = shared_address(tile) + first_offset + i * THREADS * B::WIDTH;
      copy_async<B::WIDTH>(place, from.pointer, live && from.valid);
    }
  }
};

// The bytes of a block in shared memory. Where blocks start on even bytes, the two of a 16-bit value are one load.
template <class Byte, int BLOCK_BYTES>
struct BlockBytes {
  const u8* start;

  LS_DEVICE Byte operator[](int place) const {
    if constexpr (BLOCK_BYTES % 2) return start[place];
    else return reinterpret_cast<const u16*>(start)[place / 2] >> place % 2 * 8;
  }
};

template <class Problem>
struct BlockReader : PackedReader<Problem, false> {
  using Base = PackedReader<Problem, false>;
  using Tile = BlockTile<Problem>;
  template <int THREADS> using Load = BlockLoad<Problem, THREADS>;
  static constexpr bool IN_HALVES = Problem::IN_HALVES;
  u32 first_line;

  LS_DEVICE BlockReader(u32 first_column)
      : Base(first_column), first_line(Tile::line_of(first_column + Base::column(0)) * Tile::LINE_BYTES) {}

  LS_DEVICE const u8* line(const u8* tile, int i) const {
    return tile + first_line + Tile::line_of(i / 4 * 32 + i % 4) * Tile::LINE_BYTES;
  }

  LS_DEVICE void read(u32 (&words)[Base::COLUMNS][4], const u8* tile, int k_block) const {
    const int first = k_block * Problem::BLOCK_BYTES + Problem::FIRST_CODE;
#pragma unroll
    for (int j = 0; j < 4 * Base::COLUMNS; ++j) {
      const int i = j / 4, pair = j % 4;
      const u32* const at = reinterpret_cast<const u32*>(line(tile, i)) + first / 4 + pair / Base::PAIRS * 4;
      const u32 c = threadIdx.x % 4;
      words[i][pair] = (first % 4 ? __byte_perm(at[c], at[c + 1], 0x3210 + first % 4 * 0x1111) : at[c]) ^ Problem::FLIP;
    }
  }
};

template <class Value, int COLUMNS>
struct BlockValue {
  typename Value::Element values[COLUMNS];
};

// In the place of GroupTables, for values that came with their codes.
template <int WARP_N, class... Values>
struct BlockValues : BlockValue<Values, WARP_N / 8>... {
  static constexpr int BYTES = 0;
  static constexpr bool IN_BLOCKS = true;
  template <class Value> LS_DEVICE auto& of() { return BlockValue<Value, WARP_N / 8>::values; }

  template <class... Unused> LS_DEVICE void start(const Unused&...) {}
  template <class... Unused> LS_DEVICE void request(const Unused&...) {}
  template <class... Unused> LS_DEVICE void fill(const Unused&...) {}

  template <class Problem>
  LS_DEVICE void read(const Problem& problem, const BlockReader<Problem>& reader, const u8* tile, int k_block) {
#pragma unroll
    for (int i = 0; i < WARP_N / 8; ++i) {
      const u8* const block = reader.line(tile, i) + k_block * Problem::BLOCK_BYTES;
      ((of<Values>()[i] = problem.value(Values{}, {block})), ...);
    }
  }

  template <class Problem>
  LS_DEVICE u32 weights(const Problem& problem, u32 word, int field, int i) {
    return bit_cast<u32>(problem.weights(word, field, of<Values>()[i]...));
  }
};

template <class Problem> using BlocksMmaSync = MmaSyncOfReader<Problem, BlockReader<Problem>>;

}  // namespace ls
