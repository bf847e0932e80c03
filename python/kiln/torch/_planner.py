"""Makes the plan of a traced pass."""

import operator
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from kiln import errors
from kiln.torch import _private
from kiln.torch._capture import describe_capture, written_inputs
from kiln.torch._lowering import Lowering
from kiln.torch._partition import written_arguments
from kiln.torch._placement import Placement
from kiln.torch._plan import Plan, Request
from kiln.torch._regions import Region, schedule
from kiln.torch._unused_outputs import add_gates
from kiln.torch._writes import write_in_place

_warned: set[Request] = set()


class Planner:
    """Holds the FX graph until the compiler has accepted every region of it."""

    def __init__(self, kind: str, module: fx.GraphModule) -> None:
        self._kind = kind
        self._module = module
        self._gates = add_gates(module.graph) if kind == "backward" else None
        self._written = {x for x in written_arguments(module.graph) if isinstance(x, int)}
        self._written_inputs = written_inputs(module.graph)
        self._writes = write_in_place(module.graph, kind)
        self._refusals: dict[fx.Node, str] = {}
        self._regions: dict[Request, list[Region]] = {}

    def plan(self) -> Plan:
        placement = Placement(self._module.graph, self._refusals, self._writes)
        items = schedule(placement)
        lowering = Lowering(self._module, placement, items)
        self._regions = lowering.requests
        flags = len(self._gates.flags) if self._gates else 0
        return Plan(
            self._kind,
            lowering.body,
            {request: _indexing_ops(placement, x) for request, x in self._regions.items()},
            self._written,
            self._gates,
            describe_capture(self._kind, placement, self._written_inputs, flags),
            bool(self._refusals),
            *_count_ops(placement, [item for item in items if isinstance(item, Region)]),
        )

    def plan_without(self, refused: Mapping[Request, errors.Error]) -> Plan:
        for request, error in refused.items():
            if not isinstance(error, errors.InternalError | errors.InvalidError):
                raise error
            if request not in _warned:
                _warned.add(request)
                warnings.warn(f"kiln leaves a region to ATen: {error}", stacklevel=1)
            nodes = (_op_node(node) for region in self._regions[request] for node in region.nodes)
            self._refusals |= dict.fromkeys(nodes, f"the compiler refused its region: {error}")
        return self.plan()


def _count_ops(
    placement: Placement, regions: Sequence[Region]
) -> tuple[Counter[str], Counter[tuple[str, str]]]:
    ours = dict.fromkeys(_op_node(node) for region in regions for node in region.nodes)
    inlined = [x for x in placement.values if x not in placement.views and placement.is_inlined(x)]
    theirs = [
        (_name(node.target), reason)
        for node, reason in placement.reasons.items()
        if node.op == "call_function" and node.target is not operator.getitem
    ]
    return Counter(_name(node.target) for node in ours | dict.fromkeys(inlined)), Counter(theirs)


def _indexing_ops(placement: Placement, regions: Sequence[Region]) -> str:
    """The ops that check indices, under the names that they had before PyTorch decomposed them."""
    nodes = (node for region in regions for node in region.nodes if placement.checks_indices(node))
    return ", ".join(sorted({_name(_private.original_op(node)) for node in nodes}))


def _op_node(node: fx.Node) -> fx.Node:
    """The call that gives the node, which may be one of several results."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def _name(target: Any) -> str:
    op = getattr(target, "overloadpacket", target)
    return str(getattr(op, "__name__", op))
