"""Where the outputs of a resize lie along one axis of its input. The rounding is ATen's."""

import enum
import math
from dataclasses import dataclass
from fractions import Fraction

import torch

from kiln.builder import Value
from kiln.torch._images import total
from kiln.torch._sizes import Size, example, same, surely
from kiln.torch._table import DTYPES, Call

# On an axis of n outputs, rounding in f32 moves a position by under n / this many outputs.
_PRECISION = 2**21
_LONGEST_PERIOD = 16
_CUBIC_A = -0.75


class Mode(enum.Enum):
    NEAREST = enum.auto()
    NEAREST_EXACT = enum.auto()
    LINEAR = enum.auto()
    CUBIC = enum.auto()

    @property
    def taps(self) -> range:
        """The inputs that an output reads, counted from the floor of its coordinate."""
        return {Mode.LINEAR: range(2), Mode.CUBIC: range(-1, 3)}.get(self, range(1))

    @property
    def blends(self) -> bool:
        return len(self.taps) > 1

    def weights(self, t: Value) -> list[Value]:
        """Those of a blend's taps, at t past the floor."""

        def near(x: Value) -> Value:
            return ((_CUBIC_A + 2) * x - (_CUBIC_A + 3)) * x * x + 1

        def far(x: Value) -> Value:
            return ((_CUBIC_A * x - 5 * _CUBIC_A) * x + 8 * _CUBIC_A) * x - 4 * _CUBIC_A

        if self == Mode.LINEAR:
            return [1 - t, t]
        return [far(t + 1), near(t), near(1 - t), far(1 - t + 1)]


@dataclass(frozen=True)
class Pattern:
    """Positions that repeat: the offsets, then the offsets plus `step`, and so on."""

    offsets: list[int]
    step: int


@dataclass(frozen=True)
class Sampling:
    """`count` outputs sample `extent` inputs. Positions are floats of `dtype`."""

    c: Call
    mode: Mode
    extent: Size
    count: Size
    aligns_corners: bool
    factor: float | None  # The caller's, which overrides the ratio of the sizes.

    @property
    def dtype(self) -> torch.dtype:
        is_double = self.mode.blends and self.c.dtype == torch.float64
        return torch.float64 if is_double else torch.float32

    def positions(self, count: Size) -> Value:
        return self.c.g.iota(count, DTYPES[self.dtype])

    @property
    def _offsets(self) -> tuple[float, float]:
        """Output i is at (i + the first) * step - the second."""
        if self.aligns_corners or self.mode == Mode.NEAREST:
            return 0, 0
        return 0.5, 0.5 if self.mode.blends else 0

    @property
    def _spans(self) -> tuple[Size, Size]:
        """A number of inputs, and of the outputs that cover them."""
        if not self.aligns_corners:
            return self.extent, self.count
        return self.extent - 1, torch.sym_max(self.count - 1, 1)

    @property
    def _ratio(self) -> Fraction | None:
        """The outputs for each input, if that is a simple fraction."""
        inputs, outputs = self._spans
        if self.factor is not None:
            ratio = Fraction(self.factor).limit_denominator(_LONGEST_PERIOD)
            holds = float(ratio) == self.factor
        else:
            ratio = Fraction(example(outputs), max(example(inputs), 1))
            holds = same(outputs * ratio.denominator, inputs * ratio.numerator)
        return ratio if holds and max(ratio.as_integer_ratio()) <= _LONGEST_PERIOD else None

    @property
    def is_exact(self) -> bool:
        """Whether the step is a power of two."""
        return self._ratio is not None and math.log2(self._ratio).is_integer()

    @property
    def keeps_patterns(self) -> bool:
        """Whether the axis is surely too short for rounding to break its patterns."""
        return self._ratio is not None and surely(self.count * self._ratio.denominator < _PRECISION)

    def _step(self) -> Value:
        if factor := self._ratio if self.is_exact else self.factor:
            return self.c.cast(1 / float(factor), self.dtype)
        inputs, outputs = (self.c.cast(size, self.dtype) for size in self._spans)
        return inputs / outputs

    def coordinates(self, outputs: Value) -> Value:
        before, after = self._offsets
        scaled = (outputs + before if before else outputs) * self._step()
        if not after:
            return scaled
        return (scaled - after).relu() if self.mode == Mode.LINEAR else scaled - after

    def floors(self) -> Pattern | None:
        """The floor of each output's coordinate."""
        if (ratio := self._ratio) is None:
            return None
        before, after = map(Fraction, self._offsets)
        coordinates = [(i + before) / ratio - after for i in range(ratio.numerator)]
        # Rounding decides the floor of a whole coordinate. A blend is the same on either side.
        if not (self.is_exact or self.mode.blends) and any(x.is_integer() for x in coordinates):
            return None
        return Pattern([math.floor(x) for x in coordinates], ratio.denominator)

    def windows(self) -> tuple[Value, Size]:
        """For each input the first output that may read it, and how many from there on may."""
        (before, after), taps = self._offsets, self.mode.taps
        first = (self.positions(self.extent) + (after - taps[-1])) * self._step().recip() - before
        if self.keeps_patterns and (periodic := self.periodic_windows()):
            # Rounding can move across a window's edge only an output whose weight is zero.
            return first.relu().ceil(), periodic[1]
        first -= self.c.cast(self.count, self.dtype) / _PRECISION
        (inputs, outputs), unit = self._spans, len(taps) * _PRECISION
        if factor := self.factor or self._ratio:
            span = int(unit * factor)
        else:
            span = unit * outputs // torch.sym_max(inputs, 1)
        length = (span + 2 * self.count) // _PRECISION + 1
        return first.relu().ceil(), self.count if surely(self.count < length) else length

    def periodic_windows(self) -> tuple[Pattern, int] | None:
        """As `windows`, where the floors have a pattern. A window may start before the outputs."""
        if (ratio := self._ratio) is None or self.floors() is None:
            return None
        (before, after), taps = map(Fraction, self._offsets), self.mode.taps
        lowest = ((i + after - taps[-1]) * ratio - before for i in range(ratio.denominator))
        pattern = Pattern([math.ceil(x) for x in lowest], ratio.numerator)
        return pattern, math.ceil(len(taps) * ratio)

    def shares(self, inputs: Value, outputs: Value) -> Value:
        """The weight of each input in each output. Taps past an edge count for the edge."""
        g, last = self.c.g, self.c.cast(self.extent - 1, self.dtype)
        coordinates = self.coordinates(outputs)
        floors = coordinates.floor()
        if self.mode == Mode.LINEAR:
            return (1 - abs(coordinates.minimum(last) - inputs)).relu()
        if not self.mode.blends:
            return floors.minimum(last).equal(inputs).cast(DTYPES[self.dtype])
        taps = zip(self.mode.taps, self.mode.weights(coordinates - floors), strict=True)
        return total(g.where((floors + i).relu().minimum(last) == inputs, w, 0) for i, w in taps)
