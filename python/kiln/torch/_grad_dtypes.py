"""A trace rounds each gradient to its tensor's `grad_dtype`, on which Dynamo has no guard."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from kiln.torch import _private


def grad_dtype(tensor: torch.Tensor) -> torch.dtype | None:
    return tensor.grad_dtype if tensor.is_leaf else tensor.dtype


def guard_grad_dtypes(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    for node, x in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False):
        if isinstance(x, torch.Tensor) and x.requires_grad:
            dtype = grad_dtype(x)
            _private.guard_argument(node, functools.partial(_has, dtype), f"has grad_dtype {dtype}")


def _has(dtype: torch.dtype | None, tensor: torch.Tensor) -> bool:
    return grad_dtype(tensor) is dtype
