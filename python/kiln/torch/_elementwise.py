"""Translations of elementwise ops, casts and constants."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kiln.builder import Value
from kiln.torch import _fp8, _private
from kiln.torch._sizes import surely
from kiln.torch._table import TABLE, Call, Operand, Tensor, require, translates

aten, prims = torch.ops.aten, torch.ops.prims


def _arithmetic(op: str, c: Call, *operands: Operand) -> Value:
    return c.g.op(op, *map(c.rounded, operands))


def _term(c: Call, x: Operand) -> Value:
    """An operand of a sum, or the first of a product or quotient. A GPU keeps all of a scalar."""
    return c.widen(x) if c.device.type == "cuda" else c.rounded(x)


def _rounding(op: str, c: Call, x: Tensor) -> Value:
    return c.widen(x).op(op) if c.dtype.is_floating_point else x


def _comparison(op: str, c: Call, a: Operand, b: Operand) -> Value:
    fakes = (x.fake if isinstance(x, Tensor) else x for x in (a, b))
    common = _private.common_dtype(*fakes)
    return c.g.op(op, c.cast(a, common), c.cast(b, common))


def _logical(op: str, c: Call, a: Tensor, b: Tensor) -> Value:
    return c.g.op(op, c.cast(a), c.cast(b))


def _remainder(op: str, c: Call, a: Operand, b: Operand) -> Value:
    _require_safe_divisor(c, b)
    return _arithmetic(op, c, a, b)


def _require_safe_divisor(c: Call, divisor: Operand) -> None:
    is_safe = c.dtype.is_floating_point or (
        not isinstance(divisor, Tensor) and surely(divisor != 0)
    )
    require(is_safe, "an integer divisor that may be zero, which PyTorch reports")


def _add_family(entry: Callable[..., Value], same_names: str, **others: str) -> None:
    for theirs, ours in ({name: name for name in same_names.split()} | others).items():
        TABLE[getattr(aten, theirs)] = partial(entry, ours)


_add_family(
    _arithmetic,
    "neg abs sign sqrt rsqrt exp expm1 log log1p sin cos tanh erf atan lgamma sigmoid silu "
    "maximum minimum atan2 hypot copysign",
    reciprocal="recip",
    sgn="sign",
    bitwise_and="bit_and",
    bitwise_or="bit_or",
    bitwise_xor="bit_xor",
    bitwise_left_shift="shl",
    bitwise_right_shift="shr",
)
# It only selects. Widened, it would be rounded again at each tap of a pool or a resize.
translates(aten.relu)(lambda c, x: c.cast(x).relu())
_add_family(_rounding, "floor ceil trunc")
_add_family(_comparison, "ne lt le gt ge", eq="equal")
_add_family(_logical, "", logical_and="bit_and", logical_or="bit_or", logical_xor="bit_xor")
_add_family(_remainder, "fmod", remainder="rem")
TABLE[aten.round.default] = partial(_rounding, "round")


def _scaled(value: Value, factor: Operand, spell: Callable[[Operand], Value]) -> Value:
    return value if isinstance(factor, int | float) and factor == 1 else value * spell(factor)


@translates(aten.add)
def _add(c: Call, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    total = _term(c, a) + _scaled(_term(c, b), alpha, partial(_term, c))
    return total.ne(0) if c.dtype == torch.bool else total


@translates(aten.sub)
def _sub(c: Call, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return _term(c, a) - _scaled(_term(c, b), alpha, partial(_term, c))


@translates(aten.mul)
def _mul(c: Call, a: Operand, b: Operand) -> Value:
    return _term(c, a).op("mul", c.widen(b))


@translates(aten.rsub)
def _rsub(c: Call, a: Operand, b: Operand, alpha: Operand = 1) -> Value:
    return _sub(c, b, a, alpha)


@translates(aten.div)
def _div(c: Call, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    _require_safe_divisor(c, b)
    x, y = _term(c, a), c.widen(b)
    if c.dtype.is_floating_point:
        require(rounding_mode is None, "a rounded quotient of floats")
    elif rounding_mode == "floor":
        return x // y
    return x.op("div", y)


@translates(aten.floor_divide)
def _floor_divide(c: Call, a: Operand, b: Operand) -> Value:
    return _div(c, a, b, "floor")


@translates(aten.addcmul)
def _addcmul(c: Call, x: Tensor, a: Tensor, b: Tensor, value: Operand = 1) -> Value:
    return c.widen(x) + _scaled(c.widen(a), value, c.widen) * c.widen(b)


@translates(aten.addcdiv)
def _addcdiv(c: Call, x: Tensor, a: Tensor, b: Tensor, value: Operand = 1) -> Value:
    return c.widen(x) + _scaled(c.widen(a), value, c.widen) / c.widen(b)


@translates(_private.fma())
def _fma(c: Call, a: Operand, b: Operand, addend: Operand) -> Value:
    return c.widen(a) * c.widen(b) + c.widen(addend)


@translates(aten.lerp)
def _lerp(c: Call, start: Tensor, end: Tensor, weight: Operand) -> Value:
    a, b = c.widen(start), c.widen(end)
    w = c.rounded(weight) if isinstance(weight, Tensor) else c.widen(weight)
    is_near_start = w.abs() < 0.5
    return c.g.where(is_near_start, a, b) + c.g.where(is_near_start, w, w - 1) * (b - a)


@translates(aten.pow)
def _pow(c: Call, base: Operand, exponent: Operand) -> Value:
    x, is_float = c.rounded(base), c.dtype.is_floating_point
    if isinstance(exponent, int | float):
        if abs(exponent) == 0.5:
            return x.sqrt() if exponent > 0 else x.rsqrt()
        if exponent in range(-2 if is_float else 0, 5):
            return x ** int(exponent)
    require(is_float, "a power of integers")
    return x ** c.rounded(exponent)


@translates(aten.clamp)
def _clamp(c: Call, x: Tensor, min: Operand | None = None, max: Operand | None = None) -> Value:
    c.require_fit(min, max)
    raised = c.widen(x) if min is None else c.widen(x).maximum(c.widen(min))
    return raised if max is None else raised.minimum(c.widen(max))


translates(aten.clamp_min)(_clamp)
translates(aten.clamp_max)(lambda c, x, max: _clamp(c, x, max=max))


@translates(aten.gelu)
def _gelu(c: Call, x: Tensor, approximate: str = "none") -> Value:
    return c.widen(x).op("gelu_tanh" if approximate == "tanh" else "gelu")


@translates(aten.gelu_backward)
def _gelu_backward(c: Call, grad: Tensor, x: Tensor, approximate: str = "none") -> Value:
    wide = c.widen(x)
    square = wide.sqr()
    if approximate == "tanh":
        scale, cubic = math.sqrt(8 / math.pi), 0.044715
        gate = (wide * (square * (scale * cubic) + scale)).sigmoid()
        slope = gate * (1 - gate) * (square * (3 * scale * cubic) + scale)
    else:
        # The activation costs less than erf, and the same kernel often makes it again.
        ratio = _gelu(c, x).abs() * square.rsqrt()
        gate = c.g.where(square < 1e-32, c.widen(0.5), c.g.where(wide > 40, c.widen(1.0), ratio))
        slope = (square * -0.5).exp() * math.sqrt(0.5 / math.pi)
    return c.widen(grad) * (gate + wide * slope)


@translates(aten.logical_not)
def _logical_not(c: Call, x: Tensor) -> Value:
    return x.equal(0)


@translates(aten.bitwise_not)
def _bitwise_not(c: Call, x: Tensor) -> Value:
    return x.equal(0) if c.dtype == torch.bool else x.op("bit_not")


@translates(aten.isnan)
def _isnan(c: Call, x: Tensor) -> Value:
    return x.ne(x)


@translates(aten.where.self)
def _where(c: Call, condition: Tensor, a: Tensor, b: Tensor) -> Value:
    return c.g.where(condition, c.cast(a), c.cast(b))


@translates(aten._to_copy, aten.clone, aten.lift_fresh_copy, prims.convert_element_type)
def _convert(c: Call, x: Tensor, *_: Any, **__: Any) -> Value:
    is_narrowed = c.dtype in _fp8.DTYPES and x.fake.dtype != c.dtype
    return _fp8.to_fp8(c, x) if is_narrowed else c.cast(x)


@translates(aten.copy.default, aten.copy_.default, aten.fill)
def _copy(c: Call, _: Tensor, source: Operand, non_blocking: bool = False) -> Value:
    return _filled(c, source)


@translates(aten.scalar_tensor)
def _filled(c: Call, value: Operand, **_: Any) -> Value:
    c.require_fit(value)
    return c.cast(value).broadcast_to(c.shape)


translates(aten.full, aten.full_like)(lambda c, _, value, **__: _filled(c, value))
translates(aten.new_full)(lambda c, _, size, value, **__: _filled(c, value))
translates(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)(
    lambda c, *_, **__: _filled(c, 0)
)
translates(aten.ones, aten.ones_like, aten.new_ones)(lambda c, *_, **__: _filled(c, 1))


@translates(aten.arange)
def _arange(c: Call, *bounds: Operand, **_: Any) -> Value:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    is_whole = all(isinstance(number, int | torch.SymInt) for number in (start, step))
    dtype = torch.float64 if c.dtype.is_floating_point and not is_whole else torch.int64
    first = c.cast(start, dtype)
    return c.g.iota(c.shape[0], first.dtype) * c.cast(step, dtype) + first
