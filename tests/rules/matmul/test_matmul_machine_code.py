"""Real-size products: what the cost model picks, and what ptxas makes of it. Nothing here is timed."""

import re

import pytest
from instruction_limits import for_this_nvrtc
from kernel_cases import gemm_of, labels_of
from support import compile_schedule, machine_code

import lightsched as ls
from bench.workloads.products import DenseAdd
from lightsched import ops, te
from lightsched.target.gpus import as_target


def gemm(rows, columns, depth, dtype="float16", transposed=(False, True)):
    a = te.placeholder((depth, rows) if transposed[0] else (rows, depth), dtype, "a")
    b = te.placeholder((columns, depth) if transposed[1] else (depth, columns), dtype, "b")
    product = ops.matmul(a, b, *transposed, out_dtype="int32" if dtype == "int8" else dtype)
    bias = te.placeholder((columns,), product.dtype, "bias")
    return te.function([a, b, bias, ops.relu(product + bias)])


def conv(size, channels, filters, taps, stride=1, layout="NCHW", dtype="float16", batch=8):
    shape = {"N": batch, "C": channels, "H": size, "W": size}
    x = te.placeholder([shape[letter] for letter in layout], dtype, "x")
    kernel = (filters, channels, taps, taps) if layout == "NCHW" else (taps, taps, channels, filters)
    w = te.placeholder(kernel, dtype, "w")
    kernel_layout, out_dtype = "OIHW" if layout == "NCHW" else "HWIO", "int32" if dtype == "int8" else dtype
    y = ops.conv2d(x, w, stride, taps // 2, layout=layout, kernel_layout=kernel_layout, out_dtype=out_dtype)
    return te.function([x, w, ops.relu(y)])


def main_loop(code):
    """The opcodes from the label that the last backward branch targets."""
    loops = [m for m in re.finditer(r"^(\.L_\w+):(?=(.*?BRA `\(\1\)))", code, re.S | re.M) if "MMA" in m[2]]
    return re.findall(r"\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)", loops[-1][2])


@pytest.mark.parametrize(
    ("module", "most_per_mma"),
    [
        (lambda: gemm(4096, 4096, 4096), 1.75),
        (lambda: gemm(4096, 4096, 4096, "bfloat16", (True, False)), 1.75),
        (lambda: gemm(4096, 4096, 4096, "int8"), 1.9),
        (lambda: gemm(3000, 5000, 2008), 2.1),
        (lambda: conv(56, 128, 128, 3, layout="NHWC", batch=32), 2.5),
        (lambda: conv(28, 256, 256, 3, batch=32), 2.5),
        (lambda: conv(28, 96, 192, 5, batch=32), 2.5),
    ],
    ids=["NT", "TN", "int8", "ragged", "NHWC", "NCHW", "5 x 5"],
)
def test_main_loops_are_lean(module, most_per_mma):
    schedule = ls.apply_default_schedule(module(), "sm_80")
    launch = max(schedule.report(), key=lambda launch: launch["operations"])
    code = machine_code(schedule)[launch["name"]]
    loop = main_loop(code)
    assert len(loop) / sum("MMA" in opcode for opcode in loop) <= for_this_nvrtc(most_per_mma)
    assert {opcode.split(".")[-1] for opcode in loop if opcode.startswith("LDGSTS")} <= {"128", "ZFILL"}
    assert set(re.findall(r"STG\S*", code)) == {"STG.E.128"}
    assert launch["grid"][0] >= 100
    assert not any(compiled.resources.spill_bytes for compiled in compile_schedule(schedule).values())


# (input size, channels, filters, taps, stride)
STEM = [(224, 3, 64, 7, 2)]
RESNET_18 = [(56, 64, 64, 3, 1)] + [
    layer
    for size, width in ((56, 64), (28, 128), (14, 256))
    for layer in (
        (size, width, 2 * width, 3, 2),
        (size, width, 2 * width, 1, 2),
        (size // 2, 2 * width, 2 * width, 3, 1),
    )
]
RESNET_50 = [(56, 64, 64, 1, 1)] + [
    layer
    for size, width in ((56, 64), (28, 128), (14, 256), (7, 512))
    for layer in ((size, width, width, 3, 1), (size, width, 4 * width, 1, 1), (size, 4 * width, width, 1, 1))
    + ((2 * size, 2 * width, width, 1, 1), (2 * size, width, width, 3, 2), (2 * size, 2 * width, 4 * width, 1, 2))
    * (size < 56)
]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("layers", "dtype"), [(RESNET_50, "float16"), (RESNET_18, "int8")], ids=["50", "18"])
def test_every_resnet_convolution_gets_tensor_cores(layers, dtype, layout):
    for layer in STEM + layers:
        schedule = ls.apply_default_schedule(conv(*layer, layout=layout, dtype=dtype), "sm_80")
        assert gemm_of(schedule).atom.name == dtype, layer


def test_a_long_sum_over_few_results_is_split_over_the_gpu():
    schedule = ls.apply_default_schedule(gemm(128, 128, 32768), "sm_80")
    assert labels_of(schedule) == ["matmul", "finish"] and schedule.report()[0]["grid"][0] >= 100


@pytest.mark.parametrize("shape", [(2, 4096, 4096), (64, 4096, 4096), (8192, 8192, 16), (8192, 8, 4096)])
def test_thin_products_keep_tensor_cores(shape):
    assert gemm_of(ls.apply_default_schedule(gemm(*shape), "sm_80")).atom.uses_tensor_cores


@pytest.mark.parametrize("arch", ["sm_75", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_a_large_product_fits_each_target(arch):
    schedule = ls.apply_default_schedule(gemm(4096, 4096, 4096), arch)
    assert schedule.report()[0]["shared_bytes"] <= as_target(arch).shared_per_block
    assert not any(compiled.resources.spill_bytes for compiled in compile_schedule(schedule).values())


def test_the_other_candidates_can_be_asked_for():
    schedules = [
        ls.apply_default_schedule(gemm(1024, 1024, 1024), "sm_80", rules=[ls.rules.Matmul(choice=n)])
        for n in (0, 1, 2, 99)
    ]
    assert len({schedule.source() for schedule in schedules}) == 4


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_a_residual_is_requested_before_the_main_loop(gpu):
    schedule = ls.apply_default_schedule(DenseAdd("out", 4096, 4096, 4096).module(), gpu)
    name = schedule.report()[0]["name"]
    sass = machine_code(schedule)[name]
    assert sass.index("CCTL.E.PF2") < sass.index("MMA.") and not compile_schedule(schedule)[name].resources.spill_bytes


@pytest.mark.parametrize(("filters", "stride", "layout"), [(32, 2, "NCHW"), (64, 1, "NCHW"), (64, 2, "NHWC")])
def test_a_3_by_3_first_layer_pads_its_picture_to_four_channels_only(filters, stride, layout):
    schedule = ls.apply_default_schedule(conv(224, 3, filters, 3, stride, layout, batch=32), "sm_80")
    assert schedule.workspace_bytes() < 1.4 * 32 * 224 * 224 * 3 * 2
