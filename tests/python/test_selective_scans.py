"""Scans whose steps fold the carry: their results and gradients, and that no state is stored."""

import re

import numpy as np
import pytest

import kiln


def mamba(h, a, u, dt, b, c):
    h = np.exp(dt[..., None] * -a) * h + (dt * u)[..., None] * b[:, None]
    return h, (h * c[:, None]).sum(-1)


def by_products(h, a, u, dt, b, c):
    h = np.exp(-a * dt[..., None]) * h + u[..., None] @ b[:, None]
    return h, (h @ c[..., None])[..., 0]


def delta_rule(h, a, u, dt, b, c):
    miss = (u - (h * b[:, None]).mean(-1)) * dt
    h = h * a + miss[..., None] * b[:, None]
    return h, (h * c[:, None]).sum(-1)


def over_channels(h, a, u, dt, b, c):
    return h * a + (u * dt)[..., None] * b[:, None], (h * c[:, None]).sum(1).sum(1)[:, None]


STEPS = [mamba, by_products, delta_rule, over_channels]
NAMES = ["h", "a", "u", "dt", "b", "c"]
SYMBOLS = ["batch", "time", "width", "size"]


def shapes(batch, time, width, size):
    rows = [[batch, time, n] for n in (width, width, size, size)]
    return [[batch, width, size], [width, size], *rows]


def graph_of(step, sizes):
    g = kiln.GraphBuilder()
    h, a, *xs = (g.input(n, "f32", shape) for n, shape in zip(NAMES, shapes(*sizes), strict=True))
    y, last = g.scan(lambda h, *rows: step(h, a, *rows), h, xs, axis=1)
    g.output("y", y * np.tanh(xs[0]))
    g.output("last", last)
    return g


def by_loop(step, h, a, *xs):
    y = np.zeros(xs[0].shape, np.result_type(h, a, *xs))
    for t in range(y.shape[1]):
        h, y[:, t] = step(h, a, *(x[:, t] for x in xs))
    return y * np.tanh(xs[0]), h


def check(backend, step, sizes, declared=None):
    g, random = graph_of(step, declared or sizes), np.random.default_rng(0)
    forward, backward = (kiln.compile(x, backend.target) for x in (g, kiln.grad(g, NAMES)))
    for each in [sizes] if declared is None else [sizes, (2, 0, *sizes[2:]), (1, 1, 1, sizes[3])]:
        xs = [random.random(shape, np.float32) for shape in shapes(*each)]
        expected = by_loop(step, *(x.astype(float) for x in xs))
        for y, want in zip(forward(*map(backend.put, xs)), expected, strict=True):
            np.testing.assert_allclose(backend.get(y), want, 2e-5, 1e-5)
        seeds = [random.standard_normal(y.shape, np.float32) for y in expected]
        for i, grad in enumerate(map(backend.get, backward(*map(backend.put, xs + seeds)))):
            # An imaginary step gives the slope along it, with no difference to round.
            moved, way = [x.astype(float) for x in xs], random.standard_normal(grad.shape)
            moved[i] = moved[i] + 1e-30j * way
            ys = by_loop(step, *moved)
            slope = sum((y.imag * seed).sum() for y, seed in zip(ys, seeds, strict=True)) * 1e30
            assert abs((grad * way).sum() - slope) <= 1e-4 * np.linalg.norm(grad), NAMES[i]


@pytest.mark.parametrize("step", STEPS)
def test_results_and_gradients(backend, step):
    check(backend, step, (2, 37, 45, 12))


@pytest.mark.parametrize("sizes", [(2, 32, 64, 16), (1, 5, 3, 300), (1, 3, 16_000, 16)], ids=str)
def test_whole_blocks_split_rows_and_large_tiles(backend, sizes):
    check(backend, mamba, sizes)


@pytest.mark.parametrize(
    ("step", "declared"), [(mamba, SYMBOLS), (delta_rule, [*SYMBOLS[:3], 20])], ids=["all", "three"]
)
def test_symbolic_lengths(backend, step, declared):
    check(backend, step, (2, 19, 70, 20), declared)


@pytest.mark.parametrize("target", ["host:x86-64-v3", "cuda:sm_90"])
@pytest.mark.parametrize("step", STEPS)
def test_no_kernel_moves_the_states(target, step):
    sizes = (8, 1024, 2048, 32)
    g, states = graph_of(step, sizes), 4 * np.prod(sizes)
    for graph, share in [(g, 0.2), (kiln.grad(g, NAMES), 0.7)]:
        text = kiln.explain(graph, target)
        assert max(map(int, re.findall(r"moves (\d+) bytes", text))) < share * states
        assert "steps" in text


def test_heads_with_time_along_memory(backend):
    """The sum merges the heads with their channels, and the scan runs backwards."""
    batch, heads, width, size, time = 2, 3, 8, 16, 21
    random, g = np.random.default_rng(0), kiln.GraphBuilder()
    leads = [(batch, heads, width, 1), (batch, heads, 1, 1), (batch, 1, 1, size)]
    xs = [random.integers(-1, 2, (*lead, time), np.int32) for lead in leads]

    def step(h, u, gate, b):
        h = h * gate + u * b
        return h, (h * b).reshape([batch, heads * width, size]).sum(-1)

    rows = [g.input(f"x{i}", "i32", x.shape) for i, x in enumerate(xs)]
    h = np.zeros((batch, heads, width, size), np.int32)
    g.output("y", g.scan(step, g.const(0, "i32", h.shape), rows, axis=-1, reverse=True)[0])
    expected = np.empty((batch, heads * width, time), np.int64)
    for t in reversed(range(time)):
        h, expected[..., t] = step(h, *(x[..., t] for x in xs))
    assert "steps tile" in kiln.explain(g, "cuda:sm_90")
    (y,) = kiln.compile(g, backend.target)(*map(backend.put, xs))
    np.testing.assert_array_equal(backend.get(y), expected)


def test_a_narrow_product_feeds_the_steps(backend):
    g = kiln.GraphBuilder()
    x, w, b = (
        g.input(*each)
        for each in [("x", "f16", [9, 64]), ("w", "f16", [64, 192]), ("b", "f16", [9, 4])]
    )

    def step(h, u, b):
        h = h * 0.5 + u.unsqueeze(1) * b
        return h, h.sum(1)

    g.output("y", g.scan(step, g.input("h", "f16", [192, 4]), (x @ w, b))[0])
    random = np.random.default_rng(0)
    shapes = (9, 64), (64, 192), (9, 4), (192, 4)
    arrays = [random.standard_normal(shape).astype(np.float16) for shape in shapes]
    (got,) = kiln.compile(g, backend.target)(*map(backend.put, arrays))
    x, w, b, h = (each.astype(np.float64) for each in arrays)
    want = [(h := h * 0.5 + u[:, None] * row).sum(1) for u, row in zip(x @ w, b, strict=True)]
    np.testing.assert_allclose(backend.get(got), want, atol=0.2)
