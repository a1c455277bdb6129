"""How queries, keys and values reach shared memory."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.analysis.index.addresses import Region, Store, at, fetch, flatten, long_axes, lower, unflatten, volume
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.vectors import VECTOR_BYTES, varies
from lightsched.analysis.match.operands import Matrix, as_copy, masked
from lightsched.analysis.tma.boxes import stride_of
from lightsched.integers import round_up
from lightsched.ir.expr import MAX_DIM, Buffer, Expr, axis, const, less
from lightsched.rules.attention.problem import AttentionProblem
from lightsched.rules.common.atoms import as_element
from lightsched.rules.common.loads import Layout, Operand, OperandLoad, choose_load
from lightsched.target.atoms import TF32, MmaAtom


def in_memory(operand: Operand, head: Sequence[Expr]) -> tuple[Expr, Sequence[Expr]]:
    """Keys or values as the main loop reads them, and the axes of their head."""
    if operand.repack is None:
        return operand.source, head
    return fetch(operand.repack.stores[0].buffer, operand.repack.stores[0].offset), operand.repack.axes[-1:]


def key_stride(operand: Operand, key: Expr) -> int:
    """The elements from one key's line to the next, if that is a constant and cp.async brings them; or else 0."""
    loader, (value, _) = operand.load.loader, in_memory(operand, ())
    if not loader.is_async or loader.k_major or value.op != "fetch" or value.args[0].has_load:
        return 0
    stride = None if varies(value.args[1], key) else stride_of(value.args[0], key)
    return stride.value if stride is not None and stride.op == "const" and stride.value <= MAX_DIM else 0


def plan_operands(problem: AttentionProblem, is_reread: bool) -> Layout:
    """If many tiles of rows read the same keys, any work on those is done once, by a repack."""
    form, head = problem.form, problem.head
    v = _operand(problem, "values", problem.value, form.columns, head.column_pitch, problem.pv_atom, is_reread)
    key, axes = loaded_keys(problem)
    return _operand(problem, "keys", key, axes, head.key_pitch, problem.qk_atom, is_reread and head.loaded_key > 0), v


def loaded_keys(problem: AttentionProblem) -> tuple[Expr, Sequence[Expr]]:
    """The part of the keys that the values do not bring, and its axes. If there is none, K is never loaded."""
    head_dim, columns = problem.form.head_dim, problem.head.columns
    if not problem.head.values_are_keys:
        return problem.key, head_dim
    if not problem.head.loaded_key:
        return const(0, problem.qk_atom.b_type), (axis("rest of the head", 1),)
    rest = axis("rest of the head", volume(head_dim).value - columns)
    return at(problem.key, unflatten(rest + columns, head_dim)), (rest,)


def load_queries(problem: AttentionProblem, pitch: int) -> OperandLoad:
    """To its loader this is an operand whose sum is one k-tile."""
    form = problem.form
    padded, query = _padded(_element(problem.query, problem.qk_atom), form.head_dim, pitch)
    return choose_load(Matrix(query, form.batch, form.rows, (padded,)), _reading(problem.qk_atom), problem.target)


def _element(operand: Expr, atom: MmaAtom) -> Expr:
    return as_copy(lower(as_element(operand, atom.b_type)))


def _reading(atom: MmaAtom) -> MmaAtom:
    """Lines of float32 must run along K, whichever units multiply them."""
    return atom if atom.uses_tensor_cores else TF32


def _padded(value: Expr, head: Sequence[Expr], length: int) -> tuple[Expr, Expr]:
    """One axis for the head, and the value over it, with zeros past the head's own size."""
    padded = axis("along the head", length)
    return padded, masked(at(value, unflatten(padded, head)), NO_FACTS.remainder(less(padded, volume(head))))


def _operand(
    problem: AttentionProblem, name: str, value: Expr, head: Sequence[Expr], pitch: int, atom: MmaAtom, is_reread: bool
) -> Operand:
    value = _element(value, atom)
    direct = Operand(_load(problem, value, head, pitch, atom), value)
    if not is_reread or direct.load.is_ideal:
        return direct
    width = VECTOR_BYTES // atom.element_bytes
    padded, value = _padded(value, head, round_up(volume(head).value, width))
    axes = (*(each for each in problem.form.batch if varies(value, each)), problem.form.key, padded)
    buffer = Buffer(f"repacked {name} of {problem.name}", tuple(each.extent for each in axes), atom.b_type)
    store = Store(buffer, flatten(axes, buffer.shape), value)
    load = _load(problem, fetch(buffer, store.offset), (padded,), pitch, atom)
    if 2 * _instructions(load) > _instructions(direct.load):
        return direct
    return Operand(load, direct.source, Region(long_axes(axes), (store,)))


def _instructions(load: OperandLoad) -> float:
    return load.instructions / load.loader.width


def _load(problem: AttentionProblem, value: Expr, head: Sequence[Expr], pitch: int, atom: MmaAtom) -> OperandLoad:
    """To its loader this is an operand whose sum runs over the keys, as each KV tile brings new ones."""
    form = problem.form
    padded, value = _padded(value, head, pitch)
    matrix = Matrix(value, form.batch, (padded,), (form.key,))
    if atom.element_bytes == 2:
        return choose_load(matrix, atom, problem.target)
    load = choose_load(Matrix(value, form.batch, (form.key,), (padded,)), _reading(atom), problem.target)
    return attrs.evolve(load, loader=attrs.evolve(load.loader, matrix=matrix, k_major=False))
