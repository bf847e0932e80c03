"""Spells a region as a kiln graph."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from kiln import _source
from kiln.builder import GraphBuilder, Value
from kiln.torch._placement import Placement, fake
from kiln.torch._regions import Region
from kiln.torch._sizes import Size, example, expression, memory_order, row_major_strides, symbols_of
from kiln.torch._table import DTYPES, Tensor

_SIZES_PER_CARRIER = 7


class Request(NamedTuple):
    """What the compiler is asked for. It holds no FX names, so every layer of a model shares it."""

    graph: bytes
    examples: str  # As JSON, to be hashable.
    gpu: int | None


class Export:
    """A region's request, and what a launch passes: `inputs`, then `carriers`, and `scalars`.

    kiln binds a symbol only from an input's shape. A symbol that no input shows rides on a carrier,
    an empty tensor of shape [0, sizes...].
    """

    def __init__(self, placement: Placement, region: Region) -> None:
        self.inputs: list[fx.Node] = []
        self.carriers: list[list[sympy.Expr]] = []
        self.scalars: list[fx.Node | sympy.Expr] = []
        self.device: torch.device = fake(region.nodes[0]).device
        self._placement = placement
        self._g = GraphBuilder()
        self._copies: dict[Value, Value] = {}
        self._members: dict[fx.Node, Value] = {}
        self._symbols: dict[sympy.Expr, str] = {}
        self._shown: set[str] = set()
        self._examples: list[dict[str, Any]] = []

        for node in region.nodes:
            self._members[node] = self._copy(placement.values[node])
        for number, node in enumerate(region.outputs):
            order = memory_order(fake(node)) or list(range(fake(node).dim()))
            self._g.output(f"out{number}", self._members[node].permute(order))
        self._add_carriers()
        graph = _source.read(self._g).data
        self.request = Request(graph, json.dumps(self._examples), self.device.index)

    def _copy(self, value: Value) -> Value:
        if value not in self._copies:
            is_operand = isinstance(value, Tensor)
            self._copies[value] = self._operand(value) if is_operand else self._apply(value)
        return self._copies[value]

    def _apply(self, value: Value) -> Value:
        op, operands, attributes = self._placement.sketch.definitions[value]
        if op == "runtime_scalar":
            return self._scalar(expression(attributes["slot"]), value.dtype)
        spelled = {name: self._spell(attribute) for name, attribute in attributes.items()}
        if op == "guarded_reshape" or (op == "reshape" and self._is_guarded(attributes["shape"])):
            # kiln matches extents as polynomials, but checks a slice's length only at launch.
            flat = self._copy(operands[0]).reshape([-1])
            return flat.slice(0, 0, {"mul": [1, *spelled["shape"]]}).reshape(spelled["shape"])
        return self._g.op(op, *map(self._copy, operands), **spelled)

    def _is_guarded(self, shape: Sequence[Size]) -> bool:
        sides = (side for equality in self._placement.equalities for side in equality)
        return any(side.free_symbols & symbols_of(shape) for side in sides)

    def _operand(self, tensor: Any) -> Value:
        node, placement = tensor.node, self._placement
        if node in self._members:
            return self._members[node]
        is_foreign = tensor.fake.device != self.device
        if placement.is_inlined(node) and not (is_foreign and node in placement.views):
            return self._copy(placement.values[node])
        if is_foreign:
            return self._scalar(node, tensor.dtype)
        sizes, strides = list(map(example, tensor.shape)), tensor.fake.stride()
        if placement.is_computed(node) and memory_order(tensor.fake) is None:
            strides = row_major_strides(sizes)
        self.inputs.append(node)
        shape = self._spell(tensor.shape)
        return self._input(DTYPES[tensor.fake.dtype], shape, sizes, list(map(example, strides)))

    def _input(self, dtype: str, shape: list[Any], sizes: list[int], strides: list[int]) -> Value:
        self._shown.update(extent for extent in shape if isinstance(extent, str))
        self._examples.append({"dtype": dtype, "shape": sizes, "strides": strides})
        return self._g.input(f"in{len(self._examples) - 1}", dtype, shape)

    def _scalar(self, source: fx.Node | sympy.Expr, dtype: str) -> Value:
        if source not in self.scalars:
            self.scalars.append(source)
        return self._g.scalar(self.scalars.index(source), dtype)

    def _spell(self, attribute: Any) -> Any:
        if isinstance(attribute, list | tuple):
            return [self._spell(item) for item in attribute]
        if isinstance(attribute, torch.SymInt):
            return self._extent(expression(attribute).subs(self._placement.equalities))
        return attribute

    def _extent(self, size: sympy.Expr) -> Any:
        """What is not a polynomial, such as a rounded quotient, becomes a symbol of its own."""
        if size.is_Integer:
            return int(size)
        if (size.is_Add or size.is_Mul) and all(term.is_integer for term in size.args):
            return {"add" if size.is_Add else "mul": [self._extent(term) for term in size.args]}
        if size.is_Pow and size.exp.is_Integer and size.exp > 0:
            return {"mul": [self._extent(size.base)] * int(size.exp)}
        return self._symbols.setdefault(size, f"n{len(self._symbols)}")

    def _add_carriers(self) -> None:
        hidden = [size for size, name in self._symbols.items() if name not in self._shown]
        for first in range(0, len(hidden), _SIZES_PER_CARRIER):
            sizes = hidden[first : first + _SIZES_PER_CARRIER]
            self.carriers.append(sizes)
            self._input("u8", [0, *map(self._symbols.get, sizes)], [0] * (len(sizes) + 1), [])
