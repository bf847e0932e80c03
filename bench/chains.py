#!/usr/bin/env python3
"""Times chains of kernels on the host, each reading what the last one wrote, beside PyTorch.

Nothing reads the yardstick's outputs, which flatters stores that bypass the cache. Here the three
steps of a chain are separate calls, so kiln cannot know who reads what, and then one graph.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch

import kiln

type Step = Callable[[Any], Any]

WIDTH = 1024
MEBIBYTES = (1, 4, 8, 16, 64)
TURNS = 15
TURN_SECONDS = 0.01


def normalize_rows(x: Any) -> Any:
    return x * ((x * x).mean(1, True) + 1e-6).rsqrt()


def centre_columns(x: Any) -> Any:
    return x - x.mean(0, True)


def scale(x: Any) -> Any:
    return x * 1.5


STEPS = [normalize_rows, scale, centre_columns]


def chain(steps: Sequence[Step], x: Any) -> Any:
    return reduce(lambda value, step: step(value), steps, x)


def in_kiln(step: Step, x: torch.Tensor) -> Step:
    g = kiln.GraphBuilder()
    g.output("y", step(g.input("x", "f32", list(x.shape))))
    kernel = kiln.compile(g)
    return lambda x: kernel(x)[0]


def in_inductor(step: Step, _: torch.Tensor) -> Step:
    compiled: Step = torch.compile(step, dynamic=False)
    return compiled


def microseconds(engines: Sequence[Step], x: torch.Tensor) -> list[float]:
    """The median turn of each. They take turns, so that noise falls on all alike."""

    def turn(engine: Step) -> float:
        value, calls, start = engine(x), 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < TURN_SECONDS:
            value, calls = engine(value), calls + 1
        return seconds / calls * 1e6

    for engine in engines:
        torch.testing.assert_close(engine(x), chain(STEPS, x), rtol=1e-4, atol=1e-4)
    turns = [[turn(engine) for engine in engines] for _ in range(TURNS)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def main() -> None:
    print("| Tensor, MiB | Three calls: kiln, µs | Speed-up | One graph: kiln, µs | Speed-up |")
    print("|--:|--:|--:|--:|--:|")
    whole = partial(chain, STEPS)
    for size in MEBIBYTES:
        torch.compiler.reset()
        x = torch.randn((size << 20) // (4 * WIDTH), WIDTH)
        builders = (in_kiln, in_inductor)
        apart = [partial(chain, [build(step, x) for step in STEPS]) for build in builders]
        together = [build(lambda x: whole(x), x) for build in builders]
        eager, calls, their_calls, graph, their_graph = microseconds([whole, *apart, *together], x)
        print(
            f"| {size} | {calls:,.0f} | {min(eager, their_calls) / calls:.2f} "
            f"| {graph:,.0f} | {min(eager, their_graph) / graph:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
