"""The hooks of gemm/wgmma_epilogue.cuh that finish a pair of accumulators for a TMA store."""

from __future__ import annotations

from collections.abc import Sequence

from lightsched.ir.dtypes import HALVES
from lightsched.ir.expr import Expr, cast
from lightsched.kernels.codegen.body import variable
from lightsched.kernels.codegen.half2 import Half2
from lightsched.kernels.codegen.problem import Problem, parameter
from lightsched.kernels.codegen.syntax import STORED_TYPES
from lightsched.kernels.gemm.epilogue import GemmEpilogue
from lightsched.kernels.gemm.loaders import Loader


def add_result(problem: Problem, epilogue: GemmEpilogue, a: Loader, b: Loader, column_inputs: Sequence[Expr]) -> None:
    """Add `result` and `column_inputs`."""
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
        given |= {cast(acc, half): f"round_half2<{STORED_TYPES[half]}>(acc)" for half in HALVES}
    parameters = f"int batch, {parameter(row, 'row')}, {place}, Vec<Accumulator, 2> acc, const ColumnInputs& inputs"
    with problem.method(f"Vec<Output, 2> result({parameters})", names, "`column` counts pairs.") as body:
        body.line(f"return {Half2(body, lane, given).stored(store.value)};")
