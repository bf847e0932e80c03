"""Spells a region as a kiln graph."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from kiln import _source
from kiln.builder import GraphBuilder, Value
from kiln.torch._extents import Extents
from kiln.torch._placement import Placement, fake
from kiln.torch._plan import Request
from kiln.torch._regions import Region
from kiln.torch._sizes import example, expression, hint, memory_order, row_major_strides, symbols_of
from kiln.torch._table import Tensor, post_order


class Wrapped(NamedTuple):
    """An integer as an i64. PyTorch takes those up to 2^64 - 1 too, and keeps their bits."""

    number: sympy.Expr


type Scalar = fx.Node | sympy.Expr | Wrapped


class Export:
    """A region's request, and the `inputs` and `scalars` that a launch passes."""

    def __init__(self, placement: Placement, region: Region) -> None:
        self.inputs: list[fx.Node] = []
        self.scalars: list[Scalar] = []
        self.device: torch.device = fake(region.nodes[0]).device
        self._placement = placement
        self._members = set(region.nodes)
        self._g = GraphBuilder(check=False)
        self._examples: list[dict[str, Any]] = []

        values = post_order([placement.values[node] for node in region.nodes], self._operands)
        tensors = (x for x in values if isinstance(x, Tensor) and not self._operands(x))
        sizes = (size for x in tensors for size in x.shape if isinstance(size, torch.SymInt))
        self._extents = Extents({expression(x): hint(x) for x in sizes}, self._slot)
        for symbol, size in self._extents.hints.items():
            self._g.hint(symbol, size)
        copies: dict[Value, Value] = {}
        for value in values:
            operands = [copies[x] for x in self._operands(value)]
            if not isinstance(value, Tensor):
                copies[value] = self._apply(value, operands)
            else:
                copies[value] = operands[0] if operands else self._input(value)
        for number, node in enumerate(region.outputs):
            order = memory_order(fake(node)) or list(range(fake(node).dim()))
            self._g.output(f"out{number}", copies[placement.values[node]].permute(order))
        graph = _source.read(self._g).data
        self.request = Request(graph, json.dumps(self._examples), self.device)

    def _operands(self, value: Value) -> Sequence[Value]:
        """A tensor has its own translation as an operand, if the region works it out."""
        placement = self._placement
        if not isinstance(value, Tensor):
            return placement.sketch.definitions[value][1]
        is_foreign_view = value.fake.device != self.device and value.node in placement.views
        if value.node in self._members or (
            placement.is_inlined(value.node) and not is_foreign_view
        ):
            return [placement.values[value.node]]
        return []

    def _apply(self, value: Value, operands: Sequence[Value]) -> Value:
        op, _, attributes = self._placement.sketch.definitions[value]
        if op == "runtime_scalar":
            number = expression(attributes["slot"])
            source = self._placement.floats.get(number, number)
            slot = self._slot(Wrapped(number) if value.dtype == "i64" else source)
            return self._g.scalar(slot, value.dtype)
        spelled = {name: self._spell(attribute) for name, attribute in attributes.items()}
        may_differ = op == "reshape" and self._placement.sizes.merged & symbols_of(
            attributes["shape"]
        )
        if op == "guarded_reshape" or may_differ:
            # kiln matches extents as polynomials, but checks a slice's length only at launch.
            flat = operands[0].reshape([-1])
            return flat.slice(0, 0, {"mul": [1, *spelled["shape"]]}).reshape(spelled["shape"])
        return self._g.op(op, *operands, **spelled)

    def _input(self, tensor: Tensor) -> Value:
        if tensor.fake.device != self.device:
            return self._g.scalar(self._slot(tensor.node), tensor.dtype)
        sizes, strides = list(map(example, tensor.shape)), tensor.fake.stride()
        if self._placement.is_computed(tensor.node) and memory_order(tensor.fake) is None:
            strides = row_major_strides(sizes)
        self.inputs.append(tensor.node)
        self._examples.append(
            {
                "dtype": tensor.dtype,
                "shape": sizes,
                "strides": list(map(example, strides)),
                "varying": [bool(symbols_of([stride])) for stride in strides],
            }
        )
        return self._g.input(f"in{len(self.inputs) - 1}", tensor.dtype, self._spell(tensor.shape))

    def _slot(self, source: Scalar) -> int:
        if source not in self.scalars:
            self.scalars.append(source)
        return self.scalars.index(source)

    def _spell(self, attribute: Any) -> Any:
        if isinstance(attribute, list | tuple):
            return [self._spell(item) for item in attribute]
        if isinstance(attribute, torch.SymInt):
            return self._extents.spell(expression(attribute))
        return attribute
