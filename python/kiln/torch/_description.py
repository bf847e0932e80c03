"""Describes values and FX graphs exactly, and in the same way in every process."""

import dataclasses
import enum
import hashlib
import types
from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch import fx

from kiln.torch import _private
from kiln.torch._sizes import SYMBOLIC, expression, geometry

# A trace holds the effect of code that it ran, and only a library's version stands for that code.
LIBRARIES = ("torch", "einops", "builtins", "math", "_operator")
NAMESPACES = ("aten", "prims", "_c10d_functional", "_c10d_functional_autograd", "c10d_functional")

_PLAIN = {
    *(types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range),
    *(torch.dtype, torch.layout, torch.memory_format),
}
_CODE = (
    *(type, types.FunctionType, types.BuiltinFunctionType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType),
)


class Unstorable(Exception):
    """Its text says why no other process can use a graph's trace."""


def digest(description: Any) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()


def is_library_code(code: Any) -> bool:
    if _private.is_op(code):
        return _private.namespace_of(code) in NAMESPACES
    homes = [getattr(getattr(code, "__objclass__", code), "__module__", None)]
    if isinstance(code, types.FunctionType):  # `functools.wraps` lends it another's `__module__`.
        homes.append(code.__globals__.get("__name__"))
    return all((home or "").partition(".")[0] in LIBRARIES for home in homes)


def name_of_code(code: Any) -> str:
    return str(getattr(code, "__name__", type(code).__name__))


class Describer:
    """A description is made of plain values, so its `repr` is exact.

    GPUs and meshes are described by their places in `shared`, which is how a stored trace names
    them too. So ranks that differ only in their GPU's ordinal share a trace.
    """

    def __init__(self) -> None:
        self.shared: list[Any] = []
        self._numbers: dict[fx.Node, int] = {}

    def value(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if isinstance(value, fx.Node):
            return [self._numbers[value]]
        if isinstance(value, list | tuple):
            return kind.__name__, *map(self.value, value)
        if isinstance(value, dict):
            return "dict", *((self.value(key), self.value(x)) for key, x in value.items())
        if isinstance(value, SYMBOLIC):
            return kind.__name__, exactly(expression(value))
        if kind is slice:
            return "slice", *map(self.value, (value.start, value.stop, value.step))
        if kind is torch.device:
            return self._device(value)
        return self._object(_private.real_object(value))

    def tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Unstorable("it takes a sparse, nested or quantized tensor")
        parts = _private.subclass_parts(tensor)
        return [
            self.value((tensor.dtype, tensor.device, *geometry(tensor))),
            (tensor.requires_grad, tensor.is_conj(), tensor.is_neg()),
            parts and [self.value(type(tensor)), *map(self.result, parts[0]), self.value(parts[1])],
        ]

    def result(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self.result, value))
        return self.tensor(value) if isinstance(value, torch.Tensor) else self.value(value)

    def graph(self, graph: fx.Graph, target: Callable[[fx.Node], Any]) -> list[Any]:
        """Nodes have numbers for names. `target` describes what one calls, takes or reads."""
        self._numbers = {node: number for number, node in enumerate(graph.nodes)}
        return [(node.op, target(node)) for node in graph.nodes]

    def call(self, node: fx.Node) -> Any:
        return self.value((node.target, node.args, node.kwargs))

    def _device(self, device: torch.device) -> Any:
        if device.type != "cuda":
            return "device", str(device)
        if not any(isinstance(x, torch.device) for x in self.shared):
            # A bare "cuda" means this one, so it matters which of the others it is.
            ordinal = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
            self.shared.append(torch.device("cuda", ordinal))
        return "cuda", None if device.index is None else self._place(device)

    def _object(self, value: Any) -> Any:
        if _private.is_op(value) or _private.is_higher_order(value):
            return "op", _private.name_of(value)
        is_code, kind = isinstance(value, _CODE), type(value)
        if is_library_code(value if is_code else kind):
            if is_code:
                return getattr(value, "__module__", None), value.__qualname__, value.__name__
            if isinstance(value, enum.Enum) or kind in _private.entry_constructors():
                return kind.__name__, repr(value)
            if kind.__name__ == "DeviceMesh":
                return "mesh", self._place(value), _private.describe_mesh(value)
            if kind.__name__ == "ProcessGroup":
                return "group", value.group_name, value.size(), value.rank()
            if kind in _private.entry_classes() and dataclasses.is_dataclass(value):
                fields = (getattr(value, field.name) for field in dataclasses.fields(value))
                return kind.__name__, *map(self.value, fields)
        raise Unstorable(f"no key can cover {name_of_code(value)}")

    def _place(self, value: Any) -> int:
        if value not in self.shared:
            self.shared.append(value)
        return self.shared.index(value)


def exactly(formula: Any) -> str:
    """`str` would round its floats."""
    return str(sympy.srepr(formula))
