#pragma once
// From registers to tensor memory: sums that are changed on the way, and 16-bit operands that a product reads there.

#include "arch/tcgen05.cuh"

namespace ls {

#define LS_FOUR_STORED(i) \
  "r"(bit_cast<u32>(words[i])), "r"(bit_cast<u32>(words[i + 1])), \
  "r"(bit_cast<u32>(words[i + 2])), "r"(bit_cast<u32>(words[i + 3]))
#define LS_STORE_SIXTEEN(SHAPE, COLUMN)                                                                          \
  asm volatile("tcgen05.st.sync.aligned." SHAPE ".b32 [%0], "                                                    \
               "{%1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16};"                        \
               ::"r"(address + COLUMN), LS_FOUR_STORED(i), LS_FOUR_STORED(i + 4), LS_FOUR_STORED(i + 8),         \
                 LS_FOUR_STORED(i + 12) : "memory")

// Starts to undo load_fragments().
template <class T, int COUNT>
LS_DEVICE void store_fragments(u32 address, const T (&words)[COUNT]) {
  static_assert(COUNT % 16 == 0);
#pragma unroll
  for (int i = 0; i < COUNT; i += 16) LS_STORE_SIXTEEN("16x256b.x4", 2 * i);
}

// Starts to store 16 rows of 64 elements, in 32 columns. The words are laid out as mma.sync takes its A.
LS_DEVICE void store_operand(u32 address, const u32 (&words)[16]) {
  constexpr int i = 0;
  LS_STORE_SIXTEEN("16x128b.x8", 0);
}

LS_DEVICE void await_stored() { asm volatile("tcgen05.wait::st.sync.aligned;" ::: "memory"); }

// Starts the product of 128 rows that store_operand() left at `left`, and a SwizzledTile.
template <class Left, class Right>
LS_DEVICE void multiply_stored(u32 sums, u32 left, u32 right, bool adds) {
  using Mma = Tcgen05Mma<Left, Right>;
  static_assert(Left::K_MAJOR && Mma::KIND == MmaKind::F16);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %4, 0;\n"
                 "  tcgen05.mma.cta_group::1.kind::f16 [%0], [%1], %2, %3, adds; }"
                 ::"r"(sums), "r"(left + 8 * i), "l"(Right::descriptor(right, 0, i) | Mma::VERSION),
                   "r"(Mma::INSTRUCTION), "r"(u32(adds || i > 0)) : "memory");
  }
}

}  // namespace ls
