"""Translations of views, and of ops that move elements to fixed places."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from kiln.builder import Value
from kiln.torch._images import ImageOrder
from kiln.torch._products import LEFT_TO_VENDOR, joins_products
from kiln.torch._sizes import Size, same, surely
from kiln.torch._table import TABLE, Call, Operand, Tensor, axis_of, require, translates

aten = torch.ops.aten


@translates(aten.view.default, aten.squeeze, aten.unsqueeze, aten.alias, view=True)
def _reshape(c: Call, x: Tensor, *_: Any) -> Value:
    is_evident = same(math.prod(x.shape), math.prod(c.shape))
    return x.op("reshape" if is_evident else "guarded_reshape", shape=c.shape)


@translates(aten.permute, view=True)
def _permute(c: Call, x: Tensor, dims: Sequence[int]) -> Value:
    return x.permute([dim % x.rank for dim in dims])


@translates(aten.t, aten.transpose.int, view=True)
def _transpose(c: Call, x: Tensor, dim0: int = 0, dim1: int = -1) -> Value:
    order = list(range(x.rank))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return x.permute(order)


@translates(aten.expand, view=True)
def _expand(c: Call, x: Tensor, *_: Any, **__: Any) -> Value:
    return x.broadcast_to(c.shape)


def _from_front(position: Size | None, extent: Size) -> Any:
    """Clamps the position to the axis, as a slice does."""
    if position is None:
        return 0
    if surely(position >= 0):
        return position if surely(position <= extent) else torch.sym_min(position, extent)
    require(surely(position < 0), "a position whose sign is not known")
    return (
        extent + position if surely(extent + position >= 0) else torch.sym_max(extent + position, 0)
    )


@translates(aten.slice.Tensor, view=True)
def _slice(
    c: Call, x: Tensor, dim: int = 0, start: Size | None = None, end: Any = None, step: int = 1
) -> Value:
    require(isinstance(step, int), "a step that varies")
    return x.slice(dim, _from_front(start, x.shape[dim]), c.shape[dim], step)


@translates(aten.select.int, view=True)
def _select(c: Call, x: Tensor, dim: int, index: Size) -> Value:
    return x.slice(dim, _from_front(index, x.shape[dim]), 1).squeeze(dim)


def _overwritten(
    base: Value, extent: Size, axis: int, start: Any, piece: Value, length: Size
) -> Value:
    end = start + length
    before = [] if same(start, 0) else [base.slice(axis, 0, start)]
    after = [] if same(end, extent) else [base.slice(axis, end, extent - end)]
    return base.builder.concat([*before, piece, *after], axis)


@translates(aten.slice_scatter)
def _slice_scatter(
    c: Call,
    base: Tensor,
    source: Tensor,
    dim: int = 0,
    start: Size | None = None,
    end: Any = None,
    step: int = 1,
) -> Value:
    require(isinstance(step, int), "a step that varies")
    axis, start = axis_of(base, dim), _from_front(start, base.shape[dim])
    if step == 1:
        return _overwritten(base, base.shape[axis], axis, start, c.cast(source), source.shape[axis])
    require(isinstance(start, int), "a step from a start that varies")
    # Each element of the source goes into a group of `step`. The last group may need padding.
    first, span, extent = start - start % step, source.shape[axis] * step, base.shape[axis]
    room = 0 if surely(first + span <= extent) else step
    padded = padded_along(base, base.rank, axis, 0, room, fill=0)
    before, after = base.shape[:axis], base.shape[axis + 1 :]
    groups = padded.slice(axis, first, span).reshape([*before, source.shape[axis], step, *after])
    woven = _overwritten(
        groups, step, axis + 1, start % step, c.cast(source).unsqueeze(axis + 1), 1
    )
    whole = _overwritten(
        padded, extent + room, axis, first, woven.reshape([*before, span, *after]), span
    )
    return whole.slice(axis, 0, extent)


@translates(aten.select_scatter)
def _select_scatter(c: Call, base: Tensor, source: Tensor, dim: int, index: Size) -> Value:
    piece = c.cast(source).unsqueeze(axis_of(base, dim))
    return _overwritten(base, base.shape[dim], dim, _from_front(index, base.shape[dim]), piece, 1)


@translates(aten.cat)
def _cat(c: Call, pieces: Sequence[Tensor], dim: int = 0) -> Value:
    require(not joins_products(c.node), LEFT_TO_VENDOR)
    whole = c.g.concat([c.cast(piece) for piece in pieces], dim)
    is_evident = same(sum(piece.shape[dim] for piece in pieces), c.shape[dim])
    return whole if is_evident else whole.slice(dim, 0, c.shape[dim])


@translates(aten.constant_pad_nd)
def _pad(c: Call, x: Tensor, pad: Sequence[Any], value: Operand = 0) -> Value:
    require(all(surely(n >= 0) or surely(n <= 0) for n in pad), "a pad whose sign is not known")
    require(isinstance(value, int | float), "a fill that varies")
    c.require_fit(value)
    pads: list[list[Any]] = [[0, 0] for _ in x.shape]
    kept: Value = x
    for from_end, sides in enumerate(itertools.batched(pad, 2), start=1):
        axis = x.rank - from_end
        pads[axis] = [n if surely(n >= 0) else 0 for n in sides]
        kept = kept.slice(axis, pads[axis][0] - sides[0], c.shape[axis] - sum(pads[axis]))
    fill = c.g.definitions[c.cast(value)][2]["value"]
    return kept.op("pad", pads=pads, value=fill)


def padded_along(x: Value, rank: int, axis: int, before: Size, after: Size, fill: float) -> Value:
    if same(before, 0) and same(after, 0):
        return x
    pads = [[before, after] if each == axis else [0, 0] for each in range(rank)]
    return x.op("pad", pads=pads, value=fill)


def _edge_pads(x: Tensor, padding: Sequence[Size]) -> tuple[ImageOrder, list[Any]]:
    """The pads are in the result's order in memory. On a GPU, ATen's result is row-major."""
    require(all(surely(n >= 0) for n in padding), "a pad that may crop")
    pairs, order = list(itertools.batched(padding, 2)), ImageOrder(x, is_plain=x.fake.is_cuda)
    return order, order.shape([*[(0, 0)] * (x.rank - len(pairs)), *reversed(pairs)])


def _pad_by_edges(mode: str, c: Call, x: Tensor, padding: Sequence[Size]) -> Value:
    order, pads = _edge_pads(x, padding)
    order.require_full_vectors()
    return order.restored(order.arranged(x).op("pad", pads=pads, mode=mode))


def _fold_edges(mode: str, c: Call, grad: Tensor, x: Tensor, padding: Sequence[Size]) -> Value:
    """The gradient: each margin adds to the elements that it was copied from."""
    order, pads = _edge_pads(x, padding)
    require(not order.has_channels_last, "channels last on the host, where ATen is faster")
    folded = c.widen(grad)
    for axis, (before, after) in enumerate(pads):
        extent = c.shape[axis]
        total = folded.slice(axis, before, extent)
        for start, length, is_first in ((0, before, True), (before + extent, after, False)):
            if same(length, 0):
                continue
            margin = folded.slice(axis, start, length)
            if mode == "reflect":
                margin, near, far = margin.flip(axis), 1, extent - 1 - length
            else:
                margin, near, far = margin.sum(axis, keepdims=True), 0, extent - 1
            ahead, behind = (near, far) if is_first else (far, near)
            total += padded_along(margin, x.rank, axis, ahead, behind, fill=0)
        folded = total
    return folded


for _name, _mode in (("reflection", "reflect"), ("replication", "replicate")):
    for _op in (f"{_name}_pad{rank}d" for rank in (1, 2, 3)):
        TABLE[getattr(aten, _op).default] = partial(_pad_by_edges, _mode)
        TABLE[getattr(aten, f"{_op}_backward").default] = partial(_fold_edges, _mode)


@translates(aten.flip)
def _flip(c: Call, x: Tensor, dims: Sequence[int]) -> Value:
    flipped: Value = x
    for dim in dims:
        flipped = flipped.flip(axis_of(x, dim))
    return flipped


@translates(aten.roll)
def _roll(c: Call, x: Tensor, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Value:
    shape = x.shape if dims else [math.prod(x.shape)]
    rolled = x.reshape(shape)
    for shift, dim in zip(shifts, dims or [0], strict=True):
        axis = axis_of(x, dim)
        if isinstance(shift, int):
            rolled = rolled.roll(axis, shift)
        else:
            tail, extent = shift % shape[axis], shape[axis]
            pieces = [rolled.slice(axis, extent - tail, tail), rolled.slice(axis, 0, extent - tail)]
            rolled = c.g.concat(pieces, axis)
    return rolled.reshape(c.shape)


@translates(aten.repeat)
def _repeat(c: Call, x: Tensor, repeats: Sequence[Any]) -> Value:
    tiled = x.reshape([1] * (len(repeats) - x.rank) + x.shape)
    sizes = [1] * (len(repeats) - x.rank) + x.shape
    for axis, count in enumerate(repeats):
        if not same(count, 1):
            tiled = tiled.unsqueeze(axis).broadcast_to([*sizes[:axis], count, *sizes[axis:]])
            sizes[axis] = c.shape[axis]
            tiled = tiled.reshape(sizes)
    return tiled


def _triangle(op: str, c: Call, x: Tensor, diagonal: Size = 0) -> Value:
    if isinstance(diagonal, int):
        return x.op(op, diagonal=diagonal)
    above = c.g.iota(x.shape[-1], "i64") - c.g.iota(x.shape[-2], "i64").unsqueeze(1)
    is_kept = above.op("ge" if op == "triu" else "le", c.cast(diagonal, torch.int64))
    return c.g.where(is_kept, x, c.cast(0))


TABLE[aten.triu] = partial(_triangle, "triu")
TABLE[aten.tril] = partial(_triangle, "tril")
