#pragma once
// Attention for sm_90a. One warp of warpgroup 2, the producer, has TMA fill a pipeline of K and one of V. Warpgroups 0
// and 1, the consumers, have 64 rows each. A consumer starts this KV tile's Q K^T and the last one's weights V
// together, and does the softmax while the second runs. The two start their products in ping-pong, so that one has the
// tensor cores during the other's softmax. If IS_PERSISTENT a block takes several work tiles, and the next one's
// operands arrive while the results leave. If IS_CRAMPED the softmax needs the weights' registers, and waits for them.
//
// Besides what attention/softmax.cuh asks for, the Problem supplies
//   constants  HEAD_DIM, HEAD_DIM_PITCH, COLUMNS (a multiple of 64), STAGES, IS_PERSISTENT, IS_CRAMPED
//              HEAD_SLICES and VALUES_ARE_KEYS, for attention/wgmma_wide.cuh
//   operands   Q, K-major, with the hooks that gemm/shared_tile.cuh states

#include "attention/queries.cuh"
#include "attention/softmax.cuh"
#include "arch/tma.cuh"
#include "arch/wgmma.cuh"
#include "warp_specialised.cuh"

namespace ls {

template <class Problem>
struct WgmmaAttention {
  using Element = typename Problem::Q::Element;
  using Softmax = OnlineSoftmax<Problem, Problem::IS_CRAMPED>;
  using WorkTile = AttentionWorkTile<Problem>;
  LS_HOOK(true, key_coordinates, AnyCoordinates(int batch, int box, int panel));  // of 64 keys by 64 of the head
  LS_HOOK(true, value_coordinates, AnyCoordinates(int batch, int box, int panel));
  static constexpr u32 BLOCK_N = Problem::BLOCK_N, COLUMNS = Problem::COLUMNS, STAGES = Problem::STAGES, CLUSTER = 1;
  static constexpr u32 BOX_BYTES = 64 * 128, BOXES = BLOCK_N / 64, V_PANELS = COLUMNS / 64;
  static constexpr u32 FROM_V = Problem::VALUES_ARE_KEYS ? V_PANELS : 0, K_PANELS = (Problem::HEAD_DIM + 63) / 64 - FROM_V;

  // Q and K lie in panels of 64 of the head dimension. V lies in tiles of 64 keys, which wgmma reads MN-major.
  struct TileQ : SwizzledTile<Element, 64, true> {
    static constexpr int LINE_LENGTH = Problem::HEAD_DIM_PITCH, BYTES = 64 * LINE_LENGTH * 2;
  };
  using PanelK = SwizzledTile<Element, BLOCK_N, true>;
  using TileV = SwizzledTile<Element, COLUMNS, false>;
  static constexpr u32 K_BYTES = K_PANELS * PanelK::BYTES;
  static constexpr u32 V_BYTES = BOXES * TileV::BYTES, KEYS = Problem::BLOCK_M / 64 * TileQ::BYTES;
  static constexpr u32 VALUES = KEYS + STAGES * K_BYTES, SUBTILES = VALUES + STAGES * V_BYTES;
  static constexpr u32 HAND_OVER_BYTES = 128 * 72;  // which lie where the subtiles would
  static constexpr u32 BARRIERS =
      SUBTILES + (Problem::HEAD_SLICES > 1 ? HAND_OVER_BYTES : Problem::CONSUMER_WARPS * Softmax::Subtile::BYTES);
  static constexpr u32 BARRIER_COUNT = 4 * STAGES + 3;

  const Problem& problem;
  u8* memory;  // Q, the stages of K, those of V, each consumer warp's results, then the barriers

  using Acc = float[COLUMNS / Problem::HEAD_SLICES / 2];
  using Stages = Pipeline<STAGES>;
  using Cursor = typename Stages::Cursor;
  LS_DEVICE Stages keys() const { return {shared_address(memory) + BARRIERS}; }
  LS_DEVICE Stages values() const { return {keys().end()}; }
  LS_DEVICE Mbarrier turn(u32 consumer) const { return {values().end() + 8 * consumer}; }
  LS_DEVICE Mbarrier last_values() const { return turn(2); }

  LS_DEVICE void init_barriers() const {
    keys().init(1, Problem::CONSUMER_WARPS), values().init(1, Problem::CONSUMER_WARPS);
    turn(0).init(4), turn(1).init(4), last_values().init(1);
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

  LS_DEVICE void consume(u32 warp) const {
    const u32 consumer = warp / 4, queries = TileQ::describe(shared_address(memory) + consumer * TileQ::BYTES);
    const int first_row = warp * 16;
    Cursor k_cursor, v_cursor;
    u32 parity = 1 - consumer;  // consumer 0 has the first turn
    load_queries(WorkTile(problem, blockIdx.x), consumer);
#pragma unroll 1
    for (u32 index = blockIdx.x; index < WorkTile::count(problem); index += gridDim.x) {
      const WorkTile work(problem, index);
      Softmax softmax;
      float acc[COLUMNS / 2] = {}, scores[BLOCK_N / 2];
      u32 weights[BLOCK_N / 16][4];
      wait_copies<0>(), fence_async_proxy(), sync_consumer(consumer);

      if (work.first_kv_tile < work.end_kv_tile) {
        start_qk(scores, queries, k_cursor);
        wait_wgmmas<0>(), pin(scores);
        keys().release(k_cursor.stage), k_cursor.next();
        softmax.weigh(problem, work, first_row, work.first_kv_tile, scores);
        round_weights(weights, scores);
        // With just two KV tiles the compiler would drop the loop, and then keep both tiles' scores in registers.
#pragma unroll 1
        for (int kv_tile = opaque(work.after(work.first_kv_tile)); kv_tile < work.end_kv_tile;
             kv_tile = work.after(kv_tile), parity ^= 1) {
          turn(consumer).wait(parity);
          start_qk(scores, queries, k_cursor);
          start_pv(acc, weights, v_cursor);
          turn(1 - consumer).arrive(threadIdx.x % 32 == 0);
          wait_wgmmas<1>(), pin(scores);
          keys().release(k_cursor.stage), k_cursor.next();
          if constexpr (Problem::IS_CRAMPED) end_pv(acc, weights, v_cursor);
          softmax.weigh(problem, work, first_row, kv_tile, scores);
          if constexpr (!Problem::IS_CRAMPED) {
            // ptxas would move the next wait ahead of the softmax. It cannot cross this loop, which ends at once.
            pin(scores), values().wait(v_cursor);
            end_pv(acc, weights, v_cursor);
          }
          softmax.rescale(acc);
          round_weights(weights, scores);
        }
        start_pv(acc, weights, v_cursor);
        end_pv(acc, weights, v_cursor);
      }
      if (Problem::IS_PERSISTENT && index + gridDim.x < WorkTile::count(problem)) {
        sync_consumer(consumer);
        load_queries(WorkTile(problem, index + gridDim.x), consumer);
      }
      softmax.finish(problem, work, first_row, acc, memory + SUBTILES + warp * Softmax::Subtile::BYTES);
      if (!Problem::IS_PERSISTENT) break;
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

  LS_DEVICE static void sync_consumer(u32 consumer) {
    asm volatile("bar.sync %0, 128;" ::"r"(1 + consumer) : "memory");
  }

  LS_DEVICE void load_queries(const WorkTile& work, u32 consumer) const {
    ls::load_queries<TileQ, 128>(problem, thread_afresh() % 128, work.batch, work.first_row + int(consumer * 64),
                                 memory + consumer * TileQ::BYTES);
    commit_copies();
  }

  LS_DEVICE void start_qk(float (&scores)[BLOCK_N / 2], u32 queries, Cursor cursor) const {
    const u32 stage = PanelK::describe(shared_address(memory) + KEYS + cursor.stage * K_BYTES);
    const u32 start = PanelK::describe(shared_address(memory) + VALUES + cursor.stage * V_BYTES);
    if constexpr (K_PANELS > 0) keys().wait(cursor);
    if constexpr (FROM_V > 0) values().wait(cursor);
    begin_wgmmas();
#pragma unroll
    for (int k_block = 0; k_block < Problem::HEAD_DIM / 16; ++k_block) {
      const int panel = k_block / 4 - FROM_V;
      wgmma<false, false>(Element{}, scores, TileQ::descriptor(queries, k_block / 4 * 64, k_block % 4),
                          PanelK::descriptor(panel < 0 ? start : stage, (panel < 0 ? k_block / 4 : panel) * BLOCK_N,
                                             k_block % 4), k_block > 0);
    }
    commit_wgmmas();
  }

  LS_DEVICE void start_pv(Acc& acc, u32 (&weights)[BLOCK_N / 16][4], Cursor cursor, u32 first_column = 0) const {
    const u32 stage = TileV::describe(shared_address(memory) + VALUES + cursor.stage * V_BYTES + first_column * 128);
    values().wait(cursor);
    pin(acc), pin(weights), begin_wgmmas();
#pragma unroll
    for (int k_block = 0; k_block < BLOCK_N / 16; ++k_block) {
      wgmma<true>(Element{}, acc, weights[k_block], TileV::descriptor(stage, k_block / 4 * COLUMNS, k_block % 4));
    }
    commit_wgmmas();
  }

  LS_DEVICE void end_pv(Acc& acc, u32 (&weights)[BLOCK_N / 16][4], Cursor& cursor) const {
    wait_wgmmas<0>(), pin(acc), pin(weights);
    values().release(cursor.stage), cursor.next();
  }

  LS_DEVICE static void round_weights(u32 (&weights)[BLOCK_N / 16][4], const float (&exact)[BLOCK_N / 2]) {
#pragma unroll
    for (int i = 0; i < BLOCK_N / 4; ++i) weights[i / 4][i % 4] = half2_bits<Element>(exact[2 * i], exact[2 * i + 1]);
  }
};

}  // namespace ls
