"""Changes to an FX graph before its nodes are placed."""

import operator
from typing import Any

import torch
from torch import fx

from kiln.torch import _private
from kiln.torch._placement import fake, storage_of, tensors_of
from kiln.torch._products import ALIGNMENT_BYTES, is_pipelined
from kiln.torch._sizes import example, has_order, same
from kiln.torch._table import overflows, readers_of
from kiln.torch._written import Written

aten = torch.ops.aten

_SAME_NAMES = """abs add addcdiv addcmul clamp_max clamp_min div exp lerp log mul neg pow reciprocal
    rsqrt sign sqrt sub zero"""
_PER_TENSOR = {
    getattr(aten, f"_foreach_{name}"): getattr(aten, name) for name in _SAME_NAMES.split()
} | {
    aten._foreach_copy: aten.copy.default,
    aten._foreach_maximum: aten.clamp_min,
    aten._foreach_minimum: aten.clamp_max,
    aten._foreach_norm: aten.linalg_vector_norm,
}

_MASKED_FILLS = ("masked_fill", "masked_fill_", torch.masked_fill)

# Below this many uses of each element, copying an operand costs more than alignment gains.
_LEAST_PADDED_EXTENT = 128


def check_one_hot_classes(module: fx.GraphModule) -> None:
    """PyTorch traces `one_hot` as a comparison, which gives a bad class a row of zeros."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=torch.nn.functional.one_hot):
        given = dict(zip(("tensor", "num_classes"), node.args, strict=False)) | node.kwargs
        classes, count = given.get("tensor", given.get("input")), given.get("num_classes", -1)
        if count == -1:
            continue
        with graph.inserting_before(node):
            sides = (graph.call_method(op, (classes, x)) for op, x in (("ge", 0), ("lt", count)))
            are_valid = graph.call_method("all", (graph.call_function(operator.and_, (*sides,)),))
            message = "one_hot: a class is negative, or not below num_classes"
            graph.call_function(_private.assert_async, (are_valid, message))
        module.recompile()


def check_masked_fills(module: fx.GraphModule) -> None:
    """PyTorch traces `masked_fill` as a `where`, which takes -1e9 in f16 for -inf."""
    parts = (part for part in module.modules() if isinstance(part, fx.GraphModule))
    for node in (node for part in parts for node in part.graph.nodes):
        if node.op.startswith("call_") and node.target in _MASKED_FILLS:
            value = node.kwargs.get("value", node.args[-1] if node.args else None)
            dtype = getattr(_private.example_value(node), "dtype", None)
            if dtype and overflows(value, dtype):
                raise RuntimeError(f"masked_fill: {value} cannot become a {dtype} without overflow")


def keep_gaps_between_windows(module: fx.GraphModule) -> None:
    """PyTorch traces a write through `unfold` as one that zeroes all that no window covers."""
    for part in (x for x in module.modules() if isinstance(x, fx.GraphModule)):
        if not (unfolds := part.graph.find_nodes(op="call_method", target="unfold")):
            continue
        written = Written(part.graph)
        for node in [x for x in unfolds if x in written]:
            with part.graph.inserting_before(node):
                windows = part.graph.call_function(_windows, node.args, node.kwargs)
            windows.meta.update(node.meta)
            node.replace_all_uses_with(windows)
            part.graph.erase_node(node)
            part.recompile()


def _windows(x: torch.Tensor, dimension: int, size: int, step: int) -> torch.Tensor:
    windows = x.unfold(dimension, size, step)
    return x.as_strided(windows.shape, windows.stride()) if step >= size else windows


def unroll_foreach(graph: fx.Graph) -> None:
    """Gives each tensor of an optimizer's list ops a node of its own, without tracing again."""
    for node in list(graph.nodes):
        op = _PER_TENSOR.get(getattr(node.target, "overloadpacket", None))
        takes_value = op in (aten.addcdiv, aten.addcmul)
        if op is None or (takes_value and _private.overload_name(node.target) == "Tensor"):
            continue
        if any(user.target is not operator.getitem for user in node.users):
            continue
        for user in list(node.users):
            args = [x[user.args[1]] if isinstance(x, list | tuple) else x for x in node.args]
            kwargs = dict(node.kwargs)
            if takes_value and len(args) == 4:
                kwargs["value"] = args.pop()
            if op is aten.linalg_vector_norm and len(args) == 3:
                kwargs["dtype"] = args.pop()
            with graph.inserting_before(node):
                single = graph.call_function(op, tuple(args), kwargs)
            single.meta.update(user.meta)
            user.replace_all_uses_with(single)
            graph.erase_node(user)
        graph.erase_node(node)


def respell_strided_views(graph: fx.Graph) -> None:
    """PyTorch's own formulas use `as_strided` to set the strides of axes of 1, which is a view."""
    inputs = set(map(storage_of, graph.find_nodes(op="placeholder")))
    for node in graph.find_nodes(op="call_function", target=aten.as_strided.default):
        x, shape, *_ = node.args
        if storage_of(x) not in inputs and _are_alike_in_memory(fake(x), fake(node)):
            node.target, node.args, node.kwargs = aten.view.default, (x, shape), {}


def _are_alike_in_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return same(a.numel(), b.numel()) and all(has_order(x, [*range(x.dim())]) for x in (a, b))


def align_products(graph: fx.Graph) -> None:
    """Pads large products on a GPU, such as one by a vocabulary of 50,257, to aligned sizes.

    The padding fuses into whatever makes the operands, and the cropping into what reads the result.
    """
    for node in [x for x in graph.nodes if x.target in (aten.mm.default, aten.addmm.default)]:
        *biases, a, b = node.args
        sizes, result = (*fake(a).shape, fake(b).shape[1]), fake(node)
        if not result.is_cuda or result.dtype not in (torch.float16, torch.bfloat16):
            continue
        step = ALIGNMENT_BYTES // result.itemsize
        # Only the extents that some matrix is contiguous along matter.
        inner = {1 - _is_transposed(a), 2 - _is_transposed(b), 2}
        m, k, n = (
            -size % step if axis in inner and isinstance(size, int) else 0
            for axis, size in enumerate(sizes)
        )
        if m + k + n == 0 or min(map(example, sizes)) < _LEAST_PADDED_EXTENT:
            continue
        # A result that the caller gets would be copied to crop it. kiln's product needs no padding.
        if is_pipelined(fake(a), fake(b)) and any(x.op == "output" for x in readers_of([node])):
            continue
        if node.kwargs or any(fake(bias).shape != result.shape[1:] for bias in biases):
            continue
        with graph.inserting_before(node):
            biases = [add_node(node, aten.constant_pad_nd.default, bias, [0, n]) for bias in biases]
            product = add_node(node, node.target, *biases, _pad(node, a, m, k), _pad(node, b, k, n))
            for axis, extra in enumerate((m, n)):
                if extra:
                    product = add_node(
                        node, aten.slice.Tensor, product, axis, 0, result.shape[axis]
                    )
            if n:
                product = add_node(node, aten.clone.default, product)
        node.replace_all_uses_with(product)
        graph.erase_node(node)
    graph.eliminate_dead_code()


def _is_transposed(matrix: fx.Node) -> bool:
    return example(fake(matrix).stride(0)) < example(fake(matrix).stride(1))


def _pad(like: fx.Node, matrix: fx.Node, rows: int, columns: int) -> fx.Node:
    """Pads under any transposes, so that products that share a matrix share its padded copy."""
    if rows == columns == 0:
        return matrix
    is_flipped = False
    while matrix.target is aten.t.default:
        matrix, is_flipped = matrix.all_input_nodes[0], not is_flipped
    pads = [0, rows, 0, columns] if is_flipped else [0, columns, 0, rows]
    padded = add_node(like, aten.constant_pad_nd.default, matrix, pads)
    for total in [x for x in matrix.users if is_column_sum(x) and like < x and not pads[3]]:
        with total.graph.inserting_before(total):  # A bias's gradient, which can then join it.
            sums = add_node(total, total.target, padded, *total.args[1:])
            cropped = add_node(total, aten.slice.Tensor, sums, -1, 0, fake(matrix).shape[1])
            total.replace_all_uses_with(add_node(total, aten.clone.default, cropped))
        total.graph.erase_node(total)
    return add_node(like, aten.t.default, padded) if is_flipped else padded


def is_column_sum(node: fx.Node) -> bool:
    return node.target is aten.sum.dim_IntList and node.args[1] == [0] and not node.kwargs


def add_node(like: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    """A call at the graph's insertion point, with the tags of `like`."""
    node = like.graph.call_function(op, args, kwargs)
    node.meta.update({key: x for key, x in like.meta.items() if key not in ("desc", "tensor_meta")})
    with tensors_of(like)[0].fake_mode:
        node.meta["val"] = op(*fx.map_arg(args, fake), **kwargs)
    return node


def add_dense_copy(like: fx.Node, node: fx.Node) -> fx.Node:
    return add_node(like, aten.clone.default, node, memory_format=torch.contiguous_format)
