"""The synchronisation objects of warp-specialised kernels. Each carries the clocks of those who arrive on it."""

from __future__ import annotations

from collections.abc import Callable

import attrs
import numpy as np

from lightsched.simulator.faults import Fault

NAMED_BARRIERS = 16
BAD_BARRIER = "a barrier needs, for the whole warp, a number below 16 and a multiple of 32"
TORN_WARP = "the threads of one warp wait at different barriers"
_COUNT_LIMIT = 2**20 - 1


@attrs.frozen
class Wait:
    """Why a group is parked. `finish` runs when it goes on."""

    is_over: Callable[[], bool]
    describe: Callable[[], str]
    finish: Callable[[], None] = lambda: None
    is_poll: bool = False  # a failed try_wait: it may also go on, with false, at any time


class Meeting:
    """One use of a named barrier or of the cluster barrier."""

    def __init__(self, name: str, clock: np.ndarray, expected_warps: int | None) -> None:
        self.name = name
        self.clock = clock
        self.expected_warps = expected_warps  # None: every warp that has not exited
        self.arrivals: list[int] = []
        self.is_over = False

    def arrive(self, agent: int, clock: np.ndarray) -> None:
        self.arrivals.append(agent)
        np.maximum(self.clock, clock, out=self.clock)

    def update(self, live_warps: set[int]) -> None:
        if self.expected_warps is None:
            self.is_over = live_warps.issubset(self.arrivals)
        else:
            self.is_over = len(self.arrivals) == self.expected_warps

    def describe(self) -> str:
        expected = "all" if self.expected_warps is None else 32 * self.expected_warps
        return f"{self.name}, where {32 * len(self.arrivals)} of {expected} threads have arrived"


class Mbarrier:
    """Its time as an agent is the number of phases completed, so a copy is stamped with the end of its phase."""

    def __init__(self, name: str, agent: int, count: int, initialiser: tuple[int, int], clock: np.ndarray) -> None:
        if not 1 <= count <= _COUNT_LIMIT:
            raise Fault("mbarrier", f"{name} is initialised with the count {count}")
        self.name = name
        self.agent = agent
        self.initialiser = initialiser  # the stamp of its mbarrier.init
        self._count = self._pending = count
        self._bytes = 0
        self._clock = clock
        self._completed: list[np.ndarray] = []  # the clock of each phase
        self._phases_seen = 0

    @property
    def phase(self) -> int:
        return len(self._completed)

    def expect(self, nbytes: int) -> None:
        """Adds to the tx-count. A copy that completes adds minus its size."""
        self._bytes += nbytes
        if abs(self._bytes) > _COUNT_LIMIT:
            raise Fault("mbarrier", f"the byte count of {self.name} leaves its range: {self._bytes}")
        self._advance()

    def arrive(self, count: int, clock: np.ndarray | None) -> None:
        if count > self._pending:
            raise Fault("mbarrier", f"{count} more arrival(s) on {self.describe()}")
        if self._phases_seen < self.phase:
            why = f"before any thread has waited for phase {self.phase - 1}"
            raise Fault("mbarrier", f"arrival in phase {self.phase} of {self.name} {why}")
        self._pending -= count
        if clock is not None:
            np.maximum(self._clock, clock, out=self._clock)
        self._advance()

    def _advance(self) -> None:
        if self._pending == 0 and self._bytes == 0:
            self._clock[self.agent] = self.phase + 1
            self._completed.append(self._clock.copy())
            self._pending = self._count

    def try_wait(self, parity: int, clock: np.ndarray) -> bool:
        """On success `clock` learns only the earliest phase that could have let this wait pass.

        A wrong parity therefore shows as a race even when the data happened to be there.
        """
        if self.phase % 2 == parity:
            return False
        self._phases_seen = self.phase
        known = int(clock[self.agent])
        earliest = known if known % 2 != parity else known + 1
        if earliest:
            np.maximum(clock, self._completed[earliest - 1], out=clock)
        return True

    def describe(self) -> str:
        pending = f"{self._pending} arrivals and {self._bytes} bytes pending"
        return f"{self.name}, which is in phase {self.phase} with {pending}"
