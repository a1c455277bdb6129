"""Packed weights, fp8 and int8: random formats, what is fused, and the machine code at full size."""

import numpy as np
import pytest
from generators import random_quantised
from instruction_limits import for_this_nvrtc
from kernel_cases import assert_exact, gemm_of, rules_of
from support import assert_matches_reference, compile_schedule, machine_code, seeded, slow

import lightsched as ls
from bench.static.sass import read_listing
from bench.workloads.products import Int4Gemm, ScaledGemm
from lightsched import ops, te
from lightsched.target.gpus import as_target

FP8 = "float8_e4m3fn"


@pytest.mark.parametrize("seed", seeded(4, 120))
def test_a_random_format_is_exact(seed, device):
    random_quantised.check(seed, device)


@pytest.mark.parametrize("target", ["sm_80", slow("sm_75"), slow("sm_90a")])
def test_weights_that_are_masked_after_a_zero_and_a_scale_for_each_column(target, device):
    """They go through registers, and what a column shares is read before the main loop."""
    x, codes = te.placeholder((13, 256), "float16", "x"), te.placeholder((40, 256), "int8", "codes")
    zero, scale = te.placeholder((40,), "int8", "zero"), te.placeholder((40,), "float16", "scale")

    def weight(j, k):
        centred = codes[j, k].astype("float32") - zero[j].astype("float32")
        return te.select(k >= j, (centred * scale[j].astype("float32")).astype("float16"), 0)

    product = ops.dense(x, te.compute(codes.shape, weight), out_dtype="float32")
    assert_exact(te.function([x, codes, zero, scale, product]), device, target)


def test_a_weight_takes_few_instructions_and_never_returns_to_shared_memory():
    schedule = ls.apply_default_schedule(Int4Gemm("up", 16, 14336, 4096).module(), "a100")
    (kernel,) = read_listing(machine_code(schedule)[schedule.report()[0]["name"]]).values()
    assert kernel.instructions_per_mma / 4 <= for_this_nvrtc(2.6) and not kernel.spills
    assert 128 in kernel.load_bits and not kernel.main_loop.matching("STS")


@pytest.mark.parametrize("gpu", ["a100", "h100"])
@pytest.mark.parametrize("rows", [2, 16, 64])
def test_twice_the_bytes_that_the_latency_needs_are_in_flight(rows, gpu):
    target = as_target(gpu)
    schedule = ls.apply_default_schedule(Int4Gemm("up", rows, 14336, 4096).module(), target)
    config, blocks = gemm_of(schedule).config, schedule.report()[0]["grid"][0]
    k_tile_bytes = config.tile.sliced_k_groups * config.tile.weight_bytes(config.loads)
    in_flight = min(blocks, config.resident * target.sms) * (config.stages - 1 - config.tile.uses_wgmma) * k_tile_bytes
    assert in_flight >= 2 * target.costs.memory_latency / target.clock_hz * target.memory_bandwidth
    assert schedule.workspace_bytes() <= 14336 * 4096 / 4


@pytest.mark.parametrize("rows", [64, 256])
def test_hopper_takes_weights_from_registers(rows):
    schedule = ls.apply_default_schedule(Int4Gemm("up", rows, 14336, 4096).module(), "h100")
    assert gemm_of(schedule).loop == "packed wgmma" and all(launch["stages"] for launch in schedule.report())


@pytest.mark.parametrize(
    ("dtype", "target", "opcode"),
    [(FP8, "sm_90a", "QGMMA"), slow(FP8, "sm_89", "QMMA"), slow("int8", "sm_90a", "IGMMA")],
)
def test_eight_bit_products_use_their_tensor_cores(dtype, target, opcode):
    schedule = ls.apply_default_schedule(ScaledGemm("up", 2048, 14336, 4096, dtype, dtype).module(), target)
    assert opcode in machine_code(schedule)[schedule.report()[0]["name"]]
    assert not any("(C75" in each.log or each.resources.spill_bytes for each in compile_schedule(schedule).values())


@pytest.mark.parametrize("target", ["sm_90a", slow("sm_89"), slow("sm_120"), slow("sm_80"), slow("sm_75")])
def test_a_long_fp8_sum_does_not_drift(target, device):
    """Unpromoted, tensor cores would lose half a percent of it."""
    x, w = te.placeholder((40, 4096), FP8, "x"), te.placeholder((72, 4096), FP8, "w")
    inputs = {each.name: np.full(each.shape, 1.125, each.dtype) for each in (x, w)}
    module = te.function([x, w, ops.dense(x, w, out_dtype="float32")])
    schedule = assert_exact(module, device, target, inputs=inputs, rules=[ls.rules.Matmul(split_k=False)], tf32=True)
    assert (gemm_of(schedule).atom.name == "fp8") == (target not in ("sm_80", "sm_75"))


@pytest.mark.parametrize("producer", [ops.rms_norm, lambda x: ops.dense(x, x)], ids=["norm", "product"])
def test_a_quantising_cast_fuses_into_the_launch_before_it(producer, device):
    x, w = te.placeholder((128, 128), "float16", "x"), te.placeholder((40, 128), FP8, "w")
    module = te.function([x, w, ops.dense(ops.cast(producer(x) * 0.25, FP8), w, out_dtype="float32")])
    schedule = assert_matches_reference(module, device, "sm_89")
    assert len(rules_of(schedule)) == 2 and schedule.report()[0]["written_bytes"] == 128 * 128


@pytest.mark.parametrize("seed", seeded(4, 60))
def test_activations_quantised_in_the_call_reach_the_tensor_cores_as_codes(seed, device):
    assert random_quantised.check_dynamic(seed, device).atom.uses_tensor_cores


@pytest.mark.parametrize("seed", seeded(4, 40))
def test_a_float32_product_of_fp8_values_has_all_its_bits(seed, device):
    assert random_quantised.check_wide(seed, device).atom.name == "float16"


@pytest.mark.parametrize("target", ["sm_89", "sm_90a"])
@pytest.mark.parametrize(
    ("results", "math"),
    [
        (lambda y: [y], "float16"),
        (lambda y: [y.astype("float64")], "float16"),
        (lambda y: [y.astype("int32")], "float16"),
        (lambda y: [y > 1], "float16"),
        (lambda y: [y.astype("float16"), y * 2], "float16"),
        (lambda y: [y - y.astype("float16").astype("float32")], "float16"),
        (lambda y: [(y * 3).astype("bfloat16")], "fp8"),
        (lambda y: [y.astype("float16").astype("float32") * 3], "fp8"),
        (lambda y: [y.astype(FP8), y.astype("int8")], "fp8"),
    ],
)
def test_fp8_tensor_cores_make_only_what_is_rounded_to_16_bits_or_fewer(results, math, target):
    x, w = te.placeholder((256, 256), FP8, "x"), te.placeholder((256, 256), FP8, "w")
    module = te.function([x, w, *results(ops.dense(x, w, out_dtype="float32"))])
    assert gemm_of(ls.apply_default_schedule(module, target)).atom.name == math
