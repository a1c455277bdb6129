"""An operand's hooks for gemm/shared_tile.cuh: a set-up, and what is left for each k-tile of the sum."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from lightsched.analysis.index.linear import Linear, bounds
from lightsched.analysis.index.simplify import linear, margin, simplify
from lightsched.analysis.index.vectors import contiguous_start, varies, varies_with_any, vector_access
from lightsched.analysis.match.operands import Matrix, Piece
from lightsched.analysis.quant.unpacking import find_unpackings
from lightsched.ir import dtypes
from lightsched.ir.dtypes import BOOL, INDEX
from lightsched.ir.expr import ZERO, Expr, binary, const, with_args
from lightsched.ir.traverse import loads_in, postorder
from lightsched.kernels.codegen.body import Body
from lightsched.kernels.codegen.problem import Problem, parameter
from lightsched.kernels.codegen.syntax import STORED_TYPES, value_type
from lightsched.kernels.gemm.taps import with_tap_mask

_LARGEST_TABLE = 256  # entries; so few stay in L1


@attrs.frozen
class Loader:
    """How one operand reaches shared memory."""

    matrix: Matrix
    k_major: bool
    width: int  # elements in one copy
    is_async: bool  # by cp.async; otherwise through registers


def add_loader(problem: Problem, name: str, loader: Loader, block_k: int, is_ragged: bool) -> None:
    """Add the struct `name`, and the methods that take its cursor."""
    piece = loader.matrix.piece(loader.k_major, loader.width, block_k)
    moving = (piece.k_tile, piece.lane)
    if loader.is_async:
        start = contiguous_start(piece.value.value, piece.value.args[0], piece.value.args[1], piece.lane)
        assert start is not None, "the rule proved this copy contiguous"
        guard = with_tap_mask(piece) if loader.k_major else piece.value.args[1]
        roots = [_regroup(start, moving), _regroup(guard, moving)]
        reads = []
    else:
        roots = [_regroup(piece.value, moving)]
        reads = [_Read.of(fetch, piece) for fetch in _outermost_fetches(roots, piece)]
    nested = [each for read in reads for each in (read, *read.indices)]
    # An unpacking takes its scale and zero as they are before the casts that `roots` apply to them.
    unpacked = [operand for each in find_unpackings(roots, piece.lane).values() for operand in each.operands]
    wanted = [*roots, *(read.start for read in nested), *unpacked]
    held = _invariants(wanted, moving, {read.fetch: read.uses for read in nested})
    fields = {expr: f"{_field_stem(expr)}{i}" for i, expr in enumerate(held)}
    cursor_fields = "".join(f"{_stored_type(expr)} {field}; " for expr, field in fields.items())
    raw_fields = "".join(f"{read.words or read.ctype} data{i}; " for i, read in enumerate(reads))
    problem.members(
        f"struct {name} {{",
        f"  using Element = {STORED_TYPES[piece.value.dtype]};",
        f"  static constexpr bool K_MAJOR = {_flag(loader.k_major)}, ASYNC = {_flag(loader.is_async)}, "
        f"RAGGED = {_flag(is_ragged)};",
        f"  static constexpr int WIDTH = {loader.width};",
        f"  struct Cursor {{ {cursor_fields}}};",
        *([] if loader.is_async else [f"  struct Raw {{ {raw_fields}}};"]),
        "};",
    )

    names = {piece.batch: "batch", piece.outer: "outer", piece.k: "k"}
    signature = f"{name}::Cursor locate({name}, int batch, {parameter(piece.outer, 'outer')}, int k)"
    with problem.method(signature, names) as body:
        body.declare(held)
        body.line(f"return {{{', '.join(body.stored(e) if e.op == 'fetch' else body.value(e) for e in held)}}};")

    names = {expr: f"at.{field}" for expr, field in fields.items()} | {piece.k_tile: "k_tile"}
    parameters = f"const {name}::Cursor& at, int k_tile"
    if loader.is_async:
        with problem.method(f"Source<{name}::Element> source({parameters})", names) as body:
            if any(varies(index, piece.k_tile) for index in loads_in(roots)):
                body.line("if (k_tile >= k_tiles()) return {};  // the pipeline runs ahead of the last index")
            body.declare(roots)
            body.line(f"return {{{body.pointer(piece.value.value, roots[0])}, {body.value(roots[1])}}};")
        return
    with problem.method(f"{name}::Raw fetch({parameters})", names) as body:
        body.line(f"{name}::Raw raw;")
        for i, read in enumerate(reads):
            read.emit(body, f"raw.data{i}", piece.lane, read.words)
        body.line("return raw;")
    result = f"Vec<{name}::Element, {loader.width}>"
    with problem.method(f"{result} transform({parameters}, const {name}::Raw& raw)", names) as body:
        data = [f"data{i}" if read.words else f"raw.data{i}" for i, read in enumerate(reads)]
        for read, held_in in zip(reads, data, strict=True):
            if read.words:
                body.line(f"const auto {held_in} = bit_cast<{read.ctype}>(raw.{held_in});")
            body.names[read.fetch] = held_in + read.subscript(piece.lane)
        if reads and roots[0] is reads[0].fetch and reads[0].is_in_lane_order(piece.lane):
            body.line(f"return {data[0]};")
            return
        body.line(f"{result} piece;")
        with body.lanes(piece.lane, roots):
            body.line(f"piece[lane] = {body.stored(roots[0])};")
        body.line("return piece;")


@attrs.frozen
class _Read:
    """A fetch that waits in registers: one element, a vector, or an element per lane."""

    fetch: Expr
    start: Expr = ZERO
    count: int = 1
    position: Expr | None = None  # of each lane's element in the vector, if it is read as one
    indices: tuple[_Read, ...] = ()  # vectors of data that say where each lane's element is

    @staticmethod
    def of(fetch: Expr, piece: Piece) -> _Read:
        if not varies(fetch, piece.lane):
            return _Read(fetch)
        access = vector_access(fetch.value, fetch.args[0], fetch.args[1], piece.lane)
        if access is None:
            inner = (_Read.of(index, piece) for index in _outermost_fetches(fetch.args, piece))
            vectors = tuple(read for read in inner if read.position is not None)
            return _Read(fetch, count=piece.lane.extent.value, indices=vectors)
        return _Read(fetch, _regroup(access.start, (piece.k_tile,)), access.count, access.position)

    @property
    def uses(self) -> tuple[Expr, ...]:
        return self.fetch.args if self.position is None else self.fetch.args[1:]

    @property
    def ctype(self) -> str:
        element = STORED_TYPES[self.fetch.dtype]
        return element if self.count == 1 else f"Vec<{element}, {self.count}>"

    @property
    def words(self) -> str | None:
        """The type in which a vector of bytes waits. As it is, each byte would take a register."""
        are_bytes = self.position is not None and dtypes.size_of(self.fetch.dtype) == 1
        return f"Vec<u32, {self.count // 4}>" if are_bytes and self.count >= 4 else None

    def is_in_lane_order(self, lane: Expr) -> bool:
        return self.count == lane.extent.value and self.position in (None, lane)

    def subscript(self, lane: Expr) -> str:
        if self.position is None:
            return "" if self.count == 1 else "[lane]"
        return f"[{Body(str, {lane: 'lane'}).text(self.position).code}]"

    def emit(self, body: Body, target: str, lane: Expr, words: str | None = None) -> None:
        if self.position is not None:
            vector = body.load_vector(self.fetch.value, self.start, self.count, self.fetch.args[1])
            body.line(f"{target} = {f'bit_cast<{words}>({vector})' if words else vector};")
        elif self.count == 1:
            body.line(f"{target} = {body.stored(self.fetch)};")
        else:
            # Not body.lanes, whose vectors would start at sums that the cursor does not hold.
            vectors = {index: body.fresh("indices") for index in self.indices}
            for index, name in vectors.items():
                index.emit(body, f"const auto {name}", lane)
            with body.loop(lane, "lane", unroll=0):
                body.names.update({index.fetch: name + index.subscript(lane) for index, name in vectors.items()})
                body.line(f"{target}[lane] = {body.stored(self.fetch)};")


def _flag(value: bool) -> str:
    return "true" if value else "false"


def _field_stem(expr: Expr) -> str:
    return {INDEX: "index", BOOL: "ok"}.get(expr.dtype, "value")


def _stored_type(expr: Expr) -> str:
    return STORED_TYPES[expr.dtype] if expr.op == "fetch" else value_type(expr)


def _outermost_fetches(roots: Sequence[Expr], piece: Piece) -> list[Expr]:
    """The reads to start a k-tile ahead. Of a look-up in a small table that is the code, not the entry."""

    def is_read(expr: Expr) -> bool:
        return expr.op == "fetch" and not is_look_up(expr, piece.lane)

    parts = postorder(roots, lambda expr: expr.has_load and not is_read(expr))
    return [expr for expr in parts if is_read(expr) and varies_with_any(expr, (piece.k_tile, piece.lane))]


def is_look_up(fetch: Expr, lane: Expr) -> bool:
    """Whether each lane has a code of its own for an entry of a small table."""
    has_codes = any(varies(code, lane) for code in loads_in(fetch.args[:1]))
    return has_codes and bounds(fetch.value.size)[1] <= _LARGEST_TABLE


def _invariants(roots: Sequence[Expr], moving: Sequence[Expr], uses: dict[Expr, tuple[Expr, ...]]) -> list[Expr]:
    """The largest parts of `roots` that the set-up can compute. `uses` overrides a node's arguments."""
    roots = [*roots, *(part for parts in uses.values() for part in parts)]
    parts = postorder(roots, lambda expr: varies_with_any(expr, moving) and expr not in uses)
    return [e for e in parts if e.op not in ("const", "dim", "size", "scalar") and not varies_with_any(e, moving)]


def _regroup(root: Expr, moving: Sequence[Expr]) -> Expr:
    """Bracket together the terms of each sum that do not move, so that they are added up once."""
    done: dict[Expr, Expr] = {}

    def total(form: Linear) -> Expr:
        changing, fixed = form.split(lambda atom, _: varies_with_any(atom, moving))
        result = Linear(fixed.terms).to_expr()
        for atom, coefficient in changing.ordered():
            term = visit_arguments(atom) * abs(coefficient)
            result = result + term if coefficient > 0 else result - term
        return result + form.constant if form.constant >= 0 else result - -form.constant

    def visit_arguments(expr: Expr) -> Expr:
        return expr if expr.op == "axis" else with_args(expr, [visit(arg) for arg in expr.args])

    def visit(expr: Expr) -> Expr:
        if expr not in done:
            form = margin(expr)
            if not varies_with_any(expr, moving):
                done[expr] = expr
            elif expr.dtype == INDEX:
                done[expr] = total(linear(expr))
            elif form is None:
                done[expr] = visit_arguments(expr)
            elif form.ordered()[0][1] > 0:  # both ends of a range then test one sum
                done[expr] = binary("le", const(-form.constant), total(Linear(form.terms)))
            else:
                done[expr] = binary("le", total(Linear(form.terms) * -1), const(form.constant))
        return done[expr]

    root = simplify(root)
    for expr in postorder([root], lambda expr: expr.dtype != INDEX):  # arguments first keeps the recursion shallow
        visit(expr)
    return done[root]
