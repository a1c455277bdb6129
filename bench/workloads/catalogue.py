"""The functions that are measured. Each is plain data, from which every peer makes its own version."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal

import attrs

import lightsched as ls
from lightsched import ops, te
from lightsched.ir.expr import Buffer

Shape = tuple[int, ...]
VARIANTS = ("sinks", "merged", "masked", "rotary", "biased")  # of attention
_MEMORY_BOUND_ROWS = 32  # with so few rows, reading the weights takes longer than multiplying them


@attrs.frozen
class Workload:
    """A function of some arrays with one result, `out`."""

    name: str

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        raise NotImplementedError

    @property
    def operations(self) -> int:
        """Multiplications and additions, or 0 where the traffic is what counts."""
        return 0

    def fixed_inputs(self) -> dict[str, list[int]]:
        """Those that must not be random."""
        return {}

    def module(self) -> ls.Module:
        inputs, out = self.tensors()
        return te.function({tensor.name: tensor for tensor in inputs} | {"out": out}, self.name)


def shape_of(buffer: Buffer) -> Shape:
    return tuple(extent.value for extent in buffer.shape)


def _product_operations(batch: int, m: int, n: int, k: int) -> int:
    return 2 * batch * m * n * k if m > _MEMORY_BOUND_ROWS else 0


@attrs.frozen
class Gemm(Workload):
    """relu(x @ w + bias). In `layout`, "t" marks an operand that is stored transposed."""

    m: int
    n: int
    k: int
    layout: str = "nt"
    dtype: str = "float16"
    batch: Shape = ()

    @property
    def operations(self) -> int:
        return _product_operations(math.prod(self.batch), self.m, self.n, self.k)

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        transpose_x, transpose_w = (letter == "t" for letter in self.layout)
        total, result = ("int32", "int32") if self.dtype == "int8" else ("float32", self.dtype)
        x = te.placeholder(self.batch + ((self.k, self.m) if transpose_x else (self.m, self.k)), self.dtype, "x")
        w = te.placeholder(self.batch + ((self.n, self.k) if transpose_w else (self.k, self.n)), self.dtype, "w")
        bias = te.placeholder((self.n,), result, "bias")
        product = ops.matmul(x, w, transpose_x, transpose_w, out_dtype=total)
        out = te.compute(product.shape, lambda *i: te.maximum(product[i].astype(result) + bias[i[-1]], 0), "bias_relu")
        return [x, w, bias], out


@attrs.frozen
class DenseAdd(Workload):
    """x @ w.T + residual in float16."""

    m: int
    n: int
    k: int

    @property
    def operations(self) -> int:
        return _product_operations(1, self.m, self.n, self.k)

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        x, w = te.placeholder((self.m, self.k), "float16", "x"), te.placeholder((self.n, self.k), "float16", "w")
        residual = te.placeholder((self.m, self.n), "float16", "residual")
        return [x, w, residual], ops.dense(x, w) + residual


@attrs.frozen
class Int4Gemm(Workload):
    """x @ w.T, where w is 4-bit fields, eight to a word, less ZERO_POINT and times one scale for each GROUP."""

    GROUP = 32
    ZERO_POINT = 7

    m: int
    n: int
    k: int

    @property
    def operations(self) -> int:
        return _product_operations(1, self.m, self.n, self.k)

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        x = te.placeholder((self.m, self.k), "float16", "x")
        packed = te.placeholder((self.n, self.k // 8), "uint32", "packed")
        scale = te.placeholder((self.n, self.k // self.GROUP), "float16", "scale")
        return [x, packed, scale], ops.dense(x, ops.dequantize_packed(packed, scale, self.ZERO_POINT))


@attrs.frozen
class GgufGemm(Workload):
    """x @ w.T, where w is Q4_0's blocks. Two bits of each scale's exponent are cleared, so that any bytes will do."""

    SCALE_MASK = 0xAF

    m: int
    n: int
    k: int

    @property
    def operations(self) -> int:
        return _product_operations(1, self.m, self.n, self.k)

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        x = te.placeholder((self.m, self.k), "float16", "x")
        blocks = te.placeholder((self.n, self.k // 32, 18), "uint8", "blocks")

        def weight(j: Any, k: Any) -> Any:
            low, high, pair = (blocks[j, k // 32, place].astype("int32") for place in (0, 1, 2 + k % 16))
            scale = te.reinterpret((low | (high & self.SCALE_MASK) << 8).astype("uint16"), "float16")
            return (te.if_then_else(k % 32 < 16, pair & 15, pair >> 4) - 8).astype("float16") * scale

        return [x, blocks], ops.dense(x, te.compute((self.n, self.k), weight, "w"))


@attrs.frozen
class ScaledGemm(Workload):
    """x @ w.T for 8-bit weights, times a scale for each row and one for each column, in bfloat16."""

    m: int
    n: int
    k: int
    x_type: str
    w_type: str

    @property
    def operations(self) -> int:
        return _product_operations(1, self.m, self.n, self.k)

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        x, w = te.placeholder((self.m, self.k), self.x_type, "x"), te.placeholder((self.n, self.k), self.w_type, "w")
        rows, columns = (
            te.placeholder((self.m, 1), "float32", "rows"),
            te.placeholder((1, self.n), "float32", "columns"),
        )
        product = ops.dense(x, w, out_dtype="int32" if self.x_type == "int8" else "float32")
        return [x, w, rows, columns], ops.cast(product * rows * columns, "bfloat16")


@attrs.frozen
class BlockScaledGemm(Workload):
    """x @ w.T in bfloat16, for fp8 operands whose rows have a scale for each block of K."""

    m: int
    n: int
    k: int
    block: int

    @property
    def operations(self) -> int:
        return _product_operations(1, self.m, self.n, self.k)

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        def operand(name: str, rows: int) -> tuple[te.Tensor, te.Tensor, te.Tensor]:
            codes = te.placeholder((rows, self.k), "float8_e4m3fn", name)
            scales = te.placeholder((rows, self.k // self.block), "float32", f"{name}_scales")
            scaled = te.compute(codes.shape, lambda i, k: codes[i, k].astype("float32") * scales[i, k // self.block])
            return codes, scales, scaled

        (x, p, left), (w, q, right) = operand("x", self.m), operand("w", self.n)
        return [x, w, p, q], ops.cast(ops.dense(left, right), "bfloat16")


@attrs.frozen
class MicroscaledGemm(Workload):
    """x @ w.T in bfloat16, with scales in cuBLAS's tiles. With `only_weights`, x is bfloat16 and scales lie in rows."""

    m: int
    n: int
    k: int
    format: str  # "mxfp8", "mxfp4" or "nvfp4"
    only_weights: bool = False

    @property
    def operations(self) -> int:
        return _product_operations(1, self.m, self.n, self.k)

    @property
    def block(self) -> int:
        return 16 if self.format == "nvfp4" else 32

    def _scales(self, rows: int) -> tuple[int, ...]:
        return (rows, self.k // self.block) if self.only_weights else (-(-rows // 128) * 128 * self.k // self.block,)

    def fixed_inputs(self) -> dict[str, list[int]]:
        """Random bytes would span all of float32."""
        sides = {"w": self.n} if self.only_weights else {"x": self.m, "w": self.n}
        counts = {name: self._scales(rows)[-1] for name, rows in sides.items() if self.format != "nvfp4"}
        return {f"{name}_scales": [123 + i % 5 for i in range(count)] for name, count in counts.items()}

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        def operand(name: str, rows: int) -> list[te.Tensor]:
            width, dtype = (self.k, "float8_e4m3fn") if self.format == "mxfp8" else (self.k // 2, "uint8")
            codes, scale_type = (
                te.placeholder((rows, width), dtype, name),
                "float8_e4m3fn" if self.block == 16 else "uint8",
            )
            scales = te.placeholder(self._scales(rows), scale_type, f"{name}_scales")
            return [codes, scales, ops.dequantize_blocks(codes, scales, "bfloat16")]

        *left, x = (
            [te.placeholder((self.m, self.k), "bfloat16", "x")] * 2 if self.only_weights else operand("x", self.m)
        )
        *right, w = operand("w", self.n)
        return [*left, *right], ops.dense(x, w)


@attrs.frozen
class GatedGemm(Workload):
    """silu(x @ gate.T) * (x @ up.T) in bfloat16."""

    m: int
    n: int
    k: int

    @property
    def operations(self) -> int:
        return _product_operations(2, self.m, self.n, self.k)

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        x = te.placeholder((self.m, self.k), "bfloat16", "x")
        gate, up = (te.placeholder((self.n, self.k), "bfloat16", name) for name in ("gate", "up"))
        return [x, gate, up], ops.silu(ops.dense(x, gate)) * ops.dense(x, up)


@attrs.frozen
class GroupedGemm(Workload):
    """Groups of rows, each times its own expert's weights, in bfloat16. The later groups are the longer."""

    m: int
    n: int
    k: int
    experts: int

    @property
    def operations(self) -> int:
        return _product_operations(1, self.m, self.n, self.k)

    def fixed_inputs(self) -> dict[str, list[int]]:
        return {"ends": [round(self.m * (number / self.experts) ** 1.5) for number in range(1, self.experts + 1)]}

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        x = te.placeholder((self.m, self.k), "bfloat16", "x")
        w = te.placeholder((self.experts, self.n, self.k), "bfloat16", "w")
        ends = te.placeholder((self.experts,), "int32", "ends")
        return [x, w, ends], ops.grouped_mm(x, w, ends, transpose_b=True)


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
        return _product_operations(products, self.queries, self.keys, self.head)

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
        return _product_operations(self.batch * matrices, rows, self.keys, head + value_head)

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


@attrs.frozen
class Conv(Workload):
    """A float16 convolution with a bias, and then the steps that are switched on, in the order below.

    Channels-last data has its weights as HWIO, or HWOI if depthwise. Channels-first data has them as OIHW.
    """

    batch: int
    channels: int
    filters: int
    size: Shape
    taps: Shape
    padding: Shape
    channels_last: bool = False
    depthwise: bool = False
    stride: int = attrs.field(default=1, kw_only=True)
    groups: int = attrs.field(default=1, kw_only=True)
    out_dtype: str = "float16"
    shift: bool = False  # add one value for each image, filter and frame
    residual: bool = attrs.field(default=False, kw_only=True)  # or one for each result
    relu: bool = True
    pad_output: bool = False  # add a last row and a last column of zeros

    @property
    def positions(self) -> Shape:
        geometry = zip(self.size, self.taps, self.padding, strict=True)
        return tuple((size + 2 * padding - taps) // self.stride + 1 for size, taps, padding in geometry)

    @property
    def operations(self) -> int:
        products = self.batch * self.filters * self.channels * math.prod(self.positions) * math.prod(self.taps)
        return 0 if self.depthwise else 2 * products // self.groups

    def tensors(self) -> tuple[list[te.Tensor], te.Tensor]:
        layouts: dict[str, Any] = {}
        channels = self.channels // self.groups
        data, weight = (self.batch, self.channels, *self.size), (self.filters, channels, *self.taps)
        if self.channels_last:
            layouts = {"layout": "NHWC", "kernel_layout": "HWOI" if self.depthwise else "HWIO"}
            data = (self.batch, *self.size, self.channels)
            weight = (*self.taps, channels, 1 if self.depthwise else self.filters)
        x, w = te.placeholder(data, "float16", "x"), te.placeholder(weight, "float16", "w")
        inputs = [x, w, te.placeholder((self.filters,), "float16", "bias")]
        convolve = ops.conv3d if len(self.size) == 3 else ops.conv2d
        groups = self.channels if self.depthwise else self.groups
        out = convolve(x, w, self.stride, padding=self.padding, groups=groups, out_dtype=self.out_dtype, **layouts)
        out = ops.bias_add(out, inputs[2], axis=-1 if self.channels_last else 1)
        if self.shift:
            inputs.append(te.placeholder((self.batch, self.filters, self.positions[0], 1, 1), "float16", "shift"))
            out = out + inputs[-1]
        if self.residual:
            inputs.append(te.placeholder(out.shape, "float16", "residual"))
            out = out + inputs[-1]
        out = ops.relu(out) if self.relu else out
        return inputs, ops.pad(out, [(0, 1), (0, 1)]) if self.pad_output else out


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
            case "solve":  # small factors keep a random system well conditioned
                matrix = te.placeholder((*self.shape[:-1], self.shape[-2]), self.dtype, "matrix")
                return [x, matrix], ops.solve_triangular(matrix * 0.0625, x, upper=False, unitriangular=True)
            case "route":  # the 8 experts of each token, all in order
                return [x], ops.sort(ops.reshape(ops.topk(ops.softmax(x), 8)[1], (-1,))).astype(self.dtype)
            case "sum_all" | "sum_columns":
                return [x], ops.sum(x, axis=0)


def _resnet50() -> Iterator[Conv]:
    """Its 23 different convolutions, on 32 channels-last pictures. A bias stands for each batch norm."""

    def layer(name: str, channels: int, filters: int, side: int, taps: int, **options: Any) -> Conv:
        geometry = (side, side), (taps, taps), (taps // 2, taps // 2)
        return Conv(f"resnet50_{name}", 32, channels, filters, *geometry, channels_last=True, **options)

    yield layer("stem", 3, 64, 224, 7, stride=2)
    for stage, (width, side) in enumerate([(64, 56), (128, 28), (256, 14), (512, 7)], 1):
        if stage == 1:  # its shortcut has the shape of its `expand`
            yield layer("1_enter", width, width, side, 1)
        else:
            yield layer(f"{stage}_enter", 2 * width, width, 2 * side, 1)
            yield layer(f"{stage}_3x3_s2", width, width, 2 * side, 3, stride=2)
            yield layer(f"{stage}_shortcut", 2 * width, 4 * width, 2 * side, 1, stride=2, relu=False)
        yield layer(f"{stage}_reduce", 4 * width, width, side, 1)
        yield layer(f"{stage}_3x3", width, width, side, 3)
        yield layer(f"{stage}_expand", width, 4 * width, side, 1, residual=True)


def _llama() -> Iterator[Workload]:
    """Llama-3-8B's four products, and its widest again with quantised weights."""
    layers = {"qkv": (6144, 4096), "out": (4096, 4096), "up": (14336, 4096), "down": (4096, 14336)}
    for (name, sizes), rows in itertools.product(layers.items(), (8, 32, 64, 256, 1024, 4096)):
        yield Gemm(f"llama_{name}_{rows}", rows, *sizes, dtype="bfloat16")
    for rows in 1, 16, 64, 2048:
        yield Int4Gemm(f"w4a16_{rows}", rows, *layers["up"])
        yield ScaledGemm(f"w8a16_{rows}", rows, *layers["up"], "bfloat16", "int8")
        yield ScaledGemm(f"fp8_{rows}", rows, *layers["up"], "float8_e4m3fn", "float8_e4m3fn")
        yield ScaledGemm(f"int8_{rows}", rows, *layers["up"], "int8", "int8")
    yield from (BlockScaledGemm(f"fp8_blocks_of_{block}", 2048, *layers["up"], block) for block in (32, 128))
    for form, rows in itertools.product(("mxfp8", "mxfp4", "nvfp4"), (16, 2048)):
        yield MicroscaledGemm(f"{form}_{rows}", rows, *layers["up"], form)
    yield from (MicroscaledGemm(f"mxfp4_weights_{rows}", rows, *layers["up"], "mxfp4", True) for rows in (1, 16))
    yield from (GatedGemm(f"gated_{rows}", rows, *layers["up"]) for rows in (1, 16, 2048))


_ROWS = (16384, 4096)

WORKLOADS: tuple[Workload, ...] = (
    Gemm("gemm_4096_nt", 4096, 4096, 4096),
    Gemm("gemm_4096_nn", 4096, 4096, 4096, "nn"),
    Gemm("gemm_4096_tn", 4096, 4096, 4096, "tn"),
    Gemm("gemm_4096_bf16", 4096, 4096, 4096, dtype="bfloat16"),
    Gemm("gemm_4096_int8", 4096, 4096, 4096, dtype="int8"),
    Gemm("gemm_2048_f32", 2048, 2048, 2048, "nn", "float32"),
    Gemm("gemm_ragged", 4000, 3000, 2040),
    Gemm("gemm_odd_pitch", 4095, 4097, 4093),
    Gemm("gemm_batched", 1024, 1024, 64, batch=(32,)),
    Gemm("gemm_long_k", 128, 128, 32768),
    Gemm("gemm_16_rows", 16, 14336, 4096),
    Int4Gemm("gemm_int4", 2048, 4096, 4096),
    DenseAdd("dense_add_17_rows", 17, 1000, 512),
    Conv("conv_nhwc_3x3", 32, 128, 128, (56, 56), (3, 3), (1, 1), channels_last=True, out_dtype="float32"),
    Conv("conv_nchw_3x3", 32, 256, 256, (28, 28), (3, 3), (1, 1)),
    Conv("conv2d_nchw_bias", 50, 8, 320, (72, 128), (3, 3), (1, 1), relu=False),
    Conv("conv3d_two_adds", 2, 1280, 1280, (25, 18, 32), (3, 1, 1), (1, 0, 0), shift=True, relu=False),
    Conv("conv_bias_relu_pad", 1, 17, 40, (9, 17), (2, 2), (0, 0), pad_output=True),
    Conv("depthwise_3x3", 32, 144, 144, (56, 56), (3, 3), (1, 1), channels_last=True, depthwise=True),
    Conv("conv_groups_of_4", 32, 128, 128, (56, 56), (3, 3), (1, 1), channels_last=True, groups=32),
    Attention("attention_prefill", 2, (32, 8), 4096, 4096, 128),
    Attention("attention_causal", 2, (32, 8), 4096, 4096, 128, is_causal=True),
    Attention("attention_decode_1", 1, (32, 8), 1, 8192, 128),
    Attention("attention_decode_16", 16, (32, 8), 1, 8192, 128),
    Attention("attention_vit", 64, (12, 12), 197, 197, 64),
    ModelAttention("attention_vae", "wide", 1, 1, 16384),
    ModelAttention("attention_absorbed", "absorbed", 32, 128, 8192),
    ModelAttention("attention_documents", "documents", 1, 32, 8192),
    ModelAttention("attention_buckets", "buckets", 8, 64, 512),
    *(AttentionVariant(f"attention_{kind}", 2, (32, 8), 4096, 4096, 128, kind=kind) for kind in VARIANTS),
    GroupedGemm("experts_16", 16, 14336, 4096, 8),
    GroupedGemm("experts_8192", 8192, 14336, 4096, 8),
    Gemm("gemv_rows", 1, 14336, 4096),
    Gemm("gemv_columns", 1, 14336, 4096, "nn"),
    Int4Gemm("gemv_int4", 1, 14336, 4096),
    DenseAdd("dense_add_1_row", 1, 1000, 512),
    Streaming("softmax", "softmax", _ROWS),
    Streaming("layer_norm", "layer_norm", _ROWS),
    Streaming("sum_all", "sum_all", (2**26,), "float32"),
    Streaming("sum_columns", "sum_columns", _ROWS),
    Streaming("add_silu", "add_silu", _ROWS),
    Streaming("transpose", "transpose", _ROWS),
    Streaming("softmax_1_row", "softmax", (1, 128256), "float32"),
    Streaming("cumsum", "cumsum", (16, 128256), "float32"),
    Streaming("sort", "sort", (16, 128256), "float32"),
    Streaming("token_norm_product", "norm_product", (14336, 4096)),
    Streaming("solve_triangular", "solve", (1024, 64, 128), "float32"),
    GgufGemm("gguf_q4_0_16", 16, 14336, 4096),
    Streaming("route_8_tokens", "route", (8, 128), "float32"),
    *_llama(),
    *_resnet50(),
)
# What a first run on a GPU times first: each main kind of kernel, the most asked for at the front.
HEADLINES = (
    *("conv_bias_relu_pad", "gemm_4096_nt", "attention_causal", "conv_nhwc_3x3", "gemm_16_rows", "gemv_int4"),
    *("attention_decode_16", "fp8_2048", "conv_nchw_3x3", "conv3d_two_adds", "attention_prefill", "layer_norm"),
)
# These sweep sizes, which matters only when they are timed. Elsewhere a few stand for them all.
SWEEPS = {each.name for each in (*_llama(), *_resnet50())} - {"w4a16_16", "w8a16_16", "fp8_2048", "gated_16"}
