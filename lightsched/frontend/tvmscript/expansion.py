"""How much a function holds, counted before it is read, so that one past a limit is refused at once."""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Sequence

from lightsched.analysis.verify import check_operations, check_stages
from lightsched.errors import Error, Location
from lightsched.frontend.tvmscript.expressions import Scope
from lightsched.frontend.tvmscript.helpers import Helper
from lightsched.ir import limits

_FUNCTION = re.compile(r"@[\w.]*(?:prim_func|function)\b")
_STORE_THAT_READS = re.compile(r"\n[ \t]+(?:for [^\n:]*: ?)?\w+\[[^=\n]*\] ?(?:[-+*]=|=(?!=)[^\n\[]*\[)")
_CALL_OF_TENSORIR = re.compile(r"\n[ \t]+\w+[^=\n#]*= \w+\.call_tir")
_STRING_OR_COMMENT = re.compile(r"\"[^\"]*\"|'[^']*'|#.*")
_NUMBER = re.compile(r"\b\d[\d.]*(?:e[-+]?\d+)?")
_INNERMOST_BRACKETS = re.compile(r"[(\[][^()\[\]]*[)\]]")
_BINARY_OPERATOR = re.compile(r"\w ?[-+*/]")
_ENOUGH_TO_TELL = 2**21  # characters


def check_text(text: str, file: str) -> None:
    """Refuse what is plainly too large from the text alone, which Python takes seconds to parse."""
    for found in _FUNCTION.finditer(text):
        end = text.find("@", found.end())
        body = text[found.end() : end if end >= 0 else None]
        if len(body) <= limits.MAX_STAGES:
            continue
        number = first = text.count("\n", 0, found.end()) + 1
        try:
            check_stages(len(_STORE_THAT_READS.findall(body)) - body.count(".init():"))
            check_stages(len(_CALL_OF_TENSORIR.findall(body)))
            for number, line in enumerate(body.split("\n"), first):  # noqa: B007
                if len(line) > limits.MAX_STAGE_NODES:
                    check_operations(_operations_in(line[:_ENOUGH_TO_TELL]))
        except Error as error:
            raise Error(error.cause, Location(file, number)) from None


def _operations_in(line: str) -> int:
    """The distinct numbers, and the operators outside brackets. What is inside may be one shared expression."""
    line = _STRING_OR_COMMENT.sub("", line)
    numbers = set(_NUMBER.findall(line))
    line = _NUMBER.sub("_", line)
    for _ in range(limits.MAX_DEPTH):
        line, removed = _INNERMOST_BRACKETS.subn("_", line)
        if not removed:
            break
    return len(numbers) + len(_BINARY_OPERATOR.findall(line))


def count_statements(function: ast.FunctionDef, scope: Scope) -> int:
    """The statements with every macro written out, but for the calls that one makes to itself."""
    counts = _Counting().body(function.body, scope.new_child(), 0)
    check_stages(max(counts["stages"], counts["stores"] // 2))
    if counts["statements"] > limits.MAX_STATEMENTS:
        raise Error(f"with its macros, the function has more than {limits.MAX_STATEMENTS} statements, the limit")
    return counts["statements"]


class _Counting:
    def __init__(self) -> None:
        self._macros: dict[ast.FunctionDef, Counter[str]] = {}

    def body(self, statements: Sequence[ast.stmt], scope: Scope, depth: int) -> Counter[str]:
        counts = Counter(statements=len(statements))
        for statement in statements if depth < limits.MAX_STATEMENT_DEPTH else ():
            match statement:
                case ast.With([ast.withitem(ast.Call(ast.Attribute(attr="init")))], body):
                    counts.update(dict(self.body(body, scope, depth + 1), stages=0))
                case ast.With(items, body):
                    counts.update(self.body(body, scope, depth + 1), statements=len(items) - 1)
                case ast.For(body=body, orelse=orelse) | ast.If(body=body, orelse=orelse):
                    counts.update(self.body(body + orelse, scope, depth + 1))
                case ast.FunctionDef(name):
                    scope[name] = statement, scope
                case ast.Assign([ast.Subscript(), *_], value):
                    # A constant is most often where a reduction starts, and then is no stage of its own.
                    counts.update(stores=1, stages=int(not _is_literal(value)))
                case ast.AugAssign(ast.Subscript()) | ast.Expr(ast.Call(ast.Attribute(attr="buffer_store"))):
                    counts.update(stores=1, stages=1)
                case ast.Expr(ast.Call(ast.Name(name))):
                    match scope.get(name):
                        case Helper(definition=macro, scope=home) | (ast.FunctionDef() as macro, home):
                            counts.update(self._macro(macro, home, depth))
        return counts

    def _macro(self, macro: ast.FunctionDef, scope: Scope, depth: int) -> Counter[str]:
        if macro not in self._macros:
            self._macros[macro] = Counter()
            self._macros[macro] = self.body(macro.body, scope.new_child(), depth + 1)
        return self._macros[macro]


def _is_literal(node: ast.expr) -> bool:
    parts = node.args if isinstance(node, ast.Call) else [node]
    return all(isinstance(part.operand if isinstance(part, ast.UnaryOp) else part, ast.Constant) for part in parts)
