"""Finds what a CUDA graph needs to know of a pass, and whether one can replay it."""

import torch
from torch import fx

from kiln.torch import _private
from kiln.torch._placement import Placement, is_update, tensors_of
from kiln.torch._plan import Capture

_READS_DATA = frozenset([torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape])
# The other higher-order ops choose what to run on the host, or set the random state.
_CAPTURED_CALLERS = ("auto_functionalized", "flex_attention", "invoke_subgraph", "triton_kernel")


def written_inputs(graph: fx.Graph) -> set[int]:
    targets = {node.args[0] for node in graph.nodes if is_update(node)}
    return {i for i, node in enumerate(graph.find_nodes(op="placeholder")) if node in targets}


def describe_capture(kind: str, placement: Placement, written: set[int], flags: int) -> Capture:
    """The last `flags` inputs are on the host, and each setting of them gets its own graph."""
    inputs = [node for node in placement.nodes if node.op == "placeholder"]
    inputs = inputs[: len(inputs) - flags]
    if kind == "backward":  # What the forward pass saved stays where its graph put it.
        static = {i for i, node in enumerate(inputs) if not _private.is_tangent(node)}
    else:
        static = set(_private.static_inputs()) if kind != "body" else set()
    return Capture(_obstacle(placement, inputs), static, written)


def _obstacle(placement: Placement, inputs: list[fx.Node]) -> str:
    devices = _devices([*inputs, *placement.nodes[-1].all_input_nodes])
    if len(devices) != 1 or devices.pop().type != "cuda":
        return "its tensors and varying floats are not all on one GPU"
    for node in placement.reasons:
        if node.op == "call_function" and not _can_be_captured(node):
            return f"a CUDA graph cannot hold {node.name}"
    return ""


def _can_be_captured(node: fx.Node) -> bool:
    """What the host works out is a constant, since no input is there."""
    if _private.is_higher_order(node.target):
        if not any(name in _private.name_of(node.target) for name in _CAPTURED_CALLERS):
            return False
        return not any(_private.is_unsafe_in_graph(x) for x in node.args if _private.is_op(x))
    tags = set(getattr(node.target, "tags", ()))
    devices = {device.type for device in _devices([node, *node.all_input_nodes])}
    if "cpu" in devices:
        return devices == {"cpu"} and torch.Tag.nondeterministic_seeded not in tags
    has_known_size = node.target is torch.ops.aten.index.Tensor and not _has_mask(node)
    return (has_known_size or not tags & _READS_DATA) and not _private.breaks_capture(node)


def _has_mask(node: fx.Node) -> bool:
    indices = (x for index in node.all_input_nodes[1:] for x in tensors_of(index))
    return any(x.dtype in (torch.bool, torch.uint8) for x in indices)


def _devices(nodes: list[fx.Node]) -> set[torch.device]:
    return {x.device for node in nodes for x in tensors_of(node) if not x.is_meta}
