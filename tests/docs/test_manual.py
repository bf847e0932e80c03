"""Runs the examples and the manual's code, and checks what cannot be run against the product.

A block that is a fragment, or needs a GPU, has `<!-- not run: REASON -->` on the line above it.
"""

import contextlib
import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest
from manual import PAGES, ROOT, Page

import kiln


def pages_with(language=None):
    pages = [page for page in PAGES if language is None or page.runnable(language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def run():
    """Runs a command as a new user would, in a folder that has only the examples."""
    # pytest's own folders have paths too long for a socket.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "examples").symlink_to(ROOT / "examples")
        env = {name: value for name, value in os.environ.items() if not name.startswith("KILN_")}
        env |= {"XDG_CACHE_HOME": folder, "XDG_RUNTIME_DIR": folder, "HF_HUB_OFFLINE": "1"}
        env["PATH"] = f"{Path(kiln.PROGRAM).parent}:{Path(sys.executable).parent}:{env['PATH']}"

        def run(*command, stdin=""):
            with tempfile.TemporaryFile("w+") as log:
                streams = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "text": True}
                process = subprocess.Popen(command, cwd=folder, env=env, process_group=0, **streams)
                try:
                    process.communicate(stdin, timeout=300)
                finally:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)  # A page may leave a server running.
                log.seek(0)
                assert process.returncode == 0, log.read()

        yield run


def skip_without_its_frameworks(code):
    optional = r"^(?:import|from) (torch|jax|transformers|matplotlib)\b"
    for name in re.findall(optional, code, re.MULTILINE):
        pytest.importorskip(name)


def as_one_script(blocks):
    """Each line keeps its number on the page, for error messages."""
    script = ""
    for block in blocks:
        script += "\n" * (block.line - 1 - script.count("\n")) + block.code
    return script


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


@functools.cache
def help_of(command):
    return subprocess.check_output([kiln.PROGRAM, command, "--help"], text=True)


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
