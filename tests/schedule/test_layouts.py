"""The order in which temporaries are stored."""

import pytest
from generators.random_convolutions import check_network, check_picture
from kernel_cases import labels_of

import lightsched as ls
from lightsched import ops, te


def seeds(quick, slow):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, slow))]


@pytest.mark.parametrize("seed", seeds(3, 40))
def test_random_networks(seed, device):
    check_network(seed, device)


@pytest.mark.parametrize("seed", seeds(2, 20))
def test_random_first_layers(seed, device):
    check_picture(seed, device)


def two_layers(between, returns_middle=False, **options):
    x = te.placeholder((16, 64, 30, 30), "float16", "x")
    first, second = (te.placeholder((64, 64, 3, 3), "float16", name) for name in ("first", "second"))
    middle = between(ops.conv2d(x, first, padding=1))
    results = [middle] * returns_middle + [ops.conv2d(middle, second, padding=1)]
    return ls.apply_default_schedule(te.function([x, first, second, *results]), "a100", constants=["first", "second"])


def test_a_producer_writes_what_the_next_convolution_wants():
    assert labels_of(two_layers(ops.relu)) == ["repack", "matmul", "matmul"]
    assert labels_of(two_layers(lambda y: ops.max_pool(y, 2))) == ["repack", "matmul", "window", "matmul"]


def test_outputs_and_norms_over_whole_planes_keep_their_layout():
    assert labels_of(two_layers(ops.relu, returns_middle=True)) == ["repack", "matmul", "repack", "matmul"]
    launches = two_layers(lambda y: ops.group_norm(y, 8)).functions[0].launches
    assert [extent.value for extent in launches[1].launch.writes[0].shape] == [16, 64, 30, 30]


@pytest.mark.parametrize("target", ["a100", "h100"])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_a_first_layer_only_pads_its_channels(layout, target):
    is_last = layout == "NHWC"
    x = te.placeholder((32, 224, 224, 3) if is_last else (32, 3, 224, 224), "float16", "x")
    w = te.placeholder((64, 7, 7, 3) if is_last else (64, 3, 7, 7), "float16", "w")
    module = te.function([x, w, ops.conv2d(x, w, 2, 3, layout=layout)])
    assert ls.apply_default_schedule(module, target, constants=["w"]).workspace_bytes() == 32 * 224 * 224 * 4 * 2
