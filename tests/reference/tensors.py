"""Dtypes and conversions.

Floats of every width are held as float64, and complex numbers as complex128.
"""

from collections.abc import Callable
from dataclasses import dataclass

import ml_dtypes
import numpy as np

FLOATS = {
    "f64": np.float64,
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8e4m3fn": ml_dtypes.float8_e4m3fn,
    "f8e5m2": ml_dtypes.float8_e5m2,
}
INTEGERS = {
    f"{sign}{bits}": np.dtype(f"{sign}{bits // 8}").type
    for sign in "iu"
    for bits in (8, 16, 32, 64)
}
COMPLEXES = {"c64": np.complex64, "c128": np.complex128}
STORAGE = FLOATS | INTEGERS | COMPLEXES
PART = {"c64": "f32", "c128": "f64"}


@dataclass(frozen=True)
class Tensor:
    dtype: str
    data: np.ndarray

    @staticmethod
    def of(dtype: str, array: np.ndarray) -> "Tensor":
        return Tensor(dtype, np.asarray(array).astype(held_as(dtype)))

    @staticmethod
    def move(function: Callable, *sources: "Tensor") -> "Tensor":
        return Tensor(sources[0].dtype, np.asarray(function(*(x.data for x in sources))))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def stored(self) -> np.ndarray:
        return np.array(self.data, STORAGE[self.dtype], order="C")


def held_as(dtype: str) -> type:
    return INTEGERS.get(dtype, np.float64 if dtype in FLOATS else np.complex128)


def compute_type(dtype: str) -> str:
    return "f32" if dtype in FLOATS and dtype != "f64" else dtype


def make_complex(re: np.ndarray, im: np.ndarray) -> np.ndarray:
    """Unlike re + 1j * im, this keeps infinities and the signs of zeros."""
    result = np.empty(np.broadcast_shapes(np.shape(re), np.shape(im)), np.complex128)
    result.real, result.imag = re, im
    return result


def cast(x: np.ndarray, dtype: str) -> np.ndarray:
    x = np.asarray(x)
    if dtype in COMPLEXES:
        return make_complex(cast(x.real, PART[dtype]), cast(x.imag, PART[dtype]))
    if dtype in INTEGERS:
        return _saturate(x, dtype) if x.dtype.kind == "f" else x.astype(INTEGERS[dtype])
    x = x.astype(FLOATS[compute_type(dtype)])
    if dtype.startswith("f8"):
        top = np.float32(ml_dtypes.finfo(FLOATS[dtype]).max)
        x = np.where(np.isinf(x) & (dtype == "f8e5m2"), x, np.clip(x, -top, top))
    return x.astype(FLOATS[dtype]).astype(np.float64)


def constant(value: float | str, dtype: str) -> np.ndarray:
    """An attribute or a launch scalar, as a tensor of rank 0."""
    if dtype in INTEGERS:
        return np.array(int(value), INTEGERS[dtype])
    return cast(np.array(float(value)), dtype)


def _saturate(x: np.ndarray, dtype: str) -> np.ndarray:
    limits = np.iinfo(INTEGERS[dtype])
    too_high = x >= float(limits.max + 1)
    inside = np.where(too_high | np.isnan(x), 0, np.maximum(x, float(limits.min)))
    return np.where(too_high, limits.dtype.type(limits.max), inside.astype(limits.dtype))
