"""Runs a Python function on a builder's values."""

import contextlib
import functools
import gc
import inspect
import operator
import re
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kiln import _dtypes, _frameworks, _indexing, _program, _source, functions
from kiln._arguments import Kind, kind_of, map_leaves, type_of
from kiln.builder import _KEEP_BOOLS, GraphBuilder
from kiln.errors import InvalidError
from kiln.extent import SymbolicExtent, evaluate, spelled
from kiln.value import Value

type _Shapes = dict[str, list[Any]]


class Trace(NamedTuple):
    graph: dict[str, Any]
    program: _program.Program
    pack: Callable[[tuple[Any, ...]], Any] | None  # Makes the function's result of the outputs.


class Call:
    """A call's leaves, sorted by kind."""

    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], keywords: Mapping[str, Any]
    ) -> None:
        self._function, self._arguments, self._keywords = function, arguments, keywords
        self._parameters = _parameter_names(function, len(arguments))
        self._leaves: dict[str, Any] = {}
        self._map(self._note)
        arrays, scalars, self.statics = (
            {name: x for name, x in self._leaves.items() if kind_of(x) == kind} for kind in Kind
        )
        self._arrays, self._scalars = arrays, scalars
        self.arrays, self.scalars = tuple(arrays.values()), tuple(scalars.values())
        self.is_nested = any(isinstance(x, Value | SymbolicExtent) for x in self.statics.values())
        self._is_for_jax = any(map(_frameworks.is_jax, self.arrays))

    def trace(self, dynamic_axes: Mapping[str, Mapping[int, str]]) -> Trace:
        shapes = {name: list(self._type_of(name)[1]) for name in self._arrays}
        for name, axes in dynamic_axes.items():
            if name not in shapes:
                raise InvalidError(f"dynamic_axes names {name!r}, but the arrays are {[*shapes]}")
            for axis, symbol in axes.items():
                shapes[name][_indexing.resolve_axis(axis, len(shapes[name]))] = symbol
        if all(isinstance(size, int | str) for shape in shapes.values() for size in shape):
            return self._trace(shapes)
        # PyTorch is tracing with sizes of its own. Each that is fixed costs it a compile for each
        # value, so they stay symbols unless the function needs two of them equal, or their values.
        for symbolic in (_as_symbols, _as_shared_symbols):
            with contextlib.suppress(Exception):
                return self._trace(symbolic(shapes), must_fit=True)
        return self._trace(_map_sizes(int, shapes))

    def _map(self, function: Callable[[str, Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        named = zip(self._parameters, self._arguments, strict=True)
        return (
            [map_leaves(function, name, tree) for name, tree in named],
            {name: map_leaves(function, name, tree) for name, tree in self._keywords.items()},
        )

    def _note(self, name: str, leaf: Any) -> None:
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        while name in self._leaves:
            name += "_"
        self._leaves[name] = leaf

    def _type_of(self, name: str) -> tuple[str, tuple[Any, ...]]:
        try:
            dtype, shape = type_of(self._arrays[name])
        except InvalidError as error:
            raise InvalidError(f"argument {name!r}: {error}") from None
        return _frameworks.jax_dtype(dtype) if self._is_for_jax else dtype, shape

    def _trace(self, shapes: _Shapes, must_fit: bool = False) -> Trace:
        g = GraphBuilder()
        values = dict(self._leaves)
        for name, array in self._arrays.items():
            value = values[name] = g.input(name, self._type_of(name)[0], shapes[name])
            is_real = value.dtype not in ("bool", *_dtypes.PARTS_OF)
            value.is_weak = is_real and not value.shape and getattr(array, "weak_type", False)
        for slot, name in enumerate(self._scalars):
            # XLA passes nothing but arrays at launch.
            is_input = self._is_for_jax
            dtype = _frameworks.jax_dtype("f64") if is_input else "f64"
            values[name] = g.input(name, dtype, []) if is_input else g.scalar(slot, dtype)
            values[name].is_weak = True
        replacements = iter(values.values())
        arguments, keywords = self._map(lambda _, __: next(replacements))
        with _tracing_with(g):
            result = self._function(*arguments, **keywords)
        if must_fit:
            sizes = {
                symbol: size
                for name, shape in shapes.items()
                for symbol, size in zip(shape, self._type_of(name)[1], strict=True)
            }
            # PyTorch guards on each comparison.
            if any(evaluate(spelled(margin), sizes, ()) < 0 for margin in g._margins):
                raise InvalidError("a slice must be clipped, which takes fixed sizes")
        return self._finish(g, result)

    def _finish(self, g: GraphBuilder, result: Any) -> Trace:
        outputs: list[Value] = []

        def output(name: str, leaf: Any) -> Any:
            if kind_of(leaf) == Kind.ARRAY:
                raise InvalidError("the function returns an array that is not of its graph")
            if not isinstance(leaf, Value | SymbolicExtent):
                if _holds_value(leaf):
                    raise InvalidError(
                        f"the function returns a value inside a {type(leaf).__name__}: "
                        "use a tuple, a named tuple, a list or a dict"
                    )
                return lambda _: leaf
            value = leaf if isinstance(leaf, Value) else leaf.as_value()
            outputs.append(self._narrowed(g, value) if self._is_for_jax else value)
            name = f"out{len(outputs) - 1}"
            while name in self._leaves:
                name += "_"
            g.output(name, outputs[-1])
            return operator.itemgetter(len(outputs) - 1)

        getters = map_leaves(output, "", result)
        if not outputs:
            raise InvalidError(f"the function must return a value of its graph, not {result!r}")
        pack: Callable[[tuple[Any, ...]], Any] | None = functools.partial(_pack, getters)
        if isinstance(result, Value):
            pack = None
        elif type(result) in (tuple, list) and all(isinstance(x, Value) for x in result):
            pack = type(result)
        graph = g.to_dict()
        bools = tuple(i for i, value in enumerate(outputs) if value.dtype == "bool")
        return Trace(graph, _program.of(_source.read(graph).data.decode(), bools), pack)

    @staticmethod
    def _narrowed(g: GraphBuilder, value: Value) -> Value:
        """Without x64, JAX has its positions in i32. No other output is cut to fit."""
        dtype = _frameworks.jax_dtype(value.dtype)
        positions: set[Value] = set()
        for node, op, operands, _ in g._nodes:
            data = operands[-2:] if op == "where" else operands
            data = data[:1] if op in ("index_select", "gather") else data
            is_moved = op in _KEEP_BOOLS and positions.issuperset(data)
            if is_moved or op in ("argmax", "argmin", "argsort", "arg_top_k"):
                positions.add(node)
        return value.cast(dtype) if dtype != value.dtype and value in positions else value


def _holds_value(root: object) -> bool:
    pending, seen = [root], set()
    while pending:
        x = pending.pop()
        if isinstance(x, Value | SymbolicExtent):
            return True
        if id(x) not in seen and not isinstance(x, type | types.ModuleType):
            seen.add(id(x))
            if isinstance(x, types.FunctionType):  # Its globals lead everywhere.
                pending += [x.__closure__, x.__defaults__]
            else:
                pending += gc.get_referents(x)
    return False


def _pack(getters: Any, outputs: tuple[Any, ...]) -> Any:
    return map_leaves(lambda _, getter: getter(outputs), "", getters)


@contextlib.contextmanager
def _tracing_with(g: GraphBuilder) -> Iterator[None]:
    earlier = functions.tracing.set(g)
    g._is_tracing = True
    try:
        yield
    finally:
        g._is_tracing = False
        functions.tracing.reset(earlier)


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # A builtin may not say.
        parameters = []
    names = [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]
    rest = next((x.name for x in parameters if x.kind == x.VAR_POSITIONAL), "args")
    return names[:count] + [f"{rest}_{i}" for i in range(count - len(names))]


def _map_sizes(function: Callable[[Any], Any], shapes: _Shapes) -> _Shapes:
    """Applies the function to PyTorch's symbolic sizes."""
    return {
        name: [size if isinstance(size, int | str) else function(size) for size in shape]
        for name, shape in shapes.items()
    }


def _as_symbols(shapes: _Shapes) -> _Shapes:
    names: dict[str, str] = {}

    def symbol(size: Any) -> int | str:
        return int(size) if str(size).isdigit() else names.setdefault(str(size), f"_s{len(names)}")

    return _map_sizes(symbol, shapes)


def _as_shared_symbols(shapes: _Shapes) -> _Shapes:
    """Sizes that are equal now become one. PyTorch guards on each comparison."""
    known = [size for shape in shapes.values() for size in shape if isinstance(size, int)]

    def first_equal(size: Any) -> Any:
        known.append(size)
        return next(other for other in known if other == size)

    return _as_symbols(_map_sizes(first_equal, shapes))
