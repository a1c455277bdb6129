"""TVMScript for the tests of tools and of shipping."""

import textwrap

# Two launches, a symbolic size, a scalar and an update in place.
ROW_SUMS = """
@T.prim_func
def row_sums(x_handle: T.handle, gain: T.float32, total_handle: T.handle):
    n = T.int64()
    x = T.match_buffer(x_handle, (n, 24), "float16")
    total = T.match_buffer(total_handle, (24,), "float32")
    sums = T.alloc_buffer((n,), "float32")
    for i, k in T.grid(n, 24):
        with T.block("sums"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                sums[vi] = T.float32(0)
            sums[vi] = sums[vi] + T.Cast("float32", x[vi, vk]) * gain
    for j, k in T.grid(24, n):
        with T.block("total"):
            vj, vk = T.axis.remap("SR", [j, k])
            total[vj] = total[vj] + T.Cast("float32", x[vk, vj]) * sums[vk]
"""


def elementwise(name="twice", dtype="float32", shape=(300, 70), output="y"):
    return f"""
@T.prim_func
def {name}(x: T.Buffer({shape}, "{dtype}"), {output}: T.Buffer({shape}, "{dtype}")):
    for i, j in T.grid{shape}:
        with T.block("twice"):
            vi, vj = T.axis.remap("SS", [i, j])
            {output}[vi, vj] = x[vi, vj] + x[vi, vj]
"""


def matmul(m, n, k):
    return f"""
@T.prim_func
def matmul(a: T.Buffer(({m}, {k}), "float16"), b: T.Buffer(({n}, {k}), "float16"), c: T.Buffer(({m}, {n}), "float32")):
    for i, j, k in T.grid({m}, {n}, {k}):
        with T.block("c"):
            vi, vj, vk = T.axis.remap("SSR", [i, j, k])
            with T.init():
                c[vi, vj] = T.float32(0)
            c[vi, vj] = c[vi, vj] + T.Cast("float32", a[vi, vk]) * T.Cast("float32", b[vj, vk])
"""


def module(*functions):
    return "@I.ir_module\nclass Module:" + "".join(textwrap.indent(function, "    ") for function in functions)
