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
    made = (_private.example_value(x) for x in module.graph.nodes if x.op.startswith("call"))
    if not any(map(_needs_gradient, made)):
        return
    for node, x in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False):
        if not (_needs_gradient(x) and _private.can_guard(node)):
            continue
        if isinstance(x, torch.nn.Parameter) and x.is_leaf:
            _private.guard_attribute(node, "grad_dtype")
        elif not _private.is_fake(x):
            # Only a leaf has the attribute, and another call's argument may not be one.
            dtype = grad_dtype(x)
            _private.guard_argument(node, functools.partial(_has, dtype), f"has grad_dtype {dtype}")


def _needs_gradient(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad


def _has(dtype: torch.dtype | None, tensor: torch.Tensor) -> bool:
    return grad_dtype(tensor) is dtype
