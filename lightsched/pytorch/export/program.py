"""An ExportedProgram as one function. Nothing is left to PyTorch, so the function runs where that is not installed."""

from __future__ import annotations

import contextlib
import copy
import operator
import warnings
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from lightsched import interpreter, te
from lightsched.analysis.verify import check_stages
from lightsched.errors import Error
from lightsched.frontend.names import Names
from lightsched.frontend.value import as_value, cast
from lightsched.ir.dtypes import FLOATS
from lightsched.ir.function import Function
from lightsched.pytorch.export.sizes import compute_number, name_sizes, ranges_of_symbols_only, requirements
from lightsched.pytorch.fakes import SYMBOLIC, Unsupported, dtype_name, fake_of, memory_order
from lightsched.pytorch.inspection import describe_lacking
from lightsched.pytorch.lowering import attention as lower_attention
from lightsched.pytorch.lowering.arrays import Array, copied
from lightsched.pytorch.lowering.bit_casts import move_packed_halves_as_integers
from lightsched.pytorch.lowering.checks import is_assert
from lightsched.pytorch.lowering.flex import with_mods
from lightsched.pytorch.lowering.graph import GraphLowering, decompositions
from lightsched.pytorch.lowering.minifloats import is_e2m1_table, with_tables_built_in
from lightsched.pytorch.lowering.table import arguments_of, aten
from lightsched.pytorch.passes import resizing
from lightsched.pytorch.passes.complex_pairs import split_complex_numbers
from lightsched.pytorch.symbols import Symbols
from lightsched.runtime import host


@interpreter.long_pass
def function_of(exported: ExportedProgram) -> Function:
    check_stages(_least_stages(exported.graph))  # decomposing so many would take minutes
    program = _decomposed(exported)
    symbols = Symbols(program.graph)
    name_sizes(exported, program, symbols)
    return attrs.evolve(_WholeProgram(program, symbols).lower(), requires=requirements(exported, program, symbols))


def _least_stages(graph: torch.fx.Graph) -> int:
    """Each step of elementwise arithmetic that a result needs is a stage."""
    targets = (node.target for node in _needed(graph, [graph.output_node()]))
    return sum(torch.Tag.pointwise in getattr(each, "tags", ()) and each is not aten.clone.default for each in targets)


def _decomposed(exported: ExportedProgram) -> ExportedProgram:
    """A functional copy in the operators that we lower, with the exceptions that the backend makes too."""
    table = {op: rule for op, rule in decompositions().items() if op is not aten.scaled_dot_product_attention.default}
    for op, rule in resizing.REPLACEMENTS.items():
        if isinstance(op, torch._ops.OpOverload):
            table[op] = rule if "nearest" in op.name() else _for_floats(rule)
    with warnings.catch_warnings(), ranges_of_symbols_only(exported):
        warnings.simplefilter("ignore", FutureWarning)  # of PyTorch's own code
        try:
            program = _with_plain_flex_attention(_without_twins(exported)).run_decompositions(table)
        except AssertionError as error:
            raise Error(
                f"PyTorch's run_decompositions fails on this program ({error}). "
                "It does if the model changes a buffer that shares memory with another; keep only one of those, "
                "or export with strict=True"
            ) from error
    for node in program.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
        (*operands, dropout, causal), options = arguments_of(node)
        if dropout == 0:
            node.target, node.kwargs = lower_attention.attention._opoverload, {}
            node.args = (*operands, causal, options["scale"], options["enable_gqa"])
    move_packed_halves_as_integers(program.graph)
    split_complex_numbers(program.graph)
    return program


def _without_twins(exported: ExportedProgram) -> ExportedProgram:
    """A buffer that the model also reaches through a plain attribute is lifted twice. Use the buffer for both."""
    buffers = {_memory_of(buffer): name for name, buffer in exported.named_buffers()}
    twins = {
        name: buffers[_memory_of(tensor)]
        for name, tensor in exported.constants.items()
        if name in exported.graph_signature.lifted_tensor_constants and _memory_of(tensor) in buffers
    }
    if not twins:
        return exported
    module, signature = _editable(exported), exported.graph_signature
    targets = (spec.target for spec in signature.input_specs)
    nodes = dict(zip(targets, module.graph.find_nodes(op="placeholder"), strict=True))
    for twin, buffer in twins.items():
        nodes[twin].replace_all_uses_with(nodes[buffer])
    module.recompile()
    unused = {name: torch.empty_like(exported.constants[name]) for name in twins}
    return exported._update(module, copy.deepcopy(signature), constants=exported.constants | unused)


def _with_plain_flex_attention(exported: ExportedProgram) -> ExportedProgram:
    """No table of decompositions reaches a higher-order operator, but decomposing traces whatever a node calls."""
    calls = {"op": "call_function", "target": torch.ops.higher_order.flex_attention}
    if not exported.graph.find_nodes(**calls):
        return exported
    exported = exported._update(_editable(exported), copy.deepcopy(exported.graph_signature))
    for node in exported.graph.find_nodes(**calls):
        query, key, value, score_mod, (*blocks, mask_mod), *others = node.args  # type: ignore[misc]
        modules = (exported.graph_module.get_submodule(each.target) for each in (score_mod, mask_mod))  # type: ignore[union-attr, arg-type]
        node.target, node.args = with_mods(*modules), (query, key, value, blocks, *others)
    exported.graph_module.recompile()
    return exported


def _editable(exported: ExportedProgram) -> GraphModule:
    module = copy.copy(exported.graph_module)
    module.graph = copy.deepcopy(module.graph)
    return module


def _memory_of(tensor: torch.Tensor) -> Any:
    if tensor.layout != torch.strided:
        return id(tensor)
    return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _for_floats(rule: Any) -> Any:
    return lambda x, *arguments: rule(x, *arguments) if x.is_floating_point() else NotImplemented


class _WholeProgram(GraphLowering):
    def __init__(self, program: ExportedProgram, symbols: Symbols) -> None:
        super().__init__(symbols, Names())
        self._program = program
        self._bound: dict[str, host.HostArray] = {}
        self._tables: dict[str, torch.Tensor] = {}
        self._name_of_target: dict[str, str] = {}  # for each input that the program changes

    def lower(self) -> Function:
        signature, graph = self._program.graph_signature, self._program.graph
        changed = {spec.target for spec in signature.output_specs if spec.kind != OutputKind.USER_OUTPUT}
        inputs = zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
        lacking: dict[str, list[Node]] = {}
        for node, spec in sorted(inputs, key=lambda pair: pair[1].kind != InputKind.USER_INPUT):
            try:
                self._take(node, spec, changed)
            except Unsupported as reason:
                raise Error(f"the input {spec.target or node.name!r} is not supported: {reason}") from None
        for_results = set(_needed(graph, [graph.output_node()]))
        for node in _needed(graph, [graph.output_node(), *filter(is_assert, graph.nodes)]):
            try:
                self.values[node] = self._lower(node) if node in for_results else self._lower_for_check(node)
            except Unsupported as reason:
                lacking.setdefault(reason.about(node), []).append(node)
                self.values[node] = self._stand_in(fake_of(node))
            except _NoStandIn:
                pass
        if lacking:
            raise Error(
                f"lightsched lacks these operators, and an exported program cannot leave any to PyTorch: "
                f"{describe_lacking(lacking)}. Export the parts around them, or use torch.compile(backend='lightsched')"
            )
        return self._assemble(graph.output_node().args[0])

    def _take(self, node: Node, spec: Any, changed: set[str | None]) -> None:
        fake, target = fake_of(node), spec.target or node.name
        if isinstance(fake, torch.SymInt):
            self.values[node] = self.parameters[self.names.claim(target)] = self.symbols.size(fake)
            return
        if not isinstance(fake, torch.Tensor):
            if spec.kind != InputKind.USER_INPUT or isinstance(fake, SYMBOLIC):
                raise Unsupported(f"it is a {spec.kind.name.lower()} of type {type(fake).__name__}")
            self.values[node] = fake  # export has fixed its value
            return
        if spec.kind != InputKind.USER_INPUT and not node.users and target not in changed:
            return
        if fake.layout != torch.strided or type(fake) not in (torch.Tensor, torch._subclasses.FakeTensor):
            raise Unsupported("it is not a plain dense tensor")
        name, order = self.names.claim(target), memory_order(fake)
        dtype, weight = dtype_name(fake.dtype), None if target in changed else self._weight(spec)
        if weight is None:
            self._name_of_target[target] = name
            array = self.placeholder(name, fake, tuple(range(fake.ndim)))
            if order != array.order:  # operators that depend on strides see those that were traced
                array = copied(array, array.shape, dtype, order, f"{name}_laid_out")
        elif fake.ndim == 0:
            array = Array.row_major(te.compute((), lambda: te.const(weight.item(), dtype), name))
        elif is_e2m1_table(weight):
            self._tables[name], array = weight, self.placeholder(name, fake, order)
        else:
            self._bound[name] = host.as_numpy(name, weight.detach().cpu()).transpose(order)
            array = self.placeholder(name, fake, order)
        self.values[node] = array

    def _weight(self, spec: Any) -> torch.Tensor | None:
        """None for one of the user's inputs, and for a weight of a model that was exported without values."""
        if spec.kind == InputKind.USER_INPUT:
            return None
        weight = self._program.state_dict.get(spec.target, self._program.constants.get(spec.target))
        return None if weight.is_meta or isinstance(weight, torch._subclasses.FakeTensor) else weight

    def value_of(self, node: Node) -> Any:
        if (value := self.values.get(node, _NoStandIn)) is _NoStandIn:
            raise _NoStandIn
        return value

    def _lower(self, node: Node) -> Any:
        fake = fake_of(node)
        if node.op == "get_attr":
            return None  # a branch or a loop's body, whose user is refused
        if node.target is not operator.getitem and isinstance(fake, (int, float, *SYMBOLIC)):
            return compute_number(node, self.value_of) if (number := self.known_number(fake)) is None else number
        return self.lowered(node)

    def _lower_for_check(self, node: Node) -> Any:
        """A check runs on the device, so the numbers that it takes from tensors need not reach the host."""
        if node.target in (aten._local_scalar_dense.default, aten.item.default):
            array = self.value_of(node.all_input_nodes[0])
            wide = "float64" if array.dtype in FLOATS else "bool" if array.dtype == "bool" else "int64"
            return cast(array[(0,) * array.ndim], wide)
        if node.target in (operator.and_, operator.or_):
            return node.target(*map(as_value, map_arg(node.args, self.value_of)))  # type: ignore[operator]
        if node.target is torch.sym_not:
            return ~as_value(self.value_of(node.all_input_nodes[0]))
        return self._lower(node)

    def _stand_in(self, fake: Any) -> Any:
        """Something in place of a result that we lack, so that one error can name every such operator."""
        if isinstance(fake, tuple | list):
            return [*map(self._stand_in, fake)]
        with contextlib.suppress(Unsupported):
            if isinstance(fake, torch.Tensor):
                return self.placeholder("lacking", fake, memory_order(fake))
        return _NoStandIn

    def _assemble(self, results: Any) -> Function:
        specs = self._program.graph_signature.output_specs
        own_names = _leaf_names(self._program.call_spec.out_spec, "")
        returned: list[str] = []
        updated: list[str] = []
        for spec, result in zip(specs, results, strict=True):
            wanted = next(own_names) if spec.kind == OutputKind.USER_OUTPUT else None
            if result is None:
                continue
            value = _as_array(self.values[result] if isinstance(result, Node) else result)
            name = self._name_of_target[spec.target] if wanted is None else self.names.claim(wanted)
            like = self.parameters.get(name, value)
            tensor = self.stored(value, like, range(like.ndim), f"{value.tensor.name}_output")
            self.parameters[name] = (like, tensor) if wanted is None else tensor
            (updated if wanted is None else returned).append(name)
        function = with_tables_built_in(self.function("forward"), self._tables)
        return attrs.evolve(function, bound=self._bound, returns=(*returned, *updated))


def _as_array(value: Any) -> Array:
    if type(value) in (int, float):
        value = te.const(value, "float64" if isinstance(value, float) else "int64")
    return value if isinstance(value, Array) else Array.row_major(te.compute((), lambda: as_value(value), "number"))


class _NoStandIn(Exception):
    """A node reads the result of one that has been refused."""


def _needed(graph: torch.fx.Graph, roots: list[Node]) -> list[Node]:
    """The roots, and the nodes that they depend on."""
    needed = set(roots)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in needed and node.op not in ("placeholder", "output")]


def _leaf_names(tree: Any, path: str) -> Iterator[str]:
    """The results of a dict go by their keys, and others by their places."""
    if tree.is_leaf():
        yield path or "output"
        return
    keys = (
        tree.context[0]
        if tree.context and isinstance(tree.context, list) and isinstance(tree.context[0], list)
        else tree.context
    )
    has_keys = isinstance(keys, list) and len(keys) == tree.num_children and all(isinstance(key, str) for key in keys)
    for position in range(tree.num_children):
        part = f"{path}_{keys[position]}".lstrip("_") if has_keys else f"{path or 'output'}_{position}"
        yield from _leaf_names(tree.child(position), part)
