"""Results as Markdown tables, for the terminal and for docs/performance.md."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import attrs

from lightsched.errors import Error
from lightsched.tools.files import replacing

_BLOCK = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


@attrs.frozen
class Table:
    key: str  # the name of its place in a page
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]  # None is a cell with no figure, and a short row ends in such cells
    notes: Sequence[str] = ()
    failed: bool = False  # lightsched itself failed on something

    def without_empty_columns(self) -> Table:
        rows = [[*row, *[None] * (len(self.header) - len(row))] for row in self.rows]
        kept = [at for at in range(len(self.header)) if at == 0 or any(row[at] is not None for row in rows)]
        header, *rows = ([row[at] for at in kept] for row in (self.header, *rows))
        return attrs.evolve(self, header=list(map(str, header)), rows=rows)

    def markdown(self) -> str:
        cells = [[*map(_cell, row), *["-"] * (len(self.header) - len(row))] for row in (self.header, *self.rows)]
        widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        lines = ("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)
        return "\n\n".join(["\n".join(lines), *self.notes]) + "\n"


def _cell(value: object) -> str:
    return "-" if value is None else str(value).replace("|", "\\|")


def figure(value: float | None, unit: str = "") -> str | None:
    """Three significant digits, and never an exponent."""
    if value is None:
        return None
    digits = 0 if value >= 99.95 else 1 if value >= 9.995 else 2
    return f"{value:,.{digits}f}{unit}"


def one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def places_in(page: Path) -> set[str]:
    """The keys of the tables that a page has room for."""
    try:
        keys = {block[2] for block in _BLOCK.finditer(page.read_text("utf-8"))}
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot read {page}: {error}") from None
    if not keys:
        raise Error(f"{page} has no '<!-- table: KEY -->' line with an '<!-- end -->' after it")
    return keys


def update_page(page: Path, tables: Iterable[Table]) -> None:
    """Put each table in its place, and leave the rest of the page as it is."""
    fresh = {table.key: table.markdown() for table in tables}

    def replace(block: re.Match[str]) -> str:
        return f"{block[1]}\n{fresh[block[2]]}\n{block[3]}" if block[2] in fresh else block[0]

    text = _BLOCK.sub(replace, page.read_text("utf-8"))
    with replacing(page) as file:
        file.write(text.encode())
