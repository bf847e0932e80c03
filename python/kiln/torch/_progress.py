"""One line on a terminal that says what a slow start is doing."""

import os
import sys
import threading
import time
from typing import Any

from kiln.torch import _phases, _private
from kiln.torch._report import history

_QUIET_SECONDS = 1.5  # Over all of a process's compiles.
_ERASE = "\r\x1b[K"


class _Line:
    """It shows only during a compile, so that it never mingles with the job's own output."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._stop = threading.Event()
        self._painter: threading.Thread | None = None

    def start(self, _: Any) -> None:
        self._stop.clear()
        self._painter = threading.Thread(target=self._paint, name="kiln progress", daemon=True)
        self._painter.start()

    def end(self, _: Any) -> None:
        self._stop.set()
        if self._painter is not None:
            self._painter.join()

    def _paint(self) -> None:
        origin, is_shown = time.perf_counter() - self._seconds, False
        while not self._stop.wait(0.2):
            if (seconds := time.perf_counter() - origin) >= _QUIET_SECONDS:
                graph, is_shown = 1 + sum(bool(x.phases) for x in history), True
                _write(f"kiln: compiling for {seconds:.0f} s, graph {graph}: {_phases.current()}")
        self._seconds = time.perf_counter() - origin
        if is_shown:
            _write("")


def _write(text: str) -> None:
    print(_ERASE + text, end="", file=sys.stderr, flush=True)


_line = _Line()


def watch_dynamo() -> None:
    """A node's ranks share a terminal, so only the first writes to it."""
    is_terminal = sys.stderr is not None and sys.stderr.isatty() and os.getenv("TERM") != "dumb"
    if is_terminal and os.getenv("LOCAL_RANK", "0") == "0":
        _private.around_compiles(_line.start, _line.end)
