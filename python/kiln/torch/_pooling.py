"""Translations of pooling and its gradients, as arithmetic on shifted slices of an image."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kiln.builder import Value
from kiln.torch._images import ImageOrder, excess, total
from kiln.torch._layout import padded_along
from kiln.torch._sizes import Size, surely
from kiln.torch._table import Call, Tensor, require, translates

aten = torch.ops.aten

type Pair = int | Sequence[int]

# Each tap is a load of its own. Past this many for each element, ATen's loops do better.
_MOST_LOADS = 18


@dataclass(frozen=True)
class _Windows:
    """How `count` windows slide along one axis of an image, of `extent` elements."""

    axis: int
    rank: int
    extent: Size
    count: Size
    length: int
    step: int
    padding: int
    dilation: int = 1
    ceil_mode: bool = field(kw_only=True)

    @property
    def places(self) -> range:
        """Those of the taps, from a window's start."""
        return range(0, self.length * self.dilation, self.dilation)

    @property
    def overrun(self) -> Size:
        """How far the last window may reach past the image."""
        end = (self.count - 1) * self.step - self.padding + self.places[-1] + 1
        overrun = excess(end, self.extent)
        return overrun if self.ceil_mode or isinstance(overrun, int) else self.padding

    @property
    def depth(self) -> int:
        """How many windows may reach one element."""
        return self.places[-1] // self.step + 1

    def positions(self, c: Call, count: Size, dtype: torch.dtype) -> Value:
        positions = c.g.iota(count, "i32" if dtype == torch.int32 else "i64")
        return positions.reshape([count] + [1] * (self.rank - 1 - self.axis))

    def starts(self, c: Call, dtype: torch.dtype) -> Value:
        return self.positions(c, self.count, dtype) * self.step - self.padding

    def taps(self, x: Value, fill: float) -> list[Value]:
        """For each place in a window, what every window has there."""
        padded = padded_along(x, self.rank, self.axis, self.padding, self.overrun, fill)
        return [padded.slice(self.axis, place, self.count, self.step) for place in self.places]

    def covers(self, y: Value, shape: Sequence[Size], fill: float) -> list[Value]:
        """For each element, the results of the windows that may reach it. `shape` is y's."""
        depth = self.depth
        after = excess((self.extent - 1 + self.padding) // self.step + 1, self.count)
        padded = padded_along(y, self.rank, self.axis, depth - 1, after, fill)
        outer, count, inner = (
            shape[: self.axis],
            depth - 1 + self.count + after,
            shape[self.axis + 1 :],
        )
        spread = padded.unsqueeze(self.axis + 1).broadcast_to([*outer, count, self.step, *inner])
        spread = spread.reshape([*outer, count * self.step, *inner])
        starts = range(self.padding, self.padding + depth * self.step, self.step)
        return [spread.slice(self.axis, start, self.extent) for start in starts]


class _Pool:
    """The windows on both axes. Its values have their axes in the image's order in memory."""

    def __init__(
        self, c: Call, image: Tensor, pooled: Sequence[Size], *settings: Pair, ceil_mode: bool
    ) -> None:
        """The settings are lengths, steps, paddings and dilations. One number serves both axes."""
        lists: list[Any] = [x if isinstance(x, Sequence) else [x] for x in settings]
        lists[1] = lists[1] or lists[0]
        require(all(isinstance(x, int) for x in itertools.chain(*lists)), "a window that varies")
        require(c.dtype.is_floating_point, "a pool of integers")
        self.order = ImageOrder(image)
        self._pooled = self.order.shape(pooled)
        self.rows, self.columns = (
            _Windows(
                self.order.place_of(i),
                image.rank,
                image.shape[i],
                pooled[i],
                *(x[i % len(x)] for x in lists),
                ceil_mode=ceil_mode,
            )
            for i in (-2, -1)
        )
        require(self.rows.length * self.columns.length <= _MOST_LOADS, "a large window")
        is_small = surely(self.rows.extent * self.columns.extent < 2**30)
        self.position_dtype = torch.int32 if is_small else torch.int64

    def taps(self, x: Value, fill: float) -> list[Value]:
        return [tap for row in self.rows.taps(x, fill) for tap in self.columns.taps(row, fill)]

    def covers(self, y: Value, fill: float) -> list[list[Value]]:
        taller = list(self._pooled)
        taller[self.rows.axis] = self.rows.extent
        rows = self.rows.covers(y, self._pooled, fill)
        return [self.columns.covers(row, taller, fill) for row in rows]


@translates(aten.max_pool2d_with_indices.default)
def _max_pool(
    c: Call,
    x: Tensor,
    kernel_size: Pair,
    stride: Pair = (),
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
) -> tuple[Value, Value]:
    pool = _Pool(c, x, c.shape, kernel_size, stride, padding, dilation, ceil_mode=ceil_mode)
    rows, columns, dtype = pool.rows, pool.columns, pool.position_dtype
    top, left, width = rows.starts(c, dtype), columns.starts(c, dtype), c.cast(x.shape[-1], dtype)
    # As in ATen: the first of equal maxima, the last NaN, and never a place in the padding.
    first_row, first_column = (
        c.g.where(start < 0, start % each.dilation, start) - start
        for start, each in ((top, rows), (left, columns))
    )
    offset = first_row * width + first_column
    best = c.cast(-math.inf, c.dtype)
    places = itertools.product(rows.places, columns.places)
    for tap, (row, column) in zip(
        pool.taps(pool.order.arranged(x), -math.inf), places, strict=True
    ):
        offset = c.g.where((tap > best) | tap.ne(tap), width * row + column, offset)
        best = best.maximum(tap)
    return pool.order.restored(best), pool.order.restored(top * width + left + offset)


@translates(aten.max_pool2d_with_indices_backward.default)
def _max_pool_backward(c: Call, grad: Tensor, x: Tensor, *rest: Any) -> Value:
    *settings, ceil_mode, indices = rest
    pool = _Pool(c, x, grad.shape, *settings, ceil_mode=ceil_mode)
    rows, columns, dtype = pool.rows, pool.columns, pool.position_dtype
    require(2 * rows.depth * columns.depth <= _MOST_LOADS, "a large window")
    # Each cover is then a gather, where ATen scatters once.
    gathers = columns.axis == x.rank - 1 and columns.step > 1 and columns.depth > 1
    require(not (gathers and x.fake.is_cpu), "overlapping windows that step along the host's lanes")
    own = rows.positions(c, rows.extent, dtype) * c.cast(columns.extent, dtype)
    own += columns.positions(c, columns.extent, dtype)
    grads, chosen = (
        itertools.chain(*pool.covers(pool.order.arranged(y), fill))
        for y, fill in ((c.widen(grad), 0), (c.cast(indices, dtype), -1))
    )
    shares = [c.g.where(i.equal(own), g, 0) for g, i in zip(grads, chosen, strict=True)]
    return pool.order.restored(total(shares))


def _divided(c: Call, x: Value, pool: _Pool, counts_padding: bool, override: int | None) -> Value:
    """By the size of each window."""

    def length(each: _Windows) -> Value | int:
        margin = each.padding if counts_padding else 0
        if margin == each.padding and surely(each.overrun <= margin):
            return each.length
        start, end = each.starts(c, torch.int64), c.cast(each.extent + margin, torch.int64)
        return (start + each.length).minimum(end) - start.maximum(-margin)

    require(override != 0, "a divisor of zero, which PyTorch reports")
    divisor = length(pool.rows) * length(pool.columns) if override is None else override
    if isinstance(divisor, Value):
        return x / divisor.cast(x.dtype)
    has_exact_inverse = isinstance(divisor, int) and divisor.bit_count() == 1
    return x * (1 / divisor) if has_exact_inverse else x / c.widen(divisor)


@translates(aten.avg_pool2d.default)
def _mean_pool(
    c: Call,
    x: Tensor,
    kernel_size: Pair,
    stride: Pair = (),
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    pool = _Pool(c, x, c.shape, kernel_size, stride, padding, ceil_mode=ceil_mode)
    sums = total(pool.taps(pool.order.arranged(c.widen(x)), 0))
    return pool.order.restored(_divided(c, sums, pool, count_include_pad, divisor_override))


@translates(aten.avg_pool2d_backward.default)
def _mean_pool_backward(c: Call, grad: Tensor, x: Tensor, *rest: Any) -> Value:
    *settings, ceil_mode, count_include_pad, divisor_override = rest
    pool = _Pool(c, x, grad.shape, *settings, ceil_mode=ceil_mode)
    share = _divided(
        c, pool.order.arranged(c.widen(grad)), pool, count_include_pad, divisor_override
    )

    def reached(covers: list[Value], each: _Windows) -> Value:
        """The earliest window may end before the element."""
        if remainder := each.length % each.step:
            positions = each.positions(c, each.extent, pool.position_dtype) + each.padding
            covers[0] = c.g.where(positions % each.step < remainder, covers[0], 0)
        return total(covers)

    rows = [reached(covers, pool.columns) for covers in pool.covers(share, 0)]
    return pool.order.restored(reached(rows, pool.rows))
