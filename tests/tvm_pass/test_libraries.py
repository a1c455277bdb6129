"""Exported libraries, run by TVM's own runtime over the stand-in driver."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi
from numpy.testing import assert_array_equal
from tvm import relax, te, tirx
from tvm.relax import op
from tvm.script import tirx as T
from tvm_pass import stand_in_driver
from tvm_pass.deployed import call_from_cpp, call_on_views, call_prim_func, call_relax
from tvm_pass.modules import compiled, cuda, module, small_integers, statuses

from lightsched.tools.worker import WorkerError
from lightsched.tvm import ApplyDefaultSchedule

N = tirx.Var("n", "int64")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def scheduled(mod, arch="sm_80"):
    """As in the README: the pass, and then whatever `tvm.compile` does by default."""
    with cuda(arch):
        mod = (schedule := ApplyDefaultSchedule())(mod)
    return tvm.compile(mod, cuda(arch)), schedule


@T.prim_func(s_tir=True)
def reverse_and_add(a: T.handle, b: T.handle, factor: T.float32, step: T.int32):
    x = T.match_buffer(a, (64,), "float32", offset_factor=1)
    y = T.match_buffer(b, (64,), "float32", offset_factor=1)
    old = T.sblock_alloc_buffer((64,), "float32")
    for i in range(64):
        with T.sblock("old"):
            v = T.axis.spatial(64, i)
            old[v] = y[63 - v]
    for i in range(64):
        with T.sblock("y"):
            v = T.axis.spatial(64, i)
            y[v] = old[v] + x[v] * factor + T.Cast("float32", step)


def test_views_scalars_and_an_update_that_reads_its_old_values(deploy, rng):
    run = deploy(*scheduled(tvm.IRModule({"reverse_and_add": reverse_and_add})))
    for skip, name in (0, None), (4, "reverse_and_add"), (3, "reverse_and_add"):
        x, y = rng.integers(0, 99, (2, 64 + skip)).astype("float32")
        (_, got), events = run(call_prim_func, name, [x, y, 0.5, -7], skip)
        assert_array_equal(got, [*y[:skip], *(y[skip:][::-1] + x[skip:] * 0.5 - 7)])
        assert ("allocate on stream" in events) == (skip == 3)
    with pytest.raises(WorkerError, match="shape"):
        run(call_prim_func, None, [x, y, 0.5, -7])


@T.prim_func(s_tir=True)
def reverse_and_double(a: T.handle, b: T.handle, c: T.handle):
    x = T.match_buffer(a, (3000,), "float32", offset_factor=1)
    y = T.match_buffer(b, (3000,), "float32", offset_factor=1)
    z = T.match_buffer(c, (3000,), "float32", offset_factor=1)
    for i in range(3000):
        y[i] = x[2999 - i]
        z[i] = x[i] * 2


@pytest.mark.slow
def test_arguments_that_share_memory(deploy):
    run = deploy(*scheduled(tvm.IRModule({"main": reverse_and_double.with_attr("global_symbol", "main")})))
    memory, n = np.arange(12_000, dtype="float32"), 3000
    for starts in (0, n, 2 * n), (0, 0, n), (n, 4, 2 * n - 4), (n + 1, 2, 3 * n):
        got, events = run(call_on_views, "main", memory, [(start, n) for start in starts])
        expected, old = memory.copy(), memory[starts[0] :][:n]
        expected[starts[1] :][:n], expected[starts[2] :][:n] = old[::-1], old * 2
        assert_array_equal(got, expected)
        assert ("allocate on stream" in events) == (starts != (0, n, 2 * n))
    with pytest.raises(WorkerError, match="output z overlaps another"):
        run(call_on_views, "main", memory, [(0, n), (n, n), (2 * n - 4, n)])


@pytest.mark.slow
def test_two_runs_of_the_pass_make_one_library(deploy, rng):
    def adding(name, value):
        x = te.placeholder((N,), "float32")
        return te.create_prim_func([x, te.compute((N,), lambda i: x[i] + value)]).with_attr("global_symbol", name)

    first, second = ApplyDefaultSchedule(target="a100"), ApplyDefaultSchedule(target="a100")
    mod = first(tvm.IRModule({"one": adding("one", 1)}))
    mod["two"] = adding("two", 2)
    run, x = deploy(tvm.compile(second(mod), cuda()), first, second), np.arange(5, dtype="float32")
    for name, value in ("one", 1), ("two", 2):
        assert_array_equal(run(call_prim_func, name, [x, x])[0][1], x + value)


@pytest.mark.slow
def test_the_default_pipeline_may_follow_the_pass(deploy, rng):
    """It tries to fold constants on the CPU, fuses again, and lowers the reshape again."""
    constant = np.arange(12, dtype="float32").reshape(4, 3)

    def body(_, x):
        return op.sum(op.reshape(x * op.permute_dims(relax.const(constant)), (N * 12,)), keepdims=True)

    mod = relax.transform.LegalizeOps()(module("float32", main=(body, (N, 3, 4))))
    inputs = small_integers(rng, "float32", (0, 3, 4), (5, 3, 4), (9000, 3, 4))
    results, _ = deploy(*scheduled(mod))(call_relax, [("main", x) for x in inputs])
    assert_array_equal(results, [[(x * constant.T).sum()] for x in inputs])


@pytest.mark.slow
def test_an_update_in_place_takes_its_workspace_from_relax(deploy, rng):
    def body(builder, x, y):
        callee = builder.add_func(reverse_and_add.without_attr("global_symbol"), "update")
        return relax.call_tir_inplace(callee, (x, y, tirx.const(2, "float32"), tirx.const(1, "int32")), 1, y.ty)

    x, y = small_integers(rng, "float32", 64, 64)
    run = deploy(*compiled(module("float32", main=(body, (64,), (64,)))))
    (once, twice), _ = run(call_relax, [("main", x, y)] * 2)
    assert_array_equal(once, y[::-1] + 2 * x + 1)
    assert_array_equal(twice, once[::-1] + 2 * x + 1)


@pytest.mark.slow
def test_what_is_refused_is_left_for_dlight(deploy, rng):
    def saturated(x):
        return te.compute(x.shape, lambda i: tirx.call_pure_extern("float32", "__saturatef", x[i]))

    def body(builder, x):
        return op.sum(builder.emit_te(saturated, x, primfunc_attrs={"op_pattern": 8}), keepdims=True)

    executable, schedule = compiled(module("float32", main=(body, (40,))))
    assert statuses(schedule) == {"saturated": "refused", "sum": "scheduled"}
    (x,) = small_integers(rng, "float32", 40)
    assert_array_equal(deploy(executable, schedule)(call_relax, [("main", x)])[0], [[x.clip(0, 1).sum()]])


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_90", "sm_100"])
def test_tensor_maps_of_both_kinds(deploy, rng, arch):
    def conv(_, x, w):
        return op.nn.conv2d(x, w, 2, (1, 0, 1, 2), data_layout="NHWC", kernel_layout="OHWI")

    mod = module(
        "float16",
        conv=(conv, (N, 48, 56, 64), (128, 3, 3, 64)),
        product=(lambda _, x, w: op.matmul(x, w), (1024, 256), (256, 1024)),
    )
    x, w, a, b = small_integers(rng, "float16", (3, 48, 56, 64), (128, 3, 3, 64), (1024, 256), (256, 1024))
    (pictures, none, product), events = deploy(*compiled(mod, arch))(
        call_relax, [("conv", x, w), ("conv", x[:0], w), ("product", a, b)]
    )
    padded = np.pad(x.astype("float32"), [(0, 0), (1, 1), (0, 2), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]
    assert_array_equal(pictures, np.einsum("nhwcij,oijc->nhwo", windows, w.astype("float32"), optimize=True))
    assert_array_equal(product, a.astype("float32") @ b.astype("float32"))
    assert none.size == 0 and {"encode im2col", "encode tiled"} <= {*events}


@pytest.mark.slow
@pytest.mark.parametrize("late", [False, True], ids=["planned workspace", "borrowed workspace"])
def test_a_cuda_graph_outlives_a_larger_workspace(deploy, rng, late):
    """A pass that runs after calls are lowered can only borrow, and the pool frees what is too small."""

    def captured(_, x, w):
        return op.sum(op.sum(op.sum(x, 0) * w, keepdims=True) + w, keepdims=True)

    mod = module("float32", main=(captured, (2, 200_000), (200_000,)), other=(lambda _, x: op.sum(x, 1), (4, 400_000)))
    with tvm.transform.PassContext(config={"relax.backend.use_cuda_graph": True}), cuda() as target:
        if late:
            passes, schedule = relax.backend.cuda.pipeline, ApplyDefaultSchedule()
            early = [relax.transform.LegalizeOps(), *passes.dataflow_lower_passes(target)]
            pipeline = tvm.transform.Sequential([*early, schedule, *passes.finalize_passes(target)])
            executable = tvm.compile(mod, target, relax_pipeline=pipeline)
        else:
            executable, schedule = compiled(relax.transform.LegalizeOps()(mod))
    x, w, large = small_integers(rng, "float32", (2, 200_000), 200_000, (4, 400_000))
    x[:, 40:] = 0
    (first, _, again), events = deploy(executable, schedule)(
        call_relax, [("main", x, w), ("other", large), ("main", x, w)]
    )
    assert_array_equal([first, again], [[((x.sum(0) * w).sum() + w).sum()]] * 2)
    assert "replay" in events and ("allocate on stream" in events) == late


@pytest.mark.slow
def test_a_cpp_program_launches_the_kernels_with_no_python(deploy, rng, tmp_path):
    """The simulator is Python, so the program alone only lists its calls. Loaded beside it, it gives values."""
    executable, schedule = scheduled(tvm.IRModule({"reverse_and_add": reverse_and_add}))
    executable.export_library(path := str(tmp_path / "model.so"))
    (tmp_path / "main.cpp").write_text("""
        #include <tvm/ffi/container/tensor.h>
        #include <tvm/ffi/extra/module.h>
        extern "C" void call(const char* path, void* a, void* b) {
          int64_t extent = 64, stride = 1;
          DLTensor x{a, {kDLCUDA, 0}, 1, {kDLFloat, 32, 1}, &extent, &stride, 0}, y = x;
          y.data = b;
          auto library = tvm::ffi::Module::LoadFromFile(path);
          library->GetFunction("reverse_and_add").value()(&x, &y, 0.5, 7);
        }
        int main() { call("./model.so", (void*)0x1000, (void*)0x2000); }""")
    stand_in_driver.build(tmp_path)
    (tmp_path / "malloc.cpp").write_text('extern "C" int cudaMalloc(void** out) { *out = (void*)0x3000; return 0; }')
    ffi, runtime = Path(tvm_ffi.__file__).parent, Path(tvm.__file__).parent / "lib"
    libraries = [ffi / "lib/libtvm_ffi.so", runtime / "libtvm_runtime.so", runtime / "libtvm_runtime_cuda.so"]
    environment = {**os.environ, "LD_LIBRARY_PATH": f"{tmp_path}:{ffi / 'lib'}:{runtime}", "TRACE_DRIVER": "1"}
    for words in (
        ["-std=c++17", "-c", "-fPIC", "main.cpp", f"-I{ffi / 'include'}"],
        ["main.o", "malloc.cpp", "-Wl,--no-as-needed", *libraries],
        ["main.o", "-shared", "-o", "caller.so", libraries[0]],
    ):
        subprocess.run(["g++", *words], cwd=tmp_path, env=environment, check=True)
    calls = subprocess.check_output(["./a.out"], cwd=tmp_path, env=environment, text=True).split()
    assert calls.index("cudaSetDevice") < calls.index("cuModuleLoadData") < calls.index("cuLaunchKernelEx")
    x, y = small_integers(rng, "float32", 64, 64)
    (_, got), _ = deploy(executable, schedule)(call_from_cpp, str(tmp_path / "caller.so"), path, x, y)
    assert_array_equal(got, y[::-1] + x * 0.5 + 7)


@pytest.mark.slow
def test_narrow_types_tuples_and_a_size_that_is_no_extent(deploy, rng):
    def body(builder, x, _):
        narrow = [builder.emit(x.astype(dtype)) for dtype in ("bfloat16", "float8_e4m3fn", "bool")]
        widened = [each.astype("float32") for each in narrow]
        halves = builder.emit(op.split(x, 2, 1))
        return relax.Tuple([*widened, op.sum(x), op.argmax(x, 0), halves[0], halves[1]])

    mod = module("float32", main=(body, (N * 2, 6), (N,)))
    with cuda():  # MLC-LLM binds the target first. Left unfused, each type is that of a parameter
        mod = tirx.transform.BindTarget(cuda())(relax.transform.LegalizeOps()(mod))
    executable, schedule = scheduled(mod)
    assert {*statuses(schedule).values()} == {"scheduled"}, schedule.explain()
    x, other = small_integers(rng, "float32", (10, 6), 5)
    (results,), _ = deploy(executable, schedule)(call_relax, [("main", x, other)])
    for got, expected in zip(results, [x, x, x != 0, x.sum(), x.argmax(0), *np.split(x, 2, 1)], strict=True):
        assert_array_equal(got, expected)
