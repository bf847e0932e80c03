"""Kernels under PyTorch's autograd, function transforms and tracing. It uses only public APIs."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kiln import _program
from kiln._program import Program
from kiln.errors import InvalidError

type _Scalars = tuple[Any, ...]

_PLAIN = {Tensor, torch.nn.Parameter}


def are_traced(arrays: Sequence[Any]) -> bool:
    tensors = [x for x in arrays if isinstance(x, Tensor)]
    return _is_recording() or torch.compiler.is_compiling() or any(map(_is_wrapped, tensors))


def are_plain(arrays: Sequence[Any]) -> bool:
    return all(type(x) in _PLAIN and not _is_wrapped(x) for x in arrays if isinstance(x, Tensor))


def launch(
    program: Program, arrays: Sequence[Any], scalars: Sequence[Any] | None = None
) -> tuple[Tensor, ...]:
    numbers = () if scalars is None else tuple(map(_number, scalars))
    program.check_counts(arrays, numbers)
    tensors = [x if isinstance(x, Tensor) else torch.as_tensor(x) for x in arrays]
    wrt = _needing_gradients(program, tensors)
    try:
        results: tuple[Tensor, ...] = _Launch.apply(program, numbers, wrt, *tensors)
    except RuntimeError as error:
        # Nothing public tells whether a transform is active, and the other form is much slower.
        if "setup_context" not in str(error):
            raise
        results = _TransformedLaunch.apply(program, numbers, *tensors)
    return results


def _is_wrapped(tensor: Tensor) -> bool:
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


def _is_recording() -> bool:
    proxies = sys.modules.get("torch.fx.experimental.proxy_tensor")
    return proxies is not None and proxies.get_proxy_mode() is not None


def _number(scalar: Any) -> Any:
    """It is kept for the backward pass, so it must not be an array that may change."""
    if isinstance(scalar, Tensor) and scalar.requires_grad and torch.is_grad_enabled():
        raise InvalidError("a scalar needs a gradient, which the call would drop: make it an input")
    if isinstance(scalar, str):
        return int(scalar) if scalar.lstrip("-").isdigit() else float(scalar)
    return scalar.item() if hasattr(scalar, "item") else scalar


def _needing_gradients(program: Program, tensors: Sequence[Tensor]) -> tuple[int, ...]:
    if not program.differentiable or not torch.is_grad_enabled():
        return ()
    return tuple([i for i, x in enumerate(tensors) if x.requires_grad])


def _run(program: Program, tensors: Sequence[Tensor], scalars: _Scalars) -> tuple[Tensor, ...]:
    """Below autograd. Whatever else may be watching sees one op."""
    if _PLAIN.issuperset(map(type, tensors)):
        try:
            return _run_kernel(program, tensors, scalars)
        except InvalidError:  # Asking first would cost more than the launch.
            if not _is_recording():
                raise
    # PyTorch compiles again for each value of an op's float, but not of a tensor's factor.
    varies = any(isinstance(x, torch.SymFloat) for x in scalars)
    are_floats = all(isinstance(x, float | torch.SymFloat) for x in scalars)
    if varies and are_floats and '"scalar"' not in program.text:  # None is an extent.
        one = torch.ones((), dtype=torch.float64, device="cpu")
        tensors, scalars = [*tensors, *(one * x for x in scalars)], ()
    return tuple(torch.ops.kiln.launch(program.text, program.bools, tensors, scalars))


def _run_kernel(program: Program, tensors: Sequence[Tensor], scalars: Any) -> tuple[Tensor, ...]:
    kernel = program.kernel(tensors[0].get_device() if tensors else -1, tensors)
    return kernel._launch_directly(tuple(tensors), scalars)


def _gradients(
    ctx: Any, wrt: tuple[int, ...], cotangents: Sequence[Tensor | None]
) -> list[Tensor | None]:
    program: Program = ctx.program
    tensors, count = ctx.saved_tensors, len(program.inputs)
    # Saved values are constants to autograd, so a gradient of the gradient must do without them.
    is_differentiated = torch.is_grad_enabled()
    saved = () if is_differentiated else tensors[count:]
    gradients: list[Tensor | None] = [None] * count
    if backward := program.backward(wrt, tensors[:count], cotangents, saved):
        run = launch if is_differentiated or any(map(_is_wrapped, backward[1][count:])) else _run
        try:
            results = run(*backward, ctx.scalars)
        except InvalidError as error:
            if "not a plain dense tensor" not in str(error):
                raise
            raise InvalidError(
                f"{error}; for vectorize=True or is_grads_batched=True, use torch.func.jacrev "
                "or torch.func.vmap instead"
            ) from None
        for i, gradient in zip(wrt, results, strict=True):
            gradients[i] = gradient
    return gradients


def _remember(ctx: Any, program: Program, scalars: _Scalars, tensors: Sequence[Tensor]) -> None:
    ctx.program, ctx.scalars = program, scalars
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)


def _positions(flags: Sequence[bool]) -> tuple[int, ...]:
    return tuple(i for i, flag in enumerate(flags) if flag)


class _Launch(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, program: Program, scalars: _Scalars, wrt: tuple[int, ...], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        results = _run(program.passes(wrt, True).forward if wrt else program, tensors, scalars)
        count = len(program.outputs)
        ctx.wrt = wrt
        _remember(ctx, program, scalars, tensors + results[count:] if wrt else ())
        return results[:count]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, None, *_gradients(ctx, ctx.wrt, cotangents)


class _TransformedLaunch(torch.autograd.Function):  # type: ignore[misc]
    """The form that torch.func takes."""

    @staticmethod
    def forward(program: Program, scalars: _Scalars, *tensors: Tensor) -> tuple[Tensor, ...]:
        return _run(program, tensors, scalars)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _remember(ctx, inputs[0], inputs[1], inputs[2:])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, _positions(ctx.needs_input_grad[2:]), cotangents)

    @staticmethod
    def vmap(
        info: Any, axes: tuple[Any, ...], program: Program, scalars: _Scalars, *tensors: Tensor
    ) -> tuple[tuple[Tensor, ...], int]:
        pairs = list(zip(tensors, axes[2:], strict=True))
        if batched := program.batched([axis is not None for _, axis in pairs]):
            moved = [x if axis is None else x.movedim(axis, 0) for x, axis in pairs]
            return launch(batched, moved, scalars), 0
        if info.batch_size == 0:
            entry = [x if axis is None else x.sum(axis, dtype=x.dtype) for x, axis in pairs]
            return tuple(y.expand(0, *y.shape) for y in launch(program, entry, scalars)), 0
        entries = (
            [x if axis is None else x.select(axis, i) for x, axis in pairs]
            for i in range(info.batch_size)
        )
        results = [launch(program, entry, scalars) for entry in entries]
        return tuple(map(torch.stack, zip(*results, strict=True))), 0


# The op holds the graph itself, so a trace that PyTorch caches or exports needs only this module.
_library = torch.library.Library("kiln", "FRAGMENT")
_library.define("launch(str graph, int[] bools, Tensor[] tensors, Scalar[] scalars) -> Tensor[]")


def _read_op(
    graph: str, bools: list[int], tensors: list[Tensor], scalars: list[Any]
) -> tuple[Program, list[Tensor], _Scalars]:
    """Tensors beyond the graph's inputs are its scalars."""
    program = _program.of(graph, tuple(bools), None)
    count = len(program.inputs)
    return program, tensors[:count], (*scalars, *tensors[count:])


def _launch_op(*arguments: Any) -> list[Tensor]:
    return list(_run_kernel(*_read_op(*arguments)))


def _fake_op(*arguments: Any) -> list[Tensor]:
    program, tensors, scalars = _read_op(*arguments)
    types = program.output_types(tensors, scalars)
    return [tensors[0].new_empty(shape, dtype=getattr(torch, dtype)) for dtype, shape in types]


def _remember_op(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    program, tensors, scalars = _read_op(*inputs)
    _remember(ctx, program, tuple(map(_number, scalars)), tensors)


def _op_backward(ctx: Any, cotangents: list[Tensor | None]) -> tuple[Any, ...]:
    _, bools, tensors, scalars = ctx.needs_input_grad
    gradients = _gradients(ctx, _positions(tensors), cotangents)
    gradients += [None] * (len(tensors) - len(gradients))
    # PyTorch takes an empty list for one of tensors, and wants its like back.
    return None, [] if bools == [] else None, gradients, [] if scalars == [] else None


_library.impl("launch", _launch_op, "CompositeExplicitAutograd")
torch.library.register_fake("kiln::launch", _fake_op, lib=_library)
torch.library.register_autograd(
    "kiln::launch", _op_backward, setup_context=_remember_op, lib=_library
)
