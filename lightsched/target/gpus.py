"""The GPUs that we know by name, and the ways in which users name a target."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

import attrs

from lightsched.errors import Error
from lightsched.target import cuda_driver as driver
from lightsched.target.arch import Arch, refuse_if_old
from lightsched.target.target import Target

KIB, MIB = 2**10, 2**20


@attrs.frozen
class _Architecture:
    shared_per_block: int
    shared_per_sm: int
    threads_per_sm: int
    blocks_per_sm: int
    fma_lanes: int  # float32 units in an SM
    typical: str  # the GPU whose size and rates a bare architecture takes


_ARCHITECTURES = {
    75: _Architecture(64 * KIB, 64 * KIB, 1024, 16, 64, "t4"),
    80: _Architecture(163 * KIB, 164 * KIB, 2048, 32, 64, "a100"),
    86: _Architecture(99 * KIB, 100 * KIB, 1536, 16, 128, "a10g"),
    87: _Architecture(163 * KIB, 164 * KIB, 1536, 16, 128, "orin"),
    88: _Architecture(99 * KIB, 100 * KIB, 1536, 16, 128, "a10g"),
    89: _Architecture(99 * KIB, 100 * KIB, 1536, 24, 128, "rtx4090"),
    90: _Architecture(227 * KIB, 228 * KIB, 2048, 32, 128, "h100"),
    100: _Architecture(227 * KIB, 228 * KIB, 2048, 32, 128, "b200"),
    103: _Architecture(227 * KIB, 228 * KIB, 2048, 32, 128, "b300"),
    110: _Architecture(227 * KIB, 228 * KIB, 1536, 24, 128, "orin"),
    120: _Architecture(99 * KIB, 100 * KIB, 1536, 24, 128, "rtx5090"),
    121: _Architecture(99 * KIB, 100 * KIB, 1536, 24, 128, "rtx5090"),
}

# Datasheet figures: capability, SMs, L2 in MiB, GHz, GB/s, dense float16 TFLOPS, memory in GiB.
# The models count cycles, so both rates are at one clock: an H100 reports 1.98 GHz, and its 989 TFLOPS are for 1.83.
_GPUS: dict[str, tuple[int, int, int, float, float, float, int]] = {
    "t4": (75, 40, 4, 1.59, 320, 65, 16),
    "a100": (80, 108, 40, 1.41, 2039, 312, 80),
    "a100-40gb": (80, 108, 40, 1.41, 1555, 312, 40),
    "a30": (80, 56, 24, 1.44, 933, 165, 24),
    "a10": (86, 72, 6, 1.695, 600, 125, 24),
    "a10g": (86, 80, 6, 1.71, 600, 70, 24),
    "a40": (86, 84, 6, 1.74, 696, 150, 48),
    "rtx3090": (86, 82, 6, 1.695, 936, 71, 24),
    "orin": (87, 16, 4, 1.3, 205, 42, 64),
    "l4": (89, 58, 48, 2.04, 300, 121, 24),
    "l40s": (89, 142, 96, 2.52, 864, 362, 48),
    "rtx4090": (89, 128, 72, 2.52, 1008, 165, 24),
    "h100": (90, 132, 50, 1.98, 3350, 1070, 80),
    "h100-pcie": (90, 114, 50, 1.62, 2000, 756, 80),
    "h200": (90, 132, 60, 1.98, 4800, 1070, 141),
    "b200": (100, 148, 126, 1.86, 8000, 2250, 180),
    "b300": (103, 148, 126, 1.86, 8000, 2250, 268),
    "rtx5090": (120, 170, 96, 2.41, 1792, 210, 32),
    "rtxpro6000": (120, 188, 128, 2.617, 1792, 504, 96),
}

# Other products, as TVM's tags name them, by the architecture that they share.
_FAMILIES = {
    r"rtx20\d0\w*|rtx[345]000|quadrortx\d000|titanrtx|t\d{3,4}": 75,
    r"a100\w+|a800\w*": 80,
    r"rtx30\d0\w*|rtxa\d{3,4}|a16|a2": 86,
    r"jetson\w*orin\w*": 87,
    r"rtx40\d0\w*|l40|l20": 89,
    r"h100\w+|h800\w*|h20|gh200": 90,
    r"b100|gb200": 100,
    r"jetson\w*thor\w*": 110,
    r"gb300": 103,
    r"rtx50\d0\w*|rtxpro\d[05]00\w*": 120,
}

# Keys of a TVM target that lower one of our limits.
_TVM_LIMITS = {
    "max_shared_memory_per_block": "shared_per_block",
    "max_threads_per_block": "threads_per_block",
    "max_num_threads": "threads_per_block",
}
_SHARED_WITHOUT_OPT_IN = 48 * KIB  # what TVM reports for every GPU, so it is no limit that the user chose


def as_target(target: Any = "cuda") -> Target:
    """A Target from an architecture, a GPU's name, a TVM tag, dict or target, or "cuda" for the GPU present."""
    if isinstance(target, Target):
        return target
    if isinstance(target, str):
        return _from_text(target.strip())
    if isinstance(target, Mapping):
        return _from_dict(target)
    if callable(getattr(target, "export", None)):  # a tvm.target.Target
        return _from_dict(dict(target.export()))
    raise Error(f"a target is a string, a dict or a Target, not {type(target).__name__}")


def from_gpu(gpu: driver.Gpu) -> Target:
    """The target for a GPU that is present: its own limits, and the tensor rate of its closest relative."""
    refuse_if_old(gpu.capability, f"the {gpu.name} (sm_{gpu.capability})")
    relative = max(capability for capability in _ARCHITECTURES if capability <= gpu.capability)
    same = [name for name, figures in _GPUS.items() if figures[:2] == (gpu.capability, gpu.sms)]
    like = _named(same[0] if same else _ARCHITECTURES[relative].typical)
    clock_hz = gpu.clock_khz * 1e3 or like.clock_hz
    bandwidth = 2 * gpu.memory_clock_khz * 1e3 * gpu.bus_bits / 8 or like.memory_bandwidth
    scale = gpu.sms * clock_hz / (like.sms * like.clock_hz)
    return Target(
        name=gpu.name,
        arch=Arch.of(gpu.capability).name,
        sms=gpu.sms,
        shared_per_block=gpu.shared_per_block,
        shared_per_sm=gpu.shared_per_sm,
        threads_per_sm=gpu.threads_per_sm,
        blocks_per_sm=gpu.blocks_per_sm,
        l2_bytes=gpu.l2_bytes,
        clock_hz=clock_hz,
        memory_bandwidth=bandwidth,
        l2_bandwidth=_l2_bandwidth(gpu.sms, clock_hz, bandwidth),
        tensor_flops=like.tensor_flops * scale,
        fma_flops=like.fma_flops * scale,
        memory_bytes=gpu.memory_bytes or None,
    )


def _from_text(text: str) -> Target:
    if text.startswith("{"):
        try:
            return _from_dict(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise Error(f"the target {text[:80]!r} is not valid JSON: {error}") from None
    kind, *options = text.lower().split() or [""]
    if kind == "cuda" and options:  # TVM's older form, "cuda -arch=sm_80"
        pairs = (option.lstrip("-").partition("=") for option in options)
        return _from_dict({key: int(value) if re.fullmatch("[0-9]{1,12}", value) else value for key, _, value in pairs})
    if kind == "cuda":
        gpu = driver.current_gpu()
        return from_gpu(gpu) if gpu else _named("a100")
    if match := re.fullmatch(r"sm_?([0-9]{2,3})([af]?)", text.lower()):
        capability = int(match[1])
        refuse_if_old(capability, text)
        if capability in _ARCHITECTURES and (not match[2] or capability >= 90):
            arch = Arch.of(capability, match[2] == "a")
            return _named(_ARCHITECTURES[capability].typical, arch.name, arch)
    product = re.sub(r"nvidia|geforce|tesla|[-_/ ]", "", text.lower())
    for name in _GPUS:
        if product == name.replace("-", ""):
            return _named(name)
    for pattern, capability in _FAMILIES.items():
        if re.fullmatch(pattern, product, re.ASCII):
            return _named(_ARCHITECTURES[capability].typical, product, Arch.of(capability))
    architectures = ", ".join({Arch.of(each, suffix).name: 0 for each in _ARCHITECTURES for suffix in (False, True)})
    raise Error(
        f"unknown target {text[:80]!r}; give 'cuda' for the GPU present, an architecture ({architectures}), "
        f"a GPU ({', '.join(_GPUS)}), or the TVM tag of a GPU with one of these architectures"
    )


def _from_dict(config: Mapping[str, Any]) -> Target:
    kind = str(config.get("kind", "cuda"))
    if kind != "cuda":
        raise Error(f"only CUDA targets are supported, not the kind {kind!r}")
    tag, arch = str(config.get("tag") or ""), str(config.get("arch") or "")
    if arch and not arch.startswith("sm_"):
        raise Error(f"a target's arch must look like 'sm_80', not {arch[:80]!r}")
    if tag.startswith(("{", "cuda")):
        raise Error(f"a target's tag must name a GPU, not {tag[:80]!r}")
    target = _from_text(arch or tag or "cuda")
    if arch and not arch.endswith("f"):  # TVM names a GPU that it detects without the suffix
        l2_bytes = _count(config, "l2_cache_size_bytes") if "l2_cache_size_bytes" in config else None
        target = _likeliest(target.capability, l2_bytes)
    if arch and tag:
        try:
            tagged = _from_text(tag)
        except Error:  # a user's own tag: the architecture says enough
            tagged = target
        if tagged.capability == target.capability:
            target = attrs.evolve(tagged, arch=target.arch)
    for key, field in _TVM_LIMITS.items():
        if key in config and (field, _count(config, key)) != ("shared_per_block", _SHARED_WITHOUT_OPT_IN):
            target = attrs.evolve(target, **{field: min(_count(config, key), getattr(target, field))})  # type: ignore[arg-type]
    if "thread_warp_size" in config and _count(config, "thread_warp_size") != 32:
        raise Error("a CUDA target's thread_warp_size is 32")
    return target


def _likeliest(capability: int, l2_bytes: int | None) -> Target:
    """A TVM target forgets the tag that it was made from. At most the size of its L2 tells GPUs apart."""
    typical, arch = _ARCHITECTURES[capability].typical, Arch.of(capability)
    alike = (gpu for gpu in (typical, *_GPUS) if (_GPUS[gpu][0], _GPUS[gpu][2] * MIB) == (capability, l2_bytes))
    return _named(next(alike, typical), arch.name, arch)


def _count(config: Mapping[str, Any], key: str) -> int:
    value = getattr(config[key], "value", config[key])  # older TVM wraps integers
    if isinstance(value, bool) or not isinstance(value, int) or value <= 0:
        raise Error(f"the target's {key} must be a positive integer, not {value!r}")
    return int(value)


def _named(gpu: str, name: str | None = None, arch: Arch | None = None) -> Target:
    """The GPU from the table, or one of its size with another architecture."""
    capability, sms, l2_mib, ghz, gb_per_second, tflops, gib = _GPUS[gpu]
    arch = arch or Arch.of(capability)
    limits = _ARCHITECTURES[arch.capability]
    return Target(
        name=name or gpu,
        arch=arch.name,
        sms=sms,
        shared_per_block=limits.shared_per_block,
        shared_per_sm=limits.shared_per_sm,
        threads_per_sm=limits.threads_per_sm,
        blocks_per_sm=limits.blocks_per_sm,
        l2_bytes=l2_mib * MIB,
        clock_hz=ghz * 1e9,
        memory_bandwidth=gb_per_second * 1e9,
        l2_bandwidth=_l2_bandwidth(sms, ghz * 1e9, gb_per_second * 1e9),
        tensor_flops=tflops * 1e12,
        fma_flops=2 * limits.fma_lanes * sms * ghz * 1e9,
        memory_bytes=gib * 2**30,
    )


def _l2_bandwidth(sms: int, clock_hz: float, memory_bandwidth: float) -> float:
    """NVIDIA publishes no figure. Assume a sector a clock for each SM, and at most five times the memory's rate."""
    return min(32 * sms * clock_hz, 5 * memory_bandwidth)
