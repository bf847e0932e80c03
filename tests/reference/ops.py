"""What each op gives, before any rounding. Graphs are taken to be valid."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from . import elementwise
from .philox import random_bits
from .tensors import INTEGERS, PART, STORAGE, Tensor, cast, compute_type, constant, held_as


class Fault(Exception):
    """An index or an offset was out of range."""


@dataclass(frozen=True)
class Launch:
    symbols: dict[str, int]
    scalars: list

    def extent(self, extent) -> int:
        if not isinstance(extent, dict):
            return self.symbols.get(extent, extent)
        ((key, parts),) = extent.items()
        return (sum if key == "add" else math.prod)(self.shape(parts))

    def shape(self, extents) -> tuple[int, ...]:
        return tuple(map(self.extent, extents))


@dataclass(frozen=True)
class Call:
    """A node as its op sees it. Indexing gives an attribute."""

    node: dict
    launch: Launch
    dtype: str  # Of the data operand.

    def __getitem__(self, key: str):
        return self.node[key]

    def get(self, key: str, default=None):
        return self.node.get(key, default)


OPS: dict[str, Callable] = {}


def evaluate(node: dict, operands: list[Tensor], launch: Launch) -> Tensor:
    name = node["op"]
    source = operands[-1 if name == "where" else 0].dtype if operands else "f32"
    data = OPS[name](Call(node, launch, source), *(x.data for x in operands))
    dtype = _result_dtype(node, source)
    return Tensor(dtype, np.asarray(data).astype(held_as(dtype), copy=False))


def _result_dtype(node: dict, source: str) -> str:
    name = node["op"]
    if name in elementwise.COMPARISONS:
        return "u8"
    if name in ("argmax", "argmin", "argsort", "arg_top_k"):
        return "i64"
    if name == "random_bits":
        return "u32"
    if name == "scaled_mat_mul":
        return "f32"
    if name in ("abs", "real", "imag"):
        return PART.get(source, source)
    if name == "complex":
        return "c64" if source == "f32" else "c128"
    return node.get("dtype", source)


def _op(*names: str):
    def register(function):
        OPS.update(dict.fromkeys(names, function))
        return function

    return register


@_op(*elementwise.UNARY, *elementwise.BINARY)
def _elementwise(c, *operands):
    return (elementwise.UNARY if len(operands) == 1 else elementwise.BINARY)[c["op"]](*operands)


@_op("clamp")
def _clamp(c, x):
    for key, limit in (("min", elementwise.maximum), ("max", elementwise.minimum)):
        if key in c.node:
            x = limit(x, constant(c[key], c.dtype))
    return x


OPS |= {
    "add_scalar": lambda c, x: x + constant(c["value"], compute_type(c.dtype)),
    "mul_scalar": lambda c, x: x * constant(c["value"], compute_type(c.dtype)),
    "pow_i": lambda c, x: elementwise.pow_i(x, c["exponent"]),
    "cast": lambda c, x: cast(x, c["dtype"]),
    "nextafter": lambda c, a, b: np.nextafter(*(x.astype(STORAGE[c.dtype]) for x in (a, b))),
    "where": lambda c, mask, a, b: np.where(mask != 0, a, b),
    "masked_fill": lambda c, x, mask: np.where(mask != 0, constant(c["value"], c.dtype), x),
}

# Folds and prefix scans

_COMBINES = {
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "log_add_exp": np.logaddexp,
}
_KIND_OF = {
    **dict.fromkeys(("sum_all", "sum_dim", "reduce_sum_to", "mean_all", "mean_dim"), "add"),
    **dict.fromkeys(("cum_sum", "cumsum", "index_add", "scatter_add"), "add"),
    **dict.fromkeys(("max_all", "max_dim", "reduce_max_to", "cummax"), "max"),
    **dict.fromkeys(("min_all", "cummin"), "min"),
    "cumprod": "mul",
    "log_cumsum_exp": "log_add_exp",
}


def fold_kind(node: dict) -> str | None:
    """How a fold, prefix scan or scatter combines its terms."""
    name = node.get("kind", node["op"])
    return _KIND_OF.get(name, node.get("kind"))


def _identity(kind: str, dtype: str):
    low, high = -math.inf, math.inf
    if dtype in INTEGERS:
        low, high = np.iinfo(INTEGERS[dtype]).min, np.iinfo(INTEGERS[dtype]).max
    all_ones = -1 if low < 0 else high
    return {"mul": 1, "min": high, "max": low, "log_add_exp": low, "and": all_ones}.get(kind, 0)


def _axes(c, x) -> tuple[int, ...]:
    return (c["axis"],) if "axis" in c.node else tuple(c.get("axes", range(x.ndim)))


def _wide(kind: str, x):
    """NumPy often adds one term at a time, which in f64 errs by more than kiln may."""
    is_inexact = x.dtype.kind == "c" or (kind == "add" and x.dtype == np.float64)
    return np.result_type(x.dtype, np.longdouble) if is_inexact else x.dtype


def _fold(c, x, axes, keepdim):
    kind = fold_kind(c.node)
    initial = _identity(kind, c.dtype)
    total = _COMBINES[kind].reduce(x, axes, _wide(kind, x), keepdims=keepdim, initial=initial)
    return total.astype(x.dtype) if x.dtype.kind in "fc" else total


@_op("sum_all", "max_all", "min_all", "sum_dim", "max_dim", "reduce")
def _reduce(c, x):
    return _fold(c, x, _axes(c, x), c.get("keepdim", False))


@_op("mean_all", "mean_dim")
def _mean(c, x):
    return _reduce(c, x) / np.float64(math.prod(x.shape[axis] for axis in _axes(c, x)))


@_op("reduce_sum_to", "reduce_max_to")
def _reduce_to(c, x):
    shape = c.launch.shape(c["shape"])
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = tuple(axis for axis, extent in enumerate(padded) if extent == 1)
    return _fold(c, x, axes, True).reshape(shape)


@_op("argmax", "argmin")
def _arg_extreme(c, x):
    return getattr(np, c["op"])(x, c["axis"], keepdims=c.get("keepdim", False))


@_op("prefix_scan", "cum_sum")
def _prefix_scan(c, x):
    kind, step = fold_kind(c.node), -1 if c.get("reverse") else 1
    rows = np.moveaxis(x, c["axis"], 0)[::step]
    if c.get("exclusive"):
        first = np.full((1, *rows.shape[1:]), _identity(kind, c.dtype), x.dtype)
        rows = np.concatenate([first, rows])[:-1]
    prefixes = _COMBINES[kind].accumulate(rows, 0, _wide(kind, x)).astype(x.dtype)
    return np.moveaxis(prefixes[::step], 0, c["axis"])


def _sorting_order(x, axis, descending):
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)


@_op("argsort")
def _argsort(c, x):
    return _sorting_order(x, c["axis"], c.get("descending"))


@_op("arg_top_k")
def _arg_top_k(c, x):
    order = _sorting_order(x, c["axis"], c.get("largest", True))
    return np.take(order, np.arange(c.launch.extent(c["k"])), c["axis"])


@_op("log_softmax_last_dim")
def _log_softmax(c, x):
    shifted = x - x.max(-1, keepdims=True, initial=-math.inf)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@_op("fused")
def _fused(c, x, g=None):
    if g is not None:
        return x * (g - (g * x).sum(-1, keepdims=True))
    weights = np.exp(x - x.max(-1, keepdims=True, initial=-math.inf))
    return weights / weights.sum(-1, keepdims=True)


OPS |= {
    "sort": lambda c, x: np.take_along_axis(x, _argsort(c, x), c["axis"]),
    "top_k": lambda c, x: np.take_along_axis(x, _arg_top_k(c, x), c["axis"]),
    "mat_mul": lambda c, a, b: a @ b,
}


def scaled(x: np.ndarray, scales: np.ndarray) -> np.ndarray:
    for axis, (extent, count) in enumerate(zip(x.shape, scales.shape, strict=True)):
        scales = scales.repeat(extent // max(count, 1), axis)
    return x * scales


@_op("scaled_mat_mul")
def _scaled_mat_mul(c, a, b, a_scales, b_scales):
    return scaled(a, a_scales) @ scaled(b, b_scales)


@_op("grouped_mat_mul")
def _grouped_mat_mul(c, a, b, offsets):
    edges = np.concatenate([[0], offsets.astype(np.int64)])
    if (np.diff(edges) < 0).any() or edges[-1] > a.shape[3 - b.ndim]:
        raise Fault(c["name"])
    groups = list(map(slice, edges[:-1], edges[1:]))
    if b.ndim == 2:
        return np.stack([a[:, terms] @ b[terms] for terms in groups])
    result = np.zeros((len(a), b.shape[-1]), a.dtype)
    for rows, matrix in zip(groups, b, strict=True):
        result[rows] = a[rows] @ matrix
    return result


# Layout


@_op("slice")
def _slice(c, x):
    start = c.launch.extent(c["start"])
    start += x.shape[c["axis"]] if start < 0 else 0
    positions = start + c.get("step", 1) * np.arange(c.launch.extent(c["length"]))
    return np.take(x, positions, c["axis"])


@_op("pad")
def _pad(c, x):
    pads = [c.launch.shape(pair) for pair in c["pads"]]
    mode = c.get("mode", "constant")
    if mode != "constant" and pads:
        return np.pad(x, pads, "edge" if mode == "replicate" else mode)
    sizes = list(zip(x.shape, pads, strict=True))
    result = np.full([n + sum(pad) for n, pad in sizes], constant(c.get("value", 0), c.dtype))
    result[tuple(slice(before, before + n) for n, (before, _) in sizes)] = x
    return result


@_op("triu", "tril")
def _triangle(c, x):
    rows, cols = x.shape[-2:]
    offset = np.arange(cols) - np.arange(rows)[:, None]
    diagonal = c.get("diagonal", 0)
    return np.where(offset >= diagonal if c["op"] == "triu" else offset <= diagonal, x, 0)


@_op("unfold")
def _unfold(c, x):
    axis = c["axis"] % x.ndim
    taps = np.array([tap * c.get("dilation", 1) for tap in range(c["length"])])
    starts = np.array(range(0, x.shape[axis] - taps[-1], c.get("step", 1)))
    return np.moveaxis(np.take(x, starts[:, None] + taps, axis), axis + 1, -1)


OPS |= {
    "transpose": lambda c, x: np.swapaxes(x, -1, -2),
    "permute": lambda c, x: np.transpose(x, c["perm"]),
    "reshape": lambda c, x: x.reshape(c.launch.shape(c["shape"])),
    "broadcast_to": lambda c, x: np.broadcast_to(x, c.launch.shape(c["shape"])),
    "stop_gradient": lambda c, x: x,
    "unsqueeze": lambda c, x: np.expand_dims(x, c["axis"]),
    "squeeze": lambda c, x: np.squeeze(x, c["axis"]),
    "concat": lambda c, *parts: np.concatenate(parts, c["axis"]),
    "flip": lambda c, x: np.flip(x, c["axis"]),
    "roll": lambda c, x: np.roll(x, c["shift"] % max(1, x.shape[c["axis"]]), c["axis"]),
}

# Indexing


def _with_spare_slot(c, x, index):
    """Gives x one more slice of zeros, and sends the indices that are out of range there."""
    extent, oob = x.shape[c["axis"]], c.get("oob", "error")
    index = index.astype(np.int64)
    if oob == "clamp" and extent > 0:
        index = np.clip(index, 0, extent - 1)
    outside = (index < 0) | (index >= extent)
    if oob in ("error", "clamp") and outside.any():
        raise Fault(c["name"])
    spare = np.zeros_like(x, shape=_resized(x.shape, c["axis"], 1))
    return np.concatenate([x, spare], c["axis"]), np.where(outside, extent, index)


def _resized(shape, axis, extent):
    shape = list(shape)
    shape[axis] = extent
    return shape


@_op("index_add", "scatter_add", "scatter")
def _scatter(c, base, index, src):
    axis, kind = c["axis"], fold_kind(c.node)
    if c["op"] == "index_add":
        index = np.broadcast_to(
            index.reshape(_resized([1] * src.ndim, axis, len(index))), src.shape
        )
    result, index = _with_spare_slot(c, base, index)
    targets = np.indices(index.shape)
    targets[axis] = index
    targets = tuple(target.ravel() for target in targets)
    updates = np.broadcast_to(src, index.shape).ravel()
    if kind == "assign":
        last_writer = np.full(result.shape, -1)
        np.maximum.at(last_writer, targets, np.arange(updates.size))
        result[last_writer >= 0] = updates[last_writer[last_writer >= 0]]
    else:
        _COMBINES[kind].at(result, targets, updates)
    return np.delete(result, -1, axis)


OPS |= {
    "index_select": lambda c, x, index: np.take(*_with_spare_slot(c, x, index), c["axis"]),
    "gather": lambda c, x, index: np.take_along_axis(*_with_spare_slot(c, x, index), c["axis"]),
}

# Sources


@_op("reduced_count")
def _reduced_count(c, x):
    count = math.prod(x.shape[axis] for axis in _axes(c, x))
    return cast(np.array(count), c.get("dtype", c.dtype))


OPS |= {
    "const": lambda c: np.full(
        c.launch.shape(c.get("shape", [])), constant(c["value"], c["dtype"])
    ),
    "runtime_scalar": lambda c: constant(c.launch.scalars[c["slot"]], c["dtype"]),
    "random_bits": lambda c, *state: random_bits(c.launch.shape(c["shape"]), *state),
    "iota": lambda c: cast(np.arange(c.launch.extent(c["length"])), c.get("dtype", "f32")),
}
