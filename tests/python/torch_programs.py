"""Calls seeded random functions many times, compiled and in eager mode, and compares the two.

python torch_programs.py FIRST:LAST JOB [DEVICE]

A seed gives the same function in every job, and each job calls it with other arguments. So jobs
that share their caches meet each other's traces.
"""

import contextlib
import random
import sys
import warnings

import kiln.torch
import torch
import torch.nn.functional as F

# Each is a line that changes x, a matrix. s is a float, k an integer and count a buffer.
FLOATS = """
x * s; x + s; s - x; x / (s * s + 1); x.clamp(max=s); x.clamp(-abs(s), 2); x.add(x.sin(), alpha=s)
(x.abs() + 1) ** s; F.leaky_relu(x, s); x.masked_fill(x > s, s); x.lerp(x.cos(), s)
torch.where(x > 0, x, s); F.layer_norm(x, x.shape[1:], eps=s * s + 0.1); x + torch.full_like(x, s)
x.addcmul(x, x.cos(), value=s); F.elu(x, s); x * x.shape[1] ** -0.5; x * s if s > 0 else x.sin()
"""
INTEGERS = """
x + k; x * (k % 3); x - x[k % len(x) - len(x)]; x + x[:, k % x.shape[1], None]; x.roll(k, 1)
x.triu(k); x[:, k:] if -x.shape[1] < k < x.shape[1] else x; x[:, :k] if k > 0 else x + k
x + torch.arange(k, k + x.shape[1], device=x.device) % 5; F.pad(x, (abs(k), 1), value=2.0)
x + (x.argmax(1, keepdim=True) + k * 2**40) // 2**39; x.narrow(1, 0, min(abs(k) + 1, x.shape[1]))
"""
SIZES = """
x[:, : -(-x.shape[1] // 4)]; x[:, ::2]; x[:, x.shape[1] // 3 :]; torch.cat([x, x[:, -1:].exp()], 1)
x.repeat(1, 2); x.t().softmax(0).t(); x - x.mean(0); x.cumsum(1) / x.shape[1]; x.flip(1)
torch.cat(x.chunk(2, 1)[::-1], 1); x - x[:, ::3].mean() - x[:, ::4].mean()
x if x.shape[1] % 2 else x + x.reshape(len(x), x.shape[1] // 2, 2).softmax(2).reshape(x.shape)
x if x.numel() % 3 else x * x.reshape(-1, 3).cumsum(1).sin().reshape(len(x), -1)
F.dropout(x.contiguous(), 0.25); x * torch.rand(x.shape, device=x.device)
"""
BUFFERS = """
x * (count / 10); x * (count.sum() + 1).rsqrt(); (x * (count * 0.1)).sin(); (x + count).tanh()
x * count.sin()
"""
WRITES = ["count += 1", "count.mul_(0.5).add_(x.detach().mean().abs())", "graph_break()"]


def expressions(text):
    return [part.strip() for line in text.strip().splitlines() for part in line.split(";")]


def program(seed):
    rng = random.Random(seed)
    kinds = [*rng.choices([FLOATS, INTEGERS, SIZES], k=3), BUFFERS]
    lines = [f"x = {rng.choice(expressions(kind))}" for kind in kinds]
    rng.shuffle(lines)
    for write in rng.sample(WRITES, rng.randrange(3)):
        lines.insert(rng.randrange(1, len(lines) + 1), write)
    lines.append("return x, x @ w[: x.shape[1]]" if rng.random() < 0.5 else "return (x * 2,)")
    return "\n    ".join([f"def function{seed}(x, w, count, s, k):", *lines])


def matrix(rows, columns, layout, device):
    shape = {"dense": (rows, columns), "transposed": (columns, rows)}
    whole = torch.randn(shape.get(layout, (2 * rows, 2 * columns + 1)), device=device)
    views = {
        "dense": lambda x: x,
        "transposed": torch.t,
        "cropped": lambda x: x[1 : rows + 1, -columns:],
        "stepped": lambda x: x[::2, 1::2],
    }
    return views[layout](whole).detach()


def calls(seed, job):
    """Jobs start alike and then drift apart, so a trace is met both where it fits and where not."""
    shared, own = random.Random(seed), random.Random(f"{seed} {job}")
    layouts = shared.choices(["dense", "transposed", "cropped", "stepped"], k=2)
    autocasts = [None, [torch.bfloat16, torch.float16][job % 2]]
    trains = shared.random() < 0.8
    for number in range(8):
        rng = shared if number < 2 else own
        shape = rng.randint(2, 5), rng.randint(6, 30)
        s, k = round(rng.uniform(-2, 2), 3), rng.randint(-5, 5)
        yield shape, layouts[number >= 5], autocasts[number >= 6], trains, s, k


def outcome(function, device, shape, layout, autocast, trains, s, k):
    torch.manual_seed(k)
    x = matrix(*shape, layout, device).requires_grad_(trains)
    w = (torch.randn(512, 3, device=device) / 8).requires_grad_(trains)
    count = torch.tensor([4.0 + k % 3], device=device)
    with torch.autocast(device, autocast) if autocast else contextlib.nullcontext():
        outputs = function(x, w, count, s, k)
    after = count.clone()
    count.data.add_(7)  # As the next forward pass would, and unseen by autograd's checks.
    if trains:
        sum((y * torch.randn(y.shape, device=device)).sum() for y in outputs).backward()
    return outputs, after, x.grad, w.grad, torch.rand(1, device=device)


def check(seed, job, device):
    source, scope = (
        program(seed),
        {"torch": torch, "F": F, "graph_break": torch._dynamo.graph_break},
    )
    exec(compile(source, f"<function {seed}>", "exec"), scope)
    eager = scope[f"function{seed}"]
    compiled = torch.compile(eager, backend="kiln", dynamic=[None, True][seed % 3 == 0])
    for call in calls(seed, job):
        tolerance = 0.03 if call[2] else 2e-4
        try:
            actual, expected = outcome(compiled, device, *call), outcome(eager, device, *call)
            scale = max(1, *(y.abs().max().item() for y in expected[0]))
            torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * scale)
        except Exception as error:
            error.add_note(f"in job {job}, for {call}, of\n{source}")
            raise


if __name__ == "__main__":
    first, last = map(int, sys.argv[1].split(":"))
    warnings.filterwarnings("error", "kiln")  # No region may be refused.
    torch._dynamo.config.recompile_limit = 64
    for seed in range(first, last):
        check(seed, int(sys.argv[2]), (*sys.argv, "cpu")[3])
    regions = sum(graph.regions for graph in kiln.torch.report())
    print(regions, sum(graph.trace.startswith("from") for graph in kiln.torch.report()))
