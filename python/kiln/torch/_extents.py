"""Spells PyTorch's symbolic sizes as kiln's extents."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import sympy

from kiln.torch import _private
from kiln.torch._sizes import is_never_negative


class Extents:
    """A size is a polynomial in *atoms*: symbols, and what is not a polynomial, such as a maximum.

    kiln's symbols are never negative, and PyTorch's may be. So where it can, a whole size becomes
    the symbol, and an atom follows from it. The inputs' shapes bind such symbols, and launch
    scalars give the rest.
    """

    def __init__(
        self, shown: Mapping[sympy.Expr, int | None], slot_of: Callable[[sympy.Expr], int]
    ) -> None:
        """`shown` has the inputs' sizes, each with its hint, if it has one."""
        self.hints: dict[str, int] = {}
        self._slot_of = slot_of
        self._atoms: dict[sympy.Expr, Any] = {}
        sizes = sorted(shown, key=lambda x: (not x.is_Symbol, bool(_operands(x))))
        for number, size in enumerate(sizes):
            self._solve(size, functools.partial(self._name, f"n{number}", shown[size]))

    def spell(self, size: sympy.Expr) -> Any:
        """Takes a length or a position, which is never negative."""
        self._solve(size, lambda: self._scalar(size))
        return self._polynomial(size)

    def _name(self, symbol: str, hint: int | None) -> str:
        if hint:
            self.hints[symbol] = hint
        return symbol

    def _solve(self, size: sympy.Expr, symbol: Callable[[], Any]) -> None:
        for term in sympy.Add.make_args(size) if _operands(size) else [size]:
            sign, atom = term.as_coeff_Mul() if _operands(term) else (1, term)
            if abs(sign) != 1 or _operands(atom) or self._is_known(atom):
                continue
            if (rest := size - term) == 0 and sign == 1:
                self._atoms[atom] = symbol()
            elif not rest.has(atom):
                difference = {"add": [symbol(), {"mul": [-1, self._polynomial(rest)]}]}
                self._atoms[atom] = {"mul": [int(sign), difference]}
            else:
                continue
            return

    def _is_known(self, size: sympy.Expr) -> bool:
        if size.is_Integer or size in self._atoms:
            return True
        parts = _operands(size) or (size.args[:1] if _is_quotient(size) else ())
        return bool(parts) and all(map(self._is_known, parts))

    def _polynomial(self, size: sympy.Expr) -> Any:
        if size.is_Integer:
            return int(size)
        if operands := _operands(size):
            return {"add" if size.is_Add else "mul": list(map(self._polynomial, operands))}
        if size not in self._atoms:
            self._atoms[size] = self._atom(size)
        return self._atoms[size]

    def _atom(self, atom: sympy.Expr) -> Any:
        if self._is_known(atom):
            return {"div": list(map(self._polynomial, atom.args))}
        if is_never_negative(atom):
            return self._scalar(atom)
        above, below = (self._scalar(sympy.Max(x, 0, evaluate=False)) for x in (atom, -atom))
        return {"add": [above, {"mul": [-1, below]}]}

    def _scalar(self, value: sympy.Expr) -> dict[str, int]:
        return {"scalar": self._slot_of(value)}


def _operands(size: sympy.Expr) -> tuple[sympy.Expr, ...]:
    """Those of a sum, a product or a power of integers. An atom has none."""
    if (size.is_Add or size.is_Mul) and all(term.is_integer for term in size.args):
        return tuple(size.args)
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        return (size.base,) * int(size.exp)
    return ()


def _is_quotient(size: sympy.Expr) -> bool:
    return isinstance(size, _private.FloorDiv) and size.args[1].is_Integer and size.args[1] > 0
