"""Translations of `interpolate` and its gradient, an axis at a time. Both only read: none scatters.

Where the positions that they read have a short pattern, strided slices take the place of indices.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kiln.builder import Value
from kiln.torch._images import ImageOrder, excess, total
from kiln.torch._sampling import Mode, Pattern, Sampling
from kiln.torch._sizes import Size, same, surely
from kiln.torch._table import TABLE, Call, Tensor, require

aten = torch.ops.aten

OPS = {
    **{f"upsample_nearest{rank}d": Mode.NEAREST for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": Mode.NEAREST_EXACT for rank in (1, 2, 3)},
    **{f"upsample_{name}": Mode.LINEAR for name in ("linear1d", "bilinear2d", "trilinear3d")},
    "upsample_bicubic2d": Mode.CUBIC,
}

_MOST_INTERLEAVED_SLICES = 4
_LONGEST_UNROLLED_WINDOW = 8
_DISAGREE = "coordinates on which ATen's own kernels disagree"


@dataclass(frozen=True)
class _Axis:
    """An axis of an image whose axes are in their order in memory."""

    sampling: Sampling
    place: int
    rank: int

    def spread(self, x: Value) -> Value:
        """Lines up the last axis of x with this one."""
        for _ in range(self.place + 1, self.rank):
            x = x.unsqueeze(-1)
        return x

    def index(self, positions: Value) -> Value:
        is_short = surely(self.sampling.extent < 2**30) and surely(self.sampling.count < 2**30)
        return positions.cast("i32" if is_short else "i64")

    def suits(self, pattern: Pattern) -> bool:
        """Interleaving slices pays along the host's lanes, where a gather is many times slower."""
        is_on_lanes = self.place == self.rank - 1 and self.sampling.c.device.type == "cpu"
        return len(set(pattern.offsets)) == 1 or (
            is_on_lanes and len(pattern.offsets) <= _MOST_INTERLEAVED_SLICES
        )


class _Slices:
    """Reads x at a pattern's positions, moved by any of `shifts`. Past an edge it reads the edge.

    The results hold whole periods, and so may be longer than `count`. They have `shape`.
    """

    def __init__(
        self, x: Value, shape: list[Size], axis: _Axis, pattern: Pattern, shifts: range, count: Size
    ) -> None:
        self._axis, self._pattern = axis, pattern
        place, phases = axis.place, len(pattern.offsets)
        self._periods = (count + phases - 1) // phases
        self.shape = [*shape[:place], self._periods * phases, *shape[place + 1 :]]
        self._before = max(-pattern.offsets[0] - shifts[0], 0)
        end = (self._periods - 1) * pattern.step + pattern.offsets[-1] + shifts[-1] + 1
        margins = [self._before, excess(end, shape[place])]
        pads = [margins if each == place else [0, 0] for each in range(axis.rank)]
        self._padded = x.op("pad", pads=pads, mode="replicate")

    def at(self, shift: int) -> Value:
        place, (offsets, step) = self._axis.place, (self._pattern.offsets, self._pattern.step)
        starts = [self._before + offset + shift for offset in offsets]
        phases = [self._padded.slice(place, start, self._periods, step) for start in starts]
        phases = [phase.unsqueeze(place + 1) for phase in phases]
        if len(set(offsets)) > 1:
            return self._padded.builder.concat(phases, place + 1).reshape(self.shape)
        apart = [*self.shape[:place], self._periods, len(offsets), *self.shape[place + 1 :]]
        return phases[0].broadcast_to(apart).reshape(self.shape)

    def positions(self) -> Value:
        starts = self._axis.sampling.positions(self._periods).unsqueeze(1) * self._pattern.step
        phases = [starts + offset for offset in self._pattern.offsets]
        return starts.builder.concat(phases, 1).reshape([self.shape[self._axis.place]])


def scaled(extent: Size, factor: float) -> Size:
    return extent * int(factor) if factor == int(factor) else torch.sym_int(extent * factor)


def _require_plain_factor(mode: Mode, factor: float, extent: Size, count: Size) -> None:
    require(factor > 0 and same(count, scaled(extent, factor)), "a size that is not the factor's")
    # Some kernels ignore the factor if the size stays, or if it doubles.
    for whole in (1,) if mode.blends else (1, 2):
        require(factor <= whole or surely(extent >= math.ceil(1 / (factor - whole))), _DISAGREE)


def _changed_axes(
    c: Call,
    mode: Mode,
    order: ImageOrder,
    extents: Sequence[Size],
    counts: Sequence[Size],
    settings: Sequence[Any],
) -> list[_Axis]:
    require(c.dtype.is_floating_point or not mode.blends, "a blend of integers")
    aligns_corners, *factors = settings if mode.blends else (False, *settings)
    axes, rank = [], len(c.shape)
    for axis in range(2, rank):
        factor = factors[axis - 2] if axis - 2 < len(factors) and not aligns_corners else None
        if factor is not None:
            _require_plain_factor(mode, factor, extents[axis], counts[axis])
        if not same(extents[axis], counts[axis]):
            sampling = Sampling(c, mode, extents[axis], counts[axis], aligns_corners, factor)
            # Some of the host's kernels then take coordinates in f32, and some in f64.
            is_double = c.dtype == torch.float64 and c.device.type == "cpu" and not mode.blends
            require(sampling.is_exact or not is_double, _DISAGREE)
            axes.append(_Axis(sampling, order.place_of(axis), rank))
    return axes


def _sampled(x: Value, shape: list[Size], axis: _Axis) -> tuple[Value, list[Size]]:
    """Resizes one axis. The result may be too long, so it comes with its shape."""
    sampling, place, mode = axis.sampling, axis.place, axis.sampling.mode
    # A side of an image that varies is taken to be short. If it is not, the slices are still at
    # the true positions, which ATen's rounding then misses.
    varies = not isinstance(sampling.count, int) and axis.rank > 3
    pattern = sampling.floors() if sampling.keeps_patterns or varies else None
    if pattern and axis.suits(pattern):
        slices = _Slices(x, shape, axis, pattern, mode.taps, sampling.count)
        taps, shape = [slices.at(tap) for tap in mode.taps], slices.shape
        t = sampling.coordinates(sampling.positions(shape[place])) - slices.positions()
        t = t.clamp(0, 1) if varies else t
    else:
        coordinates = sampling.coordinates(sampling.positions(sampling.count))
        floors = coordinates.floor()
        taps = [x.index_select(axis.index(floors) + tap, place, "clamp") for tap in mode.taps]
        t, shape = coordinates - floors, [*shape[:place], sampling.count, *shape[place + 1 :]]
    if not mode.blends:
        return taps[0], shape
    return total(tap * axis.spread(w) for tap, w in zip(taps, mode.weights(t), strict=True)), shape


def _resize(mode: Mode, c: Call, x: Tensor, _: Sequence[Size], *settings: Any) -> Value:
    order = ImageOrder(x)
    order.require_full_vectors()
    axes = _changed_axes(c, mode, order, x.shape, c.shape, settings)
    image, shape = order.arranged(c.widen(x) if mode.blends else x), order.shape(x.shape)
    for axis in reversed(axes):
        image, shape = _sampled(image, shape, axis)
    for axis in axes:  # Last, so that whatever is stored on the way has whole periods.
        image = image.slice(axis.place, 0, axis.sampling.count)
    return order.restored(image)


def _weighted(grad: Value, axis: _Axis, inputs: Value, outputs: Value) -> Value:
    """Each input's share of the gradient of an output, which may not exist."""
    sampling, g = axis.sampling, grad.builder
    exists = (outputs >= 0) & (outputs < sampling.c.cast(sampling.count, sampling.dtype))
    weights = axis.spread(g.where(exists, sampling.shares(inputs, outputs), 0))
    # A weight of zero would not keep out an infinity.
    return g.where(weights.ne(0), grad * weights if sampling.mode.blends else grad, 0)


def _gathered(grad: Value, shape: list[Size], axis: _Axis) -> Value:
    """The gradient along one axis: each input sums the window of outputs that may read it."""
    sampling, place = axis.sampling, axis.place
    pattern, length = sampling.periodic_windows() or (None, 0)
    if pattern and axis.suits(pattern) and length <= _LONGEST_UNROLLED_WINDOW:
        shifts = range(length)
        slices = _Slices(grad, shape, axis, pattern, shifts, sampling.extent)
        if not sampling.mode.blends and len(pattern.offsets) == 1 and sampling.is_exact:
            return total(map(slices.at, shifts))
        if sampling.keeps_patterns:
            inputs, first = sampling.positions(slices.shape[place]), slices.positions()
            sums = total(_weighted(slices.at(i), axis, inputs, first + i) for i in shifts)
            return sums.slice(place, 0, sampling.extent)

    (first, count), inputs = sampling.windows(), sampling.positions(sampling.extent)

    def share(inputs: Value, index: Value) -> Value:
        outputs = index.cast(inputs.dtype)
        return _weighted(grad.index_select(index, place, "clamp"), axis, inputs, outputs)

    index = axis.index(first)
    if isinstance(count, int) and count <= _LONGEST_UNROLLED_WINDOW:
        return total(share(inputs, index + shift) for shift in range(count))
    window = sampling.c.g.iota(count, index.dtype)
    return share(inputs.unsqueeze(1), index.unsqueeze(1) + window).sum(place + 1)


def _resize_backward(
    mode: Mode, c: Call, grad: Tensor, _: Sequence[Size], __: Sequence[Size], *settings: Any
) -> Value:
    order = ImageOrder(grad)
    image, shape = order.arranged(c.widen(grad)), order.shape(grad.shape)
    for axis in _changed_axes(c, mode, order, c.shape, grad.shape, settings):
        image = _gathered(image, list(shape), axis)
        shape[axis.place] = axis.sampling.extent
    return order.restored(image)


for _name, _mode in OPS.items():
    TABLE[getattr(aten, _name).default] = partial(_resize, _mode)
    TABLE[getattr(aten, f"{_name}_backward").default] = partial(_resize_backward, _mode)
