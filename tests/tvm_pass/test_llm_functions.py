"""TVM's own functions for language models, against its build of them for the CPU."""

import numpy as np
import pytest
import tvm
from numpy.testing import assert_allclose
from tvm.relax.backend.gpu_generic import generic_get_sample_index
from tvm.relax.frontend import nn
from tvm.relax.frontend.nn.llm import _page_kernels as paging
from tvm.relax.frontend.nn.llm import position_embedding as rope
from tvm_pass.deployed import call_prim_func
from tvm_pass.modules import cuda, statuses

from lightsched.tvm import ApplyDefaultSchedule

pytestmark = pytest.mark.slow


def check(deploy, cases, atol=0):
    """Each case is a function, and then the arguments of each call."""
    mod = tvm.IRModule({name: each.with_attr("global_symbol", name) for name, (each, *_) in cases.items()})
    schedule = ApplyDefaultSchedule(target="a100")
    run, reference = deploy(tvm.compile(schedule(mod), cuda()), schedule), tvm.compile(mod, "llvm").jit()
    assert {*statuses(schedule).values()} == {"scheduled"}, schedule.explain()
    for name, (_, *calls) in cases.items():
        for arguments in calls:
            expected = call_prim_func(tvm, reference, tvm.cpu(), name, arguments)
            for got, wanted in zip(run(call_prim_func, name, arguments)[0], expected, strict=True):
                assert_allclose(got, wanted, rtol=0, atol=atol, err_msg=name)


def noise(*shape, dtype="float32"):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def test_pages_and_a_sampler(deploy):
    pages, flat = noise(3, 2, 2, 16, 24, dtype="float16"), noise(3, 16, 40, dtype="float16")
    slots = [np.array(each, "int32") for each in ([37], [5, -1, 47, 0, -1, 16], [])]
    keys = [noise(2, len(each), 2, 24, dtype="float16") for each in slots]
    totals = np.cumsum(np.random.default_rng(0).dirichlet(np.ones(700), 3), 1).astype("float32")
    draws, rows = np.array([[0], [0.3], [0.99], [1.5]], "float32"), np.array([[2], [0], [2], [1]])
    cases = {
        "append": (
            paging._kv_cache_transpose_append(2, 24, "float16"),
            *([pages, *new, places] for new, places in zip(keys, slots, strict=True)),
        ),
        "append_latent": (
            paging._kv_cache_transpose_append_mla(40, "float16"),
            *([flat, noise(len(places), 40, dtype="float16"), places] for places in slots),
        ),
        "read": (
            paging._kv_cache_debug_get_kv(3, 2, 24, "float16"),
            [pages, abs(slots[1]), *noise(2, 3, 6, 2, 24, dtype="float16"), 1],
        ),
        "read_latent": (
            paging._kv_cache_debug_get_kv_mla(3, 40, "float16"),
            [flat, abs(slots[1]), noise(3, 6, 40, dtype="float16"), 2],
        ),
        "sample": (generic_get_sample_index(), [totals, draws, rows, np.full((4, 1), -1)]),
    }
    check(deploy, cases)


SCALINGS = {
    "gptj": {},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": {"factor": 4.0, "beta_fast": 32, "beta_slow": 1, "inv_theta_log_scale": 0.054},
}


def test_rotary_embeddings(deploy):
    def case(scaling):
        calls = (
            [noise(n, 4, 16), np.arange(n, dtype="int32") * 7, noise(n, 2, 16), *noise(2, n, 1, 16), rotates]
            for n in (1, 6)
            for rotates in (0, 1)
        )
        return rope.llama_rope_with_position_map(10000, 1, 16, 2, 1, "float32", scaling, 12), *calls

    cases = {
        kind: case({"rope_type": kind, "original_max_position_embeddings": 32, **more})
        for kind, more in SCALINGS.items()
    }
    check(deploy, {"plain": case({}), **cases}, atol=1e-4)


class Sampler(nn.Module):
    def forward(self, chances, ranked, order, top_p, top_k, draws, rows):
        tokens = nn.sample_top_p_top_k_from_sorted_prob(ranked, order, top_p, top_k, draws, rows)
        return tokens, nn.renormalize_top_p_top_k_prob(chances, ranked, top_p, top_k)


def test_top_p_and_top_k(deploy):
    """The running sums are given, as they are a scheduled kernel's work."""
    rng, floats, integers = np.random.default_rng(0), "float32", "int64"
    ranked = -np.sort(-rng.dirichlet(np.ones(300), 4)).astype(floats)
    totals, order = ranked.cumsum(1), np.argsort(rng.random(ranked.shape))
    limits = np.array([[0], [0.6], [0.9], [2]], floats), np.array([[50], [300], [7], [999]])
    draws, rows, mass = rng.random((9, 1), floats), np.arange(9)[:, None] % 4, totals[:, 40:41].copy()
    given = {"chances": ranked, "ranked": ranked, "order": order, "top_p": limits[0], "top_k": limits[1]}
    given |= {"draws": draws, "rows": rows}
    spec = {name: nn.spec.Tensor(each.shape, str(each.dtype)) for name, each in given.items()}
    mod, _ = Sampler().export_tvm({"forward": spec})
    calls = {
        "get_renorm_prob": [totals, *limits, mass],
        "get_index_from_sorted": [totals, order, mass, draws, rows, np.full((9, 1), -1, integers)],
    }
    check(deploy, {name: (mod[name], arguments) for name, arguments in calls.items()})

    # TVM cannot build this one for the CPU.
    schedule = ApplyDefaultSchedule(target="a100")
    executable = tvm.compile(
        schedule(tvm.IRModule({"f": mod["get_renorm_cutoff"].with_attr("global_symbol", "f")})), cuda()
    )
    (*_, cutoffs), _ = deploy(executable, schedule)(call_prim_func, "f", [ranked, totals, *limits, mass])
    counts = np.minimum((totals < limits[0]).sum(1, keepdims=True) + 1, limits[1]).clip(1, 300)
    assert_allclose(cutoffs, np.take_along_axis(ranked, counts - 1, 1), rtol=0)
