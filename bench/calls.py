"""Times what the Python package adds around a kernel: a call, and a compile that hits the disk."""

import argparse
import os
import statistics
import tempfile
import time
import timeit

import torch

import kiln


def scaled_sum(factor):
    g = kiln.GraphBuilder()
    x, y = (g.input(name, "f32", ["n"]) for name in "xy")
    g.output("z", x * factor + y)
    return g.to_dict()


def microseconds(function, calls=2000):
    return 1e6 * statistics.median(timeit.repeat(function, number=calls, repeat=9)) / calls


def time_calls(device):
    x, out = torch.ones(16, device=device), torch.empty(16, device=device)
    kernel = kiln.compile(scaled_sum(2), inputs=[x, x])
    jitted = kiln.jit(lambda x, y: x * 2 + y)
    leaf = x.clone().requires_grad_()
    cases = {
        "torch.add": lambda: torch.add(x, x, alpha=2),
        "kiln, PyTorch tensors": lambda: kernel(x, x),
        "kiln, PyTorch tensors, out=": lambda: kernel(x, x, out=out),
        "kiln.jit, PyTorch tensors": lambda: jitted(x, x),
        "torch.add and its gradient": lambda: torch.add(x, leaf, alpha=2).backward(x),
        "kiln.jit and its gradient": lambda: jitted(leaf, x).backward(x),
    }
    if device == "cpu":
        array = x.numpy()
        cases["kiln, NumPy arrays"] = lambda: kernel(array, array)
        cases["kiln.jit, NumPy arrays"] = lambda: jitted(array, array)
    for name, call in cases.items():
        print(f"{name:30} {microseconds(call):6.2f} us")


def time_disk_hits(device):
    x = torch.ones(16, device=device)
    graphs = [scaled_sum(factor) for factor in range(3, 24)]
    kiln.compile_batch(graphs, inputs=[[x, x]] * len(graphs))
    os.environ["KILN_WORKERS"] = "1"  # A new setting starts a new child, with nothing in memory.
    times = []
    for graph in graphs:
        start = time.perf_counter()
        kernel = kiln.compile(graph, inputs=[x, x])
        times.append(1e3 * (time.perf_counter() - start))
        assert kernel.origin == "disk"
    print(f"{'compile from disk, the first':30} {times[0]:6.2f} ms")
    print(f"{'compile from disk, later':30} {statistics.median(times[1:]):6.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    with tempfile.TemporaryDirectory() as cache:
        os.environ["KILN_CACHE_DIR"] = cache
        time_calls(device)
        time_disk_hits(device)
