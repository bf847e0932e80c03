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
    """Those on plain tensors with heads."""
    for node in module.graph.find_nodes(op="call_function", target=_ATTENTION):
        given = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        tensors = [_private.example_value(given[x]) for x in _PARAMETERS[:4] if given.get(x)]
        if all(map(_private.is_plain_fake, tensors)) and tensors[0].dim() > 2:
            yield node, given


def change_call(node: fx.Node, given: Arguments, changes: Arguments, redraws: bool = False) -> bool:
    """The changes must keep its meaning. They are dropped if its kernel would change for the worse.

    Another kernel's dropout draws another mask, which `redraws` allows if the old one is not fused.
    It may also lay out its result otherwise, which later views rely on.
    """
    try:
        (old, traced), (new, result) = _rehearse(node, given), _rehearse(node, given | changes)
    except RuntimeError:  # No kernel that the program allows takes these arguments.
        return False
    may_differ = new and (given.get("dropout_p", 0) == 0 or (redraws and not old))
    if not (old == new or may_differ) or str(result.shape) != str(traced.shape):
        return False
    if str(result.stride()) != str(traced.stride()) and not _is_laid_out_afresh(node):
        if not traced.is_contiguous():
            return False
        with node.graph.inserting_after(node):
            dense = add_method(node, "contiguous")
        node.replace_all_uses_with(dense, lambda user: user is not dense)
    node.args, node.kwargs = (), given | changes
    return True


def fused_kernel(node: fx.Node, given: Arguments) -> list[str]:
    """The one that PyTorch would pick, if any."""
    try:
        return _rehearse(node, given)[0]
    except RuntimeError:  # The graph itself may choose among the kernels.
        return []


def add_method(tensor: fx.Node, name: str, *args: Any) -> fx.Node:
    """A call at the graph's insertion point."""
    node = tensor.graph.call_method(name, (tensor, *args))
    _private.set_example_value(node, getattr(_private.example_value(tensor), name)(*args))
    return node


def _is_laid_out_afresh(node: fx.Node) -> bool:
    return all(
        (user.target == "contiguous" and not user.kwargs)
        or (user.target in ("transpose", "permute") and _is_laid_out_afresh(user))
        for user in node.users
    )


def _rehearse(node: fx.Node, arguments: Arguments) -> tuple[list[str], torch.Tensor]:
    """The fused kernel that PyTorch would pick, if any, and the result."""
    fakes, dtype = (
        dict(fx.map_arg(arguments, _private.example_value)),
        _private.example_value(node).dtype,
    )
    with fakes["query"].fake_mode, _private.without_saving_hooks():
        # The graph may enter autocast before the call.
        fakes |= {x: fakes[x].to(dtype) for x in _PARAMETERS[:4] if _is_float(fakes.get(x))}
        ops, result = _private.ops_called_by(lambda: _ATTENTION(**fakes))
    return [op for op in ops if "attention" in op], result


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
