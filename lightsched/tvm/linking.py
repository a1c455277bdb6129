"""Getting the launchers' C++ into the library that TVM builds.

TVM links `external_mods` only if the module has a Relax function, and its AttachExternModules fails if the attribute
is set already. So the source rides in an empty PrimFunc for TVM's extension device, whose code generator is ours.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from lightsched.tvm.host import FINISHED, root_block

_SOURCE, _ANCHOR = "lightsched.source", "lightsched.anchor"
_DEVICE_FUNCTION = 2  # a calling convention, for which TVM makes no wrapper on the host


def attach(mod: Any, name: str, source: str) -> None:
    public = [var for var, function in mod.functions_items() if "global_symbol" in function.attrs]
    if len(public) == 1 and isinstance(mod[public[0]], tirx.PrimFunc):  # TVM would call it the entry, if it were alone
        mod[public[0]] = mod[public[0]].with_attr("tirx.is_entry_func", True)
    text = tvm.runtime.tensor(np.frombuffer(source.encode(), np.uint8))  # unlike a string, it is never printed
    attributes = {"global_symbol": name, "target": tvm.target.Target("ext_dev"), "calling_conv": _DEVICE_FUNCTION}
    mod[name] = tirx.PrimFunc([], root_block(tirx.Evaluate(0))).with_attr(attributes | FINISHED | {_SOURCE: text})


def add_anchor(mod: Any, name: str) -> Any:
    """A statement that never runs, and with which a function cannot be built apart from its module.

    FoldConstant builds a function alone and runs it on the CPU, where the missing launcher would end the process.
    If the build fails, it leaves the call as it is.
    """
    if not any(isinstance(function, relax.Function) for function in mod.functions.values()):
        return None
    attributes = {"global_symbol": name, "tirx.is_host_func": True, _ANCHOR: True}
    mod[name] = tirx.PrimFunc([], root_block(tirx.Evaluate(0))).with_attr(attributes | FINISHED)
    return tirx.Evaluate(tvm.ir.Call(mod.get_global_var(name), [], ret_ty="int32"))


def is_plumbing(function: Any) -> bool:
    return _SOURCE in function.attrs or _ANCHOR in function.attrs


@tvm.register_global_func("target.build.ext_dev")
def _as_source_modules(mod: Any, _: Any) -> Any:
    create = tvm.get_global_func("runtime.CSourceModuleCreate")
    first, *others = (
        create(function.attrs[_SOURCE].numpy().tobytes().decode(), "cc", [var.name_hint], [])
        for var, function in mod.functions_items()
    )
    for other in others:
        first.import_module(other)
    return first
