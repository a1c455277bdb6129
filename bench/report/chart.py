"""The GPU benchmark's chart: one row for each function, and one mark for each peer."""

from __future__ import annotations

from pathlib import Path

from matplotlib import ticker
from matplotlib.figure import Figure

from bench.report.gpu_report import Report
from bench.report.results import OURS, PEERS
from lightsched.tools.files import replacing

# Shapes differ as well as colours, which are from Okabe and Ito's set for colour-blind readers.
_STYLES: tuple[tuple[str, str], ...] = (("#000000", "s"), ("#E69F00", "o"), ("#0072B2", "^"), ("#009E73", "D"))
_STYLES += (("#CC79A7", "v"), ("#56B4E9", "P"), ("#D55E00", "X"))


def write(report: Report, path: Path) -> None:
    with replacing(path) as file:
        draw(report).savefig(file, format="png", dpi=120)


def draw(report: Report) -> Figure:
    cases = report.cases
    figure = Figure(figsize=(11, 1.9 + 0.3 * len(cases)), layout="constrained")
    ratios, shares = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    figure.suptitle(f"lightsched on {report.heading}")

    for position, (peer, (colour, marker)) in enumerate(zip(PEERS, _STYLES, strict=True)):
        points = {row + 0.09 * (position - 3): report.ratio(case, peer) for row, case in enumerate(cases)}
        if found := {row: ratio for row, ratio in points.items() if ratio}:
            ratios.scatter(list(found.values()), list(found), s=28, color=colour, marker=marker, label=peer, zorder=3)
    for row, case in enumerate(cases):
        if (status := report.result(case, OURS).status) != "ok":
            ratios.text(1.03, row, f"lightsched: {status}", color="#D55E00", va="center")
        if row % 2 == 0:
            for axes in (ratios, shares):
                axes.axhspan(row - 0.5, row + 0.5, color="0.95", zorder=0)
    ratios.axvline(1, color="0.3", linewidth=1)
    ratios.set_xscale("log", base=2)
    shown = [ratio for case in cases for peer in PEERS if (ratio := report.ratio(case, peer))]
    ratios.set_xlim(min([0.5, *shown]) / 1.1, max([2, *shown]) * 1.1)
    ratios.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
    ratios.set_xlabel("the peer's time over ours: to the right of 1x, lightsched is faster")
    ratios.set_yticks(range(len(cases)), [case.name for case in cases])
    ratios.set_ylim(len(cases) - 0.5, -0.5)
    ratios.grid(axis="x", color="0.85")
    if shown:
        figure.legend(loc="outside lower center", ncols=len(PEERS), frameon=False)

    bars = {row: share for row, case in enumerate(cases) if (share := report.share_of_copy(case))}
    shares.bar_label(
        shares.barh(list(bars), list(bars.values()), 0.6, color="#56B4E9"), fmt="{:.0%}", label_type="center"
    )
    shares.axvline(1, color="0.3", linewidth=1)
    shares.set_xlim(0, 1.1 * max([1, *bars.values()]))
    shares.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    shares.set_xlabel("memory-bound: share of\ncopy bandwidth")
    return figure
