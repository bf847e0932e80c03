"""`kiln.torch.compile`, which gives a model's modules compiled methods."""

import functools
import itertools
import operator
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from kiln.torch import _private
from kiln.torch._blocks import callees, find_stacks
from kiln.torch._functions import under_decorators
from kiln.torch._pieces import Compiler, Method
from kiln.torch._positions import positions_in
from kiln.torch._reach import chained_children, methods_of
from kiln.torch._splitting import split


def compile[M: nn.Module](model: M, *, dynamic: bool | None = None, fullgraph: bool = False) -> M:
    """Compiles a model in place and returns it. Each kind of repeated block is traced once.

    `dynamic` is that of `torch.compile`. `fullgraph` makes a graph break an error within a block,
    or anywhere in a model that has no blocks.
    """
    _check(model, dynamic, fullgraph)
    _Installer(model, dynamic, fullgraph).visit(model, is_model=True)
    return model


def _check(model: Any, dynamic: Any, fullgraph: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"kiln.torch.compile takes a torch.nn.Module, not {type(model).__name__}. "
            'For a function, use torch.compile(function, backend="kiln").'
        )
    if not isinstance(dynamic, bool | None):
        raise TypeError(f"dynamic must be True, False or None, not {dynamic!r}")
    if not isinstance(fullgraph, bool):
        raise TypeError(f"fullgraph must be True or False, not {fullgraph!r}")
    if _is_foreign(model):
        raise ValueError(
            "kiln.torch.compile takes the original model, not one that torch.compile or "
            "TorchScript has compiled"
        )
    for old in filter(None, map(_options_of, model.modules())):
        if old != (dynamic, fullgraph):
            raise ValueError(
                f"the model is already compiled, with dynamic={old[0]} and fullgraph={old[1]}"
            )


class _Installer:
    def __init__(self, model: nn.Module, dynamic: bool | None, fullgraph: bool) -> None:
        self._options, self._fullgraph = (dynamic, fullgraph), fullgraph
        self._blocks = {
            block: positions
            for stack in find_stacks(model)
            for block, positions in positions_in(stack).items()
        }
        self._holders: set[int] = set()
        self._chained: set[int] = set()  # The modules that each take what the last one gave.
        self._find_holders(model)
        names = {name for positions in self._blocks.values() for name in positions}
        self._compiler = Compiler(dynamic, len(self._blocks), names)

    def visit(self, root: nn.Module, is_model: bool = False) -> None:
        for module in callees(root):
            if _is_foreign(module):
                continue
            if id(module) in self._blocks:
                position = min(self._blocks[id(module)].values(), default=None)
                block = functools.partial(
                    self._compiler.block,
                    fullgraph=self._fullgraph,
                    position=position,
                    is_chained=id(module) in self._chained,
                )
                self._install(module, "forward", block)
                continue
            if id(module) in self._holders:
                self._holder(module)
            elif is_model or any(True for _ in (*module.parameters(), *module.buffers())):
                # Most are traced within their caller, and never on their own.
                fullgraph = self._fullgraph and not self._blocks
                piece = functools.partial(self._compiler.piece, fullgraph=fullgraph)
                self._install(module, "forward", piece, is_inlined=True)
            # Other code than the model's `forward` may call its children, as a training step does.
            for child in module.children() if is_model or id(module) in self._holders else ():
                self.visit(child)

    def _find_holders(self, module: nn.Module) -> bool:
        if id(module) in self._blocks or sum(map(self._find_holders, module.children())):
            self._holders.add(id(module))
        return id(module) in self._holders

    def _holder(self, module: nn.Module) -> None:
        def split_method(method: FunctionType) -> FunctionType | None:
            return split(method, module, self._holders, self._compiler.piece)

        def rewrite(method: Method) -> Method:
            if method is nn.Sequential.forward:
                return self._sequence(module)
            return under_decorators(method, split_method) or method

        for child in chained_children(module, self._holders):
            self._chained.update(map(id, callees(child)))
        for name in methods_of(module, self._holders):
            self._install(module, name, rewrite)

    def _sequence(self, sequence: Any) -> Method:
        """A `Sequential`'s loop, in which the modules between two blocks are one piece."""
        apart = {i for i, x in enumerate(sequence) if id(x) in self._holders}
        piece = functools.cache(lambda start: self._compiler.piece(_run_in_turn))

        def forward(self: nn.Sequential, input: Any) -> Any:
            for is_apart, run in itertools.groupby(enumerate(self), lambda x: x[0] in apart):
                positions, modules = zip(*run, strict=True)
                if is_apart:
                    input = _run_in_turn(self, modules, input)
                else:
                    input = piece(positions[0])(self, modules, input)
            return input

        return forward

    def _install(
        self,
        module: nn.Module,
        name: str,
        make: Callable[[Method], Method],
        is_inlined: bool = False,
    ) -> None:
        """Sets a bound method, which a copy binds to itself, and a pickle looks up by name."""
        old = getattr(module, name)
        if hasattr(old, "kiln_options"):
            return
        is_method = isinstance(old, MethodType) and old.__self__ is module
        plain = old.__func__ if is_method else lambda _, /, *args, **kwargs: old(*args, **kwargs)
        compiled = functools.partial(self._compiler.call, make(plain))

        def method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or _needs_plain_ops():
                return plain(self, *args, **kwargs)
            return compiled(self, *args, **kwargs)

        new: Any = method if is_inlined else torch.compiler.disable(method)
        new.kiln_options, new.__name__ = self._options, name
        if is_method:
            new.__wrapped__, new.__doc__ = plain, plain.__doc__
            if plain is not getattr(type(module), name):  # As after `self.forward = self.other`.
                new.__name__ = getattr(plain, "__name__", name)
        setattr(module, name, MethodType(new, module) if is_method else _Override(new, module, old))


class _Override:
    """Stands for a module's own `forward` that is not a method. Copies get the plain one."""

    def __init__(self, method: Any, module: nn.Module, old: Method) -> None:
        self._method, self._module, self.__wrapped__ = method, module, old
        self.kiln_options = method.kiln_options

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._method(self._module, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self.__wrapped__], 0)


def _run_in_turn(_: nn.Module, modules: tuple[nn.Module, ...], value: Any) -> Any:
    for module in modules:
        value = module(value)
    return value


def _needs_plain_ops() -> bool:
    """Whether a tracer or a transform is at work, which cannot see into compiled code."""
    is_exporting = torch.compiler.is_exporting() or torch.jit.is_tracing()
    return bool(is_exporting or _private.is_traced_by_fx() or _private.is_under_transform())


def _is_foreign(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or _private.is_compiled_by_torch(module)


def _options_of(module: nn.Module) -> Any:
    return getattr(vars(module).get("forward"), "kiln_options", None)
