"""Casts to fp8. kiln saturates, and what PyTorch does with a large value depends on its release."""

import functools
import math

import torch

from kiln.builder import Value
from kiln.torch import _private
from kiln.torch._table import Call, Tensor

# The least f32 that does not round to a finite value of each.
_OVERFLOWS = {torch.float8_e4m3fn: 464 + 2.0**-15, torch.float8_e5m2: 61440.0}

DTYPES = frozenset(_OVERFLOWS)


def to_fp8(c: Call, x: Tensor) -> Value:
    """The f32 whose cast in kiln is PyTorch's cast of x."""
    wide = c.cast(x, torch.float32)
    of_finite, of_infinite = _overflows(c.dtype, c.device)
    if math.isfinite(of_finite) and of_infinite == torch.finfo(c.dtype).max:
        return wide
    limit, special = (
        (math.inf, of_infinite) if math.isfinite(of_finite) else (_OVERFLOWS[c.dtype], of_finite)
    )
    return c.g.where(wide.abs() >= limit, wide * special, wide)


@functools.cache
def _overflows(dtype: torch.dtype, device: torch.device) -> list[float]:
    """What becomes of a large finite value, and of infinity."""
    with _private.real_tensors():
        return list(torch.tensor([1e6, math.inf], device=device).to(dtype).float().tolist())
