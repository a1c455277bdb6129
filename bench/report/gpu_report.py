"""The GPU benchmark's results as tables and JSON."""

from __future__ import annotations

import collections
import json
import math
import statistics
from pathlib import Path
from typing import Any

import attrs

from bench.report.results import COMPILED, EAGER, OURS, PEERS, Copy, Job, Model, Result
from bench.report.tables import Table, figure
from bench.workloads.workload import Workload
from lightsched.tools.files import replacing

_NOISY = 0.05  # a spread from which a time is marked
_FORMAT = 1  # of the JSON


@attrs.frozen
class Report:
    machine: dict[str, Any]
    results: dict[Job, Result]

    @property
    def cases(self) -> list[Workload | Model]:
        return list(dict.fromkeys(job.case for job in self.results if not isinstance(job.case, Copy)))

    @property
    def heading(self) -> str:
        return f"{self.machine['gpu']}, target {self.machine['target']}"

    @property
    def copy_bandwidth(self) -> float | None:
        """Bytes read and written per second."""
        return _bandwidth(self.result(Copy(), EAGER))

    def result(self, case: Workload | Model | Copy, contender: str, choice: int = 0) -> Result:
        return self.results.get(Job(case, contender, choice), Result("none"))

    def ratio(self, case: Workload | Model, contender: str, choice: int = 0) -> float | None:
        """A contender's time over ours: above 1, we are the faster."""
        ours, theirs = self.result(case, OURS).microseconds, self.result(case, contender, choice).microseconds
        return theirs / ours if ours and theirs else None

    def share_of_copy(self, case: Workload | Model) -> float | None:
        """For a memory-bound workload whose data did come from memory, our bandwidth over a copy's."""
        ours = self.result(case, OURS)
        if not isinstance(case, Workload) or case.operations or not ours.beyond_l2 or not self.copy_bandwidth:
            return None
        return (_bandwidth(ours) or 0) / self.copy_bandwidth

    def tables(self) -> list[Table]:
        return [self._times(), *filter(lambda table: table.rows, [self._decoding(), self._candidates()])]

    def write(self, path: Path) -> None:
        records = [
            {"case": job.case.name, "contender": job.contender, "choice": job.choice, **attrs.asdict(result)}
            | {
                "time_over_ours": None
                if isinstance(job.case, Copy)
                else self.ratio(job.case, job.contender, job.choice)
            }
            for job, result in self.results.items()
            if result.status != "none"
        ]
        data = {"format": _FORMAT, **self.machine, "copy_bytes_per_second": self.copy_bandwidth, "results": records}
        with replacing(path) as file:
            file.write(json.dumps(data, indent=1, allow_nan=False).encode() + b"\n")

    def _times(self) -> Table:
        rows: list[list[object]] = []
        for case in self.cases:
            ours, share = self.result(case, OURS), self.share_of_copy(case)
            operations = case.operations if isinstance(case, Workload) else 0
            rate = operations / ours.microseconds / 1e6 if operations and ours.microseconds else None
            peers = [self._peer_cell(case, peer) for peer in PEERS]
            times = _time_cell(ours), figure(ours.modelled_microseconds, " µs")
            rows.append([f"`{case.name}`", *times, figure(rate), share and f"{share:.0%}", *peers])
        means = [list(filter(None, (self.ratio(case, peer) for case in self.cases))) for peer in PEERS]
        means_row = [figure(statistics.geometric_mean(ratios), "x") if ratios else None for ratios in means]
        rows.append(["geometric mean", None, None, None, None, *means_row])
        header = ["Function", "lightsched", "Modelled", "Tera-op/s", "Of copy bandwidth", *PEERS]
        failed = any(job.contender == OURS and r.status in ("wrong", "failed") for job, r in self.results.items())
        return Table("gpu", self.heading, header, rows, self._notes(), failed).without_empty_columns()

    def _decoding(self) -> Table:
        rows: list[list[object]] = []
        for case in self.cases:
            if isinstance(case, Model) and case.kind == "decoder" and not case.trains:
                times = (self.result(case, contender).microseconds for contender in (OURS, EAGER, COMPILED))
                rows.append(
                    [f"`{case.name}`", *(time and f"{1e6 * case.input_shape[0] / time:,.0f}" for time in times)]
                )
        note = "Each step is replayed as a CUDA graph, so no contender pays for Python or for sampling."
        return Table(
            "gpu-decoding", f"Tokens a second on {self.heading}", ["Model", OURS, EAGER, COMPILED], rows, [note]
        )

    def _peer_cell(self, case: Workload | Model, peer: str) -> str | None:
        time, ratio = _time_cell(self.result(case, peer)), self.ratio(case, peer)
        return f"{ratio:.2f}x ({time})" if ratio else time

    def _notes(self) -> list[str]:
        versions = ", ".join(f"{name} {version}" for name, version in self.machine["versions"].items())
        copy = f" A copy moves {self.copy_bandwidth / 1e9:,.0f} GB/s." if self.copy_bandwidth else ""
        notes = [
            f"{self.heading}; {versions}.{copy} A ratio is the peer's time over ours, so above 1 lightsched is "
            f"faster. ~ marks a median whose interquartile range is over {_NOISY:.0%} of it."
        ]
        remarks: dict[str, list[str]] = collections.defaultdict(list)
        for job, result in self.results.items():
            if result.status not in ("ok", "none"):
                remarks[
                    f"{'a later candidate' if job.choice else job.contender} {result.status} ({result.note})"
                ].append(job.case.name)
            elif result.status == "ok" and isinstance(job.case, Model):
                remarks[f"With {result.note}"].append(job.case.name)
            elif result.status == "ok" and not result.beyond_l2:
                remarks["So small that even the rotated buffers fit in the L2"].append(job.case.name)
        lines = [
            f"- {what}: {', '.join(f'`{name}`' for name in dict.fromkeys(names))}" for what, names in remarks.items()
        ]
        return notes + ["\n".join(lines)] * bool(lines)

    def _candidates(self) -> Table:
        rows: list[list[object]] = []
        regrets: list[float] = []
        candidates: dict[Any, dict[int, Result]] = collections.defaultdict(dict)
        for job, result in self.results.items():
            if job.contender == OURS and result.status != "none":
                candidates[job.case][job.choice] = result
        for case, tried in candidates.items():
            if len(tried) > 1:
                ratios = {choice: self.ratio(case, OURS, choice) for choice in tried}
                best = min(tried, key=lambda choice: tried[choice].microseconds or math.inf)
                regrets += filter(None, [ratios[best]])
                rows += [
                    [f"`{case.name}`", choice, _time_cell(result), figure(ratios[choice], "x"), result.note]
                    for choice, result in tried.items()
                    if choice in (0, best) or result.status in ("wrong", "failed")
                ]
        header = ["Function", "Rank", "Time", "Over the chosen tile's", "Choices"]
        notes = []
        if regrets:
            notes.append(
                f"The chosen tile (rank 0) has {statistics.geometric_mean(regrets):.0%} of the best one's speed in "
                f"the geometric mean, and {min(regrets):.0%} at worst. The rows are the chosen tile, the best, and "
                "any that went wrong."
            )
        return Table("gpu-candidates", f"The cost model's candidates on {self.heading}", header, rows, notes)


def _bandwidth(result: Result) -> float | None:
    return 1e6 * result.bytes / result.microseconds if result.bytes and result.microseconds else None


def _time_cell(result: Result) -> str | None:
    if result.status != "ok":
        return None if result.status == "none" else result.status
    return f"{'~' if (result.spread or 0) > _NOISY else ''}{figure(result.microseconds, ' µs')}"
