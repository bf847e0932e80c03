"""Compiles the pieces of a model, so that those of a kind share their traces and no others do."""

import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn

from kiln.torch import _private
from kiln.torch._backend import backend
from kiln.torch._blocks import structure
from kiln.torch._collector import collecting_once
from kiln.torch._functions import copy_of
from kiln.torch._positions import at_position, source_patterns

type Method = Callable[..., Any]

# Modules that are alike may get inputs of several sizes: stages of a few, experts of any number.
# Past this many, they share a trace, whose sizes become dynamic.
_MOST_SIZES = 6
_numbers = itertools.count()
_running = threading.local()


class Compiler:
    """Holds one model's traces.

    Dynamo keeps traces by code object, and its record of which sizes vary by the code's name. So
    each kind of piece gets a copy of the code, under a name of its own.
    """

    def __init__(self, dynamic: bool | None, blocks: int, positions: Iterable[str]) -> None:
        self._dynamic, self._blocks = dynamic, blocks
        self._symbols = source_patterns(positions) if blocks else []
        self._kinds: dict[Hashable, dict[Hashable, Method]] = {}

    def call(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        """Runs any of the model's methods. The outermost call sets Dynamo up for those within."""
        if getattr(_running, "compiler", None) is self:
            return method(*args, **kwargs)
        outer, _running.compiler = getattr(_running, "compiler", None), self
        try:
            with _private.settings_for_blocks(self._blocks, self._symbols):
                return method(*args, **kwargs)
        finally:
            _running.compiler = outer

    def piece(self, function: Method, fullgraph: bool = False) -> Method:
        """Compiles a method for one module. Its kind is settled at its first call."""
        compiled: dict[Hashable, Method] = {}

        def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            hooks = _private.global_hook_kinds()
            if hooks in compiled:
                return compiled[hooks](module, *args, **kwargs)
            with collecting_once(), _private.without_dynamos_chores():
                compiled[hooks] = self._find(function, fullgraph, module, [*args, *kwargs.values()])
                return compiled[hooks](module, *args, **kwargs)

        return run

    def block(
        self, function: Method, fullgraph: bool, position: int | None, is_chained: bool
    ) -> Method:
        """A piece that is called in the same way wherever it lies in its stack."""
        piece = self.piece(function, fullgraph)
        placed = piece if position is None else at_position(piece, position)
        return _with_input_gradient(placed) if is_chained else placed

    def _find(
        self, function: Method, fullgraph: bool, module: nn.Module, arguments: list[Any]
    ) -> Method:
        kind = _identity(function), structure(module), _private.global_hook_kinds()
        by_inputs = self._kinds.setdefault(kind, {})
        tensors = (x for x in arguments if isinstance(x, Tensor))
        inputs: Hashable = tuple(map(_layout, tensors))
        if inputs not in by_inputs and len(by_inputs) >= _MOST_SIZES:
            inputs = None
        if inputs not in by_inputs:
            by_inputs[inputs] = torch.compile(
                _renamed(function, f"{type(module).__name__}_{next(_numbers)}"),
                backend=_backend_for_pieces,
                dynamic=self._dynamic,
                fullgraph=fullgraph,
            )
        return by_inputs[inputs]


def _backend_for_pieces(module: fx.GraphModule, inputs: Sequence[Any]) -> Method:
    """Two objects in one block's call may be one in another's, as its own entry and the last."""
    _private.guard_written_objects()
    return backend(module, inputs)


def _identity(function: Any) -> Hashable:
    """Equal for the parts that two modules' splits made of one method."""
    is_bare = isinstance(function, FunctionType) and not function.__closure__
    if is_bare and not (function.__defaults__ or function.__kwdefaults__):
        return function.__code__, id(function.__globals__)
    return function  # type: ignore[no-any-return]


def _layout(tensor: Tensor) -> Hashable:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return (tensor.dtype, tensor.shape, tensor.stride()) if is_dense else None


def _with_input_gradient(block: Method) -> Method:
    """In a chain, later blocks' inputs need a gradient, and one more costs less than a trace.

    Any other block may rely on its input having none, and so may one that can keep a mean of it.
    """

    def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not (args and _lacks_gradient(args[0], module)):
            return block(module, *args, **kwargs)
        given, copy = args[0], args[0].detach().requires_grad_().clone()
        version = _private.version(copy)
        result = block(module, *_swap(args, given, copy), **_swap(kwargs, given, copy))
        if _private.version(copy) != version:
            given.copy_(copy)
        return _swap(result, copy, given)

    return run


def _swap(value: Any, old: Tensor, new: Tensor) -> Any:
    if type(value) is tuple:
        return tuple(new if x is old else x for x in value)
    if type(value) is dict:
        return {key: new if x is old else x for key, x in value.items()}
    return new if value is old else value


def _lacks_gradient(x: Any, block: nn.Module) -> bool:
    return (
        type(x) is Tensor
        and not x.requires_grad
        and torch.is_grad_enabled()
        and x.is_floating_point()
        and _layout(x) is not None
        and not x.is_inference()
        and any(parameter.requires_grad for parameter in block.parameters())
        and not any(buffer.is_floating_point() for buffer in block.buffers())
    )


def _renamed(function: Any, name: str) -> FunctionType:
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    # Dynamo starts no trace in PyTorch's own code.
    is_traced = isinstance(function, FunctionType) and not _private.is_skipped(function)
    entry: Any = function if is_traced else call
    return copy_of(entry, entry.__code__.replace(co_name=name))
