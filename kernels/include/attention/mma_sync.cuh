#pragma once
// Attention without its scores in memory. Warps divide the rows, and step through the keys together: V arrives while
// they multiply by K, and the next K while they multiply by V. `Warp` is TensorCoreAttention or FmaAttention.
// If VALUES_ARE_KEYS, V is the start of each key and K the rest. Then both arrive a KV tile ahead, in two stages.
//
// Besides what attention/softmax.cuh asks for, the Problem supplies
//   constants  THREADS, WARP_M, HEAD_DIM, HEAD_DIM_PITCH, COLUMNS, COLUMN_PITCH, HOLDS_QUERIES, HAS_WIDE_WEIGHTS
//              KEY_PITCH, HEAD_SLICES, VALUES_ARE_KEYS
//              K_STRIDE and V_STRIDE, the elements from one key to the next if cp.async can rely on that, or else 0
//   operands   Q, K and V, with the hooks that gemm/shared_tile.cuh states

#include "attention/queries.cuh"
#include "attention/warps.cuh"

namespace ls {

template <class Tile, int THREADS>
LS_DEVICE void clear_keys_from(u32 first_key, u8* tile) {
  using T = typename Tile::Element;
  const u32 thread = thread_afresh();
  if constexpr (Tile::K_MAJOR) {
#pragma unroll 1
    for (u32 i = first_key * Tile::OUTER + thread; i < Tile::BLOCK_K * Tile::OUTER; i += THREADS) {
      *reinterpret_cast<T*>(tile + Tile::offset(i % Tile::OUTER, i / Tile::OUTER)) = {};
    }
  } else {  // a key is a line, so the order of its chunks does not matter
#pragma unroll
    for (u32 first = 0; first < Tile::BYTES; first += 16 * THREADS) {
      const u32 offset = first + 16 * thread;
      if (offset >= first_key * Tile::LINE_BYTES && offset < Tile::BYTES) {
        store_shared(reinterpret_cast<u32*>(tile + offset), Vec<u32, 4>{});
      }
    }
  }
  __syncthreads();
}

// Evenly spaced keys need one address for all of a thread's copies. The others are immediates, which take no registers.
template <class Operand, class Tile, int THREADS, int STRIDE>
struct KeyLoad : OperandLoad<Operand, Tile, THREADS> {
  template <class Problem>
  LS_DEVICE void request(const Problem& problem, u8* tile, int kv_tile, bool live) {
    if constexpr (STRIDE == 0) {
      this->template begin<1>(problem, 0, tile, kv_tile, live);
    } else if (this->has_work) {
#pragma unroll
      for (int i = 0; i < KeyLoad::COPIES; ++i) {
        const auto* const first = problem.source(this->cursors[i % KeyLoad::PASSES], kv_tile).pointer;
        copy_async<Operand::WIDTH * sizeof(*first)>(shared_address(tile) + this->offset(i),
                                                    first + u64(this->line_step(i)) * STRIDE,
                                                    live && problem.source(this->cursors[i], kv_tile).valid);
      }
    }
  }
};

template <template <class> class Warp, class Problem>
LS_DEVICE void attention(const Problem& problem) {
  using Tiles = AttentionTiles<Problem>;
  using Softmax = OnlineSoftmax<Problem>;
  using Sliced = SlicedScores<Problem>;
  constexpr int THREADS = Problem::THREADS, MMA_TILES = Tiles::MMA_TILES, SLICES = Tiles::SLICES;
  constexpr int WARPS = Problem::BLOCK_M / Problem::WARP_M * SLICES;  // that multiply
  constexpr bool IS_AHEAD = Problem::VALUES_ARE_KEYS, HAS_K = Tiles::FROM_V < Problem::HEAD_DIM;
  constexpr int K_BYTES = HAS_K * Tiles::K::BYTES, STAGE_BYTES = K_BYTES + Tiles::V::BYTES;
  static_assert(Tiles::Q::BYTES + (1 + IS_AHEAD) * STAGE_BYTES + Sliced::BYTES <= Problem::SHARED_BYTES &&
                WARPS * Softmax::Subtile::BYTES <= Problem::SHARED_BYTES);
  u8* const q_tile = shared_memory;
  u8* const stages = q_tile + Tiles::Q::BYTES;
  const Sliced sliced{stages + (1 + IS_AHEAD) * STAGE_BYTES};

  AttentionWorkTile<Problem> work(problem, blockIdx.x);
  KeyLoad<typename Problem::K, typename Tiles::K, THREADS, Problem::K_STRIDE> k;
  KeyLoad<typename Problem::V, typename Tiles::V, THREADS, Problem::V_STRIDE> v;
  load_queries<typename Tiles::Q, THREADS>(problem, threadIdx.x, work.batch, work.first_row, q_tile);
  const auto request_ahead = [&](u8* stage, int kv_tile) {
    if constexpr (HAS_K) k.request(problem, stage, kv_tile, kv_tile < work.end_kv_tile);
    if constexpr (IS_AHEAD) v.request(problem, stage + K_BYTES, kv_tile, kv_tile < work.end_kv_tile);
  };
  const auto end_ahead = [&](u8* stage, int kv_tile) {
    if constexpr (HAS_K) k.end(problem, stage, kv_tile, kv_tile < work.end_kv_tile);
    if constexpr (IS_AHEAD) v.end(problem, stage + K_BYTES, kv_tile, kv_tile < work.end_kv_tile);
  };
  k.start(problem, threadIdx.x, work.batch, 0, Problem::KEY_PITCH);
  v.start(problem, threadIdx.x, work.batch, 0, Problem::COLUMN_PITCH);
  request_ahead(stages, work.first_kv_tile), end_ahead(stages, work.first_kv_tile);
  commit_copies();
  wait_copies<0>();
  __syncthreads();

  // With few rows, as in decoding, the warps that have none only help to load.
  const int warp = threadIdx.x / 32, first_row = warp / SLICES * Problem::WARP_M % Problem::BLOCK_M;
  const bool has_rows = THREADS / 32 == WARPS || warp < WARPS;
  Warp<Problem> mma(q_tile, first_row, warp % SLICES);
  Softmax softmax[MMA_TILES];
  typename Tiles::Acc acc = {};
  u32 stage = 0;

#pragma unroll 1
  for (int kv_tile = work.first_kv_tile, next; kv_tile < work.end_kv_tile; kv_tile = next) {
    next = work.after(kv_tile);
    typename Tiles::Scores weights = {};
    u8* const k_tile = stages + stage;
    u8* const v_tile = k_tile + K_BYTES;
    if constexpr (IS_AHEAD) stage ^= STAGE_BYTES, request_ahead(stages + stage, next);
    else v.request(problem, v_tile, kv_tile, true);
    commit_copies();
    if (has_rows) mma.multiply_keys(weights, k_tile, v_tile), sliced.store(weights, warp);
    if constexpr (!IS_AHEAD) v.end(problem, v_tile, kv_tile, true), wait_copies<0>();
    __syncthreads();

    if constexpr (!IS_AHEAD) request_ahead(k_tile, next), commit_copies();
    if (work.keys_in_use(kv_tile) < Problem::BLOCK_N) {
      clear_keys_from<typename Tiles::V, THREADS>(work.keys_in_use(kv_tile), v_tile);
    }
    if (has_rows) {
      sliced.add_up(weights, warp);
#pragma unroll
      for (int i = 0; i < MMA_TILES; ++i) {
        softmax[i].weigh(problem, work, first_row + 16 * i, kv_tile, weights[i]);
        softmax[i].rescale(acc[i]);
      }
      mma.multiply_values(acc, weights, v_tile);
    }
    end_ahead(stages + stage, next);
    wait_copies<0>();
    __syncthreads();
  }

  // The results leave through the tiles' memory, which with no KV tile a warp may still be reading.
  __syncthreads();
  // With two ways to store, or statistics to use, what they need would not stay in registers through the main loop.
  if constexpr ((Problem::STORES_PARTIALS || Problem::USES_STATISTICS) && Problem::STORES_RESULTS) {
    work.place(problem, block_afresh());
  }
#pragma unroll
  for (int i = 0; has_rows && i < MMA_TILES; ++i) {
    softmax[i].finish(problem, work, first_row + 16 * i, acc[i], shared_memory + warp * Softmax::Subtile::BYTES,
                      warp % SLICES * Tiles::COLUMNS);
  }
}

}  // namespace ls
