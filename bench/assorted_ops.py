#!/usr/bin/env python3
"""Times complex algebra, scans of several carries, random numbers and top k beside eager mode."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import kiln

DTYPES = {"f32": torch.float32, "c64": torch.complex64, "c128": torch.complex128}
TURNS = 5
TURN_SECONDS = 0.01


@dataclass
class Case:
    name: str
    dtype: str
    shapes: Sequence[Sequence[int]]
    in_kiln: Callable[..., Any]
    in_torch: Callable[..., Any] | None = None  # If it is spelled differently.
    scalars: Sequence[int] = ()  # A case that has any is random, so its results are not compared.


def oscillator(state: Any, force: Any) -> Any:
    position, velocity = state
    velocity = 0.9 * velocity + 0.1 * (force - position)
    return (position + 0.1 * velocity, velocity), position


def oscillate_in_kiln(forces: Any) -> Any:
    rest = forces.builder.const(0, "f32", forces[:, 0].shape)
    return kiln.scan(oscillator, (rest, rest), forces, axis=1)[0]


def oscillate_in_torch(forces: torch.Tensor) -> torch.Tensor:
    state, positions = [torch.zeros_like(forces[:, 0])] * 2, []
    for force in forces.unbind(1):
        state, position = oscillator(state, force)
        positions.append(position)
    return torch.stack(positions, 1)


def dropout_in_kiln(x: Any) -> Any:
    return x.dropout(0.1, x.builder.scalar(0, "u64"))


def cases() -> Iterator[Case]:
    square = [[1024, 1024]]
    yield Case("sum of rows", "c64", square, lambda z: z.sum(1))
    yield Case("sum of columns", "c128", square, lambda z: z.sum(0))
    yield Case("cumsum", "c64", square, lambda z: z.cumsum(1))
    yield Case("product", "c128", [[16384, 64]], lambda z: z.reduce("mul", 1), lambda z: z.prod(1))
    for dtype, left, right in [
        ("c64", [512, 512], [512, 512]),
        ("c128", [256, 256], [256, 256]),
        ("c128", [16, 1024], [1024, 1024]),
        ("c64", [1024, 1024], [1024, 1]),
        ("c128", [20000, 4, 4], [20000, 4, 4]),
    ]:
        yield Case("mat_mul", dtype, [left, right], lambda a, b: a @ b)
    yield Case("two carries", "f32", [[16, 256, 256]], oscillate_in_kiln, oscillate_in_torch)
    dropout = partial(torch.nn.functional.dropout, p=0.1)
    yield Case("dropout", "f32", square, dropout_in_kiln, dropout, [7])
    for rows, length, k in [
        (16384, 8, 2),
        (8192, 64, 8),
        (1024, 1024, 16),
        (8, 131072, 50),
        (64, 16384, 1000),
    ]:
        top_k, topk = partial(kiln.Value.top_k, k=k), partial(torch.topk, k=k)
        yield Case(f"top {k}", "f32", [[rows, length]], top_k, topk)


def microseconds(engine: Callable[[], Any], device: str) -> float:
    def turn() -> float:
        calls, start = 0, time.perf_counter()
        while time.perf_counter() - start < TURN_SECONDS:
            engine()
            calls += 1
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls * 1e6

    return statistics.median(turn() for _ in range(TURNS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    print("| Op | Operands | kiln, µs | Speed-up |\n|---|---|--:|--:|")
    for case in cases():
        g = kiln.GraphBuilder()
        results = case.in_kiln(
            *(g.input(f"x{i}", case.dtype, shape) for i, shape in enumerate(case.shapes))
        )
        for number, y in enumerate(results if isinstance(results, tuple) else [results]):
            g.output(f"y{number}", y)
        inputs = [
            torch.randn(*shape, dtype=DTYPES[case.dtype], device=device) for shape in case.shapes
        ]
        kernel = kiln.compile(g, "cuda" if device == "cuda" else "host")
        ours = partial(kernel, *inputs, scalars=list(case.scalars))
        theirs = partial(case.in_torch or case.in_kiln, *inputs)
        got, expected = ours()[0], theirs()
        if not case.scalars:
            torch.testing.assert_close(
                got, expected[0] if isinstance(expected, tuple) else expected, rtol=1e-3, atol=1e-3
            )
        own, eager = microseconds(ours, device), microseconds(theirs, device)
        operands = f"{case.dtype} {' by '.join(map(str, case.shapes))}"
        print(f"| {case.name} | {operands} | {own:,.0f} | {eager / own:.2f} |", flush=True)


if __name__ == "__main__":
    main()
