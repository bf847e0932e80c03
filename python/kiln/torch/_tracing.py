"""Has AOTAutograd trace a graph of Dynamo's, and plans its passes."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from kiln.torch import _private
from kiln.torch._attention import spell_attention
from kiln.torch._collectives import wait_late
from kiln.torch._decompositions import decompositions, resizing_kept_whole
from kiln.torch._heads import group_heads
from kiln.torch._linear_loss import chunk_linear_losses
from kiln.torch._masks import reshape_attention_masks
from kiln.torch._partition import partition, suit_vendors
from kiln.torch._phases import phase
from kiln.torch._planner import Planner
from kiln.torch._program import Program, Replan, link
from kiln.torch._rewrites import (
    check_masked_fills,
    check_one_hot_classes,
    keep_gaps_between_windows,
    unroll_foreach,
)
from kiln.torch._sparse_attention import claim_sparse_attention
from kiln.torch._subgraphs import compile_bodies


def trace(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    take_entry: Callable[[_private.Entry, list[Program]], None],
) -> tuple[Callable[..., Any], list[Program]]:
    """`take_entry` is called once the plans are final."""
    programs: dict[Program, Replan] = {}

    def plan(kind: str, graph: fx.GraphModule) -> Program:
        if kind == "inference":
            suit_vendors(graph.graph)
        unroll_foreach(graph.graph)
        spell_attention(graph)
        wait_late(graph.graph)
        compile_bodies(graph, functools.partial(plan, "body"))
        start, planner = time.perf_counter(), Planner(kind, graph)
        program = Program(planner.plan(), time.perf_counter() - start)
        programs[program] = planner.plan_without
        return program

    @phase("planning")
    def compile_pass(kind: str, graph: fx.GraphModule) -> Program:
        program = plan(kind, graph)
        if kind != "forward":  # That one waits, so that one batch has the kernels of both.
            link(programs)
        return program

    reshape_attention_masks(module)
    group_heads(module)
    claim_sparse_attention(module)
    chunk_linear_losses(module)
    check_masked_fills(module)
    check_one_hot_classes(module)
    keep_gaps_between_windows(module)
    arguments = dict([*enumerate(inputs), *module.named_parameters(), *module.named_buffers()])
    with resizing_kept_whole():
        compiled = _private.trace(
            module,
            inputs,
            decompositions=decompositions(),
            partition=functools.partial(partition, arguments),
            compile_pass=compile_pass,
            output_type=Program,
            take_entry=lambda entry: take_entry(entry, list(programs)),
        )
    link(programs)
    return compiled, list(programs)
