"""What the generated code calls, besides kernels and ATen."""

import functools
import math
import operator
from collections.abc import Sequence

import torch

from kiln import _kiln
from kiln.torch import _private


def _restride(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """For a tensor that is not laid out as traced, such as one that a hook has saved elsewhere."""
    axes = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if all(size == 1 or given == wanted for size, given, wanted in axes):
        return tensor
    copy = tensor.new_empty_strided(tensor.shape, strides)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    copy[distinct] = tensor[distinct]
    return copy


def _with_version(tensor: torch.Tensor, owner: torch.Tensor) -> torch.Tensor:
    """The tensor, with the other's count of writes. A true view could not be written in place."""
    alias = owner.detach()
    alias.data = tensor
    return alias


def draw_mask(
    like: torch.Tensor, p: float, generator: torch.Generator = torch.default_generator
) -> torch.Tensor:
    """`aten.bernoulli.p` for bools on the host: the same bits, several times as fast."""
    with _private.profiled("kiln::draw_mask"):
        mask = like.new_empty(like.shape)
        _kiln.draw_bernoulli(generator, p, mask)
    return mask


@functools.cache
def draws_as_aten() -> bool:
    """PyTorch can be built to draw through MKL instead."""
    ours, theirs = torch.Generator().manual_seed(0), torch.Generator().manual_seed(0)
    with _private.real_tensors():
        blank = torch.empty(1000, dtype=torch.bool, device="cpu")
        is_same = draw_mask(blank, 0.5, ours).equal(blank.bernoulli_(0.5, generator=theirs))
        return bool(is_same and ours.get_state().equal(theirs.get_state()))


GLOBALS = {
    **_private.GUARD_FUNCTIONS,
    "math": math,
    "operator": operator,
    "torch": torch,
    "_draw_mask": draw_mask,
    "_in_bounds": _kiln.in_bounds,
    "_reinterpret": _private.reinterpret,
    "_restride": _restride,
    "_with_version": _with_version,
}
