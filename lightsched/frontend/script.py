"""Find the TVMScript functions in a Python file, and the imports and constants around them."""

from __future__ import annotations

import ast
from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from lightsched.analysis.verify import verify
from lightsched.errors import Error, Location
from lightsched.frontend.relax.functions import Graph
from lightsched.frontend.relax.values import BoundWeights, Definition, Members
from lightsched.frontend.tvmscript.declarations import declare_size
from lightsched.frontend.tvmscript.expressions import (
    Api,
    Declaration,
    Scope,
    Unknown,
    constant_truth,
    default_scope,
    unpack,
)
from lightsched.frontend.tvmscript.helpers import Helper, Helpers
from lightsched.frontend.tvmscript.statements import read_function
from lightsched.ir.function import Function, Module

_LIBRARIES = ("tvm", "typing", "math", "numpy")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

# For a `def` or `class` line, the names and types in its square brackets.
TypeParameters = Mapping[int, Mapping[str, str]]


@attrs.frozen
class _Found:
    path: tuple[str, ...]  # the classes and functions around it
    name: str
    location: Location
    outcome: Function | Error | Definition


def read_module(tree: ast.Module, file: str, type_parameters: TypeParameters, weights: BoundWeights | None) -> Module:
    walker = _Walker(file, type_parameters)
    walker.walk(tree.body, ())
    if not walker.found:
        raise Error("found no function under @T.prim_func or @R.function", Location(file, 1))
    found = _without_copies(walker.found)
    of_all = Counter(each.name for each in found)
    of_tensor_ir = Counter(each.name for each in found if not isinstance(each.outcome, Definition))
    functions: dict[str, Function] = {}
    refused: dict[str, Error] = {}
    graphs: dict[str, Graph] = {}
    first: dict[str, _Found] = {}
    for each in sorted(found, key=lambda each: isinstance(each.outcome, Definition)):
        # `Before.main` and `Expected.main` need their classes to tell them apart. A Relax function renames no other.
        counts = of_all if isinstance(each.outcome, Definition) else of_tensor_ir
        name = each.name if counts[each.name] == 1 else ".".join([*each.path, each.name])
        if isinstance(each.outcome, Definition):
            earlier = first.get(name)
            graphs[name] = Graph(name, each.outcome, file, weights, earlier.location if earlier else None)
        elif name in first:
            errors = (other.outcome for other in (first[name], each) if isinstance(other.outcome, Error))
            raise next(errors, Error(f"{name!r} is already defined at {first[name].location}", each.location))
        elif isinstance(each.outcome, Error):
            refused[name] = each.outcome
        else:
            functions[name] = attrs.evolve(each.outcome, name=name)
        first.setdefault(name, each)
    if not functions:  # there is nothing else that the module could mean
        for name in list(graphs):
            try:
                functions[name] = graphs.pop(name)()
            except Error as error:
                refused.setdefault(name, error)
    if not functions:
        raise next(iter(refused.values()))
    return Module(tuple(functions.values()), refused=refused, graphs=graphs)


def _without_copies(found: list[_Found]) -> list[_Found]:
    """A reply may quote a function, and a notebook may run a cell twice."""
    counts = Counter((each.path, each.name) for each in found)
    distinct: dict[tuple[Any, ...], _Found] = {}
    for each in found:
        distinct.setdefault((each.path, each.name, counts[each.path, each.name] > 1 and _meaning(each.outcome)), each)
    return list(distinct.values())


def _meaning(function: Function | Error | Definition) -> Any:
    if not isinstance(function, Function):
        return function.cause if isinstance(function, Error) else ast.dump(function.node)
    return function.parameters, *((s.outputs, s.axes, s.values, s.reduction) for s in function.stages)


class _Walker(Helpers):
    """Follows the file from top to bottom. A name whose value would take running it becomes Unknown."""

    def __init__(self, file: str, type_parameters: TypeParameters) -> None:
        super().__init__(file, default_scope())
        self._type_parameters = type_parameters
        self.found: list[_Found] = []
        self._members = Members()  # of the innermost class

    def undefined(self, name: str) -> Any:
        raise Error(f"unknown name {name!r}")

    def walk(self, body: Sequence[ast.stmt], path: tuple[str, ...]) -> None:
        for statement in body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._import(statement)
            elif isinstance(statement, ast.Assign | ast.AnnAssign):
                self._assign(statement)
            elif isinstance(statement, _DEFINITIONS):
                self._define(statement, path)
            elif isinstance(statement, ast.If) and (branch := self._settled_branch(statement)) is not None:
                self.walk(branch, path)
            else:
                # Which branch runs, and how often, is not known, so what they assign is not either.
                self._forget(statement)
                for inner in _inner_bodies(statement):
                    self.walk(inner, path)
                    self._forget(*inner)

    def _settled_branch(self, statement: ast.If) -> list[ast.stmt] | None:
        """The branch that constants choose, unless the other defines a function or a class that it does not."""
        try:
            truth = constant_truth(self.evaluate(statement.test))
        except Error:
            return None
        taken, skipped = (statement.body, statement.orelse)[:: 1 if truth else -1]
        return taken if truth is not None and _defined_in(skipped) <= _defined_in(taken) else None

    def _import(self, statement: ast.Import | ast.ImportFrom) -> None:
        module = [] if isinstance(statement, ast.Import) else (statement.module or "").split(".")
        for alias in statement.names:
            parts = module + alias.name.split(".")
            if not module and not alias.asname:
                parts = parts[:1]
            found: Any = Api("")
            for part in parts:
                found = found.attribute(part) if isinstance(found, Api) else found
            name = alias.asname or parts[-1]
            if parts[0] in _LIBRARIES:
                self.scope[name] = found
            elif not isinstance(self.scope.get(name), Api):  # another package may pass TVM's names on
                self.scope[name] = Unknown(statement.lineno)

    def _assign(self, statement: ast.Assign | ast.AnnAssign) -> None:
        if statement.value is None:
            return
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        try:
            result = self.evaluate(statement.value)
            if not isinstance(result, tuple) and any(isinstance(target, ast.Tuple | ast.List) for target in targets):
                raise Error("only a list can be unpacked")
            parts = [part for target in targets for part in unpack(target, result)]
        except Error:
            self._forget(statement)
            return
        for target, one in parts:
            self._bind(target, one)

    def _bind(self, target: ast.expr, result: Any) -> None:
        if isinstance(target, ast.Name):
            self.scope[target.id] = declare_size(target.id, result.dtype) if isinstance(result, Declaration) else result
        else:
            self._forget(target)

    def _forget(self, *nodes: ast.AST) -> None:
        """Make unknown every name that these nodes assign, and every list that they may change."""
        pending = list(nodes)
        while pending:
            node = pending.pop()
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store | ast.Del):
                self.scope[node.id] = Unknown(node.lineno)
            elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.value, ast.Name):
                changes = isinstance(node, ast.Attribute) or not isinstance(node.ctx, ast.Load)
                if changes and isinstance(self.scope.get(node.value.id), tuple):
                    self.scope[node.value.id] = Unknown(node.lineno)
            elif isinstance(node, ast.FunctionDef) and _is_plain_function(self.scope.get(node.name)):
                self.scope[node.name] = Unknown(node.lineno)
            if not isinstance(node, _DEFINITIONS):
                pending += ast.iter_child_nodes(node)

    def _define(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, path: tuple[str, ...]) -> None:
        outer: Scope = self.scope
        sizes = self._type_parameters.get(node.lineno, {})
        self.scope = outer.new_child({name: declare_size(name, dtype) for name, dtype in sizes.items()})
        kinds = {self._decorator(decorator) for decorator in node.decorator_list}
        defined: Any = Unknown(node.lineno)
        if kinds & {"prim_func", "function"} and isinstance(node, ast.FunctionDef):
            self._add(node, path, self._read(node))
        elif kinds & {"macro", "inline"} and isinstance(node, ast.FunctionDef):
            defined = self.define(node, is_macro=True)
        elif "relax.function" in kinds and isinstance(node, ast.FunctionDef):
            names = dict(self.scope) | dict.fromkeys(path[-1:], self._members)  # as they stand now
            self._add(node, path, Definition(node, ChainMap(names), self._members))
        else:
            if not isinstance(node, ast.ClassDef):
                arguments = (part for part in ast.walk(node.args) if isinstance(part, ast.arg))
                self.scope.update({argument.arg: Unknown(node.lineno) for argument in arguments})
            members, self._members = self._members, Members()
            self.walk(node.body, (*path, node.name))
            self._members = members
        self.scope = outer
        if isinstance(defined, Unknown) and isinstance(outer.get(node.name), Api) and path:
            return  # a method called `max` does not hide Python's
        if isinstance(node, ast.FunctionDef) and not node.decorator_list and not node.args.kwarg:
            defined = self.define(node, is_macro=False)
        outer[node.name] = defined

    def _read(self, node: ast.FunctionDef) -> Function | Error:
        try:
            function = read_function(node.name, node, self.file, self.scope)
            verify(function)
        except Error as error:
            return error
        return function

    def _add(self, node: ast.FunctionDef, path: tuple[str, ...], outcome: Function | Error | Definition) -> None:
        self._members.functions[node.name] = outcome
        self.found.append(_Found(path, node.name, self.location(node), outcome))

    def _decorator(self, decorator: ast.expr) -> str | None:
        name = decorator.func if isinstance(decorator, ast.Call) else decorator
        if isinstance(name, ast.Attribute) and name.attr == "prim_func" and isinstance(name.value, ast.Name):
            self.scope[name.value.id] = Api("")  # whatever offers prim_func is TVMScript, imported or not
        return self.api_path(decorator)


def _is_plain_function(thing: Any) -> bool:
    return isinstance(thing, Helper) and not thing.is_macro


def _defined_in(body: list[ast.stmt]) -> set[str]:
    return {node.name for statement in body for node in ast.walk(statement) if isinstance(node, _DEFINITIONS)}


def _inner_bodies(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    for field in ("body", "orelse", "finalbody"):
        yield getattr(statement, field, [])
    for clause in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield clause.body
