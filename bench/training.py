"""Trains four models through kiln and through Inductor, and compares them.

./dev -e bench python bench/training.py [--device cuda] [--check]

Each trainer is a process of its own, which starts in one of these ways:
  cold     every cache is empty
  shared   a new machine, with a warm kiln server or with Inductor's warm Redis
  warm     the same machine again
The trainers of the first start also take turns at timed steps. Besides inductor and eager:
  kiln            as it comes
  kiln-vendor     every product runs in ATen, which shows the share of the rest (first start only)
  kiln-products   every product runs in kiln (first start only)
"""

import argparse
import copy
import json
import os
import re
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

# Asking whether there is a GPU must not start CUDA, which a forked trainer could then not use.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch
import training_models as models
from training_processes import Remote, shared_caches, use_local_caches, use_shared_cache

type Figures = dict[str, Any]
type Gradients = list[torch.Tensor]

MATRIX_OPS = re.compile(r"mm$|attention|convolution")
# Tokens in a batch, and in one sequence.
SIZES = {"cpu": (512, 128), "cuda": (8192, 512)}
CHECKED_SIZES = {"cpu": (32, 32), "cuda": (1024, 256)}
PRODUCT_VARIANTS = ("kiln-vendor", "kiln-products")
# The backend whose products run in ATen, and so can be told from the rest.
PROFILED = {"cpu": "kiln-vendor", "cuda": "kiln"}


def error(ours: torch.Tensor, theirs: torch.Tensor, floor: float = 0) -> float:
    return float((ours.float() - theirs.float()).norm() / (theirs.float().norm() + floor))


def worst_error(ours: Gradients, theirs: Gradients) -> float:
    # A key's bias has no true gradient, so its noise is judged against a typical one.
    floor = statistics.median(float(x.norm()) for x in theirs) / 10
    return max(error(*pair, floor) for pair in zip(ours, theirs, strict=True))


def gradients_of(model: Any) -> Gradients:
    return [x.grad for x in model.parameters()]


def check_against_f32(model: Any, batch: models.Batch) -> Figures:
    """Tells whose rounding parts kiln from eager. Dropout is off, as its masks follow the dtype."""
    exact = copy.deepcopy(model).eval()
    exact(**batch).loss.backward()
    figures = {}
    for backend in ("kiln", "eager"):
        trainer = models.Trainer(copy.deepcopy(model).eval(), backend)
        trainer.differentiate(batch)
        figures[f"{backend}_from_f32"] = worst_error(*map(gradients_of, (trainer.model, exact)))
    return figures


def check(name: str, device: str) -> Figures:
    """Errors against eager, with dropout on, as fractions of each tensor's norm."""
    model = models.build(name, device, trained=device == "cpu")
    batches = [models.batch_for(model, device, *CHECKED_SIZES[device]) for _ in range(4)] * 5
    figures = check_against_f32(model, batches[0]) if device == "cuda" else {}
    runs = []
    for trainer in (models.Trainer(copy.deepcopy(model), "kiln"), models.Trainer(model, "eager")):
        torch.manual_seed(1)
        output = trainer.differentiate(batches[0])
        first_gradients = gradients_of(trainer.model)
        trainer.update()
        losses = [output.loss.item(), *(trainer.step(batch).item() for batch in batches[1:])]
        runs.append((output.logits.detach(), first_gradients, losses))
    logits, gradients, losses = zip(*runs, strict=True)
    return figures | {
        "logits": error(*logits),
        "worst_gradient": worst_error(*gradients),
        "worst_loss": max(abs(ours / theirs - 1) for ours, theirs in zip(*losses, strict=True)),
        "first_loss": losses[0][0],
        "last_loss": losses[0][-1],
    }


class Worker:
    def __init__(self, name: str, backend: str, device: str) -> None:
        self._backend, self._device = backend, device
        self._model = models.build(name, device, trained=False)
        self._batch = models.batch_for(self._model, device, *SIZES[device])

    def first_step(self) -> Figures:
        """From the call of torch.compile, in which a backend does some of its imports."""
        start = time.perf_counter()
        self._trainer = models.Trainer(self._model, self._backend)
        seconds = time.perf_counter() - start + self._trainer.time(self._batch)
        import kiln.torch

        graphs = kiln.torch.report()
        dynamo = torch._dynamo.utils.compilation_time_metrics
        in_backend = sum(dynamo["OutputGraph.call_user_compiler"])
        return {
            "first_s": seconds,
            "kiln_s": sum(graph.seconds for graph in graphs),
            "dynamo_s": sum(dynamo["_compile.compile_inner"]) - in_backend,
        }

    def turn(self) -> float:
        return self._trainer.turn(self._batch)

    def loss(self) -> float:
        return float(self._trainer.loss)

    def peak(self) -> Figures:
        """On the host, the process's resident memory."""
        if self._device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            self._trainer.time(self._batch)
            return {"peak_mib": torch.cuda.max_memory_allocated() / 2**20}
        Path("/proc/self/clear_refs").write_text("5")
        self._trainer.time(self._batch)
        status = Path("/proc/self/status").read_text()
        return {"peak_mib": int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024}

    def profile(self) -> Figures:
        """Milliseconds of a step in each outermost op, on the device."""
        with torch.profiler.profile() as profile:
            self._trainer.time(self._batch)
        ops: dict[str, float] = {}
        pending = [event for event in profile.events() if event.cpu_parent is None]
        while pending:
            event = pending.pop()
            if event.name.startswith(("aten::", "kiln::", "triton_")):
                on_gpu = self._device == "cuda"
                microseconds = event.device_time_total if on_gpu else event.cpu_time_total
                ops[event.name] = ops.get(event.name, 0) + microseconds / 1000
            else:
                pending += event.cpu_children
        return {"ops_ms": dict(sorted(ops.items(), key=lambda op: -op[1]))}


def choose_products(backend: str) -> None:
    from kiln.torch._products import FASTER_IN_KILN

    torch.compiler.config.cache_key_tag = backend
    FASTER_IN_KILN.clear()
    if backend == "kiln-products":
        FASTER_IN_KILN.update({("cpu", torch.float32), ("cuda", torch.bfloat16)})


def make_worker(name: str, backend: str, device: str, start: str, work: Path) -> Worker:
    local = work / f"{name}-{backend}"
    if start != "warm":
        shutil.rmtree(local, ignore_errors=True)
    use_local_caches(local)
    if backend in PRODUCT_VARIANTS:
        choose_products(backend)
    else:
        use_shared_cache(backend, work)
    return Worker(name, backend.partition("-")[0], device)


def measure(names: list[str], options: argparse.Namespace, work: Path) -> Figures:
    """Figures by trainer. One backend's trainers start side by side, with the others idle."""
    figures: Figures = {f"{x} {backend}": {} for x in names for backend in options.backends}
    for start in options.starts:
        workers = {}
        for trainer in figures:
            name, backend = trainer.split()
            if start == options.starts[0] or backend in ("kiln", "inductor"):
                workers[trainer] = Remote(make_worker, name, backend, options.device, start, work)
        for backend in options.backends:
            group = [trainer for trainer in workers if trainer.split()[1] == backend]
            for trainer in group:
                workers[trainer].begin("first_step")
            for trainer in group:
                figures[trainer][start] = workers[trainer].result()
                print(trainer, start, figures[trainer][start], flush=True)
        if start == options.starts[0] and options.turns:
            time_steps(workers, figures, options.turns, PROFILED[options.device])
        for worker in workers.values():
            worker.close()
    return figures


def time_steps(workers: dict[str, Remote], figures: Figures, turns: int, profiled: str) -> None:
    for trainer, worker in workers.items():
        figures[trainer] |= worker.ask("peak")
    rounds = [[worker.ask("turn") for worker in workers.values()] for _ in range(turns)]
    for (trainer, worker), seconds in zip(workers.items(), zip(*rounds, strict=True), strict=True):
        figures[trainer]["step_ms"] = 1000 * statistics.median(seconds)
        figures[trainer]["loss"] = worker.ask("loss")
        print(trainer, figures[trainer], flush=True)
    for trainer, worker in workers.items():
        if trainer.split()[1] == profiled:
            figures[trainer] |= worker.ask("profile")


def summarize(figures: Figures, starts: list[str]) -> None:
    ratios: dict[str, list[float]] = {}
    for trainer, ours in figures.items():
        name, backend = trainer.split()
        if not backend.startswith("kiln"):
            continue
        theirs = figures.get(f"{name} inductor", {})
        for start in (start for start in starts if start in ours):
            first = ours[start]["first_s"]
            step = figures.get(f"{name} kiln", ours).get("step_ms", 0) / 1000
            rest = first - ours[start]["kiln_s"] - step
            print(f"{trainer}, {start}: {rest / first:.0%} of {first:.1f} s is PyTorch's own")
            if start in theirs:
                ratio = theirs[start]["first_s"] / first
                ratios.setdefault(f"{backend}, first step, {start}", []).append(ratio)
        for key in ours.keys() & theirs.keys() & {"step_ms", "peak_mib"}:
            ratios.setdefault(f"{backend}, {key}", []).append(theirs[key] / ours[key])
        if "ops_ms" in ours:
            others = {op: ms for op, ms in ours["ops_ms"].items() if not MATRIX_OPS.search(op)}
            share = sum(ms for op, ms in others.items() if "kiln::" in op) / sum(others.values())
            print(f"{name}: {share:.0%} of non-matrix time is in kiln's kernels")
    for key, values in sorted(ratios.items()):
        each = " ".join(f"{value:.2f}" for value in values)
        print(f"Inductor / {key}: {statistics.geometric_mean(values):.2f} ({each})")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=SIZES, default="cpu")
    add("--models", nargs="+", choices=models.MODELS, default=list(models.MODELS))
    add("--backends", nargs="+")
    starts = ["cold", "shared", "warm"]
    add("--starts", nargs="+", choices=starts, default=starts)
    add("--turns", type=int, default=5)
    add("--work", type=Path, help="keeps the caches for a later run; cold needs it empty")
    add("--json", type=Path, help="receives every figure, with the time in each op")
    add("--check", action="store_true", help="compare twenty steps with eager instead")
    options = parser.parse_args()
    usual = dict.fromkeys(["kiln", PROFILED[options.device], "inductor"])
    options.backends = options.backends or list(usual)

    if options.check:
        for name in options.models:
            print(name, check(name, options.device), flush=True)
        return
    figures: Figures = {}
    with tempfile.TemporaryDirectory() as temporary:
        work = (options.work or Path(temporary)).resolve()
        work.mkdir(exist_ok=True)
        groups = [options.models] if options.device == "cuda" else [[x] for x in options.models]
        with shared_caches(work):
            for names in groups:
                figures |= measure(names, options, work)
    if options.json:
        options.json.write_text(json.dumps(figures, indent=1))
    summarize(figures, options.starts)


if __name__ == "__main__":
    main()
