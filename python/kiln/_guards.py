"""Finds what a traced function may have read from outside, so that a change is noticed.

It follows globals, closures and defaults into other functions, containers and objects. Of an object
it takes the attributes that any of that code names, which is more than the trace can have read.
"""

import collections
import dis
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from kiln import _arguments, _frameworks
from kiln.errors import InvalidError

_MISSING = object()
_DEEPEST = 64  # Only an object that makes up its attributes goes on for longer.


class Guard(NamedTuple):
    """It holds while `read(*arguments)` gives `value`."""

    read: Callable[..., Any]
    arguments: tuple[Any, ...]
    value: Any


def guards_of(function: Callable[..., Any], statics: Mapping[str, Any]) -> tuple[Guard, ...]:
    """`statics` are the arguments that were compiled in."""
    inner = function.func if isinstance(function, functools.partial) else function
    walk = _Walk(_package(getattr(inner, "__module__", None)))
    walk.visit(function, getattr(function, "__name__", "the function"))
    for name, value in statics.items():
        walk.visit(value, name)
    walk.read_attributes()
    return tuple(walk.guards)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


class _Walk:
    def __init__(self, own_package: str) -> None:
        self.guards: list[Guard] = []
        self._own_package = own_package
        self._seen: dict[int, object] = {}
        self._names = {"__wrapped__", "__call__", "__getitem__", "__init__", "__post_init__"}
        self._objects: list[tuple[Any, str, set[str]]] = []  # With the names tried on each.

    def visit(self, value: Any, path: str) -> None:
        if isinstance(value, int | float | str | bytes | None) and not hasattr(value, "__dict__"):
            return
        if id(value) in self._seen or path.count(".") > _DEEPEST:
            return
        self._seen[id(value)] = value
        if _arguments.is_array(value):
            _check_is_constant(value, path)
        elif isinstance(value, types.MethodType):
            self.visit(value.__func__, path)
            self.visit(value.__self__, "self")
        elif isinstance(value, functools.partial):
            self.visit((value.func, value.args, tuple(value.keywords.values())), path)
        elif isinstance(value, types.ModuleType) and self._is_library(value.__name__):
            return
        else:
            self._visit_contents(value, path)
            self._objects.append((value, path, set()))

    def read_attributes(self) -> None:
        """Each may lead to code that names more of them."""
        while pending := [x for x in self._objects if len(x[2]) < len(self._names)]:
            for owner, path, tried in pending:
                for name in sorted(self._names - tried):
                    tried.add(name)
                    self._visit_attribute(owner, name, f"{path}.{name}")

    def _visit_contents(self, value: Any, path: str) -> None:
        if isinstance(value, types.FunctionType):
            if not self._is_library(value.__globals__.get("__name__")):
                self._visit_function(value)
        elif isinstance(value, dict | types.MappingProxyType):
            for key, item in self._guard(tuple, value.items()):
                self.visit(item, f"{path}[{key!r}]")
        elif isinstance(value, tuple | frozenset | list | set | collections.deque | bytearray):
            items = value if isinstance(value, tuple | frozenset) else self._guard(tuple, value)
            for position, item in enumerate(items):
                self.visit(item, f"{path}[{position}]")
        elif isinstance(value, Mapping) and hasattr(value, "__dict__"):
            self.visit(vars(value), path)

    def _visit_function(self, function: types.FunctionType) -> None:
        read = set()
        for instruction in _instructions(self._guard(getattr, function, "__code__")):
            name = instruction.argval
            if not isinstance(name, str) or not name.isidentifier():
                continue
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                read.add(name)
            elif instruction.opname == "IMPORT_NAME":
                self.visit(sys.modules.get(name), name)
            elif instruction.opname in (
                "LOAD_ATTR",
                "LOAD_SUPER_ATTR",
                "IMPORT_FROM",
                "LOAD_CONST",
            ):
                self._names.add(name)  # A constant may be for getattr.
        for name in sorted(read & function.__globals__.keys()):
            self.visit(self._guard(operator.getitem, function.__globals__, name), name)
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if _has(cell, "cell_contents"):
                self.visit(self._guard(getattr, cell, "cell_contents"), name)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self.visit(defaults, f"the defaults of {function.__name__}")

    def _visit_attribute(self, owner: Any, name: str, path: str) -> None:
        found = inspect.getattr_static(owner, name, _MISSING)
        is_own = not isinstance(owner, type) and name in getattr(owner, "__dict__", ())
        if found is _MISSING:
            is_dynamic = hasattr(type(owner), "__getattr__") and not name.startswith("__")
            if not is_dynamic or not _has(owner, name):
                return
        elif isinstance(found, types.MemberDescriptorType):
            if isinstance(owner, type | types.FunctionType) or not _has(owner, name):
                return
        elif not is_own and hasattr(type(found), "__get__"):
            # A method or a property, whose code names what it reads.
            for part in ("__func__", "fget", "func", "__wrapped__"):
                self.visit(getattr(found, part, None), path)
            if isinstance(found, types.FunctionType):
                self.visit(found, path)
            cls = owner if isinstance(owner, type) else type(owner)
            is_plain = isinstance(found, types.FunctionType | property)
            if is_plain and not name.startswith("__") and not self._is_library(cls.__module__):
                self._guard(getattr, cls, name)
            return
        self.visit(self._guard(getattr, owner, name), path)

    def _guard(self, read: Callable[..., Any], *arguments: Any) -> Any:
        self.guards.append(Guard(read, arguments, read(*arguments)))
        return self.guards[-1].value

    def _is_library(self, module: object) -> bool:
        """Python's own modules and installed packages are taken to be constant."""
        package = _package(module)
        if package in ("kiln", "numpy"):
            return True
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        is_installed = package in sys.stdlib_module_names or "-packages/" in file
        return is_installed and package != self._own_package


def _has(owner: object, name: str) -> bool:
    try:
        getattr(owner, name)
    except Exception:  # A __getattr__ may raise anything for a name that it was not meant for.
        return False
    return True


def _check_is_constant(array: Any, path: str) -> None:
    if _frameworks.is_jax_tracer(array):
        raise InvalidError(
            f"the function reads {path} from outside, and JAX is tracing it: pass it as an argument"
        )
    is_read_only = not getattr(getattr(array, "flags", None), "writeable", True)
    if not is_read_only and not _frameworks.is_jax(array):
        raise InvalidError(
            f"the function reads the array {path} from outside, where a change to it would go "
            "unseen: pass it as an argument, by itself or in a tuple, list or dict"
        )
