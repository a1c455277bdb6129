#pragma once
// A stable sort of rows by unsigned keys, of which only the first kept() positions may be wanted.
//
// `sort_chunks` sorts chunks of each row in shared memory, and so makes runs. While a row has several runs,
// `merge_runs` makes one of each FAN_IN: a thread finds its item's place by binary searches in the others.
// No run keeps more than kept() items.
//
// The Problem is a block of block.cuh, and supplies
//   types      Key
//   constants  TILE (items of a block, a power of two), THREADS, FAN_IN
//   sizes      rows(), length(), kept(); span_bits(), the log2 of the elements that one run stands for
//   key(row, i)                        for sort_chunks
//   run_key(at), run_source(at)        for merge_runs: the runs that the launch before made
//   store_run(at, key, source)         where a row still has several runs
//   store(row, position, source)       where it has one

namespace ls {

// The runs of all rows, one after another.
struct Runs {
  i64 span, length, kept;

  LS_DEVICE i64 count() const { return (length + span - 1) / span; }
  LS_DEVICE i64 pitch() const { return min_of(span, kept); }
  LS_DEVICE i64 start(i64 row, i64 run) const { return (row * count() + run) * pitch(); }
  LS_DEVICE int size(i64 run) const { return max_of(min_of(pitch(), length - run * span), 0ll); }
};

template <class Problem>
LS_DEVICE void put(const Problem& problem, Runs runs, i64 row, i64 run, int position, typename Problem::Key key,
                   int source) {
  if (position >= runs.size(run)) return;
  if (runs.count() == 1) problem.store(row, position, source);
  else problem.store_run(runs.start(row, run) + position, key, source);
}

template <class Problem>
LS_DEVICE void sort_chunks(const Problem& problem) {
  using Key = typename Problem::Key;
  constexpr int TILE = Problem::TILE, THREADS = Problem::THREADS;
  static_assert(TILE * (sizeof(Key) + sizeof(u32)) <= Problem::SHARED_BYTES);
  Key* const keys = reinterpret_cast<Key*>(problem.shared_memory());
  u32* const sources = reinterpret_cast<u32*>(keys + TILE);
  const int bits = problem.span_bits(), span = 1 << bits;
  const Runs runs{span, problem.length(), problem.kept()};
  const i64 first_chunk = i64(problem.block_index()) * (TILE >> bits);

  // Padding has the greatest key and a later source than any element, so it stays at the end.
#pragma unroll
  for (int first = 0; first < TILE; first += THREADS) {
    const int i = first + problem.thread_index();
    const i64 chunk = first_chunk + (i >> bits), row = chunk / runs.count();
    const i64 source = chunk % runs.count() * span + (i & (span - 1));
    keys[i] = row < problem.rows() && source < problem.length() ? problem.key(row, source) : ~Key(0);
    sources[i] = source;
  }
  problem.sync_block();

  // A bitonic network in which every exchange puts the lesser item first: each merge starts with a mirror image.
#pragma unroll 1
  for (int merged = 2; merged <= span; merged *= 2) {
#pragma unroll 1
    for (int gap = merged / 2; gap > 0; gap /= 2) {
#pragma unroll
      for (int first = 0; first < TILE / 2; first += THREADS) {
        const int pair = first + problem.thread_index(), low = 2 * pair - (pair & (gap - 1));
        const int high = low ^ (2 * gap == merged ? merged - 1 : gap);
        const Key a = keys[low], b = keys[high];
        const u32 from_a = sources[low], from_b = sources[high];
        if (b < a || (b == a && from_b < from_a)) {
          keys[low] = b, sources[low] = from_b;
          keys[high] = a, sources[high] = from_a;
        }
      }
      problem.sync_block();
    }
  }

#pragma unroll 1
  for (int i = problem.thread_index(); i < TILE; i += THREADS) {
    const i64 chunk = first_chunk + (i >> bits), row = chunk / runs.count();
    if (row < problem.rows()) put(problem, runs, row, chunk % runs.count(), i & (span - 1), keys[i], sources[i]);
  }
}

template <class Problem>
LS_DEVICE void merge_runs(const Problem& problem) {
  constexpr int FAN_IN = Problem::FAN_IN;
  const Runs runs{1ll << problem.span_bits(), problem.length(), problem.kept()};
  const i64 item = i64(problem.block_index()) * Problem::THREADS + problem.thread_index();
  const i64 row = item / runs.pitch() / runs.count(), run = item / runs.pitch() % runs.count();
  const int own = item % runs.pitch();
  if (row >= problem.rows() || own >= runs.size(run)) return;
  const auto key = problem.run_key(item);
  const i64 first_run = run / FAN_IN * FAN_IN;

  // The searches take their steps together, so that their loads are in flight together.
  int before[FAN_IN] = {};
#pragma unroll 1
  for (int step = 1 << (31 - __clz(int(runs.pitch()))); step > 0; step /= 2) {
#pragma unroll
    for (int i = 0; i < FAN_IN; ++i) {
      const i64 other = first_run + i;
      const bool is_inside = other != run && before[i] + step <= runs.size(other);
      const auto probe = is_inside ? problem.run_key(runs.start(row, other) + before[i] + step - 1) : key;
      if (is_inside && (probe < key || (probe == key && other < run))) before[i] += step;
    }
  }
  int position = own;
#pragma unroll
  for (int i = 0; i < FAN_IN; ++i) position += before[i];
  put(problem, {runs.span * FAN_IN, runs.length, runs.kept}, row, run / FAN_IN, position, key,
      problem.run_source(item));
}

}  // namespace ls
