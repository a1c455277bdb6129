"""The canonical form of indices and of conditions on them.

Every rewrite keeps the value for all axes within their extents. Float arithmetic is never touched.
Dividing by a symbolic size needs a proof of signs, and that proof needs canonical forms, so both are here.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from lightsched.analysis.index.linear import Linear, bounds, factors, holds, may_wrap, monomial
from lightsched.ir import dtypes
from lightsched.ir.dtypes import BOOL, INDEX
from lightsched.ir.expr import FALSE, TRUE, Expr, all_of, binary, cast, const, is_rounded, node, unary, with_args
from lightsched.ir.traverse import postorder

_SEARCH_LIMIT = 200  # forms tried in one proof
_EXACT = ("add", "sub", "mul", "floordiv", "floormod", "truncdiv", "truncmod")  # as on indices, unless they wrap


def simplify(root: Expr) -> Expr:
    """`root` with every index and index comparison in canonical form."""
    if "simple" not in root.memo:
        for expr in postorder([root], lambda expr: "simple" not in expr.memo and "linear" not in expr.memo):
            if "simple" not in expr.memo and (expr is root or expr.dtype != INDEX):
                expr.memo["simple"] = _simplify_node(expr)
            elif expr.dtype == INDEX and expr.op not in ("add", "sub", "mul", "const"):
                linear(expr)  # arguments first, so that `linear` never recurses deeply
    return root.memo["simple"]


def linear(expr: Expr) -> Linear:
    """An index as a canonical sum."""
    form = expr.memo.get("linear")
    if form is None:
        form = expr.memo["linear"] = _linearise(expr)
    return form


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that are joined by `and`."""
    parts = postorder([condition], lambda part: part.op == "and")
    return [part for part in parts if part.op != "and" and part is not TRUE]


def margin(condition: Expr) -> Linear | None:
    """The form that is at least 0 exactly when `condition` holds, for an inequality on indices."""
    if condition.op not in ("lt", "le") or condition.args[0].dtype != INDEX:
        return None
    return linear(condition.args[1]) - linear(condition.args[0]) - int(condition.op == "lt")


def _simplify_node(expr: Expr) -> Expr:
    if expr.dtype == INDEX:
        return linear(expr).to_expr()
    if not expr.args:
        return expr
    expr = with_args(expr, [simplify(arg) for arg in expr.args])
    if expr.op == "cast":
        return _simplify_cast(expr)
    if expr.dtype != BOOL:
        return expr
    if (form := margin(expr)) is not None:
        return _nonnegative(form)
    if expr.op == "not" and (form := margin(expr.args[0])) is not None:
        return _nonnegative(form * -1 - 1)
    if expr.op == "lt" and expr.args[0].dtype in dtypes.INTEGERS and expr.args[1] is const(0, expr.args[1].dtype):
        return FALSE if bounds(expr.args[0])[0] >= 0 else expr  # as PyTorch asks of each index, even a position
    if expr.op in ("eq", "ne") and expr.args[0].dtype == INDEX:
        low, high = (linear(expr.args[0]) - linear(expr.args[1])).bounds
        if low == high == 0 or not low <= 0 <= high:
            return const((low == high == 0) == (expr.op == "eq"), BOOL)
    return all_of(conjuncts(expr)) if expr.op == "and" else expr


def _simplify_cast(expr: Expr) -> Expr:
    """Drop an inner cast that loses nothing."""
    inner = expr.args[0]
    if inner.op != "cast":
        return expr
    source = inner.args[0]
    if source.dtype in dtypes.FLOATS:
        widens = inner.dtype in dtypes.FLOATS and dtypes.size_of(inner.dtype) > dtypes.size_of(source.dtype)
        is_exact = widens and (inner.dtype not in dtypes.HALVES or is_rounded(source))
        return cast(source, expr.dtype) if is_exact and expr.dtype in dtypes.FLOATS else expr
    return cast(source, expr.dtype) if _holds(inner.dtype, source) else expr


def _holds(dtype: str, value: Expr) -> bool:
    """Whether an integer type holds every value of an expression."""
    return dtype in dtypes.INTEGERS and value.dtype not in dtypes.FLOATS and holds(dtype, bounds(value))


def _nonnegative(form: Linear) -> Expr:
    """The canonical condition `form >= 0`."""
    low, high = form.bounds
    if low >= 0 or high < 0:
        return TRUE if low >= 0 else FALSE
    # g*a + b >= 0 is a >= 0 when 0 <= b < g. This is what frees a vector's guard of its lane.
    if (found := _factor_out(form, 0)) is not None:
        return _nonnegative(found[1])
    positive, negative = form.split(lambda _, coefficient: coefficient > 0)
    if not negative.terms:
        return binary("le", const(-form.constant), positive.to_expr())
    return binary("lt", Linear((negative * -1).terms).to_expr(), (positive + (form.constant + 1)).to_expr())


def _linearise(expr: Expr) -> Linear:
    op = expr.op
    if op == "const":
        return Linear({}, expr.value)
    if op == "axis" and bounds(expr) == (0, 0):
        return Linear({})
    if op == "cast":
        source = simplify(expr.args[0])
        if source.op == "cast" and _holds(source.dtype, source.args[0]):
            source = source.args[0]
        if source.dtype == INDEX or (source.op == "const" and source.dtype not in dtypes.FLOATS):
            return linear(cast(source, INDEX))
        if source.op in _EXACT and source.dtype in dtypes.INTEGERS and not source.has_load and not may_wrap(source):
            return linear(binary(source.op, *(cast(arg, INDEX) for arg in source.args)))
        return _atom(node("cast", INDEX, (source,)))
    if op in ("if", "select"):
        chosen = with_args(expr, [simplify(arg) for arg in expr.args])
        return _atom(chosen) if chosen.op == op else linear(chosen)
    if op == "neg":
        return linear(expr.args[0]) * -1
    if op == "abs":
        return linear(binary("max", expr.args[0], unary("neg", expr.args[0])))
    if len(expr.args) != 2:
        return _atom(expr)
    if _is_sum(expr):
        return _recombine(_add_up(expr))
    a, b = map(linear, expr.args)
    if op == "mul" and len(a.terms) * len(b.terms) <= 16:  # larger products stay whole, or they would explode
        return _recombine(a * b) if a.terms and b.terms else a * b
    if op in ("truncdiv", "truncmod") and a.bounds[0] >= 0 and b.bounds[0] >= 0:
        op = op.replace("trunc", "floor")
    if op in ("floordiv", "floormod"):
        if b.terms:
            return _divide_by_size(a, b)[op == "floormod"]
        if b.constant > 0:
            return floor_div(a, b.constant) if op == "floordiv" else floor_mod(a, b.constant)
    if op in ("min", "max"):
        low, high = (a - b).bounds
        if high <= 0 or low >= 0:
            return a if (high <= 0) == (op == "min") else b
    folded = binary(op, a.to_expr(), b.to_expr())
    return Linear({}, folded.value) if folded.op == "const" else _atom(folded)


def _is_sum(expr: Expr) -> bool:
    return expr.op in ("add", "sub") or (expr.op == "mul" and expr.args[1].op == "const")


def _add_up(root: Expr) -> Linear:
    """A whole tree of sums at once, so that no partial sum is put into canonical form."""
    scales = {root: 1}
    terms: dict[Expr, int] = {}
    constant = 0
    for expr in reversed(postorder([root], _is_sum)):
        scale = scales.get(expr, 0)
        if _is_sum(expr):
            a, b = expr.args
            scales[a] = scales.get(a, 0) + (scale * b.value if expr.op == "mul" else scale)
            if expr.op != "mul":
                scales[b] = scales.get(b, 0) + (scale if expr.op == "add" else -scale)
        elif scale:
            form = linear(expr)
            constant += scale * form.constant
            for atom, coefficient in form.terms.items():
                terms[atom] = terms.get(atom, 0) + scale * coefficient
    return Linear({atom: coefficient for atom, coefficient in terms.items() if coefficient}, constant)


def _atom(expr: Expr) -> Linear:
    return Linear({expr: 1})


def _constant_divisor(atom: Expr, op: str) -> int:
    """The divisor, if `atom` is the given operation by a positive constant; else 0."""
    return max(atom.args[1].value, 0) if atom.op == op and atom.args[1].op == "const" else 0


def _factor_out(form: Linear, divisor: int) -> tuple[int, Linear, Linear] | None:
    """Write `form` as `g*a + b` with 0 <= b < g, for the largest g > 1 found that divides `divisor`."""
    factor = divisor
    for _, coefficient in form.ordered():
        if (smaller := math.gcd(factor, coefficient)) == 1:
            break
        if smaller == factor:
            continue
        factor = smaller
        multiples, rest = form.split(lambda _, c: c % factor == 0)  # noqa: B023
        low, high = rest.bounds
        if low // factor == high // factor:
            return factor, multiples.exact_div(factor) + low // factor, rest - low // factor * factor
    return None


def floor_div(form: Linear, divisor: int) -> Linear:
    # (c*q + r) // c = q + r // c
    multiples, rest = form.split(lambda _, coefficient: coefficient % divisor == 0)
    whole = multiples.exact_div(divisor) + rest.constant // divisor
    rest = Linear(rest.terms, rest.constant % divisor)
    low, high = rest.bounds
    if low // divisor == high // divisor:
        return whole + low // divisor
    # (g*a + b) // (g*c) = a // c when 0 <= b < g
    if (found := _factor_out(rest, divisor)) is not None:
        return whole + floor_div(found[1], divisor // found[0])
    for atom, coefficient in rest.ordered():
        # (x // a + y) // c = (x + a*y) // (a*c)
        if coefficient == 1 and (inner := _constant_divisor(atom, "floordiv")):
            return whole + floor_div(_recombine(linear(atom.args[0]) + rest.without(atom) * inner), inner * divisor)
        # x % (c*m) // c = x // c % m
        if rest == Linear({atom: 1}) and (inner := _constant_divisor(atom, "floormod")) and inner % divisor == 0:
            return whole + floor_mod(floor_div(linear(atom.args[0]), divisor), inner // divisor)
    return whole + _atom(node("floordiv", INDEX, (rest.to_expr(), const(divisor))))


def floor_mod(form: Linear, divisor: int) -> Linear:
    # (c*q + r) % c = r % c
    rest = Linear({atom: c for atom, c in form.terms.items() if c % divisor}, form.constant % divisor)
    low, high = rest.bounds
    if low // divisor == high // divisor:
        return rest - low // divisor * divisor
    # (g*a + b) % (g*c) = g * (a % c) + b when 0 <= b < g
    if (found := _factor_out(rest, divisor)) is not None:
        return floor_mod(found[1], divisor // found[0]) * found[0] + found[2]
    for atom, coefficient in rest.ordered():
        # (k * (x % m) + y) % c = (k*x + y) % c when c divides k*m
        if (inner := _constant_divisor(atom, "floormod")) and coefficient * inner % divisor == 0:
            return floor_mod(_recombine(rest.without(atom) + linear(atom.args[0]) * coefficient), divisor)
    return _atom(node("floormod", INDEX, (rest.to_expr(), const(divisor))))


def long_division(form: Linear, divisor: Linear) -> tuple[Linear, Linear]:
    """q and r with `form = q * divisor + r`, where r lacks the multiples of the divisor's leading term."""
    lead, scale = max(divisor.terms.items(), key=lambda term: (len(list(factors(term[0]))), term[0].digest))
    needed = Counter(factors(lead))
    quotient = Linear({})
    for atom, coefficient in form.terms.items():
        present = Counter(factors(atom))
        if coefficient % scale == 0 and needed <= present:
            others = list((present - needed).elements())
            quotient += Linear({monomial(others): coefficient // scale}) if others else coefficient // scale
    return quotient, form - quotient * divisor


def _divide_by_size(form: Linear, divisor: Linear) -> tuple[Linear, Linear]:
    """Quotient and remainder by a symbolic divisor."""
    quotient, rest = long_division(form, divisor)
    # (d*q + r) // d = q when 0 <= r < d
    if is_nonnegative(rest, []) and is_nonnegative(divisor - rest - 1, []):
        return quotient, rest
    args = form.to_expr(), divisor.to_expr()
    return _atom(node("floordiv", INDEX, args)), _atom(node("floormod", INDEX, args))


def _recombine(form: Linear) -> Linear:
    """Join the digits of one number, as flattening a reshaped index leaves them."""
    if len(form.terms) < 2 or not any(atom.op in ("floormod", "mul") for atom in form.terms):
        return form
    for atom, coefficient in form.ordered():
        for remainder in factors(atom):
            if remainder.op == "floormod":
                others = list(factors(atom))
                others.remove(remainder)
                weight = Linear({monomial(others): coefficient}) if others else Linear({}, coefficient)
                if (joined := _join_digits(form, remainder, weight)) is not None:
                    return _recombine(joined)
    return form


def _join_digits(form: Linear, remainder: Expr, weight: Linear) -> Linear | None:
    number, base = map(linear, remainder.args)
    if "quotient" not in remainder.memo:
        remainder.memo["quotient"] = linear(binary("floordiv", *remainder.args))
    quotient = remainder.memo["quotient"]
    if not quotient.terms or base.bounds[0] < 0:
        return None
    rest = form - _atom(remainder) * weight
    # c * (x // c) + x % c = x. Where a symbolic c is 0, the bounds check of the digit fails.
    upper = quotient * base * weight
    if _contains(rest, upper):
        return rest - upper + number * weight
    # c * ((x // c + y) % m) + x % c = (x + c*y) % (c*m)
    if not base.terms:
        for atom in rest.terms:
            for digit in factors(atom):
                if (modulus := _constant_divisor(digit, "floormod")) and _contains(linear(digit.args[0]), quotient):
                    upper = _atom(digit) * base * weight
                    if _contains(rest, upper):
                        whole = number + (linear(digit.args[0]) - quotient) * base
                        return rest - upper + floor_mod(whole, modulus * base.constant) * weight
    return None


def _contains(form: Linear, part: Linear) -> bool:
    return bool(part.terms) and all(form.terms.get(atom) == c for atom, c in part.terms.items())


def is_nonnegative(goal: Linear, known: list[Linear]) -> bool:
    """Search for a chain of lower bounds on `goal` that ends in one which intervals settle. `known` are at least 0."""
    if not known and not any(_mentions_dim(atom) for atom in goal.terms):
        return goal.bounds[0] >= 0
    pending = [goal]
    for form in pending:
        low, high = form.bounds
        if low >= 0:
            return True
        if high >= 0 and len(pending) < _SEARCH_LIMIT:
            pending += [stronger for stronger in _strengthen(form, known) if stronger not in pending]
    return False


def _mentions_dim(atom: Expr) -> bool:
    return atom.op == "dim" or any(symbol.op == "dim" for symbol in atom.symbols)


def _strengthen(form: Linear, known: list[Linear]) -> Iterator[Linear]:
    """Forms with one atom eliminated, any of which being at least 0 makes `form` so."""
    # A reduction axis's extent may mention other axes, so atoms with more symbols go first.
    atoms = sorted(form.terms, key=lambda atom: (-len(atom.symbols), atom.digest))
    for fact in known:
        for atom in atoms:
            if fact.terms.get(atom, 0) * form.terms[atom] > 0:
                scale = abs(fact.terms[atom])
                yield form * scale + (scale - 1) - fact * abs(form.terms[atom])
                break
    for atom in atoms:
        parts = list(factors(atom))
        variable = next((part for part in parts if part.op != "dim"), None)
        if variable is not None:
            parts.remove(variable)
            if all(bounds(part)[0] >= 0 for part in parts):
                weight = (Linear({monomial(parts): 1}) if parts else Linear({}, 1)) * form.terms[atom]
                yield from _eliminate(form.without(atom), variable, weight, upper=form.terms[atom] < 0)
            if not known:
                return


def _has_positive_divisor(atom: Expr) -> bool:
    """A size is positive if it divides the extent of an axis in use, since an empty loop evaluates nothing."""
    least, divisor = bounds(atom.args[1])[0], linear(atom.args[1])
    if least != 0 or not divisor.terms:
        return least > 0
    extents = (linear(symbol.extent) for symbol in atom.symbols if symbol.op == "axis")
    return any(long_division(extent, divisor)[1] == Linear({}) for extent in extents)


def _eliminate(rest: Linear, atom: Expr, weight: Linear, upper: bool) -> Iterator[Linear]:
    """Replace `atom` in `rest + weight * atom` by its upper or lower bound."""
    if atom.op == "axis" and upper:
        yield rest + (linear(atom.extent) - 1) * weight
        return
    if atom.op in ("floordiv", "floormod") and _has_positive_divisor(atom):
        number, divisor = map(linear, atom.args)
        if atom.op == "floormod" and upper:
            yield rest + (divisor - 1) * weight
        elif atom.op == "floordiv":
            # x - (d - 1) <= d * (x // d) <= x, and an integer f is at least 0 when d*f + (d - 1) is.
            yield rest * divisor + (number if upper else number - divisor + 1) * weight + divisor - 1
    elif atom.op == ("min" if upper else "max"):
        yield from (rest + linear(arg) * weight for arg in atom.args)
    yield rest + weight * bounds(atom)[upper]
