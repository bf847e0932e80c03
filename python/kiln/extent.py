"""Extents that are known only at launch."""

from __future__ import annotations

import collections
import json
import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from kiln._dtypes import DType
from kiln.errors import InvalidError

if TYPE_CHECKING:
    from kiln.builder import GraphBuilder
    from kiln.value import Value

type Extent = int | str | Mapping[str, int | Sequence[Extent]] | SymbolicExtent


def spelled(attribute: Any) -> Any:
    """An attribute as JSON has it, without objects for its extents."""
    if isinstance(attribute, SymbolicExtent):
        return attribute.formula
    if isinstance(attribute, DType):
        return attribute.name
    if isinstance(attribute, list | tuple):
        return [spelled(entry) for entry in attribute]
    if isinstance(attribute, dict):
        return {key: spelled(entry) for key, entry in attribute.items()}
    return attribute


def evaluate(formula: Any, symbols: Mapping[str, Any], scalars: Sequence[Any]) -> Any:
    """The sizes may be of any type that has an integer's arithmetic."""
    if not isinstance(formula, dict):
        return symbols[formula] if isinstance(formula, str) else formula
    ((kind, operands),) = formula.items()
    if kind == "scalar":
        return int(scalars[operands]) if isinstance(scalars[operands], float) else scalars[operands]
    sizes = [evaluate(operand, symbols, scalars) for operand in operands]
    return (
        sizes[0] // sizes[1] if kind == "div" else sum(sizes) if kind == "add" else math.prod(sizes)
    )


def is_asked_by_function(g: GraphBuilder) -> bool:
    """Whether the caller's caller is the code of a `kiln.jit` function, rather than kiln's own."""
    if not g._is_tracing:
        return False
    frame = sys._getframe(2)
    if frame.f_globals.get("__name__") == "abc" and frame.f_back:
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in ("kiln", "numpy")


type _Operator = Callable[[SymbolicExtent, Any], Any]


def _both_ways(
    on_values: Callable[[Any, Any], Any], spell: Callable[[Any, Any], Any] | None = None
) -> tuple[_Operator, _Operator]:
    def apply(g: GraphBuilder, a: Any, b: Any) -> Any:
        if spell and all(isinstance(x, int | SymbolicExtent) for x in (a, b)):
            return g.extent(spell(a, b))
        return on_values(*g._operands(a, b))

    return lambda a, b: apply(a.builder, a, b), lambda b, a: apply(b.builder, a, b)


def _difference(a: Any, b: Any) -> Any:
    return {"add": [a, {"mul": [-1, b]}]}


class SymbolicExtent:
    """A formula in a graph's symbols. With integers it gives extents, and else it gives values."""

    def __init__(self, builder: GraphBuilder, formula: Any) -> None:
        self.builder = builder
        self.formula = formula  # In its normal form.

    def as_value(self) -> Value:
        """Of rank 0. It promotes as a Python int does."""
        value = self.builder.const(0, "u8", [self]).op("reduced_count", dtype="i64")
        value.is_weak = True
        return value

    def __repr__(self) -> str:
        return self.formula if isinstance(self.formula, str) else json.dumps(self.formula)

    def __hash__(self) -> int:
        # A dict or a set would miss the key that it equals at launch.
        return self._refuse() if is_asked_by_function(self.builder) else hash(repr(self))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """To a traced function's isinstance(), it is the int that it stands for."""
        return int if is_asked_by_function(self.builder) else SymbolicExtent

    def _tends_negative(self) -> bool:
        large: Any = collections.defaultdict(lambda: 2**20)
        return bool(evaluate(self.formula, large, large) < 0)

    def __eq__(self, other: object) -> Any:
        if not isinstance(other, int | str | dict | SymbolicExtent):
            return NotImplemented
        return spelled(self.builder.extent(other)) == self.formula or self._refuse()

    def __lt__(self, other: Any) -> Any:
        return (
            NotImplemented
            if hasattr(other, "builder") and hasattr(other, "dtype")
            else self._refuse()
        )

    __le__ = __gt__ = __ge__ = __lt__

    def _refuse(self) -> NoReturn:
        raise InvalidError(
            f"the extent {self} is not known until the launch, so Python cannot decide by it: "
            "use it in arithmetic, or fix that axis"
        )

    __bool__ = __index__ = __float__ = _refuse

    __add__, __radd__ = _both_ways(operator.add, lambda a, b: {"add": [a, b]})
    __sub__, __rsub__ = _both_ways(operator.sub, _difference)
    __mul__, __rmul__ = _both_ways(operator.mul, lambda a, b: {"mul": [a, b]})
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv, lambda a, b: {"div": [a, b]})
    __mod__, __rmod__ = _both_ways(operator.mod, lambda a, b: _difference(a, a // b * b))
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __pow__, __rpow__ = _both_ways(operator.pow)

    def __neg__(self) -> Any:
        return self * -1
