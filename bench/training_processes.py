"""Starts trainers as a job does: each in a new process, with its own caches and shared servers."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any


def _serve(pipe: Connection, far_end: Connection, make: Callable[..., Any], arguments: Any) -> None:
    far_end.close()
    # Tracing asks for a GPU at every op, and this way of asking is slow.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    worker = make(*arguments)
    while method := pipe.recv():
        pipe.send(getattr(worker, method)())


class Remote:
    """An object in a process of its own.

    Forking spares it the import of PyTorch and the models. kiln must be imported only afterwards,
    and even then its host kernels cannot share PyTorch's threads. So "spawn" it to time those.
    """

    def __init__(self, make: Callable[..., Any], *arguments: Any, method: str = "fork") -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        context: Any = multiprocessing.get_context(method)
        self._process = context.Process(target=_serve, args=(theirs, self._pipe, make, arguments))
        self._process.start()
        theirs.close()

    def begin(self, method: str) -> None:
        self._pipe.send(method)

    def result(self) -> Any:
        return self._pipe.recv()

    def ask(self, method: str) -> Any:
        self.begin(method)
        return self.result()

    def fileno(self) -> int:
        """Ready to read once there is a result."""
        return self._pipe.fileno()

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._pipe.send(None)
        self._process.join()


def use_local_caches(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for variable in ("TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME", "TMPDIR", "CUDA_CACHE_PATH"):
        os.environ[variable] = str(folder)
    for variable in ("KILN_CACHE_DIR", "KILN_SERVER", "TRITON_CACHE_DIR"):
        os.environ.pop(variable, None)
    tempfile.tempdir = None


def use_shared_cache(backend: str, work: Path) -> None:
    """kiln's server, or Inductor's Redis."""
    if backend != "inductor":
        os.environ["KILN_SERVER"] = f"unix:{work}/kiln.socket"
        return
    os.environ["TORCHINDUCTOR_REDIS_URL"] = f"unix://{work}/redis.socket"
    from torch._functorch import config as functorch
    from torch._inductor import config

    config.fx_graph_remote_cache = config.autotune_remote_cache = True
    functorch.enable_remote_autograd_cache = True


@contextlib.contextmanager
def shared_caches(work: Path) -> Iterator[None]:
    kiln, redis = work / "kiln.socket", work / "redis.socket"
    commands = {
        kiln: [
            sys.executable,
            "-m",
            "kiln",
            "serve",
            f"--listen=unix:{kiln}",
            "--cache-dir=server",
        ],
        redis: ["valkey-server", "--port", "0", "--unixsocket", str(redis), "--save", "900 1"],
    }
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((work / "servers.log").open("w"))
        for address, command in commands.items():
            server = stack.enter_context(
                subprocess.Popen(command, cwd=work, stdout=log, stderr=log)
            )
            stack.callback(server.terminate)
            while not _listens(address):
                if server.poll() is not None:
                    raise RuntimeError((work / "servers.log").read_text())
                time.sleep(0.05)
        yield


def _listens(address: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as client:
        return client.connect_ex(str(address)) == 0
