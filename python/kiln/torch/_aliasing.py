"""Keeps a function that writes to its arguments right when they overlap in a new way.

A trace assumes the overlaps of the call that it saw, and Dynamo has no guard on them.
"""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import fx

from kiln.torch import _private


def storage_groups(arguments: Sequence[Any]) -> list[list[int]]:
    """The positions of tensors that share their storage with another."""
    groups = defaultdict(list)
    for position in _tensor_positions(arguments):
        groups[_private.storage_id(arguments[position])].append(position)
    return [group for group in groups.values() if len(group) > 1]


def guard_overlaps(
    compiled: Callable[..., Any],
    module: fx.GraphModule,
    examples: Sequence[Any],
    written: Collection[int],
) -> Callable[..., Any]:
    positions = _tensor_positions(examples)
    if not written or len(positions) < 2:
        return compiled
    traced, storage_id = _overlaps(examples, written), _private.storage_id

    @functools.cache
    def warn() -> None:
        warnings.warn(
            "a compiled function writes to an argument that overlaps another, and not as when it "
            "was compiled, so kiln runs such calls in eager mode",
            stacklevel=1,
        )

    def run(*arguments: Any) -> Any:
        are_apart = len({storage_id(arguments[i]) for i in positions}) == len(positions)
        if traced == ([] if are_apart else _overlaps(arguments, written)):
            return compiled(*arguments)
        warn()
        return module(*arguments)

    # For aot_compile. With all of the attributes, Dynamo would look through this wrapper.
    run.serialize = getattr(compiled, "serialize", None)  # type: ignore[attr-defined]
    return run


def _overlaps(arguments: Sequence[Any], written: Collection[int]) -> list[list[tuple[int, int]]]:
    """The position and offset of each tensor that overlaps another, where one is written."""
    found = []
    for group in storage_groups(arguments):
        if any(position in written for position in group):
            shared = sorted(_private.overlapping([arguments[i] for i in group]))
            found.append([(group[i], arguments[group[i]].storage_offset()) for i in shared])
    return [group for group in found if group]


def _tensor_positions(arguments: Sequence[Any]) -> list[int]:
    return [
        position
        for position, x in enumerate(arguments)
        if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested
    ]
