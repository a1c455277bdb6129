"""Windows that TMA gathers."""

import attrs
import numpy as np
import pytest
from generators.random_convolutions import TILES, Layer, check_windows, placeholder
from kernel_cases import assert_exact, free_launches, gemm_of, small_integers
from runtime.cuda_stand_in import H100, Machine
from support import machine_code, seeded

import lightsched as ls
from lightsched import ops, te
from lightsched.analysis.index.addresses import at, lower, unflatten, volume
from lightsched.analysis.match.operands import Matrix
from lightsched.analysis.tma.im2col import find_windows
from lightsched.ir.expr import TRUE, Buffer, axis, const, load
from lightsched.rules import Matmul
from lightsched.target.gpus import as_target

TARGET = free_launches("sm_90a", sms=2)


def convolution(shape, taps=3, stride=1, padding=1, dilation=1, outputs=128, groups=1):
    rank = len(shape) - 2
    layer = Layer(shape[1], outputs, *((each,) * rank for each in (taps, stride, (padding,) * 2, dilation)), groups)
    x, w = placeholder("x", shape, True), placeholder("w", layer.weight_shape, True)
    return te.function([x, w, ops.relu(layer.build(x, w, True))])


@pytest.mark.parametrize("seed", seeded(4, 40))
def test_random_layers(seed, device):
    check_windows(seed, device)


def test_a_map_holds_the_elements_that_the_access_names():
    random, described = np.random.default_rng(0), 0
    for _ in range(300):
        image, *positions = (axis(name, int(random.integers(2, 6))) for name in "nij")
        *taps, channel = axis("r", 2), axis("s", 3), axis("c", 8)
        paired = taps[:: random.choice([1, -1])]
        indices = [
            p * int(random.integers(1, 4)) + t * int(random.choice([1, 1, 2, 3, -1])) + int(random.integers(-3, 3))
            for p, t in zip(positions, paired, strict=True)
        ]
        shape = image.extent, *(const(int(n)) for n in random.integers(3, 16, 2)), const(int(random.choice([8, 16])))
        access = lower(load(Buffer("x", shape, "float16"), [image, *indices, channel]))
        matrix = Matrix(access, (), (image, *positions), (*taps, channel))
        if access.op != "fetch" or (windows := find_windows(matrix, 8)) is None:
            continue
        described += 1
        sizes, strides = [size.value for size in windows.sizes], [1, *(stride.value for stride in windows.strides)]
        for slide in windows.slides:
            assert len(range(slide.lower, slide.size.value + slide.upper, slide.step)) == slide.position.extent.value
        for _ in range(20):
            line, k = (const(int(random.integers(volume(axes).value))) for axes in (matrix.outer, matrix.k))
            origin, tap = ([each.value for each in part] for part in windows.coordinates(k, line, {}))
            place = np.add(origin, [0, *tap, 0])
            offset, guard = (at(arg, unflatten(line, matrix.outer) | unflatten(k, matrix.k)) for arg in access.args)
            assert ((place >= 0) & (place < sizes)).all() == (guard is TRUE), access
            assert guard is not TRUE or windows.start + np.dot(place, strides) == offset.value, access
    assert described >= 100


N, H, W = map(te.var, "nhw")


@pytest.mark.parametrize(
    "module",
    [
        lambda: convolution((32, 128, 28, 28)),
        lambda: convolution((32, 256, 56, 56), 1, 2, 0),
        lambda: convolution((32, 128, 57, 55), 3, 2, 0),
        lambda: convolution((8, 256, 33, 33), padding=12, dilation=12),
        lambda: convolution((32, 256, 28, 28), outputs=256, groups=2),
        lambda: convolution((N, 128, H, W), stride=2),
        lambda: convolution((N, 128, H, W), padding=0),
        lambda: convolution((16, 128, 3001), 5, 2, 2),
        lambda: convolution((4, 64, 9, 30, 30)),
    ],
)
def test_layers_of_real_networks_take_it(module):
    assert gemm_of(ls.apply_default_schedule(module(), "h100")).transfers.a.im2col


def test_a_target_can_go_back_to_cp_async():
    module = convolution((32, 128, 28, 28))
    (sass,) = machine_code(ls.apply_default_schedule(module, "h100")).values()
    assert "UTMALDG.4D.IM2COL" in sass and "LDGSTS" not in sass
    back = ls.apply_default_schedule(module, attrs.evolve(as_target("h100"), im2col=False))
    assert gemm_of(back).transfers.a.unit == "cp.async"


def test_empty_and_tiny_images(device):
    x, w = placeholder("x", (N, 64, H, 5), True), placeholder("w", (24, 64, 3, 3), True)
    module = te.function([x, w, ops.pad(ops.conv2d(x, w, padding=1, layout="NHWC"), [(1, 1), (0, 0), (0, 0)])])
    dims = [{"n": 0, "h": 3}, {"n": 2, "h": 0}, {"n": 2, "h": 1}]
    schedule = assert_exact(module, device, TARGET, dims, rules=[Matmul(_tiles=TILES[:1])])
    assert gemm_of(schedule, dims[-1]).transfers.a.im2col


def test_the_driver_is_given_the_same_map_as_the_simulator(monkeypatch):
    machine, module = Machine([H100]).install(monkeypatch), convolution((2, 64, 7, 9), stride=2, outputs=24)
    exe, inputs = ls.build(module, TARGET, "gpu", rules=[Matmul(_tiles=TILES[:1])]), small_integers(module)
    assert '"im2col_map"' in exe.__reduce__()[1][0] and '"version": 2' in exe.__reduce__()[1][0]
    restore, arguments = exe.__reduce__()
    np.testing.assert_array_equal(restore(*arguments)(**inputs), *ls.reference(module, inputs).values())
    assert machine.encoded_maps
