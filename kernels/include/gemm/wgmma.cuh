#pragma once
// The consumers of gemm/producer.cuh on sm_90a. Two warpgroups multiply: either half of every tile each, or, in
// PING_PONG, every other tile, so that one runs its epilogue while the other has the tensor cores.
//
// The Problem also supplies the hooks of gemm/promotion.cuh and gemm/warp_epilogue.cuh, MAY_HAVE_NO_K_TILES, and
// LAST_K_BLOCKS, the k-blocks of each work tile's last k-tile that are more than padding.

#include "arch/wgmma.cuh"
#include "gemm/producer.cuh"
#include "gemm/promotion.cuh"
#include "gemm/warp_epilogue.cuh"

namespace ls {

template <class Problem>
struct WgmmaMatmul : MatmulProducer<Problem> {
  using Base = MatmulProducer<Problem>;
  using typename Base::Cursor, typename Base::Index, typename Base::TileA, typename Base::TileB;
  using Base::memory, Base::pipeline, Base::problem, Base::wait_for_stage;
  using Work = WorkTile<Problem>;
  static constexpr bool PING_PONG = Problem::PING_PONG;
  static constexpr u32 BARRIER_COUNT = 2 * Problem::STAGES + 2;

  LS_DEVICE Mbarrier turn(u32 consumer) const { return {pipeline().end() + 8 * consumer}; }

  LS_DEVICE void init_barriers() const {
    pipeline().init(Base::ARRIVALS, PING_PONG ? 4 : Problem::CONSUMER_WARPS);
    if (PING_PONG) turn(0).init(4), turn(1).init(4);
  }

  // Starts the cursor's k-tile, and frees the stage of the one before if there is one.
  template <int K_BLOCKS, class Mma>
  LS_DEVICE void multiply(Mma& mma, Cursor& cursor, u32& previous, u32 a, u32 b, bool follows) const {
    const u32 shift = wait_for_stage(cursor);
    mma.template multiply<K_BLOCKS>(a + shift, b + shift, follows);
    wait_wgmmas<1>();
    pipeline().release(previous, follows);
    previous = cursor.stage, cursor.next();
  }

  // A consumer's main loop, with one k-tile in flight while it starts the next.
  template <int ROWS>
  LS_DEVICE auto accumulate(const Work& work, Cursor& cursor, u32 a, u32 b, u32 consumer) const {
    TensorCoreWarpgroup<typename Problem::Accumulator, TileA, TileB, ROWS> mma;
    if (Problem::MAY_HAVE_NO_K_TILES) mma.clear();
    u32 previous = 0;
    constexpr bool ENDS_SHORT = Problem::LAST_K_BLOCKS < 4;
#pragma unroll 1
    for (int k_tile = work.first_k_tile; k_tile < work.end_k_tile - ENDS_SHORT; ++k_tile) {
      multiply<4>(mma, cursor, previous, a, b, k_tile > work.first_k_tile);
    }
    if (ENDS_SHORT) {
      multiply<Problem::LAST_K_BLOCKS>(mma, cursor, previous, a, b, work.end_k_tile - 1 > work.first_k_tile);
    }
    if (PING_PONG) turn(1 - consumer).arrive(threadIdx.x % 32 == 0);
    wait_wgmmas<0>(), pin(mma.acc);
    pipeline().release(previous, work.first_k_tile < work.end_k_tile);
    return mma;
  }

  // The same where the sums are promoted. The other consumer has the tensor cores meanwhile.
  template <int ROWS>
  LS_DEVICE auto accumulate_promoted(const Work& work, Cursor& cursor, u32 a, u32 b, Index row, Index column) const {
    static_assert(!PING_PONG, "both consumers must be in their main loops");
    Promotion<Problem, ROWS / 64, 64, TileB::OUTER> promotion;
    TensorCoreWarpgroup<float, TileA, TileB, 64> mma;
#pragma unroll 1
    for (int k_tile = work.first_k_tile; k_tile < work.end_k_tile; ++k_tile, cursor.next()) {
      constexpr int PARTS = Problem::PROMOTIONS;
      u32 shift;
#pragma unroll
      for (int part = 0; part < PARTS; ++part) {
        promotion.load(problem, work.batch, row, column, k_tile * PARTS + part);
        if (part == 0) shift = wait_for_stage(cursor);
#pragma unroll
        for (int i = 0; i < ROWS / 64; ++i) {
          mma.template multiply<4 / PARTS>(a + shift + i * (64 * 128 / 16), b + shift, false, part * 4 / PARTS);
          wait_wgmmas<0>(), pin(mma.acc);
          if (part == PARTS - 1 && i == ROWS / 64 - 1) pipeline().release(cursor.stage);
          promotion.add(i, mma.acc[0]);
        }
      }
    }
    return promotion;
  }

  LS_DEVICE void consume(u32 warp) const {
    this->write_border();
    constexpr int ROWS = PING_PONG ? TileA::OUTER : TileA::OUTER / 2;
    const u32 consumer = warp / 4, own_row = PING_PONG ? 0 : consumer * ROWS;
    const u32 a = TileA::describe(shared_address(memory) + own_row * 128);
    const u32 b = TileB::describe(shared_address(memory) + TileA::BYTES);
    WarpEpilogue<Problem> epilogue(memory + Base::EPILOGUES + warp * Problem::EPILOGUE_BYTES);
    Cursor cursor;
    u32 count = 0;
    this->for_each_work_tile([&](const Work& work, Index first_row, Index column) {
      const u32 number = count++;
      if (PING_PONG && number % 2 != consumer) return cursor.skip(work.end_k_tile - work.first_k_tile);
      epilogue.prepare(problem, work, column);
      request_residuals<ROWS, TileB::OUTER, 128>(problem, work, first_row + int(own_row), column);
      // A parity names a phase only if the one before has ended, so the other's k-tiles must come first.
      if (PING_PONG) turn(consumer).wait((number + 3) / 2 % 2);

      const Index row = first_row + int(own_row + warp % 4 * 16);
      const auto write = [&](const auto& acc) {
#pragma unroll
        for (int i = 0; i < ROWS / 64; ++i) epilogue.write(problem, acc[i], work, row + i * 64, column);
      };
      if constexpr (Problem::PROMOTES) write(accumulate_promoted<ROWS>(work, cursor, a, b, row, column).totals);
      else write(accumulate<ROWS>(work, cursor, a, b, consumer).acc);
    });
    epilogue.close();
  }
};

}  // namespace ls
