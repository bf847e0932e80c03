"""Every use of PyTorch's private APIs, so that a new release of it has one file to check."""

import contextlib
import hashlib
import math
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch._decomp import get_decompositions, meta_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import graph_bytecode_inputs
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.exc import SkipFrame
from torch._functorch import compile_utils, partitioners
from torch._functorch._aot_autograd import autograd_cache, descriptors, graph_compile
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler
from torch._inductor import codecache, inductor_prims
from torch._inductor.output_code import OutputCode
from torch._prims_common import (
    ELEMENTWISE_TYPE_PROMOTION_KIND,
    elementwise_dtypes,
    suggest_memory_format,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter

__all__ = ["FloorDiv", "OutputCode", "SkipFrame", "get_decompositions", "suggest_memory_format"]

assert_async = torch._assert_async
fma = inductor_prims.fma
is_autocast_enabled = torch._C._is_any_autocast_enabled
profiled = torch._C._profiler._RecordFunctionFast
real_tensors = torch._subclasses.fake_tensor.unset_fake_temporarily
reinterpret = torch._C._dynamo.guards._reinterpret_tensor
storage_id = torch._C._storage_id
without_autocast = torch._C._DisableAutocast


def trace(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    decompositions: Mapping[Any, Callable[..., Any]],
    partition: Callable[..., Any],
    compile_pass: Callable[[str, fx.GraphModule], OutputCode],
    output_type: type[OutputCode],
    key: str | None,
    may_store: Callable[[], bool],
) -> Callable[..., Any]:
    """Runs AOTAutograd, or takes its result from PyTorch's cache.

    `key` is added to PyTorch's own, and without one the cache is not used. `may_store` is asked
    once the passes are compiled.
    """

    def compiler(kind: str) -> Any:
        def compile_graph(graph: fx.GraphModule, _: Sequence[Any]) -> OutputCode:
            # No saved tensor is overwritten, so PyTorch need not forbid retain_graph=True.
            if donated := torch._guards.TracingContext.get().fw_metadata.bw_donated_idxs:
                donated.clear()
            return compile_pass(kind, graph)

        return SerializableAOTDispatchCompiler(output_type, compile_graph)

    their_key, their_save = autograd_cache.autograd_cache_key, autograd_cache.AOTAutogradCache.save

    def cache_key(*args: Any, **kwargs: Any) -> tuple[str, list[str]]:
        theirs, lines = their_key(*args, **kwargs)
        # A key without the prefix is a "random" one, which repeats in a job that seeds Python.
        ours = key if key and theirs.startswith("a") else uuid.uuid4().hex
        return "a" + hashlib.sha256(f"{theirs} {ours}".encode()).hexdigest(), lines

    def save(*args: Any, **kwargs: Any) -> None:
        if key and may_store():
            their_save(*args, **kwargs)

    run = aot_autograd(
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        inference_compiler=compiler("inference"),
        partition_fn=partition,
        decompositions=decompositions,
        keep_inference_input_mutations=True,
    )
    # Dynamo's compile lock keeps other backends from seeing these.
    with (
        # The cache's key would import all of Inductor's code generators, which a hit never needs.
        mock.patch.object(codecache, "init_backend_registration", create=True),
        mock.patch.object(autograd_cache, "autograd_cache_key", cache_key),
        mock.patch.object(autograd_cache.AOTAutogradCache, "save", staticmethod(save)),
        # That pass bakes in most floats. Left alone, they reach kernels as launch scalars.
        mock.patch.object(graph_compile, "tensorify_python_scalars"),
        # A draw that nothing uses must still advance the generator.
        torch._inductor.config.patch(fallback_random=True),
        torch._functorch.config.patch(
            bundled_autograd_cache=True,
            # Otherwise checkpointed dropout on a GPU draws from a generator of its own.
            graphsafe_rng_functionalization=False,
            # So that one batch holds the kernels of both passes.
            force_non_lazy_backward_lowering=True,
            # As in eager mode, where the forward pass's autocast does not reach the backward one.
            backward_pass_autocast="off",
        ),
    ):
        compiled: Callable[..., Any] = run(module, inputs)
    return compiled


def trace_function(
    function: Callable[..., Any], fakes: Sequence[Any], decompositions: Mapping[Any, Any]
) -> fx.Graph:
    """The ATen ops that a function of one pass's values calls."""
    mode = next(x.fake_mode for x in fakes if isinstance(x, torch.Tensor))
    with mode, enable_python_dispatcher(), torch.no_grad(), without_autocast():
        graph: fx.Graph = make_fx(function, dict(decompositions))(*fakes).graph
    graph.eliminate_dead_code()
    return graph


def at_each_score(
    function: Any,
    scores: torch.Tensor,
    before: Sequence[torch.Tensor],
    after: Sequence[torch.Tensor],
    shared: Sequence[Any],
) -> torch.Tensor:
    """Applies one of `flex_attention`'s functions of scalars.

    It takes an element of each of `before`, the four positions, those of `after`, and `shared`.
    """
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch.nn.attention.flex_attention import _vmap_for_bhqkv

    positions = [torch.arange(size, device=scores.device) for size in scores.shape]
    suffix = (0,) * len(after) + (None,) * len(shared)
    mapped = _vmap_for_bhqkv(function, (0,) * len(before), suffix)
    with TransformGetItemToIndex():
        result: torch.Tensor = mapped(*before, *positions, *after, *shared)
    return result


@contextlib.contextmanager
def traced_as(
    composites: Mapping[Any, Callable[..., Any]], fakes: Mapping[Any, Callable[..., Any]]
) -> Iterator[None]:
    """Replaces the kernels that PyTorch has in Python for tracing these ops.

    A composite is traced as its function. An op in `fakes` stays whole, with ATen's own gradient,
    and its function gives the fake result.
    """
    keys = torch._C.DispatchKey
    before_autograd = (keys.Autograd, keys.CompositeImplicitAutograd)
    kernels = {op: dict.fromkeys(before_autograd, x) for op, x in composites.items()}
    kernels |= {op: {keys.Meta: x} for op, x in fakes.items()}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(meta_table, fakes))
        for op, ours in kernels.items():
            others = {key: x for key, x in op.py_kernels.items() if key not in before_autograd}
            stack.enter_context(mock.patch.object(op, "py_kernels", others | ours))
            op._dispatch_cache.clear()
            stack.callback(op._dispatch_cache.clear)
        yield


def standing_for[F](compiled: Callable[..., Any], wrapper: F) -> F:
    """For aot_compile. With all of the attributes, Dynamo would look through the wrapper."""
    wrapper.serialize = getattr(compiled, "serialize", None)  # type: ignore[attr-defined]
    return wrapper


def min_cut_partition(
    joint: fx.GraphModule, *args: Any, draws: Sequence[fx.Node], **kwargs: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """PyTorch's partitioner, kept from repeating the `draws` and from merging two of them."""
    for node in draws:
        if not (is_backward(node) or is_checkpointed(node)):  # A checkpoint replays its draws.
            node.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE
    ops = [*compile_utils.rand_ops, *{compile_utils.get_aten_target(node) for node in draws}]
    choose = partitioners.choose_saved_values_set

    def choose_with_draws(graph: fx.Graph, facts: Any, memory_budget: float = 1) -> Any:
        # A budget of 0 would save the inputs and nothing else.
        return choose(graph, facts, memory_budget or (math.ulp(1.0) if draws else 0))

    with (
        mock.patch.object(compile_utils, "rand_ops", ops),
        mock.patch.object(partitioners, "choose_saved_values_set", choose_with_draws),
    ):
        forward, backward = partitioners.min_cut_rematerialization_partition(joint, *args, **kwargs)
    # It leaves an unused copy of a draw in the backward pass, if the operands are there.
    backward.graph.eliminate_dead_code(lambda x: x.is_impure(impure_random=is_backward(x)))
    backward.recompile()
    return forward, backward


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def is_checkpointed(node: fx.Node) -> bool:
    return bool(partitioners.must_recompute(node))


def argument_of(placeholder: fx.Node) -> int | str | None:
    """What a traced input is, or is a part of: a position in the call, or a module's attribute."""
    return _argument(placeholder.meta.get("desc"))


def arguments_written_afterwards(graph: fx.Graph) -> set[int | str | None]:
    """Those whose new values the graph returns, for PyTorch to copy."""
    outputs = map(_whole, graph.output_node().meta.get("desc") or ())
    writes = (x for x in outputs if isinstance(x, descriptors.InputMutationAOTOutput))
    return {_argument(write.mutated_input) for write in writes}


def is_tangent(placeholder: fx.Node) -> bool:
    return isinstance(_whole(placeholder.meta.get("desc")), descriptors.TangentAOTInput)


def output_of(tangent: fx.Node, default: int) -> int:
    """The position of the output that a tangent is for."""
    output = _whole(tangent.meta["desc"]).output
    return int(output.idx) if isinstance(output, descriptors.PlainAOTOutput) else default


def are_plain_gradients(backward: fx.Graph) -> list[bool]:
    """For each result, whether it is a whole gradient, and not a token or a part of a subclass."""
    return [isinstance(x, descriptors.GradAOTOutput) for x in backward.output_node().meta["desc"]]


def _argument(descriptor: Any) -> int | str | None:
    whole = _whole(descriptor)
    is_plain = isinstance(whole, descriptors.PlainAOTInput)
    return int(whole.idx) if is_plain else getattr(whole, "target", None)


def _whole(descriptor: Any) -> Any:
    while outer := getattr(descriptor, "base", None) or getattr(descriptor, "base_of", None):
        descriptor = outer
    return descriptor


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def overlapping(tensors: list[torch.Tensor]) -> set[int]:
    """The positions of those that may share elements, among tensors of one storage."""
    return set(torch._C._dynamo.guards.compute_overlapping_tensors(tensors, symbolic=False))


def tracing_settings() -> list[Any]:
    """The switches without a public getter that choose which ops a trace holds."""
    return [
        [
            (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
            for device in torch._C._autocast_supported_devices()
        ],
        torch._C._get_sdp_priority_order(),
        torch._C._is_view_replay_enabled(),
        torch.fx.experimental._config.save_config_portable(),
    ]


def require_equal(a: int, b: int, what: str) -> None:
    """Guards on it, so that the trace may take the two sizes as one."""
    torch._check(a == b, lambda: f"{what} must have the same size")


def is_all_dynamic() -> bool:
    """Whether `dynamic=True` has made a symbol of every size, even one that never changes."""
    return not torch._dynamo.config.assume_static_by_default


def shape_env() -> Any:
    """PyTorch's record of the symbols of the graph that is being compiled, and their guards."""
    return torch._guards.TracingContext.get().fake_mode.shape_env


def example_value(node: fx.Node) -> Any:
    """The fake value of a node of Dynamo's graph."""
    return node.meta.get("example_value")


def original_op(node: fx.Node) -> Any:
    """The op that was decomposed into this node, or its own."""
    return node.meta.get("original_aten", node.target)


def compile_id() -> str:
    return str(torch._guards.CompileContext.current_compile_id() or "loaded")


def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)


def python_code(number: sympy.Basic) -> str:
    return str(PythonPrinter().doprint(number))


def common_dtype(*operands: Any) -> torch.dtype:
    kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    return elementwise_dtypes(*operands, type_promotion_kind=kind)[1]


def is_op(target: Any) -> bool:
    """Whether `torch.ops` has it under its own name."""
    return isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)


def namespace_of(op: Any) -> str:
    return str(op).partition(".")[0]


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def mutates(target: Any) -> bool:
    schema = getattr(target, "_schema", None)
    return schema is not None and bool(schema.is_mutable)


def overload_name(op: Any) -> str:
    return str(op._overloadname)


def is_zero_tensor(tensor: torch.Tensor) -> bool:
    return bool(tensor._is_zerotensor())


def stream_number(node: fx.Node) -> int | None:
    """The stream that a node of Dynamo's graph runs on, if the function chose one."""
    number: int | None = (node.meta.get("custom") or {}).get("stream")
    return number


def on_stream(number: int | None) -> Any:
    """A context manager."""
    if number is None:
        return contextlib.nullcontext()
    return graph_bytecode_inputs.get_external_object_by_index(number)


def call_nested(compiled: Callable[..., Any], *arguments: Any) -> Any:
    """A graph names streams and events by their places in one table, which a nested call resets."""
    home = graph_bytecode_inputs
    table, alive = home.index_to_external_object_weakref, home.keep_alive
    home.index_to_external_object_weakref, home.keep_alive = table.copy(), []
    try:
        return compiled(*arguments)
    finally:
        home.index_to_external_object_weakref, home.keep_alive = table, alive


@contextlib.contextmanager
def settings_for_blocks(blocks: int, symbols: Sequence[str]) -> Iterator[None]:
    """Sets Dynamo up for a model that is compiled block by block."""
    config, sources = torch._dynamo.config, torch.compiler.config.dynamic_sources
    # These take a fraction of the time of `config.patch`.
    patches = [
        config._make_closure_patcher(
            # Blocks that share code, but cannot share a trace, each get the usual number of them.
            recompile_limit=config.recompile_limit * blocks,
            accumulated_recompile_limit=config.accumulated_recompile_limit * blocks,
            # Without these guards, a block would take the trace of one that differs from it.
            skip_nnmodule_hook_guards=False,
            skip_fsdp_guards=False,
            # DDP's reductions already overlap with the backward pass, between blocks.
            optimize_ddp=False,
        ),
        torch.compiler.config._make_closure_patcher(
            dynamic_sources=",".join(filter(None, [sources, *symbols]))
        ),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.callback(patch())
        # A checkpoint must replay its trace, though a later block may add a more general one.
        set_newest_first = torch._C._dynamo.eval_frame._set_lru_cache
        if set_newest_first(False):  # PyTorch 2.10 does not say what it was, so there it stays off.
            stack.callback(set_newest_first, True)
        yield


def is_skipped(function: Callable[..., Any]) -> bool:
    """Whether Dynamo would skip the function's frame, because of the file that it is in."""
    return bool(torch._dynamo.trace_rules.check(function))


def is_compiled_by_torch(module: torch.nn.Module) -> bool:
    return isinstance(module, torch._dynamo.OptimizedModule) or bool(module._compiled_call_impl)


def version(tensor: torch.Tensor) -> int:
    """Counts the writes to it."""
    return int(tensor._version)
