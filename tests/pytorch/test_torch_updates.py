"""Mutations, scatters, sorts and scans, and the modes that people pass."""

import pytest
import torch

import lightsched as ls
from lightsched.pytorch import schedules
from lightsched.runtime import compiler


def check_mutating(harness, function, *inputs, **options):
    """The results and the arguments afterwards are eager's. Returns the launches."""
    compiled = harness.compile(function, **options)
    ours, theirs = ([x.clone() if torch.is_tensor(x) else x for x in inputs] for _ in range(2))
    harness.assert_same((compiled(*ours), ours), (harness.without_default_device(function)(*theirs), theirs))
    return [launch for schedule in schedules(compiled, *ours) for launch in schedule.report()]


def test_every_way_to_write_a_token_touches_only_that_token(harness):
    def step(caches, key, at, length):
        a, b, c, d, stacked, flat, turned = caches
        old = a[:, 4].sum(0)
        a[:, 4:5] = key
        b[1:, 3, :4] += 1
        c.index_copy_(1, length + torch.arange(1, device=at.device), key)
        d[torch.arange(2, device=at.device), at] = key[:, 0]
        stacked[1].index_copy_(1, at[:1], key)
        stacked[0][:, at[1:]] = -key
        flat.view(-1, 8)[at] = key[:, 0]
        turned[:, -2] = key[:, 0]
        length += 1
        return old, a[:, 3:6] * 2, stacked[1, :, :9] + 1

    caches = [torch.randn(2, 512, 8) for _ in range(4)] + [torch.randn(2, 2, 512, 8), torch.randn(2, 512, 8)]
    caches.append(torch.randn(512, 2, 8).transpose(0, 1))
    others = torch.randn(2, 1, 8), torch.tensor([5, 2]), torch.tensor([6])
    launches = check_mutating(harness, lambda *x: step(x[:7], *x[7:]), *caches, *others)
    assert sum(launch["written_bytes"] for launch in launches) < 2048


def test_a_position_may_be_symbolic(harness):
    def step(cache, key, at):
        cache[:, at : at + key.shape[1]] = key
        return cache[:, : at + 1].sum(1)

    launches = check_mutating(harness, step, torch.randn(2, 30, 8), torch.randn(2, 3, 8), 5, dynamic=True)
    assert len(launches) == 2  # the write and the sum, with no copy


def test_a_mutation_stays_in_place_beside_an_operator_that_pytorch_runs(harness):
    def step(cache, a, b, key):
        cache[3] = key
        late = cache[:4].logcumsumexp(0) + cache[2:6]
        kept = a.clone()
        a.copy_(b)
        b.copy_(kept)
        return late

    inputs = torch.randn(4096, 4), torch.randn(3), torch.randn(3), torch.randn(4)
    with pytest.warns(RuntimeWarning, match="logcumsumexp"):
        launches = check_mutating(harness, step, *inputs, strict=False)
    assert sum(launch["written_bytes"] for launch in launches) < 1024


FP8 = torch.float8_e4m3fn


def bytes_as_fp8(cache, at, rows):
    cache.view(FP8)[1, at] = rows.to(FP8)
    return cache.view(FP8)[1, :4, :2].float().nan_to_num()


def fp8_as_bytes(cache, at, rows):
    old = cache[0, 2].float().nan_to_num()
    cache[1].view(torch.uint8).index_copy_(0, at, rows.to(FP8).view(torch.uint8))
    cache[0, 2] = rows[0].to(FP8)
    return old


def bytes_as_floats(cache, at, rows):
    cache[1].view(torch.float32)[at] = rows[:, :4]
    return cache[1, 2] + 1


def bytes_as_flat_halves(cache, at, rows):
    cache.view(-1, 32).view(torch.float16)[at] = rows.half()


def floats_as_bytes(cache, at, rows):
    cache.view(torch.uint8)[0, 3:5, 1:17] += rows.abs().to(torch.uint8)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("step", "dtype"),
    [
        (bytes_as_fp8, torch.uint8),
        (fp8_as_bytes, FP8),
        (bytes_as_floats, torch.uint8),
        (bytes_as_flat_halves, torch.uint8),
        (floats_as_bytes, torch.bfloat16),
    ],
)
def test_a_write_through_a_view_of_another_type_touches_only_its_bytes(harness, step, dtype, dynamic):
    memory = torch.randint(256, (2, 256, 16 * dtype.itemsize), dtype=torch.uint8)  # with NaNs of every kind
    ours, theirs, others = memory.clone(), memory.clone(), (torch.tensor([7, 2]), torch.randn(2, 16))
    cache, compiled = ours.view(dtype).detach(), harness.compile(step)
    if dynamic:
        torch._dynamo.mark_dynamic(cache, 1)
    harness.assert_same((compiled(cache, *others), ours), (step(theirs.view(dtype), *others), theirs))
    if not dynamic:
        launches = [launch for schedule in schedules(compiled, cache, *others) for launch in schedule.report()]
        assert sum(launch["written_bytes"] for launch in launches) < 512


@pytest.mark.filterwarnings("ignore:lightsched lacks")
def test_an_input_may_be_changed_and_read_through_any_view(harness):
    def step(a, b, c, d, e):
        bits = a.view(torch.int32).flip(0)
        a.mul_(2)
        b.view(torch.int16).bitwise_xor_(1)
        d.copy_(d.view(torch.int32).flip(1) >> 20)
        e.as_strided((3,), (5,), 1).add_(1)
        c[2:].add_(c.as_strided((2, 4), (4, 1), 1) * 2)
        return bits, a.view(torch.int32) + 1, e * 2

    check_mutating(harness, step, *(torch.randn(4, 4) for _ in range(5)), strict=False)


def test_inputs_may_first_share_memory_on_a_later_call(harness):
    def step(a, b):
        a.copy_(b.flip(0) + 1)
        return b * 2

    def call(function, start):
        memory = torch.arange(40.0)
        return function(memory[:20], memory[start : start + 20]), memory

    lenient, strict = harness.compile(step, strict=False), harness.compile(lambda a, b: step(a, b))
    for compiled in lenient, strict:
        compiled(torch.randn(20), torch.randn(20))
        harness.assert_same(call(compiled, 20), call(step, 20))  # one storage, and no element in common
    with pytest.warns(RuntimeWarning, match="changes 'a', which shares memory with 'b'"):
        for start in 5, 0:
            harness.assert_same(call(lenient, start), call(step, start))
    with pytest.raises(ls.Error, match="strict forbids"):
        call(strict, 5)


def test_scatters(harness):
    def function(x, index, rows, source):
        unique = source.argsort(1)[:, :3]
        return {
            "scatter": (x.scatter(1, unique, source), x.scatter(0, index % 5, 2.5), x.scatter_add(1, index, source)),
            "reduce": [x.scatter_reduce(1, index, source, how, include_self=how == "amax") for how in ("amax", "mean")],
            "rows": (x.index_add(0, rows, source.repeat(5, 2)[:20], alpha=2), x.index_fill(1, rows[:2], 3)),
            "put": (x.index_put((rows - 5, rows), source[0, 0], accumulate=True), x.index_put((x > 0,), x[0, 0])),
            "count": torch.histc(rows.float(), 5, 0, 4),
        }

    harness.check(function, torch.randn(5, 8), torch.randint(8, (4, 4)), torch.randint(5, (20,)), torch.randn(4, 4))


def test_top_k_and_top_p_sampling_stay_in_one_function(harness):
    def function(logits):
        logits = logits.masked_fill(logits < logits.topk(20).values[:, -1:], -torch.inf)
        ordered, indices = logits.sort(descending=True, stable=True)
        dropped = (ordered.softmax(-1).cumsum(-1) > 0.8).scatter(1, indices, ordered.softmax(-1).cumsum(-1) > 0.8)
        return logits.masked_fill(dropped, -torch.inf), logits.cummax(1), ordered[:, :20].T.cumprod(0)

    logits = torch.randn(2, 70)
    assert len(schedules(harness.check(function, logits), logits)) == 1


def test_rotary_embedding_by_complex_numbers(harness):
    def function(x, table, angle):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        turns = table[2:5].view(1, 3, 4), torch.polar(torch.ones_like(angle), angle)
        return [torch.view_as_real(pairs * turn).flatten(-2) for turn in turns]

    harness.check(function, torch.randn(2, 3, 8), torch.randn(9, 4, dtype=torch.complex64), torch.randn(3, 4))


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"])
def test_modes_are_accepted(harness, mode):
    (schedule,) = schedules(torch.compile(lambda x: x + 1, backend="lightsched", mode=mode), torch.ones(2))
    assert len(schedule.report()) == 1


def test_tf32_follows_pytorch_unless_it_is_an_option(harness):
    x, square = torch.ones(8, 8), lambda x: x @ x
    following, fixed = harness.compile(square), harness.compile(lambda x: square(x), tf32=False)
    try:
        for precision in "highest", "high", "medium", "highest":
            torch.set_float32_matmul_precision(precision)
            assert [schedules(f, x)[0].target.tf32 for f in (following, fixed)] == [precision != "highest", False]
    finally:
        torch.set_float32_matmul_precision("highest")


def test_functions_and_graphs_share_their_kernels(harness, monkeypatch):
    def model(x, weights):
        for weight in weights:
            x = (x @ weight).relu().digamma()
        return x

    sources = set()
    original = compiler.compile_source
    monkeypatch.setattr(compiler, "compile_source", lambda source, arch: sources.add(source) or original(source, arch))
    x, weights = torch.rand(1, 8), [torch.rand(8, 8) for _ in range(3)]
    with pytest.warns(RuntimeWarning, match="digamma"):
        for count in 3, 2:
            harness.compile(model, strict=False)(x, weights[:count])
    assert len(sources) == 1
