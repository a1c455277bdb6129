"""The epilogue of a matrix product, and its hooks for gemm/result_tile.cuh and gemm/warp_epilogue.cuh."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.analysis.index.addresses import Store, at, unflatten, volume
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import lane_axis
from lightsched.ir import dtypes
from lightsched.ir.expr import Expr, axis, cast, slot
from lightsched.kernels.codegen.body import Body, variable
from lightsched.kernels.codegen.half2 import Half2
from lightsched.kernels.codegen.problem import Problem, parameter
from lightsched.kernels.codegen.syntax import STORED_TYPES
from lightsched.kernels.gemm.loaders import Loader
from lightsched.kernels.pointwise.elementwise import Part, SerialReduction, emit_reduction

_REQUEST_BYTES = 64  # that L2 takes from memory at once


@attrs.frozen
class Resum:
    """Results that are summed again, as the function has them, if they come out as NaN."""

    result: Expr  # over the operands' axes and `total`, not yet rounded
    slot: Expr  # through which the stores read it
    serial: SerialReduction


@attrs.frozen
class GemmEpilogue:
    """What becomes of the sums: stores over the operands' axes and `total`."""

    stores: tuple[Store, ...]
    total: Expr  # a slot for the sum
    width: int = 1  # columns that one thread stores
    unroll: int = 1  # of the loop over a subtile
    borders: tuple[Part, ...] = ()
    resum: Resum | None = None
    partner: Expr | None = None  # a slot for the next column's sum, in a gated epilogue
    residuals: tuple[Expr, ...] = ()  # fetches along the columns that are worth requesting ahead

    @property
    def border_stores(self) -> list[Store]:
        return [store for part in self.borders for store in part.stores]

    def at_vector(self, a: Loader, b: Loader, width: int) -> tuple[list[Expr], Expr, list[Store]]:
        """The axes (batch, row, column in vectors), the lane, and the stores in terms of them."""
        batch, row = axis("batch", volume(a.matrix.batch)), axis("row", volume(a.matrix.outer))
        step = 2 if self.partner else 1
        column, lane = axis("column", simplify(volume(b.matrix.outer) // width)), lane_axis(width // step)
        point = self.point(a, b, (batch, row, column * width + lane * step), lane * step)
        return [batch, row, column], lane, [store.at(point) for store in self.stores]

    def point(self, a: Loader, b: Loader, place: tuple[Expr, Expr, Expr], lane: Expr) -> dict[Expr, Expr]:
        """What the axes and slots stand for at a batch, row and column."""
        batch, row, column = place
        point = unflatten(batch, a.matrix.batch) | unflatten(row, a.matrix.outer) | unflatten(column, b.matrix.outer)
        point[self.total] = variable("acc", self.total.dtype, lane)
        if self.partner:
            point[self.partner] = variable("acc", self.total.dtype, lane + 1)
        if self.resum:
            point[self.resum.slot] = variable("sums", self.resum.slot.dtype, lane)
        return point


def total_slot(dtype: str) -> Expr:
    return slot("total", dtype)


def add_epilogue(problem: Problem, epilogue: GemmEpilogue, a: Loader, b: Loader) -> None:
    """Add the `store` hook."""
    problem.constants(STORE_WIDTH=epilogue.width, STORE_UNROLL=epilogue.unroll)
    (batch, row, column), lane, stores = epilogue.at_vector(a, b, epilogue.width)
    place = f"int batch, {parameter(row, 'row')}, {parameter(column, 'column')}"
    names = {batch: "batch", row: "row", column: "column"}
    comment = "`column` counts vectors of STORE_WIDTH."
    with problem.method(f"void store({place}, const Vec<Accumulator, STORE_WIDTH>& acc)", names, comment) as body:
        if resum := epilogue.resum:
            point = epilogue.point(a, b, (batch, row, column * epilogue.width + lane), lane)
            _emit_resum(body, lane, point[resum.slot], at(resum.result, point))
        body.store_lanes(lane, stores)
    if resum:
        _add_sum_as_written(problem, epilogue, resum, a, b)


def add_result(problem: Problem, epilogue: GemmEpilogue, a: Loader, b: Loader, column_inputs: Sequence[Expr]) -> None:
    """Add `result` and `column_inputs`, which finish a pair of accumulators for a TMA store."""
    (batch, row, column), lane, (store,) = epilogue.at_vector(a, b, 2)
    held = {fetch: f"{problem.argument(fetch.value)}_v{i}" for i, fetch in enumerate(column_inputs)}
    fields = "".join(f"Vec<{STORED_TYPES[fetch.dtype]}, 2> {field}; " for fetch, field in held.items())
    problem.members(f"using Output = {STORED_TYPES[store.buffer.dtype]};", f"struct ColumnInputs {{ {fields}}};")
    names, place = {batch: "batch", row: "row", column: "column"}, parameter(column, "column")
    if held:
        with problem.method(f"ColumnInputs column_inputs(int batch, {place})", names) as body:
            body.line("ColumnInputs inputs;")
            with body.lanes(lane, held):
                body.line(*(f"inputs.{field}[lane] = {body.stored(fetch)};" for fetch, field in held.items()))
            body.line("return inputs;")

    acc = variable("acc", epilogue.total.dtype, lane)
    given = {fetch: f"inputs.{field}" for fetch, field in held.items()}
    if acc.dtype == "float32":
        given |= {cast(acc, half): f"round_half2<{STORED_TYPES[half]}>(acc)" for half in dtypes.HALVES}
    parameters = f"int batch, {parameter(row, 'row')}, {place}, Vec<Accumulator, 2> acc, const ColumnInputs& inputs"
    with problem.method(f"Vec<Output, 2> result({parameters})", names, "`column` counts pairs.") as body:
        body.line(f"return {Half2(body, lane, given).stored(store.value)};")


def add_residuals(problem: Problem, epilogue: GemmEpilogue, a: Loader, b: Loader) -> None:
    """Add what `request_residuals` in gemm/result_tile.cuh needs."""
    widest = max((dtypes.size_of(fetch.dtype) for fetch in epilogue.residuals), default=0)
    problem.constants(RESIDUAL_STEP=widest and _REQUEST_BYTES // widest)
    if not epilogue.residuals:
        return
    (batch, row, column), lane, _ = epilogue.at_vector(a, b, 1)
    point = epilogue.point(a, b, (batch, row, column), lane)
    signature = f"void request_residual(int batch, {parameter(row, 'row')}, {parameter(column, 'column')})"
    with problem.method(signature, {batch: "batch", row: "row", column: "column"}) as body:
        for fetch in epilogue.residuals:
            offset, guard = (at(part, point) for part in fetch.args)
            body.line(f"request_in_l2({body.pointer(fetch.value, offset)}, {body.value(guard)});")


def _emit_resum(body: Body, lane: Expr, sums: Expr, result: Expr) -> None:
    body.headers["gemm/resum.cuh"] = None
    body.line(f"Vec<{STORED_TYPES[sums.dtype]}, STORE_WIDTH> {sums.value};")
    body.assign_lanes(lane, [sums], [result])
    again = "sum_as_written(batch, row, Index(column) * STORE_WIDTH + lane)"
    body.line(f"resum_nans({sums.value}, [&](int lane) {{ return {again}; }});")


def _add_sum_as_written(problem: Problem, epilogue: GemmEpilogue, resum: Resum, a: Loader, b: Loader) -> None:
    (batch, row, column), lane, _ = epilogue.at_vector(a, b, 1)
    serial = resum.serial.at(epilogue.point(a, b, (batch, row, column), lane))
    problem.rarely_reads(serial.values)
    place = f"int batch, {parameter(row, 'row')}, {parameter(column, 'column')}"
    signature = f"{STORED_TYPES[resum.slot.dtype]} sum_as_written({place})"
    with problem.method(signature, {batch: "batch", row: "row", column: "column"}) as body:
        (total,) = emit_reduction(body, lane, serial).values()
        body.line(f"return {body.value(total)};")
