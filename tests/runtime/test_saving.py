"""Saved models: round trips, saves that fail, folders that are damaged, and the command line."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
from numpy.testing import assert_array_equal
from runtime import scripts

import lightsched as ls
from lightsched import cli, te
from lightsched.ir import dtypes
from lightsched.runtime import saving

ROOT = Path(__file__).parents[2]
X = np.arange(3 * 20, dtype=np.float16).reshape(3, 20) % 5


def weights(seed):
    return np.random.default_rng(seed).integers(-3, 4, (24, 20)).astype(np.float16)


def dense(seed=0, device="sim", target="sm_80"):
    x, w = te.placeholder((te.var("n"), 20), "float16", "x"), te.placeholder((24, 20), "float16", "w")
    mod = te.function({"x": x, "w": w, "y": ls.ops.dense(x, w * 2)})
    return ls.build(mod, target, device, constants={"w": weights(seed)})


def holds(folder, seed):
    return np.array_equal(ls.Executable.load(folder, "sim")._constants.arrays["w"], weights(seed))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def folder(tmp_path):
    dense().save(tmp_path / "model")
    return tmp_path / "model"


def test_a_process_without_pytorch_tvm_pickle_or_the_scheduler_runs_a_folder(folder, device):
    np.save(folder / "x.npy", X)
    code = f"""
import pickle, sys
sys.modules["torch"] = sys.modules["tvm"] = None
import numpy as np, lightsched as ls
pickle.load = pickle.loads = pickle.Unpickler = sys.modules["lightsched.schedule.driver"]._schedule = None
np.save(sys.argv[1] + "/y.npy", ls.Executable.load(sys.argv[1], {device!r})(np.load(sys.argv[1] + "/x.npy")))
"""
    subprocess.run([sys.executable, "-c", code, folder], cwd=ROOT, check=True)
    assert_array_equal(np.load(folder / "y.npy"), X @ (2 * weights(0)).T)


def test_constants_of_every_type_and_shape_keep_their_bits(tmp_path):
    shapes = [(), (0, 3), (2, 5)]
    given, parameters = {}, {}
    for number, dtype in enumerate(dtypes.STORABLE):
        name, shape, kind = f'../wé "{dtype}"', shapes[number % 3], dtypes.to_numpy(dtype)
        bits = np.random.default_rng(number).integers(0, 2 if dtype == "bool" else 256, (*shape, kind.itemsize))
        given[name] = bits.astype(np.uint8).view(kind).reshape(shape)
        parameters[name] = te.placeholder(shape, dtype, "w")
    mod = te.function(parameters | {"y": te.compute((1,), lambda i: i)})
    exe = ls.build(mod, "sm_80", "sim", constants=given)
    exe.save(tmp_path)
    loaded = ls.Executable.load(tmp_path, "sim")
    assert loaded._program == exe._program
    for name, array in given.items():
        back = loaded._constants.arrays[name]
        assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())
    with safetensors.safe_open(next(tmp_path.glob("*.safetensors")), "np") as file:
        assert file.get_slice('../wé "bfloat16"').get_dtype() == "BF16"


def test_several_functions_and_no_constants(tmp_path):
    exe = ls.build(ls.parse(scripts.module(scripts.ROW_SUMS, scripts.elementwise())), "h100", "sim")
    exe.save(str(tmp_path / "new" / "deep"))
    assert ls.Executable.load(tmp_path / "new/deep", "sim")._program == exe._program
    exe["twice"].save(tmp_path / "new/deep")
    assert ls.Executable.load(tmp_path / "new/deep", "sim")._program == exe["twice"]._program


def test_saving_again_gives_the_same_files_and_keeps_the_users_own(folder):
    (folder / "notes.cu").write_text("mine")
    before = contents(folder)
    dense(1).save(folder)
    assert holds(folder, 1) and len(contents(folder)) == len(before)
    ls.Executable.load(folder, "sim").save(folder)
    dense(0).save(folder)
    assert contents(folder) == before
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1


def test_files_that_are_only_named_like_ours_are_kept(tmp_path):
    mine = {f"{name}.9f86d081884c7d65.{kind}": b"mine" for name in ("a", "constants") for kind in ("cu", "safetensors")}
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    for seed in 0, 1:
        dense(seed).save(tmp_path)
        assert mine.items() <= contents(tmp_path).items()
    assert len(list(tmp_path.glob("*.safetensors"))) == 3


def test_an_index_cannot_have_other_files_deleted(folder):
    mine = [folder.parent / "a.9f86d081884c7d65.cu", folder / "notes.cu"]
    for path in mine:
        path.write_text("mine")
    kernels = dict(zip("abcde", [str(mine[0]), f"../{mine[0].name}", "notes.cu", saving.INDEX, [3]], strict=True))
    index = {"format": saving.FORMAT, "version": 1, "kernels": kernels}
    (folder / saving.INDEX).write_text(json.dumps(index | {"checksum": saving._checksum_of_index(index)}))
    dense(1).save(folder)
    assert holds(folder, 1) and all(path.exists() for path in mine)


def test_a_save_over_a_damaged_index_deletes_nothing(folder):
    before = contents(folder)
    (folder / saving.INDEX).write_text("{")
    dense(1).save(folder)
    assert holds(folder, 1) and before.keys() < contents(folder).keys()


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_save_that_is_killed_at_any_step_leaves_one_model_whole(folder):
    old, new, before, seen = dense(0), dense(1), contents(folder), []

    def save_until(steps):
        def count(event, _):
            nonlocal steps
            if event in ("open", "os.rename", "os.remove", "os.rmdir") and (steps := steps - 1) < 0:
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(count)
        new.save(folder)

    while len(seen) < 200:
        if not (child := os.fork()):
            try:
                save_until(len(seen))
            finally:
                os._exit(0)
        _, status = os.waitpid(child, 0)
        seen.append(0 if holds(folder, 0) else 1)
        assert holds(folder, seen[-1])
        old.save(folder)
        assert contents(folder) == before
        if not status:
            break
    assert seen == sorted(seen) and seen.count(0) > 10 and seen[-1] == 1


@pytest.mark.parametrize("most_bytes", [0, 2000, 100_000])
def test_a_save_that_runs_out_of_room_leaves_the_old_folder(folder, most_bytes):
    resource = pytest.importorskip("resource")
    w = te.placeholder((100_000,), "float32", "w")
    exe = ls.build(te.function([w, w + 1]), "sm_80", "sim", constants={"w": np.ones(100_000, np.float32)})
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(ls.Error, match=r"cannot save to .*model: .*too large"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, limits[1]))
            exe.save(folder)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder) == before


def test_damage_to_any_file_is_named(folder):
    random = np.random.default_rng(0)
    for name, whole in contents(folder).items():
        flipped = []
        for position in random.choice([i for i, byte in enumerate(whole) if chr(byte).isalnum()], 20):
            flipped.append(whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :])
        for damaged in (None, b"", b"[]", whole[: len(whole) // 2], whole + b"x", *flipped):
            (folder / name).unlink() if damaged is None else (folder / name).write_bytes(damaged)
            with pytest.raises(ls.Error, match=name):
                ls.Executable.load(folder, "sim")
        (folder / name).write_bytes(whole)
    assert holds(folder, 0)


def test_what_git_and_editors_do_to_a_folder(folder):
    for path in folder.glob("*.cu"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    index = json.loads((folder / saving.INDEX).read_text())
    (folder / saving.INDEX).write_text(json.dumps(index, indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert holds(folder, 0)
    (folder / index["constants"]).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ls.Error, match="git lfs pull"):
        ls.Executable.load(folder, "sim")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda index: index.update(version=2), "newer lightsched"),
        (lambda index: index["description"].update(version=99), "newer lightsched"),
        (lambda index: index.update(constants=f"../{index['constants']}"), "cannot be one of a model's files"),
        (lambda index: index.update(constants=None), "does not describe"),
    ],
)
def test_an_index_that_is_whole_but_cannot_be_used(folder, change, cause):
    index = json.loads((folder / saving.INDEX).read_text())
    del index["checksum"]
    change(index)
    (folder / saving.INDEX).write_text(json.dumps(index | {"checksum": saving._checksum_of_index(index)}))
    with pytest.raises(ls.Error, match=f"lightsched.json.*{cause}"):
        ls.Executable.load(folder, "sim")


def test_paths_that_are_no_folder(folder):
    for attempt, cause in [
        (lambda: dense().save(folder / saving.INDEX), "it is a file, not a folder"),
        (lambda: dense().save(""), "takes the path of a folder"),
        (lambda: ls.Executable.load(None), "takes the path of a folder"),
        (lambda: ls.Executable.load(folder / "missing"), "missing.lightsched.json.*the folder that Executable.save"),
        (lambda: ls.load(folder), "goes to ls.Executable.load"),
    ]:
        with pytest.raises(ls.Error, match=cause):
            attempt()


def test_the_command_line_takes_a_folder(folder, tmp_path, capsys):
    def command(*words, status=0):
        assert cli.main([words[0], str(folder), *map(str, words[1:])]) == status
        return "".join(capsys.readouterr())

    np.savez(tmp_path / "in.npz", x=X)
    command("run", "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz", "--device", "sim")
    assert_array_equal(np.load(tmp_path / "out.npz")["y"], X @ (2 * weights(0)).T)
    assert "y: float16[5, 24]" in command("run", "--dim", "n=5", "--device", "sim")
    assert "main for sm_80, n = 512" in command("explain")
    launches = json.loads(command("explain", "--dim", "n=3", "--format", "json"))
    assert (launches[-1]["rule"], launches[-1]["operations"]) == ("Matmul", 2 * 3 * 24 * 20)
    profiles = json.loads(command("profile", "--dim", "n=3", "--json"))
    assert [each["name"] for each in profiles] == [each["name"] for each in launches]
    assert "only explain, run and profile" in command("check", status=2)
    assert "scheduled already" in command("run", "--target", "h100", status=2)
    assert "would replace" in command("run", "-o", folder / saving.INDEX, status=2)
    shutil.rmtree(folder)
    folder.mkdir()
    assert "lightsched.json" in command("run", status=2)


def test_the_command_line_goes_on_past_a_refused_function(tmp_path, capsys):
    (tmp_path / "f.py").write_text(scripts.elementwise() + "\n@T.prim_func\ndef broken(x): pass\n")
    assert cli.main(["explain", str(tmp_path / "f.py"), "--target", "sm_80"]) == 2
    out, err = capsys.readouterr()
    assert "twice on sm_80" in out and "'broken' is left out" in err
    assert cli.main(["explain", str(tmp_path / "f.py"), "--target", "sm_80", "--function", "twice"]) == 0
