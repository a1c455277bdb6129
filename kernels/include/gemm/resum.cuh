#pragma once
// A rewritten product multiplies by zeros that the function does not have, and 0 * inf is NaN.

namespace ls {

// Replaces each NaN by sum_as_written(lane). The loop is rolled, so its lane must not index registers.
template <class T, int LANES, class Sum>
LS_DEVICE void resum_nans(Vec<T, LANES>& sums, Sum sum_as_written) {
  bool has_nan = false;
#pragma unroll
  for (int i = 0; i < LANES; ++i) has_nan |= sums[i] != sums[i];
  if (__builtin_expect(!has_nan, true)) return;
#pragma unroll 1
  for (int lane = 0; lane < LANES; ++lane) {
    bool is_nan = false;
#pragma unroll
    for (int i = 0; i < LANES; ++i) is_nan |= i == lane && sums[i] != sums[i];
    if (!is_nan) continue;
    const T sum = sum_as_written(lane);
#pragma unroll
    for (int i = 0; i < LANES; ++i) sums[i] = i == lane ? sum : sums[i];
  }
}

}  // namespace ls
