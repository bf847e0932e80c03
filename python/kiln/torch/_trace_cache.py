"""Decides when a stored trace may stand for a graph. PyTorch's own key misses much of this."""

import functools
import hashlib
import operator
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import fx

from kiln.torch import _private
from kiln.torch._aliasing import place_in_storage, storage_groups
from kiln.torch._sizes import expression, hint

# A trace holds the effect of code that it ran, and only a library's version stands for that code.
_LIBRARIES = ("torch", "einops", "builtins", "math", "_operator", "kiln")
_NAMESPACES = ("aten", "prims", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional")


def key_of(module: fx.GraphModule, inputs: Sequence[Any]) -> str | None:
    """None if no key can cover the graph, as when it calls a custom op whose body may change."""
    if not all(map(is_library_code, _code_used(module, inputs))):
        return None
    parts = [
        source_digest(),
        getattr(sys.modules.get("einops"), "__version__", None),
        _settings(inputs),
        [[(i, place_in_storage(inputs[i]), inputs[i] is inputs[group[0]]) for i in group]
         for group in storage_groups(inputs)],
        list(_float_symbols(module)),
        float_guards(),
        [hint(x) for x in inputs if isinstance(x, torch.SymInt)],  # Hints can change last bits.
    ]  # fmt: skip
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def float_guards() -> list[str]:
    """What is assumed of the floats that vary. A hit restores only the guards on integers."""
    shapes = _private.shape_env()
    if shapes is None:
        return []
    facts = [guard.expr for guard in shapes.guards] + list(shapes.replacements)
    about_floats = [x for x in facts if not all(symbol.is_integer for symbol in x.free_symbols)]
    return [_exactly(x) + _exactly(shapes.replacements.get(x)) for x in about_floats]


def is_library_code(code: Any) -> bool:
    if _private.is_op(code):
        return _private.namespace_of(code) in _NAMESPACES
    home = getattr(getattr(code, "__objclass__", code), "__module__", None) or ""
    return home.partition(".")[0] in _LIBRARIES


@functools.cache
def source_digest() -> str:
    """Keeps our entries in PyTorch's cache apart from Inductor's and from other versions'."""
    folder = Path(__file__).parent
    files = sorted([*folder.glob("*.py"), *folder.parent.glob("*.py")])
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _code_used(module: fx.GraphModule, inputs: Sequence[Any]) -> Iterator[Any]:
    """Functions, and the classes of tensors. A constant tensor, which no key holds, gives None."""
    arguments = {id(x) for x in (*module.parameters(), *module.buffers())}
    yield from map(type, (*inputs, *module.parameters(), *module.buffers()))
    for part in module.modules():
        yield type(part)
        for node in part.graph.nodes if isinstance(part, fx.GraphModule) else ():
            if node.op == "call_function":
                yield node.target
            elif node.op == "get_attr":
                value = operator.attrgetter(node.target)(part)
                is_constant = isinstance(value, torch.Tensor) and id(value) not in arguments
                yield None if is_constant else type(value)


def _settings(inputs: Sequence[Any]) -> list[Any]:
    cuda = torch.backends.cuda
    gpus = {x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda}
    return [
        *_private.tracing_settings(),
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_cache_enabled(),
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
        sorted(map(torch.cuda.get_device_capability, gpus)),
    ]


def _float_symbols(module: fx.GraphModule) -> Iterator[str]:
    """Ties the symbols in the guards to the graph's nodes."""
    values = map(_private.example_value, module.graph.nodes)
    return (_exactly(expression(x)) for x in values if isinstance(x, torch.SymFloat))


def _exactly(formula: Any) -> str:
    """`str` would round its floats."""
    return str(sympy.srepr(formula))
