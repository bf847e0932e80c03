"""Decides for each node of an FX graph whether kiln or ATen runs it."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from kiln.builder import Value
from kiln.torch import (  # noqa: F401 (they fill TABLE)
    _elementwise,
    _fp8,
    _indexing,
    _layout,
    _pooling,
    _private,
    _reductions,
    _resizing,
)
from kiln.torch._aliasing import dense_storage
from kiln.torch._products import LEFT_TO_VENDOR, TRANSIENT
from kiln.torch._sizes import (
    SYMBOLIC,
    SizeNames,
    expression,
    geometry,
    memory_order,
    same,
    symbols_of,
)
from kiln.torch._table import (
    CASTS,
    DTYPES,
    TABLE,
    VIEWS,
    Call,
    Sketch,
    Tensor,
    Unsupported,
    post_order,
    require,
    retyped,
    table_key,
)

aten = torch.ops.aten

_MAX_RANK = 8
_COPIES = (*CASTS, aten.clone.default)
_VENDORS_OPS = re.compile(r"mm$|convolution|attention")

type Symbols = dict[sympy.Symbol, tuple[fx.Node, tuple[Any, ...]]]


def fake(node: fx.Node) -> Any:
    return node.meta.get("val")


def is_update(node: fx.Node) -> bool:
    return node.target is aten.copy_.default


def storage_of(node: fx.Node) -> int | None:
    return dense_storage(fake(node))


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    values = fake(node) if isinstance(fake(node), tuple | list) else [fake(node)]
    return [x for x in values if isinstance(x, torch.Tensor) and not x.is_nested]


class Placement:
    """Each node is a graph input, a number that the inputs give, an op for ATen, or translated.

    A translated node is a view, which costs nothing and is repeated wherever it is used, or it is
    computed by a region. An op with several results is translated at its getitem nodes.
    """

    def __init__(
        self, graph: fx.Graph, refusals: Mapping[fx.Node, str], writes: set[fx.Node]
    ) -> None:
        self.nodes: list[fx.Node] = list(graph.nodes)
        self.position = {node: position for position, node in enumerate(self.nodes)}
        self.sketch = Sketch()
        self.sizes = SizeNames(
            size for node in self.nodes for x in tensors_of(node) for size in x.shape
        )
        # Each with the node that shows it, and what to ask of that node, such as ("size", 1).
        self.symbols: Symbols = {}
        # The same for sizes that depend on data, which are known only once their node has run.
        self.late_symbols: Symbols = {}
        self.floats: dict[sympy.Expr, fx.Node] = {}  # The first node of each float that varies.
        self.prologue: dict[fx.Node, None] = {}  # Arithmetic on floats, which runs before all else.
        self.values: dict[fx.Node, Value] = {}
        self.views: set[fx.Node] = set()
        self.reasons: dict[fx.Node, str] = {}  # Why ATen runs each of its nodes.
        self._writes = writes
        self._tensors: dict[fx.Node, Tensor] = {}
        self._tuples: dict[fx.Node, tuple[Value | None, ...]] = {}

        for node in graph.find_nodes(op="placeholder"):
            self._bind_symbols(node, self.symbols)
        for node in self.nodes:
            if self._is_float_of_inputs(node):
                self._add_float(node)
            elif node.op != "placeholder" and not self.is_number(node):
                try:
                    require(node not in refusals, refusals.get(node, ""))
                    require(node not in writes, "it writes in place")
                    self._translate(node)
                except Unsupported as reason:
                    self.reasons[node] = str(reason)
                except GuardOnDataDependentSymNode:
                    self.reasons[node] = "its translation depends on data"
                if node in self.reasons and isinstance(fake(node), torch.Tensor | torch.SymInt):
                    self._bind_symbols(node, self.late_symbols)
        self._keep_sparse_layouts()
        self.barriers = {node for node in self.reasons if _private.mutates(node.target)} | writes
        self._repeated = {node for node in self.values if self._is_cheaper_to_repeat(node)}
        self._repeated -= {self.base(x) for node in writes for x in node.all_input_nodes}

    def is_number(self, node: fx.Node) -> bool:
        """Whether the node is a number that is known as soon as a run starts."""
        if isinstance(fake(node), torch.SymFloat):
            return node in self.prologue
        return isinstance(fake(node), SYMBOLIC) and symbols_of([fake(node)]) <= self.symbols.keys()

    def is_computed(self, node: fx.Node) -> bool:
        return node in self.values and node not in self.views

    def is_inlined(self, node: fx.Node) -> bool:
        """Whether every region that uses the node works it out afresh."""
        return node in self.views or node in self._repeated

    def checks_indices(self, node: fx.Node) -> bool:
        parts = (
            x for x in post_order([self.values[node]], self._own_parts) if not isinstance(x, Tensor)
        )
        return any(self.sketch.definitions[x][2].get("oob") == "error" for x in parts)

    def base(self, node: fx.Node) -> fx.Node:
        while node in self.views:
            node = node.all_input_nodes[0]
        return node

    def reads(self, node: fx.Node) -> list[fx.Node]:
        """The nodes that must have been computed for this one."""
        if node in self.reasons:
            found = [self.base(x) for x in node.all_input_nodes if not self.is_number(x)]
        else:
            tensors = (
                x for x in post_order([self.values[node]], self._parts) if isinstance(x, Tensor)
            )
            found = [x.node for x in tensors if not self.is_inlined(x.node)]
        return list(dict.fromkeys(found))

    def _parts(self, value: Value) -> Sequence[Value]:
        if not isinstance(value, Tensor):
            return self.sketch.definitions[value][1]
        return [self.values[value.node]] if self.is_inlined(value.node) else []

    def _bind_symbols(self, node: fx.Node, symbols: Symbols) -> None:
        value = fake(node)
        sources: list[tuple[Any, tuple[Any, ...]]] = []
        if isinstance(value, SYMBOLIC):
            sources = [(value, ())]
        elif isinstance(value, torch.Tensor) and value.layout == torch.strided:
            queries = [(name, axis) for name in ("size", "stride") for axis in range(value.dim())]
            sources = list(zip(geometry(value), [*queries, ("storage_offset",)], strict=True))
        for number, query in sources:
            is_symbol = isinstance(number, SYMBOLIC) and expression(number).is_Symbol
            if is_symbol and not self._is_known([number]):
                symbols[expression(number)] = node, query

    def _is_known(self, numbers: Iterable[Any]) -> bool:
        return all(x in self.symbols or x in self.late_symbols for x in symbols_of(numbers))

    def _is_float_of_inputs(self, node: fx.Node) -> bool:
        """Dynamo passes a float that varies as a tensor on the host, which the graph reads back."""
        if not isinstance(fake(node), torch.SymFloat):
            return False
        if node.target is aten._local_scalar_dense.default:
            source = node.all_input_nodes[0]
            is_written = any(x in self._writes and x < node for x in source.users)
            return bool(fake(source).is_cpu and source.op == "placeholder" and not is_written)
        return all(map(self.is_number, node.all_input_nodes))

    def _add_float(self, node: fx.Node) -> None:
        """Python works these out, since SymPy would reorder the arithmetic."""
        self.prologue[node] = None
        self.floats.setdefault(expression(fake(node)), node)
        self._bind_symbols(node, self.symbols)

    def _translate(self, node: fx.Node) -> None:
        if node.target is operator.getitem and node.args[0] in self._tuples:
            part = self._tuples[node.args[0]][node.args[1]]
            if part is not None and fake(node) is not None:
                self.values[node] = retyped(part, fake(node).dtype)
            return
        key = table_key(node)
        if key not in TABLE:
            require(not _VENDORS_OPS.search(str(key)), LEFT_TO_VENDOR)
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            raise Unsupported(
                "it draws from PyTorch's generator" if is_random else "no translation"
            )
        is_tuple = isinstance(fake(node), tuple | list)
        results = [x for x in fake(node) if x is not None] if is_tuple else [fake(node)]
        for result in results:
            self._check(result)
        require(bool(results) and not node.kwargs.get("pin_memory"), "no plain result")
        require(not is_tuple or all(memory_order(x) is not None for x in results), "gaps in memory")
        if is_update(node):
            self._check_update(node)

        tensors = (x for each in (node, *node.all_input_nodes) for x in tensors_of(each))
        if any(x.dtype in _fp8.DTYPES for x in tensors):
            require(key in VIEWS or node.target in _COPIES, "fp8, of which kiln takes only casts")

        call = Call(self.sketch, node, results[0], self.sizes.of(results[0].shape))
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: self._operand(x, call))
        value = TABLE[key](call, *args, **kwargs)
        if isinstance(value, tuple):
            self._tuples[node] = value
            return
        self.values[node] = retyped(value, call.dtype)
        if key in VIEWS:
            self.views.add(node)

    def _check(self, tensor: Any) -> None:
        require(isinstance(tensor, torch.Tensor), "an operand that is not a tensor")
        is_plain = tensor.layout == torch.strided and not (tensor.is_neg() or tensor.is_nested)
        require(is_plain and not _private.is_zero_tensor(tensor), "a tensor that is not plain")
        require(tensor.device.type in ("cpu", "cuda"), f"a tensor on {tensor.device.type}")
        require(tensor.dtype in DTYPES, f"a tensor of {tensor.dtype}")
        require(tensor.dim() <= _MAX_RANK, f"more than {_MAX_RANK} axes")
        require(self._is_known(geometry(tensor)), "a size that no tensor shows")
        require(not any(same(size, 0) for size in tensor.shape), "an empty tensor")

    def _operand(self, node: fx.Node, call: Call) -> Any:
        if isinstance(fake(node), SYMBOLIC):
            is_size = isinstance(fake(node), torch.SymInt) and self._is_known([fake(node)])
            require(is_size or self.is_number(node), "a number that depends on data")
            if not symbols_of([fake(node)]) and fake(node).node.hint is not None:
                return fake(node).node.hint  # A guard has fixed it.
        if isinstance(fake(node), (*SYMBOLIC, int, float)):
            return fake(node)
        if node not in self._tensors:
            self._check(fake(node))
            self._tensors[node] = Tensor(self.sketch, node, self.sizes.of(fake(node).shape))
        tensor = self._tensors[node]
        is_launch_scalar = tensor.rank == 0 and tensor.fake.device.type == "cpu"
        require(tensor.fake.device == call.device or is_launch_scalar, "a move between devices")
        return tensor

    def _check_update(self, node: fx.Node) -> None:
        """A region writes an input after all else, so nothing may wait for the new value."""
        target = node.all_input_nodes[0]
        later = [x for x in target.users if self.position[x] > self.position[node]]
        is_last = all(x.op == "output" for x in (*later, *node.users))
        require(target.op == "placeholder" and is_last, "a write that later ops read")
        require(memory_order(fake(target)) is not None, "gaps in memory")

    def _keep_sparse_layouts(self) -> None:
        """kiln writes only dense tensors, and ATen must be given the strides that were traced."""
        seen_by_aten: set[fx.Node] = set()
        for node in reversed(self.nodes):
            if node in seen_by_aten and self.is_computed(node) and memory_order(fake(node)) is None:
                del self.values[node]
                self.reasons[node] = "gaps in memory"
            if node in self.reasons:
                seen_by_aten.update(self.reads(node))

    def _is_cheaper_to_repeat(self, node: fx.Node) -> bool:
        if TRANSIENT in node.meta:
            return True
        if node.target in CASTS and not self.barriers:
            source, result = fake(node.all_input_nodes[0]), fake(node)
            return bool(source.itemsize < result.itemsize and source.device == result.device)
        parts = post_order([self.values[node]], self._own_parts)
        return not is_update(node) and not any(isinstance(x, Tensor) for x in parts)

    def _own_parts(self, value: Value) -> Sequence[Value]:
        return [] if isinstance(value, Tensor) else self._parts(value)
