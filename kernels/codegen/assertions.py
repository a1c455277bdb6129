"""Assertions on the device. They run at the start of a kernel that has other work, outside all of its loops."""

from __future__ import annotations

import re
from collections.abc import Sequence

import attrs

from lightsched.ir.expr import Expr
from lightsched.kernels.codegen.problem import Prologue
from lightsched.kernels.codegen.syntax import PREFIX, value_type
from lightsched.plan import Launch

_LONGEST_MESSAGE = 400
_NOT_PLAIN = re.compile(rb"[^A-Za-z0-9 ,.:_-]")


@attrs.frozen
class Assertion:
    """`holds`, which is lowered, must be true for each value of `item`."""

    item: Expr
    holds: Expr
    message: str = attrs.field(eq=False)


def with_assertions(launch: Launch, assertions: Sequence[Assertion]) -> Launch:
    """All the threads of the grid share each assertion's items."""
    prologue = Prologue(launch, "check", [each.holds for each in assertions])
    body = prologue.body
    for each in assertions:
        count = body.let(each.item.extent)
        body.line("#pragma unroll 1")
        with body.scope(f"for (i64 at = first; at < {count}; at += threads)"):
            body.line(f"const {value_type(each.item)} item = at;")
            body.names[each.item] = "item"
            body.declare([each.holds])
            failure = f'__assertfail({_string(each.message)}, "lightsched", 0, "check", 1);'
            body.line(f"if (!{body.text(each.holds).within(PREFIX)}) {failure}")
    notes = (f"asserts: {each.message[:80]!a}" for each in assertions)
    return attrs.evolve(prologue.launch(), notes=(*launch.notes, *dict.fromkeys(notes)))


def _string(message: str) -> str:
    """A C literal. The text may be a user's, so all but the plainest characters go as numbers."""
    text = message[:_LONGEST_MESSAGE].replace("\0", " ").encode(errors="replace")
    return '"' + _NOT_PLAIN.sub(lambda found: b"\\%03o" % found[0][0], text).decode() + '"'
