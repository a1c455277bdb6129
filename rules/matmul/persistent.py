"""What the persistent main loops share: which products suit them, and how their operands and results travel."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.analysis.index.addresses import volume
from lightsched.analysis.index.estimates import estimate
from lightsched.analysis.index.simplify import linear
from lightsched.analysis.index.vectors import VECTOR_BYTES, varies
from lightsched.analysis.tma.boxes import Boxes, find_boxes
from lightsched.analysis.tma.im2col import Windows, find_windows
from lightsched.analysis.tma.pieces import Pieces, find_pieces
from lightsched.ir import dtypes
from lightsched.ir.expr import Expr, JoinedBuffer
from lightsched.ir.traverse import postorder
from lightsched.kernels.gemm.epilogue import GemmEpilogue
from lightsched.kernels.gemm.loaders import Loader
from lightsched.kernels.gemm.persistent import PersistentMatmul, PersistentTile, ProducerLoad, emit_persistent
from lightsched.kernels.gemm.promotion import BlockScales
from lightsched.kernels.gemm.tma import GATED_BOX, LINE_BYTES, OUTPUT_BOX_ROWS, PANEL
from lightsched.kernels.gemm.warp_specialised import THREADS
from lightsched.kernels.gemm.work_tiles import WorkTiles
from lightsched.plan import Launch
from lightsched.rules.common.cost import GemmShape, Timer
from lightsched.rules.common.loads import Operand
from lightsched.rules.common.ranking import Candidate
from lightsched.rules.matmul.choices import Transfer, Transfers
from lightsched.rules.matmul.epilogue import count_operations, fused_epilogue
from lightsched.rules.matmul.persistent_cost import PersistentConfig, cluster_count, persistent_config
from lightsched.rules.matmul.problem import GemmProblem
from lightsched.target import Target
from lightsched.target.atoms import atoms_of

_FEWEST_MULTIPLIES = 64**3  # one k-tile of the smallest tile
_MOST_SHORT_K_TILES = 8
_LEAST_BOX = 32  # rows or columns; smaller boxes would keep the one issuing thread too busy
_LIGHT_OPERATIONS = 16  # an epilogue with no maths function
_UNROLLED_OPERATIONS = 64  # the epilogue of a TMA store is written out for every accumulator that a thread holds


class PersistentLoop:
    """A subclass names its instruction, lists its tiles and rates them."""

    name: str
    tile_type: type
    strength = "faster tensor cores"
    ties = 1

    def tiles_for(self, shape: GemmShape) -> Sequence[PersistentTile]:
        raise NotImplementedError

    def timer(self, shape: GemmShape, config: PersistentConfig, target: Target) -> Timer:
        raise NotImplementedError

    def runs_on(self, target: Target) -> bool:
        return any(atom.instruction == self.name for atom in atoms_of(target))

    def why_too_small(self, m: int, n: int, k: int) -> str | None:
        return "the product is smaller than one k-tile of one tile" if m * n * k < _FEWEST_MULTIPLIES else None

    def applied(self, scales: BlockScales | None) -> BlockScales | None:
        """The scales with which it promotes its sums."""
        return scales

    def candidates(self, problem: GemmProblem, tiles: Sequence[PersistentTile]) -> list[Candidate] | str:
        target = problem.target
        if problem.atom.by(self.name, target) is None:
            return f"this product is in {problem.atom.a_type}, for which there is no such kernel on {target.arch}"
        if target.threads_per_block < THREADS:
            return f"it needs {THREADS} threads in a block, and the target allows {target.threads_per_block}"
        if not tiles and not problem.scale_operands and (why := self.why_too_small(*problem.extents())):
            return why

        found = []
        reason = "an operand must pass through registers, and no repack avoids that"
        operations, output = _epilogue_operations(problem)
        stored_bytes = (
            estimate(output.buffer.size, problem.sizes) * dtypes.size_of(output.buffer.dtype) if output else 0
        )
        operands = {id(operand): (operand, side) for layout in problem.layouts for side, operand in enumerate(layout)}
        direct = {key: _direct_load(problem, *each) for key, each in operands.items()}
        for layout in problem.layouts:
            left, right = (direct[id(operand)] for operand in layout)
            if left is None or right is None:
                continue
            reason = f"no tile fits the registers and shared memory of {target.name}"
            shape = problem.shape(layout)
            shape = attrs.evolve(shape, scales=self.applied(shape.scales))
            for tile in tiles or self.tiles_for(shape):
                a, b = _fit(left, tile, 0), _fit(right, tile, 1)
                if a is None or b is None:
                    continue
                copied, each = (not a.boxes, not b.boxes), operations[tile.can_store_by_tma]
                if config := persistent_config(self.name, shape, tile, copied, each, stored_bytes, target):
                    found.append(Candidate.rated(self, layout, config, problem, shape))
        return found or reason

    def plan(self, candidate: Candidate, work_tiles: WorkTiles, epilogue: GemmEpilogue) -> tuple[Launch, Transfers]:
        config, problem = candidate.config, candidate.problem
        assert isinstance(config, PersistentConfig)
        tile, target = config.tile, problem.target
        left, right = (_direct_load(problem, operand, side) for side, operand in enumerate(candidate.layout))
        assert left and right
        a, b = _fit(left, tile, 0), _fit(right, tile, 1)
        assert a and b
        output = _output_boxes(problem, epilogue) if work_tiles.has_whole_tiles and tile.can_store_by_tma else None
        scales = self.applied(problem.block_scales)
        # Fewer clusters would mix the waves of whole tiles with those of slices.
        is_even = work_tiles.count.op == "const" and not (work_tiles.has_slices and work_tiles.has_whole_tiles)
        # A thread has a quarter of the tile's columns, and a register has four bytes.
        room = config.input_registers * 16 // tile.block_n
        plan = PersistentMatmul(
            a,
            b,
            work_tiles,
            epilogue,
            output,
            tile,
            config.stages,
            config.epilogue_bytes,
            config.producer_registers,
            _column_inputs(epilogue, a, b, room) if output else (),
            cluster_count(work_tiles.count.value if is_even else None, tile, target),
            config.streams_output,
            has_heavy_epilogue=count_operations(epilogue.stores) > _LIGHT_OPERATIONS,
            scales=scales,
            scale_operands=problem.scale_operands,
            last_k_blocks=4 if scales else _last_k_blocks(work_tiles),
        )
        loads = _transfer(a, tile.operand_tiles[0][1]), _transfer(b, tile.operand_tiles[1][1])
        return emit_persistent(plan), Transfers(*loads, None if output else epilogue.width)


def _last_k_blocks(work_tiles: WorkTiles) -> int:
    """A short sum leaves out its padding, if every work tile ends where K does. A long one keeps its code small."""
    k, block_k = volume(work_tiles.a.k), work_tiles.work_shape[2]
    if k.op != "const" or k.value > _MOST_SHORT_K_TILES * block_k or work_tiles.has_slices or work_tiles.row_groups:
        return 4
    return (k.value - 1) % block_k // (block_k // 4) + 1


def _transfer(load: ProducerLoad, sharers: int) -> Transfer:
    if load.boxes is None:
        return Transfer.by(load.loader)
    return Transfer(
        "TMA multicast" if sharers > 1 else "TMA", load.loader.k_major, im2col=isinstance(load.boxes, Windows)
    )


def _direct_load(problem: GemmProblem, operand: Operand, side: int) -> ProducerLoad | None:
    """TMA if maps describe the operand, else cp.async, else nothing: the producer transforms no data."""
    loader, target = operand.load.loader, problem.target
    matrix = loader.matrix
    if matrix.value.op != "fetch":
        return None
    buffer, (offset, guard) = matrix.value.value, matrix.value.args
    is_gated = side == 1 and problem.partner is not None
    if isinstance(buffer, JoinedBuffer):  # a map describes one buffer
        return _in_pieces(problem, loader, is_gated)
    line = LINE_BYTES // dtypes.size_of(buffer.dtype)
    for k_major in (loader.k_major, not loader.k_major) if line == PANEL else (True,):
        axes = (matrix.k, matrix.outer) if k_major else (matrix.outer, matrix.k)
        boxes = find_boxes(buffer, offset, guard, *axes)
        if boxes and boxes.within.allows(line) and boxes.lines.allows(_LEAST_BOX if k_major else PANEL):
            return ProducerLoad(attrs.evolve(loader, k_major=k_major), boxes)
    if target.im2col and (windows := find_windows(matrix, line)):
        return ProducerLoad(attrs.evolve(loader, k_major=True), windows)
    if is_gated:
        return _in_pieces(problem, loader, is_gated)
    return ProducerLoad(loader) if loader.is_async else None


def _in_pieces(problem: GemmProblem, loader: Loader, is_gated: bool) -> ProducerLoad | None:
    """Scales are applied to the accumulators where they lie, so they need the columns in order."""
    if not loader.is_async:
        return None
    can_map = loader.k_major and not (is_gated and problem.block_scales)
    return ProducerLoad(loader, find_pieces(loader.matrix, is_gated) if can_map else None)


def _fit(load: ProducerLoad, tile: PersistentTile, side: int) -> ProducerLoad | None:
    """The load for a tile's A or B, with the largest boxes."""
    outer, sharers = tile.operand_tiles[side]
    if isinstance(pieces := load.boxes, Pieces):
        share, line = outer // sharers, LINE_BYTES // dtypes.size_of(load.loader.matrix.value.dtype)
        # A tile that cannot store by TMA has an epilogue of its own, which does not interleave.
        sizes = [GATED_BOX] * tile.can_store_by_tma if pieces.is_gated else [share, 128, 64, _LEAST_BOX]
        if box := next((box for box in sizes if share % box == 0 and pieces.allow(box, line)), 0):
            return attrs.evolve(load, box=box)
        load = ProducerLoad(load.loader)
    if load.boxes is None:
        has_whole_lines = load.loader.k_major or outer >= PANEL
        return load if sharers == 1 and outer.bit_count() == 1 and has_whole_lines else None
    share = outer // sharers
    assert not isinstance(load.boxes, Pieces)
    if isinstance(load.boxes, Windows):
        return attrs.evolve(load, box=share)
    if not load.loader.k_major:
        return attrs.evolve(load, box=PANEL) if share % PANEL == 0 else None
    if share < _LEAST_BOX:  # a divisor of a box that the map allows
        return attrs.evolve(load, box=share)
    boxes = (box for box in (share, 128, 64, _LEAST_BOX) if share % box == 0 and load.boxes.lines.allows(box))
    return attrs.evolve(load, box=next(boxes))


def _output_boxes(problem: GemmProblem, epilogue: GemmEpilogue) -> Boxes | None:
    """The boxes in which TMA can make the stores."""
    if epilogue.resum or epilogue.partner or problem.row_groups:
        return None
    if len(epilogue.stores) != 1 or count_operations(epilogue.stores) > _UNROLLED_OPERATIONS:
        return None
    (store,) = epilogue.stores
    size = dtypes.size_of(store.buffer.dtype)
    if size not in (2, 4) or store.offset.has_load or store.guard.has_load:
        return None
    boxes = find_boxes(store.buffer, store.offset, store.guard, problem.product.columns, problem.product.rows)
    if boxes is None or not boxes.within.allows(LINE_BYTES // size) or not boxes.lines.allows(OUTPUT_BOX_ROWS):
        return None
    # A TMA store writes whole 16-byte chunks, even past the edge of its map.
    is_whole = linear(boxes.within.size).alignment * size % VECTOR_BYTES == 0
    return boxes if is_whole and linear(volume(problem.product.columns)).alignment % 2 == 0 else None


def _epilogue_operations(problem: GemmProblem) -> tuple[tuple[int, int], Boxes | None]:
    """Instructions for each result where threads store it and where TMA may, and TMA's boxes."""
    a, b = problem.layouts[0]
    epilogue = fused_epilogue(problem, a.load.loader, b.load.loader)
    operations = count_operations(problem.stores) // (2 if problem.partner else 1)  # a pair's are shared
    by_threads = operations + 1 + 12 * len(problem.stores) // epilogue.width  # the subtile, addresses and stores
    if (boxes := _output_boxes(problem, epilogue)) is None:
        return (by_threads, by_threads), None
    by_tma = operations // 2 if operations <= _LIGHT_OPERATIONS else operations  # plain ones are done in pairs
    return (by_threads, by_tma), boxes


def _column_inputs(epilogue: GemmEpilogue, a: ProducerLoad, b: ProducerLoad, room: int) -> tuple[Expr, ...]:
    """The fetches that are the same in every row, as many as fit `room` bytes for each column."""
    (_, row, column), _, (store,) = epilogue.at_vector(a.loader, b.loader, 2)
    chosen = []
    for fetch in postorder([store.value], lambda expr: expr.op != "fetch"):
        if fetch.op == "fetch" and varies(fetch, column) and not varies(fetch, row):
            size, reads_sum = dtypes.size_of(fetch.dtype), any(symbol.op == "slot" for symbol in fetch.symbols)
            if 2 <= size <= room and not reads_sum:
                chosen.append(fetch)
                room -= size
    return tuple(chosen)
