#pragma once
// A product whose weights stay packed until they are the tensor cores' A operand, so the result comes out transposed.
// `Mma` is PackedMmaSync, BlocksMmaSync or PackedWgmma. A block's warps form SLICED_K_GROUPS warp groups, each with a
// pipeline and a share of K of its own, and the first adds up their accumulators in order.
//
// The Problem supplies
//   constants  BLOCK_M, BLOCK_N, WARP_N, SLICED_K_GROUPS, STAGES; BITS, PACKED_ALONG_K, FIELD_ORDER and FLIP of
//              the codes; GROUP, the weights along K that share their values
//   work tiles what gemm/work_tiles.cuh states, with k-tiles of PACKED_K_TILE
//   operands   A, zero past the last row, and B, the packed elements. Both are ASYNC operands of gemm/shared_tile.cuh
//   Tables     the GroupTables of gemm/group_values.cuh
//   weights(word, field, values...)  the two weights whose codes are at `field` in each half of `word`
//   epilogue   the hook that gemm/result_tile.cuh states

#include "gemm/group_values.cuh"
#include "gemm/packed_tile.cuh"
#include "arch/half2.cuh"
#include "gemm/result_tile.cuh"
#include "arch/unpack.cuh"

namespace ls {

template <template <class> class MmaOf, class Problem>
struct PackedMatmul {
  using Mma = MmaOf<Problem>;
  using Reader = typename Mma::Reader;
  using TileA = typename Mma::TileA;
  using TileB = typename Reader::Tile;
  using Tables = typename Problem::Tables;
  using Index = typename Problem::Index;
  static constexpr u32 SLICED_K_GROUPS = Problem::SLICED_K_GROUPS, WARP_N = Problem::WARP_N, COLUMNS = WARP_N / 8;
  static constexpr u32 SLICED_K_WARPS = Problem::BLOCK_N / WARP_N, SLICED_K_THREADS = 32 * SLICED_K_WARPS;
  static constexpr int STAGES = Problem::STAGES, STAGE_BYTES = TileA::BYTES + TileB::BYTES;
  static constexpr int AHEAD = STAGES - Mma::STAGES_IN_USE;
  static constexpr int K_BLOCKS = PACKED_K_TILE / PACKED_K_BLOCK, GROUP = Problem::GROUP;
  static constexpr int TABLE_K_TILES = GROUP / (PACKED_K_TILE / TABLE_GROUPS);

  const Problem& problem;
  const WorkTile<Problem> work;
  u8* const memory;  // each warp group's stages, then each warp's tables
  const u32 warp, sliced_k_group = warp / SLICED_K_WARPS, warp_column = warp % SLICED_K_WARPS * WARP_N;
  Mma mma;

  LS_DEVICE void sync_sliced_k_group() const {
    if constexpr (SLICED_K_GROUPS == 1) __syncthreads();
    else asm volatile("bar.sync %0, %1;" ::"r"(sliced_k_group + 1), "n"(SLICED_K_THREADS) : "memory");
  }

  LS_DEVICE void multiply() {
    const u32 k_tiles = work.end_k_tile - work.first_k_tile;
    const int first = work.first_k_tile + k_tiles * sliced_k_group / SLICED_K_GROUPS;
    const int end = work.first_k_tile + k_tiles * (sliced_k_group + 1) / SLICED_K_GROUPS;
    u8* const stages = memory + sliced_k_group * STAGES * STAGE_BYTES;
    constexpr int GRAIN = TileB::COLUMNS_PER_ELEMENT;
    OperandLoad<typename Problem::A, TileA, SLICED_K_THREADS> a;
    typename Reader::template Load<SLICED_K_THREADS> b;
    a.start(problem, threadIdx.x % SLICED_K_THREADS, work.batch, work.row, work.row + Problem::BLOCK_M);
    b.start(problem, threadIdx.x % SLICED_K_THREADS, work.batch, work.column / GRAIN, Index(problem.columns()) / GRAIN);
    const auto request = [&](int k_tile, int offset) {
      b.template begin<1>(problem, 0, stages + offset + TileA::BYTES, k_tile, k_tile < end);
      a.template begin<1>(problem, 0, stages + offset, k_tile, k_tile < end);
      commit_copies();
    };
    static_assert(SLICED_K_GROUPS * (STAGES * STAGE_BYTES + SLICED_K_WARPS * Tables::BYTES) <= Mma::PLANNED_BYTES);
    Tables tables;
    tables.start(problem, memory + SLICED_K_GROUPS * STAGES * STAGE_BYTES + warp * Tables::BYTES, work.batch,
                 work.column + int(warp_column));
    if (first < end) tables.request(problem, first / TABLE_K_TILES);
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) request(first + i, i * STAGE_BYTES);

    const Reader reader(warp_column);
    const auto next = [](int offset) { return offset == (STAGES - 1) * STAGE_BYTES ? 0 : offset + STAGE_BYTES; };
    int k_tile = first, reading = 0, writing = AHEAD * STAGE_BYTES;
#pragma unroll 1
    for (int table = first / TABLE_K_TILES; k_tile < end; ++table) {
      const int stop = min_of(end, (table + 1) * TABLE_K_TILES);
      tables.fill(problem, table);
      if (stop < end) tables.request(problem, table + 1);
#pragma unroll 1
      do {
        wait_copies<AHEAD - 1>();
        mma.publish_copies();
        sync_sliced_k_group();
        request(k_tile + AHEAD, writing);
        multiply_k_tile(reader, tables, stages + reading, u32(k_tile) % TABLE_K_TILES * TABLE_GROUPS / TABLE_K_TILES);
        reading = next(reading), writing = next(writing);
      } while (++k_tile < stop);
    }
    mma.finish();
    wait_copies<0>();
  }

  LS_DEVICE void multiply_k_tile(const Reader& reader, Tables& tables, const u8* stage, u32 first_group) {
#pragma unroll
    for (int k_block = 0; k_block < K_BLOCKS; ++k_block) {
      // Groups of 16 are halves of a k-block. A lane's pairs lie in one half, or else two in each.
      constexpr bool READS_TWICE = GROUP < PACKED_K_BLOCK && !Reader::HAS_ONE_WORD;
      const u32 group = first_group + k_block * PACKED_K_BLOCK / GROUP;
      const u32 half = GROUP < PACKED_K_BLOCK && Reader::HAS_ONE_WORD ? threadIdx.x % 4 / 2 : 0;
      if constexpr (Tables::IN_BLOCKS) tables.read(problem, reader, stage + TileA::BYTES, k_block);
      else if (k_block * PACKED_K_BLOCK % GROUP == 0) tables.template read<Reader>(group + half);
      u32 words[COLUMNS][4], fragments[COLUMNS][4];
      reader.read(words, stage + TileA::BYTES, k_block);
      // Each two columns are a lane's two rows of an A operand, and there are two of those along the k-block.
#pragma unroll
      for (int j = 0; j < 4 * COLUMNS; ++j) {
        const int i = READS_TWICE ? j % COLUMNS : j / 4, pair = READS_TWICE ? j / COLUMNS : j % 4;
        if constexpr (READS_TWICE) {
          if (j == 2 * COLUMNS) tables.template read<Reader>(group + 1);
        }
        const u32 weights = tables.weights(problem, words[i][pair], Reader::field(i, pair), i);
        fragments[i / 2 * 2 + pair / 2][pair % 2 * 2 + i % 2] = weights;
      }
      mma.multiply(fragments, stage, k_block);
    }
  }

  // The accumulators, and then the results, pass through the pipelines' memory.
  LS_DEVICE void reduce_sliced_k() {
    constexpr int VECTORS = sizeof(mma.acc) / 16;
    const auto acc = [&](int i) { return mma.acc[i * 8 / Problem::BLOCK_M] + i * 4 % (Problem::BLOCK_M / 2); };
    const auto place = [&](u32 other, int i) {
      return reinterpret_cast<float*>(memory) +
          (((other - 1) * VECTORS + i) * SLICED_K_THREADS + threadIdx.x % SLICED_K_THREADS) * 4;
    };
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      if (sliced_k_group > 0) {
        store_shared(place(sliced_k_group, i), Vec<float, 4>{acc(i)[0], acc(i)[1], acc(i)[2], acc(i)[3]});
      }
    }
    __syncthreads();
#pragma unroll
    for (int j = 0; j < (SLICED_K_GROUPS - 1) * VECTORS && sliced_k_group == 0; ++j) {
      const auto addends = load_vec<4>(place(j / VECTORS + 1, j % VECTORS));
#pragma unroll
      for (int lane = 0; lane < 4; ++lane) acc(j % VECTORS)[lane] += addends[lane];
    }
  }

  LS_DEVICE void write() const {
    constexpr int ROWS = Problem::BLOCK_M < 16 ? 8 : 16, WIDTH = Reader::ARE_ADJACENT ? 4 : 1;
    using Subtile = EpilogueSubtile<float, WARP_N, ROWS>;
    constexpr u32 SUBTILES = (SLICED_K_GROUPS - 1) * SLICED_K_THREADS * sizeof(mma.acc);
    static_assert(SUBTILES + SLICED_K_WARPS * Subtile::BYTES <= Mma::PLANNED_BYTES);
    const Subtile subtile{reinterpret_cast<float*>(memory + SUBTILES + warp * Subtile::BYTES)};
#pragma unroll
    for (int first = 0; first < Problem::BLOCK_M; first += ROWS) {
      if (Problem::A::RAGGED && work.row + first >= problem.rows()) break;
#pragma unroll
      for (int j = 0; j < ROWS / 4 * COLUMNS; j += WIDTH) {
        const int row = j / COLUMNS / 2 * 8 + j / COLUMNS % 2, i = j % COLUMNS;
        Vec<float, WIDTH> acc;
#pragma unroll
        for (int w = 0; w < WIDTH; ++w) {
          acc[w] = mma.acc[(i + w) / 2][(first + row) / 8 * 4 + (i + w) % 2 * 2 + row % 2];
        }
        store_shared(subtile.at(row + threadIdx.x % 4 * 2, Reader::column(i)), acc);
      }
      __syncwarp();
      subtile.drain(problem, work, work.row + first, work.column + int(warp_column));
      __syncwarp();
    }
  }
};

template <template <class> class Mma, class Problem>
LS_DEVICE void packed_matmul(const Problem& problem) {
  const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // which tells ptxas that all lanes agree
  PackedMatmul<Mma, Problem> kernel{
      problem, WorkTile<Problem>::of(problem, blockIdx.x), Mma<Problem>::memory(), warp};
  kernel.multiply();
  __syncthreads();
  if constexpr (Problem::SLICED_K_GROUPS > 1) kernel.reduce_sliced_k();
  if (kernel.sliced_k_group == 0) kernel.write();
}

}  // namespace ls
