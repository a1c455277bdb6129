"""CPU time from each way in to the first result, with the disk cache empty and then full.

CuPy is a stand-in whose copies and launches do nothing, so a result holds no values, and no time is a GPU's.
Each figure has a process of its own, forked from one that has done the imports and nothing else.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib.util
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

import lightsched as ls
from bench.report.tables import Table, figure, progress
from bench.static.call_overhead import STUB_KERNEL, StubArray, StubContext
from bench.workloads.tvmscript import as_tvmscript
from lightsched import ops, te
from lightsched.runtime import cache as disk_cache
from lightsched.runtime import loading
from lightsched.runtime.compiler import Compiled
from lightsched.target.arch import Arch
from lightsched.target.gpus import as_target

_ROWS, _WIDTH = 64, 256
LAYERS = (1, 100)
_ROUNDS = 3
Start = Callable[[], object]  # what is timed. Whatever makes it is not
Way = Callable[[int, str, Path], Start]
_MEMORY = SimpleNamespace(ptr=1 << 40)


class _IdleGpu(StubContext):
    """Kernels are compiled, or found in the cache, as for a GPU that the target names."""

    load = loading.Context.load

    def __init__(self, target: str) -> None:
        super().__init__()
        named, cupy = as_target(target), self.cupy
        gpu = SimpleNamespace(capability=Arch.named(named.arch).capability, shared_per_block=1 << 20)
        self.describe_gpu = lambda ordinal: gpu  # type: ignore[assignment]
        cupy.empty = lambda shape, dtype: SimpleNamespace(data=_MEMORY, get=lambda: np.empty(shape, dtype))
        cupy.asarray = lambda array: StubArray(array.shape, _MEMORY.ptr)
        stream = mock.MagicMock(ptr=0)
        cupy.cuda.get_current_stream = lambda ordinal=0: stream
        cupy.cuda.MemoryPool, cupy.cuda.using_allocator = mock.Mock, contextlib.nullcontext

    def _load(self, name: str, compiled: Compiled) -> Any:
        return STUB_KERNEL


def _network(layers: int, name: str = "main") -> Any:
    """Residual MLPs."""
    x = te.placeholder((_ROWS, _WIDTH), "float16", "x")
    parameters = {"x": x}
    for n in range(layers):
        up, down = (te.placeholder((_WIDTH, _WIDTH), "float16", f"{role}{n}") for role in ("up", "down"))
        parameters |= {up.name: up, down.name: down}
        x = x + ops.dense(ops.sigmoid(ops.dense(x, up)), down)
    return te.function(parameters | {"y": x}, name)


def _arguments(layers: int) -> list[Any]:
    return [np.ones((rows, _WIDTH), np.float16) for rows in (_ROWS, *[_WIDTH] * 2 * layers)]


def _builder(layers: int, target: str, folder: Path) -> Start:
    arguments = _arguments(layers)
    return lambda: ls.build(_network(layers), target)(*arguments)


def _tvmscript(layers: int, target: str, folder: Path) -> Start:
    text, arguments = _forked(lambda: as_tvmscript(_network(layers).function())), _arguments(layers)
    return lambda: ls.build(ls.parse(text), target)(*arguments)


def _relax(layers: int, target: str, folder: Path) -> Start:
    layer = _forked(lambda: as_tvmscript(_network(1, "layer").function()))
    rows, weight = (f'R.Tensor(({n}, {_WIDTH}), "float16")' for n in (_ROWS, _WIDTH))
    weights = "".join(f", up{n}: {weight}, down{n}: {weight}" for n in range(layers))
    calls = (f"    x = R.call_tir(cls.layer, (x, up{n}, down{n}), out_ty={rows})" for n in range(layers))
    lines = [*layer.splitlines(), "@R.function", f"def main(x: {rows}{weights}):", "    cls = Module", *calls]
    text = "\n    ".join(["@I.ir_module\nclass Module:", *lines, "    return x"])
    arguments = _arguments(layers)
    return lambda: ls.build(ls.parse(text), target, function="main")(*arguments)


def _saved(layers: int, target: str, folder: Path) -> Start:
    def save() -> None:
        names = (f"{role}{n}" for n in range(layers) for role in ("up", "down"))
        weights = dict.fromkeys(names, np.ones((_WIDTH, _WIDTH), np.float16))
        ls.build(_network(layers), target, "sim", constants=weights).save(folder / "model")

    if not (folder / "model").exists():
        _forked(save)
    (x,) = _arguments(0)
    return lambda: ls.Executable.load(folder / "model")(x)


def _module(layers: int) -> tuple[Any, Any]:
    import torch

    class Layer(torch.nn.Sequential):
        def forward(self, x: torch.Tensor) -> Any:
            return x + self[1](self[0](x).sigmoid())

    torch.set_grad_enabled(False)
    linear = functools.partial(torch.nn.Linear, _WIDTH, _WIDTH, bias=False, dtype=torch.float16)
    return torch.nn.Sequential(*(Layer(linear(), linear()) for _ in range(layers))), torch.ones(_ROWS, _WIDTH).half()


def _export(layers: int, target: str, folder: Path) -> Start:
    import torch

    network, x = _module(layers)
    return lambda: ls.build(torch.export.export(network, (x,)), target)(x)


def _compile(layers: int, target: str, folder: Path) -> Start:
    from bench.networks.loading import compiled_by_us

    network, x = _module(layers)
    return lambda: compiled_by_us(network, target, "sim")(x)  # only "sim" takes CPU tensors; `_seconds` overrules it


Ways = dict[str, Way]
WAYS: Ways = {"the builder": _builder, "TVMScript": _tvmscript, "Relax": _relax, "a saved model": _saved}
_TORCH_WAYS: Ways = {"`torch.compile`": _compile, "`torch.export`": _export}


def _forked(work: Callable[[], Any]) -> Any:
    """The result from a child, so that this process learns and remembers nothing."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _WORK.append, (work,)) as pool:
        return pool.submit(_do_work).result()


_WORK: list[Callable[[], Any]] = []  # a closure reaches a child only through the fork


def _do_work() -> Any:
    return _WORK[-1]()


def _seconds(way: Way, layers: int, target: str, folder: Path) -> float:
    os.environ["LIGHTSCHED_CACHE_DIR"] = str(folder / "cache")
    start, gpu = way(layers, target, folder), _IdleGpu(target)
    with mock.patch.object(loading, "context", lambda: gpu), mock.patch.object(ls.Executable, "device", "gpu"):
        began = time.process_time()
        result: Any = start()
        seconds = time.process_time() - began
    assert tuple(result.shape) == (_ROWS, _WIDTH)
    return seconds


def table(ways: Ways, sizes: Sequence[int], target: str) -> Table:
    rows: list[list[object]] = []
    for title, way in ways.items():
        progress(f"startup: {title}")
        rows.append([title])
        if title in _TORCH_WAYS:  # no sooner, or the others would pay for collections among PyTorch's objects
            importlib.import_module("lightsched.pytorch.backend")
        for layers in sizes:
            with tempfile.TemporaryDirectory() as name:
                timed = functools.partial(_seconds, way, layers, target, Path(name))
                rows[-1] += [figure(_forked(timed), " s") for _ in ("cold", "warm")]
    header = ["Way in", *(word for n in sizes for word in (f"{n} layer{'s' * (n > 1)}, cold", "Warm"))]
    return Table("startup", f"CPU time to the first result, for {target}", header, rows)


class _Planned(Exception):
    """Ends a call whose tensors have no memory."""


def _decoding_step(layers: int, target: str) -> tuple[float, float]:
    """Qwen3-8B's, with a static cache: the seconds of PyTorch's tracing, and of our work up to NVRTC."""
    import torch
    import transformers

    from bench.networks.loading import compiled_by_us
    from lightsched.pytorch.dynamo.graphs import Graph

    ours, lower = [], Graph.__init__

    def note_collection(phase: str, _: Any) -> None:
        ours.append(time.process_time() * (-1 if phase == "start" else 1))

    def timed_lower(graph: Graph, *given: Any) -> None:
        began = time.process_time()
        lower(graph, *given)
        ours.append(time.process_time() - began)
        gc.callbacks.append(note_collection)  # lowering puts collections off, so the later ones count as ours

    def timed_plan(graph: Graph, _: Any) -> None:
        gc.callbacks.remove(note_collection)
        began = time.process_time()
        for region in graph._split.regions:
            region._build({})
        ours.append(time.process_time() - began)
        raise _Planned

    config = transformers.Qwen3Config(num_hidden_layers=layers, num_key_value_heads=8, intermediate_size=12288)
    with torch.device("meta"):
        network, token = transformers.Qwen3Model(config).half().eval(), torch.zeros(8, 1, dtype=torch.long)
        cache = transformers.StaticCache(config=config, max_cache_len=8192)
        cache.early_initialization(8, 8, config.head_dim, torch.float16, token.device)
    patches = mock.patch.multiple(Graph, __init__=timed_lower, __call__=timed_plan)
    no_cache = mock.patch.multiple(disk_cache, read=lambda key: None, write=lambda key, content: False)
    began = time.process_time()
    with torch.no_grad(), patches, no_cache, contextlib.suppress(_Planned):
        compiled_by_us(network, target, "sim")(token, position_ids=token + 0, past_key_values=cache)
    return time.process_time() - began - sum(ours), sum(ours)


def decoder_table(target: str, layers: int = 36) -> Table:
    progress("startup: a decoder")
    runs = [_forked(lambda: _decoding_step(layers, target)) for _ in range(_ROUNDS)]
    tracing, ours = map(min, zip(*runs, strict=True))  # other work on the machine may slow either part alone
    total = tracing + ours
    row = [f"a decoding step of {layers} layers", figure(tracing, " s"), figure(total, " s"), figure(total / tracing)]
    header = ["First call of", "PyTorch's tracing", "With lowering and planning", "Ratio"]
    return Table("startup-decoder", f"CPU time of a first call, for {target}", header, [row])


def tables(target: str) -> Iterator[Table]:
    has_torch = importlib.util.find_spec("torch") is not None
    yield table(WAYS | _TORCH_WAYS if has_torch else WAYS, LAYERS, target)
    if has_torch and importlib.util.find_spec("transformers"):
        yield decoder_table(target)
