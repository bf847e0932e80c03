#!/usr/bin/env python3
"""Runs a folder of conformance cases through kiln.compile, in a few long-lived processes.

The folder's own check.py reads and judges the cases. It starts `kiln run` once for each, which is
slow, above all on a GPU. Here only the cases about that command's files and options do so.
"""

import argparse
import contextlib
import importlib
import json
import multiprocessing
import os
import re
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import kiln

type Case = dict[str, Any]


class Runner:
    """Says what is wrong with each case, or None."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = self.command_options = options
        self.check = import_checker(options.folder)
        self.healthy = True
        self.compile = kiln.compile
        if options.target.startswith("simulated"):
            sys.path.insert(0, str(Path(__file__).parents[1]))
            self.compile = importlib.import_module("tests.simulator").compile
            # `kiln run` has no simulator.
            self.command_options = argparse.Namespace(**vars(options) | {"target": "host"})

    def attempt(self, case: Case) -> str | None:
        wanted = case.get("exit", 0)
        try:
            with tempfile.TemporaryDirectory(prefix="kiln-case-") as folder:
                return self._run(case, Path(folder))
        except kiln.InvalidError as error:
            return None if wanted == 2 else f"invalid, want exit {wanted}: {error}"
        except kiln.FaultError as error:
            return None if wanted == 3 else f"fault, want exit {wanted}: {error}"
        except kiln.Error as error:
            self.healthy = "CUDA error" not in str(error)  # One may leave CUDA unusable.
            return f"{type(error).__name__}: {error}"

    def _run(self, case: Case, folder: Path) -> str | None:
        if any("file" in tensor for tensor in case["inputs"].values()):
            return self._run_command(case, folder)
        arrays = {name: self.check.decode_input(x) for name, x in case["inputs"].items()}
        graph = write_graph(case, folder)
        names = input_names(case)
        if names is not None and sorted(names) != sorted(arrays):
            return self._run_command(case, folder)
        examples = None
        if "kgrm" in case or (self.options.bind and names is not None):
            examples = [arrays[name] for name in names or ()]
        options = {"target": self.options.target, "inputs": examples, "server": self.options.server}
        options["cache"] = self.options.server is not None
        if self.options.compile_only:
            kiln.compile_artifact(graph, **options)
            return None
        kernel = self.compile(graph, **options)
        if sorted(kernel.input_names) != sorted(arrays):
            return self._run_command(case, folder)
        outputs = launch(kernel, [arrays[name] for name in kernel.input_names], case)
        return self._judge(case, dict(zip(kernel.output_names, outputs, strict=True)))

    def _judge(self, case: Case, outputs: dict[str, Any]) -> str | None:
        if "exit" in case and case["exit"] != 0:
            return f"it ran, want exit {case['exit']}"
        for name, expected in case["outputs"].items():
            got = outputs[name]
            if got.dtype == self.check.DTYPES[expected["dtype"]]:
                got = got.view(self.check.npy_dtype(expected["dtype"]))
            if problem := self.check.compare(got, expected):
                return f"{name}: {problem}"
        return None

    def _run_command(self, case: Case, folder: Path) -> str | None:
        problem: str | None = self.check.run_case(case, folder / "command", self.command_options)
        return problem


def import_checker(folder: Path) -> Any:
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(folder))
    return importlib.import_module("check")


def write_graph(case: Case, folder: Path) -> Path:
    if "kgrm" in case:
        path = folder / "graph.kgrm"
        path.write_bytes(bytes.fromhex(case["kgrm"]))
    else:
        path = folder / "graph.json"
        text = case["graph_text"] if "graph_text" in case else json.dumps(case["graph"])
        path.write_text(text, encoding="utf-8")
    return path


def input_names(case: Case) -> list[str] | None:
    """The inputs in order, unless the graph is too malformed to tell."""
    if "kgrm" in case:
        return [f"in{i}" for i in range(len(case["inputs"]))]
    try:
        return [str(declared["name"]) for declared in case["graph"]["inputs"]]
    except (KeyError, TypeError):
        return None


def launch(kernel: kiln.Kernel, arrays: list[Any], case: Case) -> list[Any]:
    scalars = case.get("scalars", [])
    if not kernel.target.startswith("cuda"):
        return list(kernel(*arrays, scalars=scalars))
    outputs = kernel(*map(kiln.to_gpu, arrays), scalars=scalars)
    kernel.check()
    return [kiln.to_numpy(output) for output in outputs]


def serve(options: argparse.Namespace, connection: Connection) -> None:
    runner = Runner(options)
    with contextlib.suppress(EOFError):  # There are no more cases.
        while runner.healthy:
            connection.send((runner.attempt(connection.recv()), runner.healthy))


class Workers(threading.local):
    """A process for each thread, replaced after a case that crashes, hangs or breaks CUDA."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.process: multiprocessing.process.BaseProcess | None = None

    def attempt(self, case: Case) -> str | None:
        if self.process is None:
            context = multiprocessing.get_context("spawn")  # A fork runs kernels on one thread.
            self.connection, other_end = context.Pipe()
            self.process = context.Process(
                target=serve, args=(self.options, other_end), daemon=True
            )
            self.process.start()
            other_end.close()
        problem: str | None = f"no answer within {self.options.timeout:g} s"
        healthy = False
        try:
            self.connection.send(case)
            if self.connection.poll(self.options.timeout):
                problem, healthy = self.connection.recv()
        except (EOFError, OSError):
            self.process.join()
            problem = f"the process ended with status {self.process.exitcode}"
        if not healthy:
            self.process.kill()
            self.process = None
        return problem


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="the conformance folder, with its check.py")
    add("--target", default="host", help="host, cuda, host:x86-64-v3, cuda:sm_80, simulated:sm_80")
    add("--filter", "-k", default="", metavar="REGEX", help="run only cases whose name matches")
    add("--exclude", action="append", default=[], metavar="REGEX", help="may be repeated")
    add("--every", type=int, default=1, metavar="N", help="run a sample: every N-th case")
    add("--compile-only", action="store_true", help="compile the valid cases; needs no GPU")
    add("--bind", action="store_true", help="specialise each graph to its inputs' extents")
    add("--server", metavar="ADDRESS", help="compile on this service")
    add("--jobs", "-j", type=int, default=len(os.sched_getaffinity(0)))
    add("--timeout", type=float, default=60, metavar="SECONDS", help="the limit for one case")
    options = parser.parse_args()
    options.kiln = os.environ.get("KILN_PROGRAM") or kiln.PROGRAM
    if not (options.folder / "check.py").is_file():
        parser.error(f"{options.folder} has no check.py")
    return options


def main() -> int:
    options = parse_options()
    cases = [
        case
        for case in import_checker(options.folder).load_cases([options.folder])
        if re.search(options.filter, case["name"])
        and not any(re.search(pattern, case["name"]) for pattern in options.exclude)
        and not (options.compile_only and case.get("exit") == 2)
    ][:: options.every]
    if not cases:
        sys.exit("no cases selected")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # The processes share the cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    failed = skipped = 0
    workers = Workers(options)
    with ThreadPoolExecutor(options.jobs) as pool:
        for case, problem in zip(cases, pool.map(workers.attempt, cases), strict=True):
            if problem and problem.startswith("Unsupported:"):  # By the simulator.
                skipped += 1
            elif problem:
                failed += 1
                print(f"FAIL {case['name']}: {problem[:400]}", flush=True)
    print(f"{len(cases) - failed - skipped} passed, {skipped} skipped, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
