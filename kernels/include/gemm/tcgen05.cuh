#pragma once
// The rest of gemm/producer.cuh on sm_100a and sm_103a. One thread, the issuer, multiplies each stage into a set of
// accumulators in tensor memory. The consumers take a finished set into registers, give it back, and run the epilogue
// while the issuer fills the next. Sets go round a pipeline of their own, as stages do.
//
// With fewer than 128 rows the operands are SWAPPED: the result's columns take the lanes. In a PAIRED cluster the first
// block's issuer multiplies for both. A Problem that PROMOTES hands over a set for every block of K.
// Scales that the tensor cores apply take the columns after the sets, where each stage has its own.
//
// The Problem also supplies the hooks of gemm/promotion.cuh and gemm/warp_epilogue.cuh, MAY_HAVE_NO_K_TILES, and
// LAST_K_BLOCKS, the k-blocks of each work tile's last k-tile that are more than padding.

#include "gemm/producer.cuh"
#include "gemm/promotion.cuh"
#include "gemm/warp_epilogue.cuh"
#include "tensor_memory.cuh"

namespace ls {

template <class Problem>
struct Tcgen05Matmul : MatmulProducer<Problem> {
  using Base = MatmulProducer<Problem>;
  using typename Base::Cursor, typename Base::Index, typename Base::TileA, typename Base::TileB;
  using Base::CLUSTER, Base::memory, Base::pipeline, Base::problem, Base::wait_for_stage;
  using Work = WorkTile<Problem>;
  using Accumulator = typename Problem::Accumulator;
  static constexpr bool SWAPPED = Problem::BLOCK_M < 128;
  static constexpr u32 SET_COLUMNS = SWAPPED ? Problem::BLOCK_M : Problem::BLOCK_N;
  static constexpr u32 SCALE_COLUMNS = Base::SCALE_BYTES / 128;  // of a stage
  static constexpr u32 SETS = Problem::PROMOTES && SET_COLUMNS <= 128 ? 4 : SCALE_COLUMNS && SET_COLUMNS > 128 ? 1 : 2;
  static constexpr u32 COLUMNS = SCALE_COLUMNS || SETS * SET_COLUMNS > 256 ? 512 : SETS * SET_COLUMNS;
  static_assert(SETS * SET_COLUMNS + Problem::STAGES * SCALE_COLUMNS <= COLUMNS);
  static constexpr u32 BARRIER_COUNT = 2 * (Problem::STAGES + SETS) + 1;
  static constexpr u32 ISSUING_WARP = Base::COPIES ? 4 : 1;  // of the producers: the first that does not load
  static_assert(ISSUING_WARP < Problem::PRODUCER_WARPS && Problem::CONSUMER_WARPS == 8);
  static_assert(Problem::PAIRED == (CLUSTER > 1) && !(SWAPPED && (Problem::PAIRED || Problem::PROMOTES)));

  using Set = typename Pipeline<SETS>::Cursor;
  LS_DEVICE Pipeline<SETS> sets() const { return {pipeline().end()}; }

  LS_DEVICE void init_barriers() const {
    pipeline().init(Base::ARRIVALS, 1);
    sets().init(1, CLUSTER * Problem::CONSUMER_WARPS);
  }

  LS_DEVICE static bool is_empty(const Work& work) {
    return Problem::MAY_HAVE_NO_K_TILES && work.first_k_tile >= work.end_k_tile;
  }

  LS_DEVICE void produce(u32 warp) const {
    if (warp < ISSUING_WARP) Base::produce(warp);
    else if (warp == ISSUING_WARP && blockIdx.x % CLUSTER == 0 && elect_one()) issue();
  }

  // Starts k-blocks of the stage whose descriptors lie `shift` past the first stage's.
  template <int K_BLOCKS>
  LS_DEVICE void multiply(u32 sums, u32 shift, bool adds, int first = 0) const {
    const u32 a = TileA::describe(shared_address(memory)) + shift;
    const u32 b = TileB::describe(shared_address(memory) + TileA::BYTES) + shift;
    if constexpr (SWAPPED) Tcgen05Mma<TileB, TileA>::template multiply<K_BLOCKS>(sums, b, a, adds, first);
    else Tcgen05Mma<TileA, TileB, CLUSTER>::template multiply<K_BLOCKS>(sums, a, b, adds, first);
  }

  // Moves an operand's scales from shared to tensor memory, where the strips of each tile are neighbours.
  template <class Scales>
  LS_DEVICE static void copy_strips(u32 address, u32 source) {
#pragma unroll
    for (int i = 0; i < Scales::TILES * Scales::STRIPS; ++i) {
      copy_scales<CLUSTER>(address + 4 * i, source + (i % Scales::STRIPS * Scales::TILES + i / Scales::STRIPS) * 32);
    }
  }

  // Waits for the cursor's stage, multiplies it, and releases it.
  template <int K_BLOCKS>
  LS_DEVICE void multiply_stage(u32 tensor_memory, u32 sums, const Work& work, Cursor& cursor, bool adds) const {
    const u32 shift = wait_for_stage(cursor);
    if constexpr (SCALE_COLUMNS > 0) {
      using ScalesA = typename Base::ScalesA;
      const u32 a = TileA::describe(shared_address(memory)) + shift, b = a + TileA::BYTES / 16;
      const u32 source = (this->scales_of(0) & 0x3ffff) / 16 + cursor.stage * (Base::SCALE_BYTES / 16);
      const u32 of_a = tensor_memory + SETS * SET_COLUMNS + cursor.stage * SCALE_COLUMNS, of_b = of_a + ScalesA::BYTES / 128;
      fence_after_sync();
      copy_strips<ScalesA>(of_a, source);
      copy_strips<typename Base::ScalesB>(of_b, source + ScalesA::BYTES / 16);
      // Half a strip starts at its first column or its third.
      static_assert(SET_COLUMNS >= 64);
      const u32 half = SET_COLUMNS < 128 ? u32((SWAPPED ? work.row : work.column) % 128 / 32) : 0;
      constexpr int SCALES = Problem::K_BLOCK_SCALES;
      if constexpr (SWAPPED) ScaledTcgen05Mma<TileB, TileA, 1, SCALES>::template multiply<K_BLOCKS>(sums, b, a, of_b, of_a + half, adds);
      else ScaledTcgen05Mma<TileA, TileB, CLUSTER, SCALES>::template multiply<K_BLOCKS>(sums, a, b, of_a, of_b + half, adds);
    } else {
      multiply<K_BLOCKS>(sums, shift, adds);
    }
    release_stage(cursor);
  }

  // The stage is free once the tensor cores have read it.
  LS_DEVICE void release_stage(Cursor& cursor) const { commit_mmas<CLUSTER>(pipeline().empty(cursor.stage)), cursor.next(); }

  // Waits for a free set, has `fill` multiply into its address, and hands it to the consumers.
  template <class Fill>
  LS_DEVICE void fill_set(u32 tensor_memory, Set& set, Fill fill) const {
    const Mbarrier full = sets().acquire(set);
    fence_after_sync();
    fill(tensor_memory + set.stage * SET_COLUMNS);
    commit_mmas<CLUSTER>(full), set.next();
  }

  LS_DEVICE void issue() const {
    const u32 tensor_memory = tensor_memory_of<Tcgen05Matmul>(memory);
    Cursor cursor;
    Set set;
    this->for_each_work_tile([&](const Work& work, Index, Index) {
      if constexpr (Problem::PROMOTES) {
        constexpr int K_BLOCKS = 4 / Problem::PROMOTIONS;
#pragma unroll 1
        for (int k_tile = work.first_k_tile; k_tile < work.end_k_tile; ++k_tile) {
          const u32 shift = wait_for_stage(cursor);
#pragma unroll
          for (int first = 0; first < 4; first += K_BLOCKS) {
            fill_set(tensor_memory, set, [&](u32 sums) { multiply<K_BLOCKS>(sums, shift, false, first); });
          }
          release_stage(cursor);
        }
      } else if (!is_empty(work)) {
        fill_set(tensor_memory, set, [&](u32 sums) {
          constexpr bool ENDS_SHORT = Problem::LAST_K_BLOCKS < 4;
#pragma unroll 1
          for (int k_tile = work.first_k_tile; k_tile < work.end_k_tile - ENDS_SHORT; ++k_tile) {
            multiply_stage<4>(tensor_memory, sums, work, cursor, k_tile > work.first_k_tile);
          }
          if (ENDS_SHORT) {
            multiply_stage<Problem::LAST_K_BLOCKS>(tensor_memory, sums, work, cursor, work.end_k_tile - 1 > work.first_k_tile);
          }
        });
      }
    });
  }

  // Waits for a full set, loads this warp's part, which in the first set is at `own`, and gives the set back.
  template <int COUNT>
  LS_DEVICE void take_set(u32 own, Set& set, Accumulator (&acc)[COUNT]) const {
    sets().wait(set);
    __syncwarp();
    fence_after_sync();
    if constexpr (SWAPPED) load_lanes(own + set.stage * SET_COLUMNS, acc);
    else load_fragments(own + set.stage * SET_COLUMNS, acc);
    fence_before_sync();
    __syncwarp();
    if constexpr (Problem::PAIRED) sets().empty(set.stage).arrive_in(0, threadIdx.x % 32 == 0);
    else sets().release(set.stage);
    set.next();
  }

  LS_DEVICE void consume(u32 warp) const {
    this->write_border();
    u8* const own_memory = memory + Base::EPILOGUES + warp * Problem::EPILOGUE_BYTES;
    if constexpr (SWAPPED) consume_columns(warp, own_memory);
    else consume_rows(warp, own_memory);
  }

  // Each warp has 16 whole rows of the tile.
  LS_DEVICE void consume_rows(u32 warp, u8* own_memory) const {
    const u32 own_row = first_lane_of(warp) + warp / 4 * 16, own = tensor_memory_of<Tcgen05Matmul>(memory) + (own_row << 16);
    WarpEpilogue<Problem> epilogue(own_memory);
    Set set;
    this->for_each_work_tile([&](const Work& work, Index first_row, Index column) {
      epilogue.prepare(problem, work, column);
      request_residuals<Problem::BLOCK_M, Problem::BLOCK_N, 256>(problem, work, first_row, column);
      const Index row = first_row + int(own_row);
      Accumulator acc[Problem::BLOCK_N / 2] = {};
      if constexpr (Problem::PROMOTES) {
        Promotion<Problem, 1, 0, Problem::BLOCK_N> promotion;
#pragma unroll 1
        for (int block = work.first_k_tile * Problem::PROMOTIONS; block < work.end_k_tile * Problem::PROMOTIONS; ++block) {
          promotion.load(problem, work.batch, row, column, block);
          take_set(own, set, acc);
          promotion.add(0, acc);
        }
        epilogue.write(problem, promotion.totals[0], work, row, column);
      } else {
        if (!is_empty(work)) take_set(own, set, acc);
        epilogue.write(problem, acc, work, row, column);
      }
    });
    epilogue.close();
  }

  // Each warp has 32 columns of half the rows, and turns them in its subtile.
  LS_DEVICE void consume_columns(u32 warp, u8* own_memory) const {
    constexpr int ROWS = Problem::BLOCK_M / 2;
    using Subtile = EpilogueSubtile<Accumulator, 32, ROWS>;
    static_assert(Subtile::BYTES <= Problem::EPILOGUE_BYTES && !Problem::STORES_BY_TMA);
    const Subtile subtile{reinterpret_cast<Accumulator*>(own_memory)};
    const u32 own_row = warp / 4 * ROWS, own_column = first_lane_of(warp);
    const u32 own = tensor_memory_of<Tcgen05Matmul>(memory) + (own_column << 16) + own_row;
    Set set;
    this->for_each_work_tile([&](const Work& work, Index row, Index column) {
      request_residuals<Problem::BLOCK_M, Problem::BLOCK_N, 256>(problem, work, row, column);
      Accumulator acc[ROWS] = {};
      if (!is_empty(work)) take_set(own, set, acc);
#pragma unroll
      for (int i = 0; i < ROWS; ++i) *subtile.at(i, threadIdx.x % 32) = acc[i];
      __syncwarp();
      subtile.drain(problem, work, row + int(own_row), column + int(own_column));
      __syncwarp();
    });
  }
};

}  // namespace ls
