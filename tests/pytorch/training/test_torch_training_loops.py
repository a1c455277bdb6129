"""What a fine-tuning script does around a compiled model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.slow


def assert_same_training(harness, model, train, slack=1, **options):
    """`train` takes what to call and the model, and returns what it saw."""
    twin, outcomes = copy.deepcopy(model), []
    for run, net in (harness.compile(model, **options), model), (twin, twin):
        torch.manual_seed(2)
        outcomes.append([train(run, net), dict(net.state_dict())])
    harness.assert_same(*outcomes, slack, strides=False)


def test_a_gradient_scaler_skips_the_steps_that_overflow(harness, gradients):
    def train(run, net):
        optimiser, scales = torch.optim.SGD(net.parameters(), 0.1), []
        scaler = torch.amp.GradScaler(harness.place, 2.0**22, backoff_factor=2.0**-12)
        for x in torch.randn(3, 4, 8):
            optimiser.zero_grad()
            with torch.autocast(harness.place, torch.float16):
                loss = F.cross_entropy(run(x), torch.arange(4))
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
            scales.append(scaler.get_scale())
        assert scales == [2.0**10] * 3
        return scales

    assert_same_training(harness, nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 4)), train, slack=150)


@pytest.mark.parametrize("cudagraphs", [False, True])
def test_frozen_layers_may_thaw_and_be_evaluated_between_steps(harness, gradients, cudagraphs):
    def train(run, net):
        optimiser, seen = torch.optim.AdamW(net.parameters(), 0.1, fused=True), []
        for is_thawed, x in zip([False, True, False], torch.randn(3, 6, 4), strict=True):
            net[:2].requires_grad_(is_thawed)
            net.train().zero_grad()
            run(x).sin().sum().backward()
            optimiser.step()
            with torch.no_grad():
                net.eval()
                seen.append(run(x))
        return seen

    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2))
    assert_same_training(harness, model, train, slack=10, freeze=True, cudagraphs=cudagraphs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_compiled_block_may_be_checkpointed_from_outside(harness, gradients, reentrant):
    def train(run, net):
        x = torch.randn(5, 4, requires_grad=True)
        y = checkpoint(run, checkpoint(run, x, use_reentrant=reentrant), use_reentrant=reentrant)
        y.square().sum().backward()
        return x.grad, [each.grad for each in net.parameters()], torch.rand(3)

    assert_same_training(harness, nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.GELU()), train)


def test_a_weight_that_changes_before_the_backward_pass_and_a_second_derivative_are_errors(harness, gradients):
    model, x = nn.Linear(4, 4), torch.randn(3, 4, requires_grad=True)
    compiled = harness.compile(model)
    loss = compiled(x).sum()
    with torch.no_grad():
        model.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(compiled(x).square().sum(), x, create_graph=True)[0].sum().backward()


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix, self.head = nn.Embedding(11, 16, -1), nn.Linear(16, 32), nn.Linear(16, 11, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens, labels):
        x = self.table(tokens)
        q, k, v = self.mix(x).unflatten(-1, (4, 8)).transpose(1, 2).split([2, 1, 1], 1)
        visible = (tokens != 10)[:, None, None]
        x = x + F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(1, 2).flatten(2)
        logits = self.head(F.rms_norm(x, [16]))[:, :-1]
        return F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.1)


def test_tied_weights_and_padded_batches_of_every_length(harness, gradients):
    model = Decoder()
    compiled = harness.compile(model, dynamic=True)
    for shape in (3, 7), (5, 20), (1, 2):
        tokens = torch.randint(10, shape)
        tokens[0, 4:] = 10
        gradients.check(model, tokens, tokens.masked_fill(tokens == 10, -100), compiled=compiled)
