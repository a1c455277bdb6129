"""Attention that departs from the textbook is still one kernel, and gives what eager gives."""

import math

import pytest
import torch
import torch.nn.functional as F
from kernel_cases import choices_of, rules_of
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, create_block_mask, flex_attention

import lightsched as ls
from lightsched.pytorch import schedules
from lightsched.rules.attention.choices import AttentionChoices

HEADS, QUERIES, KEYS, DEPTH = 2, 20, 70, 16


def future(q, k):
    """The first rows see no key."""
    return torch.arange(k.shape[-2], device=q.device) > 3 * torch.arange(q.shape[-2], device=q.device)[:, None] - 4


def scores(q, k, dtype=torch.float32):
    return (q @ k.mT / 4).masked_fill(future(q, k), -torch.inf).to(dtype)


def sink_as_column(q, k, v, sinks):
    both = torch.cat([scores(q, k, q.dtype), sinks.half().expand(*q.shape[:3], 1)], -1)
    return (both - both.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def sink_as_first_column(q, k, v, sinks):
    return torch.cat([sinks.expand(*q.shape[:3], 1), scores(q, k)], -1).softmax(-1)[..., 1:].half() @ v


def sink_in_denominator(q, k, v, sinks):
    peak = torch.maximum((s := scores(q, k)).amax(-1, keepdim=True), sinks)
    powers = (s - peak).exp()
    return (powers / (powers.sum(-1, keepdim=True) + (sinks - peak).exp())).half() @ v


def sink_by_rescaling(q, k, v, sinks):
    s = scores(q, k)
    return (s.softmax(-1).half() @ v * (s.logsumexp(-1, keepdim=True) - sinks).sigmoid()).half()


def with_logsumexp(q, k, v, _):
    s = scores(q, k)
    return (s.softmax(-1).half() @ v).transpose(1, 2).flatten(2), s.logsumexp(-1).transpose(1, 2).contiguous()


def minus_logsumexp(q, k, v, _):
    s = scores(q, k)
    return (s - (whole := s.logsumexp(-1, keepdim=True))).exp().half() @ v, whole


def unnormalised(q, k, v, _):
    peak = (s := scores(q, k)).amax(-1)
    powers = (s - peak[..., None]).exp()
    return powers.half() @ v, peak, powers.sum(-1)


def divided_after(q, k, v, _):
    powers = ((s := scores(q, k, q.dtype)) - s.amax(-1, keepdim=True)).exp()
    return powers @ v / powers.sum(-1, keepdim=True)


def in_base_two(q, k, v, _):
    s = (q @ k.mT).float()
    powers = torch.exp2((s - s.amax(-1, keepdim=True)) * (math.log2(math.e) / 4))
    return (powers * powers.sum(-1, keepdim=True).reciprocal()).half() @ v


def masked_powers(q, k, v, _):
    powers = ((s := (q @ k.mT).float() / 4) - s.amax(-1, keepdim=True)).exp() * ~future(q, k)
    return (powers / powers.sum(-1, keepdim=True)).half() @ v


def masked_unshifted_powers(q, k, v, _):
    powers = ((q @ k.mT).float() / 4).exp() * ~future(q, k)
    return (powers / (powers.sum(-1, keepdim=True) + 0.5)).half() @ v


def masked_twice(q, k, v, _):
    powers = ((s := scores(q, k)) - s.amax(-1, keepdim=True)).exp() * ~future(q, k)
    return (powers / (powers.sum(-1, keepdim=True) + 0.5)).half() @ v


def by_normalize(q, k, v, _):
    return F.normalize(3 ** ((s := scores(q, k)) - s.amax(-1, keepdim=True)), p=1, dim=-1).half() @ v


def two_products(q, k, v, _):
    shared = v[:, :1, :, :8]
    return ((q @ k.mT + q[..., 8:] @ shared.mT) / 5).softmax(-1) @ v


def by_cpu_operator(q, k, v, _):
    mask = torch.zeros((), dtype=q.dtype, device=q.device).masked_fill(future(q, k), -torch.inf)
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask)


FORMS = {
    **{each.__name__: each for each in (sink_as_column, sink_as_first_column, sink_in_denominator, sink_by_rescaling)},
    **{each.__name__: each for each in (with_logsumexp, minus_logsumexp, unnormalised, divided_after, in_base_two)},
    **{each.__name__: each for each in (masked_powers, masked_unshifted_powers, masked_twice, by_normalize)},
    "two_products": two_products,
    "by_cpu_operator": by_cpu_operator,
    "log_softmax": lambda q, k, v, _: scores(q, k).log_softmax(-1).exp().half() @ v,
    "zeroed": lambda q, k, v, _: scores(q, k).softmax(-1).masked_fill(future(q, k), 0).half() @ v,
    "zeroed_by_score": lambda q, k, v, _: (s := scores(q, k)).softmax(-1).masked_fill(s == -torch.inf, 0).half() @ v,
    "zeroed_otherwise": lambda q, k, v, _: scores(q, k).softmax(-1).tril(-1).half() @ v,
    "masked_only_after": lambda q, k, v, _: (q @ k.mT).softmax(-1).masked_fill(future(q, k), 0) @ v,
    "times_a_mask": lambda q, k, v, _: ((q @ k.mT).softmax(-1) * ~future(q, k)) @ v,
    "scaled_by_head": lambda q, k, v, heads: (scores(q, k).softmax(-1) * heads).half() @ v,
    "nan_to_num": lambda q, k, v, _: scores(q, k, q.dtype).softmax(-1).nan_to_num() @ v,
}


def operands(queries=QUERIES, keys=KEYS):
    return *(torch.randn(2, HEADS, length, DEPTH).half() for length in (queries, keys, keys)), torch.randn(HEADS, 1, 1)


def assert_one_kernel(harness, function, *inputs, **options):
    compiled = harness.check(function, *inputs, compiled=harness.compile(function, **options), slack=2)
    (schedule,) = schedules(compiled, *inputs)
    assert set(rules_of(schedule)) == {"Attention"}, schedule.explain()
    return schedule


@pytest.mark.parametrize(
    "form", [pytest.param(name, marks=[pytest.mark.slow] * (name != "sink_as_column")) for name in FORMS]
)
def test_each_form_is_one_kernel(harness, form):
    if form == "by_cpu_operator" and harness.place != "cpu":
        pytest.skip("the operator takes CPU tensors")
    assert_one_kernel(harness, FORMS[form], *operands())


@pytest.mark.slow
@pytest.mark.parametrize("form", ["sink_as_column", "with_logsumexp"])
def test_the_lengths_may_be_symbolic(harness, form):
    inputs = operands()
    for each in inputs[:3]:
        torch._dynamo.mark_dynamic(each, 2)
    assert_one_kernel(harness, FORMS[form], *inputs, dynamic=None)


@pytest.mark.slow
def test_a_logsumexp_that_others_reduce_is_stored_for_them(harness):
    def attend(q, k, v, _):
        whole = (s := (q @ k.mT).float()).logsumexp(-1, keepdim=True)
        return (s.softmax(-1).half() @ v * whole.flip(2)).half(), whole.square().mean()

    (schedule,) = schedules(harness.check(attend, *operands(), slack=2), *operands())
    assert len(choices_of(schedule, AttentionChoices)) == 1


@pytest.mark.slow
def test_two_attentions_merge_by_their_logsumexps_in_the_second(harness):
    def cascade(q, k, v, _):
        parts = [((q @ k[:, :, keys].mT).float(), v[:, :, keys]) for keys in (slice(32), slice(32, None))]
        (a, of_a), (b, of_b) = ((s.softmax(-1).half() @ v, s.logsumexp(-1, keepdim=True)) for s, v in parts)
        whole = torch.logaddexp(of_a, of_b)
        return (a * (of_a - whole).exp() + b * (of_b - whole).exp()).half(), whole

    assert len(assert_one_kernel(harness, cascade, *operands()).report()) == 2


@pytest.mark.slow
def test_a_mask_on_the_weights_keeps_or_drops_a_row_of_nans(harness):
    def attend(q, k, v, hidden):
        return scores(q, k).softmax(-1).masked_fill(hidden, 0).half() @ v

    (q, k, v, _), hidden = operands(), torch.rand(QUERIES, KEYS) < 0.5
    q[:, :, 5:7], hidden[0], hidden[5] = torch.nan, True, True
    assert attend(q, k, v, hidden).isnan().any(-1)[0, 0].nonzero().flatten().tolist() == [1, 6]
    assert_one_kernel(harness, attend, q, k, v, hidden)


@pytest.mark.slow
def test_a_group_norm_of_one_image_of_tokens_can_be_inspected(harness):
    def normalise(tokens, image):
        return F.group_norm(tokens.sin().mT.reshape(image.shape) + image, 2)

    assert len(schedules(harness.compile(normalise), torch.randn(1, 16, 8), torch.randn(1, 8, 4, 4))) == 1


def flex_operands(queries=150, keys=200):
    """Grouped heads, which lie within each token."""
    sizes = (queries, 4), (keys, 2), (keys, 2)
    return [torch.randn(2, length, heads, DEPTH).half().transpose(1, 2) for length, heads in sizes]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_takes_a_score_mod_and_gives_its_logsumexp(harness):
    slopes = torch.rand(4) / 8

    def alibi(score, batch, head, query, key):
        return torch.where(key < query, score + slopes[head] * (key - query), -torch.inf)

    def attend(q, k, v):
        return flex_attention(q, k, v, alibi, enable_gqa=True, return_aux=AuxRequest(lse=True))

    assert_one_kernel(harness, attend, *flex_operands())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_score_mod_may_have_numbers_and_chained_indices(harness):
    def attend(q, k, v, mask):
        def cap(score, batch, head, query, key):
            return 2 * torch.tanh(score / 1.5) + mask[batch][0][query][key]

        return flex_attention(q, k, v, cap, enable_gqa=True)

    assert_one_kernel(harness, attend, *flex_operands(20, 70), torch.randn(2, 1, 20, 70).half())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_a_score_mod_may_have_symbolic_numbers(harness):
    def attend(q, k, v, cap):
        def modify(score, batch, head, query, key):
            is_seen = key <= query + (k.shape[2] - q.shape[2])
            return torch.where(is_seen, cap * torch.tanh(score / cap) + k.shape[2] * score / 20, -torch.inf)

        return flex_attention(q, k, v, modify, enable_gqa=True)

    compiled = harness.compile(attend, dynamic=True)
    for queries, keys, cap in (9, 14, 1.5), (11, 18, 2.5):
        harness.check(attend, *flex_operands(queries, keys), cap, compiled=compiled, slack=2)
    (schedule,) = schedules(compiled, *flex_operands(9, 14), 1.5)
    assert "by Attention" in schedule.explain() and "by Matmul" not in schedule.explain()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_takes_a_block_mask(harness):
    documents = torch.randint(0, 3, (2, 200)).sort().values

    def is_seen(batch, head, query, key):
        return (key <= query) & (documents[batch, query] == documents[batch, key])

    def attend(q, k, v, mask):
        return flex_attention(q, k, v, block_mask=mask, scale=0.2, enable_gqa=True)

    inputs = *flex_operands(), create_block_mask(is_seen, 2, None, 150, 200, harness.place, BLOCK_SIZE=64)
    (schedule,) = schedules(harness.check(attend, *inputs, slack=2), *inputs)
    assert choices_of(schedule, AttentionChoices)[0].skips_keys and schedule.workspace_bytes() < 150 * 200


@pytest.mark.slow
def test_flex_attention_sees_only_the_blocks_that_are_listed(harness):
    counts, columns = torch.tensor([[[1, 0, 2]]]).int(), torch.tensor([[[[2, 0, 1], [0, 1, 2], [1, 0, 2]]]]).int()
    mask, (q, k, v) = BlockMask.from_kv_blocks(counts, columns, BLOCK_SIZE=32), flex_operands(96, 96)
    seen = torch.tensor([[0, 0, 1], [0, 0, 0], [1, 1, 0]]).bool().repeat_interleave(32, 0).repeat_interleave(32, 1)
    got = harness.compile(lambda *x: flex_attention(*x, block_mask=mask, enable_gqa=True))(q, k, v)
    harness.assert_same(got, F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True), 2, strides=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_exported(harness):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = torch.nn.Parameter(torch.randn(4, 100))
            self.mask = create_block_mask(lambda b, h, i, j: j < i, None, None, 40, 70, harness.place, BLOCK_SIZE=32)

        def forward(self, q, k, v):
            options = {"block_mask": self.mask, "enable_gqa": True, "return_aux": AuxRequest(lse=True)}
            result, aux = flex_attention(q, k, v, lambda s, b, h, i, j: s / 2 + self.bias[h, j - i], **options)
            return result, aux.lse

    layer, inputs = Layer(), [each.contiguous() for each in flex_operands(40, 70)]
    exported = harness.without_default_device(torch.export.export)(layer, tuple(inputs))
    schedule = ls.apply_default_schedule(exported, "sm_80")
    assert len(choices_of(schedule, AttentionChoices)) == 1
    got = ls.build(schedule, device=harness.device)(*inputs)
    harness.assert_same(tuple(map(torch.from_dlpack, got)), layer(*inputs), 2, strides=False)
    assert "higher_order.flex_attention" in exported.graph_module.code


def tiny_gpt_oss(transformers):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "head_dim": 16, "vocab_size": 64, "sliding_window": 8}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 2}
    config = transformers.GptOssConfig(**sizes, **counts, num_experts_per_tok=2, use_cache=False)
    model = transformers.GptOssModel._from_config(
        config, attn_implementation="eager", experts_implementation="batched_mm"
    )
    for layer in model.layers:
        layer.self_attn.sinks.normal_()
    return model, torch.randint(64, (1, 20))


def tiny_sam(transformers):
    sizes = {"hidden_size": 32, "output_channels": 16, "image_size": 48, "patch_size": 8, "mlp_dim": 32}
    layers = {"num_hidden_layers": 2, "num_attention_heads": 2, "window_size": 4, "global_attn_indexes": [1]}
    model = transformers.SamVisionModel(transformers.SamVisionConfig(**sizes, **layers, initializer_range=0.1))
    for name, parameter in model.named_parameters():
        if "rel_pos" in name:
            parameter.normal_(std=0.3)
    return model, torch.randn(1, 3, 48, 48).half()


@pytest.mark.slow
@pytest.mark.parametrize("build", [tiny_gpt_oss, tiny_sam])
def test_all_the_attention_of_a_model_is_fused(harness, build):
    model, given = build(pytest.importorskip("transformers"))
    model = model.half().eval()
    compiled = harness.check(lambda x: model(x).last_hidden_state, given, slack=3)
    assert sum(len(choices_of(each, AttentionChoices)) for each in schedules(compiled, given)) == 2


@pytest.mark.slow
def test_a_ring_step_may_update_its_result_and_logsumexp_in_place(harness):
    """All of a row's columns read the old logsumexp, and only the first stores the new one."""

    def step(q, k, v, out, whole):
        own = (s := (q @ k.mT).float() / 4).logsumexp(-1, keepdim=True)
        out.lerp_(s.softmax(-1).half() @ v, (own - whole).sigmoid().half())
        whole.copy_(torch.logaddexp(whole, own))

    q, k, _, _ = operands()
    v, state = torch.randn(2, HEADS, KEYS, 128).half(), [torch.randn(*q.shape[:3], 128).half(), q[..., :1].float() + 5]
    expected = [each.clone() for each in state]
    harness.compile(step)(q, k, v, *state)
    step(q, k, v, *expected)
    harness.assert_same([each.half() for each in state], [each.half() for each in expected], slack=2)
