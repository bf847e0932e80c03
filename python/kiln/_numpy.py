"""NumPy's functions on a graph's values, which NumPy hands over through its protocols."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kiln import _dtypes, _einsum, _indexing, _operators, functions
from kiln.builder import GraphBuilder
from kiln.errors import InvalidError
from kiln.value import Axes, Value, as_number


def call(name: str, g: GraphBuilder, operands: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    if name not in _UFUNCS and name not in _FUNCTIONS:
        raise InvalidError(f"kiln has no counterpart of numpy.{name}")
    if name in _UFUNCS:
        if keywords:
            raise InvalidError(f"numpy.{name} of a graph's value takes no {', '.join(keywords)}=")
        return _UFUNCS[name](*g._operands(*operands))
    try:
        inspect.signature(_FUNCTIONS[name]).bind(*operands, **keywords)
    except TypeError as error:
        raise InvalidError(f"numpy.{name} of a graph's value: {error}") from None
    return _FUNCTIONS[name](*operands, **keywords)


def _binary(method: str) -> Callable[[Any, Any], Value]:
    """For a method whose first operand may be a number."""

    def apply(a: Any, b: Any) -> Value:
        if not isinstance(a, Value):
            a = b.builder.const(a, _operators.common_dtype([a, b]))
        result: Value = getattr(a, method)(b)
        return result

    return apply


def _logical(op: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *xs: op(*(x.ne(0) if isinstance(x, Value) else bool(x) for x in xs))


def _logaddexp(a: Any, b: Any) -> Value:
    g = functions._builder(a, b)
    x, y = _operators.promoted(g, [a, b])
    return g.where(x == y, (x + y) * 0.5 + math.log(2), x.maximum(y) + (-abs(x - y)).exp().log1p())


def _log(base: float, x: Value) -> Value:
    """The nearest power is divided out first, so that a power gives a whole number."""
    if x.dtype in _dtypes.PARTS_OF:
        return x.log() / math.log(base)
    g, dtype = x.builder, _operators.inexact(x.dtype)
    wide = x.cast(dtype)._widened()
    most = int((1022 if dtype == "f64" else 126) / math.log2(base))
    whole = (wide.stop_gradient().log() / math.log(base)).round().clamp(-most, most)
    # Beside a larger whole number, a last digit that pow gets wrong is rounded away.
    power = g.where(whole == 1, base, g.where(whole == -1, 1 / base, base**whole))
    result = _operators.convert(g, whole + (wide / power).log() / math.log(base), dtype)
    result.is_weak = x.is_weak
    return result


_SAME_NAME = (
    "sqrt exp expm1 log log1p sin cos tanh floor ceil trunc sign square isnan isinf isfinite"
)
_UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: getattr(Value, name) for name in _SAME_NAME.split()},
    **{name: _binary(name) for name in ("maximum", "minimum", "hypot", "copysign")},
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "matmul": operator.matmul,
    "negative": operator.neg,
    "positive": operator.pos,
    "absolute": operator.abs,
    "invert": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "logical_not": _logical(operator.invert),
    "arctan": Value.atan,
    "arctan2": _binary("atan2"),
    "conjugate": Value.conj,
    "rint": Value.round,
    "tan": lambda x: x.sin() / x.cos(),
    "exp2": lambda x: 2.0**x,
    "log2": functools.partial(_log, 2.0),
    "log10": functools.partial(_log, 10.0),
    "logaddexp": _logaddexp,
}


def _fold(method: Callable[..., Value]) -> Callable[..., Value]:
    return lambda a, axis=None, *, keepdims=False: method(a, axis, keepdims)


def _spread(method: Callable[..., Value]) -> Callable[..., Value]:
    return lambda a, axis=None, *, ddof=0, keepdims=False: method(a, axis, keepdims, ddof)


def _filled_like(a: Value, fill_value: Any, dtype: Any = None) -> Value:
    return functions.full(a.shape, fill_value, a.dtype if dtype is None else dtype)


def _expand_dims(a: Value, axis: Axes) -> Value:
    axes = axis if isinstance(axis, Sequence) else [axis or 0]
    places = sorted(_indexing.resolve_axis(i, a.ndim + len(axes)) for i in axes)
    return functools.reduce(Value.unsqueeze, places, a)


def _moveaxis(a: Value, source: int, destination: int) -> Value:
    order = list(range(a.ndim))
    moved = order.pop(_indexing.resolve_axis(source, a.ndim))
    order.insert(_indexing.resolve_axis(destination, a.ndim), moved)
    return a.permute(order)


def _roll(a: Value, shift: int, axis: int | None = None) -> Value:
    return a.flatten().roll(0, shift).reshape(a.shape) if axis is None else a.roll(axis, shift)


def _take(a: Value, indices: Any, axis: int | None = None) -> Value:
    if axis is None:
        return a.flatten()[indices,]
    return a[*[slice(None)] * _indexing.resolve_axis(axis, a.ndim), indices]


def _take_along_axis(arr: Value, indices: Value, axis: int = -1) -> Value:
    axis = _indexing.resolve_axis(axis, arr.ndim)
    shape = [*arr.shape[:axis], indices.shape[axis], *arr.shape[axis + 1 :]]
    return arr.gather(_indexing.wrapped(indices, arr.shape[axis]).broadcast_to(shape), axis)


def _split(ary: Value, sections: int | Sequence[int], axis: int = 0) -> list[Value]:
    before = [slice(None)] * _indexing.resolve_axis(axis, ary.ndim)
    if isinstance(sections, int):
        if ary.shape[axis] % sections != 0:
            raise InvalidError(
                f"{ary.shape[axis]} elements do not split into {sections} equal parts"
            )
        sections = [ary.shape[axis] // sections * i for i in range(1, sections)]
    ends = zip([None, *sections], [*sections, None], strict=True)
    return [ary[*before, start:stop] for start, stop in ends]


def _pad(array: Value, pad_width: Any, mode: str = "constant", constant_values: float = 0) -> Value:
    import numpy

    pads = numpy.broadcast_to(numpy.array(pad_width, dtype=object), (array.ndim, 2)).tolist()
    value = _operators.literal(as_number(constant_values), array.dtype)
    padded = array.op("pad", pads=pads, mode="replicate" if mode == "edge" else mode, value=value)
    return _operators.convert(array.builder, padded, array.dtype)


def _dot(a: Value, b: Value) -> Value:
    if not (isinstance(a, Value) and isinstance(b, Value) and a.ndim > 0 and 0 < b.ndim <= 2):
        raise InvalidError(
            "numpy.dot of a graph's value takes vectors or matrices: use * or einsum"
        )
    return a @ b


_FOLDS = ("sum", "prod", "max", "min", "amax", "amin", "mean", "any", "all", "argmax", "argmin")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: _fold(getattr(Value, name)) for name in _FOLDS},
    "var": _spread(Value.var),
    "std": _spread(Value.std),
    "cumsum": Value.cumsum,
    "cumprod": Value.cumprod,
    "sort": lambda a, axis=-1, kind=None, stable=None: a.sort(axis),
    "argsort": lambda a, axis=-1, kind=None, stable=None: a.argsort(axis),
    "where": functions.where,
    "concatenate": functions.concat,
    "stack": functions.stack,
    "split": _split,
    "clip": lambda a, a_min=None, a_max=None: a.clip(a_min, a_max),
    "round": lambda a: a.round(),
    "real": lambda val: val.real() if val.dtype in _dtypes.PARTS_OF else val,
    "imag": lambda val: val.imag() if val.dtype in _dtypes.PARTS_OF else _filled_like(val, 0),
    "astype": Value.astype,
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "reshape": lambda a, shape: a.reshape(shape),
    "ravel": Value.flatten,
    "transpose": lambda a, axes=None: a.T if axes is None else a.permute(axes),
    "swapaxes": lambda a, axis1, axis2: a.swapaxes(axis1, axis2),
    "moveaxis": _moveaxis,
    "expand_dims": _expand_dims,
    "squeeze": Value.squeeze,
    "broadcast_to": Value.broadcast_to,
    "flip": Value.flip,
    "roll": _roll,
    "triu": lambda m, k=0: m.triu(k),
    "tril": lambda m, k=0: m.tril(k),
    "take": _take,
    "take_along_axis": _take_along_axis,
    "pad": _pad,
    "einsum": _einsum.einsum,
    "dot": _dot,
    "outer": lambda a, b: a.flatten()[:, None] * b.flatten(),
    "full_like": _filled_like,
    "zeros_like": lambda a, dtype=None: _filled_like(a, 0, dtype),
    "ones_like": lambda a, dtype=None: _filled_like(a, 1, dtype),
}
