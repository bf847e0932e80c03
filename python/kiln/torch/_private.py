"""Every use of PyTorch's private APIs, so that a new release of it has one file to check.

What only tracing needs is imported where it is used, since a start from stored traces does without.
"""

import builtins
import contextlib
import contextvars
import copy
import dataclasses
import functools
import math
import operator
import re
import sys
import threading
import time
import types
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import sympy
import torch
from torch import fx
from torch._decomp import get_decompositions, meta_table
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import graph_bytecode_inputs
from torch._dynamo.exc import SkipFrame
from torch._functorch._aot_autograd import aot_autograd_result, descriptors
from torch._inductor.output_code import OutputCode
from torch._prims_common import (
    ELEMENTWISE_TYPE_PROMOTION_KIND,
    elementwise_dtypes,
    suggest_memory_format,
)
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, statically_known_true
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter

__all__ = ["FloorDiv", "OutputCode", "SkipFrame", "get_decompositions", "suggest_memory_format"]

type Entry = Any
"""AOTAutograd's result, as its own cache would hold it."""

GUARD_FUNCTIONS = SYMPY_INTERP

assert_async = torch._assert_async
is_autocast_enabled = torch._C._is_any_autocast_enabled
profiled = torch._C._profiler._RecordFunctionFast
real_tensors = torch._subclasses.fake_tensor.unset_fake_temporarily
reinterpret = torch._C._dynamo.guards._reinterpret_tensor
running_node = torch._C._current_autograd_node
storage_id = torch._C._storage_id
without_autocast = torch._C._DisableAutocast
# A checkpoint around the compiled call would count what tracing saves for a backward pass.
without_saving_hooks = torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing


def fma() -> Any:
    from torch._inductor import inductor_prims

    return inductor_prims.fma


def trace(
    module: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    decompositions: Mapping[Any, Callable[..., Any]],
    partition: Callable[..., Any],
    compile_pass: Callable[[str, fx.GraphModule], OutputCode],
    output_type: type[OutputCode],
    take_entry: Callable[[Entry], None],
) -> Callable[..., Any]:
    """Runs AOTAutograd. Its result goes to `take_entry`, and its own cache is never used."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch._aot_autograd import autograd_cache, graph_compile
    from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler
    from torch._higher_order_ops import auto_functionalize

    def compiler(kind: str) -> Any:
        def compile_graph(graph: fx.GraphModule, _: Sequence[Any]) -> OutputCode:
            # No saved tensor is overwritten, so PyTorch need not forbid retain_graph=True.
            if donated := torch._guards.TracingContext.get().fw_metadata.bw_donated_idxs:
                donated.clear()
            return compile_pass(kind, graph)

        return SerializableAOTDispatchCompiler(output_type, compile_graph)

    def save(_: str, entry: Entry, *args: Any, **kwargs: Any) -> None:
        take_entry(entry)

    run = aot_autograd(
        fw_compiler=compiler("forward"),
        bw_compiler=compiler("backward"),
        inference_compiler=compiler("inference"),
        partition_fn=partition,
        decompositions=decompositions,
        keep_inference_input_mutations=True,
    )
    symbols, try_slice = guardable_symbols(inputs), auto_functionalize.try_use_slice

    def slice_of(base: torch.Tensor, view: torch.Tensor) -> Any:
        """For a view that a custom op writes. PyTorch counts from the start of the storage."""
        return try_slice(base, view) if statically_known_true(base.storage_offset() == 0) else None

    def guards_to_store(_: Any) -> list[Any]:
        """PyTorch would drop those on a size that tracing has since found equal to another."""
        return [x for x in shape_env().guards if x.expr.free_symbols <= symbols]

    # Dynamo's compile lock keeps other backends from seeing these.
    with (
        mock.patch.object(shape_env(), "get_pruned_guards", guards_to_store),
        mock.patch.object(auto_functionalize, "try_use_slice", slice_of),
        mock.patch.object(autograd_cache, "autograd_cache_key", return_value=("kiln", [])),
        mock.patch.object(autograd_cache.AOTAutogradCache, "_lookup", return_value=None),
        mock.patch.object(autograd_cache.AOTAutogradCache, "save", staticmethod(save)),
        _keeping_grad_dtypes([*inputs, *module.parameters()]),
        # That pass bakes in most floats. Left alone, they reach kernels as launch scalars.
        mock.patch.object(graph_compile, "tensorify_python_scalars"),
        # A draw that nothing uses must still advance the generator.
        torch._inductor.config.patch(fallback_random=True),
        torch._functorch.config.patch(
            enable_autograd_cache=True,
            bundled_autograd_cache=True,
            # Otherwise checkpointed dropout on a GPU draws from a generator of its own.
            graphsafe_rng_functionalization=False,
            # Older versions copy a transposed result's tangent to make it contiguous.
            guess_tangent_strides_as_outputs=True,
            # So that one batch holds the kernels of both passes.
            force_non_lazy_backward_lowering=True,
            # As in eager mode, where the forward pass's autocast does not reach the backward one.
            backward_pass_autocast="off",
        ),
    ):
        call = _without_importing(type(run).__call__, enable_aot_logging=contextlib.nullcontext)
        compiled: Callable[..., Any] = call(run, module, inputs)
    return compiled


@contextlib.contextmanager
def _keeping_grad_dtypes(inputs: Sequence[Any]) -> Iterator[None]:
    """AOTAutograd's copies of a tensor lack its `grad_dtype`, which only a leaf can have."""
    mode = torch._subclasses.FakeTensorMode
    make_fake, mirror = mode.from_tensor, torch._mirror_autograd_meta_to

    def is_set(x: Any) -> bool:
        is_leaf = isinstance(x, torch.Tensor) and x.requires_grad and x.is_leaf
        return is_leaf and x.grad_dtype != x.dtype

    def from_tensor(self: Any, tensor: torch.Tensor, **options: Any) -> torch.Tensor:
        fake = make_fake(self, tensor, **options)
        if is_set(tensor):
            fake.grad_dtype = tensor.grad_dtype
        return fake

    def mirror_to(tensor: torch.Tensor, wrapper: torch.Tensor) -> None:
        if is_set(tensor):
            wrapper.requires_grad_().grad_dtype = tensor.grad_dtype
        else:
            mirror(tensor, wrapper)

    with contextlib.ExitStack() as stack:
        if any(map(is_set, inputs)):
            stack.enter_context(mock.patch.object(mode, "from_tensor", from_tensor))
            stack.enter_context(mock.patch.object(torch, "_mirror_autograd_meta_to", mirror_to))
        yield


def _without_importing(function: Any, **stand_ins: Any) -> Any:
    """A copy of the function, whose own imports of these names get the stand-ins.

    AOTAutograd imports all of Inductor for three small helpers, which takes two seconds.
    """

    def find(name: str, scope: Any, local: Any, wanted: Sequence[str] | None, level: int) -> Any:
        if wanted and stand_ins.keys() >= set(wanted):
            return types.SimpleNamespace(**stand_ins)
        return __import__(name, scope, local, wanted or (), level)

    scope = function.__globals__ | {"__builtins__": vars(builtins) | {"__import__": find}}
    return types.FunctionType(
        function.__code__, scope, None, function.__defaults__, function.__closure__
    )


def without_text(entry: Entry) -> tuple[Entry, str | None]:
    """A copy with no logs, source or pickles, and apart from it the source of its guards."""

    def blanked(value: Any, *names: str, **others: Any) -> Any:
        value = copy.copy(value)
        logs = [x for x in vars(value) if x.endswith(("_str", "_stack_traces")) or x in names]
        vars(value).update(dict.fromkeys(logs), **others)
        return value

    bare = blanked(entry, "guards_expr", "serialized_bw_module")
    bare.sanitized_aot_config = blanked(
        entry.sanitized_aot_config, "aot_autograd_arg_pos_to_source", "precompile_backend_id"
    )
    bare.runtime_metadata = blanked(entry.runtime_metadata)
    if subclasses := entry.maybe_subclass_meta:
        bare.maybe_subclass_meta = blanked(subclasses, fw_metadata=blanked(subclasses.fw_metadata))
    return bare, entry.guards_expr


def guard_symbols(inputs: Sequence[Any]) -> dict[str, torch.SymInt]:
    """Under the names that an entry's guards have for them."""
    sizes = (x for x in inputs if isinstance(x, torch.SymInt) and x.node.hint is not None)
    return {f"t{number}": size for number, size in enumerate(sizes)}


def guardable_symbols(inputs: Sequence[Any]) -> set[sympy.Symbol]:
    """Those that an entry's guards can speak of."""
    return {x.node.expr for x in guard_symbols(inputs).values() if x.node.expr.is_Symbol}


def restore(entry: Entry, state: Sequence[torch.Tensor]) -> Callable[..., Any]:
    """The function that `trace` gave. `state` has the module's own tensors."""
    if not isinstance(entry, aot_autograd_result.BundledAOTAutogradResult) or entry.guards_expr:
        raise ValueError("it is not AOTAutograd's result")
    run = entry.wrap_post_compile([], entry.sanitized_aot_config, {})
    compiled: Callable[..., Any] = torch.compiler.disable(lambda *args: run([*state, *args]))
    return compiled


_AOT = "torch._functorch._aot_autograd."
_ENTRY_CLASSES = {
    _AOT + "aot_autograd_result": """BundledAOTAutogradResult BundledCompiledBackward
        BundledCompiledForward""",
    _AOT + "descriptors": " ".join(x for x in vars(descriptors) if x.endswith(("Input", "Output"))),
    _AOT + "functional_utils": "ViewMetaSequence",
    _AOT + "runtime_wrappers": "AOTDedupeWrapper AOTSyntheticBaseWrapper",
    _AOT + "schemas": """AOTConfig CacheableAOTConfig InputAliasInfo MemoryFormatMeta MutationType
        OpaqueMeta OutputAliasInfo OutputType PlainTensorMeta SubclassCreationMeta SubclassMeta
        ViewAndMutationMeta""",
    "torch.distributed.tensor._dtensor_spec": "DTensorSpec ShardOrderEntry TensorMeta",
}
_MENTIONED_CLASSES = {
    "builtins": "bool float int",
    "types": "NoneType",
    "torch": "SymBool SymFloat SymInt Tensor",
    "torch.nn": "Parameter",
    "torch._subclasses.functional_tensor": "FunctionalTensor",
    "torch.distributed.tensor": "DTensor",
    "torch.distributed._functional_collectives": "AsyncCollectiveTensor",
}
# Each with its constructor's arguments.
_PLACEMENTS = {
    "Partial": ("reduce_op",),
    "Replicate": (),
    "Shard": ("dim",),
    "_StridedShard": ("dim", "split_factor"),
}
# These views check their bounds.
_VIEWS = """_unsafe_view alias as_strided detach diagonal expand permute select_int slice_Tensor
    split_Tensor split_with_sizes squeeze squeeze_dim squeeze_dims t transpose_int unbind_int unfold
    unsqueeze view view_as_complex view_as_real view_dtype"""
# What two views are compared by, and a hash that differs between processes.
DISPENSABLE_FIELDS = {("ViewMetaSequence", "metadata"), ("DTensorSpec", "_hash")}


def entry_classes() -> list[type]:
    """Those whose instances are nothing but their fields."""
    return _loaded(_ENTRY_CLASSES)


def mentioned_classes() -> list[type]:
    """Those that an entry may name, as the type of an input or output."""
    return _loaded(_MENTIONED_CLASSES)


def entry_constructors() -> dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]]:
    """For each class that C++ defines, how to take an instance apart and how to make it again."""

    def placement(kind: type) -> tuple[Any, Any]:
        names = _PLACEMENTS[kind.__name__]
        return lambda x: {name: getattr(x, name) for name in names}, lambda parts: kind(**parts)

    views = torch._C._functionalization
    constructors = {
        kind: placement(kind)
        for kind in _loaded({"torch.distributed.tensor.placement_types": " ".join(_PLACEMENTS)})
    }
    for kind in (getattr(views, f"{name}_ViewMeta", None) for name in _VIEWS.split()):
        if kind is not None:
            constructors[kind] = (kind.as_tuple, kind)
    constructors[views.InverseReturnMode] = (int, views.InverseReturnMode)
    return constructors


def _loaded(names: Mapping[str, str]) -> list[type]:
    """Leaves out what this release lacks, and imports nothing."""
    found = (getattr(sys.modules.get(home), x, None) for home in names for x in names[home].split())
    return [x for x in found if isinstance(x, type)]


def why_traces_are_off() -> str | None:
    ours, dynamo = torch._functorch.config, torch._dynamo.config
    reasons = {
        "PyTorch's caches are off": torch.compiler.config.force_disable_caches
        or not ours.enable_autograd_cache,
        "PyTorch stores it ahead of time": getattr(ours, "bypass_autograd_cache_key", False)
        or dynamo.caching_precompile,
        "compiled autograd needs the backward graph itself": dynamo.compiled_autograd
        or torch._dynamo.compiled_autograd.compiled_autograd_enabled,
        "the ranks partition it together": ours._sync_decision_cross_ranks,
        "it runs under a function transform": is_under_transform(),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def is_under_transform() -> bool:
    """One of `torch.func`'s, or forward-mode differentiation."""
    has_duals = torch.autograd.forward_ad._current_level >= 0
    return bool(has_duals or torch._C._functorch.peek_interpreter_stack())


def is_transformed(tensor: torch.Tensor) -> bool:
    """Whether one of `torch.func`'s transforms has wrapped it."""
    return bool(torch._C._functorch.is_functorch_wrapped_tensor(tensor))


def is_cacheable(node: fx.Node) -> bool:
    """Whether PyTorch vouches that the trace of a call follows from its arguments alone."""
    from torch._functorch._aot_autograd import autograd_cache

    if node.target is torch.ops.higher_order.tag_activation_checkpoint:
        return True  # Older releases refuse it for its policy, which `checkpoint_policy` gives.
    with torch._functorch.config.patch(autograd_cache_allow_custom_autograd_functions=True):
        try:
            autograd_cache.check_node_safe(node)
        except autograd_cache.BypassAOTAutogradCache:
            return False
    return True


def notes_for_tracing(node: fx.Node) -> tuple[Any, ...]:
    """What AOTAutograd reads of a node of Dynamo's, besides the call."""
    is_static = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return is_static, node.meta.get("custom")


def checkpoint_policy(module: fx.GraphModule) -> Any:
    """What picks the values that a selective checkpoint saves, or the hash that its author set."""
    policy = module.meta.get("_checkpoint_context_fn")
    return getattr(policy, "cache_hash", policy)


def subclass_parts(tensor: torch.Tensor) -> tuple[list[Any], Any] | None:
    """The tensors and other values that a wrapper such as DTensor holds."""
    if not torch.utils._python_dispatch.is_traceable_wrapper_subclass(tensor):
        return None
    names, context = tensor.__tensor_flatten__()
    return [getattr(tensor, name) for name in names], context


def is_fake(tensor: torch.Tensor) -> bool:
    return bool(torch._subclasses.fake_tensor.is_fake(tensor))


def real_object(value: Any) -> Any:
    """What a stand-in for a mesh or a process group stands for."""
    is_fake_object = isinstance(value, torch._library.fake_class_registry.FakeScriptObject)
    return value.real_obj if is_fake_object else value


def describe_mesh(mesh: Any) -> tuple[Any, ...]:
    with real_tensors():
        ranks = mesh.mesh.tolist()
    groups = getattr(mesh, "_dim_group_names", None)
    return mesh.device_type, ranks, mesh.mesh_dim_names, groups, mesh.get_coordinate()


def group_size(name: str) -> int | None:
    """None if no process group has that name."""
    try:
        return int(torch.distributed.distributed_c10d._get_group_size_by_name(name))
    except (RuntimeError, ValueError):
        return None


def describe_op(op: Any) -> tuple[Any, ...]:
    """How a custom op is declared."""
    effect = torch._higher_order_ops.effects._get_effect(op)
    return str(op._schema), sorted(map(str, op.tags)), str(effect)


def has_forward_gradients(graph: fx.Graph) -> bool:
    """The function that enters them has moved between versions."""
    return any(getattr(node.target, "__name__", "") == "_enter_dual_level" for node in graph.nodes)


def entered_autocasts(graph: fx.Graph) -> list[tuple[Any, ...]]:
    """The arguments of each."""
    target = torch.amp.autocast_mode._enter_autocast
    return [node.args for node in graph.find_nodes(op="call_function", target=target)]


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """New tensors are fake, and the sizes that they make up are forgotten."""
    with (
        torch._guards.TracingContext.get().fake_mode,
        enable_python_dispatcher(),
        shape_env().ignore_fresh_unbacked_symbols(),
        torch.autograd.set_multithreading_enabled(False),
        without_saving_hooks(),
    ):
        yield


def quiet_fake_errors() -> Any:
    """A context in which an op that fails on fake tensors is not logged."""
    return mock.patch.object(torch._subclasses.fake_tensor.log, "disabled", True)


def record_ops(function: Callable[..., Any], fakes: Sequence[Any]) -> fx.GraphModule:
    return make_fx(function)(*fakes)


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
    joint: fx.GraphModule,
    *args: Any,
    draws: Sequence[fx.Node],
    revise: Callable[[fx.Graph, list[fx.Node]], list[fx.Node]],
    **kwargs: Any,
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """PyTorch's partitioner, kept from repeating the `draws` and from merging two of them.

    `revise` has the last word on what is saved.
    """
    from torch._functorch import compile_utils, partitioners

    for node in draws:
        keep_saved(node)
    ops = [*compile_utils.rand_ops, *{compile_utils.get_aten_target(node) for node in draws}]
    choose = partitioners.choose_saved_values_set

    def choose_with_draws(graph: fx.Graph, facts: Any, memory_budget: float = 1) -> Any:
        # A budget of 0 would save the inputs and nothing else.
        budget = memory_budget or (math.ulp(1.0) if draws else 0)
        return revise(graph, choose(graph, facts, budget))

    with (
        mock.patch.object(compile_utils, "rand_ops", ops),
        mock.patch.object(partitioners, "choose_saved_values_set", choose_with_draws),
        mock.patch.object(partitioners, "fx_graph_cse", _merge_repeats),
    ):
        forward, backward = partitioners.min_cut_rematerialization_partition(joint, *args, **kwargs)
    # It leaves an unused copy of a draw in the backward pass, if the operands are there.
    backward.graph.eliminate_dead_code(lambda x: x.is_impure(impure_random=is_backward(x)))
    backward.recompile()
    return forward, backward


def _merge_repeats(graph: fx.Graph, *args: Any, **kwargs: Any) -> fx.Graph:
    """Eliminates common subexpressions, but never across a write."""
    from torch._functorch import compile_utils

    def count_writes(graph: fx.Graph) -> None:
        count = 0
        for node in graph.nodes:
            # A few of Inductor's own ops say that they write only by their names.
            count += mutates(node.target) or "_." in str(node.target)
            node.meta["kiln_writes"] = count

    merge = _without_importing(
        compile_utils.fx_graph_cse,
        compute_mutation_region_ids=count_writes,
        same_mutation_regions=lambda a, b: a.meta["kiln_writes"] == b.meta["kiln_writes"],
    )
    return merge(graph, *args, **kwargs)


def static_inputs() -> list[int]:
    """The places of parameters, buffers and marked tensors among the forward pass's inputs."""
    return list(torch._guards.TracingContext.get().fw_metadata.static_input_indices)


def breaks_capture(node: fx.Node) -> bool:
    from torch._inductor.utils import is_cudagraph_unsafe_fx_node

    return bool(is_cudagraph_unsafe_fx_node(node))


def is_unsafe_in_graph(op: Any) -> bool:
    return torch.Tag.cudagraph_unsafe in getattr(op, "tags", ())


def as_cuda_graph(
    run: Callable[[list[Any]], list[Any]],
    inputs: list[Any],
    *,
    kind: str,
    device: int,
    static: Sequence[int],
    written: tuple[int, ...],
    output_count: int,
) -> Callable[[list[Any]], Any]:
    """Its first call warms up, its second records, and later ones replay."""
    from torch._inductor.cudagraph_trees import cudagraphify_impl
    from torch._inductor.cudagraph_utils import PlaceholderInfo

    replay: Callable[[list[Any]], Any] = cudagraphify_impl(
        run,
        inputs,
        static,
        device_index=device,
        is_backward=kind == "backward",
        is_inference=kind == "inference",
        stack_traces=[None] * output_count,
        placeholders=tuple(PlaceholderInfo(str(i), None, [], None) for i in range(len(inputs))),
        mutated_input_idxs=written,
    )
    return replay


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def keep_saved(node: fx.Node) -> None:
    """Bars the partitioner from making it again, unless a checkpoint asks for that."""
    if not (is_backward(node) or is_checkpointed(node)):
        node.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE


def must_be_saved(node: fx.Node) -> bool:
    return node.meta.get("recompute") is torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE


def is_checkpointed(node: fx.Node) -> bool:
    from torch._functorch import partitioners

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


def zero_tangent(node: Any, slot: int) -> torch.Tensor:
    """For an output of autograd's node. It is one element, broadcast."""
    output = node._input_metadata[slot]
    return torch.zeros((), dtype=output.dtype, device=output.device).expand(output.shape)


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


def custom_op_base(node: fx.Node) -> fx.Node | None:
    """If the node is an argument as a custom op or a Triton kernel leaves it, its old value."""
    call: Any = node.args[0] if node.target is operator.getitem else None
    if _is_triton_call(call):
        is_view = node.args[1] in (call.kwargs.get("tensor_bases") or ())
        return None if is_view else call.kwargs["kwargs"][node.args[1]]
    if getattr(call, "target", None) is not torch.ops.higher_order.auto_functionalized_v2:
        return None
    place = _base_number(call, node)
    return call.kwargs["_all_bases"][place] if place >= 0 else None


def operands_besides(call: fx.Node, written: fx.Node) -> Any:
    """Those of a custom op's call, apart from the one that `written` is the new value of."""
    if _is_triton_call(call):
        return [x for name, x in call.kwargs["kwargs"].items() if name != written.args[1]]
    bases = list(call.kwargs["_all_bases"])
    del bases[_base_number(call, written)]
    return {**call.kwargs, "_all_bases": bases}


def view_offsets(call: fx.Node) -> dict[str, fx.Node]:
    """The keywords that place a custom op's written views in storage, each with the view's base."""
    if call.target is not torch.ops.higher_order.auto_functionalized_v2:
        return {}
    names = (x.removesuffix("_base_index") for x in call.kwargs if x.endswith("_base_index"))
    return {
        f"{name}_storage_offset": call.kwargs["_all_bases"][call.kwargs[f"{name}_base_index"]]
        for name in names
        if f"{name}_storage_offset" in call.kwargs
    }


def spare_clone(call: fx.Node, written: fx.Node) -> None:
    """Lets the custom op write that argument itself."""
    if _is_triton_call(call):
        names = [name for name in call.kwargs["tensors_to_clone"] if name != written.args[1]]
        call.update_kwarg("tensors_to_clone", names)
        return
    cloned = call.kwargs.get("_only_clone_these_bases", range(len(call.kwargs["_all_bases"])))
    place = _base_number(call, written)
    call.update_kwarg("_only_clone_these_bases", tuple(x for x in cloned if x != place))


def _is_triton_call(node: fx.Node | None) -> bool:
    return getattr(node, "target", None) is torch.ops.higher_order.triton_kernel_wrapper_functional


def _base_number(call: fx.Node, result: fx.Node) -> int:
    """The op's own results come first, so theirs is negative."""
    return int(result.args[1] - len(call.meta["val"]) + len(call.kwargs["_all_bases"]))


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def overlapping(tensors: list[torch.Tensor]) -> set[int]:
    """The positions of those that may share elements, among tensors of one storage."""
    return set(torch._C._dynamo.guards.compute_overlapping_tensors(tensors, symbolic=False))


def autocast_settings() -> list[Any]:
    return [
        (device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
        for device in torch._C._autocast_supported_devices()
    ]


def tracing_settings() -> list[Any]:
    """The switches without a public getter that choose which ops a trace holds."""
    inductor = torch._inductor.config
    return [
        [int(backend) for backend in torch._C._get_sdp_priority_order()],
        torch._C._is_view_replay_enabled(),
        torch.fx.experimental._config.save_config_portable(),
        {k: x for k, x in torch._functorch.config.get_config_copy().items() if "cache" not in k},
        inductor.post_grad_fusion_options,
        inductor.unbacked_symint_fallback,
        dataclasses.astuple(shape_env().settings),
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


def set_example_value(node: fx.Node, value: Any) -> None:
    node.meta["example_value"] = value


def ops_called_by[T](function: Callable[[], T]) -> tuple[list[str], T]:
    """The names of the ATen ops that do its work, and its result."""
    names = []

    class Listing(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            names.append(str(op))
            return op(*args, **(kwargs or {}))

    with torch.inference_mode(False), Listing():
        return names, function()


_UNSEEN_WRITERS = re.compile(r"^_.*[^_]_$|batch_norm|instance_norm|fake_quant")


def is_plain_fake(value: Any) -> bool:
    """Not a subclass's stand-in, nor one that `vmap` or `grad` has wrapped."""
    return isinstance(value, torch._subclasses.FakeTensor)


def unwrapped(value: Any) -> Any:
    """Without the wrappers of `vmap` and `grad`, which have no storage."""
    while isinstance(value, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(
        value
    ):
        value = torch._C._functorch.get_unwrapped(value)
    return value


def may_be_written(node: fx.Node) -> bool:
    """Whether Dynamo's graph may write the tensor. A write through `data` shows only on that."""
    tensor = example_value(node)
    is_hidden = unwrapped(tensor) is not tensor or any(map(_may_write_unseen, node.users))
    return bool(is_hidden or tensor.is_inference() or tensor._version)


def _may_write_unseen(call: fx.Node) -> bool:
    """Whether a call in Dynamo's graph may write an argument and leave its version as it was."""
    target = call.target
    if call.op != "call_function":
        return bool(call.op == "call_module")
    if target is operator.setitem:  # PyTorch 2.10 does not count this one.
        return True
    if is_higher_order(target):
        names = (x.target for x in call.all_input_nodes if x.op == "get_attr")
        parts = (getattr(call.graph.owning_module, name) for name in names)
        inner = (x for part in parts if isinstance(part, fx.GraphModule) for x in part.graph.nodes)
        return "triton" in str(target) or any(map(_may_write_unseen, inner))
    if isinstance(target, torch._ops.OpOverloadPacket):
        return any(mutates(getattr(target, name)) for name in target.overloads())
    home = (getattr(target, "__module__", None) or "torch").partition(".")[0]
    is_foreign = home not in ("torch", "_operator", "builtins", "math")
    return (
        is_foreign
        or mutates(target)
        or bool(_UNSEEN_WRITERS.search(getattr(target, "__name__", "")))
    )


def run_if_repeatable(function: Callable[[], Any]) -> Any:
    """Runs it on real tensors. Gives None if it fails, or if another run might differ."""

    class Repeatable(torch.utils._python_dispatch.TorchDispatchMode):  # type: ignore[misc]
        def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            is_unsettled = torch.Tag.nondeterministic_seeded in op.tags or "empty" in str(op)
            if is_unsettled or op.namespace != "aten":
                raise RuntimeError(f"{op} may not repeat its result")
            return op(*args, **(kwargs or {}))

    with contextlib.suppress(Exception), real_tensors(), Repeatable():
        return function()
    return None


def original_op(node: fx.Node) -> Any:
    """The op that was decomposed into this node, or its own."""
    return node.meta.get("original_aten", node.target)


def compile_id() -> str:
    return str(torch._guards.CompileContext.current_compile_id() or "loaded")


def frame_id() -> tuple[Any, ...]:
    """Names the function that Dynamo is compiling, and which of its compiles this is."""
    code = (torch._guards.TracingContext.get_traced_code() or [frame_id.__code__])[0]
    number = torch._guards.CompileContext.current_compile_id()
    return code.co_qualname, code.co_code, getattr(number, "frame_compile_id", None)


def frame_seconds() -> float:
    """How long Dynamo has been at its present function."""
    context = torch._dynamo.utils.get_metrics_context()
    return float(time.time_ns() - context._start_time_ns) / 1e9 if context.in_progress() else 0


def around_compiles(start: Callable[[Any], None], end: Callable[[Any], None]) -> None:
    """Has Dynamo call these, until `torch.compiler.reset()`."""
    handler = torch._dynamo.callback.callback_handler
    if start not in handler.start_callbacks:
        handler.register_start_callback(start)
        handler.register_end_callback(end)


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


def name_of(op: Any) -> str:
    """Its path under `torch.ops`."""
    return f"{op.namespace}.{op.name()}" if is_higher_order(op) else str(op)


def op_named(name: str) -> Any:
    if name.startswith("prims."):
        fma()  # Its module defines some of them.
    op = torch.ops
    for part in name.split("."):
        op = getattr(op, part)
    if not (is_op(op) or is_higher_order(op)):
        raise ValueError(f"{name!r} is not an op")
    return op


def is_dispatched(op: Any) -> bool:
    """Whether it is one overload of a tensor op, and not a builtin of TorchScript's."""
    return isinstance(op, torch._ops.OpOverload) and torch._C._dispatch_has_kernel(op.name())


def namespace_of(op: Any) -> str:
    return str(op).partition(".")[0]


def is_higher_order(target: Any) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def mutates(target: Any) -> bool:
    schema = getattr(target, "_schema", None)
    return schema is not None and bool(schema.is_mutable)


def may_write(node: fx.Node) -> bool:
    return mutates(node.target) or is_higher_order(node.target)


def is_wait(node: fx.Node) -> bool:
    """For a collective."""
    return str(node.target) == "_c10d_functional.wait_tensor.default"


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


# Before the settings were each thread's own, calls in two threads could undo each other's.
_is_per_thread = isinstance(
    torch._dynamo.config._config["recompile_limit"].user_override, contextvars.ContextVar
)
_in_force: Any = threading.local() if _is_per_thread else types.SimpleNamespace()
_settings_lock = threading.Lock()


@contextlib.contextmanager
def settings_for_blocks(blocks: int, symbols: Sequence[str]) -> Iterator[None]:
    """Sets Dynamo up for a model that is compiled block by block, or whole if it has none."""
    config, compiler = torch._dynamo.config, torch.compiler.config
    with _settings_lock:
        calls = vars(_in_force).setdefault("calls", [])
        if not calls:
            limits = config.recompile_limit, config.accumulated_recompile_limit
            _in_force.usual = *limits, config.optimize_ddp, compiler.dynamic_sources
        limit, total_limit, optimize_ddp, sources = _in_force.usual
        # These take a fraction of the time of `config.patch`.
        patches = [
            config._make_closure_patcher(
                # Blocks that share code, but cannot share a trace, each get the usual number.
                recompile_limit=limit * max(blocks, 1),
                accumulated_recompile_limit=total_limit * max(blocks, 1),
                # Without these guards, a block would take the trace of one that differs from it.
                skip_nnmodule_hook_guards=False,
                skip_fsdp_guards=False,
                skip_guards_on_constant_func_defaults=False,
                # DDP's reductions already overlap with the backward pass, between blocks.
                optimize_ddp=False if blocks else optimize_ddp,
            ),
            compiler._make_closure_patcher(
                dynamic_sources=",".join(filter(None, [sources, *symbols]))
            ),
        ]
        reverts = [patch() for patch in patches]
        if not calls:
            _in_force.reverts = reverts
        calls.append(patches)
    # A checkpoint must replay its trace, though a later block may add a more general one.
    set_newest_first = torch._C._dynamo.eval_frame._set_lru_cache
    was_newest_first = blocks and set_newest_first(False)
    try:
        yield
    finally:
        if was_newest_first:  # PyTorch 2.10 does not say what it was, so there it stays off.
            set_newest_first(True)
        with _settings_lock:
            calls.remove(patches)
            for step in calls[-1] if calls else _in_force.reverts:
                step()


_time_guards = torch._dynamo.guards.profile_guard_manager
_name_of_function = torch._dynamo.symbolic_convert.get_funcname


@contextlib.contextmanager
def without_dynamos_chores() -> Iterator[None]:
    """It collects garbage after a trace. For logs, it times guards and tokenizes source files."""
    guards, converter = torch._dynamo.guards, torch._dynamo.symbolic_convert
    if not torch._logging._internal.log_state.artifact_names:
        guards.profile_guard_manager, converter.get_funcname = lambda *_: 0.0, lambda *_: None
    try:
        with torch._dynamo.config.patch(run_gc_after_compile=False):
            yield
    finally:
        guards.profile_guard_manager, converter.get_funcname = _time_guards, _name_of_function


def can_guard(placeholder: fx.Node) -> bool:
    source = getattr(placeholder, "_dynamo_source", None)
    return source is not None and not torch._dynamo.source.is_from_skip_guard_source(source)


def guard_argument(placeholder: fx.Node, holds: Callable[[Any], bool], what: str) -> None:
    """Has Dynamo use its graph only while that holds of the argument."""
    build = functools.partial(_build_predicate, holds=holds, what=what)
    _add_guard(placeholder._dynamo_source, build)


def guard_attribute(placeholder: fx.Node, name: str) -> None:
    """The same for a constant attribute, which is checked without running Python."""
    source = torch._dynamo.source.AttrSource(placeholder._dynamo_source, name)
    _add_guard(source, torch._dynamo.guards.GuardBuilder.CONSTANT_MATCH)


def guard_written_objects() -> None:
    """Dynamo guards that two ways to one object stay so, but not that two objects stay two."""
    effects = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.side_effects
    guards = torch._guards.TracingContext.get().guards_context.dynamo_guards
    guarded, by_type = {guard.originating_source for guard in guards}, defaultdict(list)
    for value in effects.keepalive:
        variable = effects.id_to_variable.get(id(value))
        if variable is not None and variable.source in guarded:
            by_type[type(value)].append(variable)
    for kind, variables in by_type.items():
        sources = list({variable.source: None for variable in variables})
        is_written = not issubclass(kind, torch.Tensor) and any(map(effects.is_modified, variables))
        if is_written and len(sources) > 1:
            _add_guard(sources[0], functools.partial(_build_distinctness, sources=tuple(sources)))


def _add_guard(source: Any, build: Callable[..., None]) -> None:
    torch._dynamo.guards.install_guard(source.make_guard(build))


# Newer releases take the user's stack with a guard.
_NO_STACK = [None] * ("arg2" in torch._C._dynamo.guards.GuardManager.add_lambda_guard.__doc__)


def _build_predicate(builder: Any, guard: Any, holds: Callable[[Any], bool], what: str) -> None:
    builder.get_guard_manager(guard).add_lambda_guard(holds, [f"{guard.name} {what}"], *_NO_STACK)
    # Dynamo skips the guards of a tensor in a dict that is unchanged, unless it reads an attribute.
    attribute = torch._dynamo.source.AttrSource(guard.originating_source, "is_leaf")
    builder.get_guard_manager_from_source(attribute)


def _build_distinctness(builder: Any, _: Any, sources: Sequence[Any]) -> None:
    names = ", ".join(builder.arg_ref(source.make_guard(None)) for source in sources)
    code = [f"len(set(map(id, [{names}]))) == {len(sources)}"]
    builder.add_python_lambda_leaf_guard_to_root(code, code)


def global_hook_kinds() -> tuple[bool, ...]:
    """Which kinds of hook are set on all modules. Dynamo does not guard their absence."""
    home = torch.nn.modules.module
    forward = home._global_forward_pre_hooks, home._global_forward_hooks
    return tuple(
        map(bool, (*forward, home._global_backward_pre_hooks, home._global_backward_hooks))
    )


def is_traced_by_fx() -> bool:
    return bool(torch.fx._symbolic_trace.is_fx_symbolic_tracing())


def is_skipped(function: Callable[..., Any]) -> bool:
    """Whether Dynamo would skip the function's frame, because of the file that it is in."""
    return bool(torch._dynamo.trace_rules.check(function))


def is_compiled_by_torch(module: torch.nn.Module) -> bool:
    return isinstance(module, torch._dynamo.OptimizedModule) or bool(module._compiled_call_impl)


def mark_unwritten(tensor: torch.Tensor) -> None:
    """Makes its storage copy-on-write. With the clone gone, a write only clears that mark."""
    with torch._C._DisableTorchDispatch(), contextlib.suppress(RuntimeError):
        torch._lazy_clone(tensor)


def is_unwritten(tensor: torch.Tensor) -> bool:
    return bool(torch._C._is_cow_tensor(tensor))


def version(tensor: torch.Tensor) -> int:
    """Counts the writes to it."""
    return int(tensor._version)
