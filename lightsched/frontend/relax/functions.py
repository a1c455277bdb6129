"""Follow a Relax function's calls, and inline the TensorIR functions that they reach into one function."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.verify import check_stages, verify
from lightsched.errors import Error, Location
from lightsched.frontend.inlining import Inliner
from lightsched.frontend.names import Distinct, Names
from lightsched.frontend.relax.calls import Calls
from lightsched.frontend.relax.types import SizeIsFixed, stand_ins
from lightsched.frontend.relax.values import (
    BoundWeights,
    Definition,
    Members,
    ScalarType,
    Shape,
    ShapeType,
    Tensor,
    TensorType,
    leaves,
)
from lightsched.frontend.tvmscript.declarations import ScalarsAreSizes
from lightsched.frontend.tvmscript.expressions import Declaration, unpack
from lightsched.frontend.value import Value, describe
from lightsched.ir import expr as ir
from lightsched.ir import limits
from lightsched.ir.dtypes import INTEGERS
from lightsched.ir.expr import Buffer, Expr
from lightsched.ir.function import Function, Parameter
from lightsched.ir.traverse import substitute

_CONTROL_FLOW = (
    "control flow cannot be part of one function: make each branch a function, and choose between them in Python; "
    "R.where picks between tensors"
)


@attrs.frozen(eq=False)
class Graph:
    """A Relax function, which is read when it is asked for."""

    name: str
    definition: Definition
    file: str
    weights: BoundWeights | None
    namesake: Location | None  # another function of this name

    def __call__(self) -> Function:
        if self.namesake:
            location = Location(self.file, self.definition.node.lineno)
            raise Error(f"{self.name!r} is already defined at {self.namesake}", location)
        sizes: set[str] = set()
        fixed: dict[Expr, Expr] = {}
        while True:
            try:
                return _Reader(self, sizes, fixed).read()
            except ScalarsAreSizes as found:
                sizes |= found.names
            except SizeIsFixed as found:
                fixed = {dim: substitute(size, {found.dim: found.size}) for dim, size in fixed.items()}
                fixed[found.dim] = found.size


def _least_stages(body: Sequence[ast.stmt], members: Members, counted: dict[str, int]) -> int:
    """The stages of the functions that are plainly called, so that too many are refused before any is inlined."""
    total = 0
    for statement in body:
        if isinstance(statement, ast.With):
            total += _least_stages(statement.body, members, counted)
        match getattr(statement, "value", None):
            case ast.Call(ast.Attribute(attr=call), [ast.Attribute(attr=name), *_]) if call.startswith("call_tir"):
                total += len(callee.stages) if isinstance(callee := members.functions.get(name), Function) else 0
            case ast.Call(ast.Attribute(ast.Name("cls"), name)):
                if name not in counted and isinstance(callee := members.functions.get(name), Definition):
                    counted[name] = 0  # one that calls itself is refused later
                    counted[name] = _least_stages(callee.node.body, members, counted)
                total += counted.get(name, 0)
    return total


class _Reader(Calls):
    def __init__(self, graph: Graph, sizes: set[str], fixed: Mapping[Expr, Expr]) -> None:
        super().__init__(graph.file, sizes, Inliner(), graph.weights)
        self._graph, self._fixed = graph, fixed
        self._parameter_names, self._dim_names = Names(), Names(sizes)
        self._inputs: list[tuple[Parameter, Tensor | None]] = []
        self._active: list[ast.FunctionDef] = []
        self.statements_left = limits.MAX_STATEMENTS

    def read(self) -> Function:
        definition, location = self._graph.definition, self.location(self._graph.definition.node)
        try:
            check_stages(_least_stages(definition.node.body, definition.members, {}))
            function = self._assemble(self.call_function(definition, None))
        except RecursionError:
            raise Error("the calls are nested too deeply", location) from None
        except Error as error:
            raise Error(error.cause, error.location or location) from None
        verify(function, checks_bounds=False)  # each TensorIR function has had its own checked
        return function

    def call_function(self, definition: Definition, args: Sequence[Any] | None) -> Any:
        """With no `args`, this is the outermost function, whose parameters become ours."""
        node, spec = definition.node, definition.node.args
        if node in self._active:
            raise Error(f"{definition} calls itself, and {_CONTROL_FLOW}")
        if spec.vararg or spec.kwarg or spec.defaults or spec.kwonlyargs or spec.posonlyargs:
            raise Error("a function may have only plain parameters, with no defaults", self.location(node))
        if args is not None and len(args) != len(spec.args):
            raise Error(f"{definition} takes {len(spec.args)} arguments, not {len(args)}")
        outer = self.scope, self._function_scope, self.definition, self.prefix
        self._active.append(node)
        try:
            self.definition, self.prefix = definition, "" if args is None else f"{self.name}."
            self.enter(definition)
            self._take_arguments(spec.args, args)
            if (result := self._run(node.body)) is None:
                raise Error(f"{definition} returns nothing", self.location(node))
            return result
        finally:
            self._active.pop()
            self.scope, self._function_scope, self.definition, self.prefix = outer

    def _take_arguments(self, parameters: Sequence[ast.arg], args: Sequence[Any] | None) -> None:
        # Scalars go first, because a shape may use one that comes later.
        for position, parameter in enumerate(parameters):
            if not isinstance(parameter.annotation, ast.Call) and isinstance(
                kind := self.type_of(parameter.annotation), ScalarType
            ):
                self.scope[parameter.arg] = self._scalar(parameter.arg, kind) if args is None else args[position]
        types = [self.type_of(parameter.annotation) for parameter in parameters]
        if args is None:
            self._name_dims(types)
            args = [self._declare(parameter.arg, kind) for parameter, kind in zip(parameters, types, strict=True)]
        self.match(list(zip(types, args, strict=True)))
        self.scope.update({parameter.arg: arg for parameter, arg in zip(parameters, args, strict=True)})

    def _name_dims(self, types: Sequence[Any]) -> None:
        for _, kind in leaves("", tuple(types)):
            extents = [kind.size] if isinstance(kind, ScalarType) else getattr(kind, "shape", None) or ()
            for stand_in in sorted(stand_ins(extents) - self.bound.keys(), key=lambda symbol: str(symbol.value)):
                self.bound[stand_in] = self._new_dim(stand_in.value)

    def _new_dim(self, name: str) -> Expr:
        dim = ir.dim(self._dim_names.claim(str(name)))
        return simplify(self._fixed.get(dim, dim))

    def _scalar(self, name: str, kind: ScalarType) -> Value:
        if name not in self._sizes or kind.dtype not in INTEGERS:
            return Value(ir.scalar(name, kind.dtype))
        self.passed_as_numbers.add(ir.dim(name))
        return Value(ir.dim(name), "int64")

    def _declare(self, name: str, kind: Any) -> Any:
        """The value of one of the outermost function's parameters. A tuple or a shape is several of ours."""
        if isinstance(kind, tuple):
            return tuple(self._declare(f"{name}_{position}", part) for position, part in enumerate(kind))
        if isinstance(kind, ScalarType):
            value = self._scalar(name, kind) if kind.size is None else Value(self.resolve(kind.size), "int64")
            self._add_scalar(name, value.expr)
            return value
        if kind is None or kind.shape is None or (isinstance(kind, TensorType) and kind.dtype is None):
            raise Error(f"the parameter {name!r} must be a tensor of a known rank and type, a shape or a scalar")
        extents = tuple(
            simplify(self.resolve(extent)) if extent else self._new_dim(f"{name}_{d}")
            for d, extent in enumerate(kind.shape)
        )
        if isinstance(kind, ShapeType):
            for extent in extents:
                if extent.op == "dim" and extent not in self.passed_as_numbers:
                    self._add_scalar(extent.value, extent)
            return Shape(extents)
        tensor = Tensor(name, self.inliner.buffer(name, extents, kind.dtype))
        self._inputs.append((Parameter(self._parameter_names.claim(name), input=tensor.buffer), tensor))
        return tensor

    def _add_scalar(self, name: str, scalar: Expr) -> None:
        if scalar.op not in ("scalar", "dim"):
            raise Error(f"the parameter {name!r} must be a plain scalar or size")
        self.passed_as_numbers.add(scalar)
        self._inputs.append((Parameter(self._parameter_names.claim(name), scalar=scalar), None))

    def _run(self, body: Sequence[ast.stmt]) -> Any:
        """What the statements return, or None."""
        for statement in body:
            try:
                self.statements_left -= 1
                if self.statements_left < 0:
                    raise Error(f"with its calls, the function has more than {limits.MAX_STATEMENTS} statements")
                if (result := self._execute(statement)) is not None:
                    return result
            except Error as error:
                raise error if error.location else Error(error.cause, self.location(statement)) from None
        return None

    def _execute(self, statement: ast.stmt) -> Any:
        match statement:
            case ast.Return(ast.expr() as value):
                self.name = f"{self.prefix}result"
                return self.evaluate(value)
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, value)
            case ast.With([ast.withitem(context)], body) if self.api_path(context) == "relax.dataflow":
                return self._run(body)
            case ast.FunctionDef(name, decorator_list=[decorator]) if self.api_path(decorator) == "relax.function":
                self.scope[name] = Definition(statement, self.scope, self.definition.members, is_local=True)
            case ast.Expr(value) if self.api_path(value) not in ("relax.output", "relax.func_attr", "relax.func_name"):
                self.name = f"{self.prefix}call"
                self.evaluate(value)
            case ast.Expr() | ast.Pass() | ast.AnnAssign():
                pass
            case ast.If() | ast.For() | ast.While():
                raise Error(_CONTROL_FLOW)
            case _:
                raise Error(f"this kind of statement ({type(statement).__name__}) is not part of Relax")
        return None

    def _assign(self, target: ast.expr, value: ast.expr) -> None:
        self.name = self.prefix + getattr(target, "id", "tuple")
        for part, one in unpack(target, self.evaluate(value)):
            if not isinstance(part, ast.Name):
                raise Error("a Relax function may assign only to names")
            if not isinstance(one, Declaration):
                self.scope[part.id] = one
            elif part.id not in self._function_scope:
                self.scope[part.id] = Value(ir.dim(Distinct(part.id)), "int64")

    def _assemble(self, result: Any) -> Function:
        location = self.location(self._graph.definition.node)
        parameters = [
            attrs.evolve(p, output=tensor.buffer) if tensor and tensor.buffer != p.input else p
            for p, tensor in self._inputs
        ]
        weights = {self._parameter_names.claim(buffer.name): buffer for buffer in self.weights}
        parameters += [Parameter(name, input=buffer) for name, buffer in weights.items()]
        updated = {p.output: p.name for p in parameters if p.output}
        taken: set[Buffer | None] = {buffer for p in parameters for buffer in (p.input, p.output)}
        returns = []
        for _, tensor in leaves("", result):
            if not isinstance(tensor, Tensor):
                raise Error(f"a function may return only tensors, not {describe(tensor)}")
            if (buffer := tensor.buffer) in updated:
                returns.append(updated.pop(buffer))
                continue
            if buffer in taken:
                buffer = self.inliner.reshape(f"{tensor.name}_copy", buffer, buffer.shape, location)
            taken.add(buffer)
            parameters.append(Parameter(self._parameter_names.claim(tensor.name.rpartition(".")[2]), output=buffer))
            returns.append(parameters[-1].name)
        return Function(
            self._graph.name,
            tuple(parameters),
            tuple(self.inliner.stages),
            location,
            bound={name: self.weights[buffer] for name, buffer in weights.items()},
            returns=(*returns, *updated.values()),
        )
