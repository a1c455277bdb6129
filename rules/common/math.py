"""Which instructions multiply a contraction's operands without changing its numerics."""

from __future__ import annotations

from itertools import product

import attrs

from lightsched.analysis.fusion.epilogue import Epilogue
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.match.contraction import narrow
from lightsched.ir import dtypes
from lightsched.ir.expr import Expr, cast
from lightsched.ir.function import Reduction
from lightsched.ir.traverse import postorder
from lightsched.target import Target

BYTE_TYPES = ("int8", "uint8")


@attrs.frozen
class Math:
    name: str  # "float16", "bfloat16", "int8", "fp8", "tf32" or "fma"
    a_type: str  # of the operands in shared memory
    b_type: str
    accumulator_type: str
    scale_span: int | None = None  # if scales change along K: how many neighbouring columns share theirs

    @property
    def promotes(self) -> bool:
        """Whether each k-tile's sums leave the tensor cores, to be added to totals in other registers."""
        return self.name == "fp8" or self.scale_span is not None

    def scale_registers(self, warp_m: int, warp_n: int) -> int:
        return 0 if self.scale_span is None else warp_m // 8 + (warp_n // 4 if self.scale_span == 1 else 3)

    @property
    def uses_tensor_cores(self) -> bool:
        return self.name != "fma"

    @property
    def element_bytes(self) -> int:
        return dtypes.size_of(self.a_type)

    @property
    def can_transpose(self) -> bool:
        """Whether a tile's lines may run along the outer axis: ldmatrix transposes 16-bit elements only."""
        return self.name not in ("int8", "fp8", "tf32")

    def flops(self, target: Target) -> float:
        if self.name == "fma":
            return target.fma_flops / {"float32": 1, "int32": 2}.get(self.accumulator_type, 8)
        is_emulated = self.name == "fp8" and target.has("emulated fp8")
        return target.peak_flops("float16" if is_emulated else self.name) * (
            target.costs.hopper_mma_sync_share if target.has("slow mma.sync") else 1
        )

    def element(self, operand: Expr, dtype: str) -> Expr:
        """The operand in the type in which it is multiplied."""
        narrowed = narrow(operand, dtype) if self.name not in ("fma", "tf32") else simplify(cast(operand, dtype))
        assert narrowed is not None
        return narrowed


def may_be_coarse(reduction: Reduction, epilogue: Epilogue, target: Target) -> bool:
    """Whether the 13 bits that fp8 tensor cores keep of a sum will do: they were asked for, or no more are stored."""
    if reduction.is_coarse or target.tf32:
        return True
    wide = [store.value for store in epilogue.stores if not _is_narrow(store.buffer.dtype)]
    unrounded = postorder(wide, lambda expr: expr.op != "cast" or not _is_narrow(expr.dtype))
    return set(epilogue.results).isdisjoint(unrounded)


def _is_narrow(dtype: str) -> bool:
    return dtype in dtypes.NARROW_FLOATS or (dtype in dtypes.INTEGERS and dtypes.size_of(dtype) <= 2)


def choose_math(a: Expr, b: Expr, target: Target, is_coarse: bool = False) -> Math:
    """Unless the sum `is_coarse`, fp8 values are multiplied as the 16-bit ones that they equal."""
    dtype = dtypes.compute_type(a.dtype)
    if dtype == "float32":
        for a_type, b_type in product(dtypes.FP8, dtypes.FP8) if is_coarse and target.has("fp8") else ():
            if narrow(a, a_type) and narrow(b, b_type):
                return Math("fp8", a_type, b_type, dtype)
        for half in dtypes.HALVES if target.has("bfloat16") else ("float16",):
            if narrow(a, half) and narrow(b, half):
                return Math(half, half, half, dtype)
        return Math("tf32" if target.tf32 and target.has("tf32") else "fma", dtype, dtype, dtype)
    if dtype in dtypes.INTEGERS and dtypes.size_of(dtype) <= 4:
        # Sums wrap, so the low bits of a 32-bit sum are the sum in any narrower type.
        for a_type, b_type in product(BYTE_TYPES, BYTE_TYPES):
            if narrow(a, a_type) and narrow(b, b_type):
                return Math("int8", a_type, b_type, "int32")
        dtype = "int32"
    return Math("fma", dtype, dtype, dtype)
