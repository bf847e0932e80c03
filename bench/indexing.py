#!/usr/bin/env python3
"""Times sorts and scatters against PyTorch eager, and checks that the results agree."""

import argparse
import fnmatch
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

import kiln

DTYPES = {
    torch.float32: "f32",
    torch.float64: "f64",
    torch.bfloat16: "bf16",
    torch.int32: "i32",
    torch.int64: "i64",
}


@dataclass
class Case:
    inputs: Sequence[torch.Tensor]
    graph: Callable[..., Sequence[kiln.Value]]
    eager: Callable[..., Sequence[torch.Tensor]]


def values(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.randn(shape).to(dtype) if dtype.is_floating_point else torch.randint(2**30, shape)


def sort(shape: Sequence[int], dtype: torch.dtype = torch.float32, axis: int = -1) -> Case:
    return Case(
        [values(dtype, *shape)],
        lambda x: [x.sort(axis), x.argsort(axis)],
        lambda x: torch.sort(x, dim=axis, stable=True),
    )


def embedding_gradient(rows: int, width: int, count: int, spread: str = "uniform") -> Case:
    ids = {
        "uniform": torch.randint(rows, [count]),
        "zipf": (rows ** torch.rand(count)).long() - 1,
        "equal": torch.full([count], rows // 2),
    }[spread]
    return Case(
        [ids, values(torch.bfloat16 if ids.is_cuda else torch.float32, count, width)],
        lambda ids, x: [x.builder.const(0, "f32", [rows, width]).index_add(ids, x.cast("f32"), 0)],
        lambda ids, x: [torch.zeros(rows, width).index_add_(0, ids, x.float())],
    )


def scatter(kind: str, dtype: torch.dtype, lines: int, extent: int, count: int) -> Case:
    index = torch.randint(extent, [lines, count])
    if kind == "assign":  # Among repeats, eager's winner is unspecified.
        index = torch.rand(lines, extent).argsort()[:, :count].contiguous()
    eager = {
        "assign": torch.scatter,
        "add": torch.scatter_add,
        "max": partial(torch.scatter_reduce, reduce="amax"),
    }[kind]
    return Case(
        [values(dtype, lines, extent), index, values(dtype, lines, count)],
        lambda base, index, x: [base.op("scatter", index, x, axis=1, kind=kind)],
        lambda base, index, x: [eager(base, 1, index, x)],
    )


def cases(on_gpu: bool) -> Iterator[tuple[str, Callable[[], Case]]]:
    n = 1 << (24 if on_gpu else 20)
    for length in (8, 64, 128, 1024, 4096, 32768, n):
        yield f"sort f32 {n // length}x{length}", partial(sort, [n // length, length])
    yield "sort f32 1x50000", partial(sort, [50000])
    yield f"sort f32 1024x{n // 1024} axis 0", partial(sort, [1024, n // 1024], axis=0)
    for dtype in (torch.bfloat16, torch.int64):
        yield f"sort {DTYPES[dtype]} 1x{n}", partial(sort, [n], dtype)

    large = (32000, 2048, 32768) if on_gpu else (4096, 1024, 4096)
    for size in ((512, 512, 128), large, (n // 128, 64, n // 16)):
        for spread in ("uniform", "zipf", "equal"):
            yield f"index_add {size} {spread}", partial(embedding_gradient, *size, spread)

    dense = [(1, 256, n), (1, n // 16, n), (n // 256, 256, 256)]
    sparse = [(n // 8192, 8192, 1), (n // 8192, 8192, 64), (1, n, n // 64)]
    for kind, dtype, sizes in (
        ("add", torch.float32, dense + sparse),
        ("add", torch.int64, dense),
        ("max", torch.float32, dense),
        ("assign", torch.float32, dense[2:] + sparse),
    ):
        for size in sizes:
            yield f"scatter {kind} {DTYPES[dtype]} {size}", partial(scatter, kind, dtype, *size)


def microseconds(call: Callable[[], object], on_gpu: bool) -> float:
    """The median of five batches, each of about 10 ms or one call."""

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        if on_gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls

    batch(1)
    calls = max(int(0.01 / batch(1)), 1)
    return statistics.median(batch(calls) for _ in range(5)) * 1e6


def measure(name: str, case: Case, on_gpu: bool) -> bool:
    graph = kiln.GraphBuilder()
    inputs = [graph.input(f"x{i}", DTYPES[x.dtype], x.shape) for i, x in enumerate(case.inputs)]
    for i, output in enumerate(case.graph(*inputs)):
        graph.output(f"y{i}", output)
    start = time.perf_counter()
    kernel = kiln.compile(graph, target="cuda" if on_gpu else "host")
    compile_ms = (time.perf_counter() - start) * 1e3
    calls = partial(kernel, *case.inputs), partial(case.eager, *case.inputs)
    tolerance = 0 if name.startswith("sort") else 1e-4
    agrees = all(
        (got - want).abs().max() <= tolerance * want.abs().max()
        for got, want in zip(calls[0](), calls[1](), strict=True)
    )
    ours, theirs = (microseconds(call, on_gpu) for call in calls)
    print(
        f"{name:44}{ours:10.1f}{theirs:10.1f}{theirs / ours:9.2f}{compile_ms:11.0f}",
        "" if agrees else "WRONG",
        flush=True,
    )
    return agrees


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", default="*", help="a pattern for the cases' names")
    options = parser.parse_args()
    torch.set_default_device(options.device)
    torch.manual_seed(0)
    on_gpu = options.device == "cuda"
    print(f"{'':44}{'kiln us':>10}{'eager us':>10}{'speed-up':>9}{'compile ms':>11}")
    chosen = [(name, make) for name, make in cases(on_gpu) if fnmatch.fnmatch(name, options.only)]
    return sum(not measure(name, make(), on_gpu) for name, make in chosen)


if __name__ == "__main__":
    raise SystemExit(main())
