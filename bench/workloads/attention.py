"""Attention, plain and in the forms that models give it."""

from __future__ import annotations

import attrs

from bench.workloads.workload import Workload, product_operations
from lightsched import ops, te

VARIANTS = ("sinks", "merged", "masked", "rotary", "biased")  # of attention


@attrs.frozen
class Attention(Workload):
    """In float16. A causal one counts half the operations, as FlashAttention's figures do."""

    batch: int
    heads: tuple[int, int]  # of the queries, and of the keys and values
    queries: int
    keys: int
    head: int
    is_causal: bool = False

    @property
    def operations(self) -> int:
        products = self.batch * self.heads[0] * (1 if self.is_causal else 2)
        return product_operations(products, self.queries, self.keys, self.head)

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        q = te.placeholder((self.batch, self.heads[0], self.queries, self.head), "float16", "q")
        k, v = (te.placeholder((self.batch, self.heads[1], self.keys, self.head), "float16", name) for name in "kv")
        return [q, k, v], ops.attention(q, k, v, is_causal=self.is_causal)


@attrs.frozen
class AttentionVariant(Attention):
    """One step away from the textbook, written out in plain operators.

    Each kind has two more inputs, `first` and `second`:
    sinks    a column for each head, which is joined to the scores and dropped from the weights; a scale for each
    merged   a partial result and its logsumexp, which are merged with this one by its own
    masked   positive where a weight is kept after the softmax; and a scale for each head
    rotary   queries and keys of half as long a head, whose product is added to the scores
    biased   each query's bias for the row and for the column of a key, in a grid 64 wide
    """

    kind: str = attrs.field(kw_only=True)

    @property
    def operations(self) -> int:
        return super().operations * (5 if self.kind == "rotary" else 4) // 4

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        (q, k, v), _ = super().tensors()
        rows, sharing = q.shape[:3], self.heads[0] // self.heads[1]
        by_head = (1, self.heads[0], 1, 1), "float32"
        shapes = {
            "sinks": [by_head, by_head],
            "merged": [(q.shape, "float16"), ((*rows, 1), "float32")],
            "masked": [((self.queries, self.keys), "int8"), by_head],
            "rotary": [((*each.shape[:3], self.head // 2), "float16") for each in (q, k)],
            "biased": [((*rows, length), "float16") for length in (self.keys // 64, 64)],
        }
        more = [te.placeholder(*each, name) for name, each in zip(("first", "second"), shapes[self.kind], strict=True)]

        def for_each_head(x: te.Tensor) -> te.Tensor:
            return te.compute((*rows[:2], *x.shape[2:]), lambda b, h, j, d: x[b, h // sharing, j, d])

        def product(a: te.Tensor, b: te.Tensor) -> te.Tensor:
            return ops.matmul(a, for_each_head(b), transpose_b=True, out_dtype="float32")

        s = (product(q, k) + product(*more) if self.kind == "rotary" else product(q, k)) * self.head**-0.5
        if self.kind == "biased":
            s = te.compute(s.shape, lambda *i, s=s: s[i] + more[0][(*i[:3], i[3] // 64)] + more[1][(*i[:3], i[3] % 64)])
        if self.kind == "sinks":
            weights = ops.slice(ops.softmax(ops.concat([s, ops.broadcast_to(more[0], (*rows, 1))], 3)), 3, 0, -1)
        else:
            weights = ops.where(more[0] > 0, ops.softmax(s), 0) if self.kind == "masked" else ops.softmax(s)
        weights = weights * more[1] if self.kind in ("sinks", "masked") else weights
        out = ops.matmul(weights.astype("float16"), for_each_head(v), out_dtype="float32")
        if self.kind == "merged":
            peak = ops.max(s, 3, keepdims=True)
            total = ops.sum(te.compute(s.shape, lambda *i: te.exp(s[i] - peak[(*i[:3], 0)])), 3, keepdims=True)
            own = te.compute(peak.shape, lambda *i: peak[i] + te.log(total[i]))
            out = more[0] + (out - more[0]) * ops.sigmoid(own - more[1])
        return [q, k, v, *more], out.astype("float16")


@attrs.frozen
class ModelAttention(Workload):
    """In float16, as one kind of model has it. Operations are counted as if no key were hidden.

    wide       a VAE's single head of 512
    absorbed   MLA's decoding: one token's heads are the rows, and a value is the first 512 of a key's 576
    documents  heads of 128; a query sees the earlier keys of its own document, and there are four
    buckets    heads of 64; T5's bias, looked up by the logarithm of the distance
    """

    kind: str
    batch: int
    heads: int
    keys: int

    @property
    def _sizes(self) -> tuple[int, int, int, int]:
        """Matrices in a sequence, their rows, and the lengths of a key and of a value."""
        head = {"wide": 512, "absorbed": 576, "documents": 128, "buckets": 64}[self.kind]
        return (1, self.heads, head, 512) if self.kind == "absorbed" else (self.heads, self.keys, head, head)

    @property
    def operations(self) -> int:
        matrices, rows, head, value_head = self._sizes
        return product_operations(self.batch * matrices, rows, self.keys, head + value_head)

    def fixed_inputs(self) -> dict[str, list[int]]:
        return {"documents": [4 * key // self.keys for key in range(self.keys)]} if self.kind == "documents" else {}

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        matrices, rows, head, value_head = self._sizes
        q = te.placeholder((self.batch, matrices, rows, head), "float16", "q")
        k, v = (te.placeholder((self.batch, matrices, self.keys, head), "float16", name) for name in "kv")
        if self.kind == "absorbed":
            return [q, k], ops.attention(q, k, ops.slice(k, 3, 0, value_head))
        if self.kind == "documents":
            ids = te.placeholder((self.keys,), "int32", "documents")
            same = te.compute((rows, self.keys), lambda i, j: ids[i] == ids[j])
            return [q, k, v, ids], ops.attention(q, k, v, same, is_causal=True)
        if self.kind == "buckets":
            learned = te.placeholder((32, self.heads), "float16", "learned")
            bucket = te.compute(
                (rows, self.keys), lambda i, j: te.log(te.abs(j - i).astype("float32") + 1.5).astype("int64")
            )
            bias = te.compute((self.heads, rows, self.keys), lambda h, i, j: learned[bucket[i, j], h])
            return [q, k, v, learned], ops.attention(q, k, v, bias)
        return [q, k, v], ops.attention(q, k, v)
