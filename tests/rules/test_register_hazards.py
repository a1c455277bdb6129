"""No kernel's machine code touches a register that a wgmma still holds, with whichever NVRTC is installed."""

import re

import pytest
from register_hazards import hazards_in
from support import machine_code

import lightsched as ls
from bench.workloads.catalogue import WORKLOADS
from lightsched.target.gpus import as_target
from lightsched.tools.specimens import specimens_for

H100 = as_target("h100")
NAMED = {each.name: each for each in WORKLOADS}
FROM_REGISTERS = re.compile(r"GMMA\S+ R\d+, (R\d+), gdesc.*\n")

LOOP = """
.L_x_0:
  /*0000*/ {top} ;
  /*0010*/ HGMMA.64x16x16.F32 R24, R4, gdesc[UR4], R24, gsb0 ;
  /*0020*/ WARPGROUP.DEPBAR.LE gsb0, 0x1 ;
  /*0030*/ {middle} ;
  /*0040*/ HGMMA.64x16x16.F32 R24, R8, gdesc[UR4], R24, gsb0 ;
  /*0050*/ WARPGROUP.DEPBAR.LE gsb0, 0x1 ;
  /*0060*/ @P0 BRA `(.L_x_0) ;
  /*0070*/ WARPGROUP.DEPBAR.LE gsb0, 0x0 ;
  /*0080*/ STG.E.128 desc[UR8][R2.64], R24 ;
  /*0090*/ EXIT ;
"""


@pytest.mark.parametrize(
    ("place", "instruction", "is_hazard"),
    [
        ("top", "LDSM.16.M88.4 R4, [R0]", False),
        ("top", "MOV R11, R0", True),  # only by the way round the loop
        ("middle", "LDS.128 R8, [R0]", False),
        ("middle", "@P1 PRMT R7, R0, 0x5410, R1", True),
        ("middle", "IADD3 R0, R4, R5, RZ", False),  # an operand may be read
        ("middle", "LOP3.LUT P0, R5, R0, 0x1, RZ, 0xc0, !PT", True),
        ("middle", "IMAD.WIDE R3, R0, R1, R12", True),
        ("middle", "FADD R0, R1, -R31", True),
        ("middle", "FADD R0, R1, R32", False),
    ],
)
def test_a_planted_hazard_is_found(place, instruction, is_hazard):
    listing = LOOP.format(**{"top": "NOP", "middle": "NOP", place: instruction})
    assert hazards_in(listing) == [instruction] * is_hazard


@pytest.mark.parametrize("name", ["w4a16_16", "attention_causal"])
def test_operands_in_registers_are_left_alone_and_a_planted_write_is_found(name):
    listings = machine_code(ls.apply_default_schedule(NAMED[name].module(), H100)).values()
    (listing,) = filter(FROM_REGISTERS.search, listings)
    assert hazards_in(listing) == []
    wgmma = FROM_REGISTERS.search(listing)
    write = f"MOV {wgmma[1]}, RZ"
    assert hazards_in(f"{listing[: wgmma.end()]}/*0000*/ {write} ;\n{listing[wgmma.end() :]}") == [write]
    assert hazards_in(listing.replace("gsb0, 0x0", "gsb0, 0x2").replace("gsb0, 0x1", "gsb0, 0x2")), (
        "waits are too short"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "specimen", [s for s in specimens_for(H100) if s.needs == "wgmma"], ids=lambda each: each.title
)
def test_no_form_of_kernel_has_a_hazard(specimen):
    listings = [listing for listing in machine_code(specimen.schedule(H100)).values() if "GMMA" in listing]
    assert listings and not any(map(hazards_in, listings))


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMED if name.startswith(("attention", "w4a16", "w8a16", "fp8"))])
def test_no_full_size_kernel_has_a_hazard(name):
    assert not any(map(hazards_in, machine_code(ls.apply_default_schedule(NAMED[name].module(), H100)).values()))
