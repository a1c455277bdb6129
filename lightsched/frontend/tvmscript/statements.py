"""Walk the body of one TVMScript function and record its stores."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, cast

import attrs

from lightsched.analysis.index.simplify import conjuncts, linear
from lightsched.errors import Error, Location
from lightsched.frontend import value as scalar
from lightsched.frontend.chains import shallow
from lightsched.frontend.names import Names
from lightsched.frontend.tvmscript.bodies import init_first, mutable_locals
from lightsched.frontend.tvmscript.declarations import (
    BufferType,
    Declarations,
    Handle,
    Local,
    ScalarsAreSizes,
    View,
    declare_size,
)
from lightsched.frontend.tvmscript.expansion import count_statements
from lightsched.frontend.tvmscript.expressions import (
    Annotation,
    Api,
    Declaration,
    Scope,
    as_sequence,
    call_with,
    constant_truth,
    element_type,
    unpack,
)
from lightsched.frontend.tvmscript.helpers import Helper
from lightsched.frontend.tvmscript.lowering import lower
from lightsched.frontend.tvmscript.placement import upper_bound
from lightsched.frontend.tvmscript.stores import Block, Loop, Recording, Snapshot, Store, Variable
from lightsched.frontend.value import Value, as_condition, as_index, as_value, describe
from lightsched.ir import expr as ir
from lightsched.ir import limits
from lightsched.ir.dtypes import FLOATS
from lightsched.ir.expr import FALSE, ZERO, Expr, symbols_of
from lightsched.ir.function import Function
from lightsched.ir.scatters import as_scatter
from lightsched.ir.traverse import substitute

_BLOCKS = ("block", "sblock")
_SCHEDULED_LOOPS = ("parallel", "vectorized", "unroll")
_LOOPS = ("grid", "range", "serial", "thread_binding", *_SCHEDULED_LOOPS)
_THREAD_BINDINGS = ("thread_binding", "launch_thread", "env_thread")
# A loop over blocks says only that its iterations are independent. Hand-written kernels put one around plain loops.
_BLOCK_INDICES = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
# Hints and promises, which do not change what is computed.
_IGNORED = ("reads", "writes", "func_attr", "func_name", "func_ret", "block_attr", "sblock_attr", "attr", "assume")
_AXIS_KINDS = {"spatial": "S", "S": "S", "reduce": "R", "R": "R", "opaque": "opaque", "scan": "scan"}


@attrs.frozen
class _Context:
    """What surrounds a statement."""

    loops: tuple[Loop, ...] = ()
    guards: tuple[Expr, ...] = ()
    block: Block | None = None
    reduce_axes: frozenset[Expr] = frozenset()  # of the innermost block
    spatial_axes: frozenset[Expr] = frozenset()  # of all blocks
    skipped: frozenset[Expr] = frozenset()  # in an init: the reduction's axes, which it does not repeat over
    is_init: bool = False
    depth: int = 0


def read_function(name: str, definition: ast.FunctionDef, file: str, scope: Scope) -> Function:
    sizes: set[str] = set()
    while True:
        try:
            return _Reader(file, scope, sizes).read(name, definition)
        except ScalarsAreSizes as found:
            sizes |= found.names


def _already_scheduled(what: str, location: Location | None = None) -> Error:
    return Error(f"{what} shows that this function is already scheduled; pass the unscheduled one", location)


class _Reader(Declarations):
    def __init__(self, file: str, scope: Scope, sizes: set[str]) -> None:
        super().__init__(file, scope, sizes)
        self._recording = Recording()
        self._context = _Context()
        self._scheduled: Error | None = None
        self._mutable: dict[ast.Name, ast.Name] = {}

    def read(self, name: str, definition: ast.FunctionDef) -> Function:
        location = self.location(definition)
        try:
            self.statements_left += count_statements(definition, self.scope)
            self.declare_parameters(definition)
            self._run_function(definition)
            parameters: dict[str, Variable | Expr] = {}
            for key, parameter in self.parameters.items():
                if isinstance(parameter, Handle):
                    raise Error(f"no T.match_buffer gives {parameter} a shape")
                public = self.parameter_names.get(key, key)
                parameters[key if public in parameters or public in self.parameters else public] = parameter
            function = lower(name, parameters, self._recording, location)
        except Error as error:
            raise Error(error.cause, error.location or location) from None
        # TVM's own scatters have parallel loops before any schedule.
        if self._scheduled and not any(map(as_scatter, function.stages)):
            raise self._scheduled
        return function

    def _on_Name(self, node: ast.Name) -> Any:
        found = super()._on_Name(node)
        return self.subscript(found, ()) if isinstance(found, Local) else found

    def subscript(self, owner: Any, key: Any) -> Any:
        if not isinstance(owner, View):
            return super().subscript(owner, key)
        snapshot = Snapshot(owner.variable, owner.variable.version, self._context.loops)
        return Value(self._recording.load(snapshot, owner.indices(key)))

    @contextlib.contextmanager
    def _nested(self, scope: Scope | None = None, **changes: Any) -> Iterator[None]:
        outer = self.scope, self._context
        if self._context.depth >= limits.MAX_STATEMENT_DEPTH:
            raise Error(f"statements are nested more than {limits.MAX_STATEMENT_DEPTH} deep, which is the limit")
        self.scope = (self.scope if scope is None else scope).new_child()
        self._context = attrs.evolve(self._context, depth=self._context.depth + 1, **changes)
        try:
            yield
        finally:
            self.scope, self._context = outer

    def _run_function(self, definition: ast.FunctionDef) -> None:
        self._mutable |= mutable_locals(definition.body, self.api_path)
        self._run(definition.body)

    def _run(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            try:
                self.count_statement()
                handler = getattr(self, f"_run_{type(statement).__name__}", None)
                if handler is None:
                    raise Error(f"`{type(statement).__name__.lower()}` statements are not supported")
                handler(statement)
            except Error as error:
                raise error if error.location else Error(error.cause, self.location(statement)) from None
            except RecursionError:
                raise Error("the code is nested too deeply", self.location(statement)) from None

    def _run_Pass(self, _: ast.stmt) -> None:
        pass

    _run_Assert = _run_Pass

    def _run_FunctionDef(self, node: ast.FunctionDef) -> None:
        if not any(self.api_path(decorator) in ("macro", "inline") for decorator in node.decorator_list):
            raise Error("a function inside a function must be a T.macro or T.inline")
        self.scope[node.name] = self.define(node, is_macro=True)

    def _run_Expr(self, node: ast.Expr) -> None:
        call = node.value
        if isinstance(call, ast.Constant):
            return
        if not isinstance(call, ast.Call):
            raise Error(f"{describe(self.evaluate(call))} is computed but not stored")
        path = self.api_path(call)
        if path in _IGNORED:
            self._check_attributes(call)
        elif path == "where":
            condition = call_with(lambda predicate: as_condition(predicate), "T.where", *self.arguments(call))
            self._context = attrs.evolve(self._context, guards=self._guarded(condition))
        elif path == "evaluate":
            self.arguments(call)
        elif path == "buffer_store":
            call_with(
                lambda buffer, value, indices: self._store(buffer, indices, value, node), path, *self.arguments(call)
            )
        elif path is None and isinstance(macro := self.evaluate(call.func), Helper):
            self._expand(macro, call)
        else:
            raise Error(f"{describe(self.evaluate(call))} is computed but not stored")

    def _check_attributes(self, call: ast.Call) -> None:
        for argument in call.args:
            for key in argument.keys if isinstance(argument, ast.Dict) else [argument]:
                if isinstance(key, ast.Constant) and key.value in ("thread_extent", "virtual_thread"):
                    raise _already_scheduled(f"the attribute {key.value!r}")

    def _expand(self, macro: Helper, call: ast.Call) -> None:
        if not macro.is_macro:
            raise Error(f"{macro} is called as a statement, so it must be a T.macro or T.inline")
        arguments = macro.bind(*self.arguments(call))
        with self._nested(macro.scope):
            self.scope.update(arguments)
            self._run_function(macro.definition)

    def _guarded(self, condition: Expr) -> tuple[Expr, ...]:
        return (*self._context.guards, *conjuncts(shallow(condition)))

    def _run_If(self, node: ast.If) -> None:
        test = self.evaluate(node.test)
        condition = as_condition(test if isinstance(test, Value) else constant_truth(test))
        for body, holds in ((node.body, condition), (node.orelse, ir.unary("not", condition))):
            if body and holds is not FALSE:
                with self._nested(guards=self._guarded(holds)):
                    self._run(body)

    def _run_For(self, node: ast.For) -> None:
        path = self.api_path(node.iter)
        if not isinstance(node.iter, ast.Call) or path not in _LOOPS or node.orelse:
            raise Error("a loop must run over range, T.serial or T.grid")
        if path in _SCHEDULED_LOOPS:
            self._scheduled = self._scheduled or _already_scheduled(f"T.{path}", self.location(node))
        keywords = [keyword for keyword in node.iter.keywords if keyword.arg != "annotations"]
        args, named = self.arguments(ast.Call(node.iter.func, node.iter.args, keywords))
        if path == "grid" and not named:
            ranges = [
                (*extent, 1) if isinstance(extent, tuple) and len(extent) == 2 else (0, extent, 1) for extent in args
            ]
        else:
            ranges = [call_with(_block_range if path == "thread_binding" else _range, str(path), args, named)]
        names = _loop_names(node.target, len(ranges), takes_all=path == "grid")
        with self._nested():
            variables = tuple(self._open_loop(name, *bounds) for name, bounds in zip(names, ranges, strict=True))
            for target, variable in unpack(node.target, variables[0] if len(variables) == 1 else variables):
                self.scope[cast(ast.Name, target).id] = variable
            self._run(node.body)

    def _open_loop(self, name: str, start: Any, stop: Any, step: Any) -> Value:
        first, last, stride = (as_index(bound, "a loop's bound") for bound in (start, stop, step))
        if stride.op != "const" or stride.value == 0:
            raise Error("a loop's step must be a constant other than 0")
        span = last - first if stride.value > 0 else first - last
        extent = self.extent(Value(ir.ceil_div(span, abs(stride.value))))
        outer = self._context.loops
        if len(outer) >= limits.MAX_LOOPS:
            raise Error(f"more than {limits.MAX_LOOPS} loops are nested, which is the limit")
        if extent.op == "const":
            if extent.value > limits.MAX_ELEMENTS:
                raise Error(f"a loop has more than {limits.MAX_ELEMENTS:,} iterations, which is the limit")
            bound = extent = extent if extent.value >= 0 else ZERO
        else:
            bound = upper_bound(extent, [loop.axis for loop in outer])
        axis = ir.axis(Names(loop.axis.value for loop in outer).claim(name), bound)
        self._context = attrs.evolve(self._context, loops=(*outer, Loop(axis, extent)))
        wide = any(as_value(bound).dtype == "int64" for bound in (start, stop))
        return Value(first + axis * stride, "int64" if wide else "int32")

    def _run_With(self, node: ast.With) -> None:
        call, target = node.items[0].context_expr, node.items[0].optional_vars
        path = self.api_path(call)
        body = [ast.copy_location(ast.With(node.items[1:], node.body), node)] if node.items[1:] else node.body
        if path in _THREAD_BINDINGS:
            raise _already_scheduled(f"T.{path}")
        if not isinstance(call, ast.Call) or path not in (*_BLOCKS, "init", "attr", "LetStmt", "Assert"):
            raise Error("`with` must open T.block, T.sblock, T.init, T.attr or T.LetStmt")
        if path in _BLOCKS:
            name = call_with(lambda name="", no_realize=False: name, f"T.{path}", *self.arguments(call))
            if not isinstance(name, str):
                raise Error(f"a block's name must be text, not {describe(name)}")
            block = None if name == "root" and not self._context.loops else Block(name)
            with self._nested(block=block, reduce_axes=frozenset()):
                self._run(init_first(body, self.api_path))
        elif path == "init":
            if self._context.block is None:
                raise Error("T.init must be inside a block")
            with self._nested(is_init=True, skipped=self._context.reduce_axes):
                self._run(body)
        else:
            self._check_attributes(call)
            with self._nested():
                if path == "LetStmt":
                    target = target or next((keyword.value for keyword in call.keywords if keyword.arg == "var"), None)
                    if target is None or not call.args:
                        raise Error("expected `with T.LetStmt(value) as name`")
                    self._bind(target, self.evaluate(call.args[0]))
                self._run(body)

    def _run_Assign(self, node: ast.Assign) -> None:
        target, source = node.targets[0], node.value
        path = self.api_path(source) if isinstance(source, ast.Call) else None
        if isinstance(source, ast.Call) and path == "match_buffer" and isinstance(target, ast.Name):
            result = self.match_buffer(target.id, source)
        else:
            result = self.evaluate(source)
        for target in node.targets:
            self._bind(target, result)

    def _run_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is None:
            raise Error("a declaration needs a value")
        kind, result = self.evaluate(node.annotation), self.evaluate(node.value)
        if isinstance(kind, Annotation) and kind.path == "let":
            kind = kind.arguments
        if isinstance(kind, Api | str) and kind != Api("let") and not isinstance(result, Declaration):
            result = scalar.convert(result, element_type(kind))
        self._bind(node.target, result)

    def _run_AugAssign(self, node: ast.AugAssign) -> None:
        self._bind(node.target, self.operate(node.op, self.evaluate(node.target), self.evaluate(node.value)))

    def call(self, path: str, node: ast.Call) -> Any:
        if path in _THREAD_BINDINGS:
            raise _already_scheduled(f"T.{path}")
        if path == "BufferLoad":
            return call_with(
                lambda buffer, indices: self.subscript(buffer, indices), "T.BufferLoad", *self.arguments(node)
            )
        if not path.startswith("axis."):
            return super().call(path, node)
        if self._context.block is None:
            raise Error(f"T.{path} must be inside a block")
        kind = path.removeprefix("axis.")
        if kind == "remap":
            return call_with(self._remap, "T.axis.remap", *self.arguments(node))
        if kind not in _AXIS_KINDS:
            raise Error(f"unknown kind of axis T.{path}")
        binding = call_with(lambda dom, binding, dtype=None: binding, f"T.{path}", *self.arguments(node))
        return self._block_axis(_AXIS_KINDS[kind], binding)

    def _remap(self, kinds: Any, bindings: Any, dtype: Any = None) -> Any:
        bindings = as_sequence(bindings)
        if not isinstance(kinds, str) or len(kinds) != len(bindings) or kinds.strip("SR"):
            raise Error(f"T.axis.remap needs one letter, S or R, for each of its {len(bindings)} loops")
        axes = tuple(map(self._block_axis, kinds, bindings))
        return axes[0] if len(axes) == 1 else axes

    def _block_axis(self, kind: str, binding: Any) -> Value:
        if kind == "scan":
            raise Error("scans are not supported")
        index = as_index(binding, "a block's axis")
        if kind == "R":
            axes = {symbol for symbol in symbols_of(index) if symbol.op == "axis"}
            self._context = attrs.evolve(self._context, reduce_axes=self._context.reduce_axes | axes)
        elif kind == "S":
            axes = {atom for atom in linear(index).terms if atom.op == "axis"}
            self._context = attrs.evolve(self._context, spatial_axes=self._context.spatial_axes | axes)
        return as_value(binding)

    def _bind(self, target: ast.expr, result: Any) -> None:
        if isinstance(target, ast.Subscript):
            self._store(self.evaluate(target.value), self.evaluate(target.slice), result, target)
        elif isinstance(target, ast.Tuple | ast.List):
            for part, one in unpack(target, result):
                self._bind(part, one)
        elif not isinstance(target, ast.Name):
            raise Error("only a name or an element of a buffer can be assigned to")
        elif isinstance(result, Declaration):
            self.scope[target.id] = declare_size(target.id, result.dtype)
        elif isinstance(result, BufferType) and result.allocates:
            self.scope[target.id] = self.new_view(target.id, result)
        elif target in self._mutable and isinstance(result, Value | int | float):
            self._assign_local(target, result)
        else:
            self.scope[target.id] = result

    def _assign_local(self, target: ast.Name, result: Any) -> None:
        dtype = as_value(result).dtype
        if self._mutable[target] is target:
            self.scope[target.id] = Local(target.id, Variable(target.id, (), dtype), ())
        local = self.scope.get(target.id)
        if not isinstance(local, Local):
            self.scope[target.id] = result
        elif dtype in FLOATS and local.dtype not in FLOATS:
            raise Error(f"{target.id!r} starts as {local.dtype} and cannot take a {dtype}; start it as a float")
        else:
            self._store(local, (), result, target)

    def _store(self, view: Any, key: Any, result: Any, node: ast.AST) -> None:
        if not isinstance(view, View):
            raise Error(f"{describe(view)} is not a buffer, and cannot be stored to")
        context, variable = self._context, view.variable
        indices = tuple(map(shallow, view.indices(key)))
        value = shallow(scalar.convert(result, variable.dtype).data)
        loops, guards = context.loops, context.guards
        if context.skipped:
            if any(not symbols_of(index).isdisjoint(context.skipped) for index in indices):
                raise Error(
                    f"a reduction axis indexes {view.name!r} in T.init; "
                    "an axis is marked R in place of S, or the loops are already scheduled"
                )
            value = substitute(value, dict.fromkeys(context.skipped, ZERO))
            loops = tuple(loop for loop in loops if loop.axis not in context.skipped)
            guards = tuple(guard for guard in guards if symbols_of(guard).isdisjoint(context.skipped))
        variable.version += 1
        self._recording.stores.append(
            Store(
                variable=variable,
                version=variable.version,
                indices=indices,
                value=value,
                loops=loops,
                guards=guards,
                block=context.block,
                reduce_axes=context.reduce_axes,
                spatial_axes=context.spatial_axes - context.reduce_axes,
                is_init=context.is_init,
                location=self.location(node),
            )
        )


def _loop_names(target: ast.expr, count: int, takes_all: bool) -> list[str]:
    """A name for each of `count` loops. Several share one in `for i, *rest in`, and in `for iters in T.grid`."""
    parts = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
    names: list[str] = []
    for part in parts:
        name = part.value if isinstance(part, ast.Starred) else part
        is_list = name is not part or (takes_all and part is target)
        names += [name.id] * (count - len(parts) + 1 if is_list else 1) if isinstance(name, ast.Name) else [""]
    if len(names) != count or not all(names) or isinstance(target, ast.Starred):
        raise Error(f"expected {count} plain loop variable{'s' * (count != 1)}")
    return names


def _block_range(start: Any, stop: Any = None, thread: Any = None) -> tuple[Any, Any, Any]:
    if thread is None and isinstance(stop, str):
        stop, thread = None, stop
    if not isinstance(thread, str) or thread not in _BLOCK_INDICES:
        raise _already_scheduled(f"T.thread_binding to {describe(thread)}")
    return _range(start, stop)


def _range(start: Any, stop: Any = None, step: Any = None) -> tuple[Any, Any, Any]:
    step = 1 if step is None else step
    return (0, start, step) if stop is None else (start, stop, step)
