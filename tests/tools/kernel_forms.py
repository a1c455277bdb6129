"""The forms of a launch: each choice of a rule that gives a GPU other instructions, barriers or limits to meet."""

import re

import attrs

from lightsched.plan import SymbolicTensorMap
from lightsched.rules.attention.choices import AttentionChoices
from lightsched.rules.common.delegation import Purpose
from lightsched.rules.common.ranking import PassedOver
from lightsched.rules.matmul.choices import Gemm
from lightsched.rules.matmul.packed import PackedConfig
from lightsched.rules.matmul.persistent_cost import PersistentConfig
from lightsched.rules.rowwise.launches import RowChoices

_SHARED_WITHOUT_OPT_IN = 48 * 1024
_HELPERS = ("arch/unpack.cuh", "joined.cuh", "gemm/resum.cuh", "activations.cuh", "arch/fp8.cuh")
_ONLY_IN_THE_CODE = (
    r"(STREAMS_OUTPUT|HEAVY_EPILOGUE|IS_PERSISTENT|HAS_GAPS|VALUES_ARE_KEYS) = true",
    r"(LAST_K_BLOCKS) = [123]",
    r"HEAD_SLICES = [24]",
    r"void (border|request_residual|store_partial)\(",
    r"(\w+)>?\(problem(?:, problem\.block_index\(\))?\);",
)


def forms_of(launch):
    """A name for each form. A new label, skeleton, kind of choice or flag of one is a new form with no change here."""
    if launch.label == "shared":
        branches = launch.choices[0].branches
        forms = {form for branch in branches for guest in branch for form in forms_of(guest)}
        if launch.choices[0].has_prologue:
            return forms | {"shared, with a prologue"}
        ways = {0: "shared, side by side", 1: "shared, in one block"}
        return forms | {ways.get(count, "shared, in stripes") for count in launch.choices[0].stripes}
    forms = {form for choice in launch.choices for form in _forms_of_choice(choice)}
    forms |= {found for pattern in _ONLY_IN_THE_CODE for found in re.findall(pattern, launch.code)}
    forms |= {
        f"{len(each.sizes)}-d {'im2col' if each.im2col else 'tensor'} map"
        for each in launch.arguments
        if isinstance(each, SymbolicTensorMap)
    }
    forms |= {launch.math or "", *["opts in to shared memory"] * (launch.shared_bytes > _SHARED_WITHOUT_OPT_IN)}
    skeleton = [header for header in launch.headers if header not in (*_HELPERS, "block.cuh")]
    forms |= set(launch.headers).intersection(_HELPERS[:3])
    kernel = " in ".join([launch.label, *skeleton[-1:]])
    return {kernel, *(f"{kernel}: {form}" for form in forms if form)}


def _forms_of_choice(choice):
    if isinstance(choice, Gemm):
        yield from _forms_of_product(choice)
    elif not isinstance(choice, Purpose | PassedOver):
        fields = attrs.asdict(choice, recurse=False)
        yield type(choice).__name__
        yield from (f"{name} is {value}" for name, value in fields.items() if isinstance(value, bool | str))
        yield from (f"{name} at each call" for name, value in fields.items() if value is None)
    if isinstance(choice, AttentionChoices):
        yield from (f"{name} by {way}" for name, way in zip("QKV", choice.transfers, strict=True))
    if isinstance(choice, RowChoices):
        if threads := choice.threads_per_row:
            yield "one thread a row" if threads == 1 else "merges in a warp" if threads <= 32 else "merges across warps"
        yield "split" * (choice.splits != 1)


def _forms_of_product(gemm):
    config, transfers = gemm.config, gemm.transfers
    yield "split" * (gemm.splits != 1)
    yield from (name for name in ("is_gated", "is_grouped") if getattr(gemm, name))
    if gemm.splits != 1 and gemm.has_whole_tiles:
        yield f"whole and split tiles, stored by {'TMA' if transfers.store_width is None else 'threads'}"
    yield "stores by TMA" if transfers.store_width is None else "stores by threads"
    for name, transfer in ("A", transfers.a), ("B", transfers.b):
        yield f"{name} by {transfer.unit}, {'K' if transfer.k_major else 'MN'}-major"
        yield f"{name} by {transfer.unit}, im2col" * transfer.im2col
        yield f"cp.async of {transfer.copy_bytes} bytes" if transfer.copy_bytes else ""
    yield "scales along K" * bool(gemm.scale_block)
    if isinstance(config, PackedConfig):
        yield f"{config.loads.weights.bits}-bit codes along {'K' if config.loads.packing.along_k else 'N'}"
        yield "sliced-K" * (config.tile.sliced_k_groups > 1)
        yield f"wgmma of width {config.tile.block_m}" * config.tile.uses_wgmma
    if isinstance(config, PersistentConfig):
        tile, kind = config.tile, ", ".join(config.tile.words()).removesuffix(" consumers")
        yield f"{kind} tile of {tile.block_m} x {tile.block_n}"
        yield f"{kind} clusters of {' x '.join(map(str, tile.cluster_shape))}"
