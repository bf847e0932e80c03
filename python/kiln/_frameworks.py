"""Decides which calls PyTorch or JAX must see. It imports neither unless the process has."""

from __future__ import annotations

import functools
import sys
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from kiln import _dtypes, _kiln

if TYPE_CHECKING:
    from kiln._agent import Job
    from kiln._program import Program

by_token: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""The kernels and functions that TorchDynamo's graphs name."""


def is_torch(array: object) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def is_jax(array: object) -> bool:
    return "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array)


def is_jax_tracer(array: object) -> bool:
    return "jax" in sys.modules and isinstance(array, sys.modules["jax"].core.Tracer)


def jax_dtype(dtype: str) -> str:
    """Without x64, JAX narrows what it is given."""
    jax = sys.modules["jax"]
    return _dtypes.named(jax.dtypes.canonicalize_dtype(_dtypes.LONG_NAMES[dtype]))


def _tracer_of(arrays: Sequence[Any]) -> Any:
    """The binding of the framework that is tracing or transforming these arrays, if one is."""
    if any(map(is_torch, arrays)):
        binding = _import("kiln._torch")
        return binding if binding.are_traced(arrays) else None
    return _import("kiln._jax") if any(map(is_jax_tracer, arrays)) else None


def launcher_for(program: Program, arrays: Sequence[Any]) -> Callable[..., Any]:
    """For a `kiln.jit` call: a kernel, or a function of the arrays and the scalars."""
    if any(map(is_jax, arrays)):
        return functools.partial(_import("kiln._jax").launch_on_numbers, program)
    if any(map(is_torch, arrays)):
        binding = _import("kiln._torch")
        if not binding.are_plain(arrays):
            return functools.partial(binding.launch, program)
    gpus = (example["gpu"] for example in _kiln.describe(tuple(arrays)))
    return program.kernel(next((gpu for gpu in gpus if gpu is not None), -1), arrays)


@functools.cache
def _import(name: str) -> Any:
    __import__(name)
    return sys.modules[name]


def new_token(owner: object) -> str:
    """No other process has the same, so PyTorch's caches on disk cannot mistake it."""
    token = uuid.uuid4().hex
    by_token[token] = owner
    return token


def traceable[T: type](cls: T) -> T:
    """Gives a class a `__call__` that TorchDynamo can trace, while Python keeps the native one."""

    def __call__(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if "torch" in sys.modules:
            import torch

            writes = "out" in keywords or "stream" in keywords
            if torch.compiler.is_dynamo_compiling() and not (writes and is_kernel) and self._token:
                from kiln._dynamo import call

                return call(self._token, arguments, keywords)
        return native_call(self, *arguments, **keywords)

    is_kernel = issubclass(cls, _kiln.Launcher)
    native_call: Any = (_kiln.Launcher if is_kernel else _kiln.Dispatcher).__call__
    _kiln.set_beside_slots(cls, "__call__", __call__)
    return cls


class Launcher(_kiln.Launcher):
    """What the frameworks need of a kernel."""

    _job: Job | None
    _options: dict[str, Any]
    _current_token: str | None = None

    @functools.cached_property
    def _program(self) -> Program | None:
        if self._job is None:
            return None
        source, examples = self._job.source, self._job.examples or []
        if source.is_region:
            text = _kiln.region_as_json(source.data, [(x["dtype"], x["shape"]) for x in examples])
        else:
            text = source.data.decode()
        program: Program = _import("kiln._program").of(text, (), self._options["server"])
        return program.bound([x["shape"] for x in examples]) if self._job.bind else program

    def _hand_over(
        self, arrays: tuple[Any, ...], scalars: Any, needs_gradient: bool
    ) -> tuple[Any, ...] | None:
        """The launcher calls this with what it would refuse. None leaves it refused."""
        binding = _import("kiln._torch") if needs_gradient else _tracer_of(arrays)
        if binding is None or self._program is None:
            return None
        results: tuple[Any, ...] = binding.launch(self._program, arrays, scalars)
        return results

    def _get_token(self) -> str | None:
        if self._current_token is None and self._job is not None:
            self._current_token = new_token(self)
        return self._current_token
