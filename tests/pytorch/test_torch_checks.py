"""What eager refuses at run time. A failed assert ends a GPU's context, so these run on the simulator alone."""

import pytest
import torch
from generators.random_indexing import OPERATORS, Case
from support import compile_schedule, machine_code
from torch.nn import functional

import lightsched as ls
from lightsched.pytorch.backend import compile_graph
from lightsched.tools.check import check
from lightsched.tools.inputs import random_inputs

QUICK = {("index_fill", "compile"), ("cross_entropy", "export"), ("one_hot", "compile"), ("index_put", "export")}


@pytest.fixture(autouse=True)
def _inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, i):
        return self.function(x, i)


def built(how, function, *inputs, dynamic=False):
    if how == "compile":
        options = {"device": "sim", "target": "sm_80", "strict": True}
        return torch.compile(function, backend=compile_graph, dynamic=dynamic, fullgraph=True, options=options)
    shapes = [[torch.export.Dim.AUTO] * each.ndim for each in inputs] if dynamic else None
    return ls.build(torch.export.export(Model(function), inputs, dynamic_shapes=shapes), "sm_80", device="sim")


def scheduled(function, *inputs, target="sm_80"):
    return ls.apply_default_schedule(torch.export.export(Model(function), inputs), target)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize(
    ("name", "how", "seed"),
    [
        pytest.param(name, how, seed, marks=[] if (name, how) in QUICK else pytest.mark.slow)
        for name in OPERATORS
        for seed, how in enumerate(["compile", "export"])
    ],
)
def test_random_indices_give_what_eager_gives_or_fail_as_it_does(name, how, seed):
    case = Case(name, seed)
    calls = list(case.calls())
    ours = built(how, case, *calls[0])
    for inputs in calls:
        try:
            want = case(*inputs)
        except (IndexError, RuntimeError):
            with pytest.raises(ls.Error, match="an index is out of range"):
                ours(*inputs)
        else:
            torch.testing.assert_close(torch.as_tensor(ours(*inputs)), want, atol=1e-4, rtol=1e-4)


def test_a_write_past_the_end_of_a_cache_names_its_operator():
    def append(cache, length):
        cache.index_copy_(0, length, torch.ones(1, 2))
        length.add_(1)

    cache, length = torch.zeros(2, 2), torch.tensor([0])
    ours = built("compile", append)
    ours(cache, length), ours(cache, length)
    assert cache.all()
    with pytest.raises(ls.Error, match="index_copy: an index is out of range"):
        ours(cache, length)


@pytest.mark.parametrize("how", ["compile", "export"])
def test_an_index_is_checked_though_its_result_is_unused(how):
    def function(x, i):
        x.take(i)  # Dynamo itself would drop an unused `x[i]`
        return x

    ours = built(how, function, x := torch.ones(3), torch.tensor([0]))
    ours(x, torch.tensor([-3]))
    with pytest.raises(ls.Error, match="take: an index"):
        ours(x, torch.tensor([3]))


def test_an_index_that_moves_no_element_is_not_checked():
    x, i = torch.ones(3, 0), torch.tensor([5])
    assert built("compile", lambda x, i: x[i])(x, i).shape == (1, 0)


@pytest.mark.parametrize("how", ["compile", "export"])
def test_the_range_follows_a_dynamic_size(how):
    ours = built(how, lambda x, i: x[i].sum(1), torch.ones(4, 8), torch.tensor([0, 1, 2]), dynamic=True)
    i = torch.tensor([0] * 700 + [5])
    assert (torch.as_tensor(ours(torch.ones(6, 8), i)) == 8).all()
    with pytest.raises(ls.Error, match="out of range"):
        ours(torch.ones(5, 8), i)


def test_an_exported_assert_fires_in_a_saved_model_and_its_text_is_no_code(tmp_path):
    message = 'must be "positive"); ${kernel} \\ é\n#error'

    def function(x, i):
        torch._assert_async((x > 0).all(), message)
        return x * i

    built("export", function, torch.ones(4), torch.ones(4)).save(tmp_path / "model")
    ours = ls.Executable.load(tmp_path / "model", device="sim")
    ours(torch.ones(4), torch.ones(4))
    with pytest.raises(ls.Error) as raised:
        ours(torch.tensor([1.0, 1, -1, 1]), torch.ones(4))
    assert f"_assert_async: {message}" in str(raised.value)


@pytest.mark.parametrize("how", ["compile", "export"])
def test_an_assert_with_no_message_fires(how):
    def function(x, i):
        torch._assert_async(i[0] >= 0)
        return x + 1

    ours = built(how, function, x := torch.ones(4), torch.tensor([1, 2]))
    ours(x, torch.tensor([0, -1]))
    with pytest.raises((ls.Error, RuntimeError), match="it does not hold"):
        ours(x, torch.tensor([-1, 0]))


@pytest.mark.slow
@pytest.mark.parametrize(("how", "shape"), [("compile", (4,)), ("export", (1, 4))])
def test_a_row_of_labels_ends_at_its_first_minus_one(how, shape):
    def losses(x, i):
        return [functional.multilabel_margin_loss(x, i, reduction=kind) for kind in ("none", "mean", "sum")]

    x, i = torch.tensor([0.1, 0.2, 0.4, 0.8]).view(shape), torch.tensor([3, 0, -1, 1]).view(shape)
    torch.testing.assert_close(list(built(how, losses, x, i)(x, i)), losses(x, i))


def test_an_exported_check_of_an_item_fires():
    def function(x, i):
        torch._check(i.max().item() < 5)
        return x * 2

    ours = built("export", function, x := torch.ones(4), torch.tensor([1, 2]))
    ours(x, torch.tensor([4, 2]))
    with pytest.raises(ls.Error, match="_assert_scalar"):
        ours(x, torch.tensor([1, 5]))


def test_checks_add_no_launch_and_equal_ones_are_made_once():
    x, i = torch.ones(9, 64), torch.tensor([1, 2])
    schedule = scheduled(lambda x, i: functional.embedding(i, x) + x.index_select(0, i), x, i)
    (launch,) = schedule.functions[0].launches
    assert launch.kernel.code.count("__assertfail") == 1


def test_indices_that_cannot_be_out_of_range_get_no_check():
    def function(x, i):
        return x[torch.arange(4)], x.gather(1, x.argsort(1)), functional.interpolate(x[None], scale_factor=1.5)

    kernels = scheduled(function, torch.ones(9, 64), torch.ones(1)).functions[0].kernels
    assert not any("__assertfail" in kernel.code for kernel in kernels.values())


def test_no_wgmma_kernel_carries_a_check():
    x, i = torch.ones(4096, 4096, dtype=torch.half, device="meta"), torch.ones(4096, dtype=torch.long, device="meta")
    launches = scheduled(lambda x, i: (x[i], x @ x)[1], x, i, target="sm_90a").functions[0].launches
    kinds = [("gemm/wgmma.cuh" in each.kernel.headers, "__assertfail" in each.kernel.code) for each in launches]
    assert (True, False) in kinds and (False, True) in kinds and (True, True) not in kinds


def test_a_tcgen05_kernel_carries_a_check_unharmed():
    x, i = torch.ones(128, 128, dtype=torch.half), torch.ones(64, dtype=torch.long)
    schedule = scheduled(lambda x, i: (x[i], x @ x)[1], x, i, target="sm_100a")
    (sass,), (compiled,) = machine_code(schedule).values(), compile_schedule(schedule).values()
    assert "__assertfail" in compiled.ptx and "UTCHMMA" in sass and sass.count("USETMAXREG") == 2
    assert "(C75" not in compiled.log and compiled.resources.spill_bytes == 0
    assert check(schedule, random_inputs(schedule.functions[0].function, {}), "sim").passed


def test_the_checker_draws_indices_that_pass():
    schedule = scheduled(lambda x, i: x.index_copy(0, i, x[:3] * 2), torch.ones(5, 4), torch.arange(3))
    assert check(schedule, random_inputs(schedule.functions[0].function, {}), "sim").passed
