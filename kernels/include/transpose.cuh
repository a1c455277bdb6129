#pragma once
// An elementwise function whose input is contiguous along u and whose output is contiguous along v.
// A square tile passes through shared memory, so that both sides move whole 128-byte lines.
// Each Problem is a block of block.cuh.

namespace ls {

template <class T>
struct TransposeTile {
  static constexpr int SIDE = 128 / sizeof(T);
  static constexpr int CHUNK = 16 / sizeof(T);
  alignas(16) T elements[SIDE * SIDE];

  // Threads that gather one output line read rows CHUNK apart; the XOR spreads those over all banks.
  LS_DEVICE T* at(int v, int u) { return elements + v * SIDE + (u ^ (v / CHUNK * CHUNK)); }
};

// The Problem supplies Element, Index, THREADS, LOAD_WIDTH, STORE_WIDTH, u_size(), v_size() and, for what exists,
//   load(outer, u, v)           LOAD_WIDTH elements along u, which counts those vectors
//   store(outer, u, v, turned)  the stores for STORE_WIDTH elements along v, which counts those vectors
template <class Problem>
LS_DEVICE void transpose(const Problem& problem) {
  using T = typename Problem::Element;
  using Index = typename Problem::Index;
  constexpr int SIDE = TransposeTile<T>::SIDE, THREADS = Problem::THREADS;
  constexpr int LOAD_WIDTH = Problem::LOAD_WIDTH, STORE_WIDTH = Problem::STORE_WIDTH;
  static_assert(sizeof(TransposeTile<T>) <= Problem::SHARED_BYTES);
  auto& tile = *reinterpret_cast<TransposeTile<T>*>(problem.shared_memory());
  const u32 block = problem.block_index(), thread = problem.thread_index();

  const u32 u_tiles = (u64(problem.u_size()) + SIDE - 1) / SIDE;
  const u32 v_tiles = (u64(problem.v_size()) + SIDE - 1) / SIDE;
  const Index v_first = Index(block % v_tiles) * SIDE;
  const Index u_first = Index(block / v_tiles % u_tiles) * SIDE;
  const int outer = block / v_tiles / u_tiles;

  constexpr int LOADS = SIDE * SIDE / LOAD_WIDTH / THREADS;
  Vec<T, LOAD_WIDTH> loaded[LOADS] = {};
  const int load_u = thread % (SIDE / LOAD_WIDTH) * LOAD_WIDTH;
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    const int v = (i * THREADS + thread) / (SIDE / LOAD_WIDTH);
    if (u_first + load_u < problem.u_size() && v_first + v < problem.v_size()) {
      loaded[i] = problem.load(outer, (u_first + load_u) / LOAD_WIDTH, v_first + v);
    }
  }
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    store_shared(tile.at((i * THREADS + thread) / (SIDE / LOAD_WIDTH), load_u), loaded[i]);
  }
  problem.sync_block();

  const int store_v = thread % (SIDE / STORE_WIDTH) * STORE_WIDTH;
#pragma unroll 4
  for (int i = 0; i < SIDE * SIDE / STORE_WIDTH / THREADS; ++i) {
    const int u = (i * THREADS + thread) / (SIDE / STORE_WIDTH);
    Vec<T, STORE_WIDTH> turned;
#pragma unroll
    for (int lane = 0; lane < STORE_WIDTH; ++lane) turned[lane] = *tile.at(store_v + lane, u);
    if (u_first + u < problem.u_size() && v_first + store_v < problem.v_size()) {
      problem.store(outer, u_first + u, (v_first + store_v) / STORE_WIDTH, turned);
    }
  }
}

// The same where u is short, like a filter's taps, so that the input's lines run on across v. A warp
// reads whole lines and deals them out: each thread gets every u of STORE_WIDTH consecutive v.
// The Problem supplies Element, Index, THREADS, STORE_WIDTH, U_SIZE, vectors() along v, and
//   load(piece)          the input's vector of that number
//   store(v, u, turned)  the stores for the v-th vector along v
template <class Problem>
LS_DEVICE void deinterleave(const Problem& problem) {
  using T = typename Problem::Element;
  using Index = typename Problem::Index;
  constexpr int WIDTH = Problem::STORE_WIDTH, U = Problem::U_SIZE;
  constexpr int PITCH = U | 1;  // odd, so that the threads' shares start in different banks
  static_assert(Problem::THREADS * PITCH * WIDTH * sizeof(T) <= Problem::SHARED_BYTES);
  T* const shares = reinterpret_cast<T*>(problem.shared_memory());
  const u32 block = problem.block_index(), thread = problem.thread_index();

  const int lane = thread % 32, warp_start = thread - lane;
  const Index first = Index(block) * Problem::THREADS + warp_start;
  Vec<T, WIDTH> loaded[U] = {};
#pragma unroll
  for (int i = 0; i < U; ++i) {
    if (first + (i * 32 + lane) / U < problem.vectors()) loaded[i] = problem.load(first * U + i * 32 + lane);
  }
#pragma unroll
  for (int i = 0; i < U; ++i) {
    const int piece = i * 32 + lane;
    store_shared(shares + ((warp_start + piece / U) * PITCH + piece % U) * WIDTH, loaded[i]);
  }
  __syncwarp();
  if (first + lane >= problem.vectors()) return;

#pragma unroll
  for (int i = 0; i < U; ++i) loaded[i] = load_vec<WIDTH>(shares + (thread * PITCH + i) * WIDTH);
#pragma unroll
  for (int u = 0; u < U; ++u) {
    Vec<T, WIDTH> turned;
#pragma unroll
    for (int v = 0; v < WIDTH; ++v) turned[v] = loaded[(v * U + u) / WIDTH][(v * U + u) % WIDTH];
    problem.store(first + lane, u, turned);
  }
}

}  // namespace ls
