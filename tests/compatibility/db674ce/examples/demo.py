"""Starts a server, sends it an RMS norm in wire form, runs the kernel and checks the result."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import kiln

GRAPH = Path(__file__).with_name("rms_norm.wire.json")
EPSILON = 1e-6


@contextlib.contextmanager
def private_server() -> Iterator[str]:
    """Yields the address of a server with an empty cache."""
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/kiln.sock"
        options = ["--listen", f"unix:{path}", "--cache-dir", f"{folder}/cache"]
        with subprocess.Popen([kiln.PROGRAM, "serve", *options]) as server:
            try:
                while not accepts_connections(path):
                    if server.poll() is not None:
                        sys.exit("the server did not start")
                    time.sleep(0.01)
                yield f"unix:{path}"
            finally:
                server.terminate()


def accepts_connections(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(path) == 0


def main() -> None:
    # So that a failure of the server cannot hide behind a local compile.
    os.environ["KILN_NO_FALLBACK"] = "1"
    with private_server() as address:
        kiln.canonical_hash(GRAPH)  # Starts the SDK, which is no part of a request's time.
        for attempt in ("miss", "hit"):
            start = time.perf_counter()
            kernel = kiln.compile(GRAPH, server=address)
            milliseconds = 1e3 * (time.perf_counter() - start)
            print(f"{attempt:4}  key {kernel.key[:12]}  {kernel.origin:8} {milliseconds:6.1f} ms")

    random = np.random.default_rng(0)
    weight = random.standard_normal(4096, np.float32)
    for rows in (3, 1000):
        x = random.standard_normal((rows, 4096), np.float32)
        (y,) = kernel(x, weight, scalars=[EPSILON])
        exact = x / np.sqrt(np.mean(np.square(x, dtype=np.float64), 1, keepdims=True) + EPSILON)
        np.testing.assert_allclose(y, exact * weight, rtol=1e-5)
        print(f"ran {rows} rows on {kernel.target}: the result matches NumPy")


if __name__ == "__main__":
    main()
