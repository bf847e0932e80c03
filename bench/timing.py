"""Times calls that keep a device busy for far longer than it takes to launch them."""

import time
from collections.abc import Callable

import torch

_REPEATS = 5
_CLOCKS_TO_QUEUE = 10_000_000


def seconds(call: Callable[[], object], device: str) -> float:
    """The best of a few. On a GPU, from the start of the first kernel to the end of the last."""
    return min((_on_gpu if device == "cuda" else _on_host)(call) for _ in range(_REPEATS))


def _on_host(call: Callable[[], object]) -> float:
    before = time.perf_counter()
    call()
    return time.perf_counter() - before


def _on_gpu(call: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(_CLOCKS_TO_QUEUE)  # The launches queue up meanwhile, so they cost nothing.
    start.record()
    call()
    end.record()
    end.synchronize()
    return 1e-3 * float(start.elapsed_time(end))
