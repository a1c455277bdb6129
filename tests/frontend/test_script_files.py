"""Files as people save them read the same as clean ones."""

import re
import textwrap

import pytest
from frontend.scripts import MATMUL_RELU, run, script

import lightsched as ls

CLEAN = repr(ls.parse(MATMUL_RELU))
FUNCTION = MATMUL_RELU[MATMUL_RELU.index("    @T.prim_func") :]
DRIVER = """
import os, sys
from tvm.script import tirx
ROWS, DEPTH = 3, 2**2
SHAPE = [ROWS, DEPTH]
dtype = "float32"
os.remove(__file__)

def make():
{}
    return main

if __name__ == "__main__":
    print(make(), sys.argv[1])
""".format(FUNCTION.replace("T.", "tirx.").replace('(3, 4), "float32"', "SHAPE, dtype"))

VARIANTS = {
    "CRLF": MATMUL_RELU.replace("\n", "\r\n").encode(),
    "CR": MATMUL_RELU.replace("\n", "\r").encode(),
    **{code: MATMUL_RELU.encode(code) for code in ("utf-8-sig", "utf-16", "utf-16-be", "utf-16-le", "utf-32")},
    "Windows-1252 comment": ("# größe\n" + MATMUL_RELU).encode("cp1252"),
    "tabs": MATMUL_RELU.replace("    ", "\t").encode(),
    "some tabs": MATMUL_RELU.replace("        for i, j in", "\t\tfor i, j in").encode(),
    "no-break spaces": MATMUL_RELU.replace(" ", "\xa0").encode(),
    "indented paste": ("# pasted\n" + textwrap.indent(MATMUL_RELU, "      ")).encode(),
    "bare function": FUNCTION.encode(),
    "fenced": f"```python\n{MATMUL_RELU}```\n".encode(),
    "colours": MATMUL_RELU.replace("for", "\x1b[38;5;28;01mfor\x1b[39;00m").encode(),
    "alias": MATMUL_RELU.replace("tir as T", "tir as Tir").replace("T.", "Tir.").encode(),
    "alias without its import": FUNCTION.replace("T.", "script.").encode(),
    "full names": ("import tvm\n" + textwrap.dedent(FUNCTION).replace("T.", "tvm.script.tir.")).encode(),
    "imported names": ("from tvm.script.tir import grid as g\n" + MATMUL_RELU.replace("T.grid", "g")).encode(),
    "subscripted types": re.sub(r'T.Buffer\((.*?"float32")\)', r"T.Buffer[\1]", MATMUL_RELU).encode(),
    "newer names": MATMUL_RELU.replace("T.block", "T.sblock").replace("T.alloc", "T.sblock_alloc").encode(),
    "Relax beside it": (
        MATMUL_RELU + "    @R.function\n    def model(x: R.Tensor((3,))):\n        return x\n"
    ).encode(),
    "driver": DRIVER.encode(),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_reads_like_the_clean_file(variant, tmp_path):
    path = tmp_path / "größe 1.py"
    path.write_bytes(VARIANTS[variant])
    assert repr(ls.load(path)) == CLEAN
    assert path.read_bytes() == VARIANTS[variant]


@pytest.mark.parametrize(
    "header",
    [
        "@T.prim_func\ndef main[n](x: T.Buffer((n,)), y: T.Buffer((n + 1,))):",
        "@T.prim_func\ndef main[\n    n: T.int32,\n](x: T.Buffer((n,)), y: T.Buffer((n + 1,))):",
        'n = TypeVar("n")\n@T.prim_func\ndef main(x: T.Buffer((n,)), y: T.Buffer(("n + T.int64(1)",))):',
        "@T.prim_func\ndef main(x: T.Buffer((n,)), y: T.Buffer((n + 1,))):\n    n = T.int64()",
        "@T.prim_func\ndef main(p: T.handle, q: T.handle):\n    n = T.var('int32')\n"
        "    x = T.match_buffer(p, [n], strides=[1])\n    y = T.match_buffer(q, shape=(n + 1,))",
    ],
)
def test_ways_to_declare_a_size(header):
    function = ls.parse(header + "\n    for i in range(n + 1):\n        y[i] = x[i] if i < n else 9").function()
    assert run(function, x=[1, 2])["y"].tolist() == [1, 2, 9]
    assert run(function, x=[])["y"].tolist() == [9]


def test_names_need_not_be_ascii_or_valid_in_cuda():
    function = ls.parse(
        script("输入=int32[größe] float=int32[größe]", "for int in range(größe): float[int] = -输入[int]")
    )
    assert run(function.function(), 输入=[1, 2])["float"].tolist() == [-1, -2]


def test_functions_of_one_name_are_told_apart_by_their_classes():
    module = ls.parse(MATMUL_RELU.replace("Module", "Before") + MATMUL_RELU.replace("Module", "After"))
    assert [function.name for function in module.functions] == ["Before.main", "After.main"]


def test_an_object_with_a_script_method_is_a_module():
    class TVMModule:
        def script(self):
            return script("y=int32[2]", "for i in range(2): y[i] = i + 5")

    assert ls.reference(TVMModule(), {})["y"].tolist() == [5, 6]
