"""A tensor in a graph, with NumPy's operators, methods and indexing."""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, cast

from kiln import _dtypes, _frameworks, _indexing, _operators
from kiln._dtypes import PARTS_OF, Number, is_integral, stored
from kiln._operators import Operand, convert
from kiln.errors import InvalidError
from kiln.extent import Extent, SymbolicExtent, is_asked_by_function

if TYPE_CHECKING:
    from kiln.builder import GraphBuilder

type Axes = int | Sequence[int] | None

# PyTorch's spellings, and the ops'.
_OTHER_NAMES = {"dim": "axis", "axes": "axis", "keepdim": "keepdims"}


def typed(value: Value, dtype: str) -> Value:
    """States the dtype of a new node, where its op alone does not tell."""
    value.dtype = dtype
    return value


def refuse_array(value: object) -> None:
    if _frameworks.is_jax_tracer(value):
        raise InvalidError("a value that JAX is tracing cannot be a constant: make it an argument")
    if getattr(value, "ndim", 0):
        raise InvalidError(
            "a graph holds no arrays: declare an input, or in kiln.jit an argument, and pass it "
            "at the call; or make it with kiln.arange or kiln.full"
        )


def as_number(value: Any) -> Number:
    """Python's own number for a library's."""
    if isinstance(value, Value):
        raise InvalidError("this takes a number: for a value, use where(), maximum() or minimum()")
    refuse_array(value)
    number = value.item() if hasattr(value, "item") else value
    if isinstance(number, int | float | complex):
        return number
    if isinstance(number, numbers.Real) or number in ("inf", "-inf", "nan"):
        return float(number)
    raise InvalidError(f"{value!r} is neither a number nor a value of this builder")


type _Binary = Callable[[Value, Operand], Value]


def _unary(op: str) -> Callable[[Value], Value]:
    return lambda x: x.op(op)


def _real(op: str) -> Callable[[Value], Value]:
    return lambda x: convert(x.builder, x, _operators.inexact(x.dtype)).op(op)


def _rounding(op: str) -> Callable[[Value], Value]:
    return lambda x: x if is_integral(x.dtype) else x.op(op)


def _apply(spell: Callable[..., Value], g: GraphBuilder, a: object, b: object) -> Value:
    operands = g._operands(a, b)
    if not all(x.is_weak for x in operands if isinstance(x, Value)):
        return spell(g, *operands)
    # As between Python's floats.
    result = spell(g, *(x.cast("f64") if isinstance(x, Value) else x for x in operands))
    result.is_weak = result.dtype == "f64"
    return result


def _binary(spell: Callable[..., Value], *op: str) -> _Binary:
    return lambda a, b: _apply(functools.partial(spell, *op), a.builder, a, b)


def _both_ways(spell: Callable[..., Value], *op: str) -> tuple[_Binary, _Binary]:
    return _binary(spell, *op), lambda b, a: _apply(functools.partial(spell, *op), b.builder, a, b)


def _comparison(op: str) -> _Binary:
    return lambda a, b: _operators.compare(op, a, *a.builder._operands(b))


def _other_names[F: Callable[..., Value]](method: F) -> F:
    @functools.wraps(method)
    def renamed(*arguments: Any, **keywords: Any) -> Value:
        ours = {_OTHER_NAMES.get(name, name): x for name, x in keywords.items()}
        if len(ours) < len(keywords):
            raise TypeError(f"{method.__name__}() got one argument under two names")
        return method(*arguments, **ours)

    return cast(F, renamed)


class Value:
    """A tensor in a graph. Its `dtype` is one of the graph's, or "bool"."""

    shape: tuple[Any, ...]
    """Integers, and symbolic extents."""
    is_weak = False
    """Whether it promotes as a Python number does, taking the dtype of the value beside it."""

    def __init__(self, builder: GraphBuilder, dtype: str) -> None:
        self.builder = builder
        self.dtype = dtype
        self.widened: Callable[[], Value] | None = None  # The f64 that this was rounded from.

    @property
    def dtype(self) -> str:
        if is_asked_by_function(self.builder):
            return cast(str, _dtypes.DType(self._dtype))
        return self._dtype

    @dtype.setter
    def dtype(self, dtype: str) -> None:
        self._dtype = _dtypes.Name(dtype) if self.builder._checker else dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def T(self) -> Value:
        return self.permute(range(self.ndim)[::-1])

    @property
    def mT(self) -> Value:
        return self.op("transpose")

    def __repr__(self) -> str:
        shape = f" {list(self.shape)}" if hasattr(self, "shape") else ""
        return f"<kiln.Value of {self.dtype}{shape}>"

    def __bool__(self) -> NoReturn:
        raise InvalidError("a graph's value has no truth until it runs: use where(), &, | or ~")

    def __float__(self, *_: object, **__: object) -> NoReturn:
        raise InvalidError(
            "a graph's value has no elements until it runs: use its own methods, such as x.sqrt()"
        )

    __index__ = __array__ = __float__

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a value of rank 0 has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Value]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Value:
        return _indexing.index(self, key)

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise InvalidError("a value cannot be written: make a new one, with where() or scatter()")

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **keywords: Any) -> Any:
        from kiln import _numpy

        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return _numpy.call(name, self.builder, operands, keywords)

    def __array_function__(self, function: Any, types: Any, operands: Any, keywords: Any) -> Any:
        from kiln import _numpy

        name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
        return _numpy.call(name, self.builder, operands, keywords)

    def op(self, op: str, *others: Operand, **attributes: Any) -> Value:
        """Any op, with this value as its first operand. A number takes this value's dtype."""
        g = self.builder
        operands = (x if isinstance(x, Value) else g.const(x, stored(self.dtype)) for x in others)
        return g.op(op, self, *operands, **attributes)

    __add__ = __radd__ = _binary(_operators.add_or_multiply, "add")
    __mul__ = __rmul__ = _binary(_operators.add_or_multiply, "mul")
    __sub__, __rsub__ = _both_ways(_operators.subtract)
    __truediv__, __rtruediv__ = _both_ways(_operators.real_function, "div")
    __floordiv__, __rfloordiv__ = _both_ways(_operators.floor_divide)
    __mod__, __rmod__ = _both_ways(_operators.numeric_function, "rem")
    __pow__, __rpow__ = _both_ways(_operators.power)
    __lshift__, __rlshift__ = _both_ways(_operators.numeric_function, "shl")
    __rshift__, __rrshift__ = _both_ways(_operators.numeric_function, "shr")
    __and__ = __rand__ = _binary(_operators.selection, "bit_and")
    __or__ = __ror__ = _binary(_operators.selection, "bit_or")
    __xor__ = __rxor__ = _binary(_operators.selection, "bit_xor")
    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")
    equal, ne = _comparison("equal"), _comparison("ne")
    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Any:
        return NotImplemented if other is None else self.equal(other)

    def __ne__(self, other: Any) -> Any:
        return NotImplemented if other is None else self.ne(other)

    def __matmul__(self, other: Value) -> Value:
        a, b = _operators.promoted(self.builder, self.builder._operands(self, other))
        if b.ndim == 1:
            return (a @ b.unsqueeze(1)).squeeze(-1)
        if a.ndim == 1:
            return (a.unsqueeze(0) @ b).squeeze(-2)
        return (a.cast("f32") @ b.cast("f32")).ne(0) if a.dtype == "bool" else a.op("mat_mul", b)

    def __pos__(self) -> Value:
        return self

    def __neg__(self) -> Value:
        if self.dtype == "bool":
            raise InvalidError("a bool has no negative: write ~mask, or cast it")
        return self.op("neg")

    def __invert__(self) -> Value:
        if self.dtype == "u8":
            raise InvalidError(
                "~ of a u8 is ambiguous, as a u8 may hold a mask: give a mask the dtype 'bool', "
                "and flip bits with x ^ 255"
            )
        return self.equal(0) if self.dtype == "bool" else self.op("bit_not")

    def abs(self) -> Value:
        return self if self.dtype == "bool" else self.op("abs")

    __abs__ = abs

    maximum = _binary(_operators.selection, "maximum")
    minimum = _binary(_operators.selection, "minimum")
    atan2 = _binary(_operators.real_function, "atan2")
    hypot = _binary(_operators.real_function, "hypot")
    copysign = _binary(_operators.real_function, "copysign")

    def sqr(self) -> Value:
        return self * self if self.dtype in PARTS_OF else self.op("sqr")

    sign, relu = _unary("sign"), _unary("relu")
    sqrt, rsqrt, recip = _real("sqrt"), _real("rsqrt"), _real("recip")
    exp, expm1, log, log1p = _real("exp"), _real("expm1"), _real("log"), _real("log1p")
    sin, cos, atan, tanh = _real("sin"), _real("cos"), _real("atan"), _real("tanh")
    erf, lgamma = _real("erf"), _real("lgamma")
    sigmoid, silu = _real("sigmoid"), _real("silu")
    gelu, gelu_tanh = _real("gelu"), _real("gelu_tanh")
    floor, ceil = _rounding("floor"), _rounding("ceil")
    trunc, round = _rounding("trunc"), _rounding("round")
    real, imag = _unary("real"), _unary("imag")
    square, __round__ = sqr, round
    stop_gradient = detach = _unary("stop_gradient")

    def isnan(self) -> Value:
        return self.ne(self)

    def isinf(self) -> Value:
        if self.dtype in PARTS_OF:
            return self.real().isinf() | self.imag().isinf()
        return self.abs().equal(math.inf)

    def isfinite(self) -> Value:
        return ~(self.isnan() | self.isinf())

    def conj(self) -> Value:
        return self.real().op("complex", -self.imag()) if self.dtype in PARTS_OF else self

    @_other_names
    def softmax(self, axis: int = -1) -> Value:
        return self._along(axis, "fused", kind="softmax_last_dim")

    @_other_names
    def log_softmax(self, axis: int = -1) -> Value:
        return self._along(axis, "log_softmax_last_dim")

    def _along(self, axis: int, op: str, **attributes: Any) -> Value:
        """For an op that works along the last axis."""
        x = convert(self.builder, self, _operators.inexact(self.dtype))
        if axis == -1:
            return x.op(op, **attributes)
        return x.swapaxes(axis, -1).op(op, **attributes).swapaxes(axis, -1)

    def astype(self, dtype: Any) -> Value:
        """A `cast`, which also takes the dtypes of NumPy, PyTorch and JAX."""
        return self.cast(_dtypes.named(dtype))

    to = astype

    def cast(self, dtype: str) -> Value:
        return self.ne(0) if _dtypes.checked(dtype) == "bool" else self.op("cast", dtype=dtype)

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> Value:
        if isinstance(min, Value | SymbolicExtent) or isinstance(max, Value | SymbolicExtent):
            raised = self if min is None else self.maximum(min)
            return raised if max is None else raised.minimum(max)
        bounds = {key: as_number(x) for key, x in {"min": min, "max": max}.items() if x is not None}
        dtype = _operators.common_dtype([self, *bounds.values()])
        literals = {key: _operators.literal(x, dtype) for key, x in bounds.items()}
        return typed(convert(self.builder, self, dtype).op("clamp", **literals), dtype)

    clip = clamp

    def masked_fill(self, mask: Value, value: Operand) -> Value:
        if isinstance(value, Value):
            fill = convert(self.builder, value, self.dtype)
            return self.builder.where(mask, fill, self).broadcast_to(self.shape)
        literal = _operators.literal(as_number(value), self.dtype)
        return typed(self.op("masked_fill", self.builder._mask(mask), value=literal), self.dtype)

    @_other_names
    def reduce(self, kind: str, axis: Axes = None, keepdims: bool = False) -> Value:
        """Folds the axes, or all of them, by add, mul, min, max, and, or or xor."""
        return self._fold("reduce", kind, axes=_list_of(axis), keepdim=keepdims)

    def _fold(self, op: str, kind: str, **attributes: Any) -> Value:
        accumulates = kind in ("add", "mul", "cumsum", "cumprod")
        widens = accumulates and is_integral(self.dtype) and self.dtype != "u64"
        x = convert(self.builder, self, "i64") if widens else self
        # The fold of no bools may be 255.
        return convert(self.builder, x.op(op, kind=kind, **attributes), x.dtype)

    @_other_names
    def sum(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self.reduce("add", axis, keepdims)

    @_other_names
    def prod(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self.reduce("mul", axis, keepdims)

    @_other_names
    def max(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self.reduce("max", axis, keepdims)

    @_other_names
    def min(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self.reduce("min", axis, keepdims)

    amax, amin = max, min

    @_other_names
    def any(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return convert(self.builder, self, "bool").max(axis, keepdims)

    @_other_names
    def all(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return convert(self.builder, self, "bool").min(axis, keepdims)

    @_other_names
    def mean(self, axis: Axes = None, keepdims: bool = False) -> Value:
        g, listed = self.builder, _list_of(axis)
        x = self.cast("f64") if is_integral(self.dtype) else self
        if listed is not None and len(listed) == 1:
            return x.op("mean_dim", axis=listed[0], keepdim=keepdims)
        if listed is None and not keepdims:
            return x.op("mean_all")
        wide = x._widened()  # A narrow count would round.
        count = wide.op("reduced_count", axes=listed, dtype=PARTS_OF.get(wide.dtype))
        return convert(g, wide.sum(axis, keepdims) / count, x.dtype)

    @_other_names
    def var(self, axis: Axes = None, keepdims: bool = False, ddof: float = 0) -> Value:
        """It divides by n - ddof, as NumPy does."""
        return self._spread(axis, keepdims, ddof, lambda variance: variance)

    @_other_names
    def std(self, axis: Axes = None, keepdims: bool = False, ddof: float = 0) -> Value:
        return self._spread(axis, keepdims, ddof, Value.sqrt)

    def _spread(
        self, axis: Axes, keepdims: bool, ddof: float, finish: Callable[[Value], Value]
    ) -> Value:
        dtype = "f64" if is_integral(self.dtype) else self.dtype
        x = convert(self.builder, self, dtype)._widened()
        deviations = x - x.mean(axis, keepdims=True)
        squares = (deviations.abs() if dtype in PARTS_OF else deviations).sqr()
        if ddof == 0:
            variance = squares.mean(axis, keepdims)
        else:
            count = squares.op("reduced_count", axes=_list_of(axis))
            variance = squares.sum(axis, keepdims) / (count - ddof).relu()
        return convert(self.builder, finish(variance), PARTS_OF.get(dtype, dtype))

    @_other_names
    def logsumexp(self, axis: Axes = None, keepdims: bool = False) -> Value:
        g, dtype = self.builder, _operators.inexact(self.dtype)
        x = convert(g, self, dtype)._widened()
        top = x.max(axis, keepdims=True).stop_gradient()
        total = (x - top).exp().sum(axis, keepdims)
        top = top.reshape(total.shape)
        return convert(g, g.where(top.isinf(), top, total.log() + top), dtype)

    def _widened(self) -> Value:
        return self.cast("f32") if self.dtype in _dtypes.NARROW else self

    @_other_names
    def argmax(self, axis: int | None = None, keepdims: bool = False) -> Value:
        return self._position("argmax", axis, keepdims)

    @_other_names
    def argmin(self, axis: int | None = None, keepdims: bool = False) -> Value:
        return self._position("argmin", axis, keepdims)

    def _position(self, op: str, axis: int | None, keepdims: bool) -> Value:
        if axis is not None:
            return self.op(op, axis=axis, keepdim=keepdims)
        position = self.flatten().op(op, axis=0)
        return position.reshape([1] * self.ndim) if keepdims else position

    def prefix_scan(
        self, kind: str, axis: int | None, reverse: bool = False, exclusive: bool = False
    ) -> Value:
        """`kind` is cumsum, cumprod, cummax, cummin or log_cumsum_exp."""
        if axis is None:
            return self.flatten().prefix_scan(kind, 0, reverse, exclusive)
        return self._fold("prefix_scan", kind, axis=axis, reverse=reverse, exclusive=exclusive)

    @_other_names
    def cumsum(self, axis: int | None = None) -> Value:
        return self.prefix_scan("cumsum", axis)

    @_other_names
    def cumprod(self, axis: int | None = None) -> Value:
        return self.prefix_scan("cumprod", axis)

    @_other_names
    def sort(self, axis: int = -1, descending: bool = False) -> Value:
        return self.op("sort", axis=axis, descending=descending)

    @_other_names
    def argsort(self, axis: int = -1, descending: bool = False) -> Value:
        return self.op("argsort", axis=axis, descending=descending)

    def dropout(self, p: Operand, seed: Operand, offset: Operand = 0, stream: Operand = 0) -> Value:
        """Multiplies each element by 0 with probability p, and otherwise by 1 / (1 - p)."""
        if not isinstance(p, Value) and not (isinstance(p, int | float) and 0 <= p <= 1):
            raise InvalidError(f"dropout: p is {p}, but must be from 0 to 1")
        g, dtype = self.builder, _operators.inexact(self.dtype)
        wide = convert(g, self, "f32" if dtype in _dtypes.NARROW else dtype)
        chance = convert(g, p, PARTS_OF.get(wide.dtype, wide.dtype))
        kept = g.uniform(self.shape, seed, offset, stream) >= chance
        return convert(g, wide * g.where(kept, (1 - chance).recip(), 0), dtype)

    def top_k(self, k: Extent, axis: int = -1, largest: bool = True) -> tuple[Value, Value]:
        """The first k of a stable sort, and their positions."""
        options = {"k": k, "axis": axis, "largest": largest}
        return self.op("top_k", **options), self.op("arg_top_k", **options)

    def grouped_mat_mul(self, other: Value, offsets: Value) -> Value:
        """Group i ends at offsets[i].

        If `other` is [groups, k, n], each group of rows meets its own matrix. If it is [k, n], each
        group of the sum's terms gives one matrix of the result.
        """
        a, b = _operators.promoted(self.builder, self.builder._operands(self, other))
        return a.op("grouped_mat_mul", b, offsets)

    def scaled_mat_mul(self, other: Value, scales: Value, other_scales: Value) -> Value:
        """The f32 product of two fp8 matrices, to the precision of fp8 hardware.

        Each operand's scales are an f32 matrix, with one for each of its equal blocks.
        """
        return self.op("scaled_mat_mul", other, scales, other_scales)

    def reshape(self, shape: Sequence[Extent] | Extent, *more: Extent) -> Value:
        return self.op("reshape", shape=_spread_out(shape, more))

    def flatten(self) -> Value:
        return self.reshape([self.size])

    ravel = flatten

    def broadcast_to(self, shape: Sequence[Extent]) -> Value:
        return self.op("broadcast_to", shape=list(shape))

    def permute(self, perm: Sequence[int] | int, *more: int) -> Value:
        return self.op("permute", perm=_spread_out(perm, more))

    def transpose(self, *axes: Any) -> Value:
        """Swaps the last two axes, or takes axes where NumPy and PyTorch do not disagree."""
        from kiln.functions import tracing

        if not axes:
            if tracing.get(None) is self.builder and self.ndim != 2:
                raise InvalidError("transpose() is ambiguous unless the rank is 2: write T or mT")
            return self.mT
        order = _spread_out(axes[0], axes[1:])
        if len(axes) != 2:
            return self.permute(order)
        if self.ndim == 2 and _indexing.resolve_axis(order[0], 2) == 0:
            raise InvalidError("NumPy and PyTorch disagree on this transpose: write T or permute()")
        return self.swapaxes(*order)

    def swapaxes(self, a: int, b: int) -> Value:
        order = list(range(self.ndim))
        a, b = (_indexing.resolve_axis(axis, self.ndim) for axis in (a, b))
        order[a], order[b] = b, a
        return self.permute(order)

    @_other_names
    def unsqueeze(self, axis: int) -> Value:
        return self.op("unsqueeze", axis=axis)

    @_other_names
    def squeeze(self, axis: Axes = None) -> Value:
        listed = _list_of(axis)
        if listed is None:
            listed = [i for i, extent in enumerate(self.shape) if extent == 1]
        if len(listed) == 1:
            return self.op("squeeze", axis=listed[0])
        last_first = sorted((_indexing.resolve_axis(i, self.ndim) for i in listed), reverse=True)
        return functools.reduce(Value.squeeze, last_first, self)

    def slice(self, axis: int, start: Extent, length: Extent, step: int = 1) -> Value:
        return self.op("slice", axis=axis, start=start, length=length, step=step)

    def flip(self, axis: Axes = None) -> Value:
        axes = range(self.ndim) if axis is None else _list_of(axis) or ()
        return functools.reduce(lambda x, i: x.op("flip", axis=i), axes, self)

    def roll(self, axis: int, shift: int) -> Value:
        return self.op("roll", axis=axis, shift=shift)

    def triu(self, diagonal: int = 0) -> Value:
        return self.op("triu", diagonal=diagonal)

    def tril(self, diagonal: int = 0) -> Value:
        return self.op("tril", diagonal=diagonal)

    def index_select(self, index: Value, axis: int, oob: str = "error") -> Value:
        return self.op("index_select", index, axis=axis, oob=oob)

    def gather(self, index: Value, axis: int, oob: str = "error") -> Value:
        return self.op("gather", index, axis=axis, oob=oob)

    def index_add(self, index: Value, source: Value, axis: int, oob: str = "error") -> Value:
        if self.dtype == source.dtype == "bool":
            return self.cast("i64").index_add(index, source.cast("i64"), axis, oob).cast("bool")
        return self.op("index_add", index, source, axis=axis, oob=oob)

    def scatter(
        self, index: Value, source: Value, axis: int, kind: str = "assign", oob: str = "error"
    ) -> Value:
        if self.dtype == "bool" and kind == "add":
            kind = "max"
        written = self.op("scatter", index, source, axis=axis, kind=kind, oob=oob)
        return convert(self.builder, written, self.dtype)


def _list_of(axes: Axes) -> list[int] | None:
    if axes is None:
        return None
    return list(axes) if isinstance(axes, Iterable) else [axes]


def _spread_out(first: Any, more: Sequence[Any]) -> list[Any]:
    """For a list that may also be given entry by entry."""
    is_list = isinstance(first, Iterable) and not isinstance(first, str | dict)
    return list(first) if is_list and not more else [first, *more]
