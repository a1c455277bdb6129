"""Which instructions multiply a contraction's operands without changing its numerics."""

from __future__ import annotations

import functools

from lightsched.analysis.fusion.epilogue import Epilogue
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.match.contraction import narrow
from lightsched.ir import dtypes
from lightsched.ir.expr import Expr, cast
from lightsched.ir.function import Reduction
from lightsched.ir.traverse import postorder
from lightsched.target import Target
from lightsched.target.atoms import TF32, MmaAtom, atoms_of, fma_atom


def as_element(operand: Expr, dtype: str) -> Expr:
    """The operand in the type in which its atom multiplies it."""
    narrowed = narrow(operand, dtype) if dtypes.size_of(dtype) < 4 else simplify(cast(operand, dtype))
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


def choose_atom(a: Expr, b: Expr, target: Target, is_coarse: bool = False, block: int = 0) -> MmaAtom:
    """Unless the sum `is_coarse`, fp8 values are multiplied as the 16-bit ones that they equal."""
    dtype = dtypes.compute_type(a.dtype)
    if dtype in dtypes.INTEGERS and dtypes.size_of(dtype) <= 4:
        dtype = "int32"  # sums wrap, so the low bits of a 32-bit sum are the sum in any narrower type
    return narrow_atom(a, b, dtype, target, is_coarse, block) or wide_atom(dtype, target)


def narrow_atom(
    a: Expr, b: Expr, accumulator_type: str, target: Target, is_coarse: bool = False, block: int = 0
) -> MmaAtom | None:
    """The first atom whose operands are narrower than its sums and hold these exactly, and whose K divides `block`."""
    fits = functools.cache(lambda operand, dtype: narrow(operand, dtype) is not None)
    for atom in atoms_of(target):
        is_allowed = atom is not TF32 and not atom.scale_block and (is_coarse or not atom.longest_sum)
        is_suited = atom.accumulator_type == accumulator_type and block % atom.k == 0
        if is_allowed and is_suited and fits(a, atom.a_type) and fits(b, atom.b_type):
            return atom
    return None


def wide_atom(dtype: str, target: Target) -> MmaAtom:
    return TF32 if dtype == "float32" and target.tf32 and TF32 in atoms_of(target) else fma_atom(dtype)
