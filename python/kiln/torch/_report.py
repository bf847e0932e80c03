"""What went to kiln and what stayed in ATen, why, and where a start's time went."""

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kiln import _agent

if TYPE_CHECKING:  # It would import Dynamo.
    from kiln.torch._plan import Request


@dataclass
class GraphReport:
    """One graph that PyTorch traced."""

    name: str
    """Such as "0/0 backward": Dynamo's frame and compile, then the pass."""
    kiln_ops: Counter[str]
    aten_ops: Counter[tuple[str, str]]
    """By op and reason."""
    regions: int
    _requests: "list[Request]" = field(repr=False)
    source: str
    """The Python code that calls the kernels and ATen."""
    keys: list[str] = field(default_factory=list)
    """Each kernel's key in the caches."""
    origins: Counter[str] = field(default_factory=Counter)
    """Where the kernels came from. Regions that are alike share one."""
    seconds: float = 0
    """kiln's part of the compile: planning, and waiting for a batch if this graph led it."""
    trace: str = ""
    """Where the trace came from, or why this process made it. A backward pass has none."""
    trace_key: str = ""
    """The trace's key in the caches, if it has one."""
    phases: dict[str, float] = field(default_factory=dict)
    """Seconds in each phase of the compile, for both passes. A backward pass has none."""
    cuda_graphs: str = ""
    """If the mode asks for them, whether both passes are replayed, or why not."""

    @property
    def graphs(self) -> list[bytes]:
        """Each kernel's graph, as JSON."""
        return [request.graph for request in self._requests]

    def explain(self, number: int, target: str | None = None) -> str:
        """What `kiln.explain` says of one of those graphs, at the strides that it is given."""
        request = self._requests[number]
        reply = _agent.ask("explain", request.job(), target=request.target(target), server=None)
        return reply.payload.decode()

    def __str__(self) -> str:
        origins = ", ".join(f"{count} {origin}" for origin, count in self.origins.most_common())
        ours = ", ".join(f"{count} {op}" for op, count in self.kiln_ops.most_common())
        lines = [
            f"{self.name}: {self.kiln_ops.total()} ops in {self.regions} regions "
            f"(kernels: {origins or 'none'}), {self.aten_ops.total()} in ATen",
            *([f"  trace {self.trace}"] if self.trace else []),
            *([f"  time  {_spell_times(self.phases)}"] if self.phases else []),
            *([f"  CUDA graphs {self.cuda_graphs}"] if self.cuda_graphs else []),
            *([f"  kiln  {ours}"] if ours else []),
            *(f"  ATen  {count} {op}: {why}" for (op, why), count in self.aten_ops.most_common()),
        ]
        return "\n".join(lines)


class Report(list[GraphReport]):
    def __str__(self) -> str:
        lines = list(map(str, self)) or ["kiln has compiled no graph for PyTorch"]
        if sum(bool(graph.phases) for graph in self) > 1:
            lines.append(f"in all: {_spell_times(self.phases)}")
        return "\n".join(lines)

    @property
    def phases(self) -> dict[str, float]:
        """Seconds in each phase, over all the graphs."""
        names = dict.fromkeys(name for graph in self for name in graph.phases)
        return {name: sum(graph.phases.get(name, 0) for graph in self) for name in names}


def _spell_times(phases: dict[str, float]) -> str:
    parts = ", ".join(f"{seconds:.2f} {name}" for name, seconds in phases.items())
    return f"{sum(phases.values()):.2f} s ({parts})"


history = Report()


def report(clear: bool = False) -> Report:
    """Every graph that this process has compiled. `clear` starts the next report afresh."""
    graphs = Report(history)
    if clear:
        history.clear()
    return graphs
