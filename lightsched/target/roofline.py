"""What any launch costs: a floor, and the rates that kernels are known to reach."""

from __future__ import annotations

from lightsched.target.atoms import peak_flops
from lightsched.target.target import Target


def memory_seconds(target: Target, byte_count: float) -> float:
    """The least time in which this many bytes cross the memory bus."""
    return byte_count / (target.costs.memory_share * target.memory_bandwidth)


def sm_bytes_per_cycle(target: Target, blocks: int) -> float:
    """What the threads of one SM draw from L2 while so many blocks run."""
    return min(target.l2_bandwidth / target.clock_hz / min(blocks, target.sms), target.costs.sm_bytes_per_cycle)


def launch_seconds(
    target: Target,
    byte_count: float,
    *,
    cached_bytes: float = 0,
    operations: float = 0,
    math: str = "fma",
    blocks: int | None = None,
) -> float:
    """A launch that moves `byte_count` to or from memory, and `cached_bytes` more that stay in L2.

    With fewer `blocks` than SMs, it has only their share of the arithmetic, and what they can draw.
    """
    costs, sms = target.costs, target.sms if blocks is None else max(min(blocks, target.sms), 1)
    through_l2 = (byte_count + cached_bytes) / min(
        target.l2_bandwidth, sms * costs.sm_bytes_per_cycle * target.clock_hz
    )
    moving = max(memory_seconds(target, byte_count), through_l2)
    computing = operations / (peak_flops(target, math) * sms / target.sms)
    return costs.launch_seconds + costs.memory_latency / target.clock_hz + costs.overlapped(moving, computing)
