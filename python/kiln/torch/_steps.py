"""A forward or backward pass as data: launches and ATen calls, with sizes as expression trees."""

import ast
import functools
import math
from dataclasses import dataclass
from typing import Any

type Operand = Any
"""A plain value, one of the next five classes, or a list, tuple or dict of operands."""


@dataclass(frozen=True)
class Variable:
    name: str


@dataclass(frozen=True)
class Symbol:
    """A size or another number that varies between calls."""

    name: str


@dataclass(frozen=True)
class Formula:
    op: str  # One of INFIXES, FORMS or FUNCTIONS.
    operands: tuple[Operand, ...]


@dataclass(frozen=True)
class Op:
    name: str  # As under `torch.ops`, such as "aten.mm.default".


@dataclass(frozen=True)
class Local:
    """An object that means nothing to another process, such as a subgraph."""

    value: Any


@dataclass(frozen=True)
class Assign:
    result: Variable | Symbol
    value: Operand


@dataclass(frozen=True)
class Invoke:
    result: Variable
    callee: Op | Local
    args: tuple[Operand, ...]
    kwargs: dict[str, Operand]


@dataclass(frozen=True)
class Launch:
    results: tuple[Variable, ...]
    kernel: int
    inputs: tuple[Variable, ...]
    scalars: tuple[Operand, ...]
    out: tuple[Operand, ...]


@dataclass(frozen=True)
class Restride:
    """Replaces a tensor with a copy, unless it has these strides."""

    tensor: Variable
    strides: tuple[Operand, ...]


type Step = Assign | Invoke | Launch | Restride


@dataclass(frozen=True)
class Pass:
    inputs: tuple[Variable, ...]
    steps: tuple[Step, ...]
    result: Operand


_SIGNS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%",
    ast.Pow: "**", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.LShift: "<<",
    ast.RShift: ">>", ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">",
    ast.GtE: ">=", ast.And: "and", ast.Or: "or",
}  # fmt: skip

INFIXES = frozenset(_SIGNS.values())

FORMS = {
    "negate": "(-{})",
    "not": "(not {})",
    "choose": "({1} if {0} else {2})",
    "getitem": "{}[{}]",
    "item": "{}.item()",
    "size": "{}.size({})",
    "stride": "{}.stride({})",
    "storage_offset": "{}.storage_offset()",
    "as_bool": "{}.view(torch.bool)",
    "as_i64": "(k if (k := {}) < 2**63 else k - 2**64)",
    "empty": "torch.empty({}, dtype={}, device={})",
    "view": "_in_bounds(_reinterpret({}, {}, {}, {}))",
    "with_version": "_with_version({}, {})",
    "draw_mask": "_draw_mask({}, {})",
}

_OPERATORS = """abs add and_ eq floordiv ge gt le lshift lt mod mul ne neg not_ or_ pos pow rshift
    sub truediv xor"""
_SYMBOLIC = "sym_float sym_int sym_ite sym_max sym_min sym_not sym_sum _sym_sqrt"

FUNCTIONS = frozenset(
    [
        *("abs", "float", "int", "max", "min", "round"),
        *("IsNonOverlappingAndDenseIndicator", "cast_symbool_to_symint_guardless"),
        *(f"math.{name}" for name, x in vars(math).items() if type(x) is type(abs)),
        *(f"operator.{name}" for name in _OPERATORS.split()),
        *(f"torch.{name}" for name in _SYMBOLIC.split()),
    ]
)
"""Arithmetic on numbers, by the names that generated code uses."""


@functools.lru_cache(4096)
def parse_formula(code: str) -> Operand:
    """Reads a size or a guard as PyTorch prints it. Raises ValueError for anything else."""
    return _formula(ast.parse(code, mode="eval").body)


def _formula(tree: ast.expr) -> Operand:
    def of(op: str, *operands: ast.expr) -> Formula:
        return Formula(op, tuple(map(_formula, operands)))

    match tree:
        case ast.Constant(bool() | int() | float() as number):
            return number
        case ast.Name(name) | ast.Subscript(ast.Name("L"), ast.Constant(str(name))):
            return Symbol(name)
        case ast.Attribute(ast.Name("math"), "inf" | "nan" as name):
            return float(name)
        case ast.UnaryOp(ast.USub() | ast.Not() as sign, operand):
            return of("negate" if isinstance(sign, ast.USub) else "not", operand)
        case ast.BinOp(left, sign, right) if type(sign) in _SIGNS:
            # Python limits how deep brackets nest, so a long sum stays flat.
            rest = [right]
            while isinstance(sign, ast.Add) and isinstance(left, ast.BinOp) and left.op is sign:
                rest.append(left.right)
                left = left.left
            return of(_SIGNS[type(sign)], left, *reversed(rest))
        case ast.BoolOp(sign, operands):
            return of(_SIGNS[type(sign)], *operands)
        case ast.Compare(left, signs, rights) if all(type(sign) in _SIGNS for sign in signs):
            links = zip(signs, [left, *rights], rights, strict=False)
            return Formula("and", tuple(of(_SIGNS[type(sign)], a, b) for sign, a, b in links))
        case ast.IfExp(condition, then, otherwise):
            return of("choose", condition, then, otherwise)
        case ast.Call(callee, operands, []) if ast.unparse(callee) in FUNCTIONS:
            return of(ast.unparse(callee), *operands)
    raise ValueError(f"kiln has no formula for {ast.unparse(tree)}")
