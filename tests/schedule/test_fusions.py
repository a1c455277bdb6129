"""The hook through which rules propose fusions, and what the other rules of a chain still have to say."""

import random

import attrs
import pytest
from generators.random_graphs import Graph
from kernel_cases import assert_exact, choices_of, planned, rules_of
from support import assert_matches_reference, seeded

import lightsched as ls
from lightsched import ops, te
from lightsched.analysis.group import Group
from lightsched.ir.expr import ONE
from lightsched.plan import Fusion
from lightsched.rules import DEFAULT_RULES, Decline, Fallback, Matmul
from lightsched.rules.matmul.choices import Gemm


def half(*shape, name="x"):
    return te.placeholder(shape, "float16", name)


def never(group, target):
    return Decline("not mine")


def proposing(hook):
    def mine(group, target):
        return Decline("")

    mine.propose_fusions = hook
    return [mine, *DEFAULT_RULES]


def no_epilogue(group, target):
    consumers = group.downstream(group.reductions)[1:]
    return Decline("epilogues run apart", consumers[0] if consumers else None)


def two_products():
    x, w, v = half(8, 64), half(32, 64, name="w"), half(32, 64, name="v")
    return te.function([x, w, v, ops.relu(ops.dense(x, w, name="first")), ops.dense(x, v, name="second")])


def test_a_rule_ahead_still_gets_the_product_that_it_takes(device):
    def mine(group, target):
        if group.stages[0].name != "first":
            return Decline("not mine")
        return Decline("it fuses nothing", group.stages[1]) if group.stages[1:] else Fallback()(group, target)

    assert rules_of(assert_exact(two_products(), device)) == ["Matmul"]
    rules = [mine, *DEFAULT_RULES]
    assert rules_of(assert_exact(two_products(), device, rules=rules)) == [
        "mine",
        "Fallback",
        "Matmul",
    ]


def test_a_cut_by_a_rule_ahead_leaves_the_rest_of_a_fusion(device):
    rules = [no_epilogue, *DEFAULT_RULES]
    assert rules_of(assert_exact(two_products(), device, rules=rules)) == ["Matmul", "Fallback"]
    x, w, ends = half(64, 64), half(4, 64, 64, name="w"), te.placeholder((4,), "int32", "ends")
    module = te.function([x, w, ends, ops.relu(ops.grouped_mm(x, w, ends))])
    schedule = assert_exact(module, device, rules=rules)
    assert rules_of(schedule) == ["Matmul", "Fallback"] and choices_of(schedule, Gemm)[0].is_grouped


def no_prologue(group, target):
    return Decline("operands are stored first", group.reductions[0] if group.reductions else None)


@pytest.mark.parametrize("is_returned", [False, True])
@pytest.mark.parametrize("ahead", [[no_prologue], [no_epilogue, no_prologue], [no_prologue, no_epilogue]])
def test_a_cut_before_a_grouped_product_leaves_it_on_tensor_cores(ahead, is_returned, device):
    x, w, ends = half(64, 64), half(4, 64, 64, name="w"), te.placeholder((4,), "int32", "ends")
    operand = ops.relu(x, name="operand")
    module = te.function([x, w, ends, *[operand] * is_returned, ops.relu(ops.grouped_mm(operand, w, ends))])
    schedule = assert_exact(module, device, rules=[*ahead, *DEFAULT_RULES])
    (gemm,) = choices_of(schedule, Gemm)
    assert gemm.is_grouped and gemm.atom.uses_tensor_cores
    assert rules_of(schedule) == ["Fallback", "Matmul", "Fallback"][: 1 + len(ahead)]
    assert schedule.report()[0]["stages"] == ["operand"]


def test_an_operand_that_is_cut_off_two_products_is_stored_once(device):
    x, w, v = half(8, 64), half(32, 64, name="w"), half(32, 64, name="v")
    operand = ops.relu(x)
    module = te.function([x, w, v, ops.dense(operand, w), ops.dense(operand, v)])
    assert rules_of(assert_exact(module, device, rules=[no_prologue, *DEFAULT_RULES])) == ["Fallback", "Matmul"]


def test_attention_is_fused_behind_another_rule_that_fuses():
    q, k, v = (half(1, 2, 64, 64, name=name) for name in "qkv")
    module = te.function([q, k, v, ops.attention(q, k, v)])
    assert rules_of(ls.apply_default_schedule(module, "sm_80", rules=[Matmul(), *DEFAULT_RULES])) == ["Attention"]


def claiming(*names):
    def hook(graph):
        stages = tuple(stage for stage in graph.whole.stages if stage.name in names)
        yield Fusion(Group(stages, ()), plan=Fallback())

    return proposing(hook)


def test_any_stage_of_a_claim_may_be_read_or_be_an_output(device):
    x = te.placeholder((6, 40), "int32", "x")
    most = ops.max(x, 1, keepdims=True, name="most")
    early = ops.sum(most, 0, name="early")
    module = te.function([x, most, early, ops.sum(x - most, 0, name="late")])
    stages = [stage.name for stage in module.function().stages]
    assert stages.index("early") < stages.index("late")
    schedule = assert_exact(module, device, rules=claiming(*set(stages) - {"early"}))
    assert rules_of(schedule)[:2] == ["mine", "mine"] and planned(schedule)[-1].stages == ("early",)
    with pytest.raises(ls.Error, match="leaves out a stage between its own"):
        ls.apply_default_schedule(module, "sm_80", rules=claiming("most", "late"))


def test_independent_work_shares_a_launch_where_the_model_agrees(device):
    def hook(graph):
        parts = tuple(group for group in graph.groups() if not group.reductions)
        yield Fusion(graph.merged(parts), parts, rows=ONE)

    x, y = half(16, 16), half(8, name="y")
    doubled = x * 2
    module = te.function([x, y, doubled, doubled @ x, y + 1])
    assert rules_of(assert_exact(module, device)) == ["Fallback", "Fallback", "Matmul"]
    assert rules_of(assert_exact(module, device, rules=proposing(hook))) == ["Fallback", "Matmul"]


def test_a_fusion_may_bring_stages_of_its_own_and_be_fused_further(device):
    def hook(graph):
        if not graph.groups():  # the work on constants alone
            return
        first, second = graph.groups()
        renamed = attrs.evolve(first, stages=tuple(attrs.evolve(stage, name="new") for stage in first.stages))
        yield Fusion(renamed, (first,))
        yield Fusion(graph.merged([renamed, second]), (renamed, second), never)

    schedule = assert_exact(two_products(), device, rules=proposing(hook))
    assert [each.stages for each in planned(schedule)] == [("new", "new"), ("second",)]


@pytest.mark.parametrize("seed", seeded(6, 60))
def test_random_fusions_keep_the_values(seed, device):
    draw = random.Random(seed)

    def hook(graph):
        for _ in range(4):
            if len(groups := graph.groups()) > 1:
                parts = tuple(sorted(draw.sample(groups, 2), key=groups.index))
                yield Fusion(graph.merged(parts), parts, draw.choice([never, Fallback()]))

    assert_matches_reference(Graph(seed).build(), device, rules=proposing(hook))


@pytest.mark.parametrize("seed", seeded(4, 30))
def test_random_cuts_by_a_rule_ahead_keep_the_values(seed, device):
    draw = random.Random(seed)

    def maybe(value):
        return draw.choice([value, ops.relu(value), value + 1, ops.relu(value) - 1])

    x, ends = half(24, 32), te.placeholder((3,), "int32", "ends")
    is_grouped, operand = draw.random() < 0.5, maybe(x)
    weights = [half(*[3] * is_grouped, 32, 32, name=name) for name in "wv"]
    first, second = (
        maybe(ops.grouped_mm(maybe(operand), w, ends) if is_grouped else maybe(operand) @ maybe(w)) for w in weights
    )
    kept = [each for each in (operand, first) if each is not x and draw.random() < 0.5]
    module = te.function([x, ends, *weights, *kept, first + second])
    marked = {stage.name for stage in module.function().stages if draw.random() < 0.4}

    def cutting(group, target):
        stages = [stage for stage in group.stages if stage.name in marked]
        return Decline("cut", draw.choice(stages) if stages else None)

    assert_exact(module, device, rules=[cutting, *DEFAULT_RULES])
