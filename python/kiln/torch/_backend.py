"""The function that Dynamo calls with each graph that it captures."""

import functools
import hashlib
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import codecache

from kiln.torch._decompositions import decompositions
from kiln.torch._program import Planner, Program, link_waiting, waiting
from kiln.torch._rewrites import align_products, densify_attention_masks, unroll_foreach


def backend(
    module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Callable[..., Any]:
    """What `torch.compile(backend="kiln")` names."""
    if settings:
        warnings.warn(f"kiln ignores Inductor's settings: {settings}", stacklevel=1)
    densify_attention_masks(module)
    trace = aot_autograd(
        fw_compiler=_compiler("forward"),
        bw_compiler=_compiler("backward"),
        inference_compiler=_compiler("inference"),
        partition_fn=_partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )
    tag = f"{torch.compiler.config.cache_key_tag} kiln {_source_digest()}"
    with (
        # The cache's key would import all of Inductor's code generators, which a hit never needs.
        mock.patch.object(codecache, "init_backend_registration", create=True),
        torch.compiler.config.patch(cache_key_tag=tag),
        torch._functorch.config.patch(
            bundled_autograd_cache=True,
            # Otherwise checkpointed dropout on a GPU draws from a generator of its own.
            graphsafe_rng_functionalization=False,
            # So that one batch holds the kernels of both passes.
            force_non_lazy_backward_lowering=True,
        ),
    ):
        try:
            compiled: Callable[..., Any] = trace(module, example_inputs)
            link_waiting()
        finally:
            waiting.clear()
    return compiled


def _compiler(kind: str) -> Any:
    def compile_graph(module: fx.GraphModule, _: Sequence[Any]) -> Program:
        if kind == "inference":
            align_products(module.graph)
        # No saved tensor is overwritten, so PyTorch need not forbid retain_graph=True.
        if donated := torch._guards.TracingContext.get().fw_metadata.bw_donated_idxs:
            donated.clear()
        unroll_foreach(module.graph)
        program = Program(Planner(kind, module))
        if kind != "forward":
            link_waiting()  # The plans must be final before PyTorch caches them.
        return program

    return SerializableAOTDispatchCompiler(Program, compile_graph)


def _partition(joint: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    align_products(joint.graph)
    return min_cut_rematerialization_partition(joint, *args, **kwargs)


@functools.cache
def _source_digest() -> str:
    """Keeps our entries in PyTorch's cache apart from Inductor's and from other versions'."""
    folder = Path(__file__).parent
    files = sorted([*folder.glob("*.py"), *folder.parent.glob("*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
