"""The table from ATen's ops to kiln's, and what its entries are written with."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from kiln._dtypes import stored
from kiln.builder import GraphBuilder, Value
from kiln.torch._sizes import SYMBOLIC, Size, surely

# Complex tensors stay in ATen: PyTorch's special values differ from kiln's.
DTYPES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "f8e4m3fn",
    torch.float8_e5m2: "f8e5m2",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
    torch.bool: "u8",
}

CASTS = (torch.ops.aten._to_copy.default, torch.ops.prims.convert_element_type.default)


class Unsupported(Exception):
    """The op runs in ATen. The message says why."""


def require(condition: bool, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


class Sketch(GraphBuilder):
    """The translations of a whole FX graph, from which each region's graph is later copied.

    Attributes may hold SymInts, and so may a launch scalar's slot.
    """

    def __init__(self) -> None:
        super().__init__(check=False)
        self.definitions: dict[Value, tuple[str, Sequence[Value], dict[str, Any]]] = {}

    def op(self, op: str, *operands: Value, **attributes: Any) -> Value:
        value = super().op(op, *operands, **attributes)
        self.definitions[value] = (op, operands, attributes)
        return value


class Tensor(Value):
    """An FX node's result as an operand. A region either computes it or takes it as an input."""

    def __init__(self, sketch: Sketch, node: fx.Node, shape: list[Size]) -> None:
        self.node = node
        self.fake: torch.Tensor = node.meta["val"]
        self.shape: Any = shape
        self.rank = len(self.shape)
        super().__init__(sketch, DTYPES[self.fake.dtype])


def post_order(roots: Iterable[Value], operands: Callable[[Value], Sequence[Value]]) -> list[Value]:
    """The roots and all that they use, each once and after its operands."""
    order, seen = [], set()
    path: list[tuple[Value | None, Any]] = [(None, iter(roots))]
    while path:
        value, rest = path[-1]
        if (following := next((x for x in rest if x not in seen), None)) is not None:
            seen.add(following)
            path.append((following, iter(operands(following))))
            continue
        path.pop()
        if value is not None:
            order.append(value)
    return order


type Operand = Tensor | float | torch.SymInt | torch.SymFloat


class Call:
    """One call of an op. `dtype` and `shape` are what PyTorch gives its first result."""

    def __init__(
        self, sketch: Sketch, node: fx.Node, result: torch.Tensor, shape: list[Size]
    ) -> None:
        self.g = sketch
        self.node = node
        self.dtype: torch.dtype = result.dtype
        self.shape: list[Any] = shape
        self.device: torch.device = result.device

    def cast(self, x: Operand, dtype: torch.dtype | None = None) -> Value:
        """Converts as PyTorch does, by default to the result's dtype."""
        dtype = dtype or self.dtype
        if not isinstance(x, Tensor):
            return self._number(x, dtype)
        if x.fake.dtype == dtype:
            return x
        if dtype == torch.bool:
            return x.ne(0)
        wraps = x.fake.dtype.is_floating_point and not dtype.is_floating_point
        via = "i32" if dtype in (torch.int8, torch.int16) else "i64"
        return retyped(x.cast(via) if wraps else x, dtype)

    def widen(self, x: Operand, dtype: torch.dtype | None = None) -> Value:
        """An operand in the type that PyTorch computes in. Host scalars are not rounded."""
        is_scalar = not isinstance(x, Tensor) or (x.rank == 0 and x.fake.is_cpu)
        return self.cast(x, _wide(dtype or self.dtype)) if is_scalar else self.rounded(x, dtype)

    def rounded(self, x: Operand, dtype: torch.dtype | None = None) -> Value:
        """As `widen`, for the ops that first round a scalar to the result's dtype."""
        return retyped(self.cast(x, dtype), _wide(dtype or self.dtype))

    def require_fit(self, *operands: Operand | None) -> None:
        """For ops that refuse a number that the result's dtype cannot hold."""
        overflow = any(overflows(x, self.dtype) for x in operands)
        require(not overflow, "a number that its dtype cannot hold")
        if self.dtype.is_floating_point or self.dtype in (torch.bool, torch.int64):
            return
        limits = torch.iinfo(self.dtype)
        for x in operands:
            if isinstance(x, torch.SymInt):
                fits = surely(x >= limits.min) and surely(x <= limits.max)
                require(fits, "a number that its dtype may not hold")

    def _number(self, number: Any, dtype: torch.dtype) -> Value:
        require(not isinstance(number, complex), "a complex number")
        if isinstance(number, SYMBOLIC):
            is_float = isinstance(number, torch.SymFloat) or dtype.is_floating_point
            value = self.g.op("runtime_scalar", slot=number, dtype="f64" if is_float else "i64")
            return value.ne(0) if dtype == torch.bool else retyped(value, dtype)
        if dtype.is_floating_point:
            return self.g.const(float(number), DTYPES[dtype])
        if dtype == torch.bool:
            return self.g.const(int(bool(number)), "u8")
        limits = torch.iinfo(dtype)
        require(limits.min <= number <= limits.max, "a number that its dtype cannot hold")
        return self.g.const(int(number), DTYPES[dtype])


def overflows(number: object, dtype: torch.dtype) -> bool:
    """Whether it is a finite constant beyond the range of a float dtype."""
    is_real = isinstance(number, int | float) and dtype.is_floating_point
    return is_real and torch.finfo(dtype).max < abs(number) < math.inf  # type: ignore[arg-type]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def retyped(value: Value, dtype: torch.dtype) -> Value:
    return value if stored(value.dtype) == DTYPES[dtype] else value.cast(DTYPES[dtype])


def axis_of(x: Tensor, dim: int) -> int:
    require(x.rank > 0, "an axis of a scalar")
    return dim % x.rank


# An entry takes a Call and then the op's own arguments. Its results are cast to PyTorch's dtypes.
type Entry = Callable[..., Value | tuple[Value | None, ...]]

TABLE: dict[Any, Entry] = {}
"""By overload, or by packet for all of an op's overloads."""

VIEWS: set[Any] = set()
"""The ops in the table whose result shares the memory of their first argument."""


def translates[F: Entry](*ops: Any, view: bool = False) -> Callable[[F], F]:
    def register(entry: F) -> F:
        TABLE.update(dict.fromkeys(ops, entry))
        VIEWS.update(ops if view else ())
        return entry

    return register


def table_key(node: fx.Node) -> Any:
    return node.target if node.target in TABLE else getattr(node.target, "overloadpacket", None)


def is_view(node: fx.Node) -> bool:
    return table_key(node) in VIEWS


def readers_of(nodes: Iterable[fx.Node]) -> set[fx.Node]:
    """Through any views."""
    users = {user for node in nodes for user in node.users}
    views = set(filter(is_view, users))
    return (users - views) | (readers_of(views) if views else set())
