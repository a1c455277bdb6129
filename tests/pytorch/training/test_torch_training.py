"""Graphs that need gradients, as a training loop uses them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import lightsched as ls
from lightsched.pytorch import explain, saved_bytes, schedules
from lightsched.pytorch.dynamo import releasing

slow = pytest.mark.slow


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 4))


def operators_run_by(step):
    with torch.profiler.profile() as watched:
        step()
    return {event.key for event in watched.key_averages()}


def test_both_passes_run_on_our_kernels_and_explain_shows_both(gradients):
    model, x = mlp(), torch.randn(5, 8)
    compiled = gradients.check(model, x)
    assert not operators_run_by(lambda: compiled(x).sum().backward()) & {"aten::mm", "aten::addmm"}
    model.zero_grad()
    assert [each.functions[0].function.name for each in schedules(compiled, x)] == ["forward", "backward"]
    assert "for the backward pass" in explain(compiled, x)
    assert all(each.grad is None for each in model.parameters())


def test_cheap_values_are_computed_again_and_not_saved(gradients):
    x = torch.randn(64, requires_grad=True)
    assert saved_bytes(gradients.check(lambda x: x.sin().exp().tanh() * 2, x), x) == 0


def test_a_loss_saves_its_narrow_logits_and_no_wide_copy(harness, gradients):
    compiled = harness.compile(lambda x, weight, labels: F.cross_entropy((x @ weight).float(), labels))
    x, weight = torch.randn(8, 16).bfloat16(), torch.randn(16, 512).bfloat16().requires_grad_()
    assert 8 * 512 * 2 <= saved_bytes(compiled, x, weight, torch.arange(8)) < 8 * 512 * 3


@pytest.mark.parametrize("cudagraphs", [False, pytest.param(True, marks=slow)])
def test_saved_tensors_outlive_later_calls_and_retain_graph_may_come_late(harness, gradients, cudagraphs):
    def accumulate(run, model):
        run(batches[0]).sum().backward()
        losses = [run(x).square().sum() for x in batches]
        for loss in losses:
            loss.backward(retain_graph=True)
        losses[0].backward()
        return [each.grad for each in model.parameters()]

    model, batches = mlp(), torch.randn(3, 5, 8).unbind()
    twin = copy.deepcopy(model)
    harness.assert_same(accumulate(harness.compile(model, cudagraphs=cudagraphs), model), accumulate(twin, twin))


@pytest.mark.parametrize("has_gradients", [True, False])
def test_the_caller_may_change_a_result_in_place(harness, gradients, has_gradients):
    def function(picture, weight):
        return picture * 2, F.linear(picture[0], weight), picture.mean(1, keepdim=True), picture.sum()

    def changing(run):
        def call(picture, weight, scale):
            with torch.set_grad_enabled(has_gradients):
                results = run(picture, weight)
            return [y.mul_(scale) for y in results]

        return call

    shapes = (2, 3, 2, 2), (4, 2), ()
    inputs = [torch.randn(shape) for shape in shapes]
    inputs[0] = inputs[0].contiguous(memory_format=torch.channels_last)
    inputs = [x.requires_grad_() for x in inputs]
    got, want = (gradients.step(changing(run), function, inputs) for run in (harness.compile(function), function))
    harness.assert_same(got, want, strides=False)


def test_saved_tensors_are_freed_as_the_backward_pass_goes_on(harness, gradients, monkeypatch):
    def note(x):
        if x.shape[0] == 24:
            saved.add(StorageWeakRef(x.untyped_storage()))
        return x.detach()

    def counting(*args, **kwargs):
        alive.append(sum(not each.expired() for each in saved))
        return run(*args, **kwargs)

    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(8, 8, bias=False), nn.Tanh())))
    x, saved, alive, run = torch.randn(24, 8), set(), [], ls.Executable.run
    monkeypatch.setattr(releasing, "_LEAST_BYTES", 1)
    compiled = gradients.check(model, x)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        loss = compiled(x).sum()
    monkeypatch.setattr(ls.Executable, "run", counting)
    loss.backward()
    assert len(alive) >= 3 and alive == sorted(set(alive), reverse=True)


def test_the_backward_pass_sees_a_buffer_as_it_was_before_the_forward_pass_changed_it(gradients):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.arange(6.0))

        def forward(self, x):
            y = x * (self.count + 1)
            self.count.add_(2)
            return y

    gradients.check(Counting(), torch.randn(6, requires_grad=True))


@slow
def test_batch_norm_without_a_momentum_keeps_a_cumulative_average(harness, gradients):
    model = nn.BatchNorm1d(4, momentum=None)
    options = {"device": harness.device, "target": "sm_80", "strict": True}
    compiled = harness.without_default_device(torch.compile(model, backend="lightsched", options=options))
    for _ in range(3):
        gradients.check(model, torch.randn(5, 4, requires_grad=True), compiled=compiled)


@slow
def test_an_input_that_needs_gradients_may_be_changed(gradients):
    def function(x, weight):
        y = x * 1
        inner(y, weight)
        return y

    def scale(y, weight):
        y.mul_(weight).relu_()

    inputs = torch.randn(4, 3, requires_grad=True), torch.randn(3, requires_grad=True)
    inner = gradients.harness.compile(scale)
    got = gradients.step(function, function, inputs)
    inner = scale
    gradients.harness.assert_same(got, gradients.step(function, function, inputs))


def test_attention_and_random_numbers_stay_with_pytorch_under_strict(gradients):
    def function(x, frozen):
        x = F.dropout(x * 2, 0.25) + F.scaled_dot_product_attention(frozen, frozen, frozen)
        return F.scaled_dot_product_attention(x, x + 1, x, is_causal=True) * torch.rand_like(x)

    inputs = torch.randn(1, 2, 48, 8, requires_grad=True), torch.randn(1, 2, 48, 8)
    compiled = gradients.check(function, *inputs)
    ran = operators_run_by(lambda: compiled(*inputs).sum().backward())
    assert sum(name.startswith("aten::_scaled_dot_product") for name in ran) == 2
    assert not any("softmax" in name for name in ran)
    assert saved_bytes(compiled, *inputs) < 2 * 48 * 48 * 4


def test_strict_refuses_a_lacking_backward_operator_only_when_it_would_run(harness, gradients):
    class Lacking(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x * 2

        @staticmethod
        def backward(_, gradient):
            return gradient.digamma()

    y = harness.compile(lambda x: Lacking.apply(x))(torch.ones(3, requires_grad=True))
    with pytest.raises(ls.Error, match=r"strict.*aten\.digamma"):
        y.sum().backward()


@slow
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_saves_less_and_draws_the_same_numbers_again(gradients, reentrant):
    def block(x, weight):
        y = F.dropout((x @ weight).tanh(), 0.5).view(1, 2, 8, 8)
        return (F.scaled_dot_product_attention(y, y, y).reshape(8, 16) @ weight.T).sin()

    def checkpointed(x, weight):
        return checkpoint(block, x, weight, use_reentrant=reentrant)

    inputs = torch.randn(8, 4, requires_grad=True), torch.randn(4, 16, requires_grad=True)
    compiled, harness = gradients.harness.compile(checkpointed), gradients.harness
    harness.assert_same(gradients.step(compiled, block, inputs), gradients.step(block, block, inputs), strides=False)
    generator_state = torch.get_rng_state().nbytes
    assert saved_bytes(compiled, *inputs) <= 2 * generator_state


@slow
def test_autocast_runs_both_passes_on_tensor_cores_and_gives_float32_gradients(harness, gradients):
    model = nn.Sequential(nn.Conv2d(8, 16, 3, 2), nn.BatchNorm2d(16), nn.SiLU(), nn.Flatten(), nn.Linear(144, 8))
    model[0].bias = None
    twin, compiled, x = copy.deepcopy(model), harness.compile(model), torch.randn(16, 8, 7, 7)
    for run in compiled, twin:
        with torch.autocast(harness.place, torch.bfloat16):
            loss = F.cross_entropy(run(x), torch.arange(16) % 8)
        loss.backward()
    harness.assert_same(*([each.grad for each in net.parameters()] for net in (model, twin)), slack=1500, strides=False)
    with torch.autocast(harness.place, torch.bfloat16):
        assert all("tensor cores" in each.explain() for each in schedules(compiled, x)), explain(compiled, x)


@slow
def test_one_compilation_serves_every_batch_and_picture(harness, gradients):
    model = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1, bias=False), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    compiled = harness.compile(model, dynamic=True)
    gradients.check(model, torch.randn(3, 2, 11, 14, requires_grad=True), compiled=compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        gradients.check(model, x := torch.randn(5, 2, 16, 9, requires_grad=True), compiled=compiled)
        assert "backward" in explain(compiled, x)


def test_freeze_takes_only_weights_that_the_backward_pass_never_needs(harness, gradients):
    model = nn.Sequential(nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 8), nn.Linear(8, 2).requires_grad_(False))
    twin, compiled, x = copy.deepcopy(model), harness.compile(model, freeze=True), torch.randn(4, 8)
    for run, net in (compiled, model), (twin, twin):
        optimiser = torch.optim.SGD(net[1].parameters(), 0.5)
        for _ in range(2):
            optimiser.zero_grad()
            run(x).square().mean().backward()
            optimiser.step()
    harness.assert_same([*model.parameters()], [*twin.parameters()])
    forward, backward = (each.functions[0].constants for each in schedules(compiled, x))
    assert (len(forward), len(backward)) == (3, 0)  # the first layer's two, and the last one's bias
