#pragma once
// The Mma of gemm/packed.cuh on wgmma, which takes the weights from registers and the activations from shared
// memory. One k-block is multiplied while the next is unpacked.

#include "gemm/packed_tile.cuh"
#include "arch/pipeline.cuh"
#include "arch/wgmma.cuh"

namespace ls {

template <class Problem>
struct PackedWgmma {
  using T = typename Problem::A::Element;
  using Reader = PackedReader<Problem, true>;
  using Panel = SwizzledTile<T, Problem::BLOCK_M, true>;
  static constexpr int STAGES_IN_USE = 2;  // a k-tile's last k-block is still running when the next k-tile starts
  float acc[Reader::COLUMNS / 2][Problem::BLOCK_M / 2] = {};

  struct TileA : Panel {
    static constexpr int BLOCK_K = PACKED_K_TILE, LINE_LENGTH = PACKED_K_TILE, BYTES = 2 * Panel::BYTES;
  };

  static constexpr u32 PLANNED_BYTES = Problem::SHARED_BYTES - 1024;
  LS_DEVICE static u8* memory() { return aligned_for_swizzle(shared_memory); }
  LS_DEVICE void publish_copies() { fence_async_proxy(); }

  LS_DEVICE void multiply(u32 (&weights)[Reader::COLUMNS][4], const u8* tile, int k_block) {
    const u32 panel = Panel::describe(shared_address(tile)) + k_block / 2 * (Panel::BYTES / 16);
    pin(weights);
    begin_wgmmas();
#pragma unroll
    for (int j = 0; j < Reader::COLUMNS; ++j) {
      const int i = j % (Reader::COLUMNS / 2), half = j / (Reader::COLUMNS / 2);
      wgmma<false>(T{}, acc[i], weights[2 * i + half], Panel::descriptor(panel, 0, k_block % 2 * 2 + half));
    }
    commit_wgmmas();
    wait_wgmmas<1>();
  }

  LS_DEVICE void finish() { wait_wgmmas<0>(), pin(acc); }
};

}  // namespace ls
