"""Has the launch that quantises an operand store it as block-scaled tensor cores read it, so that nothing is repacked.

Its scales become a patch that goes straight into their tiles, and its fp4 codes a stage of bytes.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import attrs

from lightsched.analysis.fusion.partition import is_too_large_to_inline, is_view
from lightsched.analysis.group import Definition, Group, define, inline
from lightsched.analysis.index.addresses import at, flatten, long_axes, volume
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.simplify import conjuncts, simplify
from lightsched.analysis.match.contraction import Contraction, match_contraction
from lightsched.analysis.normalise import normalise_stage
from lightsched.analysis.quant.microscaled import Microscaled, find_microscaled
from lightsched.ir import dtypes
from lightsched.ir.expr import TRUE, ZERO, Buffer, Expr, axis, binary, cast, ceil_div, const, less, load, unary
from lightsched.ir.function import Destination, Stage
from lightsched.ir.minifloats import MX_BLOCK, TILE_BLOCKS, TILE_BYTES, TILE_ROWS, nibble, tiled_offset
from lightsched.ir.traverse import loads_in, rewrite
from lightsched.target import Target
from lightsched.target.atoms import atoms_of


def with_scales_in_tiles(work: Group, target: Target) -> Group:
    if not any(atom.scale_block for atom in atoms_of(target)):
        return work
    quantised, decoders = _sort_stages(work)
    if not quantised:
        return work
    writer, known = _Writer(quantised), {*quantised, *decoders}
    for stage in work.stages:
        is_candidate = stage.reduction is not None and not known.isdisjoint(stage.reads)
        product = match_contraction(stage, inline(stage.values[0], decoders)) if is_candidate else None
        restated = writer.restated(product) if isinstance(product, Contraction) else stage
        writer.stages.append(restated)
    return Group(tuple(writer.stages), (*work.outputs, *writer.patches)) if writer.patches else work


def _sort_stages(work: Group) -> tuple[set[Buffer], dict[Buffer, Definition]]:
    """The bytes that are made or packed from wider values, and the stages that decode those or bytes in memory."""
    defined = {buffer for stage in work.stages for buffer in stage.outputs}
    quantised, of_bytes_alone, decoders = set[Buffer](), set[Buffer](), dict[Buffer, Definition]()
    for stage in work.stages:
        buffer = stage.outputs[0]
        are_coded = [
            each in quantised or each in of_bytes_alone or (each not in defined and _is_byte(each))
            for each in stage.reads
        ]
        if stage.reduction or stage.destination:
            continue
        if _is_byte(buffer) and not all(are_coded):
            quantised.add(buffer)
        elif all(are_coded) or any(are_coded) or not decoders.keys().isdisjoint(stage.reads):
            definition = define(stage, decoders)
            reads = loads_in([definition[1]])
            packs = len(reads) > 1 and any(read.value in quantised for read in reads) and not is_view(stage.values[0])
            if packs and _is_byte(buffer):
                quantised.add(buffer)
            elif not is_too_large_to_inline(definition[1]):
                decoders[buffer] = definition
                of_bytes_alone |= {buffer} if all(are_coded) else set()
    return quantised, decoders


def _without_true_tests(value: Expr, known: Expr) -> Expr:
    """Tiles that the function made itself, and that are now read back, leave tests of their bounds."""

    def choose(part: Expr) -> Expr:
        is_true = part.op == "if" and all(test is known or NO_FACTS.proves(test) for test in conjuncts(part.args[0]))
        return part.args[1] if is_true else part

    return rewrite(value, choose)


def _is_byte(buffer: Buffer) -> bool:
    return dtypes.size_of(buffer.dtype) == 1 and buffer.dtype != dtypes.BOOL


@attrs.define
class _Writer:
    quantised: set[Buffer]
    stages: list[Stage] = attrs.Factory(list)
    patches: list[Buffer] = attrs.Factory(list)
    _stored: dict[tuple[Microscaled, tuple[Expr, ...]], Microscaled] = attrs.Factory(dict)

    def restated(self, product: Contraction) -> Stage:
        stage, k = product.stage, product.k[0]
        is_plain = all(old is new for old, new in product.point.items()) and product.rows and product.columns
        if not is_plain or product.batch or len(product.k) > 1 or k.extent.op != "const":
            return stage
        left, right = find_microscaled(product.a, k), find_microscaled(product.b, k)
        if not left or not right or (left.block, left.is_fp4) != (right.block, right.is_fp4):
            return stage
        operands = []
        for side, operand, rows in (left, product.a, product.rows), (right, product.b, product.columns):
            is_made_here = any(read.value in self.quantised for read in loads_in([side.scale]))
            if is_made_here and side.where is TRUE and k.extent.value % (TILE_BLOCKS * side.block) == 0:
                if (side, rows) not in self._stored:  # products that share an operand go on sharing it
                    self._stored[side, rows] = self._store(side, rows, k, stage)
                stored = self._stored[side, rows]
                value = cast(stored.dequantised("float32"), operand.dtype)
                operands.append(functools.reduce(lambda a, b: a * cast(b, a.dtype), stored.factors, value))
            else:
                operands.append(operand)
        if operands == [product.a, product.b]:
            return stage
        return attrs.evolve(stage, values=(simplify(operands[0] * operands[1]),))

    def _store(self, side: Microscaled, rows: tuple[Expr, ...], k: Expr, reader: Stage) -> Microscaled:
        """Add the stages, and return the operand as read from them."""
        side = side.for_tensor_cores() if side.is_fp4 else side  # fp8 codes stay where they are
        name, shape = f"{reader.outputs[0].name} ({len(self.patches) + 1})", [each.extent for each in rows]
        block, row = axis("block", k.extent.value // side.block), flatten(rows, shape)
        tiles = const(block.extent.value // TILE_BLOCKS)
        size = simplify(ceil_div(volume(rows), TILE_ROWS) * tiles * TILE_BYTES)
        tiled = Buffer(f"tiled scales of {name}", (size,), side.scale.dtype)
        place = Destination(None, tiled, (simplify(tiled_offset(row, block, tiles)),), TRUE)
        has_strip = simplify(less(row // TILE_ROWS, ceil_div(volume(rows), TILE_ROWS)))  # beyond what Facts can prove
        scale = _without_true_tests(at(side.scale, {k: block * side.block}), has_strip)
        self.patches.append(self._add(f"scales of {name}", (*rows, block), scale, reader, place))
        spare = axis("spare row", simplify(size // (tiles * TILE_BLOCKS) - volume(rows)))
        if spare.extent is not ZERO:
            place = attrs.evolve(place, indices=(simplify(tiled_offset(volume(rows) + spare, block, tiles)),))
            self.patches.append(self._add(f"padding of {name}", (spare, block), const(0, scale.dtype), reader, place))
        read = simplify(load(tiled, [tiled_offset(row, k // side.block, tiles)]))
        side = attrs.evolve(side, scale=read if side.block == MX_BLOCK else unary("abs", read))
        if not side.is_fp4:
            return side
        self._reduce_in_pairs(scale, side.block)
        byte = axis("byte", k.extent.value // 2)
        if (pairs := side.as_bytes(k, byte)).op == "load":
            return side
        codes = self._add(f"codes of {name}", (*rows, byte), pairs, reader)
        return attrs.evolve(side, codes=simplify(nibble(load(codes, [*rows, k // 2]), k % 2)))

    def _add(
        self, name: str, axes: Sequence[Expr], value: Expr, reader: Stage, place: Destination | None = None
    ) -> Buffer:
        buffer = Buffer(name, tuple(each.extent for each in axes), value.dtype)
        stage = Stage(
            f"{reader.name}_{name.split()[0]}", (buffer,), tuple(axes), (value,), None, reader.location, place
        )
        self.stages.append(normalise_stage(stage))
        return buffer

    def _reduce_in_pairs(self, scale: Expr, block: int) -> None:
        """The block's largest value, as that of its pairs: a launch stores one element for each term, here a byte."""
        needed = {read.value for read in loads_in([scale])}
        for position, stage in reversed(list(enumerate(self.stages))):
            if needed.isdisjoint(stage.outputs):
                continue
            if (reduction := stage.reduction) is None:
                needed.update(stage.reads)
                continue
            terms = long_axes(reduction.axes)
            is_maximum = reduction.combiner.simple_ops == ("max",) and reduction.where is TRUE
            if is_maximum and [each.extent for each in terms] == [const(block)]:
                pair = axis("pair", block // 2)
                value = binary("max", *(at(stage.values[0], {terms[0]: pair * 2 + half}) for half in (0, 1)))
                halved = attrs.evolve(stage, values=(value,), reduction=attrs.evolve(reduction, axes=(pair,)))
                self.stages[position] = normalise_stage(halved)
