"""The simplifier, the intervals, the prover and the inverse, each against enumeration.

LIGHTSCHED_SEEDS=20000 makes a long campaign of these.
"""

import itertools
import os
import random

import numpy as np
import pytest

from lightsched.analysis.index.addresses import flatten, unflatten
from lightsched.analysis.index.facts import NO_FACTS
from lightsched.analysis.index.invert import invert
from lightsched.analysis.index.linear import bounds
from lightsched.analysis.index.simplify import linear, simplify
from lightsched.analysis.index.vectors import lane_axis, vector_access
from lightsched.ir.expr import TRUE, Buffer, at_most, axis, binary, const, dim, less, select
from lightsched.ir.traverse import postorder

SEEDS = range(int(os.environ.get("LIGHTSCHED_SEEDS", "400")))
OPERATORS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "floordiv": np.floor_divide,
    "floormod": np.mod,
    "truncdiv": lambda a, b: np.trunc(a / b).astype(np.int64),
    "truncmod": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.logical_and,
    "not": np.logical_not,
    "select": np.where,
}
N = dim("n")


def evaluate(root, points):
    values = dict(points)
    for expr in postorder([root]):
        if expr not in values:
            values[expr] = expr.value if expr.op == "const" else OPERATORS[expr.op](*(values[a] for a in expr.args))
    return np.broadcast_to(values[root], next(iter(points.values())).shape)


def every_point(axes, sizes=(1, 2, 5)):
    rows = []
    for n in sizes:
        extents = [int(evaluate(a.extent, {N: np.array([n])})[0]) for a in axes]
        rows += [(n, *point) for point in itertools.product(*map(range, extents))]
    return dict(zip([N, *axes], np.array(rows).T, strict=True))


def random_axes(rng):
    return [axis(name, rng.choice([1, 2, 3, 4, 6, 8, 12, N, N * 4, N + 1])) for name in "ijk"]


def random_index(rng, axes, depth):
    if depth == 0:
        return rng.choice([*axes, *axes, N, const(rng.randint(-9, 9))])
    a, b = random_index(rng, axes, depth - 1), random_index(rng, axes, rng.randrange(depth))
    number = rng.choice([2, 3, 4, 6, 8, 12, 16, 24])
    divisor = rng.choice([const(number)] * 5 + [N, N + 1, N * 2, const(-number)])
    return rng.choice(
        [
            a + b,
            a - b,
            a * number + b,
            a * N + b,
            a // divisor,
            a % divisor,
            a // divisor * divisor + a % divisor,
            (a // number + b) % 3 * number + a % number,
            binary(rng.choice(["min", "max"]), a, b),
            binary(rng.choice(["truncdiv", "truncmod"]), a, divisor),
            select(binary(rng.choice(["lt", "le", "eq", "ne"]), a, b), a, b + 1),
        ]
    )


def test_simplifying_keeps_the_value_within_its_bounds():
    for seed in SEEDS:
        rng = random.Random(seed)
        axes = random_axes(rng)
        index, points = random_index(rng, axes, rng.randint(1, 4)), every_point(axes)
        values, simple = evaluate(index, points), simplify(index)
        assert (evaluate(simple, points) == values).all(), (seed, index, simple)
        for low, high in (bounds(index), bounds(simple)):
            assert low <= values.min() and values.max() <= high, (seed, index)
        assert not (values % (linear(index).alignment or 2**62)).any(), (seed, index)


def test_what_is_proven_is_true():
    proofs = 0
    for seed in SEEDS:
        rng = random.Random(seed)
        axes = random_axes(rng)
        a, b, c = (random_index(rng, axes, rng.randint(0, 2)) for _ in range(3))
        known, points = rng.choice([TRUE, less(a, c), at_most(c, b), less(a, b - 2)]), every_point(axes)
        holds = rng.random() < 0.7
        for goal in (less(a, b), at_most(0, a), at_most(b, a), less(a, axes[0].extent)):
            assert (evaluate(simplify(goal), points) == evaluate(goal, points)).all(), (seed, goal)
            if NO_FACTS.assuming(known, holds).proves(goal):
                proofs += 1
                assert evaluate(goal, points)[evaluate(known, points) == holds].all(), (seed, known, goal)
    assert proofs > len(SEEDS) / 2


def test_a_proven_vector_is_aligned_and_holds_every_lane():
    found = 0
    for seed in SEEDS:
        rng = random.Random(seed)
        item, lane = axis("item", 12), lane_axis(rng.choice([2, 4, 8]))
        flat = item * lane.extent + lane
        offset = simplify(random_index(rng, [flat, flat, item * 8], rng.randint(0, 2)))
        if access := vector_access(Buffer("x", (const(4096),), "float16"), offset, TRUE, lane):
            found += 1
            points = every_point([item, lane])
            start, position = evaluate(access.start, points), evaluate(access.position, points)
            assert (start + position == evaluate(offset, points)).all(), (seed, offset)
            assert not (start % min(access.count, 8)).any() and lane not in access.start.symbols, (seed, offset)
            assert position.min() >= 0 and position.max() < access.count, (seed, offset)
    assert found > len(SEEDS) / 20


def test_an_inverse_finds_exactly_the_points_that_read_an_element():
    inverted = 0
    for seed in SEEDS:
        rng = random.Random(seed)
        axes = [axis(name, rng.choice([1, 2, 3, 4, 6])) for name in "ij"]
        i, j = axes
        weights = [rng.choice([-6, -1, 0, 1, 1, 2, 3, 4, 6, 12]) for _ in range(3)]
        address = rng.choice(
            [i * weights[0] + j * weights[1], i // 2 * weights[0] + j * weights[1] + i % 2 * weights[2]]
        )
        address = simplify(address - bounds(address)[0] + rng.randrange(3))
        element = [axis("row", bounds(address)[1] // 5 + 1), axis("column", 5)]
        shape = [e.extent for e in element]
        inverse = invert(axes, list(unflatten(address, element).values())[::-1], shape, element)
        if inverse is None:
            continue
        inverted += 1
        points, elements = every_point(axes, [1]), every_point([*element, *inverse.free], [1])
        expected = zip(evaluate(address, points), points[i], points[j], strict=True)
        found = [evaluate(e, elements) for e in (flatten(element, shape), inverse.point[i], inverse.point[j])]
        kept = evaluate(inverse.guard, elements)
        assert sorted(zip(*(values[kept] for values in found), strict=True)) == sorted(expected), (seed, address)
    assert inverted > len(SEEDS) / 2


@pytest.mark.parametrize("shape", [(2, 320, 64, 64), (N, 7, 3), (5, N, 8), (N, N + 1, 4)])
def test_flattening_undoes_unflattening(shape):
    axes = [axis(f"a{i}", extent) for i, extent in enumerate(shape)]
    extents = [a.extent for a in axes]
    flat = axis("flat", flatten([e - 1 for e in extents], extents) + 1)
    point = unflatten(flat, axes)
    assert flatten([point[a] for a in axes], extents) is flat


def test_a_pad_guard_does_not_depend_on_the_lane():
    item, lane = axis("item", 100), lane_axis(8)
    assert simplify(less(item * 8 + lane, 64)) is less(item, 8)
    assert lane in simplify(less(item * 8 + lane, 63)).symbols


def test_symbolic_sizes_are_proven_in_range():
    rows = axis("rows", N * 3)
    assert NO_FACTS.proves(less(rows // 3, N))
    assert NO_FACTS.proves(less(rows // N, 3))
    assert not NO_FACTS.proves(less(rows // 2, N))
    assert NO_FACTS.proves(less(rows % N, N))
    step = axis("step", N + 1)
    assert not NO_FACTS.proves(less(step % N, N))  # n may be 0
    assert NO_FACTS.assuming(at_most(0, step - N), holds=False).proves(less(step, N))
