"""Programs exported from fake `cuda` tensors, for which PyTorch picks other operators, against eager on the CPU."""

import contextlib
import ctypes
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

import lightsched as ls
from tests.pytorch import test_torch_operators

aten = torch.ops.aten


@contextlib.contextmanager
def as_a_cuda_build():
    """Give a CPU build the little that tracing asks of CUDA: a device guard, and which operators have kernels."""
    c10 = Path(torch.__file__).parent / "lib" / "libc10.so"
    if not c10.exists():
        pytest.skip("needs PyTorch for Linux")
    guards = (ctypes.c_void_p * 2).in_dll(ctypes.CDLL(str(c10)), "_ZN3c104impl26device_guard_impl_registryE")
    guards[1] = guards[0]  # the CPU's, which does nothing
    try:
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("_fused_rms_norm", lambda *_: NotImplemented, "CUDA")
            # It has no meta kernel, so a CUDA build runs the real one to learn these shapes.
            library.impl("_thnn_fused_gru_cell", lambda a, b, state, *_: (state.clone(), state.repeat(1, 5)), "Meta")
            yield
    finally:
        guards[1] = None


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.fixture
def check(harness):
    """Like `harness.check`."""
    if harness.device == "gpu":
        pytest.skip("the other tests trace on real tensors there")

    def on_cuda(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")

    def check(function, *inputs, slack=1, eager=None):
        with contextlib.nullcontext() if torch.cuda.is_available() else as_a_cuda_build():
            with FakeTensorMode(allow_non_fake_inputs=True):
                fakes = tree_map_only(torch.Tensor, on_cuda, inputs)
            exe = ls.build(torch.export.export(Function(function), fakes), "sm_80", "sim")
        got = tree_leaves(exe(*(x.contiguous() for x in tree_leaves(inputs) if isinstance(x, torch.Tensor))))
        want = tree_leaves((eager or function)(*inputs))
        harness.assert_same(got, want, slack, strides=False)

    return check


MODULES = {
    "RMSNorm": lambda: (nn.RMSNorm((3, 8)), torch.randn(2, 3, 8) * 1e-3),  # small enough for the default eps to matter
    "RMSNorm without a weight": lambda: (nn.RMSNorm(8, 0.1, False), torch.randn(3, 8)),
    "LSTMCell": lambda: (nn.LSTMCell(5, 4), torch.randn(3, 5), (torch.randn(3, 4), torch.randn(3, 4))),
    "GRUCell": lambda: (nn.GRUCell(5, 4), torch.randn(3, 5), torch.randn(3, 4)),
    "LSTM": lambda: (nn.LSTM(5, 4), torch.randn(2, 3, 5)),
    "GRU": lambda: (nn.GRU(5, 4), torch.randn(2, 3, 5)),
    "TransformerEncoderLayer": lambda: (nn.TransformerEncoderLayer(16, 2, 8, batch_first=True), torch.randn(2, 3, 16)),
}
QUICK = ("RMSNorm", "LSTMCell", "GRUCell")


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in MODULES])
def test_modules(check, name, dtype):
    module, *inputs = MODULES[name]()
    module.eval()
    weights = {name: torch.randn_like(weight) / 2 for name, weight in module.state_dict().items()}
    weights, inputs = tree_map_only(torch.Tensor, lambda x: x.to(dtype), (weights, tuple(inputs)))
    check(lambda weights, inputs: torch.func.functional_call(module, weights, inputs), weights, inputs)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its fake tensors cannot run addmm with out_dtype and beta")
def test_operators_that_only_cuda_has(check):
    def function(a, batch, x, row):
        products = torch.mm(a, a, out_dtype=torch.float32), torch.bmm(batch, batch, out_dtype=torch.float32)
        total = torch.addmm(a, a, a, out_dtype=torch.float32, beta=2)
        return *products, total, aten.cudnn_batch_norm(x, row, row, row, row, False, 0.1, 1e-3)[0]

    def eager(a, batch, x, row):
        a, batch = a.float(), batch.float()
        normal = functional.batch_norm(x, row, row, row, row, eps=1e-3)
        return a @ a, batch @ batch, a @ a + 2 * a, normal

    inputs = torch.randn(4, 4).half(), torch.randn(2, 4, 4).half(), torch.randn(2, 3, 4, 4), torch.rand(3)
    check(function, *inputs, eager=eager)


# Their modules' weights and `torch.tensor`s would need real memory on a GPU.
HOLD_REAL_TENSORS = ("test_factories", "test_multi_head_attention", "test_the_fast_paths_of_transformer_modules")


def cases_of_the_operator_tests():
    for name, test in vars(test_torch_operators).items():
        if name.startswith("test_") and "check" in test.__code__.co_names and name not in HOLD_REAL_TENSORS:
            arguments = {}
            for mark in getattr(test, "pytestmark", ()):
                if mark.name == "parametrize":
                    names, last = mark.args[0], list(mark.args[1])[-1]
                    arguments |= {names: last} if isinstance(names, str) else dict(zip(names, last, strict=True))
            yield pytest.param(test, arguments, id=name.removeprefix("test_"))


@pytest.mark.slow
@pytest.mark.parametrize(("test", "arguments"), list(cases_of_the_operator_tests()))
def test_the_operator_tests(harness, check, test, arguments):
    harness.check = check
    test(harness, **arguments)
