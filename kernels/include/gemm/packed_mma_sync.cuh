#pragma once
// The Mma of gemm/packed.cuh on mma.sync. Each 8 rows of the activations are a B operand.

#include "arch/mma.cuh"
#include "gemm/packed_tile.cuh"

namespace ls {

template <class Problem, class WeightReader>
struct MmaSyncOfReader {
  using T = typename Problem::A::Element;
  using Reader = WeightReader;
  static constexpr int ROWS = Problem::BLOCK_M, STAGES_IN_USE = 1;
  float acc[Reader::COLUMNS / 2][ROWS / 2] = {};

  // The twist is a line's number with its bits reversed, which parts the banks of two, four or eight lines.
  struct TileA : SharedTile<T, ROWS, PACKED_K_TILE, true> {
    LS_DEVICE static constexpr u32 offset(u32 line, u32 position) {
      return (line * PACKED_K_TILE + position) * 2 ^ (line % 2 * 4 + (line & 2) + line / 4 % 2) * 16;
    }
    LS_DEVICE static u32 moved(u32 base, u32 line, u32 position) { return moved_by(base, offset(line, position)); }
  };

  static constexpr u32 PLANNED_BYTES = Problem::SHARED_BYTES;
  LS_DEVICE static u8* memory() { return shared_memory; }
  LS_DEVICE void publish_copies() {}
  LS_DEVICE void finish() {}

  // A k-block of 8 rows, paired as the Reader pairs the weights.
  LS_DEVICE static Vec<u32, 4> activations(const u8* tile, int row, int k_block) {
    constexpr int FIELDS = Reader::FIELDS, PAIRS = Reader::PAIRS;
    const u32 lane = threadIdx.x % 32;
    if constexpr (!Reader::ALONG_K) {
      return load_matrices<false>(
          tile + TileA::moved(TileA::offset(lane % 8, lane / 8 * 8), row, k_block * PACKED_K_BLOCK));
    } else {
      const u32 base = TileA::offset(lane / 4, lane % 4 * (Reader::IN_HALVES ? PAIRS : FIELDS));
      Vec<u32, 4> pairs;
#pragma unroll
      for (int word = 0; word < 4 / PAIRS; ++word) {
        const auto place = [&](int k) {
          return reinterpret_cast<const u32*>(tile + TileA::moved(base, row, k_block * PACKED_K_BLOCK + k));
        };
        Vec<u32, PAIRS> own;
        if constexpr (Reader::IN_HALVES) {
          const auto first = load_vec<2>(place(0)), second = load_vec<2>(place(PACKED_K_BLOCK / 2));
          own = {first[0], first[1], second[0], second[1]};
        } else {
          own = load_vec<PAIRS>(place(word * 4 * FIELDS));
        }
#pragma unroll
        for (int field = 0; field < PAIRS; ++field) {
          const u32 low = Reader::neighbour(field), high = Reader::neighbour(field + PAIRS);
          const u32 moved = __byte_perm(own[low / 2], own[high / 2], 0x5410 + low % 2 * 0x22 + high % 2 * 0x2200);
          pairs[word * PAIRS + field] = low % 2 == 0 && high == low + 1 ? own[low / 2] : moved;
        }
      }
      return pairs;
    }
  }

  LS_DEVICE void multiply(u32 (&weights)[Reader::COLUMNS][4], const u8* tile, int k_block) {
#pragma unroll
    for (int row = 0; row < ROWS; row += 8) {
      const auto b = activations(tile, row, k_block);
#pragma unroll
      for (int j = 0; j < Reader::COLUMNS; ++j) {
        const int i = j % (Reader::COLUMNS / 2), half = j / (Reader::COLUMNS / 2);
        mma(T{}, T{}, acc[i] + row / 2, weights[2 * i + half], b.lanes + 2 * half);
      }
    }
  }
};

template <class Problem> using PackedMmaSync = MmaSyncOfReader<Problem, PackedReader<Problem, false>>;

}  // namespace ls
