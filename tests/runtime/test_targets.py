import pickle
import types
from pathlib import Path

import attrs
import pytest
from runtime import scripts
from runtime.cuda_stand_in import A100, H100, T4, Machine
from support import assert_matches_reference

import lightsched as ls
from lightsched.errors import Error
from lightsched.target import cuda_driver as driver
from lightsched.target.arch import Arch
from lightsched.target.gpus import as_target


@pytest.mark.parametrize(
    ("given", "arch", "sms", "shared_per_block"),
    [
        ("sm_75", "sm_75", 40, 65536),
        ("sm_80", "sm_80", 108, 166912),
        ("sm_86", "sm_86", 80, 101376),
        ("sm_87", "sm_87", 16, 166912),
        ("sm_89", "sm_89", 128, 101376),
        ("sm_90", "sm_90", 132, 232448),
        ("sm_90a", "sm_90a", 132, 232448),
        ("sm_100", "sm_100", 148, 232448),
        ("sm_100a", "sm_100a", 148, 232448),
        ("B200", "sm_100a", 148, 232448),
        ("b300", "sm_103a", 148, 232448),
        ("RTX 5080", "sm_120a", 170, 101376),
        ("RTX PRO 6000", "sm_120a", 188, 101376),
        ("sm_120", "sm_120", 170, 101376),
        ("H100", "sm_90a", 132, 232448),
        ("h100-pcie", "sm_90a", 114, 232448),
        ("h200", "sm_90a", 132, 232448),
        ("RTX 4090", "sm_89", 128, 101376),
        ("nvidia/nvidia-a10", "sm_86", 72, 101376),
        ("nvidia/nvidia-a10g", "sm_86", 80, 101376),
        ("nvidia/geforce-rtx-2080-ti", "sm_75", 40, 65536),
        ("nvidia/jetson-agx-orin-32gb", "sm_87", 16, 166912),
        ("cuda -arch=sm_86 -max_shared_memory_per_block=49152", "sm_86", 80, 101376),
        ("cuda -arch=sm_86 -max_shared_memory_per_block=65536", "sm_86", 80, 65536),
        ({"kind": "cuda", "arch": "sm_90", "max_shared_memory_per_block": 49152}, "sm_90a", 132, 232448),
        ({"arch": "sm_89", "l2_cache_size_bytes": 48 << 20}, "sm_89", 58, 101376),
        ({"arch": "sm_100f"}, "sm_100", 148, 232448),
        ('{"kind": "cuda", "arch": "sm_89"}', "sm_89", 128, 101376),
        ({"tag": "nvidia/nvidia-l4", "arch": "sm_89"}, "sm_89", 58, 101376),
        ({"arch": "sm_75", "max_shared_memory_per_block": 10**6}, "sm_75", 40, 65536),
        (types.SimpleNamespace(export=lambda: {"kind": "cuda", "arch": "sm_80"}), "sm_80", 108, 166912),
    ],
)
def test_ways_to_name_a_target(given, arch, sms, shared_per_block):
    target = as_target(given)
    assert (target.arch, target.sms, target.shared_per_block) == (arch, sms, shared_per_block)
    assert target.has("wgmma") == (arch == "sm_90a")
    assert target.has("tcgen05") == (arch in ("sm_100a", "sm_103a"))
    assert target.has("cp.async") == target.has("bfloat16") == (arch != "sm_75")
    assert as_target(target) is target


def test_every_tag_of_tvm_means_the_same_as_a_name_and_as_an_object():
    tvm = pytest.importorskip("tvm")
    tags = {tag: each for tag, each in tvm.target.list_tags().items() if each.kind.name == "cuda"}
    capabilities = {tag: int(each.attrs["arch"][3:].rstrip("a")) for tag, each in tags.items()}
    supported = [tag for tag in tags if capabilities[tag] >= 75]
    assert len(supported) > 30
    for tag in supported:
        named = as_target(tag)
        assert named.capability == capabilities[tag], tag
        assert as_target(tvm.target.Target({"tag": tag})) == named, tag
        for forgetful in map(as_target, (tags[tag], str(tags[tag]))):
            assert (forgetful.arch, forgetful.shared_per_block) == (named.arch, named.shared_per_block), tag
    for tag in "nvidia/nvidia-a100", "nvidia/nvidia-h100", "nvidia/nvidia-b100", "nvidia/geforce-rtx-5060-ti":
        assert attrs.evolve(as_target(tags[tag]), name="") == attrs.evolve(as_target(tag), name="")


def test_a_dict_lowers_the_thread_limit():
    assert as_target({"arch": "sm_80", "max_threads_per_block": 512, "max_num_threads": 256}).threads_per_block == 256


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("sm_70", "too old"),
        ("sm_81", "unknown target 'sm_81'.*sm_90a.*h100"),
        ("sm_80a", "unknown target"),
        ("llvm", "unknown target"),
        ("", "unknown target"),
        ("{", "not valid JSON"),
        (80, "not int"),
        ({"kind": "metal"}, "only CUDA"),
        ({"arch": "gfx90a"}, "must look like"),
        ({"arch": "sm_80", "max_num_threads": 0}, "positive integer"),
        ({"arch": "sm_80", "thread_warp_size": 64}, "is 32"),
    ],
)
def test_bad_targets(given, message):
    with pytest.raises(Error, match=message):
        as_target(given)


@pytest.mark.parametrize("changes", [{"sms": 0}, {"sms": 1.5}, {"arch": "sm_80 -G"}, {"clock_hz": float("nan")}])
def test_a_target_made_by_the_user_is_checked(changes):
    with pytest.raises(Error, match=next(iter(changes))):
        attrs.evolve(as_target("a100"), **changes)


def test_cuda_is_the_current_gpu_or_else_an_a100(monkeypatch):
    Machine([]).install(monkeypatch)
    assert as_target("cuda") == as_target("a100")
    machine = Machine([A100, H100 | {"sms": 114}, T4 | {"major": 13, "minor": 0}]).install(monkeypatch)
    assert as_target("cuda").memory_bandwidth == pytest.approx(2039e9, rel=1e-3)
    machine.cupy.cuda.runtime.setDevice(1)
    assert (as_target("cuda").arch, as_target("cuda").sms) == ("sm_90a", 114)
    machine.cupy.cuda.runtime.setDevice(2)
    assert (as_target("cuda").arch, as_target("cuda").shared_per_block) == ("sm_130", 65536)


@pytest.mark.parametrize(("major", "minor", "arch"), [(10, 0, "sm_100a"), (10, 3, "sm_103a"), (12, 0, "sm_120a")])
def test_cuda_on_a_blackwell_takes_the_suffix(major, minor, arch, monkeypatch):
    Machine([H100 | {"major": major, "minor": minor}]).install(monkeypatch)
    assert as_target("cuda").arch == arch


def test_an_h200_by_name_has_the_rates_of_one_that_is_present(monkeypatch):
    Machine([H100 | {"clock_khz": 1980000, "l2_bytes": 60 << 20}]).install(monkeypatch)
    present, named = as_target("cuda"), as_target("h200")
    for figure in "l2_bytes", "clock_hz", "tensor_flops", "fma_flops":
        assert getattr(named, figure) == pytest.approx(getattr(present, figure))
    assert named.tensor_flops / named.sms / named.clock_hz == pytest.approx(4096, rel=1e-3)


def test_each_attribute_of_a_gpu_is_asked_for_by_its_own_name(monkeypatch):
    numbers = {field.name: number for number, field in enumerate(attrs.fields(driver.Gpu))} | {"name": "A GPU"}
    Machine([numbers | {"clock_khz": None}]).install(monkeypatch)
    assert attrs.asdict(driver.current_gpu()) == numbers | {"clock_khz": 0}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_schedules_keep_to_a_dicts_limits(arch, device):
    target = {"arch": arch, "max_shared_memory_per_block": 32768, "max_num_threads": 128}
    mod = ls.parse(scripts.module(scripts.matmul(256, 256, 256), scripts.ROW_SUMS, scripts.elementwise()))
    for launch in assert_matches_reference(mod, device, target).report():
        assert launch["shared_bytes"] <= 32768 and launch["block"][0] <= 128


def test_a_name_given_to_the_target_class_is_refused():
    with pytest.raises(ls.Error, match="pass 'a100' itself"):
        ls.Target("a100")


def test_a_target_that_the_first_release_pickled_opens():
    target = pickle.loads((Path(__file__).parent / "stored" / "version_1_target.pickle").read_bytes())
    assert target == attrs.evolve(as_target("a100"), memory_bytes=None) == pickle.loads(pickle.dumps(target))


@pytest.mark.parametrize(("name", "capabilities"), [("sm_89", [89, 90, 100]), ("sm_90", [90, 100]), ("sm_90a", [90])])
def test_only_code_without_a_suffix_runs_on_later_gpus(name, capabilities):
    assert [each for each in (80, 89, 90, 100) if Arch.named(name).runs_on(each)] == capabilities
