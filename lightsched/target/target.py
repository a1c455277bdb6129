"""A GPU's limits and rates, as far as the rules need to know them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import attrs

from lightsched.errors import Error
from lightsched.integers import round_up
from lightsched.target.arch import Arch, Feature
from lightsched.target.costs import CostParameters

REGISTERS_PER_SM = 65536
LANES_PER_SM = 128  # instructions that an SM runs in a cycle


def _positive(_: Any, field: attrs.Attribute[Any], value: Any) -> None:
    kinds = (int, float) if field.type == "float" else (int,)
    if type(value) not in kinds or not 0 < value < float("inf"):
        raise Error(f"a target's {field.name} must be a positive {kinds[-1].__name__}, not {value!r}")


def _architecture(_: Any, field: attrs.Attribute[Any], value: Any) -> None:
    Arch.named(value if isinstance(value, str) else repr(value))


def _as_costs(costs: CostParameters | Mapping[str, float]) -> CostParameters:
    if isinstance(costs, CostParameters):
        return costs
    names = attrs.fields_dict(CostParameters)
    if not isinstance(costs, Mapping) or not set(costs) <= set(names):
        raise Error(f"a target's costs must map some of {', '.join(names)} to numbers, not {costs!r}")
    return CostParameters(**costs)


@attrs.frozen(kw_only=True)
class Target:
    """A GPU to schedule for. The limits bind the rules; the rates only rank their choices."""

    name: str
    arch: str = attrs.field(validator=_architecture)
    sms: int = attrs.field(validator=_positive)
    shared_per_block: int = attrs.field(validator=_positive)  # bytes, with the opt-in
    shared_per_sm: int = attrs.field(validator=_positive)
    threads_per_block: int = attrs.field(default=1024, validator=_positive)
    threads_per_sm: int = attrs.field(validator=_positive)
    blocks_per_sm: int = attrs.field(validator=_positive)
    l2_bytes: int = attrs.field(validator=_positive)
    clock_hz: float = attrs.field(validator=_positive)
    memory_bandwidth: float = attrs.field(validator=_positive)  # bytes a second
    l2_bandwidth: float = attrs.field(validator=_positive)  # bytes a second; an estimate
    tensor_flops: float = attrs.field(validator=_positive)  # dense float16 with float32 accumulation
    fma_flops: float = attrs.field(validator=_positive)  # float32
    tf32: bool = False  # whether float32 contractions may round their operands to tf32
    im2col: bool = True  # whether sm_90a may load a convolution's windows by TMA, rather than by cp.async
    shares_launches: bool = True  # whether small kernels may share a launch
    memory_bytes: int | None = attrs.field(default=None, validator=attrs.validators.optional(_positive))
    costs: CostParameters = attrs.field(default=CostParameters(), converter=_as_costs)

    def __new__(cls, *names: Any, **_: Any) -> Target:
        if names:  # TVM's Target takes a name, so people try it
            raise Error(f"ls.Target takes limits and rates by keyword; pass {names[0]!r} itself as the target")
        return object.__new__(cls)

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__init__(**state)  # type: ignore[misc]  # so that a field which an older pickle lacks takes its default

    @property
    def capability(self) -> int:
        return Arch.named(self.arch).capability

    def has(self, feature: Feature) -> bool:
        return feature in Arch.named(self.arch).features

    def resident_blocks(self, threads: int, registers: int, shared_bytes: int) -> tuple[int, str]:
        """How many blocks an SM holds at once, and what sets that, as in NVIDIA's occupancy calculator."""
        warps = -(-threads // 32)
        registers_per_warp = round_up(32 * max(registers, 1), 256)
        reserved, unit = (1024, 128) if self.has("reserved shared") else (0, 256)
        limits = {
            "threads": self.threads_per_sm // 32 // warps,
            "blocks": self.blocks_per_sm,
            "registers": 4 * (REGISTERS_PER_SM // 4 // registers_per_warp) // warps,  # four files, one a partition
            "shared memory": self.shared_per_sm // max(round_up(shared_bytes + reserved, unit), 1),
        }
        limit = min(limits, key=limits.__getitem__)
        return limits[limit], limit
