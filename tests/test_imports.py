"""Imports run one way. Those inside functions count too."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each part may import those before it.
ORDER = [
    "errors",
    "forking",
    "driver",
    "ir",
    "analysis",
    "target",
    "gpus",
    "timing",
    "plan",
    "workspace",
    "frontend",
    "te",
    "ops",
    "simulator",
    "runtime",
    "reference",
    "kernels",
    "rules",
    "schedule",
    "build",
    "pytorch",
    "tools",
    "__init__",
    "cli",
    "__main__",
]
NEVER_IMPORTS = {
    "simulator": set(ORDER) - {"errors", "simulator"},
    "reference": {"analysis"},
    "kernels": {"runtime", "simulator", "frontend"},
    "rules": {"runtime", "simulator", "frontend"},
    "schedule": {"runtime", "simulator"},
}
ALLOWED = {
    # Only a caller who has imported PyTorch can pass an ExportedProgram.
    ("lightsched.frontend.source", "lightsched.pytorch.export.program"),
    # An object's repr needs the printer, which needs the object's class.
    ("lightsched.ir.expr", "lightsched.ir.printer"),
    ("lightsched.ir.function", "lightsched.ir.printer"),
    ("lightsched.simulator.threads", "lightsched.simulator.counters"),  # for an annotation alone
}


def modules():
    for folder, package in ("lightsched", ""), ("rules", "lightsched"), ("kernels", "lightsched"), ("bench", ""):
        for path in (ROOT / folder).rglob("*.py"):
            parts = (package, *path.relative_to(ROOT).with_suffix("").parts)
            yield ".".join(part for part in parts if part not in ("", "__init__")), path


def import_graph():
    paths = dict(modules())
    graph = {}
    for name, path in paths.items():
        graph[name] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                whole = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {each if each in paths else node.module for each in whole}
        graph[name] = {other for other in graph[name] & paths.keys() if (name, other) not in ALLOWED}
    return graph


def test_there_is_no_circle():
    assert len(list(graphlib.TopologicalSorter(import_graph()).static_order())) > 150


def test_each_part_imports_only_those_below_it():
    wrong = []
    for name, imported in import_graph().items():
        for other in imported if name.startswith("lightsched.") else ():
            part, used = name.split(".")[1], (*other.split("."), "__init__")[1]
            if ORDER.index(used) > ORDER.index(part) or used in NEVER_IMPORTS.get(part, ()):
                wrong.append(f"{name} imports {other}")
    assert not wrong
