"""The names of cases, and a run's settings. This imports no PyTorch, so that `run.py` starts fast.

A name alone decides a case: SEED/NUMBER in the everyday families, SEED/+NUMBER in the added ones.
"""

from dataclasses import dataclass
from typing import Any

type Record = dict[str, Any]

# A case's number picks its family by place, so a change to either list redraws every seed.
EVERYDAY = (
    *("norm", "norm_backward", "softmax", "fold", "prefix_scan", "permute", "broadcast"),
    *("halves", "shift", "bags", "scatter_rows", "images"),
)
ADDED = ("affine_recurrence", "recurrence", "short_product", "long_rows", "events")

KILN, KILN_FIXED, KILN_UNHINTED = "kiln", "kiln, fixed extents", "kiln, no hints"


@dataclass(frozen=True)
class Settings:
    """What must be equal for two runs' times to compare."""

    device: str
    elements: int | None
    symbolic: bool


def names_of(seed: int, everyday: int, added: int) -> list[str]:
    return [f"{seed}/{n}" for n in range(everyday)] + [f"{seed}/+{n}" for n in range(added)]


def family_of(name: str) -> str:
    number = name.partition("/")[2]
    families = ADDED if number.startswith("+") else EVERYDAY
    return families[int(number) % len(families)]


def of_peers[T](by_form: dict[str, T]) -> dict[str, T]:
    return {form: x for form, x in by_form.items() if not form.startswith(KILN)}
