"""Operands that are gathered along the sum or staged as bytes, and sums whose length is symbolic."""

import numpy as np
import pytest
from kernel_cases import assert_exact, gemm_of, labels_of, units_of
from support import compile_schedule

import lightsched as ls
from lightsched import te


def product_with(parameters, weight, depth, dtype="float16"):
    a, k = te.placeholder((5, depth), dtype, "a"), te.reduce_axis(depth)
    out = te.compute((5, 40), lambda i, j: te.sum(a[i, k].astype("float32") * weight(k, j), k))
    return te.function([a, *parameters, out])


@pytest.mark.parametrize(("target", "entries"), [("sm_80", 16), ("sm_75", 300)])
def test_weights_that_are_codes_for_a_table(target, entries, device):
    codes, table = te.placeholder((40, 32), "uint8", "codes"), te.placeholder((entries,), "float16", "table")
    module = product_with([codes, table], lambda k, j: table[(codes[j, k // 2] >> k % 2 * 4) & 15], 64)
    assert labels_of(assert_exact(module, device, target)) == ["matmul"]


def test_a_short_row_permuted_by_data(device):
    w, order = te.placeholder((40, 8), "float16", "w"), te.placeholder((8,), "uint8", "order")
    assert_exact(product_with([w, order], lambda k, j: w[j, order[k] % 8], 8), device)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_the_pipeline_reads_no_page_number_past_the_last(target, device):
    pool, pages = te.placeholder((8, 16, 40), "float16", "pool"), te.placeholder((8,), "int32", "pages")
    module = product_with([pool, pages], lambda k, j: pool[pages[k // 16], k % 16, j], 128)
    schedule = assert_exact(module, device, target, inputs={"pages": np.arange(8, dtype=np.int32)[::-1]})
    assert "registers" not in units_of(gemm_of(schedule))


def test_a_symbolic_batch_of_long_sums_is_split_while_it_is_small(device):
    batch = te.var("batch")
    a, b = te.placeholder((batch, 16, 32768), "float16", "a"), te.placeholder((batch, 32768, 16), "float16", "b")
    schedule = assert_exact(te.function([a, b, a @ b]), device, dims=[{"batch": 0}, {"batch": 2}])
    assert labels_of(schedule, {"batch": 2}) == ["matmul", "finish"]
    assert labels_of(schedule, {"batch": 1080}) == ["matmul"]


def test_a_divisor_in_every_term_keeps_the_tensor_cores(device):
    a, k = te.placeholder((20, 32), "float16", "a"), te.reduce_axis(32)
    gram = te.compute((20, 20), lambda i, j: te.sum(a[i, k].astype("float32") * a[j, k] / 32, k))
    assert gemm_of(assert_exact(te.function([a, gram]), device)).atom.uses_tensor_cores


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_a_long_symbolic_sum_with_few_results_fills_the_gpu(target):
    def blocks(length, dims):
        scores, values = (
            te.placeholder((8, 4, length), "float16", "p"),
            te.placeholder((8, length, 128), "float16", "v"),
        )
        schedule = ls.apply_default_schedule(te.function([scores, values, scores @ values]), target)
        (main,) = [launch for launch in schedule.report(dims) if "matmul" in launch["name"]]
        return main["grid"][0]

    for size in (4096, 4097, 100_000):
        assert blocks(te.var("length"), {"length": size}) >= min(100, blocks(size, {})) > 64


def test_bytes_that_pass_through_registers_do_not_spill():
    x, w = te.placeholder((16, 56, 56, 128), "uint8", "x"), te.placeholder((128, 3, 3, 128), "int8", "w")
    padded = ls.ops.pad(x, [(1, 1), (1, 1), (0, 0)], value=114)
    schedule = ls.apply_default_schedule(te.function([x, w, ls.ops.conv2d(padded, w, layout="NHWC")]), "sm_80")
    assert units_of(gemm_of(schedule))[0] == "registers"
    assert not any(kernel.resources.spill_bytes for kernel in compile_schedule(schedule).values())


def test_each_range_of_a_symbolic_sum(device):
    depth = te.var("depth")
    a, b = te.placeholder((depth, 8), "float16", "a"), te.placeholder((depth, 8), "float16", "b")
    module = te.function([a, b, ls.ops.matmul(a, b, transpose_a=True, out_dtype="float32")])
    assert_exact(module, device, dims=[{"depth": size} for size in (0, 2048, 2049, 32769)])
