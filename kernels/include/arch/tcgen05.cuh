#pragma once
// Blackwell's tensor cores. One thread issues each product, and the sums stay in tensor memory: 128 lanes of 512
// columns of 32 bits, addressed as lane << 16 | column. GROUP is 1, or 2 where a pair of blocks multiplies as one.

#include "arch/mbarrier.cuh"

namespace ls {

// By a whole warp, of each block of a pair. The address arrives in shared memory at `slot`.
template <int GROUP, u32 COLUMNS>
LS_DEVICE void allocate_tensor_memory(u32 slot) {
  static_assert(COLUMNS >= 32 && COLUMNS <= 512 && (COLUMNS & (COLUMNS - 1)) == 0);
  asm volatile("tcgen05.alloc.cta_group::%1.sync.aligned.shared::cta.b32 [%0], %2;"
               ::"r"(slot), "n"(GROUP), "n"(COLUMNS) : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::%0.sync.aligned;" ::"n"(GROUP) : "memory");
}

template <int GROUP, u32 COLUMNS>
LS_DEVICE void free_tensor_memory(u32 address) {
  asm volatile("tcgen05.dealloc.cta_group::%1.sync.aligned.b32 %0, %2;"
               ::"r"(address), "n"(GROUP), "n"(COLUMNS) : "memory");
}

// On the two sides of a barrier by which threads hand tensor memory over.
LS_DEVICE void fence_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
LS_DEVICE void fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

// Arrives at the barrier, in each block of the group, once all that this thread has issued is done.
template <int GROUP>
LS_DEVICE void commit_mmas(Mbarrier barrier) {
  if constexpr (GROUP == 1) {
    asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
                 ::"r"(barrier.address) : "memory");
  } else {
    asm volatile("tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [%0], %1;"
                 ::"r"(barrier.address), "h"(u16(3)) : "memory");
  }
}

enum class MmaKind { F16, F8, I8 };

// An element's kind of instruction, and its code within that kind.
template <MmaKind KIND_, u32 CODE_> struct FormatOf { static constexpr MmaKind KIND = KIND_; static constexpr u32 CODE = CODE_; };
template <class Element> struct Format;
template <> struct Format<f16> : FormatOf<MmaKind::F16, 0> {};
template <> struct Format<bf16> : FormatOf<MmaKind::F16, 1> {};
template <> struct Format<e4m3> : FormatOf<MmaKind::F8, 0> {};
template <> struct Format<e5m2> : FormatOf<MmaKind::F8, 1> {};
template <> struct Format<u8> : FormatOf<MmaKind::I8, 0> {};
template <> struct Format<i8> : FormatOf<MmaKind::I8, 1> {};

// The product of two SwizzledTiles in each block of the group. Row r of this block's Left sums into lane r, and row n
// of all the blocks' Rights into column n.
template <class Left, class Right, int GROUP = 1>
struct Tcgen05Mma {
  static constexpr u32 M = GROUP * Left::OUTER, N = GROUP * Right::OUTER;
  static_assert(Left::OUTER == 128 && N % (16 * GROUP) == 0 && N <= 256);
  static constexpr MmaKind KIND = Format<typename Left::Element>::KIND;
  static constexpr u32 INSTRUCTION = (KIND == MmaKind::I8 ? 2 : 1) << 4 | Format<typename Left::Element>::CODE << 7 |
                                     Format<typename Right::Element>::CODE << 10 | !Left::K_MAJOR << 15 |
                                     !Right::K_MAJOR << 16 | N / 8 << 17 | M / 16 << 24;
  static constexpr u64 VERSION = u64(1) << 46;  // all that a descriptor has beyond Hopper's

#define LS_TCGEN05_MMA(NAME)                                                                    \
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %4, 0;\n"                                  \
               "  tcgen05.mma.cta_group::%5.kind::" NAME " [%0], %1, %2, %3, adds; }"           \
               ::"r"(sums), "l"(a), "l"(b), "r"(INSTRUCTION), "r"(u32(adds || i > 0)), "n"(GROUP) : "memory")

  // Starts K_BLOCKS k-blocks from `first`. `left` and `right` are the low words of the tiles' descriptors.
  template <int K_BLOCKS = 4>
  LS_DEVICE static void multiply(u32 sums, u32 left, u32 right, bool adds, int first = 0) {
#pragma unroll
    for (int i = 0; i < K_BLOCKS; ++i) {
      const u64 a = Left::descriptor(left, 0, first + i) | VERSION, b = Right::descriptor(right, 0, first + i) | VERSION;
      if constexpr (KIND == MmaKind::F16) LS_TCGEN05_MMA("f16");
      if constexpr (KIND == MmaKind::F8) LS_TCGEN05_MMA("f8f6f4");
      if constexpr (KIND == MmaKind::I8) LS_TCGEN05_MMA("i8");
    }
  }
};

// Copies a tile of scales, 128 rows by 4, to four columns. In a pair each block copies its own.
template <int GROUP>
LS_DEVICE void copy_scales(u32 address, u32 tile) {
  const u64 descriptor = u64(0x4008) << 32 | tile;  // `tile` counts in 16 bytes; no swizzle, and 8 lines in 128 bytes
  asm volatile("tcgen05.cp.cta_group::%2.32x128b.warpx4 [%0], %1;" ::"r"(address), "l"(descriptor), "n"(GROUP) : "memory");
}

// A Tcgen05Mma that applies SCALES scales to each row in a k-block: 1 for MXFP8, 2 for MXFP4 and 4 for NVFP4.
template <class Left, class Right, int GROUP, int SCALES>
struct ScaledTcgen05Mma {
  using Plain = Tcgen05Mma<Left, Right, GROUP>;
  static constexpr u32 TYPES = SCALES == 1 ? Plain::INSTRUCTION & 0x3f << 7 : 1 << 7 | 1 << 10;
  static constexpr u32 INSTRUCTION = TYPES | Plain::N / 8 << 17 | (SCALES < 4) << 23 | Plain::M / 16 << 24;
  static constexpr u32 RIGHT_COLUMNS = (Plain::N + 127) / 128 * 4;  // for four scales of each row

#define LS_SCALED_TCGEN05_MMA(NAME)                                                                          \
  asm volatile("{ .reg .pred adds; setp.ne.u32 adds, %4, 0;\n"                                               \
               "  tcgen05.mma.cta_group::%5.kind::" NAME " [%0], %1, %2, %3, [%6], [%7], adds; }"            \
               ::"r"(sums), "l"(a), "l"(b), "r"(INSTRUCTION | byte << 4 | byte << 29), "r"(u32(adds || i > 0)), \
                 "n"(GROUP), "r"(left_scales + tile * 4), "r"(right_scales + tile * RIGHT_COLUMNS) : "memory")

  template <int K_BLOCKS>
  LS_DEVICE static void multiply(u32 sums, u32 left, u32 right, u32 left_scales, u32 right_scales, bool adds) {
#pragma unroll
    for (int i = 0; i < K_BLOCKS; ++i) {
      const u64 a = Left::descriptor(left, 0, i) | Plain::VERSION, b = Right::descriptor(right, 0, i) | Plain::VERSION;
      const u32 tile = i * SCALES / 4, byte = i * SCALES % 4;
      if constexpr (SCALES == 1) LS_SCALED_TCGEN05_MMA("mxf8f6f4.block_scale.block32");
      if constexpr (SCALES == 2) LS_SCALED_TCGEN05_MMA("mxf4.block_scale.block32");
      if constexpr (SCALES == 4) LS_SCALED_TCGEN05_MMA("mxf4nvf4.block_scale.block16");
    }
  }
};

// Warp w reaches only the 32 lanes from here.
LS_DEVICE u32 first_lane_of(u32 warp) { return warp % 4 * 32; }

#define LS_EIGHT_WORDS(i) \
  "=r"(words[i]), "=r"(words[i + 1]), "=r"(words[i + 2]), "=r"(words[i + 3]), \
  "=r"(words[i + 4]), "=r"(words[i + 5]), "=r"(words[i + 6]), "=r"(words[i + 7])

// Waits for this warp's loads. The empty statements keep every use of the words behind the wait.
template <class T, int COUNT>
LS_DEVICE void await_loaded(u32 (&words)[COUNT], T (&values)[COUNT]) {
  asm volatile("tcgen05.wait::ld.sync.aligned;" ::: "memory");
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    asm volatile("" : "+r"(words[i]));
    values[i] = bit_cast<T>(words[i]);
  }
}

// A warp loads 16 lanes of 2 * COUNT columns, laid out in its registers as mma.sync would leave them.
template <class T, int COUNT>
LS_DEVICE void load_fragments(u32 address, T (&values)[COUNT]) {
  static_assert(COUNT % 32 == 0);
  u32 words[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; i += 32) {
    asm volatile("tcgen05.ld.sync.aligned.16x256b.x8.b32 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, "
                 "%14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, [%32];"
                 : LS_EIGHT_WORDS(i), LS_EIGHT_WORDS(i + 8), LS_EIGHT_WORDS(i + 16), LS_EIGHT_WORDS(i + 24)
                 : "r"(address + 2 * i) : "memory");
  }
  await_loaded(words, values);
}

// A warp loads 32 lanes of COUNT columns, each thread a lane.
template <class T, int COUNT>
LS_DEVICE void load_lanes(u32 address, T (&values)[COUNT]) {
  static_assert(COUNT % 8 == 0);
  u32 words[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; i += 8) {
    asm volatile("tcgen05.ld.sync.aligned.32x32b.x8.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
                 : LS_EIGHT_WORDS(i) : "r"(address + i) : "memory");
  }
  await_loaded(words, values);
}

}  // namespace ls
