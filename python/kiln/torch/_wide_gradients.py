"""Makes the gradient of a very wide layer's output, such as a vocabulary's, a slice at a time.

This is for logits that the forward pass must hold, as when a model returns them. Their gradient is
as large, and would be alive just when a step's memory is at its peak.
"""

import functools

import torch
from torch import fx

from kiln.torch._placement import fake
from kiln.torch._products import TRANSIENT, chunk_count
from kiln.torch._regions import IN_TURN
from kiln.torch._rewrites import add_dense_copy, add_node, is_column_sum
from kiln.torch._sizes import byte_count
from kiln.torch._table import CASTS, is_view, readers_of

aten = torch.ops.aten

_FUSING = (
    *CASTS,
    *(aten.clone.default, aten.constant_pad_nd.default, aten.new_zeros.default),
    *(aten.slice_scatter.default, aten.scatter_add.default),
)
_MOST_SLICES = 4  # Each is a kernel to compile.
_SLICE_MULTIPLE = 256  # The widest tile of a product.


def slice_wide_gradients(backward: fx.Graph) -> None:
    products = backward.find_nodes(op="call_function", target=aten.mm.default)
    for gradient in dict.fromkeys(_untransposed(product.args[0]) for product in products):
        tensor, readers = fake(gradient), sorted(readers_of([gradient]))
        width = tensor.shape[1]
        # Only a GPU sums the slices' narrow products in f32.
        if not isinstance(width, int) or not (tensor.is_cuda or tensor.itemsize >= 4):
            continue
        if not all(_can_be_sliced(x, gradient) for x in readers):
            continue
        others = (x for each in readers for x in (each, *each.all_input_nodes[1:]))
        largest = max(byte_count(fake(x)) for x in others)
        count = chunk_count(tensor, largest)
        # Slicing keeps the logits alive beside the weight's gradient, so that must be small.
        if count == 1 or byte_count(tensor) < 2 * largest:
            continue
        if not (transients := _transients(gradient)):
            continue
        if (early := _views_before(readers)) is None:
            continue
        step = -(-width // (min(count, _MOST_SLICES) * _SLICE_MULTIPLE)) * _SLICE_MULTIPLE
        with backward.inserting_before(readers[-1]):
            wholes = _slice(gradient, readers, range(0, width, step))
        for view in early:
            readers[-1].prepend(view)
        for reader, whole in zip(readers, wholes, strict=True):
            reader.replace_all_uses_with(whole)
            backward.erase_node(reader)
        for node in transients:
            node.meta[TRANSIENT] = True
        return


def _untransposed(matrix: fx.Node) -> fx.Node:
    return matrix.all_input_nodes[0] if matrix.target is aten.t.default else matrix


def _can_be_sliced(reader: fx.Node, gradient: fx.Node) -> bool:
    """Whether it is a linear layer's gradient: of its input, its weight or its bias."""
    if is_column_sum(reader):
        return reader.args[0] is gradient
    if reader.target is not aten.mm.default:
        return False
    left, right = reader.args
    return _untransposed(left) is gradient and right is not gradient and right not in gradient.users


def _transients(gradient: fx.Node) -> set[fx.Node]:
    """The large values that it is made from, provided that all of them follow from saved ones."""
    least = byte_count(fake(gradient)) // 8
    found, stack = set(), [gradient]
    while stack:
        node = stack.pop()
        is_large = isinstance(fake(node), torch.Tensor) and byte_count(fake(node)) >= least
        if node in found or node.op == "placeholder" or not is_large:
            continue
        is_elementwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
        if not (is_elementwise or is_view(node) or node.target in _FUSING):
            return set()
        found.add(node)
        stack += node.all_input_nodes
    return set() if all(map(is_view, found)) else found


def _views_before(readers: list[fx.Node]) -> list[fx.Node] | None:
    """What uses their results before the last of them. None if that is more than views."""
    found: set[fx.Node] = set()
    stack = list(readers)
    while stack:
        users = {user for user in stack.pop().users if not readers[-1] < user} - found
        found |= users
        stack += users
    return sorted(found) if all(map(is_view, found)) else None


def _slice(gradient: fx.Node, readers: list[fx.Node], starts: range) -> list[fx.Node]:
    """Returns what takes each reader's place."""
    add = functools.partial(add_node, readers[-1])
    parts: dict[fx.Node, list[fx.Node]] = {reader: [] for reader in readers}
    for start in starts:
        ends = start, min(start + starts.step, starts.stop)
        piece = add_dense_copy(readers[-1], add(aten.slice.Tensor, gradient, 1, *ends))
        piece.meta[IN_TURN] = True
        for reader in readers:
            left, right, *rest = reader.args
            if is_column_sum(reader):
                part = add(reader.target, piece, right, *rest)
            elif left is not gradient:
                part = add(aten.mm.default, add(aten.t.default, piece), right)
            elif fake(gradient).itemsize < 4:
                part = add(
                    aten.mm.dtype, piece, add(aten.slice.Tensor, right, 0, *ends), torch.float32
                )
            else:
                part = add(aten.mm.default, piece, add(aten.slice.Tensor, right, 0, *ends))
            parts[reader].append(part)

    def whole(reader: fx.Node) -> fx.Node:
        if is_column_sum(reader) or reader.args[0] is not gradient:
            return add(aten.cat.default, parts[reader], -1 if is_column_sum(reader) else 0)
        total = functools.reduce(functools.partial(add, aten.add.Tensor), parts[reader])
        return add(aten._to_copy.default, total, dtype=fake(reader).dtype)

    return list(map(whole, readers))
