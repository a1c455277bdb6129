"""However packed codes are spelled, the plan and the instructions are the same, and the values right."""

import pytest
from generators import random_spellings
from kernel_cases import assert_exact, gemm_of, labels_of
from support import machine_code

import lightsched as ls
from bench.static.sass import read_listing
from lightsched import ops, te


def seeds(quick, total):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, total))]


@pytest.mark.parametrize("seed", seeds(5, 100))
def test_equal_spellings_have_one_plan_and_the_right_values(seed, device):
    random_spellings.check(seed, device)


@pytest.mark.parametrize("seed", seeds(1, 12))
def test_equal_spellings_take_as_many_instructions_at_one_row(seed):
    def instructions(module):
        listings = machine_code(ls.apply_default_schedule(module, "a100")).values()
        return sum(len(kernel.code.opcodes) for listing in listings for kernel in read_listing(listing).values())

    counts = [instructions(module) for module in random_spellings.spellings(seed, rows=1, count=3)[0]]
    assert max(counts) <= 1.05 * min(counts), counts


@pytest.mark.parametrize("rows", [1, 16])
def test_halves_that_are_scaled_before_they_are_interleaved(rows, device):
    x, w = te.placeholder((rows, 256), "float16", "x"), te.placeholder((64, 128), "uint8", "w")
    scale = te.placeholder((64, 4), "float16", "scale")

    def weight(n, k):
        high, low = (
            (half.astype("float16") - 8) * scale[n, k // 64] for half in (w[n, k // 2] >> 4, w[n, k // 2] & 15)
        )
        return te.select(k % 2 == 0, high, low)

    product = ops.dense(x, te.compute((64, 256), weight), out_dtype="float32")
    schedule = assert_exact(te.function([x, w, scale, product]), device)
    assert "repack" not in labels_of(schedule)
    assert "packed" in gemm_of(schedule).loop if rows > 1 else " = unpack<f16, 4," in schedule.source()


@pytest.mark.parametrize(
    "near_miss",
    [
        lambda word, shift: (word >> shift) & 14,
        lambda word, shift: (word >> shift // 8 * 8) & 15,
        lambda word, shift: ((word >> shift) + 1) & 15,
        lambda word, shift: (word >> shift) % 15,
        lambda word, shift: (((word >> shift) & 15) - 8).astype("uint8"),
        lambda word, shift: ((word >> shift) & 15) ^ (shift // 4),
    ],
)
@pytest.mark.parametrize("rows", [1, pytest.param(16, marks=pytest.mark.slow)])
def test_what_only_looks_like_a_code_keeps_its_value(near_miss, rows, device):
    x, w = te.placeholder((rows, 128), "float16", "x"), te.placeholder((32, 16), "uint32", "w")
    weights = te.compute(
        (32, 128), lambda n, k: near_miss(w[n, k // 8], (k % 8 * 4).astype("uint32")).astype("float16")
    )
    assert_exact(te.function([x, w, ops.dense(x, weights, out_dtype="float32")]), device)
