"""Runs the examples of the README and the manual, and follows their links."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from lightsched import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

pytestmark = pytest.mark.filterwarnings("ignore:.*simulator:RuntimeWarning")


def blocks(language):
    for page in PAGES:
        for match in re.finditer(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.S | re.M):
            yield f"{page.stem}-{match.string.count(chr(10), 0, match.start()) + 1}", match[1]


def commands():
    """Installing and testing are what CI itself does. The benchmark and the doctor have tests of their own."""
    for place, text in blocks("sh|console"):
        for command in re.split(r"\n| && ", text):
            words = shlex.split(command.removeprefix("$ ").removeprefix(".venv/bin/"), comments=True)
            is_example = words[:1] == ["python"] and words[1].startswith("examples/")
            if is_example or (words[:1] == ["lightsched"] and words[1:] != ["doctor"]):
                yield pytest.param(words, id=f"{place}-{'-'.join(words[1:2])}")


@pytest.fixture
def in_a_clone(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


def register_the_backend(torch):
    """The pages assume an installation, which does this."""
    from lightsched.pytorch.backend import compile_graph

    if "lightsched" not in torch.compiler.list_backends():
        torch._dynamo.register_backend(compile_graph, name="lightsched")


@pytest.mark.any_device
@pytest.mark.parametrize("code", [pytest.param(code, id=place) for place, code in blocks("python")])
def test_python_examples(code, in_a_clone):
    if "import torch" in code:
        register_the_backend(pytest.importorskip("torch"))
    if "import tvm" in code:
        pytest.importorskip("tvm")
    exec(compile(code, "<example>", "exec"), {"__name__": "__main__"})


@pytest.mark.any_device
@pytest.mark.parametrize("words", list(commands()))
def test_commands(words, in_a_clone, capsys, monkeypatch):
    if words[0] == "lightsched":
        assert cli.main(words[1:]) == 0
    else:
        monkeypatch.setattr("sys.argv", words[1:])
        runpy.run_path(words[1], run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.any_device
def test_the_readme_quotes_what_its_example_prints(capsys):
    code, *quoted = (text for place, text in blocks("python|text|cuda") if place.startswith("README"))
    exec(code, {})
    printed = capsys.readouterr().out
    lines = [line.removesuffix("...").strip() for text in quoted for line in text.splitlines()]
    assert len(lines) > 10
    assert not [line for line in lines if line not in printed]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`(?!\])", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_files_that_a_page_names_exist(page):
    """A path may leave out the folders above it."""
    folders = ("bench", "examples", "kernels", "lightsched", "rules", "tests")
    files = [f"/{path.relative_to(ROOT).as_posix()}" for folder in folders for path in (ROOT / folder).rglob("*.*")]
    named = re.findall(r"[` ]([a-z_/]+\.(?:py|cuh))\b", page.read_text())
    assert not [name for name in named if not any(file.endswith(f"/{name}") for file in files)]


def test_the_readme_lists_every_page_and_the_test_command_that_ci_runs():
    readme = PAGES[0].read_text()
    assert all(f"({page.relative_to(ROOT).as_posix()})" in readme for page in PAGES[1:])
    (command,) = re.findall(r"^.*bin/pytest.*$", readme, re.M)
    assert command in (ROOT / ".ci" / "run").read_text()
