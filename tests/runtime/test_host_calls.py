"""Calling a built function on host arrays."""

import itertools

import attrs
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from runtime import small_programs as programs
from runtime.small_programs import values

from lightsched import workspace
from lightsched.errors import Error
from lightsched.runtime import strided
from lightsched.runtime.call import CallPlan
from lightsched.runtime.executable import Executable
from lightsched.runtime.tensor_maps import TensorMap
from lightsched.simulator import SimulatorError
from lightsched.tools import probes

A, B = values(seed=1), values(seed=2)


def test_inputs_go_in_order_or_by_name_and_a_size_may_be_left_out(device):
    exe = programs.update(device)
    for state, scaled in (
        exe(40, A, B, 2.0),
        exe(A, B, 2.0),
        exe(A, B, n=np.int64(40), factor=2),
        exe(40, A, factor=np.float16(2), b=B),
        exe(factor=np.array(2.0), b=B, state=A),
        exe.run({"state": A, "b": B, "factor": 2.0}).values(),
    ):
        assert_array_equal(state, A[::-1] + B)
        assert_array_equal(scaled, 2 * B)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((A, B), {}, r"missing input 'factor' of f\(n: int32, state: float32\[n, 4\]"),
        ((40, A, B, 2.0, A), {}, "too many .* goes in out="),
        ((A, B, 2.0, A), {}, "'n' must be a number"),
        ((A, B, 2.0), {"b": B}, "'b' is given twice"),
        ((A, B, 2.0), {"scaled": B}, "'scaled' is an output"),
        ((A, B, "2"), {}, "'factor' must be a number"),
        ((A, B, 2.0), {"out": A}, "1 arrays for the 2 outputs"),
        ((A, B, 2.0), {"out": {"b": A}}, "'b' is not an output"),
        ((A, B, 2.0), {"out": {"scaled": A[1:].copy()}}, "'scaled' must have shape"),
        ((A, B, 2.0), {"out": {"scaled": A.astype("float64")}}, "'scaled' must be float32"),
        ((A, B, 2.0), {"out": {"scaled": np.broadcast_to(A[0].copy(), A.shape)}}, "written in place"),
        ((A, B, 2.0), {"out": {"scaled": B[::-1]}}, "'scaled' overlaps the input 'b'"),
        ((A, B, 2.0), {"stream": 0}, "stream= needs a GPU"),
        ((A.astype(">f4"), B, 2.0), {}, "must be float32, not >f4"),
    ],
)
def test_bad_calls(args, kwargs, message):
    with pytest.raises(Error, match=message):
        programs.update("sim")(*args, **kwargs)


def test_an_update_in_place_touches_the_input_only_through_out(device):
    exe, state = programs.update(device), A.copy()
    exe(state, B, 1.0)
    assert_array_equal(state, A)
    assert exe(state, B, 1.0, out=(state, None))[0] is state
    assert_array_equal(state, A[::-1] + B)


def test_strided_host_views(device):
    whole = np.zeros((4, 80), np.float32)
    programs.add(device)(A[::-1], np.asfortranarray(B), out=whole[:, ::2].T)
    assert_array_equal(whole[:, ::2].T, A + B)
    assert not whole[:, 1::2].any()


def test_a_lazily_negated_tensor_is_read_but_refused_as_an_output(device):
    torch = pytest.importorskip("torch")
    x = torch.arange(35, dtype=torch.bfloat16)
    exe, negated = programs.copy_bfloat16(device), torch._neg_view(x.clone())
    assert torch.equal(exe(negated), -x)
    with pytest.raises(Error, match="lazily negated"):
        exe(x, out=negated)


def test_torch_tensors_come_back_as_tensors(device):
    torch = pytest.importorskip("torch")
    x = torch.linspace(-3, 3, 70).to(torch.bfloat16).requires_grad_()[::2]
    exe, out = programs.copy_bfloat16(device), torch.zeros(35, dtype=torch.bfloat16)
    assert torch.equal(exe(x), x)
    assert exe(x, out=out) is out and torch.equal(out, x)
    assert exe(x[:0], out=x.new_empty(0)).shape == (0,)
    with pytest.raises(Error, match="dense CPU or CUDA tensor"):
        exe(torch.zeros(3, device="meta"))


def test_any_dlpack_array(device):
    @attrs.define
    class Foreign:
        array: np.ndarray

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

        def __array_namespace__(self):
            return Foreign

        @staticmethod
        def from_dlpack(array):
            return Foreign(np.from_dlpack(array))

    assert_array_equal(programs.add(device)(Foreign(A), Foreign(B)).array, A[::-1] + B)


def test_numpy_bfloat16(device):
    x = values(9).astype(ml_dtypes.bfloat16)
    result = programs.copy_bfloat16(device)(x)
    assert result.dtype == x.dtype and result.tobytes() == x.tobytes()


def test_the_simulator_reports_output_that_no_kernel_wrote():
    with pytest.raises(SimulatorError, match=r"wrote 32 elements of 'y', the first at \(32, 0\)"):
        programs.add("sim", blocks=1)(A, B)


def test_the_simulator_compiles_only_the_variants_that_run():
    program = programs.add("sim", when=("le", "n", 40))._program
    (routine,) = program.functions
    other = attrs.evolve(routine.launches[0], kernel="broken", when=("lt", 40, "n"))
    routine = attrs.evolve(routine, launches=(*routine.launches, other))
    exe = Executable(attrs.evolve(program, functions=(routine,), kernels=program.kernels | {"broken": "}"}), "sim")
    assert_array_equal(exe(A, B), A[::-1] + B)
    with pytest.raises(Error, match="cannot compile"):
        exe(values((41, 4)), values((41, 4)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocks": ("mul", "n", "n")}, "1152921504606846976 blocks"),
        ({"cluster": 3}, "whole clusters of 3"),
        ({"count": ("mul", "n", 4)}, "does not fit int32"),
    ],
)
def test_launch_limits_are_checked_at_each_size(changes, message):
    with pytest.raises(Error, match=message):
        CallPlan(programs.add("sim", **changes)._program.functions[0], {"n": 2**30})


def test_a_chain_needs_two_temporaries_worth_of_workspace():
    assert CallPlan(programs.chain("sim")._program.functions[0], {"n": 64}).workspace_bytes == 2 * 64 * 16


@pytest.mark.parametrize("seed", range(30))
def test_temporaries_that_are_live_together_never_share_bytes(seed):
    random = np.random.default_rng(seed)
    nbytes = dict(enumerate(map(int, random.choice([0, 1, 256, 257, 5000, 70000], 12))))
    uses = [list(map(int, random.choice(14, 2, replace=False))) for _ in range(12)]
    offsets, total = workspace.place(uses, nbytes)
    lives = {buffer: [i for i, used in enumerate(uses) if buffer in used] for buffer in offsets}
    assert set(offsets) == set(itertools.chain(*uses)) & set(nbytes)
    assert all(offset % 256 == 0 and offset + nbytes[buffer] <= total for buffer, offset in offsets.items())
    for a, b in itertools.combinations(offsets, 2):
        if lives[a][0] <= lives[b][-1] and lives[b][0] <= lives[a][-1] and nbytes[a] and nbytes[b]:
            assert offsets[a] + nbytes[a] <= offsets[b] or offsets[b] + nbytes[b] <= offsets[a]


def test_a_strided_copy_uses_the_widest_words_that_fit():
    assert "uint4" in strided.plan_copy((5, 8), (16, 2), (64, 2), 2, 0).source
    assert "unsigned int" in strided.plan_copy((5, 8), (16, 2), (36, 2), 2, 0).source
    assert "unsigned short" in strided.plan_copy((5, 8), (16, 2), (16, 2), 2, 6).source


GOOD_MAP = TensorMap("float16", 0, (100, 50), (208,), (64, 8), 128)


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"strides": ()}, "one stride fewer"),
        ({"offset": 8}, "address"),
        ({"sizes": (100, 2**31 + 1)}, "each size"),
        ({"strides": (200,)}, "each stride"),
        ({"strides": (-208,)}, "each stride"),
        ({"box": (64, 257)}, "each box extent"),
        ({"box": (60, 8)}, "multiple of 16 bytes"),
        ({"swizzle": 16}, "swizzle must be"),
        ({"swizzle": 64}, "fit the swizzle"),
        ({"offset": 16}, "within its buffer"),
    ],
)
def test_tensor_maps_are_validated(changes, rule):
    assert GOOD_MAP.broken_rule(50 * 208) is None
    assert rule in attrs.evolve(GOOD_MAP, **changes).broken_rule(50 * 208)


def test_tensor_maps_and_clusters_on_the_simulator():
    x = values((20, 64)).astype(np.float16)
    assert_array_equal(Executable(probes.last_rows(), "sim")(x), x[-8:])
    assert Executable(probes.cluster_ranks(), "sim")().tolist() == [0, 1, 0, 1]
