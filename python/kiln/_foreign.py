"""The launcher's dealings with array libraries other than PyTorch and NumPy."""

import contextlib
import functools
import queue
import sys
import threading
from collections.abc import Sequence
from typing import Any

from kiln import _kiln, errors

type _Loan = tuple[_kiln.Event, object]


def adopt(
    outputs: tuple[Any, ...], like: Any, names: Sequence[str], item_sizes: Sequence[int]
) -> tuple[Any, ...]:
    """Hands DLPack outputs to the library that `like` is from."""
    if hasattr(like, "__array_namespace__"):
        library = like.__array_namespace__()
    else:
        library = sys.modules.get(type(like).__module__.partition(".")[0])
    from_dlpack = getattr(library, "from_dlpack", None)
    if from_dlpack is None:
        return outputs
    arrays = tuple(map(from_dlpack, outputs))
    for array, name, size in zip(arrays, names, item_sizes, strict=True):
        if getattr(getattr(array, "dtype", None), "itemsize", size) < size:
            raise errors.InvalidError(
                f"output {name!r} has {8 * size} bits, which its library would cut to "
                f"{array.dtype}: cast it in the graph, or in JAX set jax_enable_x64"
            )
    return arrays


def hold(event: _kiln.Event, borrowed: object) -> None:
    """Keeps both until the event is done, so that no library reuses memory that a kernel needs."""
    _loans().put((event, borrowed))


@functools.cache
def _loans() -> queue.SimpleQueue[_Loan]:
    loans: queue.SimpleQueue[_Loan] = queue.SimpleQueue()
    threading.Thread(target=_return_loans, args=[loans], name="kiln loans", daemon=True).start()
    return loans


def _return_loans(loans: queue.SimpleQueue[_Loan]) -> None:
    while True:
        loan = loans.get()
        with contextlib.suppress(errors.Error):  # A context that has failed runs nothing more.
            loan[0].wait()
        del loan
