"""Every assumption about time that is not on a GPU's datasheet. Nothing here is timed by us.

The floor and the share of the bandwidth come from NVIDIA's timings of cuBLAS on an A100 and an H100, in the package
aiconfigurator-core 0.12. The shortest launch there takes 2.45 us, and the best rates from cold memory are 1,771 of
2,039 GB/s and 2,921 of 3,350.
"""

from __future__ import annotations

import math

import attrs

from lightsched.errors import Error


@attrs.frozen(kw_only=True, cache_hash=True)
class CostParameters:
    """A target's `costs`, which a calibration replaces. Counts without a unit are cycles of an SM."""

    launch_seconds: float = 2e-6  # between dependent kernels; one wait for memory makes up the rest of the shortest
    memory_latency: float = 700
    loaded_latencies: float = 2  # a wait for memory that is busy, over one for memory that is idle
    memory_share: float = 0.87  # of the nominal bandwidth that kernels reach
    sm_bytes_per_cycle: float = 40  # what one SM's threads can draw from L2, however idle the others are
    shared_bytes_per_cycle: float = 128
    barrier: float = 40
    instruction_latency: float = 4  # before a thread can use its last result
    imperfect_overlap: float = 0.15  # of the work on the less busy units that is not hidden
    tie_seconds: float = 0.4e-6  # two loops' models cannot tell estimates this close apart
    untiled_terms_per_cycle: float = 16  # each takes two loads, of which L1 serves a warp's worth in a cycle
    hopper_mma_sync_share: float = 0.63  # of the peak that it is reported to reach; the rest takes wgmma
    blackwell_mma_sync_share: float = 0.25  # the same on a B200, by one public microbenchmark

    tma_bytes_per_cycle: float = 64  # what TMA can draw into one SM
    tma_l2_reuse: float = 1.5  # neighbouring SMs ask for the same boxes at the same time, and their requests merge
    fill_share: float = 0.75  # of the writes to the pipeline that delay wgmma's reads; a guess
    wgmma_start: float = 300  # barriers, tensor maps and registers
    cluster_start: float = 400
    wgmma_gap: float = 16  # between one group of wgmmas and the next
    tcgen05_start: float = 600  # the same as wgmma's, and tensor memory
    tcgen05_share: float = 0.88  # of the peak, which a B200 lacks the power to sustain; fitted to cuBLAS's times
    tcgen05_feed: float = 1.5  # a B200's loads by TMA, over the rates above and L2's; fitted likewise
    tcgen05_drain: float = 600  # two barriers, and 256 columns of sums on their way to registers; a guess
    tcgen05_hand_over: float = 150  # the exposed part of the scores' trip to the softmax and back; a guess
    exponentials_per_cycle: float = 16

    packed_wgmma_share: float = 0.85  # of its rate, with no producer warps and a wait for every k-block; a guess
    unpack_float16: float = 2.25  # instructions for a pair of integer codes
    unpack_bfloat16: float = 2.75
    unpack_fp8: float = 7  # for a pair of fp8 codes
    unpack_for_wgmma: float = 1.75  # more for wgmma's order of K

    def __attrs_post_init__(self) -> None:
        for name, value in attrs.asdict(self).items():
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
                raise Error(f"the cost parameter {name} must be a positive number, not {value!r}")

    def overlapped(self, *times: float) -> float:
        """The time for work that different units do at once."""
        longest = max(times)
        return longest + self.imperfect_overlap * (sum(times) - longest)
