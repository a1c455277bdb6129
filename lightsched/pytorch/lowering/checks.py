"""What eager refuses at run time: an index out of range, and a failed assert.

Tracing puts a `check_index` before each operator that takes indices. That node has a side effect, so it outlives the
operator's decomposition, and its removal if nothing uses the result.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.nn import _reduction, functional

from lightsched import te
from lightsched.frontend.builder import tensor as builder
from lightsched.frontend.builder.sizes import Size
from lightsched.frontend.value import Value, as_index, as_value, cast
from lightsched.pytorch.fakes import fake_of
from lightsched.pytorch.lowering.arrays import Array
from lightsched.pytorch.lowering.table import Call, arguments_of, aten, lowers

Range = tuple[Tensor, Any, Any]  # indices, the least that is allowed, and the first that is too large
_ANY_COUNT = 2**62
_NO_MESSAGE = "it does not hold"
_IS_CHECKED: ContextVar[bool] = ContextVar("within an operator whose indices are checked", default=False)


class Checked(NamedTuple):
    """What the lowering of a check gives."""

    holds: builder.Tensor
    message: str


def _message(name: str) -> str:
    return f"{name}: an index is out of range"


@torch.library.custom_op("lightsched::check_index", mutates_args=())
def _check_index(index: Tensor, low: int, high: int, name: str) -> None:
    torch._assert_async(((index.long() >= low) & (index.long() < high)).all(), _message(name))


_check_index.register_fake(lambda *_: None)
check_index = torch.fx.node.has_side_effect(_check_index._opoverload)


def _along(x: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> Iterator[Range]:
    if _has_slices(x, [dim]):
        yield index, 0, x.shape[dim] if x.ndim else 1


def _from_either_end(x: Tensor, dim: int, index: Tensor, *_: Any) -> Iterator[Range]:
    return ((index, -size, size) for _, _, size in _along(x, dim, index))


def _advanced(x: Tensor, indices: list[Tensor | None], *_: Any, **__: Any) -> Iterator[Range]:
    given = {d: index for d, index in enumerate(indices) if index is not None}
    # PyTorch runs what has a mask among its indices.
    is_plain = not any(i.dtype in (torch.bool, torch.uint8) or _is_zero(i.numel()) for i in given.values())
    if is_plain and _has_slices(x, list(given)):
        yield from ((index, -x.shape[d], x.shape[d]) for d, index in given.items())


def _classes(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Iterator[Range]:
    yield torch.where(target != ignored, target, 0), 0, x.shape[min(1, x.ndim - 1)]


def _has_slices(x: Tensor, dims: list[int]) -> bool:
    """Eager looks at an index only to move an element."""
    return not any(_is_zero(size) for d, size in enumerate(x.shape) if d not in dims and d - x.ndim not in dims)


def _is_zero(size: Any) -> bool:
    return statically_known_true(size == 0)


_RANGES: dict[Any, Any] = {
    **dict.fromkeys((aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce), _along),
    **dict.fromkeys((aten.index_select, aten.index_copy, aten.index_add, aten.index_reduce), _along),
    aten.index_fill: _from_either_end,
    **dict.fromkeys((aten.index, aten.index_put), _advanced),
    aten.embedding: lambda weight, index, *_, **__: _along(weight, 0, index),
    aten.take: lambda x, index: [(index, -x.numel(), x.numel())],
    **dict.fromkeys((aten.nll_loss_forward, aten.nll_loss2d_forward), _classes),
    **dict.fromkeys((aten.max_unpool2d, aten.max_unpool3d), lambda x, index, size, *_: [(index, 0, math.prod(size))]),
}
# These make their own indices, or are promised good ones.
_TRUSTED = ("_unsafe_", "upsample_", "grid_sampler", "im2col", "col2im", "roll")


def with_index_checks(table: Mapping[Any, Callable[..., Any]], lowered: Mapping[Any, Any]) -> dict[Any, Any]:
    """The decompositions, and for each operator that takes indices one that first checks them."""
    checked = dict(table)
    for op in (*table, *lowered):
        packet: Any = getattr(op, "overloadpacket", None)
        if packet in _RANGES and not op._schema.is_mutable:
            checked[op] = _checking(packet.__name__.removesuffix("_forward"), _RANGES[packet], table.get(op))
        elif packet is not None and op in table and packet.__name__.startswith(_TRUSTED):
            checked[op] = _checking(packet.__name__, lambda *_, **__: (), table[op])
    return checked | {
        aten.one_hot.default: one_hot,
        aten.multilabel_margin_loss_forward.default: _label_margins,
        aten._assert_async.default: _assert_with_a_message,
    }


def _assert_with_a_message(condition: Tensor) -> None:
    """PyTorch drops the overload that has none as dead code."""
    aten._assert_async.msg(condition, _NO_MESSAGE)


def _checking(name: str, ranges: Callable[..., Any], decomposition: Callable[..., Any] | None) -> Callable[..., Any]:
    def checked(*args: Any, **kwargs: Any) -> Any:
        for index, low, high in () if _IS_CHECKED.get() else ranges(*args, **kwargs):
            check_index(index, low, high, name)
        if decomposition is None:
            return NotImplemented  # the operator itself is traced
        token = _IS_CHECKED.set(True)
        try:
            return decomposition(*args, **kwargs)
        finally:
            _IS_CHECKED.reset(token)

    return checked


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """PyTorch traces this as a comparison, before any table of decompositions sees it."""
    is_inferred = statically_known_true(num_classes == -1)
    check_index(tensor, 0, _ANY_COUNT if is_inferred else num_classes, "one_hot")
    return aten.one_hot.default._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, tensor, num_classes)  # type: ignore[no-any-return]


def _label_margins(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """A row's labels end at its first -1. PyTorch's decomposition counts those from there on as class 0."""
    scores, labels = torch.atleast_2d(x), torch.atleast_2d(target)
    check_index(labels, -1, scores.shape[1], "multilabel_margin_loss")
    counts = ((labels < 0).cumsum(1) == 0)[..., None]
    is_label = ((labels[..., None] == torch.arange(scores.shape[1], device=x.device)) & counts).any(1)
    margins = (1 - scores.gather(1, labels.clamp(min=0))[..., None] + scores[:, None]).relu()
    losses = margins.where(counts & ~is_label[:, None], 0).mean(2).sum(1).reshape(x.shape[:-1])
    return (torch.clone, torch.mean, torch.sum)[reduction](losses), is_label.to(x.dtype).reshape(target.shape)


def multilabel_margin_loss(
    input: Tensor, target: Tensor, size_average: Any = None, reduce: Any = None, reduction: str = "mean"
) -> Tensor:
    """`torch.compile` applies PyTorch's decomposition of this too before any table."""
    if size_average is not None or reduce is not None:
        reduction = _reduction.legacy_get_string(size_average, reduce)
    return _label_margins(input, target, _reduction.get_enum(reduction))[0]


REPLACEMENTS: dict[Any, Any] = {functional.one_hot: one_hot, functional.multilabel_margin_loss: multilabel_margin_loss}

_KEEP_VALUES = (aten._to_copy.default, aten.clone.default)
_PICKS = {aten.sort.default: 1, aten.sort.stable: "dim", aten.topk.default: 2, aten.max.dim: 1, aten.min.dim: 1}


def _are_positions_below(index: Node, high: Any) -> bool:
    """Whether indices are what a sort or an argmax found along a dimension that is no longer than `high`."""
    node: Any = index
    while getattr(node.target, "is_view", False) or node.target in _KEEP_VALUES:
        if fake_of(node).dtype != fake_of(node.args[0]).dtype:
            return False
        node = node.args[0]
    if node.target in (aten.argmax.default, aten.argmin.default):
        dim = arguments_of(node)[0][1]
    elif node.target is operator.getitem and node.args[1] == 1 and node.args[0].target in _PICKS:
        node = node.args[0]
        (positional, keywords), place = arguments_of(node), _PICKS[node.target]
        dim = keywords[place] if isinstance(place, str) else positional[place]  # type: ignore[call-overload]
    else:
        return False
    source = fake_of(node.args[0])
    return statically_known_true((source.numel() if dim is None or not source.ndim else source.shape[dim]) <= high)


@lowers(check_index)
def _lower_check_index(call: Call, index: Array, low: Size, high: Size, name: str) -> Checked:
    if _are_positions_below(call.node.all_input_nodes[0], call.traced(2)):
        return Checked(te.compute((), lambda: as_value(True), call.name), _message(name))

    def holds(*i: Value) -> Value:
        at = Value(as_index(cast(index.tensor[i], "int64")))
        return (at >= low) & (at < high)

    return Checked(te.compute(index.tensor.shape, holds, call.name), _message(name))


@lowers(aten._assert_async.msg, aten._assert_scalar.default)
def _assert(call: Call, condition: Any, message: str = "") -> Checked:
    value = condition[(0,) * condition.ndim] if isinstance(condition, Array) else as_value(condition)
    name = call.node.target.overloadpacket.__name__  # type: ignore[union-attr]
    return Checked(te.compute((), lambda: cast(value, "bool"), call.name), f"{name}: {message or _NO_MESSAGE}")


def is_assert(node: Node) -> bool:
    """Whether a node checks what only the data can tell. A call checks the conditions on its sizes on the host."""
    if node.target is aten._assert_scalar.default:
        return has_free_unbacked_symbols(fake_of(node.args[0]))
    return node.target in (check_index, aten._assert_async.msg)
