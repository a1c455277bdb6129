"""The rule chain, what a schedule reports, and rules of one's own."""

import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from kernel_cases import assert_exact, rules_of

import lightsched as ls
from lightsched import ops, te
from lightsched.rules import DEFAULT_RULES, GEMV, Attention, Decline, Fallback, Launch, Matmul, Plan, Reduction
from lightsched.target.cuda_driver import current_gpu

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "conv_bias_relu_pad.py"


def mlp(rows=8):
    x, w = te.placeholder((rows, 32), "float16", "x"), te.placeholder((24, 32), "float16", "w")
    return te.function([x, w, ops.softmax(ops.dense(x, w))], name="mlp")


def test_the_default_chain_is_in_order():
    assert [type(rule) for rule in DEFAULT_RULES] == [Attention, Matmul, GEMV, Reduction, Fallback]


def test_a_report_is_plain_data():
    report = ls.apply_default_schedule(mlp(), "sm_80").report()
    assert json.loads(json.dumps(report)) == report
    product, rows = report
    assert (product["function"], product["rule"], product["stages"], product["declined"]) == (
        "mlp",
        "Matmul",
        ["dense"],
        [],
    )
    assert len(product["grid"]) == len(product["block"]) == 3 and product["shared_bytes"] > 0
    assert [each["rule"] for each in rows["declined"]] == ["Matmul", "GEMV"]


def test_explain_shows_choices_declines_and_other_sizes():
    text = ls.apply_default_schedule(mlp(te.var("tokens")), "a100").explain({"tokens": 5})
    for expected in ("tokens = 5", "by Matmul", "padding waste", "declined GEMV:", "At other sizes", "by GEMV"):
        assert expected in text
    assert max(map(len, text.splitlines())) <= 100
    assert repr(text) == str(text) and text._repr_html_().startswith("<pre>")


def test_the_drawing_has_a_box_for_each_launch_and_escapes_names():
    x = te.placeholder((8, 64), "float32", 'a "quoted\\ name')
    dot = ls.apply_default_schedule(te.function([x, ops.softmax(x @ ops.transpose(x))]), "sm_80").explain(format="dot")
    assert dot.count("subgraph cluster_") == 2 and r"a \"quoted\\ name" in dot


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.report({"rows": 3}), "no symbolic size 'rows'; the module has n"),
        (lambda s: s.report({"n": -1}), "must be an integer from 0"),
        (lambda s: s.explain({"n": 1.5}), "must be an integer from 0"),
        (lambda s: s.explain(format="svg"), "unknown format 'svg'"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ls.Error, match=message):
        call(ls.apply_default_schedule(mlp(te.var("n")), "sm_80"))


def answering(**fields):
    """A rule whose launch is well formed but for `fields`, which are functions of the group or plain values."""

    def mine(group, target):
        launch = {"code": "${kernel}", "arguments": group.outputs, "writes": group.outputs, "blocks": 1, "threads": 32}
        return Plan([Launch(**launch | {name: v(group) if callable(v) else v for name, v in fields.items()})])

    return [mine]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([Matmul()], "no rule takes 'softmax'.*Matmul: "),
        ([], "no rule takes"),
        (["Matmul"], "takes a list of rules"),
        ([lambda group, target: None], "must return a Plan or a Decline"),
        ([lambda group, target: Plan([])], "does not write 'dense'"),
        ([lambda group, target: Plan([None])], "must be a list of Launch"),
        ([lambda group, target: Plan(None)], "must be a list of Launch"),
        ([lambda group, target: Decline("cut", "dense")], "must name one of group.stages"),
        (answering(threads=2048), "mine needs 2048 threads"),
        (answering(threads=0), "threads must be a whole number from 1"),
        (answering(threads=(32, 1, 1)), "threads must be a whole number"),
        (answering(blocks=(1, 1, 1)), "blocks must be a whole number"),
        (answering(blocks=1.5), "blocks must be a whole number"),
        (answering(blocks=-1), "blocks must be a whole number from 0"),
        (answering(blocks=lambda group: group.stages[0].axes[0]), "blocks must be .* arithmetic on sizes"),
        (answering(shared_bytes=-4), "shared_bytes must be"),
        (answering(code=b"${kernel}"), "code must be CUDA text"),
        (answering(code="__global__ void mine() {}"), "names its kernel"),
        (answering(arguments=["x", 3]), "arguments must be a list of buffers"),
        (answering(arguments=None), "arguments must be a list of buffers"),
        (answering(arguments=[]), "writes 'dense', which is not among the launch's arguments"),
        (answering(writes="dense"), "writes must be a list of buffers"),
        (answering(writes=[]), "reads 'dense', which is not in memory"),
        (answering(writes=lambda group: group.stages[0].reads), "writes 'x', which the group only reads"),
        (answering(notes="one note"), "notes must be a list of texts"),
    ],
)
def test_a_broken_chain_is_refused(rules, message):
    with pytest.raises(ls.Error, match=message):
        ls.apply_default_schedule(mlp(), "sm_80", rules=rules)


def test_a_decline_changes_nothing():
    module = mlp()
    before = repr(module), ls.apply_default_schedule(module, "sm_80").source()
    schedule = ls.apply_default_schedule(module, "sm_80", rules=[lambda group, target: Decline("no"), *DEFAULT_RULES])
    assert (repr(module), schedule.source()) == before


def test_a_rule_that_always_cuts_runs_stage_by_stage(device):
    def unfused(group, target):
        return Decline("one stage at a time", group.stages[-1])

    x = te.placeholder((4, 40), "float32", "x")
    module = te.function([x, ops.sum(ops.relu(x + 1), 1) * 2])
    assert len(rules_of(assert_exact(module, device, rules=[unfused, Fallback]))) == 4


def test_the_custom_rule_example(capsys):
    with pytest.warns(match="simulator") if not current_gpu() else pytest.MonkeyPatch.context():
        names = runpy.run_path(str(ROOT / "examples" / "custom_rule.py"), run_name="__main__")
    assert rules_of(names["schedule"]) == ["WarpPerRow", "Fallback"]
    assert "matches the reference" in capsys.readouterr().out


def test_users_names_never_become_code(device):
    names = ["int", "threadIdx", "größe", "数据", "a*/ #error \n", "${kernel}", "\\"]
    names += ["x_v0", "xv0", "x", "x.", "v0", "v0_"]
    inputs = [te.placeholder((4,), "float32", name) for name in names]
    out = te.compute((4,), lambda i: sum(x[i] for x in inputs), "*/ __global__ \\")
    source = assert_exact(te.function([*inputs, out], name="1 float"), device).source()
    assert source.isascii() and "#error" not in source


def test_a_kernel_with_too_many_arguments_is_refused():
    xs = [te.placeholder((4,), name=f"x{i}") for i in range(4096)]
    total = te.compute((4,), lambda i: sum(x[i] for x in xs), "total")
    with pytest.raises(ls.Error, match=r"'total' needs 32776 bytes of arguments.*limit is 32764"):
        ls.apply_default_schedule(te.function([*xs, total]), "sm_80")


def test_the_host_adds_up_the_offsets_of_a_long_symbolic_concat(device):
    def joined(count):
        parts = [te.placeholder((te.var(f"n{i}"), 8), "float16", f"x{i}") for i in range(count)]
        whole = ops.concat([part + 1 if i % 2 else part for i, part in enumerate(parts)], 0)
        return te.function([*parts, whole, ops.sum(whole, 0), ops.dense(whole, whole)])

    assert_exact(joined(12), device, dims=[{f"n{i}": i % 4 for i in range(12)}])
    short, long = (ls.apply_default_schedule(joined(n), rules=[Fallback]).source().count("dim_n") for n in (16, 32))
    assert long < 3 * short


def test_identical_layers_share_a_kernel(device):
    x = y = te.placeholder((16, 32), "float16", "x")
    weights = [te.placeholder((32, 32), "float16", f"w{i}") for i in range(3)]
    for weight in weights:
        y = ops.clip(ops.dense(y, weight), -2, 2)
    schedule = assert_exact(te.function([x, *weights, y]), device)
    assert len(schedule.report()) == 3 and schedule.source().count("__global__") == 1


def test_the_source_is_the_same_in_any_process():
    script = """
import hashlib, sys
from random_graphs import Graph
import lightsched as ls
seeds = sorted(range(24), reverse=bool(int(sys.argv[1])))
sources = {seed: ls.apply_default_schedule(Graph(seed).build(), "sm_90a").source() for seed in seeds}
print([hashlib.sha256(sources[seed].encode()).hexdigest() for seed in range(24)])
"""
    path = os.pathsep.join(str(ROOT / folder) for folder in (".", "tests", "tests/generators"))
    runs = [
        subprocess.check_output(
            [sys.executable, "-c", script, seed], env=os.environ | {"PYTHONHASHSEED": seed, "PYTHONPATH": path}
        )
        for seed in "01"
    ]
    assert runs[0] == runs[1] and len(set(re.findall(rb"\w{64}", runs[0]))) == 24


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_compiles_the_source_with_no_include_path(tmp_path):
    functions = ls.load(EXAMPLE).functions + mlp(te.var("n")).functions
    (tmp_path / "all.cu").write_text(ls.apply_default_schedule(ls.Module(functions), "sm_80").source())
    subprocess.run(["nvcc", "-arch=sm_80", "-cubin", "-Werror=all-warnings", "all.cu"], cwd=tmp_path, check=True)
    assert (tmp_path / "all.cubin").stat().st_size


def test_a_small_shared_memory_limit_is_kept():
    a = te.placeholder((4096, 4096), "float16", "a")
    target = {"kind": "cuda", "arch": "sm_80", "max_shared_memory_per_block": 40960, "max_threads_per_block": 128}
    for launch in ls.apply_default_schedule(te.function([a, ops.softmax(a @ a)]), target).report():
        assert launch["shared_bytes"] <= 40960 and launch["block"][0] <= 128


def test_text_does_not_switch_tf32_on():
    x = te.placeholder((4,), name="x")
    with pytest.raises(ls.Error, match="True or False"):
        ls.apply_default_schedule(te.function([x, x + 1]), "sm_80", tf32="no")
