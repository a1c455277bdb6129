#pragma once
// What the attention kernels whose warps have roles share: their operands in shared memory, and how those get there.
// One warp, the producer, has TMA fill a pipeline of K and one of V. Each warpgroup of consumers loads its own tile of
// TILE_ROWS queries. If IS_PERSISTENT a block takes several work tiles.
//
// Besides what attention/softmax.cuh asks for, the Problem supplies
//   constants  HEAD_DIM, HEAD_DIM_PITCH, COLUMNS (a multiple of 64), STAGES, IS_PERSISTENT
//              VALUES_ARE_KEYS, for attention/wgmma_wide.cuh
//   operands   Q, K-major, with the hooks that gemm/shared_tile.cuh states

#include "attention/queries.cuh"
#include "attention/softmax.cuh"
#include "arch/tma.cuh"
#include "warp_specialised.cuh"

namespace ls {

// The kernel has OWN_BYTES of shared memory from OWN_MEMORY, and OWN_BARRIERS barriers from own_barriers().
template <class Problem, int TILE_ROWS, u32 OWN_BYTES, u32 OWN_BARRIERS>
struct AttentionProducer {
  using Element = typename Problem::Q::Element;
  using WorkTile = AttentionWorkTile<Problem>;
  LS_HOOK(true, key_coordinates, AnyCoordinates(int batch, int box, int panel));  // of 64 keys by 64 of the head
  LS_HOOK(true, value_coordinates, AnyCoordinates(int batch, int box, int panel));
  static constexpr u32 BLOCK_N = Problem::BLOCK_N, COLUMNS = Problem::COLUMNS, STAGES = Problem::STAGES, CLUSTER = 1;
  static constexpr u32 BOX_BYTES = 64 * 128, BOXES = BLOCK_N / 64, V_PANELS = COLUMNS / 64;
  static constexpr u32 FROM_V = Problem::VALUES_ARE_KEYS ? V_PANELS : 0, K_PANELS = (Problem::HEAD_DIM + 63) / 64 - FROM_V;

  // Q and K lie in panels of 64 of the head dimension. V lies in tiles of 64 keys, which are read MN-major.
  struct TileQ : SwizzledTile<Element, TILE_ROWS, true> {
    static constexpr int LINE_LENGTH = Problem::HEAD_DIM_PITCH, BYTES = TILE_ROWS * LINE_LENGTH * 2;
  };
  using PanelK = SwizzledTile<Element, BLOCK_N, true>;
  using TileV = SwizzledTile<Element, COLUMNS, false>;
  static constexpr u32 K_BYTES = K_PANELS * PanelK::BYTES, V_BYTES = BOXES * TileV::BYTES;
  static constexpr u32 KEYS = Problem::BLOCK_M / TILE_ROWS * TileQ::BYTES, VALUES = KEYS + STAGES * K_BYTES;
  static constexpr u32 OWN_MEMORY = VALUES + STAGES * V_BYTES, BARRIERS = OWN_MEMORY + OWN_BYTES;
  static constexpr u32 BARRIER_COUNT = 4 * STAGES + 1 + OWN_BARRIERS;

  const Problem& problem;
  u8* memory;  // Q, the stages of K, those of V, the kernel's own, then the barriers

  using Stages = Pipeline<STAGES>;
  using Cursor = typename Stages::Cursor;
  LS_DEVICE Stages keys() const { return {shared_address(memory) + BARRIERS}; }
  LS_DEVICE Stages values() const { return {keys().end()}; }
  LS_DEVICE Mbarrier last_values() const { return {values().end()}; }
  LS_DEVICE u32 own_barriers() const { return values().end() + 8; }

  // With the arrivals that free a stage.
  LS_DEVICE void init_pipelines(u32 key_readers, u32 value_readers) const {
    keys().init(1, key_readers), values().init(1, value_readers), last_values().init(1);
  }

  // K stays a KV tile ahead of V, as the consumers need them.
  LS_DEVICE void produce(u32 warp) const {
    if (warp != 0) return;
    Cursor k_cursor, v_cursor;
    u32 cleared = 0;
#pragma unroll 1
    for (u32 index = blockIdx.x; index < WorkTile::count(problem); index += gridDim.x) {
      const WorkTile work(problem, index);
      if (work.first_kv_tile < work.end_kv_tile) load_keys(k_cursor, work, work.first_kv_tile);
#pragma unroll 1
      for (int kv_tile = work.first_kv_tile; kv_tile < work.end_kv_tile; kv_tile = work.after(kv_tile)) {
        if (work.after(kv_tile) < work.end_kv_tile) load_keys(k_cursor, work, work.after(kv_tile));
        load_values(v_cursor, work, kv_tile, cleared);
      }
    }
  }

 protected:
  LS_DEVICE void load_keys(Cursor& cursor, const WorkTile& work, int kv_tile) const {
    const Mbarrier full = keys().acquire(cursor);
    if (elect_one()) {
      full.arrive_expecting(K_BYTES);
#pragma unroll
      for (u32 i = 0; i != K_PANELS * BOXES; ++i) {
        load_box<1>(shared_address(memory) + KEYS + cursor.stage * K_BYTES + i * BOX_BYTES,
                    problem.key_coordinates(work.batch, kv_tile * BOXES + i % BOXES, i / BOXES), full);
      }
    }
    __syncwarp();
    cursor.next();
  }

  // The one KV tile that runs past the rows' keys lands on a barrier of its own, and is cleared before it is handed on.
  LS_DEVICE void load_values(Cursor& cursor, const WorkTile& work, int kv_tile, u32& cleared) const {
    u8* const stage = memory + VALUES + cursor.stage * V_BYTES;
    const u32 in_use = work.keys_in_use(kv_tile), lane = threadIdx.x % 32;
    const Mbarrier full = values().acquire(cursor), landed = in_use < BLOCK_N ? last_values() : full;
    if (elect_one()) {
      landed.arrive_expecting(V_BYTES);
#pragma unroll
      for (u32 i = 0; i < V_BYTES / BOX_BYTES; ++i) {
        load_box<1>(shared_address(stage) + i * BOX_BYTES,
                    problem.value_coordinates(work.batch, kv_tile * BOXES + i / V_PANELS, i % V_PANELS), landed);
      }
    }
    __syncwarp();
    cursor.next();
    if (in_use == BLOCK_N) return;
    landed.wait(cleared++ % 2);
#pragma unroll 1
    for (u32 key = in_use + lane / 8; key < BLOCK_N; key += 4) {
#pragma unroll
      for (u32 column = 0; column < COLUMNS; column += 64) {
        u8* const chunk = stage + key / 64 * TileV::BYTES + TileV::offset(key % 64, column + lane % 8 * 8);
        store_shared(reinterpret_cast<u32*>(chunk), Vec<u32, 4>{});
      }
    }
    fence_async_proxy();
    __syncwarp();
    full.arrive(lane == 0);
  }

  LS_DEVICE void load_queries(const WorkTile& work, u32 consumer) const {
    ls::load_queries<TileQ, 128>(problem, thread_afresh() % 128, work.batch,
                                 work.first_row + int(consumer * TILE_ROWS), memory + consumer * TileQ::BYTES);
    commit_copies();
  }
};

}  // namespace ls
