"""Times the start of a job, through kiln and through Inductor.

./dev -e bench python bench/start.py [--device cuda] [--seed N]

A start runs from the call of compile to the end of the first step, with the backend's own imports,
in a new process whose local caches are empty. Both sides use eager mode's fused AdamW. Each model
gets an empty kiln server and an empty Redis, and starts twice in each of these ways:
  kiln blocks       kiln.torch.compile(model)
  kiln whole        torch.compile(model, backend="kiln")
  inductor whole    torch.compile(model)
  inductor blocks   layer.compile() for each layer, which leaves the rest in eager mode
The first start warms the shared cache for the second. Only a backend's very first has nothing
cached, and is compared. To save time, its other first start keeps the same local caches.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

# Asking whether there is a GPU must not start CUDA, which a forked trainer could then not use.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import architectures
import torch
from training_processes import Remote, shared_caches, use_local_caches, use_shared_cache
from transformers import LlamaConfig, ViTConfig
from transformers.models.llama.modeling_llama import LlamaMLP

type Figures = dict[str, float]

DEPTHS = {"llama": 32, "moe": 12, "vit": 12}
# Rows in a batch of text, and their length.
SIZES = {"cpu": (4, 128), "cuda": (16, 512)}
STEPS_IN_A_TURN = {"cpu": 1, "cuda": 3}
# The numbers of heads to draw from, and their width.
HEADS = {"cpu": ((4, 6, 8), 32), "cuda": ((12, 16, 20), 64)}
WAYS = ("kiln blocks", "kiln whole", "inductor whole", "inductor blocks")
# kiln's start, and the one of Inductor's that it is compared with.
ROWS = (
    ("kiln blocks, first", "inductor whole, first"),
    ("kiln blocks, warm", "inductor whole, warm"),
    ("kiln blocks, warm", "inductor blocks, warm"),
    ("kiln whole, warm", "inductor whole, warm"),
)
STEP = "step, blocks / whole"


def draw_sizes(name: str, options: argparse.Namespace) -> dict[str, int]:
    draw = random.Random(f"{name} {options.seed}")
    counts, head_width = HEADS[options.device]
    heads = draw.choice(counts)
    width = heads * head_width
    sizes = {
        "num_hidden_layers": options.depth or DEPTHS[name],
        "num_attention_heads": heads,
        "hidden_size": width,
        "intermediate_size": draw.randrange(2 * width, 4 * width + 1, head_width),
    }
    if name == "vit":
        return sizes
    vocabulary = head_width * draw.randrange(64, 129)
    return sizes | {"num_key_value_heads": heads // 2, "vocab_size": vocabulary}


class Experts(torch.nn.Module):
    """Each takes the half of the tokens that it scores highest.

    Those of transformers break the graph in f32, for every backend, at sizes that depend on data.
    """

    def __init__(self, config: LlamaConfig, count: int = 4) -> None:
        super().__init__()
        self.router = torch.nn.Linear(config.hidden_size, count, bias=False)
        self.experts = torch.nn.ModuleList(LlamaMLP(config) for _ in range(count))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(0, 1)
        scores, chosen = self.router(tokens).softmax(1).T.topk(len(tokens) // 2)
        y = torch.zeros_like(tokens)
        for expert, weights, rows in zip(self.experts, scores, chosen, strict=True):
            y = y.index_add(0, rows, (expert(tokens[rows]) * weights[:, None]).to(y.dtype))
        return y.view_as(x)


def build(name: str, options: argparse.Namespace) -> architectures.Job:
    torch.manual_seed(0)
    kind, (rows, length) = ViTConfig if name == "vit" else LlamaConfig, SIZES[options.device]
    config = kind(**draw_sizes(name, options), use_cache=False)
    sizes = None if name == "vit" else (rows, length)
    job = architectures.from_config(config, options.device, sizes)
    if name == "moe":
        model: Any = job.model
        for layer in model.model.layers:
            layer.mlp = Experts(config).to(model.device, model.dtype)
    return job


class Worker:
    def __init__(
        self, name: str, way: str, start: str, options: argparse.Namespace, work: Path
    ) -> None:
        self._backend, self._scope = way.split()
        use_local_caches(
            work / (self._backend if start == "first" else f"{self._backend}-{self._scope}")
        )
        use_shared_cache(self._backend, work)
        self._device, self._job = options.device, build(name, options)
        torch.get_device_module(options.device).synchronize()

    def start(self) -> Figures:
        start = time.perf_counter()
        self._step = architectures.trainer(self._job, self._compile(self._job.model))
        loss = float(self._step())
        torch.get_device_module(self._device).synchronize()
        seconds = time.perf_counter() - start
        counters = torch._dynamo.utils.counters
        return {
            "seconds": seconds,
            "loss": loss,
            "graphs": counters["stats"]["unique_graphs"],
            "traces from Redis": counters["aot_autograd"]["autograd_cache_hit"],
        }

    def turn(self) -> float:
        return architectures.turn(self._step, self._device, STEPS_IN_A_TURN[self._device])

    def _compile(self, model: torch.nn.Module) -> Any:
        if self._scope == "whole":
            return torch.compile(model, backend=self._backend)
        if self._backend == "kiln":
            import kiln.torch

            kiln.torch.compile(model)
        else:
            for layer in next(x for x in model.modules() if isinstance(x, torch.nn.ModuleList)):
                layer.compile()
        return model


def measure(name: str, options: argparse.Namespace, work: Path) -> Figures:
    figures = {}
    with contextlib.ExitStack() as stack:
        warm = {}
        for way in options.ways:
            for start in ("first", "warm"):
                worker = Remote(Worker, name, way, start, options, work)
                try:
                    result = worker.ask("start")
                finally:
                    if start == "warm" and way.startswith("kiln"):
                        warm[way] = worker
                        stack.callback(worker.close)
                    else:
                        worker.close()
                seconds = figures[f"{way}, {start}"] = result.pop("seconds")
                if way.startswith("kiln"):
                    del result["traces from Redis"]
                notes = ", ".join(f"{key} {value:.5g}" for key, value in result.items())
                print(f"  {way}, {start}: {seconds:.2f} s ({notes})", flush=True)
            if len(warm) == 2:
                figures |= time_steps(
                    warm.pop("kiln blocks"), warm.pop("kiln whole"), options.turns
                )
                stack.close()
    return figures


def time_steps(blocks: Remote, whole: Remote, turns: int) -> Figures:
    pairs = [(blocks.ask("turn"), whole.ask("turn")) for _ in range(turns + 1)][1:]
    ratio = statistics.median(ours / theirs for ours, theirs in pairs)
    ours, theirs = (1000 * statistics.median(x) for x in zip(*pairs, strict=True))
    print(f"  {STEP}: {ratio:.3f} ({ours:.1f} ms, {theirs:.1f} ms)", flush=True)
    return {STEP: ratio}


def summarize(figures: dict[str, Figures]) -> None:
    def show(title: str, ratios: list[float]) -> None:
        if ratios:
            each = " ".join(f"{x:.2f}" for x in ratios)
            print(f"{title}: {statistics.geometric_mean(ratios):.2f} ({each})")

    print(f"The geometric mean, then each of {', '.join(figures)}")
    for ours, theirs in ROWS:
        ratios = [x[theirs] / x[ours] for x in figures.values() if {ours, theirs} <= x.keys()]
        show(f"{theirs} / {ours}", ratios)
    show(STEP, [x[STEP] for x in figures.values() if STEP in x])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=SIZES, default="cpu")
    add("--models", nargs="+", choices=DEPTHS, default=list(DEPTHS))
    add("--ways", nargs="+", choices=WAYS, default=WAYS)
    add("--seed", type=int, default=0, help="draws the widths")
    add("--depth", type=int, help=f"in place of {DEPTHS}")
    add("--turns", type=int, default=10, help="at timed steps")
    add("--json", type=Path, help="receives the figures after each model")
    options = parser.parse_args()
    # A backend's first start must be the one that is reported with nothing cached.
    options.ways = [way for way in WAYS if way in options.ways]

    if not Path(importlib.util.cache_from_source(torch.__file__)).exists():
        print("PyTorch has no bytecode here, so every start's imports are slower than usual.")
    figures = {}
    for name in options.models:
        print(name, draw_sizes(name, options), flush=True)
        with tempfile.TemporaryDirectory() as work, shared_caches(Path(work)):
            figures[name] = measure(name, options, Path(work))
        if options.json:
            options.json.write_text(json.dumps(figures, indent=1))
    summarize(figures)


if __name__ == "__main__":
    main()
