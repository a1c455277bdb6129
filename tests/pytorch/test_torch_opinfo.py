"""PyTorch's own samples for each of its operators, through the backend and against eager mode: results and gradients.

LIGHTSCHED_SAMPLES sets how many are drawn for each operator and type.
"""

import copy
import os
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SAMPLES = int(os.environ.get("LIGHTSCHED_SAMPLES", "3"))
MOST_ELEMENTS = 5000
LEFT_OUT = {
    "the values are not defined": "empty empty_like empty_permuted empty_strided new_empty new_empty_strided",
    "the result is sparse": "to_sparse",
    "it takes no tensor": "broadcast_shapes",
    # It counts labels after the first -1, and a 1-d input gets a result of shape (1,) for ().
    "PyTorch's decomposition differs from its kernel": "multilabel_margin_loss multi_margin_loss",
}
LEFT_OUT_IN_ONE_FORM = {
    ("topk", "int32"): "which of two equal values comes first is not defined",
    ("logspace", "int32"): "the last place of a power decides the truncation",
    ("cov", "dynamic"): "Dynamo cannot trace it",
    ("max_pool2d_with_indices_backward", "dynamic"): "Dynamo cannot trace it",
}
NEVER_LOWERED = ("fft.", "linalg.", "sparse.", "signal.", "jiterator", "_segment")
LOWERED_AFTER_ALL = (
    "linalg.vector_norm",
    "linalg.norm",
    "linalg.vecdot",
    "linalg.cross",
    "linalg.multi_dot",
    "linalg.solve_triangular",
)


def pytest_generate_tests(metafunc):
    """Importing the samples takes seconds and changes PyTorch's settings, so the quick tests never do."""
    operators = []
    if metafunc.config.option.markexpr != "not slow":
        pytest.importorskip("expecttest")
        from torch.testing._internal.common_methods_invocations import op_db

        left_out = " ".join(LEFT_OUT.values()).split()
        operators = [op for op in op_db if op.name.removeprefix("nn.functional.") not in left_out]
        operators = [op for op in operators if op.name in LOWERED_AFTER_ALL or not op.name.startswith(NEVER_LOWERED)]
    metafunc.parametrize("op", operators, ids=[op.full_name for op in operators])


@pytest.mark.parametrize("form", ["float32", "int32", "dynamic"])
def test_an_operator_agrees_with_eager(harness, op, form):
    dtype = torch.int32 if form == "int32" else torch.float32
    if dtype not in op.supported_dtypes(harness.place):
        pytest.skip(f"PyTorch has no kernel for {dtype}")
    if reason := LEFT_OUT_IN_ONE_FORM.get((op.name, form)):
        pytest.skip(reason)
    samples, operator = drawn(op.sample_inputs(harness.place, dtype), form), op.get_op()

    def function(samples):
        results = [operator(x, *args, **kwargs) for x, args, kwargs in samples]
        return tree_map_only(torch.Tensor, torch.clone, results)  # a view by itself would never reach a kernel

    options = {"device": harness.device, "target": "sm_80"}
    compiled = torch.compile(function, backend="lightsched", dynamic=form == "dynamic", options=options)
    got, want = (harness.without_default_device(each)(copy.deepcopy(samples)) for each in (compiled, function))
    harness.assert_same(got, want, strides=False)


def test_an_operators_gradients_agree_with_eager(harness, op):
    if not op.supports_autograd or torch.float64 not in op.supported_backward_dtypes(harness.place):
        pytest.skip("PyTorch has no gradient for it")
    with torch.enable_grad():
        samples = drawn(op.sample_inputs(harness.place, torch.float64, requires_grad=True), "gradients")
    operator = op.get_op()

    def function(samples):
        results = tree_leaves([operator(x, *args, **kwargs) for x, args, kwargs in samples])
        return [y.clone() for y in results if isinstance(y, torch.Tensor) and y.requires_grad]

    @torch.enable_grad()
    def gradients_of(run):
        given = tree_map_only(
            torch.Tensor, lambda x: copy.deepcopy(x.detach()).requires_grad_(x.requires_grad), samples
        )
        leaves, results = [x for x in tensors_in(given) if x.requires_grad], harness.without_default_device(run)(given)
        if not results:
            pytest.skip("no sample's result needs a gradient")
        torch.manual_seed(0)
        seeds = [torch.randn(y.shape, dtype=y.dtype) for y in results]
        return torch.autograd.grad(results, leaves, seeds, materialize_grads=True)

    options = {"device": harness.device, "target": "sm_80"}
    compiled = torch.compile(function, backend="lightsched", dynamic=False, options=options)
    # Some of PyTorch's decompositions hold float32 constants.
    harness.assert_same(gradients_of(compiled), gradients_of(function), slack=1e5, strides=False)


def drawn(samples, seed):
    samples = [(each.input, each.args, each.kwargs) for each in samples]
    samples = [each for each in samples if all(x.numel() <= MOST_ELEMENTS for x in tensors_in(each))]
    return random.Random(seed).sample(samples, min(SAMPLES, len(samples)))


def tensors_in(sample):
    return [leaf for leaf in tree_leaves(sample) if isinstance(leaf, torch.Tensor)]
