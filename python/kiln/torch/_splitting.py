"""Splits a method that runs blocks, so that the code around them can be compiled.

A graph break in a loop makes Dynamo skip the whole frame, and any other break makes it trace each
enclosing frame again. So the statements that run blocks stay in Python, and each run of statements
between them becomes a function of its own:

    def forward(self, ids):             def forward(self, ids):
        x = self.embed(ids) * 2             (x,) = part_0(self, ids)
        for layer in self.layers:           for layer in self.layers:
            x = layer(x)                        x = layer(x)
        return self.head(x).sum()           return part_1(self, x)
"""

import ast
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

from torch import nn

from kiln.torch._functions import code_of, copy_of, global_names, syntax_of
from kiln.torch._reach import Reach

# These tie a method to its own frame.
_FRAME_NAMES = {"locals", "vars", "eval", "exec", "dir", "UnboundLocalError", "NameError"}
_FRAME_NODES = (ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal, ast.AsyncFunctionDef)
_CLOSURES = (ast.FunctionDef, ast.ClassDef, ast.Lambda, ast.GeneratorExp)
# These bind or unbind a variable in some other way than by a name's assignment.
_BINDERS = (ast.Import, ast.ImportFrom, ast.Match, ast.Try, ast.TryStar, ast.Delete)
_BOOKKEEPING = {
    *("len", "isinstance", "hasattr", "getattr", "type", "tuple", "list", "dict", "range", "str"),
    *("get", "pop", "setdefault", "items", "append", "size", "dim", "format"),
}


def split(
    method: FunctionType,
    module: nn.Module,
    holders: set[int],
    compile_part: Callable[[FunctionType], Callable[..., Any]],
) -> FunctionType | None:
    """A method that does the same, or None if this one cannot be split.

    `holders` has the ids of the blocks, and of the modules that hold any. A part takes the module
    as its first argument.
    """
    code = method.__code__
    if not code.co_argcount or _FRAME_NAMES & set(code.co_names):
        return None
    # A comprehension's variable counts as a local, and would hide the outer one of its name.
    if {*code.co_varnames, *code.co_cellvars} & {*global_names(code), *code.co_freevars}:
        return None
    tree = syntax_of(method)
    if tree is None or _has(tree.body, _FRAME_NODES) or code.co_varnames[0] in _stored(tree.body):
        return None
    splitter = _Splitter(tree, method, Reach(module, tree, holders))
    tree.body = splitter.body()
    parts = {
        name: compile_part(copy_of(method, code_of(part, method), defaults=False))
        for name, part in splitter.parts.items()
    }
    return copy_of(method, code_of(tree, method, list(parts)), parts)


class _Splitter:
    def __init__(self, tree: ast.FunctionDef, method: FunctionType, reach: Reach) -> None:
        self.parts: dict[str, ast.FunctionDef] = {}
        self._tree, self._reach = tree, reach
        code = method.__code__
        self._self = code.co_varnames[0]
        self._parameters = {x.arg for x in ast.walk(tree.args) if isinstance(x, ast.arg)}
        self._variables = {*code.co_varnames, *code.co_cellvars}
        self._captured = _loaded(_closures(tree.body)) & set(code.co_cellvars)
        handlers = (x for x in _walk(tree.body) if isinstance(x, ast.ExceptHandler))
        self._deleted = _names(tree.body, ast.Del) | {x.name for x in handlers if x.name}
        self._numbers = itertools.count()

    def body(self) -> list[ast.stmt]:
        body = self._split(self._tree.body, read_later=set())
        # A part takes and returns variables that some paths leave unset.
        unset = sorted(x for x in self._variables - self._parameters if x.isidentifier())
        return [*(_statement(f"{x} = None", body[0]) for x in unset), *body]

    def _split(self, statements: list[ast.stmt], read_later: set[str]) -> list[ast.stmt]:
        flat = [x for statement in statements for x in self._hoist(statement)]
        runs = [(stays, list(run)) for stays, run in itertools.groupby(flat, self._stays)]
        result: list[ast.stmt] = []
        for stays, run in reversed(runs):
            if not stays and any(map(_computes, run)):
                run = self._outline(run, read_later | _loaded(result))
            for statement in reversed(run):
                if stays and isinstance(statement, ast.If | ast.With):
                    later = read_later | _loaded(result)
                    statement.body = self._split(statement.body, later)
                    if isinstance(statement, ast.If):
                        statement.orelse = self._split(statement.orelse, later)
                result.insert(0, statement)
        return result

    def _stays(self, statement: ast.stmt) -> bool:
        """A closure sees a variable's latest value only if they share a frame."""
        return bool(
            self._reach(statement)
            or _has([statement], _BINDERS)
            or any(_closures([statement]))
            or any(map(_binds_a_method, ast.walk(statement)))
            or _stored([statement]) & self._captured
            or (_stored([statement]) | _loaded([statement])) & self._deleted
        )

    def _hoist(self, statement: ast.stmt) -> list[ast.stmt]:
        """Makes three statements of `y = f(self.blocks(g(x)))`, if that keeps their order."""
        if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.Return | ast.Expr):
            return [statement]
        calls = self._reach.calls(statement)
        if len(calls) != 1 or _has([statement], (ast.NamedExpr,)):
            return [statement]
        (call,) = calls
        if not (statement.value and _is_first(call, statement.value) and _is_plain(call.func)):
            return [statement]
        before = []
        for position, argument in enumerate(call.args):
            if isinstance(argument, ast.Name | ast.Constant):
                continue
            if isinstance(argument, ast.Starred) or not _computes(argument):
                break
            before.append(self._name(argument))
            call.args[position] = _load(before[-1])
        if call is not statement.value:
            before.append(self._name(call))
            statement = _Replace(call, _load(before[-1])).visit(statement)
        return [*before, statement]

    def _name(self, value: ast.expr) -> ast.Assign:
        name = f"kiln_value_{next(self._numbers)}"
        self._variables.add(name)
        return ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), value)

    def _outline(self, run: list[ast.stmt], read_later: set[str]) -> list[ast.stmt]:
        name, first = f"kiln_part_{len(self.parts)}", run[0]
        is_last = isinstance(run[-1], ast.Return)
        results = set() if is_last else _stored(run) & read_later & self._variables
        inputs = (_loaded(run) | results) & self._variables - {self._self}
        call = f"{name}({', '.join([self._self, *sorted(inputs)])})"
        values = "(" + "".join(f"{x}, " for x in sorted(results)) + ")"
        part = self.parts[name] = _statement(f"def {call}: pass", first)
        part.name, part.body = self._tree.name, run
        if is_last:
            return [_statement(f"return {call}", first)]
        if not _has(run, (ast.Return,)):
            run.append(_statement(f"return {values}", run[-1]))
            return [_statement(f"{values} = {call}", first)]
        for node in _walk(run):
            if isinstance(node, ast.Return):
                node.value = ast.Tuple([ast.Constant(True), node.value or ast.Constant(None)])
                node.value.ctx = ast.Load()
        run.append(_statement(f"return False, {values}", run[-1]))
        return [
            _statement(f"kiln_returns, kiln_result = {call}", first),
            _statement("if kiln_returns: return kiln_result", first),
            _statement(f"{values} = kiln_result", first),
        ]


class _Replace(ast.NodeTransformer):
    def __init__(self, old: ast.AST, new: ast.AST) -> None:
        self._old, self._new = old, new

    def visit(self, node: ast.AST) -> Any:
        return self._new if node is self._old else self.generic_visit(node)


def _computes(node: ast.AST) -> bool:
    """Whether it may do arithmetic on tensors, and so be worth a trace."""
    match node:
        case ast.Raise() | ast.Assert():
            return False
        case ast.AnnAssign(value=value):
            return value is not None and _computes(value)
        case ast.Return(ast.Call(ast.Name(name), args, keywords)) if name[0].isupper():
            return any(map(_computes, [*args, *keywords]))  # It makes a record of the results.
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name)) if name in _BOOKKEEPING:
            pass
        case (
            ast.BinOp(ast.Tuple()) | ast.BinOp(right=ast.Tuple()) | ast.AugAssign(value=ast.Tuple())
        ):
            pass
        case ast.Call() | ast.BinOp() | ast.AugAssign():
            return True
    return any(map(_computes, ast.iter_child_nodes(node)))


def _binds_a_method(node: ast.AST) -> bool:
    """To hand one back, Dynamo looks it up by its name, which its object may not have."""
    return getattr(node, "attr", getattr(node, "id", None)) in ("__get__", "MethodType")


def _is_first(call: ast.Call, node: ast.AST) -> bool:
    """Whether evaluating the node always makes the call, before all that the call could affect."""
    if node is call:
        return True
    if not isinstance(node, ast.Call | ast.BinOp | ast.Attribute | ast.Subscript | ast.Tuple):
        return False
    for operand in ast.iter_child_nodes(node):
        is_callee = operand is getattr(node, "func", None) and _is_plain(operand)
        if not (is_callee or isinstance(operand, ast.Name | ast.Constant | ast.operator)):
            return _is_first(call, operand)
    return False


def _is_plain(node: ast.AST) -> bool:
    if isinstance(node, ast.Attribute):
        return _is_plain(node.value)
    return isinstance(node, ast.Name | ast.Constant)


def _closures(statements: list[ast.stmt]) -> Iterator[ast.AST]:
    """A generator that a builtin uses up at once is not one."""
    consumers = ("tuple", "list", "sum", "any", "all", "min", "max")
    calls = (x for x in _walk(statements) if isinstance(x, ast.Call) and x.args)
    used_up = [x.args[0] for x in calls if getattr(x.func, "id", None) in consumers]
    return (x for x in _walk(statements) if isinstance(x, _CLOSURES) and x not in used_up)


def _statement(source: str, place: ast.AST) -> Any:
    statement = ast.parse(source).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement


def _load(assignment: Any) -> ast.Name:
    return ast.copy_location(ast.Name(assignment.targets[0].id, ast.Load()), assignment)


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return itertools.chain.from_iterable(map(ast.walk, nodes))


def _has(nodes: Iterable[ast.AST], kinds: tuple[type, ...]) -> bool:
    return any(isinstance(x, kinds) for x in _walk(nodes))


def _names(nodes: Iterable[ast.AST], use: type) -> set[str]:
    return {x.id for x in _walk(nodes) if isinstance(x, ast.Name) and isinstance(x.ctx, use)}


def _stored(nodes: Iterable[ast.AST]) -> set[str]:
    return _names(nodes, ast.Store)


def _loaded(nodes: Iterable[ast.AST]) -> set[str]:
    nodes = list(nodes)
    updated = (x.target for x in _walk(nodes) if isinstance(x, ast.AugAssign))
    return _names(nodes, ast.Load) | _stored(updated)
