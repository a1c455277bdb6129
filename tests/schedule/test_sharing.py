"""Small launches share one: side by side, or in turn in each stripe."""

import attrs
import numpy as np
import pytest
from generators import random_sharing, random_states
from kernel_cases import assert_exact, choices_of, free_launches, labels_of
from support import assert_matches_reference, compile_schedule, machine_code

import lightsched as ls
from lightsched import ops, te
from lightsched.ir.dtypes import to_numpy
from lightsched.kernels.gemm.wgmma import WgmmaTile
from lightsched.rules import Fallback, Matmul
from lightsched.rules.matmul.choices import Gemm
from lightsched.schedule.sharing import Shared
from lightsched.target.gpus import as_target


def apart(name="h100"):
    return attrs.evolve(as_target(name), shares_launches=False)


def labels(schedule):
    """Of each shared launch, by branch."""
    return [[[each.label for each in branch] for branch in shared.branches] for shared in choices_of(schedule, Shared)]


def microseconds(schedule, dims=None):
    return sum(launch["modelled_us"] for launch in schedule.report(dims))


def routing(tokens, experts=128, chosen=8):
    logits = te.placeholder((tokens, experts), "float32", "logits")
    weights, picks = ops.topk(ops.softmax(logits), chosen)
    picks = ops.reshape(picks, (tokens * chosen,))
    none, ones = te.compute((experts,), lambda _: 0), te.compute(picks.shape, lambda _: 1)
    return te.function([logits, weights, ops.argsort(picks), ops.cumsum(ops.index_add(none, picks, ones))])


def norms(*shapes):
    inputs = [te.placeholder(shape, "float16", f"x{number}") for number, shape in enumerate(shapes)]
    return te.function([*inputs, *map(ops.softmax, inputs)])


@pytest.mark.parametrize("seed", [n if n in (1, 7, 12) else pytest.param(n, marks=pytest.mark.slow) for n in range(60)])
def test_random_small_steps_are_exact(seed, device):
    assert random_sharing.check(seed, device).source()


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in (*range(2, 40), 66, 89))]
)
def test_random_layers_update_their_states_in_place(seed, device):
    assert random_states.check(seed, device).source()


def test_the_random_steps_reach_chains_and_neighbours():
    schedules = [ls.apply_default_schedule(random_sharing.Graph(seed).build(), "h100") for seed in range(16)]
    found = [shared for schedule in schedules for shared in labels(schedule)]
    assert any(each.has_prologue for schedule in schedules for each in choices_of(schedule, Shared))
    assert any(len(shared) > 1 for shared in found)
    assert any(shared.count(["matmul"]) > 1 for shared in found)
    chained = {label for shared in found for branch in shared if len(branch) > 1 for label in branch}
    assert chained >= {"sort", "scan", "rows", "elementwise"}
    shared = [each for schedule in schedules for each in choices_of(schedule, Shared)]
    striped = [
        branch for each in shared for branch, count in zip(each.branches, each.stripes, strict=True) if count > 1
    ]
    assert {each.label for branch in striped for each in branch} >= {"sort", "scan", "rows", "finish"}


def test_a_few_tokens_are_routed_in_one_launch_with_the_same_bits(device):
    shared, plain = (ls.apply_default_schedule(routing(8), target) for target in ("h100", apart()))
    assert len(shared.report()) == 1 and len(plain.report()) >= 5 and microseconds(shared) < microseconds(plain)
    logits = np.random.default_rng(0).normal(size=(8, 128)).astype("float32")
    got, want = (ls.build(schedule, device=device)(logits) for schedule in (shared, plain))
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    picks = np.argsort(-logits, axis=1)[:, :8].ravel()
    np.testing.assert_array_equal(got[1], np.argsort(picks, kind="stable"))
    np.testing.assert_array_equal(got[2], np.bincount(picks, minlength=128).cumsum())
    (compiled,) = compile_schedule(shared).values()
    assert not compiled.resources.spill_bytes


@pytest.mark.parametrize("tokens", [64, 2048, 16384])
def test_many_tokens_keep_all_the_sms(tokens):
    shared, plain = (ls.apply_default_schedule(routing(tokens), target) for target in ("h100", apart()))
    assert microseconds(shared) <= microseconds(plain)
    assert shared.functions[0].launches[0].launch.blocks.value > 1


def assert_same_bits(module, device, target):
    """As with a launch each, and sooner by the model. Returns the shared schedule."""
    shared, random = ls.apply_default_schedule(module, target), np.random.default_rng(0)
    plain = ls.apply_default_schedule(module, attrs.evolve(shared.target, shares_launches=False))
    inputs = {p.name: (random.normal(size=shape) / 4).astype(to_numpy(p.input.dtype)) for p, shape in shapes_of(module)}
    got, want = (ls.compile_and_run(schedule, inputs, device=device) for schedule in (shared, plain))
    for name, values in want.items():
        np.testing.assert_array_equal(got[name], values)
    assert microseconds(shared) < microseconds(plain)
    return shared


def stripes_of(schedule):
    return [count for shared in choices_of(schedule, Shared) for count in shared.stripes]


@pytest.mark.parametrize("tokens", [75, pytest.param(601, marks=pytest.mark.slow)])
def test_steps_that_stay_within_their_rows_run_in_stripes(device, tokens):
    logits = te.placeholder((tokens, 40), "float32", "logits")
    weights, picks = ops.topk(ops.softmax(logits), 4)
    schedule = assert_same_bits(te.function([logits, ops.cumsum(weights), picks]), device, "h100")
    assert len(schedule.report()) == 1 and stripes_of(schedule)[0] > 1


@pytest.mark.parametrize(
    ("reading", "is_striped"),
    [
        (lambda y, _: ops.flip(y, 1), True),
        (lambda y, picks: ops.gather(y, picks, 1), True),
        (lambda y, _: ops.flip(y, 0), False),
        (lambda y, _: ops.pad(y, [(1, 0), (0, 0)])[:-1], False),
        (lambda y, _: ops.pad(y, [(0, 1), (0, 0)])[1:], False),
        (lambda y, picks: ops.gather(y, picks, 0), False),
    ],
)
def test_a_step_that_reads_other_rows_is_not_striped(reading, is_striped):
    x, picks = te.placeholder((512, 64), "float32", "x"), te.placeholder((512, 64), "int32", "picks")
    y = ops.softmax(x)
    schedule = ls.apply_default_schedule(te.function([x, picks, y, ops.sort(reading(y, picks))]), "h100")
    assert any(count > 1 for count in stripes_of(schedule)) == is_striped


def projected_and_normed(rows, width, inner):
    (x, w), (y,) = products("float16", (rows, width, inner))
    residual = te.placeholder(y.shape, "float16", "residual")
    return te.function([x, w, residual, stream := residual + y, ops.rms_norm(stream)])


@pytest.mark.parametrize("shape", [(20, 120, 2048), pytest.param((150, 200, 4096), marks=pytest.mark.slow)])
def test_a_norm_follows_in_the_block_that_finishes_its_row(device, shape):
    module = projected_and_normed(*shape)
    schedule = assert_same_bits(module, device, "a100")
    assert labels(schedule) == [[["finish", "rows"]]] and stripes_of(schedule)[0] > 1
    assert_matches_reference(module, device, "a100")


def test_stripes_at_full_size_spill_nothing():
    schedule = ls.apply_default_schedule(projected_and_normed(8, 2048, 8192), "h100")
    assert stripes_of(schedule) == [8]
    assert not any(each.resources.spill_bytes for each in compile_schedule(schedule).values())


@pytest.mark.parametrize(("tokens", "launches"), [(1, ["matmul"]), (2, ["matmul", "window"])])
def test_a_step_of_a_causal_convolution_is_its_products_epilogue(device, tokens, launches):
    (x, w), (y,) = products("float16", (6 * tokens, 72, 64))
    state, taps = te.placeholder((6, 72, 3), "float16", "state"), te.placeholder((72, 4), "float16", "taps")
    history = ops.concat([state, ops.transpose(ops.reshape(y, (6, tokens, 72)), (0, 2, 1))], 2)
    tap = te.reduce_axis((0, 4), "tap")
    mixed = te.compute((6, 72, tokens), lambda b, c, t: te.sum(history[b, c, t + tap] * taps[c, tap], tap))
    schedule = assert_exact(te.function([x, w, state, taps, mixed]), device, apart("a100"))
    assert labels_of(schedule) == launches


@pytest.mark.parametrize(("rows", "count"), [(8, 1), (8192, 2)])
def test_the_gate_of_a_few_rows_joins_the_other_products_of_its_input(device, rows, count):
    (x, w), (y,) = products("float16", (rows, 136, 64))
    gate = te.placeholder(w.shape, "float16", "gate")
    module = te.function([x, w, gate, (y - ops.max(y, 1, keepdims=True)) * ops.clip(ops.dense(x, gate), -2, 2)])
    schedule = assert_exact(module, device, apart()) if count == 1 else ls.apply_default_schedule(module, apart())
    assert labels_of(schedule).count("matmul") == count


def test_a_few_rows_are_put_back_in_order_by_their_product(device):
    (x, w), (y,) = products("float16", (12, 72, 64))
    keys = te.placeholder((12,), "int32", "keys")
    module = te.function([x, w, keys, ops.index_copy(zeros(y.shape, "float16"), ops.argsort(keys), y)])
    assert labels_of(assert_exact(module, device, apart())) == ["sort", "matmul"]


def test_independent_launches_run_side_by_side(device):
    x, y = te.placeholder((300, 2048), "float16", "x"), te.placeholder((70, 136), "float16", "y")
    module = te.function([x, y, x - ops.max(x, 1, keepdims=True), ops.transpose(y), ops.sort(y)])
    assert len(assert_exact(module, device, "sm_80").report()) == 1


def products(dtype, *shapes):
    """The operands of independent products, and their results."""
    left = [te.placeholder((m, k), dtype, f"x{number}") for number, (m, _, k) in enumerate(shapes)]
    right = [te.placeholder((n, k), dtype, f"w{number}") for number, (_, n, k) in enumerate(shapes)]
    return [*left, *right], list(map(ops.dense, left, right))


@pytest.mark.parametrize(("dtype", "gpu"), [("float16", "sm_80"), ("float32", "sm_75")])
def test_independent_products_run_side_by_side_with_the_same_bits(device, dtype, gpu):
    operands, results = products(dtype, (70, 72, 64), (40, 64, 72), (70, 72, 64))
    module, random = te.function([*operands, *results]), np.random.default_rng(0)
    shared, plain = assert_exact(module, device, gpu), ls.apply_default_schedule(module, apart(gpu))
    assert labels(shared) == [[["matmul"]] * 3] and microseconds(shared) < microseconds(plain)
    assert shared.report()[0]["operations"] == sum(launch["operations"] for launch in plain.report())
    inputs = {p.name: random.normal(size=shape).astype(dtype) for p, shape in shapes_of(module)}
    got, want = (ls.compile_and_run(schedule, inputs, device=device) for schedule in (shared, plain))
    for name, values in want.items():
        np.testing.assert_array_equal(got[name], values)
    (compiled,) = compile_schedule(shared).values()
    assert not compiled.resources.spill_bytes


@pytest.mark.parametrize("tile", [WgmmaTile(64, 64, ping_pong=True), WgmmaTile(128, 64, cluster_n=2)])
def test_persistent_products_each_deal_out_their_own_tiles(device, tile):
    operands, results = products("float16", (152, 200, 72), (264, 136, 64))
    module, rules = te.function([*operands, *results]), [Matmul(_tiles=(tile,)), Fallback()]
    schedule = assert_exact(module, device, free_launches("sm_90a", sms=2), rules=rules)
    assert labels(schedule) == [[["matmul"]] * 2] and schedule.report()[0]["grid"][0] == 4
    assert schedule.report()[0]["written_bytes"] == 2 * (152 * 200 + 264 * 136)


def test_large_products_stay_pipelined_side_by_side():
    operands, results = products("bfloat16", (4096, 4096, 1024), (4096, 2048, 2048))
    schedule = ls.apply_default_schedule(te.function([*operands, *results]), "h100")
    assert [gemm.loop for gemm in choices_of(schedule, Gemm)] == ["wgmma"] * 2
    ((compiled,), (sass,)) = compile_schedule(schedule).values(), machine_code(schedule).values()
    assert "(C75" not in compiled.log and sass.count("USETMAXREG") == 4
    assert (compiled.resources.registers, compiled.resources.stack_bytes) == (168, 0)


def test_a_product_of_one_row_runs_beside_small_work(device):
    operands, results = products("float16", (1, 200, 520), (1, 300, 264))
    x = te.placeholder((70, 136), "float16", "x")
    schedule = assert_exact(te.function([x, *operands, ops.sort(x), *results]), device, "h100")
    assert labels(schedule) == [[["sort"], ["gemv"], ["gemv"]]]


def test_a_product_runs_beside_neither_its_source_nor_a_copy(device):
    (x, w), (y,) = products("float16", (70, 64, 64))
    other = te.placeholder((64, 136), "float16", "other")
    module = te.function([x, w, other, ops.dense(ops.clip(y, -3, 3), w), ops.transpose(other)])
    assert not labels(assert_exact(module, device, "sm_80"))


def test_large_work_keeps_its_occupancy():
    x, y = te.placeholder((2**28,), "float16", "x"), te.placeholder((4096, 16384), "float16", "y")
    assert not labels(ls.apply_default_schedule(te.function([x, y, x + 1, ops.softmax(y)]), "h100"))
    assert len(ls.apply_default_schedule(norms((65536, 128), (8192, 128)), "h100").report()) == 1


def test_the_packs_of_weights_share_a_launch_and_their_code():
    x = te.placeholder((8, 32, 32, 128), "float16", "x")
    weights, y = [te.placeholder((128, 128, 3, 3), "float16", f"w{number}") for number in range(4)], x
    for each in weights:
        y = ops.conv2d(y, each, padding=1, layout="NHWC", kernel_layout="OIHW")
    schedule = ls.apply_default_schedule(te.function([x, *weights, y]), "h100")
    assert labels(schedule) == [[["repack"]] * 4] and schedule.source().count("= SubBlock<") == 1


def test_a_counter_is_not_advanced_beside_its_reader(device):
    x, step = te.placeholder((8, 64), "int32", "x"), te.placeholder((1,), "int32", "step")
    schedule = ls.apply_default_schedule(te.function([x, (step, step + 1), ops.cumsum(x + step)]), "sm_80")
    values, counter = np.ones((8, 64), "int32"), np.array([4], "int32")
    _, sums = ls.build(schedule, device=device)(values, counter, out=(counter, np.empty_like(values)))
    assert not labels(schedule) and counter == 5 and (sums == 5 * np.arange(1, 65)).all()


def token(width, hidden, norm=ops.rms_norm, also_normed=False):
    x, gain = te.placeholder((1, width), "float16", "x"), te.placeholder((width,), "float16", "gain")
    gate, up = (te.placeholder((hidden, width), "float16", name) for name in ("gate", "up"))
    normed = norm(x, gain)
    result = ops.silu(ops.dense(normed, gate)) * ops.dense(normed, up)
    return te.function([x, gain, gate, up, result, *[normed] * also_normed])


@pytest.mark.parametrize(("norm", "also_normed", "sms"), [(ops.rms_norm, False, 2), (ops.layer_norm, True, 132)])
def test_the_norm_of_a_token_is_repeated_in_its_product(device, norm, also_normed, sms):
    module, random = token(1032, 300, norm, also_normed), np.random.default_rng(0)
    target = attrs.evolve(as_target("h100"), sms=sms)
    inputs = {p.name: random.normal(size=shape).astype("float16") / 4 for p, shape in shapes_of(module)}
    shared = assert_matches_reference(module, device, target, inputs=inputs)
    assert labels(shared) == [[["rows"], ["gemv"]]] and len(shared.report()) == 1
    plain = ls.apply_default_schedule(module, attrs.evolve(target, shares_launches=False))
    got, want = (ls.compile_and_run(schedule, inputs, device=device) for schedule in (shared, plain))
    for name, values in want.items():
        np.testing.assert_array_equal(got[name], values)


def shapes_of(module):
    return [(p, [extent.value for extent in p.input.shape]) for p in module.function().parameters if p.input]


def test_a_repeated_norm_at_full_size_spills_nothing_and_is_never_stored():
    schedule = ls.apply_default_schedule(token(4096, 14336), "h100")
    ((launch,), (compiled,)) = schedule.report(), compile_schedule(schedule).values()
    assert launch["written_bytes"] == 2 * 14336 and not compiled.resources.spill_bytes
    assert microseconds(schedule) < microseconds(ls.apply_default_schedule(token(4096, 14336), apart()))


def zeros(shape, dtype):
    return te.compute(shape, lambda *_: te.const(0, dtype))


@pytest.mark.parametrize(("updates", "bins"), [(64, 128), (16384, 256), (10**6, 200), (3000, 4000)])
def test_integers_are_counted_with_no_sort(updates, bins):
    x = te.placeholder((updates,), "float32", "x")
    places = ops.clip(x * 7 / 3 + 0.5, -1, bins).astype("int32")
    counts = ops.index_add(zeros((bins,), "int32"), places, zeros((updates,), "int32") + 1)
    assert "sort" not in labels_of(ls.apply_default_schedule(te.function([x, counts]), "h100"))


@pytest.mark.parametrize("case", ["counts", "squares", "weighted", "top", "part", "floats"])
def test_a_total_of_integers_does_not_wait_for_their_sort(device, case):
    x, weights = (te.placeholder((300,), "int32", name) for name in ("x", "weights"))
    order = ops.topk(x, 100)[1] if case == "top" else ops.argsort(x)
    keys = ops.take(x, order, 0)
    if case == "counts":
        total = ops.index_add(zeros((4,), "int32"), keys + 1, zeros((300,), "int32") + 1)
    else:
        terms = {
            "weighted": lambda: keys * weights,
            "part": lambda: keys[:200],
            "floats": lambda: keys.astype("float32"),
        }
        total = ops.sum(terms.get(case, lambda: keys * keys)(), 0, keepdims=True)
    schedule = assert_exact(te.function([x, weights, order, total]), device, apart())
    launches = [each.launch for each in schedule.functions[0].launches]
    sorted_here = {buffer for each in launches if each.label == "sort" for buffer in each.writes}
    (summing,) = (each for each in launches if schedule.functions[0].function.outputs[1] in each.writes)
    assert sorted_here.isdisjoint(summing.buffers) == (case in ("counts", "squares"))


@pytest.mark.parametrize("is_sorted", [False, True])
def test_a_new_buffer_is_not_filled_where_it_is_overwritten(device, is_sorted):
    rows, keys = te.placeholder((200, 64), "float16", "rows"), te.placeholder((200,), "int32", "keys")
    module = te.function(
        [rows, keys, ops.index_copy(zeros(rows.shape, "float16"), ops.argsort(keys) if is_sorted else keys, rows)]
    )
    inputs = {"keys": np.random.default_rng(0).integers(-5, 205, 200, "int32")}  # some rows keep their zeros
    schedule = assert_exact(module, device, apart(), inputs=inputs)
    assert sum(launch["written_bytes"] for launch in schedule.report()) < 1.2 * 200 * 64 * 2


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_sum_over_a_few_experts_joins_the_norm_after_it(device, dtype):
    outputs, weights = te.placeholder((5, 4, 136), dtype, "outputs"), te.placeholder((5, 4, 1), dtype, "weights")
    residual = te.placeholder((5, 136), dtype, "residual")
    stream = residual + ops.sum(outputs * weights, 1)
    module = te.function([outputs, weights, residual, stream, ops.rms_norm(stream)])
    schedule = assert_matches_reference(module, device, apart())
    assert labels_of(schedule) == ["rows"]
    inputs = {p.name: np.full(shape, 1, to_numpy(dtype)) for p, shape in shapes_of(module)}
    inputs["outputs"][:, 0], inputs["outputs"][:, 3], inputs["residual"][:] = 256, -256, 0  # 257 is no bfloat16
    assert (next(iter(ls.compile_and_run(schedule, inputs, device=device).values())) == 2).all()
