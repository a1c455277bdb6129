"""Functions whose time is that of their traffic."""

from __future__ import annotations

from typing import Literal

import attrs

from bench.workloads.workload import Shape, Workload
from lightsched import ops, te


@attrs.frozen
class Streaming(Workload):
    """One pass over a large array."""

    kind: Literal[
        "add_silu",
        "softmax",
        "layer_norm",
        "sum_all",
        "sum_columns",
        "transpose",
        "cumsum",
        "sort",
        "route",
        "route_counts",
        "product_norm",
        "two_products",
        "product_beside_sort",
        "norm_product",
        "solve",
    ]
    shape: Shape
    dtype: str = "float16"

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        x = te.placeholder(self.shape, self.dtype, "x")
        match self.kind:
            case "add_silu":
                residual = te.placeholder(self.shape, self.dtype, "residual")
                return [x, residual], ops.silu(x + residual)
            case "layer_norm":
                gamma, beta = (te.placeholder(self.shape[-1:], self.dtype, name) for name in ("gamma", "beta"))
                return [x, gamma, beta], ops.layer_norm(x, gamma, beta)
            case "softmax":
                return [x], ops.softmax(x)
            case "transpose":
                return [x], ops.transpose(x)
            case "cumsum":
                return [x], ops.cumsum(x)
            case "sort":
                return [x], ops.sort(x)
            case "norm_product":  # one token, and the matrix is the large array
                token = te.placeholder((1, self.shape[-1]), self.dtype, "token")
                return [x, token], ops.dense(ops.rms_norm(token, eps=1e-5), x)
            case "product_norm":  # a few tokens, whose product is split along K
                tokens = te.placeholder((8, self.shape[-1]), self.dtype, "tokens")
                return [x, tokens], ops.rms_norm(ops.dense(tokens, x), eps=1e-5)
            case "two_products":  # of the two halves of the matrix, with nothing in common
                a, b = (te.placeholder((rows, self.shape[-1]), self.dtype, f"rows{rows}") for rows in (64, 48))
                half = self.shape[0] // 2
                return [x, a, b], ops.max(ops.dense(a, x[:half]), 0) - ops.max(ops.dense(b, x[half:]), 0)
            case "product_beside_sort":
                token = te.placeholder((1, self.shape[-1]), self.dtype, "token")
                others = te.placeholder((8, 256), self.dtype, "others")
                return [x, token, others], ops.sort(others)[:, 128:129] + ops.dense(token, x)
            case "solve":  # small factors keep a random system well conditioned
                matrix = te.placeholder((*self.shape[:-1], self.shape[-2]), self.dtype, "matrix")
                return [x, matrix], ops.solve_triangular(matrix * 0.0625, x, upper=False, unitriangular=True)
            case "route":  # the 8 experts of each token, all in order
                return [x], ops.sort(ops.reshape(ops.topk(ops.softmax(x), 8)[1], (-1,))).astype(self.dtype)
            case "route_counts":  # the same, and then where each expert's group ends
                picks = ops.sort(ops.reshape(ops.topk(ops.softmax(x), 8)[1], (-1,)))
                none, ones = te.compute(self.shape[-1:], lambda _: 0), te.compute(picks.shape, lambda _: 1)
                ends = ops.cumsum(ops.index_add(none, picks, ones))
                return [x], ops.concat([picks.astype(self.dtype), ends.astype(self.dtype)], 0)
            case "sum_all" | "sum_columns":
                return [x], ops.sum(x, axis=0)
