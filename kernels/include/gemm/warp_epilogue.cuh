#pragma once
// The two ways out for 16 rows of accumulators, laid out in a warp's registers as tensor cores leave them. They pass
// through the warp's own shared memory, so no warp waits for another, and the pipeline stays free for the next tile.

#include "arch/half2.cuh"
#include "arch/pipeline.cuh"
#include "gemm/result_tile.cuh"
#include "arch/tma.cuh"

namespace ls {

// Raw accumulators go through a subtile, from which the `store` hook or the partial sums take them in vectors.
// With INTERLEAVES, every 64 columns of B were loaded as the 32 even ones and then the 32 odd ones.
template <class Problem, bool MAY_BE_WHOLE = true>
struct SubtileEpilogue {
  using Index = typename Problem::Index;
  using Accumulator = typename Problem::Accumulator;
  using Subtile = EpilogueSubtile<Accumulator, 64, 16, Problem::INTERLEAVES>;
  static_assert(Subtile::BYTES <= Problem::EPILOGUE_BYTES, "the subtile must fit");
  Subtile subtile;

  LS_DEVICE SubtileEpilogue(u8* memory) : subtile{reinterpret_cast<Accumulator*>(memory)} {}
  LS_DEVICE void prepare(const Problem&, const WorkTile<Problem>&, Index) {}
  LS_DEVICE void close() {}

  LS_DEVICE void write(const Problem& problem, const Accumulator* acc, const WorkTile<Problem>& work, Index row,
                       Index column) {
    const u32 lane = threadIdx.x % 32;
#pragma unroll
    for (int piece = 0; piece < Problem::BLOCK_N / 64; ++piece) {
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        if constexpr (Problem::INTERLEAVES) {
          const Accumulator *even = acc + piece * 32 + j * 2, *odd = even + 16;
          store_shared(subtile.at(lane / 4 + j % 2 * 8, j / 2 * 16 + lane % 4 * 4),
                       Vec<Accumulator, 4>{even[0], odd[0], even[1], odd[1]});
        } else {
          const Accumulator* c = acc + piece * 32 + j * 4;
          store_shared(subtile.at(lane / 4, j * 8 + lane % 4 * 2), Vec<Accumulator, 2>{c[0], c[1]});
          store_shared(subtile.at(lane / 4 + 8, j * 8 + lane % 4 * 2), Vec<Accumulator, 2>{c[2], c[3]});
        }
      }
      __syncwarp();
      subtile.template drain<MAY_BE_WHOLE>(problem, work, row, column + piece * 64);
      __syncwarp();
    }
  }
};

// The `result` hook finishes pairs of accumulators where they lie. They gather in boxes of 16 lines of 128
// bytes, which TMA stores while the warp goes on.
template <class Problem>
struct TmaEpilogue {
  using Index = typename Problem::Index;
  using Accumulator = typename Problem::Accumulator;
  using Output = typename Problem::Output;
  using Inputs = typename Problem::ColumnInputs;
  LS_HOOK(sizeof(Inputs) >= 4, column_inputs, Inputs(int batch, Index pair));  // what it reads for a pair of columns
  LS_HOOK(true, result, Vec<Output, 2>(int batch, Index row, Index pair, Vec<Accumulator, 2> acc, Inputs));
  LS_HOOK(true, output_coordinates, AnyCoordinates(int batch, int down, int across));  // of a box of results
  static constexpr int BOX_BYTES = 16 * 128, BUFFERS = Problem::EPILOGUE_BYTES / BOX_BYTES;
  static constexpr int BOX_COLUMNS = 128 / sizeof(Output), PAIRS = BOX_COLUMNS / 8;
  static constexpr bool HAS_INPUTS = sizeof(Inputs) >= 4;
  // ptxas interleaves all the boxes between two branches. That starts their loads early, but too many spill.
  static constexpr int TOGETHER = Problem::HEAVY_EPILOGUE ? 1 : Problem::B::RAGGED ? 2 : 8;
  u8* memory;
  u32 buffer = 0;
  Vec<u32, HAS_INPUTS ? sizeof(Inputs) / 4 : 1> inputs[Problem::BLOCK_N / 8];

  LS_DEVICE TmaEpilogue(u8* memory) : memory(memory) {}

  // Loads what the epilogue needs for each column, such as a bias, so that the main loop hides the wait.
  LS_DEVICE void prepare(const Problem& problem, const WorkTile<Problem>& work, Index column) {
    if constexpr (HAS_INPUTS) {
#pragma unroll
      for (int j = 0; j < Problem::BLOCK_N / 8; ++j) {
        inputs[j] = bit_cast<Vec<u32, sizeof(Inputs) / 4>>(problem.column_inputs(work.batch, pair(problem, column, j)));
        pin(inputs[j]);
      }
    }
  }

  LS_DEVICE void write(const Problem& problem, const Accumulator* acc, const WorkTile<Problem>& work, Index row,
                       Index column) {
    if (Problem::A::RAGGED && row >= problem.rows()) return;
    if constexpr (Problem::HAS_SLICES) {
      if (work.is_slice()) {  // no whole tile follows, so the boxes need their memory no more
        close();
        __syncwarp();
        return SubtileEpilogue<Problem, false>(memory).write(problem, acc, work, row, column);
      }
    }
    Index rows[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows[half] = row + int(threadIdx.x % 32 / 4 + half * 8);
      if (Problem::A::RAGGED) rows[half] = min_of<Index>(rows[half], problem.rows() - 1);
    }
#pragma unroll
    for (int box = 0; box < Problem::BLOCK_N / BOX_COLUMNS; ++box) {
      const Index first = column + box * BOX_COLUMNS;
      if (box > 0 && box % TOGETHER == 0 && first >= problem.columns() + int(opaque(0))) break;
      Vec<Output, 2> results[PAIRS][2];
#pragma unroll
      for (int i = 0; i < PAIRS; ++i) {
        const int j = box * PAIRS + i;
        const Inputs held = inputs_of(j);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const Vec<Accumulator, 2> two = {acc[4 * j + 2 * half], acc[4 * j + 2 * half + 1]};
          results[i][half] = problem.result(work.batch, rows[half], pair(problem, column, j), two, held);
        }
      }
      u8* const staging = memory + buffer * BOX_BYTES;
      buffer = (buffer + 1) % BUFFERS;
      wait_stores<BUFFERS - 1>();
      __syncwarp();
      fill(staging, results);
      fence_async_proxy();
      __syncwarp();
      if ((!Problem::B::RAGGED || first < problem.columns()) && elect_one()) {
        store_box<Problem::STREAMS_OUTPUT>(shared_address(staging),
                                           problem.output_coordinates(work.batch, row / 16, first / BOX_COLUMNS));
      }
      commit_stores();
    }
  }

  // Shared memory must outlive the stores that read it.
  LS_DEVICE void close() { wait_stores<0>(); }

  // This lane's j-th pair of columns. Past the edge it repeats the last, which TMA does not store.
  LS_DEVICE static Index pair(const Problem& problem, Index column, int j) {
    const Index index = column / 2 + int(j * 4 + threadIdx.x % 4);
    return Problem::B::RAGGED ? min_of<Index>(index, problem.columns() / 2 - 1) : index;
  }

  // Keeps the compiler from moving the load of these registers, or their unpacking, across this point.
  template <int WORDS>
  LS_DEVICE static void pin(Vec<u32, WORDS>& words) {
#pragma unroll
    for (int i = 0; i < WORDS; ++i) asm volatile("" : "+r"(words[i]));
  }

  LS_DEVICE Inputs inputs_of(int j) {
    if constexpr (HAS_INPUTS) {
      pin(inputs[j]);
      return bit_cast<Inputs>(inputs[j]);
    } else {
      return {};
    }
  }

  LS_DEVICE static u32 offset(u32 line, u32 byte) { return line * 128 + (byte ^ line % 8 * 16); }

  LS_DEVICE static void fill(u8* staging, const Vec<Output, 2> (&results)[PAIRS][2]) {
    const u32 lane = threadIdx.x % 32;
    if constexpr (sizeof(Output) == 2) {
#pragma unroll
      for (int i = 0; i < PAIRS; i += 2) {
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"(shared_address(staging) + offset(lane % 16, (i + lane / 16) * 16)),
                     "r"(bit_cast<u32>(results[i][0])), "r"(bit_cast<u32>(results[i][1])),
                     "r"(bit_cast<u32>(results[i + 1][0])), "r"(bit_cast<u32>(results[i + 1][1])) : "memory");
      }
    } else {
#pragma unroll
      for (int i = 0; i < 2 * PAIRS; ++i) {
        u8* const place = staging + offset(lane / 4 + i % 2 * 8, i / 2 * 32 + lane % 4 * 8);
        store_shared(reinterpret_cast<Output*>(place), results[i / 2][i % 2]);
      }
    }
  }
};

template <class Problem, bool BY_TMA = Problem::STORES_BY_TMA>
struct WarpEpilogue : SubtileEpilogue<Problem> { using SubtileEpilogue<Problem>::SubtileEpilogue; };

template <class Problem>
struct WarpEpilogue<Problem, true> : TmaEpilogue<Problem> { using TmaEpilogue<Problem>::TmaEpilogue; };

}  // namespace ls
