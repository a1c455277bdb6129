"""Inputs whose values are given once."""

import gc
import pickle

import numpy as np
import pytest
from kernel_cases import assert_exact, free_launches, labels_of, small_integers
from numpy.testing import assert_array_equal
from runtime.cuda_stand_in import A100, Machine

import lightsched as ls
from lightsched import ops, te
from lightsched.runtime import sim


def convolution(batch=1):
    x, w = te.placeholder((batch, 8, 6, 6), "float16", "x"), te.placeholder((16, 8, 3, 3), "float16", "w")
    return te.function([x, w, ops.conv2d(x, w, padding=1, name="y")])


def centred(rows=4):
    """`w` is read only ahead of calls, and `b` only by calls."""
    x, w = te.placeholder((rows, 8), "float32", "x"), te.placeholder((5, 8), "float32", "w")
    b, r = te.placeholder((8,), "float32", "b"), te.reduce_axis((0, 5))
    total = te.compute((8,), lambda j: te.sum(w[r, j], r), "total")
    return te.function([x, w, b, te.compute((rows, 8), lambda i, j: x[i, j] * b[j] - total[j], "y")])


def built(module, names, device="sim", target="sm_80", dims=None):
    """The executable, the inputs of a call, and the expected output."""
    inputs = small_integers(module, dims)
    (expected,) = ls.reference(module, inputs).values()
    exe = ls.build(module, target, device, constants={name: inputs.pop(name) for name in names})
    return exe, inputs, expected


def setup_labels(schedule):
    return [each.launch.label for each in schedule.functions[0].setup]


def test_weights_are_packed_once_and_not_in_the_report(device, monkeypatch):
    schedule = ls.apply_default_schedule(convolution(), free_launches(), constants=["w"])
    assert (setup_labels(schedule), labels_of(schedule)) == (["repack"], ["repack", "matmul"])
    assert "Once, on the constants" in schedule.explain()
    assert schedule.workspace_bytes() < ls.apply_default_schedule(convolution(), free_launches()).workspace_bytes()

    launched, launch = [], sim.SimulatedCall.launch
    monkeypatch.setattr(sim.SimulatedCall, "launch", lambda call, step: launched.append(step) or launch(call, step))
    exe, inputs, expected = built(convolution(), ["w"], device, free_launches())
    for _ in range(3):
        assert_array_equal(exe(inputs["x"]), expected)
    assert len(launched) == (1 + 3 * 2 if device == "sim" else 0)


def test_values_are_copied_and_survive_a_pickle(device):
    inputs = small_integers(centred())
    expected, x = ls.reference(centred(), inputs)["y"], inputs.pop("x")
    inputs["w"] = np.asfortranarray(inputs["w"])
    exe = ls.build(centred(), device=device, constants=inputs)
    inputs["w"][:], inputs["b"][:] = 7, 7
    assert_array_equal(exe(x), expected)
    assert_array_equal(pickle.loads(pickle.dumps(exe))(x=x), expected)


def test_kernels_for_other_sizes_share_the_setup(device):
    module = convolution(te.var("n"))
    schedule = assert_exact(module, device, free_launches(), dims=[{"n": 1}, {"n": 5}], constants=["w"])
    assert setup_labels(schedule) == ["repack"]
    assert all("w" not in [b.name for b in each.launch.buffers] for each in schedule.functions[0].launches)


def test_zero_point_sums_and_the_search_for_infinite_weights_run_once(device):
    x, w = te.placeholder((20, 32), "uint8", "x"), te.placeholder((24, 32), "int8", "w")
    k = te.reduce_axis((0, 32))
    y = te.compute((20, 24), lambda i, j: te.sum((x[i, k].astype("int32") - 9) * w[j, k].astype("int32"), k), "y")
    schedule = assert_exact(te.function([x, w, y]), device, constants=["w"])
    assert (len(setup_labels(schedule)), labels_of(schedule)) == (1, ["matmul"])

    x, w = te.placeholder((1, 4, 4, 8), "float16", "x"), te.placeholder((8, 4, 4, 8), "float16", "w")
    module = te.function([x, w, ops.conv_transpose(x, w, 2, 1, layout="NHWC")])
    weights = small_integers(module)["w"]
    weights[1, 2, 3, 4] = np.inf
    schedule = assert_exact(module, device, inputs={"w": weights}, constants=["w"])
    assert setup_labels(schedule) and labels_of(schedule) == ["matmul"]


def test_stages_are_stored_ahead_unless_that_would_enlarge_the_weights():
    def derived(dtype, convert):
        x, w = te.placeholder((32, 64), "float16", "x"), te.placeholder((32, 64), dtype, "w")
        module = te.function([x, w, ops.dense(x, te.compute(w.shape, lambda *i: convert(w[i]), "converted"))])
        return {buffer.name for buffer in ls.apply_default_schedule(module, constants=["w"]).functions[0].derived}

    assert derived("float32", lambda value: value.astype("float16")) == {"converted"}
    assert "converted" not in derived("int8", lambda value: value.astype("float16") * 0.5)
    assert not derived("float16", lambda value: value)


def test_rounding_is_that_of_a_call(device):
    x, w = te.placeholder((4, 40), "float16", "x"), te.placeholder((40,), "float16", "w")
    scale = te.compute((40,), lambda j: te.rsqrt(w[j] * w[j] + 0.3), "scale")
    module, random = te.function([x, w, x * scale]), np.random.default_rng(0)
    x, w = (random.normal(size=shape).astype(np.float16) for shape in ((4, 40), 40))
    assert ls.apply_default_schedule(module, constants=["w"]).functions[0].setup
    assert_array_equal(ls.build(module, device=device, constants={"w": w})(x), ls.build(module, device=device)(x, w))


def test_the_costly_part_of_a_stage_becomes_a_table(device):
    x, *others = (te.placeholder((te.var("n"), 8, 5) if name == "x" else (8,), "float16", name) for name in "xmvwb")
    module, random = te.function([x, *others, ops.batch_norm(x, *others)]), np.random.default_rng(0)
    x, constants = random.normal(size=(3, 8, 5)).astype("f2"), {name: random.random(8).astype("f2") for name in "mvwb"}
    (function,) = ls.apply_default_schedule(module, constants=constants).functions
    assert function.setup and "sqrt" not in function.launches[0].kernel.code
    frozen, plain = ls.build(module, device=device, constants=constants), ls.build(module, device=device)
    assert_array_equal(frozen(x), plain(x, **constants))


def test_a_function_of_constants_alone_and_one_that_needs_a_scalar(device):
    w, gain = te.placeholder((8,), "float32", "w"), te.scalar("gain", "float32")
    values = np.arange(8, dtype=np.float32)
    exe = ls.build(te.function([w, w + 1]), device=device, constants={"w": values})
    exe()[:] = 0
    assert_array_equal(exe(), values + 1)
    scaled = te.compute((8,), lambda i: w[i] * gain, "scaled")
    exe = ls.build(te.function([w, gain, ops.sum(scaled)]), device=device, constants={"w": values})
    assert [exe(1.0), exe(2.0)] == [28, 56]


def test_a_symbolic_constant_fixes_its_sizes(device):
    exe, inputs, expected = built(centred(te.var("n")), ["x"], device, dims={"n": 3})
    assert_array_equal(exe(**inputs), expected)
    with pytest.raises(ls.Error, match="n = 3 from 'x'"):
        exe(**inputs, out=np.empty((4, 8), np.float32))


def test_each_gpu_gets_its_own_copy_once(monkeypatch):
    machine = Machine([A100, A100]).install(monkeypatch, torch=True)
    inputs = small_integers(centred())
    given = {name: machine.cupy.empty(inputs[name].shape, np.float32).poke(inputs[name]) for name in "wb"}
    exe = ls.build(centred(), "a100", "gpu", constants=given)
    for gpu, launches in (0, 2), (1, 2), (0, 1), (1, 1):
        machine.launches.clear()
        x = machine.torch.empty((4, 8), dtype=machine.torch.float32, device=gpu).poke(inputs["x"])
        result = exe(x)
        machine.synchronise(0, gpu)
        assert_array_equal(result.peek(), ls.reference(centred(), inputs)["y"])
        assert [where for _, where, _ in machine.launches] == [gpu] * launches
    gc.collect()
    assert sorted(exe._constants._uploads) == [("b", 0), ("b", 1)]


def test_what_only_the_setup_reads_is_given_back_to_the_gpu(monkeypatch):
    machine = Machine([A100]).install(monkeypatch)
    exe, inputs, expected = built(centred(), ["w", "b"], "gpu")
    assert_array_equal(exe(machine.cupy.empty((4, 8), np.float32).poke(inputs["x"])).get(), expected)
    assert W.nbytes in machine.given_back
    assert W.nbytes not in [nbytes for (*_, nbytes), free in machine.pools.items() if free]


def test_a_captured_graph_sees_constants_that_are_replaced(monkeypatch):
    machine = Machine([A100]).install(monkeypatch)
    exe, inputs, _ = built(centred(), ["w", "b"], "gpu")
    x, stream = machine.cupy.empty((4, 8), np.float32).poke(inputs["x"]), machine.cupy.cuda.Stream()
    result = exe(x, stream=stream)
    stream.synchronize()
    stream.begin_capture()
    exe(x, out=result, stream=stream)
    graph = stream.end_capture()
    exe._replace_constants({"w": W, "b": 3 * W[0]})
    graph.launch(stream)
    stream.synchronize()
    assert_array_equal(result.peek(), 3 * inputs["x"] - 5)


def test_another_stream_finds_the_constants_ready_and_a_first_call_cannot_be_captured(monkeypatch):
    machine = Machine([A100]).install(monkeypatch)
    exe, inputs, expected = built(centred(), ["w", "b"], "gpu")
    x = machine.cupy.empty((4, 8), np.float32).poke(inputs["x"])
    first, second = machine.cupy.cuda.Stream(), machine.cupy.cuda.Stream()
    first.begin_capture()
    with pytest.raises(ls.Error, match="once before capturing"):
        exe(x, stream=first)
    first.end_capture()
    exe(x, stream=first)
    result = exe(x, stream=second)
    second.synchronize()
    assert_array_equal(result.peek(), expected)
    assert_array_equal(exe(inputs["x"]), expected)


W = np.ones((5, 8), np.float32)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda m: ls.apply_default_schedule(m, constants="w"), "takes the names of inputs"),
        (lambda m: ls.apply_default_schedule(m, constants=["v"]), "'v' is not the name of an input; there are x, w, b"),
        (lambda m: ls.apply_default_schedule(m, constants=["y"]), "because it is an output"),
        (lambda m: ls.build(m, device="sim", constants=["w"]), "takes a dict"),
        (lambda m: ls.build(m, device="sim", constants={"w": W.T}), r"'w' must have shape \(5, 8\)"),
        (lambda m: ls.build(m, device="sim", constants={"w": W.astype("f2")}), "'w' must be float32"),
        (lambda m: ls.build(m, device="sim", constants={"w": None}), "'w' must be a NumPy"),
        (lambda m: ls.build(ls.apply_default_schedule(m, constants=["w"]), device="sim"), "no value for 'w'"),
        (lambda m: ls.build(ls.apply_default_schedule(m), device="sim", constants={"w": W}), "not a constant of this"),
        (lambda m: ls.build(m, device="sim", constants={"w": W}).run(small_integers(m)), "'w' is a constant"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises(ls.Error, match=message):
        attempt(centred())
