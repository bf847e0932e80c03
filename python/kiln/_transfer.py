"""Copies to and from a GPU, for programs whose only array library is NumPy."""

from typing import Any

from kiln import _kiln


def to_gpu(array: Any, gpu: int = 0) -> Any:
    """A copy of a NumPy array on the GPU, as a DLPack array that CUDA kernels take and give."""
    import numpy

    return _kiln.copy_to_gpu(numpy.asanyarray(array, order="C"), gpu)


def to_numpy(array: Any) -> Any:
    """A NumPy copy of a row-major array on a GPU. It waits for the work that writes it."""
    return _kiln.copy_to_numpy(array)
