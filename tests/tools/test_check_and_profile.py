import json

import attrs
import numpy as np
import pytest
from runtime import scripts
from runtime.cuda_stand_in import Machine

import lightsched as ls
from lightsched.ir.expr import Buffer
from lightsched.plan import Launch, Plan
from lightsched.target.gpus import as_target
from lightsched.tools import check as checking
from lightsched.tools.check import check
from lightsched.tools.compare import Tolerance, compare, tolerance_for
from lightsched.tools.inputs import random_inputs
from lightsched.tools.profile import as_text, profile

# Both stages are stored, so the second launch reads what the first wrote.
TWO_STEPS = """
@T.prim_func
def main(x: T.Buffer((4096,), "float32"), y: T.Buffer((4096,), "float32"), z: T.Buffer((4096,), "float32")):
    for i in range(4096):
        with T.block("y"):
            vi = T.axis.spatial(4096, i)
            y[vi] = x[vi] + x[vi]
    for i in range(4096):
        with T.block("z"):
            vi = T.axis.spatial(4096, i)
            z[vi] = y[4095 - vi] * y[vi]
"""


def two_steps(first="x[i] + x[i]", packed="x[4095 - i]", second="packed[i] * x[i]", blocks=128, at="i"):
    """A schedule of TWO_STEPS in three launches, with scratch space before the last."""
    function = ls.parse(TWO_STEPS).function()
    schedule = ls.apply_default_schedule(ls.parse(TWO_STEPS), "sm_80")
    (x,), (y, z) = function.inputs, function.outputs
    scratch = Buffer("scratch", x.shape, "float32")

    def launch(value, source, other, result, blocks=128, at="i"):
        code = (
            'extern "C" __global__ void ${kernel}(const float* x, const float* packed, float* result) {\n'
            f"  int i = blockIdx.x * 32 + threadIdx.x;\n  result[{at}] = {value};\n}}"
        )
        return Launch(code=code, arguments=(source, other, result), writes=(result,), blocks=blocks, threads=32)

    plan = Plan([launch(first, x, x, y, at=at), launch(packed, y, y, scratch), launch(second, y, scratch, z, blocks)])
    template = schedule.functions[0].launches[0]
    launches = tuple(
        attrs.evolve(
            template,
            launch=each,
            kernel=attrs.evolve(template.kernel, name=f"k{i}", code=each.code.replace("${kernel}", f"k{i}")),
        )
        for i, each in enumerate(plan.launches)
    )
    scheduled = attrs.evolve(schedule.functions[0], function=function, launches=launches)
    return attrs.evolve(schedule, functions=(scheduled,)), random_inputs(function, {})


def test_a_small_function_is_checked_whole_and_end_to_end():
    result = check(*two_steps(), "sim")
    assert result.passed and not result.notes and [c.compared for c in result.comparisons] == [4096, 4096]


def test_a_sampled_check_compares_only_what_kernels_wrote_and_says_so():
    steps = []
    result = check(*two_steps(), "sim", blocks=6, progress=steps.append)
    assert result.passed and all(0 < c.compared <= 6 * 32 for c in result.comparisons)
    assert "of 128 blocks; they reach every edge" in result.notes[0] and "checked by itself" in result.notes[-1]
    assert "launch 2 of 3, k1: all 128 blocks" in steps


def test_a_costly_launch_is_sampled_unasked(monkeypatch):
    monkeypatch.setattr(checking, "_WHOLE_LAUNCH_WORK", 1e4)
    monkeypatch.setattr(checking, "_SAMPLE_WORK", 5e3)
    result = check(*two_steps(), "sim")
    assert result.passed and all(0 < c.compared < 1024 for c in result.comparisons)


@pytest.mark.parametrize(
    ("fault", "culprit"),
    [
        ({"first": "x[i] + x[i] + (i == 4095)"}, "y"),
        ({"packed": "x[i]"}, "z"),
        ({"second": "packed[i] * x[i] * (i ? 1 : 1.001f)"}, "z"),
    ],
)
def test_a_sampled_check_finds_a_fault_in_any_launch(fault, culprit):
    result = check(*two_steps(**fault), "sim", blocks=6)
    assert [comparison.name for comparison in result.comparisons if comparison.wrong] == [culprit]


def test_a_sampled_check_owns_up_to_edges_that_it_missed_and_fails_on_a_whole_launch_with_holes():
    assert "none reached z[-1]" in check(*two_steps(blocks=100), "sim", blocks=6).notes[1]
    assert "(160,) is never written" in check(*two_steps(blocks=5), "sim", blocks=6).comparisons[1].example


@pytest.mark.parametrize("rows", [24, ls.te.var("rows")])
def test_a_sampled_check_passes_an_update_of_part_of_an_array(rows):
    cache, new = ls.te.placeholder((64, 128), "float32", "cache"), ls.te.placeholder((rows, 128), "float32", "new")
    at = ls.te.placeholder((rows,), "int64", "at")
    module = ls.te.function({"cache": (cache, ls.ops.index_add(cache, at, new)), "at": at, "new": new})
    schedule = ls.apply_default_schedule(module, "sm_80")
    for dims in [{}] if isinstance(rows, int) else [{"rows": 1}, {"rows": 24}]:
        assert check(schedule, random_inputs(module.function(), dims), "sim", blocks=1).passed


def test_a_scatter_gets_all_of_a_sorts_positions():
    x = ls.te.placeholder((40, 100), "float32", "x")
    module = ls.te.function([x, ls.ops.scatter(x, ls.ops.argsort(x), x, 1)])
    schedule, inputs = ls.apply_default_schedule(module, "sm_80"), random_inputs(module.function(), {})
    assert check(schedule, inputs, "sim", blocks=3).passed
    assert len(profile(schedule, inputs, blocks=3)) == len(schedule.report())


def test_a_sample_reaches_each_of_several_products():
    x = ls.te.placeholder((1, 64), "float16", "x")
    weights = [ls.te.placeholder((n, 64), "float16", f"w{i}") for i, n in enumerate([2048, 8, 1024])]
    module = ls.te.function([x, *weights, *(ls.ops.dense(x, w) for w in weights)])
    result = check(ls.apply_default_schedule(module, "sm_80"), random_inputs(module.function(), {}), "sim", blocks=2)
    assert result.passed and len(result.notes) == 1 and all(each.compared for each in result.comparisons)


def test_a_large_result_of_a_gpu_is_compared_at_a_sample(monkeypatch):
    Machine().install(monkeypatch)
    monkeypatch.setattr(checking, "_WHOLE_REFERENCE_TERMS", 1)
    monkeypatch.setattr(checking, "_SAMPLED_REFERENCE_TERMS", 1)
    result = check(*two_steps(), "gpu")
    assert result.passed and "of the 4096 elements" in result.notes[0]
    assert not check(*two_steps(packed="x[i]"), "gpu").passed


def test_a_sampled_check_binds_sizes_scalars_and_updates_in_place():
    mod = ls.parse(scripts.ROW_SUMS)
    result = check(ls.apply_default_schedule(mod, "sm_80"), random_inputs(mod.function(), {"n": 3000}), "sim", blocks=1)
    assert result.passed and result.notes and result.comparisons[-1].name == "total"


def test_tolerances_follow_the_types():
    def tolerance(script, **options):
        function = ls.parse(script).function()
        return tolerance_for(function, function.outputs[-1], **options)

    assert tolerance(scripts.elementwise(dtype="int8")) == Tolerance()
    assert tolerance(scripts.elementwise(dtype="float64")).relative < 1e-13
    assert (
        tolerance(scripts.matmul(8, 8, 8)).relative
        < 4e-5
        < 1e-3
        < tolerance(scripts.matmul(8, 8, 8), tf32=True).relative
    )
    one_rounding, two = (
        tolerance(scripts.elementwise(dtype="float16")),
        tolerance(TWO_STEPS.replace("float32", "float16")),
    )
    assert one_rounding.absolute < 4e-5 and one_rounding.relative < 1.1e-3 < two.absolute < 4e-3


@pytest.mark.parametrize(
    ("got", "want", "wrong"),
    [
        ([np.nan, np.inf, -np.inf, 1.0005], [np.nan, np.inf, -np.inf, 1.0], 0),
        ([np.nan, 1.0, np.inf, 3e38], [1.0, np.nan, -np.inf, np.inf], 4),
        ([-65504.0, 1.01], [-65504.0, 1.0], 1),
        (np.array([2**62 + 1]), np.array([2**62]), 1),
        (np.zeros(2), np.zeros(2, np.float32), 2),
    ],
)
def test_comparing(got, want, wrong):
    assert compare("y", np.asarray(got), np.asarray(want), Tolerance(1e-3, 1e-3)).wrong == wrong


def test_only_a_few_values_may_tip_and_only_a_little():
    want = np.arange(1000)
    for count, step, wrong in ((10, 1, 0), (11, 1, 11), (1, 2, 1)):
        assert compare("y", want + step * (want < count), want, Tolerance(tips=True)).wrong == wrong


def test_random_inputs_keep_indices_in_range_and_roots_real():
    mod = ls.parse("""
@T.prim_func
def main(table: T.Buffer((5,), "float32"), ids: T.Buffer((200,), "int64"), y: T.Buffer((200,), "float32")):
    for i in range(200):
        with T.block("y"):
            vi = T.axis.spatial(200, i)
            y[vi] = T.sqrt(table[ids[vi]] + T.float32(1e-5))
""")
    inputs = random_inputs(mod.function(), {})
    assert set(inputs["ids"]) == set(range(5)) and (inputs["table"] > 0).all()


@pytest.mark.parametrize(
    ("arch", "threads", "registers", "shared_bytes", "expected"),
    [
        ("sm_80", 256, 32, 0, (8, "threads")),
        ("sm_80", 32, 16, 0, (32, "blocks")),
        ("sm_80", 128, 168, 0, (3, "registers")),
        ("sm_80", 128, 169, 0, (2, "registers")),
        ("sm_80", 96, 200, 0, (2, "registers")),
        ("sm_80", 128, 32, 81 * 1024, (2, "shared memory")),
        ("sm_80", 128, 32, 81 * 1024 + 1, (1, "shared memory")),
        ("sm_75", 128, 32, 32 * 1024, (2, "shared memory")),
    ],
)
def test_occupancy(arch, threads, registers, shared_bytes, expected):
    assert as_target(arch).resident_blocks(threads, registers, shared_bytes) == expected


def test_profile_counts_sectors_and_bounds_a_copy_by_memory():
    first, _, last = records = profile(*two_steps(first="x[i]", at="i % 8 * 512 + i / 8"))
    assert (first["sector_efficiency"], last["sector_efficiency"]) == (pytest.approx(8 / 12), 1.0)
    assert (last["bytes"], last["roofline_bound"], last["spill_bytes"]) == (3 * 4096 * 4, "memory", 0)
    assert last["roofline_microseconds"] == pytest.approx(3 * 4096 * 4 / 2039e3)
    assert last["instruction_mix"]["global memory"] == 3 * last["sampled_blocks"]
    assert last["waves"] == 128 / (108 * 32) and json.loads(json.dumps(records)) == records
    assert "sector efficiency  67%" in as_text(records)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_profile_counts_the_mmas_that_padding_wastes(target):
    def main_launch(m):
        mod = ls.parse(scripts.matmul(m, 1024, 256))
        records = profile(ls.apply_default_schedule(mod, target), random_inputs(mod.function(), {}), blocks=2)
        return max(records, key=lambda record: record["operations"])

    whole = main_launch(1024)
    assert whole["mma_executed_over_needed"] == 1.0 < main_launch(1001)["mma_executed_over_needed"] < 1.2
    assert whole["operations"] == 2 * 1024 * 1024 * 256 and whole["main_loop_instruction_mix"]["tensor core"]
