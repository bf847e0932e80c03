#!/usr/bin/env python3
"""Times every op family beside PyTorch eager, checks that they agree, and prints Markdown tables.

A speed-up is eager's time over kiln's, for calls issued back to back from Python. The exit status
is 1 if a result differs.
"""

import argparse
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from sweep_ops import FAMILIES, Case, Data, Size
from sweep_paths import compare_paths

import kiln

SMALL = Size(12, 200)
LARGE = {"cpu": Size(2003, 2000), "cuda": Size(16001, 2000)}
BATCH_SECONDS = 0.002
SLOW_SECONDS = 0.02  # A call this slow is timed once.
TURNS = 2
WORST_SHOWN = 10


@dataclass
class Timing:
    family: str
    case: Case
    ours: float
    theirs: float
    agrees: bool

    @property
    def speed_up(self) -> float:
        return self.theirs / self.ours


def several(results: Any) -> Sequence[Any]:
    return results if isinstance(results, Sequence) else [results]


def graph_of(case: Case) -> kiln.GraphBuilder:
    graph = kiln.GraphBuilder()
    inputs = [graph.input(f"x{i}", data.dtype, data.shape) for i, data in enumerate(case.inputs)]
    for i, output in enumerate(several(case.graph(*inputs))):
        graph.output(f"y{i}", output)
    return graph


@lru_cache(maxsize=40)
def tensor_for(data: Data, position: int) -> torch.Tensor:
    """The position keeps two operands of one kind apart."""
    return data.make()


def agree(got: torch.Tensor, want: torch.Tensor) -> bool:
    """A coarse check that both did the same job. The tests hold the error bounds."""
    if not (want.is_floating_point() or want.is_complex()):
        return torch.equal(got, want.to(got.dtype))
    tolerance = max(4 * torch.finfo(want.dtype).eps, 1e-3)
    if want.itemsize < 4:
        got, want = got.float(), want.float()
    return got.shape == want.shape and bool(torch.dist(got, want) <= tolerance * want.norm())


def microseconds(calls: Sequence[Callable[[], object]], on_gpu: bool) -> list[float]:
    """The best batch of each call. They take turns, so that noise falls on all alike."""

    def batch(call: Callable[[], object], count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    best = [batch(call, 1) for call in calls]
    for _ in range(TURNS):
        for i, call in enumerate(calls):
            if best[i] < SLOW_SECONDS:
                count = max(int(BATCH_SECONDS / best[i]), 1)
                best[i] = min(best[i], batch(call, count), batch(call, count))
    return [seconds * 1e6 for seconds in best]


def measure(size: Size, device: str, pattern: str) -> list[Timing]:
    on_gpu = device == "cuda"
    chosen = [
        (family, case)
        for family, cases in FAMILIES.items()
        for case in cases(size)
        if re.search(pattern, f"{family}: {case.name} {case.dtype}")
    ]
    graphs = [graph_of(case) for _, case in chosen]
    kernels = kiln.compile_batch(graphs, target="cuda" if on_gpu else "host")
    timings = []
    for (family, case), kernel in zip(chosen, kernels, strict=True):
        inputs = [tensor_for(data, i) for i, data in enumerate(case.inputs)]
        ours, theirs = partial(kernel, *inputs), partial(case.eager, *inputs)
        agrees = all(agree(*pair) for pair in zip(ours(), several(theirs()), strict=True))
        our_time, their_time = microseconds([ours, theirs], on_gpu)
        timings.append(Timing(family, case, our_time, their_time, agrees))
    return timings


def print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|")


def print_cases(title: str, timings: Sequence[Timing]) -> None:
    print(f"\n## {title}\n")
    print_row("Case", "Dtype", "kiln, µs", "Eager, µs", "Speed-up")
    print_row("---", "---", "--:", "--:", "--:")
    for each in timings:
        speed_up = f"{each.speed_up:.2f}" if each.agrees else "WRONG"
        print_row(
            each.case.name, each.case.dtype, f"{each.ours:.1f}", f"{each.theirs:.1f}", speed_up
        )


def print_families(title: str, timings: Sequence[Timing]) -> None:
    print(f"\n## {title}\n")
    print_row("Family", "Cases", "Geomean speed-up", "Lowest", "Under 0.8")
    print_row("---", "--:", "--:", "--:", "--:")
    for family in [*dict.fromkeys(each.family for each in timings), "all"]:
        ratios = [each.speed_up for each in timings if family in (each.family, "all")]
        mean = statistics.geometric_mean(ratios)
        slow = sum(ratio < 0.8 for ratio in ratios)
        print_row(family, len(ratios), f"{mean:.2f}", f"{min(ratios):.2f}", slow)


def print_paths() -> None:
    print("\n## The ways in\n")
    print_row("Case", "kiln, µs", "Peer", "Peer, µs", "Speed-up")
    print_row("---", "--:", "---", "--:", "--:")
    with tempfile.TemporaryDirectory() as folder:
        for name, ours, peer, theirs in compare_paths(Path(folder)):
            print_row(name, f"{ours:,.1f}", peer, f"{theirs:,.1f}", f"{theirs / ours:.2f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=list(LARGE), default="cpu")
    add("--size", choices=["small", "large"], action="append", help="by default, both")
    add("--only", default="", metavar="REGEX", help='matched against "FAMILY: CASE DTYPE"')
    add("--cases", action="store_true", help="list every case, not only the worst")
    add("--paths", action="store_true", help="time the ways in on the host, and not the ops")
    options = parser.parse_args()
    if options.paths:
        print_paths()
        return 0
    torch.set_default_device(options.device)
    torch.manual_seed(0)

    wrong = False
    for name in options.size or ["large", "small"]:
        size = SMALL if name == "small" else LARGE[options.device]
        timings = measure(size, options.device, options.only)
        title = f"About {size.count:,} elements"
        print_families(title, timings)
        worst = sorted(timings, key=lambda each: (each.agrees, each.speed_up))[:WORST_SHOWN]
        print_cases(f"{title}: the cases", timings if options.cases else worst)
        wrong |= not all(each.agrees for each in timings)
    return int(wrong)


if __name__ == "__main__":
    raise SystemExit(main())
