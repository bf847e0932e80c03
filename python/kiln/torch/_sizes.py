"""Questions about sizes that may be symbolic. None of them adds a guard, so none recompiles."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from kiln.torch import _private

type Size = int | torch.SymInt

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
CHANNELS_LAST = [0, 2, 3, 1]  # An image's axes, in their order in memory.
_GUESSED_SIZE = 64


def surely(condition: Any) -> bool:
    return condition if isinstance(condition, bool) else bool(statically_known_true(condition))


def same(a: Size, b: Size) -> bool:
    """Whether kiln takes them as equal, which it does when they are one polynomial."""
    if isinstance(a, int) and isinstance(b, int):
        return a == b
    return bool(sympy.expand(expression(a) - expression(b)) == 0)


def expression(number: Any) -> sympy.Expr:
    return number.node.expr if isinstance(number, SYMBOLIC) else sympy.sympify(number)


def hint(size: torch.SymInt) -> int | None:
    """The traced value, unless the size depends on data, or is a symbol because it varies."""
    is_usual = size.node.hint is not None and _private.is_all_dynamic()
    return int(size.node.hint) if is_usual else None


def example(size: Size) -> int:
    """The value in the call that was traced, or a guess for a size that depends on data."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    return int(expression(size).subs(dict.fromkeys(symbols_of([size]), _GUESSED_SIZE)))


def symbols_of(numbers: Iterable[Any]) -> set[sympy.Symbol]:
    symbolic = (number for number in numbers if isinstance(number, SYMBOLIC))
    return {symbol for number in symbolic for symbol in expression(number).free_symbols}


def is_never_negative(number: sympy.Expr) -> bool:
    return bool(_private.shape_env().bound_sympy(number).lower >= 0)


class SizeNames:
    """Gives one spelling to sizes that only guards keep equal, such as n and 2 * (n // 2)."""

    def __init__(self, sizes: Iterable[Size]) -> None:
        distinct = {expression(size): size for size in sizes if isinstance(size, torch.SymInt)}
        classes: dict[int, list[list[Size]]] = {}  # By example. Each is of equal sizes.
        for size in distinct.values():
            rivals = classes.setdefault(example(size), [[example(size)]])
            # Guards are not transitive, so a size may be the link between two classes.
            equals = [x for x in rivals if any(surely(size == member) for member in x)]
            others = [x for x in rivals if not any(x is each for each in equals)]
            rivals[:] = [*others, [*itertools.chain(*equals), size]]
        self._names: dict[sympy.Expr, Size] = {}
        self.merged: set[sympy.Symbol] = set()  # Those in a size that has several spellings.
        for members in itertools.chain(*classes.values()):
            name = min(members, key=lambda x: _complexity(expression(x)))
            self._names |= dict.fromkeys(map(expression, members), name)
            if not all(same(name, member) for member in members):
                self.merged |= symbols_of(members)

    def of(self, shape: Iterable[Size]) -> list[Size]:
        return [x if isinstance(x, int) else self._names[expression(x)] for x in shape]


def _complexity(size: sympy.Expr) -> tuple[bool, int]:
    return not size.is_Integer, sum(1 for _ in sympy.preorder_traversal(size))


def geometry(tensor: torch.Tensor) -> tuple[Size, ...]:
    return (*tensor.shape, *tensor.stride(), tensor.storage_offset())


def byte_count(tensor: torch.Tensor) -> int:
    return int(math.prod(map(example, tensor.shape)) * tensor.element_size())


def row_major_strides(shape: Sequence[Size]) -> list[Size]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def memory_order(tensor: torch.Tensor) -> list[int] | None:
    """The permutation that makes the tensor row-major, if it has no gap, overlap or offset."""
    shape, strides = tensor.shape, tensor.stride()
    long = [axis for axis, size in enumerate(shape) if not same(size, 1)]
    moved = dict(zip(long, sorted(long, key=lambda axis: -example(strides[axis])), strict=True))
    order = [moved.get(axis, axis) for axis in range(len(shape))]
    dense = row_major_strides([shape[axis] for axis in order])
    is_dense = all(surely(strides[order[axis]] == dense[axis]) for axis in long)
    return order if is_dense and same(tensor.storage_offset(), 0) else None


def has_order(tensor: torch.Tensor, order: list[int]) -> bool:
    own = memory_order(tensor)
    long = [[axis for axis in x or () if not same(tensor.shape[axis], 1)] for x in (own, order)]
    return own is not None and long[0] == long[1]


def inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]
