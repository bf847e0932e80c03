"""Compares training through kiln with eager mode's, on the models of architectures.py.

./dev -e bench python bench/accuracy.py [--device cuda] [--models NAME...] [--steps 200]

An error is the worst parameter's, as a fraction of its gradient's norm. Dropout is off where dtypes
are compared, since its masks follow the dtype, and on in the steps.
"""

import argparse
import copy
import statistics
from collections import Counter
from typing import Any

import architectures
import kiln.torch
import torch
from architectures import Job

type Gradients = list[torch.Tensor]


def variant(job: Job, dtype: torch.dtype | None = None) -> Job:
    batch = {k: x.to(dtype) if x.is_floating_point() else x for k, x in job.batch.items()}
    return Job(copy.deepcopy(job.model).to(dtype), batch, job.loss)


def forward_of(job: Job, is_compiled: bool) -> Any:
    return torch.compile(job.model, backend="kiln") if is_compiled else job.model


def gradients(job: Job, is_compiled: bool) -> Gradients:
    torch.manual_seed(1)
    job.loss(forward_of(job, is_compiled), job.batch).backward()
    return [x.grad.double() for x in job.model.parameters() if x.grad is not None]


def worst_error(ours: Gradients, exact: Gradients) -> float:
    # A key's bias has no true gradient, so its noise is judged against a typical one.
    floor = statistics.median(float(x.norm()) for x in exact) / 10
    pairs = zip(ours, exact, strict=True)
    return max(float((x - y).norm() / (y.norm() + floor)) for x, y in pairs)


def losses(job: Job, is_compiled: bool, count: int) -> list[float]:
    torch.manual_seed(1)
    step = architectures.trainer(job, forward_of(job, is_compiled))
    return [float(step()) for _ in range(count)]


def check(name: str, device: str, steps: int) -> str:
    torch.compiler.reset()
    job = architectures.build(name, device)
    job.batch = {key: x[:2] for key, x in job.batch.items()}
    if device == "cuda":
        job.model.eval()
        exact = gradients(variant(job, torch.float32), is_compiled=False)
        ours, eager = (worst_error(gradients(variant(job), x), exact) for x in (True, False))
        found = f"gradients from f32's: kiln {ours:.2g}, eager {eager:.2g}"
        job.model.train()
    else:
        error = worst_error(*(gradients(variant(job), x) for x in (True, False)))
        found = f"gradients from eager's {error:.2g}"
    if steps:
        ours_each, eager_each = (losses(variant(job), x, steps) for x in (True, False))
        gap = max(abs(x - y) for x, y in zip(ours_each, eager_each, strict=True))
        found += (
            f"; the loss falls from {eager_each[0]:.3g} to {eager_each[-1]:.3g}, {gap:.2g} apart"
        )
    left = sum((graph.aten_ops for graph in kiln.torch.report(clear=True)), Counter())
    others = {op: count for (op, why), count in left.items() if "vendor" not in why}
    return f"{found}; in ATen: {others}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    trained = [name for name in architectures.NAMED if not name.endswith("token")]
    parser.add_argument("--device", choices=architectures.DTYPES, default="cpu")
    parser.add_argument("--models", nargs="+", default=trained)
    parser.add_argument("--steps", type=int, default=0)
    options = parser.parse_args()
    for name in options.models:
        print(f"{name}: {check(name, options.device, options.steps)}", flush=True)


if __name__ == "__main__":
    main()
