"""The CuPy device, against the strict stand-in."""

import gc
import pickle
import runpy
import sys
import tempfile
import threading
import types
import warnings
from pathlib import Path

import attrs
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from runtime import small_programs as programs
from runtime.cuda_stand_in import A100, H100, T4, Machine
from runtime.small_programs import values

from lightsched.errors import Error
from lightsched.runtime import strided
from lightsched.runtime.executable import Executable
from lightsched.tools import probes

A, B = values(seed=1), values(seed=2)


@pytest.fixture
def machine(monkeypatch):
    return Machine([A100, A100]).install(monkeypatch, torch=True)


def on_gpu(machine, array):
    return machine.cupy.empty(array.shape, array.dtype).poke(array)


def tensor(machine, array, gpu=0):
    return machine.torch.empty(array.shape, dtype=getattr(machine.torch, array.dtype.name), device=gpu).poke(array)


def copies(machine):
    return sum(name == strided.KERNEL for name, _, _ in machine.launches)


def test_numpy_arrays_go_to_the_gpu_and_come_back(machine):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = programs.chain("auto")(np.asfortranarray(A), B)
    assert type(result) is np.ndarray and len(machine.launches) == 5
    assert_array_equal(result, programs.chain_result(A, B))


def test_cupy_arrays_are_neither_copied_nor_waited_for(machine):
    a, b = on_gpu(machine, A), on_gpu(machine, B)
    before = machine.allocations
    result = programs.add("gpu")(a, b)
    assert type(result) is machine.cupy.ndarray
    assert (machine.synchronisations, machine.allocations - before, len(machine.launches)) == (0, 1, 1)
    assert_array_equal(result.get(), A[::-1] + B)


def test_out_is_reused_and_returned(machine):
    exe, (a, b, y) = programs.add("gpu"), (on_gpu(machine, x) for x in (A, B, A))
    before = machine.allocations
    assert exe(a, b, out=y) is y and machine.allocations == before
    assert_array_equal(y.get(), A[::-1] + B)


def test_one_build_serves_every_size_and_skips_empty_launches(machine):
    exe = programs.chain("gpu")
    for n in (0, 1, 33, 1, 0):
        machine.launches.clear()
        assert_array_equal(
            exe(on_gpu(machine, A[:n]), on_gpu(machine, B[:n])).get(), programs.chain_result(A[:n], B[:n])
        )
        assert len(machine.launches) == (5 if n else 0)
    assert exe(A[:0], B[:0]).shape == (0, 4)


def test_scalars_are_passed_in_their_own_type_and_are_not_cached(machine):
    exe, state, b = programs.update("gpu"), on_gpu(machine, A), on_gpu(machine, B)
    for factor in (2, 0.5):
        assert_array_equal(exe(state, b, factor)[1].get(), B * factor)
    with pytest.raises(Error, match="n = 39 as given"):
        exe(39, state, b, 1.0)


@pytest.mark.parametrize("index", [np.s_[:], np.s_[::-1]])
def test_an_update_in_place_returns_a_new_array_unless_out_is_that_array(machine, index):
    exe, state, b = programs.update("gpu"), on_gpu(machine, A)[index], on_gpu(machine, B)
    assert_array_equal(exe(state, b, 1.0)[0].get(), A[index][::-1] + B)
    assert_array_equal(state.get(), A[index])
    assert exe(state, b, 1.0, out={"state": state})[0] is state
    assert_array_equal(state.get(), A[index][::-1] + B)


VIEWS = {
    "transposed": ((4, 40), lambda x: x.T),
    "every other row": ((80, 4), lambda x: x[::2]),
    "reversed": ((40, 4), lambda x: x[::-1, ::-1]),
    "columns": ((40, 9), lambda x: x[:, 3:7]),
    "rank three": ((4, 3, 41), lambda x: x[:, 1, 1:].T),
}


@pytest.mark.parametrize("kind", VIEWS)
def test_strided_views_are_read_and_written(machine, kind):
    shape, view = VIEWS[kind]
    whole = values(shape, seed=3)
    exe, array, b = programs.add("gpu"), on_gpu(machine, whole), on_gpu(machine, B)
    assert_array_equal(exe(view(array), b).get(), view(whole)[::-1] + B)
    exe(on_gpu(machine, A), b, out=view(array))
    view(whole)[...] = A[::-1] + B
    assert_array_equal(array.get(), whole)
    assert copies(machine) == 2


def test_only_a_misaligned_view_of_a_known_layout_costs_a_copy(machine):
    flat = values(200)
    exe, array, b = programs.add("gpu"), on_gpu(machine, flat), on_gpu(machine, B)
    for start, expected_copies in ((4, 0), (1, 1), (8, 1)):
        view = array._derive(array._view[start : start + 160].reshape(40, 4))
        assert_array_equal(exe(view, b).get(), flat[start : start + 160].reshape(40, 4)[::-1] + B)
        assert copies(machine) == expected_copies


def test_a_broadcast_view_is_an_input_but_not_an_output(machine):
    row, b = on_gpu(machine, A[0]), on_gpu(machine, B)
    view = row._derive(np.broadcast_to(row._view, (40, 4)))
    assert_array_equal(programs.add("gpu")(view, b).get(), A[0] + B)
    with pytest.raises(Error, match="overlaps itself"):
        programs.add("gpu")(b, b, out=view)


def test_overlaps_are_refused_before_any_launch(machine):
    exe, both, b = programs.add("gpu"), on_gpu(machine, values((80, 4))), on_gpu(machine, B)
    exe(both[:40], b, out=both[40:])  # the plan is now known, and only addresses differ
    machine.launches.clear()
    for first, out in ((both[:40], both[:40]), (both[:40], both[39:79]), (both[39:79], both[:40]), (b, b[::-1])):
        with pytest.raises(Error, match="'y' overlaps the input 'a'"):
            exe(first, b, out=out)
    with pytest.raises(Error, match="'scaled' overlaps the output 'state'"):
        programs.update("gpu")(b, b, 1.0, out=(both[:40], both[1:41]))
    with pytest.raises(Error, match="'state' overlaps the input 'state'"):
        programs.update("gpu")(both[:40], b, 1.0, out={"state": both[1:41]})
    with pytest.raises(Error, match="'state' overlaps the input 'b'"):
        programs.update("gpu")(b, b, 1.0, out={"state": b})
    assert not machine.launches


def test_interleaved_views_do_not_overlap(machine):
    whole = values((40, 8))
    array = on_gpu(machine, whole)
    programs.add("gpu")(array[:, :4], on_gpu(machine, B), out=array[:, 4:])
    assert_array_equal(array.get()[:, 4:], whole[::-1, :4] + B)


def test_bad_arrays_are_refused_before_any_launch(machine):
    exe, a = programs.add("gpu"), on_gpu(machine, A)
    exe(a, tensor(machine, B))
    machine.launches.clear()
    for arguments, message in [
        ((a, B), "'a' is on GPU 0 and 'b' is on the host"),
        ((A, a), "'a' is on the host and 'b' is on GPU 0"),
        ((a, tensor(machine, B, gpu=1)), "'b' is on GPU 1"),
        ((a, a[1:]), r"'b' must have shape \(n, 4\), not \(39, 4\), where n = 40 from 'a'"),
        ((a, on_gpu(machine, B.astype("float16"))), "'b' must be float32, not float16"),
        ((a, [1.0]), "not list"),
        ((a, None), "not None"),
    ]:
        with pytest.raises(Error, match=message):
            exe(*arguments)
    with pytest.raises(Error, match="take host arrays"):
        programs.add("sim")(a, a)
    assert not machine.launches


def test_a_call_runs_on_its_inputs_gpu_and_leaves_the_current_one_alone(machine):
    exe = programs.chain("gpu")
    machine.contexts.add(0)  # as if another thread had used it
    for gpu in (1, 0, 1):
        result = exe(tensor(machine, A, gpu), tensor(machine, B, gpu))
        assert (machine.launches[-1][1], result.get_device(), machine.thread.gpu) == (gpu, gpu, 0)
        machine.synchronise(0, gpu)
        assert_array_equal(result.peek(), programs.chain_result(A, B))


def test_a_call_creates_no_context_on_a_gpu_that_is_not_in_use(machine):
    exe = programs.chain("gpu")
    for _ in range(2):
        result = exe(tensor(machine, A, 1), tensor(machine, B, 1))
        machine.synchronise(0, 1)
        assert_array_equal(result.peek(), programs.chain_result(A, B))
    assert machine.contexts == {1}


def test_the_current_stream_of_the_callers_library_is_used(machine):
    exe, ours, theirs = programs.add("gpu"), machine.cupy.cuda.Stream(), machine.torch.cuda.Stream()
    with ours, machine.torch.cuda.stream(theirs):
        exe(on_gpu(machine, A), on_gpu(machine, B))
        result = exe(tensor(machine, A), on_gpu(machine, B))
    assert [stream for _, _, stream in machine.launches] == [ours.ptr, theirs.cuda_stream]
    assert type(result) is machine.torch.Tensor


@pytest.mark.parametrize("make", [on_gpu, tensor, lambda machine, array: array])
def test_stream_takes_either_librarys_streams_and_raw_handles(machine, make):
    exe, ours, theirs = programs.chain("gpu"), machine.cupy.cuda.Stream(), machine.torch.cuda.Stream()
    for stream, handle in ((ours, ours.ptr), (theirs, theirs.cuda_stream), (ours.ptr, ours.ptr), (0, 0)):
        machine.launches.clear()
        exe(make(machine, A), make(machine, B), stream=stream)
        assert {used for _, _, used in machine.launches} == {handle}
    with pytest.raises(Error, match="stream= takes"):
        exe(make(machine, A), make(machine, B), stream="default")
    with pytest.raises(Error, match="belongs to GPU 0, but the arrays are on GPU 1"):
        exe(tensor(machine, A, 1), tensor(machine, B, 1), stream=ours)


@pytest.mark.parametrize("make", [on_gpu, tensor])
def test_calls_in_flight_on_two_streams_have_their_own_workspaces(machine, make):
    exe, a, b = programs.chain("gpu"), make(machine, A), make(machine, B)
    first, second = exe(a, b, stream=machine.cupy.cuda.Stream()), exe(b, a, stream=machine.cupy.cuda.Stream())
    machine.interleave()
    assert_array_equal(first.peek(), programs.chain_result(A, B))
    assert_array_equal(second.peek(), programs.chain_result(B, A))


def test_threads_may_share_a_function_and_a_stream(machine):
    exe, results, start = programs.chain("gpu"), {}, threading.Barrier(4)
    arrays = {seed: on_gpu(machine, values(seed=seed)) for seed in range(4)}

    def work(seed):
        start.wait()
        results[seed] = [exe(arrays[seed], arrays[seed]) for _ in range(5)]

    threads, interval = [threading.Thread(target=work, args=(seed,)) for seed in arrays], sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    for seed in arrays:
        for result in results[seed]:
            assert_array_equal(result.get(), programs.chain_result(values(seed=seed), values(seed=seed)))


def test_a_captured_call_replays_and_keeps_its_workspace(machine):
    exe, stream = programs.chain("gpu"), machine.cupy.cuda.Stream()
    a, b = on_gpu(machine, A), on_gpu(machine, B)
    with stream:
        stream.begin_capture()
        result = exe(a, b)
        with pytest.raises(Error, match="cannot be captured"):
            exe(A, B)
        graph = stream.end_capture()
        size = exe._gpu._prepared.popitem()[1].plan.workspace_bytes
        del exe
        gc.collect()
        bystander = on_gpu(machine, np.zeros(size, np.uint8))  # the pool's next block of the workspace's size
        a.poke(B)
        graph.launch(stream)
        assert_array_equal(result.get(), programs.chain_result(B, B))
        assert not bystander.get().any()


def test_any_dlpack_array_is_taken_on_the_calls_stream_and_returned_in_kind(machine):
    streams = []

    @attrs.define
    class Foreign:
        array: object

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

        def __dlpack__(self, stream):
            streams.append(stream)
            return self.array

        def __array_namespace__(self):
            return types.SimpleNamespace(from_dlpack=Foreign)

    exe, stream = programs.add("gpu"), machine.cupy.cuda.Stream()
    a, b, y = (Foreign(on_gpu(machine, array)) for array in (A, B, B))
    result = exe(a, b, stream=stream)
    stream.synchronize()
    assert type(result) is Foreign and streams == [stream.ptr] * 2 and not copies(machine)
    assert_array_equal(result.array.peek(), A[::-1] + B)
    assert exe(a, b, out=y) is y
    assert_array_equal(y.array.get(), A[::-1] + B)


@pytest.mark.parametrize("make", [on_gpu, tensor])
def test_bfloat16(machine, make):
    x = values(50).astype(ml_dtypes.bfloat16)
    result = programs.copy_bfloat16("gpu")(make(machine, x)[1:])
    machine.synchronise(0)
    assert result.peek().dtype == x.dtype and result.peek().tobytes() == x[1:].tobytes()


def test_source_is_compiled_for_the_gpu_at_hand(monkeypatch):
    for gpu in (H100, T4):  # the stand-in loads no cubin of another architecture
        Machine([gpu]).install(monkeypatch)
        assert_array_equal(programs.add("gpu")(A, B), A[::-1] + B)


def test_shared_memory_is_opted_into_or_refused(monkeypatch):
    Machine([A100]).install(monkeypatch)
    large, smaller = programs.add("gpu", shared_bytes=100_000), programs.add("gpu", shared_bytes=60_000)
    for exe in (large, smaller, large):
        assert_array_equal(exe(A, B), A[::-1] + B)
    machine = Machine([T4]).install(monkeypatch)
    with pytest.raises(Error, match=r"Tesla T4.*needs 100000 bytes of shared memory and the GPU has 65536"):
        programs.add("gpu", shared_bytes=100_000)(A, B)
    assert not machine.launches


def test_a_gpu_without_the_instructions_is_refused(machine):
    with pytest.raises(Error, match=r"A100.*cannot run this schedule for sm_90a"):
        Executable(probes.last_rows(), "gpu")(np.zeros((8, 64), np.float16))
    assert not machine.launches


def test_kernels_load_with_no_disk_to_write_to(machine, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert_array_equal(programs.add("gpu")(A, B), A[::-1] + B)
    assert not machine.modules


def test_a_function_that_has_run_still_pickles(machine):
    exe = programs.chain("gpu")
    exe(A, B)
    assert_array_equal(pickle.loads(pickle.dumps(exe))(A, B), programs.chain_result(A, B))


@pytest.mark.parametrize(
    ("machine_options", "reason"),
    [
        ({"gpus": []}, "sees no GPU"),
        ({"gpus": [T4 | {"name": "V100", "minor": 0}]}, "older than sm_75"),
        ({"driver_version": 11080}, "driver supports CUDA 11"),
    ],
)
def test_the_fall_back_to_the_simulator_is_announced(monkeypatch, machine_options, reason):
    Machine(**machine_options).install(monkeypatch)
    with pytest.warns(RuntimeWarning, match=f"{reason}.*simulator") as caught:
        assert_array_equal(programs.add("auto")(A, B), A[::-1] + B)
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(Error, match=f"cannot use a GPU: .*{reason}"):
        programs.add("gpu")(A, B)


@pytest.mark.parametrize("driver_version", [13000, 13020])
def test_tensor_maps_are_encoded_once_per_buffer_with_the_old_drivers_bit_cleared(monkeypatch, driver_version):
    machine = Machine([H100], driver_version).install(monkeypatch)
    exe = Executable(probes.last_rows(), "gpu")
    hosts = [values((rows, 64), seed).astype(np.float16) for seed, rows in enumerate((20, 20, 1100))]
    arrays = [on_gpu(machine, host) for host in hosts]
    for host, array in [*zip(hosts, arrays, strict=True)] * 2:
        assert_array_equal(exe(array).get(), host[-8:])
    assert machine.encoded_maps == [array.data.ptr for array in arrays]


def test_the_stand_ins_offer_nothing_that_the_real_libraries_lack():
    def check(fake, real, path):
        for name in vars(fake):
            if not name.startswith("_") and name != "peek":
                assert hasattr(real, name), f"{path}.{name}"
                if isinstance(getattr(fake, name), type | types.SimpleNamespace):
                    check(getattr(fake, name), getattr(real, name), f"{path}.{name}")

    machine = Machine()
    check(machine.cupy, pytest.importorskip("cupy"), "cupy")
    check(machine.torch, pytest.importorskip("torch"), "torch")


def test_the_overhead_benchmark_runs():
    measure = runpy.run_path(str(Path(__file__).parents[2] / "bench/static/call_overhead.py"))["measure"]
    times = measure(calls_per_round=2, rounds=1)
    assert len(times) >= 5 and all(microseconds > 0 for microseconds in times.values())
