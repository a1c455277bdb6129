"""How many threads share a row, how much of it they hold, and how many blocks it is split over.

Memory is kept busy by bytes in flight, not by threads, so the numbers here aim at several loads
per thread first and at many threads second. Where the sizes are symbolic, the threads per row and the split
are expressions that the host evaluates at each call, and one kernel serves all sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.simplify import simplify
from lightsched.ir import dtypes
from lightsched.ir.expr import MATH, ONE, ZERO, Expr, all_of, at_most, binary, ceil_div, const, less, select
from lightsched.ir.traverse import postorder
from lightsched.kernels.reduce.rows import RowThreads, RowTile, shared_bytes
from lightsched.rules.common.splits import split_count
from lightsched.target import Target

WARP = 32
BUSY_THREADS = 256  # on each SM; with fewer, idle threads are worth more than a cheap merge
_BYTES_IN_FLIGHT = 160  # for each thread: eight vectors, and some small loads beside them
_MOST_VALUES = 128  # in flight: unpacked, more would not fit the registers
_LINE_BYTES, _SECTOR_BYTES = 128, 32
_SHARED_WITHOUT_OPT_IN = 48 * 1024


def choose_threads(tile: RowTile, run: int, target: Target, most_steps: int | None = None) -> RowThreads:
    """`run` is how many rows are contiguous. With `most_steps`, the threads suit that many, and no row is split."""
    is_fused = len(tile.work.passes) > 1 or bool(tile.work.column_stores)
    limit = _power_below(target.threads_per_block)
    while True:
        chooser = _Chooser(tile, run, target, limit)
        sharing = chooser.holding() if is_fused else chooser.streaming(most_steps)
        if shared_bytes(tile, sharing) <= min(target.shared_per_block, _SHARED_WITHOUT_OPT_IN) or limit == WARP:
            return sharing
        limit //= 2


def spread_rows(tile: RowTile, run: int, target: Target) -> RowThreads:
    """Threads for several passes over rows that are each split over several blocks."""
    limit = min(_power_below(target.threads_per_block), 256)
    while True:
        sharing = _Chooser(tile, run, target, limit).spread()
        if shared_bytes(tile, sharing) <= min(target.shared_per_block, _SHARED_WITHOUT_OPT_IN) or limit == WARP:
            return sharing
        limit //= 2


def _power_below(number: int) -> int:
    return 1 << (max(number, 1).bit_length() - 1)


def _power_above(number: int) -> int:
    return 1 << (max(number, 1) - 1).bit_length()


@attrs.frozen
class _Chooser:
    tile: RowTile
    run: int
    target: Target
    thread_limit: int

    @property
    def steps(self) -> Expr:
        return self.tile.step.extent

    @property
    def rows(self) -> int:
        return estimate(self.tile.row.extent)

    @property
    def access_bytes(self) -> int:
        """The widest access that differs between neighbouring threads."""
        return min(max((load.access_bytes for load in self.tile.loads), default=4), 16)

    @property
    def chunk_bytes(self) -> int:
        return max(sum(load.register_bytes for load in self.tile.loads), 4)

    @property
    def lanes(self) -> int:
        return self.tile.row_lane.extent.value * self.tile.column_lane.extent.value

    def streaming(self, most_steps: int | None) -> RowThreads:
        """One pass, which reads everything once."""
        unroll = min(_power_below(_BYTES_IN_FLIGHT // self.chunk_bytes), 16 if self.lanes == 1 else 8)
        unroll = min(unroll, max(_MOST_VALUES // self.lanes, 1))
        threads = min(256, self.thread_limit)
        side_by_side = self._side_by_side(_LINE_BYTES)
        if self.rows < side_by_side * self.target.sms:  # to be split anyway, so take longer pieces of memory
            side_by_side = self._side_by_side(2 * _LINE_BYTES)
        steps_each = 16 if self.tile.across else max(unroll, 4)
        thresholds = self._thresholds(threads // side_by_side, lambda per_row: per_row * steps_each)
        steps = self.steps if most_steps is None else const(most_steps)
        sharing = self._row_threads(thresholds, steps, threads, side_by_side)
        sharing = attrs.evolve(sharing, resident=self._resident(sharing.threads, unroll))
        if most_steps is None and not self.tile.staged:
            sharing = self._split(sharing, 1 << len(thresholds), unroll)
        if self.steps.op == sharing.splits.op == "const":
            each = -(-self.steps.value // (sharing.splits.value << sharing.row_bits.value))
            if each <= unroll:
                return attrs.evolve(sharing, held=each)
        # The first round is loaded before the staging, so that the two wait for memory together.
        return attrs.evolve(sharing, held=unroll if self.tile.staged else 0, unroll=unroll)

    def holding(self) -> RowThreads:
        """Several passes, which read a row only once if it fits its threads' registers."""
        most_values = 64 if self.steps.op == "const" else 32
        most_held = max(min(most_values // self.lanes, 4 * most_values // self.chunk_bytes, most_values // 4), 1)
        steps_each = min(most_held, 4 if self.lanes > 1 and not self.tile.across else 8)  # across, merging costs more
        unroll = min(steps_each, max(64 // self.chunk_bytes, 1))
        threads = min(512, self.thread_limit)
        piece = _LINE_BYTES
        while piece > _SECTOR_BYTES and self.rows < self._side_by_side(piece) * self.target.sms:
            piece //= 2
        side_by_side = self._side_by_side(piece)
        if self.steps.op == "const" and self.steps.value > threads // side_by_side * most_held:
            threads = min(512 if self.tile.across else 1024, self.thread_limit)
            most_held = 0
        thresholds = self._thresholds(threads // side_by_side, lambda per_row: per_row // 2 * steps_each + 1)
        sharing = self._row_threads(thresholds, self.steps, threads, side_by_side)
        if self.steps.op != "const":
            return attrs.evolve(sharing, held=steps_each, unroll=unroll)
        if not most_held:
            return attrs.evolve(sharing, unroll=unroll)
        held = -(-self.steps.value >> sharing.row_bits.value)
        is_large = held * self.lanes > 32 or self.tile.across  # it needs more registers than the compiler would give
        return attrs.evolve(
            sharing,
            held=held,
            resident=min(max(512 // sharing.threads, 1), self.target.blocks_per_sm) if is_large else 0,
        )

    def spread(self) -> RowThreads:
        threads, side_by_side = self.thread_limit, self._side_by_side(_LINE_BYTES)
        per_row, unroll = threads // side_by_side, min(_power_below(_BYTES_IN_FLIGHT // 2 // self.chunk_bytes), 8)
        tiles = simplify(ceil_div(self.tile.row.extent, side_by_side))
        resident = max(min(512 // threads, self.target.blocks_per_sm), 1)
        # Every block gathers the totals of all the splits, so a thread should have only a few to load.
        most = binary("min", self.steps // (2 * per_row), 4 * per_row)
        splits = split_count(resident * self.target.sms, tiles, most, least=2)
        bits = const(per_row.bit_length() - 1)
        sharing = RowThreads(threads=threads, row_bits=bits, tiles=tiles, splits=splits, resident=resident)
        if (
            self.steps.op == splits.op == "const"
            and (each := -(-self.steps.value // (splits.value * per_row))) <= unroll
        ):
            return attrs.evolve(sharing, held=each)
        # The first round is on its way while the earlier passes are gathered.
        return attrs.evolve(sharing, held=unroll, unroll=unroll)

    def _resident(self, threads: int, unroll: int) -> int:
        """Blocks for each SM. Told nothing, the compiler saves registers by putting loads off until their use."""
        totals = sum(max(dtypes.size_of(total.dtype), 4) for total in self.tile.work.passes[0].totals)
        data_bytes = totals * self.tile.row_lane.extent.value + unroll * self.chunk_bytes
        has_maths = any(expr.op in MATH for expr in postorder(self.tile.work.terms))
        is_light = data_bytes <= 160 and self.lanes <= 32 and not has_maths
        threads_per_sm = min(1024 if is_light else 512 if data_bytes <= 320 else 256, self.target.threads_per_sm)
        return max(min(threads_per_sm // threads, self.target.blocks_per_sm), 1)

    def _side_by_side(self, piece_bytes: int) -> int:
        """The fewest rows in a block, so that across rows it reads pieces of this size."""
        if not self.tile.across:
            return 1
        contiguous = _power_above(-(-self.run // self.tile.row_lane.extent.value))
        return min(piece_bytes // self.access_bytes, contiguous, WARP)

    def _thresholds(self, largest: int, worth_it: Callable[[int], int]) -> list[int]:
        """For 2, 4... `largest` threads per row, the fewest steps at which to prefer each to the one before."""
        coalescing = 1 if self.tile.across else max(_SECTOR_BYTES // self.access_bytes, 4)
        thresholds = []
        for per_row in (2 << bit for bit in range(largest.bit_length() - 1)):
            is_needed = per_row <= coalescing or self.rows * per_row // 2 < BUSY_THREADS * self.target.sms
            thresholds.append(per_row // 2 + 1 if is_needed else worth_it(per_row))
        return thresholds

    def _row_threads(self, thresholds: Sequence[int], steps: Expr, threads: int, side_by_side: int) -> RowThreads:
        rows = self.tile.row.extent
        if steps.op == "const":
            bits = sum(steps.value >= threshold for threshold in thresholds)
            least = min(max(side_by_side << bits, 64), threads)
            threads = min(max(least, 128), threads)
            while threads > least and self.rows << bits < threads * self.target.sms:
                threads //= 2
            return RowThreads(threads=threads, row_bits=const(bits), tiles=simplify(ceil_div(rows, threads >> bits)))
        row_bits, tiles = ZERO, ceil_div(rows, threads)
        for bits, threshold in enumerate(thresholds, 1):
            row_bits = select(at_most(threshold, steps), const(bits), row_bits)
            tiles = select(at_most(threshold, steps), ceil_div(rows, threads >> bits), tiles)
        return RowThreads(threads=threads, row_bits=simplify(row_bits), tiles=simplify(tiles))

    def _split(self, sharing: RowThreads, most_per_row: int, unroll: int) -> RowThreads:
        """Give idle SMs a share of rows that are long enough to pay for a second launch."""
        per_row = 1 << sharing.row_bits.value if sharing.row_bits.op == "const" else most_per_row
        tiles = simplify(ceil_div(self.tile.row.extent, sharing.threads // per_row))
        is_worth_it = all_of([less(tiles, self.target.sms), less(per_row * max(3 * unroll, 4), self.steps)])
        # All blocks must be resident at once: they do equal work, so a second wave would double the time.
        splits = split_count(self.target.sms * max(sharing.resident, 2), tiles, self.steps // (2 * per_row))
        splits = simplify(select(simplify(is_worth_it), splits, ONE))
        if splits.op == "const" and splits.value > WARP:
            splits = const(splits.value // 4 * 4)  # whole vectors of partial results
        return attrs.evolve(sharing, splits=splits)
