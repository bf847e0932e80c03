"""A compiled FX graph, and the one request that fetches the kernels of several."""

import functools
import json
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any, ClassVar, NamedTuple, Self

from torch import fx

from kiln import _agent, _kiln, errors
from kiln._compiler import Kernel
from kiln._source import Source
from kiln.torch import _private
from kiln.torch._codegen import Code
from kiln.torch._export import Request
from kiln.torch._partition import written_arguments
from kiln.torch._placement import Placement
from kiln.torch._regions import Region, schedule
from kiln.torch._report import GraphReport, count_ops, history, indexing_ops, op_node
from kiln.torch._runtime import GLOBALS
from kiln.torch._trace_cache import is_library_code, source_digest
from kiln.torch._unused_outputs import Gates, add_gates

type Outcomes = dict[Request, Kernel | errors.Error]

_warned: set[Request] = set()


class Plan(NamedTuple):
    """All that is kept of a graph, in a form that PyTorch's cache of traces can hold."""

    report: GraphReport
    constants: dict[str, Any]
    requests: dict[Request, str]  # Each with the ops to blame for an index out of range.
    written: set[int]  # The positions of the arguments that a call writes.
    gates: Gates | None  # A backward pass has them.
    is_degraded: bool  # Whether it leaves to ATen what a later compile may accept.

    @property
    def is_portable(self) -> bool:
        """Whether another process may use it."""
        code = [x for x in self.constants.values() if callable(x)]
        has_subgraph = any(
            isinstance(x, fx.GraphModule) or _private.is_higher_order(x) for x in code
        )
        return not (self.is_degraded or has_subgraph) and all(map(is_library_code, code))


class RefusedPlan(errors.InternalError):
    """A stored plan needs a kernel that cannot be had now."""


class Planner:
    """Holds the FX graph until the compiler has accepted every region of it."""

    def __init__(self, kind: str, module: fx.GraphModule) -> None:
        self._kind = kind
        self._module = module
        self._gates = add_gates(module.graph) if kind == "backward" else None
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
        requests = {request: indexing_ops(placement, x) for request, x in code.requests.items()}
        written = {x for x in written_arguments(self._module.graph) if isinstance(x, int)}
        return Plan(report, code.constants, requests, written, self._gates, bool(self._refusals))

    def plan_without(self, refused: Mapping[Request, errors.Error]) -> Plan:
        for request, error in refused.items():
            if not isinstance(error, errors.InternalError | errors.InvalidError):
                raise error
            if request not in _warned:
                _warned.add(request)
                warnings.warn(f"kiln leaves a region to ATen: {error}", stacklevel=1)
            nodes = (op_node(node) for region in self._regions[request] for node in region.nodes)
            self._refusals |= dict.fromkeys(nodes, f"the compiler refused its region: {error}")
        return self.plan()


class Program(_private.OutputCode):  # type: ignore[misc]
    """What AOTAutograd calls, and stores. It runs once a batch has given it its kernels."""

    def __init__(self, plan: Plan, seconds: float = 0) -> None:
        self._boxed_call = True
        self.plan = plan
        self._seconds = seconds

    def __call__(self, inputs: list[Any]) -> Any:
        run = self._run_labelled if _private.is_profiling() else self._run
        if self.plan.gates:
            run = functools.partial(self.plan.gates.run, run)
        if not _private.is_autocast_enabled():
            return run(inputs)
        with _private.without_autocast():  # The trace holds all its casts.
            return run(inputs)

    def link(self, kernels: Sequence[Kernel], asked_at: float) -> None:
        name = f"{_private.compile_id()} {self.plan.report.name}"
        code = compile(self.plan.report.source, f"<kiln {name}>", "exec")
        for kernel, ops in zip(kernels, self.plan.requests.values(), strict=True):
            kernel._assert_faults(ops)
        self._run = self._define(code, kernels)
        self._run_labelled = self._define(
            code, [_labelled(x, f"kiln::{name} {number}") for number, x in enumerate(kernels)]
        )
        report = replace(self.plan.report, name=name, keys=[kernel.key for kernel in kernels])
        report.origins = Counter(kernel.origin for kernel in kernels)
        report.seconds = self._seconds + time.perf_counter() - asked_at
        history.append(report)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.plan.is_degraded:
            raise errors.InternalError("kiln does not store a graph that has a refused region")
        return _stored_program, (source_digest(), self.plan)

    def prepare_for_serialization(self) -> None:
        """`__reduce__` leaves out the kernels."""

    def post_compile(self, *_: Any) -> None:
        """PyTorch calls this on a program from its cache, or from a file of `aot_compile`."""
        batch = Batch.current or Batch()
        batch.wait_for_kernels(self)
        if batch is not Batch.current:
            batch.link()

    def _define(self, code: CodeType, kernels: Sequence[Any]) -> Callable[[list[Any]], Any]:
        scope: dict[str, Any] = {f"_kernel{number}": x for number, x in enumerate(kernels)}
        scope |= GLOBALS | self.plan.constants
        exec(code, scope)
        run: Callable[[list[Any]], Any] = scope["run"]
        return run


def _stored_program(digest: str, plan: Plan) -> Program:
    if digest != source_digest():
        raise errors.IncompatibleError("another version of kiln compiled this: compile it again")
    return Program(plan)


class Batch:
    """The programs of one compile, which ask for their kernels together."""

    current: ClassVar["Batch | None"] = None  # Dynamo's compile lock guards it.

    def __init__(self) -> None:
        self.programs: list[Program] = []
        self._waiting: list[tuple[Program, Planner | None]] = []
        self._outer = Batch.current

    def __enter__(self) -> Self:
        Batch.current = self
        return self

    def __exit__(self, *_: object) -> None:
        Batch.current = self._outer

    def add(self, planner: Planner) -> Program:
        start = time.perf_counter()
        program = Program(planner.plan(), time.perf_counter() - start)
        self.wait_for_kernels(program, planner)
        return program

    def wait_for_kernels(self, program: Program, planner: Planner | None = None) -> None:
        self.programs.append(program)
        self._waiting.append((program, planner))

    def link(self) -> None:
        """Asks for all their kernels at once. A region that the compiler refuses goes to ATen."""
        outcomes: Outcomes = {}
        while self._waiting:
            start = time.perf_counter()
            wanted = dict.fromkeys(x for each, _ in self._waiting for x in each.plan.requests)
            outcomes |= _fetch([request for request in wanted if request not in outcomes])
            program, planner = self._waiting[0]
            results = {request: outcomes[request] for request in program.plan.requests}
            refused = {key: x for key, x in results.items() if isinstance(x, errors.Error)}
            if not refused:
                program.link([x for x in results.values() if isinstance(x, Kernel)], start)
                del self._waiting[0]
            elif planner is not None:
                program.plan = planner.plan_without(refused)
            else:
                raise RefusedPlan(str(next(iter(refused.values()))))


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
        with _private.profiled(label):
            return kernel(*tensors, **options)

    return launch
