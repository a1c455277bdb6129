"""ExportedPrograms, against eager PyTorch."""

import io
import itertools
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim, export
from torch.nn import functional

import lightsched as ls
from lightsched.ir import limits
from lightsched.pytorch.backend import compile_graph
from lightsched.pytorch.dynamo import compiled
from lightsched.runtime import cache


class Model(nn.Module):
    def __init__(self, forward, **members):
        super().__init__()
        self.function = forward
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


def by_reference(mod, **inputs):
    return [torch.as_tensor(each) for each in ls.reference(mod, inputs).values()]


def test_weights_become_constants_and_sizes_stay_dynamic(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()).eval()
    model[1].running_var.uniform_(0.5, 2)
    model = model.half().to(memory_format=torch.channels_last)
    example = torch.randn(2, 8, 6, 6).half().to(memory_format=torch.channels_last)
    schedule = ls.apply_default_schedule(export(model, (example,), dynamic_shapes=[{0: Dim("batch", max=20)}]), "sm_80")
    assert [launch["rule"] for launch in schedule.report({"batch": 4}) if launch["stages"]] == ["Matmul"]
    exe = ls.build(schedule, device=device)
    inputs = [torch.randn(batch, 8, 6, 6).half() for batch in (1, 3)]
    expected = [model(x).detach() for x in inputs]
    model[0].weight.data.zero_()
    for x, y in zip(inputs, expected, strict=True):
        torch.testing.assert_close(exe(x), y, atol=3e-3, rtol=3e-3)
    with pytest.raises(ls.Error, match="exported for sizes with batch <= 20, not for batch = 21"):
        exe(np.zeros((21, 8, 6, 6), np.float16))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.plain = nn.Parameter(torch.tensor(1.5)), torch.arange(4.0)
        self.register_buffer("calls", torch.zeros(4))
        self.register_buffer("offset", torch.ones(4), persistent=False)

    def forward(self, x, pair, fixed, count, *, total):
        self.calls += 1
        total.add_(x.sum(0))
        y = (x * self.scale + self.plain + self.offset) / x.shape[0] ** 0.5 * fixed + count
        return {"y": y, "nothing": None, "same": (y, x), "rows": x.shape[0], "sum": pair[0].sum() + pair[1]}


def test_nested_inputs_and_outputs_numbers_and_mutations(device):
    def inputs(n):
        return torch.randn(n, 4), (torch.randn(2 * n + 1), torch.tensor(2.0))

    n, model = Dim("n"), Stateful()
    shapes = {"x": {0: n}, "pair": ({0: 2 * n + 1}, None), "fixed": None, "count": Dim.DYNAMIC, "total": None}
    program = export(model, (*inputs(3), 7, 5), {"total": torch.zeros(4)}, dynamic_shapes=shapes)
    exe = ls.build(program, "sm_80", device)
    (x, pair), total, calls = inputs(6), torch.ones(4), torch.full((4,), 2.0)
    named = {"x": x, "pair_0": pair[0], "pair_1": pair[1], "count": 9, "total": total, "calls": calls}
    got = exe.run(named, out={"calls": calls})
    expected = model(x, pair, 7, 9, total=(new_total := total.clone()))
    assert list(got) == ["y", "same_0", "same_1", "rows", "sum", "calls", "total"]
    wanted = expected["y"], expected["y"], x, torch.tensor(6), expected["sum"], torch.full((4,), 3.0), new_total
    torch.testing.assert_close(tuple(got.values()), wanted)
    assert calls.tolist() == [3] * 4 and total.tolist() == [1] * 4


@pytest.mark.parametrize("through_a_file", [False, True])
def test_a_branch_that_tracing_took_is_checked_at_each_call(through_a_file):
    model = Model(lambda _, x: x + 1 if x.shape[0] % 4 == 0 and x.shape[0] > 4 else x - 1)
    program = export(model, (torch.ones(8),), dynamic_shapes=[{0: Dim.AUTO}])
    if through_a_file:
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(file)
    mod = ls.api.as_module(program)
    assert by_reference(mod, x=torch.ones(12))[0].tolist() == [2] * 12
    for size in (4, 9):
        with pytest.raises(ls.Error, match=r"exported for sizes with|must have shape"):
            by_reference(mod, x=torch.ones(size))


def branch(a, b):
    return a.sum() + b.sum() if a.shape[0] % 3 == 0 and b.shape[0] > 4 else a.sum()


class StarArgs(nn.Module):
    def forward(self, scale, *rest):
        return branch(rest[1]["a"][0], rest[0]) * scale


class Keywords(nn.Module):
    def forward(self, scale, nested=None, b=None):
        return branch(nested["a"][0], b) * scale


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("model", [StarArgs(), Keywords()], ids=["args", "keywords"])
def test_conditions_find_their_inputs_however_those_are_passed(model, strict):
    scale, b, nested = torch.tensor(2.0), torch.ones(7), {"a": [torch.ones(6)]}
    sizes = {0: Dim("n", min=5)}, {"a": [{0: Dim.AUTO}]}
    if isinstance(model, StarArgs):
        program = export(model, (scale, b, nested), dynamic_shapes=(None, sizes), strict=strict)
    else:
        shapes = {"scale": None, "b": sizes[0], "nested": sizes[1]}
        program = export(model, (scale,), {"b": b, "nested": nested}, dynamic_shapes=shapes, strict=strict)
    exe = ls.build(program, "sm_80", "sim")
    assert exe(scale, torch.ones(5), torch.ones(9)).item() == 28
    with pytest.raises(ls.Error, match="with 5 <= n"):
        exe(scale, torch.ones(4), torch.ones(9))
    with pytest.raises(ls.Error, match=r"exported for sizes with|must have shape"):
        exe(scale, torch.ones(6), torch.ones(8))


def squeezed_without_gradients(x):
    with torch.no_grad():
        return x.squeeze().sum(0)


# Each with the numbers of rows and of columns at which the traced graph is not the model.
AT_SMALL_SIZES = {
    "squeeze": (lambda x: x.squeeze().sum(0), lambda m, n: 1 in (m, n)),
    "squeeze of one axis": (lambda x: x.squeeze(1).sum(-1), lambda m, n: n == 1),
    "squeeze in place": (lambda x: (x + 1).squeeze_(0).sum(0), lambda m, n: m == 1),
    "squeeze in a subgraph": (squeezed_without_gradients, lambda m, n: 1 in (m, n)),
    "squeeze of a product": (lambda x: x.flatten()[:, None].squeeze(0) + 1, lambda m, n: m == n == 1),
    "squeeze of another axis": (lambda x: x[None].squeeze(0).softmax(-1), lambda m, n: False),
    "slice": (lambda x: x[:2].sum(0), lambda m, n: m < 2),
    "last row": (lambda x: x[-1] * 2, lambda m, n: m == 0),
    "second column": (lambda x: x[:, 1] * 2, lambda m, n: n < 2),
    "largest": (lambda x: x.amax(1), lambda m, n: n == 0),
    "product": (lambda x: torch.cat([x, x]) @ x.T, lambda m, n: False),
}


@pytest.mark.parametrize("name", AT_SMALL_SIZES)
def test_sizes_0_and_1_give_what_eager_gives_or_are_refused(name):
    function, is_refused = AT_SMALL_SIZES[name]
    program = export(Model(lambda _, x: function(x)), (torch.ones(5, 4),), dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}])
    mod = ls.api.as_module(program)
    for m, n in itertools.product((0, 1, 3), repeat=2):
        x = torch.randn(m, n)
        if is_refused(m, n):
            with pytest.raises(ls.Error, match="exported for sizes with"):
                by_reference(mod, x=x)
        else:
            torch.testing.assert_close(by_reference(mod, x=x), [function(x)])


def test_a_small_size_is_kept_where_only_other_conditions_would_break_it():
    model = Model(lambda _, pair: pair[0][: pair[1].shape[0]] + pair[1])
    program = export(model, ((torch.ones(8), torch.ones(4)),), dynamic_shapes=[({0: Dim.AUTO}, {0: Dim.AUTO})])
    assert by_reference(program, x_0=torch.ones(1), x_1=torch.ones(1))[0].tolist() == [2]


def test_derived_sizes_of_a_program_from_a_file():
    model, n = Model(lambda _, pair: pair[0][1:] * pair[1][::2]), Dim("n", max=9)
    program = export(model, ((torch.ones(5), torch.ones(8)),), dynamic_shapes=[({0: n + 1}, {0: 2 * n})])
    torch.export.save(program, file := io.BytesIO())
    exe = ls.build(torch.export.load(file), "sm_80", "sim")
    pair = torch.arange(7.0), torch.arange(12.0)
    assert exe(*pair).tolist() == model(pair).tolist()
    with pytest.raises(ls.Error, match="exported for sizes with"):
        exe(torch.ones(11), torch.ones(20))


def test_attention_and_resizing_are_those_of_the_backend():
    def forward(_, x):
        larger = functional.interpolate(x, scale_factor=(1.3, 2.0), mode="bilinear")
        return functional.scaled_dot_product_attention(larger, larger, larger, is_causal=True)

    x = torch.randn(1, 2, 10, 8)
    mod = ls.api.as_module(export(Model(forward), (x,)))
    assert not any("softmax" in stage.name for stage in mod.function().stages)
    torch.testing.assert_close(by_reference(mod, x=x), [forward(None, x)])


def test_weights_without_values_stay_parameters():
    with torch.device("meta"):
        program = export(nn.Linear(3, 2, bias=False), (torch.ones(1, 3),))
    (y,) = by_reference(program, input=torch.ones(1, 3), weight=torch.ones(2, 3))
    assert y.tolist() == [[3, 3]]


def test_one_error_names_every_operator_that_is_lacking():
    def forward(model, x):
        y = torch.lgamma(model.spectrum(x))
        return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,)).nonzero() + 1

    model = Model(forward, spectrum=Model(lambda _, x: torch.special.i0(x)))
    with pytest.raises(
        ls.Error, match=r"lacks these operators.*i0.* in spectrum.*lgamma.*cond.*nonzero.*torch.compile"
    ):
        ls.build(export(model, (torch.ones(4),)), "sm_80", "sim")


def test_changing_a_buffer_that_another_one_views_is_refused():
    model = Model(lambda self, x: self.whole.add_(x)[1] + self.row)
    model.register_buffer("whole", torch.zeros(2, 3))
    model.register_buffer("row", model.whole[0])
    with pytest.raises(ls.Error, match="shares memory"):
        ls.build(export(model, (torch.ones(3),)), "sm_80", "sim")


def test_a_buffer_that_is_also_reached_through_an_attribute_is_one_input():
    model = Model(lambda self, x: self.cache[0].add_(x) + self.state)
    model.register_buffer("state", torch.zeros(3))
    model.cache = [model.state]
    program = export(model, (torch.ones(3),))
    code = program.graph_module.code
    results = ls.reference(program, {"x": torch.ones(3), "state": torch.full((3,), 2.0)})
    assert {name: each.tolist() for name, each in results.items()} == {"output": [6] * 3, "state": [3] * 3}
    assert program.graph.python_code("self").src == code


def test_what_is_nearly_an_exported_program_is_shown_the_way(tmp_path):
    with pytest.raises(ls.Error, match=r"pass torch\.export\.export\(model, args\)"):
        ls.build(nn.ReLU(), "sm_80", "sim")
    torch.save({}, tmp_path / "model.pt2")
    with pytest.raises(ls.Error, match=r"torch\.export\.load"):
        ls.load(tmp_path / "model.pt2")


@torch._dynamo.config.patch(enable_aot_compile=True)  # off by default in PyTorch 2.11
def test_aot_compile_is_refused_with_the_way_to_ship_a_model():
    function = torch.compile(torch.relu, backend=compile_graph, fullgraph=True, options={"device": "sim"})
    with pytest.raises(ls.Error, match=r"aot_compile cannot .*torch\.export\.export.*save"):
        function.aot_compile(((torch.ones(4),), {}))


def test_a_function_is_scheduled_once_for_all_that_could_change_its_schedule(harness, monkeypatch, tmp_path):
    monkeypatch.setenv("LIGHTSCHED_CACHE_DIR", str(tmp_path))
    scheduled, schedule = [], compiled.schedule_module
    monkeypatch.setattr(compiled, "schedule_module", lambda *a, **k: scheduled.append(1) or schedule(*a, **k))
    zeros = (0.0, "sm_80", 1), (0.0, "sm_80", 0), (-0.0, "sm_80", 1), (0.0, "sm_86", 1)
    for sign, target, is_new in (*zeros, (math.nan, "sm_80", 1), (-math.nan, "sm_80", 1)):
        torch._dynamo.reset()
        scheduled.clear()
        result = harness.compile(lambda x: x.copysign(torch.full_like(x, sign)), target=target)(torch.ones(4))  # noqa: B023
        assert len(scheduled) == is_new
        assert result.tolist() == [math.copysign(1, sign)] * 4


def test_a_program_past_the_stage_limit_is_refused_before_it_is_decomposed(monkeypatch):
    exported = export(Model(lambda _, x: (x.cos(), x.clone().sin().tanh().exp())[1]), (torch.ones(2),))
    monkeypatch.setattr(limits, "MAX_STAGES", 3)
    assert len(ls.apply_default_schedule(exported, "sm_80").report()) == 1
    monkeypatch.setattr(limits, "MAX_STAGES", 2)
    monkeypatch.delattr(type(exported), "run_decompositions")
    with pytest.raises(ls.Error, match="more than 2 stages"):
        ls.apply_default_schedule(exported, "sm_80")


def test_cached_schedules_depend_on_every_source_file(monkeypatch):
    root, read = Path(__file__).resolve().parents[2], set()
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.add(path) or b"")
    cache.digest_of_our_source.__wrapped__()
    files = (path for folder in ("lightsched", "rules", "kernels") for path in (root / folder).rglob("*.*"))
    assert {path.resolve() for path in files if path.suffix not in (".pyc", ".typed")} == read


def test_nans_of_both_signs_in_one_program(device):
    model = Model(lambda _, x: [x.copysign(torch.full_like(x, nan)) for nan in (math.nan, -math.nan)])
    results = ls.build(export(model, (torch.ones(1),)), "sm_80", device)(torch.ones(1))
    assert [each.item() for each in results] == [1, -1]


@pytest.mark.slow
def test_a_second_process_schedules_nothing(tmp_path):
    code = """
import sys, torch
from lightsched.pytorch import backend
from lightsched.pytorch.dynamo import compiled
if sys.argv[1] == "second":
    del compiled.schedule_module
model = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
x = torch.randn(2, 5, 16)
with torch.no_grad():
    result = torch.compile(model, backend=backend.compile_graph, dynamic=True, options={"device": "sim"})(x)
    torch.testing.assert_close(result, model(x))
"""
    for seed, which in enumerate(("first", "second")):
        environment = os.environ | {"LIGHTSCHED_CACHE_DIR": str(tmp_path), "PYTHONHASHSEED": str(seed)}
        subprocess.run([sys.executable, "-c", code, which], env=environment, check=True)
