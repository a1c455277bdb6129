"""Join calls to functions into one function, so that the partitioner may fuse across them."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.verify import check_bounds, check_stages
from lightsched.errors import Error, Location
from lightsched.frontend.names import Names
from lightsched.ir import expr as ir
from lightsched.ir.dtypes import INDEX
from lightsched.ir.expr import MAX_DIM, Buffer, Expr, symbols_of
from lightsched.ir.function import Function, Stage
from lightsched.ir.traverse import evaluate_size, loads_in, postorder, substitute

_TRIALS = 64


def solve_sizes(
    equations: Sequence[tuple[Expr, Expr]], unknowns: set[Expr], known: Mapping[Expr, Expr]
) -> dict[Expr, Expr]:
    """`known`, and each of `unknowns` that some equation `pattern == size` gives. The caller checks the equations."""
    solved = dict(known)
    for pattern, size in sorted(equations, key=lambda equation: equation[0].op != "dim"):
        if len(left := (symbols_of(pattern) & unknowns) - solved.keys()) != 1:
            continue
        (unknown,) = left
        own, rest = linear(pattern).split(lambda atom, _: unknown in symbols_of(atom))  # noqa: B023
        if own.terms.keys() == {unknown} and own.terms[unknown] > 0:
            solved[unknown] = simplify((size - substitute(rest.to_expr(), solved)) // own.terms[unknown])
    return solved


def may_differ(a: Expr, b: Expr) -> bool:
    """Whether trials find sizes that tell two extents apart. Two compilers seldom write one extent alike."""
    if a is b:
        return False
    names = sorted(symbol.value for symbol in symbols_of(a) | symbols_of(b))
    generator = random.Random(0)
    trials = ({name: generator.randint(1, min(2 << n // 2, MAX_DIM)) for name in names} for n in range(_TRIALS))
    return any(evaluate_size(a, dims) != evaluate_size(b, dims) for dims in trials)


class Inliner:
    """Collects stages, and keeps their names and those of their buffers distinct."""

    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self._buffer_names, self._stage_names = Names(), Names()
        self._uniform: dict[Buffer, Expr] = {}  # a constant that fills a buffer

    def buffer(self, name: str, shape: Sequence[Expr], dtype: str) -> Buffer:
        return Buffer(self._buffer_names.claim(name), tuple(shape), dtype)

    def compute(self, name: str, shape: Sequence[Expr], element: Any, location: Location | None) -> Buffer:
        """Add a stage. `element` makes its value from its axes."""
        axes = tuple(ir.axis(f"i{d}", extent) for d, extent in enumerate(shape))
        value = element(axes)
        output = self.buffer(name, shape, value.dtype)
        self._add(Stage(name, (output,), axes, (value,), None, location))
        if value.op == "const" and not shape:
            self._uniform[output] = value
        return output

    def reshape(self, name: str, source: Buffer, shape: Sequence[Expr], location: Location | None) -> Buffer:
        def element(axes: Sequence[Expr]) -> Expr:
            if source.shape == tuple(shape):
                return ir.load(source, axes)
            # Dimensions that stay as they are stay out of the flat index, where a symbolic one would need a division.
            pairs = list(zip(source.shape[:-1], shape, strict=False))
            kept = next((d for d, (old, new) in enumerate(pairs) if old is not new), len(pairs))
            flat, old = ir.ZERO, source.shape[kept:]
            for axis in axes[kept:]:
                flat = flat * axis.extent + axis
            digits = [flat // simplify(ir.product(old[d + 1 :])) for d in range(len(old))]
            return ir.load(source, [*axes[:kept], *digits[:1], *map(Expr.__mod__, digits[1:], old[1:])])

        is_empty = ir.ZERO in source.shape
        return self.compute(name, shape, (lambda _: ir.const(0, source.dtype)) if is_empty else element, location)

    def inline(
        self, name: str, function: Function, inputs: Mapping[Buffer, Buffer], symbols: Mapping[Expr, Expr]
    ) -> dict[Buffer, Buffer]:
        """Add a function's stages, reading `inputs` and with `symbols` for its dims and scalars. Return its buffers."""
        buffers, done = dict(inputs), dict(symbols)

        def convert(*roots: Expr) -> tuple[Expr, ...]:
            for expr in postorder(roots, lambda expr: expr not in done):
                if expr not in done:
                    done[expr] = rebuild(expr)
            return tuple(done[root] for root in roots)

        def rebuild(expr: Expr) -> Expr:
            if expr.op == "axis":
                (extent,) = convert(expr.extent)
                return ir.axis(expr.value, extent if extent.has_load else simplify(extent))
            args = [done[arg] for arg in expr.args]
            if expr.op == "load":
                return self._uniform.get(buffers[expr.value]) or ir.load(buffers[expr.value], args)
            if expr.op == "cast" and expr.dtype == INDEX and expr.args[0].op == "scalar" and args[0].op == "cast":
                return args[0].args[0] if args[0].args[0].dtype == INDEX else ir.cast(args[0], INDEX)  # a size again
            return ir.with_args(expr, args)

        for stage in function.stages:
            axes, reduction = convert(*stage.axes), stage.reduction
            for output in stage.outputs:
                wanted = name if output in function.outputs else f"{name}.{output.name}"
                buffers[output] = self.buffer(wanted, [axis.extent for axis in axes], output.dtype)
            if reduction:
                reduction = attrs.evolve(
                    reduction,
                    axes=convert(*reduction.axes),
                    combiner=attrs.evolve(reduction.combiner, results=convert(*reduction.combiner.results)),
                    initial=convert(*reduction.initial),
                    where=convert(reduction.where)[0],
                )
            outputs = tuple(buffers[output] for output in stage.outputs)
            changes: dict[str, Any] = dict(
                outputs=outputs, axes=axes, values=convert(*stage.values), reduction=reduction
            )
            self._add(attrs.evolve(stage, name=f"{name}.{stage.name}", **changes))
            indices = (index for read in loads_in(stage.expressions) for index in read.args)
            if any(buffers[read.value] in self._uniform for read in loads_in(indices)):
                # The function's own check took this index for data. TVM's importers pass -1 for `x[-1]`.
                try:
                    check_bounds(self.stages[-1])
                except Error as error:
                    raise Error(
                        f"{function.name} is given a constant index that is out of range: {error.cause}"
                    ) from None
        return buffers

    def _add(self, stage: Stage) -> None:
        name = self._stage_names.claim(stage.name)
        self.stages.append(stage if name == stage.name else attrs.evolve(stage, name=name))
        check_stages(len(self.stages))
