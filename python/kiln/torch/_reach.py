"""Judges which expressions of a module's method may run a block. A mistake costs only time."""

import ast
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from kiln.torch._functions import syntax_of

_INSPECTORS = ("len", "isinstance", "hasattr", "type")


class Reach:
    def __init__(self, module: nn.Module, method: ast.FunctionDef, holders: set[int]) -> None:
        """`holders` has the ids of the blocks, and of the modules that hold any."""
        self._module, self._holders = module, holders
        self._self = [*method.args.posonlyargs, *method.args.args][0].arg
        self._aliases: set[str] = set()
        for node in ast.walk(method):
            # As in `layers = self.layers[:n]`.
            if isinstance(node, ast.Assign) and self(node.value) and not self.calls(node.value):
                self._aliases |= {x.id for x in node.targets if isinstance(x, ast.Name)}

    def __call__(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            if node.func.id == "super":
                return True
            if node.func.id in _INSPECTORS and not any(map(self.calls, node.args)):
                return False
        if (found := self._resolve(node)) is not None:
            return runs_blocks(*found, self._holders)
        if isinstance(node, ast.Name):
            return node.id in self._aliases
        return any(map(self, ast.iter_child_nodes(node)))

    def calls(self, node: ast.AST) -> list[ast.Call]:
        """The calls of blocks, or of what holds them, within the node."""
        return [x for x in ast.walk(node) if isinstance(x, ast.Call) and self(x.func)]

    def _resolve(self, node: ast.AST) -> tuple[nn.Module, str | None] | None:
        """For `self.a[0].b.c`, the last module on the path, and the name that follows it."""
        name: Any
        match node:
            case ast.Name(self._self):
                return self._module, None
            case (
                ast.Attribute(base, name)
                | ast.Subscript(base, ast.Constant(name))
                | ast.Call(ast.Name("getattr"), [base, ast.Constant(name), *_])
            ):
                found = self._resolve(base)
            case _:
                return None
        if found is None or found[1] is not None:
            return found
        child = dict(found[0].named_children()).get(str(name))
        if child is None and isinstance(node, ast.Subscript):
            return found
        return (found[0], str(name)) if child is None else (child, None)


def runs_blocks(module: nn.Module, attribute: str | None, holders: set[int]) -> bool:
    """Whether a use of the module, or of an attribute that is not a module, may."""
    if id(module) not in holders:
        return False
    if attribute is None or attribute in ("forward", "__call__", "children", "values", "items"):
        return True
    names = _names_used(module, attribute)
    return any(name in names and id(x) in holders for name, x in module.named_children())


def methods_of(module: nn.Module, holders: set[int]) -> list[str]:
    """`forward`, and the methods through which it runs blocks."""
    names = sorted(x for x in _names_used(module, "forward") if _method(module, x))
    return ["forward", *(x for x in names if x != "forward" and runs_blocks(module, x, holders))]


def chained_children(module: nn.Module, holders: set[int]) -> list[nn.Module]:
    """Those that the module runs in a chain, or the lists whose members it runs so."""
    children = [x for x in module.children() if id(x) in holders]
    if type(module).forward is nn.Sequential.forward:
        return children
    lists = [x for x in children if isinstance(x, nn.ModuleList | nn.ModuleDict | nn.Sequential)]
    loops = [
        (tree, loop)
        for tree in (_sources(module, holders) if lists else ())
        for loop in ast.walk(tree)
        if isinstance(loop, ast.For) and _is_chain(loop)
    ]
    return [
        child
        for child in lists
        if any(Reach(module, tree, {id(module), id(child)})(loop) for tree, loop in loops)
    ]


def _sources(module: nn.Module, holders: set[int]) -> Iterator[ast.FunctionDef]:
    """Of the methods that run blocks, and of any `forward` that they may leave that to."""
    methods = [_method(module, name) for name in methods_of(module, holders)]
    if any(x and "super" in x.__code__.co_names for x in methods):
        parents = (vars(x) for x in type(module).__mro__[1:])
        methods += [inspect.unwrap(x["forward"]) for x in parents if "forward" in x]
    for method in methods:
        has_self = isinstance(method, FunctionType) and method.__code__.co_argcount
        if method and has_self and (tree := syntax_of(method)):
            yield tree


def _is_chain(loop: ast.For) -> bool:
    """As in `for block in blocks: x = block(x)`, or the same with `checkpoint(block, x)`."""
    fresh = _names(loop.target, ast.Store)  # The variables that each turn sets anew.
    for place, statement in enumerate(loop.body):
        carried = {x for later in loop.body[place:] for x in _names(later, ast.Store)} - fresh
        for call in (x for x in ast.walk(statement) if isinstance(x, ast.Call)):
            for callee, first in itertools.pairwise([call.func, *call.args[:2]]):
                is_block = not isinstance(callee, ast.Call) and _names(callee, ast.Load) & fresh
                if is_block and isinstance(first, ast.Name) and first.id in carried:
                    return True
        if isinstance(statement, ast.Assign):
            fresh |= _names(statement, ast.Store) - _names(statement, ast.Load)
    return False


def _names(node: ast.AST, use: type) -> set[str]:
    return {x.id for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, use)}


def _names_used(module: nn.Module, method: str) -> set[str]:
    """By the method, and by the module's other methods that it names."""
    names: set[str] = set()
    pending = [method]
    while pending:
        if function := _method(module, pending.pop()):
            new = set(_names_in(function.__code__)) - names
            names |= new
            pending += new
    return names


def _method(module: nn.Module, name: str) -> FunctionType | None:
    found = None if hasattr(nn.Module, name) and name != "forward" else type(module)
    function = inspect.getattr_static(found, name, None)
    function = inspect.unwrap(function) if isinstance(function, FunctionType) else None
    return function if isinstance(function, FunctionType) else None


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
