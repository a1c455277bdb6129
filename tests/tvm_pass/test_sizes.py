"""A description's sizes mean the same in a launcher's C++ and in TVM's expressions as in our runtime."""

import random
import subprocess

import pytest
import tvm
import tvm_ffi
from tvm import tirx

from lightsched.ir.expr import INTEGER_OPERATORS
from lightsched.runtime.program import Routine
from lightsched.runtime.sizes import evaluate
from lightsched.tvm import host, launcher, layout

OPERAND_COUNTS = {**dict.fromkeys(INTEGER_OPERATORS, 2), "neg": 1, "abs": 1, "not": 1, "if": 3}
DIMS = {"m": 0, "n": 13}


def random_size(rng, depth):
    if not depth or rng.random() < 0.15:
        return rng.choice([*DIMS, *DIMS, rng.randint(-9, 9)])
    op = rng.choice(list(OPERAND_COUNTS))
    return (op, *(random_size(rng, depth - 1) for _ in range(OPERAND_COUNTS[op])))


SIZES = [random_size(random.Random(seed), 3) for seed in range(300)]
EXPECTED = [evaluate(size, DIMS) for size in SIZES]


@pytest.mark.slow
def test_in_tvm():
    dims, out = {dim: tirx.Var(dim, "int64") for dim in DIMS}, tirx.decl_buffer([len(SIZES)], "int64")
    stores = (tirx.BufferStore(out, host._expression(size, dims), [i]) for i, size in enumerate(SIZES))
    function = tirx.PrimFunc([*dims.values(), out], tirx.stmt_seq(*stores)).with_attr("global_symbol", "main")
    tvm.compile(function, "llvm")(*DIMS.values(), values := tvm.runtime.empty([len(SIZES)], "int64"))
    assert values.numpy().tolist() == EXPECTED


def test_the_limits_that_a_workspace_states_change_no_value():
    for seed, size in enumerate(SIZES):
        rng = random.Random(seed)
        when = ("and", (rng.choice(["lt", "le", "eq"]), "n", rng.randint(0, 9)), ("not", ("le", 5, "m")))
        periodic = layout._replaced(size, "n", ("floormod", "n", 5))
        stated = layout._only_if(when, layout._capped(periodic))
        for dims in ({"m": rng.randint(0, 6), "n": n} for n in range(12)):
            assert evaluate(stated, dims) == evaluate(("if", when, periodic, 0), dims)


@pytest.mark.slow
def test_in_cpp(tmp_path):
    routine = Routine(name="f", dims=tuple(DIMS), parameters=(), buffers=(), launches=())
    as_cpp = launcher._Launcher(layout.Layout.of(routine))._size
    lines = [f"int64_t {as_cpp(dim)} = {value};" for dim, value in DIMS.items()]
    lines += [f'printf("%lld ", (long long){as_cpp(size)});' for size in SIZES]
    source = f"{launcher.source_of({}, {})}int main() {{ {' '.join(lines)} }}"
    words = ["g++", "-xc++", "-", "-O1", f"-I{tvm_ffi.libinfo.find_include_path()}", "-o", tmp_path / "sizes"]
    subprocess.run(words, input=source, text=True, check=True)
    assert [*map(int, subprocess.check_output(tmp_path / "sizes").split())] == EXPECTED
