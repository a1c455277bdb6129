"""Short ways to write and run TVMScript in tests."""

import textwrap

import numpy as np

import lightsched as ls

MATMUL_RELU = """\
from tvm.script import ir as I
from tvm.script import tir as T

@I.ir_module
class Module:
    @T.prim_func
    def main(x: T.Buffer((3, 4), "float32"), w: T.Buffer((4, 2), "float32"), y: T.Buffer((3, 2), "float32")):
        T.func_attr({"tir.noalias": True})
        # with T.block("root"):
        product = T.alloc_buffer((3, 2))
        for i, j, k in T.grid(3, 2, T.int64(4)):
            with T.block("product"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                T.reads(x[vi, vk], w[vk, vj])
                with T.init():
                    product[vi, vj] = T.float32(0)
                product[vi, vj] = product[vi, vj] + x[vi, vk] * w[vk, vj]
        for i, j in T.grid(3, 2):
            with T.block("relu"):
                vi, vj = T.axis.remap("SS", [i, j])
                y[vi, vj] = T.max(product[vi, vj], T.float32(0))
"""


def script(signature, body):
    """A function whose body starts at line 3. In the signature, `x=int32[4, n]` is a buffer and `s=int32` a scalar."""
    parameters = []
    for parameter in signature.replace(", ", ",").split():
        name, kind = parameter.split("=")
        dtype, bracket, shape = kind.rstrip("]").partition("[")
        sizes = [size if size.isdigit() else repr(size) for size in shape.split(",") if size]
        parameters.append(f'{name}: T.Buffer([{", ".join(sizes)}], "{dtype}")' if bracket else f"{name}: T.{dtype}")
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return f"@T.prim_func\ndef main({', '.join(parameters)}):\n{body}\n"


def read(signature, body):
    return ls.parse(script(signature, body)).function()


def run(function, **inputs):
    """The reference's outputs, for inputs given as lists."""
    types = {p.name: p.input.dtype for p in function.parameters if p.input}
    arrays = {name: np.array(value, types[name]) if name in types else value for name, value in inputs.items()}
    return ls.reference(function, arrays)
