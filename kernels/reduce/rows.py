"""Fills reduce/rows.cuh."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import attrs

from lightsched.analysis.fusion.rows import Pass, Rows
from lightsched.analysis.index.addresses import Store, at
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.index.vectors import VECTOR_BYTES, VectorAccess, varies
from lightsched.ir import dtypes
from lightsched.ir.expr import ONE, TRUE, ZERO, Buffer, Expr, axis, binary
from lightsched.kernels.codegen.body import Body, variable
from lightsched.kernels.codegen.names import total_stem, value_stem
from lightsched.kernels.codegen.problem import Problem, parameter
from lightsched.kernels.codegen.syntax import STORED_TYPES, index_type, value_type
from lightsched.kernels.pointwise.elementwise import Part, add_parts
from lightsched.plan import Footprint, Launch
from lightsched.target.target import REGISTERS_PER_SM


@attrs.frozen
class ChunkLoad:
    """A fetch over all lanes of a step: one vector or one element for each point of `repeats`."""

    fetch: Expr
    vector: VectorAccess | None
    repeats: tuple[Expr, ...]

    @property
    def access_bytes(self) -> int:
        return dtypes.size_of(self.fetch.dtype) * (self.vector.count if self.vector else 1)

    @property
    def register_bytes(self) -> int:
        total = max(self.access_bytes, 4)
        for lane in self.repeats:
            total *= lane.extent.value
        return total


@attrs.frozen
class PassPlan:
    per_row: tuple[Expr, ...]  # values that are the same all along a row, computed once before the pass
    kept: tuple[Expr, ...]  # values of a step that a later pass takes from registers
    is_packed_across: bool  # a word is packed across the contiguous axis, so the other lane's loop goes inside


@attrs.frozen
class RowTile:
    """Rows in the terms of one thread, which takes `row_lane` rows and `column_lane` columns at each step."""

    work: Rows  # over the four axes below
    across: bool  # whether memory is contiguous from row to row, not along a row
    row: Expr
    row_lane: Expr
    step: Expr
    column_lane: Expr
    point: dict[Expr, Expr]  # the original axes, in terms of those four
    exists: Expr  # false in lanes past the last row, which repeat that row
    loads: tuple[ChunkLoad, ...] = ()
    staged: tuple[ChunkLoad, ...] = ()  # copied to shared memory first
    pass_plans: tuple[PassPlan, ...] = ()
    gathered: tuple[tuple[Expr, ...], ...] = ()  # for each of the first passes, the partial totals of one split
    turned: tuple[Buffer, ...] = ()  # of the column stores: those that are contiguous along the other lane

    @property
    def traversals(self) -> list[list[Expr]]:
        """What each traversal of the row evaluates: the passes' terms, then the stores for each column."""
        stores = [expr for store in self.work.column_stores for expr in store.expressions]
        return [*(list(each.terms) for each in self.work.passes), *([stores] if stores else [])]

    @property
    def lanes(self) -> tuple[Expr, Expr]:
        """The lane along which memory is contiguous, then the other."""
        return (self.row_lane, self.column_lane) if self.across else (self.column_lane, self.row_lane)

    @property
    def columns(self) -> tuple[Expr, Expr]:
        return self.step, self.column_lane

    def place(self, store: Store) -> Store:
        """A store that is made once for each row, in the terms of this tile."""
        store = store.at(self.point)
        return attrs.evolve(store, guard=simplify(binary("and", store.guard, self.exists)))


@attrs.frozen(kw_only=True)
class RowThreads:
    """How threads share the rows. The expressions are constants or dims."""

    threads: int
    row_bits: Expr  # a row has 2**row_bits threads
    tiles: Expr  # blocks that it takes to give each row its threads
    splits: Expr = ONE  # blocks that share a row
    held: int = 0  # steps that a thread keeps in registers
    unroll: int = 0  # further steps that it loads at once; 0 if there are none
    resident: int = 0  # blocks that must fit an SM
    on_host: dict[Expr, Expr] = attrs.Factory(dict)  # what each of those dims stands for


def split_axis(sharing: RowThreads) -> Expr:
    return axis("split", sharing.splits)


def _exchange_words(tile: RowTile, sharing: RowThreads) -> int:
    """Shared memory in which the warps of each row exchange one pass's totals."""
    warps = sharing.threads // 32
    is_known = sharing.row_bits.op == "const"
    count = sharing.threads >> sharing.row_bits.value if is_known else sharing.threads
    if warps == 1 or (is_known and sharing.row_bits.value <= (0 if tile.across else 5)):
        return 0
    words = max(sum(-(-dtypes.size_of(total.dtype) // 4) for total in each.totals) for each in tile.work.passes)
    return words * tile.row_lane.extent.value * warps * (min(count, 32) if tile.across else 1)


def _staged_pieces(tile: RowTile, load: ChunkLoad) -> int:
    """Room for one staged operand, with the most padding that reduce/rows.cuh gives it."""
    return load.access_bytes // VECTOR_BYTES * (tile.step.extent.value + 12)


def _first_staged_piece(tile: RowTile, sharing: RowThreads) -> int:
    return -(-_exchange_words(tile, sharing) * min(len(tile.work.passes), 2) // 4)


def shared_bytes(tile: RowTile, sharing: RowThreads) -> int:
    return VECTOR_BYTES * (_first_staged_piece(tile, sharing) + sum(_staged_pieces(tile, load) for load in tile.staged))


def emit_reduce(tile: RowTile, sharing: RowThreads, partials: Sequence[Store], borders: Sequence[Part]) -> Launch:
    """`partials` are stored in place of the row's own stores whenever there are several splits."""
    if sharing.splits.op == "const" and partials:
        tile = attrs.evolve(tile, work=attrs.evolve(tile.work, row_stores=()))
    stores = [*tile.work.row_stores, *tile.work.column_stores, *partials, *(s for part in borders for s in part.stores)]
    terms = [*tile.gathered, *(each.terms for each in tile.work.passes[len(tile.gathered) :])]
    problem = Problem(stores, [term for each in terms for term in each], sharing.on_host)
    _Emitter(problem, tile, sharing).emit(partials)
    blocks, statements = simplify(sharing.tiles * sharing.splits), ["reduce_rows(problem);"]
    if borders:
        blocks = simplify(blocks + add_parts(problem, borders, sharing.threads, "border", "thread_index()"))
        statements = [
            "const u32 reducing = problem.tiles() * problem.splits();",
            "if (problem.block_index() < reducing) reduce_rows(problem);",
            "else problem.border(problem.block_index() - reducing);",
        ]
    registers = min(REGISTERS_PER_SM // (sharing.threads * sharing.resident), 255) if sharing.resident else 64
    has_own_rows = sharing.splits is ONE and sharing.row_bits.op == "const"
    territory = problem.territory(tile.row, sharing.threads >> sharing.row_bits.value) if has_own_rows else None
    return problem.launch(
        statements,
        blocks=blocks,
        threads=sharing.threads,
        resident=sharing.resident,
        shared_bytes=shared_bytes(tile, sharing),
        headers=("reduce/rows.cuh",),
        footprint=Footprint(registers, problem.values, is_promised=bool(sharing.resident), territory=territory),
    )


class _Emitter:
    def __init__(self, problem: Problem, tile: RowTile, sharing: RowThreads) -> None:
        self.problem, self.tile, self.sharing = problem, tile, sharing
        self.row_lanes = [] if tile.row_lane.extent is ONE else [tile.row_lane]
        self.taken: Counter[tuple[str, str]] = Counter()
        stems = {
            total: total_stem(each.monoid, part, each.terms[part])
            for each in tile.work.passes
            for part, total in enumerate(each.totals)
        }
        self.total_names = {total: self._name("state", stem) for total, stem in stems.items()}
        self.totals = self._total_variables("state.")
        titles = [stems[each.totals[0]] for each in tile.work.passes] + ["store"] * bool(tile.work.column_stores)
        self.titles = [self._name("pass", title).title().replace("_", "") for title in titles]
        self.work = tile.work.at(self.totals)
        self.prepared = [[at(value, self.totals) for value in plan.per_row] for plan in tile.pass_plans]
        self.kept = [[at(value, self.totals) for value in plan.kept] for plan in tile.pass_plans]

        # Where the values that outlive a method are, and the members that hold them.
        self.places: dict[Expr, Expr] = {}
        self.members: dict[str, list[str]] = {"state": [], "chunk": []}
        for value in (value for plan in tile.pass_plans for value in plan.per_row):
            self._add_member("state", value_stem(value, stems), at(value, self.totals), [tile.row_lane])
        for load in tile.loads:
            self._add_member("chunk", problem.argument(load.fetch.value), load.fetch, load.repeats, load)
        for value in (value for values in self.kept for value in values):
            self._add_member("chunk", value_stem(value, stems), value, tile.lanes[::-1])

    def _name(self, owner: str, stem: str, joint: str = "_") -> str:
        self.taken[owner, stem] += 1
        return stem if self.taken[owner, stem] == 1 else f"{stem}{joint}{self.taken[owner, stem]}"

    def _total_variables(self, owner: str) -> dict[Expr, Expr]:
        return {total: variable(owner + name, total.dtype, *self.row_lanes) for total, name in self.total_names.items()}

    def _add_member(
        self, owner: str, stem: str, value: Expr, lanes: Sequence[Expr], load: ChunkLoad | None = None
    ) -> None:
        name = self._name(owner, stem, "_v" if load else "_")
        subscripts = [lane for lane in lanes if varies(value, lane)]
        extents = "".join(f"[{lane.extent.value}]" for lane in subscripts)
        ctype = STORED_TYPES[value.dtype] if value.op == "fetch" else value_type(value)
        if load and load.vector:
            ctype, subscripts = f"Packed<{ctype}, {load.vector.count}>", [*subscripts, load.vector.position]
        self.members[owner].append(f"  {ctype} {name}{extents};")
        self.places[value] = variable(f"{owner}.{name}", value.dtype, *subscripts)

    def emit(self, partials: Sequence[Store]) -> None:
        self._constants(bool(partials))
        self.problem.members(*(f"using {title}Pass = Pass<{number}>;" for number, title in enumerate(self.titles)))
        titles = self.titles[: len(self.work.passes)]
        for title, each in zip(titles, self.work.passes, strict=True):
            self._totals(f"{title}Totals", each)
        self._struct(f"State : {', '.join(f'{title}Totals' for title in titles)}", self.members["state"])
        self.problem.members(
            *(f"static LS_DEVICE {t}Totals& totals({t}Pass, State& state) {{ return state; }}" for t in titles)
        )
        self._struct("Chunk", self.members["chunk"])
        self._load()
        known = [load.fetch for load in self.tile.loads]
        for number, title in enumerate(self.titles):
            self._begin(number, known)
            known += self.prepared[number]
            if self.kept[number]:
                with self._step_method(f"cache({title}Pass, Chunk& chunk, const State& state", known) as body:
                    self._assign(body, self.kept[number])
                known += self.kept[number]
            if number < len(self.tile.gathered):
                self._gather(number)
            elif number < len(self.work.passes):
                with self._step_method(f"accumulate({title}Pass, const Chunk& chunk, State& state", known) as body:
                    self._accumulate(body, number)
        if self.work.column_stores:
            opening = "store_columns(const Chunk& chunk, const State& state"
            with self._step_method(opening, known) as body:
                self._store_columns(body)
        if self.work.row_stores:
            self._row_method("store_row", self.work.row_stores)
        if partials:
            self._row_method("store_partial", [store.at(self.totals) for store in partials], split_axis(self.sharing))

    def _struct(self, heading: str, members: Sequence[str]) -> None:
        self.problem.members(*([f"struct {heading} {{", *members, "};"] if members else [f"struct {heading} {{}};"]))

    def _constants(self, stores_partial: bool) -> None:
        tile, sharing = self.tile, self.sharing
        rows, steps = tile.row.extent, tile.step.extent
        spare_rows, whole_rounds = True, False
        if sharing.row_bits.op == "const":
            spare_rows = simplify(rows % (sharing.threads >> sharing.row_bits.value)) is not ZERO
            if sharing.splits.op == steps.op == "const" and sharing.unroll:
                stride = sharing.splits.value << sharing.row_bits.value
                whole_rounds = (steps.value - sharing.held * stride) % (sharing.unroll * stride) == 0
        overshoot = 2**30  # more than any round of steps
        step_type = "u32" if overshoot <= bounds(steps)[1] < 2**31 else index_type(bounds(steps)[1] + overshoot)
        self.problem.members(
            f"using Row = {index_type(bounds(rows)[1] + sharing.threads)};", f"using Step = {step_type};"
        )
        caches = ", ".join(str(bool(values)).lower() for values in self.kept)
        self.problem.members(f"static constexpr bool CACHES[] = {{{caches}}};")
        self.problem.constants(
            ACROSS=tile.across,
            SPLIT=sharing.splits is not ONE,
            STORES_PARTIAL=stores_partial,
            STORES_ROW=bool(self.work.row_stores),
            STORES_COLUMNS=bool(self.work.column_stores),
            HAS_SPARE_ROWS=spare_rows,
            WHOLE_ROUNDS=whole_rounds,
            THREADS=sharing.threads,
            THREAD_BITS=sharing.threads.bit_length() - 1,
            ROWS=tile.row_lane.extent.value,
            PASSES=len(self.work.passes),
            GATHERED=len(tile.gathered),
            HELD=sharing.held,
            UNROLL=sharing.unroll,
            EXCHANGE_WORDS=_exchange_words(tile, sharing),
        )
        self.problem.sizes(
            rows=rows, steps=steps, log2_threads_per_row=sharing.row_bits, tiles=sharing.tiles, splits=sharing.splits
        )
        first = _first_staged_piece(tile, sharing)
        for number, load in enumerate(tile.staged):
            assert load.vector is not None
            ctype = STORED_TYPES[load.fetch.dtype]
            self.problem.members(
                f"using Staged{number} = Staged<{ctype}, {load.vector.count}, {steps.value}, {first}>;"
            )
            first += _staged_pieces(tile, load)

    def _totals(self, name: str, each: Pass) -> None:
        monoid, extent = each.monoid, "[ROWS]" if self.row_lanes else ""
        own, mine, theirs = (
            [self._total_variables(owner)[total] for total in each.totals] for owner in ("", "mine.", "other.")
        )
        if self.row_lanes:
            loop = f"    for (int r = 0; r < ROWS; ++r) {', '.join(f'f({part.value}[r])' for part in own)};"
            visit = ["  template <class F> LS_DEVICE void each(F f) {", "#pragma unroll", loop, "  }"]
        else:
            visit = [f"  template <class F> LS_DEVICE void each(F f) {{ {' '.join(f'f({p.value});' for p in own)} }}"]
        self.problem.members(
            f"struct {name} {{",
            f"  static constexpr bool COMMUTES = {str(monoid.is_simple).lower()};",
            *(f"  {value_type(part)} {part.value}{extent};" for part in own),
            *visit,
            "};",
        )
        with self.problem.method(f"void merge({name}& mine, const {name}& other)", {}) as body:
            body.assign_lanes(self.tile.row_lane, mine, monoid.combine(mine, theirs))

    def _load(self) -> None:
        row, step = self.tile.row, self.tile.step
        signature = f"void load(Chunk& chunk, {parameter(row, 'row')}, {parameter(step, 'step')})"
        with self.problem.method(signature, {row: "row", step: "step"}) as body:
            for load in self.tile.loads:
                with self._loops(body, load.repeats):
                    place, guard = self.places[load.fetch], load.fetch.args[1]
                    if load.vector is None:
                        body.line(f"{body.value(place)} = {body.stored(load.fetch)};")
                        continue
                    vector = body.value(variable(place.value, place.dtype, *load.repeats))
                    valid = "" if guard is TRUE else f", {body.value(guard)}"
                    body.line(f"{vector}.load({body.pointer(load.fetch.value, load.vector.start)}{valid});")

    def _begin(self, number: int, known: Sequence[Expr]) -> None:
        row = self.tile.row
        signature = f"void begin({self.titles[number]}Pass, State& state, {parameter(row, 'row')})"
        with self.problem.method(signature, {row: "row"}) as body:
            body.hold({value: self.places[value] for value in known if self.places[value].value.startswith("state")})
            for place, load in enumerate(self.tile.staged if number == 0 else ()):
                assert load.vector is not None
                source = body.pointer(load.fetch.value, at(load.vector.start, {self.tile.step: ZERO}))
                body.line(f"Staged{place}::copy(*this, {source});")
            values = {self.places[value]: value for value in self.prepared[number]}
            if number < len(self.work.passes):
                each = self.work.passes[number]
                values |= zip(map(self.totals.__getitem__, each.totals), each.monoid.identity, strict=True)
            if values:
                with body.lanes(self.tile.row_lane, values.values()):
                    for target, value in values.items():
                        code = body.stored(value) if value.op == "fetch" else body.value(value)
                        body.line(f"{body.value(target)} = {code};")

    @contextmanager
    def _step_method(self, opening: str, known: Sequence[Expr]) -> Iterator[Body]:
        row, step = self.tile.row, self.tile.step
        signature = f"void {opening}, {parameter(row, 'row')}, {parameter(step, 'step')})"
        with self.problem.method(signature, {row: "row", step: "step"}) as body:
            body.hold({value: self.places[value] for value in known})
            for number, load in enumerate(self.tile.staged):
                assert load.vector is not None
                body.line(f"const auto staged{number} = Staged{number}::read(shared_memory(), step);")
                body.hold({load.fetch: variable(f"staged{number}", load.fetch.dtype, load.vector.position)})
            yield body

    def _accumulate(self, body: Body, number: int) -> None:
        each = self.work.passes[number]
        totals = [self.totals[total] for total in each.totals]
        inner, outer = self.tile.lanes[:: -1 if self.tile.pass_plans[number].is_packed_across else 1]
        with self._loops(body, [outer]):
            body.assign_lanes(inner, totals, each.monoid.combine(totals, each.terms))

    def _gather(self, number: int) -> None:
        each, row, split = self.work.passes[number], self.tile.row, split_axis(self.sharing)
        totals = [self.totals[total] for total in each.totals]
        signature = f"void gather({self.titles[number]}Pass, State& state, {parameter(row, 'row')}, int split)"
        with self.problem.method(signature, {row: "row", split: "split"}) as body:
            body.assign_lanes(self.tile.row_lane, totals, each.monoid.combine(totals, self.tile.gathered[number]))

    def _store_columns(self, body: Body) -> None:
        for is_turned, (inner, outer) in (False, self.tile.lanes), (True, self.tile.lanes[::-1]):
            if stores := [each for each in self.work.column_stores if (each.buffer in self.tile.turned) == is_turned]:
                with self._loops(body, [outer]):
                    body.store_lanes(inner, stores)

    def _assign(self, body: Body, values: Sequence[Expr]) -> None:
        with self._loops(body, self.tile.lanes[1:]):
            body.assign_lanes(self.tile.lanes[0], [self.places[value] for value in values], values)

    def _row_method(self, name: str, stores: Sequence[Store], *further: Expr) -> None:
        names = {self.tile.row: "row", **{each: each.value for each in further}}
        signature = f"void {name}(const State& state, {', '.join(parameter(*item) for item in names.items())})"
        with self.problem.method(signature, names) as body:
            body.store_lanes(self.tile.row_lane, stores)

    @contextmanager
    def _loops(self, body: Body, lanes: Sequence[Expr]) -> Iterator[None]:
        with ExitStack() as loops:
            for lane in lanes:
                if lane.extent is not ONE:
                    loops.enter_context(body.loop(lane, "r" if lane is self.tile.row_lane else "c", unroll=0))
            yield
