"""`mode="reduce-overhead"`: passes are recorded as CUDA graphs, and replayed.

PyTorch's trees of CUDA graphs do the recording, so users have the same rules as with Inductor.
"""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kiln.torch import _private
from kiln.torch._plan import Plan
from kiln.torch._program import Program

type Run = Callable[[list[Any]], Any]

_MODES = {
    "default": False,
    "max-autotune-no-cudagraphs": False,
    "reduce-overhead": True,
    "max-autotune": True,
}
_OPTION = "triton.cudagraphs"


def wants_replay(mode: str | None, options: Mapping[str, Any] | None) -> bool:
    """Of Inductor's settings, kiln has only this one."""
    mode, options = mode or "default", options or {}
    if ignored := sorted({mode, *options} - {*_MODES, _OPTION}):
        warnings.warn(f"kiln ignores Inductor's settings: {', '.join(ignored)}", stacklevel=1)
    return bool(options.get(_OPTION, _MODES.get(mode)))


def replay(programs: Sequence[Program]) -> str:
    """Has all of one graph's passes replayed, or none. Says which, for the report."""
    if obstacle := next(filter(None, (x.plan.capture.obstacle for x in programs)), None):
        return f"not used, since {obstacle}"
    for program in programs:
        if program.plan.kind != "body":
            program.wrap(functools.partial(_Replayer, program.plan))
    return "replayed"


class _Replayer:
    """A backward pass has a graph for each set of outputs that the loss has used."""

    def __init__(self, plan: Plan, run: Run) -> None:
        self._plan, self._run = plan, run
        self._graphs: dict[tuple[Any, ...], Run] = {}
        self._flag_count = len(plan.gates.flags) if plan.gates else 0
        self._tangents = plan.gates.places if plan.gates else []

    def __call__(self, inputs: list[Any]) -> Any:
        flags = [inputs.pop() for _ in range(self._flag_count)][::-1]
        key = (*map(bool, flags), *(0 in inputs[i].stride() for i in self._tangents))
        if key not in self._graphs:
            self._graphs[key] = self._record(inputs, flags)
        return self._graphs[key](inputs)

    def _record(self, inputs: list[Any], flags: list[torch.Tensor]) -> Run:
        def run(given: list[Any]) -> list[Any]:
            given += flags
            return list(self._run(given))

        capture = self._plan.capture
        tensors = {i: x for i, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
        gpus = [x.device.index for x in tensors.values() if x.is_cuda]
        return _private.as_cuda_graph(
            run,
            inputs,
            kind=self._plan.kind,
            device=gpus[0] if gpus else torch.cuda.current_device(),
            static=sorted(capture.static & tensors.keys()),
            written=tuple(capture.written),
            output_count=len(self._plan.body.result),
        )
