"""Equal formulas take equal passes, and a costly value is not computed many times over."""

import re

import numpy as np
import pytest

import kiln
from tests.reference.cases import random_case

TARGETS = ["host:x86-64-v3", "cuda:sm_90"]


def exponentials(x):
    return (x - x.max(-1, True)).exp()


def logsumexp(x):
    highest = x.max(-1, True)
    shift = highest.masked_fill(highest.abs() == float("inf"), 0)
    return (x - shift).exp().sum(-1, True).log() + shift


def norm(x, mean):
    return (d := x - mean) * ((d * d).mean(-1, True) + 1e-5).rsqrt()


def variance_by_rows(x, n):
    mean = x.reshape([4, n // 8, 8]).sum([1, 2]).reshape([4, 1]) / n
    return (mean - x).sqr().mean(-1)


# Each is a spelling, and the op or plain formula that it should cost as much as.
SPELLINGS = {
    "quotient": (lambda x, n: (e := exponentials(x)) / e.sum(-1, True), lambda x: x.softmax()),
    "reciprocal": (
        lambda x, n: (e := exponentials(x)) * e.sum(-1, True).recip(),
        lambda x: x.softmax(),
    ),
    "log-softmax": (lambda x, n: x - logsumexp(x), lambda x: x.log_softmax()),
    "scaled sum": (
        lambda x, n: norm(x, x.sum(-1, True) * (1 / n)),
        lambda x: norm(x, x.mean(-1, True)),
    ),
    "sum of shares": (
        lambda x, n: norm(x, (x / n).sum(-1, True)),
        lambda x: norm(x, x.mean(-1, True)),
    ),
    "wide mean": (
        lambda x, n: norm(x, x.cast("f64").mean(-1, True).cast("f32")),
        lambda x: norm(x, x.mean(-1, True)),
    ),
    "reshaped": (variance_by_rows, lambda x: (x - x.mean(-1, True)).sqr().mean(-1)),
}


def graph_of(formula, shape):
    g = kiln.GraphBuilder()
    g.output("y", formula(g.input("x", "f32", shape)))
    return g


def bytes_moved(formula, shape, target):
    text = kiln.explain(graph_of(formula, shape), target)
    return sum(map(int, re.findall(r"moves (\d+) bytes", text)))


def run(backend, formula, x, shape=None):
    kernel = kiln.compile(graph_of(formula, shape or x.shape), backend.target)
    return backend.get(kernel(backend.put(x))[0])


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_moves_no_more_bytes(name, target):
    spelled, plain = SPELLINGS[name]
    n = 12_000_000
    moved = bytes_moved(lambda x: spelled(x, n), [4, n], target)
    assert moved < 1.05 * bytes_moved(plain, [4, n], target)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_gives_the_same_numbers(backend, name):
    spelled, plain = SPELLINGS[name]
    n = 70_000 if backend.target == "host" else 17_000  # Just long enough for the running forms.
    x = np.random.default_rng(0).normal(3, 1, (4, n)).astype(np.float32)
    expected = kiln.compile(graph_of(plain, x.shape))(x)[0]
    result = run(backend, lambda x: spelled(x, n), x)
    np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("length", [0, 50])
def test_a_running_logsumexp_keeps_special_values(backend, length):
    x = np.zeros((5, length), np.float32)
    x[0], x[1, 3:5], x[2, 3:5], x[3, 3:5] = -np.inf, np.inf, np.nan, -np.inf
    with np.errstate(all="ignore"):
        expected = np.log(np.exp(x).sum(-1, keepdims=True))
    np.testing.assert_allclose(run(backend, logsumexp, x, ["m", "n"]), expected, rtol=1e-6)


def test_deviations_from_a_rounded_mean_are_from_that_value(backend):
    def squares(x):
        return (x - x.mean(0, True).cast("bf16").cast("f32")).sqr().sum(0)

    x = np.random.default_rng(0).normal(257.5, 1, (600, 8)).astype(np.float32)
    np.testing.assert_allclose(run(backend, squares, x), ((x - 258.0) ** 2).sum(0), rtol=1e-4)


def windows(x, axis, length):
    return x.op("unfold", axis=axis, length=length)


REPEATERS = {
    "a long window": lambda x: windows(x, 1, 64).sum(2),
    "padded windows": lambda x: windows(windows(x.op("pad", pads=[[1, 1]] * 2), 0, 3), 1, 3).max(
        [2, 3]
    ),
    "a stencil": lambda x: sum(x.slice(1, i, 250) for i in range(1, 6)) + x.slice(1, 0, 250),
    "a gather": lambda x: x.index_select(x.builder.input("ids", "i64", [5000]), 0),
    "a broadcast": lambda x: x * x.builder.input("w", "f32", [8, 256, 256]),
}


@pytest.mark.parametrize("name", REPEATERS)
def test_a_value_that_is_read_often_is_stored_only_if_it_is_costly(name):
    def stages(function):
        g = graph_of(lambda x: REPEATERS[name](function(x)), [256, 256])
        return re.search(r"after lower\n(.*?)\n\n", kiln.explain(g, passes=True), re.DOTALL)[1]

    assert re.search(r"t\d+\[[^]]*\] = erf\(in0\[[^]]*\]\)  for", stages(lambda x: x.erf()))
    assert not re.search(r"= neg\(in0\[[^]]*\]\)  for", stages(lambda x: -x))


@pytest.mark.parametrize("target", TARGETS)
def test_every_pass_keeps_the_rules_on_random_graphs(target):
    for seed in range(60):
        assert "after fuse" in kiln.explain(random_case(seed).graph, target, passes=True)
