"""What a `kiln.jit` function calls, besides its values' methods."""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any

from kiln import _dtypes
from kiln._operators import Operand, common_dtype, convert
from kiln.builder import GraphBuilder
from kiln.errors import InvalidError
from kiln.extent import Extent, SymbolicExtent
from kiln.value import Value

tracing: contextvars.ContextVar[GraphBuilder] = contextvars.ContextVar("tracing")
"""The builder of the `kiln.jit` function that is running."""


def where(condition: Value | bool, a: Operand, b: Operand) -> Value:
    g = _builder(condition, a, b)
    return g.where(condition if isinstance(condition, Value) else g.const(condition, "bool"), a, b)


def concat(values: Sequence[Value], axis: int = 0) -> Value:
    return _builder(*values).concat(values, axis)


def stack(values: Sequence[Value], axis: int = 0) -> Value:
    return concat([value.unsqueeze(axis) for value in values], axis)


def arange(start: Any, stop: Any = None, step: int = 1, dtype: Any = "i64") -> Value:
    """The ends are integers or extents."""
    if stop is None:
        start, stop = 0, start
    if not all(isinstance(x, int | SymbolicExtent) for x in (start, stop, step)) or step == 0:
        raise InvalidError("arange takes integers and a step that is not 0: scale its result")
    length = ((stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step)
    g = _builder(start, stop)
    if not isinstance(length, int):
        g._margins.append(length)
    value = g.iota(max(length, 0) if isinstance(length, int) else length)
    if step != 1:
        value = value * step
    if not isinstance(start, int) or start != 0:
        value = value + start
    return convert(g, value, _dtypes.named(dtype))


def full(shape: Sequence[Extent] | int, fill: Operand, dtype: Any = None) -> Value:
    """With no dtype, a number gives a mask, an i64 or an f32."""
    extents = list(shape) if isinstance(shape, Sequence) else [shape]
    g = _builder(fill, *extents)
    (operand,) = g._operands(fill)
    dtype = _dtypes.named(dtype) if dtype is not None else common_dtype([operand])
    filled = convert(g, operand, dtype).broadcast_to(extents)
    filled.is_weak = False
    return filled


def uniform(
    shape: Sequence[Extent], seed: Operand, offset: Operand = 0, stream: Operand = 0
) -> Value:
    """f32 in [0, 1). A seed that changes should be an array, since an int is compiled in."""
    return _builder(seed, offset, stream).uniform(shape, seed, offset, stream)


def scan(
    step: Callable[..., tuple[Any, Any]],
    init: Operand | Sequence[Operand],
    *xs: Value,
    bound: Extent | None = None,
    axis: int = 0,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = step(carry, *rows)` along an axis. Returns the ys and the last carry."""
    g = _builder(init, *xs)
    if g._is_in_step:
        raise InvalidError("scans cannot nest: write the inner one as a Python loop")
    for x in xs:
        g._check_own(x)

    def start(first: Operand) -> Value:
        (x,) = g._operands(first)
        if isinstance(x, Value) and not x.is_weak:
            return x
        dtype = common_dtype([x])
        return full([], x, dtype if _dtypes.is_integral(dtype) else common_dtype([x, *xs]))

    starts = [start(x) for x in init] if isinstance(init, Sequence) else start(init)
    g._is_in_step = True
    try:
        return g.scan(step, starts, xs, bound=bound, axis=axis, reverse=reverse)
    finally:
        g._is_in_step = False


def _builder(*operands: object) -> GraphBuilder:
    owners = (x.builder for x in operands if isinstance(x, Value | SymbolicExtent))
    g = next(owners, None) or tracing.get(None)
    if g is None:
        raise InvalidError("this makes a graph's value, so call it in a kiln.jit function")
    return g
