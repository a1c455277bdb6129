"""Convolutions with their epilogues."""

from __future__ import annotations

import math
from typing import Any

import attrs

from bench.workloads.workload import Shape, Workload
from lightsched import ops, te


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
