"""Translations of reductions, prefix scans, sorts and layer normalization."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import fx

from kiln.builder import Value
from kiln.torch._table import TABLE, Call, Operand, Tensor, axis_of, require, translates

aten = torch.ops.aten

type Dims = int | Sequence[int] | None


def _axes(x: Tensor, dim: Dims) -> list[int]:
    """No dims mean all of them, and a scalar accepts 0 and -1."""
    dims = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return [axis % x.rank for axis in dims] if x.rank else []


def _fold(
    kind: str, c: Call, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    if c.dtype == torch.bool:
        kind = {"add": "max", "mul": "min"}.get(kind, kind)
    return c.widen(x).op("reduce", kind=kind, axes=_axes(x, dim), keepdim=keepdim)


TABLE[aten.sum] = partial(_fold, "add")
TABLE[aten.prod] = partial(_fold, "mul")
TABLE[aten.amax] = TABLE[aten.max.default] = partial(_fold, "max")
TABLE[aten.amin] = TABLE[aten.min.default] = partial(_fold, "min")


@translates(aten.any)
def _any(c: Call, x: Tensor, dim: Dims = None, keepdim: bool = False) -> Value:
    return c.cast(x, torch.bool).max([] if dim == [] else _axes(x, dim), keepdim)


def _mean_of(value: Value, axes: list[int], keepdim: bool) -> Value:
    return value.sum(axes, keepdim) / value.op("reduced_count", axes=axes)


@translates(aten.mean)
def _mean(c: Call, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return _mean_of(c.widen(x), _axes(x, dim), keepdim)


def _moments(x: Tensor, wide: Value, axes: list[int]) -> tuple[Value, Value]:
    """The sum of squared distances from the mean, and the mean. Both keep the axes."""
    mean = _mean_of(wide, axes, keepdim=True)
    distances = wide - mean
    squares = distances.sqr().sum(axes, keepdims=True)
    if x.dtype != wide.dtype:
        return squares, mean
    # A sum's error may exceed a spread that is small beside the mean. The compiler already takes
    # this second sum for the first one's sake.
    error = _mean_of(distances, axes, keepdim=True)
    return squares, x.builder.where(error.abs() < math.inf, mean + error, mean)


def _spread(
    is_root: bool,
    c: Call,
    x: Tensor,
    dim: Dims = None,
    correction: Operand | None = None,
    keepdim: bool = False,
) -> tuple[Value, Value]:
    # As in ATen, whose host kernel has a root where the squares are beyond the range of f32.
    dtype = torch.float64 if is_root and x.fake.is_cpu and x.dtype != "f16" else c.dtype
    wide, axes = c.widen(x, dtype), _axes(x, dim)
    squares, mean = _moments(x, wide, axes)
    lost = c.widen(1 if correction is None else correction, dtype)
    variance = squares / (wide.op("reduced_count", axes=axes) - lost).maximum(0)
    return (variance.sqrt() if is_root else variance).reshape(c.shape), mean.reshape(c.shape)


TABLE[aten.var_mean.correction] = partial(_spread, False)
TABLE[aten.std_mean.correction] = partial(_spread, True)
translates(aten.var.correction)(lambda *args, **kwargs: _spread(False, *args, **kwargs)[0])
translates(aten.std.correction)(lambda *args, **kwargs: _spread(True, *args, **kwargs)[0])


@translates(aten.linalg_vector_norm)
def _norm(
    c: Call, x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    require(isinstance(ord, int | float) and ord in (1, 2, math.inf), "a norm of that order")
    wide, axes = c.widen(x), _axes(x, dim)
    if ord == 2:
        return wide.sqr().sum(axes, keepdim).sqrt()
    return wide.abs().reduce("add" if ord == 1 else "max", axes, keepdim)


def _position(op: str, c: Call, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Value:
    if dim is None or x.rank == 0:
        return x.reshape([math.prod(x.shape)]).op(op, axis=0).reshape(c.shape)
    return x.op(op, axis=dim, keepdim=keepdim)


def _extreme(kind: str, c: Call, x: Tensor, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return _fold(kind, c, x, dim, keepdim), _position(f"arg{kind}", c, x, dim, keepdim)


TABLE[aten.argmax] = partial(_position, "argmax")
TABLE[aten.argmin] = partial(_position, "argmin")
TABLE[aten.max.dim] = partial(_extreme, "max")
TABLE[aten.min.dim] = partial(_extreme, "min")


def _prefix_scan(kind: str, c: Call, x: Tensor, dim: int, dtype: Any = None) -> Value:
    require(c.dtype != torch.bool, "a running total of bools")
    wide, axis = c.widen(x), axis_of(x, dim)
    if _is_used_flipped(c.node, axis, x.rank):
        # That is how PyTorch spells a reversed scan. The flips cancel, which spares a pass.
        return wide.flip(axis).op("prefix_scan", kind=kind, axis=axis, reverse=True).flip(axis)
    return wide.op("prefix_scan", kind=kind, axis=axis)


def _is_used_flipped(node: fx.Node, axis: int, rank: int) -> bool:
    flips = 0
    while len(node.users) == 1 and (node := next(iter(node.users))).target is aten.flip.default:
        flips += any(dim % rank == axis for dim in node.args[1])
    return flips % 2 == 1


TABLE[aten.cumsum] = partial(_prefix_scan, "cumsum")
TABLE[aten.cumprod] = partial(_prefix_scan, "cumprod")


@translates(aten.sort.default, aten.sort.stable)
def _sort(
    c: Call, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> tuple[Value, Value]:
    order = x.argsort(axis_of(x, dim), descending)
    return x.gather(order, dim, oob="clamp"), order


# PyTorch can decompose layer normalization, but tracing that is much of a transformer's compile.
@translates(aten.native_layer_norm)
def _layer_norm(
    c: Call, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Value, Value, Value]:
    wide, axes = c.widen(x), list(range(x.rank - len(shape), x.rank))
    squares, mean = _moments(x, wide, axes)
    scale = (squares / wide.op("reduced_count", axes=axes) + c.widen(eps)).rsqrt()
    y = (wide - mean) * scale
    if weight is not None:
        y = y * weight.cast(y.dtype)
    return y if bias is None else y + bias.cast(y.dtype), mean, scale


@translates(aten.native_layer_norm_backward)
def _layer_norm_backward(
    c: Call,
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    *_: Any,
) -> tuple[Value, Value, Value]:
    rows, axes = list(range(x.rank - len(shape))), list(range(x.rank - len(shape), x.rank))
    dy = c.widen(grad, x.fake.dtype)
    normal = (x.cast(dy.dtype) - mean.cast(dy.dtype)) * scale.cast(dy.dtype)
    weighted = dy if weight is None else dy * weight.cast(dy.dtype)
    along = normal * _mean_of(weighted * normal, axes, keepdim=True)
    dx = (weighted - _mean_of(weighted, axes, keepdim=True) - along) * scale.cast(dy.dtype)
    return dx, (dy * normal).sum(rows), dy.sum(rows)
