"""The cost model, pinned to timings of cuBLAS and to the choices that rest on it.

The timings are NVIDIA's, in microseconds, from the package aiconfigurator-core 0.12.0. None is of lightsched.
"""

import itertools

import pytest
from kernel_cases import gemm_of, rules_of
from tools.real_sizes import applied

import lightsched as ls
from lightsched import ops
from lightsched.target.gpus import as_target

CUBLAS = {
    ("a100", 1, 64, 64): 2.7,
    ("a100", 8, 4096, 4096): 24.0,
    ("a100", 32, 6144, 4096): 39.3,
    ("a100", 256, 4096, 4096): 55.4,
    ("a100", 4096, 4096, 4096): 548.9,
    ("h100", 1, 64, 64): 2.7,
    ("h100", 8, 4096, 4096): 16.9,
    ("h100", 32, 6144, 4096): 22.1,
    ("h100", 256, 4096, 4096): 19.3,
    ("h100", 4096, 4096, 4096): 178.5,
    ("b200", 16, 4096, 4096): 11.4,
    ("b200", 64, 16384, 4096): 23.5,
    ("b200", 256, 8192, 8192): 31.0,
    ("b200", 4096, 4096, 4096): 90.2,
}


def dense(gpu, m, n, k):
    return ls.apply_default_schedule(applied(ops.dense, (m, k), (n, k), dtype="bfloat16"), gpu)


def modelled_us(schedule):
    return sum(launch["modelled_us"] for launch in schedule.report())


@pytest.mark.parametrize("case", CUBLAS, ids=str)
def test_an_estimate_is_near_what_cublas_takes(case):
    """The smallest cases are mostly the floor and the memory's latency, and the largest its bandwidth or arithmetic."""
    assert 0.75 <= modelled_us(dense(*case)) / CUBLAS[case] <= 1.35


def test_mma_sync_on_a_b200_is_rated_near_a_published_run():
    """That run reached 409 TFLOPS at this size."""
    assert 0.75 <= modelled_us(dense("sm_100", 4096, 4096, 4096)) / (2 * 4096**3 / 409e6) <= 1.35


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_no_launch_is_rated_above_the_bandwidth_that_kernels_reach(gpu):
    for m, n, k in itertools.product((1, 4, 64), (512, 32768), (512, 32768)):
        assert 2 * n * k / modelled_us(dense(gpu, m, n, k)) * 1e6 <= 0.88 * as_target(gpu).memory_bandwidth


def test_weights_that_stream_from_memory_get_a_deep_pipeline():
    schedule = dense("a100", 8, 4096, 4096)
    config = gemm_of(schedule).config
    in_flight = schedule.report()[0]["grid"][0] * (config.stages - 1) * config.tile.block_n * config.tile.k_bytes
    assert in_flight >= 1.8e6


@pytest.mark.parametrize(
    ("batch", "side", "depth", "rule"),
    [(10**5, 3, 3, "Fallback"), (10**4, 9, 9, "Fallback"), (1000, 8, 4096, "Matmul"), (256, 32, 32, "Matmul")],
)
def test_many_small_products_take_tiles_only_where_that_is_faster(batch, side, depth, rule):
    module = applied(ops.matmul, (batch, side, depth), (batch, depth, side))
    assert set(rules_of(ls.apply_default_schedule(module, "a100"))) == {rule}


@pytest.mark.parametrize(("channels", "rule"), [(1, "Fallback"), (16, "Matmul")])
def test_so_do_the_groups_of_a_convolution(channels, rule):
    shapes = (32, 32 * channels, 56, 56), (64 * channels, channels, 3, 3)
    assert rules_of(ls.apply_default_schedule(applied(ops.conv2d, *shapes, groups=32), "a100"))[-1] == rule
