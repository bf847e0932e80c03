"""Recurrences along any axis: h[t] = activation(a[t] * h[t - 1] + b[t]), from zero, in f32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from draw import Case, Compiler, Draw, Form, Function, eager, family, whole
from torch import Tensor
from torch._higher_order_ops import associative_scan

import kiln

type Activation = Callable[[Any], Any]  # Of a tensor or of a graph's value.

# The peers launch for each step or each few, so a longer loop would only make the run slow.
_MOST_STEPS = 2048
# Inductor's compile grows with this, and its memory traffic hardly shrinks beyond it.
_UNROLLED_STEPS = 8

_ACTIVATIONS: dict[str, Activation] = {
    "tanh": lambda h: h.tanh(),
    "relu": lambda h: h.relu(),
    "softsign": lambda h: h / (1 + h.abs()),
}


def _graph(activation: Activation, rank: int, axis: int) -> kiln.GraphBuilder:
    g, shape = kiln.GraphBuilder(), [f"n{i}" for i in range(rank)]
    order = [axis, *(i for i in range(rank) if i != axis)]
    row = [shape[i] for i in order[1:]]
    xs = [g.input(name, "f32", shape).permute(order) for name in "ab"]

    def step(h: kiln.Value, a: kiln.Value, b: kiln.Value) -> tuple[kiln.Value, kiln.Value]:
        h = activation(a * h + b)
        return h, h

    zeros = g.const(0, "f32", row)
    states, _ = g.scan(step, zeros, xs, bound=shape[axis], carry_shape=row, row_shapes=[row, row])
    g.output("h", states.permute([order.index(i) for i in range(rank)]))
    return g


def _loop(activation: Activation, axis: int, a: Tensor, b: Tensor) -> Tensor:
    """Each step reads dense rows, for the price of a transpose at each end."""
    a, b = (x.movedim(axis, 0).contiguous() for x in (a, b))
    states = [torch.zeros_like(b[0])]
    for a_row, b_row in zip(a, b, strict=True):
        states.append(activation(torch.addcmul(b_row, a_row, states[-1])))
    return torch.stack(states[1:]).movedim(0, axis).contiguous()


def _unrolled(activation: Activation, axis: int, compiler: Compiler) -> Function:
    """A loop over a few compiled steps. PyTorch's own `scan` would launch for each."""

    @compiler
    def steps(h: Tensor, a: Tensor, b: Tensor, out: Tensor) -> Tensor:
        states = []
        for a_row, b_row in zip(a.unbind(axis), b.unbind(axis), strict=True):
            h = activation(a_row * h + b_row)
            states.append(h)
        out.copy_(torch.stack(states, axis))
        return h

    def run(a: Tensor, b: Tensor) -> Tensor:
        h, out = b.new_zeros(b.select(axis, 0).shape), torch.empty_like(b)
        for pieces in zip(*(x.split(_UNROLLED_STEPS, axis) for x in (a, b, out)), strict=True):
            h = steps(h, *(piece.detach() for piece in pieces))  # Dynamo guards a view's base.
        return out

    return run


def _by_pairs(a: Tensor, b: Tensor) -> Tensor:
    """An affine recurrence along axis 0: joins neighbouring steps, and recurses on those."""
    h = torch.empty_like(b)
    h[0] = b[0]
    if pairs := len(b) // 2:
        first, second = slice(0, 2 * pairs, 2), slice(1, None, 2)
        h[second] = _by_pairs(a[second] * a[first], torch.addcmul(b[second], a[second], b[first]))
        torch.addcmul(b[2::2], a[2::2], h[1:-1:2], out=h[2::2])
    return h


def _compose(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return first[0] * second[0], second[0] * first[1] + second[1]


def _inputs(d: Draw, shape: list[int]) -> list[Tensor]:
    d.dtype = torch.float32
    return [d.uniform(0.5, 1, *shape), d.normal(*shape)]


@family
def affine_recurrence(d: Draw) -> Case:
    shape, axis = d.along()

    def identity(h: Any) -> Any:
        return h

    def by_pairs(a: Tensor, b: Tensor) -> Tensor:
        return _by_pairs(a.movedim(axis, 0), b.movedim(axis, 0)).movedim(0, axis)

    def scanned(a: Tensor, b: Tensor) -> Tensor:
        return associative_scan(_compose, (a, b), axis)[1].contiguous()

    forms: dict[str, Form] = {}
    if d.device == "cuda":  # Inductor has no associative scan for the host.
        forms["inductor, associative scan"] = whole(scanned)
    if shape[axis] <= _MOST_STEPS:
        forms["eager, loop"] = eager(partial(_loop, identity, axis))
        forms["inductor, unrolled"] = partial(_unrolled, identity, axis)
    graph = _graph(identity, len(shape), axis)
    return Case(f"axis {axis}", by_pairs, _inputs(d, shape), forms, graph)


@family
def recurrence(d: Draw) -> Case:
    steps = d.extent(_MOST_STEPS, 4)
    shape = d.shape(d.rng.choice((1, 2, 2)), d.elements // steps)
    axis = d.axis(len(shape) + 1)
    shape.insert(axis, steps)
    name, activation = d.rng.choice(list(_ACTIVATIONS.items()))
    forms = {"inductor, unrolled": partial(_unrolled, activation, axis)}
    loop, graph = partial(_loop, activation, axis), _graph(activation, len(shape), axis)
    return Case(f"{name} axis {axis}", loop, _inputs(d, shape), forms, graph)
