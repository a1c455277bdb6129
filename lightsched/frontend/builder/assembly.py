"""Collect the tensors that some outputs depend on into a verified function."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs

from lightsched.analysis.verify import check_stages, verified
from lightsched.errors import Error
from lightsched.frontend.builder.tensor import Definition, Tensor, TensorBuffer, check_name
from lightsched.frontend.names import Names
from lightsched.frontend.translate import translate
from lightsched.frontend.value import Value, describe
from lightsched.ir import expr as ir
from lightsched.ir.expr import Buffer, Expr
from lightsched.ir.function import Check, Function, Module, Parameter, Stage

# A placeholder's own buffer, or a definition and the position of one of its outputs.
Key = TensorBuffer | tuple[Definition, int]


def function(parameters: Sequence[Any] | Mapping[str, Any], name: str = "main") -> Module:
    """A module of one function. Placeholders and scalars are its inputs, and computed tensors its outputs.

    A list gives the parameters in order, under their own names. A dict also renames them. A pair of a
    placeholder and a computed tensor is one parameter that is updated in place.
    """
    return verified([assemble(parameters, name)])


def assemble(
    parameters: Sequence[Any] | Mapping[str, Any], name: str, checks: Sequence[tuple[Tensor, str]] = ()
) -> Function:
    """The function, not yet verified. Each of `checks` is a tensor that must be all true, and a message."""
    named = _name_parameters(parameters)
    buffers: dict[Key, Buffer] = {}
    buffer_names, stage_names = Names(named), Names()
    signature = []
    for public, thing in named.items():
        if isinstance(thing, Value):
            signature.append(Parameter(public, scalar=thing.expr))
            continue
        sides = {}
        for tensor in thing if isinstance(thing, tuple) else (thing,):
            source = tensor._buffer
            if _key(source) in buffers:
                raise Error(f"{tensor!r} is listed twice among the parameters")
            own_name = buffer_names.claim(f"{public}_in") if tensor is not thing and not source.definition else public
            side = "output" if source.definition else "input"
            sides[side] = buffers[_key(source)] = Buffer(own_name, source.shape, source.dtype)
        signature.append(Parameter(public, sides.get("input"), sides.get("output")))
    stages = []
    roots = [*buffers, *(_key(holds._buffer) for holds, _ in checks)]
    for definition in _in_dependency_order([key[0] for key in roots if isinstance(key, tuple)]):
        shape = tuple(axis.extent for axis in definition.axes)
        for position, dtype in enumerate(definition.types):
            if (definition, position) not in buffers:
                buffers[definition, position] = Buffer(buffer_names.claim(definition.name), shape, dtype)
        stages.append(_stage(definition, stage_names.claim(definition.name), buffers))
    asserted = tuple(Check(buffers[_key(holds._buffer)], message) for holds, message in checks)
    return Function(check_name(name), tuple(signature), tuple(stages), checks=asserted)


def _key(buffer: TensorBuffer) -> Key:
    return (buffer.definition, buffer.position) if buffer.definition else buffer


def _name_parameters(parameters: Any) -> dict[str, Tensor | Value | tuple[Tensor, Tensor]]:
    if not isinstance(parameters, Mapping | list | tuple):
        raise Error(f"the parameters must be a list or a dict, not {type(parameters).__name__}")
    for thing in parameters.values() if isinstance(parameters, Mapping) else parameters:
        if isinstance(thing, tuple):
            _check_update(thing)
        elif not isinstance(thing, Tensor) and not (isinstance(thing, Value) and thing.expr.op in ("scalar", "dim")):
            raise Error(f"a parameter must be a tensor, a te.scalar or a te.var, not {describe(thing)}")
    if isinstance(parameters, Mapping):
        return {check_name(name): thing for name, thing in parameters.items()}
    # Inputs keep their names. Outputs are often named after their operator, so they are numbered if need be.
    firsts = [thing[0] if isinstance(thing, tuple) else thing for thing in parameters]
    wanted = [thing.name if isinstance(thing, Tensor) else thing.expr.value for thing in firsts]
    is_output = [isinstance(thing, Tensor) and thing._buffer.definition is not None for thing in parameters]
    names = Names()
    for name, output in zip(wanted, is_output, strict=True):
        if not output and names.claim(name) != name:
            raise Error(f"two inputs are named {name!r}")
    return {
        names.claim(name) if output else name: thing
        for name, output, thing in zip(wanted, is_output, parameters, strict=True)
    }


def _check_update(pair: tuple[Any, ...]) -> None:
    are_computed = [part._buffer.definition is not None for part in pair if isinstance(part, Tensor)]
    if len(pair) != 2 or are_computed != [False, True]:
        raise Error("a parameter that is updated in place must be a pair of a placeholder and a computed tensor")
    old, new = pair
    if (old._buffer.shape, old.dtype) != (new._buffer.shape, new.dtype):
        raise Error(f"{new!r} cannot take the place of {old!r}, because their shapes or types differ")


def _in_dependency_order(outputs: list[Definition]) -> list[Definition]:
    order: list[Definition] = []
    seen: set[Definition] = set()
    stack: list[tuple[Definition | None, Iterator[Definition]]] = [(None, iter(outputs))]
    while stack:
        consumer, producers = stack[-1]
        producer = next((candidate for candidate in producers if candidate not in seen), None)
        if producer is not None:
            seen.add(producer)
            stack.append((producer, iter(producer.producers)))
        else:
            stack.pop()
            order += [consumer] if consumer else []
        check_stages(len(seen))
    return order


def _stage(definition: Definition, name: str, buffers: dict[Key, Buffer]) -> Stage:
    axes: dict[Expr, Expr] = {}

    def read(load: Expr, indices: Sequence[Expr]) -> Expr:
        if _key(load.value) not in buffers:
            cause = f"{name!r} reads the placeholder {load.value.name!r}, which is not among the parameters"
            raise Error(cause, definition.location)
        return ir.load(buffers[_key(load.value)], indices)

    def finish(exprs: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(translate(expr, axes, read) for expr in exprs)

    reduction, axis_names = definition.reduction, Names()
    for axis in definition.axes + (reduction.axes if reduction else ()):
        axes[axis] = ir.axis(axis_names.claim(str(axis.value)), *finish([axis.extent]))
    if reduction:
        where = finish([reduction.where])[0]
        reduction = attrs.evolve(reduction, axes=finish(reduction.axes), initial=finish(reduction.initial), where=where)
    outputs = tuple(buffers[definition, position] for position in range(len(definition.types)))
    return Stage(name, outputs, finish(definition.axes), finish(definition.values), reduction, definition.location)
