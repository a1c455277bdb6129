"""What any launch costs: a floor, and the rates that kernels are known to reach. Nothing here is timed by us.

The floor and the share of the bandwidth come from NVIDIA's timings of cuBLAS on an A100 and an H100, in the package
aiconfigurator-core 0.12. The shortest launch there takes 2.45 us, and the best rates from cold memory are 1,771 of
2,039 GB/s and 2,921 of 3,350.
"""

from __future__ import annotations

from lightsched.target.target import Target

LAUNCH_SECONDS = 2e-6  # between dependent kernels; one wait for memory makes up the rest of the shortest launch
MEMORY_LATENCY = 700  # cycles
SM_BYTES_PER_CYCLE = 40  # what one SM's threads can draw from L2, however idle the others are
_REACHABLE_SHARE = 0.87  # of the memory's nominal bandwidth
IMPERFECT_OVERLAP = 0.15  # of the work on the less busy units that is not hidden


def memory_seconds(target: Target, byte_count: float) -> float:
    """The least time in which this many bytes cross the memory bus."""
    return byte_count / (_REACHABLE_SHARE * target.memory_bandwidth)


def overlapped(*costs: float) -> float:
    """The time for work that different units do at once."""
    longest = max(costs)
    return longest + IMPERFECT_OVERLAP * (sum(costs) - longest)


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
    sms = target.sms if blocks is None else max(min(blocks, target.sms), 1)
    through_l2 = (byte_count + cached_bytes) / min(target.l2_bandwidth, sms * SM_BYTES_PER_CYCLE * target.clock_hz)
    moving = max(memory_seconds(target, byte_count), through_l2)
    computing = operations / (target.peak_flops(math) * sms / target.sms)
    return LAUNCH_SECONDS + MEMORY_LATENCY / target.clock_hz + overlapped(moving, computing)
