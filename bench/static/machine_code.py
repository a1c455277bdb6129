"""What the kernels look like with no GPU: their machine code, and counts from simulated blocks. None is a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import lightsched as ls
from bench.peers import triton_peer
from bench.peers.dlight import DLight, PeerError, compile_with_headers
from bench.report.tables import Table, figure, one_line, progress
from bench.static import sass
from bench.workloads.subjects import Subject
from lightsched.analysis.index.estimates import estimate
from lightsched.describe import program_of
from lightsched.runtime.compiler import compile_kernels
from lightsched.target.gpus import as_target
from lightsched.tools.inputs import choose_dims, random_inputs
from lightsched.tools.profile import profile


def main_launch(schedule: ls.Schedule) -> int:
    """The position in `report()` of the launch that does the most arithmetic, or else has the most threads."""
    launches = [each.launch for function in schedule.functions for each in function.launches if each.runs_at({})]
    work = [
        (0 if each.operations is None else estimate(each.operations), estimate(each.blocks) * each.threads)
        for each in launches
    ]
    return work.index(max(work))


def code_table(subjects: Sequence[Subject], target: str, dlight: DLight | None) -> Table:
    sass.find_nvdisasm()
    arch = as_target(target).arch
    header = ["Function", "Launches", "Blocks x threads", "Instructions", "Per mma", "Loads", "Stores", "Spills"]
    # One wgmma or tcgen05 does the work of dozens of mma.sync, so there the count per instruction compares nothing.
    with_peers = not as_target(target).has("tma")
    dlight, with_triton = dlight if with_peers else None, with_peers and triton_peer.is_installed()
    header += ["DLight per mma", "DLight loads"] * bool(dlight) + ["Triton per mma"] * with_triton

    def cells(subject: Subject) -> list[object]:
        row = _our_cells(ls.apply_default_schedule(subject.module(), target))
        row += _dlight_cells(dlight, subject, arch) if dlight else []
        return row + (_triton_cells(subject, arch) if with_triton else [])

    return _table(f"code-{arch}", f"Machine code for {arch}", header, subjects, cells)


def _our_cells(schedule: ls.Schedule) -> list[object]:
    program, report = program_of(schedule), schedule.report()
    compiled = compile_kernels(program.kernels, program.arch)
    kernels = {name: sass.kernels_in(binary.cubin)[name] for name, binary in compiled.items()}
    launch = report[main_launch(schedule)]
    kernel = kernels[launch["name"]]
    return [
        len(report),
        f"{math.prod(launch['grid'])} x {math.prod(launch['block'])}",
        " ".join(kernel.units) or None,
        figure(kernel.instructions_per_mma),
        _bits(kernel.load_bits),
        _bits(kernel.store_bits),
        "YES" if any(each.spills for each in kernels.values()) else "no",
    ]


def _dlight_cells(dlight: DLight, subject: Subject, arch: str) -> list[object]:
    if not subject.script:
        return [None, None]
    try:
        kernels = sass.kernels_in(compile_with_headers(dlight.text(subject, arch).source, arch).cubin).values()
    except PeerError as error:
        progress(f"DLight on {subject.name}: {error}")
        return ["fails", None]
    kernel = max(kernels, key=lambda each: (each.has_tensor_cores, len(each.code.opcodes)))
    return [figure(kernel.instructions_per_mma), _bits(kernel.load_bits)]


def _triton_cells(subject: Subject, arch: str) -> list[object]:
    try:
        binaries = triton_peer.binaries(subject.workload, arch)
    except PeerError as error:
        progress(f"Triton on {subject.name}: {error}")
        return ["fails"]
    kernels = [kernel for binary in binaries for kernel in sass.kernels_in(binary.cubin).values()]
    return [figure(min(filter(None, (kernel.instructions_per_mma for kernel in kernels)), default=None))]


def _bits(widths: Sequence[int]) -> str | None:
    return ", ".join(map(str, widths)) or None


def profile_table(subjects: Sequence[Subject], target: str) -> Table:
    arch = as_target(target).arch
    header = ["Function", "Registers", "Occupancy", "Waves", "Bank conflicts, main loop", "Elsewhere"]
    header += ["Sector efficiency", "MMAs over those needed"]

    def cells(subject: Subject) -> list[object]:
        module = subject.module()
        schedule, function = ls.apply_default_schedule(module, target), module.function()
        launches = profile(schedule, random_inputs(function, choose_dims(function, None)))
        main = launches[main_launch(schedule)]
        return [
            main["registers"],
            f"{main['occupancy']:.0%}",
            figure(main["waves"]),
            main["main_loop_bank_conflicts"],
            main["bank_conflicts"] - main["main_loop_bank_conflicts"],
            f"{main['sector_efficiency']:.0%}",
            figure(main["mma_executed_over_needed"]),
        ]

    return _table(f"profile-{arch}", f"Simulated blocks for {arch}", header, subjects, cells)


def _table(
    key: str, title: str, header: list[str], subjects: Sequence[Subject], cells: Callable[[Subject], list[object]]
) -> Table:
    rows: list[list[object]] = []
    failures = []
    for subject in subjects:
        progress(f"{key}: {subject.name}")
        try:
            rows.append([f"`{subject.name}`", *cells(subject)])
        except Exception as error:
            rows.append([f"`{subject.name}`", "fails"])
            failures.append(f"lightsched fails on `{subject.name}`: {one_line(error)}")
    return Table(key, title, header, rows, failures, failed=bool(failures)).without_empty_columns()
