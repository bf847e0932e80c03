"""NumPy's and PyTorch's operators, spelled with ops that promote nothing and have no bool."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kiln import _dtypes
from kiln._dtypes import BITS, NARROW, PARTS_OF, Number, is_integral
from kiln.errors import InvalidError

if TYPE_CHECKING:
    from kiln.builder import GraphBuilder
    from kiln.value import Value

type Operand = Value | Number

_NUMBER = (int, float, complex)

COMPARISONS = {
    "equal": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
_ON_BOOLS = {"add": "bit_or", "mul": "bit_and"}
# A power by repeated multiplication loses accuracy with each factor.
_MOST_FACTORS = 64


def common_dtype(operands: Sequence[Operand]) -> str:
    values = [x for x in operands if not isinstance(x, _NUMBER)]
    numbers = [x for x in operands if isinstance(x, _NUMBER)]
    numbers += [0 if is_integral(x.dtype) else 0.0 for x in values if x.is_weak]
    dtypes = [x.dtype for x in values if not x.is_weak]
    dtype = functools.reduce(_dtypes.promote, dtypes, "bool")
    return functools.reduce(_dtypes.promote_with_number, numbers, dtype)


def convert(g: GraphBuilder, x: Operand, dtype: str) -> Value:
    """Casts only if the dtype differs, so it never rounds a value that already has it."""
    if isinstance(x, _NUMBER):
        return g.const(x, dtype)
    if x.widened and dtype in ("f64", "c128"):
        x = x.widened()
    return x if x.dtype == dtype else x.cast(dtype)


def promoted(g: GraphBuilder, operands: Sequence[Operand]) -> list[Value]:
    dtype = common_dtype(operands)
    return [convert(g, x, dtype) for x in operands]


def inexact(dtype: str) -> str:
    return "f32" if is_integral(dtype) else dtype


def add_or_multiply(op: str, g: GraphBuilder, x: Operand, y: Operand) -> Value:
    dtype = common_dtype([x, y])
    if dtype == "bool":
        return selection(_ON_BOOLS[op], g, x, y)
    if isinstance(y, int | float) and dtype not in PARTS_OF:
        return convert(g, x, dtype).op(f"{op}_scalar", value=literal(y, dtype))
    return _compute(g, op, x, y, dtype)


def subtract(g: GraphBuilder, a: Operand, b: Operand) -> Value:
    dtype = common_dtype([a, b])
    if dtype == "bool":
        raise InvalidError("bools cannot be subtracted: write a ^ b or a & ~b, or cast them")
    if dtype in NARROW and isinstance(b, int | float):
        return convert(g, a, dtype) + -float(b)
    if dtype in NARROW and isinstance(a, int | float):
        return -convert(g, b, dtype) + a
    return _compute(g, "sub", a, b, dtype)


def real_function(op: str, g: GraphBuilder, a: Operand, b: Operand) -> Value:
    return _compute(g, op, a, b, inexact(common_dtype([a, b])))


def numeric_function(op: str, g: GraphBuilder, a: Operand, b: Operand) -> Value:
    return _compute(g, op, a, b, _numeric_dtype(op, a, b))


def selection(op: str, g: GraphBuilder, a: Operand, b: Operand) -> Value:
    """An op that needs no more precision in its operands than its result has."""
    return g.op(op, *promoted(g, [a, b]))


def floor_divide(g: GraphBuilder, a: Operand, b: Operand) -> Value:
    dtype = _numeric_dtype("//", a, b)
    x, y = (convert(g, side, "f32" if dtype in NARROW else dtype) for side in (a, b))
    quotient = x.op("div", y)
    if dtype.startswith("u"):
        return quotient
    remainder = x.op("fmod", y)
    borrows = x.op("rem", y).ne(remainder)
    if is_integral(dtype):
        return quotient - borrows
    # Rounding may have carried the quotient up to a whole number, as in 1 // 0.1.
    nearly_whole = (x - remainder) / y - borrows
    whole = nearly_whole.floor()
    whole = (whole + (nearly_whole - whole > 0.5)).copysign(quotient)
    return convert(g, g.where(y.equal(0), quotient, whole), dtype)


def power(g: GraphBuilder, base: Operand, exponent: Operand) -> Value:
    dtype = _numeric_dtype("**", base, exponent)
    if is_integral(dtype):
        if not isinstance(exponent, int) or exponent < 0:
            raise InvalidError(
                "an integer's exponent must be a Python int that is not negative: "
                "cast the base to a float, or write 1 << n for 2 ** n"
            )
        return convert(g, base, dtype).op("pow_i", exponent=int(exponent))
    if isinstance(exponent, int) and abs(exponent) <= _MOST_FACTORS and dtype not in PARTS_OF:
        return convert(g, base, dtype).op("pow_i", exponent=int(exponent))
    if isinstance(exponent, float) and exponent == 0.5:
        return convert(g, base, dtype).sqrt()
    return _compute(g, "pow", base, exponent, dtype)


def compare(op: str, x: Value, y: Operand) -> Value:
    if x.is_weak and (isinstance(y, _NUMBER) or y.is_weak or is_integral(x.dtype)):
        x = x.cast(x.dtype)  # Nothing is gained by narrowing it.
    if not isinstance(y, _NUMBER) and y.is_weak and is_integral(y.dtype):
        y = y.cast(y.dtype)
    g, dtype = x.builder, common_dtype([x, y])
    if isinstance(y, int | float):
        if is_integral(x.dtype):
            return _compare_integer(op, x, y)
        if dtype.startswith("f8") and abs(y) > NARROW[dtype].largest:
            dtype = "f32"  # The number would saturate.
    elif not isinstance(y, complex) and not is_integral(dtype):
        # A float tells neighbouring integers apart only if it is wider than they are.
        bits = max((BITS[side.dtype] for side in (x, y) if is_integral(side.dtype)), default=0)
        if bits > 1:
            dtype = _dtypes.promote(dtype, "f32" if bits < 32 else "f64")
    return g.op(op, convert(g, x, dtype), convert(g, y, dtype))


def _compare_integer(op: str, x: Value, number: float) -> Value:
    """Exact for any number, also one that x's dtype cannot hold."""
    lowest, highest = _dtypes.limits(x.dtype)
    if not lowest <= number <= highest or (op in ("equal", "ne") and number % 1 != 0):
        return x.op("ge" if COMPARISONS[op](lowest, number) else "lt", lowest)
    return x.op(op, math.ceil(number) if op in ("lt", "ge") else math.floor(number))


def literal(number: Number, dtype: str) -> float:
    """The number as a node's `value`."""
    if isinstance(number, complex):
        raise InvalidError(f"{number} is complex, where a real number is needed")
    if not is_integral(dtype):
        return float(number)
    lowest, highest = _dtypes.limits(dtype)
    if not lowest <= number <= highest or number % 1 != 0:
        raise InvalidError(f"{dtype} cannot hold {number}: cast to a dtype that can")
    return int(number)


def _numeric_dtype(op: str, a: Operand, b: Operand) -> str:
    dtype = common_dtype([a, b])
    if dtype == "bool":
        raise InvalidError(f"{op} does not take two bools: cast one of them")
    return dtype


def _compute(g: GraphBuilder, op: str, a: Operand, b: Operand, dtype: str) -> Value:
    """Rounds only the result to a narrow dtype, which an operand might overflow."""

    def fits(x: Operand) -> bool:
        if isinstance(x, _NUMBER):
            return _dtypes.narrow_holds(dtype, x.real)
        return x.dtype == "bool" or not (is_integral(x.dtype) or x.is_weak)

    working = "f32" if dtype in NARROW and not (fits(a) and fits(b)) else dtype
    return convert(g, g.op(op, convert(g, a, working), convert(g, b, working)), dtype)
