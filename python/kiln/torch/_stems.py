"""Folds a strided convolution's steps into the channels of an image that has only a few.

The tensor cores need at least 8 channels, so cuDNN is several times faster on the folded image.
"""

import functools
import operator

import torch
from torch import fx

from kiln.torch._pixels import across_patches, image_of, pixels_of
from kiln.torch._placement import fake
from kiln.torch._rewrites import add_dense_copy, add_node
from kiln.torch._sizes import CHANNELS_LAST

aten = torch.ops.aten

_MOST_CHANNELS = 4
_PLAIN = [1, 1], [0, 0], [1, 1], False, [0, 0], 1  # The settings of the new convolution.


def is_stem(x: torch.Tensor, stride: list[int]) -> bool:
    is_few = x.shape[1] <= _MOST_CHANNELS and stride in ([2, 2], [4, 4])
    return bool(x.is_cuda and x.itemsize == 2 and is_few)


class Stem:
    """Takes the place of a forward convolution, which has no dilation and one group."""

    def __init__(self, node: fx.Node, step: int, padding: list[int]) -> None:
        x, self._weight, *_ = node.args
        self._step = step
        taps = [-(-length // step) for length in fake(self._weight).shape[2:]]
        cells = [count + n - 1 for count, n in zip(fake(node).shape[2:], taps, strict=True)]
        self._operands = (
            self._fold(node, x, padding, cells),
            self._fold(node, self._weight, [0, 0], taps),
        )
        node.args = *self._operands, node.args[2], *_PLAIN

    def weights_gradient(self, node: fx.Node) -> fx.Node:
        """For the backward convolution. It has a row for each filter, with the channels last."""
        add, step = functools.partial(add_node, node), self._step
        wanted = [False, True, False]
        results = add(
            aten.convolution_backward.default, node.args[0], *self._operands, None, *_PLAIN, wanted
        )
        results.meta["val"] = None, torch.empty_like(fake(self._operands[1])), None
        pixels = pixels_of(node, add(operator.getitem, results, 1))
        filters, rows, columns, _ = fake(pixels).shape
        split = [filters, rows, columns, step, step, -1]
        whole = across_patches(node, pixels, split, [filters, rows * step, columns * step, -1])
        for axis, own in enumerate(CHANNELS_LAST):
            whole = add(aten.slice.Tensor, whole, axis, 0, fake(self._weight).shape[own])
        return add_dense_copy(node, whole)

    def _fold(self, like: fx.Node, image: fx.Node, before: list[int], cells: list[int]) -> fx.Node:
        step = self._step
        _, channels, *sides = fake(image).shape
        pads = [0, channels % 2 if step == 2 else 0]
        for axis in (1, 0):
            pads += [before[axis], cells[axis] * step - before[axis] - sides[axis]]
        padded = add_node(like, aten.constant_pad_nd.default, pixels_of(like, image), pads)
        channels += pads[1]
        split = [-1, cells[0], step, cells[1], step, channels]
        shape = [-1, *cells, step * step * channels]
        return image_of(like, across_patches(like, add_dense_copy(like, padded), split, shape))
