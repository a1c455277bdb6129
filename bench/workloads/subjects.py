"""What the sections that need no GPU work on: the workloads, or a folder of TVMScript files."""

from __future__ import annotations

from pathlib import Path

import attrs

import lightsched as ls
from bench.workloads.tvmscript import as_tvmscript
from bench.workloads.workload import Workload


@attrs.frozen
class Subject:
    name: str
    script: str  # empty for a kind of workload that DLight has no rule or no type for
    workload: Workload | None = None

    @staticmethod
    def of(workload: Workload) -> Subject:
        try:
            return Subject(workload.name, as_tvmscript(workload.module().function()), workload)
        except NotImplementedError:
            return Subject(workload.name, "", workload)

    def module(self) -> ls.Module:
        return self.workload.module() if self.workload else ls.parse(self.script)


def in_folder(folder: Path) -> list[Subject]:
    paths = sorted(folder.glob("*.py"))
    if not paths:
        raise ls.Error(f"{folder} is not a folder with TVMScript files (*.py) in it")
    return [Subject(path.stem, path.read_text("utf-8-sig", errors="replace")) for path in paths]
