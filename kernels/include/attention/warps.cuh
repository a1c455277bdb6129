#pragma once
// A warp's two products in attention/mma_sync.cuh: scores = Q K^T, and acc += weights V. It has MMA_TILES of 16 rows.
// With a wide head, HEAD_SLICES warps share those. Each sums over a slice of the head, and has a slice of the columns.

#include "attention/softmax.cuh"
#include "gemm/shared_tile.cuh"
#include "arch/mma.cuh"

namespace ls {

// The head sizes are HEAD_DIM and COLUMNS, rounded up to whole instructions. Lines are longer still: a power of two,
// or with a wide head a multiple of 64.
// To their loaders, K and V are both operands whose sum runs over the keys.
template <class Problem>
struct AttentionTiles {
  using Q = SharedTile<typename Problem::Q::Element, Problem::BLOCK_M, Problem::HEAD_DIM_PITCH, Problem::Q::K_MAJOR>;
  using K = SharedTile<typename Problem::K::Element, Problem::KEY_PITCH, Problem::BLOCK_N, Problem::K::K_MAJOR>;
  using V = SharedTile<typename Problem::V::Element, Problem::COLUMN_PITCH, Problem::BLOCK_N, Problem::V::K_MAJOR>;
  using KOverHeadDim = SharedTile<typename K::Element, Problem::BLOCK_N, Problem::KEY_PITCH, !K::K_MAJOR>;
  // If VALUES_ARE_KEYS, so much of each key is read from V's tile, and K has the rest.
  static constexpr int FROM_V = Problem::VALUES_ARE_KEYS ? Problem::COLUMNS : 0;
  using VOverHeadDim = SharedTile<typename V::Element, Problem::BLOCK_N, Problem::COLUMN_PITCH, !V::K_MAJOR>;
  static constexpr int MMA_TILES = Problem::WARP_M / 16, SLICES = Problem::HEAD_SLICES;
  static constexpr int COLUMNS = Problem::COLUMNS / SLICES;  // of one warp
  using Scores = float[MMA_TILES][Problem::BLOCK_N / 2];
  using Acc = float[MMA_TILES][COLUMNS / 2];
};

// Where the warps that share rows add up their slices of the dot products. All add in one order, so all agree.
template <class Problem>
struct SlicedScores {
  using Tiles = AttentionTiles<Problem>;
  static constexpr int SLICES = Tiles::SLICES, PER_TILE = Problem::BLOCK_N / 8, VECTORS = Tiles::MMA_TILES * PER_TILE;
  static constexpr int BYTES = SLICES > 1 ? SLICES * Problem::BLOCK_M * Problem::BLOCK_N * 4 : 0;
  u8* memory;

  LS_DEVICE float* at(u32 warp, int vector) const {
    return reinterpret_cast<float*>(memory) + ((warp * VECTORS + vector) * 32 + threadIdx.x % 32) * 4;
  }

  LS_DEVICE void store(const typename Tiles::Scores& scores, u32 warp) const {
#pragma unroll
    for (int i = 0; SLICES > 1 && i < VECTORS; ++i) {
      const float* const four = scores[i / PER_TILE] + i % PER_TILE * 4;
      store_shared(at(warp, i), Vec<float, 4>{four[0], four[1], four[2], four[3]});
    }
  }

  // After a barrier.
  LS_DEVICE void add_up(typename Tiles::Scores& scores, u32 warp) const {
#pragma unroll
    for (int i = 0; SLICES > 1 && i < VECTORS; ++i) {
      float* const four = scores[i / PER_TILE] + i % PER_TILE * 4;
#pragma unroll
      for (int slice = SLICES == 2; slice < SLICES; ++slice) {  // of two, either may come first
        const auto part = load_vec<4>(at(SLICES == 2 ? warp ^ 1 : warp / SLICES * SLICES + slice, i));
#pragma unroll
        for (int j = 0; j < 4; ++j) four[j] = slice == 0 ? part[j] : four[j] + part[j];
      }
    }
  }
};

// 16-bit operands, or float32 ones as tf32. With HOLDS_QUERIES, those stay in registers.
template <class Problem>
struct TensorCoreAttention {
  using Tiles = AttentionTiles<Problem>;
  using Element = typename Tiles::Q::Element;
  using Weight = typename Tiles::V::Element;
  static constexpr int MMA_TILES = Tiles::MMA_TILES, SLICES = Tiles::SLICES;
  static constexpr int K_BLOCKS = Problem::HEAD_DIM * sizeof(Element) / 32 / SLICES;  // the slices take them in turn
  static constexpr bool IS_TF32 = sizeof(Element) == 4;

  FragmentReader<typename Tiles::Q, true> q_reader;
  FragmentReader<typename Tiles::KOverHeadDim, false> k_reader{0};
  FragmentReader<typename Tiles::VOverHeadDim, false> start_reader{0};
  const u8* q_tile;
  int first_column;
  u32 queries[K_BLOCKS][MMA_TILES][4];

  LS_DEVICE TensorCoreAttention(const u8* q_tile, int first_row, int slice)
      : q_reader(first_row), q_tile(q_tile), first_column(slice * Tiles::COLUMNS) {
    if constexpr (SLICES > 1) skip(q_reader, slice), skip(k_reader, slice), skip(start_reader, slice);
#pragma unroll
    for (int k_block = 0; Problem::HOLDS_QUERIES && k_block < K_BLOCKS; ++k_block) read_queries(k_block);
  }

  LS_DEVICE void multiply_keys(typename Tiles::Scores& scores, const u8* k_tile, const u8* v_tile) {
    constexpr int FROM_V = Tiles::FROM_V * sizeof(Element) / 32;
#pragma unroll
    for (int k_block = 0; k_block < K_BLOCKS; ++k_block) {
      if (!Problem::HOLDS_QUERIES) read_queries(k_block);
#pragma unroll
      for (int key = 0; key < Problem::BLOCK_N; key += 16) {
        u32 keys[1][4];
        if (k_block * SLICES < FROM_V) start_reader.read(keys[0], v_tile, key, k_block * SLICES);
        else k_reader.read(keys[0], k_tile, key, k_block * SLICES - FROM_V);
        if constexpr (IS_TF32) round_to_tf32(keys);
        multiply<Element>(scores, key, queries[k_block], keys[0]);
      }
    }
  }

  LS_DEVICE void multiply_values(typename Tiles::Acc& acc, const typename Tiles::Scores& weights, const u8* v_tile) {
    if constexpr (IS_TF32) multiply_tf32_values(acc, weights, v_tile);
    else multiply_16_bit_values(acc, weights, v_tile);
  }

 private:
  template <class Tile, bool IS_A>
  LS_DEVICE static void skip(FragmentReader<Tile, IS_A>& reader, int k_blocks) {
    const u32 k = k_blocks * reader.K_BLOCK;
    reader.base = Tile::K_MAJOR ? Tile::moved(reader.base, 0, k) : Tile::moved(reader.base, k, 0);
  }

  LS_DEVICE void read_queries(int k_block) {
#pragma unroll
    for (int i = 0; i < MMA_TILES; ++i) q_reader.read(queries[k_block][i], q_tile, i * 16, k_block * SLICES);
    if constexpr (IS_TF32) round_to_tf32(queries[k_block]);
  }

  // Adds a * b to the 16 columns from `column`.
  template <class T, int COUNT>
  LS_DEVICE static void multiply(float (&c)[MMA_TILES][COUNT], int column, const u32 (&a)[MMA_TILES][4],
                                 const u32 (&b)[4]) {
#pragma unroll
    for (int i = 0; i < 2 * MMA_TILES; ++i) {
      mma(T{}, T{}, c[i % MMA_TILES] + column / 2 + i / MMA_TILES * 4, a[i % MMA_TILES], b + i / MMA_TILES * 2);
    }
  }

  // Two neighbouring 16 x 8 results are, as they lie, one A operand. Weights that the function does not round to
  // 16 bits go in twice: rounded, and then what that lost.
  LS_DEVICE void multiply_16_bit_values(typename Tiles::Acc& acc, const typename Tiles::Scores& weights,
                                        const u8* v_tile) const {
    const FragmentReader<typename Tiles::V, false> v_reader(first_column);
#pragma unroll
    for (int k_block = 0; k_block < Problem::BLOCK_N / 16; ++k_block) {
      u32 rounded[MMA_TILES][4], lost[MMA_TILES][4];
#pragma unroll
      for (int i = 0; i < MMA_TILES * 4; ++i) {
        const float* const pair = weights[i / 4] + k_block * 8 + i % 4 * 2;
        rounded[i / 4][i % 4] = half2_bits<Weight>(pair[0], pair[1]);
        if constexpr (Problem::HAS_WIDE_WEIGHTS) {
          lost[i / 4][i % 4] = half2_bits<Weight>(pair[0] - round_to<Weight>(pair[0]),
                                                  pair[1] - round_to<Weight>(pair[1]));
        }
      }
#pragma unroll
      for (int column = 0; column < Tiles::COLUMNS; column += 16) {
        u32 values[4];
        v_reader.read(values, v_tile, column, k_block);
        multiply<Weight>(acc, column, rounded, values);
        if constexpr (Problem::HAS_WIDE_WEIGHTS) multiply<Weight>(acc, column, lost, values);
      }
    }
  }

  // The instruction wants keys t and t + 4 where a lane has 2t and 2t + 1. A sum does not mind, if V is read alike.
  LS_DEVICE void multiply_tf32_values(typename Tiles::Acc& acc, const typename Tiles::Scores& weights,
                                      const u8* v_tile) const {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int key = 0; key < Problem::BLOCK_N; key += 8) {
      u32 a[MMA_TILES][4];
#pragma unroll
      for (int i = 0; i < MMA_TILES * 4; ++i) {
        a[i / 4][i % 4] = __float_as_uint(weights[i / 4][key / 2 + i % 2 * 2 + i % 4 / 2]);
      }
      round_to_tf32(a);
#pragma unroll
      for (int column = 0; column < Tiles::COLUMNS; column += 16) {
        u32 values[1][4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const u32 base = Tiles::V::offset(lane % 4 * 2 + i % 2, first_column + lane / 4);
          values[0][i] = *reinterpret_cast<const u32*>(v_tile + Tiles::V::moved(base, key, column + i / 2 * 8));
        }
        round_to_tf32(values);
        multiply<float>(acc, column, a, values[0]);
      }
    }
  }
};

// float32 operands, whose lines run along the head. The registers are laid out as the tensor cores' are.
template <class Problem>
struct FmaAttention {
  using Tiles = AttentionTiles<Problem>;
  static constexpr int ROWS = 2 * Tiles::MMA_TILES;  // of one thread, 8 apart
  const u8* q_tile;
  int first_row, slice;

  LS_DEVICE FmaAttention(const u8* q_tile, int first_row, int slice) : q_tile(q_tile), first_row(first_row), slice(slice) {}

  LS_DEVICE void multiply_keys(typename Tiles::Scores& scores, const u8* k_tile, const u8* v_tile) const {
    const u32 lane = threadIdx.x % 32;
#pragma unroll 2
    for (int d = 4 * slice; d < Problem::HEAD_DIM; d += 4 * Tiles::SLICES) {
      Vec<float, 4> queries[ROWS];
#pragma unroll
      for (int i = 0; i < ROWS; ++i) queries[i] = read<4>(q_tile + Tiles::Q::offset(first_row + 8 * i + lane / 4, d));
#pragma unroll
      for (int j = 0; j < Problem::BLOCK_N / 4; ++j) {
        const u32 line = j / 2 * 8 + lane % 4 * 2 + j % 2;
        const auto key = read<4>(Tiles::FROM_V > 0 && d < Tiles::FROM_V ? v_tile + Tiles::V::offset(line, d)
                                                                        : k_tile + Tiles::K::offset(line, d - Tiles::FROM_V));
#pragma unroll
        for (int i = 0; i < ROWS * 4; ++i) element(scores, i / 4, j) += queries[i / 4][i % 4] * key[i % 4];
      }
    }
  }

  // Each of a row's four lanes has the weights of two keys in every eight, and lends them to the others in turn.
  LS_DEVICE void multiply_values(typename Tiles::Acc& acc, typename Tiles::Scores& weights, const u8* v_tile) const {
#pragma unroll 1
    for (int lender = 0; lender < 4; ++lender) {
#pragma unroll
      for (int j = 0; j < Problem::BLOCK_N / 4; ++j) {
        float weight[ROWS];
#pragma unroll
        for (int i = 0; i < ROWS; ++i) weight[i] = __shfl_sync(~0u, element(weights, i, j), lender, 4);
        const u32 base = Tiles::V::offset(lender * 2 + j % 2, slice * Tiles::COLUMNS + threadIdx.x % 4 * 2);
#pragma unroll
        for (int column = 0; column < Tiles::COLUMNS; column += 8) {
          const auto values = read<2>(v_tile + Tiles::V::moved(base, j / 2 * 8, column));
#pragma unroll
          for (int i = 0; i < ROWS * 2; ++i) element(acc, i / 2, column / 4 + i % 2) += weight[i / 2] * values[i % 2];
        }
      }
    }
  }

 private:
  template <int N>
  LS_DEVICE static Vec<float, N> read(const u8* address) {
    return load_vec<N>(reinterpret_cast<const float*>(address));
  }

  // The thread's j-th column of its i-th row.
  template <int COUNT>
  LS_DEVICE static float& element(float (&tiles)[ROWS / 2][COUNT], int i, int j) {
    return tiles[i / 2][j / 2 * 4 + i % 2 * 2 + j % 2];
  }
};

}  // namespace ls
