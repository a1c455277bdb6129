"""The PrimFunc that takes a scheduled one's place. TVM checks its arguments, and it calls the launcher."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import tvm
import tvm_ffi
from tvm import s_tir, tirx

from lightsched.errors import Error
from lightsched.runtime.sizes import Size
from lightsched.tvm import launcher
from lightsched.tvm.layout import Layout

# DLight passes over such a function, and FuseOps takes the pattern for opaque.
FINISHED = {"tirx.is_scheduled": True, "op_pattern": 8}


@attrs.frozen(eq=False)
class Link:
    """How a function reaches its launcher."""

    symbol: str
    anchor: Any  # a statement, or None; see `linking.add_anchor`


@attrs.frozen(eq=False)
class HostFunction:
    original: Any
    layout: Layout
    dims: dict[str, tuple[int, int | None]]  # the parameter that gives each, and its axis if it is a tensor

    @staticmethod
    def of(original: Any, layout: Layout) -> HostFunction:
        """Printing a function renames things, so its parameters are matched with the description's by position."""
        routine = layout.routine
        launcher.check_launchable(routine)
        assert len(original.params) == len(routine.parameters)
        dims: dict[str, tuple[int, int | None]] = {}
        for position, parameter in enumerate(routine.parameters):
            if parameter.dim:
                dims.setdefault(parameter.dim, (position, None))
            for axis, extent in enumerate(parameter.shape):
                if isinstance(extent, str):
                    dims.setdefault(extent, (position, axis))
        if missing := [dim for dim in routine.dims if dim not in dims]:
            raise Error(f"the size {missing[0]!r} is neither a parameter nor an extent of one")
        return HostFunction(original, layout, dims)

    def borrowing(self, link: Link) -> Any:
        """With the original's signature. A workspace comes from TVM's pool."""
        if not self.layout.workspace_bytes:
            return self._function([], [self._call(link)])
        workspace = tirx.decl_buffer([self.workspace_bytes(self.original.params)], "uint8", "workspace")
        return self._function([], [tirx.AllocBuffer(workspace), self._call(link, workspace, _int64(1))])

    def taking_workspace(self, link: Link) -> Any:
        """With the workspace as one more output."""
        nbytes = self.layout.workspace_bytes
        extent = _int64(nbytes) if isinstance(nbytes, int) else tirx.Var("workspace_bytes", "int64")
        workspace = tirx.decl_buffer([extent], "uint8", "workspace")
        return self._function([workspace], [self._call(link, workspace, _int64(0))]).without_attr("global_symbol")

    def workspace_bytes(self, arguments: Sequence[Any]) -> Any:
        """`arguments` has each scalar as an expression, and each tensor as anything whose `shape` is known."""
        if isinstance(nbytes := self.layout.workspace_bytes, int):
            return _int64(nbytes)
        return tvm.sym.Analyzer().simplify(tirx.max(_expression(nbytes, self._dims_in(arguments)), _int64(1)))

    def _dims_in(self, arguments: Sequence[Any]) -> dict[str, Any]:
        return {
            dim: _widened(arguments[position] if axis is None else arguments[position].shape[axis])
            for dim, (position, axis) in self.dims.items()
        }

    def _call(self, link: Link, *workspace: Any) -> Any:
        routine, params = self.layout.routine, self.original.params
        given, dims = dict(zip(routine.parameters, params, strict=True)), self._dims_in(params)
        passed = [given[parameter] for parameter in (*launcher.tensors_of(routine), *launcher.scalars_of(routine))]
        call = tirx.call_cpacked(link.symbol, *passed, *(dims[dim] for dim in routine.dims), *workspace)
        if link.anchor is None:
            return tirx.Evaluate(call)
        return tirx.IfThenElse(tirx.NE(call, tirx.const(0, "int32")), link.anchor, None)  # the result is always 0

    def _function(self, more_params: list[Any], statements: list[Any]) -> Any:
        original, body = self.original, root_block(tirx.stmt_seq(*statements))
        function = tirx.PrimFunc([*original.params, *more_params], body, original.ret_type, original.attrs)
        return function.with_attr(FINISHED)


def root_block(body: Any) -> Any:
    return s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", body))


def check_dense(function: Any) -> None:
    """The reader ignores how a buffer lies in memory. Launchers honour an offset, and nothing else."""
    for buffer in filter(tirx.is_buffer_var, function.params):
        if not buffer.scope().startswith("global"):
            raise Error(f"its parameter {buffer.name!r} is in {buffer.scope()} memory")
        dense = _int64(1)
        for extent, stride in zip(reversed(buffer.shape), reversed(buffer.strides), strict=False):
            if not tvm.sym.Analyzer().can_prove_equal(_widened(stride), dense):
                raise Error(f"its parameter {buffer.name!r} has strides, and lightsched's kernels take dense tensors")
            dense = dense * _widened(extent)


def check_no_assertion(function: Any) -> None:
    """The reader ignores assertions, and TVM's callers may count on them."""
    found: list[Any] = []
    tvm_ffi.structural_walk(function.body, (tirx.AssertStmt, found.append))
    if found:
        raise Error("it has an assertion, which lightsched's kernels would not check")


def _int64(value: int) -> Any:
    return tirx.const(value, "int64")


def _widened(expression: Any) -> Any:
    return expression if str(expression.ty.dtype) == "int64" else expression.astype("int64")


def _holds(expression: Any) -> Any:
    return _widened(tirx.NE(expression, _int64(0)))


def _fails(expression: Any) -> Any:
    return _widened(tirx.EQ(expression, _int64(0)))


def _dividing(divide: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def or_zero(a: Any, b: Any) -> Any:
        if isinstance(b, tirx.IntImm) and b.value:
            return divide(a, b)
        return _holds(b) * divide(a, b + _fails(b))

    return or_zero


# Choices are products, since if_then_else may stand in no shape. A Select evaluates both arms, yet TVM simplifies each
# as if it were chosen, and so would drop what keeps a divisor from zero.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul")},
    **{op: getattr(tirx, op) for op in ("min", "max")},
    **{op: getattr(tirx, op.upper()) for op in ("lt", "le", "eq", "ne")},
    **{op: getattr(tirx, f"bitwise_{op}") for op in ("and", "or", "xor")},
    **{op: _dividing(getattr(tirx, op)) for op in ("floordiv", "floormod", "truncdiv", "truncmod")},
    "neg": lambda a: _int64(0) - a,
    "abs": lambda a: tirx.max(a, _int64(0) - a),
    "not": _fails,
    "if": lambda condition, then, otherwise: _holds(condition) * then + _fails(condition) * otherwise,
}


def _is_condition(size: Size) -> bool:
    if isinstance(size, tuple) and size[0] in ("and", "or"):
        return all(map(_is_condition, size[1:]))
    return isinstance(size, tuple) and size[0] in ("lt", "le", "eq", "ne", "not")


def _expression(size: Size, dims: Mapping[str, Any]) -> Any:
    if isinstance(size, tuple) and size[0] in ("and", "or") and _is_condition(size):  # TVM folds no bitwise operation
        size = ("min" if size[0] == "and" else "max", *size[1:])
    if isinstance(size, tuple):
        return _widened(_OPERATIONS[size[0]](*(_expression(each, dims) for each in size[1:])))
    return dims[size] if isinstance(size, str) else _int64(size)
