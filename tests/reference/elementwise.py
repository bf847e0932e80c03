"""The elementwise ops that have no attributes, on arrays."""

import math

import numpy as np

from .tensors import make_complex


def _each(function):
    return np.vectorize(function, otypes=[np.float64])


def _lgamma(x):
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):
        return math.inf


def _sigmoid(x):
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _width(x):
    return 8 * x.dtype.itemsize


def _popcount(x):
    return np.bitwise_count(x.astype(f"u{x.dtype.itemsize}"))


def _clz(x):
    for shift in (1, 2, 4, 8, 16, 32):
        x = x | _shr(x, np.array(shift, x.dtype))
    return _width(x) - _popcount(x)


def _shl(a, b):
    return np.where((b >= 0) & (b < _width(a)), a << b, 0)


def _shr(a, b):
    return np.where((b >= 0) & (b < _width(a)), a >> b, np.where(a < 0, -1, 0).astype(a.dtype))


def _fmod(a, b):
    if a.dtype.kind == "f":
        return np.fmod(a, b)
    return np.fmod(a, np.where((b == 0) | (b == -1), 1, b))


def _rem(a, b):
    r = _fmod(a, b)
    return np.where((r != 0) & ((r < 0) != (b < 0)), r + b, r)


def _div(a, b):
    if a.dtype.kind in "fc":
        return a / b
    quotient = (a - _fmod(a, b)) // np.where((b == 0) | (b == -1), 1, b)
    return np.where(b == 0, 0, np.where(b == -1, -a, quotient))


def _pow(a, b):
    return np.where(b == 0, 1, np.exp(b * np.log(a))) if a.dtype.kind == "c" else np.power(a, b)


def maximum(a, b):
    return np.where((a >= b) | (a != a), a, b)


def minimum(a, b):
    return np.where((a <= b) | (a != a), a, b)


def pow_i(x, exponent):
    if x.dtype.kind == "f":
        return np.power(x, float(exponent))
    return np.power(x.astype(np.uint64), np.uint64(exponent))


UNARY = {
    "neg": np.negative,
    "abs": np.abs,
    "sqr": lambda x: x * x,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "recip": lambda x: 1 / x,
    "exp": np.exp,
    "log": np.log,
    "expm1": np.expm1,
    "log1p": np.log1p,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "erf": _each(math.erf),
    "atan": np.arctan,
    "lgamma": _each(_lgamma),
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: 0.5 * x * _each(math.erfc)(-x / math.sqrt(2)),
    "gelu_tanh": lambda x: x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
    "relu": lambda x: np.where(x < 0, 0, x),
    "step": lambda x: x > 0,
    "sign": lambda x: (x > 0).astype(np.int8) - (x < 0),
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "round": np.rint,
    "bit_not": np.invert,
    "popcount": _popcount,
    "clz": _clz,
    "ctz": lambda x: _popcount(~x & (x - 1)),
    "real": np.real,
    "imag": np.imag,
}

COMPARISONS = {
    "equal": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}

BINARY = COMPARISONS | {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _div,
    "fmod": _fmod,
    "rem": _rem,
    "pow": _pow,
    "maximum": maximum,
    "minimum": minimum,
    "fmax": lambda a, b: np.where((a >= b) | (b != b), a, b),
    "fmin": lambda a, b: np.where((a <= b) | (b != b), a, b),
    "atan2": np.arctan2,
    "hypot": np.hypot,
    "copysign": np.copysign,
    "bit_and": np.bitwise_and,
    "bit_or": np.bitwise_or,
    "bit_xor": np.bitwise_xor,
    "shl": _shl,
    "shr": _shr,
    "complex": make_complex,
}
