"""Imports run one way. Those inside functions count too."""

import ast
import graphlib
import tomllib
from collections import Counter, defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each part may import those before it.
ORDER = [
    "errors",
    "integers",
    "forking",
    "interpreter",
    "headers",
    "ir",
    "analysis",
    "target",
    "migrations",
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
    "describe",
    "pytorch",
    "api",
    "tools",
    "tvm",
    "__init__",
    "cli",
    "__main__",
]
NEVER_IMPORTS = {
    "simulator": set(ORDER) - {"errors", "integers", "simulator"},
    "reference": {"analysis"},
    "kernels": {"runtime", "simulator", "frontend"},
    "rules": {"runtime", "simulator", "frontend"},
    "schedule": {"runtime", "simulator", "rules"},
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
        graph[name] = graph[name] & paths.keys()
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


def test_there_is_no_circle_between_folders():
    graph = defaultdict(set)
    for name, imported in import_graph().items():
        for other in imported:
            ours, theirs = name.split("."), other.split(".")
            depth = next((i for i, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]), None)
            if depth is not None:
                graph[tuple(ours[: depth + 1])].add(tuple(theirs[: depth + 1]))
    assert list(graphlib.TopologicalSorter(graph).static_order())


def test_no_folder_has_more_than_20_files():
    folders = "lightsched", "rules", "kernels", "bench", "tests", "examples", "docs"
    files = (path for folder in folders for path in (ROOT / folder).rglob("*.*") if path.suffix != ".pyc")
    assert not [folder for folder, count in Counter(path.parent for path in files).items() if count > 20]


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    packages = {name if path.stem == "__init__" else name.rpartition(".")[0] for name, path in modules()}
    assert set(listed) == {name for name in packages if name.startswith("lightsched")}
