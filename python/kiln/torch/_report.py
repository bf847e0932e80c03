"""What went to kiln, what stayed in ATen, and why."""

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from kiln.torch import _private
from kiln.torch._placement import Placement
from kiln.torch._regions import Region


@dataclass
class GraphReport:
    """One graph that PyTorch traced."""

    name: str
    """Such as "0/0 backward": Dynamo's frame and compile, then the pass."""
    kiln_ops: Counter[str]
    aten_ops: Counter[tuple[str, str]]
    """By op and reason."""
    regions: int
    graphs: list[bytes]
    """Each kernel's graph, as JSON for `kiln explain`."""
    source: str
    """The Python code that calls the kernels and ATen."""
    keys: list[str] = field(default_factory=list)
    """Each kernel's key in the caches."""
    origins: Counter[str] = field(default_factory=Counter)
    """Where the kernels came from. Regions that are alike share one."""
    seconds: float = 0
    """kiln's part of the compile: planning, and waiting for a batch if this graph led it."""

    def __str__(self) -> str:
        origins = ", ".join(f"{count} {origin}" for origin, count in self.origins.most_common())
        ours = ", ".join(f"{count} {op}" for op, count in self.kiln_ops.most_common())
        lines = [
            f"{self.name}: {self.kiln_ops.total()} ops in {self.regions} regions "
            f"(kernels: {origins or 'none'}), {self.aten_ops.total()} in ATen",
            *([f"  kiln  {ours}"] if ours else []),
            *(f"  ATen  {count} {op}: {why}" for (op, why), count in self.aten_ops.most_common()),
        ]
        return "\n".join(lines)


class Report(list[GraphReport]):
    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "kiln has compiled no graph for PyTorch"


history = Report()


def report(clear: bool = False) -> Report:
    """Every graph that this process has compiled. `clear` starts the next report afresh."""
    graphs = Report(history)
    if clear:
        history.clear()
    return graphs


def count_ops(
    placement: Placement, regions: Sequence[Region]
) -> tuple[Counter[str], Counter[tuple[str, str]]]:
    ours = dict.fromkeys(op_node(node) for region in regions for node in region.nodes)
    inlined = [x for x in placement.values if x not in placement.views and placement.is_inlined(x)]
    theirs = [
        (_name(node.target), reason)
        for node, reason in placement.reasons.items()
        if node.op == "call_function" and node.target is not operator.getitem
    ]
    return Counter(_name(node.target) for node in ours | dict.fromkeys(inlined)), Counter(theirs)


def indexing_ops(placement: Placement, regions: Sequence[Region]) -> str:
    """The ops that check indices, under the names that they had before PyTorch decomposed them."""
    nodes = (node for region in regions for node in region.nodes if placement.checks_indices(node))
    return ", ".join(sorted({_name(_private.original_op(node)) for node in nodes}))


def op_node(node: fx.Node) -> fx.Node:
    """The call that gives the node, which may be one of several results."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def _name(target: Any) -> str:
    op = getattr(target, "overloadpacket", target)
    return str(getattr(op, "__name__", op))
