"""Starts jobs of several ranks, and prints where each rank's traces came from, as JSON.

python torch_ranks.py FOLDER SCENARIO:RANKS ...

The ranks are forks, which spares each the import of PyTorch. Each compares itself with eager mode.
"""

import json
import multiprocessing
import os
import re
import sys
from datetime import timedelta

import kiln.torch
import torch
import torch.distributed as dist
from kiln.torch import _tracing, backend  # noqa: F401
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel


class Perceptron(torch.nn.Module):
    def __init__(self, width, breaks=False):
        super().__init__()
        torch.manual_seed(0)
        self.up, self.down = (torch.nn.Linear(width, width) for _ in range(2))
        self.breaks = breaks

    def forward(self, x):
        x = self.up(x).sin()
        if self.breaks:
            torch._dynamo.graph_break()
        return self.down(x)


def compare(ours, theirs, x):
    def step(model, run):
        y = run(x)
        y.square().mean().backward()
        return y, [getattr(w.grad, "to_local", w.grad.detach)() for w in model.parameters()]

    torch.testing.assert_close(
        step(ours, torch.compile(ours, backend="kiln")), step(theirs, theirs)
    )


def alone(rank):
    compare(*(Perceptron(8, breaks=True) for _ in range(2)), torch.ones(4, 8) * rank)


def data_parallel(rank):
    """Its buckets split the graph."""
    wrap = torch.nn.parallel.DistributedDataParallel
    compare(*(wrap(Perceptron(512), bucket_cap_mb=1) for _ in range(2)), torch.ones(4, 512) + rank)


def tensor_parallel(rank):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    styles = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
    models = [parallel.parallelize_module(Perceptron(8), mesh, styles) for _ in range(2)]
    compare(*models, torch.ones(4, 8))


def overlapped(rank):
    def function(x, y):
        total = torch.distributed._functional_collectives.all_reduce(x * 2, "sum", dist.group.WORLD)
        turned, other = total.t(), y.cos()
        return turned + other, other

    inputs = torch.ones(200, 200) * rank, torch.randn(200, 200)
    torch.testing.assert_close(torch.compile(function, backend="kiln")(*inputs), function(*inputs))
    calls = re.findall(r"= _\w*?(kernel|all_reduce|wait)", kiln.torch.report()[0].source)
    assert calls == ["kernel", "all_reduce", "kernel", "wait", "kernel"], calls


def run_rank(scenario, rank, count, meeting):
    torch.set_num_threads(1)  # Or autograd's threads race to make the pool that a fork has lost.
    if scenario != "alone":
        options = {"rank": rank, "world_size": count, "timeout": timedelta(minutes=2)}
        dist.init_process_group("gloo", init_method=f"file://{meeting}", **options)
    globals()[scenario](rank)
    if dist.is_initialized():
        dist.destroy_process_group()
    return [graph.trace for graph in kiln.torch.report() if graph.trace]


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(1))  # For its imports.
    for number, job in enumerate(sys.argv[2:]):
        scenario, count = job.split(":")
        ranks = [
            (scenario, rank, int(count), f"{sys.argv[1]}/{number}") for rank in range(int(count))
        ]
        with multiprocessing.get_context("fork").Pool(len(ranks), maxtasksperchild=1) as pool:
            # A pool would wait for ever for a rank that has died.
            stories = pool.starmap_async(run_rank, ranks, chunksize=1).get(timeout=300)
            print(json.dumps(stories), flush=True)
