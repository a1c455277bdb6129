#pragma once
// Reduces rows: reductions, softmax, the norms and matrix-vector products.
//
// The threads of a row share ROWS rows and traverse them in steps. What a thread loads for one step is a
// Chunk. Each of PASSES passes adds the chunks to its totals, which the threads then merge; with
// STORES_COLUMNS, one more stores a value for each column. The first HELD chunks stay in registers
// throughout, and the rest are loaded UNROLL at a time.
//
// A row's threads are neighbours when the columns are contiguous in memory. When the rows are (ACROSS),
// neighbours have different rows. With SPLIT, several blocks share a row. Each pass then takes a launch of its own, in
// which the GATHERED passes before it only merge the partial totals that their launches stored.
//
// The Problem is a block of block.cuh.
// It supplies those constants; rows(), steps(), log2_threads_per_row(), tiles() of rows, splits(); and
//   State                                      the totals of every pass, and values that serve a whole row
//   totals(Pass<P>, state)                     with each(f) over its members, and COMMUTES
//   merge(totals, other)
//   load(chunk, row, step)
//   begin(Pass<P>, state, row)                 before each pass; it sets that pass's totals to their identity
//   cache(Pass<P>, chunk, state, row, step)    if CACHES[P]: puts in the chunk what a later pass needs again
//   accumulate(Pass<P>, chunk, state, row, step)
//   gather(Pass<P>, state, row, split)         in its place if P < GATHERED
//   store_columns(chunk, state, row, step)     with STORES_COLUMNS
//   store_row(state, row)                      with STORES_ROW, in one thread of the row
//   store_partial(state, row, split)           with STORES_PARTIAL, in its place if there are several splits

namespace ls {

template <int P> struct Pass {};

// A vector as it was loaded. Unpacking it only where it is used keeps it small, and its load in flight.
template <class T, int N>
struct Packed {
  using W = typename Word<N * sizeof(T)>::type;
  Vec<W, N * sizeof(T) / sizeof(W)> words;

  template <class... Valid>
  LS_DEVICE void load(const T* source, Valid... valid) {
    words = load_vec<N * sizeof(T) / sizeof(W)>(reinterpret_cast<const W*>(source), valid...);
  }
  LS_DEVICE void load(T* source, bool valid) {
    words = load_vec<N * sizeof(T) / sizeof(W)>(reinterpret_cast<W*>(source), valid);
  }
  LS_DEVICE T operator[](int lane) const { return bit_cast<Vec<T, N>>(words)[lane]; }
};

// An operand that every row reads, N elements a step, copied to shared memory from FIRST on.
// Read in place, a step wider than 16 bytes would use only a part of each sector in each load.
template <class T, int N, int STEPS, int FIRST>
struct Staged {
  static constexpr int PIECES = N * sizeof(T) / 16;
  static constexpr int PITCH = (STEPS + 7) / 8 * 8 + (PIECES < 8 ? 8 / PIECES : 1);  // spreads the copy over all banks

  template <class Problem>
  static LS_DEVICE void copy(const Problem& problem, const T* source) {
    constexpr int THREADS = Problem::THREADS;
    uint4* const shared = problem.shared_memory();
    static_assert(16 * (FIRST + (PIECES - 1) * PITCH + STEPS) <= Problem::SHARED_BYTES);
#pragma unroll 4
    for (int first = 0; first < STEPS * PIECES; first += THREADS) {
      const u32 i = first + problem.thread_index();
      if (STEPS * PIECES % THREADS == 0 || i < STEPS * PIECES) {
        shared[FIRST + i % PIECES * PITCH + i / PIECES] = reinterpret_cast<const uint4*>(source)[i];
      }
    }
    problem.sync_block();
  }

  static LS_DEVICE Packed<T, N> read(const uint4* shared, int step) {
    Packed<T, N> chunk;
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) chunk.words[piece] = shared[FIRST + piece * PITCH + step];
    return chunk;
  }
};

// The steps of a division whose divisor serves a whole row, so that only the last is repeated. Both operands
// are first multiplied by a power of two that brings the divisor near +1, which takes the place of a range
// check. The result is the correctly rounded one unless it is below 2^-100, where its last place may be off.
LS_DEVICE float divisor_scale(float b) {
  const u32 bits = __float_as_uint(b);
  return __uint_as_float((bits & 0x80000000) | max_of(253 - int(bits >> 23 & 255), 1) << 23);
}

LS_DEVICE float reciprocal(float b) { return __frcp_rn(b); }

LS_DEVICE float corrected_quotient(float a, float b, float reciprocal) {
  const float quotient = __fmul_rn(a, reciprocal), excess = fmaf(quotient, b, -a);
  return isfinite(excess) ? fmaf(excess, -reciprocal, quotient) : quotient;
}

// Shuffles and the exchange through shared memory move 32-bit words.
template <class T> using Words = Vec<u32, (sizeof(T) + 3) / 4>;

template <class T> LS_DEVICE Words<T> to_words(T value) {
  if constexpr (sizeof(T) < 4) return {u32(value)};
  else return bit_cast<Words<T>>(value);
}

template <class T> LS_DEVICE void set_words(T& value, Words<T> words) {
  if constexpr (sizeof(T) < 4) value = T(words[0]);
  else value = bit_cast<T>(words);
}

// `total` with each of its words replaced by `change(word, position)`.
template <class Total, class Change>
LS_DEVICE Total map_words(Total total, Change change) {
  int position = 0;
  total.each([&](auto& value) {
    auto words = to_words(value);
#pragma unroll
    for (int i = 0; i < sizeof(words) / 4; ++i) words[i] = change(words[i], position++);
    set_words(value, words);
  });
  return total;
}

// Which threads of the block work together: those whose indices differ only in `bits` bits from `low` up.
template <class Problem>
struct RowThreads {
  static constexpr int THREADS = Problem::THREADS;
  int bits, low;
  int member;  // this thread among its row's
  int index;   // the row within the block

  LS_DEVICE explicit RowThreads(int bits) : bits(bits), low(Problem::ACROSS ? Problem::THREAD_BITS - bits : 0) {
    const u32 thread = Problem::thread_index();
    member = Problem::ACROSS ? thread >> low : thread & (size() - 1);
    index = Problem::ACROSS ? thread & (count() - 1) : thread >> bits;
  }

  LS_DEVICE int size() const { return 1 << bits; }
  LS_DEVICE int count() const { return THREADS >> bits; }

  // Leaves the row's total in its first member, and with EVERYONE in the others too.
  template <bool EVERYONE, class Total>
  LS_DEVICE void merge(const Problem& problem, Total& total, u32* shared) const {
    const int lane_bits = max_of(0, min_of(bits, 5 - low));
    const int warp_bits = bits - lane_bits;
    merge_lanes(problem, total, lane_bits);
    if (warp_bits > 0) {
      const int pitch = THREADS >> lane_bits;
      const auto place = [&](int warp) {
        return Problem::ACROSS ? (warp << low) + index : (index << warp_bits) + warp;
      };
      const int own_warp = member >> lane_bits;
      if (member == own_warp << lane_bits) {
        map_words(total, [&](u32 word, int i) { return shared[i * pitch + place(own_warp)] = word; });
      }
      problem.sync_block();
      if (!EVERYONE && own_warp > 0) return;

      // The lanes of a warp share out the warps' totals, and merge once more.
      const int reader_bits = min_of(lane_bits, warp_bits);
      const int reader = member & ((1 << reader_bits) - 1);
      const auto read = [&](int warp) {
        return map_words(total, [&](u32, int i) { return shared[i * pitch + place(warp)]; });
      };
      total = read(reader);
#pragma unroll 4
      for (int i = 1; i < 1 << (warp_bits - reader_bits); ++i) problem.merge(total, read((i << reader_bits) + reader));
      merge_lanes(problem, total, reader_bits);
    }
    if constexpr (EVERYONE && !Total::COMMUTES) {  // lanes merged in different orders, and must agree
      const int first_lane = threadIdx.x & 31 & ~((size() - 1) << low);
      total = map_words(total, [&](u32 word, int) { return __shfl_sync(~0u, word, first_lane); });
    }
  }

  template <class Total>
  LS_DEVICE void merge_lanes(const Problem& problem, Total& total, int lane_bits) const {
#pragma unroll
    for (int bit = 0; bit < 5; ++bit) {
      if (bit < lane_bits) {
        const auto swapped = [&](u32 word, int) { return __shfl_xor_sync(~0u, word, 1 << (low + bit)); };
        problem.merge(total, map_words(total, swapped));
      }
    }
  }
};

// One thread's share of the work.
template <class Problem>
struct RowReducer {
  using Chunk = typename Problem::Chunk;
  using Row = typename Problem::Row;
  using Step = typename Problem::Step;
  static constexpr int HELD = Problem::HELD, UNROLL = Problem::UNROLL, PASSES = Problem::PASSES;

  const Problem& problem;
  const RowThreads<Problem> threads;
  Row row;
  bool is_spare;  // past the last row: it repeats that row, to keep in step with its warp, and stores nothing
  int split;
  Step first, stride;
  Chunk held[HELD ? HELD : 1] = {};
  typename Problem::State state;

  LS_DEVICE explicit RowReducer(const Problem& problem) : problem(problem), threads(problem.log2_threads_per_row()) {
    split = Problem::SPLIT ? problem.block_index() / u32(problem.tiles()) : 0;
    row = Row(problem.block_index() - split * problem.tiles()) * threads.count() + threads.index;
    is_spare = Problem::HAS_SPARE_ROWS && row >= problem.rows();
    if (is_spare) row = problem.rows() - 1;
    first = Step(split) * threads.size() + threads.member;
    stride = Step(problem.splits()) * threads.size();
  }

  // The second test alone would do; the first lets the compiler drop it where the sizes are constants.
  LS_DEVICE bool is_held(int i) const {
    return (i + 1) * stride <= problem.steps() || first + i * stride < problem.steps();
  }

  LS_DEVICE void run() {
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      if (is_held(i)) problem.load(held[i], row, first + i * stride);
    }
    reduce_from<0>();
    if (is_spare) return;
    if constexpr (Problem::STORES_PARTIAL) {
      if (problem.splits() > 1) {
        if (threads.member == 0) problem.store_partial(state, row, split);
        return;
      }
    }
    if constexpr (Problem::STORES_ROW) {
      if (threads.member == 0 && split == 0) problem.store_row(state, row);
    }
    if constexpr (Problem::STORES_COLUMNS) {
      problem.begin(Pass<PASSES>(), state, row);
      traverse<PASSES>();
    }
  }

  template <int P>
  LS_DEVICE void reduce_from() {
    problem.begin(Pass<P>(), state, row);
    if constexpr (P < Problem::GATHERED) {
#pragma unroll 4
      for (int other = threads.member; other < problem.splits(); other += threads.size()) {
        problem.gather(Pass<P>(), state, row, other);
      }
    } else {
      traverse<P>();
    }
    // Passes alternate between two areas, so one barrier a pass is enough.
    static_assert(4 * (P % 2 + 1) * Problem::EXCHANGE_WORDS <= Problem::SHARED_BYTES);
    u32* const shared = reinterpret_cast<u32*>(problem.shared_memory()) + P % 2 * Problem::EXCHANGE_WORDS;
    constexpr bool FOR_EVERYONE = P + 1 < PASSES || Problem::STORES_COLUMNS;
    threads.template merge<FOR_EVERYONE>(problem, Problem::totals(Pass<P>(), state), shared);
    if constexpr (P + 1 < PASSES) reduce_from<P + 1>();
  }

  template <int P>
  LS_DEVICE void traverse() {
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      if (is_held(i)) {
        cache<P>(held[i], first + i * stride);
        visit<P>(held[i], first + i * stride);
      }
    }
    if constexpr (UNROLL > 0) {
      const Step steps = problem.steps();
#pragma unroll 1
      for (Step step = first + HELD * stride; step < steps; step += UNROLL * stride) {
        const auto exists = [&](int i) { return i == 0 || Problem::WHOLE_ROUNDS || step + i * stride < steps; };
        Chunk chunks[UNROLL] = {};
#pragma unroll
        for (int i = 0; i < UNROLL; ++i) {
          if (exists(i)) problem.load(chunks[i], row, step + i * stride);
        }
#pragma unroll
        for (int i = 0; i < UNROLL; ++i) {
          if (exists(i)) {
            cache_through<P>(chunks[i], step + i * stride);
            visit<P>(chunks[i], step + i * stride);
          }
        }
      }
    }
  }

  template <int P>
  LS_DEVICE void visit(const Chunk& chunk, Step step) {
    if constexpr (P < PASSES) problem.accumulate(Pass<P>(), chunk, state, row, step);
    else problem.store_columns(chunk, state, row, step);
  }

  template <int P>
  LS_DEVICE void cache(Chunk& chunk, Step step) const {
    if constexpr (Problem::CACHES[P]) problem.cache(Pass<P>(), chunk, state, row, step);
  }

  // A chunk that was read again has none of the values that earlier passes cached in it.
  template <int P>
  LS_DEVICE void cache_through(Chunk& chunk, Step step) const {
    if constexpr (P > 0) cache_through<P - 1>(chunk, step);
    cache<P>(chunk, step);
  }
};

template <class Problem>
LS_DEVICE void reduce_rows(const Problem& problem) {
  RowReducer<Problem>(problem).run();
}

}  // namespace ls
