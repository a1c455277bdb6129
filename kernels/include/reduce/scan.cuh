#pragma once
// Scans rows: each position gets the total of the elements up to it.
//
// LANES threads share a row, and take ITEMS consecutive elements each at a step. They are neighbours unless
// neighbouring rows are contiguous in memory (ACROSS). Where splits() blocks share a row, span() elements
// each, `scan_totals` first stores each block's total. No order of additions depends on timing.
//
// The Problem is a block of block.cuh.
// It supplies those constants and THREADS; rows(), length(), splits(), span(); and
//   Total, identity(), combine(a, b), element(row, i)
//   store_partial(row, split, total)         for scan_totals
//   partial(row, split), store(row, i, total)    for scan

namespace ls {

template <class Problem>
struct ScanThread {
  using Total = typename Problem::Total;
  static constexpr int LANES = Problem::LANES, ROWS = Problem::THREADS / LANES, PITCH = Problem::ACROSS ? ROWS : 1;
  const Problem& problem;
  const u32 thread = Problem::thread_index();
  int lane, split;
  i64 row, first, end;

  LS_DEVICE explicit ScanThread(const Problem& problem) : problem(problem) {
    lane = thread / PITCH % LANES;
    split = problem.block_index() % u32(problem.splits());
    row = i64(problem.block_index() / u32(problem.splits())) * ROWS;
    row += Problem::ACROSS ? thread % ROWS : thread / LANES;
    first = i64(split) * problem.span();
    end = min_of<i64>(first + problem.span(), problem.length());
  }

  LS_DEVICE bool has(i64 i) const { return row < problem.rows() && i < end; }

  // The total of all the row's lanes. `before` becomes that of the lanes before this one.
  LS_DEVICE Total share(Total own, Total& before) const {
    before = problem.identity();
    if constexpr (LANES == 1) return own;
    static_assert(LANES == 1 || 2 * Problem::THREADS * sizeof(Total) <= Problem::SHARED_BYTES);
    const auto totals = reinterpret_cast<Total(*)[Problem::THREADS]>(problem.shared_memory());
    int side = 0;
    problem.sync_block();
    totals[side][thread] = own;
    problem.sync_block();
#pragma unroll
    for (int gap = 1; gap < LANES; gap *= 2) {
      if (lane >= gap) own = problem.combine(totals[side][thread - gap * PITCH], own);
      side ^= 1;
      totals[side][thread] = own;
      problem.sync_block();
    }
    if (lane > 0) before = totals[side][thread - PITCH];
    return totals[side][thread + (LANES - 1 - lane) * PITCH];
  }
};

template <class Problem>
LS_DEVICE void scan_totals(const Problem& problem) {
  const ScanThread<Problem> thread(problem);
  auto total = problem.identity(), before = total;
#pragma unroll 4
  for (i64 i = thread.first + thread.lane; thread.has(i); i += Problem::LANES) {
    total = problem.combine(total, problem.element(thread.row, i));
  }
  total = thread.share(total, before);
  if (thread.lane == 0 && thread.row < problem.rows()) problem.store_partial(thread.row, thread.split, total);
}

template <class Problem>
LS_DEVICE void scan(const Problem& problem) {
  constexpr int ITEMS = Problem::ITEMS, LANES = Problem::LANES;
  const ScanThread<Problem> thread(problem);
  auto carry = problem.identity(), before = carry;
  if (thread.split > 0) {
    for (int earlier = thread.lane; earlier < thread.split && thread.row < problem.rows(); earlier += LANES) {
      carry = problem.combine(carry, problem.partial(thread.row, earlier));
    }
    carry = thread.share(carry, before);
  }
#pragma unroll 1
  for (i64 step = thread.first; step < thread.end; step += LANES * ITEMS) {
    const i64 first = step + thread.lane * ITEMS;
    typename Problem::Total own[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      own[i] = thread.has(first + i) ? problem.element(thread.row, first + i) : problem.identity();
      if (i > 0) own[i] = problem.combine(own[i - 1], own[i]);
    }
    const auto all = thread.share(own[ITEMS - 1], before);
    before = problem.combine(carry, before);
#pragma unroll
    for (int i = 0; i < ITEMS; ++i) {
      if (thread.has(first + i)) problem.store(thread.row, first + i, problem.combine(before, own[i]));
    }
    carry = problem.combine(carry, all);
  }
}

}  // namespace ls
