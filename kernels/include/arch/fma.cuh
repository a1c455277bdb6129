#pragma once
// A warp's share of a tile without tensor cores. Its threads form a 4 x 8 grid, each with a small
// block of the result in registers.

namespace ls {

LS_DEVICE float multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
LS_DEVICE double multiply_add(double a, double b, double c) { return fma(a, b, c); }
template <class T> LS_DEVICE T multiply_add(T a, T b, T c) { return wrap_add(wrap_mul(a, b), c); }

// One thread's COUNT rows or columns, among THREADS threads, read 16 bytes at a time.
template <class Tile, int COUNT, int THREADS>
struct VectorReader {
  using T = typename Tile::Element;
  static constexpr int K_BLOCK = 16 / sizeof(T);
  u32 base;

  // Neighbouring threads take neighbouring chunks or lines, which never share a bank.
  LS_DEVICE static constexpr u32 place(u32 thread, u32 i) {
    return Tile::K_MAJOR ? thread + i * THREADS : (thread + i / K_BLOCK * THREADS) * K_BLOCK + i % K_BLOCK;
  }

  LS_DEVICE VectorReader(u32 first, u32 thread)
      : base(Tile::K_MAJOR ? Tile::offset(first + place(thread, 0), 0) : Tile::offset(0, first + place(thread, 0))) {}

  LS_DEVICE void read(T (&values)[COUNT][K_BLOCK], const u8* tile, int k_block) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int k = i % K_BLOCK, first = i - k;
      const u32 offset = Tile::K_MAJOR ? Tile::moved(base, place(0, i), k_block * K_BLOCK)
                                       : Tile::moved(base, k_block * K_BLOCK + k, place(0, first));
      const auto chunk = load_vec<K_BLOCK>(reinterpret_cast<const T*>(tile + offset));
#pragma unroll
      for (int lane = 0; lane < K_BLOCK; ++lane) {
        (Tile::K_MAJOR ? values[i][lane] : values[first + lane][k]) = chunk[lane];
      }
    }
  }
};

template <class Problem, class TileA, class TileB, int ROWS, int COLUMNS>
struct FmaWarp {
  using Accumulator = typename Problem::Accumulator;
  static constexpr int OWN_ROWS = ROWS / 4, OWN_COLUMNS = COLUMNS / 8;
  using ReaderA = VectorReader<TileA, OWN_ROWS, 4>;
  using ReaderB = VectorReader<TileB, OWN_COLUMNS, 8>;
  static constexpr int K_BLOCK = ReaderA::K_BLOCK, K_BLOCKS = TileA::BLOCK_K / K_BLOCK;
  struct Fragments {
    Accumulator a[OWN_ROWS][K_BLOCK], b[OWN_COLUMNS][K_BLOCK];
  };

  ReaderA a_reader;
  ReaderB b_reader;
  Accumulator acc[OWN_ROWS][OWN_COLUMNS] = {};

  LS_DEVICE FmaWarp(u32 first_row, u32 first_column)
      : a_reader(first_row, threadIdx.x % 32 / 8), b_reader(first_column, threadIdx.x % 8) {}

  LS_DEVICE void load(Fragments& fragments, const u8* a_tile, const u8* b_tile, int k_block) const {
    a_reader.read(fragments.a, a_tile, k_block);
    b_reader.read(fragments.b, b_tile, k_block);
  }

  LS_DEVICE void multiply(const Fragments& fragments) {
#pragma unroll
    for (int k = 0; k < K_BLOCK; ++k) {
#pragma unroll
      for (int i = 0; i < OWN_ROWS; ++i) {
#pragma unroll
        for (int j = 0; j < OWN_COLUMNS; ++j) acc[i][j] = multiply_add(fragments.a[i][k], fragments.b[j][k], acc[i][j]);
      }
    }
  }

  // Writes rows 16 * index to 16 * index + 15, of which each thread has four.
  template <class Subtile>
  LS_DEVICE void write(const Subtile& subtile, int index) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < OWN_COLUMNS; ++j) {
        *subtile.at(ReaderA::place(threadIdx.x % 32 / 8, i), ReaderB::place(threadIdx.x % 8, j)) =
            acc[index * 4 + i][j];
      }
    }
  }
};

}  // namespace ls
