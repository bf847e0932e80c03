"""Keeps a convolutional net's images channels-last, which is how the vendors' kernels take them.

A tensor that is better laid out otherwise gets a *twin*, which the ops that accept any layout read
instead. The traced tensor becomes a copy of its twin, and is made only if something else needs it.
"""

import operator
from typing import Any

import torch
from torch import fx

from kiln.torch import _private
from kiln.torch._placement import fake, is_update, tensors_of
from kiln.torch._products import PRODUCTS
from kiln.torch._rewrites import add_dense_copy, add_node
from kiln.torch._sizes import CHANNELS_LAST, has_order, inverse, memory_order, same
from kiln.torch._table import TABLE, is_view, table_key

aten = torch.ops.aten

# Each with how many images it starts with. A filter counts as one.
_CONVOLUTIONS = {aten.convolution.default: 2, aten.convolution_backward.default: 3}
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_POOLS = (aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d_backward.default)


def keep_channels_last(graph: fx.Graph) -> None:
    if not any(graph.find_nodes(op="call_function", target=op) for op in _CONVOLUTIONS):
        return
    twins = _Twins()
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            twins.visit(node)
    twins.replace_traced()
    graph.eliminate_dead_code()


class _Twins:
    def __init__(self) -> None:
        self._twins: dict[fx.Node, fx.Node] = {}
        self._copies: dict[fx.Node, fx.Node] = {}  # In the traced layouts.
        self._images: dict[fx.Node, fx.Node] = {}  # For convolutions alone.

    def visit(self, node: fx.Node) -> None:
        if _is_convolution(node):
            count = _CONVOLUTIONS[node.target]
            images = map(self._image, node.args[:count])
            self._add(node, (*images, *node.args[count:]), self._layouts(node, []))
        elif self._is_needless_copy(node):
            # Some ops, such as `group_norm` on a GPU, ask for a copy that kiln does not need.
            self._twins[node] = self._twins.get(node.args[0], node.args[0])
            node.update_arg(0, self._twins[node])
            node.kwargs = {"memory_format": torch.contiguous_format}
        elif not (changed := [self._twins[x] for x in node.all_input_nodes if x in self._twins]):
            return
        elif node.target is operator.getitem:
            if fake(node) is not None:
                self._add(node, self._swapped(node.args), fake(changed[0])[node.args[1]])
        elif is_view(node):
            self._add_view(node)
        elif _takes_any_layout(node):
            layouts = self._layouts(node, [x for twin in changed for x in tensors_of(twin)])
            if layouts is fake(node):
                node.args, node.kwargs = self._swapped((node.args, node.kwargs))
            else:
                self._add(node, self._swapped(node.args), layouts)

    def replace_traced(self) -> None:
        for node, copy in self._copies.items():
            node.replace_all_uses_with(copy)

    def _is_needless_copy(self, node: fx.Node) -> bool:
        if node.target is not aten.clone.default or fake(node).dim() != 4:
            return False
        source = fake(self._twins.get(node.args[0], node.args[0]))
        return has_order(source, CHANNELS_LAST) and has_order(fake(node), [0, 1, 2, 3])

    def _swapped(self, operands: Any) -> Any:
        return fx.map_arg(operands, lambda x: self._twins.get(x, x))

    def _add(self, node: fx.Node, args: tuple[Any, ...], value: Any) -> None:
        twin = self._twins[node] = node.graph.call_function(
            node.target, args, self._swapped(node.kwargs)
        )
        twin.meta = {key: x for key, x in node.meta.items() if key != "tensor_meta"}
        twin.meta["val"] = value
        if isinstance(value, torch.Tensor):
            order = memory_order(fake(node)) or []
            is_alike = _private.is_backward(node) and has_order(value, order)
            self._copies[node] = twin if is_alike else _copy(twin, order)

    def _add_view(self, node: fx.Node) -> None:
        """The traced view stays, so that results which share memory still do."""
        args, kwargs = fx.map_arg(self._swapped((node.args, node.kwargs)), fake)
        try:
            with _private.quiet_fake_errors(), fake(node).fake_mode:
                value = node.target(*args, **kwargs)
        except (RuntimeError, ValueError):  # It needs the traced layout.
            return
        twin = self._twins[node] = node.graph.node_copy(node, lambda x: self._twins.get(x, x))
        twin.meta.pop("tensor_meta", None)
        twin.meta["val"] = value

    def _image(self, node: fx.Node) -> fx.Node:
        source = self._twins.get(node, node)
        if source not in self._images:
            is_ready = has_order(fake(source), CHANNELS_LAST)
            with node.graph.inserting_before(_after(source)):
                self._images[source] = source if is_ready else _copy(source, CHANNELS_LAST)
        return self._images[source]

    def _layouts(self, node: fx.Node, operands: list[torch.Tensor]) -> Any:
        """The node's value, laid out as suits these operands. It is the traced one if that does."""

        def laid_out(result: Any) -> Any:
            if not isinstance(result, torch.Tensor):
                return result
            alike = (memory_order(x) for x in operands if _has_shape(x, result))
            is_image = result.dim() == 4 and (not operands or any(map(_is_image, operands)))
            order = next(filter(None, alike), CHANNELS_LAST if is_image else None)
            return result if order is None or has_order(result, order) else _empty(result, order)

        if not isinstance(fake(node), tuple | list):
            return laid_out(fake(node))
        results = tuple(map(laid_out, fake(node)))
        return fake(node) if all(map(operator.is_, results, fake(node))) else results


def _is_convolution(node: fx.Node) -> bool:
    if node.target not in _CONVOLUTIONS:
        return False
    images = list(map(fake, node.args[: _CONVOLUTIONS[node.target]]))
    is_usual = all(x.dim() == 4 and x.dtype in _DTYPES and not x.is_nested for x in images)
    return is_usual and _is_dense(node) and images[0].device.type in ("cpu", "cuda")


def _takes_any_layout(node: fx.Node) -> bool:
    is_known = table_key(node) in TABLE or node.target in _POOLS
    return is_known and node.target not in PRODUCTS and not is_update(node) and _is_dense(node)


def _is_dense(node: fx.Node) -> bool:
    results = tensors_of(node)
    return bool(results) and all(memory_order(x) is not None for x in results)


def _is_image(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 4 and same(tensor.stride(1), 1)


def _has_shape(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dim() == b.dim() and all(map(same, a.shape, b.shape))


def _empty(like: torch.Tensor, order: list[int]) -> torch.Tensor:
    with like.fake_mode:
        return like.new_empty([like.shape[axis] for axis in order]).permute(inverse(order))


def _after(node: fx.Node) -> fx.Node:
    while node.next.op == "placeholder":
        node = node.next
    return node.next


def _copy(node: fx.Node, order: list[int]) -> fx.Node:
    """With its axes in that order in memory."""
    if order == sorted(order):
        return add_dense_copy(node, node)
    if order == CHANNELS_LAST:
        return add_node(node, aten.clone.default, node, memory_format=torch.channels_last)
    turned = add_node(node, aten.permute.default, node, order)
    return add_node(node, aten.permute.default, _copy(turned, []), inverse(order))
