#!/usr/bin/env python3
"""Compares a compile of 10,000 nodes with one of 1,000, for graphs of several shapes.

Each is one `kiln compile --no-cache` with one worker. Time is the CPU time of all its processes,
and memory is the peak of the largest. The exit status is 1 if either grows more than 12 times.
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import kiln

SIZES = (1_000, 10_000)
MOST_GROWTH = 12
WIDTH = 768

type Values = list[kiln.Value]


def chain(values: Values, rng: random.Random) -> kiln.Value:
    x = values[-1]
    return x.tanh() if rng.random() < 0.1 else x * rng.random() + values[0]


def tangle(values: Values, rng: random.Random) -> kiln.Value:
    return values[-1].op(rng.choice(["add", "mul", "maximum"]), rng.choice(values))


def norms(values: Values, rng: random.Random) -> kiln.Value:
    x = values[-1]
    return x + (x * (x.sqr().mean(1, keepdim=True) + rng.random()).rsqrt()).softmax()


def layouts(values: Values, rng: random.Random) -> kiln.Value:
    x = values[-1]
    return x + x.roll(1, rng.randrange(WIDTH)).flip(0)


def folds(values: Values, rng: random.Random) -> kiln.Value:
    return values[-1] + (values[0] * rng.random()).tanh().sum(rng.randrange(2), keepdim=True)


def indexing(values: Values, rng: random.Random) -> kiln.Value:
    x = values[-1] * rng.random()
    return x.gather(x.argsort(1), 1).cumsum(1)


def parameters(values: Values, rng: random.Random) -> kiln.Value:
    """An optimizer's step: every few nodes have their own inputs and output."""
    g, name = values[0].builder, f"p{len(values)}"
    shape = [rng.randrange(1, 50) * 64]
    weight, gradient = g.input(name, "f32", shape), g.input(f"d{name}", "f32", shape)
    g.output(f"new_{name}", weight * g.scalar(0) - gradient / (gradient.sqr() + 1e-8).sqrt())
    return values[0]


SHAPES = [chain, tangle, norms, layouts, folds, indexing, parameters]


def graph_of(grow: Callable[[Values, random.Random], kiln.Value], nodes: int) -> kiln.GraphBuilder:
    g, rng = kiln.GraphBuilder(), random.Random(0)
    values = [g.input("x", "f32", ["rows", WIDTH])]
    while len(g._nodes) < nodes:
        values.append(grow(values, rng))
    g.output("y", values[-1])
    return g


def compile_cost(graph: kiln.GraphBuilder, target: str) -> tuple[float, float]:
    """Seconds and MiB."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "graph.json"
        path.write_text(json.dumps(graph.to_dict()))
        options = ["--target", target, "--no-cache", "--workers", "1"]
        command = [kiln.PROGRAM, "compile", path, *options]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise SystemExit("the compile failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="host", help="such as host or cuda:sm_90")
    parser.add_argument("--only", action="append", choices=[shape.__name__ for shape in SHAPES])
    options = parser.parse_args()
    print("| Graph | 1,000 nodes, s | 10,000, s | Growth | 1,000, MiB | 10,000, MiB | Growth |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    worst = 0.0
    for shape in SHAPES:
        if options.only and shape.__name__ not in options.only:
            continue
        costs = [compile_cost(graph_of(shape, nodes), options.target) for nodes in SIZES]
        (small_s, small_mib), (large_s, large_mib) = costs
        time, memory = large_s / small_s, large_mib / small_mib
        print(
            f"| {shape.__name__} | {small_s:.2f} | {large_s:.2f} | {time:.1f} "
            f"| {small_mib:.0f} | {large_mib:.0f} | {memory:.1f} |",
            flush=True,
        )
        worst = max(worst, time, memory)
    return int(worst > MOST_GROWTH)


if __name__ == "__main__":
    raise SystemExit(main())
