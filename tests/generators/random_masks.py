"""Random masks that come as data, on keys enough to be summarised, against plain NumPy in float64.

`cd tests && python -m generators.random_masks 0 200` runs a long campaign.
"""

import numpy as np
from attention_cases import EPSILON, exact, normal, shapes, with_sms
from kernel_cases import campaign, rules_of

import lightsched as ls
from lightsched import ops, te
from lightsched.ir import dtypes

KINDS = ["bool", "added", "lowest", "padding", "documents", "blocks"]


def pattern(random, batch, queries, keys):
    """Which keys each query sees: a band, perhaps with some first keys, and with rows, blocks or keys knocked out."""
    i, j = np.arange(queries)[:, None] + random.integers(-20, keys, (batch, 1, 1, 1)), np.arange(keys)
    seen = (j <= i + random.choice([0, keys])) & (i - j < random.choice([40, 300, keys])) | (j < random.choice([0, 4]))
    for shape, repeats in ((queries, 1), 1), ((1, keys), 1), ((1, -(-keys // 128)), 128):
        if random.random() < 0.3:
            seen = seen & (random.random(shape) < 0.7).repeat(repeats, 1)[:, :keys]
    return seen


def draw_mask(random, kind, sizes, symbols, dtype):
    """The arrays by name; the mask as a function of their tensors; and as an array."""
    batch, queries, keys = sizes
    seen, shape = pattern(random, *sizes), (symbols[0], 1, *symbols[1:])
    if kind == "bool":
        return {"mask": (seen, shape)}, lambda mask: mask, seen
    if kind in ("added", "lowest"):
        added = np.where(seen, 0, -np.inf if kind == "added" else -65504 if dtype == "float16" else -1e30)
        for value in -np.inf, -1.5, 2:
            added = np.where(random.random(seen.shape) < random.choice([0, 0, 0.002]), value, added)
        added = added.astype(dtypes.to_numpy(dtype))
        return {"mask": (added, shape)}, lambda mask: mask, added
    i, j = np.ogrid[:queries, :keys]
    if kind == "padding":
        keep, shift = seen[:, 0, 0].astype("int64"), int(random.integers(keys))

        def padded(keep):
            low = te.const(-1e30, "float32")
            return te.compute(shape, lambda b, _, i, j: te.select((keep[b, j] != 0) & (j <= i + shift), 0, low))

        return {"keep": (keep, shape[::3])}, padded, np.where(seen[:, :, :1] & (j <= i + shift), 0, -1e30)
    if kind == "documents":
        of_keys = np.cumsum(random.random((batch, keys)) < 0.01, 1).astype("int32") % random.choice([3, 100])
        asked = np.sort(random.integers(0, 5, (batch, queries)).astype("int32"))
        arrays = {"asked": (asked, (shape[0], shape[2])), "of_keys": (of_keys, shape[::3])}
        same = asked[:, None, :, None] == of_keys[:, None, None]
        return arrays, lambda x, y: te.compute(shape, lambda b, _, i, j: x[b, i] == y[b, j]), same
    tall, wide = (int(random.choice([16, 48, 128, 200])) for _ in range(2))
    listed = random.random((batch, -(-queries // tall), -(-keys // wide))) < 0.4

    def blocks(listed):
        return te.compute(shape, lambda b, _, i, j: listed[b, i // tall, j // wide] & ((i + j) % 5 != 0))

    seen = listed[:, None, i // tall, j // wide] & ((i + j) % 5 != 0)
    return {"listed": (listed, (shape[0], *listed.shape[1:]))}, blocks, seen


def check(seed, device):
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    sizes, dtype = (pick(1, 2), pick(1, 20, 70, 140), pick(512, 640, 777)), pick("float16", "bfloat16", "float32")
    head, value_head = pick(*[(16, 16), (64, 64), (64, 32)] * 3, (264, 256), (40, 300))
    symbols = tuple(te.var(name) if random.random() < 0.2 else size for name, size in zip("bij", sizes, strict=True))
    dims = {name: size for name, size, symbol in zip("bij", sizes, symbols, strict=True) if symbol is not size}
    heads = {"heads": 2, "kv_heads": pick(1, 2)}
    inputs = normal(shapes(*sizes[1:], head, value_head, sizes[0], **heads), dtype)
    declared = shapes(*symbols[1:], head, value_head, symbols[0], **heads)
    operands = [te.placeholder(shape, dtype, name) for name, shape in declared.items()]
    arrays, make_mask, mask = draw_mask(random, KINDS[seed % len(KINDS)], sizes, symbols, dtype)
    tensors = [te.placeholder(shape, array.dtype.name, name) for name, (array, shape) in arrays.items()]
    is_causal = pick(False, False, False, True)

    module = te.function([*operands, *tensors, ops.attention(*operands, make_mask(*tensors), is_causal)])
    schedule = ls.apply_default_schedule(module, with_sms(pick("sm_80", "sm_90a", "sm_90a"), pick(1, 1, 16)))
    story = f"seed {seed}\n{schedule.explain(dims)}"
    assert set(rules_of(schedule, dims)) == {"Attention"} and "finds the keys that each row sees" in story, story
    given = inputs | {name: array for name, (array, _) in arrays.items()} | dims
    (got,) = ls.compile_and_run(schedule, given, device=device).values()
    want = exact(**inputs, mask=mask, is_causal=is_causal)
    # In float32, -65,504 leaves a score eight bits behind the point.
    tolerance = 8 * EPSILON[dtype] + 2.0**-8 * (mask.dtype == "float16")
    np.testing.assert_allclose(got.astype(float), want, rtol=0, atol=tolerance, err_msg=story)


if __name__ == "__main__":
    campaign(check)
