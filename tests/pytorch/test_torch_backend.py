"""The backend around the operators: options, fallbacks, aliasing, layouts and symbolic sizes."""

import math
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import one_in
from torch.fx.experimental.proxy_tensor import make_fx

import lightsched as ls
from lightsched.ir import limits
from lightsched.pytorch import backend, explain, schedules
from lightsched.pytorch.dynamo.splitting import Split
from lightsched.pytorch.options import Options

ROOT = Path(__file__).parents[2]


def our_warnings(record):
    return [str(each.message) for each in record if "lightsched" in str(each.message)]


def test_the_entry_point_names_the_backend():
    entry_points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert entry_points["torch_dynamo_backends"] == {
        "lightsched": f"{backend.__name__}:{backend.compile_graph.__name__}"
    }


def test_nothing_else_imports_torch():
    code = "import sys, lightsched, lightsched.cli; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


@pytest.mark.slow
def test_a_graph_past_the_stage_limit_becomes_several_functions(harness, monkeypatch):
    def steps(x, state):
        for _ in range(6):
            x = (x.T + state).sin()
        state.add_(x)
        return x * 2

    monkeypatch.setattr(limits, "MAX_STAGES", 12)
    x, state = torch.randn(2, 4, 4).unbind()
    ours, theirs = state.clone(), state.clone()
    harness.assert_same([harness.compile(steps)(x, ours), ours], [steps(x, theirs), theirs])


def with_lacking_operators(x, weight):
    y = (x @ weight.T).relu().logcumsumexp(-1)
    pooled, places = y.mode(1, keepdim=True)
    return (y @ weight).tanh(), pooled + places, torch.fft.fft(x).abs()


def test_lacking_operators_run_in_pytorch_with_one_warning(harness, recwarn):
    inputs = torch.randn(3, 5), torch.randn(6, 5)
    compiled = harness.compile(with_lacking_operators, strict=False)
    for _ in range(2):
        harness.assert_same(compiled(*inputs), with_lacking_operators(*inputs))
    (message,) = our_warnings(recwarn)
    for part in (
        "aten.logcumsumexp",
        "aten.mode.default",
        "complex64",
    ):
        assert part in message
    # A region ends only where PyTorch needs one of its values, and the weight's transpose is never stored.
    assert [len(schedule.functions[0].function.outputs) for schedule in schedules(compiled, *inputs)] == [1, 2]
    assert "aten.logcumsumexp" in explain(compiled, *inputs)


def test_strict_makes_a_lacking_operator_an_error(harness):
    with pytest.raises(ls.Error, match=r"strict.*aten\.logcumsumexp"):
        harness.compile(lambda x: x.logcumsumexp(0) + 1)(torch.randn(3))


def test_each_lacking_operator_is_named_with_the_modules_that_call_it(harness):
    class Router(torch.nn.Module):
        def forward(self, x):
            return x.logcumsumexp(1)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.ReLU(), Router()) for _ in range(5)))

        def forward(self, x):
            return self.layers(x).digamma()

    expected = (
        "aten.logcumsumexp.default in layers.0.1 (Router), layers.1.1 (Router), layers.2.1 (Router) and 2 more; "
        "aten.digamma.default"
    )
    model, x = Model(), torch.randn(2, 4)
    assert explain(harness.compile(model, strict=False), x).endswith(f"PyTorch: {expected}.")
    with pytest.raises(ls.Error, match=r"logcumsumexp.default in layers.0.1 \(Router\)"):
        harness.compile(model)(x)


def test_random_numbers_are_drawn_by_pytorch_in_order(harness):
    def function(x):
        return torch.rand_like(x + 1) - 2 * torch.rand(3, device=x.device)

    compiled, x = harness.compile(function, strict=False), torch.randn(3)
    with pytest.warns(RuntimeWarning, match="aten.rand"):
        compiled(x)
    results = []
    for each in (compiled, function):
        torch.manual_seed(1)
        results.append(each(x))
    harness.assert_same(*results)


def test_gradients_may_be_switched_off_inside_the_graph_or_by_inference_mode(harness):
    scale, x = torch.nn.Parameter(torch.randn(3)), torch.randn(3)

    def function(x):
        with torch.no_grad():
            return x * scale

    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            assert len(schedules(harness.check(function, x), x)) == 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"options": {"strickt": True}}, "no option 'strickt'; it has target, device, strict, tf32"),
        ({"options": {"strict": "no"}}, "must be True or False"),
        ({"options": {"device": "cuda"}}, "unknown device 'cuda'"),
        ({"options": {"target": "sm_1"}}, "sm_1"),
        ({"mode": "fastest"}, "no mode 'fastest'; it has default, reduce-overhead"),
    ],
)
def test_bad_options_are_refused(harness, keywords, message):
    with pytest.raises(ls.Error, match=message):
        torch.compile(lambda x: x + 1, backend="lightsched", **keywords)(torch.ones(2))


def test_cpu_tensors_are_simulated_only_on_request(harness):
    x = torch.ones(2, device="cpu")
    with pytest.warns(RuntimeWarning, match="on the cpu device.*runs in PyTorch.*'sim'"):
        assert torch.equal(harness.compile(lambda x: x + 1, device="auto", strict=False)(x), x + 1)
    with pytest.raises(ls.Error, match="on the cpu device"):
        harness.compile(lambda x: x + 1, device="auto")(x)


def test_mutation_and_aliasing(harness):
    def function(x, cache):
        x.mul_(2)
        cache[1:3] = x[:2] + 1
        y = x.exp()
        return y, y.T, y[1], y.clone(), cache[0], x.clone(), x

    inputs = torch.randn(3, 4), torch.zeros(5, 4)
    copies = [x.clone() for x in inputs]
    got, want = harness.compile(function)(*inputs), function(*copies)
    harness.assert_same([*got, *inputs], [*want, *copies])

    def sharing(tensors):
        storages = [x.untyped_storage().data_ptr() for x in tensors]
        return [storages.index(storage) for storage in storages]

    assert sharing([*inputs, *got]) == sharing([*copies, *want])


def test_permuted_inputs_are_not_copied(harness, monkeypatch):
    passed, run = [], ls.Executable.run

    def spy(self, inputs, **keywords):
        passed.extend(inputs.values())
        return run(self, inputs, **keywords)

    monkeypatch.setattr(ls.Executable, "run", spy)
    x, y = torch.randn(2, 5, 7, 3).permute(0, 3, 1, 2), torch.randn(7, 2, 5, 3).permute(1, 3, 2, 0)
    harness.check(lambda x, y: (x + y, y + x, x.contiguous(), x.mean((2, 3), keepdim=True)), x, y)
    assert [each.data_ptr() for each in passed] == [x.data_ptr(), y.data_ptr()]
    assert all(each.is_contiguous() for each in passed)


def test_strided_inputs(harness):
    harness.check(lambda x, y: x * y, torch.randn(6, 9)[1::2, 1:8], torch.randn(7).expand(3, 7))


def test_derived_sizes_and_symbolic_numbers_need_no_recompilation(harness):
    def function(x, weight, shift):
        y = F.max_pool2d(F.conv2d(x, weight, stride=2, padding=1), 2, ceil_mode=True)
        half = y.shape[-1] // 2
        flat = y.flatten(1) / y.shape[-1] ** 0.5 + shift
        return (
            flat,
            y[..., -half:].exp(),
            torch.arange(y.shape[2], device=x.device) * shift,
            y.shape[2] + 1,
            y[:, 0, -1],
        )

    weight = torch.nn.Parameter(torch.randn(4, 3, 3, 3))
    compiled = harness.compile(function, dynamic=True)
    for stance, shape, shift in [("default", (2, 3, 13, 18), 5), ("fail_on_recompile", (5, 3, 21, 26), -(2**33))]:
        with torch.compiler.set_stance(stance):
            harness.check(function, torch.randn(shape), weight, shift, compiled=compiled)


ROUNDED_SIZES = {
    "ceil": lambda n: math.ceil(n / 3),
    "floor": lambda n: math.floor(n * 0.7),  # 0.7 * 90 is just under 63
    "trunc": lambda n: int(n / 2.5) + math.trunc(0.1 * n * 3),
    "round": lambda n: round(n / 4),  # ties go to even
    "root": lambda n: math.ceil(math.sqrt(n)),
    "negative": lambda n: n + math.floor((3 - n) / 2),
}


def test_rounded_sizes_need_no_recompilation(harness):
    def function(x):
        n = x.shape[0]
        parts = [F.pad(x[: size(n)], (size(n), 1)).cumsum(0) for size in ROUNDED_SIZES.values()]
        return parts, torch.arange(0, n / 4, 0.75, device=x.device) + 1

    compiled = harness.compile(function, dynamic=True)
    for stance, n in [("default", 17), ("fail_on_recompile", 90), ("fail_on_recompile", 10)]:
        with torch.compiler.set_stance(stance):
            harness.check(function, torch.randn(n), compiled=compiled)
    assert len(schedules(compiled, torch.randn(90))) == 1
    assert "= 62" in explain(compiled, torch.randn(90))


def test_same_padding_at_any_length(harness):
    def function(x, weight):
        total = max((math.ceil(x.shape[-1] / 2) - 1) * 2 + weight.shape[-1] - x.shape[-1], 0)
        return F.conv1d(F.pad(x, (total // 2, total - total // 2)), weight, stride=2).relu()

    compiled, weight = harness.compile(function, dynamic=True), torch.nn.Parameter(torch.randn(4, 3, 3))
    for stance, n in [("default", 21), ("fail_on_recompile", 30)]:
        with torch.compiler.set_stance(stance):
            harness.check(function, torch.randn(2, 3, n), weight, compiled=compiled)


def test_a_size_from_a_number_of_either_sign(harness):
    def function(x, margin):
        return F.pad(x, (margin, 1)) * 2

    compiled = harness.compile(function, dynamic=True)
    for margin in (3, -2, 4):
        harness.check(function, torch.randn(9), margin, compiled=compiled)


GUARDED_SIZES = {
    "flatten and linear": (lambda x, w: F.linear(F.max_pool2d(x, 2).flatten(1), w), (2, 3, 10, 12), (7, 90)),
    "halves of one tensor": (lambda x, w: x[:, ::2] @ x[:, 1::2].T + w, (5, 8), (1,)),
    "batch": (lambda x, w: torch.bmm(x[::2], w), (5, 6, 7), (3, 7, 4)),
    "channels": (lambda x, w: F.conv1d(x[:, ::2], w), (2, 5, 7), (4, 3, 2)),
    "layer norm": (lambda x, w: F.layer_norm(x[:, ::2], (3,), w), (4, 5), (3,)),
    "group norm": (lambda x, w: F.group_norm(x[:, ::2], 2, w, w), (2, 7, 5), (4,)),
    "batch norm": (lambda x, w: F.batch_norm(x[:, ::2], w, w * w), (2, 5, 7), (3,)),
    "few sizes fit": (lambda x, w: x[: (x.shape[0] // 2 - 1) // 2] * w, (11, 4), (2, 4)),
}


@pytest.mark.parametrize("name", one_in(2, GUARDED_SIZES))
def test_sizes_that_only_a_guard_makes_equal(harness, name):
    function, data, weight = GUARDED_SIZES[name]
    compiled = harness.compile(function, dynamic=True)
    harness.check(function, torch.randn(data), torch.nn.Parameter(torch.randn(weight)), compiled=compiled)


def test_sizes_that_depend_on_data(harness):
    def function(x):
        return (x[x > 0] * 2).sum() + x.argmax().item()

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        compiled = harness.compile(function, strict=False)
        with pytest.warns(RuntimeWarning, match="aten.index"):
            for x in (torch.randn(9), -torch.rand(9)):
                harness.assert_same(compiled(x), function(x))


def test_host_scalars_stay_on_the_host_beside_another_device(harness):
    def function(x, scale, offsets):
        return (x * scale.exp() + offsets.to(x.device)).sum(-1)

    inputs = torch.empty(4, 9, device="meta"), torch.tensor(2.0, device="cpu"), torch.ones(9, device="cpu")
    (schedule,) = schedules(harness.compile(function), *inputs)
    parameters = schedule.functions[0].function.parameters
    assert [parameter.name for parameter in parameters if parameter.scalar] == ["exp"]
    assert len(schedule.report()) == 1


def test_indices_on_the_host_beside_another_device(harness):
    """The meta device stands in for a GPU. The schedule then runs on real values."""

    def function(x, index, given):
        rows = torch.arange(len(x))
        picked = x[rows, index] + x[rows.flip(0), given - 1] + x[torch.tensor([2, 0, 1]), index]
        return picked * (rows / 2).to(x.device), rows

    x, index, given = torch.randn(3, 5).cpu(), torch.tensor([4, 0, 2]).cpu(), torch.tensor([1, 5, 0]).cpu()
    (schedule,) = schedules(harness.compile(function), x.to("meta"), index.to("meta"), given)
    assert len(schedule.report()) == 1
    # The range is computed in the kernel, and is no input.
    inputs = {"x": x, "index": index, "sub": given - 1, "lift_fresh_copy": torch.tensor([2, 0, 1]).cpu()}
    (got,) = ls.build(schedule, device="sim").run({name: each.numpy() for name, each in inputs.items()}).values()
    harness.assert_same(torch.from_numpy(got), harness.without_default_device(function)(x, index, given)[0])


def test_a_region_gets_the_host_s_indices_on_its_own_device(harness, monkeypatch):
    passed = []
    monkeypatch.setattr(ls.Executable, "run", lambda self, inputs, out: passed.extend(inputs.values()))
    inputs = torch.empty(3, 5, device="meta"), torch.tensor([2, 0], device="cpu")
    split = Split(make_fx(lambda x, rows: [x[rows] + 1], tracing_mode="fake")(*inputs), [], Options("sm_80", "sim"))
    split.module([*inputs])
    assert not split.lacking and [each.device.type for each in passed] == ["meta", "meta"]


def test_arithmetic_on_the_host_s_data_is_listed_as_lacking(harness):
    inputs = torch.empty(3, device="meta"), torch.ones(3, device="cpu")
    with pytest.raises(ls.Error, match=r"aten.exp.default \(not on meta\)"):
        harness.compile(lambda x, y: x + y.exp().to(x.device))(*inputs)


def test_autocast(harness):
    model, x = torch.nn.Linear(16, 16), torch.randn(1, 2, 5, 16)
    with torch.autocast(harness.place, torch.bfloat16):
        harness.check(lambda x: F.scaled_dot_product_attention(model(x), x, x), x)


def test_explain_names_the_model_s_parts_and_launches_nothing(harness, monkeypatch):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up = torch.nn.Linear(32, 48, dtype=torch.float16)

        def forward(self, tokens):
            y = self.up(tokens).relu()
            torch._dynamo.graph_break()
            return y.softmax(-1)

    monkeypatch.delattr(ls.Executable, "run")
    compiled = torch.compile(Model(), backend="lightsched", dynamic=True, options={"target": "sm_80"})
    x = torch.randn(77, 32, dtype=torch.float16)
    text = explain(compiled, tokens=x)
    assert "= 77" in text and "up.addmm, up.addmm_bias, relu" in text and "by Matmul" in text and "by Reduction" in text
    first, _ = schedules(compiled, tokens=x)
    assert {buffer.name for buffer in first.functions[0].function.inputs} == {"tokens", "up.weight", "up.bias"}
    with pytest.raises(ls.Error, match="no graph of ours"):
        explain(torch.relu, x)
