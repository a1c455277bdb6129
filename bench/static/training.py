"""A training step with no GPU: its launches, what it saves, and the machine code of a convolution's gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

import lightsched as ls
from bench.networks.loading import compiled_by_us
from bench.networks.training import autocast, narrow_frozen_weights, prepare
from bench.report.results import Model
from bench.report.tables import Table, figure, progress
from bench.static import sass
from lightsched import ops, te
from lightsched.describe import program_of
from lightsched.frontend.ops.gradients import conv_data_gradient, conv_weight_gradient
from lightsched.frontend.ops.windows import Layout, windows
from lightsched.pytorch import saved_bytes, schedules
from lightsched.runtime.compiler import compile_kernels

# ResNet-50's, at a batch of 32: the picture's side, channels, filters, taps and stride.
CONVOLUTIONS = (
    (56, 64, 64, 3, 1),
    (56, 128, 128, 3, 2),
    (28, 128, 128, 3, 1),
    (56, 256, 512, 1, 2),
    (7, 512, 512, 3, 1),
)
_BATCH = 32


def step_table(models: Sequence[Model], target: str) -> Table:
    rows: list[list[object]] = []
    for model in models:
        progress(f"training: {model.name}")
        torch.compiler.reset()
        network, inputs = prepare(model, "cpu")
        narrow_frozen_weights(network)
        # Fake tensors have shapes and storages, and nothing is computed.
        with FakeTensorMode(allow_non_fake_inputs=True) as fake, torch.enable_grad(), autocast("cpu"):
            inputs = [*map(fake.from_tensor, inputs)]
            for module in network.modules():
                for held in (module._parameters, module._buffers):
                    held.update({name: fake.from_tensor(x) for name, x in held.items() if x is not None})  # type: ignore[misc]
            ours = compiled_by_us(network, target, "sim")
            launches = {"forward": 0, "backward": 0}
            for schedule in schedules(ours, *inputs):
                launches[schedule.functions[0].function.name.partition("_")[0]] += len(schedule.report())
            partitioned = torch.compile(network, backend="aot_eager_decomp_partition", dynamic=False)
            peers = (_saved_by(run, network, inputs) for run in (partitioned, network))
            saved = [figure(nbytes / 1e6, " MB") for nbytes in (saved_bytes(ours, *inputs), *peers)]
        rows.append([f"`{model.name}`", *launches.values(), *saved])
    header = ["Step", "Launches, forward", "Backward", "Saved", "By Inductor's partition", "By eager"]
    return Table("training", f"A training step for {target}", header, rows)


def _saved_by(run: Callable[..., Any], network: torch.nn.Module, inputs: Sequence[Tensor]) -> int:
    storages = set()

    def note(x: Tensor) -> Tensor:
        storages.add(x.untyped_storage())
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        run(*inputs)
    given = {x.untyped_storage() for x in (*inputs, *network.parameters(), *network.buffers())}
    return sum(storage.nbytes() for storage in storages - given)


def instructions_per_mma(layer: Sequence[int], target: str) -> list[float]:
    """Of a convolution, its data gradient and its weight gradient. Several products count by their work."""
    side, channels, filters, taps, stride = layer
    x = te.placeholder((_BATCH, side, side, channels), "float16", "x")
    weight = te.placeholder((filters, taps, taps, channels), "float16", "weight")
    y = ops.conv2d(x, weight, stride, taps // 2, layout="NHWC")
    gradient = te.placeholder(y.shape, "float16", "gradient")
    slides = windows([side] * 2, [taps] * 2, stride, taps // 2, 1)
    geometry = slides, 1, Layout("NHWC", "NCHW"), Layout("OHWI", "OIHW")
    functions = (
        [x, weight, y],
        [gradient, weight, conv_data_gradient(gradient, weight, *geometry, "of_data")],
        [gradient, x, conv_weight_gradient(gradient, x, *geometry, "of_weight")],
    )
    return [_mean_per_mma(ls.apply_default_schedule(te.function(each), target)) for each in functions]


def _mean_per_mma(schedule: ls.Schedule) -> float:
    program, total, work = program_of(schedule), 0.0, 0
    compiled = compile_kernels(program.kernels, program.arch)
    for launch in schedule.report():
        if count := sass.kernels_in(compiled[launch["name"]].cubin)[launch["name"]].instructions_per_mma:
            total, work = total + count * launch["operations"], work + launch["operations"]
    return total / work


def gradient_table(target: str) -> Table:
    sass.find_nvdisasm()
    rows: list[list[object]] = []
    for layer in CONVOLUTIONS:
        side, channels, filters, taps, stride = layer
        forward, *gradients = instructions_per_mma(layer, target)
        name = f"{side} x {side} x {channels} to {filters}, {taps} x {taps}, stride {stride}"
        rows.append([name, figure(forward), *(f"{count:.2f} ({count / forward:.2f}x)" for count in gradients)])
    header = ["Convolution", "Forward", "Data gradient", "Weight gradient"]
    return Table("training-code", f"Instructions per mma for {target}", header, rows)
