"""What a tensor map would fetch, box by box, against the access itself."""

import itertools

import numpy as np
import pytest

from lightsched.analysis.index.addresses import at, lower, unflatten, volume
from lightsched.analysis.index.simplify import simplify
from lightsched.analysis.tma.boxes import find_boxes
from lightsched.ir.expr import TRUE, Buffer, axis, const, dim, load

BOX = 8


def draw_access(random):
    """A load whose indices are random sums of a batch axis, two axes for the lines and two within them."""
    batch, *sides = [axis(name, int(random.choice([2, 3, 8, 8, 16]))) for name in "bijkl"]
    dimensions = [[batch], [sides[0]], [sides[1]], [sides[2]]]
    random.shuffle(dimensions)
    if random.random() < 0.4:
        dimensions[0] += dimensions.pop()
    indices, shape = [], []
    for axes in [*dimensions, [sides[3]]]:
        shift = int(random.choice([0, 0, 0, 0, 0, 0, 0, 1, -1, 8]))
        indices.append(sum(axes[1:], axes[0]) // int(random.choice([1] * 12 + [2])) + shift)
        shape.append(const(max(axes[0].extent.value + int(random.choice([0, 0, 0, 0, 8, 8, -1])), 1)))
    return lower(load(Buffer("x", tuple(shape), "float16"), indices)), batch, sides[:2], sides[2:]


def test_boxes_hold_the_elements_that_the_access_names():
    random, described = np.random.default_rng(0), 0
    for _ in range(400):
        access, batch, lines, within = draw_access(random)
        boxes = find_boxes(access.value, *access.args, within, lines) if access.op == "fetch" else None
        if boxes is None or not boxes.within.allows(BOX) or not boxes.lines.allows(BOX):
            continue
        described += 1
        sizes, strides = [size.value for size in boxes.sizes], [1, *(stride.value for stride in boxes.strides)]
        assert boxes.start + np.dot(np.subtract(sizes, 1), strides) < boxes.buffer.size.value
        for _ in range(25):
            b, x, y = (int(random.integers(volume(axes).value)) for axes in ([batch], within, lines))
            coordinates = boxes.coordinates(const(x - x % BOX), const(y - y % BOX), {batch: const(b)})
            place = [c.value + step for c, step in zip(coordinates, (x % BOX, y % BOX, 0), strict=False)]
            is_inside = all(0 <= p < size for p, size in zip(place, sizes, strict=True))
            point = {batch: const(b)} | unflatten(const(x), within) | unflatten(const(y), lines)
            offset, guard = (at(arg, point) for arg in access.args)
            assert is_inside == (guard is TRUE), access
            assert not is_inside or boxes.start + np.dot(place, strides) == offset.value, access
    assert described >= 40


@pytest.mark.parametrize(("pitch", "start"), list(itertools.product([64, 68], [0, 4, 8])))
def test_addresses_and_strides_must_be_multiples_of_16_bytes(pitch, start):
    i, k = axis("i", 10), axis("k", 48)
    access = lower(load(Buffer("x", (const(10), const(pitch)), "float16"), [i, k + start]))
    assert (find_boxes(access.value, *access.args, [k], [i]) is not None) == (pitch == 64 and start != 4)


def test_a_symbolic_batch_stride_is_the_stride_of_the_planes():
    b, i, k = axis("b", 3), axis("i", dim("m")), axis("k", 64)
    access = lower(load(Buffer("x", (const(3), dim("m"), const(64)), "float16"), [b, i, k]))
    boxes = find_boxes(access.value, *access.args, [k], [i])
    assert boxes.plane is b and boxes.strides == (const(64), simplify(dim("m") * 64))


def test_a_buffer_that_may_be_empty_is_not_asked_for_its_padding():
    b, i, k = axis("b", 3), axis("i", 8), axis("k", 64)
    access = lower(load(Buffer("x", (dim("n"), const(8), const(64)), "float16"), [b, i, k]))
    assert find_boxes(access.value, *access.args, [k], [i]) is None
