"""Linear systems."""

from __future__ import annotations

from lightsched.errors import Error
from lightsched.frontend.builder import maths, sizes
from lightsched.frontend.builder.tensor import Reduced, Tensor, check_tensor, compute, fresh_axis
from lightsched.frontend.value import Value
from lightsched.ir import dtypes
from lightsched.ir.function import Reduction


def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False, name: str = "solve"
) -> Tensor:
    """The `x` for which `a @ x` is `b`, or without `left`, `x @ a`. Leading dimensions broadcast.

    Only one triangle of `a` is read, and with `unitriangular` its diagonal is taken to be ones.
    """
    a, b = check_tensor(a, 2), check_tensor(b, 2)
    if a.dtype != b.dtype or a.dtype not in dtypes.FLOATS:
        raise Error(f"solve_triangular takes floats of one type, not {a!r} and {b!r}")
    turn = 1 if left else -1  # x @ a = b is a.T @ x.T = b.T
    rows, columns = b.shape[-2:][::turn]
    sizes.require_same(a.shape[-2], a.shape[-1], f"the sides of the matrix {a!r}")
    sizes.require_same(a.shape[-1], rows, f"the sizes of the system in {a!r} and {b!r}")
    batch = sizes.broadcast_shapes([a.shape[:-2], b.shape[:-2]])
    is_backward = bool(upper) == bool(left)

    def place(step: Value) -> Value:
        return rows - 1 - step if is_backward else step

    def unknown(*index: Value) -> Reduced:
        (*outer, row, column), along = index, fresh_axis("k", sizes.extent_of(rows))
        factor = a[sizes.broadcast_index(a.shape[:-2], outer) + (place(row), place(Value(along)))[::turn]]
        if unitriangular:
            factor = maths.if_then_else(Value(along) < row, factor, maths.const(1, a.dtype))
        right_side = b[sizes.broadcast_index(b.shape[:-2], outer) + (place(row), column)[::turn]]
        return Reduced((factor.data, right_side.data), Reduction.solving(along, a.dtype), (0,))

    if left and not is_backward:
        return compute((*batch, rows, columns), unknown, name)
    forward = compute((*batch, rows, columns), unknown, f"{name}_forward")

    def element(*index: Value) -> Value:
        row, column = index[-2:][::turn]
        return forward[(*index[:-2], place(row), column)]

    return compute((*batch, *b.shape[-2:]), element, name)
