"""The operators that only a CUDA build picks, under gradients.

A CPU build's autograd engine refuses even fake `cuda` tensors. So these are called by name: on the CPU for their
values, and on the meta device, where decompositions take their CUDA branches.
"""

import pytest
import torch
import torch.nn.functional as F

from lightsched.pytorch import explain, saved_bytes

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def cuda_operators(harness):
    """As on CUDA, `_fused_rms_norm` gets a kernel, so that it stays whole and has its own backward operator."""
    if harness.device == "gpu":
        pytest.skip("the other tests trace on real tensors there")
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_fused_rms_norm", lambda *_: NotImplemented, "CPU")
        library.impl("_thnn_fused_gru_cell", lambda a, b, state, *_: (state.clone(), state.repeat(1, 5)), "Meta")
        yield


def on_meta(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def lstm_cell(x, state, cell, weight, bias):
    return aten._thnn_fused_lstm_cell(x @ weight.T, state @ weight.T, cell, bias, bias * 2)[:2]


def gru_cell(x, state, weight, bias):
    return aten._thnn_fused_gru_cell(x @ weight.T, state @ weight.T, state, bias, bias * 2)[0]


# CUDA's spelling, the CPU's, and the shapes of the arguments.
TWINS = {
    "batch norm": (
        lambda x, w, b: aten.cudnn_batch_norm(x, w, b, torch.zeros(3), torch.ones(3), True, 0.1, 1e-5)[0],
        lambda x, w, b: F.batch_norm(x, None, None, w, b, True),
        [(2, 3, 4, 4), (3,), (3,)],
    ),
    "RMS norm": (
        lambda x, w: aten._fused_rms_norm(x, [3, 8], w, 0.1)[0],
        lambda x, w: x * (x.square().mean((1, 2), True) + 0.1).rsqrt() * w,
        [(2, 3, 8), (3, 8)],
    ),
    "LSTM cell": (
        lstm_cell,
        lambda x, state, cell, w, b: torch.lstm_cell(x, (state, cell), w, w, b, b * 2),
        [(3, 4), (3, 4), (3, 4), (16, 4), (16,)],
    ),
    "GRU cell": (
        gru_cell,
        lambda x, state, w, b: torch.gru_cell(x, state, w, w, b, b * 2),
        [(3, 4), (3, 4), (12, 4), (12,)],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TWINS)
def test_gradients_are_those_of_the_cpus_operator(harness, gradients, name):
    function, eager, shapes = TWINS[name]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    got, want = (gradients.step(run, function, inputs) for run in (harness.compile(function), eager))
    harness.assert_same(got, want, strides=False)


@pytest.mark.slow
def test_half_precision_norms_pools_and_dropout_lack_nothing(harness, gradients):
    def function(x, weight, scale, mean, variance, row):
        x = F.batch_norm(F.conv2d(x, weight, padding=1), mean, variance, scale, scale, True)
        x = F.batch_norm(F.max_pool2d(x, 2), mean + 1, variance + 1, scale, scale)
        x = F.layer_norm(aten.native_dropout(x, 0.1, True)[0], [4], row, row)
        return aten._log_softmax(F.group_norm(x, 2).flatten(1), 1, True)

    scale, mean, variance = (on_meta(8, dtype=torch.float32) for _ in range(3))
    inputs = on_meta(2, 8, 8, 8), on_meta(8, 8, 3, 3), scale, mean.detach(), variance.detach(), on_meta(4)
    text = explain(harness.compile(function), *inputs)
    assert "backward" in text and "lacks" not in text


FUSED = {
    "flash": lambda q, k, v: aten._scaled_dot_product_flash_attention(q, k, v, 0.1, True),
    "efficient": lambda q, k, v: aten._scaled_dot_product_efficient_attention(q, k, v, None, True, 0.1, True),
    "cudnn": lambda q, k, v: aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.1, True),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FUSED)
def test_fused_attention_stays_whole(harness, gradients, name):
    def function(x, weight):
        q, k, v = (x @ weight).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        return FUSED[name](q, k, v)[0].transpose(1, 2).flatten(2).tanh()

    compiled, inputs = harness.compile(function), (on_meta(1, 512, 32), on_meta(32, 96))
    assert "lacks" not in explain(compiled, *inputs)
    assert saved_bytes(compiled, *inputs) < 512 * 512
    with torch.no_grad():
        assert "lacks" not in explain(compiled, *inputs)
