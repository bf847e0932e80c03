"""Times the backward graphs that `kiln.grad` makes against ones written by hand.

The hand-written norms are the yardstick's, and are given the forward pass's mean and rstd. The
hand-written softmax is given its result. The derived graphs work those out again from x.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

import kiln

sys.path.insert(0, str(Path(__file__).parent / "yardstick"))
import graphs

EPS = 1e-5
type Launch = Callable[[], tuple[torch.Tensor, ...]]


def derived(formula: Callable[..., kiln.Value], names: str, dtype: str, cols: int) -> Any:
    g = kiln.GraphBuilder()
    wrt = names.split()
    inputs = [g.input(name, dtype, ["rows", cols] if name == "x" else [cols]) for name in wrt]
    g.output("y", formula(*(value.cast("f32") for value in inputs)).cast(dtype))
    return kiln.grad(g, wrt)


def rms_norm(x: kiln.Value, w: kiln.Value) -> kiln.Value:
    return x * (x.sqr().mean(-1, keepdim=True) + EPS).rsqrt() * w


def layer_norm(x: kiln.Value, w: kiln.Value, b: kiln.Value) -> kiln.Value:
    return rms_norm(x - x.mean(-1, keepdim=True), w) + b


def spelled_softmax(x: kiln.Value) -> kiln.Value:
    weights = (x - x.max(-1, keepdim=True)).exp()
    return weights / weights.sum(-1, keepdim=True)


def softmax_backward(dtype: str, cols: int) -> kiln.GraphBuilder:
    g = kiln.GraphBuilder()
    y, dy = (g.input(name, dtype, ["rows", cols]) for name in ("y", "dy"))
    g.output("dx", y.op("fused", dy, kind="softmax_last_dim_backward"))
    return g


def launcher(graph: Any, *tensors: torch.Tensor) -> Launch:
    kernel = kiln.compile(graph, inputs=tensors)
    outputs = kernel(*tensors)
    return lambda: kernel(*tensors, out=outputs)


def pairs(device: str, rows: int, cols: int) -> Iterator[tuple[str, Launch, Launch]]:
    name, dtype = ("bf16", torch.bfloat16) if device == "cuda" else ("f32", torch.float32)
    x, dy = torch.randn(2, rows, cols, device=device, dtype=dtype)
    w, b = torch.randn(2, cols, device=device, dtype=dtype)
    variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
    yield (
        "rms_norm",
        launcher(derived(rms_norm, "x w", name, cols), x, w, dy),
        launcher(
            graphs.rmsnorm_bwd(name, rows, cols), dy, x, w, (variance + mean**2 + EPS).rsqrt()
        ),
    )
    yield (
        "layer_norm",
        launcher(derived(layer_norm, "x w b", name, cols), x, w, b, dy),
        launcher(graphs.layernorm_bwd(name, rows, cols), dy, x, w, mean, (variance + EPS).rsqrt()),
    )
    by_hand = launcher(softmax_backward(name, cols), x.softmax(-1), dy)
    yield "softmax", launcher(derived(kiln.Value.softmax, "x", name, cols), x, dy), by_hand
    yield "spelled softmax", launcher(derived(spelled_softmax, "x", name, cols), x, dy), by_hand


def milliseconds(launch: Launch, device: str) -> float:
    calls = 20 if device == "cuda" else 3
    start = time.perf_counter()
    for _ in range(calls):
        launch()
    torch.get_device_module(device).synchronize()
    return 1e3 * (time.perf_counter() - start) / calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--cols", type=int, default=4096)
    options = parser.parse_args()
    print(f"{'backward of':16} {'derived ms':>10} {'by hand ms':>10} {'ratio':>6}")
    for name, *launches in pairs(options.device, options.rows, options.cols):
        for ours, theirs in zip(*(launch() for launch in launches), strict=True):
            error = (ours - theirs).float().norm() / theirs.float().norm()
            assert error < (1e-4 if ours.dtype == torch.float32 else 2e-2), (name, error)
        # They take turns, so that a change in the machine's load falls on both.
        rounds = [[milliseconds(launch, options.device) for launch in launches] for _ in range(15)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:16} {ours:10.3f} {theirs:10.3f} {ours / theirs:6.2f}")


if __name__ == "__main__":
    main()
