"""What can be said of a schedule's speed with no GPU: ptxas's report, counts from sampled blocks, and a bound.

Nothing here is a timing.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from lightsched.analysis.index.vectors import SECTOR_BYTES
from lightsched.describe import program_of
from lightsched.integers import round_up
from lightsched.runtime import sizes
from lightsched.runtime.call import CallPlan, Step
from lightsched.runtime.program import Program
from lightsched.runtime.signature import bind_inputs
from lightsched.runtime.sim import SimulatedCall
from lightsched.schedule.result import Schedule
from lightsched.simulator import Counters, Figures
from lightsched.target import Target
from lightsched.target.atoms import peak_flops
from lightsched.tools import sampling

_SAMPLE_WORK = 6e7  # see `sampling` for the unit
_SAMPLE_BLOCKS = range(2, 65)

# Kinds of PTX instruction by the start of the opcode. The first match counts.
_KINDS = {
    "tensor core": ("mma", "wgmma.mma_async", "tcgen05.mma"),
    "tensor memory": ("tcgen05.ld", "tcgen05.st", "tcgen05.cp"),
    "synchronisation": (
        *("bar", "barrier", "mbarrier", "fence", "wgmma", "tcgen05", "cp.async.mbarrier"),
        *(f"cp.async.{step}" for step in ("commit_group", "wait_group", "wait_all")),
        *(f"cp.async.bulk.{step}" for step in ("commit_group", "wait_group")),
    ),
    "global memory": ("ld.global", "st.global", "cp.async"),
    "shared memory": ("ld.shared", "st.shared", "ldmatrix", "stmatrix"),
    "local memory": ("ld.local", "st.local"),
    "shuffle": ("shfl", "vote", "redux"),
    "control": ("bra", "brx", "ret", "exit", "call"),
    "move and convert": ("mov", "cvt", "cvta", "prmt", "ld.param", "st.param"),
}


def profile(
    schedule: Schedule,
    inputs: Mapping[str, Any],
    blocks: int | None = None,
    progress: Callable[[str], None] = lambda message: None,
) -> list[dict[str, Any]]:
    """One JSON-ready dict for each launch of a schedule of one function. `blocks` sets the size of each sample."""
    return profile_program(program_of(schedule), schedule.target, inputs, blocks, progress)


def profile_program(
    program: Program, target: Target, inputs: Mapping[str, Any], blocks: int | None, progress: Callable[[str], None]
) -> list[dict[str, Any]]:
    """The same from a description. Zeros stand in for its constants."""
    (routine,) = program.functions
    dims, inputs = bind_inputs(signature := routine.signature(), inputs)
    plan = CallPlan(routine, dims)
    progress("compiling")
    arrays, scalars = ([inputs[p.name] for p in part] for part in (signature.arrays, signature.scalars))
    call = SimulatedCall(program, plan, arrays, scalars)
    # A sample leaves most of its result unwritten, so later launches read zeros.
    for buffer in {b for step in plan.steps for b in step.launch.buffers if b not in step.launch.writes}:
        if plan.routine.buffers[buffer].role != "input":
            call.memory.write(call.addresses[buffer], np.zeros(plan.nbytes[buffer], np.uint8))

    records, positions = [], sampling.sorted_positions(plan)
    for number, step in enumerate(plan.steps, 1):
        progress(f"launch {number} of {len(plan.steps)}, {step.launch.kernel}")
        count = blocks or min(
            max(int(_SAMPLE_WORK / sampling.work_per_block(call, step)), _SAMPLE_BLOCKS.start), _SAMPLE_BLOCKS[-1]
        )
        counters = call.launch(step, blocks=sampling.spread(step.blocks, count, np.random.default_rng(0)), count=True)
        records.append(_record(call, step, counters, target))
        if not positions.isdisjoint(step.launch.writes):
            call.launch(step)
    return records


def _record(call: SimulatedCall, step: Step, counters: Counters, target: Target) -> dict[str, Any]:
    launch, total, plan = step.launch, counters.total, call.plan
    resources = call.compiled[step.launch.kernel].resources
    shared_bytes = launch.shared_bytes + resources.static_shared_bytes
    resident, limit = target.resident_blocks(launch.threads, resources.registers, shared_bytes)
    scale = step.blocks / counters.blocks

    operations = sizes.evaluate(launch.origin.operations, plan.dims)
    executed = sampling.tensor_operations(total) * scale
    # Each buffer crosses the memory bus once at best. A gather or a slice touches less than all of its input.
    written = sum(plan.nbytes[b] for b in step.launch.buffers if b in step.launch.writes)
    readable = sum(plan.nbytes[b] for b in step.launch.buffers) - written
    moved = written + min(readable, round(total.load_sectors * SECTOR_BYTES * scale))
    times = {"memory": moved / target.memory_bandwidth, "compute": operations / peak_flops(target, launch.origin.math)}
    bound = max(times, key=times.__getitem__)
    return {
        "function": plan.routine.name,
        "name": step.launch.kernel,
        "rule": launch.origin.rule,
        "blocks": step.blocks,
        "threads": launch.threads,
        "shared_bytes": shared_bytes,
        "registers": resources.registers,
        "spill_bytes": resources.spill_bytes,
        "stack_bytes": resources.stack_bytes,
        "blocks_per_sm": resident,
        "occupancy": resident * round_up(launch.threads, 32) / target.threads_per_sm,
        "occupancy_limit": limit,
        "waves": step.blocks / (target.sms * resident) if resident else None,
        "sampled_blocks": counters.blocks,
        "instruction_mix": _mix(total),
        "main_loop_instruction_mix": _mix(counters.main_loop),
        "bank_conflicts": total.bank_conflicts,
        "main_loop_bank_conflicts": counters.main_loop.bank_conflicts,
        "sector_efficiency": total.sector_efficiency,
        "mma_executed_over_needed": executed / operations if executed and operations else None,
        "operations": operations,
        "bytes": moved,
        "roofline_bound": bound,
        "roofline_microseconds": times[bound] * 1e6,
    }


def _mix(figures: Figures) -> dict[str, int]:
    mix: collections.Counter[str] = collections.Counter()
    for opcode, count in figures.instructions.items():
        dotted = opcode.replace("::", ".") + "."
        kinds = (kind for kind, starts in _KINDS.items() if dotted.startswith(tuple(f"{s}." for s in starts)))
        mix[next(kinds, "float" if re.search(r"\.b?f(16|32|64)", opcode) else "integer")] += count
    return dict(mix.most_common())


def as_text(records: Sequence[Mapping[str, Any]]) -> str:
    return "\n\n".join(map(_launch_as_text, records))


def _launch_as_text(record: Mapping[str, Any]) -> str:
    def shares(mix: Mapping[str, int]) -> str:
        total = sum(mix.values())
        return ", ".join(f"{count / total:.0%} {kind}" for kind, count in mix.items() if count >= total / 200)

    spills = f"{record['spill_bytes']} bytes of spills" if record["spill_bytes"] else "no spills"
    ratio, waves = record["mma_executed_over_needed"], record["waves"]
    rows = {
        "launch": f"{record['blocks']} blocks of {record['threads']} threads, {record['shared_bytes']} bytes shared",
        "registers": f"{record['registers']}, {spills}",
        "occupancy": f"{record['occupancy']:.0%}: {record['blocks_per_sm']} resident per SM, "
        f"limited by {record['occupancy_limit']}",
        "waves": waves and f"{waves:.2f}",
        "sample": f"{record['sampled_blocks']} of {record['blocks']} blocks, simulated",
        "PTX mix": shares(record["instruction_mix"]),
        "main loop": shares(record["main_loop_instruction_mix"]),
        "bank conflicts": f"{record['main_loop_bank_conflicts']} in the main loop, {record['bank_conflicts']} in all",
        "sector efficiency": f"{record['sector_efficiency']:.0%}",
        "MMAs": ratio and f"{ratio:.2f} times those needed",
        "roofline": f"at least {record['roofline_microseconds']:.3g} us, bound by {record['roofline_bound']} (a model)",
    }
    lines = (f"  {label:18} {text}" for label, text in rows.items() if text)
    return "\n".join([f"{record['name']} ({record['rule']})", *lines])
