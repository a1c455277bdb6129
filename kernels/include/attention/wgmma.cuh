#pragma once
// The rest of attention/producer.cuh on sm_90a. Warpgroups 0 and 1, the consumers, have 64 rows each. A consumer starts
// this KV tile's Q K^T and the last one's weights V together, and does the softmax while the second runs. The two start
// their products in ping-pong, so that one has the tensor cores during the other's softmax. The next work tile's
// operands arrive while the results leave. If IS_CRAMPED the softmax needs the weights' registers, and waits for them.
//
// The Problem also supplies IS_CRAMPED, and HEAD_SLICES for attention/wgmma_wide.cuh.

#include "attention/producer.cuh"
#include "arch/wgmma.cuh"

namespace ls {

// Its own memory has each consumer warp's subtile of results, or a wide head's hand-over.
template <class Problem>
using WgmmaAttentionProducer = AttentionProducer<
    Problem, 64, Problem::HEAD_SLICES == 1 ? Problem::CONSUMER_WARPS * OnlineSoftmax<Problem>::Subtile::BYTES : 128 * 72, 2>;

template <class Problem>
struct WgmmaAttention : WgmmaAttentionProducer<Problem> {
  using Base = WgmmaAttentionProducer<Problem>;
  using typename Base::Cursor, typename Base::Element, typename Base::WorkTile;
  using typename Base::PanelK, typename Base::TileQ, typename Base::TileV;
  using Base::BLOCK_N, Base::COLUMNS, Base::FROM_V, Base::K_BYTES, Base::K_PANELS, Base::KEYS, Base::V_BYTES, Base::VALUES;
  using Base::keys, Base::values, Base::memory, Base::problem;
  using Softmax = OnlineSoftmax<Problem, Problem::IS_CRAMPED>;
  using Acc = float[COLUMNS / Problem::HEAD_SLICES / 2];

  LS_DEVICE Mbarrier turn(u32 consumer) const { return {this->own_barriers() + 8 * consumer}; }

  LS_DEVICE void init_barriers() const {
    this->init_pipelines(Problem::CONSUMER_WARPS, Problem::CONSUMER_WARPS), turn(0).init(4), turn(1).init(4);
  }

  LS_DEVICE void consume(u32 warp) const {
    const u32 consumer = warp / 4, queries = TileQ::describe(shared_address(memory) + consumer * TileQ::BYTES);
    const int first_row = warp * 16;
    Cursor k_cursor, v_cursor;
    u32 parity = 1 - consumer;  // consumer 0 has the first turn
    this->load_queries(WorkTile(problem, blockIdx.x), consumer);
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
        this->load_queries(WorkTile(problem, index + gridDim.x), consumer);
      }
      softmax.finish(problem, work, first_row, acc, memory + Base::OWN_MEMORY + warp * Softmax::Subtile::BYTES);
      if (!Problem::IS_PERSISTENT) break;
    }
  }

 protected:
  LS_DEVICE static void sync_consumer(u32 consumer) {
    asm volatile("bar.sync %0, 128;" ::"r"(1 + consumer) : "memory");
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
