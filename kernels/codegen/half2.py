"""Values for two lanes, written with the instructions of arch/half2.cuh."""

from __future__ import annotations

import attrs

from lightsched.analysis.match.contraction import narrow
from lightsched.ir.dtypes import HALVES
from lightsched.ir.expr import Expr, cast
from lightsched.ir.traverse import postorder, replace
from lightsched.kernels.codegen.body import Body, variable
from lightsched.kernels.codegen.syntax import STORED_TYPES


@attrs.define
class Half2:
    """Writes a value for both lanes, with one instruction for the two wherever that gives the same bits."""

    body: Body
    lane: Expr
    given: dict[Expr, str]  # values that the hook already has for both lanes
    _done: dict[Expr, str] = attrs.Factory(dict)
    _variables: dict[Expr, Expr] = attrs.Factory(dict)

    def stored(self, value: Expr) -> str:
        """C for a `Vec` of the value in its stored type."""
        if value in self.given:
            return self.given[value]
        if value.op == "const" and value.dtype in HALVES:
            return f"Vec<{STORED_TYPES[value.dtype]}, 2>{{{', '.join([self.body.stored(value)] * 2)}}}"
        if value not in self._done:
            if instruction := as_half2(value):
                op, operands = instruction
                self._done[value] = self._name(value, f"{op}_half2({', '.join(map(self.stored, operands))})")
            else:
                self._done[value] = self._by_lane(value)
        return self._done[value]

    def _name(self, value: Expr, code: str) -> str:
        name = self.body.fresh_for(value)
        self.body.line(f"const auto {name} = {code};")
        return name

    def _by_lane(self, value: Expr) -> str:
        def is_pair(part: Expr) -> bool:
            return part in self.given or (part.op == "cast" and as_half2(part) is not None)

        for part in postorder([value], lambda part: not is_pair(part)):
            if is_pair(part) and part not in self._variables:
                pair = self.stored(part)
                name = self._name(part, f"to_floats({pair})" if part.dtype in HALVES else pair)
                self._variables[part] = variable(name, part.dtype, self.lane)
        value, name = replace(value, self._variables), self.body.fresh_for(value)
        self.body.line(f"Vec<{STORED_TYPES[value.dtype]}, 2> {name};")
        with self.body.lanes(self.lane, [value]):
            self.body.line(f"{name}[lane] = {self.body.stored(value)};")
        return name


def as_half2(value: Expr) -> tuple[str, list[Expr]] | None:
    """A 16-bit instruction, and its operands, that gives what computing in float32 and rounding would."""
    if value.dtype not in HALVES:
        return None
    inner = value.args[0] if value.op == "cast" else value
    if inner.op in ("min", "max") and inner.dtype in (value.dtype, "float32"):
        return inner.op, [cast(arg, value.dtype) for arg in inner.args]  # rounding keeps the order
    if inner.op in ("add", "sub", "mul") and inner.dtype in (value.dtype, "float32"):
        a, b = (narrow(arg, value.dtype) for arg in inner.args)
        if a and b:
            return inner.op, [a, b]  # float32 has over twice the bits, so rounding twice changes nothing
    return None
