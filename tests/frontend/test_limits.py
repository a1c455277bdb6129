"""What is past a limit is refused before the work is done, and long flat expressions are within them."""

import ast
import random

import numpy as np
import pytest
from frontend.scripts import read, run, script

import lightsched as ls
from lightsched import ops, te
from lightsched.frontend.tvmscript import syntax
from lightsched.ir import limits

SIGNATURE = "x=int32[2] y=int32[2]"


def doubling(levels, leaf="y[0] = y[0] * 3", calls="  {0}(y)\n  {0}(y)\n"):
    """Each macro calls the one before it twice."""
    macros = "".join(f"@T.macro\ndef m{k + 1}(y):\n" + calls.format(f"m{k}") for k in range(levels))
    return f"@T.macro\ndef m0(y):\n  {leaf}\n{macros}"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (doubling(60) + script(SIGNATURE, "m60(y)"), "more than 50000 stages"),
        (script(SIGNATURE, doubling(60) + "m60(y)"), "more than 50000 stages"),
        (doubling(60, "y[0] = 1") + script(SIGNATURE, "m60(y)"), "more than 50000 stages"),
        (doubling(60, "pass") + script(SIGNATURE, "m60(y)"), "more than 1000000 statements"),
        (doubling(40, calls="  if y[1]: {0}(y)\n  else: {0}(y)\n") + script(SIGNATURE, "m40(y)"), "50000 stages"),
        ("@T.macro\ndef m(n):\n  if n: m(n - 1); m(n - 1)\n" + script(SIGNATURE, "m(40)"), "5000 statements"),
        ("def f(n):\n  for _ in range(10**12): pass\n" + script(SIGNATURE, "y[0] = f(1)"), "5000 statements"),
        # The stray bracket shows that these are refused before they are parsed.
        (script(SIGNATURE, "y[0] += 1\n" * 50_001 + ")"), ":1: .* more than 50000 stages"),
        (script(SIGNATURE, "for i in range(2): y[i] += 1\n" * 50_001 + ")"), ":1: .* more than 50000 stages"),
        (script(SIGNATURE, "y[0] = x[0]" + " + x[1]" * 100_001 + "\n)"), ":3: .* more than 100000 operations"),
    ],
    ids=range(10),
)
def test_scripts_past_a_limit(text, cause):
    with pytest.raises(ls.Error, match=cause):
        ls.parse(text)


def test_the_stage_limit_is_exact(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STAGES", 8)
    monkeypatch.setattr(limits, "MAX_UNFORESEEN_STATEMENTS", 0)
    assert run(ls.parse(doubling(3) + script("y=int32[2]", "m3(y)")).function(), y=[1, 1])["y"].tolist() == [3**8, 1]
    with pytest.raises(ls.Error, match="more than 8 stages"):
        ls.parse(doubling(3) + script(SIGNATURE, "m3(y)\nm0(y)"))
    total = "for k in range(2):\n with T.block():\n  v = T.axis.R(2, k)\n  with T.init():\n   y[()] = y[()] * 2\n"
    assert len(read("x=int32[2] y=int32[]", (total + "  y[()] += x[v]\n") * 8).stages) == 8
    y = te.placeholder(2)
    for _ in range(8):
        y = y + 1
    with pytest.raises(ls.Error, match="more than 8 stages"):
        y + 1


LONG, SHORT = te.placeholder(10**9), te.placeholder(2)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: ops.split(LONG, 10**9), "50000 stages"),
        (lambda: ops.split(LONG, [10**4] * 10**5), "50000 stages"),
        (lambda: te.compute(2, lambda i: [i] * 10**6), "50000 stages"),
        (lambda: ops.concat([SHORT] * 30_000), "100000 operations"),
        (lambda: te.placeholder(range(10**12)), "100000 items"),
        (lambda: ops.reshape(SHORT, [1] * 90_000 + [2]), "90001 dimensions; the limit is 24"),
        (lambda: ops.broadcast_to(SHORT, [2] * 90_000), "90000 dimensions"),
        (lambda: SHORT[(None,) * 90_000], "90000 dimensions"),
        (lambda: te.argmax(SHORT[0], [te.reduce_axis(2)] * 90_000), "90000 axes; the limit is 48"),
    ],
)
def test_tensors_past_a_limit(build, cause):
    with pytest.raises(ls.Error, match=cause):
        build()


def test_a_flat_sum_longer_than_python_parses():
    terms = "".join(f" {'+-'[k % 3 == 0]} x[{k % 2}]" + "\n" * (k % 50 == 0) for k in range(3500))
    want = sum((-1 if k % 3 == 0 else 1) * (5, -7)[k % 2] for k in range(3500))
    function = read(SIGNATURE, f"y[0] = (1{terms})\ny[1] = 0")
    np.testing.assert_array_equal(run(function, x=[5, -7])["y"], [want + 1, 0])


def test_a_mistake_in_a_long_sum_has_its_line():
    with pytest.raises(ls.Error, match=":3503: unknown name 'z'"):
        read(SIGNATURE, "y[0] = (1" + "\n+ 1" * 3499 + "\n+ z)")


def random_expression(chance, depth):
    if depth == 0 or chance.random() < 0.6:
        return chance.choice(["a", "1", "None", "'s' 't'", "é.b", "-c", "~a ** -b", "()", "...", "f'{a + b}'"])
    operators = chance.sample(["+", "-", "*", "//", "%", "@", "<<", "&", "|", "^", "<", "and", "**", "is not"], 3)
    text = random_expression(chance, depth - 1)
    for _ in range(chance.randrange(12)):
        text += f" {chance.choice(operators)}{chance.choice([' ', ' ', ' # +' + chr(10)])}"
        text += random_expression(chance, depth - 1)
    forms = ["({0})", "f(*{0}, k={0})", "x[{0}:{0}]", "-({0}).y", "({0} if {0} else not {0})", "{{{0}: {0}}}"]
    return chance.choice(forms).format(text)


def test_parsing_in_pieces_gives_pythons_own_tree(monkeypatch):
    monkeypatch.setattr(syntax, "_PIECE", 2)
    cut = 0
    for seed in range(200):
        text = f"if a: y += {random_expression(random.Random(seed), 2)} - b - c - d\n"
        pieces = syntax._in_pieces(text)
        cut += pieces.count("so_far")
        assert ast.dump(syntax._relink(ast.parse(pieces))) == ast.dump(ast.parse(text)), text
    assert cut > 400
