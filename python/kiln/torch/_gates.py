"""Tells a backward pass, as it runs, which of the forward pass's outputs the loss has used."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kiln.torch import _private

type Outputs = frozenset[int]  # By their positions in Dynamo's graph.

_announced = threading.local()


@dataclass(eq=False)
class Gates:
    """How a backward pass depends on which outputs are used."""

    outputs: list[int] = field(default_factory=list)  # Those that have a tangent.
    places: list[int] = field(default_factory=list)  # Of those, among the inputs, if all are plain.
    flags: list[Outputs] = field(default_factory=list)  # Each is a last input: whether any is used.
    gradients: list[Outputs] = field(default_factory=list)  # Each is None unless any is used.

    def run(self, backward: Callable[[list[Any]], Any], inputs: list[Any]) -> Any:
        gates, unused, zeros = vars(_announced).pop("unused", (None, None, None))
        if gates is not self:
            inputs += [_flag(True)] * len(self.flags)
            return backward(inputs)
        for place, tangent in zeros.items():
            inputs[place] = tangent
        inputs += [_flag(not sources <= unused) for sources in self.flags]
        pairs = zip(backward(inputs), self.gradients, strict=True)
        return [None if sources <= unused else x for x, sources in pairs]

    def watch(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Only a hook on autograd's node sees that a tangent is missing."""
        hook: Callable[..., None] | None = None

        def run(*arguments: Any) -> Any:
            nonlocal hook
            results = compiled(*arguments)
            node = results[self.outputs[0]].grad_fn
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                hook = hook or self._hook(node, results)
                node.register_prehook(hook)
            return results

        return _private.standing_for(compiled, run)

    def _hook(self, node: Any, results: Sequence[Any]) -> Callable[..., None]:
        """One serves every call, since the trace settles each output's type and slot."""
        slots = {i: results[i].output_nr for i in self.outputs if results[i].grad_fn is node}
        is_plain = all(i in slots and type(results[i]) is torch.Tensor for i in self.outputs)
        places = dict(zip(self.outputs, self.places, strict=False)) if is_plain else {}

        def announce(tangents: Sequence[torch.Tensor | None]) -> None:
            unused = {i for i, at in slots.items() if tangents[at] is None}
            if not unused:
                vars(_announced).clear()
                return
            zeros = {}
            if places and (running := _private.running_node()):
                # Autograd would fill a whole tensor, as large as a language model's logits.
                running.set_materialize_grads(False)
                zeros = {places[i]: _private.zero_tangent(running, slots[i]) for i in unused}
            _announced.unused = self, unused, zeros

        return announce


@functools.cache
def _flag(value: bool) -> torch.Tensor:
    """On the host, so that a GPU's kernel takes it as a launch scalar."""
    return torch.tensor(value, device="cpu")
