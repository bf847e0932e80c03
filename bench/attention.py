"""Times attention's two passes in kiln, beside the fastest of SDPA's backends and FlexAttention.

Shapes are real models' heads, at lengths that the seed draws. kiln is reached as a user would:
through `torch.compile`, of `flex_attention` or, for padding, of SDPA with a dense mask.
"""

import argparse
import contextlib
import functools
import multiprocessing
import random
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import timing
import torch
import torch._inductor.config
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex

# Query heads, key heads and a head's size.
MODELS = {
    "Llama 3.2 1B": (32, 8, 64),
    "Llama 3 8B": (32, 8, 128),
    "GPT-2 medium": (16, 16, 64),
    "Qwen3-30B-A3B": (32, 4, 128),
    "Llama 2 7B": (32, 32, 128),
    "Gemma 2 27B": (32, 16, 128),
}
KINDS = ("causal", "window", "cap", "bias", "documents", "padding")
_TOLERANCE = 2e-2  # In the 2-norm.

type Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
type Times = dict[str, tuple[float, float]]  # Of each form: forward, and backward.


class Case(NamedTuple):
    kind: str
    model: str
    batch: int
    length: int
    device: str


def _forms(case: Case) -> Iterator[tuple[str, Attend]]:
    """kiln's comes first."""
    length, device = case.length, case.device
    documents = (torch.rand(length, device=device) < 6 / length).cumsum(0).int()
    slopes = 0.5 ** torch.linspace(0.25, 8, MODELS[case.model][0], device=device)
    score_mod = {
        "cap": lambda s, b, h, i, j: (s / 50).tanh() * 50,
        "bias": lambda s, b, h, i, j: s + slopes[h] * (j - i),
    }.get(case.kind)
    mask_mod = {
        "window": lambda b, h, i, j: (i >= j) & (i - j < length // 4),
        "documents": lambda b, h, i, j: (i >= j) & (documents[i] == documents[j]),
    }.get(case.kind, lambda b, h, i, j: i >= j)
    blocks = flex.create_block_mask(mask_mod, None, None, length, length, device=device)
    positions = torch.arange(length, device=device)
    dense = None if case.kind == "causal" else mask_mod(0, 0, positions[:, None], positions)

    if case.kind == "padding":  # As Hugging Face's models pass it.
        dense = dense & (
            positions < torch.randint(length // 2, length, [case.batch, 1, 1, 1], device=device)
        )

    def flexed(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return flex.flex_attention(q, k, v, score_mod, blocks, enable_gqa=True)

    def plain(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, dense, 0, dense is None, enable_gqa=True)

    # PyTorch has no gradient of flex_attention on the host.
    is_flex = device == "cuda" and case.kind != "padding"
    yield "kiln", torch.compile(flexed if is_flex else plain, backend="kiln")
    if is_flex and case.kind != "causal":
        yield "flex", torch.compile(flexed)
    for backend in ("CUDNN", "FLASH", "EFFICIENT") if score_mod is None else ():
        yield backend.lower(), sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION"))(plain)


def _run(case: Case, lock: Any, barrier: Any) -> Times:
    heads, groups, size = MODELS[case.model]
    dtype = torch.bfloat16 if case.device == "cuda" else torch.float32
    torch.compiler.reset()
    torch.manual_seed(case.length)
    grad, *operands = (
        torch.randn(case.batch, case.length, n, size, device=case.device, dtype=dtype).transpose(
            1, 2
        )
        for n in (heads, heads, groups, groups)
    )
    operands = [x.requires_grad_() for x in operands]
    forms, ours = {}, None
    try:
        for name, form in _forms(case):
            # A backend of SDPA refuses what it cannot do.
            with contextlib.suppress(*([RuntimeError] if name not in ("kiln", "flex") else [])):
                out = form(*operands)
                got = [x.detach().float() for x in (out, *torch.autograd.grad(out, operands, grad))]
                ours, forms[name] = ours or got, form
                errors = [float((x - y).norm() / y.norm()) for x, y in zip(ours, got, strict=True)]
                if not all(error < _TOLERANCE for error in errors):
                    raise ValueError(f"{case}: kiln differs from {name} by {errors}")
    finally:
        barrier.wait()
    seconds = functools.partial(timing.seconds, device=case.device)

    def both(form: Attend) -> tuple[float, float]:
        out = form(*operands)
        backward = seconds(lambda: torch.autograd.grad(out, operands, grad, retain_graph=True))
        return seconds(lambda: form(*operands)), backward

    with lock:
        return {name: both(form) for name, form in forms.items()}


def _draw(options: argparse.Namespace) -> Iterator[Case]:
    rng = random.Random(options.seed)
    is_gpu = options.device == "cuda"
    for number in range(options.count * len(options.kinds)):
        length = rng.choice(
            (1024, 2048, 3072, 4096, 6144, 8192) if is_gpu else (384, 512, 768, 1024)
        )
        batch = max(rng.choice((8192, 16384)) // length, 1) if is_gpu else 1
        yield Case(
            options.kinds[number % len(options.kinds)],
            rng.choice(list(MODELS)),
            batch,
            length,
            options.device,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=["causal"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=12, help="cases of each kind")
    parser.add_argument("--jobs", type=int, default=1, help="cases that compile side by side")
    options = parser.parse_args()
    if options.device == "cpu" and {"cap", "bias"} & set(options.kinds):
        parser.error("on the host, no peer has the gradient of a changed score")
    cases, context = list(_draw(options)), multiprocessing.get_context("spawn")
    ratios: dict[str, list[list[float]]] = {kind: [] for kind in options.kinds}
    with context.Manager() as manager, ProcessPoolExecutor(options.jobs, context, _start) as pool:
        for first in range(0, len(cases), options.jobs):
            wave = cases[first : first + options.jobs]
            turns = manager.Lock(), manager.Barrier(len(wave))
            for case, job in [(case, pool.submit(_run, case, *turns)) for case in wave]:
                times = {name: (*x, sum(x)) for name, x in job.result().items()}
                ours = times.pop("kiln")
                best = [min(each) for each in zip(*times.values(), strict=True)]
                ratios[case.kind].append([x / y for x, y in zip(best, ours, strict=True)])
                listed = ", ".join(
                    f"{name} {1e6 * x[0]:.0f} + {1e6 * x[1]:.0f}"
                    for name, x in {"kiln": ours, **times}.items()
                )
                print(
                    f"{case.kind}, {case.model}, {case.batch} x {case.length}: {listed} µs",
                    flush=True,
                )
    for kind, rows in ratios.items():
        forward, backward, total = map(statistics.geometric_mean, zip(*rows, strict=True))
        print(f"{kind}: forward {forward:.2f}, backward {backward:.2f}, both {total:.2f}")


def _start() -> None:
    torch._functorch.config.donated_buffer = False  # The backward pass is timed more than once.
    torch._inductor.config.compile_threads = 1


if __name__ == "__main__":
    main()
