"""Prints graphs at drawn shapes, as JSON lines, for fitting the cost model.

python bench/schedules/cases.py --device cuda --seed 1 --count 400
"""

import argparse
import json
import math
import random
from collections.abc import Callable

from kiln.builder import Value

import kiln


class Draw:
    """The random choices of one case, and its graph."""

    def __init__(self, name: str, device: str, elements: int | None = None) -> None:
        self.rng = random.Random(name)
        self.dtype = "bf16" if self.rng.random() < (0.65 if device == "cuda" else 0.12) else "f32"
        largest = 26.3 if device == "cuda" else 23.3
        is_large = self.rng.random() < 0.7
        exponent = self.rng.uniform(
            largest - (1.5 if is_large else 12), largest - 1.5 * (not is_large)
        )
        self.elements = elements or int(2**exponent)
        self.graph = kiln.GraphBuilder()
        self.id_bound = 1
        self._names = (f"t{n}" for n in range(1000))

    def extent(self, most: float, least: int = 2) -> int:
        n = int(math.exp(self.rng.uniform(math.log(least), math.log(max(most, least) + 1))))
        if n < 8 or self.rng.random() < 0.45:
            return n
        return (
            1 << n.bit_length() - 1 if self.rng.random() < 0.3 else n - n % (64 if n >= 64 else 8)
        )

    def shape(self, rank: int | None = None) -> list[int]:
        left, extents = self.elements, []
        for _ in range((rank or self.rng.choice((2, 2, 3, 3, 4))) - 1):
            extents.append(self.extent(min(left**0.7, 200_000)))
            left //= extents[-1]
        place = 0 if self.rng.random() < 0.7 else self.rng.randrange(len(extents) + 1)
        extents.insert(place, max(left, 2))
        return extents

    def along(self) -> tuple[list[int], int]:
        shape = self.shape()
        return shape, len(shape) - 1 if self.rng.random() < 0.45 else self.rng.randrange(len(shape))

    def read(self, shape: list[int], dtype: str | None = None) -> Value:
        return self.graph.input(next(self._names), dtype or self.dtype, shape).cast("f32")

    def ids(self, shape: list[int], bound: int) -> Value:
        self.id_bound = bound
        return self.graph.input(next(self._names), "i64", shape)

    def write(self, value: Value, dtype: str | None = None) -> None:
        self.graph.output(next(self._names), value.cast(dtype or self.dtype))


FAMILIES: list[Callable[[Draw], None]] = []


def family(function: Callable[[Draw], None]) -> Callable[[Draw], None]:
    FAMILIES.append(function)
    return function


def only(shape: list[int], axes: list[int]) -> list[int]:
    return [n if axis in axes else 1 for axis, n in enumerate(shape)]


def variance(x: Value, axes: list[int]) -> tuple[Value, Value]:
    centred = x - x.mean(axes, True)
    return centred, (centred * centred).mean(axes, True)


@family
def norm(d: Draw) -> None:
    shape, axis = d.along()
    x, weight = d.read(shape), d.read(only(shape, [axis]))
    axes = [axis] if d.rng.random() < 0.8 else [i for i in range(len(shape)) if i != axis]
    if d.rng.random() < 0.3:
        x = x + d.read(shape)
        d.write(x)
        d.write(x * ((x * x).mean(axes, True) + 1e-5).rsqrt() * weight)
    else:
        centred, spread = variance(x, axes)
        d.write(centred * (spread + 1e-2).rsqrt() * weight)


@family
def norm_backward(d: Draw) -> None:
    shape, axis = d.along()
    axis = axis if d.rng.random() < 0.5 else len(shape) - 1
    others = [i for i in range(len(shape)) if i != axis]
    x, g, scale = d.read(shape), d.read(shape), d.read(only(shape, others))
    n, h = x * scale, g * d.read(only(shape, [axis]))
    d.write((h - n * (h * n).mean(axis, True)) * scale)
    d.write((g * n).sum(others), "f32")
    if d.rng.random() < 0.3:
        d.write(g.sum(others))


@family
def softmax(d: Draw) -> None:
    shape, axis = d.along()
    x = d.read(shape) * 0.3
    if d.rng.random() < 0.2:
        d.write(x * ((g := d.read(shape)) - (x * g).mean(axis, True)))
        return
    weights = (x - x.max(axis, True)).exp()
    d.write(weights / weights.sum(axis, True))


@family
def fold(d: Draw) -> None:
    shape = d.shape()
    axes = sorted(
        d.rng.sample(range(len(shape)), d.rng.randint(1, len(shape) - (d.rng.random() < 0.9)))
    )
    x, kind = d.read(shape), d.rng.randrange(5)
    if kind == 0:
        d.write(variance(x, axes)[1], "f32")
    elif kind == 1:
        highest = x.max(axes, True)
        d.write((x - highest).exp().sum(axes, True).log() + highest, "f32")
    else:
        d.write(
            x.max(axes) if kind == 2 else (x * d.read(shape) if kind == 3 else x).sum(axes), "f32"
        )


FAMILIES.append(fold)


@family
def prefix_scan(d: Draw) -> None:
    shape, axis = d.along()
    kind = d.rng.choice(("cumsum", "cumsum", "cumsum", "cummax", "log_cumsum_exp"))
    prefixes = d.read(shape).prefix_scan(kind=kind, axis=axis, reverse=d.rng.random() < 0.3)
    d.write(prefixes, d.rng.choice(("f32", d.dtype)))


@family
def recurrence(d: Draw) -> None:
    shape, axis = d.along()
    axis = axis if shape[axis] <= 8192 else shape.index(min(shape))
    others = [i for i in range(len(shape)) if i != axis]
    order = [axis, *others]
    gate, x = (d.read(shape).permute(order) for _ in range(2))
    is_affine = d.rng.random() < 0.6

    def step(state: Value, a: Value, b: Value) -> tuple[Value, Value]:
        state = a * state + b
        return (state, state) if is_affine else (state.tanh(),) * 2

    row = [shape[i] for i in others]
    start = d.graph.const(0, "f32", row)
    states, _ = d.graph.scan(
        step, start, [gate, x], bound=shape[axis], carry_shape=row, row_shapes=[row, row]
    )
    d.write(states.permute([order.index(i) for i in range(len(shape))]))


@family
def permute(d: Draw) -> None:
    shape = d.shape()
    order = list(range(len(shape)))
    while order == sorted(order):
        d.rng.shuffle(order)
    turned = (d.read(shape) * 2).permute(order)
    d.write(turned + d.read([shape[i] for i in order]) if d.rng.random() < 0.2 else turned)


FAMILIES.append(permute)


@family
def elementwise(d: Draw) -> None:
    shape = d.shape()
    if d.rng.random() < 0.3:
        a, b, c = (d.read([math.prod(shape) // 2]) for _ in range(3))
        d.write(a * 0.9 + b)
        d.write(a / (c.sqrt() + 0.1) if d.rng.random() < 0.5 else (a * c).tanh())
        return
    axes = [d.rng.sample(range(len(shape)), d.rng.randint(1, len(shape) - 1)) for _ in range(2)]
    y = d.read(shape) * d.read(only(shape, axes[0])) + d.read(only(shape, axes[1]))
    d.write(y * y.sigmoid())


@family
def rearrange(d: Draw) -> None:
    shape, axis = d.along()
    shape[axis] += shape[axis] % 2
    x, half = d.read(shape), shape[axis] // 2
    if d.rng.random() < 0.5:
        u, v = x.slice(axis, 0, half), x.slice(axis, half, half)
        d.write(d.graph.concat([u * v.sigmoid(), v - u], axis))
    else:
        d.write(x.roll(axis, d.rng.randint(1, min(7, shape[axis] - 1))) - x)


@family
def gather(d: Draw) -> None:
    width, bag = d.extent(min(2048, d.elements / 64), 4), d.extent(40, 1)
    count = max(d.elements // width // bag, 2)
    rows = d.read([count * bag, width]).index_select(d.ids([count, bag], count * bag), 0)
    d.write((rows * d.read([count, bag, 1])).sum(1) if d.rng.random() < 0.75 else rows * 2)


def images(d: Draw) -> tuple[Value, int, int]:
    """With channels first or last. Also gives the first of their two axes, and their side."""
    channels, side = d.extent(256, 3), d.extent(min(256, math.sqrt(d.elements / 8)), 7)
    batch, first = max(d.elements // (channels * side * side), 1), d.rng.choice((1, 2))
    shape = [batch, side, side, channels] if first == 1 else [batch, channels, side, side]
    return d.read(shape), first, side


@family
def window(d: Draw) -> None:
    x, first, _ = images(d)
    length, step = d.rng.choice(((2, 2), (3, 2), (3, 1)))
    for axis in (first, first + 1):
        x = x.op("unfold", axis=axis, length=length, step=step)
    d.write(x.max([4, 5]))


@family
def stencil(d: Draw) -> None:
    (x, first, side), kind = images(d), d.rng.randrange(3)
    pads = [[1, 1] if axis in (first, first + 1) else [0, 0] for axis in range(4)]
    if kind == 0:
        d.write(x.op("pad", pads=pads, mode="reflect"))
        return
    if kind == 1:
        x = x.op("pad", pads=pads, mode="constant", value=0)
    for axis in (first + 1, first):
        if kind == 1:
            x = sum(
                (x.slice(axis, tap, side // 2, 2) for tap in (1, 2)), x.slice(axis, 0, side // 2, 2)
            )
            continue
        position = d.graph.iota(side * 5 // 4, "f32") * 0.8
        low, high = (x.index_select(position.cast("i32") + tap, axis, "clamp") for tap in (0, 1))
        x = low + (high - low) * (position - position.floor()).reshape(
            only([side * 5 // 4] * 4, [axis])
        )
    d.write(x)


def drawn(name: str, number: int, device: str, elements: int | None = None) -> dict[str, object]:
    make, d = FAMILIES[number % len(FAMILIES)], Draw(f"{name}/{number}", device, elements)
    make(d)
    return {
        "name": f"{make.__name__}-{name}-{number}",
        "id_bound": d.id_bound,
        "graph": d.graph.to_dict(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--seed", required=True)
    parser.add_argument("--count", type=int, default=400)
    parser.add_argument("--elements", type=int, help="of each case, in place of a drawn size")
    options = parser.parse_args()
    for number in range(options.count):
        print(json.dumps(drawn(options.seed, number, options.device, options.elements)))


if __name__ == "__main__":
    main()
