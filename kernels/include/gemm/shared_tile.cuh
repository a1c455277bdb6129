#pragma once
// One operand's tile in shared memory, and the two ways to fill it.
//
// An Operand states Element, K_MAJOR, ASYNC, RAGGED, WIDTH (elements in a copy) and Cursor.

#include "problem.cuh"

namespace ls {

extern __shared__ __align__(1024) u8 shared_memory[];

// The sum of two places in a tile whose 16-byte chunks are permuted by XOR, if adding them carries no bit. With a
// constant delta this is an immediate on one of a few registers.
LS_DEVICE u32 moved_by(u32 base, u32 delta) { return (base ^ (delta & 0x70)) + (delta & ~0x70u); }

// OUTER rows or columns of the result by BLOCK_K of K. Lines run along whichever of the two is
// contiguous in global memory. The 16-byte chunks of each line are permuted, so that one chunk from
// each of eight consecutive lines covers all the banks.
template <class T, int OUTER_, int BLOCK_K_, bool K_MAJOR_>
struct SharedTile {
  using Element = T;
  static constexpr int OUTER = OUTER_, BLOCK_K = BLOCK_K_;
  static constexpr bool K_MAJOR = K_MAJOR_;
  static constexpr int LINES = K_MAJOR ? OUTER : BLOCK_K;
  static constexpr int LINE_LENGTH = K_MAJOR ? BLOCK_K : OUTER;
  static constexpr int LINE_BYTES = LINE_LENGTH * sizeof(T);
  static constexpr int BYTES = LINES * LINE_BYTES;

  LS_DEVICE static constexpr u32 offset(u32 line, u32 position) {
    const u32 twist = LINE_BYTES >= 128 ? line % 8 : line * LINE_BYTES / 128 % (LINE_BYTES / 16);
    return line * LINE_BYTES + (u32(position * sizeof(T)) ^ twist * 16);
  }

  // offset(l + line, p + position), given base = offset(l, p).
  LS_DEVICE static u32 moved(u32 base, u32 line, u32 position) { return moved_by(base, offset(line, position)); }
};

// OUTER rows or columns of the result by 128 bytes of K, as TMA writes it and tensor cores read it: lines of
// 128 bytes, in which the 16-byte chunk number is XORed with the line number. Longer lines are cut into
// panels. The interface is SharedTile's, so that an OperandLoad can fill it.
template <class T, int OUTER_, bool K_MAJOR_>
struct SwizzledTile {
  using Element = T;
  static constexpr int OUTER = OUTER_, BLOCK_K = 128 / sizeof(T);
  static constexpr bool K_MAJOR = K_MAJOR_;
  static constexpr int LINES = K_MAJOR ? OUTER : BLOCK_K, LINE_LENGTH = K_MAJOR ? BLOCK_K : OUTER;
  static constexpr int BYTES = OUTER * 128;
  static_assert(K_MAJOR || sizeof(T) == 2, "tensor cores transpose 16-bit elements only");

  LS_DEVICE static constexpr u32 offset(u32 line, u32 position) {
    return (position / BLOCK_K * LINES + line) * 128 + (position % BLOCK_K * u32(sizeof(T)) ^ line % 8 * 16);
  }

  LS_DEVICE static u32 moved(u32 base, u32 line, u32 position) { return moved_by(base, offset(line, position)); }

  // A descriptor counts in 16 bytes. Its low word holds the address and the distance between panels.
  LS_DEVICE static u32 describe(u32 address) { return (address & 0x3ffff) >> 4 | (K_MAJOR ? 1 : 64 * 128 / 16) << 16; }

  // The descriptor of 32 bytes of K, from a multiple of 64 along OUTER. Its high word says that the
  // swizzle is 128 bytes wide and that groups of eight lines lie 1024 bytes apart.
  LS_DEVICE static u64 descriptor(u32 low_word, int outer, int k_block) {
    return u64(0x40000040) << 32 | (low_word + (outer * 128 + k_block * (K_MAJOR ? 32 : 16 * 128)) / 16);
  }
};

template <class T>
struct Source {
  const T* pointer;
  bool valid;  // if not, the copy is zeros and the pointer is not used
};

template <class Problem, class Operand, bool ASYNC = Operand::ASYNC, class Cursor = typename Operand::Cursor>
struct OperandHooks {
  // Once for each of a thread's copies. The contiguous one of `outer` and `k` counts copies; `k` lies within a k-tile.
  LS_HOOK(true, locate, Cursor(Operand, int batch, typename Problem::Index outer, int k));
  LS_HOOK(Operand::ASYNC, source, Source<typename Operand::Element>(Cursor, int k_tile));  // even past the last k-tile
};

// The Raw loads are made a k-tile ahead. The elements that they give are zeros past the end of K.
template <class Problem, class Operand, class Cursor>
struct OperandHooks<Problem, Operand, false, Cursor> : OperandHooks<Problem, Operand, true> {
  LS_HOOK(true, fetch, typename Operand::Raw(Cursor, int k_tile));
  LS_HOOK(true, transform, Vec<typename Operand::Element, Operand::WIDTH>(Cursor, int k_tile, typename Operand::Raw));
};

// Where a thread's share of a tile comes from. It makes COPIES copies of Operand::WIDTH elements for each k-tile.
template <class Operand, class Tile, int THREADS>
struct Cursors {
  static constexpr u32 WIDTH = Operand::WIDTH;
  static constexpr u32 PER_LINE = Tile::LINE_LENGTH / WIDTH;
  // So many threads stand side by side, and each makes PASSES copies of a line.
  static constexpr u32 ABREAST = (PER_LINE | THREADS) & (0 - (PER_LINE | THREADS)), PASSES = PER_LINE / ABREAST;
  static constexpr u32 PIECES = Tile::LINES * ABREAST;  // of one pass
  static constexpr int COPIES = (PIECES + THREADS - 1) / THREADS * PASSES;

  typename Operand::Cursor cursors[COPIES];
  u32 first_offset;
  bool has_work;

  LS_DEVICE static constexpr u32 line_step(int copy) { return copy / PASSES * (THREADS / ABREAST); }
  LS_DEVICE static constexpr u32 piece_step(int copy) { return copy % PASSES * ABREAST; }

  // A ragged tile repeats its last row or column. Those results are never stored, and the loop needs no test.
  template <class Problem, class Index>
  LS_DEVICE void start(const Problem& problem, u32 thread, int batch, Index first, Index size) {
    static_assert(sizeof(OperandHooks<Problem, Operand>) > 0);
    has_work = PIECES >= THREADS || thread < PIECES;
    const u32 line = thread / ABREAST % Tile::LINES, piece = thread % ABREAST;
    first_offset = Tile::offset(line, piece * WIDTH);
    constexpr int GRAIN = Tile::K_MAJOR ? 1 : WIDTH;
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      const int along = piece + piece_step(i), across = line + line_step(i);
      Index outer = first / GRAIN + (Tile::K_MAJOR ? across : along);
      if (Operand::RAGGED) outer = min_of<Index>(outer, (size - 1) / GRAIN);
      cursors[i] = problem.locate(Operand{}, batch, outer, Tile::K_MAJOR ? along : across);
    }
  }

  LS_DEVICE u32 offset(int copy) const { return Tile::moved(first_offset, line_step(copy), piece_step(copy) * WIDTH); }
};

template <int BYTES>
LS_DEVICE void copy_async(u32 destination, const void* source, bool valid) {
  if constexpr (BYTES == 16) {
    asm volatile(
        "{ .reg .pred skip; setp.eq.u32 skip, %2, 0;\n"
        "  cp.async.cg.shared.global.L2::128B [%0], [%1], 16, skip; }" ::"r"(destination), "l"(source), "r"(u32(valid))
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred skip; setp.eq.u32 skip, %2, 0;\n"
        "  cp.async.ca.shared.global [%0], [%1], %3, skip; }" ::"r"(destination), "l"(source), "r"(u32(valid)),
        "n"(BYTES)
        : "memory");
  }
}

LS_DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Returns once at most the newest PENDING groups of this thread's copies are unfinished.
template <int PENDING>
LS_DEVICE void wait_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// An OperandLoad brings one k-tile of an operand: begin() in PARTS parts between the multiplications, then end().
// A k-tile that is not `live` lies past the end of the sum.
template <class Operand, class Tile, int THREADS, bool ASYNC = Operand::ASYNC>
struct OperandLoad;

// Plain data goes straight to shared memory.
template <class Operand, class Tile, int THREADS>
struct OperandLoad<Operand, Tile, THREADS, true> : Cursors<Operand, Tile, THREADS> {
  template <int PARTS, class Problem>
  LS_DEVICE void begin(const Problem& problem, int part, u8* tile, int k_tile, bool live) {
#pragma unroll
    for (int i = 0; i < this->COPIES; ++i) {
      if (i * PARTS / this->COPIES == part && this->has_work) {
        const auto from = problem.source(this->cursors[i], k_tile);
        copy_async<Operand::WIDTH * sizeof(*from.pointer)>(shared_address(tile) + this->offset(i), from.pointer,
                                                           live && from.valid);
      }
    }
  }

  template <class Problem>
  LS_DEVICE void end(const Problem&, u8*, int, bool) {}
};

// Anything else waits in registers while the k-tile before it is multiplied, and is then transformed.
template <class Operand, class Tile, int THREADS>
struct OperandLoad<Operand, Tile, THREADS, false> : Cursors<Operand, Tile, THREADS> {
  typename Operand::Raw raw[Cursors<Operand, Tile, THREADS>::COPIES];

  template <int PARTS, class Problem>
  LS_DEVICE void begin(const Problem& problem, int part, u8*, int k_tile, bool live) {
    if (part != 0 || !live || !this->has_work) return;
#pragma unroll
    for (int i = 0; i < this->COPIES; ++i) raw[i] = problem.fetch(this->cursors[i], k_tile);
  }

  template <class Problem>
  LS_DEVICE void end(const Problem& problem, u8* tile, int k_tile, bool live) {
    if (!live || !this->has_work) return;
#pragma unroll
    for (int i = 0; i < this->COPIES; ++i) {
      store_shared(reinterpret_cast<typename Tile::Element*>(tile + this->offset(i)),
                   problem.transform(this->cursors[i], k_tile, raw[i]));
    }
  }
};

}  // namespace ls
