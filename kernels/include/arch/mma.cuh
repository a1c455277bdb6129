#pragma once
// A warp's share of a tile on tensor cores: ldmatrix and mma.sync.

namespace ls {

// Each instruction multiplies 16 rows by 8 columns over 32 bytes of K. sm_75 takes it in pieces.
#define LS_MMA(SHAPE_AND_TYPES, C)                                                                      \
  asm volatile("mma.sync.aligned." SHAPE_AND_TYPES " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "    \
               "{%0, %1, %2, %3};"                                                                      \
               : C(c[0]), C(c[1]), C(c[2]), C(c[3])                                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))

LS_DEVICE void mma(f16, f16, float* c, const u32* a, const u32* b) {
#if __CUDA_ARCH__ >= 800
  LS_MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
#else
#pragma unroll
  for (int k = 0; k < 2; ++k) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(b[k]));
  }
#endif
}

#if __CUDA_ARCH__ >= 800
LS_DEVICE void mma(bf16, bf16, float* c, const u32* a, const u32* b) {
  LS_MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}
LS_DEVICE void mma(float, float, float* c, const u32* a, const u32* b) {
  LS_MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
}
#define LS_IMMA(TYPES) LS_MMA("m16n8k32.row.col.s32." TYPES ".s32", "+r")
#else
#define LS_IMMA(TYPES)                                                                                  \
  _Pragma("unroll") for (int i = 0; i < 4; ++i)                                                         \
  asm volatile("mma.sync.aligned.m8n8k16.row.col.s32." TYPES ".s32 {%0, %1}, {%2}, {%3}, {%0, %1};"     \
               : "+r"(c[i % 2 * 2]), "+r"(c[i % 2 * 2 + 1]) : "r"(a[i]), "r"(b[i / 2]))
#endif

LS_DEVICE void mma(i8, i8, int* c, const u32* a, const u32* b) { LS_IMMA("s8.s8"); }
LS_DEVICE void mma(i8, u8, int* c, const u32* a, const u32* b) { LS_IMMA("s8.u8"); }
LS_DEVICE void mma(u8, i8, int* c, const u32* a, const u32* b) { LS_IMMA("u8.s8"); }
LS_DEVICE void mma(u8, u8, int* c, const u32* a, const u32* b) { LS_IMMA("u8.u8"); }

#if __CUDA_ARCH__ >= 890
#define LS_FP8_MMA(A, B)                                            \
  LS_DEVICE void mma(A, B, float* c, const u32* a, const u32* b) {  \
    LS_MMA("m16n8k32.row.col.f32." #A "." #B ".f32", "+f");         \
  }
LS_FP8_MMA(e4m3, e4m3) LS_FP8_MMA(e4m3, e5m2) LS_FP8_MMA(e5m2, e4m3) LS_FP8_MMA(e5m2, e5m2)
#endif

// Reads 16 rows (of A) or columns (of B) by 32 bytes of K, as four 8x8 matrices in operand order.
template <class Tile, bool IS_A>
struct FragmentReader {
  static constexpr int K_BLOCK = 32 / sizeof(typename Tile::Element);
  u32 base;

  LS_DEVICE FragmentReader(u32 first) {
    const u32 lane = threadIdx.x % 32, minor = lane / 8 % 2, major = lane / 16;
    const u32 outer = first + (IS_A ? minor : major) * 8, k = (IS_A ? major : minor) * (K_BLOCK / 2);
    base = Tile::K_MAJOR ? Tile::offset(outer + lane % 8, k) : Tile::offset(k + lane % 8, outer);
  }

  LS_DEVICE void read(u32 (&r)[4], const u8* tile, int outer, int k_block) const {
    if constexpr (Tile::K_MAJOR) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                   : "r"(shared_address(tile) + Tile::moved(base, outer, k_block * K_BLOCK)) : "memory");
    } else {
      static_assert(sizeof(typename Tile::Element) == 2, "ldmatrix transposes 16-bit elements only");
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
                   : "r"(shared_address(tile) + Tile::moved(base, k_block * K_BLOCK, outer)) : "memory");
    }
  }
};

// Tensor cores would truncate a float to tf32; this rounds it.
template <int COUNT>
LS_DEVICE void round_to_tf32(u32 (&fragments)[COUNT][4]) {
#pragma unroll
  for (int i = 0; i < COUNT * 4; ++i) {
    u32& bits = fragments[i / 4][i % 4];
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  }
}

template <class Problem, class TileA, class TileB, int ROWS, int COLUMNS>
struct TensorCoreWarp {
  using Accumulator = typename Problem::Accumulator;
  static constexpr int K_BLOCKS = TileA::BLOCK_K / FragmentReader<TileA, true>::K_BLOCK;
  struct Fragments {
    u32 a[ROWS / 16][4], b[COLUMNS / 16][4];
  };

  FragmentReader<TileA, true> a_reader;
  FragmentReader<TileB, false> b_reader;
  Accumulator acc[ROWS / 16][COLUMNS / 8][4] = {};

  LS_DEVICE TensorCoreWarp(u32 first_row, u32 first_column) : a_reader(first_row), b_reader(first_column) {}

  LS_DEVICE void load(Fragments& fragments, const u8* a_tile, const u8* b_tile, int k_block) const {
#pragma unroll
    for (int i = 0; i < ROWS / 16; ++i) a_reader.read(fragments.a[i], a_tile, i * 16, k_block);
#pragma unroll
    for (int j = 0; j < COLUMNS / 16; ++j) b_reader.read(fragments.b[j], b_tile, j * 16, k_block);
  }

  LS_DEVICE void multiply(Fragments& fragments) {
    if constexpr (sizeof(typename TileA::Element) == 4) {
      round_to_tf32(fragments.a);
      round_to_tf32(fragments.b);
    }
#pragma unroll
    for (int j = 0; j < COLUMNS / 8; ++j) {
#pragma unroll
      for (int turn = 0; turn < ROWS / 16; ++turn) {
        const int i = j % 2 ? ROWS / 16 - 1 - turn : turn;  // back and forth: one operand is always reused
        mma(typename TileA::Element{}, typename TileB::Element{}, acc[i][j], fragments.a[i],
            fragments.b[j / 2] + j % 2 * 2);
      }
    }
  }

  template <class Promotion>
  LS_DEVICE void promote(Promotion& promotion) {
#pragma unroll
    for (int i = 0; i < ROWS / 16; ++i) promotion.add(i, acc[i][0]);
    memset(acc, 0, sizeof(acc));
  }

  template <class Promotion>
  LS_DEVICE void take_totals(const Promotion& promotion) { memcpy(acc, promotion.totals, sizeof(acc)); }

  // Writes rows 16 * index to 16 * index + 15.
  template <class Subtile>
  LS_DEVICE void write(const Subtile& subtile, int index) const {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int j = 0; j < COLUMNS / 8; ++j) {
      const Accumulator* c = acc[index][j];
      store_shared(subtile.at(lane / 4, j * 8 + lane % 4 * 2), Vec<Accumulator, 2>{c[0], c[1]});
      store_shared(subtile.at(lane / 4 + 8, j * 8 + lane % 4 * 2), Vec<Accumulator, 2>{c[2], c[3]});
    }
  }
};

}  // namespace ls
