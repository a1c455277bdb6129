import numpy as np
import pytest

import lightsched as ls
from bench.workloads.catalogue import WORKLOADS
from bench.workloads.convolutions import Conv
from bench.workloads.products import Gemm
from bench.workloads.tvmscript import as_tvmscript
from bench.workloads.workload import shape_of
from lightsched.tools.inputs import random_inputs
from tests.bench.stand_ins import NEWER, SMALL

each_small = pytest.mark.parametrize("workload", SMALL, ids=lambda workload: workload.name)


@each_small
def test_the_tvmscript_for_dlight_is_the_same_function(workload):
    module = workload.module()
    inputs, read_back = random_inputs(module.function(), {}), ls.parse(as_tvmscript(module.function()))
    np.testing.assert_array_equal(ls.reference(read_back, inputs)["out"], ls.reference(module, inputs)["out"])


def test_tvmscript_refuses_what_it_does_not_cover():
    x = ls.te.placeholder((4, 4), "float32", "x")
    for out in (ls.ops.prod(x, 0), ls.te.cos(x)):
        with pytest.raises(NotImplementedError, match="no TVMScript"):
            as_tvmscript(ls.te.function([x, out]).function())


@pytest.mark.parametrize("workload", SMALL + NEWER, ids=lambda workload: workload.name)
def test_pytorch_computes_the_same_function(workload):
    torch = pytest.importorskip("torch")
    from bench.gpu import operators, timing
    from bench.peers import torch_peer

    torch.manual_seed(0)
    module = workload.module()
    names = [buffer.name for buffer in module.function().inputs]
    inputs = dict(zip(names, operators.random_inputs(workload, "cpu"), strict=True))
    want = ls.reference(module, inputs)["out"]
    got = torch_peer.versions(workload).chain(*inputs.values())
    assert str(got.dtype) == f"torch.{want.dtype.name}"
    tolerance = {"int32": 0, "bfloat16": 1e-2}.get(want.dtype.name, 2e-3)
    assert timing.check(got, torch.tensor(want.astype(np.float64)), tolerance)[1]


def test_every_full_size_workload_has_a_pytorch_version_of_its_shape():
    torch = pytest.importorskip("torch")
    from torch._subclasses import FakeTensorMode

    from bench.peers import torch_peer

    assert len({workload.name for workload in WORKLOADS}) == len(WORKLOADS)
    for workload in WORKLOADS:
        function = workload.module().function()
        with FakeTensorMode():
            inputs = [torch.empty(shape_of(b), dtype=getattr(torch, b.dtype)) for b in function.inputs]
            assert torch_peer.versions(workload).chain(*inputs).shape == shape_of(function.outputs[0])


def test_operations():
    gemm = Gemm("gemm", 64, 32, 16, batch=(3,))
    assert gemm.operations == 2 * 3 * 64 * 32 * 16
    assert Conv("conv", 2, 3, 5, (9, 17), (2, 2), (0, 0)).operations == 2 * (2 * 5 * 8 * 16) * (3 * 2 * 2)
    assert Gemm("memory_bound", 1, 4096, 4096).operations == 0
