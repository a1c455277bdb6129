"""Small blocks of the usual architectures, on awkward shapes."""

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import choices_of
from support import slow
from torch import nn

from lightsched.describe import program_of
from lightsched.pytorch import schedules
from lightsched.rules.attention.choices import AttentionChoices
from lightsched.rules.matmul.choices import Gemm
from lightsched.runtime.call import CallPlan


def conv_norm(inputs, outputs, size=1, stride=1, groups=1):
    norm = nn.BatchNorm2d(outputs)
    for statistic in (norm.running_mean, norm.running_var, norm.weight, norm.bias):
        statistic.uniform_(0.5, 1.5)
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False), norm)


class InvertedResidual(nn.Module):
    """MobileNetV3's, with squeeze and excitation, behind a strided stem."""

    def __init__(self, width=10, hidden=22):
        super().__init__()
        self.stem, self.expand = conv_norm(3, width, 3, 2), conv_norm(width, hidden)
        self.depthwise, self.project = conv_norm(hidden, hidden, 3, groups=hidden), conv_norm(hidden, width)
        self.gate = nn.Conv2d(hidden, hidden, 1)

    def forward(self, x):
        x = F.relu6(self.stem(x))
        y = F.hardswish(self.depthwise(F.hardswish(self.expand(x))))
        return x + self.project(y * F.hardsigmoid(self.gate(F.adaptive_avg_pool2d(y, 1))))


class Bottleneck(nn.Module):
    def __init__(self, width=64, hidden=32):
        super().__init__()
        self.narrow, self.middle = conv_norm(width, hidden), conv_norm(hidden, hidden, 3)
        self.widen = conv_norm(hidden, width)

    def forward(self, x):
        return (x + self.widen(self.middle(self.narrow(x).relu_()).relu_())).relu_()


class BertLayer(nn.Module):
    def __init__(self, width=24, heads=3):
        super().__init__()
        self.heads, self.words, self.positions = heads, nn.Embedding(50, width), nn.Embedding(40, width)
        self.query, self.key, self.value, self.mix, self.up, self.down = (nn.Linear(width, width) for _ in range(6))
        self.norm = nn.LayerNorm(width)

    def forward(self, ids, mask):
        x = self.norm(self.words(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device)))
        q, k, v = (f(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in (self.query, self.key, self.value))
        scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~mask[:, None, None], torch.finfo(x.dtype).min)
        x = self.norm(x + self.mix((scores.softmax(-1) @ v).transpose(1, 2).flatten(2)))
        return self.norm(x + self.down(F.gelu(self.up(x))))


class LlamaLayer(nn.Module):
    def __init__(self, width=32, hidden=44, depth=8):
        super().__init__()
        self.depth, self.norm = depth, nn.RMSNorm(width, eps=1e-6)
        self.query, self.key, self.value, self.mix = (nn.Linear(width, n, False) for n in (width, 16, 16, width))
        self.gate, self.up = nn.Linear(width, hidden, False), nn.Linear(width, hidden, False)
        self.down = nn.Linear(hidden, width, False)

    def rotated(self, x):
        rates = 1e4 ** -(torch.arange(0, self.depth, 2, device=x.device) / self.depth)
        angles = torch.outer(torch.arange(x.shape[2], device=x.device), rates)
        angles = torch.cat([angles, angles], -1)
        low, high = x.chunk(2, -1)
        return x * angles.cos().to(x.dtype) + torch.cat([-high, low], -1) * angles.sin().to(x.dtype)

    def forward(self, x):
        y = self.norm(x)
        q, k, v = (f(y).unflatten(-1, (-1, self.depth)).transpose(1, 2) for f in (self.query, self.key, self.value))
        y = F.scaled_dot_product_attention(self.rotated(q), self.rotated(k), v, is_causal=True, enable_gqa=True)
        x = x + self.mix(y.transpose(1, 2).flatten(2))
        y = self.norm(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


def working_launches(schedule):
    """Without those that only repack an operand."""
    return [launch for launch in schedule.report() if launch["stages"]]


def tensor_core_products(schedule):
    return sum(gemm.atom.uses_tensor_cores for gemm in choices_of(schedule, Gemm))


@pytest.mark.parametrize(
    ("dtype", "layout"), [slow(torch.float32, torch.contiguous_format), (torch.float16, torch.channels_last)]
)
def test_mobilenet_block(harness, dtype, layout):
    model = InvertedResidual().eval().to(dtype=dtype, memory_format=layout)
    harness.check(model, torch.randn(2, 3, 13, 9).to(dtype=dtype, memory_format=layout))


@pytest.mark.slow
def test_bert_layer_at_any_batch_and_length(harness):
    model = BertLayer().eval()
    compiled = harness.compile(model, dynamic=True)
    for stance, shape in [("default", (2, 7)), ("fail_on_recompile", (3, 18))]:
        ids, mask = torch.randint(50, shape), torch.rand(shape) > 0.2
        with torch.compiler.set_stance(stance):
            harness.check(model, ids, mask, compiled=compiled)


def test_llama_layer_keeps_every_product_on_tensor_cores(harness):
    model, x = LlamaLayer().eval().bfloat16(), torch.randn(2, 19, 32, dtype=torch.bfloat16)
    (schedule,) = schedules(harness.check(model, x), x)
    assert tensor_core_products(schedule) == 4  # Q, K and V are one, and so are gate and up
    assert [each.atom.name for each in choices_of(schedule, AttentionChoices)] == ["bfloat16"]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_resnet_blocks_fuse_and_share_kernels_and_workspace(harness, layout):
    depth = 4
    model = nn.Sequential(*(Bottleneck() for _ in range(depth))).eval().to(dtype=torch.float16, memory_format=layout)
    x = torch.randn(2, 64, 14, 14).to(dtype=torch.float16, memory_format=layout)
    (schedule,) = schedules(harness.compile(model), x)

    launches = working_launches(schedule)
    assert len(launches) == tensor_core_products(schedule) == 3 * depth
    for launch in launches:
        assert all(any(word in stage for stage in launch["stages"]) for word in ("convolution", "batch_norm", "relu"))
    # Only the first block's input and the last one's output may be channels-first.
    assert len({launch["name"] for launch in launches[3:-3]}) == 3
    stored = [buffer for each in schedule.functions[0].launches if each.stages for buffer in each.launch.writes]
    assert {buffer.shape[-1].value for buffer in stored[:-1]} == {32, 64}

    plan = CallPlan(program_of(schedule).functions[0], {})
    temporaries = [
        size for size, array in zip(plan.nbytes, plan.routine.buffers, strict=True) if array.role == "temporary"
    ]
    # At most a block's input and output are live, with one hidden tensor and its packed copy.
    assert plan.workspace_bytes <= 2 * x.nbytes + 2 * max(temporaries)
    assert plan.workspace_bytes < sum(temporaries) / 2
