"""A graph as the frameworks' bindings see it: its types, kernels and derived graphs."""

from __future__ import annotations

import functools
import json
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from kiln import _compiler, _dtypes, _kiln, _source, extent
from kiln.errors import InvalidError


class TensorType(NamedTuple):
    name: str
    dtype: str
    shape: list[Any]


class Passes(NamedTuple):
    forward: Program
    backward: Program


@functools.lru_cache(maxsize=1024)
def of(text: str, bools: tuple[int, ...] = (), server: str | None = None) -> Program:
    """Equal graphs share one program, and so their kernels."""
    return Program(text, bools, server)


def vjp(
    graph: _source.GraphLike, wrt: str | Iterable[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A forward and a backward graph, in the JSON format, that share the costly values.

    The forward graph has outputs `saved_0`, `saved_1` and so on after its own. The backward graph
    is that of `kiln.grad`, and takes them as its last inputs.
    """
    names = [wrt] if isinstance(wrt, str) else list(wrt)
    source = _source.read(graph)
    if source.is_region or not all(isinstance(name, str) for name in names):
        raise InvalidError("vjp takes a graph in the JSON format, and the names of its inputs")
    forward, backward = _kiln.vjp(source.data.decode(errors="replace"), names, True)
    return json.loads(forward), json.loads(backward)


class Program:
    """A graph's JSON text, and which of its u8 outputs are given as bools."""

    def __init__(self, text: str, bools: tuple[int, ...], server: str | None) -> None:
        self.text, self.bools, self.server = text, bools, server
        inputs, outputs, self.scalar_count = json.loads(_kiln.signature(text))
        self.inputs = [TensorType(**entry) for entry in inputs]
        self.outputs = [TensorType(**entry) for entry in outputs]
        self.differentiable = tuple(
            i for i, output in enumerate(self.outputs) if not _dtypes.is_integral(output.dtype)
        )
        """The outputs that a cotangent may come for."""
        self._kernels: dict[int, _compiler.Kernel] = {}
        self._passes: dict[Hashable, Passes] = {}

    def kernel(self, gpu: int, arrays: Sequence[Any]) -> _compiler.Kernel:
        """For that GPU, or with -1 for the host. The arrays give its first layout."""
        if (kernel := self._kernels.get(gpu)) is None:
            graphs, target = [self.text.encode()], "host" if gpu < 0 else "cuda"
            (kernel,) = _compiler.compile_batch(graphs, target, [arrays], self.server, bind=False)
            kernel._mark_bools(self.bools)
            kernel._program = self
            self._kernels[gpu] = kernel
        return kernel

    def check_counts(self, arrays: Sequence[Any], scalars: Sequence[Any]) -> None:
        counts = ("input", len(self.inputs), arrays), ("scalar", self.scalar_count, scalars)
        for noun, wanted, given in counts:
            if len(given) != wanted:
                plural = "" if wanted == 1 else "s"
                raise InvalidError(
                    f"the kernel takes {wanted} {noun}{plural}, but got {len(given)}"
                )

    def output_types(
        self, arrays: Sequence[Any], scalars: Sequence[Any]
    ) -> list[tuple[str, list[Any]]]:
        """Their dtypes, by the libraries' names, and shapes. It reads no data."""
        self.check_counts(arrays, scalars)
        symbols: dict[str, Any] = {}
        for (name, dtype, shape), array in zip(self.inputs, arrays, strict=True):
            given = _dtypes.named(array.dtype)
            if _dtypes.stored(given) != dtype:
                raise InvalidError(
                    f"input {name!r} has dtype {given}, but the kernel takes {dtype}"
                )
            if (rank := len(array.shape)) != len(shape):
                raise InvalidError(
                    f"input {name!r} has rank {rank}, but the kernel takes rank {len(shape)}"
                )
            for declared, size in zip(shape, array.shape, strict=True):
                if isinstance(declared, str):
                    symbols.setdefault(declared, size)
        return [
            (
                _dtypes.LONG_NAMES["bool" if i in self.bools else dtype],
                [extent.evaluate(size, symbols, scalars) for size in shape],
            )
            for i, (_, dtype, shape) in enumerate(self.outputs)
        ]

    def bound(self, shapes: Sequence[Sequence[int]]) -> Program:
        return of(_kiln.bind_symbols(self.text, shapes), self.bools, self.server)

    def batched(self, is_batched: Sequence[bool]) -> Program | None:
        """With a batch as the first axis of those inputs and all outputs, if the graph allows."""
        text = _batched(self.text, tuple(is_batched))
        return None if text is None else of(text, self.bools, self.server)

    def passes(self, wrt: tuple[int, ...], saves: bool) -> Passes:
        """For the gradients of those inputs."""
        if (passes := self._passes.get((wrt, saves))) is None:
            forward, backward = _kiln.vjp(self.text, [self.inputs[i].name for i in wrt], saves)
            passes = self._passes[wrt, saves] = Passes(
                of(forward, self.bools, self.server), of(backward, (), self.server)
            )
        return passes

    def backward(
        self,
        wrt: tuple[int, ...],
        inputs: Sequence[Any],
        cotangents: Sequence[Any],
        saved: Sequence[Any],
    ) -> tuple[Program, tuple[Any, ...]] | None:
        """What gives the gradients, and its inputs, unless they are all zero.

        An output that is not used has the cotangent None. It is left out, since zero times an
        infinite slope would be NaN. With nothing `saved`, the program recomputes.
        """
        used = tuple(i for i in self.differentiable if cotangents[i] is not None)
        if not used:
            return None
        operands = (*inputs, *[cotangents[i] for i in used])
        if used == self.differentiable and self._is_real:
            return self.passes(wrt, bool(saved)).backward, (*operands, *saved)
        return _with_outputs(self, used).passes(wrt, False).backward, operands

    @functools.cached_property
    def _is_real(self) -> bool:
        return all(output.dtype not in _dtypes.PARTS_OF for output in self.outputs)


_batched = functools.lru_cache(maxsize=256)(_kiln.batch)


@functools.lru_cache(maxsize=256)
def _with_outputs(program: Program, positions: tuple[int, ...]) -> Program:
    outputs = [program.outputs[i] for i in positions]
    for name, dtype, _ in outputs:
        if dtype in _dtypes.PARTS_OF:
            raise InvalidError(
                f"output {name!r} is complex, and only a real float takes a gradient: "
                "output its real and imaginary parts"
            )
    graph = json.loads(program.text) | {"outputs": [output.name for output in outputs]}
    return of(json.dumps(graph), (), program.server)
