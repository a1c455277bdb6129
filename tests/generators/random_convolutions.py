"""Random convolutions and small networks of them, against a loop over taps in NumPy.

cd tests && python -m generators.random_convolutions 0 500
"""

import itertools

import attrs
import numpy as np
from kernel_cases import campaign, free_launches

import lightsched as ls
from lightsched import ops, te
from lightsched.kernels.gemm.wgmma import WgmmaTile
from lightsched.rules import Fallback, Matmul

ARCHS = ["sm_80", "sm_90a"]
TILES = [WgmmaTile(64, 64, True), WgmmaTile(128, 64, cluster_n=2), WgmmaTile(64, 128, True, cluster_m=2)]
STEPS = ["convolve", "add", "pool", "join", "branch", "turn", "scale", "group", "gate", "shift", "roll", "upsample"]
STEPS += ["filter", "wide pool"]


@attrs.frozen
class Layer:
    inputs: int
    outputs: int
    taps: tuple
    stride: tuple
    padding: tuple  # before and after
    dilation: tuple
    groups: int = 1

    @staticmethod
    def draw(random, rank, inputs, outputs, groups=1):
        taps, stride, dilation = (
            tuple(map(int, random.choice(options, rank)))
            for options in ([1, 2, 3, 3] if rank < 3 else [1, 2], [1, 1, 2, 3], [1, 1, 1, 2])
        )
        padding = tuple((int(random.integers(n + 1)), int(random.integers(n + 1))) for n in taps)
        return Layer(inputs, outputs, taps, stride, padding, dilation, groups)

    @property
    def weight_shape(self):
        return self.outputs, self.inputs // self.groups, *self.taps

    def build(self, x, w, is_last):
        letters = "DHW"[-len(self.taps) :]
        layout, kernel = (f"N{letters}C", f"O{letters}I") if is_last else (f"NC{letters}", f"OI{letters}")
        convolve = (ops.conv1d, ops.conv2d, ops.conv3d)[len(self.taps) - 1]
        return convolve(x, w, self.stride, list(self.padding), self.dilation, self.groups, layout, kernel)

    def expected(self, x, w):
        """Channels first, in float64. A product is taken only where the definition has one."""
        x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *self.padding])
        x = x.reshape(len(x), self.groups, -1, *x.shape[2:])
        w, total = w.astype(np.float64).reshape(self.groups, -1, *w.shape[1:]), 0
        for tap in itertools.product(*map(range, self.taps)):
            geometry = zip(tap, self.taps, self.dilation, self.stride, x.shape[3:], strict=True)
            seen = x[..., *(slice(t * d, size - (n - 1 - t) * d, s) for t, n, d, s, size in geometry)]
            with np.errstate(invalid="ignore"):
                total = total + np.einsum("ngc...,gfc->ngf...", seen, w[..., *tap])
        return total.reshape(len(x), self.outputs, *total.shape[3:])


def draw_values(random, shape, dtype="float16"):
    return random.integers(-2, 3, shape).astype(dtype)


def stored(array, is_last):
    return np.moveaxis(array, 1, -1) if is_last else array


def placeholder(name, shape, is_last, dtype="float16"):
    return te.placeholder((shape[0], *shape[2:], shape[1]) if is_last else shape, dtype, name)


def check_layer(random, device, layer, target, is_last=True, rules=None, dtype="float16", specials=()):
    """One layer, with some of its sizes symbolic and its weights perhaps constant. Returns the Schedule."""
    rank = len(layer.taps)
    shape = int(random.integers(1, 4)), layer.inputs, *map(int, random.integers(5, (0, 40, 11, 7)[rank], rank))
    declared = [te.var(f"n{i}") if i != 1 and random.random() < 0.25 else size for i, size in enumerate(shape)]
    x, w = placeholder("x", declared, is_last, dtype), placeholder("w", layer.weight_shape, is_last, dtype)
    module, constants = te.function([x, w, layer.build(x, w, is_last)]), ["w"] * int(random.integers(2))
    schedule = ls.apply_default_schedule(module, target, rules=rules, constants=constants)
    values = {"x": draw_values(random, shape, dtype), "w": draw_values(random, layer.weight_shape, dtype)}
    for array, special in zip(values.values(), specials, strict=False):
        array.flat[random.integers(array.size)] = special
    (got,) = ls.compile_and_run(schedule, {n: stored(a, is_last) for n, a in values.items()}, device=device).values()
    expected = stored(layer.expected(*values.values()), is_last).astype(got.dtype)
    np.testing.assert_array_equal(got, expected, f"{layer} on {declared}\n{schedule.explain()}")
    return schedule


def check_windows(seed, device):
    """Whole lines of channels, which TMA can gather."""
    random = np.random.default_rng(seed)
    groups = int(random.choice([1, 1, 2]))
    layer = Layer.draw(
        random, int(random.choice([1, 2, 2, 3])), int(random.choice([64, 128])) * groups, 24 * groups, groups
    )
    rules = [Matmul(_tiles=(TILES[random.integers(len(TILES))],)), Fallback()]
    return check_layer(random, device, layer, free_launches("sm_90a", sms=2), random.random() < 0.7, rules)


def check_picture(seed, device):
    """A first layer, with a few channels."""
    random = np.random.default_rng(seed)
    layer = Layer.draw(random, 2, int(random.choice([1, 3, 3, 5])), 24)
    layer = attrs.evolve(layer, taps=(int(random.integers(3, 6)),) * 2, dilation=(1, 1))
    return check_layer(random, device, layer, free_launches(str(random.choice(ARCHS))), random.random() < 0.7)


def check_groups(seed, device):
    """Narrow groups, whose infinities must stay in their own results when they are merged."""
    random = np.random.default_rng(seed)
    groups, channels, filters = (int(random.choice(each)) for each in ([2, 3, 4, 7, 8], [2, 3, 4, 4, 8], [3, 4, 4, 8]))
    layer = Layer.draw(random, int(random.choice([1, 2, 2, 3])), groups * channels, groups * filters, groups)
    dtype = str(random.choice(["float16", "float16", "float16", "float32", "int8"]))
    specials = () if dtype == "int8" else random.choice([np.inf, -np.inf, np.nan, 1], 2)
    target, tiles = free_launches(str(random.choice(ARCHS)), sms=2), None
    if target.has("wgmma") and dtype == "float16" and min(channels, filters) > 3 and random.random() < 0.5:
        tiles = TILES[:1]
    rules = [Matmul(_tiles=tiles), Fallback()]
    return check_layer(random, device, layer, target, random.random() < 0.7, rules, dtype, specials)


def filtered(last, w):
    (n, h, width, c), tap = last.shape, te.reduce_axis((0, 2), "tap")
    return te.compute((n, c, h - 1, width), lambda i, j, y, x: te.sum(last[i, y + tap, x, j] * w[j, tap], tap))


def check_network(seed, device, steps=None):
    """Channels first, with residuals, pools, joins, norms, gates and results taken on the way."""
    random = np.random.default_rng(seed)
    batch, channels = int(random.integers(1, 3)), int(random.choice([4, 8, 16]))
    inputs, parameters = {}, []

    def given(values, shape=None):
        name = f"in{len(inputs)}"
        inputs[name] = values.astype(np.float16)
        parameters.append(te.placeholder(shape or values.shape, "float16", name))
        return parameters[-1], values

    def mixed(x, values, outputs=channels):
        layer = Layer(values.shape[1], outputs, (1, 1), (1, 1), ((0, 0),) * 2, (1, 1))
        w, weights = given(draw_values(random, layer.weight_shape))
        return ops.clip(layer.build(x, w, False), -2, 2), layer.expected(values, weights).clip(-2, 2)

    def halved(position):
        return position // 2

    shape = channels, *map(int, random.integers(5, 9, 2))
    values = draw_values(random, (batch, *shape))
    known = [given(values, (te.var("n") if random.random() < 0.2 else batch, *shape))]
    for step in ["convolve", *(random.choice(STEPS, 4) if steps is None else steps), "convolve"]:
        x, values = known[-1]
        other, others = next(each for each in known if each[1].shape == values.shape)
        if step == "convolve":
            taps, width = int(random.choice([1, 3])), values.shape[1]
            groups = int(random.choice([1, 1, 2, width]))
            layer = Layer(width, max(channels, groups), (taps,) * 2, (1, 1), ((taps // 2,) * 2,) * 2, (1, 1), groups)
            w, weights = given(draw_values(random, layer.weight_shape))
            known.append((ops.clip(layer.build(x, w, False), -2, 2), layer.expected(values, weights).clip(-2, 2)))
        elif step == "add":
            known.append((x + other, values + others))
        elif step == "pool":
            known.append((ops.max_pool(x, (2, 1), 1), np.maximum(values[:, :, 1:], values[:, :, :-1])))
        elif step == "wide pool":  # a window that is taller than the picture
            height = values.shape[2]
            known.append(
                (
                    ops.max_pool(x, (2 * height + 3, 1), 1, ((height + 1,) * 2, (0, 0))),
                    values.max(2, keepdims=True).repeat(height, 2),
                )
            )
        elif step == "filter":  # depthwise, of a picture whose channels are last
            n, c, h, width = values.shape
            last, lasts = given(draw_values(random, (n, h + 1, width, c)), (x.shape[0], h + 1, width, c))
            w, weights = given(draw_values(random, (c, 2)))
            sums = (lasts[:, :-1] * weights[:, 0] + lasts[:, 1:] * weights[:, 1]).transpose(0, 3, 1, 2)
            known.append((ops.clip(x + filtered(last, w), -2, 2), (values + sums).clip(-2, 2)))
        elif step == "join":
            known.append((ops.concat([x, other], 1), np.concatenate([values, others], 1)))
        elif step == "branch":
            y, ys = mixed(x, values)
            pair = [(x, values), (y, ys)][:: random.choice([1, -1])]
            known.append((ops.concat([each for each, _ in pair], 1), np.concatenate([each for _, each in pair], 1)))
        elif step == "group":
            split = int(random.choice([1, 2, values.shape[1] // 2])), -1, *values.shape[2:]
            groups, arrays = ops.reshape(x, (x.shape[0], *split)), values.reshape(len(values), *split)
            centred = ops.reshape(groups - ops.max(groups, (2, 3, 4), keepdims=True), x.shape)
            known.append((centred, (arrays - arrays.max((2, 3, 4), keepdims=True)).reshape(values.shape)))
        elif step in ("gate", "shift"):  # by a small product, of the picture or beside it
            source = (x, values) if step == "gate" else known[0]
            peaks = ops.max(source[0], (2, 3), keepdims=True), source[1].max((2, 3), keepdims=True)
            gates, numbers = mixed(*peaks, values.shape[1])
            known.append((x * gates, values * numbers))
        elif step in ("roll", "upsample"):
            dimension, shift = int(random.integers(2, 4)), int(random.integers(1, 9))
            size = values.shape[dimension]
            count, place = (size, lambda i, a=shift, n=size: (i + a) % n) if step == "roll" else (2 * size, halved)
            table = te.compute((count,), lambda i, place=place: place(i.astype("int64")))
            known.append((ops.take(x, table, dimension), values.take(place(np.arange(count)), dimension)))
        elif step == "turn":
            known.append((ops.transpose(x, (0, 1, 3, 2)), values.swapaxes(2, 3)))
        else:
            peaks = values.max((2, 3), keepdims=True)
            known.append((x - ops.max(x, (2, 3), keepdims=True), values - peaks))
    results = known[-1:] + [known[int(random.integers(1, len(known) - 1))]] * (random.random() < 0.3)
    constants = [name for name in list(inputs)[1:] if random.random() < 0.7]
    module = te.function([*parameters, *(tensor for tensor, _ in results)])
    schedule = ls.apply_default_schedule(module, free_launches(str(random.choice(ARCHS))), constants=constants)
    for got, (_, expected) in zip(ls.compile_and_run(schedule, inputs, device=device).values(), results, strict=True):
        np.testing.assert_array_equal(got, expected, schedule.explain())
    return schedule


CHECKS = [check_windows, check_picture, check_groups, check_network]

if __name__ == "__main__":
    campaign(lambda seed, device: CHECKS[seed % len(CHECKS)](seed, device))
