from lightsched.analysis.index.facts import path_facts
from lightsched.ir.expr import Buffer, axis, const, if_then_else, less, load


def test_a_load_has_only_the_conditions_of_every_path_to_it():
    i = axis("i", 10)
    read, is_inside = load(Buffer("x", (const(6),), "int32"), [i]), less(i, 6)
    guarded = if_then_else(is_inside, read, const(5, "int32"))
    negated = const(0, "int32") - read
    for value, is_known in (guarded, True), (guarded - negated, False), (negated - guarded, False):
        ((_, facts),) = path_facts(value)
        assert facts.proves(is_inside) == is_known
