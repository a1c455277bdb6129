"""Making workspaces extra outputs of Relax's calls, so that TVM plans their memory and CUDA graphs may hold them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relax

from lightsched.tvm.host import HostFunction, Link


def with_workspaces_as_outputs(mod: Any, hosts: Mapping[str, tuple[HostFunction, Link]]) -> Any:
    """`hosts` has a function and its link, by name. Calls of any other kind go on borrowing."""
    if not hosts:
        return mod
    rewriter = _Rewriter(mod, hosts)
    for var, function in list(mod.functions_items()):
        if isinstance(function, relax.Function):
            rewriter.builder_.update_func(var, rewriter.visit_expr(function))
    return rewriter.builder_.get()


@relax.expr_functor.mutator
class _Rewriter(relax.PyExprMutator):
    def __init__(self, mod: Any, hosts: Mapping[str, tuple[HostFunction, Link]]) -> None:
        super().__init__(mod)
        self._hosts = hosts
        self._callees: dict[str, Any] = {}

    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        kind = call.op.name if isinstance(call.op, tvm.ir.Op) else None
        if kind not in ("relax.call_tir", "relax.call_tir_inplace") or call.args[0].name_hint not in self._hosts:
            return call
        name, given, (result,) = call.args[0].name_hint, call.args[1], call.ty_args
        host, link = self._hosts[name]
        outputs = list(result.fields) if isinstance(result, relax.TupleType) else [result]
        reused = [-1] * len(outputs) if kind == "relax.call_tir" else [int(i) for i in call.attrs.inplace_indices]
        arguments = [each.ty if isinstance(each.ty, relax.TensorType) else each for each in given.fields]
        arguments += [output for output, index in zip(outputs, reused, strict=True) if index < 0]
        if not _states_all_sizes(host, arguments, outputs):
            return call

        if name not in self._callees:
            self._callees[name] = self.builder_.add_func(host.taking_workspace(link), f"{name}_with_workspace")
        callee = self._callees[name]
        types = [*outputs, relax.TensorType([host.workspace_bytes(arguments)], "uint8", outputs[0].vdevice)]
        if kind == "relax.call_tir":
            results = self.builder_.emit(relax.call_tir(callee, given, types))
        else:
            results = self.builder_.emit(relax.call_tir_inplace(callee, given, [*reused, -1], types))
        wanted = [relax.TupleGetItem(results, i) for i in range(len(outputs))]
        return relax.Tuple(wanted) if isinstance(result, relax.TupleType) else wanted[0]


def _states_all_sizes(host: HostFunction, arguments: list[Any], outputs: list[Any]) -> bool:
    if not outputs or not isinstance(outputs[0], relax.TensorType) or len(arguments) != len(host.original.params):
        return False
    return all(
        isinstance(arguments[position].ty, tvm.ir.PrimType)
        if axis is None
        else isinstance(getattr(arguments[position], "shape", None), relax.ShapeExpr)
        for position, axis in host.dims.values()
    )
