"""Kernels and kiln.jit functions under PyTorch's autograd, transforms and tracing."""

import sys
from functools import partial

import pytest
from sample_graphs import axpy

import kiln

torch = pytest.importorskip("torch")
close = torch.testing.assert_close
EPS = 1e-6


def plain_norm(x, w):
    return x * ((x * x).mean(axis=-1, keepdims=True) + EPS).rsqrt() * w


def plain_mlp(x, w):
    return (x @ w).tanh() @ w.mT


norm, mlp = kiln.jit(plain_norm), kiln.jit(plain_mlp)


def leaves(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


def with_gradients(function, *inputs):
    result = function(*inputs)
    return result, torch.autograd.grad(result.sin().sum(), inputs)


def compile_for(device, graph):
    return kiln.compile(graph, target="cuda" if device == "cuda" else "host")


def test_a_function_has_gradients(device):
    x, w, m = leaves(device, [6, 8], [8], [8, 12])
    norm(x, w).sum().backward()
    close((x.grad, w.grad), torch.autograd.grad(plain_norm(x, w).sum(), (x, w)))
    close(with_gradients(mlp, x, m), with_gradients(plain_mlp, x, m), atol=1e-4, rtol=1e-4)
    close(*(with_gradients(lambda w, f=f: f(x.detach(), w), w) for f in (norm, plain_norm)))
    with torch.no_grad():
        assert not norm(x, w).requires_grad


def test_a_kernel_has_gradients(device):
    kernel = compile_for(device, axpy())
    for rows in (2, 5):
        x, y = leaves(device, [rows, 3], [rows, 3])
        ours = with_gradients(lambda x, y: kernel(x, y, scalars=[0.5])[0], x, y)
        close(ours, with_gradients(lambda x, y: 0.5 * x + y, x, y))


def test_gradients_of_gradients(device):
    inputs = leaves(device, [2, 3], [3], dtype=torch.float64)
    assert torch.autograd.gradgradcheck(norm, inputs, fast_mode=True)


def test_a_stopped_gradient_stays_stopped(device):
    def f(x):
        return x * x * x.detach() + (x.round() - x).detach()

    def slopes(function):
        (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.sum(), x)

    (x,) = leaves(device, [5])
    close(slopes(kiln.jit(f)), slopes(f))


def test_an_unused_output_adds_nothing(device):
    x = torch.zeros(3, device=device, requires_grad=True)
    doubled, _, is_zero = kiln.jit(lambda x: (2 * x, x.sqrt(), x == 0))(x)
    doubled.sum().backward()
    assert (x.grad.tolist(), is_zero.dtype) == ([2] * 3, torch.bool)
    assert not kiln.jit(lambda x: x.argmax())(x).requires_grad


def test_a_gradient_that_cannot_be_had_is_an_error(device):
    x, w = leaves(device, [2, 3], [3])
    with pytest.raises(kiln.InvalidError, match="complex"):
        kiln.jit(lambda x: (x, x * 1j))(x)[1].abs().sum().backward()
    with pytest.raises(kiln.InvalidError, match="reads the array w"):
        kiln.jit(lambda x: x * w[0])(x)
    with pytest.raises(kiln.InvalidError, match="needs a gradient"):
        compile_for(device, axpy())(x, x, scalars=[w[0]])
    with pytest.raises(kiln.InvalidError, match="jacrev"):
        torch.autograd.functional.jacobian(norm, (x, w), vectorize=True)
    copy = x.clone()
    result = norm(copy, w)
    copy += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_vmap_loops_over_a_scan(device):
    @kiln.jit
    def running_product(x):
        return kiln.scan(lambda carry, row: (carry * row,) * 2, kiln.full([], 1.0), x)[0]

    (x,) = leaves(device, [2, 5])
    ours = with_gradients(torch.func.vmap(running_product), x)
    close(ours, with_gradients(lambda x: x.cumprod(1), x))


def test_function_transforms(device):
    def per_example(f):
        slopes = torch.func.grad(lambda w, x: f(x, w).sin().sum())
        return torch.func.vmap(slopes, (None, 1))(w, x), torch.func.jacrev(f)(x[0, 0], w)

    x, w = torch.randn(2, 4, 3, device=device), torch.randn(3, device=device)
    close(per_example(norm), per_example(plain_norm))


@pytest.mark.parametrize("backend", ["aot_eager", "kiln"])
def test_torch_compile_takes_the_whole_graph(device, backend):
    kernel = compile_for(device, axpy())

    def model(x, w):
        return kernel(norm(x.cos(), w=w), x, scalars=[2.0])[0]

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    # After the second size, PyTorch's symbol for the rows serves every other.
    with torch._dynamo.config.patch(recompile_limit=2):
        for rows in (4, 6, 7, 9):
            x, w = leaves(device, [rows, 8], [8])
            wanted = with_gradients(lambda x, w: 2 * plain_norm(x.cos(), w) + x, x, w)
            close(with_gradients(compiled, x, w), wanted)


def test_torch_compile_sees_a_change(device, monkeypatch):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w, self.norm = torch.nn.Parameter(torch.randn(8, device=device)), norm

        def forward(self, x):
            return self.norm(x, self.w)

    model, x = Model(), torch.randn(3, 8, device=device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for eps in (1e-6, 4.0):
        monkeypatch.setattr(sys.modules[__name__], "EPS", eps)
        close(compiled(x), plain_norm(x, model.w))


def test_torch_compile_follows_numbers_and_shapes(device):
    def f(x, axis, scale):
        return x.sum(axis) * scale, [sum(row for row in x)]

    jitted = kiln.jit(f)
    compiled = torch.compile(lambda *a: jitted(*a), backend="aot_eager", fullgraph=True)
    for rows, axis, scale in [(2, 0, 0.5), (3, 1, 1.5), (4, 0, 2.5), (4, 0, 3.5)]:
        x = torch.randn(rows, 5, device=device)
        close(compiled(x, axis, scale), f(x, axis, scale))


def test_torch_compile_passes_a_changing_float_at_launch(device):
    def model(x, w, eps):
        return norm(x, w, eps)

    norm = kiln.jit(lambda x, w, eps: x * w / ((x * x).mean() + eps))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    x, w = leaves(device, [3, 8], [8])
    with torch._dynamo.config.patch(recompile_limit=2):
        for eps in (0.1, 0.2, 0.3, 0.4):
            close(*(with_gradients(partial(f, eps=eps), x, w) for f in (compiled, model)))


def test_an_exported_program_trains(device):
    class Model(torch.nn.Module):
        def forward(self, x, w):
            return norm(x, w)

    x, w = leaves(device, [3, 8], [8])
    exported = torch.export.export(Model(), (x.detach(), w.detach())).module()
    close(with_gradients(exported, x, w), with_gradients(plain_norm, x, w))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[:3] * 2 + x[-4:].sum(),
        lambda x: x[-(x.shape[0] // 3) :] * 2,
        lambda x: x * {2: 5}.get(x.shape[0], 1),
        lambda x: x * (2 if isinstance(x.shape[0], int) else 3),
    ],
)
def test_a_dynamic_size_acts_as_an_int(f):
    torch.compiler.reset()
    jitted = kiln.jit(f)
    compiled = torch.compile(lambda x: jitted(x), backend="aot_eager", fullgraph=True)
    for n in (8, 6, 2):
        x = torch.randn(n)
        close(compiled(x), f(x))


def test_a_selective_scan_trains():
    def step(h, a, u, b):
        h = a.sigmoid() * h + u[..., None] * b[:, None]
        return h, (h * b[:, None]).sum(-1)

    @kiln.jit
    def layer(h, a, u, b):
        return kiln.scan(lambda h, u, b: step(h, a, u, b), h, u, b)[0]

    def by_loop(h, a, u, b):
        ys = []
        for rows in zip(u, b, strict=True):
            h, y = step(h, a, *rows)
            ys.append(y)
        return torch.stack(ys)

    shapes = [(2, 40, 8), (40, 8), (35, 2, 40), (35, 2, 8)]
    xs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    close(*(torch.autograd.grad(f(*xs).square().sum(), xs) for f in (layer, by_loop)))
