"""What the tests of the persistent main loops share."""

import functools
import itertools
import re

from kernel_cases import assert_exact, gemm_of
from support import assert_matches_reference, compile_schedule

from lightsched import ops, simulator, te
from lightsched.rules import Fallback, Matmul

LAYOUTS = list(itertools.product([False, True], repeat=2))


def check_exactly(loop, usual, device, monkeypatch, module, tile, target=None, orders=(0,), dims=(None,), inputs=None):
    """Require exact results, under each order of the warpgroups, from code that ptxas has no complaint about."""
    rules, target = [Matmul(_tiles=(tile,)), Fallback()] if tile else None, target or usual
    for order in orders if device == "sim" else orders[:1]:
        with monkeypatch.context() as patch:
            patch.setattr(simulator, "launch", functools.partial(simulator.launch, order=order))
            if device == "gpu":  # this skips the test on a GPU without the instructions
                assert_matches_reference(module, device, target, dims[-1], inputs, rules)
            schedule = assert_exact(module, device, target, dims, inputs, rules=rules)
    assert gemm_of(schedule, dims[-1]).loop == loop
    for compiled in compile_schedule(schedule).values():
        assert "(C75" not in compiled.log
        if "setmaxnreg" in compiled.ptx:
            registers = 128 if ".maxntid 512" in compiled.ptx else 168
            assert (compiled.resources.registers, compiled.resources.spill_bytes) == (registers, 0)
    return schedule


def half(*shape, name, dtype="float16"):
    return te.placeholder(shape, dtype, name)


def product(rows, columns, depth, layout=(False, True), dtype="float16", out_dtype=None, batch=()):
    a = half(*batch, *((depth, rows) if layout[0] else (rows, depth)), name="a", dtype=dtype)
    b = half(*batch, *((columns, depth) if layout[1] else (depth, columns)), name="b", dtype=dtype)
    bias = half(columns, name="bias", dtype=out_dtype or dtype)
    total = ops.matmul(a, b, *layout, out_dtype="float32").astype(out_dtype or dtype)
    return te.function([a, b, bias, ops.relu(total + bias)])


def attention_scores():
    """Heads lie inside the rows of both operands, and four query heads share a key head."""
    q, k, d = half(96, 8, 64, name="q"), half(80, 2, 64, name="k"), te.reduce_axis(64, "d")
    return [q, k, te.compute((8, 96, 80), lambda h, i, j: te.sum(q[i, h, d] * k[j, h // 4, d], axis=d))]


def merged_heads():
    x, w = half(3, 72, 64, name="x"), half(72, 192, name="w")
    return [x, w, ops.dense(ops.reshape(ops.transpose(x, (1, 0, 2)), (72, 192)), w)]


def split_heads():
    x, w = half(2, 48, 72, name="x"), half(192, 72, name="w")
    return [x, w, ops.transpose(ops.reshape(ops.dense(x, w), (2, 48, 3, 64)), (0, 2, 1, 3))]


def slices():
    a, b = half(100, 112, name="a"), half(90, 112, name="b")
    y = ops.dense(ops.slice(ops.slice(a, 0, 3, 99), 1, 8, 83), ops.slice(b, 1, 16, 91))
    return [a, b, ops.slice(ops.slice(y, 0, 0, 70), 1, 0, 88)]


def experts():
    x, w, ids = half(4, 40, 72, name="x"), half(3, 72, 72, name="w"), te.placeholder((4,), "int32", "ids")
    return [x, w, ids, ops.matmul(x, ops.take(w, ids))]


def temporal_convolution():
    """Whole boxes fall in the padding."""
    x, w = half(2, 64, 3, 8, 8, name="x"), half(72, 3, 1, 1, 64, name="w")
    return [x, w, ops.conv3d(x, w, padding=(1, 0, 0), kernel_layout="ODHWI")]


def dropped_batches():
    a, b = half(3, 40, 72, name="a"), half(3, 72, 72, name="b")
    return [a, b, ops.slice(ops.matmul(a, b), 0, 1, 3)]


VIEWS = [attention_scores, merged_heads, split_heads, slices, experts, temporal_convolution, dropped_batches]

# Each with the width of its stores, or None if TMA makes them.
EPILOGUES = {
    "residual": (lambda y, e, v: ops.relu(y + v) + e, None),
    "a value for each row": (lambda y, e, v: te.compute(y.shape, lambda i, j: y[i, j] * v[i] - e[0, j]), None),
    "two roundings": (lambda y, e, v: (y.astype("bfloat16") + v.astype("bfloat16")).astype("float16") + y, None),
    "mask": (lambda y, e, v: te.compute(y.shape, lambda i, j: te.if_then_else(j <= i, y[i, j], -9.0)), None),
    "integers": (lambda y, e, v: (y + v).astype("int32"), None),
    "pad": (lambda y, e, v: ops.pad(y + v, [(2, 3), (8, 16)], -3.5), None),
    "odd pad": (lambda y, e, v: ops.pad(y, [(0, 700), (1, 2)], 7), 1),
    "ragged slice": (lambda y, e, v: ops.pad(ops.slice(y, 1, 0, 68), [(0, 0), (0, 4)], 1), 4),
    "two outputs": (lambda y, e, v: [y, ops.relu(y + e)], 8),
    "bytes": (lambda y, e, v: ops.clip(y, -100, 100).astype("int8"), 8),
}


def dense(rows, columns, depth, layout=(False, True), dtype="float16", batch=(), finish=lambda y, e: ops.relu(y)):
    a = te.placeholder((*batch, *((depth, rows) if layout[0] else (rows, depth))), dtype, "a")
    b = te.placeholder((*batch, *((columns, depth) if layout[1] else (depth, columns))), dtype, "b")
    bias, extra = te.placeholder((columns,), dtype, "bias"), te.placeholder((rows, columns), dtype, "extra")
    return te.function([a, b, bias, extra, finish(ops.matmul(a, b, *layout) + bias, extra)])


def convolution(image, weight, convolve=ops.conv2d, **options):
    x, w = te.placeholder(image, "float16", "x"), te.placeholder(weight, "float16", "w")
    return te.function([x, w, ops.relu(convolve(x, w, **options))])


FULL_SIZE = {
    "NT": lambda: dense(4096, 4096, 4096),
    "NN in bfloat16": lambda: dense(4096, 4096, 4096, (False, False), "bfloat16"),
    "TN": lambda: dense(4096, 4096, 4096, (True, False)),
    "ragged with a residual": lambda: dense(3000, 5000, 1000, finish=lambda y, e: y + e),
    "symbolic rows": lambda: dense(te.var("m"), 4096, 4096, finish=lambda y, e: y + e),
    "GELU": lambda: dense(1024, 3072, 768, finish=lambda y, e: ops.gelu(y)),
    "batched": lambda: dense(512, 512, 128, batch=(64,)),
    "NHWC": lambda: convolution((16, 64, 64, 128), (3, 3, 128, 128), padding=1, layout="NHWC", kernel_layout="HWIO"),
    "NCHW": lambda: convolution((16, 256, 30, 30), (512, 256, 3, 3), padding=1),
    "temporal": lambda: convolution((2, 640, 16, 32, 32), (640, 640, 3, 1, 1), ops.conv3d, padding=(1, 0, 0)),
}


def loop_around(opcode, sass):
    """The lines of the shortest loop that holds every instruction of this opcode."""
    lines = [line for line in sass.splitlines() if re.search(r"/\*[0-9a-f]{4}\*/|^\.L_", line)]
    places = [i for i, line in enumerate(lines) if opcode in line]
    labels = {line.rstrip(":"): i for i, line in enumerate(lines[: places[0]]) if line.startswith(".L_")}
    for end in range(places[-1], len(lines)):
        if (branch := re.search(r"BRA.*(\.L_\w+)", lines[end])) and branch[1] in labels:
            return [line for line in lines[labels[branch[1]] : end + 1] if not line.startswith(".L_")]
    raise AssertionError(f"{opcode} is in no loop")
