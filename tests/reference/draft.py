"""A random graph under construction. It is evaluated as it grows, to keep it worth judging."""

import itertools
import math
import random
from collections import Counter
from dataclasses import dataclass

import numpy as np

from .bounds import Bounds, Undetermined, apply_bounded
from .interpreter import Interpreter
from .ops import Launch
from .tensors import COMPLEXES, FLOATS, INTEGERS, PART, Tensor, cast, make_complex

MOST_ELEMENTS = 1_000_000
# Bounds wider than this share of the values would hide faults.
LOOSEST = {"f64": 1e-9, "f32": 2e-3, "f16": 0.02, "bf16": 0.05, "f8e4m3fn": 0.3, "f8e5m2": 0.5}


class Unfit(Exception):
    """The step does not suit its operands."""


def need(condition) -> None:
    if not condition:
        raise Unfit


@dataclass(frozen=True)
class Polynomial:
    """An extent with symbols. A constant extent is an int."""

    terms: frozenset[tuple[tuple[str, ...], int]]

    @staticmethod
    def _terms(extent):
        return extent.terms if isinstance(extent, Polynomial) else [((), extent)]

    @staticmethod
    def _collect(terms):
        sums = Counter()
        for symbols, coefficient in terms:
            sums[tuple(sorted(symbols))] += coefficient
        kept = frozenset(term for term in sums.items() if term[1])
        return Polynomial(kept) if any(symbols for symbols, _ in kept) else sums[()]

    def __add__(self, other):
        return self._collect([*self.terms, *self._terms(other)])

    def __mul__(self, other):
        return self._collect((s + t, a * b) for s, a in self.terms for t, b in self._terms(other))

    def __sub__(self, other):
        return self + other * -1

    __radd__, __rmul__ = __add__, __mul__


def to_json(value):
    if isinstance(value, list | tuple):
        return [to_json(entry) for entry in value]
    if not isinstance(value, Polynomial):
        return value
    terms = [[c] * (c != 1 or not s) + list(s) for s, c in sorted(value.terms)]
    terms = [factors[0] if len(factors) == 1 else {"mul": factors} for factors in terms]
    return terms[0] if len(terms) == 1 else {"add": terms}


@dataclass(frozen=True)
class Value:
    name: str
    dtype: str
    shape: tuple

    @property
    def rank(self) -> int:
        return len(self.shape)


class Draft:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.launch = Launch({}, [])
        self.interpreter = Interpreter(self.launch, apply_bounded)
        self.inputs: list[Value] = []
        self.nodes: list[dict] = []
        self.values: list[Value] = []  # Those outside scans' bodies.
        self.symbol_chance = self.random.choice([0, 0, 0.5, 1])
        self._style = self.random.choice(["quarters", "quarters", "normal", "normal", "specials"])
        self._serial = itertools.count()

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def pick(self, choices):
        choices = list(choices)
        need(choices)
        return self.random.choice(choices)

    def size(self, *extents) -> int:
        return math.prod(self.launch.shape(to_json(extents)))

    def extent(self, size: int):
        """`size`, perhaps as a new symbol, which the caller must put in an input's shape."""
        if not self.chance(self.symbol_chance):
            return size
        name = f"n{next(self._serial)}"
        self.launch.symbols[name] = size
        return Polynomial(frozenset({((name,), 1)}))

    def attempt(self, step, *operands) -> Value | None:
        """Takes the step whole or not at all."""
        lists = (self.inputs, self.nodes, self.values, self.launch.scalars)
        lengths = [len(entries) for entries in lists]
        try:
            return step(self, *operands)
        except (Unfit, Undetermined):
            for entries, length in zip(lists, lengths, strict=True):
                del entries[length:]
            return None

    def input(self, dtype: str, shape, sample=None) -> Value:
        """`sample` draws the elements, given their shape."""
        need(self.size(*shape) <= MOST_ELEMENTS)
        sizes = self.launch.shape(to_json(shape))
        # Sometimes equal along an axis, so that it can be passed with stride 0.
        drawn = tuple(min(n, 1) if self.chance(0.03) else n for n in sizes)
        data = sample(drawn) if sample else self._sample(dtype, drawn)
        value = Value(f"x{next(self._serial)}", dtype, tuple(shape))
        tensor = Tensor(dtype, np.broadcast_to(cast(data, dtype), sizes))
        self.interpreter.values[value.name] = Bounds.exactly(tensor)
        self.inputs.append(value)
        self.values.append(value)
        return value

    def add(self, op: str, *operands: Value, to=None, gives=None, **attributes) -> Value:
        """The result has shape `to` and dtype `gives`, which default to the first operand's."""
        shape = tuple(operands[0].shape if to is None else to)
        need(len(shape) <= 6 and self.size(*shape) <= MOST_ELEMENTS)
        dtype = gives or attributes.get("dtype") or operands[0].dtype
        value = Value(f"v{next(self._serial)}", dtype, shape)
        node = {"name": value.name, "op": op, "inputs": [x.name for x in operands]}
        node |= {key: to_json(entry) for key, entry in attributes.items()}
        self.interpreter.add(node)
        self.nodes.append(node)
        if bounds := self.interpreter.values.get(value.name):
            assert (bounds.dtype, bounds.shape) == (dtype, self.launch.shape(to_json(shape))), node
            need(_is_telling(bounds))
            self.values.append(value)
        return value

    def number(self, dtype: str):
        if dtype in INTEGERS:
            return self.random.randint(0 if dtype[0] == "u" else -5, 7)
        return self.pick([0.5, 2, -1, 3, 0.25, -1.5, 0.1, 1e-3, 0, 1])

    def _sample(self, dtype: str, sizes) -> np.ndarray:
        if dtype in COMPLEXES:
            return make_complex(*(self._sample(PART[dtype], sizes) for _ in range(2)))
        if dtype in INTEGERS:
            if self._style == "specials":
                return self.numbers.integers(-(2**63), 2**63, sizes)
            return self.numbers.integers(0 if dtype[0] == "u" else -20, 21, sizes)
        if self._style == "normal":
            return self.numbers.standard_normal(sizes)
        data = np.asarray(self.numbers.integers(-12, 13, sizes) / 4)  # Their sums are exact.
        if self._style == "specials":
            for special in (math.nan, math.inf, -math.inf, -0.0):
                data[self.numbers.random(sizes) < 0.4 / (data.size + 8)] = special
        return data


def _is_telling(bounds: Bounds) -> bool:
    """Whether a wrong result would most likely fall outside the bounds."""
    for x in bounds.parts():
        if x.dtype not in FLOATS or x.low.size == 0:
            continue
        finite = np.isfinite(x.low)
        if np.isnan(x.low).mean() > 0.5 and x.low.size > 4:
            return False
        with np.errstate(all="ignore"):
            if np.mean(finite & (x.width > LOOSEST[x.dtype] * np.abs(x.low) + 1e-30)) > 0.2:
                return False
    return True
