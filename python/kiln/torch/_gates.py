"""Tells a backward pass, as it runs, which of the forward pass's outputs the loss has used."""

import functools
import threading
import weakref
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
        gates, unused, zeros = vars(_announced).pop("unused", (self, set(), {}))
        if gates is not self:
            unused, zeros = set(), {}
        for place, tangent in zeros.items():
            inputs[place] = tangent
        inputs += [_flag(not sources <= unused) for sources in self.flags]
        gradients = backward(inputs)
        if not unused:
            return gradients
        pairs = zip(gradients, self.gradients, strict=True)
        return [None if sources <= unused else x for x, sources in pairs]

    def watch(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """Only a hook on autograd's node sees that a tangent is missing."""

        def run(*arguments: Any) -> Any:
            results = compiled(*arguments)
            node = results[self.outputs[0]].grad_fn
            slots = {i: results[i].output_nr for i in self.outputs if results[i].grad_fn is node}
            if isinstance(node, torch.autograd.function.BackwardCFunction):
                is_plain = all(
                    i in slots and type(results[i]) is torch.Tensor for i in self.outputs
                )
                hook = functools.partial(self._announce, weakref.ref(node), slots, is_plain)
                node.register_prehook(hook)
            return results

        return _private.standing_for(compiled, run)

    def _announce(
        self,
        node: Callable[[], Any],
        slots: dict[int, int],
        is_plain: bool,
        tangents: Sequence[torch.Tensor | None],
    ) -> None:
        unused = {i for i, at in slots.items() if tangents[at] is None}
        zeros = {}
        if unused and is_plain and self.places:
            # Autograd would fill a whole tensor, as large as a language model's logits.
            node().set_materialize_grads(False)
            places = dict(zip(self.outputs, self.places, strict=True))
            zeros = {places[i]: _private.zero_tangent(node(), slots[i]) for i in unused}
        _announced.unused = self, unused, zeros


@functools.cache
def _flag(value: bool) -> torch.Tensor:
    """On the host, so that a GPU's kernel takes it as a launch scalar."""
    return torch.tensor(value, device="cpu")
