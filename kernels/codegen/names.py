"""Names for values, from their arithmetic and never from the user's names, so that equal layers have equal code.

A local value's is a placeholder, in which `schedule/naming.py` puts the name of its stage.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from lightsched.analysis.match.monoid import Monoid
from lightsched.ir.dtypes import BOOL, INDEX
from lightsched.ir.expr import MATH, Buffer, Expr

VALUE_PLACEHOLDER = re.compile(r"\$\{(value__(\w+)__\d+)\}")  # its name, and its value's form
_TOTALS = {"add": "sum", "mul": "product", "max": "max", "min": "min", "and": "all", "or": "any", "xor": "parity"}
_VALUES = {"div": "quotient", "divisor_scale": "scale", "reciprocal": "reciprocal", "fetch": "input"}
_STEMS = _TOTALS | _VALUES | {"slot": "total"}


def total_stem(monoid: Monoid, part: int, term: Expr) -> str:
    result, running = monoid.results[part], monoid.running[part]
    if result.op in _TOTALS and result.args == (running, monoid.incoming[part]):
        is_flag = result.op == "or" and not monoid.is_simple and part > 0
        return "has_value" if is_flag else _TOTALS[result.op]
    return "position" if term.op == "cast" and term.args[0].dtype == INDEX else "total"


def value_stem(value: Expr, totals: Mapping[Expr, str]) -> str:
    """`totals` has the stem of each total."""
    if (value := _uncast(value)).op in MATH:
        return value.op
    if value.op in _TOTALS and value.args[1] in totals:
        return f"row_{totals[value.args[1]]}"
    if value.op == "div" and not value.args[1].has_load and value_stem(value.args[0], totals) == "row_sum":
        return "quotient" if any(symbol.op == "slot" for symbol in value.args[1].symbols) else "mean"
    if value.op == "mul" and value.args[1].op == "divisor_scale":
        return "divisor"
    return _VALUES.get(value.op, "condition" if value.dtype == BOOL else "value")


def _uncast(value: Expr) -> Expr:
    while value.op == "cast":
        value = value.args[0]
    return value


def operation_of(value: Expr, inlined: Mapping[Buffer, str]) -> str:
    """`inlined` has the last operation of each stage that a load stands for."""
    value = _uncast(value)
    return inlined.get(value.value, "input") if value.op == "load" else _STEMS.get(value.op, value.op)


def form_of(value: Expr, inlined: Mapping[Buffer, str]) -> str:
    """A value's operation and those of its operands, which stay as they are while it is inlined and lowered."""
    operands = () if _uncast(value).op in ("fetch", "slot") else _uncast(value).args
    return "__".join([operation_of(value, inlined), *sorted(operation_of(each, inlined) for each in operands)])
