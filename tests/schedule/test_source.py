"""The CUDA that people read: its headers, each kernel's heading, and the names of its values."""

import pickle
import re
import shutil
import subprocess
from pathlib import Path

import attrs
import numpy as np
import pytest
from kernel_cases import assert_exact

import lightsched as ls
from lightsched import cli, headers, ops, te
from lightsched.describe import program_of
from lightsched.rules import Fallback, Plan
from lightsched.runtime import compiler

EXAMPLE = Path(__file__).parents[2] / "examples" / "conv_bias_relu_pad.py"
HOSTILE = ["int", "acc", "lane", "größe", "a*/\n#error x \\", "${kernel}", "??/", "x_v0", '\nneeds "common.cuh"\n']


def layers(*stage_names, size=1024):
    """For each pair of names, a product, then a bias and a ReLU that have those names."""
    parameters = [y := te.placeholder((size, size), "float16", "x")]

    def layer(x, number, biased_name, relu_name):
        w, b = te.placeholder((size, size), "float16", f"w{number}"), te.placeholder((size,), "float16", f"b{number}")
        parameters.extend([w, b])
        product = ops.dense(x, w)
        biased = te.compute((size, size), lambda i, j: product[i, j] + b[j], biased_name)
        return te.compute((size, size), lambda i, j: te.maximum(biased[i, j], 0), relu_name)

    for number, names in enumerate(stage_names):
        y = layer(y, number, *names)
    return te.function([*parameters, y])


def gelu():
    x = te.placeholder((8,), "float16", "x")
    return te.function([x, ops.gelu(x)])


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """A copy of the headers, in the place of the installed ones and free to be changed."""
    folder = shutil.copytree(ls.get_include(), tmp_path / "include")
    monkeypatch.setattr(headers, "get_include", lambda: str(folder))
    monkeypatch.setattr(headers, "_installed", headers._installed.__wrapped__)
    monkeypatch.setenv("LIGHTSCHED_CACHE_DIR", str(tmp_path / "cache"))
    compiler.compile_source.cache_clear()
    return folder


def test_a_fused_product_reads_on_two_screens():
    text = ls.apply_default_schedule(layers(("biased", "activated")), "h100").source(headers="include")
    heading = " ".join(re.findall(r"^// (.*)", text, re.MULTILINE))
    assert len(text.splitlines()) < 130 and "$" not in text
    assert "biased, activated -> activated: float16[1024, 1024]" in heading
    assert re.search(r"M x N x K = 1024 x 1024 x 1024 .* tile \d+ x \d+ x 64.* \d stages", heading)
    assert re.search(r"val_biased = add_half2\(.*inputs\.in_b0", text)
    assert "val_activated = max_half2(val_biased," in text


def test_layers_that_differ_in_names_share_the_first_one_s_kernel():
    schedule = ls.apply_default_schedule(layers(("first", "a"), ("second", "b"), ("third", "c")), "h100")
    text = schedule.source(headers="include")
    assert len(schedule.report()) == 3 and text.count("__global__") == 1
    assert "val_first" in text and "second" not in text


def test_a_value_that_two_stages_could_own_is_named_after_its_operation():
    x, y = (te.placeholder((8,), "float32", name) for name in "xy")
    a, b = te.compute((8,), lambda i: x[i] * 3, "a"), te.compute((8,), lambda i: y[i] * 5, "b")
    out = te.compute((8,), lambda i: a[i] * a[i] + b[i] * b[i], "out")
    text = ls.apply_default_schedule(te.function([x, y, out]), "a100").source(headers="include")
    assert set(re.findall(r"val_\w+", text)) == {"val_product", "val_product_1"}


def test_no_name_of_a_stage_or_a_size_and_no_note_becomes_code(device):
    def noting(group, target):
        return Plan([attrs.evolve(each, notes=tuple(HOSTILE)) for each in Fallback()(group, target).launches])

    def function(name):
        x = te.placeholder((te.var(name), 4), "float32", "x")
        shared = te.compute(x.shape, lambda i, j: x[i, j] + 1, name + " ")
        return te.function([x, te.compute(x.shape, lambda i, j: shared[i, j] * shared[i, j], "out")])

    for name in HOSTILE:
        text = ls.apply_default_schedule(function(name), "a100", rules=[noting]).source(headers="include")
        assert text.isascii() and re.search(r"const float val_\w+ = ", text)
        for comment in re.findall(r"^// .*", text, re.MULTILINE):
            assert not {*comment} & {*'\\#"?$'}
        assert "\nerror" not in text and "#error" not in text
    assert_exact(function(HOSTILE[4]), device, dims=[{HOSTILE[4]: 3}], rules=[noting])


def test_the_whole_source_is_the_short_one_with_each_header_once():
    schedule = ls.apply_default_schedule(ls.load(EXAMPLE), "h100")
    whole, short = schedule.source(), schedule.source(headers="include")
    own, pasted = headers.unpaste(whole)
    folder = Path(ls.get_include()).as_posix() + "/"
    assert "#include" not in whole and "#pragma once" not in whole
    assert own.replace(folder, "") == short and whole.count("// ==== end of") == len(pasted) > 2
    for name, text in pasted.items():  # line for line, so that a profiler shows the right place
        assert text.replace(folder, "") == Path(ls.get_include(), name).read_text(encoding="utf-8")
    with pytest.raises(ls.Error, match="'paste' or 'include', not 'omit'"):
        schedule.source(headers="omit")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_compiles_what_emit_writes_with_the_include_folder(tmp_path):
    assert cli.main(["emit", str(EXAMPLE), "--target", "a100", "--headers", "include", "-o", str(tmp_path)]) == 0
    assert '#include "common.cuh"' in (tmp_path / "kernels.cu").read_text()
    assert "#include" not in (tmp_path / "launches.json").read_text()
    command = ["nvcc", "-std=c++17", "-arch=sm_80", "-cubin", f"-I{ls.get_include()}", "kernels.cu"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert (tmp_path / "kernels.cubin").stat().st_size


def test_line_information_names_the_headers_and_a_changed_one_is_compiled_again(installed):
    def ptx():
        (source,) = program_of(ls.apply_default_schedule(gelu(), "a100")).kernels.values()
        return compiler.compile_source.__wrapped__(source, "sm_80").ptx

    before, header = ptx(), installed / "activations.cuh"
    assert f'"{header.as_posix()}"' in before
    header.write_text(header.read_text(encoding="utf-8") + '__global__ void added() { asm("// new"); }\n')
    assert "// new" in ptx() and "// new" not in before


@pytest.mark.parametrize("changed", ["common.cuh", "activations.cuh"])
def test_a_stored_function_reads_no_installed_header(installed, changed, tmp_path, monkeypatch, device):
    exe, x = ls.build(gelu(), device=device), np.linspace(-2, 2, 8, dtype=np.float16)
    exe.save(tmp_path / "model")
    pickled = pickle.dumps(exe)
    (installed / changed).write_text("#error a later release\n")
    monkeypatch.chdir(installed)  # where NVRTC looks for a bare name
    for stored in pickle.loads(pickled), ls.Executable.load(tmp_path / "model", device):
        np.testing.assert_allclose(stored(x), *ls.reference(gelu(), {"x": x}).values(), atol=2e-3)
