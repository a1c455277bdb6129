#pragma once
// Attention for sm_90a with a head too wide for one warpgroup's registers. The two consumers share 64 rows, and have
// half of the columns each. Consumer 0 does Q K^T and the softmax, and hands the weights on through shared memory.
// If VALUES_ARE_KEYS, V is the start of each key and K the rest: a panel of V serves Q K^T too, read K-major.
//
// The Problem supplies what attention/wgmma.cuh asks for, with HEAD_SLICES = 2 and KV tiles of 64 keys.

#include "attention/wgmma.cuh"

namespace ls {

template <class Problem>
struct WideWgmmaAttention : WgmmaAttention<Problem> {
  using Base = WgmmaAttention<Problem>;
  using typename Base::Acc;
  using typename Base::Cursor;
  using typename Base::Softmax;
  using typename Base::WorkTile;
  using Base::keys, Base::values, Base::memory, Base::problem;
  // The hand-over has four vectors of weights and a pair of decays for each thread. The results leave through the tiles.
  static constexpr u32 HAND_OVER = Base::OWN_MEMORY, DECAYS = HAND_OVER + 128 * 64, OWN_COLUMNS = Base::COLUMNS / 2;
  static_assert(Base::BLOCK_N == 64 && Problem::BLOCK_M == 64 && 8 * Softmax::Subtile::BYTES <= HAND_OVER);
  static_assert(DECAYS + 128 * 8 == Base::BARRIERS);

  // It has the barriers on which narrow consumers take turns.
  LS_DEVICE Pipeline<1> hand_over() const { return {this->own_barriers()}; }

  LS_DEVICE void init_barriers() const { this->init_pipelines(4, Problem::CONSUMER_WARPS), hand_over().init(4, 4); }

  LS_DEVICE void produce(u32 warp) const {
    if (warp != 0) return;
    const WorkTile work(problem, blockIdx.x);
    Cursor k_cursor, v_cursor;
    u32 cleared = 0;
#pragma unroll 1
    for (int kv_tile = work.first_kv_tile; kv_tile < work.end_kv_tile; kv_tile = work.after(kv_tile)) {
      if constexpr (Base::K_PANELS > 0) this->load_keys(k_cursor, work, kv_tile);
      this->load_values(v_cursor, work, kv_tile, cleared);
    }
  }

  LS_DEVICE void consume(u32 warp) const {
    const WorkTile work(problem, blockIdx.x);
    Softmax softmax;
    Acc acc = {};
    if (warp < 4) lead(work, warp * 16, softmax, acc);
    else follow(work, softmax, acc);

    sync_consumers();  // now no product reads a tile, and the last weights are taken
    if (warp < 4) {
      store_shared(handed<float>(0),
                   Vec<float, 4>{softmax.row_max[0], softmax.row_max[1], softmax.total[0], softmax.total[1]});
    }
    sync_consumers();
    const auto last = load_vec<4>(handed<float>(0));
    softmax.row_max[0] = last[0], softmax.row_max[1] = last[1], softmax.total[0] = last[2], softmax.total[1] = last[3];
    softmax.finish(problem, work, warp % 4 * 16, acc, memory + warp * Softmax::Subtile::BYTES, warp / 4 * OWN_COLUMNS);
  }

 private:
  using Turn = typename Pipeline<1>::Cursor;

  LS_DEVICE void lead(const WorkTile& work, int first_row, Softmax& softmax, Acc& acc) const {
    const u32 queries = Base::TileQ::describe(shared_address(memory));
    this->load_queries(work, 0);
    wait_copies<0>(), fence_async_proxy(), Base::sync_consumer(0);
    Cursor cursor;
    Turn turn;
#pragma unroll 1
    for (int kv_tile = work.first_kv_tile; kv_tile < work.end_kv_tile; kv_tile = work.after(kv_tile), turn.next()) {
      float scores[32];
      u32 weights[4][4];
      this->start_qk(scores, queries, cursor);
      wait_wgmmas<0>(), pin(scores);
      if constexpr (Base::K_PANELS > 0) keys().release(cursor.stage);
      softmax.weigh(problem, work, first_row, kv_tile, scores);
      Base::round_weights(weights, scores);

      const Mbarrier full = hand_over().acquire(turn);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        store_shared(handed<u32>(i), Vec<u32, 4>{weights[i][0], weights[i][1], weights[i][2], weights[i][3]});
      }
      store_shared(decays(), Vec<float, 2>{softmax.decay[0], softmax.decay[1]});
      __syncwarp();
      full.arrive(threadIdx.x % 32 == 0);

      softmax.rescale(acc);
      this->start_pv(acc, weights, cursor);
      this->end_pv(acc, weights, cursor);
    }
  }

  LS_DEVICE void follow(const WorkTile& work, Softmax& softmax, Acc& acc) const {
    Cursor cursor;
    Turn turn;
#pragma unroll 1
    for (int kv_tile = work.first_kv_tile; kv_tile < work.end_kv_tile; kv_tile = work.after(kv_tile), turn.next()) {
      u32 weights[4][4];
      hand_over().wait(turn);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto four = load_vec<4>(handed<u32>(i));
#pragma unroll
        for (int j = 0; j < 4; ++j) weights[i][j] = four[j];
      }
      const auto decay = load_vec<2>(decays());
      softmax.decay[0] = decay[0], softmax.decay[1] = decay[1];
      __syncwarp();
      hand_over().release(0);

      softmax.rescale(acc);
      this->start_pv(acc, weights, cursor, OWN_COLUMNS);
      this->end_pv(acc, weights, cursor);
    }
  }

  template <class T>
  LS_DEVICE T* handed(int vector) const {
    return reinterpret_cast<T*>(memory + HAND_OVER) + (vector * 128 + threadIdx.x % 128) * 4;
  }

  LS_DEVICE float* decays() const { return reinterpret_cast<float*>(memory + DECAYS) + threadIdx.x % 128 * 2; }
  LS_DEVICE static void sync_consumers() { asm volatile("bar.sync 3, 256;" ::: "memory"); }
};

}  // namespace ls
