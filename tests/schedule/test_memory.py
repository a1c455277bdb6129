"""What a schedule says of the memory that it moves and needs."""

import pytest
from generators.random_graphs import Graph
from kernel_cases import free_launches

import lightsched as ls
from lightsched import ops, te
from lightsched.describe import program_of
from lightsched.runtime.call import CallPlan


def half(*shape, name):
    return te.placeholder(shape, "float16", name)


def work_of(parameters, dims=None):
    report = ls.apply_default_schedule(te.function(parameters), "sm_80").report(dims)
    return [(launch["read_bytes"], launch["written_bytes"], launch["operations"]) for launch in report]


@pytest.mark.parametrize("rows", [1, 300])
def test_a_product_reads_and_writes_each_byte_once(rows):
    x, w, b = half(te.var("n"), 256, name="x"), half(512, 256, name="w"), half(512, name="b")
    expected = 2 * (rows * 256 + 512 * 256 + 512), 2 * rows * 512, 2 * rows * 512 * 256
    assert work_of([x, w, b, ops.relu(ops.dense(x, w, b))], {"n": rows}) == [expected]


def test_a_gather_or_a_slice_counts_only_its_part():
    table, ids = half(50_000, 64, name="table"), te.placeholder((10,), "int32", "ids")
    assert work_of([table, ids, ops.take(table, ids, 0)]) == [(10 * 128 + 40, 10 * 128, 0)]
    assert work_of([table, ops.sum(table[:100], 1)]) == [(100 * 128, 200, 0)]


def test_a_depthwise_convolution_has_operations():
    x, w = half(1, 8, 8, 16, name="x"), half(16, 3, 3, 1, name="w")
    assert work_of([x, w, ops.conv2d(x, w, groups=16, layout="NHWC")])[0][2] == 2 * 6 * 6 * 16 * 9


@pytest.mark.parametrize("seed", range(12))
def test_the_workspace_is_what_a_call_allocates(seed):
    module = Graph(seed).build()
    schedule, dims = ls.apply_default_schedule(module, free_launches()), dict.fromkeys(module.function().dims, 9)
    assert schedule.workspace_bytes(dims) == CallPlan(program_of(schedule).functions[0], dims).workspace_bytes


def test_a_workspace_beyond_the_gpus_memory_is_a_warning():
    a = half(320_000, 64, name="a")
    module = te.function([a, ops.max(ops.dense(a, a), 1)])
    with pytest.warns(RuntimeWarning, match="needs a workspace of 205 GB, and a100 has 85.9 GB") as caught:
        schedule = ls.apply_default_schedule(module, "a100")
    assert caught[0].filename == __file__
    assert "workspace: 205 GB, more than the 85.9 GB of memory" in schedule.explain()
    assert "reads 41 MB, writes 205 GB, 13,107,200,000,000 operations" in schedule.explain()
