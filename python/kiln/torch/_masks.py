"""Changes the masks of attention in Dynamo's graph, so that it gets a faster kernel."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from kiln.torch import _private
from kiln.torch._placement import dense_storage
from kiln.torch._sdpa_calls import attention_calls, change_call
from kiln.torch._sizes import same


def fold_attention_masks(module: fx.GraphModule) -> None:
    """Turns a mask that depends on no input, and is causal, into `is_causal`.

    Models build such a mask while they are traced, where in eager mode they would look at it and
    pass `is_causal`. That lets attention skip half of its scores.
    """
    calls = list(_masked_calls(module))
    if not calls:
        return
    constants = _Constants(module)
    is_causal = functools.cache(lambda mask: _is_causal(constants.evaluate(mask)))
    for node, given in calls:
        if is_causal(given["attn_mask"]):
            change_call(node, given, {"attn_mask": None, "is_causal": True})
    module.recompile()


def densify_attention_masks(module: fx.GraphModule) -> None:
    """On a GPU, a mask that is broadcast along the keys rules out every fused attention kernel."""
    for node, given in _masked_calls(module):
        mask = given["attn_mask"]
        tensor = _private.example_value(mask)
        is_broadcast = tensor.is_cuda and tensor.dim() > 0 and same(tensor.stride(-1), 0)
        if is_broadcast and given.get("dropout_p", 0) == 0:  # Another kernel would draw otherwise.
            with module.graph.inserting_before(node):
                dense = module.graph.call_method("contiguous", (mask,))
            _private.set_example_value(dense, tensor.contiguous())
            node.replace_input_with(mask, dense)
            module.recompile()


def _masked_calls(module: fx.GraphModule) -> Iterator[tuple[fx.Node, dict[str, Any]]]:
    return (x for x in attention_calls(module) if isinstance(x[1].get("attn_mask"), fx.Node))


def _is_causal(mask: torch.Tensor | None) -> bool:
    if mask is None or mask.dim() < 2 or not 1 < mask.shape[-1] == mask.shape[-2]:
        return False
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:-2])]
    with _private.real_tensors():
        kept = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril_()
        if mask.dtype == torch.bool:
            return bool(mask.eq(kept).all())
        return bool(torch.where(kept, mask == 0, mask <= torch.finfo(mask.dtype).min).all())


class _Constants:
    """Works out the tensors that depend on no input, and that nothing writes."""

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._is_written: dict[int | None, bool] = defaultdict(bool)  # By storage.
        for node in module.graph.nodes:
            if (storage := _storage_of(node)) is not None:
                self._is_written[storage] |= _private.may_be_written(node)

    def evaluate(self, wanted: fx.Node) -> torch.Tensor | None:
        needed, stack = set(), [wanted]
        while stack:
            node = stack.pop()
            if not node.op.startswith(("call_f", "call_me")) or self._is_written[_storage_of(node)]:
                return None
            needed.add(node)
            stack += set(node.all_input_nodes) - needed
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in sorted(needed):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(copies[wanted])
        value = _private.run_if_repeatable(fx.Interpreter(self._module, graph=graph).run)
        traced = _private.example_value(wanted)
        is_as_traced = type(value) is torch.Tensor and value.dtype == traced.dtype
        return value if is_as_traced and value.shape == traced.shape else None


def _storage_of(node: fx.Node) -> int | None:
    return dense_storage(_private.example_value(node))
