"""Runs a manual's programs as its reader would."""

import contextlib
import functools
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import kiln


@contextlib.contextmanager
def new_user(examples):
    """Gives a function that runs a command in a folder that has only the examples."""
    # pytest's own folders have paths too long for a socket.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "examples").symlink_to(examples)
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
                output = log.read()
                assert process.returncode == 0, output
                return output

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


@functools.cache
def help_of(command):
    return subprocess.check_output([kiln.PROGRAM, command, "--help"], text=True)
