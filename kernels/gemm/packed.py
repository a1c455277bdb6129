"""Fills gemm/packed.cuh."""

from __future__ import annotations

import attrs

from lightsched.analysis.index.vectors import lane_axis
from lightsched.analysis.quant.blocks import BLOCK_CODES, Blocks
from lightsched.analysis.quant.quantised import Packing, Quantised
from lightsched.ir import dtypes
from lightsched.ir.expr import Expr
from lightsched.ir.minifloats import E2M1
from lightsched.kernels.codegen.half2 import Half2
from lightsched.kernels.codegen.problem import Problem
from lightsched.kernels.codegen.syntax import STORED_TYPES
from lightsched.kernels.gemm.epilogue import GemmEpilogue, add_epilogue
from lightsched.kernels.gemm.loaders import Loader, add_loader
from lightsched.kernels.gemm.work_tiles import WorkTiles, one_block_each, start_product
from lightsched.plan import Launch

PACKED_K_TILE = 128
TABLE_GROUPS = 8
_SUBTILE_ROWS = 16
_SWIZZLE_ALIGNMENT = 1024


@attrs.frozen
class PackedTile:
    """A block's share of the result, a warp's columns, and the sliced-K warp groups that divide its K."""

    block_m: int
    block_n: int
    warp_n: int
    sliced_k_groups: int

    @property
    def uses_wgmma(self) -> bool:
        return isinstance(self, PackedWgmmaTile)

    @property
    def warps(self) -> int:
        return self.block_n // self.warp_n * self.sliced_k_groups

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def weight_bytes(self, loads: PackedLoads) -> int:
        """Of one k-tile."""
        return self.block_n * loads.column_bytes

    def shared_bytes(self, stages: int, loads: PackedLoads) -> int:
        """The pipelines and tables, or the accumulators that reuse their memory if those are larger."""
        pipelines = self.sliced_k_groups * stages * (self.block_m * PACKED_K_TILE * 2 + self.weight_bytes(loads))
        value_bytes = sum(dtypes.size_of(loader.matrix.value.dtype) for loader in loads.shared)
        tables = self.sliced_k_groups * self.block_n * TABLE_GROUPS * value_bytes
        acc = ((self.sliced_k_groups - 1) * self.block_m + _SUBTILE_ROWS) * self.block_n * 4
        return max(pipelines + tables, acc) + _SWIZZLE_ALIGNMENT * self.uses_wgmma


@attrs.frozen
class PackedMmaTile(PackedTile):
    pass


@attrs.frozen
class PackedWgmmaTile(PackedTile):
    pass


@attrs.frozen
class PackedLoads:
    """How everything that the main loop reads is fetched."""

    weights: Quantised
    packing: Packing
    elements: Loader
    shared: tuple[Loader, ...]  # for each of the weights' shared values, unless those come in its blocks
    blocks: Blocks | None = None

    @property
    def column_bytes(self) -> int:
        """Of one k-tile."""
        return (
            PACKED_K_TILE // BLOCK_CODES * self.blocks.pitch if self.blocks else PACKED_K_TILE * self.weights.bits // 8
        )


@attrs.frozen
class PackedMatmul:
    a: Loader  # over the product's own axes, as `b` is
    b: Loader
    padded_a: Loader  # with rows of zeros up to a whole tile
    loads: PackedLoads
    work_tiles: WorkTiles
    epilogue: GemmEpilogue
    tile: PackedTile
    stages: int
    resident: int  # blocks that must fit an SM's registers


def emit_packed(plan: PackedMatmul) -> Launch:
    tile, work_tiles, weights, packing = plan.tile, plan.work_tiles, plan.loads.weights, plan.loads.packing
    reads = [loader.matrix.value for loader in (plan.loads.elements, *plan.loads.shared)]
    problem = start_product(work_tiles, plan.epilogue, [work_tiles.a.value, *reads])
    problem.constants(
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        WARP_N=tile.warp_n,
        SLICED_K_GROUPS=tile.sliced_k_groups,
        STAGES=plan.stages,
        BITS=weights.bits,
        PACKED_ALONG_K=packing.along_k,
        GROUP=weights.group,
    )
    order = sum(neighbour << 4 * field for field, neighbour in enumerate(packing.code.order))
    flip = sum(packing.code.flip << shift for shift in range(0, 32, weights.bits))
    problem.members(f"static constexpr u32 FIELD_ORDER = {order:#x}, FLIP = {flip:#x};")
    blocks = plan.loads.blocks
    per_element = packing.code.per_word if packing.along_k else 1
    add_loader(problem, "A", plan.padded_a, PACKED_K_TILE, work_tiles.is_ragged[0])
    block_k = plan.loads.column_bytes if blocks else PACKED_K_TILE // per_element
    add_loader(problem, "B", plan.loads.elements, block_k, work_tiles.is_ragged[1])
    if blocks:
        problem.constants(BLOCK_BYTES=blocks.pitch, FIRST_CODE=blocks.first_code, IN_HALVES=blocks.in_halves)
    _add_values(problem, plan.loads, work_tiles.is_ragged[1])
    _add_weights(problem, weights)
    if work_tiles.has_whole_tiles:
        add_epilogue(problem, plan.epilogue, plan.a, plan.b)

    mma, header = (
        ("PackedWgmma", "gemm/packed_wgmma.cuh") if tile.uses_wgmma else ("PackedMmaSync", "gemm/packed_mma_sync.cuh")
    )
    if blocks:
        mma, header = "BlocksMmaSync", "gemm/packed_blocks.cuh"
    statements, grid = one_block_each(
        problem, work_tiles, plan.epilogue, tile.threads, f"packed_matmul<{mma}>(problem);"
    )
    return problem.launch(
        statements,
        threads=tile.threads,
        resident=plan.resident,
        blocks=grid,
        shared_bytes=tile.shared_bytes(plan.stages, plan.loads),
        headers=("gemm/packed.cuh", header),
    )


def _add_values(problem: Problem, loads: PackedLoads, is_ragged: bool) -> None:
    names = [f"Value{number}" for number in range(len(loads.weights.shared))]
    inside = loads.blocks and loads.blocks.values
    for name, loader in zip(names, loads.shared, strict=False):
        add_loader(problem, name, loader, TABLE_GROUPS, is_ragged)
    for name, value in zip(names, inside or (), strict=False):
        problem.members(f"struct {name} {{ using Element = {STORED_TYPES[value.dtype]}; }};")
        with problem.method(f"{name}::Element value({name}, BlockBytes<B::Element, BLOCK_BYTES> block)", {}) as body:
            body.line(f"return {body.stored(value)};")
    problem.members(f"using Tables = {'BlockValues' if inside else 'GroupTables'}<{', '.join(['WARP_N', *names])}>;")


def _add_weights(problem: Problem, weights: Quantised) -> None:
    dtype, code = weights.centred.dtype, weights.float_type
    pair = f"Vec<{STORED_TYPES[dtype]}, 2>"
    names = {leaf: _name_of(leaf) for leaf, _ in weights.shared}
    parameters = "".join(f", {STORED_TYPES[leaf.dtype]} {name}" for leaf, name in names.items())
    given = {leaf: f"{pair}{{{name}, {name}}}" for leaf, name in names.items() if leaf.dtype == dtype}
    with problem.method(f"{pair} weights(u32 word, int field{parameters})", {}) as body:
        arguments = f"{STORED_TYPES[dtype]}(), word, field"
        if code == E2M1:
            unpacked = f"widen_e2m1({arguments})"
        elif code:
            unpacked = f"widen_half2<{STORED_TYPES[code]}>({arguments})"
        else:
            unpacked = f"unpack_half2<BITS>({arguments}, {body.value(weights.zero)} * 0x10001)"
        body.line(f"const auto centred = bit_cast<{pair}>({unpacked});")
        half2 = Half2(body, lane_axis(2), given | {weights.centred: "centred"})
        body.line(f"return {half2.stored(weights.formula)};")


def _name_of(leaf: Expr) -> str:
    return str((leaf.args[0] if leaf.op == "cast" else leaf).value)
