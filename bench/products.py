"""Times the products of a training step on a GPU, beside cuBLAS and Inductor.

Shapes are real models' layers, at counts of tokens that the seed draws. kiln runs the graphs
of `product_graphs.py`.
"""

import argparse
import itertools
import multiprocessing
import random
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import product_graphs as graphs
import timing
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor

import kiln

# The width, that of the MLP, and that of queries, keys and values together.
DENSE = {
    "Llama 3.2 1B": (2048, 8192, 3072),
    "Llama 3.2 3B": (3072, 8192, 5120),
    "Llama 3 8B": (4096, 14336, 6144),
    "Llama 2 7B": (4096, 11008, 12288),
    "Llama 2 13B": (5120, 13824, 15360),
    "Qwen2.5 1.5B": (1536, 8960, 2048),
    "Qwen2.5 7B": (3584, 18944, 4608),
    "Qwen3 0.6B": (1024, 3072, 4096),
    "Qwen3 4B": (2560, 9728, 6144),
    "Gemma 2 2B": (2304, 9216, 4096),
}
VOCABULARIES = {"Llama 3": 128256, "Llama 2": 32000, "Qwen": 151936, "Gemma": 256000}
# The width, that of an expert, the experts, and how many a token takes.
SPARSE = {
    "Qwen3-30B-A3B": (2048, 768, 128, 8),
    "OLMoE": (2048, 1024, 64, 8),
    "DeepSeek-V2-Lite": (2048, 1408, 64, 6),
    "Qwen1.5-MoE": (2048, 1408, 60, 4),
    "Granite 3B-A800M": (1536, 512, 40, 8),
    "Qwen3-Next": (2048, 512, 512, 10),
}
KINDS = (*graphs.LAYOUTS, "fp8_rows", "fp8_blocks", "fp8_layer", "mlp", "experts", "loss")
_TOLERANCE = 1e-2  # In the 2-norm.

type Run = Callable[[], Sequence[Tensor]]


class Case(NamedTuple):
    kind: str
    model: str
    sizes: tuple[int, ...]  # The tokens come first.


def _normal(*shape: int, scaled: bool = False) -> Tensor:
    x = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
    return x.mul_(shape[-1] ** -0.5) if scaled else x


def _plain(case: Case) -> tuple[Run, Run]:
    graph, shapes = graphs.plain(case.kind, *case.sizes)
    kernel, (a, b) = kiln.compile(graph, "cuda"), (_normal(*shape) for shape in shapes)
    return lambda: kernel(a, b), lambda: [graphs.multiply(case.kind, a, b)]


def _fp8_product(case: Case) -> tuple[Run, Run]:
    """The peer has scales by row in both kinds, so those of a row's blocks are all equal."""
    (tokens, inputs, outputs), block = case.sizes, 128 if case.kind == "fp8_blocks" else None
    kernel = kiln.compile(graphs.fp8_product(tokens, inputs, outputs, block), "cuda")
    x, w = (_normal(n, inputs).to(torch.float8_e4m3fn) for n in (tokens, outputs))
    down, across = (1 + torch.rand(1, n, device="cuda") for n in (tokens, outputs // (block or 1)))
    ours = [each.repeat(inputs // (block or inputs), 1) for each in (down, across)]
    theirs = down.view(-1, 1), across.repeat_interleave(block or 1, 1)
    return (
        lambda: kernel(x, w, *ours),
        lambda: [torch._scaled_mm(x, w.T, *theirs, out_dtype=torch.bfloat16)],
    )


def _fp8_layer(case: Case) -> tuple[Run, Run]:
    tokens, inputs, outputs = case.sizes

    def quantized(x: Tensor) -> tuple[Tensor, Tensor]:
        scales = x.float().abs().amax(1, keepdim=True) * (1 / graphs.FP8_LARGEST)
        return (x.float() * scales.reciprocal()).to(torch.float8_e4m3fn).contiguous(), scales

    def times(a: Tensor, b: Tensor) -> Tensor:
        (a, a_scales), (b, b_scales) = quantized(a), quantized(b.T)
        return torch._scaled_mm(a, b.T, a_scales, b_scales.view(1, -1), out_dtype=torch.bfloat16)

    x, w, dy = _normal(tokens, inputs), _normal(outputs, inputs), _normal(tokens, outputs)
    ours = kiln.compile_batch(graphs.fp8_layer(*case.sizes), "cuda")
    forward = torch.compile(lambda x, w: [times(x, w.T)])
    backward = torch.compile(lambda x, w, dy: [times(dy, w), times(dy.T, x)])
    return lambda: [*ours[0](x, w), *ours[1](x, w, dy)], lambda: forward(x, w) + backward(x, w, dy)


def _both_passes(
    passes: Sequence[Any], peer: Callable[..., Tensor], leaves: list[Tensor], *others: Tensor
) -> tuple[Run, Run]:
    forward, backward = kiln.compile_batch(passes, "cuda")
    compiled, dy = torch.compile(peer), _normal(*leaves[0].shape)
    tracked = [x.detach().requires_grad_() for x in leaves]

    def ours() -> list[Tensor]:
        y, *saved = forward(*leaves, *others)
        return [y, *backward(*leaves, dy, *saved)]

    def theirs() -> list[Tensor]:
        y = compiled(*tracked, *others)
        return [y.detach(), *torch.autograd.grad(y, tracked, dy)]

    return ours, theirs


def _mlp(case: Case) -> tuple[Run, Run]:
    tokens, width, hidden = case.sizes

    def peer(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    shapes = (hidden, width), (hidden, width), (width, hidden)
    leaves = [_normal(tokens, width), *(_normal(*shape, scaled=True) for shape in shapes)]
    return _both_passes(graphs.mlp(*case.sizes), peer, leaves)


def _experts(case: Case) -> tuple[Run, Run]:
    tokens, width, hidden, experts, taken = case.sizes

    def peer(x: Tensor, gate_up: Tensor, down: Tensor, shares: Tensor, choices: Tensor) -> Tensor:
        chosen, order = choices.flatten().sort()
        ends = torch.searchsorted(chosen, torch.arange(experts, device="cuda"), right=True).int()
        gate, up = torch._grouped_mm(x[order // taken], gate_up.mT, ends).chunk(2, 1)
        h = F.silu(gate) * up * shares.flatten()[order, None]
        places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device="cuda"))
        return torch._grouped_mm(h, down.mT, ends)[places].view(tokens, taken, width).sum(1)

    popularity = 0.2 * torch.randn(experts, device="cuda")
    scores, choices = (torch.randn(tokens, experts, device="cuda") + popularity).topk(taken)
    shapes = (experts, 2 * hidden, width), (experts, width, hidden)
    weights = [_normal(*shape, scaled=True) for shape in shapes]
    leaves = [_normal(tokens, width), *weights, scores.softmax(1).bfloat16()]
    return _both_passes(graphs.experts(*case.sizes), peer, leaves, choices)


def _loss(case: Case) -> tuple[Run, Run]:
    """Both sides go through `torch.compile`."""
    tokens, width, classes = case.sizes
    leaves = [
        x.requires_grad_() for x in (_normal(tokens, width), _normal(classes, width, scaled=True))
    ]
    target = torch.randint(classes, [tokens], device="cuda")

    def run(backend: str) -> Run:
        loss = torch.compile(
            lambda x, w: F.cross_entropy(F.linear(x, w).float(), target), backend=backend
        )
        return lambda: torch.autograd.grad(loss(*leaves), leaves)

    return run("kiln"), run("inductor")


def _transient_bytes(run: Run) -> int:
    """The peak over the operands and the results."""
    torch.cuda.reset_peak_memory_stats()
    results = run()
    transient = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del results
    return int(transient)


def _checked(case: Case) -> tuple[Run, Run]:
    others = {"mlp": _mlp, "experts": _experts, "fp8_layer": _fp8_layer, "loss": _loss}
    pair = (_plain if case.kind in graphs.LAYOUTS else others.get(case.kind, _fp8_product))(case)
    results = zip(*(run() for run in pair), strict=True)
    errors = [float((x - y).norm() / y.norm()) for x, y in results]
    if not all(error < _TOLERANCE for error in errors):
        raise ValueError(f"kiln differs from its peer by {errors}")
    return pair


def _run(cases: list[Case], lock: Any, barrier: Any) -> list[tuple[str, float]]:
    """Gives the speed-up of each case that works. None is timed until every process is ready."""
    torch._inductor.config.compile_threads = 1
    torch._dynamo.config.automatic_dynamic_shapes = False
    torch._dynamo.config.recompile_limit = 2 * len(cases) + 1
    torch.manual_seed(0)
    pairs, ratios = [], []
    try:
        for case in cases:
            try:
                pairs.append((case, _checked(case)))
            except (RuntimeError, ValueError, kiln.Error) as error:
                print(f"{case}: FAILED: {error}", flush=True)
            torch.cuda.empty_cache()
    finally:
        barrier.wait()
    with lock:
        for case, (ours, theirs) in pairs:
            a, b, c, d = (5e5 * timing.seconds(run, "cuda") for run in (ours, theirs, theirs, ours))
            ratios.append((case.kind, (b + c) / (a + d)))
            times = f"kiln {a + d:.0f}, peer {b + c:.0f} µs: {ratios[-1][1]:.2f}"
            if case.kind == "loss":
                times += (
                    f", in {_transient_bytes(ours) / _transient_bytes(theirs):.2f} of its memory"
                )
            print(f"{case.kind}, {case.model}, {case.sizes}: {times}", flush=True)
        torch.cuda.empty_cache()
    return ratios


def _draw(kind: str, rng: random.Random) -> Iterator[Case]:
    models = SPARSE if kind == "experts" else DENSE
    while True:
        for model in rng.sample(list(models), len(models)):
            sizes: tuple[int, ...] = models[model]
            if kind == "mlp":
                sizes = sizes[:2]
            elif kind == "loss":
                sizes = sizes[0], next(n for x, n in VOCABULARIES.items() if model.startswith(x))
            elif kind != "experts":
                width, hidden, attention = sizes
                sizes = rng.choice(
                    [(width, hidden), (hidden, width), (width, attention), (width, width)]
                )
            yield Case(kind, model, (rng.choice((4096, 6144, 8192, 12288, 16384)), *sizes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--counts", type=int, nargs="+", default=[12], help="cases of each kind, in turn"
    )
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile side by side")
    options = parser.parse_args()
    rng, context = random.Random(options.seed), multiprocessing.get_context("spawn")
    counts = zip(options.kinds, itertools.cycle(options.counts))
    cases = [case for kind, n in counts for case in itertools.islice(_draw(kind, rng), n)]
    shares = [cases[i :: options.jobs] for i in range(min(options.jobs, len(cases)))]
    with context.Manager() as manager, ProcessPoolExecutor(len(shares), context) as pool:
        turns = manager.Lock(), manager.Barrier(len(shares))
        jobs = [pool.submit(_run, share, *turns) for share in shares]
        ratios = [ratio for job in jobs for ratio in job.result()]
    for kind in options.kinds:
        if each := [ratio for name, ratio in ratios if name == kind]:
            print(f"{kind}: geomean {statistics.geometric_mean(each):.3f}, worst {min(each):.3f}")
    sys.exit(len(ratios) < len(cases))


if __name__ == "__main__":
    main()
