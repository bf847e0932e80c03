"""Builds event kernels from formulas.

    e = kiln.EventBuilder()
    s = e.column("s")
    mass, width = e.parameters(2)
    intensity = (1 / (mass**2 - s - 1j * mass * width)).norm_sqr()
    e.output("nll", intensity, reduce="nll")
    e.output("grad", intensity, reduce="nll", gradient=[mass, width])
    nll, grad = kiln.compile(e)(s_values, scalars=[1.2, 0.1])

The builder only spells the kernel out. The compiler checks it.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from kiln.errors import InvalidError

type Operand = Term | complex
type Reduce = Literal["sum", "positive_sum", "nll"]


class EventBuilder:
    """An event kernel under construction. Pass it to `kiln.compile` as it is."""

    def __init__(self, precision: Literal["f64", "f32"] = "f64") -> None:
        self._precision = precision
        self._inputs: list[dict[str, Any]] = []
        self._instructions: list[dict[str, Any]] = []
        self._outputs: list[dict[str, Any]] = []
        self._parameter_count = 0

    def column(self, name: str, dtype: str = "f64", shape: Sequence[int] = ()) -> Term:
        """An input with one entry for each event: a scalar, or of shape [n] or [rows, cols]."""
        self._inputs.append({"name": name, "dtype": dtype, "shape": ["events", *shape]})
        return self._emit("cached", tuple(shape), dtype == "u32", slot=len(self._inputs) - 1)

    def parameter(self) -> Term:
        """The next entry of a call's `scalars=`."""
        self._parameter_count += 1
        return self._emit("parameter", index=self._parameter_count - 1)

    def parameters(self, count: int) -> list[Term]:
        return [self.parameter() for _ in range(count)]

    def term(self, value: Operand) -> Term:
        """A number becomes a constant. A complex one stays complex, even on the real axis."""
        if isinstance(value, Term) and value.builder is self:
            return value
        if isinstance(value, numbers.Real):
            return self._emit("real_constant", value=float(value))
        if not isinstance(value, numbers.Complex):
            raise InvalidError(
                f"{value!r} is neither a number nor a term of this builder: "
                "data comes from column(), and arrays from vector() and matrix()"
            )
        parts = [float(value.real), float(value.imag)]
        return self._emit("complex_constant", value=parts) if parts[1] else self.complex(*parts)

    def complex(self, re: Term | float, im: Term | float = 0.0) -> Term:
        return self._emit("complex", re=self._scalar(re).number, im=self._scalar(im).number)

    def atan2(self, y: Term | float, x: Term | float) -> Term:
        return self._binary("atan2", y, x)

    def where(self, condition: Term, then: Operand, otherwise: Operand) -> Term:
        """`then` where the condition, a u32, is not 0. The two sides are scalars or u32s."""
        a, b = self._promoted(then, otherwise)
        fields = {"condition": self.term(condition).number, "then": a.number, "otherwise": b.number}
        return self._emit("select", (), a.is_u32, **fields)

    def sum(self, terms: Iterable[Operand]) -> Term:
        return self._emit("add", terms=self._numbers(terms))

    def product(self, factors: Iterable[Operand]) -> Term:
        return self._emit("mul", factors=self._numbers(factors))

    def vector(self, elements: Iterable[Operand]) -> Term:
        listed = self._numbers(elements)
        return self._emit("vector", (len(listed),), elements=listed)

    def matrix(self, rows: Iterable[Iterable[Operand]]) -> Term:
        listed = [self._numbers(row) for row in rows]
        if len({len(row) for row in listed}) != 1:
            raise InvalidError("a matrix needs one or more rows of one length")
        shape = len(listed), len(listed[0])
        elements = [element for row in listed for element in row]
        return self._emit("matrix", shape, rows=shape[0], cols=shape[1], elements=elements)

    def solve(self, matrix: Term, rhs: Term) -> Term:
        """The vector x with matrix @ x = rhs. Each event picks its own pivots."""
        first, second = self._numbers([matrix, rhs])
        return self._emit("solve", self.term(rhs).shape, matrix=first, rhs=second)

    def solve_row(self, row: Term, rhs: Iterable[Operand]) -> Term:
        """One component of a solution, from a column that holds that row of the inverse."""
        return self._emit("solve_row", row_slot=self._slot(row), rhs=self._numbers(rhs))

    def solve_row_adjoint_element(self, row: Term, index: int, adjoint: Operand) -> Term:
        """adjoint * conj(row[index])."""
        fields = {"row_slot": self._slot(row), "index": index, "len": len(row)}
        return self._emit(
            "solve_row_adjoint_element", (), adjoint=self.term(adjoint).number, **fields
        )

    def output(
        self,
        name: str,
        value: Operand,
        reduce: Reduce | None = None,
        weights: Term | None = None,
        gradient: Term | Iterable[Term] | None = None,
    ) -> None:
        """The value at each event, or with `reduce` its sum, weighted by the column `weights`.

        With `gradient`, the output is the derivative of that by each of those parameters.
        """
        term = self.term(value) if reduce is None else self._scalar(value)
        output: dict[str, Any] = {"name": name, "value": term.number}
        if reduce is not None:
            output["reduce"] = reduce
        if weights is not None:
            output["weights"] = self._slot(weights)
        if gradient is not None:
            parameters = [gradient] if isinstance(gradient, Term) else gradient
            output["gradient"] = [self._field(p, "parameter", "index") for p in parameters]
        self._outputs.append(output)

    def to_dict(self) -> dict[str, Any]:
        """The kernel in the JSON format."""
        return {
            "precision": self._precision,
            "inputs": list(self._inputs),
            "instructions": list(self._instructions),
            "outputs": list(self._outputs),
        }

    def _emit(
        self, op: str, shape: tuple[int, ...] = (), is_u32: bool = False, /, **fields: Any
    ) -> Term:
        self._instructions.append({"op": op, **fields})
        return Term(self, len(self._instructions) - 1, shape, is_u32)

    def _scalar(self, value: Operand) -> Term:
        term = self.term(value)
        return term.to_real() if term.is_u32 else term

    def _u32(self, value: Operand) -> Term:
        if not isinstance(value, numbers.Integral):
            if not (term := self.term(value)).is_u32:
                raise InvalidError(f"{value!r} is neither a u32 nor an integer: use to_u32()")
            return term
        if not 0 <= int(value) < 2**32:
            raise InvalidError(f"a u32 cannot hold {value}: use to_real() first")
        return self._emit("u32_constant", (), True, value=int(value))

    def _promoted(self, a: Operand, b: Operand) -> tuple[Term, Term]:
        lift = self._u32 if _are_u32s(a, b) else self._scalar
        return lift(a), lift(b)

    def _u32_binary(self, fn: str, lhs: Operand, rhs: Operand) -> Term:
        a, b = self._u32(lhs), self._u32(rhs)
        return self._emit("u32_binary", (), True, fn=fn, lhs=a.number, rhs=b.number)

    def _compare(self, fn: str, lhs: Operand, rhs: Operand) -> Term:
        a, b = self._promoted(lhs, rhs)
        return self._emit("compare", (), True, fn=fn, lhs=a.number, rhs=b.number)

    def _binary(self, fn: str, lhs: Operand, rhs: Operand) -> Term:
        if fn in ("add", "sub", "mul") and _are_u32s(lhs, rhs):
            return self._u32_binary(fn, lhs, rhs)
        a, b = self._scalar(lhs), self._scalar(rhs)
        if a.shape and b.shape and a.shape != b.shape:
            raise InvalidError(f"cannot {fn} shapes {a.shape} and {b.shape} element by element")
        if shape := a.shape or b.shape:
            return self._tabulate(
                shape, lambda at: self._binary(fn, *(x[at] if x.shape else x for x in (a, b)))
            )
        return self._emit("binary", fn=fn, lhs=a.number, rhs=b.number)

    def _unary(self, x: Term, **fields: Any) -> Term:
        if x.shape:
            return self._tabulate(x.shape, lambda at: self._unary(x[at], **fields))
        return self._emit("unary", input=self._scalar(x).number, **fields)

    def _tabulate(self, shape: tuple[int, ...], element: Callable[[tuple[int, ...]], Term]) -> Term:
        if len(shape) == 1:
            return self.vector(element((i,)) for i in range(shape[0]))
        return self.matrix([element((i, j)) for j in range(shape[1])] for i in range(shape[0]))

    def _numbers(self, operands: Iterable[Operand]) -> list[int]:
        return [self._scalar(operand).number for operand in operands]

    def _slot(self, column: Term) -> int:
        return self._field(column, "cached", "slot")

    def _field(self, term: Term, op: str, field: str) -> int:
        instruction = self._instructions[self.term(term).number]
        if instruction["op"] != op:
            maker = "column" if op == "cached" else op
            raise InvalidError(f"expected a term that {maker}() gave, not a {instruction['op']}")
        return int(instruction[field])


def _are_u32s(a: Operand, b: Operand) -> bool:
    """Whether one is a u32, and the other a u32 or an integer."""
    terms = [x for x in (a, b) if not isinstance(x, numbers.Integral)]
    return bool(terms) and all(isinstance(x, Term) and x.is_u32 for x in terms)


def _u32_unary(fn: str) -> Callable[[Term], Term]:
    return lambda x: x.builder._emit("u32_unary", (), True, fn=fn, input=x.builder._u32(x).number)


def _u32_operators(fn: str) -> tuple[Callable[[Term, Operand], Term], ...]:
    return (
        lambda a, b: a.builder._u32_binary(fn, a, b),
        lambda b, a: b.builder._u32_binary(fn, a, b),
    )


def _comparison(fn: str) -> Callable[[Term, Operand], Term]:
    return lambda a, b: a.builder._compare(fn, a, b)


def _unary(fn: str) -> Callable[[Term], Term]:
    return lambda x: x.builder._unary(x, fn=fn)


def _operators(fn: str) -> tuple[Callable[[Term, Operand], Term], ...]:
    return lambda a, b: a.builder._binary(fn, a, b), lambda b, a: b.builder._binary(fn, a, b)


class Term:
    """A value at each event: a scalar, a vector or a matrix. All but @ goes element by element."""

    __array_ufunc__ = None  # So that a NumPy number on the left defers to us.

    def __init__(
        self, builder: EventBuilder, number: int, shape: tuple[int, ...], is_u32: bool = False
    ) -> None:
        self.builder = builder
        self.number = number
        self.shape = shape
        self.is_u32 = is_u32

    def __repr__(self) -> str:
        return f"<kiln.Term {self.number}: {self.builder._instructions[self.number]['op']}>"

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("sub")
    __mul__, __rmul__ = _operators("mul")
    __truediv__, __rtruediv__ = _operators("div")
    __neg__ = _unary("neg")

    __floordiv__, __rfloordiv__ = _u32_operators("div")
    __mod__, __rmod__ = _u32_operators("rem")
    __and__, __rand__ = _u32_operators("bit_and")
    __or__, __ror__ = _u32_operators("bit_or")
    __xor__, __rxor__ = _u32_operators("bit_xor")
    __lshift__, __rlshift__ = _u32_operators("shl")
    __rshift__, __rrshift__ = _u32_operators("shr")
    minimum, maximum = _u32_operators("minimum")[0], _u32_operators("maximum")[0]
    bit_not, popcount = _u32_unary("bit_not"), _u32_unary("popcount")
    clz, ctz = _u32_unary("clz"), _u32_unary("ctz")

    __lt__, __le__ = _comparison("lt"), _comparison("le")
    __gt__, __ge__ = _comparison("gt"), _comparison("ge")

    real, imag = _unary("real"), _unary("imag")
    conj, norm_sqr = _unary("conj"), _unary("norm_sqr")
    sqrt, exp, log = _unary("sqrt"), _unary("exp"), _unary("log")
    sin, cos = _unary("sin"), _unary("cos")

    def __pow__(self, exponent: int) -> Term:
        if not isinstance(exponent, numbers.Real) or exponent % 1 != 0:
            raise InvalidError("an exponent is a whole number; for others use sqrt, or exp and log")
        return self.builder._unary(self, fn="pow_i", exponent=int(exponent))

    def __matmul__(self, other: Term) -> Term:
        """Between two vectors, this conjugates neither."""
        other = self.builder.term(other)
        emit, shape = self.builder._emit, self.shape[:-1] + other.shape[1:]
        if len(self.shape) == 2 and len(other.shape) == 1:
            return emit("mat_vec", shape, matrix=self.number, vector=other.number)
        op = "dot" if len(self.shape) == 1 else "mat_mul"
        return emit(op, shape, lhs=self.number, rhs=other.number)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar term has no length")
        return self.shape[0]

    def __abs__(self) -> Term:
        raise InvalidError("a term has no abs(): its squared magnitude is norm_sqr()")

    def __bool__(self) -> bool:
        raise TypeError("a term has no truth value: it is only known when the kernel runs")

    def __eq__(self, other: Any) -> Any:
        is_operand = isinstance(other, Term | numbers.Number)
        return self.builder._compare("equal", self, other) if is_operand else NotImplemented

    def __ne__(self, other: Any) -> Any:
        is_operand = isinstance(other, Term | numbers.Number)
        return self.builder._compare("ne", self, other) if is_operand else NotImplemented

    def __invert__(self) -> Term:
        raise InvalidError("~ of a u32 is ambiguous: write x == 0 for a truth, or x.bit_not()")

    def to_real(self) -> Term:
        return self.builder._emit("to_real", input=self.number)

    def to_u32(self) -> Term:
        """Truncates a real toward zero, and saturates."""
        return self.builder._emit("to_u32", (), True, input=self.number)

    __hash__ = object.__hash__

    def __getitem__(self, index: int | tuple[int, ...]) -> Term:
        indices = index if isinstance(index, tuple) else (index,)
        if len(indices) != len(self.shape):
            raise TypeError(f"a term of shape {self.shape} takes {len(self.shape)} indices")
        at = [range(n)[operator.index(i)] for i, n in zip(indices, self.shape, strict=True)]
        if len(at) == 1:
            return self.builder._emit("component", input=self.number, index=at[0])
        return self.builder._emit("matrix_element", input=self.number, row=at[0], col=at[1])

    def subgroup_reduce(self, fn: str, width: int) -> Term:
        """Folds each `width` neighbouring events by add, mul, min, max, and, or or xor."""
        return self.builder._emit(
            "subgroup_reduce", (), self.is_u32, fn=fn, input=self.number, width=width
        )
