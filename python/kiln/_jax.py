"""Kernels under jax.jit, grad and vmap, through XLA's FFI."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from kiln import _compiler, _frameworks, _kiln
from kiln._program import Program
from kiln.errors import InvalidError

type _Scalars = tuple[str, ...]  # As text, in which 0.0 is not -0.0 and NaN equals itself.
type _Arrays = tuple[Any, ...]

jax.ffi.register_ffi_target("kiln", _kiln.XLA_HOST_HANDLER, platform="cpu")
jax.ffi.register_ffi_target("kiln", _kiln.XLA_CUDA_HANDLER, platform="CUDA")


def launch(program: Program, arrays: Sequence[Any], scalars: Sequence[Any] | None) -> _Arrays:
    """The scalars are constants of the executable."""
    numbers = () if scalars is None else tuple(map(_text_of, scalars))
    results: _Arrays = _jitted(program, numbers, *map(_checked, arrays))
    return results


def launch_on_numbers(program: Program, arrays: _Arrays, numbers: Sequence[Any]) -> _Arrays:
    """The numbers are the program's last inputs."""
    results: _Arrays = _jitted(program, (), *map(_checked, arrays), *map(float, numbers))
    return results


def _checked(array: Any) -> Any:
    """JAX would wrap the integers that it narrows."""
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu":
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        if dtype != array.dtype and (array.astype(dtype) != array).any():
            raise InvalidError(
                f"an array of {array.dtype} has values that JAX would cut to {dtype}: "
                "set jax_enable_x64"
            )
    return array


def _text_of(scalar: Any) -> str:
    if isinstance(scalar, jax.core.Tracer):
        raise InvalidError("a scalar is traced by JAX, which passes only arrays: make it an input")
    number = scalar.item() if hasattr(scalar, "item") else scalar
    return str(int(number) if isinstance(number, bool) else number)


def _varying(arrays: _Arrays, like: _Arrays) -> _Arrays:
    """Under shard_map, marks them as differing along each mesh axis where one of `like` does."""

    def axes_of(array: Any) -> frozenset[str]:
        return frozenset(jax.typeof(array).manual_axis_type.varying)

    axes = frozenset().union(*map(axes_of, like))
    lacking = [tuple(sorted(axes - axes_of(array))) for array in arrays]
    pairs = zip(arrays, lacking, strict=True)
    return tuple(jax.lax.pcast(x, names, to="varying") if names else x for x, names in pairs)


def _call(program: Program, scalars: _Scalars, *arrays: Any) -> _Arrays:
    types = program.output_types(arrays, [float(x) for x in scalars])
    for output in program.outputs:
        if _frameworks.jax_dtype(output.dtype) != output.dtype:
            raise InvalidError(
                f"output {output.name!r} is {output.dtype}, which JAX would cut to "
                f"{_frameworks.jax_dtype(output.dtype)}: cast it, or set jax_enable_x64"
            )
    shapes = [array.shape for array in arrays]
    graph, words = program.bound(shapes).text.encode(), " ".join(scalars)

    def call_on(target: str, *operands: Any) -> _Arrays:
        artifact = _compiler.compile_artifact(graph, target, server=program.server)
        scratch = ("uint8", [_kiln.xla_scratch_bytes(artifact, shapes, words)])
        results = [
            jax.ShapeDtypeStruct(shape, np.dtype(dtype)) for dtype, shape in [*types, scratch]
        ]
        digest = hashlib.sha256(artifact).hexdigest()
        call = jax.ffi.ffi_call("kiln", results, vmap_method="sequential")
        return tuple(call(*operands, artifact=artifact, digest=digest, scalars=words)[:-1])

    # Which platform the executable is for is not known until it is lowered.
    branches = {"cpu": functools.partial(call_on, "host")}
    if jax.default_backend() == "gpu":
        branches["cuda"] = functools.partial(call_on, "cuda")
    return _varying(jax.lax.platform_dependent(*arrays, **branches), arrays)


def _batchable(program: Program, scalars: _Scalars, *arrays: Any) -> _Arrays:
    call = functools.partial(_call, program, scalars)

    def rule(_: int, is_batched: Sequence[bool], *operands: Any) -> tuple[_Arrays, Any]:
        if batched := program.batched(is_batched):
            results = _batchable(batched, scalars, *operands)
        else:
            results = jax.vmap(call, [0 if flag else None for flag in is_batched])(*operands)
        return results, (True,) * len(results)

    function = jax.custom_batching.custom_vmap(call)
    function.def_vmap(rule)
    results: _Arrays = function(*arrays)
    return results


def _saving(program: Program, wrt: tuple[int, ...]) -> Program:
    """The forward pass, unless JAX could not hold what it saves."""
    forward = program.passes(wrt, True).forward if wrt and program.differentiable else program
    fits = all(_frameworks.jax_dtype(output.dtype) == output.dtype for output in forward.outputs)
    return forward if fits else program


def _room(program: Program) -> int:
    """How many outputs a forward pass may have: as many as for all the gradients."""
    floats = tuple(i for i, x in enumerate(program.inputs) if x.dtype.startswith(("f", "bf")))
    try:
        return len(_saving(program, floats).outputs)
    except InvalidError:  # Some input has no gradient.
        return len(program.outputs)


def _forward_pass(program: Program, wrt: tuple[int, ...]) -> Program:
    forward = _saving(program, wrt)
    return forward if len(forward.outputs) <= _room(program) else program


def _forward(program: Program, scalars: _Scalars, *primals: Any) -> tuple[_Arrays, Any]:
    # JAX keeps one tree of residuals for all choices of what is perturbed. So the saved values are
    # padded to one count, and the choice is told by the shapes of empty arrays.
    arrays = tuple(primal.value for primal in primals)
    flags = [x.perturbed and jax.dtypes.issubdtype(x.value.dtype, np.inexact) for x in primals]
    wrt = tuple(i for i, flag in enumerate(flags) if flag)
    results = _differentiable(_forward_pass(program, wrt), scalars, *arrays)
    marks = [np.empty((0, int(flag)), bool) for flag in flags]
    padding = [np.empty(0, bool) for _ in range(_room(program) - len(results))]
    count = len(program.outputs)
    return results[:count], (arrays, marks, (*results[count:], *padding))


def _backward(program: Program, scalars: _Scalars, residuals: Any, cotangents: _Arrays) -> _Arrays:
    arrays, marks, padded = residuals
    wrt = tuple(i for i, mark in enumerate(marks) if mark.shape[-1])
    saved = padded[: len(_forward_pass(program, wrt).outputs) - len(program.outputs)]
    used = [None if isinstance(x, jax.custom_derivatives.SymbolicZero) else x for x in cotangents]
    gradients: dict[int, Any] = {}
    if wrt and (backward := program.backward(wrt, arrays, used, saved)):
        gradients = dict(zip(wrt, _differentiable(backward[0], scalars, *backward[1]), strict=True))
    return tuple(gradients.get(i) for i in range(len(arrays)))


_differentiable = jax.custom_vjp(_batchable, nondiff_argnums=(0, 1))
_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _jitted(program: Program, scalars: _Scalars, *arrays: Any) -> Any:
    # Outside the rule, so that JAX sums a replicated input's gradient over the mesh.
    return _differentiable(program, scalars, *_varying(arrays, arrays))
