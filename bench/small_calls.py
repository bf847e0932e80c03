"""Times small calls from Python beside NumPy, PyTorch eager, Inductor and XLA, at drawn sizes.

Each formula is written once, for any array library. A time is the wall time of one call among many,
with one wait for the device at their end.
"""

import argparse
import functools
import math
import os
import random
import statistics
import time
import types

os.environ.setdefault("JAX_CPU_ENABLE_ASYNC_DISPATCH", "0")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import numpy as np
import torch

import kiln

jax.config.update("jax_enable_x64", True)


def rms_norm(xp, x, y, w):
    return x / xp.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6) * w


def gated(xp, x, y, w):
    return xp.tanh(x + w) / (1 + xp.exp(-y))


def softmax(xp, x, y, w):
    weights = xp.exp(x - xp.amax(x, axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def huber(xp, x, y, w):
    gap = abs(x - y)
    return xp.where(gap < 1, 0.5 * gap * gap, gap - 0.5).mean()


def cosine(xp, x, y, w):
    return (x * y).sum(axis=-1) / xp.sqrt((x * x).sum(axis=-1) * (y * y).sum(axis=-1))


def diffuse(xp, x, y, w):
    return x[1:-1, 1:-1] + 0.1 * (x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2])


def standardize(xp, x, y, w):
    centred = x - x.mean(axis=0)
    return centred / xp.sqrt((centred * centred).mean(axis=0) + 1e-5)


def axpy(xp, x, y, w):
    return 0.5 * x + y


def peak(xp, s, p):
    return p[0] * xp.exp(-0.5 * ((s - p[1]) * p[2]) ** 2) + p[3] * xp.exp(-p[4] * s)


def resonance(xp, s, p):
    return p[0] / ((p[1] * p[1] - s) ** 2 + (p[1] * p[2]) ** 2) + p[3] + p[4] * s


def oscillation(xp, s, p):
    return xp.exp(-p[0] * s) * (2 + p[1] * xp.cos(p[2] * s) * 0.5) + p[3] * p[4]


TENSOR_FORMULAS = [rms_norm, gated, softmax, huber, cosine, diffuse, standardize, axpy]
INTENSITIES = [peak, resonance, oscillation]
TERMS = types.SimpleNamespace(exp=kiln.Term.exp, cos=kiln.Term.cos)


def peers(formula, arrays, options):
    """Each peer's function, with the arguments in its own library's arrays."""
    tensors = [torch.tensor(x, device=options.device) for x in arrays]
    eager = functools.partial(formula, torch)
    placed = jax.device_put(arrays, jax.devices(options.device)[0])
    calls = {
        "eager": (eager, tensors),
        "xla": (jax.jit(functools.partial(formula, jax.numpy)), placed),
    }
    if options.device == "cpu":
        calls["numpy"] = functools.partial(formula, np), arrays
    if not options.no_inductor:
        torch.compiler.reset()
        calls["inductor"] = torch.compile(eager, dynamic=False), tensors
    return calls


def tensor_case(formula, draw, options):
    columns = int(2 ** draw.uniform(3, 8))
    rows = max(int(2 ** draw.uniform(8, 14)) // columns, 3)
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=n).astype(np.float32) for n in ([rows, columns],) * 2 + ([columns],)]
    calls = peers(formula, arrays, options)
    calls["kiln"] = kiln.jit(functools.partial(formula, np)), calls["eager"][1]
    return f"{formula.__name__} [{rows}, {columns}]", calls


def event_case(intensity, has_gradient, draw, options):
    rng = np.random.default_rng(0)
    s, p = rng.uniform(0.3, 3, int(2 ** draw.uniform(7, 12))), rng.uniform(0.5, 1.5, 5)

    def nll(xp, s, p):
        return -xp.log(intensity(xp, s, p)).sum()

    def with_gradient(xp, s, p):
        if xp is torch:
            return torch.func.grad_and_value(functools.partial(nll, xp), 1)(s, p)[::-1]
        return jax.value_and_grad(functools.partial(nll, xp), 1)(s, p)

    calls = peers(with_gradient if has_gradient else nll, [s, p], options)
    e = kiln.EventBuilder()
    parameters = e.parameters(len(p))
    term = intensity(TERMS, e.column("s"), parameters)
    e.output("nll", term, "nll")
    if has_gradient:
        e.output("gradient", term, "nll", gradient=parameters)
        calls.pop("numpy", None)
    events = calls["eager"][1][:1]
    calls["kiln"] = functools.partial(kiln.compile(e, inputs=events), scalars=p.tolist()), events
    return f"{intensity.__name__}{' and gradient' * has_gradient} [{len(s)}]", calls


def on_host(result):
    return [np.asarray(x.cpu() if torch.is_tensor(x) else x) for x in jax.tree.leaves(result)]


def microseconds(function, arguments):
    def run(count):
        start = time.perf_counter()
        for _ in range(count):
            result = function(*arguments)
        jax.block_until_ready(result)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    run(3)
    count = math.ceil(0.01 / run(10))
    return 1e6 * statistics.median(run(count) for _ in range(5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-inductor", action="store_true", help="it takes most of the time")
    options = parser.parse_args()
    draw = random.Random(options.seed)
    groups = {
        "kiln.jit": [functools.partial(tensor_case, f) for f in TENSOR_FORMULAS],
        "events": [functools.partial(event_case, f, g) for f in INTENSITIES for g in (False, True)],
    }
    speedups = {group: [] for group in groups}
    for group, cases in groups.items():
        for case in cases:
            title, calls = case(draw, options)
            wanted = on_host(calls["eager"][0](*calls["eager"][1]))
            for function, arguments in calls.values():
                for got, want in zip(on_host(function(*arguments)), wanted, strict=True):
                    np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4)
            times = {name: microseconds(*call) for name, call in calls.items()}
            ours = times.pop("kiln")
            best = min(times, key=times.get)
            speedups[group].append(times[best] / ours)
            theirs = f"{best:>9} {times[best]:7.2f} us"
            print(f"{title:34} {ours:7.2f} us {theirs} {speedups[group][-1]:6.2f}")
    speedups["all"] = [x for group in speedups.values() for x in group]
    for group, values in speedups.items():
        print(
            f"{group:10} geomean {statistics.geometric_mean(values):.2f}, worst {min(values):.2f}"
        )


if __name__ == "__main__":
    main()
