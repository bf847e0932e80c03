"""NumPy's indexing, spelled with slices and one indexed read."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from kiln._dtypes import is_integral
from kiln._operators import convert
from kiln.errors import InvalidError
from kiln.extent import SymbolicExtent

if TYPE_CHECKING:
    from kiln.builder import GraphBuilder
    from kiln.value import Value

_HUGE = 2**40  # No extent is as large.


def resolve_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def index(x: Value, key: Any) -> Value:
    items = [_checked(x.builder, item) for item in (key if isinstance(key, tuple) else [key])]
    has_tensors = any(map(_is_tensor, items))
    # Beside a tensor, an integer is an advanced index too.
    places = [
        i for i, item in enumerate(items) if _takes_axis(item) and not isinstance(item, slice)
    ]
    advanced: dict[int, Value] = {}
    axis = 0
    for item in _without_ellipsis(items, x.ndim):
        if item is None:
            x = x.unsqueeze(axis)
        elif isinstance(item, slice):
            x = _slice(x, axis, item)
        elif _is_tensor(item):
            advanced[axis] = item
        elif has_tensors:
            advanced[axis] = x.builder.iota(x.shape[axis])[item]
        else:
            x = x.slice(axis, _position(item, x.shape[axis]), 1).squeeze(axis)
            continue
        axis += 1
    if not advanced:
        return x
    are_adjacent = places[-1] - places[0] < len(places)
    return _select(x, advanced, min(advanced) if are_adjacent else 0)


def wrapped(positions: Value, extent: Any) -> Value:
    """Positions as i64, of which a negative one counts from the end."""
    if not is_integral(positions.dtype) or positions.dtype == "bool":
        raise InvalidError(f"an index must be an integer, not {positions.dtype}")
    wide = convert(positions.builder, positions, "i64")
    is_unsigned = positions.dtype.startswith("u")
    return wide if is_unsigned else wide.builder.where(wide < 0, wide + extent, wide)


def _is_tensor(item: Any) -> bool:
    return hasattr(item, "dtype")


def _takes_axis(item: Any) -> bool:
    return item is not None and item is not ...


def _checked(g: GraphBuilder, item: Any) -> Any:
    if not _takes_axis(item) or isinstance(item, slice | SymbolicExtent):
        return item
    if not hasattr(item, "builder") and hasattr(item, "tolist"):
        item = item.tolist()
    if isinstance(item, bool) or getattr(item, "dtype", None) == "bool":
        raise InvalidError(
            "a mask as an index would give a shape that depends on data: use where()"
        )
    if isinstance(item, list | tuple):
        entries = [_checked(g, entry) for entry in item]
        values = [x if _is_tensor(x) else g.const(x, "i64") for x in entries]
        return g.concat([x.unsqueeze(0) for x in values]) if values else g.iota(0)
    if not isinstance(item, int) and not _is_tensor(item):
        raise InvalidError(
            f"an index is an integer, a slice, None, ... or a value of integers, not {item!r}"
        )
    return item


def _without_ellipsis(items: Sequence[Any], rank: int) -> list[Any]:
    count = sum(map(_takes_axis, items))
    if count > rank:
        raise InvalidError(f"there are {count} indices for a value of rank {rank}")
    places = [i for i, item in enumerate(items) if item is ...]
    if len(places) > 1:
        raise InvalidError("an index may have only one ellipsis")
    if not places:
        return list(items)
    return [*items[: places[0]], *[slice(None)] * (rank - count), *items[places[0] + 1 :]]


def _position(item: Any, extent: Any) -> Any:
    if isinstance(item, int) and isinstance(extent, int) and not -extent <= item < extent:
        raise InvalidError(f"index {item} is out of range for an axis of extent {extent}")
    return _from_front(item, extent)


def _from_front(position: Any, extent: Any) -> Any:
    if isinstance(position, SymbolicExtent) and position._tends_negative():
        # The quotient is 1 if it is negative at launch, and else 0: -0 is the front.
        return position + extent * ((_HUGE - 1 - position) // _HUGE)
    return extent + position if isinstance(position, int) and position < 0 else position


def _slice(x: Value, axis: int, item: slice) -> Value:
    extent, step = x.shape[axis], 1 if item.step is None else operator.index(item.step)
    if step == 0:
        raise InvalidError("a slice's step cannot be 0")
    if step < 0:
        x = x.flip(axis)
    if item.start is None and item.stop is None and abs(step) == 1:
        return x
    if any(hasattr(end, "builder") and _is_tensor(end) for end in (item.start, item.stop)):
        raise InvalidError("a slice's ends must be known: write x[start + kiln.arange(length)]")
    if any(isinstance(size, SymbolicExtent) for size in (extent, item.start, item.stop)):
        # Nothing can be clipped to a symbol, so the launch refuses a slice that does not fit.
        start, stop = (_from_front(end, extent) for end in (item.start, item.stop))
    else:
        start, stop, _ = item.indices(extent)
    if step < 0:
        start, stop = (None if end is None else extent - 1 - end for end in (start, stop))
    start, stop = 0 if start is None else start, extent if stop is None else stop
    length = (stop - start + abs(step) - 1) // abs(step)
    if isinstance(length, int) and length <= 0:
        return x.slice(axis, 0, 0)
    if isinstance(start, int) and start < 0:
        raise InvalidError(f"the slice starts outside an axis of extent {extent}")
    x.builder._margins += [start, stop - start, extent - stop]
    return x.slice(axis, start, length, abs(step))


def _select(x: Value, indices: dict[int, Value], place: int) -> Value:
    """The indexed axes give way to the indices' common shape, at `place`."""
    extents = [x.shape[axis] for axis in indices]
    positions = list(map(wrapped, indices.values(), extents))
    if len(positions) == 1:
        return x.index_select(positions[0], min(indices))
    others = [axis for axis in range(x.ndim) if axis not in indices]
    kept = [x.shape[axis] for axis in others]
    table = x.permute([*others[:place], *indices, *others[place:]])
    table = table.reshape([*kept[:place], math.prod(extents), *kept[place:]])
    flat = positions[0]
    for position, extent in zip(positions[1:], extents[1:], strict=True):
        flat = flat * extent + position
    # One that is out of range must not land on another element.
    fits = ((p >= 0) & (p < n) for p, n in zip(positions, extents, strict=True))
    return table.index_select(
        x.builder.where(functools.reduce(operator.and_, fits), flat, -1), place
    )
