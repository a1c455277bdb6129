"""Attentions with PyTorch's conventions, and what plain NumPy gives for them in float64."""

import functools

import attrs
import numpy as np
from kernel_cases import choices_of, rules_of
from support import compile_schedule, skip_unless_the_gpu_can_run

import lightsched as ls
from lightsched import ops, simulator, te
from lightsched.ir import dtypes
from lightsched.rules.attention.choices import AttentionChoices
from lightsched.target.gpus import as_target

EPSILON = {"float16": 2.0**-11, "bfloat16": 2.0**-8, "float32": 2.0**-20}
UNFUSED = [rule for rule in ls.rules.DEFAULT_RULES if not isinstance(rule, ls.rules.Attention)]


def with_sms(arch, sms):
    return attrs.evolve(as_target(arch), sms=sms)


def shapes(queries, keys, head=64, value_head=None, batch=1, heads=1, kv_heads=None):
    shared = (batch, kv_heads or heads, keys)
    return {"q": (batch, heads, queries, head), "k": (*shared, head), "v": (*shared, value_head or head)}


def attention(sizes, dtype="float16", mask=None, **options):
    """`mask` is a shape and a type."""
    tensors = [te.placeholder(shape, dtype, name) for name, shape in sizes.items()]
    tensors += [te.placeholder(*mask, "mask")] if mask else []
    return te.function([*tensors, ops.attention(*tensors, **options)])


def normal(sizes, dtype="float16"):
    random = np.random.default_rng(0)
    return {name: random.normal(size=shape).astype(dtypes.to_numpy(dtype)) for name, shape in sizes.items()}


def exact(q, k, v, mask=None, is_causal=False, scale=None):
    q, k, v = (x.astype(float).repeat(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(float)
    if is_causal:
        scores = np.where(np.tri(*scores.shape[2:], dtype=bool), scores, -np.inf)
    peak = scores.max(3, keepdims=True, initial=-np.inf)
    powers = np.exp(scores - np.where(peak == -np.inf, 0, peak))
    return powers / np.maximum(powers.sum(3, keepdims=True), 1) @ v


def assert_attends(schedule, inputs, want, device, dims=None):
    """Require that Attention runs it all, and is within two roundings of `want`. Returns its choices."""
    assert set(rules_of(schedule, dims)) == {"Attention"}, schedule.explain(dims)
    (got,) = ls.compile_and_run(schedule, inputs, device=device).values()
    tolerance = 2 * EPSILON[got.dtype.name] * max(np.nanmax(abs(want), initial=0), 1)
    np.testing.assert_allclose(got.astype(float), want, rtol=0, atol=tolerance, err_msg=schedule.explain(dims))
    return attention_of(schedule, dims)


def assert_loop_attends(
    device, monkeypatch, loop, arch, module, inputs, want, sms=1, orders=(0,), dims=None, tile=None
):
    """The same with one main loop, at sizes too small to choose it, and in each of these `orders` of the warpgroups."""
    monkeypatch.setattr("lightsched.rules.attention.rule.MAIN_LOOPS", [loop])
    schedule = ls.apply_default_schedule(module, with_sms(arch, sms), rules=[ls.rules.Attention(_tile=tile), *UNFUSED])
    if device == "gpu":
        skip_unless_the_gpu_can_run(schedule)
    for order in orders if device == "sim" else orders[:1]:
        with monkeypatch.context() as patch:
            patch.setattr(simulator, "launch", functools.partial(simulator.launch, order=order))
            choices = assert_attends(schedule, inputs, want, device, dims)
    assert choices.loop == loop.name
    assert not any("(C75" in compiled.log for compiled in compile_schedule(schedule).values())
    return choices


def attention_of(schedule, dims=None):
    (choices,) = choices_of(schedule, AttentionChoices, dims)
    return choices


def paged(batch, queries, heads, kv_heads, head, page, pages):
    """Queries at the end of sequences whose keys lie in pages. Each sees the keys up to its own."""
    q = te.placeholder((batch, heads, queries, head), "float16", "q")
    pools = [te.placeholder((batch * pages, page, kv_heads, head), "float16", name) for name in "kv"]
    table, used = te.placeholder((batch, pages), "int32", "table"), te.placeholder((batch,), "int32", "used")

    def gathered(pool):
        return te.compute(
            (batch, kv_heads, pages * page, head), lambda b, h, j, d: pool[table[b, j // page], j % page, h, d]
        )

    seen = te.compute((batch, 1, queries, pages * page), lambda b, _, i, j: j + queries <= used[b] + i, "seen")
    return te.function([q, *pools, table, used, ops.attention(q, *map(gathered, pools), seen)])


def paged_inputs(lengths, queries, heads, kv_heads, head, page, pages):
    """Inputs for `paged`, with NaN in unused slots and -1 for unused pages; and the result."""
    batch, keys, used = len(lengths), page * pages, np.array(lengths, "int32")
    whole = normal(shapes(queries, keys, head, batch=batch, heads=heads, kv_heads=kv_heads))
    table = np.random.default_rng(1).permutation(batch * pages).reshape(batch, pages).astype("int32")
    inputs = {"q": whole["q"], "used": used, "table": np.where(np.arange(pages) * page < used[:, None], table, -1)}
    for name in "kv":
        slots = np.where((np.arange(keys) < used[:, None])[..., None, None], whole[name].swapaxes(1, 2), np.nan)
        inputs[name] = np.empty((batch * pages, page, kv_heads, head), "float16")
        inputs[name][table] = slots.reshape(batch, pages, page, kv_heads, head)
    seen = np.arange(keys) + queries <= used[:, None, None, None] + np.arange(queries)[:, None]
    return inputs, exact(**whole, mask=seen)
