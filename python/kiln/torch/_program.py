"""A pass that can run, and the one request that fetches the kernels of several."""

import functools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

from kiln import _agent, errors
from kiln._compiler import Kernel
from kiln.torch import _private
from kiln.torch._codegen import Code
from kiln.torch._phases import phase
from kiln.torch._plan import Plan, Request
from kiln.torch._report import GraphReport, history
from kiln.torch._steps import Launch
from kiln.torch._trace_key import source_digest

type Outcomes = dict[Request, Kernel | errors.Error]
type Replan = Callable[[Mapping[Request, errors.Error]], Plan]


class Program(_private.OutputCode):  # type: ignore[misc]
    """What AOTAutograd calls. It runs once `link` has given it its kernels."""

    __eq__, __hash__ = object.__eq__, object.__hash__  # The base class compares a few fields.

    def __init__(self, plan: Plan, seconds: float = 0) -> None:
        self._boxed_call = True
        self.plan = plan
        self.report: GraphReport | None = None
        self._seconds = seconds

    def __call__(self, inputs: list[Any]) -> Any:
        run = self._run_labelled if _private.is_profiling() else self._run
        if self.plan.gates:
            run = functools.partial(self.plan.gates.run, run)
        if not _private.is_autocast_enabled():
            return run(inputs)
        with _private.without_autocast():  # The trace holds all its casts.
            return run(inputs)

    def bind(self, kernels: Sequence[Kernel], asked_at: float) -> None:
        plan, name = self.plan, f"{_private.compile_id()} {self.plan.kind}"
        code = Code(plan.body, len(kernels))
        module = compile(code.source, f"<kiln {name}>", "exec")
        for kernel, ops in zip(kernels, plan.requests.values(), strict=True):
            kernel._assert_faults(ops)
        labelled = [_labelled(x, f"kiln::{name} {number}") for number, x in enumerate(kernels)]
        self._run = _define(module, code.scope, kernels)
        self._run_labelled = _define(module, code.scope, labelled)
        self.report = GraphReport(
            name,
            plan.kiln_ops,
            plan.aten_ops,
            regions=sum(isinstance(step, Launch) for step in plan.body.steps),
            _requests=list(plan.requests),
            source=code.source,
            keys=[kernel.key for kernel in kernels],
            origins=Counter(kernel.origin for kernel in kernels),
            seconds=self._seconds + time.perf_counter() - asked_at,
        )

    def wrap(self, wrapper: Callable[[Any], Any]) -> None:
        """Its kernels are no longer labelled for the profiler."""
        self._run = self._run_labelled = wrapper(self._run)

    def __reduce__(self) -> tuple[Any, ...]:
        """For the files of `aot_compile`."""
        if self.plan.is_degraded:
            raise errors.InternalError("kiln does not store a graph that has a refused region")
        return _stored_program, (source_digest(), self.plan)

    def prepare_for_serialization(self) -> None:
        """`__reduce__` leaves out the kernels."""

    def post_compile(self, *_: Any) -> None:
        """PyTorch calls this on a stored program. One from a file has no kernels yet."""
        if self.report is None:
            link({self: None})
            history.extend(filter(None, [self.report]))


def link(programs: Mapping[Program, Replan | None]) -> None:
    """Asks for all their kernels at once. A refusal is an error, unless a program can replan."""
    outcomes: Outcomes = {}
    for program, replan in programs.items():
        while program.report is None:
            start = time.perf_counter()
            wanted = dict.fromkeys(x for each in programs for x in each.plan.requests)
            with phase("kernels"):
                outcomes |= _fetch([request for request in wanted if request not in outcomes])
            results = {request: outcomes[request] for request in program.plan.requests}
            refused = {key: x for key, x in results.items() if isinstance(x, errors.Error)}
            if not refused:
                program.bind([x for x in results.values() if isinstance(x, Kernel)], start)
            elif replan is not None:
                program.plan = replan(refused)
            else:
                raise next(iter(refused.values()))


def _stored_program(digest: str, plan: Plan) -> Program:
    if digest != source_digest():
        raise errors.IncompatibleError("another version of kiln compiled this: compile it again")
    return Program(plan)


def _define(
    module: CodeType, constants: dict[str, Any], kernels: Sequence[Any]
) -> Callable[[list[Any]], Any]:
    scope = constants | {f"_kernel{number}": x for number, x in enumerate(kernels)}
    exec(module, scope)
    run: Callable[[list[Any]], Any] = scope["run"]
    return run


def _fetch(requests: Sequence[Request]) -> Outcomes:
    """One batch for each target."""
    batches = defaultdict(list)
    for request in requests:
        batches[request.target()].append(request)
    outcomes: Outcomes = {}
    for target, batch in batches.items():
        jobs = [request.job() for request in batch]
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
