"""Times a selective scan's two passes in kiln, beside the fastest form that Inductor compiles.

Each form has the step size's softplus, the skip and the gate around its scan. Shapes are real
models' widths, at lengths that the seed draws. kiln's is the plain recurrence, under `kiln.jit`.
"""

import argparse
import functools
import multiprocessing
import random
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import timing
import torch
import torch._inductor.config
from torch import Tensor
from torch._higher_order_ops import associative_scan
from torch._inductor.output_code import CompiledFxGraph

import kiln

# Channels, a head's channels, the state's size and the groups of B and C. Mamba has a decay for
# each channel and state, and Mamba-2 one for each head.
MAMBA = {
    "Mamba 130M": (1536, 1, 16, 1),
    "Mamba 370M": (2048, 1, 16, 1),
    "Mamba 790M": (3072, 1, 16, 1),
    "Hymba 1.5B": (3200, 1, 16, 1),
    "Mamba 1.4B": (4096, 1, 16, 1),
    "Mamba 2.8B": (5120, 1, 16, 1),
    "Zamba 7B": (7424, 1, 16, 1),
    "Jamba": (8192, 1, 16, 1),
}
MAMBA_2 = {
    "Mamba-2 370M": (2048, 64, 128, 1),
    "Mamba-2 2.7B": (5120, 64, 128, 1),
    "Zamba2 1.2B": (4096, 64, 128, 1),
    "Zamba2 2.7B": (5120, 64, 64, 1),
    "Nemotron-H 8B": (8192, 64, 128, 8),
}
MODELS = MAMBA | MAMBA_2
_TOLERANCE = 3e-2  # In the 2-norm.
_GPU = multiprocessing.get_context("fork").RLock()


class Case(NamedTuple):
    model: str
    batch: int
    length: int
    device: str


def _mamba_step(h: Any, a: Any, u: Any, dt: Any, b: Any, c: Any) -> Any:
    h = (dt[..., None] * a).exp() * h + (dt * u)[..., None] * b[..., None, :]
    return h, (h * c[..., None, :]).sum(-1)


def _recurrence(u: Any, dt: Any, b: Any, c: Any, a: Any) -> Any:
    def step(h: Any, *rows: Any) -> Any:
        return _mamba_step(h, a, *rows)

    start = kiln.full([u.shape[0], *u.shape[2:], b.shape[-1]], 0.0, "f32")
    return kiln.scan(step, start, u, dt, b, c, axis=1)[0]


def _affine_scan(a: Tensor, b: Tensor, dim: int, reverse: bool = False) -> Tensor:
    def compose(x: Any, y: Any) -> Any:
        return x[0] * y[0], y[0] * x[1] + y[1]

    mode = "pointwise" if a.is_cuda else "generic"
    states: Tensor = associative_scan(compose, (a, b), dim, reverse, mode)[1]
    return states


def _shifted(x: Tensor, dim: int, by: int) -> Tensor:
    pads = [0, 0] * (x.ndim - 1 - dim) + [by, -by]
    return torch.nn.functional.pad(x, pads)


class _States(torch.autograd.Function):
    """h = a h + b, whose gradient is one scan the other way."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, dim: int) -> Tensor:
        h = _affine_scan(a, b, dim)
        ctx.save_for_backward(a, h)
        ctx.dim = dim
        return h

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        a, h = ctx.saved_tensors
        adjoint = _affine_scan(_shifted(a, ctx.dim, -1), grad, ctx.dim, reverse=True)
        return adjoint * _shifted(h, ctx.dim, 1), adjoint, None


def _scan(u: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor) -> Any:
    h = _States.apply((dt[..., None] * a).exp(), (dt * u)[..., None] * b[:, :, None], 1)
    return (h * c[:, :, None]).sum(-1)


def _scan_along_memory(u: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor) -> Any:
    u, dt, b, c = (x.mT.contiguous() for x in (u, dt, b, c))
    h = _States.apply((dt[:, :, None] * a[..., None]).exp(), (dt * u)[:, :, None] * b[:, None], 3)
    return (h * c[:, None]).sum(2).mT


def _unrolled(chunk: int, u: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor) -> Tensor:
    """Each chunk's steps are written out and fuse. Only the chunks' own states are scanned."""
    rows = list(zip(*(x.unflatten(1, (-1, chunk)).unbind(2) for x in (u, dt, b, c)), strict=True))
    h: Any = 0
    for row in rows:
        h, _ = _mamba_step(h, a, *row)
    decay = (dt.unflatten(1, (-1, chunk)).sum(2)[..., None] * a).exp()
    h, ys = _shifted(_States.apply(decay, h, 1), 1, 1), []
    for row in rows:
        h, y = _mamba_step(h, a, *row)
        ys.append(y)
    return torch.stack(ys, 2).flatten(1, 2)


def _products(chunk: int, u: Tensor, dt: Tensor, b: Tensor, c: Tensor, a: Tensor) -> Tensor:
    """Mamba-2's dual form, in which a chunk's steps are matrix products of bf16."""

    def narrow(x: Tensor) -> Tensor:
        return x.bfloat16() if x.is_cuda else x

    def decays(totals: Tensor) -> Tensor:
        is_later = torch.ones(2 * totals.shape[-1:], dtype=torch.bool, device=u.device).tril()
        return (totals[..., None] - totals[..., None, :]).where(is_later, -torch.inf).exp()

    # Batch, chunk, group, head, step, and then a channel or a state.
    u, dt, b, c = (x.unflatten(1, (-1, chunk)).movedim(2, -2) for x in (u, dt, b, c))
    x, totals, b, c = u * dt, (dt * a).cumsum(-2), narrow(b), narrow(c)
    within = narrow((c @ b.mT) * decays(totals[..., 0])) @ narrow(x)
    ends = totals[..., -1:, :]
    own = torch.einsum("bzghtp,bzgtn->bghzpn", narrow(x * (ends - totals).exp()), b[:, :, :, 0])
    passing = decays(ends[..., 0, 0].movedim(1, -1).cumsum(-1))
    states = (narrow(_shifted(passing, 3, 1)) @ own.flatten(-2)).view_as(own)
    across = torch.einsum("bghzpn,bzgtn->bzghtp", states, c[:, :, :, 0]) * totals.exp()
    return (within + across).movedim(-2, 2).flatten(1, 2)


_FORMS: dict[str, tuple[Any, Callable[..., Any]]] = {
    "kiln": (MODELS, _recurrence),
    "scan": (MAMBA, _scan),
    "scan_along_memory": (MAMBA, _scan_along_memory),
    **{f"unrolled_{n}": (MAMBA, functools.partial(_unrolled, n)) for n in (4, 8)},
    **{f"products_{n}": (MAMBA_2, functools.partial(_products, n)) for n in (64, 128)},
}


def _layer(name: str) -> Callable[..., Any]:
    scan = _FORMS[name][1]
    cast: Any = kiln.Value.astype if name == "kiln" else Tensor.to

    def layer(u: Any, dt: Any, b: Any, c: Any, z: Any, a: Any, skip: Any, bias: Any) -> Any:
        dtype = u.dtype
        u, dt, b, c, z = (cast(x, a.dtype) for x in (u, dt, b, c, z))
        y = scan(u, (dt + bias).exp().log1p(), b, c, a)
        return cast((y + u * skip) * (z * z.sigmoid()), dtype)

    return kiln.jit(layer) if name == "kiln" else torch.compile(layer, dynamic=False)


def _operands(case: Case) -> list[Tensor]:
    """The output's gradient comes last."""
    width, head, size, groups = MODELS[case.model]
    dtype = torch.bfloat16 if case.device == "cuda" else torch.float32
    channels, steps, states, decays = [width], [width], [size], [width, size]
    if case.model in MAMBA_2:
        heads = [groups, width // head // groups]
        channels, steps, states = [*heads, head], [*heads, 1], [groups, 1, size]
        decays = [*heads, 1, 1]
    torch.manual_seed(case.length)
    with torch.device(case.device):
        *rows, grad = (
            torch.randn(case.batch, case.length, *shape, dtype=dtype)
            for shape in (channels, steps, states, states, channels, channels)
        )
        weights = [-1 - 15 * torch.rand(decays), torch.randn(steps), torch.randn(steps) - 4]
    return [x.requires_grad_() for x in rows + weights] + [grad]


def _alone(call: Callable[..., Any]) -> Callable[..., Any]:
    def locked(*arguments: Any) -> Any:
        with _GPU:
            result = call(*arguments)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch.cuda.empty_cache()
            return result

    return locked


def _run(job: tuple[Case, str]) -> tuple[Case, str, list[float], list[Any]]:
    """The two passes' times, and a sample of each result."""
    case, name = job
    layer, (*operands, grad) = _layer(name), _operands(case)
    # Forms compile side by side, but Inductor tunes its kernels as they first run.
    unlocked = CompiledFxGraph.__call__
    CompiledFxGraph.__call__ = _alone(unlocked)  # type: ignore[method-assign]
    out = layer(*operands)
    results = [out.detach(), *torch.autograd.grad(out, operands, grad)]
    CompiledFxGraph.__call__ = unlocked  # type: ignore[method-assign]
    samples = [x.flatten()[:: x.numel() // 4096 | 1].float().cpu().numpy() for x in results]

    def measure() -> list[float]:
        forward = timing.seconds(lambda: layer(*operands), case.device)
        both = timing.seconds(
            lambda: torch.autograd.grad(layer(*operands), operands, grad), case.device
        )
        return [forward, both - forward]

    return case, name, _alone(measure)(), samples


def _draw(seed: int, count: int, device: str) -> Iterator[Case]:
    rng = random.Random(seed)
    for number in range(count):
        length = rng.choice((1024, 2048, 4096) if device == "cuda" else (256, 512))
        batch = rng.choice((4096, 8192, 16384)) // length if device == "cuda" else 1
        yield Case(rng.choice(list(MAMBA_2 if number % 3 == 2 else MAMBA)), batch, length, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--forms", nargs="+", choices=list(_FORMS)[1:], default=list(_FORMS)[1:])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--count", type=int, default=6, help="cases for each seed")
    parser.add_argument("--jobs", type=int, default=1, help="forms that compile side by side")
    options = parser.parse_args()
    torch._inductor.config.compile_threads = 1
    cases = [x for seed in options.seeds for x in _draw(seed, options.count, options.device)]
    names = [*options.forms, "kiln"]
    jobs = [(case, name) for name in names for case in cases if case.model in _FORMS[name][0]]
    found: dict[Case, dict[str, Any]] = {case: {} for case in cases}
    with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=1) as pool:
        for case, name, times, samples in pool.imap_unordered(_run, jobs):
            found[case][name] = times, samples
            passes = " + ".join(f"{1e6 * x:.0f}" for x in times)
            print(f"{case.model}, {case.batch} x {case.length}: {name} {passes} µs", flush=True)
    ratios = {}
    for case, forms in found.items():
        ours, samples = forms.pop("kiln")
        for name, (_, theirs) in forms.items():
            pairs = zip(samples, theirs, strict=True)
            errors = [float((((x - y) ** 2).sum() / (y**2).sum()) ** 0.5) for x, y in pairs]
            if not all(error < _TOLERANCE for error in errors):
                raise ValueError(f"{case}: kiln differs from {name} by {errors}")
        if forms:
            ratios[case] = min(sum(times) for times, _ in forms.values()) / sum(ours)
    for family, models in {"Mamba": MAMBA, "Mamba-2": MAMBA_2, "all": MODELS}.items():
        if each := [ratio for case, ratio in ratios.items() if case.model in models]:
            mean = statistics.geometric_mean(each)
            print(f"{family}: both passes {mean:.2f}, from {min(each):.2f} to {max(each):.2f}")


if __name__ == "__main__":
    main()
