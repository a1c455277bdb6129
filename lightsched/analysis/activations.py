"""GELU and erf whose result is rounded to 16 bits at once, and so needs far fewer instructions than float32 does.

A GELU is recognised by multiplying it out, so its factors may come in any order. The match errs towards the
expression as written.
"""

from __future__ import annotations

import math
from collections import defaultdict

from lightsched.ir.dtypes import HALVES, INDEX
from lightsched.ir.expr import Expr, node, with_args
from lightsched.ir.traverse import postorder, rewrite

# Operations of one float32 argument that only lowered expressions hold; see kernels/include/activations.cuh.
ACTIVATIONS = frozenset({"gelu_for_float16", "gelu_for_bfloat16", "tanh_gelu_for_16_bits", "erf_for_16_bits"})

Polynomial = dict[tuple[int, int], float]  # by the powers of x and of the gate

_GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_GATE_ARGUMENTS: dict[str, Polynomial] = {
    "erf": {(1, 0): math.sqrt(0.5)},
    "tanh": {(1, 0): math.sqrt(2 / math.pi), (3, 0): math.sqrt(2 / math.pi) * 0.044715},
}
_ARITHMETIC = ("add", "sub", "mul", "div", "pow")
_MOST_NODES = 24  # in the arithmetic around a gate
_TOLERANCE = 2**-21  # of a coefficient: a few roundings to float32


def with_quick_activations(root: Expr) -> Expr:
    def is_value(expr: Expr) -> bool:
        return expr.dtype != INDEX

    has_gate = any(expr.op in _GATE_ARGUMENTS for expr in postorder([root], is_value))
    return rewrite(root, _quickened, is_value) if has_gate else root


def _quickened(expr: Expr) -> Expr:
    if expr.op != "cast" or expr.dtype not in HALVES or (value := expr.args[0]).dtype != "float32":
        return expr
    if value.op == "erf":
        return with_args(expr, [node("erf_for_16_bits", value.dtype, value.args)])
    for gate in _arithmetic_of(value):
        for x in _arithmetic_of(gate.args[0]) if gate.op in _GATE_ARGUMENTS else ():
            if _equals(gate.args[0], x, gate, _GATE_ARGUMENTS[gate.op]) and _equals(value, x, gate, _GELU):
                name = f"gelu_for_{expr.dtype}" if gate.op == "erf" else "tanh_gelu_for_16_bits"
                return with_args(expr, [node(name, value.dtype, (x,))])
    return expr


def _arithmetic_of(root: Expr) -> list[Expr]:
    """The operations nearest to the root, and their operands."""
    found = [root]
    for expr in found:
        if expr.op in _ARITHMETIC and len(found) < _MOST_NODES:
            found += [arg for arg in expr.args if arg.op != "const" and arg not in found]
    return found


def _equals(root: Expr, x: Expr, gate: Expr, wanted: Polynomial) -> bool:
    done: dict[Expr, Polynomial | None] = {x: {(1, 0): 1.0}, gate: {(0, 1): 1.0}}
    parts = postorder([root], lambda expr: expr.op in _ARITHMETIC and expr not in done)
    for expr in parts if len(parts) <= _MOST_NODES else ():
        if expr not in done:
            done[expr] = _expand(expr, [done.get(arg) for arg in expr.args])
    found = done.get(root) or {}
    return found.keys() == wanted.keys() and all(math.isclose(found[k], wanted[k], rel_tol=_TOLERANCE) for k in wanted)


def _expand(expr: Expr, operands: list[Polynomial | None]) -> Polynomial | None:
    if expr.op == "const":
        return {(0, 0): expr.value}
    if expr.op not in _ARITHMETIC or not (a := operands[0]) or not (b := operands[1]):
        return None
    constant = expr.args[1].value if expr.args[1].op == "const" else None
    if expr.op in ("add", "sub"):
        sign = 1 if expr.op == "add" else -1
        return {powers: a.get(powers, 0) + sign * b.get(powers, 0) for powers in a | b}
    if expr.op == "mul":
        return _product(a, b) if len(a) * len(b) <= _MOST_NODES else None
    if expr.op == "div":
        return _product(a, {(0, 0): 1 / constant}) if constant else None
    return _product(a, _product(a, a)) if constant == 3 and len(a) == 1 else None


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for (i, j), left in a.items():
        for (k, m), right in b.items():
            result[i + k, j + m] += left * right
    return dict(result)
