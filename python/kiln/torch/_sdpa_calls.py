"""The calls of `scaled_dot_product_attention` in Dynamo's graph, and which changes they allow."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from kiln.torch import _private

type Arguments = dict[str, Any]

_ATTENTION = torch.nn.functional.scaled_dot_product_attention
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def attention_calls(module: fx.GraphModule) -> Iterator[tuple[fx.Node, Arguments]]:
    for node in module.graph.find_nodes(op="call_function", target=_ATTENTION):
        yield node, dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs


def change_call(node: fx.Node, given: Arguments, changes: Arguments) -> bool:
    """The changes must keep its meaning. They are dropped if its kernel would change for the worse.

    Another kernel may lay out its result otherwise, which later views rely on, and its dropout
    would draw another mask.
    """
    try:
        (old, strides), (new, new_strides) = _rehearse(given), _rehearse(given | changes)
    except RuntimeError:  # No kernel that the program allows takes these arguments.
        return False
    may_differ = new and given.get("dropout_p", 0) == 0
    if is_changed := bool(strides == new_strides and (old == new or may_differ)):
        node.args, node.kwargs = (), given | changes
    return is_changed


def _rehearse(arguments: Arguments) -> tuple[list[str], str]:
    """The fused kernel that PyTorch would pick, if any, and the strides of the result."""
    fakes = fx.map_arg(arguments, _private.example_value)
    with fakes["query"].fake_mode, _private.without_saving_hooks():
        ops, result = _private.ops_called_by(lambda: _ATTENTION(**fakes))
    return [op for op in ops if "attention" in op], str(result.stride())
