"""The builder's dtypes, and how they promote. src/kiln/graph/operators.cc has the same rules."""

import math
from typing import Any, NamedTuple

from kiln.errors import InvalidError

type Number = bool | int | float | complex


class _Format(NamedTuple):
    digits: int
    smallest: float
    largest: float


NARROW = {
    "f16": _Format(11, 2.0**-24, 65504),
    "bf16": _Format(8, 2.0**-133, 255 * 2.0**120),
    "f8e4m3fn": _Format(4, 2.0**-9, 448),
    "f8e5m2": _Format(3, 2.0**-16, 57344),
}
COMPLEX_OF = {"f32": "c64", "f64": "c128"}
PARTS_OF = {whole: part for part, whole in COMPLEX_OF.items()}

_INTEGERS = {f"{sign}{bits}": bits for sign in "iu" for bits in (8, 16, 32, 64)}
_FLOATS = {"f8e4m3fn": 8, "f8e5m2": 8, "f16": 16, "bf16": 16, "f32": 32, "f64": 64}
BITS = {"bool": 1, **_INTEGERS, **_FLOATS, "c64": 64, "c128": 128}

_LONG_KINDS = {
    "bf": "bfloat",
    "f8": "float8_",
    "f": "float",
    "i": "int",
    "u": "uint",
    "c": "complex",
}
LONG_NAMES = {"bool": "bool"} | {
    name: next(long + name[len(x) :] for x, long in _LONG_KINDS.items() if name.startswith(x))
    for name in BITS
    if name != "bool"
}
"""What NumPy, PyTorch and JAX call each."""
_SHORT_NAMES = {long: short for short, long in LONG_NAMES.items()} | {"float": "f64", "int": "i64"}
# NumPy's codes count bytes. Where one is also a name of kiln's, such as i8, it is kiln's.
_CODES = {f"{x[0]}{BITS[x] // 8}": x for x in (*_INTEGERS, "f16", "f32", "f64", *PARTS_OF)}
_SHORT_NAMES |= {code: name for code, name in _CODES.items() if code not in BITS}


def named(dtype: object) -> str:
    """kiln's name for a dtype of its own, of Python's or of an array library's."""
    if (name := _short_name(dtype)) not in BITS:
        raise InvalidError(f"kiln lacks the dtype {name}")
    return name


def _short_name(dtype: object) -> str:
    name = getattr(dtype, "__name__", None) or getattr(dtype, "name", None) or dtype
    bare = str(name).removeprefix("torch.")
    return _SHORT_NAMES.get(bare, bare)


class Name(str):
    """A value's dtype, which also equals the array libraries' objects for it."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        name = _SHORT_NAMES.get(other, other) if type(other) is str else _short_name(other)
        return str.__eq__(self, name)

    def __ne__(self, other: object) -> bool:
        return not self == other


class DType:
    """A `Name` as a `kiln.jit` function sees it. It is no str, or NumPy would read i8 as int64."""

    def __init__(self, name: str) -> None:
        self.name = str(name)

    @property
    def dtype(self) -> Any:
        """Where NumPy looks."""
        import numpy

        return numpy.dtype(LONG_NAMES[self.name])

    def __repr__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: object) -> bool:
        return Name(self.name) == other

    def startswith(self, prefix: str | tuple[str, ...]) -> bool:
        return self.name.startswith(prefix)


def checked(dtype: object) -> str:
    if isinstance(dtype, DType):
        return dtype.name
    if not isinstance(dtype, str) or dtype not in BITS:
        raise InvalidError(f"{dtype!r} is not a dtype: name one by a string, such as 'f32'")
    return dtype


def stored(dtype: str) -> str:
    """A graph holds a bool as a u8 that is 0 or 1."""
    return "u8" if dtype == "bool" else dtype


def is_integral(dtype: str) -> bool:
    return dtype == "bool" or dtype in _INTEGERS


def limits(dtype: str) -> tuple[int, int]:
    """The lowest and the highest value of an integral dtype."""
    count = 1 << BITS[dtype]
    return (-count // 2, count // 2 - 1) if dtype.startswith("i") else (0, count - 1)


def narrow_holds(dtype: str, number: float) -> bool:
    digits, smallest, largest = NARROW[dtype]
    is_in_range = abs(number) <= largest and number % smallest == 0
    return is_in_range and math.ldexp(math.frexp(number)[0], digits).is_integer()


def of_number(number: Number) -> str:
    if isinstance(number, int):
        return "bool" if isinstance(number, bool) else "i64"
    return "f32" if isinstance(number, float) else "c64"


def promote_with_number(dtype: str, number: Number) -> str:
    """A number changes the dtype only if it is of a higher kind."""
    own = of_number(number)
    return promote(dtype, own) if _kind(own) > _kind(dtype) else dtype


def promote(a: str, b: str) -> str:
    """As PyTorch does, and for its missing pairs the smallest dtype that holds both."""
    low, high = sorted((a, b), key=lambda dtype: (_kind(dtype), BITS[dtype]))
    if low == "f64" and high == "c64":
        return "c128"
    if low == high or _kind(low) < _kind(high):
        return high
    if high not in _INTEGERS:
        return high if BITS[low] < BITS[high] else "f32"
    if low[0] == high[0]:
        return high
    signed, unsigned = sorted((a, b))
    if unsigned == "u64":
        raise InvalidError(f"no dtype holds both u64 and {signed}: cast one of them")
    return f"i{max(BITS[signed], 2 * BITS[unsigned])}"


def _kind(dtype: str) -> int:
    return 0 if dtype == "bool" else 1 if dtype in _INTEGERS else 2 if dtype in _FLOATS else 3
