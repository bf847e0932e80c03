"""Finds what a traced function may have read from outside, so that a change is noticed.

It follows globals, closures and defaults into other functions, containers and objects. Of an object
it takes the attributes that any of that code names, which is more than the trace can have read.
Where the code computes a name, it takes those that start with a string that the code can reach.
"""

import array
import collections
import dis
import functools
import inspect
import operator
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, NamedTuple

from kiln import _arguments, _frameworks
from kiln.errors import InvalidError

_MISSING = object()
_DEEPEST = 64  # Only an object that makes up its attributes goes on for longer.
_MOST_BYTES = 4096  # Of an array whose elements each call compares.

_SEQUENCES = (tuple, frozenset, list, set, collections.deque, bytearray, array.array)
_NAMING_OPS = ("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM", "LOAD_CONST")
_READ_BY_NAME = {"getattr", "hasattr", "attrgetter", "methodcaller", "__getattribute__"}
_READ_ALL = {"vars", "dir", "asdict", "astuple", "fields", "getmembers", "__dict__", "__slots__"}
_READ_ALL |= {"__dataclass_fields__", "MATCH_CLASS"}
# Python calls special methods without naming them. These count only where the code hints at them.
_HINTS = {
    **{f"__{x}__": {"COMPARE_OP", "CONTAINS_OP"} for x in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{f"__{x}__": {"str", "repr", "format"} for x in ("str", "repr", "format")},
    **{f"__{x}__": {"copy", "deepcopy"} for x in ("copy", "deepcopy", "getstate", "setstate")},
    **{f"__{x}__": set() for x in ("getattr", "getattribute", "setattr", "delattr", "del", "dir")},
    **{f"__{x}__": set() for x in ("reduce", "reduce_ex", "annotate_func")},
}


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
    walk.guard_absences()
    return tuple(walk.guards)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _constant_name(call: Sequence[dis.Instruction]) -> str | None:
    """The second argument of the call whose arguments start here, if it is a constant."""
    depth, name = 0, None
    for x in call:
        if x.opname == "CALL" and depth == x.arg:
            return name
        if "JUMP" in x.opname or depth < 0:
            break
        depth += dis.stack_effect(x.opcode, x.arg)
        if depth <= 2:
            name = x.argval if x.opname == "LOAD_CONST" and depth == 2 else None
    return None


class _Walk:
    def __init__(self, own_package: str) -> None:
        self.guards: list[Guard] = []
        self._own_package = own_package
        self._seen: dict[int, object] = {}
        self._names = {"__wrapped__", "__call__", "__getitem__", "__init__", "__post_init__"}
        self._objects: list[tuple[Any, str, set[str]]] = []  # With the names tried on each.
        self._words: set[str] = set()  # The code's ops and names.
        self._strings = set("0123456789")  # What a computed name may start with.
        self._optional: set[str] = set()  # Names that the code can do without.
        self._computes_names = False

    def visit(self, value: Any, path: str) -> None:
        if isinstance(value, str):
            self._strings.update(re.findall(r"\w+", value))
        elif isinstance(value, types.BuiltinFunctionType | types.FunctionType):
            self._words |= {value.__name__} & _READ_ALL  # It may be known by another name.
        elif isinstance(value, operator.attrgetter | operator.methodcaller):
            self._names.update(re.findall(r"\w+", repr(value)))
        if isinstance(value, int | float | str | bytes | None) and not hasattr(value, "__dict__"):
            return
        if id(value) in self._seen or path.count(".") > _DEEPEST:
            return
        self._seen[id(value)] = value
        if _arguments.is_array(value):
            _check_is_constant(value, path)
            if hasattr(value, "flags") and value.nbytes <= _MOST_BYTES:
                self._guard(_contents, value)  # A view from before it was locked can still write.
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
        is_done = False
        while not is_done:
            is_done = True
            for owner, path, tried in self._objects:
                for name in sorted((self._names | self._unnamed(owner)) - tried):
                    is_done = False
                    tried.add(name)
                    self._visit_attribute(owner, name, f"{path}.{name}")

    def guard_absences(self) -> None:
        """An attribute that the code looked for in vain may be added."""
        for owner, _, _ in self._objects:
            if not (spaces := self._namespaces(owner)):
                continue
            for name in sorted(self._optional):
                if inspect.getattr_static(owner, name, _MISSING) is _MISSING and not _has(
                    owner, name
                ):
                    is_dynamic = hasattr(type(owner), "__getattr__")
                    self._guard(_has if is_dynamic else hasattr, owner, name)
            if self._computes_names or self._words & _READ_ALL:
                for space in spaces:
                    self._guard(tuple, space)

    def _namespaces(self, owner: Any) -> list[Mapping[str, Any]]:
        classes = (owner if isinstance(owner, type) else type(owner)).__mro__
        spaces: list[Any] = [vars(x) for x in classes if not self._is_library(x.__module__)]
        is_data = not isinstance(owner, type | types.FunctionType) and hasattr(owner, "__dict__")
        return [vars(owner), *spaces] if is_data else spaces

    def _unnamed(self, owner: Any) -> set[str]:
        """Its attributes that the code may reach without naming them."""
        names = set()
        starts = tuple(self._strings) if self._computes_names else ()
        reads_all = self._words & _READ_ALL and not isinstance(owner, types.ModuleType)
        for space in self._namespaces(owner):
            for name, x in space.items():
                if not str(name).startswith("__"):
                    is_read = reads_all and not inspect.isroutine(x)
                    is_reached = bool(is_read or str(name).startswith(starts))
                else:
                    is_hinted = name not in _HINTS or bool(_HINTS[name] & self._words)
                    is_reached = is_hinted and isinstance(x, types.FunctionType)
                if is_reached and isinstance(name, str):
                    names.add(name)
        return names

    def _visit_contents(self, value: Any, path: str) -> None:
        if isinstance(value, types.FunctionType):
            if not self._is_library(value.__globals__.get("__name__")):
                self._visit_function(value)
        elif isinstance(value, dict | types.MappingProxyType):
            keys, items = self._guard(tuple, value), self._guard(tuple, value.values())
            for key, item in zip(keys, items, strict=True):
                self.visit(key, path)
                self.visit(item, f"{path}[{key!r}]")
        elif isinstance(value, _SEQUENCES):
            items = value if isinstance(value, tuple | frozenset) else self._guard(tuple, value)
            for position, item in enumerate(items):
                self.visit(item, f"{path}[{position}]")
        elif isinstance(value, Iterable) and isinstance(value, Sized):
            # A library's container, such as a ModuleList, has code that is not followed.
            module = getattr(type(value).__iter__, "__module__", None)
            is_opaque = isinstance(value, Mapping) or self._is_library(module)
            if is_opaque and hasattr(value, "__dict__") and not isinstance(value, type):
                self.visit(vars(value), path)

    def _visit_function(self, function: types.FunctionType) -> None:
        read = set()
        code = list(_instructions(self._guard(getattr, function, "__code__")))
        catches = any(x.opname == "PUSH_EXC_INFO" for x in code)
        for position, instruction in enumerate(code):
            op, name = instruction.opname, instruction.argval
            self._words.add(op)
            if op == "LOAD_CONST" and isinstance(name, str | tuple | frozenset):
                self._strings.update(re.findall(r"\w+", repr(name)))
            if not isinstance(name, str) or not name.isidentifier():
                continue
            if op in ("LOAD_GLOBAL", "LOAD_NAME"):
                read.add(name)
            elif op == "IMPORT_NAME":
                self.visit(sys.modules.get(name), name)
            elif op in _NAMING_OPS:
                self._names.add(name)  # A constant may be for getattr.
                if catches:
                    self._optional.add(name)
            if op not in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR"):
                continue
            self._words.add(name)
            if name in _READ_BY_NAME:
                is_plain = op == "LOAD_GLOBAL" and name.endswith("attr")
                if is_plain and (constant := _constant_name(code[position + 1 :])):
                    self._optional.add(constant)
                else:
                    self._computes_names = True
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


def _contents(value: Any) -> str:
    return str(value.tobytes().hex())


def _is_read_only(data: Any) -> bool:
    """Whether it is, and also all that it is a view of."""
    if isinstance(data, memoryview):
        return data.readonly and _is_read_only(data.obj)
    if hasattr(getattr(data, "flags", None), "writeable"):
        return not data.flags.writeable and _is_read_only(data.base)
    is_writable = _arguments.is_array(data) or isinstance(data, bytearray | array.array)
    return not is_writable or _frameworks.is_jax(data)


def _check_is_constant(value: Any, path: str) -> None:
    if _frameworks.is_jax_tracer(value):
        raise InvalidError(
            f"the function reads {path} from outside, and JAX is tracing it: pass it as an argument"
        )
    if not _is_read_only(value):
        raise InvalidError(
            f"the function reads the array {path} from outside, where a change to it would go "
            "unseen: pass it as an argument, by itself or in a tuple, list or dict"
        )
