"""Times whole training steps, and a token of decoding, through kiln and through Inductor.

./dev -e bench python bench/steps.py [--device cuda] [--models NAME...] [--engines NAME...]

An engine is `eager`, or a backend with an optional mode, as in `inductor:reduce-overhead`.
Each model runs on each engine in a process of its own, with eager mode's fused AdamW. On a GPU
many compile at once, and one runs at a time. On the host a model's engines take turns.
"""

import argparse
import fcntl
import gc
import itertools
import json
import os
import statistics
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

# Asking whether there is a GPU must not start CUDA, which a forked process could then not use.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import architectures
import torch
import torch._functorch.config
from training_processes import Remote

type Figures = dict[str, Any]

ENGINES = {
    "cpu": ["kiln", "inductor"],
    "cuda": ["kiln", "kiln:reduce-overhead", "inductor", "inductor:reduce-overhead"],
}
TURNS = 5
SECONDS_IN_A_TURN = 0.1


class Worker:
    def __init__(self, name: str, engine: str, options: argparse.Namespace) -> None:
        self._name, self._engine, self._options = name, engine, options
        self._device = options.device
        self._lock = open(options.lock, "a")  # noqa: SIM115 - Held until the process ends.

    def _hold_gpu(self, operation: int, event: Any = None) -> None:
        """Running needs the GPU to itself, and most of its memory. Compiling does not."""
        if self._device == "cuda" and (not event or event.callback_trigger.name == "DYNAMO"):
            fcntl.flock(self._lock, operation)

    def run(self) -> Figures:
        figures = self.warm_up()
        if "error" in figures:
            return figures
        figures["step_ms"] = 1000 * statistics.median(self.turn() for _ in range(TURNS))
        return figures | self.profile()

    def warm_up(self) -> Figures:
        try:
            self._build()
            first = float(self._step())
            activations = self._activations()
            self._time(2)
            self._count = max(round(SECONDS_IN_A_TURN / self._time(1)), 1)
        except Exception:  # The other trials go on.
            return {"error": traceback.format_exc()}
        return {"first_loss": first} | activations

    def _build(self) -> None:
        job = architectures.build(self._name, self._device)
        backend, _, mode = self._engine.partition(":")
        forward: Callable[..., Any] = job.model
        if backend == "eager":
            self._hold_gpu(fcntl.LOCK_EX)
        else:
            torch._functorch.config.force_non_lazy_backward_lowering = True
            torch._dynamo.callback.on_compile_start(lambda x: self._hold_gpu(fcntl.LOCK_UN, x))
            torch._dynamo.callback.on_compile_end(lambda x: self._hold_gpu(fcntl.LOCK_EX, x))
            forward = torch.compile(job.model, backend=backend, mode=mode or None)
        make = architectures.decoder if self._name.endswith("token") else architectures.trainer
        self._step = make(job, forward)

    def _time(self, steps: int) -> float:
        return architectures.seconds_each(self._step, self._device, steps)

    def turn(self) -> float:
        return architectures.turn(self._step, self._device, self._count)

    def _activations(self) -> Figures:
        """The peak over what lasts between steps. It shows only until a CUDA graph is replayed."""
        if self._device == "cpu":
            return {}
        torch.cuda.reset_peak_memory_stats()
        self._time(1)
        lasting = torch.cuda.memory_allocated()
        return {"activations_mib": (torch.cuda.max_memory_allocated() - lasting) / 2**20}

    def profile(self) -> Figures:
        """Milliseconds and calls in a step, by outermost op and, on a GPU, by kernel."""
        if not self._options.json:
            return {}
        with torch.profiler.profile() as profile:
            self._time(1)
        self._step = lambda: torch.empty(0)
        gc.collect()
        torch.cuda.empty_cache()
        self._hold_gpu(fcntl.LOCK_UN)
        spent: Counter[tuple[str, str]] = Counter()
        calls: Counter[tuple[str, str]] = Counter()
        pending = [event for event in profile.events() if event.cpu_parent is None]
        while pending:
            event = pending.pop()
            is_kernel = event.device_type == torch.autograd.DeviceType.CUDA
            if is_kernel or event.name.startswith(("aten::", "kiln::", "triton_")):
                key = "kernels" if is_kernel else "ops", event.name[:100]
                spent[key] += event.cpu_time if self._device == "cpu" else event.device_time
                calls[key] += 1
            else:
                pending += event.cpu_children
        figures: Figures = {"ops": {}, "kernels": {}}
        for (table, name), microseconds in spent.most_common():
            figures[table][name] = [round(microseconds / 1000, 3), calls[table, name]]
        figures["busy_ms"] = sum(
            x for name, (x, _) in figures["kernels"].items() if "#" not in name
        )
        if self._engine.startswith("kiln"):
            import kiln.torch

            figures["passes"] = [
                {
                    "report": str(x),
                    "source": x.source,
                    "kernels": [*map(x.explain, range(len(x.keys)))],
                }
                for x in kiln.torch.report()
            ]
        return figures


def measure_on_gpu(trials: list[str], options: argparse.Namespace) -> Iterator[tuple[str, Figures]]:
    waiting, running = list(trials), dict[Any, str]()
    while waiting or running:
        while waiting and len(running) < options.jobs:
            worker = Remote(Worker, *waiting[0].split(), options)
            worker.begin("run")
            running[worker] = waiting.pop(0)
        for worker in wait(list(running)):
            assert isinstance(worker, Remote)
            try:
                figures = worker.result()
            except EOFError:
                figures = {"error": "its process ended"}
            worker.kill()
            yield running.pop(worker), figures


def measure_on_host(
    trials: list[str], options: argparse.Namespace
) -> Iterator[tuple[str, Figures]]:
    for _, group in itertools.groupby(trials, key=lambda trial: trial.split()[0]):
        workers = {x: Remote(Worker, *x.split(), options, method="spawn") for x in group}
        for worker in workers.values():
            worker.begin("warm_up")
        figures = {trial: worker.result() for trial, worker in workers.items()}
        running = [trial for trial in workers if "error" not in figures[trial]]
        turns = [[workers[trial].ask("turn") for trial in running] for _ in range(TURNS)]
        for trial, seconds in zip(running, zip(*turns, strict=True), strict=True):
            figures[trial]["step_ms"] = 1000 * statistics.median(seconds)
            figures[trial] |= workers[trial].ask("profile")
        for worker in workers.values():
            worker.kill()
        yield from figures.items()


def summarize(figures: Figures, names: list[str]) -> None:
    """Each side counts in its best mode."""

    def best(name: str, backend: str, key: str) -> float | None:
        ours = (x for trial, x in figures.items() if trial.startswith(f"{name} {backend}"))
        return min((x[key] for x in ours if key in x), default=None)

    speed_ups = []
    for name in names:
        times = [best(name, backend, "step_ms") for backend in ("kiln", "inductor")]
        sizes = [best(name, backend, "activations_mib") for backend in ("kiln", "inductor")]
        if times[0] and times[1]:
            speed_ups.append(times[1] / times[0])
            memory = f", memory {sizes[0] / sizes[1]:.2f}" if sizes[0] and sizes[1] else ""
            print(f"{name}: {times[0]:.2f} ms, speed-up {speed_ups[-1]:.2f}{memory}")
    if speed_ups:
        print(f"geomean {statistics.geometric_mean(speed_ups):.2f}, lowest {min(speed_ups):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=ENGINES, default="cpu")
    add("--models", nargs="+", default=list(architectures.NAMED), help="see architectures.build")
    add("--engines", nargs="+")
    add("--jobs", type=int, default=max(os.cpu_count() or 1, 3) - 2, help="compiles at once")
    add("--lock", help="a file that is locked while the GPU runs a step")
    add("--json", type=Path, help="receives every figure, with the time in each op")
    options = parser.parse_args()
    engines = options.engines or ENGINES[options.device]

    # A model may name its own engine, as in "bert kiln".
    groups = [[x] if " " in x else [f"{x} {engine}" for engine in engines] for x in options.models]
    measure = measure_on_gpu if options.device == "cuda" else measure_on_host
    figures: Figures = {}
    with tempfile.NamedTemporaryFile() as lock:
        options.lock = options.lock or lock.name
        for trial, found in measure([*itertools.chain(*groups)], options):
            figures[trial] = found
            brief = {key: x for key, x in found.items() if not isinstance(x, dict | list)}
            print(time.strftime("%X"), trial, brief, flush=True)
            if options.json:
                options.json.write_text(json.dumps(figures))
    summarize(figures, list(dict.fromkeys(x.split()[0] for x in options.models)))


if __name__ == "__main__":
    main()
