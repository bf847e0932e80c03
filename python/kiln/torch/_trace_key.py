"""Decides when a stored trace may stand for a graph: the key covers all that tracing reads."""

import functools
import hashlib
import operator
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from kiln import _kiln
from kiln.torch import _private
from kiln.torch._aliasing import place_in_storage, storage_groups
from kiln.torch._custom_ops import CustomOps, is_custom
from kiln.torch._description import Describer, Unstorable, digest, exactly, name_of_code
from kiln.torch._grad_dtypes import grad_dtype
from kiln.torch._runtime import draws_as_aten
from kiln.torch._sizes import SYMBOLIC, example, expression, geometry, hint, symbols_of


class Key(NamedTuple):
    parts: dict[str, str]  # Digests, under names that can tell a user why a trace missed.
    lineage: str  # The same for a function from job to job, whatever the parts are.
    shared: list[Any]  # The GPUs and meshes that a trace may name.
    custom_ops: set[str]  # The ones that it may call.


def key_of(module: fx.GraphModule, inputs: Sequence[Any]) -> Key:
    """Raises Unstorable if no key can cover the graph."""
    if reason := _private.why_traces_are_off():
        raise Unstorable(reason)
    describer, state = Describer(), state_of(module)
    modules = {name: x for name, x in module.named_modules() if isinstance(x, fx.GraphModule)}
    autocasts = [x for part in modules.values() for x in _private.entered_autocasts(part.graph)]
    custom_ops = CustomOps(describer, autocasts)
    traced = [*state, *map(_private.example_value, module.graph.find_nodes(op="placeholder"))]
    arguments = [*state, *inputs]
    if len(traced) != len(arguments):
        raise Unstorable("its arguments are not its graph's")
    places = {id(x): ("state", number) for number, x in enumerate(state)}
    places |= {id(x): ("graph", number) for number, x in enumerate(modules.values())}
    parts = {
        "the arguments": [_argument(describer, *x) for x in zip(arguments, traced, strict=True)],
        "the graph": [_graph(describer, x, places, custom_ops) for x in modules.values()],
        "custom ops": custom_ops.behaviours,
        "how arguments share memory": describer.value(_overlaps(arguments)),
        "what is assumed of sizes and floats": _assumptions(
            traced, _private.guardable_symbols(inputs)
        ),
        "autocast": [_private.autocast_settings(), torch.is_autocast_cache_enabled()],
        "PyTorch's settings": describer.value(_settings()),
        "the kind of GPU": _gpus(describer.shared),
        "versions": _versions(),
    }
    # DistributedDataParallel makes several graphs of one function, which their inputs tell apart.
    names = [str(node.target) for node in module.graph.find_nodes(op="placeholder")[-1:]]
    digests = {name: digest(part) for name, part in parts.items()}
    return Key(digests, digest([_private.frame_id(), names]), describer.shared, custom_ops.names)


def state_of(module: fx.GraphModule) -> list[torch.Tensor]:
    """The tensors that a graph holds itself, as a compiled optimizer's does. They go first."""
    parameters = module.named_parameters(remove_duplicate=False)
    return [x for _, x in (*parameters, *module.named_buffers(remove_duplicate=False))]


def other_guards(symbols: set[sympy.Symbol]) -> list[str]:
    """What is assumed of floats and of other integers than these, which a hit does not restore."""
    shapes = _private.shape_env()
    facts = [guard.expr for guard in shapes.guards if not guard.expr.free_symbols <= symbols]
    facts += [symbol for symbol in shapes.replacements if not symbol.is_integer]
    return sorted({exactly(x) + exactly(shapes.replacements.get(x)) for x in facts})


@functools.cache
def source_digest() -> str:
    folder = Path(__file__).parent
    files = sorted([*folder.glob("*.py"), *folder.parent.glob("*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _argument(describer: Describer, given: Any, traced: Any) -> Any:
    """Only `traced` has symbols, and only `given` is as it was before the graph ran."""
    if not isinstance(given, torch.Tensor):
        if isinstance(given, bool | int | float):
            raise Unstorable("it takes a number that Dynamo has not made a symbol")
        return describer.value(given)
    gradient = given.is_leaf, given.requires_grad and str(grad_dtype(given))
    if _private.is_fake(given):  # One part of a graph that DistributedDataParallel has split.
        return describer.tensor(given), isinstance(given, torch.nn.Parameter), gradient
    kind = describer.value(type(given))
    if not isinstance(traced, torch.Tensor):
        raise Unstorable("Dynamo left no example of an argument")
    description = describer.tensor(traced)
    before, after = geometry(given), geometry(traced)
    if len(before) != len(after) or any(map(_differs, before, after)):
        raise Unstorable("it reshapes an argument in place")
    flags = given.requires_grad, gradient, given.is_inference(), _private.is_zero_tensor(given)
    return kind, description, flags, _private.base_of(given) is None


def _differs(given: int, traced: Any) -> bool:
    is_known = isinstance(traced, int) or traced.node.hint is not None
    return is_known and example(traced) != given


def _graph(
    describer: Describer, module: fx.GraphModule, places: dict[int, Any], custom_ops: CustomOps
) -> Any:
    vouched = set()

    def target(node: fx.Node) -> Any:
        call: Any
        if node.op == "placeholder":
            call = None
        elif node.op in ("get_attr", "call_module"):
            value = operator.attrgetter(node.target)(module)
            place = places.get(id(value)) or describer.value(value)
            call = place, describer.value((node.args, node.kwargs))
        elif is_custom(node.target):
            call = custom_ops.number(node), describer.value(node.all_input_nodes)
        else:
            call = describer.call(node)
            if node.op == "call_method":
                describer.value(_method(node))  # This refuses one that a user has added.
            elif node.op == "call_function" and node.target not in vouched:
                if not _private.is_cacheable(node):
                    raise Unstorable(f"no key can cover {name_of_code(node.target)}")
                vouched.add(node.target)
        notes = describer.value(_private.notes_for_tracing(node))
        return call, notes, _summary(describer, node), _group_sizes(node)

    policy = describer.value(_private.checkpoint_policy(module))
    return describer.graph(module.graph, target), policy


def _method(node: fx.Node) -> Any:
    owner = _private.real_object(_private.example_value(node.all_input_nodes[0]))
    if not hasattr(type(owner), node.target):
        raise Unstorable(f"no key can cover {node.target}")
    return getattr(type(owner), node.target)


def _summary(describer: Describer, node: fx.Node) -> Any:
    """Ties symbols to nodes, and shows which GPU a name such as "cuda:1" has meant."""
    value = _private.example_value(node)
    if isinstance(value, torch.Tensor):
        # A job may register its own rule for how an op shards its result.
        return describer.value(value.device), str(getattr(value, "placements", ""))
    return exactly(expression(value)) if isinstance(value, torch.SymFloat) else None


def _group_sizes(node: fx.Node) -> list[int | None]:
    """A collective has only its group's name, and its gradient may divide by the group's size."""
    if not (_private.is_op(node.target) and "c10d" in _private.namespace_of(node.target)):
        return []
    return [_private.group_size(x) for x in (*node.args, *node.kwargs.values()) if type(x) is str]


def _overlaps(arguments: Sequence[Any]) -> Any:
    return [
        [(i, place_in_storage(arguments[i]), arguments[i] is arguments[group[0]]) for i in group]
        for group in storage_groups(arguments)
    ]


def _assumptions(traced: Sequence[Any], symbols: set[sympy.Symbol]) -> Any:
    numbers = [x for x in traced if isinstance(x, SYMBOLIC)]
    ranges = _private.shape_env().var_to_range
    return [
        other_guards(symbols),
        [hint(x) for x in numbers if isinstance(x, torch.SymInt)],  # Hints can change last bits.
        # A trace's guards cover only the sizes that have a value, and may not narrow a range that
        # `mark_dynamic` has set.
        sorted(f"{x} {ranges.get(x)}" for x in symbols_of(numbers)),
    ]


def _settings() -> list[Any]:
    cuda = torch.backends.cuda
    return [
        *_private.tracing_settings(),
        torch.compiler.config.cache_key_tag,
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.backends.cudnn.enabled,
        torch.backends.mkldnn.enabled,
        torch.backends.opt_einsum.enabled,
        torch.backends.opt_einsum.strategy,
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        cuda.fp16_bf16_reduction_math_sdp_allowed(),
    ]


def _gpus(shared: Sequence[Any]) -> list[Any]:
    gpus = [x for x in shared if isinstance(x, torch.device)]
    if not (gpus and torch.cuda.is_available()):
        return []
    return [*map(torch.cuda.get_device_capability, gpus), torch.backends.cudnn.version()]


def _versions() -> list[Any]:
    optional = [getattr(sys.modules.get(x), "__version__", None) for x in ("einops", "opt_einsum")]
    ours = [_kiln.VERSION, source_digest(), draws_as_aten()]
    return [str(torch.__version__), torch.version.git_version, torch.version.cuda, *ours, *optional]
