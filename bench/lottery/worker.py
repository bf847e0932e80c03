"""What a worker process does: compiles and checks cases, and later times them."""

import contextlib
import gc
import os
import platform
import signal
import statistics
import time
import types
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import everyday  # noqa: F401 (these fill FAMILIES)
import kiln.torch
import likelihoods  # noqa: F401
import long_rows  # noqa: F401
import recurrences  # noqa: F401
import short_products  # noqa: F401
import torch
from cases import KILN, KILN_FIXED, KILN_UNHINTED, Record, Settings, family_of
from draw import FAMILIES, Case, Draw, Function, whole
from torch import Tensor
from torch._inductor.cpu_vec_isa import pick_vec_isa

import kiln

_TOLERANCE = 1e-2  # In the 2-norm. It shows that both did one job; the tests hold the bounds.
_SLOW_SECONDS = 0.02  # On a GPU, a call this slow is profiled once.


class _OutOfTime(BaseException):
    """Not an Exception, which a compiler might catch and carry on from."""


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _OutOfTime(f"not done in {seconds:.0f} s")

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.01))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def _compiled(backend: Any, symbolic: bool, function: Function) -> Function:
    """Dynamo keeps its work with the code object. With a copy, no case runs another's kernels."""
    assert isinstance(function, types.FunctionType)
    code = function.__code__.replace()
    copy = types.FunctionType(code, function.__globals__, closure=function.__closure__)
    compiled: Function = torch.compile(copy, backend=backend, dynamic=symbolic, fullgraph=True)
    return compiled


def _unhinted(module: Any, inputs: Any) -> Any:
    """What runs once the sizes have moved far from those that were traced."""
    with mock.patch("kiln.torch._export.hint", return_value=None):
        return kiln.torch.backend(module, inputs)


def _in_kiln(case: Case, device: str, symbolic: bool, hints: bool = False) -> Function:
    if case.graph is None:
        return _compiled(kiln.torch.backend if hints else _unhinted, symbolic, case.function)
    target = "cuda" if device == "cuda" else "host"
    graph = case.graph.to_dict()
    if symbolic and hints and isinstance(case.graph, kiln.GraphBuilder):
        graph["hints"] = {
            symbol: size
            for entry, tensor in zip(graph["inputs"], case.inputs, strict=True)
            for symbol, size in zip(entry["shape"], tensor.shape, strict=True)
        }
    kernel = kiln.compile(graph, target, None if symbolic else case.inputs)
    return partial(kernel, scalars=case.scalars)


def _leaves(result: Any) -> list[Tensor]:
    return list(result) if isinstance(result, tuple) else [result]


def _check(result: Any, expected: list[Tensor]) -> None:
    for got, want in zip(_leaves(result), expected, strict=True):
        if got.shape != want.shape:
            raise ValueError(f"has the shape {list(got.shape)}, not {list(want.shape)}")
        error = float((got.float() - want.float()).norm() / want.float().norm())
        if not error < _TOLERANCE:
            raise ValueError(f"differs from eager by {error:.1e}")


def _wall_seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def host_seconds(call: Callable[[], object]) -> float:
    call()
    times: list[float] = []
    while len(times) < 7 and sum(times) < 0.3:
        times.append(_wall_seconds(call))
    return statistics.median(times)


def gpu_seconds(call: Callable[[], object]) -> float:
    """The time for which the GPU is busy."""
    call()  # The allocator's cache is empty at first.
    calls = 3 if _wall_seconds(lambda: (call(), torch.cuda.synchronize())) < _SLOW_SECONDS else 1
    for _ in range(3):  # Now and then the profiler loses its records.
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(calls):
                call()
            torch.cuda.synchronize()
        spans = [
            event.duration_ns()
            for event in profile.profiler.kineto_results.events()
            if event.device_type() == torch.autograd.DeviceType.CUDA
            and not event.is_user_annotation()
        ]
        if spans:
            return 1e-9 * float(sum(spans)) / calls
    raise RuntimeError("the profiler saw no GPU activity")


class Worker:
    """Keeps a case's compiled forms until they are timed. Its tensors are drawn again then."""

    def __init__(self, settings: Settings) -> None:
        torch._dynamo.config.specialize_int = True  # Extents may be symbolic, but not axes.
        self._settings = settings
        self._is_gpu = settings.device == "cuda"
        self._seconds = gpu_seconds if self._is_gpu else host_seconds
        self._prepared: dict[str, tuple[Record, dict[str, Function]]] = {}

    def start(self) -> Record:
        """Pays for what is slow the first time, while all workers may. Describes the machine."""
        if not self._is_gpu and not pick_vec_isa():  # Inductor itself would say nothing.
            raise SystemExit("Inductor cannot load vector code here, and would run scalar")
        self._seconds(torch.ones(8, device=self._settings.device).neg)
        gc.freeze()  # So that a collection need not walk all of PyTorch.
        return {
            "name": torch.cuda.get_device_name() if self._is_gpu else platform.machine(),
            "target": kiln._kiln.resolve_target("cuda" if self._is_gpu else "host", 0),
            "cores": len(os.sched_getaffinity(0)),
            "torch": str(torch.__version__),
        }

    def bandwidth(self) -> float:
        """In bytes a second."""
        elements = 16 * self._settings.elements if self._settings.elements else 2**26
        x = torch.ones(elements * (4 if self._is_gpu else 1), device=self._settings.device)
        y = torch.empty_like(x)
        return 2 * int(x.nbytes) / self._seconds(lambda: torch.neg(x, out=y))

    def prepare(self, name: str, with_peers: bool, timeout: float, cutoff: float) -> Record | None:
        """Each form has `timeout` seconds. At the time `cutoff` this gives up, and returns None."""
        case, settings = self._draw(name), self._settings
        first, expected = case.inputs[0], _leaves(case.function(*case.inputs))
        record: Record = {
            "what": f"{list(first.shape)} {str(first.dtype).removeprefix('torch.')} {case.detail}",
            "bytes": sum(x.nbytes for x in case.inputs + expected),
            "errors": {},
            "compile_seconds": {},
        }
        makers = {KILN: partial(_in_kiln, case, settings.device, settings.symbolic, True)}
        if settings.symbolic:
            makers[KILN_UNHINTED] = partial(_in_kiln, case, settings.device, True)
            makers[KILN_FIXED] = partial(_in_kiln, case, settings.device, False)
        if with_peers:
            inductor = partial(_compiled, "inductor", settings.symbolic)
            forms = {"inductor": whole(case.function)} if case.forms is None else case.forms
            makers |= {form: partial(make, inductor) for form, make in forms.items()}

        functions = {"eager": case.function} if with_peers else {}
        for form, make in makers.items():
            start = time.time()
            try:
                with _time_limit(min(timeout, cutoff - start)):
                    function = make()
                    _check(function(*case.inputs), expected)
                functions[form] = function
            except (Exception, _OutOfTime) as error:
                if time.time() >= cutoff:
                    return None
                record["errors"][form] = self.survive(form, error)
            record["compile_seconds"][form] = time.time() - start
        reports = kiln.torch.report(clear=True)
        record["in_aten"] = sorted({op for graph in reports for op, _ in graph.aten_ops})
        self._prepared[name] = record, functions
        return record

    def measure(self, name: str) -> Record:
        (record, functions), inputs = self._prepared.pop(name), self._draw(name).inputs
        record["seconds"] = {}
        for form, function in functions.items():
            try:
                record["seconds"][form] = self._seconds(partial(function, *inputs))
            except Exception as error:
                record["errors"][form] = self.survive(form, error)
        return record

    def survive(self, culprit: str, error: BaseException) -> str:
        """Describes the error. If it has broken the GPU's context, this process is of no use."""
        text = f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]
        try:
            if self._is_gpu:
                torch.cuda.synchronize()
        except RuntimeError:
            raise SystemExit(f"{culprit} broke the GPU's context: {text}") from None
        return text

    def release_memory(self) -> None:
        gc.collect()  # The compilers leave tensors in cycles.
        if self._is_gpu:
            torch.cuda.empty_cache()

    def _draw(self, name: str) -> Case:
        return FAMILIES[family_of(name)](Draw(name, self._settings.device, self._settings.elements))
