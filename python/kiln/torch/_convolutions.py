"""Takes from a convolution the work that fuses, or that the vendor's library does slowly.

This follows `keep_channels_last`, so a convolution's images and filters have their channels last.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import fx

from kiln.torch._pixels import across_patches, as_image, pixels_of
from kiln.torch._placement import fake
from kiln.torch._products import ALIGNMENT_BYTES, suits_epilogue
from kiln.torch._rewrites import add_node
from kiln.torch._sizes import CHANNELS_LAST, has_order
from kiln.torch._stems import Stem, is_stem

aten = torch.ops.aten

_Stems = dict[str, Stem]  # By the operands and settings of the convolution that each replaces.


class _Settings(NamedTuple):
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int


def simplify_convolutions(graph: fx.Graph) -> None:
    matrices, stems = _Matrices(), _Stems()
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            if node.target is aten.convolution.default:
                _forward(node, matrices, stems)
            elif node.target is aten.convolution_backward.default:
                _backward(node, matrices, stems)


class _Matrices:
    """Images with a row for each patch, and filters with one for each output channel.

    Both passes use the same ones, so that only one form of an image is saved.
    """

    def __init__(self) -> None:
        self._made: dict[tuple[fx.Node, int, int], fx.Node] = {}
        self._sources: set[fx.Node] = set()

    def has(self, filters: fx.Node) -> bool:
        return filters in self._sources

    def of(self, user: fx.Node, image: fx.Node, height: int = 1, width: int = 1) -> fx.Node:
        if (image, height, width) not in self._made:
            _, channels, rows, columns = fake(image).shape
            pixels, shape = pixels_of(user, image), [-1, height * width * channels]
            if height > 1 and width < columns:
                split = [-1, rows // height, height, columns // width, width, channels]
                flat = across_patches(user, pixels, split, shape)
            else:
                flat = add_node(user, aten.view.default, pixels, shape)
            self._made[image, height, width] = flat
            self._sources.add(image)
        return self._made[image, height, width]


def _forward(node: fx.Node, matrices: _Matrices, stems: _Stems) -> None:
    x, weight, bias, *rest = node.args
    settings, add = _Settings(*rest), functools.partial(add_node, node)
    patch = fake(weight).shape[2:]
    # cuDNN has good kernels for 1 x 1 filters, so those gain only from an epilogue.
    gains = not fake(x).is_cuda or patch != (1, 1) or suits_epilogue(node)
    if gains and _is_product(fake(x), fake(weight), settings):
        filters = add(aten.t.default, matrices.of(node, weight, *patch))
        op, biases = (aten.mm.default, []) if bias is None else (aten.addmm.default, [bias])
        product = add(op, *biases, matrices.of(node, x, *patch), filters)
        node.replace_all_uses_with(as_image(node, product, fake(node)))
        node.graph.erase_node(node)
        return
    is_simple = settings.groups == 1 and set(settings.dilation) == {1}
    if (
        is_simple
        and _is_plain(fake(x), fake(weight), settings)
        and is_stem(fake(x), _pair(settings.stride))
    ):
        stems[repr((x, weight, settings))] = Stem(node, settings.stride[0], _pair(settings.padding))
    if bias is not None and fake(node).is_cuda:  # There ATen adds it in a pass of its own.
        node.update_arg(2, None)
        for _ in fake(node).shape[2:]:
            bias = add(aten.unsqueeze.default, bias, -1)
        with node.graph.inserting_before(node.next):
            total = add(aten.add.Tensor, node, bias)
        total.meta["val"] = fake(node).new_empty_strided(fake(node).shape, fake(node).stride())
        node.replace_all_uses_with(total, lambda user: user is not total)


def _backward(node: fx.Node, matrices: _Matrices, stems: _Stems) -> None:
    grad, x, weight, _, *rest, wanted = node.args
    settings, add = _Settings(*rest), functools.partial(add_node, node)
    patch = fake(weight).shape[2:]
    is_product = matrices.has(weight) and _is_product(fake(x), fake(weight), settings)

    def of_image() -> fx.Node | None:
        if not is_product:
            return _depthwise_gradient(node, grad, weight, settings)
        product = add(aten.mm.default, matrices.of(node, grad), matrices.of(node, weight, *patch))
        if patch[0] > 1:
            split = [-1, *fake(grad).shape[2:], *patch, fake(x).shape[1]]
            product = across_patches(node, product, split, [-1])
        return as_image(node, product, fake(node)[0])

    def of_weight() -> fx.Node | None:
        if stem := stems.get(repr((x, weight, settings))):
            return as_image(node, stem.weights_gradient(node), fake(node)[1])
        if not is_product:
            return None
        turned = add(aten.t.default, matrices.of(node, grad))
        product = add(aten.mm.default, turned, matrices.of(node, x, *patch))
        return as_image(node, product, fake(node)[1])

    def of_bias() -> fx.Node | None:
        if not (is_product or fake(grad).is_cuda):
            return None
        return add(aten.sum.dim_IntList, grad, [0, *range(2, fake(grad).dim())])

    wanted = list(wanted)
    for result in list(node.users):
        place = result.args[1]
        if wanted[place] and result.users and (new := (of_image, of_weight, of_bias)[place]()):
            result.replace_all_uses_with(new)
        if not result.users:
            wanted[place] = False
            node.graph.erase_node(result)
    node.update_arg(len(node.args) - 1, wanted)
    if not node.users:
        node.graph.erase_node(node)


def _is_product(x: torch.Tensor, weight: torch.Tensor, settings: _Settings) -> bool:
    """Whether its windows tile the image, as those of 1 x 1 filters and of patch embeddings do."""
    if not _is_plain(x, weight, settings) or settings.groups != 1:
        return False
    patch = list(weight.shape[2:])
    settled = (settings.stride, patch), (settings.padding, [0, 0]), (settings.dilation, [1, 1])
    if any(_pair(given) != wanted for given, wanted in settled):
        return False
    if any(extent % length for extent, length in zip(x.shape[2:], patch, strict=True)):
        return False
    if not x.is_cuda:
        return bool(x.dtype == torch.float32)
    # In f32 cuDNN uses the tensor cores by default, and cuBLAS does not.
    step = ALIGNMENT_BYTES // x.itemsize
    is_aligned = weight.shape[0] % step == 0 and (weight.shape[1] % step == 0 or patch != [1, 1])
    return bool(x.itemsize == 2 and is_aligned)


def _depthwise_gradient(
    node: fx.Node, grad: fx.Node, weight: fx.Node, settings: _Settings
) -> fx.Node | None:
    """With steps of 1 it is a convolution by the flipped filters, which cuDNN does faster."""
    filters = fake(weight)
    if not (filters.is_cuda and _is_plain(fake(grad), filters, settings)):
        return None
    reaches = zip(filters.shape[2:], _pair(settings.padding), strict=True)
    padding = [length - 1 - margin for length, margin in reaches]
    is_depthwise = filters.shape[:2] == (settings.groups, 1)
    if not is_depthwise or {*settings.stride, *settings.dilation} != {1} or min(padding) < 0:
        return None
    flipped = add_node(node, aten.flip.default, weight, [2, 3])
    flipped.meta["val"] = filters.new_empty_strided(filters.shape, filters.stride())
    args = grad, flipped, None, *settings._replace(padding=padding)
    gradient = add_node(node, aten.convolution.default, *args)
    gradient.meta["val"] = fake(node)[0]
    return gradient


def _is_plain(x: torch.Tensor, weight: torch.Tensor, settings: _Settings) -> bool:
    """Channels last, and with only the batch's size free to vary."""
    if x.dim() != 4 or x.is_nested or settings.transposed:
        return False
    numbers: list[Any] = [*x.shape[1:], *weight.shape, settings.groups]
    numbers += [*settings.stride, *settings.padding, *settings.dilation]
    is_fixed = all(isinstance(n, int) for n in numbers) and 0 not in (*x.shape[1:], *weight.shape)
    return is_fixed and has_order(x, CHANNELS_LAST) and has_order(weight, CHANNELS_LAST)


def _pair(setting: list[int]) -> list[int]:
    return [setting[0], setting[-1]]
