"""What a `kiln.jit` call's arguments are to its graph. extension/dispatch.cc walks them alike."""

import enum
import numbers
import sys
from collections.abc import Callable, Hashable
from typing import Any

from kiln import _dtypes, _frameworks, _kiln
from kiln.errors import InvalidError
from kiln.extent import SymbolicExtent
from kiln.value import Value


class Kind(enum.IntEnum):
    ARRAY = 0  # An input.
    SCALAR = 1  # A launch scalar.
    STATIC = 2  # It is compiled in.


def map_leaves(function: Callable[[str, Any], Any], name: str, tree: Any) -> Any:
    """Replaces all but tuples, lists and dicts. The function also gets a name for each."""
    if isinstance(tree, dict):
        return {key: map_leaves(function, f"{name}_{key}", x) for key, x in tree.items()}
    if not isinstance(tree, tuple | list):
        return function(name, tree)
    items = [map_leaves(function, f"{name}_{i}", x) for i, x in enumerate(tree)]
    if isinstance(tree, list):
        return items
    return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)


def is_array(leaf: object) -> bool:
    return hasattr(type(leaf), "__dlpack__") or _frameworks.is_jax(leaf)


def kind_of(leaf: object) -> Kind:
    if is_array(leaf):
        return Kind.ARRAY
    is_float = isinstance(leaf, numbers.Real) and not isinstance(leaf, numbers.Rational)
    torch = sys.modules.get("torch")
    return Kind.SCALAR if is_float or (torch and isinstance(leaf, torch.SymFloat)) else Kind.STATIC


def type_of(array: Any) -> tuple[str, tuple[Any, ...]]:
    if hasattr(array, "dtype") and hasattr(array, "shape"):
        return _dtypes.named(array.dtype), tuple(array.shape)
    (example,) = _kiln.describe((array,))
    return example["dtype"], tuple(example["shape"])


def classify(leaf: Any) -> tuple[Kind, Hashable]:
    """With a key that is equal for leaves that trace alike, or None. The dispatcher calls this."""
    if _frameworks.is_jax(leaf):
        wide = sys.modules["jax"].config.jax_enable_x64
        return Kind.ARRAY, (leaf.dtype, leaf.shape, getattr(leaf, "weak_type", False), wide)
    kind = kind_of(leaf)
    if kind == Kind.SCALAR:
        return kind, float
    if kind == Kind.ARRAY:
        try:
            dtype, shape = type_of(leaf)
        except InvalidError:
            return kind, None  # The trace raises it, with the argument's name.
        device = leaf.device if _frameworks.is_torch(leaf) else leaf.__dlpack_device__()
        is_fixed = all(isinstance(size, int) for size in shape)
        return kind, (type(leaf), dtype, shape, device) if is_fixed else None
    if isinstance(leaf, Value | SymbolicExtent):
        return kind, None
    if isinstance(leaf, numbers.Number | bytes | range | slice):
        return kind, (type(leaf), repr(leaf))
    return kind, id(leaf)  # Guards watch its contents, and its entry keeps it alive.
