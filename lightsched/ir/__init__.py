"""The immutable IR: expressions, stages and functions, with a printer."""

from lightsched.ir import printer
from lightsched.ir.expr import Expr
from lightsched.ir.function import Function

# The printer imports both classes, so they cannot import it.
Expr.__repr__ = printer.format_expr  # type: ignore[method-assign, assignment]
Function.__repr__ = printer.format_function  # type: ignore[method-assign, assignment]
