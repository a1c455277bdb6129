"""Each row of the table of MMA atoms is the instruction that its kernel holds."""

import re

import pytest
from kernel_cases import assert_exact, gemm_of
from support import compile_schedule

import lightsched as ls
from lightsched import ops, te
from lightsched.kernels.gemm.tcgen05 import Tcgen05Tile
from lightsched.kernels.gemm.wgmma import WgmmaTile
from lightsched.rules.matmul.mma_sync import TENSOR_CORE_TILES
from lightsched.target.atoms import ATOMS

PTX_TYPES = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "int8": "s8", "uint8": "u8", "int32": "s32"}
PTX_TYPES |= {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
OLDEST = {
    None: "sm_80",
    "bfloat16": "sm_80",
    "tf32": "sm_80",
    "fp8": "sm_89",
    "emulated fp8": "sm_90",
    "wgmma": "sm_90a",
    "tcgen05": "sm_103a",
    "tcgen05 int8": "sm_100a",
}
TILES = {"mma.sync": TENSOR_CORE_TILES[-1], "wgmma": WgmmaTile(128, 64), "tcgen05": Tcgen05Tile(128, 64)}


def case(atom):
    is_quick = (atom.a_type, atom.b_type, atom.needs) == ("int8", "uint8", None)
    name = f"{atom.instruction} {atom.a_type} {atom.b_type} {atom.needs}"
    return pytest.param(atom, id=name, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize("atom", [case(atom) for atom in ATOMS if not atom.scale_block])  # see test_microscaled.py
def test_an_atom_is_what_its_kernel_issues(atom):
    x, w = te.placeholder((128, 256), atom.a_type, "x"), te.placeholder((64, 256), atom.b_type, "w")
    module = te.function([x, w, ops.dense(x.astype(atom.accumulator_type), w.astype(atom.accumulator_type))])
    rules = [ls.rules.Matmul(_tiles=(TILES[atom.instruction],), split_k=False)]
    schedule = ls.apply_default_schedule(module, OLDEST[atom.needs], rules=rules, tf32=True)
    assert gemm_of(schedule).atom.by(atom.instruction, schedule.target) == atom
    a, b = ("tf32" if atom.name == "tf32" else PTX_TYPES[each] for each in (atom.a_type, atom.b_type))
    pattern = rf"{atom.instruction}\S*k{atom.k}(\.row\.col)?\.{PTX_TYPES[atom.accumulator_type]}\.{a}\.{b}\b"
    if atom.instruction == "tcgen05":  # the types are in a word that only the simulator reads
        assert_exact(module, "sim", schedule.target, rules=rules, tf32=True)
        pattern = r"tcgen05\.mma\S*kind::" + {"fp8": "f8f6f4", "int8": "i8"}.get(atom.name, "f16")
    assert any(re.search(pattern, each.ptx) for each in compile_schedule(schedule).values())
