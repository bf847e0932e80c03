"""Writes the Python function that runs a pass.

The steps may come from another machine. So the source holds only this module's own words, numbers,
quoted strings and checked names, and steps that it cannot spell are refused.
"""

import keyword
import math
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from kiln.torch import _private
from kiln.torch._runtime import GLOBALS
from kiln.torch._steps import (
    FORMS,
    FUNCTIONS,
    INFIXES,
    Assign,
    Formula,
    Invoke,
    Launch,
    Local,
    Op,
    Operand,
    Pass,
    Restride,
    Step,
    Symbol,
    Variable,
)

_LITERALS = (types.NoneType, bool, int, str)

CONSTANTS = frozenset(
    [
        *_LITERALS,
        *(float, complex),
        *(torch.Tensor, torch.device, torch.dtype, torch.layout, torch.memory_format),
    ]
)

# These bindings take microseconds less than torch.ops, and their results are always row-major.
BINDINGS = {f"aten.{name}.default": getattr(torch, name) for name in ("mm", "addmm", "bmm")}


class _Speller:
    def __init__(self) -> None:
        self.scope: dict[str, Any] = dict(GLOBALS)
        self.lines: list[str] = []
        self.last_use: dict[str, int] = {}  # By variable, from its first assignment on.
        self._ops: dict[str, str] = {}

    def define(self, name: Variable | Symbol) -> str:
        self.last_use[_identifier(name)] = len(self.lines)
        return _identifier(name)

    def spell(self, value: Operand) -> str:
        kind = type(value)
        if kind in _LITERALS or (kind is float and math.isfinite(value)):
            return repr(value)
        if kind is Variable or kind is Symbol:
            if _identifier(value) not in self.last_use:
                raise ValueError(f"{value.name!r} is used before it is set")
            return self.define(value)
        if kind is tuple:
            return f"({self.spell_all(value)}{',' if len(value) == 1 else ''})"
        if kind is list:
            return f"[{self.spell_all(value)}]"
        if kind is dict:
            return f"{{{', '.join(f'{self.spell(k)}: {self.spell(x)}' for k, x in value.items())}}}"
        if kind is Formula:
            return self._formula(value.op, list(map(self.spell, value.operands)))
        if kind is Op:
            return self._op(value.name)
        if kind is not Local and kind not in CONSTANTS:
            raise ValueError(f"a {kind.__name__} is not an operand")
        return self._global("constant", value.value if kind is Local else value)

    def spell_all(self, values: Iterable[Operand]) -> str:
        return ", ".join(map(self.spell, values))

    def _formula(self, op: str, operands: list[str]) -> str:
        if op in INFIXES and operands:
            return f"({f' {op} '.join(operands)})"
        if op in FUNCTIONS:
            return f"{op}({', '.join(operands)})"
        if op in FORMS and FORMS[op].count("{") == len(operands):
            return FORMS[op].format(*operands)
        raise ValueError(f"no formula is {op!r} with {len(operands)} operands")

    def _op(self, name: str) -> str:
        if name not in self._ops:
            op = BINDINGS.get(name) or _private.op_named(name)
            label = name.replace(".", "_")
            self._ops[name] = self._global(label if label.isidentifier() else "op", op)
        return self._ops[name]

    def _global(self, label: str, value: Any) -> str:
        name = f"_{len(self.scope) - len(GLOBALS)}_{label}"
        self.scope[name] = value
        return name


class Code(_Speller):
    """`source` defines `run(inputs)`, which empties the list, so that inputs are freed early.

    It needs `scope`, and `_kernel0`, `_kernel1` and so on.
    """

    def __init__(self, body: Pass, kernel_count: int) -> None:
        super().__init__()
        self._kernel_count = kernel_count
        self.lines.append(f"[{', '.join(map(self.define, body.inputs))}] = _inputs")
        self.lines.append("_inputs.clear()")
        for step in body.steps:
            self.lines.append(self._statement(step))
        last = f"return {self.spell(body.result)}"
        for name, line in self.last_use.items():
            if line < len(self.lines) and name.startswith("v_"):
                self.lines[line] += f"\n    del {name}"
        self.source = "\n    ".join(["def run(_inputs):", *self.lines, last]) + "\n"

    def _statement(self, step: Step) -> str:
        match step:
            case Assign(result, operand):
                value = self.spell(operand)
                return f"{self.define(result)} = {value}"
            case Invoke(result, callee, args, kwargs):
                arguments = [*map(self.spell, args), *(self._keyword(*x) for x in kwargs.items())]
                return f"{self.define(result)} = {self.spell(callee)}({', '.join(arguments)})"
            case Launch(results, kernel, inputs, scalars, out) if 0 <= kernel < self._kernel_count:
                lists = {"scalars": scalars, "out": out}
                arguments = [*map(self.spell, inputs)]
                arguments += [f"{name}=[{self.spell_all(x)}]" for name, x in lists.items() if x]
                call = f"_kernel{kernel:d}({', '.join(arguments)})"
                return f"[{', '.join(map(self.define, results))}] = {call}"
            case Restride(tensor, wanted):
                name, strides = self.spell(tensor), self.spell(wanted)
                return f"if {name}.stride() != {strides}: {name} = _restride({name}, {strides})"
        raise ValueError("a launch names a kernel that the pass lacks")

    def _keyword(self, name: str, value: Operand) -> str:
        is_plain = name.isidentifier() and not keyword.iskeyword(name)
        return f"{name}={self.spell(value)}" if is_plain else f"**{self.spell({name: value})}"


def evaluate(formula: Operand, symbols: Mapping[str, Any]) -> Any:
    speller = _Speller()
    values = {speller.define(Symbol(name)): value for name, value in symbols.items()}
    return eval(speller.spell(formula), speller.scope, values)


def _identifier(name: Variable | Symbol) -> str:
    """The prefixes keep a user's op from taking the name of a global."""
    text = ("v_" if type(name) is Variable else "s_") + name.name
    if not text.isidentifier():
        raise ValueError(f"{name.name!r} is not a name")
    return text
