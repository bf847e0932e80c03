"""The function that Dynamo calls with each graph that it captures."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from kiln.torch import _private
from kiln.torch._aliasing import same_overlaps
from kiln.torch._arithmetic import exact_arithmetic
from kiln.torch._assumptions import guarded
from kiln.torch._attention import spell_attention
from kiln.torch._decompositions import decompositions, resizing_kept_whole
from kiln.torch._partition import partition
from kiln.torch._program import Batch, Planner, Program, RefusedPlan
from kiln.torch._rewrites import (
    align_products,
    check_masked_fills,
    check_one_hot_classes,
    densify_attention_masks,
    unroll_foreach,
)
from kiln.torch._streams import split_at_barriers, uses_streams
from kiln.torch._trace_cache import float_guards, key_of


def backend(
    module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Callable[..., Any]:
    """What `torch.compile(backend="kiln")` names."""
    if settings:
        warnings.warn(f"kiln ignores Inductor's settings: {settings}", stacklevel=1)
    if uses_streams(module):
        return split_at_barriers(module, backend)
    densify_attention_masks(module)
    check_masked_fills(module)
    check_one_hot_classes(module)
    try:
        return _compile(module, example_inputs, key_of(module, example_inputs))
    except RefusedPlan:
        return _compile(module, example_inputs, key=None)


def _compile(module: fx.GraphModule, inputs: Sequence[Any], key: str | None) -> Callable[..., Any]:
    def compile_pass(kind: str, graph: fx.GraphModule) -> Program:
        if kind == "inference":
            align_products(graph.graph)
        unroll_foreach(graph.graph)
        spell_attention(graph)
        program = batch.add(Planner(kind, graph))
        if kind != "forward":
            batch.link()  # The plans must be final before PyTorch stores them.
        return program

    def may_store() -> bool:
        return float_guards() == assumed and all(x.plan.is_portable for x in batch.programs)

    assumed = float_guards()
    arguments = dict([*enumerate(inputs), *module.named_parameters(), *module.named_buffers()])
    with Batch() as batch, resizing_kept_whole():
        compiled = _private.trace(
            module,
            inputs,
            decompositions=decompositions(),
            partition=functools.partial(partition, arguments),
            compile_pass=compile_pass,
            output_type=Program,
            key=key,
            may_store=may_store,
        )
        batch.link()
    for program in batch.programs:
        if program.plan.gates and program.plan.gates.outputs:
            compiled = program.plan.gates.watch(compiled)
    written = {position for program in batch.programs for position in program.plan.written}
    return guarded(compiled, module, same_overlaps(inputs, written), exact_arithmetic(module))
