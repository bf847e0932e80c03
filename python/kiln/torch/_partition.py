"""Splits the joint graph into its two passes, and so decides what is saved.

PyTorch's partitioner saves as little as it can, and has the backward pass recompute the rest. That
is right only if the recomputation would give the same values again.
"""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from kiln.torch import _private
from kiln.torch._channels_last import keep_channels_last
from kiln.torch._convolutions import simplify_convolutions
from kiln.torch._placement import fake, is_update, storage_of
from kiln.torch._recompute import recompute_cheaply, save_less, save_less_for_pools
from kiln.torch._rewrites import add_node, align_products, respell_strided_views
from kiln.torch._wide_gradients import slice_wide_gradients

type Arguments = Mapping[int | str | None, Any]


def partition(
    arguments: Arguments,
    joint: fx.GraphModule,
    *args: Any,
    num_fwd_outputs: int,
    static_lifetime_input_indices: list[int] | None = None,
    **kwargs: Any,
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """`arguments` has the call's tensors by position, and the module's by name."""
    inputs = joint.graph.find_nodes(op="placeholder")
    volatile = _volatile_storages(joint.graph, arguments)
    suit_vendors(joint.graph)
    save_less_for_pools(joint.graph)
    forward, backward = _private.min_cut_partition(
        joint,
        *args,
        draws=[node for node in joint.graph.nodes if _may_draw(node)],
        revise=functools.partial(save_less, result_count=num_fwd_outputs),
        num_fwd_outputs=num_fwd_outputs,
        # Those that are listed count as free to save.
        static_lifetime_input_indices=[
            i for i in static_lifetime_input_indices or () if storage_of(inputs[i]) not in volatile
        ],
        **kwargs,
    )
    _save_copies(forward.graph, num_fwd_outputs, volatile)
    slice_wide_gradients(backward.graph)
    recompute_cheaply(backward.graph)
    forward.recompile()
    backward.recompile()
    return forward, backward


def suit_vendors(graph: fx.Graph) -> None:
    """Lays tensors out as the vendors' libraries like them. Both passes must agree on that."""
    respell_strided_views(graph)
    keep_channels_last(graph)
    simplify_convolutions(graph)
    align_products(graph)


def written_arguments(graph: fx.Graph) -> set[int | str | None]:
    in_graph = {_private.argument_of(x.all_input_nodes[0]) for x in graph.nodes if is_update(x)}
    return (in_graph | _private.arguments_written_afterwards(graph)) - {None}


def _may_draw(node: fx.Node) -> bool:
    """Random ops, and those that may hide one."""
    if _private.is_op(node.target) and _private.namespace_of(node.target) in ("aten", "prims"):
        return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return _private.is_op(node.target) or _private.is_higher_order(node.target)


def _volatile_storages(joint: fx.Graph, arguments: Arguments) -> set[int | None]:
    """The inputs whose memory may hold something else by the time of the backward pass.

    Those are the ones that the graph writes, and the buffers and parameters that eager mode would
    not keep. The caller is free to write these, and often does so unseen, through `data`.
    """
    written = written_arguments(joint)
    kept: set[int | None] = set()
    written_later: set[int | None] = set()
    for node in joint.nodes:
        reads_data = not isinstance(fake(node), torch.SymInt) and node.op != "output"
        if reads_data and (_private.is_backward(node) or _private.is_checkpointed(node)):
            kept.update(map(storage_of, node.all_input_nodes))
        if is_update(node) and _private.is_backward(node):
            written_later.add(storage_of(node.all_input_nodes[0]))
    volatile = set()
    for node in joint.find_nodes(op="placeholder"):
        name = _private.argument_of(node)
        given = arguments.get(name)
        is_state = isinstance(given, torch.Tensor) and (
            isinstance(given, torch.nn.Parameter) or not given.requires_grad
        )
        if name in written or (is_state and storage_of(node) not in kept):
            volatile.add(storage_of(node))
    return volatile - written_later - {None}


def _save_copies(forward: fx.Graph, result_count: int, volatile: set[int | None]) -> None:
    output = forward.output_node()
    values = list(output.args[0])
    first_op = next(node for node in forward.nodes if node.op != "placeholder")
    for position, saved in enumerate(values[result_count:], start=result_count):
        if isinstance(saved, fx.Node) and storage_of(saved) in volatile:
            with forward.inserting_before(first_op if saved.op == "placeholder" else saved.next):
                values[position] = add_node(saved, torch.ops.aten.clone.default, saved)
    output.args = (tuple(values),)
