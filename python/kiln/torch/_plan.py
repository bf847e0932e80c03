"""All that is kept of a traced pass."""

import json
from collections import Counter
from dataclasses import dataclass

import torch

from kiln import _agent, _kiln
from kiln._source import Source
from kiln.torch._gates import Gates
from kiln.torch._steps import Pass


@dataclass(frozen=True)
class Request:
    """What the compiler is asked for. It holds no FX names, so every layer of a model shares it."""

    graph: bytes
    examples: str  # As JSON, to be hashable.
    device: torch.device

    def job(self) -> _agent.Job:
        return _agent.Job(Source(self.graph), json.loads(self.examples))

    def target(self, name: str | None = None) -> str:
        kind = "cuda" if self.device.type == "cuda" else "host"
        return _kiln.resolve_target(name or kind, self.device.index or 0)


@dataclass(frozen=True)
class Capture:
    """What a CUDA graph needs to know of a pass. Inputs go by their positions in it."""

    obstacle: str  # Why none can replay it, or empty.
    static: set[int]  # They keep their addresses from call to call.
    written: set[int]


@dataclass(frozen=True)
class Plan:
    kind: str  # "forward", "backward", "inference", or the "body" of a higher-order op
    body: Pass
    requests: dict[Request, str]  # Each with the ops to blame for an index out of range.
    written: set[int]  # The positions of the arguments that a call writes.
    gates: Gates | None  # A backward pass has them.
    capture: Capture
    is_degraded: bool  # Whether it leaves to ATen what a later compile may accept.
    kiln_ops: Counter[str]
    aten_ops: Counter[tuple[str, str]]  # By op and reason.
