"""Checking one contender on one case, and then timing it."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor

from bench.gpu.device import Device
from bench.report.results import Result

_L2_MULTIPLE = 3  # by the time that a set of buffers is used again, this much has passed through the cache
_WORST_ELEMENT = 10  # times the tolerance: a few wrong elements barely move a norm


@attrs.frozen
class Effort:
    most_sets: int = 256
    least_calls: int = 16  # in one graph
    seconds: float = 0.2  # of samples, within the counts below
    least_samples: int = 9
    most_samples: int = 99


@attrs.frozen
class Entry:
    """One way to compute a case. `bind` takes a set of inputs, and gives a call with no arguments."""

    bind: Callable[[Sequence[Tensor]], Callable[[], Tensor]]
    expected: Tensor
    tolerance: float
    note: str = ""
    modelled_microseconds: float | None = None


def poison(tensor: Tensor) -> Tensor:
    return tensor.fill_(math.nan if tensor.is_floating_point() else torch.iinfo(tensor.dtype).min)


def check(got: Tensor, expected: Tensor, tolerance: float) -> tuple[float, bool]:
    """The error relative to the norm of what is expected, and whether it passes. NaN never does."""
    if got.shape != expected.shape:
        return math.inf, False
    want = expected.double()
    difference, size = (got.double() - want).abs(), want.square().mean().sqrt()
    error = float(difference.square().mean().sqrt() / size) if difference.any() else 0.0
    every_element = bool((difference <= _WORST_ELEMENT * tolerance * (want.abs() + size)).all())
    return error, error <= tolerance and every_element


def measure(device: Device, entry: Entry, inputs: Sequence[Tensor], effort: Effort) -> Result:
    start = time.perf_counter()
    first = entry.bind(inputs)()
    error, is_right = check(first, entry.expected, entry.tolerance)
    build_seconds = time.perf_counter() - start
    if not is_right:
        return _wrong(error, entry, "the result")

    nbytes = sum(tensor.nbytes for tensor in (*inputs, first))
    sets = max(2, min(math.ceil(_L2_MULTIPLE * device.l2_bytes / nbytes), effort.most_sets))
    calls = [entry.bind([tensor.clone() for tensor in inputs]) for _ in range(sets)]
    rounds = math.ceil(effort.least_calls / sets)
    outputs: dict[int, Tensor] = {}  # held, so that the sets write to different memory

    def run() -> None:
        for _ in range(rounds):
            for position, call in enumerate(calls):
                outputs[position] = call()

    # A launch that escaped the capture would make for a very quick graph, so the graph has to prove itself.
    graph = device.capture(run)
    for output in outputs.values():
        poison(output)
    graph.replay()
    for output in (outputs[0], outputs[sets - 1]):
        replay_error, is_right = check(output, entry.expected, entry.tolerance)
        if not is_right:
            return _wrong(replay_error, entry, "the graph's result")

    samples = [1e6 * seconds / (rounds * sets) for seconds in _samples(lambda: device.seconds(graph), effort)]
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return Result(
        "ok",
        entry.note,
        error,
        microseconds=median,
        spread=(high - low) / median,
        rotated_sets=sets,
        beyond_l2=sets * nbytes >= _L2_MULTIPLE * device.l2_bytes,
        bytes=nbytes,
        build_seconds=build_seconds,
        modelled_microseconds=entry.modelled_microseconds,
    )


def _samples(sample: Callable[[], float], effort: Effort) -> list[float]:
    """The first third is dropped: clocks take a while to settle."""
    count = max(effort.least_samples, min(round(effort.seconds / sample()), effort.most_samples))
    return [sample() for _ in range(count)][count // 3 :]


def _wrong(error: float, entry: Entry, what: str) -> Result:
    note = f"{what} is wrong: its relative error is {error:.3g} and the tolerance {entry.tolerance:g}"
    note += ", but single elements are far off" if error <= entry.tolerance else ""
    return Result("wrong", f"{note} ({entry.note})" if entry.note else note, error if math.isfinite(error) else None)
