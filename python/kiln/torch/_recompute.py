"""Saves less for the backward pass, where making a value again costs little time.

PyTorch's partitioner saves whatever a product reads, such as a norm's output or a gate's. Those
follow, element by element, from tensors that are saved anyway, and the kernel that reads these for
their own gradient can write them on the side.
"""

import math
import operator
from collections import defaultdict

import torch
from torch import fx

from kiln.torch import _private
from kiln.torch._placement import fake, storage_of, tensors_of
from kiln.torch._products import operation_count, operations_per_byte
from kiln.torch._rewrites import add_node
from kiln.torch._sizes import byte_count, inverse, memory_order, same, surely
from kiln.torch._table import CASTS, is_view, readers_of

aten = torch.ops.aten

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten._grouped_mm.default)
_CHEAP = (*CASTS, aten.clone.default, aten.index.Tensor, aten.native_layer_norm.default)
_POOL_GRADIENTS = (aten.max_pool2d_with_indices_backward.default, aten.avg_pool2d_backward.default)
_NORMALIZING = (aten.sub.Tensor, aten.mul.Tensor, aten.mul.Tensor, aten.add.Tensor)
# Writing a value again may take this share of the time of the products that read it.
_MOST_SLOWDOWN = 1 / 6
# A value may be traded for others that take this share of its memory, such as a norm's scales.
_MOST_TRADED = 1 / 16
_RECOMPUTED = "kiln_recomputed"
_RESULTS = "kiln_results"  # The names of a node's results, which outlast the partition.


def save_less_for_pools(graph: fx.Graph) -> None:
    """A pool's gradient needs only its image's shape, and two or four bytes of each position."""
    for node in [x for x in graph.nodes if x.target in _POOL_GRADIENTS]:
        image = fake(node.args[1])
        if (order := memory_order(image)) and all(isinstance(x, int) for x in image.shape):
            with graph.inserting_before(node):
                shape, kind = [image.shape[axis] for axis in order], {"dtype": image.dtype}
                blank = add_node(node, aten.zeros.default, shape, device=image.device, **kind)
                node.update_arg(1, add_node(node, aten.permute.default, blank, inverse(order)))
        if node.target is aten.max_pool2d_with_indices_backward.default:
            _narrow_positions(node)


def _narrow_positions(node: fx.Node) -> None:
    positions, area = node.args[-1], math.prod(fake(node).shape[-2:])
    fitting = (x for x in (torch.int16, torch.int32) if surely(area <= 2 ** (8 * x.itemsize - 1)))
    if (dtype := next(fitting, None)) is None:
        return
    with node.graph.inserting_before(positions.next):
        narrow = add_node(positions, aten._to_copy.default, positions, dtype=dtype)
    _private.keep_saved(narrow)
    with node.graph.inserting_before(node):
        wide = add_node(node, aten._to_copy.default, narrow, dtype=torch.int64)
    node.replace_input_with(positions, wide)


def save_less(graph: fx.Graph, saved: list[fx.Node], result_count: int) -> list[fx.Node]:
    """`graph` is the joint one, whose first results are those of the forward pass."""
    results = graph.output_node().args[0][:result_count]
    lasting = [*graph.find_nodes(op="placeholder"), *filter(_is_node, results)]
    fixed = {None, *map(storage_of, lasting)}
    kept: dict[int | None, list[fx.Node]] = defaultdict(list)
    for node in sorted(saved):
        kept[storage_of(node)].append(node)
    for norm in graph.find_nodes(op="call_function", target=aten.native_layer_norm.default):
        norm.meta[_RESULTS] = {user.args[1]: user.name for user in norm.users}
    for storage, views in list(kept.items()):
        # The partitioner moves a gradient's own work to the forward pass, where that seems free.
        is_early = all(map(_private.is_backward, views))
        if storage in fixed or not (is_early or _pays(views)):
            continue
        sources = _sources(views, kept.keys() - {storage}, 1 / 2 if is_early else _MOST_TRADED)
        if sources is not None:
            for view in kept.pop(storage):
                if not is_early:
                    view.meta[_RECOMPUTED] = True
            for source in sources:
                kept[storage_of(source)].append(source)
                fixed.add(storage_of(source))
    return list(dict.fromkeys(node for views in kept.values() for node in views))


def _is_node(value: object) -> bool:
    return isinstance(value, fx.Node)


def _pays(views: list[fx.Node]) -> bool:
    products = [x for x in readers_of(views) if x.target in _PRODUCTS and _private.is_backward(x)]
    tensor = fake(views[0])
    operations = sum(operation_count(*map(fake, x.args[:2])) for x in products)
    return byte_count(tensor) * operations_per_byte(tensor) <= _MOST_SLOWDOWN * operations


def _sources(views: list[fx.Node], at_hand: set[int | None], share: float) -> list[fx.Node] | None:
    """What must be saved in their place, if that takes at most this share of their memory."""
    room = share * byte_count(fake(views[0]))
    sources, seen, stack = [], set(views), list(views)
    while stack:
        node = stack.pop()
        is_tuple = isinstance(fake(node), tuple | list)
        size = sum(map(byte_count, tensors_of(node)))
        if storage_of(node) is not None and storage_of(node) in at_hand:
            sources.append(node)
        elif size <= room and not is_tuple and node not in views and not is_view(node):
            sources.append(node)
            room -= size
        elif _is_cheap(node):
            stack += (x for x in node.all_input_nodes if x not in seen)
            seen.update(node.all_input_nodes)
        else:
            return None
    return sources


def _is_cheap(node: fx.Node) -> bool:
    tags = getattr(node.target, "tags", ())
    if _private.must_be_saved(node) or torch.Tag.nondeterministic_seeded in tags:
        return False
    is_elementwise = torch.Tag.pointwise in tags and _private.namespace_of(node.target) == "aten"
    return is_elementwise or is_view(node) or node.target in (*_CHEAP, operator.getitem)


def recompute_cheaply(backward: fx.Graph) -> None:
    _reuse_statistics(backward)
    _delay_weight_gradients(backward)


def _reuse_statistics(backward: fx.Graph) -> None:
    """A layer norm's means and scales were saved for its gradient, so it needs no sums again."""
    saved = {node.name: node for node in backward.find_nodes(op="placeholder")}
    for norm in backward.find_nodes(op="call_function", target=aten.native_layer_norm.default):
        mean, scale = (saved.get(norm.meta.get(_RESULTS, {}).get(i)) for i in (1, 2))
        if mean is None or scale is None or fake(mean).itemsize < 4:
            continue
        x, _, weight, bias, _ = norm.args
        steps = zip(_NORMALIZING, (mean, scale, weight, bias), strict=True)
        (result,) = norm.users
        with backward.inserting_before(norm):
            for op, operand in steps:
                x = x if operand is None else add_node(result, op, x, operand)
            x = add_node(result, aten._to_copy.default, x, dtype=fake(result).dtype)
        if all(map(same, fake(x).stride(), fake(result).stride())):
            result.replace_all_uses_with(x)
    backward.eliminate_dead_code(lambda x: x.is_impure() or not _is_cheap(x))


def _delay_weight_gradients(backward: fx.Graph) -> None:
    """A product that reads a recomputed value waits for the kernel that can make it on the side.

    That kernel needs the gradient of the value, which may come later in the graph.
    """
    for value in [x for x in backward.nodes if _RECOMPUTED in x.meta]:
        made = _recomputation(value)
        large = (x for x in made if _MOST_TRADED * byte_count(fake(value)) < _size(x))
        others = [x for x in readers_of(large) if _private.is_backward(x)]
        first = min((x for x in others if x.target not in _PRODUCTS), default=None)
        for product in sorted(x for x in readers_of([value]) if x.target in _PRODUCTS):
            if first is not None and product < first:
                _delay(product, first)


def _size(node: fx.Node) -> float:
    return sum(map(byte_count, tensors_of(node)))


def _recomputation(value: fx.Node) -> set[fx.Node]:
    found, stack = {value}, [value]
    while stack:
        operands = set(stack.pop().all_input_nodes) - found
        found |= operands
        stack += operands
    return found


def _delay(product: fx.Node, until: fx.Node) -> None:
    """With what uses it, provided that those are only views and casts."""
    moved, stack = set(), [product]
    while stack:
        moved.add(node := stack.pop())
        stack += (user for user in node.users if not until < user)
    passed = [x for x in product.graph.nodes if product < x < until]
    is_free = not any(_private.mutates(x.target) for x in passed) and until not in moved
    if is_free and all(x is product or _is_cheap(x) for x in moved):
        for node in sorted(moved):
            until.prepend(node)
