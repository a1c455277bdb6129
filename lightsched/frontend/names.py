"""Distinct names for buffers, stages and axes."""

from __future__ import annotations

from collections.abc import Iterable


class Distinct(str):
    """A name that equals only itself, for a stand-in that must not be taken for another of the same name."""

    __slots__ = ()
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._last_suffix = dict.fromkeys(taken, 0)

    def claim(self, wanted: str) -> str:
        """`wanted`, or if that is taken, `wanted_1`, `wanted_2` and so on."""
        name = wanted
        while name in self._last_suffix:
            self._last_suffix[wanted] += 1
            name = f"{wanted}_{self._last_suffix[wanted]}"
        self._last_suffix[name] = 0
        return name
