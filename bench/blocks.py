#!/usr/bin/env python3
"""Times blocks of real models through torch.compile, forward and backward, beside Inductor.

It reports wall time on the host and device time on a GPU. The exit status is 1 if a result differs
from eager's.
"""

import argparse
import re
import statistics
import timeit
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from model_blocks import BLOCKS, Maker
from torch import Tensor

type Step = Callable[[], Sequence[Tensor]]

MAKERS = {"cpu": Maker(1, torch.float32), "cuda": Maker(8, torch.bfloat16)}
TOLERANCES = {"cpu": 1e-4, "cuda": 0.05}
STEPS = 5


class Row(NamedTuple):
    name: str
    ours: float
    theirs: float
    agrees: bool


def step_of(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Step:
    """A call that gives the outputs, and then the gradients."""

    def forward() -> tuple[Tensor, ...]:
        outputs = function(*inputs)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    torch.manual_seed(1)
    seeds = [torch.empty_like(y).copy_(torch.randn(y.shape)) for y in forward() if y.requires_grad]
    leaves = [x for x in inputs if x.requires_grad]

    def step() -> Sequence[Tensor]:
        outputs = forward()
        roots = [y for y in outputs if y.requires_grad]
        return [*outputs, *(torch.autograd.grad(roots, leaves, seeds) if roots else ())]

    step()
    return step


def prepare(name: str, device: str, peer: str) -> list[Step]:
    """Compiles the steps of kiln, its peer and eager."""
    function, make = BLOCKS[name]
    inputs = make(MAKERS[device])
    compiled = [torch.compile(function, backend=each, dynamic=False) for each in ("kiln", peer)]
    return [step_of(each, inputs) for each in (*compiled, function)]


def microseconds(step: Step, device: str) -> float:
    if device == "cpu":
        return statistics.median(timeit.repeat(step, number=1, repeat=STEPS)) * 1e6
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(STEPS):
            step()
        torch.cuda.synchronize()
    events = profile.profiler.kineto_results.events()
    on_gpu = (e for e in events if e.device_type() == torch.autograd.DeviceType.CUDA)
    return float(sum(event.duration_ns() for event in on_gpu) / 1000 / STEPS)


def measure(name: str, steps: Sequence[Step], device: str) -> Row:
    ours, theirs, eager = steps
    agrees = all(
        torch.dist(got.float(), want.float()) <= TOLERANCES[device] * want.float().norm()
        for got, want in zip(ours(), eager(), strict=True)
    )
    return Row(name, microseconds(ours, device), microseconds(theirs, device), agrees)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=MAKERS, default="cpu")
    parser.add_argument("--peer", choices=["inductor", "eager"], default="inductor")
    parser.add_argument("--only", default="", metavar="REGEX")
    options = parser.parse_args()
    torch.set_default_device(options.device)

    print(f"| Block | kiln, µs | {options.peer}, µs | Speed-up |\n|---|--:|--:|--:|")
    rows = []
    for name in (name for name in BLOCKS if re.search(options.only, name)):
        row = measure(name, prepare(name, options.device, options.peer), options.device)
        speed_up = f"{row.theirs / row.ours:.2f}" if row.agrees else "WRONG"
        print(f"| `{name}` | {row.ours:,.0f} | {row.theirs:,.0f} | {speed_up} |", flush=True)
        rows.append(row)
    print(f"| geomean | | | {statistics.geometric_mean(x.theirs / x.ours for x in rows):.2f} |")
    return int(not all(row.agrees for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
