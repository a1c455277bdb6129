"""Which functions the pass takes, and what it makes of the module."""

import re
import subprocess
import sys

import pytest
import tvm
from tvm import relax, te, tirx
from tvm.relax import op
from tvm.script import tirx as T
from tvm_pass.modules import cuda, module, statuses

import lightsched as ls
from lightsched.tvm import ApplyDefaultSchedule, get_default_pipeline

N = tirx.Var("n", "int64")


def plus_one(shape=(8,), body=lambda x: x + 1):
    x = te.placeholder(shape, "float32", "x")
    return te.create_prim_func([x, te.compute(shape, lambda *i: body(x[i]), "y")]).without_attr("global_symbol")


@T.prim_func(private=True, s_tir=True)
def strided(a: T.handle, y: T.Buffer((4, 8), "float32")):
    x = T.match_buffer(a, (4, 8), "float32", strides=(16, 1))
    for i, j in T.grid(4, 8):
        with T.sblock("y"):
            row, column = T.axis.remap("SS", [i, j])
            y[row, column] = x[row, column]


@T.prim_func(private=True, s_tir=True)
def guarded(y: T.Buffer((8,), "int32"), n: T.int32):
    assert n > 0, "n must be positive"
    for i in range(8):
        y[i] = i // n


def test_each_function_goes_its_way_and_says_why():
    left = {
        "by_hand": plus_one().with_attr("tirx.is_scheduled", True),
        "for_cpu": plus_one().with_attr("target", tvm.target.Target("llvm")),
        "on_host": plus_one().with_attr("tirx.is_host_func", True),
        "unknown": plus_one(body=lambda x: tirx.call_pure_extern("float32", "mystery", x)),
        "strided": strided,
        "guarded": guarded,
    }
    taken = {name: plus_one() for name in ("first", "2nd", "lambda", 'twin"; /*')}
    mod, schedule = tvm.IRModule(left | taken), ApplyDefaultSchedule()
    before = tvm.ir.save_json(mod)
    with cuda():
        after = schedule(mod)
        tvm.ir.assert_structural_equal(ApplyDefaultSchedule()(after), after)
    assert tvm.ir.save_json(mod) == before
    assert all(after[name].same_as(mod[name]) for name in left)
    assert statuses(schedule) == {
        **dict.fromkeys(["by_hand", "for_cpu", "on_host"], "skipped"),
        **dict.fromkeys(["unknown", "strided", "guarded"], "refused"),
        **dict.fromkeys(taken, "scheduled"),
    }
    assert "outside code" in schedule.outcomes["unknown"].reason and "'x' has strides" in schedule.explain()
    kernels = {row["name"] for each in schedule.outcomes.values() if each.schedule for row in each.schedule.report()}
    assert len(kernels) == 1


def test_a_mistake_in_the_options_is_no_refusal():
    for options in {"rules": "Matmul"}, {"tf32": "yes"}, {"target": "h101x"}:
        with pytest.raises(ls.Error):
            ApplyDefaultSchedule(**options)
    with pytest.raises(RuntimeError, match="with target"):  # TVM retypes what a pass raises
        ApplyDefaultSchedule()(tvm.IRModule({"f": plus_one()}))
    with pytest.raises(ls.Error, match="only CUDA"):
        get_default_pipeline("llvm")


def test_the_options_reach_the_scheduler():
    schedule = ApplyDefaultSchedule(rules=[], tf32=True, target="sm_90")
    schedule(tvm.IRModule({"f": plus_one()}))
    assert statuses(schedule) == {"f": "refused"}
    schedule = ApplyDefaultSchedule(tf32=True, target="sm_90")
    schedule(tvm.IRModule({"f": plus_one()}))
    target = schedule.outcomes["f"].schedule.target
    assert (target.arch, target.tf32) == ("sm_90", True)


def test_a_reshape_becomes_a_view_and_a_workspace_an_output():
    mod = module("float32", main=(lambda _, x: op.sum(op.reshape(x, (N * 4,))), (N, 4)))
    schedule = ApplyDefaultSchedule(target="a100")
    after = schedule(relax.transform.LegalizeOps()(mod))
    assert statuses(schedule) == {"reshape": "skipped", "sum": "scheduled"}
    names = {var.name_hint for var in after.get_global_vars()}
    assert "sum_with_workspace" in names and not names & {"sum", "reshape"}
    assert relax.analysis.check_well_formed(after)


@pytest.mark.slow
def test_lightsched_does_not_import_tvm():
    subprocess.run([sys.executable, "-c", "import lightsched, sys; assert 'tvm' not in sys.modules"], check=True)


@pytest.mark.slow
def test_relax_plans_the_workspace_for_the_sizes_that_use_it():
    """Few rows split K, and the bound on all rows must not size their partial sums."""
    mod = module("float16", main=(lambda _, x, w: op.matmul(x, w), (N, 8192), (8192, 1024)))
    mod["main"] = mod["main"].with_attr("tir_var_upper_bound", {"n": 65536})
    schedule = ApplyDefaultSchedule()
    lowered = get_default_pipeline(cuda(), schedule)(mod)
    planned = max(map(int, re.findall(r"alloc_storage\(R.shape\(\[(\d+)\]", lowered["main"].script())))
    ours = schedule.outcomes["matmul"].schedule
    needed = max(ours.workspace_bytes({"n": rows}) for rows in (*range(1, 129), *range(256, 8192, 128)))
    assert 0 < needed <= planned <= 2 * needed
