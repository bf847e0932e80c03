"""Runs the examples and the manual's code, and checks what cannot be run against the product.

A block that is a fragment, or needs a GPU, has `<!-- not run: REASON -->` on the line above it.
"""

import functools
import json
import re
import shutil
import sys
import tomllib

import pytest
from manual import PAGES, ROOT, Page
from user import as_one_script, help_of, new_user, skip_without_its_frameworks

import kiln


def pages_with(language=None):
    pages = [page for page in PAGES if language is None or page.runnable(language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def run():
    with new_user(ROOT / "examples") as run:
        yield run


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs(path, run):
    skip_without_its_frameworks(path.read_text())
    run(sys.executable, path)


@pages_with("sh")
def test_the_commands_run(page, run):
    run("bash", "-euxo", "pipefail", "-c", as_one_script(page.runnable("sh")))


@pages_with("python")
def test_the_python_runs(page, run):
    script = as_one_script(page.runnable("python"))
    skip_without_its_frameworks(script)
    run(sys.executable, "-", stdin=script)


@pages_with("json")
def test_the_graphs_are_valid(page):
    for block in page.runnable("json"):
        if '"outputs"' in block.code:
            assert len(kiln.canonical_hash(json.loads(block.code))) == 64


@pages_with()
def test_the_commands_options_and_tasks_exist(page):
    for line in page.command_lines():
        if call := re.match(r"(?:\w+=\S+ |\./dev )*kiln ([a-z]+)([^|&;]*)", line):
            text = help_of(call[1])
            assert f"kiln {call[1]} " in text, line
            assert set(re.findall(r" (--[\w-]+)", call[2])) <= set(re.findall(r"--[\w-]+", text))
        if call := re.match(r"\./dev ([a-z][\w-]*)", line):
            assert call[1] in tasks_and_tools() or shutil.which(call[1]), line


@functools.cache
def tasks_and_tools():
    pixi = tomllib.loads((ROOT / "pixi.toml").read_text())
    tables = (pixi, *pixi["feature"].values())
    return {*pixi["dependencies"], *(task for table in tables for task in table.get("tasks", {}))}


@pages_with()
def test_the_links_lead_somewhere(page):
    for link in page.links():
        path, _, anchor = link.partition("#")
        target = (page.path.parent / path).resolve() if path else page.path
        assert target.exists(), link
        assert not anchor or anchor in Page(target).anchors(), link
