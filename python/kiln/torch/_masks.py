"""Changes the masks of attention in Dynamo's graph, so that it gets a faster kernel."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from kiln.torch import _private
from kiln.torch._mask_patterns import Pattern, could_have_pattern, noted, read
from kiln.torch._sdpa_calls import add_method, attention_calls, change_call
from kiln.torch._sizes import same
from kiln.torch._written import Written

_ROW_BY_ROW = (operator.and_, operator.or_, torch.where, "expand", "to")


def fold_attention_masks(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Turns a mask that is causal whatever the data are into `is_causal`, and drops an idle one.

    Models build such a mask while they are traced, where in eager mode they would look at it and
    pass `is_causal`. That lets attention skip half of its scores. The mask may be an argument, if
    an earlier graph built it.
    """
    calls = list(_masked_calls(module))
    if not calls:
        return
    constants = _Constants(module, inputs)
    pattern = functools.cache(constants.pattern)
    for node, given in calls:
        mask = given["attn_mask"]
        if not (found := pattern(mask)):
            continue
        is_causal = found.hides_future or given.get("is_causal", False)
        changes = {"attn_mask": None, "is_causal": is_causal}
        # In eager mode, a model that has no use for a mask passes none, and draws as this will.
        if change_call(node, given, changes, redraws=not found.hides_future):
            constants.guard(mask)
    module.recompile()


def pattern_results(module: fx.GraphModule) -> dict[int, Pattern]:
    """The masks that a graph builds for later ones, by their positions among its results."""
    results = module.graph.output_node().args[0]
    candidates = {
        position: x
        for position, x in enumerate(results if isinstance(results, tuple | list) else ())
        if isinstance(x, fx.Node) and could_have_pattern(_private.example_value(x))
    }
    if not candidates:
        return {}
    constants = _Constants(module, ())
    return {
        position: found for position, x in candidates.items() if (found := constants.pattern(x))
    }


def noting(compiled: Callable[..., Any], masks: Mapping[int, Pattern]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        results = compiled(*arguments)
        for position, mask in masks.items():
            mask.note_on(results[position])
        return results

    return _private.standing_for(compiled, run) if masks else compiled


def reshape_attention_masks(module: fx.GraphModule) -> None:
    """On a GPU, fused kernels need a mask that is dense along the keys, and like a short one."""
    calls = [x for x in _masked_calls(module) if _private.example_value(x[1]["query"]).is_cuda]
    if not calls:
        return
    constants = _Constants(module, ())
    is_one_row = functools.cache(constants.is_same_for_all_queries)
    for node, given in calls:
        mask = given["attn_mask"]
        with module.graph.inserting_before(node):
            if _private.example_value(mask).dim() > 1 and is_one_row(mask):
                mask = add_method(mask, "narrow", -2, 0, 1)
            if _private.example_value(mask).dim() and _is_broadcast(mask, -1):
                mask = add_method(mask, "contiguous")
        change_call(node, given, {"attn_mask": mask})
    module.recompile()


def _is_broadcast(node: fx.Node, axis: int) -> bool:
    return same(_private.example_value(node).stride(axis), 0)


def _masked_calls(module: fx.GraphModule) -> Iterator[tuple[fx.Node, dict[str, Any]]]:
    return (x for x in attention_calls(module) if isinstance(x[1].get("attn_mask"), fx.Node))


class _Constants:
    """Works out the tensors that nothing writes, and that depend on no input but a noted mask."""

    def __init__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> None:
        self._module = module
        self._written = Written(module.graph)
        placeholders = module.graph.find_nodes(op="placeholder")
        # In a later call, any argument that is written may be a view of the mask.
        is_writing = any(node in self._written for node in placeholders)
        self._given = {
            node: (x, note)
            for node, x in zip(placeholders, () if is_writing else inputs, strict=False)
            if could_have_pattern(_private.example_value(node))
            and _private.can_guard(node)
            and (note := noted(x))
        }
        self._guarded: set[fx.Node] = set()

    def pattern(self, wanted: fx.Node) -> Pattern | None:
        if wanted in self._given:
            return self._given[wanted][1] if self._needed(wanted) else None
        value = self._evaluate(wanted)
        return None if value is None else read(value)

    def is_same_for_all_queries(self, node: fx.Node) -> bool:
        """As a mask of padding is, though a model may have joined it with one of all positions."""
        tensor = _private.example_value(node)
        if not isinstance(tensor, torch.Tensor) or tensor.dim() < 2:
            return True
        if tensor.requires_grad or same(tensor.numel(), 0) or node in self._written:
            return False
        if same(tensor.shape[-2], 1) or _is_broadcast(node, -2):
            return True
        if (value := self._evaluate(node)) is not None:
            with _private.real_tensors():
                return bool(value.eq(value[..., :1, :]).all())
        operands = node.all_input_nodes
        return node.target in _ROW_BY_ROW and all(map(self.is_same_for_all_queries, operands))

    def _evaluate(self, wanted: fx.Node) -> torch.Tensor | None:
        needed = self._needed(wanted)
        if not needed:
            return None
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        for node in needed:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(copies[wanted])
        run = fx.Interpreter(self._module, graph=graph).run
        masks = [self._given[node][0] for node in needed if node in self._given]
        value = _private.run_if_repeatable(functools.partial(run, *masks))
        traced = _private.example_value(wanted)
        is_as_traced = type(value) is torch.Tensor and value.dtype == traced.dtype
        return value if is_as_traced and value.shape == traced.shape else None

    def guard(self, wanted: fx.Node) -> None:
        """Has Dynamo check the arguments that it comes from."""
        for node in (self._given.keys() & self._needed(wanted)) - self._guarded:
            _private.guard_argument(node, self._given[node][1].describes, "is the same mask")
            self._guarded.add(node)

    def _needed(self, wanted: fx.Node) -> list[fx.Node]:
        """The nodes that make it, in order, or none if it is not a constant."""
        needed, stack = set(), [wanted]
        while stack:
            node = stack.pop()
            is_known = node in self._given or node.op.startswith(("call_f", "call_me"))
            if not is_known or node in self._written:
                return []
            needed.add(node)
            stack += set(node.all_input_nodes) - needed
        return sorted(needed)
