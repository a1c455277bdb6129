#pragma once
// The rest of attention/producer.cuh on sm_100a and sm_103a. A block has two tiles of 128 queries, so that the tensor
// cores work on one during the other's softmax. Each has its scores and its results in tensor memory.
//
//   The issuer, one thread, starts each tile's weights V and then its next Q K^T.
//   The consumers, a warpgroup for each tile, load the scores, and store the weights over them, 64 keys at a time.
//   The correction warps rescale the results while the consumers take exponentials. In the end they run the epilogue.
//
// A thread's products run in order, so whoever has a tile's scores knows that its earlier weights V is done. That is
// why scores, weights and decays need no barrier that frees them.

#include "attention/producer.cuh"
#include "arch/tcgen05_operand.cuh"
#include "tensor_memory.cuh"

namespace ls {

// From each consumer thread to the thread of the correction warps that has the same four rows.
struct RowHandOver {
  Vec<float, 4> decays[256];
  Vec<float, 4> statistics[2][256];  // of each 16 rows: two maxima, and two totals
};

// Its own memory has the hand-over and each correction warp's subtile. The last barrier is tensor_memory.cuh's.
template <class Problem>
using Tcgen05AttentionProducer =
    AttentionProducer<Problem, 128, sizeof(RowHandOver) + 4 * OnlineSoftmax<Problem>::Subtile::BYTES, 17>;

template <class Problem>
struct Tcgen05Attention : Tcgen05AttentionProducer<Problem> {
  using Base = Tcgen05AttentionProducer<Problem>;
  using typename Base::Cursor, typename Base::Element, typename Base::WorkTile;
  using typename Base::PanelK, typename Base::TileQ, typename Base::TileV;
  using Base::BLOCK_N, Base::BOXES, Base::keys, Base::values, Base::memory, Base::problem;
  using Softmax = OnlineSoftmax<Problem, true>;
  static constexpr u32 COLUMNS = BLOCK_N + Problem::COLUMNS > 128 ? 512 : 256;
  // With 2^8 from rounding, weights stay within float16. A maximum that is read must be exact, and a gate may scale.
  static constexpr int SLACK = Problem::USES_STATISTICS || Problem::HAS_GATE ? 0 : 7;
  static_assert(Problem::BLOCK_M == 256 && Problem::HEAD_DIM % 64 == 0 && Problem::COLUMNS <= 128 && BOXES <= 2);
  static_assert(Problem::CORRECTION_WARPS == 4 && !(Problem::IS_PERSISTENT && Problem::IS_BOUNDED));

  // Each says that something of a tile is ready. The first weights also wait until the results may be added to.
  enum Event { QUERIES, SCORES, DECAYS, RESULTS, WEIGHTS };
  LS_DEVICE Mbarrier ready(u32 event, u32 tile) const { return {this->own_barriers() + 16 * event + 8 * tile}; }
  LS_DEVICE Pipeline<2> statistics() const { return {ready(WEIGHTS + 2, 0).address}; }  // a stage for each tile
  LS_DEVICE RowHandOver& handed() const { return *reinterpret_cast<RowHandOver*>(memory + Base::OWN_MEMORY); }

  LS_DEVICE void init_barriers() const {
    this->init_pipelines(1, 1), statistics().init(4, 4);
#pragma unroll
    for (u32 tile = 0; tile < 2; ++tile) {
      ready(QUERIES, tile).init(4), ready(SCORES, tile).init(1), ready(DECAYS, tile).init(4);
      ready(RESULTS, tile).init(1), ready(WEIGHTS, tile).init(8), ready(WEIGHTS + 1, tile).init(4);
    }
  }

  LS_DEVICE void produce(u32 warp) const {
    Base::produce(warp);
    if (warp != 1) return;
    const WorkTile first(problem, blockIdx.x);
    if (elect_one()) issue(first);
  }

  LS_DEVICE void consume(u32 warp) const {
    const u32 tile = warp / 4, own = scores_of(tile) + (first_lane_of(warp) << 16);
    u32 parity = 0, work_parity = 0;
    const WorkTile first(problem, blockIdx.x);
    this->load_queries(first, tile);
    for_each_work_tile(first, [&](const WorkTile& work, u32 next) {
      Softmax softmax[2];
      wait_copies<0>(), fence_async_proxy();
      if (has_keys(work)) arrive(ready(QUERIES, tile));
#pragma unroll 1
      for (int kv_tile = work.first_kv_tile; kv_tile < work.end_kv_tile; kv_tile = work.after(kv_tile), parity ^= 1) {
        await(ready(SCORES, tile), parity);
        weigh(work, warp, own, kv_tile, softmax);
      }
      if (exists(next)) this->load_queries(WorkTile(problem, next), tile);
      const Mbarrier full = statistics().acquire({tile, work_parity});
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        store_shared(&handed().statistics[i][thread_afresh()][0],
                     Vec<float, 4>{softmax[i].row_max[0], softmax[i].row_max[1], softmax[i].total[0], softmax[i].total[1]});
      }
      arrive(full), work_parity ^= 1;
    });
  }

  LS_DEVICE void correct(u32 warp) const {
    const u32 own = scores_of(0) + BLOCK_N + (first_lane_of(warp) << 16);
    u32 parity = 0, work_parity = 0, results_parity = 0;
    arrive(ready(WEIGHTS, 0)), arrive(ready(WEIGHTS, 1));
    for_each_work_tile(WorkTile(problem, blockIdx.x), [&](const WorkTile& work, u32) {
#pragma unroll 1
      for (int kv_tile = work.after(work.first_kv_tile); kv_tile < work.end_kv_tile; kv_tile = work.after(kv_tile)) {
#pragma unroll 1
        for (u32 tile = 0; tile < 2; ++tile) {
          await(ready(DECAYS, tile), parity);
          rescale(own + tile * (COLUMNS / 2), load_vec<4>(&handed().decays[tile * 128 + threadIdx.x % 128][0]));
          arrive(ready(WEIGHTS, tile));
        }
        parity ^= 1;
      }
#pragma unroll 1
      for (u32 tile = 0; tile < 2; ++tile) {
        statistics().wait({tile, work_parity});
        if (has_keys(work)) await(ready(RESULTS, tile), results_parity);
        finish(work, warp, tile, own + tile * (COLUMNS / 2));
        arrive(statistics().empty(tile));
        if (Problem::IS_PERSISTENT && has_keys(work)) arrive(ready(WEIGHTS, tile));
      }
      work_parity ^= 1, results_parity ^= has_keys(work);
    });
  }

 private:
  // A tile's results follow its scores.
  LS_DEVICE u32 scores_of(u32 tile) const { return tensor_memory_of<Tcgen05Attention>(memory) + tile * (COLUMNS / 2); }
  LS_DEVICE static bool has_keys(const WorkTile& work) { return work.first_kv_tile < work.end_kv_tile; }
  LS_DEVICE bool exists(u32 index) const { return Problem::IS_PERSISTENT && index < WorkTile::count(problem); }

  // Calls take(work, the next one's index). It takes a whole warp to find the `first`, but no other.
  template <class Take>
  LS_DEVICE void for_each_work_tile(const WorkTile& first, Take take) const {
    if constexpr (Problem::IS_PERSISTENT) {
#pragma unroll 1
      for (u32 index = blockIdx.x; exists(index); index += gridDim.x) take(WorkTile(problem, index), index + gridDim.x);
    } else {
      take(first, 0);
    }
  }

  // For a whole warp, which hands on or takes over what it has in tensor memory.
  LS_DEVICE static void arrive(Mbarrier barrier) {
    fence_before_sync(), __syncwarp();
    barrier.arrive(threadIdx.x % 32 == 0);
  }

  LS_DEVICE static void await(Mbarrier barrier, u32 parity) { barrier.wait(parity), __syncwarp(), fence_after_sync(); }

  LS_DEVICE void issue(const WorkTile& first) const {
    const u32 scores = scores_of(0);
    Cursor cursor;  // of a KV tile, in both pipelines
    u32 parity = 0, work_parity = 0;
    for_each_work_tile(first, [&](const WorkTile& work, u32) {
      if (!has_keys(work)) return;
#pragma unroll
      for (u32 tile = 0; tile < 2; ++tile) ready(QUERIES, tile).wait(work_parity), start_qk(scores, tile, cursor);
      bool adds = false;
#pragma unroll 1
      for (int kv_tile = work.after(work.first_kv_tile); kv_tile < work.end_kv_tile; kv_tile = work.after(kv_tile)) {
        const Cursor last = cursor;
        cursor.next();
#pragma unroll
        for (u32 tile = 0; tile < 2; ++tile) start_pv(scores, tile, last, parity, adds), start_qk(scores, tile, cursor);
        parity ^= 1, adds = true;
      }
#pragma unroll
      for (u32 tile = 0; tile < 2; ++tile) start_pv(scores, tile, cursor, parity, adds), commit_mmas<1>(ready(RESULTS, tile));
      cursor.next(), parity ^= 1, work_parity ^= 1;
    });
  }

  // The descriptor of a tile of queries, from which the stages' are counted. To ptxas it seems to depend on the cursor
  // and to be unrelated to the other tile's, or else each k-block's descriptors would be kept in registers.
  LS_DEVICE u32 queries_of(u32 tile, Cursor cursor) const {
    return opaque(TileQ::describe(shared_address(memory) + tile * TileQ::BYTES) + opaque(cursor.stage) / 256);
  }

  // In both products the first tile waits for the stage, and the second frees it.
  LS_DEVICE void start_qk(u32 scores, u32 tile, Cursor cursor) const {
    const u32 queries = queries_of(tile, cursor);
    const u32 stage = queries + (Base::KEYS - tile * TileQ::BYTES) / 16 + cursor.stage * (Base::K_BYTES / 16);
    if (tile == 0) keys().wait(cursor);
#pragma unroll
    for (u32 panel = 0; panel < Base::K_PANELS; ++panel) {
      Tcgen05Mma<TileQ, PanelK>::multiply(scores + tile * (COLUMNS / 2), queries + panel * TileQ::OUTER * 128 / 16,
                                          stage + panel * PanelK::BYTES / 16, panel > 0);
    }
    commit_mmas<1>(ready(SCORES, tile));
    if (tile == 1) commit_mmas<1>(keys().empty(cursor.stage));
  }

  LS_DEVICE void start_pv(u32 scores, u32 tile, Cursor cursor, u32 parity, bool adds) const {
    const u32 first = queries_of(tile, {}) + TileV::describe(Base::VALUES) - TileQ::describe(tile * TileQ::BYTES);
    const u32 stage = first + cursor.stage * (Base::V_BYTES / 16), weights = scores + tile * (COLUMNS / 2);
    if (tile == 0) values().wait(cursor);
#pragma unroll
    for (u32 box = 0; box < BOXES; ++box) {
      ready(WEIGHTS + box, tile).wait(parity), fence_after_sync();
      multiply_stored<TileQ, TileV>(weights + BLOCK_N, weights + 32 * box, stage + box * TileV::BYTES / 16, adds || box > 0);
    }
    if (tile == 1) commit_mmas<1>(values().empty(cursor.stage));
  }

  // A warp has twice 16 rows. Their decays leave before any exponential is taken.
  LS_DEVICE void weigh(const WorkTile& work, u32 warp, u32 own, int kv_tile, Softmax (&softmax)[2]) const {
    float scores[2][BLOCK_N / 2];
#pragma unroll
    for (int i = 0; i < 2; ++i) load_fragments(own + (16 * i << 16), scores[i]);
#pragma unroll
    for (int i = 0; i < 2; ++i) Softmax::modify(problem, work, 32 * warp + 16 * i, kv_tile, scores[i]);
#pragma unroll
    for (int i = 0; i < 4; ++i) softmax[i / 2].template raise_maximum<SLACK>(i % 2, scores[i / 2]);
    if (kv_tile > work.first_kv_tile) {
      store_shared(&handed().decays[threadIdx.x][0],
                   Vec<float, 4>{softmax[0].decay[0], softmax[0].decay[1], softmax[1].decay[0], softmax[1].decay[1]});
      arrive(ready(DECAYS, warp / 4));
    }
    store_weights<0>(work, warp, own, kv_tile, softmax, scores);
    if constexpr (BOXES > 1) store_weights<1>(work, warp, own, kv_tile, softmax, scores);
  }

  template <int BOX>
  LS_DEVICE void store_weights(const WorkTile& work, u32 warp, u32 own, int kv_tile, Softmax (&softmax)[2],
                               float (&scores)[2][BLOCK_N / 2]) const {
    constexpr int FIRST = 32 * BOX, END = FIRST + 32;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) softmax[i].template exponentiate<FIRST, END>(half, scores[i]);
      Softmax::template gate<FIRST, END>(problem, work, 32 * warp + 16 * i, kv_tile, scores[i]);
      u32 weights[16];
#pragma unroll
      for (int j = 0; j < 16; ++j) weights[j] = half2_bits<Element>(scores[i][FIRST + 2 * j], scores[i][FIRST + 2 * j + 1]);
      store_operand(own + (16 * i << 16) + 32 * BOX, weights);
    }
    await_stored();
    arrive(ready(WEIGHTS + BOX, warp / 4));
  }

  LS_DEVICE static void rescale(u32 own, Vec<float, 4> decays) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (__all_sync(~0u, decays[2 * i] == 1 && decays[2 * i + 1] == 1)) continue;
#pragma unroll 1
      for (u32 column = 0; column < Problem::COLUMNS; column += 64) {
        float acc[32];
        load_fragments(own + (16 * i << 16) + column, acc);
#pragma unroll
        for (int j = 0; j < 32; ++j) acc[j] *= decays[2 * i + j / 2 % 2];
        store_fragments(own + (16 * i << 16) + column, acc);
      }
      await_stored();
    }
  }

  // Runs the epilogue on 16 rows of 64 columns at a time.
  LS_DEVICE void finish(const WorkTile& work, u32 warp, u32 tile, u32 own) const {
    constexpr u32 PANELS = Base::V_PANELS;
#pragma unroll 1
    for (u32 piece = 0; piece < 2 * PANELS; ++piece) {
      const u32 i = piece / PANELS, column = piece % PANELS * 64;
      const auto last = load_vec<4>(&handed().statistics[i][tile * 128 + thread_afresh() % 128][0]);
      Softmax softmax{{last[0], last[1]}, {last[2], last[3]}};
      float acc[32] = {};
      if (has_keys(work)) load_fragments(own + (16 * i << 16) + column, acc);
      softmax.finish(problem, work, 128 * tile + 32 * warp + 16 * i, acc,
                     memory + Base::OWN_MEMORY + sizeof(RowHandOver) + warp * Softmax::Subtile::BYTES, column);
    }
  }
};

}  // namespace ls
