"""Turns a Python function of arrays into kernels."""

import functools
import types
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, overload

from kiln import _frameworks, _guards, _kiln, _tracing

type DynamicAxes = Mapping[str, Mapping[int, str]]

_MOST_ENTRIES = 1024


class Entry(NamedTuple):
    """What serves calls with one signature. extension/dispatch.cc reads the first three fields."""

    guards: tuple[_guards.Guard, ...]
    launch: Callable[..., Any]  # A kernel, or a function of the arrays and the scalars.
    pack: Callable[[tuple[Any, ...]], Any] | None  # None gives the only output.
    statics: Mapping[str, Any]  # The key holds their addresses.


@_frameworks.traceable
class Function(_kiln.Dispatcher):
    """What `kiln.jit` gives. It is called like the function that it was made from."""

    __wrapped__: Callable[..., Any]
    __qualname__: str

    def __init__(self, function: Callable[..., Any], dynamic_axes: DynamicAxes) -> None:
        self.__qualname__ = repr(function)  # Not every callable has one.
        functools.update_wrapper(self, function, updated=())
        self._dynamic_axes = dynamic_axes
        self._entries: dict[Hashable, Entry] = {}
        # What all traces have read, and the token that stands for it in TorchDynamo's guards.
        self._watched: tuple[_guards.Guard, ...] = ()
        self._current_token: str | None = None

    def __repr__(self) -> str:
        return f"<kiln.jit of {self.__wrapped__!r}>"

    def __reduce__(self) -> str:
        return self.__qualname__  # By name, as a function is pickled.

    def graph(self, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        """The graph for such arguments, in the JSON format."""
        call = _tracing.Call(self.__wrapped__, arguments, keywords)
        return call.trace(self._dynamic_axes).graph

    def _trace_and_call(
        self, key: Hashable, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Any:
        """The dispatcher calls this when it has no entry, or a stale one."""
        call = _tracing.Call(self.__wrapped__, arguments, keywords)
        if call.is_nested:
            return self.__wrapped__(*arguments, **keywords)
        trace, guards = self._trace(call)
        launch = _frameworks.launcher_for(trace.program, call.arrays)
        if key is not None:
            if len(self._entries) >= _MOST_ENTRIES:
                self._entries.pop(next(iter(self._entries.copy())), None)
            self._entries[key] = Entry(guards, launch, trace.pack, call.statics)
        if isinstance(launch, _kiln.Launcher):
            results = launch(*call.arrays, scalars=call.scalars)
        else:
            results = launch(call.arrays, call.scalars)
        return results[0] if trace.pack is None else trace.pack(tuple(results))

    def _trace(self, call: _tracing.Call) -> tuple[_tracing.Trace, tuple[_guards.Guard, ...]]:
        guards_of = functools.partial(_guards.guards_of, self.__wrapped__)
        guards = guards_of(call.statics)
        current = {key: x for key, x in self._entries.copy().items() if _kiln.guards_hold(x.guards)}
        was_watched = _kiln.guards_hold(self._watched)
        trace = call.trace(self._dynamic_axes)
        if _kiln.guards_hold(guards):
            return trace, guards
        # The function's own side effects, such as counting its traces, make nothing stale.
        for key, entry in current.items():
            self._entries[key] = entry._replace(guards=guards_of(entry.statics))
        if was_watched:
            self._watched = guards_of({})
        return trace, guards_of(call.statics)

    def _get_token(self) -> str:
        if self._current_token is None or not _kiln.guards_hold(self._watched):
            self._watched = _guards.guards_of(self.__wrapped__, {})
            self._current_token = _frameworks.new_token(self)
        return self._current_token


@_frameworks.traceable
class _Method(Function):
    """Only this binds, since TorchDynamo 2.10 fails on a descriptor that an instance holds."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)


@overload
def jit(
    function: Callable[..., Any], /, *, dynamic_axes: DynamicAxes | None = None
) -> Function: ...
@overload
def jit(*, dynamic_axes: DynamicAxes | None = None) -> Callable[[Callable[..., Any]], Function]: ...
def jit(
    function: Callable[..., Any] | None = None, /, *, dynamic_axes: DynamicAxes | None = None
) -> Any:
    """Runs a function of NumPy's, PyTorch's or JAX's arrays as fused kernels.

    The function is traced on `kiln.Value`s, once for each set of dtypes and shapes. Floats are
    passed at launch, and all other arguments are compiled in. With `dynamic_axes`, such as
    `{"x": {0: "rows"}}`, one kernel serves every extent of those axes.
    """
    if function is None:
        return functools.partial(jit, dynamic_axes=dynamic_axes)
    if not callable(function):
        raise TypeError(f"kiln.jit takes a function, not {type(function).__name__}")
    scope = getattr(function, "__qualname__", "").rpartition(".")[0]
    is_method = scope and not scope.endswith(">")
    return (_Method if is_method else Function)(function, dynamic_axes or {})
