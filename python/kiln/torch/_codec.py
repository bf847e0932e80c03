"""Turns objects of a closed list of classes into JSON's values and back.

Reading calls no constructor that is written in Python, and imports nothing.
"""

import base64
import collections
import dataclasses
import enum
import functools
import operator
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from kiln.torch import _private
from kiln.torch._description import Unstorable, name_of_code

type Parts = tuple[Callable[[Any], Any], Callable[[Any], Any]]
"""How to take a value apart into simpler ones, and how to put it together."""

_SCALARS = frozenset([types.NoneType, bool, int, float])
_NAMED = (torch.dtype, torch.layout, torch.memory_format)
_SEQUENCES = {x.__name__: x for x in (tuple, list, set, frozenset, torch.Size)}
_MAPPINGS = {"dict": dict, "Counter": collections.Counter}


def _tensor_parts(tensor: torch.Tensor) -> tuple[Any, ...]:
    is_dense = tensor.layout == torch.strided and tensor.is_contiguous()
    if tensor.requires_grad or tensor.is_meta or not is_dense:
        raise Unstorable("it holds a tensor that is not a plain constant")
    with _private.real_tensors():
        data = bytes(tensor.cpu().reshape(-1).view(torch.uint8).tolist())
    return data, tensor.dtype, tensor.shape, tensor.device


def _tensor(parts: tuple[Any, ...]) -> torch.Tensor:
    data, dtype, shape, device = parts
    with _private.real_tensors():
        octets = torch.tensor(list(data), dtype=torch.uint8, device="cpu")
        return octets.view(dtype).reshape(shape).to(device, copy=True)


def _named(kind: type, name: str) -> Any:
    value = vars(torch)[name]
    return value if type(value) is kind else _refuse(f"{name} is not a {kind.__name__}")


def _host_device(device: torch.device) -> str:
    if device.index is not None and device.type != "cpu":
        raise Unstorable(f"it uses {device}, which its arguments do not show")
    return str(device.type)


_BUILT: dict[type, Parts] = {
    bytes: (lambda x: base64.b64encode(x).decode(), base64.b64decode),
    complex: (lambda x: (x.real, x.imag), lambda parts: complex(*parts)),
    torch.Tensor: (_tensor_parts, _tensor),
    torch.device: (_host_device, torch.device),
    **{
        kind: (lambda x: str(x).removeprefix("torch."), functools.partial(_named, kind))
        for kind in _NAMED
    },
}


class Codec:
    """All but a scalar is a list that starts with the name of its class.

    `shared` has objects that both ends hold, which go by their places. `check` sees each string and
    each instance of `classes`, either way, and raises to refuse it.
    """

    def __init__(
        self,
        classes: Sequence[type],
        shared: Sequence[Any],
        check: Callable[[Any], None],
        built: Mapping[type, Parts] | None = None,
    ) -> None:
        self._classes = {kind.__name__: kind for kind in classes}
        self._built = {kind.__name__: (kind, *x) for kind, x in {**_BUILT, **(built or {})}.items()}
        self._shared = shared
        self._check = check

    def encode(self, value: Any) -> Any:
        kind = type(value)
        name = kind.__name__
        if kind in _SCALARS:
            return value
        if kind is str:
            self._check(value)
            return value
        if _SEQUENCES.get(name) is kind:
            return [name, *map(self.encode, value)]
        if kind in (dict, collections.Counter, collections.defaultdict):
            items = (self.encode(x) for item in value.items() for x in item)
            return [name if name in _MAPPINGS else "dict", *items]
        if self._classes.get(name) is kind:
            self._check(value)
            return [name, self._fields(value)]
        for place, other in enumerate(self._shared):
            if other is value or (type(other) is kind and _is_equal(other, value)):
                return ["shared", place]
        if name in self._built and self._built[name][0] is kind:
            parts = self._built[name][1](value)
            return [name, parts if type(parts) is str else self.encode(parts)]
        raise Unstorable(f"it holds {name_of_code(value)}, which has no form as data")

    def decode(self, data: Any) -> Any:
        """Raises whatever error bad data leads to."""
        if type(data) in _SCALARS:
            return data
        if type(data) is str:
            self._check(data)
            return data
        name, *rest = data
        if name in _SEQUENCES:
            return _SEQUENCES[name]([self.decode(x) for x in rest])
        if name in _MAPPINGS:
            items = [self.decode(x) for x in rest]
            return _MAPPINGS[name](dict(zip(items[::2], items[1::2], strict=True)))
        (parts,) = rest
        if name == "shared":
            return self._shared[parts]
        if name in self._built:
            return self._built[name][2](parts if type(parts) is str else self.decode(parts))
        value = self._instance(self._classes[name], parts)
        self._check(value)
        return value

    def _fields(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, tuple):
            return self.encode(tuple(value))
        name = type(value).__name__
        kept = (x for x in vars(value).items() if (name, x[0]) not in _private.DISPENSABLE_FIELDS)
        fields = {field: self.encode(x) for field, x in kept}
        if not all(_is_field(type(value), field) for field in fields):
            raise Unstorable(f"a field of {name} hides a method")
        return fields

    def _instance(self, kind: Any, parts: Any) -> Any:
        if issubclass(kind, enum.Enum):
            return kind[parts]
        if issubclass(kind, tuple):
            return kind._make(self.decode(parts))
        value = object.__new__(kind)
        for field, data in parts.items():
            if not _is_field(kind, field):
                _refuse(f"{field!r} is no field of {kind.__name__}")
            value.__dict__[field] = self.decode(data)
        for name, field in _private.DISPENSABLE_FIELDS:
            if name == kind.__name__:
                value.__dict__[field] = None
        return value


def check_annotations(value: Any) -> None:
    """Raises unless a dataclass has just its fields, each of its declared type."""
    checks, fields = _field_checks(value.__class__), vars(value)
    if fields.keys() != checks.keys() or not all(checks[name](x) for name, x in fields.items()):
        _refuse(f"a {type(value).__name__} has the wrong fields")


@functools.cache
def _field_checks(kind: Any) -> dict[str, Callable[[Any], bool]]:
    return {field.name: _check_of(field.type) for field in dataclasses.fields(kind)}


def _check_of(annotation: Any) -> Callable[[Any], bool]:
    if isinstance(annotation, typing.TypeAliasType):
        return _check_of(annotation.__value__)
    if annotation is Any:
        return lambda _: True
    kind, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    inner = [_check_of(x) for x in arguments if x is not Ellipsis]
    if kind is None:
        return lambda value: type(value) is annotation
    if kind in (types.UnionType, typing.Union):
        return lambda value: any(check(value) for check in inner)
    if issubclass(kind, dict):
        keys, values = (*inner, _check_of(int))[:2]  # A Counter names only its keys' type.
        return lambda x: type(x) is kind and all(map(keys, x)) and all(map(values, x.values()))
    if len(inner) > 1:
        return lambda x: (
            type(x) is kind and len(x) == len(inner) and all(map(operator.call, inner, x))
        )
    return lambda value: type(value) is kind and all(map(inner[0], value))


def _is_field(kind: type, name: str) -> bool:
    return name.isidentifier() and "__" not in name and not callable(getattr(kind, name, None))


def _is_equal(a: Any, b: Any) -> bool:
    """Programs and classes go by identity alone."""
    return not callable(a) and bool(a == b)


def _refuse(reason: str) -> typing.NoReturn:
    raise ValueError(reason)
