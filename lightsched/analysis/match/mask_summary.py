"""A mask that no range of indices describes, as a summary of each row that a launch of its own works out.

Such are mask tensors, document ids and block masks. The summary looks at every key, or at every block of a block mask,
so it holds for any data. As in `masks.py`, only a finite mask assumes anything: dot products of ordinary size.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

import attrs

from lightsched.analysis.group import Group
from lightsched.analysis.index.addresses import lower
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import varies
from lightsched.analysis.index.work import is_long
from lightsched.analysis.match.masks import (
    VERY_LOW,
    KeyRange,
    Literal,
    Mask,
    all_hold,
    assuming,
    key_range,
    needed,
    outweighs,
    summands,
)
from lightsched.ir.dtypes import BOOL, INDEX
from lightsched.ir.expr import (
    FALSE,
    Buffer,
    Expr,
    Table,
    all_of,
    at_most,
    axis,
    binary,
    cast,
    ceil_div,
    const,
    less,
    load,
    select,
    slot,
    symbols_of,
    unary,
)
from lightsched.ir.function import Combiner, Reduction, Stage
from lightsched.ir.traverse import loads_in, postorder, replace

SPANS = 64  # into which a row's keys are divided, with one bit for each
_SPAN_STEP = 128  # keys; every KV tile divides it
_SMALLEST_BLOCK = 16  # keys of a block mask


@attrs.frozen
class _Terms:
    """What a summary says of each key. One that is not `possible` has a score of -inf."""

    possible: Expr
    is_faint: Expr  # it has no weight in a row that has a plain key
    is_plain: Expr  # the mask does nothing to its score, which then is `score`
    score: Expr
    is_open: Expr  # the rows for which even a plain key needs the edge score


def span_keys(keys: Expr) -> Expr:
    return simplify(binary("max", ceil_div(keys, SPANS * _SPAN_STEP), 1) * _SPAN_STEP)


def summarised(mask: Mask, key: Expr, name: str, is_mask: Callable[[Expr], bool]) -> Mask:
    """The mask narrowed by a summary, if it has use for one. `is_mask` says which added tensors to take for masks."""
    if (terms := _find_terms(mask, key, is_mask)) is None:
        return mask
    tests = [terms.possible, terms.is_faint, terms.is_plain]
    if not any(varies(test, key) for test in tests):
        return mask
    axes, indices = [], []
    for each in [*_row_axes(tests, key), key]:
        coarse, index = _coarsened(tests, each)
        tests = [replace(test, {index: coarse}) for test in tests]
        axes.append(coarse)
        indices.append(index)
    summary = _summary(name, tuple(axes[:-1]), axes[-1], _block_of(indices[-1], key), key.extent, *tests)
    first, end, spans, is_open = (lower(load(buffer, indices[:-1])) for buffer in summary.outputs)
    first, end = (
        binary("max", mask.visible.first, cast(first, INDEX)),
        binary("min", mask.visible.end, cast(end, INDEX)),
    )
    visible = KeyRange(simplify(first), simplify(end))
    return Mask(visible, terms.score, mask.edge_score, binary("or", terms.is_open, is_open), spans, summary)


def any_key(conditions: Sequence[Literal], key: Expr, name: str) -> tuple[Expr, Group | None]:
    """Whether some key meets all the conditions, and what must be computed first to tell."""
    keys, understood = key_range(conditions, key)
    if len(understood) == len(conditions):
        return simplify(less(keys.first, keys.end)), None
    test = all_hold(conditions)
    axes = _row_axes([test], key)
    counts = Buffer(f"rows that keep a weight of {name}", tuple(each.extent for each in axes), "int32")
    reduction = Reduction((key,), Combiner.simple(("max",), ["int32"]), (const(0, "int32"),))
    stage = Stage(counts.name, (counts,), axes, (cast(test, "int32"),), reduction)
    return binary("ne", lower(load(counts, axes)), 0), Group((stage,), (counts,))


def _row_axes(tests: Sequence[Expr], key: Expr) -> tuple[Expr, ...]:
    own = {symbol for test in tests for symbol in symbols_of(test) if symbol.op == "axis"}
    return tuple(sorted(own - {key}, key=lambda each: (each.value, each.digest)))


def _find_terms(mask: Mask, key: Expr, is_mask: Callable[[Expr], bool]) -> _Terms | None:
    def conditions(score: Expr, limit: float) -> list[Literal]:
        return [each for each in dict.fromkeys(needed(score, limit)) if not _reads_dot(each[0])]

    hard, edge = conditions(mask.edge_score, -math.inf), mask.edge_score
    left = [each for each in conditions(mask.score, VERY_LOW) if varies(each[0], key)]
    if blocks := [each for each in left if each in hard and _is_of_blocks(each[0], key)]:
        return _Terms(all_hold(blocks), FALSE, all_hold(blocks), assuming(mask.score, blocks), mask.is_open)
    added = [each for each in summands(edge, -math.inf) if _is_added_data(each, key)]
    added = added if len(added) == 1 and not _is_bias(added[0], key) and is_mask(added[0]) else []
    if not left and not added:
        return None

    def where_added(op: str, number: float) -> list[Literal]:
        return [(binary(op, each, const(number, each.dtype)), True) for each in added]

    def with_added(score: Expr, low: float, high: float) -> Expr:
        either = slot("either", BOOL)
        return replace(score, {x: select(either, const(low, x.dtype), const(high, x.dtype)) for x in added})

    possible = all_hold([*hard, *where_added("ne", -math.inf)])
    soft = [each for each in conditions(edge, VERY_LOW) if each not in hard]
    plain = assuming(with_added(edge, 0, 0), hard + soft)
    faint = [assuming(with_added(edge, -math.inf, 0), [(each, not truth)]) for each, truth in soft]
    faint += [with_added(edge, -math.inf, VERY_LOW)] if added else []
    if faint and outweighs(plain, faint):
        possible = all_of([possible, at_most(mask.visible.first, key), less(key, mask.visible.end)])
        is_low = reduce(lambda a, b: binary("or", a, b[0]), where_added("le", VERY_LOW), unary("not", all_hold(soft)))
        is_faint = all_of([possible, is_low, all_hold(where_added("le", 0))])
        return _Terms(possible, is_faint, all_of([possible, all_hold(soft + where_added("eq", 0))]), plain, FALSE)
    if not added and not any(each in hard for each in left):
        return None
    is_plain = all_of([possible, all_hold(where_added("eq", 0))])
    return _Terms(possible, FALSE, is_plain, assuming(with_added(mask.score, 0, 0), hard), mask.is_open)


def _reads_dot(expr: Expr) -> bool:
    return any(symbol.op == "slot" for symbol in symbols_of(expr))


def _is_added_data(term: Expr, key: Expr) -> bool:
    is_choice = term.op in ("if", "select")
    return not is_choice and not _reads_dot(term) and any(varies(read, key) for read in loads_in([term]))


def _is_bias(term: Expr, key: Expr) -> bool:
    """A mask is data as it lies, or a little arithmetic on it, and has no matrix for each head."""
    reads = [read for read in loads_in([term]) if varies(read, key)]
    has_heads = any(len(shape := read.value.shape) > 3 and shape[-3].value != 1 for read in reads)
    is_looked_up = any(isinstance(read.value, Table) or read.args[0].has_load for read in reads)
    return has_heads or is_looked_up or any(map(is_long, postorder([term])))


def _coarsened(tests: Sequence[Expr], along: Expr) -> tuple[Expr, Expr]:
    """A shorter axis and its value, if the tests see only one quotient of this one; or else the axis itself, twice."""

    def is_quotient(part: Expr) -> bool:
        return part.op == "floordiv" and part.args[0] is along and part.args[1].op == "const" and part.args[1].value > 0

    seen = [part for part in postorder(tests, lambda part: not is_quotient(part)) if part is along or is_quotient(part)]
    if len(seen) != 1 or seen[0] is along:
        return along, along
    return axis(f"block of {along.value}", simplify(ceil_div(along.extent, seen[0].args[1].value))), seen[0]


def _block_of(index: Expr, key: Expr) -> int:
    return 1 if index is key else index.args[1].value


def _is_of_blocks(condition: Expr, key: Expr) -> bool:
    return _block_of(_coarsened([condition], key)[1], key) >= _SMALLEST_BLOCK


def _summary(
    name: str, axes: tuple[Expr, ...], along: Expr, block: int, keys: Expr, possible: Expr, faint: Expr, plain: Expr
) -> Group:
    """For each row: its range of keys, the spans in which it sees any, and whether some key in range is not plain."""
    shape, counts = tuple(each.extent for each in axes), all_of([possible, unary("not", faint)])
    first, end = along * block, binary("min", (along + 1) * block, keys)
    low, high = (cast(each // span_keys(keys), "uint64") for each in (first, end - 1))
    bits = binary("shl", const(1, "uint64"), low)
    if _SPAN_STEP % block:
        bits = binary("shl", const(2, "uint64"), high) - bits
    none, length = const(0, "int32"), cast(keys, "int32")
    parts = {
        "first": ("min", length, select(counts, cast(first, "int32"), length)),
        "end": ("max", none, select(counts, cast(end, "int32"), none)),
        "spans": ("or", const(0, "uint64"), select(counts, bits, const(0, "uint64"))),
        "plain": ("add", none, select(plain, cast(end - first, "int32"), none)),
        **({} if faint is FALSE else {"faint": ("max", none, cast(faint, "int32"))}),
    }
    ops, initial, values = zip(*parts.values(), strict=True)
    sums = tuple(Buffer(f"{part} of the mask of {name}", shape, parts[part][1].dtype) for part in parts)
    reduction = Reduction((along,), Combiner.simple(ops, [each.dtype for each in sums]), initial)
    stages = [Stage(sums[0].name, sums, axes, values, reduction)]

    first, end, spans, plain, *any_faint = (load(each, axes) for each in sums)
    is_whole = all_of([binary("eq", plain, 0), binary("ne", any_faint[0], 0)]) if any_faint else FALSE
    for label, value in (
        ("first visible key", select(is_whole, none, first)),
        ("end of the visible keys", select(is_whole, length, end)),
        ("visible spans", select(is_whole, const(2**SPANS - 1, "uint64"), spans)),
        ("rows with gaps", binary("or", is_whole, binary("lt", plain, end - first))),
    ):
        buffer = Buffer(f"{label} of {name}", shape, value.dtype)
        stages.append(Stage(buffer.name, (buffer,), axes, (value,)))
    return Group(tuple(stages), tuple(stage.outputs[0] for stage in stages[1:]))
