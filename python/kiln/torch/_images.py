"""What the translations of pooling, resizing and padding by edges share."""

import functools
import operator
from collections.abc import Iterable, Sequence

import torch

from kiln.builder import Value
from kiln.torch import _private
from kiln.torch._sizes import Size, example, surely
from kiln.torch._table import Tensor, require

_FEWEST_LANES = 8


class ImageOrder:
    """An image's axes in their order in memory. kiln's vectors and temporaries follow that."""

    def __init__(self, image: Tensor, is_plain: bool = False) -> None:
        is_plain |= _private.suggest_memory_format(image.fake) == torch.contiguous_format
        self._image = image
        self.has_channels_last = not is_plain
        self._order = list(range(image.rank)) if is_plain else [0, *range(2, image.rank), 1]

    def require_full_vectors(self) -> None:
        """For ops whose vectors hold one pixel each, if the channels are last."""
        is_on_host = self.has_channels_last and self._image.fake.is_cpu
        is_narrow = is_on_host and example(self._image.shape[1]) < _FEWEST_LANES
        require(not is_narrow, "a few channels last on the host, where ATen is faster")

    def place_of(self, axis: int) -> int:
        return self._order.index(axis % len(self._order))

    def shape[T](self, shape: Sequence[T]) -> list[T]:
        return [shape[axis] for axis in self._order]

    def arranged(self, x: Value) -> Value:
        return x.permute(self._order)

    def restored(self, x: Value) -> Value:
        return x.permute([self.place_of(axis) for axis in range(len(self._order))])


def excess(size: Size, limit: Size) -> Size:
    if surely(size <= limit):
        return 0
    return size - limit if surely(size >= limit) else torch.sym_max(size - limit, 0)


def total(values: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, values)
