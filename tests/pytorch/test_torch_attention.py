"""Models' attention is fused, however they write it."""

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import choices_of
from support import slow
from torch import nn

from lightsched.pytorch import schedules
from lightsched.rules.attention.choices import AttentionChoices


def fused_attentions(harness, model, *inputs, **options):
    compiled = harness.check(model, *inputs, compiled=harness.compile(model, **options), slack=2)
    return sum(len(choices_of(schedule, AttentionChoices)) for schedule in schedules(compiled, *inputs))


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, value=v, is_causal=True, enable_gqa=True)


def test_dynamic_shapes_leave_the_head_size_constant(harness):
    q, k, v = (torch.randn(shape).half() for shape in ((3, 4, 20, 16), (3, 2, 33, 16), (3, 2, 33, 8)))
    assert fused_attentions(harness, causal, q, k, v, dynamic=True) == 1


@pytest.mark.slow
def test_a_head_size_that_is_marked_dynamic_stays_so(harness):
    inputs = [torch.randn(1, 2, 9, 16).half() for _ in "qkv"]
    for each in inputs:
        torch._dynamo.mark_dynamic(each, 3)
    assert fused_attentions(harness, causal, *inputs, dynamic=None) == 0


def filled(q, k, v, bias, first_key, scale=0.2):
    future = (
        torch.arange(first_key, first_key + len(k), device=q.device) > torch.arange(len(q), device=q.device)[:, None]
    )
    return (q @ k.mT * scale + bias).masked_fill(future, torch.finfo(q.dtype).min).softmax(-1) @ v


def by_timestamps(q, k, v, times, start):
    seen = start + torch.arange(len(k), device=q.device) * 1000 <= times[:, None]
    return F.scaled_dot_product_attention(q[None], k[None], v[None], seen)


NOW = 1_700_000_000_000
MASKED = {
    "finite": (lambda *x: filled(*x, 0, 0), [], True),
    "all hidden": (lambda *x: filled(*x, 0, 16), [], False),
    "padded rows": (lambda *x: filled(*x, 0), [(torch.arange(16)[:, None] < 9).half().log()], False),
    "timestamps": (by_timestamps, [NOW + torch.arange(16) * 1000, torch.tensor(NOW)], True),
    "flag": (lambda q, k, v, flag: filled(q, k, v, 0, 0, torch.where(flag, 0.1, 0.2)), [torch.tensor(True)], True),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", MASKED)
def test_keys_are_skipped_only_where_that_is_safe(harness, case):
    attend, others, skips_keys = MASKED[case]
    inputs = *(torch.randn(length, 32).half() for length in (16, 128, 128)), *others
    (schedule,) = schedules(harness.check(attend, *inputs, slack=2), *inputs)
    assert choices_of(schedule, AttentionChoices)[0].skips_keys == skips_keys


def test_a_mask_for_packed_sequences_is_never_stored(harness):
    """Transformers writes it so when it is given no mask and no cache."""

    def attend(q, starts):
        keys = torch.arange(len(starts), device=q.device)
        sequence, places = starts.cumsum(0), (keys + 1)[keys] - 1
        seen = (places <= places[:, None]) & (sequence == sequence[:, None])
        return F.scaled_dot_product_attention(q, q, q, seen)

    inputs = torch.randn(1, 150, 16).half(), torch.arange(150) % 70 == 0
    (schedule,) = schedules(harness.check(attend, *inputs), *inputs)
    assert schedule.workspace_bytes() < 150 * 150 and choices_of(schedule, AttentionChoices)[0].skips_keys


@pytest.mark.parametrize("implementation", ["eager", slow("sdpa")])
def test_distilbert(harness, implementation):
    transformers = pytest.importorskip("transformers")
    config = transformers.DistilBertConfig(vocab_size=50, dim=64, n_layers=1, n_heads=2, hidden_dim=64)
    model = transformers.AutoModel.from_config(config, attn_implementation=implementation).eval().half()
    ids, mask = torch.randint(50, (2, 19)), (torch.arange(19) < torch.tensor([[19], [7]])).long()
    assert fused_attentions(harness, lambda *x: model(*x).last_hidden_state, ids, mask) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("implementation", "target"), [("eager", "sm_80"), ("sdpa", "sm_90a")])
def test_vit(harness, implementation, target):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 128, "intermediate_size": 128, "image_size": 56, "patch_size": 4}
    config = transformers.ViTConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation=implementation).eval().half()
    picture = torch.randn(1, 3, 56, 56).half()
    assert fused_attentions(harness, lambda x: model(x).last_hidden_state, picture, target=target) == 2


class DiffusionBlock(nn.Module):
    """Stable Diffusion's transformer block: attention among pixels, attention to a text, and a gated GELU."""

    def __init__(self, width=80, text=48, heads=2):
        super().__init__()
        self.heads, self.group_norm, self.norm = heads, nn.GroupNorm(8, width), nn.LayerNorm(width)
        self.enter, self.leave = nn.Conv2d(width, width, 1), nn.Conv2d(width, width, 1)
        self.among, self.across = (
            nn.ModuleList(nn.Linear(inputs, width) for inputs in (width, source, source, width))
            for source in (width, text)
        )
        self.gated, self.down = nn.Linear(width, 4 * width), nn.Linear(2 * width, width)

    def attend(self, layers, x, source):
        parts = (layer(each) for layer, each in zip(layers, (x, source, source), strict=False))
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        return layers[3](F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def forward(self, picture, text):
        x = self.enter(self.group_norm(picture)).flatten(2).mT
        x = x + self.attend(self.among, y := self.norm(x), y)
        x = x + self.attend(self.across, self.norm(x), text)
        value, gate = self.gated(self.norm(x)).chunk(2, -1)
        x = x + self.down(value * F.gelu(gate))
        return picture + self.leave(x.mT.unflatten(2, picture.shape[2:]).contiguous())


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_a_stable_diffusion_block(harness, target):
    inputs = torch.randn(2, 80, 12, 12).half(), torch.randn(2, 77, 48).half()
    assert fused_attentions(harness, DiffusionBlock().eval().half(), *inputs, target=target) == 2


def tiny_t5():
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=64, d_model=32, d_kv=16, d_ff=32, num_heads=2, num_layers=2)
    model, padding = (
        transformers.T5EncoderModel(config).bfloat16().eval(),
        torch.arange(70) < torch.tensor([[70], [41]]),
    )
    return lambda *x: model(*x).last_hidden_state, [torch.randint(64, (2, 70)), padding.long()], 2


def tiny_vae():
    vae = pytest.importorskip("diffusers.models.autoencoders.vae")
    model = vae.Decoder(4, 3, ("UpDecoderBlock2D",), (288,), layers_per_block=0)
    return nn.Module.half(model).eval(), [torch.randn(1, 4, 4, 4).half()], 1


@pytest.mark.slow
@pytest.mark.parametrize("build", [tiny_t5, tiny_vae])
def test_a_bucketed_bias_and_a_wide_head_are_fused(harness, build):
    model, inputs, attentions = build()
    compiled = harness.compile(model)
    harness.assert_same(compiled(*inputs), harness.without_default_device(model)(*inputs), 2, strides=False)
    assert sum(len(choices_of(each, AttentionChoices)) for each in schedules(compiled, *inputs)) == attentions


@pytest.mark.slow
def test_absorbed_mla_with_two_products_reads_its_latent_cache_once(harness):
    def decode(q_latent, q_rotary, latent, rotary, keep):
        scores = (q_latent @ latent.mT + q_rotary @ rotary.mT) / 24
        return scores.masked_fill(~keep, -torch.inf).softmax(-1) @ latent

    inputs = [torch.randn(2, rows, length).half() for rows in (16, 512) for length in (512, 64)]
    inputs.append(torch.arange(512) < torch.tensor([[[100]], [[33]]]))
    (schedule,) = schedules(harness.check(decode, *inputs, slack=2), *inputs)
    assert "VALUES_ARE_KEYS = true" in schedule.source() and "HAS_GAPS = true" in schedule.source()
    assert choices_of(schedule, AttentionChoices)[0].transfers[1:] == ("cp.async of 16 bytes",) * 2


@pytest.mark.slow
def test_a_block_mask_is_summarised_by_blocks(harness):
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def sees(b, h, i, j):
        return (j < 4) | (j > 400 + i)

    mask, (i, j) = (
        create_block_mask(sees, None, None, 64, 512, harness.place),
        torch.meshgrid(torch.arange(64), torch.arange(512), indexing="ij"),
    )
    q, k, v = (torch.randn(1, 2, rows, 16).half() for rows in (64, 512, 512))
    compiled = harness.compile(lambda *x: flex_attention(*x, block_mask=mask))
    harness.assert_same(compiled(q, k, v), F.scaled_dot_product_attention(q, k, v, sees(0, 0, i, j)), 2, strides=False)
    (summary,) = (each for each in schedules(compiled, q, k, v)[0].report() if "finds the keys" in str(each["notes"]))
    assert summary["read_bytes"] <= 64
