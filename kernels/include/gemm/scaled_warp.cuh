#pragma once
// A warp's share of a tile on sm_120a, whose mma.sync applies the scales of gemm/scale_tiles.cuh.

#include "arch/mma.cuh"
#include "gemm/scale_tiles.cuh"

namespace ls {

// Each lane of a quad brings a word of scales. `byte` picks within the words, and `a_lanes` and `b_lane` within the quad.
struct ScaleChoice { u32 a, b; u16 byte, a_lanes, b_lane; };

#define LS_SCALED_MMA(SHAPE, KIND, TYPES, SCALE)                                                                   \
  asm volatile("mma.sync.aligned." SHAPE ".row.col.kind::" KIND ".f32." TYPES ".f32." SCALE " {%0, %1, %2, %3}, "  \
               "{%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {%12, %13}, %11, {%12, %14};"                   \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                    \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(scales.a), "r"(scales.b),   \
                 "h"(scales.byte), "h"(scales.a_lanes), "h"(scales.b_lane))

#define LS_MXFP8_MMA(A, B)                                                                             \
  template <int> LS_DEVICE void scaled_mma(A, B, float* c, const u32* a, const u32* b, ScaleChoice scales) { \
    LS_SCALED_MMA("m16n8k32", "mxf8f6f4.block_scale.scale_vec::1X", #A "." #B, "ue8m0");               \
  }
LS_MXFP8_MMA(e4m3, e4m3) LS_MXFP8_MMA(e4m3, e5m2) LS_MXFP8_MMA(e5m2, e4m3) LS_MXFP8_MMA(e5m2, e5m2)

template <int SCALES>
LS_DEVICE void scaled_mma(u8, u8, float* c, const u32* a, const u32* b, ScaleChoice scales) {
  if constexpr (SCALES == 2) LS_SCALED_MMA("m16n8k64", "mxf4nvf4.block_scale.scale_vec::2X", "e2m1.e2m1", "ue8m0");
  else LS_SCALED_MMA("m16n8k64", "mxf4nvf4.block_scale.scale_vec::4X", "e2m1.e2m1", "ue4m3");
}

// A word of four scales for each 32 of a warp's ROWS. Lane 4 g + t has those of row 8 t + g, which suits A and B alike.
template <class Strips, int ROWS>
struct ScaleWords {
  static constexpr int COUNT = (ROWS + 31) / 32;
  u32 base;
  Vec<u32, COUNT> words;

  // `first` counts from the start of the stage's first strip.
  LS_DEVICE void start(u32 first) {
    const u32 row = (first + threadIdx.x % 4 * 8 + threadIdx.x % 32 / 4) % 128;
    base = Strips::offset(first / 128, row % 32 * 16 + row / 32 * 4);
  }

  LS_DEVICE void read(const u8* strips, int tile) {
    using Words = typename Word<4 * COUNT>::type;
    words = bit_cast<Vec<u32, COUNT>>(*reinterpret_cast<const Words*>(strips + base + tile * 512));
  }
};

template <class Problem, class TileA, class TileB, int ROWS, int COLUMNS>
struct ScaledWarp : TensorCoreWarp<Problem, TileA, TileB, ROWS, COLUMNS> {
  using Base = TensorCoreWarp<Problem, TileA, TileB, ROWS, COLUMNS>;
  using Loads = ScaleLoads<Problem, 32>;
  using WordsA = ScaleWords<typename Loads::TileA, ROWS>;
  using WordsB = ScaleWords<typename Loads::TileB, COLUMNS>;
  static constexpr int SCALES = Problem::K_BLOCK_SCALES;
  struct Fragments : Base::Fragments {
    Vec<u32, WordsA::COUNT> a_scales;
    Vec<u32, WordsB::COUNT> b_scales;
    u16 byte;
  };

  WordsA a_words;
  WordsB b_words;

  LS_DEVICE ScaledWarp(u32 first_row, u32 first_column) : Base(first_row, first_column) {}

  template <class Work>
  LS_DEVICE void find_scales(const Work& work, u32 first_row, u32 first_column) {
    a_words.start(first_row + (TileA::OUTER < 128 ? u32(work.row % 128) : 0));
    b_words.start(first_column + (TileB::OUTER < 128 ? u32(work.column % 128) : 0));
  }

  LS_DEVICE void load(Fragments& fragments, const u8* a_tile, const u8* b_tile, int k_block) {
    Base::load(fragments, a_tile, b_tile, k_block);
    fragments.byte = k_block * SCALES % 4;
    if (fragments.byte == 0) {
      a_words.read(b_tile + TileB::BYTES, k_block * SCALES / 4);
      b_words.read(b_tile + TileB::BYTES + Loads::TileA::BYTES, k_block * SCALES / 4);
    }
    fragments.a_scales = a_words.words, fragments.b_scales = b_words.words;
  }

  LS_DEVICE void multiply(Fragments& fragments) {
#pragma unroll
    for (int j = 0; j < COLUMNS / 8; ++j) {
#pragma unroll
      for (int turn = 0; turn < ROWS / 16; ++turn) {
        const int i = j % 2 ? ROWS / 16 - 1 - turn : turn;
        scaled_mma<SCALES>(typename TileA::Element{}, typename TileB::Element{}, this->acc[i][j], fragments.a[i],
                           fragments.b[j / 2] + j % 2 * 2,
                           {fragments.a_scales[i / 2], fragments.b_scales[j / 4], fragments.byte, u16(i % 2), u16(j % 4)});
      }
    }
  }
};

}  // namespace ls
