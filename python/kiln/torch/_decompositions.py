"""The ops that AOTAutograd breaks into ones that kiln has.

An op is listed only if its pieces fuse and keep its meaning. So convolutions, attention
and every op that draws random numbers stay whole.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from kiln.torch import _private, _resizing
from kiln.torch._sizes import inverse, memory_order, same

aten = torch.ops.aten

_PYTORCHS_OWN = """
    _softmax _softmax_backward_data _safe_softmax _log_softmax _log_softmax_backward_data logsumexp
    elu elu_backward celu glu glu_backward hardshrink hardsigmoid hardsigmoid_backward
    hardswish hardswish_backward hardtanh hardtanh_backward leaky_relu leaky_relu_backward
    log_sigmoid_forward log_sigmoid_backward mish mish_backward _prelu_kernel _prelu_kernel_backward
    sigmoid_backward silu_backward softplus softplus_backward softshrink tanh_backward threshold
    threshold_backward native_dropout_backward
    binary_cross_entropy_with_logits huber_loss huber_loss_backward mse_loss mse_loss_backward
    nll_loss_forward nll_loss2d_forward smooth_l1_loss smooth_l1_loss_backward
    native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training native_batch_norm_backward cudnn_batch_norm
    cudnn_batch_norm_backward native_group_norm native_group_norm_backward _fused_rms_norm
    _fused_rms_norm_backward _weight_norm_interface
    all count_nonzero nansum
    deg2rad rad2deg frac heaviside isinf isneginf isposinf logaddexp masked_fill nan_to_num xlogy
    detach _unsafe_view _reshape_alias select_backward slice_backward stack unbind
    pixel_shuffle pixel_unshuffle
"""


def _split(x: torch.Tensor, sizes: Sequence[int], dim: int = 0) -> list[torch.Tensor]:
    """Slices are views that PyTorch's partitioner and kiln both see through."""
    starts = [sum(sizes[:piece]) for piece in range(len(sizes) + 1)]
    return [aten.slice(x, dim, *starts[piece : piece + 2]) for piece in range(len(sizes))]


def _cat(pieces: Sequence[torch.Tensor], dim: int = 0) -> Any:
    """Drops empty pieces, such as a fresh key-value cache, which may have any rank."""
    kept = [piece for piece in pieces if not any(same(size, 0) for size in piece.shape)]
    if len(kept) in (0, len(pieces)):
        return NotImplemented
    dtype = functools.reduce(torch.promote_types, (piece.dtype for piece in pieces))
    return torch.cat([piece.to(dtype) for piece in kept], dim)


def _roll(x: torch.Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    """On the host eager mode joins two slices, which keeps channels last. A trace does not."""
    if not (x.is_cpu and dims) or _private.suggest_memory_format(x) == torch.contiguous_format:
        return NotImplemented
    for shift, dim in zip(shifts, dims, strict=True):
        start = -shift % torch.sym_max(x.shape[dim], 1)
        x = torch.cat([aten.slice(x, dim, start), aten.slice(x, dim, 0, start)], dim)
    return x


def _index_add(x: torch.Tensor, dim: int, _: torch.Tensor, source: torch.Tensor, **__: Any) -> Any:
    """Eager mode requires these sizes to be equal, but a trace would leave them as two symbols."""
    for axis in range(x.dim() if x.dim() == source.dim() else 0):
        if axis != dim % x.dim():
            _private.require_equal(
                x.shape[axis], source.shape[axis], f"index_add's tensors along axis {axis}"
            )
    return NotImplemented


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """Draws the mask that eager mode would, and leaves the rest to fuse.

    On a GPU the mask depends on how ATen's kernel spreads its threads, so that kernel stays whole.
    """
    if p == 1 and train is not False:  # Eager mode draws nothing.
        return x * 0, torch.zeros_like(x, dtype=torch.bool)
    is_drawn = x.device.type == "cpu" and train is not False and 0 < p < 1
    if not is_drawn or (order := memory_order(torch.empty_like(x))) is None:
        return NotImplemented
    # The draw follows x's order in memory. It does not read x, so it does not split x's region.
    blank = torch.empty([x.shape[axis] for axis in order], dtype=torch.bool, device=x.device)
    mask = aten.bernoulli.p(blank, 1 - p).permute(inverse(order))
    return x * mask * (1 / (1 - p)), mask


def _nll_loss_backward(
    grad: torch.Tensor,
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignore_index: int,
    total_weight: torch.Tensor,
) -> torch.Tensor:
    """Compares where PyTorch's own scatters, so that the one-hot matrix is never stored."""
    mean, axis = 1, min(x.dim() - 1, 1)
    is_counted = target != ignore_index
    grad = grad / total_weight if reduction == mean else grad
    if weight is not None:
        grad = grad * weight[torch.where(is_counted, target, 0).unsqueeze(0)].squeeze(0)
    grad = torch.where(is_counted, -grad, 0)
    if x.dim() == 1:
        target, grad = target.reshape(()), grad.reshape(())
    classes = torch.arange(x.shape[axis], device=x.device).view(-1, *[1] * (x.dim() - axis - 1))
    return torch.where(classes == target.unsqueeze(axis), grad.unsqueeze(axis), 0)


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    ops = [getattr(aten, name) for name in _PYTORCHS_OWN.split()]
    return {
        **_private.get_decompositions([*ops, aten.split.Tensor, aten.unsafe_split.Tensor]),
        aten.split_with_sizes.default: _split,
        aten.cat.default: _cat,
        aten.roll.default: _roll,
        aten.index_add.default: _index_add,
        aten.native_dropout.default: _dropout,
        aten.nll_loss_backward.default: _nll_loss_backward,
        aten.nll_loss2d_backward.default: _nll_loss_backward,
    }


def _sized(op: Any, x: torch.Tensor, sizes: Sequence[int] | None, *settings: Any) -> Any:
    """`interpolate` calls an overload that takes either sizes or factors. `op` takes both."""
    *alignment, factors = settings
    sizes = sizes or [_resizing.scaled(*each) for each in zip(x.shape[2:], factors, strict=True)]
    return op(x, sizes, *alignment, *(factors or ()))


def _image_like(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    layout = _private.suggest_memory_format(x)
    return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)


def _fake_resized(x: torch.Tensor, output_size: Sequence[int], *_: Any) -> torch.Tensor:
    return _image_like(x, [*x.shape[:2], *output_size])


def _fake_gradient(grad: torch.Tensor, _: Any, input_size: Sequence[int], *__: Any) -> torch.Tensor:
    return _image_like(grad, input_size)


def resizing_kept_whole() -> contextlib.AbstractContextManager[Any]:
    """PyTorch would break a resize into indexing before autograd, whose gradient then scatters."""
    composites: dict[Any, Callable[..., Any]] = {}
    fakes: dict[Any, Callable[..., Any]] = {}
    for name in _resizing.OPS:
        op, backward = getattr(aten, name), getattr(aten, f"{name}_backward")
        composites[op.vec] = functools.partial(_sized, op.default)
        fakes |= {op.default: _fake_resized, backward.default: _fake_gradient}
    return _private.traced_as(composites, fakes)
