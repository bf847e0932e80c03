"""The sweep's cases for the ways in: C++, Python, the command line and the service."""

import hashlib
import json
import os
import subprocess
import sys
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scaling
import torch

import kiln

NUMPY_SCRIPT = "import sys, numpy as np; np.save(sys.argv[2], np.load(sys.argv[1]) * 2)"
LARGE_FILE = (8003, 8000)


class Comparison(NamedTuple):
    name: str
    ours: float  # In microseconds.
    peer: str
    theirs: float


def microseconds(
    call: Callable[[], object], calls: int = 1, before: Callable[[], object] = lambda: None
) -> float:
    return min(timeit.repeat(call, before, number=calls, repeat=3)) / calls * 1e6


def run(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout


def doubling(*shape: str) -> kiln.GraphBuilder:
    g = kiln.GraphBuilder()
    g.output("y", g.input("x", "f32", shape) * 2)
    return g


def launches() -> Iterator[Comparison]:
    kernel = kiln.compile(doubling("n"))
    program = Path(kiln.PROGRAM).resolve().with_name("launch_bench")
    for count, calls in ((100, 2000), (4_006_000, 10)):
        x, y = torch.ones(count), torch.empty(count)
        eager = microseconds(partial(torch.mul, x, torch.tensor(2.0), out=y), calls)
        for name, ours in (
            ("C", float(run(program, count))),
            ("Python", microseconds(partial(kernel, x, out=y), calls)),
        ):
            yield Comparison(f"Launch from {name}, {count:,} floats", ours, "eager, `out=`", eager)


def files(folder: Path) -> Iterator[Comparison]:
    graph, source, result = folder / "double.json", folder / "x.npy", folder / "y.npy"
    graph.write_text(json.dumps(doubling("m", "n").to_dict()))
    command = partial(
        run, kiln.PROGRAM, "run", graph, f"--input=x={source}", "--output-dir", folder
    )

    def eager() -> None:
        x = np.load(source).astype(np.float32, copy=False)
        np.save(result, (torch.from_numpy(x) * 2).contiguous().numpy())

    np.save(source, np.ones((10, 10), np.float32))
    script = microseconds(partial(run, sys.executable, "-c", NUMPY_SCRIPT, source, result))
    yield Comparison("`kiln run`, 100 floats", microseconds(command), "a NumPy script", script)
    large = np.ones(LARGE_FILE, np.float32)
    for name, array in (
        ("", large),
        (", Fortran order", large.T),
        (", big-endian", large.astype(">f4")),
    ):
        np.save(source, array)
        title = f"`kiln run`, {array.nbytes >> 20} MiB{name}"
        # Replacing a file would also time the file system's flush of the new one.
        ours, theirs = (microseconds(call, before=result.unlink) for call in (command, eager))
        yield Comparison(title, ours, "load, eager, save", theirs)


def graphs(folder: Path) -> Iterator[Comparison]:
    peer, path = "`json.loads`, SHA-256", folder / "large.json"

    def parse_and_hash() -> None:
        text = path.read_bytes()
        json.loads(text)
        hashlib.sha256(text)

    path.write_text(json.dumps(scaling.graph_of(scaling.tangle, 99_000).to_dict()))
    command = microseconds(partial(run, kiln.PROGRAM, "hash", path))
    yield Comparison("`kiln hash`, 99,000 nodes", command, peer, microseconds(parse_and_hash))

    listen = f"unix:{folder}/socket"
    serve = [kiln.PROGRAM, "serve", "--listen", listen, "--metrics", "127.0.0.1:0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as service:
        try:
            assert service.stdout is not None
            service.stdout.readline()
            for nodes in (10, 5000):
                path.write_text(json.dumps(scaling.graph_of(scaling.chain, nodes).to_dict()))
                for name, server in (("locally", None), ("by RPC", listen)):
                    hit = microseconds(partial(kiln.compile, path, server=server))
                    title = f"`kiln.compile` of {nodes:,} nodes, cached {name}"
                    yield Comparison(title, hit, peer, microseconds(parse_and_hash))
        finally:
            service.terminate()


def compare_paths(folder: Path) -> Iterator[Comparison]:
    os.environ["KILN_CACHE_DIR"] = str(folder / "cache")
    yield from launches()
    yield from files(folder)
    yield from graphs(folder)
