"""Built functions in other processes, in later releases, and without Python."""

import json
import operator
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from runtime import scripts
from runtime import small_programs as programs
from runtime.cuda_stand_in import H100, Machine
from runtime.small_programs import values

import lightsched as ls
from lightsched import cli, simulator
from lightsched.runtime import compiler
from lightsched.runtime.executable import restore

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).parent / "stored"  # written by past releases: never regenerate these
X, TOTAL = np.sign(values((50, 24))).astype(np.float16), values(24)
EXPECTED = TOTAL + X.astype(np.float32).T @ (2 * X.astype(np.float32).sum(axis=1))


def python(code, stdin=b"", **environment):
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, input=stdin, cwd=ROOT, env=os.environ | environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout


def test_a_second_process_runs_a_pickled_function_from_a_warm_cache(device):
    exe = ls.build(ls.parse(scripts.ROW_SUMS), device=device)
    assert_array_equal(exe(X, 2.0, TOTAL), EXPECTED)
    worker = """
import pickle, sys
import lightsched.runtime.compiler
lightsched.runtime.compiler.run_nvrtc = None
exe, arguments = pickle.load(sys.stdin.buffer)
pickle.dump(exe(*arguments), sys.stdout.buffer)
"""
    assert_array_equal(pickle.loads(python(worker, pickle.dumps((exe, (X, 2.0, TOTAL))))), EXPECTED)


def test_a_pickle_chooses_its_device_where_it_runs(monkeypatch):
    Machine([]).install(monkeypatch)
    with pytest.warns(RuntimeWarning, match="simulator"):
        stored = pickle.dumps(ls.build(ls.parse(scripts.ROW_SUMS)))
    machine = Machine([H100]).install(monkeypatch)
    assert_array_equal(pickle.loads(stored)(X, 2.0, TOTAL), EXPECTED)
    assert machine.launches


def test_a_version_2_pickle_and_a_version_1_folder_still_run():
    """Both hold `x * sqrt(w)`, with `w` a constant whose root is taken once. Never regenerate them either."""
    stored = STORED.with_name("stored_with_constants")
    for exe in (
        pickle.loads((stored / "version_2.pickle").read_bytes()),
        ls.Executable.load(stored / "model_version_1", "sim"),
    ):
        assert exe(np.full((2, 4), 2, np.float32)).tolist() == [[2, 4, 6, 8]] * 2


def test_a_version_1_pickle_still_runs():
    exe, a, b = pickle.loads((STORED / "version_1.pickle").read_bytes()), values(seed=1), values(seed=2)
    state, scaled = exe["update"](a, b, 3.0)
    assert_array_equal(state, a[::-1] + b)
    assert_array_equal(scaled, 3 * b)
    assert_array_equal(exe["chain"](a, b), programs.chain_result(a, b))
    x = values((20, 64)).astype(np.float16)
    assert_array_equal(exe["last_rows"](x), x[-8:])


def test_a_version_1_description_is_read_whole_and_written_as_version_2():
    text = (STORED / "version_1.json").read_text()
    assert restore(text, "sim")._program.to_json() == json.loads(text) | {"version": 2}


def test_a_description_from_the_future_is_refused_but_new_keys_are_not():
    description = json.loads((STORED / "version_1.json").read_text())
    description["functions"][0]["launches"][0]["remark"] = "added later"
    assert "update(" in repr(restore(json.dumps(description), "sim"))
    with pytest.raises(ls.Error, match="newer lightsched"):
        restore(json.dumps(description | {"version": 3}), "sim")


def test_the_emitted_files_are_enough_to_run_a_function(tmp_path):
    """Does what docs/running.md tells a C++ host to do, with none of the runtime."""
    (tmp_path / "f.py").write_text(scripts.ROW_SUMS)
    assert cli.main(["emit", str(tmp_path / "f.py"), "--target", "sm_80", "-o", str(tmp_path / "out")]) == 0
    description = json.loads((tmp_path / "out/launches.json").read_text())
    ptx = compiler.compile_source((tmp_path / "out/kernels.cu").read_text(), description["arch"]).ptx
    operations = vars(operator) | {"min": min, "max": max, "and": operator.and_, "or": operator.or_}
    operations |= {"floormod": operator.mod, "not": operator.not_, "if": lambda c, a, b: a if c else b}

    def size(expr):
        if isinstance(expr, list):
            return operations[expr[0]](*map(size, expr[1:]))
        return len(X) if expr == "n" else expr

    (function,), memory, given = description["functions"], simulator.Memory(), {"x": X, "total": TOTAL}
    addresses = []
    for buffer in function["buffers"]:
        nbytes = int(np.prod([*map(size, buffer["shape"])])) * np.dtype(buffer["dtype"]).itemsize
        content = given[buffer["name"]] if buffer["role"] == "input" else None
        addresses.append(memory.allocate(buffer["name"], nbytes, content))
    pack = {
        "pointer": lambda argument: np.uint64(addresses[argument["buffer"]]),
        "size": lambda argument: np.array(size(argument["value"]), argument["dtype"]),
        "scalar": lambda argument: np.float32({"gain": 2}[argument["parameter"]]),
    }
    for launch in function["launches"]:
        if size(launch["when"]) and size(launch["blocks"]):
            shape = (size(launch["blocks"]),), (launch["threads"],)
            arguments = [pack[argument["kind"]](argument).tobytes() for argument in launch["arguments"]]
            simulator.launch(
                simulator.parse_ptx(ptx), launch["kernel"], *shape, arguments, launch["shared_bytes"], memory
            )
    output = [buffer["role"] for buffer in function["buffers"]].index("output")
    assert_array_equal(memory.read(addresses[output], TOTAL.nbytes).view(np.float32), EXPECTED)


def test_every_process_writes_the_same_description_and_loads_no_heavy_library():
    script = scripts.module(scripts.ROW_SUMS, scripts.matmul(300, 200, 136))
    code = f"""
import json, sys
import lightsched as ls
from lightsched.describe import program_of
for target in ("sm_80", "h100"):
    schedule = ls.apply_default_schedule(ls.parse({script!r}), target)
    print(schedule.source(), json.dumps(program_of(schedule).to_json()))
assert not {{"cupy", "torch", "cuda.bindings"}} & sys.modules.keys()
"""
    assert python(code, PYTHONHASHSEED="1") == python(code, PYTHONHASHSEED="2")


def test_scheduling_works_without_nvrtc_and_cupy_and_running_says_what_is_missing():
    code = f"""
import sys
sys.modules["cuda"] = sys.modules["cupy"] = None
import numpy as np
import lightsched as ls
mod = ls.parse({scripts.elementwise()!r})
assert "__global__" in ls.apply_default_schedule(mod).source()
try:
    ls.compile_and_run(mod, {{"x": np.zeros((300, 70), "float32")}}, device="sim")
except ls.Error as error:
    print(error)
"""
    assert b"pip install nvidia-cuda-nvrtc" in python(code)


def test_a_module_of_several_functions():
    mod = ls.parse(scripts.module(scripts.ROW_SUMS, scripts.elementwise()))
    x = values((300, 70))
    for source in (mod, ls.apply_default_schedule(mod, "sm_80")):
        exe = ls.build(source, "sm_80", "sim")
        assert_array_equal(exe["twice"](x), 2 * x)
        assert_array_equal(ls.build(source, device="sim", function="twice")(x), 2 * x)
        for attempt in (lambda: exe(x), lambda: exe["thrice"], lambda: ls.compile_and_run(source, {}, device="sim")):  # noqa: B023
            with pytest.raises(ls.Error, match="row_sums, twice"):
                attempt()


def test_build_refuses_options_that_it_cannot_honour():
    schedule = ls.apply_default_schedule(ls.parse(scripts.elementwise()), "sm_80")
    for options in ({"target": "h100"}, {"tf32": True}, {"rules": []}):
        with pytest.raises(ls.Error, match="a Schedule has its target"):
            ls.build(schedule, device="sim", **options)
    with pytest.raises(ls.Error, match="unknown device 'cpu'"):
        ls.build(schedule, device="cpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "links"), [("wheel", True), ("sdist", True), ("git", True), ("wheel", False), ("sdist", False)]
)
def test_an_installed_package_runs_the_example_and_adds_only_itself(form, links, tmp_path):
    def run(*command):
        done = subprocess.run(list(map(str, command)), cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run("git", "clone", "--quiet", "--config", f"core.symlinks={links}", ROOT, "clone")
    shutil.copy(tmp_path / "clone/examples/conv_bias_relu_pad.py", tmp_path)
    run(sys.executable, "-m", "venv", "venv")
    programs_folder = tmp_path / "venv" / ("Scripts" if sys.platform == "win32" else "bin")
    pip = (programs_folder / "python", "-m", "pip", "install", "--quiet")
    if form == "git":
        requirement = f"git+{(tmp_path / 'clone').as_uri()}"
    else:
        run(*pip, "build")
        run(programs_folder / "python", "-m", "build", f"--{form}", "--outdir", "dist", "clone")
        (requirement,) = (tmp_path / "dist").iterdir()
    run(*pip, requirement)
    (tmp_path / "clone").rename(tmp_path / "moved")

    assert run(programs_folder / "lightsched", "check", "conv_bias_relu_pad.py").endswith("passed\n")
    (record,) = (tmp_path / "venv").rglob("lightsched-*.dist-info/RECORD")
    added = {line.split("/")[0] for line in record.read_text().splitlines()}
    assert added == {"lightsched", record.parent.name, ".."}  # the last is the command
