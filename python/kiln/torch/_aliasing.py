"""Keeps a function that writes to its arguments right when they overlap in a new way.

A trace assumes the overlaps of the call that it saw, and Dynamo has no guard on them.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import torch

from kiln.torch import _private
from kiln.torch._assumptions import Assumption
from kiln.torch._sizes import geometry


def dense_storage(value: Any) -> int | None:
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return _private.storage_id(value) if is_dense else None


def storage_groups(arguments: Sequence[Any]) -> list[list[int]]:
    """The positions of tensors that share their storage with another."""
    groups = defaultdict(list)
    for position in _tensor_positions(arguments):
        groups[_private.storage_id(arguments[position])].append(position)
    return [group for group in groups.values() if len(group) > 1]


def place_in_storage(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A trace takes overlapping arguments as views of their base, or else of all their storage."""
    base = _private.base_of(tensor)
    whole = tensor.untyped_storage().nbytes() if base is None else geometry(base)
    return tensor.storage_offset(), whole


def same_overlaps(examples: Sequence[Any], written: Collection[int]) -> Assumption | None:
    positions = _tensor_positions(examples)
    if not written or len(positions) < 2:
        return None
    traced, storage_id = _overlaps(examples, written), _private.storage_id

    def holds(*arguments: Any) -> bool:
        are_apart = len({storage_id(arguments[i]) for i in positions}) == len(positions)
        return traced == ([] if are_apart else _overlaps(arguments, written))

    return Assumption(
        holds,
        "a compiled function writes to an argument that overlaps another, and not as when it "
        "was compiled",
    )


def _overlaps(arguments: Sequence[Any], written: Collection[int]) -> list[list[tuple[int, Any]]]:
    """The position and place of each tensor that overlaps another, where one is written."""
    found = []
    for group in storage_groups(arguments):
        if any(position in written for position in group):
            shared = sorted(_private.overlapping([arguments[i] for i in group]))
            found.append([(group[i], place_in_storage(arguments[group[i]])) for i in shared])
    return [group for group in found if group]


def _tensor_positions(arguments: Sequence[Any]) -> list[int]:
    return [
        position
        for position, x in enumerate(arguments)
        if isinstance(x, torch.Tensor) and x.layout == torch.strided and not x.is_nested
    ]
