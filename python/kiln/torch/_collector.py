"""Keeps Python's collector of cycles out of the way."""

import contextlib
import gc
from collections.abc import Iterator

# Python itself freezes a few hundred objects, and a job that calls `gc.freeze` far more.
_MANY = 5000


@contextlib.contextmanager
def collector_paused() -> Iterator[bool]:
    """Gives whether it was running."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield was_collecting
    finally:
        if was_collecting:
            gc.enable()


@contextlib.contextmanager
def collecting_once() -> Iterator[None]:
    """For imports and tracing: only what they make is searched for garbage, at their end.

    They leave so many objects that Python would search the whole job's, more than once.
    """
    with collector_paused() as was_collecting:
        if was_collecting:
            gc.collect(1)
        yield
        if was_collecting and gc.get_count()[0] > _MANY:
            gc.collect(0)
            if gc.get_freeze_count() < _MANY:
                # The survivors become old, and do not count towards a full collection.
                gc.freeze()
                gc.unfreeze()
