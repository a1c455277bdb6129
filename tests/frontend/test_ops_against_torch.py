"""Every operator, run by the reference, against PyTorch on the CPU."""

import numpy as np
import pytest

import lightsched as ls
from lightsched import ops, te

torch = pytest.importorskip("torch")
F = torch.nn.functional


def last(x):
    return x.movedim(1, -1)


def first(x):
    return x.movedim(-1, 1)


IMAGE, VOLUME, ROWS = (2, 6, 9, 8), (2, 4, 5, 6, 7), (3, 5, 8)
CONV = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
TRANSPOSED = {"stride": (2, 3), "padding": (1, 0), "output_padding": (1, 2), "dilation": (2, 1)}

# name: (shapes, ours, PyTorch's). A dimension of 9 or 5 is also tried as a symbolic size.
CASES = {
    "matmul": ([(5, 9), (9, 3)], ops.matmul, torch.matmul),
    "matmul broadcast": ([(2, 1, 5, 4), (3, 4, 9)], lambda a, b: a @ b, torch.matmul),
    "matrix vector": ([(2, 5, 9), (9,)], ops.matmul, torch.matmul),
    "vector matrix": ([(9,), (2, 9, 5)], ops.matmul, torch.matmul),
    "dot": ([(9,), (9,)], ops.matmul, torch.matmul),
    "matmul transposed": ([(4, 5), (9, 4)], lambda a, b: ops.matmul(a, b, True, True), lambda a, b: a.T @ b.T),
    "dense": ([ROWS, (7, 8), (7,)], ops.dense, F.linear),
    "conv1d": ([(2, 3, 9), (4, 3, 3)], lambda x, w: ops.conv1d(x, w, 2, 1), lambda x, w: F.conv1d(x, w, None, 2, 1)),
    "conv2d": ([IMAGE, (4, 6, 3, 2)], lambda x, w: ops.conv2d(x, w, **CONV), lambda x, w: F.conv2d(x, w, **CONV)),
    "conv2d same": (
        [IMAGE, (4, 6, 3, 3)],
        lambda x, w: ops.conv2d(x, w, padding="same"),
        lambda x, w: F.conv2d(x, w, padding="same"),
    ),
    "conv2d uneven padding": (
        [IMAGE, (4, 6, 3, 3)],
        lambda x, w: ops.conv2d(x, w, padding=[(0, 1), (2, 0)]),
        lambda x, w: F.conv2d(F.pad(x, (2, 0, 0, 1)), w),
    ),
    "conv2d grouped NHWC": (
        [(2, 9, 8, 6), (4, 3, 2, 3)],
        lambda x, w: ops.conv2d(x, w, groups=2, layout="NHWC", **CONV),
        lambda x, w: last(F.conv2d(first(x), first(w), groups=2, **CONV)),
    ),
    "conv2d HWIO": (
        [(2, 9, 8, 6), (3, 2, 6, 4)],
        lambda x, w: ops.conv2d(x, w, layout="NHWC", kernel_layout="HWIO"),
        lambda x, w: last(F.conv2d(first(x), w.permute(3, 2, 0, 1))),
    ),
    "depthwise": (
        [IMAGE, (12, 1, 3, 3)],
        lambda x, w: ops.conv2d(x, w, groups=6),
        lambda x, w: F.conv2d(x, w, groups=6),
    ),
    "conv3d": ([VOLUME, (3, 4, 2, 3, 1)], lambda x, w: ops.conv3d(x, w, 2, 1), lambda x, w: F.conv3d(x, w, None, 2, 1)),
    "conv_transpose": (
        [IMAGE, (6, 2, 3, 2)],
        lambda x, w: ops.conv_transpose(x, w, groups=3, **TRANSPOSED),
        lambda x, w: F.conv_transpose2d(x, w, groups=3, **TRANSPOSED),
    ),
    "conv_transpose NWC": (
        [(2, 9, 3), (3, 2, 4)],
        lambda x, w: ops.conv_transpose(x, w, 2, 3, layout="NWC"),
        lambda x, w: last(F.conv_transpose1d(first(x), first(w), None, 2, 3)),
    ),
    "max_pool": ([IMAGE], lambda x: ops.max_pool(x, 3, 2, 1, 2), lambda x: F.max_pool2d(x, 3, 2, 1, 2)),
    "max_pool ceil": (
        [IMAGE],
        lambda x: ops.max_pool(x, 2, 2, 1, ceil_mode=True),
        lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
    ),
    "avg_pool": ([VOLUME], lambda x: ops.avg_pool(x, 2, padding=1), lambda x: F.avg_pool3d(x, 2, padding=1)),
    "avg_pool ceil": ([IMAGE], lambda x: ops.avg_pool(x, 3, 2, 1, True), lambda x: F.avg_pool2d(x, 3, 2, 1, True)),
    "avg_pool without pad": (
        [IMAGE],
        lambda x: ops.avg_pool(x, 3, 2, 1, True, False, "NHWC"),
        lambda x: last(F.avg_pool2d(first(x), 3, 2, 1, True, False)),
    ),
    "adaptive_avg_pool": ([IMAGE], lambda x: ops.adaptive_avg_pool(x, 4), lambda x: F.adaptive_avg_pool2d(x, 4)),
    "global pool": ([IMAGE], lambda x: ops.adaptive_avg_pool(x, 1), lambda x: F.adaptive_avg_pool2d(x, 1)),
    "adaptive_max_pool": (
        [IMAGE],
        lambda x: ops.adaptive_max_pool(x, (2, 11)),
        lambda x: F.adaptive_max_pool2d(x, (2, 11)),
    ),
    "softmax": ([ROWS], lambda x: ops.softmax(x, 1), lambda x: F.softmax(x, 1)),
    "log_softmax": ([ROWS], ops.log_softmax, lambda x: F.log_softmax(x, -1)),
    "layer_norm": (
        [ROWS, (5, 8), (5, 8)],
        lambda x, w, b: ops.layer_norm(x, w, b, (1, 2)),
        lambda x, w, b: F.layer_norm(x, (5, 8), w, b),
    ),
    "rms_norm": ([ROWS, (8,)], ops.rms_norm, lambda x, w: F.rms_norm(x, (8,), w, 1e-5)),
    "group_norm": ([IMAGE, (6,), (6,)], lambda x, *p: ops.group_norm(x, 2, *p), lambda x, *p: F.group_norm(x, 2, *p)),
    "group_norm last": ([IMAGE], lambda x: ops.group_norm(x, 4, axis=-1), lambda x: last(F.group_norm(first(x), 4))),
    "instance_norm": ([IMAGE, (6,), (6,)], ops.instance_norm, lambda x, w, b: F.instance_norm(x, weight=w, bias=b)),
    "batch_norm": (
        [IMAGE, (6,), (6,), (6,), (6,)],
        lambda x, m, v, w, b: ops.batch_norm(x, m, v * v, w, b),
        lambda x, m, v, w, b: F.batch_norm(x, m, v * v, w, b),
    ),
    **{
        name: ([ROWS], getattr(ops, name), getattr(F, name))
        for name in ("relu", "leaky_relu", "elu", "gelu", "silu", "softplus", "hardswish", "sigmoid", "tanh")
    },
    "gelu tanh": ([ROWS], lambda x: ops.gelu(x, "tanh"), lambda x: F.gelu(x, approximate="tanh")),
    "clip": ([ROWS], lambda x: ops.clip(x, -0.5, 1), lambda x: x.clamp(-0.5, 1)),
    "bias_add": ([IMAGE, (6,)], ops.bias_add, lambda x, b: x + b[:, None, None]),
    "where": ([(5, 1), (9,)], lambda a, b: ops.where(a > b, a, 2.5), lambda a, b: torch.where(a > b, a, 2.5)),
    "arithmetic": ([(5, 1), (9,)], *[lambda a, b: (1 - a) / (b**2 + 1) * -abs(a) + a % b + 3 // b] * 2),
    "full": ([(5,)], lambda x: ops.full((2, *x.shape), 3) + x, lambda x: torch.full((2, 5), 3) + x),
    "sum": ([IMAGE], lambda x: ops.sum(x, (0, -2), True), lambda x: x.sum((0, -2), True)),
    "prod": ([ROWS], lambda x: ops.prod(x, 1), lambda x: x.prod(1)),
    "max": ([ROWS], ops.max, torch.max),
    "min": ([ROWS], lambda x: ops.min(x, 1), lambda x: x.amin(1)),
    "any": ([ROWS], lambda x: ops.any(x > 1, 1), lambda x: (x > 1).any(1)),
    "all": ([ROWS], lambda x: ops.all(x > -1, 1), lambda x: (x > -1).all(1)),
    "mean": ([ROWS], lambda x: ops.mean(x, 1, True), lambda x: x.mean(1, True)),
    "variance": ([ROWS], lambda x: ops.variance(x, 1, correction=1), lambda x: x.var(1)),
    "argmax": ([ROWS], ops.argmax, torch.argmax),
    "argmin ties": ([ROWS], lambda x: ops.argmin(te.floor(x), 1), lambda x: x.floor().argmin(1)),
    "pad": ([ROWS], lambda x: ops.pad(x, [(1, 2), (-1, 3)], 7), lambda x: F.pad(x, (-1, 3, 1, 2), value=7)),
    "pad reflect": ([IMAGE], lambda x: ops.pad(x, [2, 3], mode="reflect"), lambda x: F.pad(x, (3, 3, 2, 2), "reflect")),
    "pad edge": ([IMAGE], lambda x: ops.pad(x, [2, 3], mode="edge"), lambda x: F.pad(x, (3, 3, 2, 2), "replicate")),
    "reshape": ([IMAGE], lambda x: ops.reshape(x, (2, 4, -1, 3)), lambda x: x.reshape(2, 4, -1, 3)),
    "flatten": ([(5, 1, 9)], lambda x: ops.reshape(x, -1), torch.flatten),
    "transpose": ([IMAGE], lambda x: ops.transpose(x, (2, 0, 3, 1)), lambda x: x.permute(2, 0, 3, 1)),
    "indexing": ([IMAGE], *[lambda x: x[-1, None, ..., 1:-2:2, -3:100]] * 2),
    "slice": ([ROWS], lambda x: ops.slice(x, 1, -2, 0, -2), lambda x: x[:, [3, 1]]),
    "flip": ([ROWS], lambda x: ops.flip(x, (0, 1)), lambda x: x.flip(0, 1)),
    "concat": ([(2, 5), (2, 0), (2, 9), (2, 1)], lambda *xs: ops.concat(xs, 1), lambda *xs: torch.cat(xs, 1)),
    "split": ([IMAGE], lambda x: ops.split(x, 3, 2)[1], lambda x: x[:, :, 3:6]),
    "split by sizes": ([IMAGE], lambda x: ops.split(x, [1, 3, 2], 1)[2], lambda x: x[:, 4:]),
    "take": ([ROWS, (2, 9)], lambda x, i: ops.take(x, ops.cast(i > 0, "int32"), 1), lambda x, i: x[:, (i > 0).long()]),
    "gather": (
        [ROWS, (3, 9, 8)],
        lambda x, i: ops.gather(x, (i > 0).astype("int64"), 1),
        lambda x, i: x.gather(1, (i > 0).long()),
    ),
    "broadcast_to": ([(5, 1)], lambda x: ops.broadcast_to(x, (2, x.shape[0], 3)), lambda x: x.expand(2, 5, 3)),
}


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_operator(case, symbolic):
    shapes, ours, theirs = CASES[case]
    random = np.random.default_rng(0)
    inputs = {f"x{i}": random.normal(size=shape).astype("float32") for i, shape in enumerate(shapes)}
    sizes = {5: te.var("m"), 9: te.var("n")} if symbolic else {}
    tensors = {name: te.placeholder([sizes.get(size, size) for size in x.shape]) for name, x in inputs.items()}
    got = ls.reference(te.function({**tensors, "y": ours(*tensors.values())}), inputs)["y"]
    want = theirs(*map(torch.from_numpy, inputs.values())).numpy()
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)
