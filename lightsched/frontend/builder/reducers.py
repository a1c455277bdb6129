"""The builder's reductions. They take the names of several of Python's built-in functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from lightsched.errors import Error
from lightsched.frontend.builder import sizes
from lightsched.frontend.builder.tensor import Reduced, Tensor, check_name, fresh_axis
from lightsched.frontend.chains import shallow
from lightsched.frontend.combiners import arg_combiner, identity, incoming_slots, running_slots
from lightsched.frontend.value import Value, as_condition, as_dtype, as_index, as_value, convert, describe
from lightsched.ir import dtypes, limits
from lightsched.ir import expr as ir
from lightsched.ir.dtypes import BOOL, INTEGERS
from lightsched.ir.expr import TRUE, ZERO, Expr
from lightsched.ir.function import Combiner, Reduction


class ReduceAxis(Value):
    """A loop variable that starts at any value, and the axis under it, which starts at 0."""

    __slots__ = ("axis",)

    def __init__(self, start: Expr, axis: Expr) -> None:
        super().__init__(start + axis)
        self.axis = axis


def reduce_axis(dom: Any, name: str = "k") -> ReduceAxis:
    """An axis to reduce over: `dom` is an extent or `(start, stop)`, and may depend on the output's indices."""
    bounds = sizes.as_tuple(dom)
    if len(bounds) not in (1, 2):
        raise Error(f"a reduction axis needs an extent or (start, stop), not {describe(dom)}")
    start, stop = (0, *bounds)[-2:]
    extent = sizes.extent_of(Value(as_index(stop, "an extent") - as_index(start, "a start")))
    if not sizes.surely_at_most(0, Value(extent)):
        extent = ir.binary("max", extent, ZERO)
    return ReduceAxis(as_index(start), fresh_axis(check_name(name), extent))


def _axes(axis: Any) -> tuple[Expr, ...]:
    given = sizes.as_tuple(axis)
    if [one for one in given if not isinstance(one, ReduceAxis)]:
        raise Error("`axis` must come from te.reduce_axis; the larger and smaller of two are te.maximum and te.minimum")
    if len(given) > limits.MAX_LOOPS:
        raise Error(f"a reduction has {len(given)} axes; the limit is {limits.MAX_LOOPS}")
    # Reducing over nothing is reducing over one point.
    return tuple(one.axis for one in given) or (fresh_axis("k", ir.ONE),)


def _operand(expr: Any) -> Value:
    if isinstance(expr, Tensor):
        raise Error(f"te reduces one element, such as {expr.name}[i, k]; ls.ops reduces whole tensors")
    return as_value(expr)


def _where(where: Any) -> Expr:
    return TRUE if where is None else shallow(as_condition(where))


def _simple(op: str, value: Value, axis: Any, where: Any, init: Any) -> Reduced:
    if value.dtype == BOOL and op in ("add", "mul"):
        value = convert(value, "int32")
    if value.dtype == BOOL:
        op = {"max": "or", "min": "and"}.get(op, op)
    initial = identity(op, value.dtype) if init is None else convert(init, value.dtype).data
    reduction = Reduction(_axes(axis), Combiner.simple([op], [value.dtype]), (initial,), _where(where))
    return Reduced((shallow(value.data),), reduction, (0,))


def sum(expr: Any, axis: Any, where: Any = None, init: Any = None) -> Reduced:
    """The sum over `axis`, of the points `where` a condition holds, starting from `init`."""
    return _simple("add", _operand(expr), axis, where, init)


def prod(expr: Any, axis: Any, where: Any = None, init: Any = None) -> Reduced:
    """The product over `axis`."""
    return _simple("mul", _operand(expr), axis, where, init)


def max(expr: Any, axis: Any, where: Any = None, init: Any = None) -> Reduced:
    """The greatest value over `axis`, or NaN if there is one."""
    return _simple("max", _operand(expr), axis, where, init)


def min(expr: Any, axis: Any, where: Any = None, init: Any = None) -> Reduced:
    """The least value over `axis`, or NaN if there is one."""
    return _simple("min", _operand(expr), axis, where, init)


def any(expr: Any, axis: Any, where: Any = None, init: Any = None) -> Reduced:
    """Whether some value over `axis` is not zero."""
    return _simple("or", convert(_operand(expr), BOOL), axis, where, init)


def all(expr: Any, axis: Any, where: Any = None, init: Any = None) -> Reduced:
    """Whether no value over `axis` is zero."""
    return _simple("and", convert(_operand(expr), BOOL), axis, where, init)


def extreme_position(
    expr: Any, axis: Any, where: Any, last: bool, dtype: Any, largest: bool, last_nan: bool = False
) -> Reduced:
    value, axes, dtype = _operand(expr), _axes(axis), as_dtype(dtype)
    if dtype not in INTEGERS:
        raise Error(f"a position must be an integer, not {dtype}")
    value = convert(value, "uint8") if value.dtype == BOOL else value
    position = ZERO
    for one in sizes.as_tuple(axis):
        position = position * one.axis.extent + one.expr if position is not ZERO else one.expr
    # The initial position must lose every tie, unless it is a position that is surely tried.
    low, high = dtypes.integer_range(dtype)
    start = 0 if where is None and position in axes else low if last else high
    initial = identity("max" if largest else "min", value.dtype), ir.const(start, dtype)
    reduction = Reduction(axes, arg_combiner([value.dtype, dtype], 0, largest, last, last_nan), initial, _where(where))
    return Reduced((shallow(value.data), ir.cast(position, dtype)), reduction, (1,))


def argmax(expr: Any, axis: Any, where: Any = None, last: bool = False, dtype: Any = "int64") -> Reduced:
    """Where the greatest value is: the first such place, or the `last`. Several axes count in row-major order."""
    return extreme_position(expr, axis, where, last, dtype, largest=True)


def argmin(expr: Any, axis: Any, where: Any = None, last: bool = False, dtype: Any = "int64") -> Reduced:
    """Where the least value is, as for `argmax`."""
    return extreme_position(expr, axis, where, last, dtype, largest=False)


def comm_reducer(fcombine: Callable[[Any, Any], Any], fidentity: Callable[..., Any]) -> Callable[..., Reduced]:
    """A reduction like `te.sum`, of one value or a tuple. `fcombine` must be associative and commutative.

    `fidentity` takes each value's type and gives the values to start from.
    """

    def reducer(expr: Any, axis: Any, where: Any = None, init: Any = None) -> Reduced:
        values = [_operand(part) for part in sizes.as_tuple(expr)]
        types = [value.dtype for value in values]
        running, incoming = running_slots(types), incoming_slots(types)
        sides = [tuple(map(Value, side)) for side in (running, incoming)]
        combined = fcombine(*(side if isinstance(expr, tuple | list) else side[0] for side in sides))

        def typed(results: Any, what: str) -> tuple[Expr, ...]:
            if len(sizes.as_tuple(results)) != len(types):
                raise Error(f"{what} must give {len(types)} values, one for each that is reduced")
            return tuple(convert(one, dtype).data for one, dtype in zip(sizes.as_tuple(results), types, strict=True))

        initial = typed(fidentity(*types), "fidentity") if init is None else typed(init, "init")
        combiner = Combiner(running, incoming, typed(combined, "fcombine"), associative=True)
        reduction = Reduction(_axes(axis), combiner, initial, _where(where))
        return Reduced(tuple(shallow(value.data) for value in values), reduction, tuple(range(len(types))))

    return reducer
