"""Results on disk, a line of JSON each, written as they come. A run that is killed loses one at most."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self, kind: str) -> dict[str, Any]:
        """The results of one kind, by their names."""
        results = {}
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with contextlib.suppress(ValueError, TypeError):  # cut short, so that work is done again
                its_kind, name, result = json.loads(line)
                if its_kind == kind:
                    results[name] = result
        return results

    def add(self, kind: str, name: str, result: Any) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps([kind, name, result]))  # never on the end of a line that was cut short
