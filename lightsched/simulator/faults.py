"""What the simulator raises."""

from __future__ import annotations

from typing import Any

from lightsched.errors import Error


class SimulatorError(Error):
    """A fault in a simulated kernel or in its launch. docs/simulator.md lists the values of `kind`."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(message)
        self.kind = kind

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.kind, self.cause)


class Fault(Exception):
    """Raised inside an instruction. The executor adds the place and turns it into a `SimulatorError`.

    `lanes` names the culprit: a boolean lane value, a flat lane number, or None for the first active thread.
    """

    def __init__(self, kind: str, message: str, lanes: Any = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message
        self.lanes = lanes
