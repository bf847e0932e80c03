"""Compiles the pieces of a model, so that those of a kind share their traces and no others do."""

import itertools
from collections.abc import Callable, Hashable, Iterable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from kiln.torch import _positions, _private
from kiln.torch._backend import backend
from kiln.torch._blocks import structure
from kiln.torch._functions import copy_of

type Method = Callable[..., Any]

# Modules that are alike may get inputs of several sizes: stages of a few, experts of any number.
# Past this many, they share a trace, whose sizes become dynamic.
_MOST_SIZES = 6
_numbers = itertools.count()


class Compiler:
    """Holds one model's traces.

    Dynamo keeps traces by code object, and its record of which sizes vary by the code's name. So
    each kind of piece gets a copy of the code, under a name of its own.
    """

    def __init__(self, dynamic: bool | None, blocks: int, positions: Iterable[str]) -> None:
        self._dynamic, self._blocks = dynamic, blocks
        self._symbols = _positions.source_patterns(positions)
        self._kinds: dict[Hashable, dict[Hashable, Method]] = {}

    def piece(self, function: Method, fullgraph: bool = False) -> Method:
        """Compiles a method for one module. Its kind is settled at its first call."""
        compiled: Method | None = None
        settings: Any = None

        def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            nonlocal compiled, settings
            if compiled is None:
                settings = _private.settings_for_pieces(self._blocks, self._symbols)
                compiled = self._find(function, fullgraph, module, [*args, *kwargs.values()])
            undo = settings()
            try:
                return compiled(module, *args, **kwargs)
            finally:
                undo()

        return run

    def block(self, function: Method, fullgraph: bool, position: int | None) -> Method:
        """A piece that is called in the same way wherever it lies in its stack."""
        piece = self.piece(function, fullgraph)

        def run(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            given = args[0] if args and _lacks_gradient(args[0], module) else None
            if given is not None:
                # Later blocks' inputs need a gradient. One more costs less than a second trace.
                copy = given.detach().requires_grad_().clone()
                args = tuple(copy if x is given else x for x in args)
                kwargs = {name: copy if x is given else x for name, x in kwargs.items()}
                version = _private.version(copy)
            places = [] if position is None else _positions.focus([*args, *kwargs.values()], position)
            try:
                result = piece(module, *args, **kwargs)
            finally:
                _positions.restore(places)
            if given is not None and _private.version(copy) != version:
                given.copy_(copy)
            return result

        return run

    def _find(
        self, function: Method, fullgraph: bool, module: nn.Module, arguments: list[Any]
    ) -> Method:
        by_inputs = self._kinds.setdefault((_identity(function), structure(module)), {})
        tensors = (x for x in arguments if isinstance(x, Tensor))
        inputs: Hashable = tuple(map(_layout, tensors))
        if inputs not in by_inputs and len(by_inputs) >= _MOST_SIZES:
            inputs = None
        if inputs not in by_inputs:
            by_inputs[inputs] = torch.compile(
                _renamed(function, f"{type(module).__name__}_{next(_numbers)}"),
                backend=backend,
                dynamic=self._dynamic,
                fullgraph=fullgraph,
            )
        return by_inputs[inputs]


def _identity(function: Any) -> Hashable:
    """Equal for the parts that two modules' splits made of one method."""
    is_bare = isinstance(function, FunctionType) and not function.__closure__
    if is_bare and not (function.__defaults__ or function.__kwdefaults__):
        return function.__code__, id(function.__globals__)
    return function  # type: ignore[no-any-return]


def _layout(tensor: Tensor) -> Hashable:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return (tensor.shape, tensor.stride()) if is_dense else None


def _lacks_gradient(x: Any, block: nn.Module) -> bool:
    return (
        type(x) is Tensor
        and not x.requires_grad
        and torch.is_grad_enabled()
        and x.is_floating_point()
        and _layout(x) is not None
        and not x.is_inference()
        and any(parameter.requires_grad for parameter in block.parameters())
    )


def _renamed(function: Any, name: str) -> FunctionType:
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    # Dynamo starts no trace in PyTorch's own code.
    is_traced = isinstance(function, FunctionType) and not _private.is_skipped(function)
    entry: Any = function if is_traced else call
    return copy_of(entry, entry.__code__.replace(co_name=name))
