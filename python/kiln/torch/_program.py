"""A compiled FX graph, and the one request that fetches the kernels of several."""

import json
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._inductor.output_code import OutputCode

from kiln import _agent, _kiln, errors
from kiln._compiler import Kernel
from kiln._source import Source
from kiln.torch._codegen import Code
from kiln.torch._export import Request
from kiln.torch._placement import Placement
from kiln.torch._regions import Region, schedule
from kiln.torch._report import GraphReport, count_ops, history, op_node
from kiln.torch._runtime import GLOBALS

type Outcomes = dict[Request, Kernel | errors.Error]


class Plan(NamedTuple):
    """All that is kept of a graph, in a form that PyTorch's cache of traces can hold."""

    report: GraphReport
    constants: dict[str, Any]
    requests: list[Request]


class Planner:
    """Holds the FX graph until the compiler has accepted every region of it."""

    def __init__(self, kind: str, module: fx.GraphModule) -> None:
        self._kind = kind
        self._module = module
        self._refusals: dict[fx.Node, str] = {}
        self._regions: dict[Request, list[Region]] = {}

    def plan(self) -> Plan:
        placement = Placement(self._module.graph, self._refusals)
        steps = schedule(placement)
        code = Code(self._module, placement, steps)
        self._regions = code.requests
        regions = [step for step in steps if isinstance(step, Region)]
        graphs = [request.graph for request in code.requests]
        counts = count_ops(placement, regions)
        report = GraphReport(self._kind, *counts, len(regions), graphs, code.source)
        return Plan(report, code.constants, list(code.requests))

    def plan_without(self, refused: Mapping[Request, errors.Error]) -> Plan:
        for request, error in refused.items():
            if isinstance(error, errors.InternalError):
                warnings.warn(f"kiln leaves a region to ATen: {error}", stacklevel=1)
            elif not isinstance(error, errors.InvalidError):
                raise error
            nodes = (op_node(node) for region in self._regions[request] for node in region.nodes)
            self._refusals |= dict.fromkeys(nodes, f"the compiler refused its region: {error}")
        return self.plan()


class Program(OutputCode):  # type: ignore[misc]
    """What AOTAutograd calls, and caches. It runs once `link_waiting` has given it its kernels."""

    def __init__(self, planner: Planner) -> None:
        self._boxed_call = True
        start = time.perf_counter()
        self.plan = planner.plan()
        self._seconds = time.perf_counter() - start
        waiting.append((self, planner))

    def __call__(self, inputs: list[Any]) -> Any:
        if torch.autograd.profiler._is_profiler_enabled:
            return self._run_labelled(inputs)
        return self._run(inputs)

    def link(self, kernels: Sequence[Kernel], asked_at: float) -> None:
        name = f"{torch._guards.CompileContext.current_compile_id()} {self.plan.report.name}"
        code = compile(self.plan.report.source, f"<kiln {name}>", "exec")
        self._run = self._define(code, kernels)
        self._run_labelled = self._define(
            code, [_labelled(x, f"kiln::{name} {number}") for number, x in enumerate(kernels)]
        )
        report = replace(self.plan.report, name=name, keys=[kernel.key for kernel in kernels])
        report.origins = Counter(kernel.origin for kernel in kernels)
        report.seconds = self._seconds + time.perf_counter() - asked_at
        history.append(report)

    def prepare_for_serialization(self) -> None:
        """PyTorch calls this on a copy."""
        if any(map(callable, self.plan.constants.values())):
            raise BypassAOTAutogradCache("the graph holds a subgraph or a Python function")
        del self._run, self._run_labelled

    def post_compile(self, *_: Any) -> None:
        """PyTorch calls this on a hit in its cache."""
        self._seconds = 0
        waiting.append((self, None))

    def _define(self, code: CodeType, kernels: Sequence[Any]) -> Callable[[list[Any]], Any]:
        scope: dict[str, Any] = {f"_kernel{number}": x for number, x in enumerate(kernels)}
        scope |= GLOBALS | self.plan.constants
        exec(code, scope)
        run: Callable[[list[Any]], Any] = scope["run"]
        return run


waiting: list[tuple[Program, Planner | None]] = []
"""Programs that have no kernels yet. Dynamo's compile lock guards it."""


def link_waiting() -> None:
    """Asks for all their kernels at once. A region that the compiler refuses goes to ATen."""
    outcomes: Outcomes = {}
    while waiting:
        start = time.perf_counter()
        wanted = dict.fromkeys(x for program, _ in waiting for x in program.plan.requests)
        outcomes |= _fetch([request for request in wanted if request not in outcomes])
        program, planner = waiting[0]
        results = {request: outcomes[request] for request in program.plan.requests}
        refused = {key: x for key, x in results.items() if isinstance(x, errors.Error)}
        if not refused:
            program.link([x for x in results.values() if isinstance(x, Kernel)], start)
            del waiting[0]
        elif planner is not None:
            program.plan = planner.plan_without(refused)
        else:
            raise next(iter(refused.values()))


def _fetch(requests: Sequence[Request]) -> Outcomes:
    """One batch for each target."""
    batches = defaultdict(list)
    for request in requests:
        kind = "host" if request.gpu is None else "cuda"
        batches[_kiln.resolve_target(kind, request.gpu or 0)].append(request)
    outcomes: Outcomes = {}
    for target, batch in batches.items():
        jobs = [_agent.Job(Source(x.graph), json.loads(x.examples)) for x in batch]
        options = {"target": target, "server": None, "cache": True}
        replies = _agent.ask_each("compile", jobs, **options)
        for request, job, reply in zip(batch, jobs, replies, strict=True):
            outcomes[request] = (
                reply if isinstance(reply, Exception) else Kernel(job, options, reply)
            )
    return outcomes


def _labelled(kernel: Kernel, label: str) -> Callable[..., Any]:
    def launch(*tensors: Any, **options: Any) -> Any:
        with torch._C._profiler._RecordFunctionFast(label):
            return kernel(*tensors, **options)

    return launch
