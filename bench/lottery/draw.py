"""What a family is written with: random choices, and the case that it makes of them."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import kiln

type Function = Callable[..., Any]
type Compiler = Callable[[Function], Function]
type Form = Callable[[Compiler], Function]

DTYPES = {torch.bfloat16: "bf16", torch.float32: "f32", torch.float64: "f64"}
_LEAST_ELEMENTS = {"cuda": 2**25, "cpu": 2**22}


class Draw:
    """The random choices of one case. Their order is part of what a case's name means."""

    def __init__(self, name: str, device: str, least_elements: int | None = None) -> None:
        self.rng, self.device = random.Random(name), device
        is_narrow = device == "cuda" and self.rng.random() < 0.7
        self.dtype = torch.bfloat16 if is_narrow else torch.float32
        scale = (least_elements or _LEAST_ELEMENTS[device]) / 2**25
        self.elements = int(2 ** self.rng.uniform(25, 26.3) * scale)
        torch.manual_seed(self.rng.getrandbits(32))

    def extent(self, most: float, least: int = 2) -> int:
        """Log-uniform; half are round numbers."""
        n = int(math.exp(self.rng.uniform(math.log(least), math.log(max(most, least) + 1))))
        return n if self.rng.random() < 0.5 or n < 8 else n - n % (64 if n >= 64 else 8)

    def shape(self, rank: int | None = None, elements: int | None = None) -> list[int]:
        left, extents = elements or self.elements, []
        for _ in range((rank or self.rng.choice((2, 2, 3, 4))) - 1):
            extents.append(self.extent(min(left**0.7, 200_000)))
            left //= extents[-1]
        if self.rng.random() < 0.7:  # Usually the batch leads.
            return [max(left, 1), *extents]
        extents.insert(self.rng.randrange(len(extents) + 1), max(left, 1))
        return extents

    def axis(self, rank: int) -> int:
        """Usually the innermost."""
        return rank - 1 if self.rng.random() < 0.5 else self.rng.randrange(rank)

    def along(self) -> tuple[list[int], int]:
        shape = self.shape()
        return shape, self.axis(len(shape))

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device).uniform_(low, high)

    def ids(self, below: int, *shape: int) -> Tensor:
        return torch.randint(below, shape, device=self.device)


@dataclass(frozen=True)
class Case:
    """A computation and its inputs. Its functions outlive the inputs, so they must hold none."""

    detail: str
    function: Function
    """Gives the expected results, and is the first of eager mode's forms."""
    inputs: list[Tensor]
    forms: Mapping[str, Form] | None = None
    """The peers' other forms, each made with Inductor or without. None compiles `function`."""
    graph: kiln.GraphBuilder | kiln.EventBuilder | None = None
    """With a symbol for every extent. Without one, kiln's backend compiles `function`."""
    scalars: Sequence[float] = field(default_factory=list)


def whole(function: Function) -> Form:
    return lambda compiler: compiler(function)


def eager(function: Function) -> Form:
    return lambda _: function


FAMILIES: dict[str, Callable[[Draw], Case]] = {}


def family(function: Callable[[Draw], Case]) -> Callable[[Draw], Case]:
    FAMILIES[function.__name__] = function
    return function
