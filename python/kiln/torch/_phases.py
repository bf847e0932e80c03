"""Where a compile's time goes. Dynamo's compile lock guards this state."""

import contextlib
import time
from collections.abc import Iterator

from kiln.torch import _private

_OUTSIDE = "Dynamo"

_stack = [_OUTSIDE]
_seconds: dict[str, float] = {}
_changed_at = 0.0


def current() -> str:
    return _stack[-1]


@contextlib.contextmanager
def timed() -> Iterator[dict[str, float]]:
    """Gives the seconds in each phase of one graph's compile, with Dynamo's before it."""
    global _seconds, _changed_at
    # DistributedDataParallel makes several graphs of one function.
    _changed_at = max(_changed_at, time.perf_counter() - _private.frame_seconds())
    _seconds = {}
    try:
        yield _seconds
    finally:
        _charge()
        _seconds = {}


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """An inner phase's time does not count for the outer one."""
    _charge()
    _stack.append(name)
    try:
        yield
    finally:
        _charge()
        _stack.pop()


def _charge() -> None:
    global _changed_at
    before, _changed_at = _changed_at, time.perf_counter()
    _seconds[current()] = _seconds.get(current(), 0) + _changed_at - before
