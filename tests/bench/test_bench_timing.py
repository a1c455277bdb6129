import contextlib
import inspect
import math
from types import SimpleNamespace

import pytest

import lightsched as ls
from bench.report.results import COMPILED, EAGER, OURS, Job
from bench.workloads.products import Gemm
from tests.bench.stand_ins import ADD_SILU, GEMM, SMALL, CpuDevice

torch = pytest.importorskip("torch")

from bench.gpu import device, operators  # noqa: E402
from bench.gpu.session import Session  # noqa: E402
from bench.gpu.timing import Effort, Entry, check, measure  # noqa: E402

X = torch.arange(1.0, 65.0)
QUICK = Effort(most_sets=2, least_calls=1)


def doubling(factor=2, note=""):
    return Entry(lambda inputs: lambda: inputs[0] * factor, X * 2, 1e-3, note)


def test_check_sees_one_wrong_element_nan_and_a_wrong_shape():
    expected = torch.ones(1_000_000)
    assert check(expected * 1.0005, expected, 1e-3) == (pytest.approx(5e-4, rel=1e-3), True)
    assert not check(expected * 1.002, expected, 1e-3)[1]
    assert not check(expected[:1], expected, 1e-3)[1]
    for bad in (1.5, math.nan):
        got = expected.clone()
        got[7] = bad
        assert not check(got, expected, 1e-3)[1]
    assert not check(torch.tensor([2**30 + 1]), torch.tensor([2**30]), 0.0)[1]
    assert check(torch.zeros(3), torch.zeros(3), 0.0) == (0.0, True)


def test_the_time_is_the_median_per_call_after_warming_up():
    # One sample sizes the rest. Of those nine, the first three are the warm-up.
    times = [1.0, 9.0, 9.0, 9.0, 0.016, 0.032, 0.032, 0.032, 0.048, 5.0]
    result = measure(CpuDevice(l2_bytes=1, times=times), doubling(), [X], Effort())
    assert (result.status, result.rotated_sets, result.bytes) == ("ok", 2, 512)
    assert result.microseconds == pytest.approx(0.032 / 16 * 1e6)
    assert result.spread == pytest.approx((0.044 - 0.032) / 0.032)


@pytest.mark.parametrize(("l2_bytes", "sets", "beyond"), [(1700, 10, True), (10**6, 256, False)])
def test_buffers_rotate_beyond_the_l2(l2_bytes, sets, beyond):
    addresses = []

    def bind(inputs):
        return lambda: addresses.append(inputs[0].data_ptr()) or inputs[0] * 2

    result = measure(CpuDevice(l2_bytes), Entry(bind, X * 2, 0.0), [X], Effort())
    assert (result.rotated_sets, result.beyond_l2) == (sets, beyond)
    assert len(set(addresses[1 : sets + 1])) == sets


def test_a_wrong_result_is_never_timed():
    result = measure(CpuDevice(times=()), doubling(3), [X], QUICK)
    assert (result.status, result.microseconds, result.error) == ("wrong", None, pytest.approx(0.5))


def test_a_launch_that_escapes_the_graph_is_caught():
    leaky = CpuDevice()
    leaky.capture = lambda run: run() or SimpleNamespace(replay=lambda: None)
    result = measure(leaky, doubling(), [X], QUICK)
    assert result.status == "wrong" and "graph" in result.note


def test_a_kernel_that_writes_nothing_is_caught(monkeypatch):
    monkeypatch.setattr(ls, "build", lambda schedule, device: lambda *inputs, out: None)
    for workload in (ADD_SILU, Gemm("integers", 17, 8, 8, dtype="int8")):
        assert Session("sm_80", CpuDevice, QUICK)(Job(workload, OURS))[0].status == "wrong"


@pytest.mark.parametrize(
    ("kinds", "usable", "outcome"),
    [
        (["slow", "broken", "quick"], True, ("ok", "quick")),
        (["slow", "wrong"], True, ("wrong", "wrong")),
        (["broken", "quick"], False, ("failed", "ZeroDivisionError")),
        ([], True, ("none", "")),
    ],
)
def test_the_best_entry_stands_for_a_contender(monkeypatch, kinds, usable, outcome):
    entries = {"slow": doubling(note="slow"), "quick": doubling(note="quick"), "wrong": doubling(3)}
    entries["broken"] = Entry(lambda inputs: 1 / 0, X, 0.0)
    case = SimpleNamespace(inputs=[X], entries=lambda contender, choice: [entries[kind] for kind in kinds])
    monkeypatch.setattr("bench.gpu.session.OperatorCase", lambda *arguments: case)
    stand_in = CpuDevice(times=[2.0] * 10 + [1.0] * 10)
    stand_in.usable = usable
    result, goes_on = Session("sm_80", lambda: stand_in, QUICK)(Job(GEMM, EAGER))
    assert (result.status, goes_on) == (outcome[0], usable) and outcome[1] in result.note


def test_every_chain_is_one_graph_for_torch_compile():
    session = Session("sm_80", CpuDevice, QUICK)
    for workload in SMALL:
        result, _ = session(Job(workload, COMPILED))
        assert result.status == "ok", (workload.name, result.note)


def test_candidates_are_other_tiles_and_end(monkeypatch):
    monkeypatch.setattr(ls, "build", lambda schedule, device: None)
    case = operators.OperatorCase(Gemm("gemm", 256, 256, 256), CpuDevice(), "sm_80")
    assert len({case.entries(OURS, choice)[0].note for choice in range(10)}) == 10
    assert case.entries(OURS, 1000) == []
    assert operators.OperatorCase(ADD_SILU, CpuDevice(), "sm_80").entries(OURS, 1) == []


@pytest.fixture
def cuda(monkeypatch):
    """torch.cuda as a log of calls, each checked against the real one's signature."""
    log, real = [], torch.cuda

    def fake(name, make, like=None):
        signature = inspect.signature(like or getattr(real, name))
        monkeypatch.setattr(
            real, name, lambda *args, **kwargs: signature.bind(*args, **kwargs) and make(*args, **kwargs)
        )

    @contextlib.contextmanager
    def inside(what):
        log.append(what)
        yield
        log.append("end")

    def event(enable_timing):
        note = {name: (lambda name=name: log.append(name)) for name in ("record", "synchronize")}
        return SimpleNamespace(**note, elapsed_time=lambda end: 2.5)

    fake("is_available", lambda: True)
    fake("current_device", lambda: 0)
    fake("get_device_properties", lambda ordinal: SimpleNamespace(name="Card", L2_cache_size=99))
    fake("synchronize", lambda: log.append("wait"))
    fake("Stream", lambda: "side")
    fake("stream", lambda stream: inside(f"on {stream}"))
    fake("CUDAGraph", lambda: SimpleNamespace(replay=lambda: log.append("replay")))
    fake("graph", lambda graph, stream: inside(f"capture on {stream}"))
    fake("Event", event)
    for flag in ("benchmark", "allow_tf32"):
        monkeypatch.setattr(torch.backends.cudnn, flag, getattr(torch.backends.cudnn, flag))
    return log


def test_cuda_warms_the_stream_that_it_captures_and_times_with_events(cuda):
    gpu = device.Cuda()
    graph = gpu.capture(lambda: cuda.append("run"))
    assert cuda == ["wait", "on side", "run", "end", "capture on side", "run", "end"]
    cuda.clear()
    assert gpu.seconds(graph) == 2.5e-3
    assert cuda == ["replay", "record", "replay", "record", "synchronize"]
    assert (gpu.name, gpu.l2_bytes, gpu.is_usable()) == ("Card", 99, True)


def test_cuda_is_given_up_after_a_broken_capture_or_a_fault(cuda, monkeypatch):
    def fault():
        raise RuntimeError("CUDA error")

    gpu = device.Cuda()
    with pytest.raises(RuntimeError):
        gpu.capture(lambda: "capture on side" in cuda and fault())
    assert not gpu.is_usable()
    monkeypatch.setattr(torch.cuda, "synchronize", fault)
    assert not device.Cuda().is_usable()


def test_a_cpu_build_of_pytorch_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ls.Error, match="needs its CUDA build"):
        device.Cuda()
