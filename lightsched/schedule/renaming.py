"""Tells work that differs only in the names of its buffers and stages, and carries a result from one to another.

Work is any nest of records, collections and partial calls. In a template each name is a numbered mark. So whatever a
rule derives from a name, be it a scratch buffer or a note, shows exactly where the next layer's name belongs.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from enum import Enum
from functools import cache, partial
from types import FunctionType, MethodType, NoneType
from typing import Any

import attrs

from lightsched.analysis.group import Group
from lightsched.analysis.index.simplify import simplify
from lightsched.errors import Location
from lightsched.ir.expr import Buffer, Expr, node
from lightsched.ir.function import Stage
from lightsched.ir.traverse import postorder
from lightsched.plan import Launch

_MARK = re.compile("\N{LEFT ANGLE BRACKET}([0-9]+)\N{RIGHT ANGLE BRACKET}")
_PLAIN = frozenset({NoneType, bool, int, float, str, range, type})
_NOT_RENAMED = {Launch: ("code", "model", "footprint"), Stage: ("location",)}  # no name in these is ever shown or used


class Opaque(Exception):
    """Something may hold a name where it cannot be reached, as a closure does."""


class Outline:
    """`key` is equal for two pieces of work if a renaming makes one of the other, and constants of its constants."""

    def __init__(self, work: Any, constants: Collection[Buffer]) -> None:
        self.work, self._constants = work, constants
        self.names: dict[str, int] = {}
        self.numbers: dict[Buffer | Stage | Group | Expr, int] = {}  # of what can be shared
        self._lines: list[Hashable] = []
        self.key = self._of(work), tuple(self._lines)

    def _of(self, thing: Any) -> Any:
        if type(thing) is Expr:
            if not thing.has_load:
                return thing
            for expr in postorder([thing], lambda expr: expr.has_load and expr not in self.numbers):
                if expr.has_load and expr not in self.numbers:
                    arguments = (self.numbers.get(each, each) for each in expr.args)
                    self._number(expr, (expr.op, expr.dtype, self._of(expr.value), *arguments))
            return self.numbers[thing]
        if isinstance(thing, Buffer | Stage | Group):
            if thing not in self.numbers:
                parts = _parts(thing)
                if not isinstance(thing, Group):
                    parts[0] = self.names.setdefault(thing.name, len(self.names))
                self._number(thing, (type(thing), thing in self._constants, *map(self._of, parts)))
            return self.numbers[thing]
        if _is_plain(thing):
            return type(thing), repr(thing) if isinstance(thing, float) else thing
        return type(thing), *map(self._of, _parts(thing))

    def _number(self, thing: Buffer | Stage | Group | Expr, line: tuple[Any, ...]) -> None:
        self.numbers[thing] = len(self._lines)
        self._lines.append(line)


class Template:
    """`work` is the outline's with marks for names, and `constants` are those among its buffers."""

    def __init__(self, outline: Outline, constants: frozenset[Buffer]) -> None:
        marks = {name: f"\N{LEFT ANGLE BRACKET}{n}\N{RIGHT ANGLE BRACKET}" for name, n in outline.names.items()}
        marking = _Renaming(marks.__getitem__, str, {}, set())
        self.work = marking.of(outline.work)
        self.constants = frozenset(marking.of(each) for each in outline.numbers if each in constants)
        self._own = [None if isinstance(each, Expr) else marking.of(each) for each in outline.numbers]
        self._real_constants = constants
        self._nameless: set[int] = set()

    def filled(self, result: Any, outline: Outline) -> Any:
        """What came of `work`, as it would have come of an outline with the same key. `result` must stay alive."""
        names = list(outline.names)
        known: dict[int, Any] = {id(own): real for own, real in zip(self._own, outline.numbers, strict=True) if own}
        known[id(self.constants)] = self._real_constants
        fill = partial(_MARK.sub, lambda mark: names[int(mark[1])])
        return _Renaming(fill, fill, known, self._nameless).of(result)


@attrs.frozen
class _Renaming:
    name: Callable[[str], str]
    text: Callable[[str], str]
    done: dict[int, Any]  # by identity, which keeps what is shared shared
    nameless: set[int]

    def of(self, thing: Any) -> Any:
        if type(thing) is Expr:
            return self._expression(thing) if thing.has_load else thing
        if type(thing) is str:
            return thing if (text := self.text(thing)) == thing else text
        if id(thing) in self.done:
            return self.done[id(thing)]
        if id(thing) in self.nameless or _is_plain(thing):
            return thing
        old = _parts(thing)
        new = [self.name(old[0]), *map(self.of, old[1:])] if isinstance(thing, Buffer | Stage) else [*map(self.of, old)]
        if all(a is b for a, b in zip(old, new, strict=True)):
            self.nameless.add(id(thing))
            return thing
        return self.done.setdefault(id(thing), _with_parts(thing, new))

    def _expression(self, root: Expr) -> Expr:
        for expr in postorder([root], lambda expr: expr.has_load and id(expr) not in self.done):
            if expr.has_load and id(expr) not in self.done:
                arguments = tuple(self.done.get(id(each), each) for each in expr.args)
                self.done[id(expr)] = node(expr.op, expr.dtype, arguments, self.of(expr.value))
        renamed: Expr = self.done[id(root)]
        return simplify(renamed) if simplify(root) is root else renamed  # names order the terms of a sum


def _is_plain(thing: Any) -> bool:
    is_function = isinstance(thing, FunctionType) and "<" not in thing.__qualname__  # defined at import
    return type(thing) in _PLAIN or is_function or isinstance(thing, Enum | Location)


@cache
def _fields(kind: type) -> Sequence[Any]:
    if not attrs.has(kind):
        raise Opaque(kind.__name__)
    return [each for each in attrs.fields(kind) if each.init and each.name not in _NOT_RENAMED.get(kind, ())]


def _parts(thing: Any) -> list[Any]:
    """Only objects that `thing` keeps alive, so that their identities last."""
    if isinstance(thing, tuple | list | set | frozenset):
        return list(thing)
    if type(thing) is dict:
        return [*thing, *thing.values()]
    if isinstance(thing, partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, MethodType):
        return [thing.__func__, thing.__self__]
    return [getattr(thing, each.name) for each in _fields(type(thing))]  # type: ignore[arg-type]


def _with_parts(thing: Any, parts: Sequence[Any]) -> Any:
    if isinstance(thing, tuple | list | set | frozenset):
        make: Callable[[Iterable[Any]], Any] = getattr(thing, "_make", type(thing))
        return make(parts)
    if type(thing) is dict:
        return dict(zip(parts[: len(thing)], parts[len(thing) :], strict=True))
    if isinstance(thing, partial):
        return partial(parts[0], *parts[1], **parts[2])
    if isinstance(thing, MethodType):
        return MethodType(*parts)
    fields = _fields(type(thing))  # type: ignore[arg-type]
    return attrs.evolve(thing, **{each.alias: part for each, part in zip(fields, parts, strict=True)})
