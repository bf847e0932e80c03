"""Carries through a graph the range of results that the specification allows.

Each element has an interval. Where both ends have the same bits, the compiler must give those bits.
A node whose results cannot be pinned down, such as a comparison of two intervals that overlap,
raises Undetermined: such graphs are never judged.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from . import elementwise, ops
from .tensors import COMPLEXES, FLOATS, INTEGERS, PART, Tensor, cast, compute_type, make_complex


class Undetermined(Exception):
    pass


@dataclass(frozen=True)
class Bounds:
    dtype: str
    low: np.ndarray  # Of a complex number, part by part.
    high: np.ndarray

    @staticmethod
    def exactly(tensor: Tensor) -> "Bounds":
        return Bounds(tensor.dtype, tensor.data, tensor.data)

    @staticmethod
    def move(function: Callable, *sources: "Bounds") -> "Bounds":
        low, high = function(*(x.low for x in sources)), function(*(x.high for x in sources))
        return Bounds(sources[0].dtype, np.asarray(low), np.asarray(high))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def data(self) -> np.ndarray:
        """The middle."""
        if self.dtype not in FLOATS:
            return self.low
        return np.where(self.low == self.high, self.low, self.low + self.width / 2)

    @property
    def width(self) -> np.ndarray:
        return np.where(self.low == self.high, 0, np.nan_to_num(np.abs(self.high - self.low)))

    def parts(self) -> list["Bounds"]:
        if self.dtype not in COMPLEXES:
            return [self]
        return [Bounds(PART[self.dtype], f(self.low), f(self.high)) for f in (np.real, np.imag)]

    def inexact(self) -> np.ndarray:
        """Marks the elements that could have more than one value, or either sign of zero."""
        if self.dtype in INTEGERS:
            return np.zeros(self.shape, bool)
        marks = [
            (x.low < x.high) | ((x.low == 0) & (np.signbit(x.low) != np.signbit(x.high)))
            for x in self.parts()
        ]
        return np.asarray(marks[0] | marks[-1])

    def rejects(self, got: np.ndarray) -> np.ndarray:
        """Marks the elements of an output that no correct kernel could have written."""
        if self.dtype in INTEGERS:
            return got != self.low
        wrong = np.zeros(self.shape, bool)
        for x, part in zip(self.parts(), (got.real, got.imag), strict=False):
            inside = (cast(x.low, x.dtype) <= part) & (part <= cast(x.high, x.dtype))
            inside &= x.inexact() | (np.signbit(part) == np.signbit(x.low))
            wrong |= ~np.where(np.isnan(x.low), np.isnan(part), inside)
        return wrong


_MOVES = {
    *("transpose", "permute", "reshape", "broadcast_to", "unsqueeze", "squeeze", "slice"),
    *("concat", "flip", "roll", "pad", "triu", "tril", "unfold", "index_select", "gather"),
    *("where", "masked_fill", "real", "imag", "complex", "reduced_count", "stop_gradient"),
}
# Their extremes over a box are at its corners, or where an operand is zero.
_CORNERED = {
    *("neg", "abs", "sqr", "sqrt", "rsqrt", "recip", "exp", "log", "expm1", "log1p", "tanh"),
    *("erf", "atan", "sigmoid", "relu", "step", "sign", "floor", "ceil", "trunc", "round"),
    *("add_scalar", "mul_scalar", "pow_i", "clamp", "cast", "add", "sub", "mul", "div"),
    *("maximum", "minimum", "fmax", "fmin", *elementwise.COMPARISONS),
}
_STEEPEST_SLOPE = {"sin": 1, "cos": 1, "hypot": 1, "silu": 1.2, "gelu": 1.2, "gelu_tanh": 1.2}
_WITHIN_8_EPS = {
    *("rsqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf", "atan", "atan2"),
    *("hypot", "sigmoid", "pow"),
}
_FUSABLE = {"mul", "mul_scalar", "sqr"}


def apply_bounded(node: dict, operands: list[Bounds], launch: ops.Launch, in_scan: bool) -> Bounds:
    return _Step(node, operands, launch, in_scan).result()


def _require(condition) -> None:
    if not np.all(condition):
        raise Undetermined


def _either_zero(low, high, where=True):
    return np.where((low == 0) & where, -0.0, low), np.where((high == 0) & where, 0.0, high)


def _finite(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), x, 0)


class _Step:
    """One node. Its private methods give unrounded ends."""

    def __init__(self, node, operands, launch, in_scan) -> None:
        self.node, self.operands, self.launch, self.in_scan = node, operands, launch, in_scan
        self.op, self.kind = node["op"], ops.fold_kind(node)
        self.dtype = operands[-1 if self.op == "scaled_mat_mul" else 0].dtype if operands else "i64"
        self.compute = compute_type(PART.get(self.dtype, self.dtype))
        if self.compute in FLOATS:
            self.limits = np.finfo(FLOATS[self.compute])
            # In f64 the reference is no more exact than the kernel, so it gets a share too.
            self.eps = float(self.limits.eps) * (1.5 if self.compute == "f64" else 1)

    def result(self) -> Bounds:
        if self.op in _MOVES or self.kind == "assign":
            low, high = self._at("low"), self._at("high")
            return Bounds(low.dtype, low.data, high.data)
        if self.dtype in INTEGERS:
            return Bounds.exactly(self._at("low"))
        if self.dtype in COMPLEXES or self.node.get("dtype") in COMPLEXES:
            return self._complex()
        if self.op in ("argmax", "argmin", "argsort", "arg_top_k"):
            _require(self.operands[0].width == 0)
            return Bounds.exactly(self._at("low"))
        if self.op in _CORNERED:
            return self._cornered()
        if self.kind == "softmax_last_dim_backward":
            return self._softmax_backward()
        return self._rounded(*self._ends())

    def _ends(self):
        if self.kind == "add":
            return self._sum()
        if self.kind == "mul":
            return self._product()
        if self.kind in ("min", "max") or self.op in ("sort", "top_k"):
            unsure = self.kind is not None or self.operands[0].inexact().any()
            return _either_zero(self._at("low").data, self._at("high").data, unsure)
        if self.op == "scaled_mat_mul":
            return self._scaled_mat_mul()
        if self.op in ("mat_mul", "grouped_mat_mul"):
            return self._mat_mul()
        if self.kind in ("log_add_exp", "softmax_last_dim") or self.op == "log_softmax_last_dim":
            return self._exponential_fold()
        y = self._at("data").data
        if self.op in _STEEPEST_SLOPE:
            reach = _STEEPEST_SLOPE[self.op] * _finite(sum(x.width for x in self.operands)) / 2
            return self._with_own_error(y - reach, y + reach)
        self._require_exact()
        if self.op == "copysign":
            _require(~np.isnan(self.operands[1].low))  # The sign of a computed NaN is open.
        return self._with_own_error(y, y)

    def _on(self, arrays, **changes) -> Tensor:
        tensors = [
            Tensor(x.dtype, np.asarray(a)) for x, a in zip(self.operands, arrays, strict=True)
        ]
        return ops.evaluate(self.node | changes, tensors, self.launch)

    def _at(self, end: str) -> Tensor:
        return self._on([getattr(x, end) for x in self.operands])

    def _over_terms(self, term: Callable, **changes) -> np.ndarray:
        """The op with each float operand x replaced by term(x)."""
        arrays = [term(x) if x.dtype in FLOATS else x.low for x in self.operands]
        return self._on(arrays, **changes).data

    def _require_exact(self) -> None:
        for operand in self.operands:
            _require(~operand.inexact())

    def _rounded(self, low, high, dtype=None) -> Bounds:
        """A narrow result may be rounded or keep its f32 value."""
        dtype = dtype or self.dtype
        wide_low, wide_high = cast(low, compute_type(dtype)), cast(high, compute_type(dtype))
        low, high = cast(wide_low, dtype), cast(wide_high, dtype)
        low, high = (
            np.where(wide_low < low, wide_low, low),
            np.where(wide_high > high, wide_high, high),
        )
        single = (low == high) | (np.isnan(low) & np.isnan(high))
        _require(single | (np.isfinite(low) & np.isfinite(high)))
        return Bounds(dtype, *_either_zero(low, high, ~single))

    def _widened(self, low, high, error):
        error = np.where(np.isfinite(low) & np.isfinite(high), error, 0)
        return np.where(error > 0, low - error, low), np.where(error > 0, high + error, high)

    def _with_own_error(self, low, high):
        size = np.maximum(np.abs(low), np.abs(high))
        if self.op in _WITHIN_8_EPS:
            error = 8 * size
        elif self.op in ("silu", "gelu", "gelu_tanh"):
            error = 8 * (np.abs(self.operands[0].data) + self.operands[0].width)
        elif self.op == "lgamma":
            error = 32 * np.maximum(size, 1)  # Python's lgamma errs by as much again.
        elif self.op == "pow_i":
            error = (8 + abs(self.node["exponent"])) * size
        else:
            return low, high
        return self._widened(low, high, error * self.eps + float(self.limits.tiny))

    def _cornered(self) -> Bounds:
        inexact = [x.inexact() for x in self.operands]
        points = [
            [x.low, x.high] if marks.any() else [x.low]
            for x, marks in zip(self.operands, inexact, strict=True)
        ]
        last = self.operands[-1]
        if self.op in ("div", "recip", "rsqrt") or self.node.get("exponent", 0) < 0:
            _require(~(inexact[-1] & (last.low <= 0) & (last.high >= 0)))
        elif self.op in ("abs", "sqr", "pow_i") and len(points[0]) > 1:
            points[0].append(np.where((last.low < 0) & (last.high > 0), 0, last.low))
        elif self.op in ("equal", "ne"):
            _Step(self.node | {"op": "lt"}, self.operands, self.launch, False).result()
        corners = [self._on(corner) for corner in itertools.product(*points)]
        dtype, values = corners[0].dtype, np.stack([corner.data for corner in corners])
        if dtype in INTEGERS:
            _require(values == values[0])
            return Bounds.exactly(corners[0])
        _require(np.isnan(values) == np.isnan(values[0]))
        low, high = _either_zero(values.min(0), values.max(0), inexact[0] | inexact[-1])
        if self.op in _FUSABLE:
            low, high = self._unrounded(low, high)
        elif self.in_scan and self.op in ("add", "sub", "add_scalar"):
            # An affine recurrence may be regrouped, and its zeros have either sign.
            size = sum(np.abs(x.data) for x in self.operands) + np.abs(low)
            low, high = _either_zero(*self._widened(low, high, 4 * self.eps * size))
        return self._rounded(*self._with_own_error(low, high), dtype)

    def _unrounded(self, low, high):
        """A product may reach an FMA without being rounded."""
        if self.compute == "f32":
            exact = (cast(low, "f32") == low) & (cast(high, "f32") == high)
        else:
            factors = [end for x in self.operands for end in (x.low, x.high)]
            exact = np.True_
            for factor in (*factors, np.array(float(self.node.get("value", 1)))):
                exact = exact & (cast(factor, "f32") == factor)
        error = self.eps * np.maximum(np.abs(low), np.abs(high)) + self.limits.smallest_subnormal
        return self._widened(low, high, np.where(exact, 0, error))

    def _summing_error(self, count, magnitude, factors: list[Bounds], degree: int = 1):
        """None at all if every partial sum is a small multiple of one power of two."""
        largest = _finite(magnitude).max(initial=0)
        _require(largest < float(self.limits.max) / 2)
        unit = 2.0 ** math.ceil((math.frexp(largest)[1] - self.limits.nmant - 1) / degree)
        exact = unit**degree >= self.limits.tiny and not any(
            x.width.any() or np.fmod(_finite(x.low), unit).any() for x in factors
        )
        if exact:
            return 0
        return (8 + 2 * np.sqrt(count)) * self.eps * magnitude + float(self.limits.tiny)

    def _sum(self):
        as_sum = {"op": self.op.replace("mean", "sum")}
        count = self._over_terms(lambda x: np.ones(x.shape), **as_sum)
        magnitude = self._over_terms(lambda x: np.maximum(abs(x.low), abs(x.high)), **as_sum)
        terms = [x for x in self.operands if x.dtype in FLOATS]
        error = self._summing_error(count, magnitude, terms)
        low, high = self._at("low").data, self._at("high").data
        if self.op.startswith("mean"):
            error = np.maximum(error / np.maximum(count, 1), 4 * self.eps * np.abs(low))
        return _either_zero(*self._widened(low, high, error))

    def _mat_mul(self):
        a, b, *offsets = self.operands

        def times(x, y):
            return self._on([x, y, *(each.low for each in offsets)]).data

        size_a, size_b = np.abs(a.data) + a.width / 2, np.abs(b.data) + b.width / 2
        y, reach = times(a.data, b.data), 0
        if a.width.any() or b.width.any():
            _require(np.isfinite(y))
            reach = (times(size_a, b.width) + times(a.width, size_b)) / 2
        count = times(np.ones(a.shape), np.ones(b.shape)) if offsets else a.shape[-1]
        error = self._summing_error(count, times(size_a, size_b), [a, b], degree=2)
        return _either_zero(*self._widened(y, y, reach + error))

    def _scaled_mat_mul(self):
        self._require_exact()
        y, size = self._at("data").data, self._over_terms(lambda x: np.abs(x.data))
        _require(size < float(self.limits.max) / 2)
        for scales in self.operands[2:]:  # No order of the factors may overflow or underflow.
            _require((np.abs(scales.data) > 2.0**-40) & (np.abs(scales.data) < 2.0**40))
        error = (2.0**-6 + (8 + 2 * self.operands[0].shape[1] ** 0.5) * self.eps) * size
        return _either_zero(*self._widened(y, y, error))

    def _require_products_in_range(self, sizes) -> None:
        """No order of the factors may overflow or underflow."""
        _require(self._on([np.maximum(sizes, 1)]).data.real < 2.0**100)
        _require(self._on([np.minimum(sizes, 1)]).data.real > 2.0**-100)

    def _product(self):
        (x,) = self.operands
        _require(np.isfinite(x.low))
        self._require_products_in_range(np.where(x.data == 0, 1, np.abs(x.data)))
        y, size = self._at("data").data, self._on([np.abs(x.data) + x.width / 2]).data
        as_sum = {"kind": "add" if self.op == "reduce" else "cumsum"}
        count = self._over_terms(lambda x: np.ones(x.shape), **as_sum)
        error = size - np.abs(y) + (8 + count) * self.eps * size
        return _either_zero(*self._widened(y, y, error), x.inexact().any())

    def _exponential_fold(self):
        (x,) = self.operands
        axis = self.node.get("axis", -1)
        y = self._at("data").data
        largest = np.abs(_finite(x.data)).max(axis, keepdims=True, initial=0)
        error = (8 + 2 * math.sqrt(x.shape[axis])) * self.eps * (1 + largest)
        error = error + x.width.max(axis, keepdims=True, initial=0)
        if self.kind == "softmax_last_dim":
            error = np.expm1(error) * y + float(self.limits.tiny)
        return self._widened(y, y, error)

    def _softmax_backward(self) -> Bounds:
        def step(op, *operands, **attributes):
            return apply_bounded({"op": op, **attributes}, list(operands), self.launch, True)

        y, g = (Bounds(self.compute, x.low, x.high) for x in self.operands)
        total = step("sum_dim", step("mul", g, y), axis=-1, keepdim=True)
        result = step("mul", y, step("sub", g, total))
        return self._rounded(result.low, result.high)

    def _complex_mat_mul(self) -> Bounds:
        """Each part is a real product of twice the depth."""
        for x in self.operands:
            _require(np.isfinite(x.low))
        (a_re, a_im), (b_re, b_im) = (x.parts() for x in self.operands)
        minus_a_im = Bounds(a_im.dtype, -a_im.high, -a_im.low)

        def product(left, right):
            a = Bounds.move(lambda *x: np.concatenate(x, -1), *left)
            b = Bounds.move(lambda *x: np.concatenate(x, -2), *right)
            return apply_bounded(self.node, [a, b], self.launch, self.in_scan)

        re, im = product((a_re, minus_a_im), (b_re, b_im)), product((a_re, a_im), (b_im, b_re))
        return Bounds(self.dtype, make_complex(re.low, im.low), make_complex(re.high, im.high))

    def _complex_product_error(self, y):
        sizes = np.abs(self.operands[0].low)
        self._require_products_in_range(np.where(sizes == 0, 1, sizes))
        as_sum = {"kind": "add" if self.op == "reduce" else "cumsum"}
        count = self._on([np.ones(sizes.shape)], **as_sum).data.real
        return (8 + 2 * count) * self.eps * np.abs(y)

    def _complex(self) -> Bounds:
        if self.op == "mat_mul":
            return self._complex_mat_mul()
        if self.op in ("add", "sub", "neg", "cast") or self.kind == "add":
            dtype = self.node.get("dtype", self.dtype)
            node = self.node | ({"dtype": PART[dtype]} if self.op == "cast" else {})
            parts = [
                apply_bounded(
                    node, [x.parts()[i] for x in self.operands], self.launch, self.in_scan
                )
                for i in (0, -1)[: len(self.operands[0].parts())]
            ]
            ends = [[getattr(x, end) for x in parts] + [0.0] for end in ("low", "high")]
            return Bounds(dtype, *(make_complex(*end[:2]) for end in ends))
        self._require_exact()
        y = self._at("low")
        if y.dtype in INTEGERS:
            return Bounds.exactly(y)
        for x in (y, *self.operands):
            _require(np.isfinite(x.data))
        error = (8 if self.op == "abs" else 16) * self.eps * (np.abs(y.data) + (self.op == "log"))
        if self.kind == "mul":
            error = self._complex_product_error(y.data)
        if self.op == "pow":
            error = error * (1 + np.abs(self.operands[1].data * np.log(self.operands[0].data)))
            _require(np.isfinite(error))
        error = error + float(self.limits.tiny)
        re, im = (
            self._rounded(part - error, part + error, self.compute)
            for part in (y.data.real, y.data.imag)
        )
        if self.op == "abs":
            return re
        return Bounds(y.dtype, make_complex(re.low, im.low), make_complex(re.high, im.high))
