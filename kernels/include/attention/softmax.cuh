#pragma once
// What every attention kernel shares: a block's work tile, the online softmax, and the way out for its results.
//
// A matrix of queries (its rows) meets one matrix of keys and one of values. Heads that share those are further rows.
// The Problem supplies
//   constants  BLOCK_M rows and BLOCK_N keys in a KV tile, BATCH_GROUP, STORE_WIDTH, and
//              SCALE       by which a score is still to be multiplied; positive
//              ROUND_SCALE a power of two near it if the softmax applies SCALE with one FMA, and otherwise 0
//              IS_BOUNDED  whether a mask hides keys; HAS_EDGES, whether that or a ragged last KV tile can
//              HAS_GAPS    whether it may hide whole KV tiles between those that it shows; see spans()
//              HEAD_SLICES how many warps share each row, and divide its columns
//              STORES_PARTIALS, STORES_RESULTS  whether splits() may be more than 1, and whether it may be 1
//              ZERO_IF_EMPTY, MENDS  see inverse_of() and store_results()
//              USES_STATISTICS  whether the epilogue takes the row's greatest score and its total of exp(score - greatest),
//                          from which follow sinks, a logsumexp and any other way to normalise
//              HAS_GATE    whether weights are masked or scaled after they are added to the total
//              USES_FLOAT2 whether the target has add_pairs() and fma_both()
//   types      Index (of a row)
//   sizes      batches(), rows(), columns(), keys(), row_tiles(), splits()

#include "gemm/result_tile.cuh"

namespace ls {

constexpr float LOG2_E = 1.44269504f;

LS_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// threadIdx.x, for code that runs seldom. What follows from it is worked out there, and not kept in registers for it.
LS_DEVICE u32 thread_afresh() {
  u32 thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  __builtin_assume(thread < 1024);
  return thread;
}

// blockIdx.x, likewise.
LS_DEVICE u32 block_afresh() {
  u32 block;
  asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(block));
  return block;
}

// Two floats as a tensor core's operand register.
template <class T>
LS_DEVICE u32 half2_bits(float low, float high) { return bit_cast<u32>(Vec<T, 2>{to<T>(low), to<T>(high)}); }

// Blackwell works on two floats in one instruction.
LS_DEVICE Vec<float, 2> add_pairs(Vec<float, 2> a, Vec<float, 2> b) {
  u64 sums;
  asm("add.rn.f32x2 %0, %1, %2;" : "=l"(sums) : "l"(bit_cast<u64>(a)), "l"(bit_cast<u64>(b)));
  return bit_cast<Vec<float, 2>>(sums);
}

LS_DEVICE Vec<float, 2> fma_both(Vec<float, 2> pair, float factor, float term) {
  u64 results;
  asm("{ .reg .b64 factors, terms; mov.b64 factors, {%2, %2}; mov.b64 terms, {%3, %3};\n"
      "  fma.rn.f32x2 %0, %1, factors, terms; }" : "=l"(results) : "l"(bit_cast<u64>(pair)), "f"(factor), "f"(term));
  return bit_cast<Vec<float, 2>>(results);
}

struct KeyRange {
  int first, end;
  bool needs_edge_score = false;  // for every key in it
};

template <class Problem>
struct AttentionWorkTile {
  using Index = typename Problem::Index;
  using Pair = Vec<float, 2>;
  using Results = Vec<float, Problem::STORE_WIDTH>;  // which `column` counts
  LS_HOOK(Problem::IS_BOUNDED, visible, KeyRange(int batch, Index row));  // outside which the row's scores are -inf
  LS_HOOK(Problem::HAS_GAPS, spans, u64(int batch, Index row));  // a bit for every span_keys(): 0 if it sees none
  LS_HOOK(true, score, Pair(int batch, Index row, int pair, Pair scores));  // modified, of two keys that are visible
  LS_HOOK(true, edge_score, Pair(int batch, Index row, int pair, Pair scores));  // of any; hidden ones are not used
  LS_HOOK(Problem::HAS_GATE, gate, Pair(int batch, Index row, int pair, Pair weights));  // of any two keys
  LS_HOOK(Problem::STORES_RESULTS && !Problem::USES_STATISTICS, store, void(int batch, Index row, int column, Results));
  LS_HOOK(Problem::STORES_RESULTS && Problem::USES_STATISTICS, store_with_statistics,
          void(int batch, Index row, int column, Results, float row_max, float row_total));
  // Where several blocks share a row's keys, each calls these instead, and merge_splits() finishes the row.
  LS_HOOK(Problem::STORES_PARTIALS, store_partial, void(int batch, int split, Index row, int column, Results acc));
  LS_HOOK(Problem::STORES_PARTIALS, store_statistics, void(int batch, int split, Index row, Pair row_max_and_total));
  static constexpr bool MENDS = Problem::MENDS && Problem::STORES_RESULTS;  // see attend_serially()
  LS_HOOK(MENDS, summed, KeyRange(int batch, Index row));
  LS_HOOK(MENDS, is_summed, bool(int batch, Index row, int key));
  LS_HOOK(MENDS, whole_score, float(int batch, Index row, int key));
  LS_HOOK(MENDS, values, Results(int batch, int key, int column));
  static constexpr u32 BLOCK_N = Problem::BLOCK_N;
  int batch, split, first_kv_tile, end_kv_tile;
  Index first_row;
  KeyRange seen_by_some, seen_by_all;  // of the block's rows
  u64 seen_spans = 0;
  u32 kv_tiles_per_span = 1;

  LS_DEVICE static u32 count(const Problem& problem) {
    return u32(problem.batches()) * problem.row_tiles() * problem.splits();
  }

  // A whole warp calls this.
  LS_DEVICE AttentionWorkTile(const Problem& problem, u32 index) {
    place(problem, index);
    const u32 splits = problem.splits();
    seen_by_some = seen_by_all = {0, int(problem.keys())};
    if constexpr (Problem::IS_BOUNDED) find_ranges(problem);
    const u32 first = seen_by_some.first / BLOCK_N;
    const u32 kv_tiles = seen_by_some.first < seen_by_some.end ? (seen_by_some.end + BLOCK_N - 1) / BLOCK_N - first : 0;
    first_kv_tile = first + u64(kv_tiles) * split / splits, end_kv_tile = first + u64(kv_tiles) * (split + 1) / splits;
    first_kv_tile = after(first_kv_tile - 1);
  }

  // The next KV tile that some row may see. It is end_kv_tile or more if there is none.
  LS_DEVICE int after(int kv_tile) const {
    if constexpr (!Problem::HAS_GAPS) return kv_tile + 1;
    const u32 span = u32(kv_tile + 1) / kv_tiles_per_span;
    const u64 ahead = span < 64 ? seen_spans >> span : 0;
    return ahead == 0 ? end_kv_tile : max_of<int>(kv_tile + 1, (span + __ffsll(ahead) - 1) * kv_tiles_per_span);
  }

  // Within each group of BATCH_GROUP matrices the last rows go first, since under a causal mask they take longest.
  LS_DEVICE void place(const Problem& problem, u32 index) {
    constexpr u32 GROUP = Problem::BATCH_GROUP;
    const u32 splits = problem.splits(), row_tiles = problem.row_tiles(), tile = index / splits;
    const u32 first_batch = tile / row_tiles / GROUP * GROUP, within = tile - first_batch * row_tiles;
    const u32 batches = problem.batches() % GROUP == 0 ? GROUP : min_of<u32>(GROUP, problem.batches() - first_batch);
    split = index % splits, batch = first_batch + within % batches;
    first_row = Index(row_tiles - 1 - within / batches) * Problem::BLOCK_M;
  }

  // A ragged tile repeats its last row. Those results are never stored.
  LS_DEVICE Index row(const Problem& problem, int within) const {
    return min_of<Index>(first_row + within, problem.rows() - 1);
  }

  LS_DEVICE static bool is_split(const Problem& problem) {
    return Problem::STORES_PARTIALS && (!Problem::STORES_RESULTS || problem.splits() > 1);
  }

  // Whether some row does not see some key of this KV tile.
  LS_DEVICE bool is_edge(int kv_tile) const {
    const int first = kv_tile * BLOCK_N;
    return Problem::HAS_EDGES && (first < seen_by_all.first || first > seen_by_all.end - int(BLOCK_N));
  }

  // How many of the KV tile's keys come before the end of every row's range. The others' values may be anything, as in
  // a cache past a sequence's length, and a weight of 0 would not hide a NaN among them.
  LS_DEVICE u32 keys_in_use(int kv_tile) const {
    return Problem::IS_BOUNDED ? min_of<u32>(seen_by_some.end - kv_tile * BLOCK_N, BLOCK_N) : BLOCK_N;
  }

 private:
  // The bounds may come from data, in any order, so each row is asked.
  LS_DEVICE void find_ranges(const Problem& problem) {
    seen_by_some = {seen_by_all.end, 0};
#pragma unroll
    for (int within = 0; within < Problem::BLOCK_M; within += 32) {
      const Index asked = row(problem, within + threadIdx.x % 32 % Problem::BLOCK_M);
      const KeyRange own = problem.visible(batch, asked);
      if constexpr (Problem::HAS_GAPS) seen_spans |= problem.spans(batch, asked);
      if (own.first < own.end) {
        seen_by_some = {min_of(seen_by_some.first, own.first), max_of(seen_by_some.end, own.end)};
      }
      seen_by_all = {max_of(seen_by_all.first, own.first), own.needs_edge_score ? 0 : min_of(seen_by_all.end, own.end)};
    }
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
      const auto other = [&](int value) { return __shfl_xor_sync(~0u, value, distance); };
      seen_by_some = {min_of(seen_by_some.first, other(seen_by_some.first)),
                      max_of(seen_by_some.end, other(seen_by_some.end))};
      seen_by_all = {max_of(seen_by_all.first, other(seen_by_all.first)),
                     min_of(seen_by_all.end, other(seen_by_all.end))};
      if constexpr (Problem::HAS_GAPS) seen_spans |= u64(u32(other(seen_spans >> 32))) << 32 | u32(other(seen_spans));
    }
    if constexpr (Problem::HAS_GAPS || Problem::CORRECTION_WARPS > 0) {
      // This tells ptxas that all lanes agree, so that uniform registers hold them.
      const auto uniform = [](u32 value) { return __shfl_sync(~0u, value, 0); };
      if constexpr (Problem::HAS_GAPS) seen_spans = u64(uniform(seen_spans >> 32)) << 32 | uniform(seen_spans);
      seen_by_some = {int(uniform(seen_by_some.first)), int(uniform(seen_by_some.end))};
      seen_by_all = {int(uniform(seen_by_all.first)), int(uniform(seen_by_all.end))};
    }
    if constexpr (Problem::HAS_GAPS) kv_tiles_per_span = problem.span_keys() / BLOCK_N;
  }
};

// A NaN reaches the results through the total. It need reach the maximum only if that is read, which sm_75 pays for.
template <class Problem>
LS_DEVICE float greater(float a, float b) { return Problem::USES_STATISTICS ? max_of(a, b) : fmaxf(a, b); }

// What normalises a row. One that sees no key gives zeros or NaN, as its function says; a sum of nothing is 0.
template <class Problem>
LS_DEVICE float inverse_of(const Problem& problem, float total) {
  return total == 0 && (Problem::ZERO_IF_EMPTY || problem.keys() == 0) ? 0 : 1 / total;
}

// One vector of results, key by key, for sums that have a range of their own.
template <class Problem, class Index>
LS_DEVICE Vec<float, Problem::STORE_WIDTH> attend_serially(const Problem& problem, int batch, Index row, int column) {
  Vec<float, Problem::STORE_WIDTH> acc = {};
  float row_max = -infinity(), total = 0;
  bool has_key = false;
  const KeyRange range = problem.summed(batch, row);
#pragma unroll 1
  for (int key = range.first; key < range.end && total == total; ++key) {
    if (!problem.is_summed(batch, row, key)) continue;
    has_key = true;
    const float score = problem.whole_score(batch, row, key);
    if (score == -infinity()) continue;
    const float most = fmaxf(row_max, score), decay = expf(row_max - most), weight = expf(score - most);
    const auto values = problem.values(batch, key, column);
    row_max = most, total = total * decay + weight;
#pragma unroll
    for (int i = 0; i < Problem::STORE_WIDTH; ++i) acc[i] = acc[i] * decay + weight * values[i];
  }
  const float inverse = has_key ? inverse_of(problem, total) : 0;
#pragma unroll
  for (int i = 0; i < Problem::STORE_WIDTH; ++i) acc[i] *= inverse;
  return acc;
}

// A sum with a range of its own must not read the keys outside it, and is 0 if the range is empty. A tile reads
// them for its other rows, which can only turn a result into NaN. So with MENDS, a NaN is worked out again.
template <class Problem, class Index>
LS_DEVICE void store_results(const Problem& problem, int batch, Index row, int column,
                             Vec<float, Problem::STORE_WIDTH> results, float row_max, float total) {
  if constexpr (Problem::MENDS) {
    bool has_nan = false;
#pragma unroll
    for (int i = 0; i < Problem::STORE_WIDTH; ++i) has_nan |= results[i] != results[i];
    if (has_nan) results = attend_serially(problem, batch, row, column);
  }
  if constexpr (Problem::USES_STATISTICS) {
    // An infinite score leaves a total of NaN, but is once itself, and the logsumexp is infinite.
    problem.store_with_statistics(batch, row, column, results, row_max * Problem::SCALE,
                                  row_max == infinity() ? 1 : total);
  } else {
    problem.store(batch, row, column, results);
  }
}

// The softmax of 16 rows, a KV tile at a time. Arrays are laid out as tensor cores leave them: of every 8 columns, a
// thread has two neighbours in row lane / 4 and then two in the row 8 below. So a row stays within four lanes.
// If IS_CRAMPED, each KV tile works out its rows' addresses again, so that no register keeps them.
template <class Problem, bool IS_CRAMPED = false>
struct OnlineSoftmax {
  static constexpr int SCORES = Problem::BLOCK_N / 2;
  static constexpr float RATE = Problem::SCALE * LOG2_E;
  float row_max[2] = {-infinity(), -infinity()};
  float total[2] = {};  // of this lane's weights alone
  float decay[2];       // what the latest KV tile did to all earlier weights

  // Turns a KV tile's dot products into weights, relative to the greatest score so far.
  LS_DEVICE void weigh(const Problem& problem, const AttentionWorkTile<Problem>& work, int first_row, int kv_tile,
                       float (&scores)[SCORES]) {
    modify(problem, work, first_row, kv_tile, scores);
#pragma unroll
    for (int half = 0; half < 2; ++half) raise_maximum(half, scores), exponentiate(half, scores);
    gate(problem, work, first_row, kv_tile, scores);
  }

  // Its steps follow, for a kernel that interleaves them with other work. The last two take scores from FIRST to END.
  LS_DEVICE static void modify(const Problem& problem, const AttentionWorkTile<Problem>& work, int first_row, int kv_tile,
                               float (&scores)[SCORES]) {
    if (work.is_edge(kv_tile)) score<true>(problem, work, first_row, kv_tile, scores);
    else score<false>(problem, work, first_row, kv_tile, scores);
  }

  // With SLACK, row_max stays behind until a weight would pass 2^SLACK, so that the decay is nearly always 1.
  template <int SLACK = 0>
  LS_DEVICE void raise_maximum(int half, const float (&scores)[SCORES]) {
    float most = row_max[half];
#pragma unroll
    for (int i = 2 * half; i < SCORES; i += 4) most = greater<Problem>(most, greater<Problem>(scores[i], scores[i + 1]));
    most = greater<Problem>(most, __shfl_xor_sync(~0u, most, 1));
    most = greater<Problem>(most, __shfl_xor_sync(~0u, most, 2));
    if (SLACK > 0 && most - row_max[half] <= SLACK / RATE) most = row_max[half];
    decay[half] = fast_exp2((row_max[half] - (most == -infinity() ? 0 : most)) * RATE);
    row_max[half] = most;
    total[half] *= decay[half];
  }

  template <int FIRST = 0, int END = SCORES>
  LS_DEVICE void exponentiate(int half, float (&scores)[SCORES]) {
    // From 2^28 up, rounding shift * RATE could take a weight past 2^8. A power of two does not round, and scores
    // so large differ by so much that any rate gives the same weights.
    const float shift = row_max[half] == -infinity() ? 0 : row_max[half];
    const float rate = fabsf(shift) < 0x1p28f / RATE ? RATE : Problem::ROUND_SCALE, offset = -shift * rate;
    if constexpr (Problem::USES_FLOAT2) {
      Vec<float, 2> sums;
#pragma unroll
      for (int i = FIRST + 2 * half; i < END; i += 4) {
        Vec<float, 2> pair = {scores[i], scores[i + 1]};
        pair = Problem::ROUND_SCALE > 0 ? fma_both(pair, rate, offset)
                                        : fma_both(add_pairs(pair, {-shift, -shift}), RATE, 0);
        pair = {scores[i] = fast_exp2(pair[0]), scores[i + 1] = fast_exp2(pair[1])};
        sums = i < FIRST + 4 ? pair : add_pairs(sums, pair);
      }
      total[half] += sums[0] + sums[1];
    } else {
#pragma unroll
      for (int i = FIRST / 2; i < END / 2; ++i) {
        float& score = scores[i / 2 * 4 + 2 * half + i % 2];
        score = fast_exp2(Problem::ROUND_SCALE > 0 ? fmaf(score, rate, offset) : (score - shift) * RATE);
        total[half] += score;
      }
    }
  }

  template <int FIRST = 0, int END = SCORES>
  LS_DEVICE static void gate(const Problem& problem, const AttentionWorkTile<Problem>& work, int first_row, int kv_tile,
                             float (&weights)[SCORES]) {
    if constexpr (Problem::HAS_GATE) {
      const u32 lane = thread_afresh() % 32;
#pragma unroll
      for (int i = FIRST; i < END; i += 2) {
        const Vec<float, 2> gated = problem.gate(work.batch, work.row(problem, first_row + i / 2 % 2 * 8 + lane / 4),
                                                 kv_tile * (Problem::BLOCK_N / 2) + lane % 4 + i / 4 * 4,
                                                 {weights[i], weights[i + 1]});
        weights[i] = gated[0], weights[i + 1] = gated[1];
      }
    }
  }

  template <int COUNT>
  LS_DEVICE void rescale(float (&acc)[COUNT]) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) acc[i] *= decay[i / 2 % 2];
  }

  // Normalises the rows and stores them, by way of the warp's own `memory`. Other warps may have other columns.
  template <int COUNT>
  LS_DEVICE void finish(const Problem& problem, const AttentionWorkTile<Problem>& work, int first_row,
                        const float (&acc)[COUNT], u8* memory, int first_column = 0) {
    const u32 lane = thread_afresh() % 32;
    float inverse[2] = {1, 1};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      total[half] += __shfl_xor_sync(~0u, total[half], 1);
      total[half] += __shfl_xor_sync(~0u, total[half], 2);
      if (!work.is_split(problem)) inverse[half] = inverse_of(problem, total[half]);
      if constexpr (Problem::STORES_PARTIALS) {
        const auto row = work.first_row + int(first_row + half * 8 + lane / 4);
        if (work.is_split(problem) && lane % 4 == 0 && first_column == 0 && row < problem.rows()) {
          problem.store_statistics(work.batch, work.split, row, {row_max[half], total[half]});
        }
      }
    }
    const Subtile subtile{reinterpret_cast<float*>(memory)};
#pragma unroll
    for (int first = 0; first < 2 * COUNT; first += SUBTILE_COLUMNS) {
#pragma unroll
      for (int i = first / 2; i < COUNT && i < (first + SUBTILE_COLUMNS) / 2; i += 2) {
        const int half = i / 2 % 2;
        store_shared(subtile.at(half * 8 + lane / 4, i / 4 * 8 - first + lane % 4 * 2),
                     Vec<float, 2>{acc[i] * inverse[half], acc[i + 1] * inverse[half]});
      }
      __syncwarp();
      drain(problem, work, first_row, first_column + first, min_of(2 * COUNT - first, SUBTILE_COLUMNS), subtile);
      __syncwarp();
    }
  }

  static constexpr int SUBTILE_COLUMNS = 64;
  using Subtile = EpilogueSubtile<float, SUBTILE_COLUMNS>;

 private:
  template <bool IS_EDGE>
  LS_DEVICE static void score(const Problem& problem, const AttentionWorkTile<Problem>& work, int first_row, int kv_tile,
                              float (&scores)[SCORES]) {
    const u32 lane = (IS_EDGE || IS_CRAMPED ? thread_afresh() : threadIdx.x) % 32;
    const int first_pair = kv_tile * (Problem::BLOCK_N / 2) + lane % 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto row = work.row(problem, first_row + half * 8 + lane / 4);
      KeyRange range = {0, int(problem.keys())};
      if constexpr (IS_EDGE && Problem::IS_BOUNDED) range = problem.visible(work.batch, row);
      range = {range.first - 2 * first_pair, range.end - 2 * first_pair};  // so that each test is against a constant
#pragma unroll
      for (int j = 0; j < SCORES / 4; ++j) {
        float* const pair = scores + 4 * j + 2 * half;
        const Vec<float, 2> scored =
            IS_EDGE ? problem.edge_score(work.batch, row, first_pair + 4 * j, {pair[0], pair[1]})
                    : problem.score(work.batch, row, first_pair + 4 * j, {pair[0], pair[1]});
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          pair[i] = !IS_EDGE || (range.first <= 8 * j + i && 8 * j + i < range.end) ? scored[i] : -infinity();
        }
      }
    }
  }

  // One of the 16 rows' maximum or total. A whole warp calls this, all for the upper 8 rows or all for the lower.
  LS_DEVICE static float of_row(const float (&halves)[2], int row) {
    return Problem::USES_STATISTICS ? __shfl_sync(~0u, row < 8 ? halves[0] : halves[1], row % 8 * 4) : 0;
  }

  // Each thread takes consecutive columns, so that the epilogue loads and stores whole vectors.
  LS_DEVICE void drain(const Problem& problem, const AttentionWorkTile<Problem>& work, int first_row, int first_column,
                       int columns, const Subtile& subtile) const {
    constexpr int WIDTH = Problem::STORE_WIDTH, PER_ROW = SUBTILE_COLUMNS / WIDTH, PART = WIDTH < 4 ? WIDTH : 4;
#pragma unroll 1
    for (int piece = thread_afresh() % 32; piece < Subtile::ROWS * PER_ROW; piece += 32) {
      const int within = piece % PER_ROW * WIDTH, column = first_column + within;
      const auto row = work.first_row + (first_row + piece / PER_ROW);
      const float most = of_row(row_max, piece / PER_ROW), sum = of_row(total, piece / PER_ROW);
      if (row >= problem.rows() || column >= problem.columns()) continue;
      if (Problem::HEAD_SLICES > 1 && within >= columns) continue;
      Vec<Vec<float, PART>, WIDTH / PART> parts;
#pragma unroll
      for (int i = 0; i < WIDTH / PART; ++i) parts[i] = load_vec<PART>(subtile.at(piece / PER_ROW, within + i * PART));
      const auto results = bit_cast<Vec<float, WIDTH>>(parts);
      if constexpr (Problem::STORES_PARTIALS) {
        if (work.is_split(problem)) problem.store_partial(work.batch, work.split, row, column / WIDTH, results);
      }
      if constexpr (Problem::STORES_RESULTS) {
        if (!work.is_split(problem)) store_results(problem, work.batch, row, column / WIDTH, results, most, sum);
      }
    }
  }
};

// The second launch of a split. LANES threads weigh the partials of one vector of results, always in the same order.
// The Problem supplies partial() and statistics() for what store_partial() and store_statistics() took.
template <class Problem>
LS_DEVICE void merge_splits(const Problem& problem) {
  constexpr int WIDTH = Problem::STORE_WIDTH, LANES = Problem::LANES;
  const u64 per_row = problem.columns() / WIDTH, items = per_row * problem.batches() * problem.rows();
  const u64 wanted = (u64(blockIdx.x) * Problem::THREADS + threadIdx.x) / LANES, item = min_of(wanted, items - 1);
  const int lane = threadIdx.x % LANES, column = item % per_row, batch = item / per_row / problem.rows();
  const typename Problem::Index row = item / per_row % problem.rows();

  float row_max = -infinity(), total = 0;
#pragma unroll 4
  for (int split = lane; split < problem.splits(); split += LANES) {
    row_max = greater<Problem>(row_max, problem.statistics(batch, split, row)[0]);
  }
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) {
    row_max = greater<Problem>(row_max, __shfl_xor_sync(~0u, row_max, distance));
  }
  const float shift = row_max == -infinity() ? 0 : row_max;
  Vec<float, WIDTH> acc = {};
#pragma unroll 4
  for (int split = lane; split < problem.splits(); split += LANES) {
    const Vec<float, 2> statistics = problem.statistics(batch, split, row);
    const Vec<float, WIDTH> partial = problem.partial(batch, split, row, column);
    const float decay = fast_exp2((statistics[0] - shift) * (Problem::SCALE * LOG2_E));
    total += statistics[1] * decay;
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) acc[i] += partial[i] * decay;
  }
#pragma unroll
  for (int distance = LANES / 2; distance > 0; distance /= 2) {
    total += __shfl_xor_sync(~0u, total, distance);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) acc[i] += __shfl_xor_sync(~0u, acc[i], distance);
  }
  const float inverse = inverse_of(problem, total);
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) acc[i] *= inverse;
  if (lane == 0 && wanted < items) store_results(problem, batch, row, column, acc, row_max, total);
}

}  // namespace ls
