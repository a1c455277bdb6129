import copy
import importlib.util
import warnings

import pytest

collect_ignore_glob = [] if importlib.util.find_spec("torch") else ["test_torch_*.py"]


class Gradients:
    """Compares a step through the backend with one in eager mode: results, gradients and changed buffers."""

    def __init__(self, harness):
        self.harness = harness

    def step(self, run, function, inputs):
        import torch
        from torch.utils._pytree import tree_leaves

        inputs = [x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in inputs]
        is_module = isinstance(function, torch.nn.Module)
        leaves = [*inputs, *(function.parameters() if is_module else ())]
        leaves = [x for x in leaves if torch.is_tensor(x) and x.requires_grad]
        torch.manual_seed(1)
        results = tree_leaves(run(*inputs))
        outputs = [y for y in results if torch.is_tensor(y) and y.requires_grad]
        seeds = [torch.randn(y.shape, dtype=y.dtype, device=y.device) for y in outputs]
        gradients = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
        buffers = [*function.buffers()] if is_module else []
        return {"results": [y.detach() for y in results], "gradients": gradients, "buffers": buffers}

    def check(self, function, *inputs, compiled=None, slack=1, **options):
        """Return the compiled function. Any warning of ours is an error."""
        harness, twin = self.harness, copy.deepcopy(function)
        compiled = harness.compile(function, **options) if compiled is None else compiled
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*lightsched")
            got = self.step(compiled, function, inputs)
        harness.assert_same(got, self.step(harness.without_default_device(twin), twin, inputs), slack, strides=False)
        return compiled


@pytest.fixture
def gradients(harness):
    import torch

    with torch.enable_grad():
        yield Gradients(harness)
