"""The sections that need no GPU."""

import functools
import sys
import textwrap
from pathlib import Path

import pytest

import lightsched as ls
from bench import cli
from bench.peers import triton_peer
from bench.peers.dlight import DLight, PeerError, Text, compile_with_headers
from bench.report.tables import Table, figure, places_in, update_page
from bench.static import compile_times, machine_code, sass, scaling
from bench.static.compile_times import Times
from bench.workloads.products import Gemm
from bench.workloads.subjects import Subject
from tests.bench.stand_ins import ADD_SILU, GEMM

LISTING = """
.text.first:
        /*0000*/                   LDG.E.U16 R0, [R2.64] ;
.L_x_0:
        /*0010*/                   IADD3 R1, R1, 0x1, RZ ;
.L_x_1:
        /*0020*/              @!P0 LDGSTS.E.BYPASS.LTC128B.128 [R1], [R2.64] ;
        /*0030*/                   LDGDEPBAR ;
        /*0040*/                   BAR.SYNC.DEFER_BLOCKING 0x0 ;
        /*0050*/                   HMMA.16816.F32 R4, R8, R12, R4 ;
        /*0060*/               @P2 BRA `(.L_x_2) ;
        /*0070*/                   HMMA.16816.F32 R4, R8, R12, R4 ;
.L_x_2:
        /*0080*/               @P1 BRA `(.L_x_1) ;
        /*0090*/               @P1 BRA `(.L_x_0) ;
.L_x_3:
        /*00a0*/                   HMMA.16816.F32 R4, R8, R12, R4 ;
        /*00b0*/               @P1 BRA `(.L_x_3) ;
        /*00c0*/                   STG.E [R2.64], R4 ;
        /*00d0*/                   STG.E.64 [R2.64], R4 ;
.text.second:
        /*0000*/                   LDG.E.S8.CONSTANT R0, [R2.64] ;
        /*0010*/                   STL [R1], R0 ;
"""

# As much of TVM as the server uses. It fails on a function named "refused" and dies on one named "fatal".
FAKE_TVM = """
import contextlib, os, sys
from types import SimpleNamespace as Namespace

__version__ = "0.0"
print("noise on standard output")

class IRModule(dict):
    pass

def from_source(text):
    assert "import" not in text
    if "def fatal" in text:
        os._exit(1)
    if "def refused" in text:
        raise ValueError("no")
    return Namespace(with_attr=lambda key, value: text)

def compile(module, target):
    source = 'extern "C" __global__ void kernel(short* x) { x[0] = x[1]; } // ' + target.enter_result["arch"]
    return Namespace(mod=Namespace(imports=[Namespace(inspect_source=lambda kind: source)]))

script, target = Namespace(from_source=from_source), Namespace(Target=contextlib.nullcontext)
rules = Namespace(Matmul=int, GEMV=int, Reduction=int, GeneralReduction=int, Fallback=int)
sys.modules["tvm.s_tir"] = Namespace(dlight=Namespace(gpu=rules, ApplyDefaultSchedule=lambda *rules: IRModule))
"""


@pytest.fixture
def nvdisasm():
    try:
        sass.find_nvdisasm()
    except ls.Error as error:
        pytest.skip(str(error))


@pytest.fixture
def fake_tvm(tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "tvm.py").write_text(FAKE_TVM)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    # The stand-in's kernel includes nothing, so no toolkit is needed.
    monkeypatch.setattr("cuda.pathfinder.find_nvidia_header_directory", lambda part: str(tmp_path))


def test_the_main_loop_is_the_innermost_whole_step():
    first, second = sass.read_listing(LISTING).values()
    assert (first.instructions_per_mma, first.load_bits, first.store_bits) == (7 / 2, [128], [32, 64])
    assert (first.units, first.spills, first.has_tensor_cores) == (["HMMA", "LDGSTS"], False, True)
    assert (second.instructions_per_mma, second.load_bits, second.spills) == (None, [8], True)


def test_machine_code_of_a_gemm_beside_triton(nvdisasm, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(triton_peer, "_LARGE_TILES", ((64, 64, 32, 4, 3),))
    table = machine_code.code_table([Subject.of(Gemm("gemm", 512, 512, 2048))], "sm_80", None)
    row = dict(zip(table.header, table.rows[0], strict=True))
    assert (row["Instructions"], row["Loads"], row["Spills"]) == ("HMMA LDGSTS", "128", "no")
    assert 1 < float(row["Per mma"]) < 20 and 1 < float(row["Triton per mma"]) < 20


def test_the_main_launch_is_the_product_and_not_its_packing():
    schedule = ls.apply_default_schedule(Gemm("odd", 4095, 4097, 4093).module(), "sm_80")
    report = schedule.report()
    assert len(report) > 1 and "matmul" in report[machine_code.main_launch(schedule)]["stages"]


def test_one_failure_does_not_stop_a_table():
    table = machine_code.profile_table([Subject("bad", "def ("), Subject.of(ADD_SILU)], "sm_80")
    assert table.rows[0][:2] == ["`bad`", "fails"] and "`bad`" in table.notes[0] and table.failed
    assert 90 <= int(table.rows[1][table.header.index("Sector efficiency")].rstrip("%")) <= 100


def test_dlight_survives_a_refusal_and_a_crash(fake_tvm):
    dlight = DLight(sys.executable)
    with pytest.raises(PeerError, match="ValueError: no"):
        dlight.text(Subject("a", "def refused(): pass"), "sm_80")
    with pytest.raises(PeerError, match="died"):
        dlight.text(Subject("b", "def fatal(): pass"), "sm_80")
    assert dlight.text(Subject("c", "import tvm\ndef fine(): pass"), "sm_90a").source.endswith("// sm_90")
    dlight.close()
    with pytest.raises(PeerError, match="NVRTC refuses"):
        compile_with_headers("not CUDA", "sm_80")


def test_the_command_with_dlight_a_folder_and_a_page(fake_tvm, nvdisasm, tmp_path, monkeypatch, capsys):
    (tmp_path / "good.py").write_text(Subject.of(ADD_SILU).script)
    (tmp_path / "bad.py").write_text("def refused(:")
    page = tmp_path / "page.md"
    page.write_text("".join(f"<!-- table: {key} -->\n<!-- end -->\n" for key in ("compile", "code-sm_80")))
    monkeypatch.setattr(cli, "WORKLOADS", [ADD_SILU, GEMM])
    monkeypatch.setattr(triton_peer, "is_installed", lambda: False)
    options = ["--target", "sm_80", "--tvm-python", sys.executable, "--scripts", str(tmp_path), "--update", str(page)]
    assert cli.main(["code", "compile", *options, "--only", "add_*", "good", "bad"]) == 1
    printed = capsys.readouterr().out
    assert "lightsched fails on `bad`" in printed and "DLight fails on `bad`" in printed and GEMM.name not in printed
    for text in ("To machine code", "of DLight's in CPU time", "DLight loads", "`add_silu`"):
        assert text in page.read_text()


def test_the_ratio_is_of_medians_over_the_functions_that_both_compile():
    def times(**seconds):
        return Times({name: Text("", 2 * cpu if name == "b" else cpu, cpu) for name, cpu in seconds.items()})

    ours, theirs = times(a=0.001, b=0.002, c=0.009, only_ours=5.0), times(a=0.01, b=0.02, c=0.03)
    table = compile_times.table("key", "title", {"lightsched": ours, "DLight": theirs})
    assert table.rows[0] == ["lightsched", 4, 0, "2.00 ms", "4.00 ms", "5,000 ms"]
    assert "3 functions" in table.notes[0] and "0.10 of DLight's in CPU time and 0.13 in wall" in table.notes[0]
    assert table.notes[1].startswith("lightsched's slowest: `only_ours` 5,000 ms, `c`")


def test_nothing_is_remembered_between_functions(monkeypatch):
    cached = functools.cache(abs)
    monkeypatch.setattr(ls.ops, "cached", cached, raising=False)
    cached(1)
    compile_times.forget()
    assert cached.cache_info().currsize == 0


def test_scaling_and_calls(monkeypatch):
    monkeypatch.setattr(scaling, "_ROUNDS", 1)
    graphs = [("chain", scaling.chain, 10), ("diamonds", scaling.diamonds, 4), ("crossed", scaling.crossed_diamonds, 1)]
    rows = scaling.scaling_table("sm_80", graphs).rows
    assert [row[:2] for row in rows] == [["chain", 10], ["diamonds", 12], ["crossed", 3]]
    monkeypatch.setattr(scaling.call_overhead, "measure", lambda: {"a call": 3.14159})
    assert scaling.calls_table().rows == [["a call", "3.14 µs"]]


def test_a_page_keeps_everything_but_the_tables_given(tmp_path):
    page, other = tmp_path / "page.md", "<!-- table: b -->\nkept\n<!-- end -->\n"
    page.write_text(f"before\n<!-- table: a -->\nold\n<!-- end -->\n{other}")
    update_page(page, [Table("a", "title", ["x", "y"], [["\\1|", None], [figure(1234.5)]], ["A note."])])
    table = """\
        | x     | y   |
        | ----- | --- |
        | \\1\\|  | -   |
        | 1,234 | -   |
    """
    assert (
        page.read_text() == f"before\n<!-- table: a -->\n\n{textwrap.dedent(table)}\nA note.\n\n<!-- end -->\n{other}"
    )


def test_the_manual_has_a_place_for_every_section():
    page = Path(__file__).parents[2] / "docs" / "performance.md"
    assert places_in(page) >= {"machine", "compile", "scaling", "calls", "code-sm_80", "profile-sm_80"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gpu"], "needs a GPU: no driver"),
        (["gpu", "--target", "a100", "--target", "h100"], "one --target"),
        (["--only", "gemm_9"], "no function is named 'gemm_9'"),
        (["--target", "abacus"], "abacus"),
        (["--scripts", "no-such-folder"], "no-such-folder is not a folder with TVMScript"),
        (["--update", "no-such-page.md"], "cannot read no-such-page.md"),
        (["--update", str(Path(cli.__file__))], "has no '<!-- table"),
        (["compile", "--tvm-python", "no-such-python"], "cannot run DLight with no-such-python"),
        (["speed"], "unknown section 'speed'"),
        (["--budget", "nan"], "--budget must be"),
        (["--scripts-only"], "needs --scripts"),
    ],
)
def test_bad_arguments(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(cli.loading, "why_unusable", lambda: "no driver")
    with pytest.raises(SystemExit, match="2"):
        sys.exit(cli.main(arguments))
    assert message in capsys.readouterr().err
