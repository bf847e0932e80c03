"""Reads a Python function's syntax tree, and makes altered copies of functions."""

import ast
import dis
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any


def copy_of(
    function: FunctionType,
    code: CodeType | None = None,
    cells: Mapping[str, Any] | None = None,
    defaults: bool = True,
) -> FunctionType:
    """The function with other code, or with other values for some of its free variables."""
    code = code or function.__code__
    closure = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closure |= {name: CellType(value) for name, value in (cells or {}).items()}
    free = tuple(closure[name] for name in code.co_freevars)
    copy = FunctionType(code, function.__globals__, closure=free)
    if defaults:
        copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return copy


def under_decorators(
    function: Any, change: Callable[[FunctionType], FunctionType | None]
) -> FunctionType | None:
    """Changes the function that decorators wrap, in a copy of each of their wrappers."""
    if not isinstance(function, FunctionType):
        return None
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        return change(function)
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    names = [name for name, cell in cells if _holds(cell, inner)]
    changed = under_decorators(inner, change) if names else None
    if changed is None:
        return None
    changed.__wrapped__ = inner  # type: ignore[attr-defined]
    return copy_of(function, cells=dict.fromkeys(names, changed))


def syntax_of(function: FunctionType) -> ast.FunctionDef | None:
    """None if it has no source, or if the source is no longer that of the code."""
    try:
        lines, first = inspect.getsourcelines(function.__code__)
        # An indented method parses under an `if`, and so keeps its columns and its strings.
        is_indented = lines[0][0].isspace()
        tree: Any = ast.parse("if 1:\n" * is_indented + "".join(lines)).body[0]
        tree = tree.body[0] if is_indented else tree
        if not isinstance(tree, ast.FunctionDef):
            return None
        ast.increment_lineno(tree, first - 1 - is_indented)
        code = code_of(tree, function)
    except (OSError, SyntaxError, IndexError):
        return None
    return tree if list(_steps(code)) == list(_steps(function.__code__)) else None


def code_of(tree: ast.FunctionDef, home: FunctionType, free: Sequence[str] = ()) -> CodeType:
    """Compiles a definition as if beside `home`, with its free variables and those of `free`."""
    scope: Any = ast.parse(f"def scope({', '.join([*home.__code__.co_freevars, *free])}): pass")
    scope.body[0].body = [tree]
    ast.fix_missing_locations(scope)
    outer = compile(scope, home.__code__.co_filename, "exec", dont_inherit=True).co_consts[0]
    codes = (x for x in outer.co_consts if isinstance(x, CodeType) and x.co_name == tree.name)
    return next(codes, outer)


def global_names(code: CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield from global_names(step.argval)
        elif step.opname == "LOAD_GLOBAL":
            yield step.argval


def _steps(code: CodeType) -> Iterator[Any]:
    """What the code does, less what depends on the rest of its file."""
    for step in dis.get_instructions(code):
        if isinstance(step.argval, CodeType):
            yield list(_steps(step.argval))
        elif "FAST" in step.opname:
            yield step.opname, step.argval, step.positions
        elif step.opcode in dis.hasjrel:
            yield step.opname
        elif step.opname not in ("PUSH_NULL", "EXTENDED_ARG", "NOP"):
            yield step.opname, step.argval


def _holds(cell: CellType, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:
        return False
