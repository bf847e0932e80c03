"""Nodes that rearrange a channels-last image, whose pixels are the rows of a matrix."""

from typing import Any

import torch
from torch import fx

from kiln.torch._placement import fake
from kiln.torch._rewrites import add_dense_copy, add_node
from kiln.torch._sizes import CHANNELS_LAST, inverse

aten = torch.ops.aten


def pixels_of(like: fx.Node, image: fx.Node) -> fx.Node:
    return add_node(like, aten.permute.default, image, CHANNELS_LAST)


def image_of(like: fx.Node, pixels: fx.Node) -> fx.Node:
    return add_node(like, aten.permute.default, pixels, inverse(CHANNELS_LAST))


def as_image(like: fx.Node, pixels: fx.Node, image: torch.Tensor) -> fx.Node:
    """With that image's shape and strides."""
    _, channels, rows, columns = image.shape
    result = image_of(
        like, add_node(like, aten.view.default, pixels, [-1, rows, columns, channels])
    )
    result.meta["val"] = fake(result).as_strided(image.shape, image.stride())  # For axes of 1.
    return result


def across_patches(like: fx.Node, pixels: fx.Node, split: list[Any], shape: list[Any]) -> fx.Node:
    """Swaps the middle axes of six, which gathers each patch's pixels, or spreads them again."""
    parts = add_node(like, aten.view.default, pixels, split)
    turned = add_node(like, aten.permute.default, parts, [0, 1, 3, 2, 4, 5])
    return add_node(like, aten.view.default, add_dense_copy(like, turned), shape)
