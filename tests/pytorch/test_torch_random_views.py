"""Random writes and reads through views of other types, against eager."""

import random

import pytest
import torch

TYPES = [torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2, torch.int16, torch.bfloat16, torch.float32, torch.int64]
MOVES = [
    lambda x: x[1:],
    lambda x: x[::2],
    lambda x: x[..., x.shape[-1] // 2 :],
    lambda x: x[-1] if x.ndim > 2 else x.unsqueeze(0),
    lambda x: x.transpose(0, 1) if x.ndim > 2 else x,
    lambda x: x.view(-1, x.shape[-1] // 2) if x.is_contiguous() else x,
]


def random_view(choose, memory):
    """A function of the memory, and its result. The rows keep 16 bytes or more."""
    steps = [*choose.sample(MOVES, 2), lambda x, dtype=choose.choice(TYPES): x.view(dtype)]  # noqa: B008
    choose.shuffle(steps)

    def view(x):
        for step in steps:
            x = step(x)
        return x

    return view, view(memory)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 16))])
def test_random_writes_through_views(harness, seed):
    choose, memory = random.Random(seed), torch.randint(100, (6, 4, 64), dtype=torch.uint8)  # no NaN in any type
    own = choose.choice(TYPES)
    writes, reads = ([random_view(choose, memory.view(own)) for _ in range(2)] for _ in range(2))
    rows = [torch.randint(100, (1, *part.view(torch.uint8).shape[1:]), dtype=torch.uint8) for _, part in writes]
    rows = [row.view(part.dtype).detach() for row, (_, part) in zip(rows, writes, strict=True)]
    by_index, (first, second), (early, late) = choose.random() < 0.7, *([f for f, _ in x] for x in (writes, reads))

    def step(cache, at, a, b):
        old = early(cache).view(torch.uint8) + 1
        first(cache)[at if by_index else slice(0, 1)] = a
        between = late(cache).view(torch.uint8) + 1
        second(cache)[-1:] = b
        return old, between, late(cache).view(torch.uint8) + 1

    ours, theirs, at = memory.clone(), memory.clone(), torch.tensor([0])
    got = harness.compile(step)(ours.view(own).detach(), at, *rows)
    harness.assert_same((got, ours), (step(theirs.view(own), at, *rows), theirs), strides=False)
