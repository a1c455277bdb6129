"""The calls that a legalised Relax function makes."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from lightsched.analysis.index.simplify import simplify
from lightsched.errors import Error
from lightsched.frontend import value as scalar
from lightsched.frontend.builder import tensor as builder
from lightsched.frontend.builder.assembly import assemble
from lightsched.frontend.inlining import Inliner, may_differ, solve_sizes
from lightsched.frontend.relax.operators import OPERATORS
from lightsched.frontend.relax.sizes import elements_as_sizes
from lightsched.frontend.relax.types import Types
from lightsched.frontend.relax.values import BoundWeights, Definition, Members, Shape, Tensor, TensorType, format_shape
from lightsched.frontend.tvmscript.expressions import as_sequence, call_with, element_type
from lightsched.frontend.value import Value, as_value, describe
from lightsched.ir import expr as ir
from lightsched.ir.dtypes import FLOATS
from lightsched.ir.expr import Buffer, Expr
from lightsched.ir.function import Function
from lightsched.ir.traverse import substitute

# The keywords under which a call has given its results' types, from release to release.
_RESULT_TYPES = ("out_ty", "out_sinfo")
_PASSES_ON = ("to_vdevice", "hint_on_device", "builtin.stop_lift_params", "memory.ensure_zero_offset", "prim_value")
# What TVM's passes make of two operators.
_BUILT_IN = {"relax.run.shape_to_tensor": "shape_to_tensor", "vm.builtin.tensor_to_shape": "tensor_to_shape"}
_NO_VALUES = (
    "this weight is bound into the module, and text does not hold its values. Pass the tvm.IRModule itself; or print "
    "the module before BindParams, and give the weights as ls.build(..., constants={name: array})"
)


class Calls(Types):
    definition: Definition

    def __init__(self, file: str, sizes: set[str], inliner: Inliner, weights: BoundWeights | None) -> None:
        super().__init__(file, sizes)
        self.inliner, self._bound_weights = inliner, weights
        self.definition = None  # type: ignore[assignment]  # until the first is entered
        self.name = self.prefix = ""  # of the variable that is being assigned, and of the call that it is inside
        self.weights: dict[Buffer, Any] = {}
        self._weight_tensors: dict[str, Tensor] = {}
        self._weight_sources: dict[str, Any] = {}

    def call_function(self, definition: Definition, args: Sequence[Any] | None) -> Any:
        raise NotImplementedError

    def undefined(self, name: str) -> Any:
        if name in self.definition.members.functions and not self._declares_freely:
            return self.definition.members.functions[name]
        return super().undefined(name)

    def _on_Attribute(self, node: ast.Attribute) -> Any:
        if isinstance(node.value, ast.Name) and isinstance(owner := self.scope.get(node.value.id), Members):
            if node.attr not in owner.functions:
                raise Error(f"the module has no function {node.attr!r}; if it is outside code, that is not supported")
            return owner.functions[node.attr]
        return super()._on_Attribute(node)

    def _on_Subscript(self, node: ast.Subscript) -> Any:
        return self._weight(node) if _is_metadata(node) else super()._on_Subscript(node)

    def subscript(self, owner: Any, key: Any) -> Any:
        if isinstance(owner, Shape):
            owner = tuple(Value(extent, "int64") for extent in owner.extents)
        return super().subscript(owner, key)

    def operate(self, op: ast.AST, left: Any, right: Any) -> Any:
        if isinstance(left, Tensor) or isinstance(right, Tensor):
            raise Error(_refusal("operator"))
        return super().operate(op, left, right)

    def call_object(self, callee: Any, node: ast.Call) -> Any:
        if isinstance(callee, Definition):
            return self.call_function(callee, self.evaluate_all(node.args))
        if isinstance(callee, Function | Error):  # with its outputs among the arguments
            self._inline(callee, self.evaluate_all(node.args))
            return ()
        return super().call_object(callee, node)

    def call(self, path: str, node: ast.Call) -> Any:
        if not path.startswith("relax."):
            return super().call(path, node)
        name = path.removeprefix("relax.")
        if name in ("call_tir", "call_tir_inplace", "call_tir_with_grad"):
            return self._call_tir(name, node)
        if name == "match_cast" and len(node.args) == 2:
            value = self.evaluate(node.args[0])
            self.match([(self.type_of(node.args[1]), value)])
            return value
        if name in _PASSES_ON and node.args:
            return self.evaluate(node.args[0])
        if name in OPERATORS and node.args:
            return self._operator(name, node)
        operations: dict[str, Any] = {
            "tuple": lambda *fields: fields,
            "TupleGetItem": self.subscript,
            "shape": self._shape,
            "ShapeExpr": self._shape,
            "shape_of": lambda expr: Shape(_tensor(expr).buffer.shape),
            "shape_to_tensor": self._shape_to_tensor,
            "tensor_to_shape": lambda expr: Shape(
                elements_as_sizes(_tensor(expr).buffer, self.inliner.stages, self.weights)
            ),
            "reshape": self._reshape,
            "const": self._const,
        }
        if name == "call_pure_packed" and node.args and (packed := _BUILT_IN.get(ast.unparse(node.args[0]).strip("'"))):
            name, node = packed, ast.Call(node.func, node.args[1:], [])
        if name not in operations:
            raise Error(_refusal(name))
        return call_with(operations[name], f"R.{name}", *self.arguments(node))

    def _operator(self, name: str, node: ast.Call) -> Tensor | tuple[Tensor, ...]:
        args, keywords = self.arguments(node)
        operands: list[tuple[builder.Tensor, Buffer]] = []

        def operand(arg: Any) -> Any:
            if not isinstance(arg, Tensor):
                return arg
            stand_in = builder.Tensor(builder.TensorBuffer(f"input{len(operands)}", arg.buffer.shape, arg.buffer.dtype))
            operands.append((stand_in, arg.buffer))
            return stand_in

        args = tuple(map(operand, [_tensor(args[0]), *args[1:]]))
        keywords = {name: operand(value) for name, value in keywords.items()}
        results = call_with(OPERATORS[name], f"R.{name}", args, keywords)
        function = assemble([*(stand_in for stand_in, _ in operands), *_as_tuple(results)], name)
        inputs = {own: buffer for own, (_, buffer) in zip(function.inputs, operands, strict=True)}
        buffers = self.inliner.inline(self.name, function, inputs, {})
        tensors = tuple(self._computed(buffers[output]) for output in function.outputs)
        return tensors if isinstance(results, tuple) else tensors[0]

    def _computed(self, buffer: Buffer) -> Tensor:
        return Tensor(self.name, buffer)

    def _shape(self, value: Any) -> Shape:
        return value if isinstance(value, Shape) else Shape(tuple(map(self.size, as_sequence(value))))

    def _shape_to_tensor(self, expr: Any) -> Tensor:
        extents = self._shape(expr).extents

        def element(axes: Sequence[Expr]) -> Expr:
            value = ir.const(0, "int64")
            for d, extent in enumerate(extents):
                value = ir.select(ir.binary("eq", axes[0], d), ir.cast(extent, "int64"), value)
            return value

        return self._computed(self.inliner.compute(self.name, [ir.const(len(extents))], element, None))

    def _reshape(self, x: Any, shape: Any) -> Tensor:
        source, extents = _tensor(x).buffer, list(self._shape(shape).extents)
        if ir.const(-1) in extents:
            position = extents.index(ir.const(-1))
            extents[position] = simplify(source.size // ir.product(extents[:position] + extents[position + 1 :]))
        sizes = simplify(source.size), simplify(ir.product(extents))
        if all(size.op == "const" for size in sizes) and may_differ(*sizes):
            raise Error(f"cannot reshape {x} from {format_shape(source.shape)} to {format_shape(tuple(extents))}")
        return self._computed(self.inliner.reshape(self.name, source, extents, None))

    def _const(self, value: Any, dtype: Any = None) -> Tensor:
        dtype = element_type(dtype) if dtype else as_value(value).dtype
        if isinstance(value, str) and dtype in FLOATS and value.lstrip("-") in ("inf", "nan"):
            value = float(value)
        if not isinstance(value, int | float):
            raise Error(f"R.const is read only for one number; make {describe(value)} a parameter, and use constants=")
        return self._number(scalar.constant(value, dtype).data)

    def _number(self, value: Expr) -> Tensor:
        return self._computed(self.inliner.compute(f"{self.name}.const", (), lambda _: value, None))

    def _weight(self, node: ast.Subscript) -> Tensor:
        """`metadata[kind][number]`."""
        key = ast.dump(node)
        if key not in self._weight_tensors:
            array = self._find_weight(key)
            dtype = element_type(str(array.dtype))
            if not array.shape:
                return self._number(ir.const(array.item(), dtype))
            buffer = self.inliner.buffer(f"weight{self.evaluate(node.slice)}", [*map(ir.const, array.shape)], dtype)
            self.weights[buffer], self._weight_tensors[key] = array, Tensor(buffer.name, buffer)
        return self._weight_tensors[key]

    def _find_weight(self, key: str) -> Any:
        if self._bound_weights is None:
            raise Error(_NO_VALUES)
        for definition in self.definition.members.functions.values() if not self._weight_sources else ():
            if isinstance(definition, Definition):
                mentions = [n for n in ast.walk(definition.node) if _is_metadata(n) or _is_inline_constant(n)]
                mentions.sort(key=lambda node: (node.lineno, node.col_offset))  # type: ignore[attr-defined]
                tensors = self._bound_weights(definition.node.name)
                if len(tensors) == len(mentions):
                    self._weight_sources.update(zip(map(ast.dump, mentions), tensors, strict=True))
        if key not in self._weight_sources:
            raise Error("this entry of the module's metadata is not a tensor that can be found; make it a parameter")
        return self._weight_sources[key].numpy()

    def _call_tir(self, kind: str, node: ast.Call) -> Any:
        order = ["gvar", "args", *(["inplace_indices"] if kind == "call_tir_inplace" else []), "out_ty", "tir_vars"]
        given: dict[Any, ast.expr] = dict(zip(order, node.args, strict=False))
        given |= {"out_ty" if each.arg in _RESULT_TYPES else each.arg: each.value for each in node.keywords}
        if missing := [name for name in order[:-1] if name not in given]:
            raise Error(f"R.{kind} lacks its {missing[0]}")
        callee, args = self.evaluate(given["gvar"]), _as_tuple(self.evaluate(given["args"]))
        if not isinstance(callee, Function | Error):
            raise Error(f"R.{kind} must call one of the module's TensorIR functions, not {describe(callee)}")
        declared = self.type_of(given["out_ty"])
        types = _as_tuple(declared)
        aliases = (
            _as_tuple(self.evaluate(given["inplace_indices"])) if "inplace_indices" in given else [-1] * len(types)
        )
        if len(aliases) != len(types) or not all(type(a) is int and -1 <= a < len(args) for a in aliases):
            raise Error("inplace_indices must have an argument's position, or -1, for each result")
        results = [self._allocate(each) if a < 0 else args[a] for a, each in zip(aliases, types, strict=True)]
        outputs = [result for a, result in zip(aliases, results, strict=True) if a < 0]
        sizes = self.evaluate(given["tir_vars"]) if "tir_vars" in given and kind != "call_tir_with_grad" else None
        self._inline(callee, [*args, *outputs, *map(Value, self._shape(sizes or ()).extents)], outputs)
        return results[0] if len(results) == 1 else tuple(results)

    def _allocate(self, kind: Any) -> Tensor:
        if not isinstance(kind, TensorType) or kind.shape is None or None in kind.shape or kind.dtype is None:
            raise Error("each result of R.call_tir must be a tensor of a known shape and type")
        shape = tuple(simplify(self.resolve(extent)) for extent in kind.shape if extent)
        return Tensor(self.name, Buffer(self.name, shape, kind.dtype))

    def _inline(self, callee: Function | Error, args: Sequence[Any], unwritten: Sequence[Tensor] = ()) -> None:
        if isinstance(callee, Error):
            raise Error(callee.cause, callee.location)
        if len(args) != len(callee.parameters):
            raise Error(f"{callee.name} has {len(callee.parameters)} parameters, and the call fills {len(args)}")
        pairs = list(zip(callee.parameters, args, strict=True))
        symbols = self._symbols_for(callee, args)
        inputs = {}
        for parameter, tensor in pairs:
            if parameter.input and tensor in unwritten:  # it may be written only in part
                zero = ir.const(0, tensor.buffer.dtype)
                tensor.buffer = self.inliner.compute(f"{self.name}.zeros", tensor.buffer.shape, lambda _: zero, None)  # noqa: B023
            if parameter.input:
                inputs[parameter.input] = tensor.buffer
        buffers = self.inliner.inline(self.name, callee, inputs, symbols)
        for parameter, tensor in pairs:
            if parameter.output:
                if tensor.buffer in self.weights:
                    raise Error(f"{callee.name} changes a bound weight in place; make that a parameter")
                tensor.buffer = buffers[parameter.output]

    def _symbols_for(self, callee: Function, args: Sequence[Any]) -> dict[Expr, Expr]:
        """The value of each of a function's dims and scalars in a call, whose arguments are checked."""
        symbols: dict[Expr, Expr] = {}
        equations: list[tuple[Expr, Expr, str]] = []
        for parameter, arg in zip(callee.parameters, args, strict=True):
            what = f"{parameter.name!r} of {callee.name}"
            if buffer := parameter.input or parameter.output:
                actual = _tensor(arg).buffer
                what = f"{what} is {buffer.dtype}{format_shape(buffer.shape)}, "
                what += f"and is given {actual.dtype}{format_shape(actual.shape)}"
                if (buffer.dtype, len(buffer.shape)) != (actual.dtype, len(actual.shape)):
                    raise Error(what)
                equations += [(*pair, what) for pair in zip(buffer.shape, actual.shape, strict=True)]
            elif parameter.scalar and parameter.scalar.op == "dim":
                equations.append((parameter.scalar, self.size(arg), what))
            elif parameter.scalar:
                symbols[parameter.scalar] = self.resolve(scalar.cast(arg, parameter.scalar.dtype).data)
        unknowns = {*map(ir.dim, callee.dims)}
        dims = solve_sizes([equation[:2] for equation in equations], unknowns, {})
        if missing := sorted(dim.value for dim in unknowns - dims.keys()):
            raise Error(f"the arguments do not give the size {missing[0]!r} of {callee.name}")
        for pattern, size, what in equations:
            self.require_equal(simplify(substitute(pattern, dims)), size, what)
        return symbols | dims


def _as_tuple(thing: Any) -> tuple[Any, ...]:
    return thing if isinstance(thing, tuple) else (thing,)


def _tensor(thing: Any) -> Tensor:
    if not isinstance(thing, Tensor):
        raise Error(f"expected a tensor, not {describe(thing)}")
    return thing


def _is_metadata(node: ast.AST) -> bool:
    match node:
        case ast.Subscript(ast.Subscript(ast.Name("metadata"), ast.Constant(str()))):
            return True
    return False


def _is_inline_constant(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Attribute(ast.Name("R"), "const")):
            return True
    return False


def _refusal(name: str) -> str:
    if name.startswith(("call_", "ExternFunc", "print", "assert_op", "invoke_", "make_closure")):
        return (
            f"R.{name} calls outside code, which no kernel can hold: "
            "split the function there, or legalize the module without handing operators to libraries"
        )
    if name.startswith(("builtin.", "memory.", "vm.")):
        return f"R.{name} belongs to a module that is already lowered; pass it as LegalizeOps or FuseTIR leaves it"
    if name in ("unique", "nonzero"):
        return f"R.{name} makes a shape that depends on data: split the function there, and pass the sizes"
    shown = "an operator on tensors" if name == "operator" else f"R.{name}"
    return (
        f"{shown} is not a call to TensorIR: legalize the module first, with relax.transform.LegalizeOps()(mod). "
        "If it remains, TVM has no TensorIR for it"
    )
