"""An architecture, and the features that the rules ask it for."""

from __future__ import annotations

import functools
import re
from typing import Literal

import attrs

from lightsched.errors import Error

Feature = Literal[
    "cp.async",
    "bfloat16",
    "tf32",
    "fp8",
    "emulated fp8",
    "slow mma.sync",
    "vestigial mma.sync",
    "reserved shared",
    "tma",  # and clusters
    "wgmma",
    "tcgen05",
    "tcgen05 int8",
    "scaled mma.sync",
]

OLDEST_CAPABILITY, _END = 75, 1000  # NVRTC 13 compiles for nothing older
_CAPABILITIES: dict[Feature, range] = {
    "cp.async": range(80, _END),
    "bfloat16": range(80, _END),
    "tf32": range(80, _END),
    "fp8": range(89, _END),
    "emulated fp8": range(90, 120),  # ptxas widens mma.sync's operands to float16
    "slow mma.sync": range(90, 91),  # it reaches only a share of the peak
    "vestigial mma.sync": range(100, 110),  # and here a far smaller one
    "reserved shared": range(80, _END),  # the system takes 1 KiB for each block
}
# What the suffix "a" adds. Such code runs on that one capability.
_SPECIFIC: dict[str, tuple[Feature, ...]] = {
    "sm_90a": ("tma", "wgmma"),
    "sm_100a": ("tma", "tcgen05", "tcgen05 int8"),
    "sm_103a": ("tma", "tcgen05"),
    "sm_120a": ("scaled mma.sync",),
}


@attrs.frozen
class Arch:
    name: str  # as NVRTC takes it
    capability: int
    features: frozenset[Feature]

    @staticmethod
    @functools.cache
    def named(name: str) -> Arch:
        if name not in _SPECIFIC and not re.fullmatch(r"sm_[1-9][0-9]{1,2}", name):
            raise Error(f"a target's arch must look like 'sm_80' or be {', '.join(map(repr, _SPECIFIC))}, not {name!r}")
        capability = int(name[3:].rstrip("a"))
        refuse_if_old(capability, name)
        portable = (feature for feature, capabilities in _CAPABILITIES.items() if capability in capabilities)
        return Arch(name, capability, frozenset((*portable, *_SPECIFIC.get(name, ()))))

    @staticmethod
    def of(capability: int, specific: bool = True) -> Arch:
        """With the suffix, if that is wanted and we use anything that it adds."""
        return Arch.named(f"sm_{capability}{'a' * (specific and f'sm_{capability}a' in _SPECIFIC)}")

    @property
    def is_specific(self) -> bool:
        return self.name in _SPECIFIC

    def runs_on(self, capability: int) -> bool:
        return capability == self.capability if self.is_specific else capability >= self.capability


def refuse_if_old(capability: int, what: str) -> None:
    if capability < OLDEST_CAPABILITY:
        raise Error(f"{what} is too old: the oldest architecture supported is sm_{OLDEST_CAPABILITY}")
