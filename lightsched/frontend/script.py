"""Find the TVMScript functions in a Python file, and the imports and constants around them."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from lightsched.errors import Error, Location
from lightsched.frontend.declarations import declare_size
from lightsched.frontend.expressions import Api, Declaration, Expressions, Scope, Unknown, default_scope
from lightsched.frontend.statements import Macro, read_function
from lightsched.ir.function import Function, Module
from lightsched.ir.verify import verified

_LIBRARIES = ("tvm", "typing", "math", "numpy")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)

# For a `def` or `class` line, the names and types in its square brackets.
TypeParameters = Mapping[int, Mapping[str, str]]


def read_module(tree: ast.Module, file: str, type_parameters: TypeParameters) -> Module:
    walker = _Walker(file, type_parameters)
    walker.walk(tree.body, ())
    if not walker.found:
        skipped = ", only Relax functions; legalize the module first" if walker.saw_relax else ""
        raise Error(f"found no function under @T.prim_func{skipped}", Location(file, 1))
    # `Before.main` and `Expected.main` need their classes to tell them apart.
    counts = Counter(function.name for _, function in walker.found)
    functions: dict[str, Function] = {}
    for path, function in walker.found:
        name = function.name if counts[function.name] == 1 else ".".join([*path, function.name])
        if name in functions:
            raise Error(f"{name!r} is already defined at {functions[name].location}", function.location)
        functions[name] = attrs.evolve(function, name=name)
    return verified(functions.values())


class _Walker(Expressions):
    """Follows the file from top to bottom. A name whose value would take running it becomes Unknown."""

    def __init__(self, file: str, type_parameters: TypeParameters) -> None:
        super().__init__(file, default_scope())
        self._type_parameters = type_parameters
        self.found: list[tuple[tuple[str, ...], Function]] = []
        self.saw_relax = False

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
            else:
                # Which branch runs, and how often, is not known, so what they assign is not either.
                self._forget(statement)
                for inner in _inner_bodies(statement):
                    self.walk(inner, path)
                    self._forget(*inner)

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
        try:
            result = self.evaluate(statement.value)
        except Error:
            self._forget(statement)
            return
        for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
            self._bind(target, result)

    def _bind(self, target: ast.expr, result: Any) -> None:
        if isinstance(target, ast.Name):
            self.scope[target.id] = declare_size(target.id, result.dtype) if isinstance(result, Declaration) else result
        elif isinstance(target, ast.Tuple | ast.List) and isinstance(result, tuple) and len(result) == len(target.elts):
            for part, one in zip(target.elts, result, strict=True):
                self._bind(part, one)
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
            if not isinstance(node, _DEFINITIONS):
                pending += ast.iter_child_nodes(node)

    def _define(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, path: tuple[str, ...]) -> None:
        outer: Scope = self.scope
        sizes = self._type_parameters.get(node.lineno, {})
        self.scope = outer.new_child({name: declare_size(name, dtype) for name, dtype in sizes.items()})
        kinds = {self._decorator(decorator) for decorator in node.decorator_list}
        defined: Any = Unknown(node.lineno)
        if kinds & {"prim_func", "function"} and isinstance(node, ast.FunctionDef):
            self.found.append((path, read_function(node.name, node, self.file, self.scope)))
        elif kinds & {"macro", "inline"} and isinstance(node, ast.FunctionDef):
            defined = Macro(node, self.scope)
        elif "relax.function" in kinds:
            self.saw_relax = True
        else:
            if not isinstance(node, ast.ClassDef):
                arguments = (part for part in ast.walk(node.args) if isinstance(part, ast.arg))
                self.scope.update({argument.arg: Unknown(node.lineno) for argument in arguments})
            self.walk(node.body, (*path, node.name))
        self.scope = outer
        if not (isinstance(defined, Unknown) and isinstance(outer.get(node.name), Api) and path):
            outer[node.name] = defined

    def _decorator(self, decorator: ast.expr) -> str | None:
        name = decorator.func if isinstance(decorator, ast.Call) else decorator
        if isinstance(name, ast.Attribute) and name.attr == "prim_func" and isinstance(name.value, ast.Name):
            self.scope[name.value.id] = Api("")  # whatever offers prim_func is TVMScript, imported or not
        return self.api_path(decorator)


def _inner_bodies(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    for field in ("body", "orelse", "finalbody"):
        yield getattr(statement, field, [])
    for clause in (*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        yield clause.body
