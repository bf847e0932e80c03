"""Translations of reads and writes at indices that are data."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from kiln.builder import Value
from kiln.torch._sizes import inverse, same
from kiln.torch._table import Call, Operand, Tensor, axis_of, require, translates

aten = torch.ops.aten


def _require_free_order(c: Call) -> None:
    is_fixed = c.device.type == "cuda" and torch.are_deterministic_algorithms_enabled()
    require(not is_fixed, "a scattered sum while algorithms must be deterministic")
    require(c.dtype != torch.bool, "a sum of bools")


def _cropped(x: Tensor, shape: Sequence[Any], skipped: int | None = None) -> Value:
    require(x.rank == len(shape), "an index of another rank")
    cropped: Value = x
    for axis, size in enumerate(shape):
        if axis != skipped and not same(size, x.shape[axis]):
            cropped = cropped.slice(axis, 0, size)
    return cropped


@translates(aten.embedding)
def _embedding(c: Call, weight: Tensor, indices: Tensor, *_: Any) -> Value:
    return weight.index_select(indices, 0)


@translates(aten.embedding_dense_backward)
def _embedding_backward(
    c: Call, grad: Tensor, indices: Tensor, _: Any, padding: int, by_frequency: bool
) -> Value:
    _require_free_order(c)
    require(not by_frequency, "gradients that are scaled by frequency")
    count = math.prod(indices.shape)
    rows = indices.reshape([count])
    rows = rows.masked_fill(rows.equal(c.cast(padding, indices.fake.dtype)), -1)
    zeros = c.cast(0).broadcast_to(c.shape)
    return zeros.index_add(rows, grad.reshape([count, c.shape[1]]), 0, oob="skip")


@translates(aten.index_select)
def _index_select(c: Call, x: Tensor, dim: int, index: Tensor) -> Value:
    return x.index_select(index, axis_of(x, dim)).reshape(c.shape)


@translates(aten.gather)
def _gather(c: Call, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Value:
    axis = axis_of(x, dim)
    return _cropped(x, index.shape, axis).gather(index, axis)


@translates(aten.index_add)
def _index_add(
    c: Call, base: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Operand = 1
) -> Value:
    _require_free_order(c)
    require(source.rank == base.rank, "a source of another rank")
    flat = index.reshape([math.prod(index.shape)])
    return base.index_add(flat, source * c.cast(alpha), axis_of(base, dim))


@translates(aten.scatter.src, aten.scatter.value)
def _scatter(
    c: Call, base: Tensor, dim: int, index: Tensor, source: Operand, kind: str = "assign"
) -> Value:
    axis = axis_of(base, dim)
    require(_cropped(base, index.shape, axis) is base, "an index that covers part of the tensor")
    c.require_fit(source)
    values = _cropped(source, index.shape) if isinstance(source, Tensor) else c.cast(source)
    return base.scatter(index, values, axis, kind)


@translates(aten.scatter_add)
def _scatter_add(c: Call, base: Tensor, dim: int, index: Tensor, source: Tensor) -> Value:
    _require_free_order(c)
    return _scatter(c, base, dim, index, source, "add")


class _Selection(NamedTuple):
    """Advanced indexing, as one index into one axis of `table`."""

    table: Value
    shape: list[Any]
    axis: int
    positions: Value
    order: list[int]  # How the tensor's axes were permuted before the indexed ones were merged.


def _selection(c: Call, x: Tensor, indices: Sequence[Tensor | None]) -> _Selection:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(all(index.dtype != "u8" for index in given.values()), "a mask as an index")
    axes = list(given)
    # As in NumPy, indexed axes that are not neighbours move to the front.
    first = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    others = [axis for axis in range(x.rank) if axis not in given]
    order = others[:first] + axes + others[first:]
    shape = [x.shape[axis] for axis in others]
    shape.insert(first, math.prod(x.shape[axis] for axis in axes))

    merged, is_inside = c.cast(0, torch.int64), c.cast(True, torch.bool)
    for axis, index in given.items():
        position, extent = c.cast(index, torch.int64), c.cast(x.shape[axis], torch.int64)
        position = c.g.where(position < 0, position + extent, position)
        merged = merged * extent + position
        is_inside = is_inside & (position >= 0) & (position < extent)
    merged = position if len(given) == 1 else c.g.where(is_inside, merged, -1)
    return _Selection(x.permute(order).reshape(shape), shape, first, merged, order)


@translates(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(c: Call, x: Tensor, indices: Sequence[Tensor | None]) -> Value:
    selection = _selection(c, x, indices)
    return selection.table.index_select(selection.positions, selection.axis)


@translates(aten.index_put, aten._unsafe_index_put)
def _index_put(
    c: Call, x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Value:
    table, shape, axis, index, order = _selection(c, x, indices)
    picked = torch.broadcast_shapes(*(index.shape for index in indices if index is not None))
    before, count, after = shape[:axis], math.prod(picked), shape[axis + 1 :]
    require(values.rank <= len(shape) + len(picked) - 1, "values of a higher rank")
    source = c.cast(values).broadcast_to([*before, *picked, *after])
    source = source.reshape([*before, count, *after])
    if accumulate:
        _require_free_order(c)
        table = table.index_add(index.reshape([count]), source, axis)
    else:
        spread = index.reshape([count] + [1] * len(after)).broadcast_to([*before, count, *after])
        table = table.scatter(spread, source, axis)
    restored = table.reshape([x.shape[axis] for axis in order])
    return restored.permute(inverse(order))
