"""A small write to a large tensor is made in place, unless the old values are still needed."""

import os
import random

import pytest

torch = pytest.importorskip("torch")

import kiln.torch  # noqa: E402
from torch_checks import compiled, outcome  # noqa: E402


@torch.library.custom_op("kiln_writes::put", mutates_args=["cache"])
def put(cache: torch.Tensor, x: torch.Tensor) -> None:
    cache[:, :1] = x


@torch.library.custom_op("kiln_writes::swap", mutates_args=["a", "b"])
def swap(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    a[0], b[0] = b[0].clone(), a[0].clone()
    return a[1] + b[0]


swap.register_fake(lambda a, b: torch.empty_like(a[0]))

# c and d are caches, x is a token, p is its position and k is a number.
WRITES = [
    "c.index_copy_(1, p, x * 2)",
    "c[:, p] = x * 2",
    "c[:, 3:4] = x + 1",
    "c[:, k : k + 1] = x",
    "c[1, 5] = x[0, 0]",
    "c[0][p] = x[1]",
    "c[:, 2::40, 1:3] = 7",
    "c.scatter_(1, p.expand(2, 1, 128), x)",
    "put(c, x * 3)",
]
OTHERS = [
    "c[:, k] += x[:, 0]",
    "c[:, 2:3] = d[:, 3:4]; d[:, p] = x",
    "c[:, 1:3] = c[:, 2:4].clone()",
    "c[:, p] = c[:, :1] * 1",
    "c.mul_(0.5)",
    "c[:, 1:] = d[:, 1:]",
    "d[:, p] = c[:, 3:4]",
    "c.index_put_([p * 0, p], x[0], accumulate=True)",
    "put(c[:, 3:], x)",
    "put(d, c[:, 3:4])",
    "r.append(swap(c, d))",
    "r.append(c * 1)",
    "r.append(c[:, 3].sin() * w)",
    "r.append((c * w).sum(1))",
    "r.append(c[:, :9])",
    "r.append(c.index_copy(1, p, -x))",
    "y = c.index_copy(1, p, x + 5); c.copy_(y); r.append(y)",
    "y = c + 1; put(y, x); r.append(y)",
    "y = torch.zeros_like(c); z = y + 1; put(y, x); r += [y * w, z + y]",
    "y = c.double(); c[:, p] = x; r.append(y + c)",
]


def function_of(lines):
    scope = {"torch": torch, "put": put, "swap": swap}
    body = "\n    ".join(["r = [x * w]", *lines, "return tuple(r)"])
    exec(f"def function(c, d, x, p, k, w):\n    {body}", scope)
    return scope["function"]


def arguments(device, trains=False):
    c, d = (torch.randn(2, 128, 128, device=device) for _ in range(2))
    x, w = torch.randn(2, 1, 128, device=device), torch.randn(128, device=device)
    return [c, d, x, torch.tensor([3], device=device), 4, w.requires_grad_(trains)]


def test_a_token_costs_no_copy_of_its_cache(device):
    function, values = function_of([*WRITES, "r.append(c[:, 3] + 1)"]), arguments(device)
    ours = compiled(function)
    torch.testing.assert_close(outcome(ours, values), outcome(function, values))
    with torch.profiler.profile(profile_memory=True) as profile:
        ours(*values)
    sizes = (max(x.self_cpu_memory_usage, x.self_device_memory_usage, 0) for x in profile.events())
    assert sum(sizes) < values[0].nbytes / 4
    (graph,) = kiln.torch.report()
    writes = (count for (_, why), count in graph.aten_ops.items() if why == "it writes in place")
    assert sum(writes) == len(WRITES)


@pytest.mark.parametrize("seed", range(int(os.getenv("WRITE_SEEDS", "12"))))
def test_random_writes_and_reads(device, seed):
    rng = random.Random(seed)
    lines = [*rng.sample(WRITES, 2), *rng.sample(OTHERS, 3)]
    rng.shuffle(lines)
    function, values = function_of(lines), arguments(device)
    ours = compiled(function, dynamic=seed % 4 == 0)
    actual, expected = outcome(ours, values), outcome(function, values)
    for _ in range(2):
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-5)
        for _, inputs, *_ in (actual, expected):
            inputs[0].zero_()  # This shows which results share its memory.


@pytest.mark.parametrize("first", [0, 1])
def test_a_cache_may_start_anywhere_in_its_storage(device, first):
    lines = ["put(c[:, 3:], x)", "put(c[1], x[0, 0, :1])", "d.unfold(1, 2, 64)[1].fill_(k)"]
    function, (_, _, *rest) = function_of(lines), arguments(device)
    layers, results = torch.randn(2, 2, 2, 128, 128, device=device), []
    for run in (function, compiled(function)):
        results.append(caches := [x.clone() for x in layers])
        for layer in (first, 1 - first):
            run(caches[0][layer], caches[1][layer], *rest)
    torch.testing.assert_close(*results)


def test_a_number_is_read_after_the_write_to_it():
    def function(count, x):
        put(count, x[:1])
        return x * count.item()

    values = [torch.ones(1, 1), torch.arange(2.0, 5.0)]
    torch.testing.assert_close(outcome(compiled(function), values), outcome(function, values))


def test_a_backward_pass_outlasts_the_next_write(device):
    function = function_of(["c[:, p] = x", "r.append((c.clone() * w).sum(1))"])
    gradients = []
    for run in (function, compiled(function)):
        torch.manual_seed(0)
        values = arguments(device, trains=True)
        result = run(*values)[-1]
        values[0].data.zero_()
        result.sum().backward()
        gradients.append(values[-1].grad)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-5)
