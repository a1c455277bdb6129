#pragma once
// One k-tile of packed weights in shared memory, and how a warp takes them from there as the tensor cores' A operand.
//
// Lane 4 * g + c works on COLUMNS columns, whose place depends on g. Of each k-block of 32 along K it has four pairs
// for each column. They lie in the two halves of a word, where one mask frees both.

#include "gemm/shared_tile.cuh"

namespace ls {

constexpr int PACKED_K_TILE = 128, PACKED_K_BLOCK = 32;

template <class Problem>
struct PackedTile {
  using Element = typename Problem::B::Element;
  static constexpr bool K_MAJOR = Problem::B::K_MAJOR, ALONG_K = Problem::PACKED_ALONG_K;
  static constexpr int PER_ELEMENT = 8 * sizeof(Element) / Problem::BITS;
  static constexpr int COLUMNS_PER_ELEMENT = ALONG_K ? 1 : PER_ELEMENT;
  static constexpr int OUTER = Problem::BLOCK_N / COLUMNS_PER_ELEMENT;
  static constexpr int BLOCK_K = PACKED_K_TILE / (ALONG_K ? PER_ELEMENT : 1);
  static constexpr int LINES = K_MAJOR ? OUTER : BLOCK_K, LINE_LENGTH = K_MAJOR ? BLOCK_K : OUTER;
  static constexpr int LINE_BYTES = LINE_LENGTH * sizeof(Element), BYTES = LINES * LINE_BYTES;

  // The 16-byte chunks are permuted so that the lines which a warp reads together cover all the banks.
  LS_DEVICE static constexpr u32 at_byte(u32 line, u32 byte) {
    const u32 adjacent = LINE_BYTES >= 128 ? line % 8 : line * LINE_BYTES / 128 % (LINE_BYTES / 16);
    return (line * LINE_BYTES + byte) ^ (K_MAJOR ? line / 4 % 8 : ALONG_K ? line % 4 * 2 : adjacent) * 16;
  }

  LS_DEVICE static constexpr u32 offset(u32 line, u32 position) { return at_byte(line, position * sizeof(Element)); }
  LS_DEVICE static u32 moved(u32 base, u32 line, u32 position) { return moved_by(base, offset(line, position)); }
};

template <bool TRANSPOSED>
LS_DEVICE Vec<u32, 4> load_matrices(const u8* line) {
  Vec<u32, 4> r;
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(line)) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(shared_address(line)) : "memory");
  }
  return r;
}

// With IN_ORDER, pair p holds 8 p + 2 c and the next along K, as wgmma needs. Otherwise words that are packed along K
// are dealt out whole, which saves moving their bytes, and the other operand must be paired as their fields are.
template <class Problem, bool IN_ORDER>
struct PackedReader {
  using Tile = PackedTile<Problem>;
  template <int THREADS> using Load = OperandLoad<typename Problem::B, Tile, THREADS>;
  static constexpr int BITS = Problem::BITS, FIELDS = 32 / BITS, PAIRS = FIELDS / 2, COLUMNS = Problem::WARP_N / 8;
  static constexpr int WORDS = PACKED_K_BLOCK / FIELDS;  // of one column in a k-block, if packed along K
  static constexpr bool ALONG_K = Tile::ALONG_K, GATHERS = ALONG_K && IN_ORDER;
  static constexpr bool HAS_ONE_WORD = ALONG_K && !GATHERS && WORDS == 4;  // of each column in a k-block: word c
  static constexpr bool IN_HALVES = false;  // else word c has the neighbours from 4 c on, and from 16 + 4 c on
  u32 base, selector = 0;

  // Which of its word's neighbours a field is.
  LS_DEVICE static constexpr u32 neighbour(u32 field) { return Problem::FIELD_ORDER >> 4 * field & 7; }

  // The lane's i-th column, among the warp's. Each four are neighbours if ARE_ADJACENT.
  static constexpr bool ARE_ADJACENT = ALONG_K || Problem::FIELD_ORDER == 0x76543210;
  LS_DEVICE static u32 column(int i) {
    const u32 g = threadIdx.x % 32 / 4;
    if (ARE_ADJACENT) return i / 4 * 32 + 4 * g + i % 4;
    return (i / PAIRS * 4 + g / 2) * FIELDS + neighbour(g % 2 * PAIRS + i % PAIRS);
  }

  // Where in its word the i-th column's pair is.
  LS_DEVICE static constexpr int field(int i, int pair) { return GATHERS ? 0 : (ALONG_K ? pair : i) % PAIRS; }

  LS_DEVICE PackedReader(u32 first_column) {
    const u32 lane = threadIdx.x % 32, g = lane / 4, c = lane % 4;
    if (!ALONG_K) base = Tile::at_byte(lane, first_column * BITS / 8);
    else if (!Tile::K_MAJOR) base = Tile::at_byte(GATHERS ? 0 : c, (first_column + 4 * g) * 4);
    else base = Tile::at_byte(first_column + (GATHERS ? 4 * g : lane % 8 * 4 + lane / 8), 0);
#pragma unroll
    for (u32 field = 0; GATHERS && field < FIELDS; ++field) {
      const u32 byte = BITS == 4 ? field / 2 + field % 2 * 4 : field + c / 2 * 4;
      if (neighbour(field) / 2 == c % PAIRS) selector |= byte << neighbour(field) % 2 * 8;
    }
  }

  LS_DEVICE void read(u32 (&words)[COLUMNS][4], const u8* tile, int k_block) const {
    const auto line = [&](u32 lines, u32 bytes) { return tile + moved_by(base, Tile::at_byte(lines, bytes)); };
    const auto chunk = [&](u32 lines, u32 bytes) {
      return load_vec<4>(reinterpret_cast<const u32*>(line(lines, bytes)));
    };
    if constexpr (!ALONG_K) {  // transposing 16-bit units puts two neighbours along K in each word
#pragma unroll
      for (int i = 0; i < COLUMNS; i += PAIRS) {
        const auto units = load_matrices<true>(line(k_block * PACKED_K_BLOCK, i / PAIRS * 16));
#pragma unroll
        for (int j = 0; j < 4 * PAIRS; ++j) words[i + j / 4][j % 4] = units[j % 4] ^ Problem::FLIP;
      }
    } else {
      constexpr int COUNT = GATHERS ? WORDS : WORDS / 4;
      u32 own[COLUMNS][COUNT];
#pragma unroll
      for (int i = 0; i < COLUMNS; i += 4) {
#pragma unroll
        for (int w = 0; w < COUNT; ++w) {
          // Across lines, a load gives one word of four columns. Along them, four words of one.
          const bool is_along = GATHERS && Tile::K_MAJOR;
          const int word = k_block * WORDS + (is_along ? w / 4 * 4 : GATHERS ? w : 4 * w);
          const auto four = !Tile::K_MAJOR ? chunk(word, i * 32)
                            : GATHERS      ? chunk(i * 8 + w % 4, word * 4)
                                           : load_matrices<false>(line(i * 8, word * 4));
#pragma unroll
          for (int j = 0; j < 4; ++j) {
            (is_along ? own[i + w % 4][(w / 4 * 4 + j) % COUNT] : own[i + j][w]) = four[j] ^ Problem::FLIP;
          }
        }
      }
#pragma unroll
      for (int j = 0; j < 4 * COLUMNS; ++j) {
        const int i = j / 4, pair = j % 4;
        if constexpr (!GATHERS) words[i][pair] = own[i][pair / PAIRS];
        else if constexpr (BITS == 4) words[i][pair] = __byte_perm(own[i][pair], own[i][pair] >> 4, selector);
        else words[i][pair] = __byte_perm(own[i][2 * pair], own[i][2 * pair + 1], selector);
      }
    }
  }
};

}  // namespace ls
