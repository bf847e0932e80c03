"""The graphs that the frameworks' bindings derive: batched ones, and passes with saved values."""

import itertools
import json

import numpy as np
import pytest

import kiln
from kiln import _program

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def of_every_kind(x, y, i):
    """For shapes [3, 4], [4] and [2]."""
    spread = i[:, None].broadcast_to([2, 4])
    return (
        kiln.where(x > y, x * y, y.mean()) + x.sum(0) / x.op("reduced_count"),
        y.masked_fill(x[0] > 0, 2).broadcast_to([2, 4]) + x.mean(0) + x.argmax(0),
        (x @ y[:, None]).T @ x[None].softmax(1) + y.log_softmax(),
        kiln.concat([x.cumsum(1).flip(0), y.sort()[None].roll(1, 1)]).tril().reshape(2, 8)[:, 1::2],
        x.op("pad", pads=[[1, 0], [0, 2]]).op("unfold", axis=1, length=3).stop_gradient(),
        x[:, i[None]] + y[i],
        x.gather(spread, 0) + x.scatter(spread, y, 0, "max")[:2],
        x.index_add(i, y.broadcast_to([2, 4]), 0),
        *x.top_k(2, axis=0),
        kiln.uniform([3], seed=1),
    )


@pytest.mark.parametrize("is_batched", list(itertools.product([False, True], repeat=3))[1:])
def test_a_batched_graph_is_a_loop_over_the_batch(is_batched):
    function = kiln.jit(of_every_kind)
    batches = normal(5, 3, 4), normal(5, 4), RNG.integers(3, size=(5, 2))
    pairs = list(zip(batches, is_batched, strict=True))
    program = _program.of(json.dumps(function.graph(*(x[0] for x in batches))))
    batched = kiln.compile(program.batched(is_batched).text.encode())
    results = batched(*(x if flag else x[0] for x, flag in pairs))
    for entry in range(5):
        wanted = function(*(x[entry if flag else 0] for x, flag in pairs))
        for result, one in zip(results, wanted, strict=True):
            np.testing.assert_allclose(result[entry], one, rtol=1e-5, atol=1e-5, strict=True)


def mlp(x, w):
    return (x @ w).gelu() @ w.T


def layer_norm(x, w):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True) * w[:, 0]


def softmax(x, w):
    weights = (x * w[:, 0]).exp()
    return weights / weights.sum(-1, keepdims=True)


def attention(x, w):
    scores = x @ x.T
    weights = (scores - scores.max(-1, keepdims=True)).exp()
    return (weights / weights.sum(-1, keepdims=True)) @ x * w.max()


@pytest.mark.parametrize(
    ("function", "shapes"),
    [(mlp, [(64, 16)]), (layer_norm, [(64, 1), (64, 1)]), (softmax, []), (attention, [(64, 4)])],
)
def test_the_backward_pass_reads_what_the_forward_one_saves(function, shapes):
    inputs = normal(64, 4), normal(4, 16)
    graph = kiln.jit(function).graph(*inputs)
    forward, backward = kiln.vjp(graph, ["x", "w"])
    y, *saved = kiln.compile(forward)(*inputs)
    assert [value.shape for value in saved] == shapes
    np.testing.assert_allclose(y, kiln.compile(graph)(*inputs)[0], rtol=1e-5, atol=1e-5)
    cotangent = normal(*y.shape)
    recomputed = kiln.compile(kiln.grad(graph, ["x", "w"]))(*inputs, cotangent)
    for got, wanted in zip(
        kiln.compile(backward)(*inputs, cotangent, *saved), recomputed, strict=True
    ):
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-3)


def test_a_stopped_gradient_changes_no_kernel():
    x = normal(4)
    stopped = kiln.jit(lambda x: x * x.stop_gradient()).graph(x)
    assert kiln.canonical_hash(stopped) == kiln.canonical_hash(kiln.jit(lambda x: x * x).graph(x))
    (gradient,) = kiln.compile(kiln.grad(stopped, "x"))(x, np.ones_like(x))
    np.testing.assert_array_equal(gradient, x)
