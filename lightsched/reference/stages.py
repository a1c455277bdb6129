"""How the reference interpreter computes one stage: tile by tile, so that temporaries stay small.

Each axis gets one NumPy dimension, the stage's own axes first and then the reduction's.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lightsched.ir import dtypes
from lightsched.ir.evaluate import OPERATIONS, Array, Evaluator, working_type
from lightsched.ir.expr import TRUE, Expr, symbols_of
from lightsched.ir.function import Stage

_TILE = 2**18  # elements of one temporary
_OPERAND_TILE = 2**22  # elements of one operand of a matrix product
_TYPICAL_EXTENT = 64  # assumed, when choosing tiles, of an extent that differs from element to element

Symbols = dict[Expr, Array]


def _tile_sizes(sizes: Sequence[int], spans: Sequence[set[int]], budget: int, outer_first: bool) -> list[int]:
    """Shrink `sizes` until no array that spans one of the sets of dimensions exceeds the budget."""
    tile = [max(size, 1) for size in sizes]
    for span in spans:
        while math.prod(tile[d] for d in span) > budget:
            chosen = min(d for d in span if tile[d] > 1) if outer_first else max(sorted(span), key=tile.__getitem__)
            tile[chosen] = (tile[chosen] + 1) // 2
    return tile


def _tiles(sizes: Sequence[int], tile: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    return itertools.product(
        *(
            [slice(at, min(at + step, size)) for at in range(0, size, step)]
            for size, step in zip(sizes, tile, strict=True)
        )
    )


def _along(values: Array, dimension: int, rank: int) -> Array:
    return values.reshape([-1 if d == dimension else 1 for d in range(rank)])


def _identity(op: str, dtype: np.dtype[Any]) -> Array:
    if op in ("min", "max"):
        low, high = (-np.inf, np.inf) if dtype.kind == "f" else dtypes.integer_range(dtype.name)
        return np.array(low if op == "max" else high, dtype)
    return np.array({"mul": 1, "and": -1}.get(op, 0)).astype(dtype)


def _factors(stage: Stage) -> tuple[Expr, ...] | None:
    """The two factors, if the stage is a plain sum of their products over a box."""
    reduction = stage.reduction
    if reduction is None or reduction.combiner.simple_ops != ("add",) or reduction.where is not TRUE:
        return None
    if any(axis.has_load or not axis.symbols.isdisjoint(stage.axes) for axis in reduction.axes):
        return None
    value = stage.values[0]
    if value.op == "cast" and value.dtype == "float32" and value.args[0].dtype in dtypes.NARROW_FLOATS:
        value = value.args[0]
    shared = value.op == "mul" and all(symbols_of(factor).issuperset(reduction.axes) for factor in value.args)
    return value.args if shared else None


def _sum_of_products(a: Array, b: Array, spatial: int) -> Array:
    """Sum `a * b` over the dimensions from `spatial` on, as one batched matrix product."""
    shape = np.broadcast_shapes(a.shape, b.shape)
    a, b = (np.broadcast_to(x, x.shape[:spatial] + shape[spatial:]) for x in (a, b))
    batch = [d for d in range(spatial) if a.shape[d] == b.shape[d]]
    rows = [d for d in range(spatial) if a.shape[d] > b.shape[d]]
    columns = [d for d in range(spatial) if a.shape[d] < b.shape[d]]
    order, depth = batch + rows + columns, math.prod(shape[spatial:])
    # float64 adds integers exactly while they stay below 2^53, and is much the faster.
    in_floats = a.dtype.kind == "f" or depth * math.prod(max(-int(x.min()), int(x.max())) for x in (a, b)) < 2**53
    left, right = (
        x.transpose(*order, *range(spatial, len(shape)))
        .astype(np.float64 if in_floats else np.int64, order="C")
        .reshape(math.prod(shape[d] for d in batch), -1, depth)
        for x in (a, b)
    )
    total = (left @ right.transpose(0, 2, 1)).reshape([shape[d] for d in order]).transpose(np.argsort(order))
    total = total.reshape(shape[:spatial] + (1,) * (len(shape) - spatial))
    return total if a.dtype.kind == "f" else total.astype(np.int64).astype(a.dtype)


class StageRunner:
    def __init__(self, stage: Stage, symbols: Mapping[Expr, Array], load: Callable[[Expr, list[Array]], Array]) -> None:
        self._stage = stage
        self._symbols = symbols
        self._factors = _factors(stage)
        self._reduction = reduction = stage.reduction
        self._reduced = reduction.axes if reduction else ()
        self._values = Evaluator(self._factors or stage.values, load)
        if reduction:
            self._initial = Evaluator(reduction.initial, load)
            self._extents = Evaluator([axis.extent for axis in reduction.axes], load)
            self._where = Evaluator([reduction.where], load)
            self._combine = Evaluator(reduction.combiner.results, load)

    @property
    def is_contraction(self) -> bool:
        return self._factors is not None

    def fill(self, arrays: list[Array], coordinates: list[Array], product: bool, places: Array | None = None) -> None:
        """Compute some elements: the grid that `coordinates` span, or the points that they list, to go at `places`."""
        axes = self._stage.axes
        dimensions = list(range(len(axes))) if product else [0] * len(axes)
        sizes = [len(coordinate) for coordinate in (coordinates if product else coordinates[:1])]
        spatial, rank = len(sizes), len(sizes) + len(self._reduced)
        tile = self._choose_tile(sizes, dimensions)
        for part in _tiles(sizes, tile[:spatial]):
            chosen = [coordinate[part[d]] for coordinate, d in zip(coordinates, dimensions, strict=True)]
            symbols = dict(self._symbols)
            symbols.update((axis, _along(at, d, rank)) for axis, at, d in zip(axes, chosen, dimensions, strict=True))
            results = self._reduce(symbols, spatial, tile[spatial:]) if self._reduction else self._values(symbols)
            target: Any = part if places is None else places[part]
            if product and tuple(sizes) != arrays[0].shape:
                target = np.ix_(*chosen)
            for array, buffer, result in zip(arrays, self._stage.outputs, results, strict=True):
                rounded = np.asarray(result).astype(working_type(buffer.dtype), copy=False)
                array[target] = dtypes.converted(rounded.reshape(rounded.shape[:spatial]), buffer.dtype)

    def _choose_tile(self, sizes: list[int], dimensions: list[int]) -> list[int]:
        spatial = len(sizes)
        sizes = sizes + [self._typical_extent(axis.extent) for axis in self._reduced]
        everything, reduced = set(range(len(sizes))), set(range(spatial, len(sizes)))
        if self._factors is None:
            return _tile_sizes(sizes, [everything], _TILE, outer_first=True)
        spans = [
            reduced | {d for axis, d in zip(self._stage.axes, dimensions, strict=True) if axis in symbols_of(factor)}
            for factor in self._factors
        ]
        return _tile_sizes(sizes, [*spans, everything - reduced], _OPERAND_TILE, outer_first=False)

    def _typical_extent(self, extent: Expr) -> int:
        if extent.has_load or not symbols_of(extent).isdisjoint(self._stage.axes):
            return _TYPICAL_EXTENT
        return int(Evaluator([extent], lambda *_: np.zeros(()))(self._symbols)[0])

    def _reduce(self, symbols: Symbols, spatial: int, tile: list[int]) -> list[Array]:
        assert self._reduction is not None
        combiner, rank = self._reduction.combiner, spatial + len(tile)
        running, extents = self._initial(symbols), self._extents(symbols)
        sizes = [int(extent.max()) for extent in extents]
        if not combiner.associative:  # tiles must follow each other in row-major order
            tile = _tile_sizes(sizes, [set(range(len(tile)))], math.prod(tile), outer_first=True)
        for part in _tiles(sizes, tile):
            valid = np.ones((1,) * rank, bool)
            for d, (axis, extent) in enumerate(zip(self._reduced, extents, strict=True)):
                symbols[axis] = _along(np.arange(part[d].start, part[d].stop), spatial + d, rank)
                valid = valid & (symbols[axis] < extent)
            values = self._values(symbols)
            if self._factors:
                a, b = (np.array(factor, ndmin=rank, copy=None) for factor in values)
                a = np.broadcast_to(a, np.broadcast_shapes(a.shape, valid.shape))
                running = [running[0] + _sum_of_products(a, b, spatial)]
                continue
            valid = valid & self._where(symbols)[0]
            if ops := combiner.simple_ops:
                folds = zip(ops, running, values, strict=True)
                running = [_fold_simple(op, so_far, value, valid, spatial) for op, so_far, value in folds]
            else:
                running = self._fold_general(running, values, valid, spatial)
        return running

    def _step(self, running: Sequence[Array], incoming: Sequence[Array], valid: Array) -> list[Array]:
        assert self._reduction is not None
        combiner = self._reduction.combiner
        slots = dict(zip(combiner.running + combiner.incoming, (*running, *incoming), strict=True))
        results = self._combine({**self._symbols, **slots})
        return [np.where(valid, new, old) for new, old in zip(results, running, strict=True)]

    def _fold_general(self, running: list[Array], values: list[Array], valid: Array, spatial: int) -> list[Array]:
        assert self._reduction is not None
        # One row per point of the reduction, each shaped like `running`.
        shape = np.broadcast_shapes(valid.shape, *(value.shape for value in values))
        row = shape[:spatial] + (1,) * (len(shape) - spatial)
        valid, *values = (np.moveaxis(np.broadcast_to(x, shape).reshape(*row, -1), -1, 0) for x in (valid, *values))
        while self._reduction.combiner.associative and len(valid) > 1:
            if len(valid) % 2:
                running = self._step(running, [value[0] for value in values], valid[0])
                valid, values = valid[1:], [value[1:] for value in values]
            first, second = [value[0::2] for value in values], [value[1::2] for value in values]
            merged = self._step(first, second, valid[1::2])
            values = [np.where(valid[0::2], both, alone) for both, alone in zip(merged, second, strict=True)]
            valid = valid[0::2] | valid[1::2]
        for point in range(len(valid)):
            running = self._step(running, [value[point] for value in values], valid[point])
        return running


def _fold_simple(op: str, running: Array, value: Array, valid: Array, spatial: int) -> Array:
    if not valid.all():
        value = np.where(valid, value, _identity(op, value.dtype))
    value = np.broadcast_to(value, np.broadcast_shapes(value.shape, valid.shape))
    accumulator = np.float64 if value.dtype.kind == "f" and op in ("add", "mul") else value.dtype
    operation: Any = OPERATIONS[op]
    return operation(running, operation.reduce(value, tuple(range(spatial, value.ndim)), accumulator, keepdims=True))
