#pragma once
// How a product's result is dealt out. A work tile is one tile of it, and all of K or a split-K slice.
//
// WAVE_SIZE work tiles run at once, so tiles come in waves of that many. Where the last wave would leave SMs idle, each
// of its tiles is split along K into splits() slices. Those store partial sums, and finish_split() adds them in a
// launch of its own. No slice waits for another, and the order of the additions is fixed.
//
// The Problem supplies
//   constants  WORK_TILE_M, WORK_TILE_N, RASTER_GROUP, WAVE_SIZE; HAS_WHOLE_TILES and HAS_SLICES, if either may occur
//   sizes      rows(), columns(), row_tiles(), column_tiles(), tiles() of all batches, k_tiles(), splits()
//   ROW_GROUPS. Unless that is 0 the rows come in groups, which are the batch, and row_tiles() is the most tiles that
//   all the groups can touch. A tile is made once for each group with rows in it

#include "problem.cuh"

namespace ls {

// Where a tile lies. Neighbouring tiles sweep a group of RASTER_GROUP rows of tiles column by column, so that the
// operands of the work tiles in flight stay in L2.
struct TilePlace {
  u32 row, column, matrix;

  template <u32 RASTER_GROUP>
  LS_DEVICE static TilePlace of(u32 index, u32 row_tiles, u32 column_tiles) {
    const u32 within = index % (row_tiles * column_tiles);
    const u32 group = within / column_tiles / RASTER_GROUP, rest = within - group * RASTER_GROUP * column_tiles;
    const u32 height =
        row_tiles % RASTER_GROUP == 0 ? RASTER_GROUP : min_of(RASTER_GROUP, row_tiles - group * RASTER_GROUP);
    return {group * RASTER_GROUP + rest % height, rest / height, index / (row_tiles * column_tiles)};
  }

  // The inverse.
  template <u32 RASTER_GROUP>
  LS_DEVICE u32 index(u32 row_tiles, u32 column_tiles) const {
    const u32 top = row / RASTER_GROUP * RASTER_GROUP, height = min_of(RASTER_GROUP, row_tiles - top);
    return (matrix * row_tiles + top) * column_tiles + column * height + row - top;
  }
};

template <class Problem>
struct WorkTile {
  using Index = typename Problem::Index;
  using Accumulator = typename Problem::Accumulator;
  LS_HOOK(Problem::HAS_SLICES, partials, Accumulator*());  // SLICE_ROWS x WORK_TILE_N sums for each slice
  LS_HOOK(Problem::ROW_GROUPS > 0, group_end, Index(int group));
  LS_HOOK(Problem::RESIDUAL_STEP > 0, request_residual, void(int batch, Index row, Index column));
  // Called once for each vector of results that exists. `column` counts those vectors.
  LS_HOOK(Problem::HAS_WHOLE_TILES && !Problem::STORES_BY_TMA, store,
          void(int batch, Index row, Index column, Vec<Accumulator, Problem::STORE_WIDTH> acc));
  int batch;
  Index row, column;  // where the tile starts
  int first_k_tile, end_k_tile;
  int slice;  // its place among the partial sums, or -1 for a whole tile
  Index group_start, group_end;  // with ROW_GROUPS, the rows that it may store

  LS_DEVICE static u32 last_wave(const Problem& problem) { return u32(problem.tiles()) % Problem::WAVE_SIZE; }

  LS_DEVICE static u32 count(const Problem& problem) {
    return problem.tiles() + last_wave(problem) * (problem.splits() - 1);
  }

  // The slices of one range of K are neighbours, so that they read their common operands at the same time.
  LS_DEVICE static WorkTile of(const Problem& problem, u32 index) {
    int first = 0, end = problem.k_tiles(), slice = -1;
    if constexpr (Problem::HAS_SLICES) {
      const u32 splits = problem.splits(), tiles = last_wave(problem), whole = problem.tiles() - tiles;
      if (splits > 1 && index >= whole) {
        slice = index - whole;
        const u32 split = u32(slice) / tiles, each = u32(end) / splits, longer = u32(end) % splits;
        index -= split * tiles;
        first = split * each + min_of(split, longer);
        end = first + each + (split < longer);
      }
    }
    const auto place = TilePlace::of<Problem::RASTER_GROUP>(index, problem.row_tiles(), problem.column_tiles());
    WorkTile work{int(place.matrix), Index(place.row) * Problem::WORK_TILE_M,
                  Index(place.column) * Problem::WORK_TILE_N, first, end, slice};
    if constexpr (Problem::ROW_GROUPS > 0) work.find_group(problem, place.row);
    return work;
  }

  // Takes the n-th of the tiles that the groups touch. Past the last, the work tile has no rows and no k-tiles.
  LS_DEVICE void find_group(const Problem& problem, u32 n) {
    Index start = 0;
    row = group_start = group_end = 0;
#pragma unroll 4
    for (int group = 0; group < Problem::ROW_GROUPS; ++group) {
      const Index end = max_of(start, problem.group_end(group)), top = start / Problem::WORK_TILE_M;
      const u32 tiles = start < end ? (end - 1) / Problem::WORK_TILE_M + 1 - top : 0;
      if (n < tiles) batch = group, row = (top + n) * Problem::WORK_TILE_M, group_start = start, group_end = end;
      n -= tiles, start = end;  // once found, n wraps beyond any count
    }
    if (group_start == group_end) end_k_tile = first_k_tile;
  }

  LS_DEVICE bool owns(Index m) const { return Problem::ROW_GROUPS == 0 || (group_start <= m && m < group_end); }

  LS_DEVICE bool is_slice() const { return Problem::HAS_SLICES && (!Problem::HAS_WHOLE_TILES || slice >= 0); }

  // Where this slice keeps its sum for the result (m, n).
  LS_DEVICE auto* partial(const Problem& problem, Index m, Index n) const {
    return problem.partials() + (slice * Problem::SLICE_ROWS + int(m - row)) * Problem::WORK_TILE_N + int(n - column);
  }
};

// One thread for each STORE_WIDTH results of the last wave. It loads SUM_UNROLL slices at a time, and hands their
// sum to the `store` hook. Its Problem is a block of block.cuh, with THREADS.
template <class Problem>
LS_DEVICE void finish_split(const Problem& problem) {
  using Accumulator = typename Problem::Accumulator;
  using Index = typename Problem::Index;
  constexpr u32 WIDTH = Problem::STORE_WIDTH, PER_ROW = Problem::WORK_TILE_N / WIDTH;
  constexpr u32 PER_TILE = Problem::SLICE_ROWS * PER_ROW;
  const u32 item = problem.block_index() * Problem::THREADS + problem.thread_index();
  const u32 tiles = WorkTile<Problem>::last_wave(problem);
  if (item >= tiles * PER_TILE) return;
  u32 tile = problem.tiles() - tiles + item / PER_TILE, line = item % PER_TILE / PER_ROW;
  if constexpr (!Problem::HAS_WHOLE_TILES) {  // row by row, so that a norm can follow in the same block
    const u32 down = problem.row_tiles(), across = problem.column_tiles(), lines = item / PER_ROW / across;
    const TilePlace place{lines / Problem::SLICE_ROWS % down, item / PER_ROW % across, lines / Problem::SLICE_ROWS / down};
    tile = place.index<Problem::RASTER_GROUP>(down, across), line = lines % Problem::SLICE_ROWS;
  }
  const auto first_slice = WorkTile<Problem>::of(problem, tile);
  const Index m = first_slice.row + int(line);
  const Index n = first_slice.column + int(item % PER_ROW * WIDTH);
  if (m >= problem.rows() || n >= problem.columns() || !first_slice.owns(m)) return;

  const Accumulator* const partials = first_slice.partial(problem, m, n);
  Vec<Accumulator, WIDTH> total = {};
#pragma unroll 1
  for (int first = 0; first < problem.splits(); first += Problem::SUM_UNROLL) {
    Vec<Accumulator, WIDTH> slices[Problem::SUM_UNROLL];
#pragma unroll
    for (int i = 0; i < Problem::SUM_UNROLL; ++i) {
      slices[i] = load_vec<WIDTH>(partials + (first + i) * tiles * (PER_TILE * WIDTH), first + i < problem.splits());
    }
#pragma unroll
    for (int i = 0; i < Problem::SUM_UNROLL * WIDTH; ++i) {
      const Accumulator sum = total[i % WIDTH], addend = slices[i / WIDTH][i % WIDTH];
      if constexpr (Accumulator(0.5) == 0) total[i % WIDTH] = wrap_add(sum, addend);
      else total[i % WIDTH] = sum + addend;
    }
  }
  problem.store(first_slice.batch, m, n / int(WIDTH), total);
}

}  // namespace ls
