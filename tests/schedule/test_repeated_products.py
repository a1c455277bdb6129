import random

import pytest
from kernel_cases import assert_exact, free_launches
from support import seeded

import lightsched as ls
from lightsched import ops, te


def by_heads(x, repeats, interleaved):
    groups = x.shape[1]
    source = (lambda h: h // repeats) if interleaved else (lambda h: h % groups)
    heads = te.compute((x.shape[0], groups * repeats, *x.shape[2:]), lambda b, h, i, k: x[b, source(h), i, k])
    return ops.reshape(heads, (-1, *x.shape[2:]))


def scores(batch, groups, repeats, rows, depth, interleaved=(True, True), dtype="float32"):
    b, c = (te.placeholder((batch, groups, rows, depth), dtype, name) for name in "bc")
    product = ops.matmul(*map(by_heads, (b, c), [repeats] * 2, interleaved), transpose_b=True)
    return b, c, product


def operations(schedule):
    return sum(launch["operations"] or 0 for launch in schedule.report())


@pytest.mark.parametrize("seed", seeded(3, 24))
def test_random_repeats(seed, device):
    draw = random.Random(seed)
    batch, groups, repeats, rows, depth = map(draw.choice, [(1, 2), (1, 2, 3), (2, 4), (9, 16), (8, 24)])
    interleaved = [draw.random() < 0.7] * 2 if seed % 4 < 3 else [True, False]
    b, c, product = scores(batch, groups, repeats, rows, depth, interleaved)
    scale = te.placeholder(product.shape, name="scale")
    schedule = assert_exact(te.function([b, c, scale, product * scale]), device, free_launches())
    if interleaved[0] == interleaved[1]:
        assert operations(schedule) == 2 * batch * groups * rows * rows * depth


def test_the_heads_of_a_group_share_their_product():
    schedule = ls.apply_default_schedule(te.function(scores(8, 8, 16, 256, 128)), "h100")
    assert operations(schedule) == 2 * 64 * 256 * 256 * 128


def test_what_may_be_an_attention_stays_whole():
    b, c, product = scores(8, 8, 16, 256, 128, dtype="float16")
    v = te.placeholder((1024, 256, 128), "float16", "v")
    schedule = ls.apply_default_schedule(te.function([b, c, v, ops.softmax(product) @ v]), "h100")
    assert not any(stage.endswith("_repeated") for launch in schedule.report() for stage in launch["stages"])
