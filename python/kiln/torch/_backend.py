"""The function that Dynamo calls with each graph that it captures."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from kiln.torch import _phases, _progress
from kiln.torch._aliasing import same_overlaps
from kiln.torch._arithmetic import exact_arithmetic
from kiln.torch._assumptions import guarded
from kiln.torch._grad_dtypes import guard_grad_dtypes
from kiln.torch._masks import fold_attention_masks, noting, pattern_results
from kiln.torch._replay import replay, wants_replay
from kiln.torch._report import history
from kiln.torch._streams import split_at_barriers, uses_streams
from kiln.torch._trace_cache import load_or_trace

_progress.watch_dynamo()


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(backend="kiln")` names."""
    is_replayed = wants_replay(mode, options)
    _progress.watch_dynamo()
    guard_grad_dtypes(module, example_inputs)
    if uses_streams(module):
        return split_at_barriers(module, backend)
    with _phases.timed() as seconds:
        fold_attention_masks(module, example_inputs)
        # CUDA graphs manage the storage of their results, and so it cannot take a note.
        masks = {} if is_replayed else pattern_results(module)
        compiled, programs, story, key = load_or_trace(module, example_inputs)
    reports = [program.report for program in programs if program.report]
    for first in [x for x in reports if not x.name.endswith("body")][:1]:
        first.trace, first.trace_key, first.phases = story, key, seconds
        first.cuda_graphs = replay(programs) if is_replayed else ""
    history.extend(reports)
    for program in programs:
        if program.plan.gates and program.plan.gates.outputs:
            compiled = program.plan.gates.watch(compiled)
    written = {position for program in programs for position in program.plan.written}
    overlaps = same_overlaps(example_inputs, written)
    return noting(guarded(compiled, module, overlaps, exact_arithmetic(module)), masks)
