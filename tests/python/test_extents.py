"""Extents with quotients and launch scalars, and strides that are bound at launch."""

import json
import random

import numpy as np
import pytest

import kiln


def div(a, b):
    return {"div": [a, b]}


def random_extent(rng, depth):
    """An extent over n and scalar 0, and a function that gives its value."""
    if depth == 0:
        constant = rng.randint(-9, 9)
        leaves = [
            ("n", lambda n, k: n),
            ({"scalar": 0}, lambda n, k: k),
            (constant, lambda n, k: constant),
        ]
        return rng.choice(leaves)
    (a, first), (b, second) = (random_extent(rng, rng.randrange(depth)) for _ in range(2))
    divisor = rng.randint(1, 12)
    return rng.choice(
        [
            ({"add": [a, b]}, lambda n, k: first(n, k) + second(n, k)),
            ({"mul": [a, b]}, lambda n, k: first(n, k) * second(n, k)),
            (div(a, divisor), lambda n, k: first(n, k) // divisor),
            (div({"mul": [-1, a]}, divisor), lambda n, k: -first(n, k) // divisor),
        ]
    )


def test_extents_come_to_what_python_gives(backend):
    rng, g = random.Random(0), kiln.GraphBuilder()
    g.input("x", "f32", ["n"])
    g.scalar(0)
    extents = [random_extent(rng, 4) for _ in range(200)]
    for number, (extent, _) in enumerate(extents):
        g.output(f"y{number}", g.const(0, "u8", [0, {"add": [extent, 1 << 30]}]))
    kernel = kiln.compile(g, backend.target)
    for n, k in [(0, 0), (1, 7), (13, 2), (24, 35)]:
        outputs = kernel(backend.put(np.zeros(n, np.float32)), scalars=[k])
        assert [y.shape[1] - (1 << 30) for y in outputs] == [value(n, k) for _, value in extents]


def test_spellings_of_one_quotient_share_a_hash():
    def hash_of(*extents):
        g = kiln.GraphBuilder()
        g.input("x", "f32", ["n", "m"])
        for extent in extents[1:]:
            g.iota(extent)
        g.output("y", g.iota(extents[0]))
        return kiln.canonical_hash(g)

    rounded_up = hash_of(div({"add": ["n", 3]}, 4))
    assert rounded_up == hash_of({"mul": [-1, div({"mul": [-1, "n"]}, 4)]})
    assert rounded_up == hash_of(
        {"add": [div({"add": [{"mul": [2, "n"]}, -1]}, 8), 1]}, div("m", 3)
    )
    assert rounded_up != hash_of(div({"add": ["m", 3]}, 4))
    assert rounded_up != hash_of(div({"add": ["n", 3]}, 5))


def pairs():
    g = kiln.GraphBuilder()
    x = g.input("x", "f32", ["n", 3])
    g.output("y", x * x.reshape([div("n", 2), 6]).softmax().reshape(["n", 3]))
    return g


def test_a_reshape_by_a_quotient_is_checked_at_launch(backend):
    kernel = kiln.compile(pairs(), backend.target)
    for n in (0, 2, 38):
        x = np.random.default_rng(n).random((n, 3), np.float32)
        weights = np.exp(x.reshape(-1, 6))
        expected = x * (weights / weights.sum(1, keepdims=True)).reshape(n, 3)
        np.testing.assert_allclose(backend.get(kernel(backend.put(x))[0]), expected, rtol=1e-5)
    with pytest.raises(kiln.InvalidError, match="a reshape changes the element count"):
        kernel(backend.put(np.zeros((5, 3), np.float32)))
    with pytest.raises(kiln.InvalidError, match="a reshape changes the element count"):
        kiln.compile(pairs(), inputs=[np.zeros((5, 3), np.float32)])


def test_a_gradient_keeps_the_quotients():
    backward = kiln.grad(pairs(), "x")
    assert '{"div": ["n", 2]}' in json.dumps(backward)
    x = np.random.default_rng(0).random((4, 3), np.float32)
    free, bound = kiln.compile(backward), kiln.compile(backward, inputs=[x, x])
    np.testing.assert_allclose(free(x, x), bound(x, x), rtol=1e-5)


@pytest.mark.parametrize("is_bound", [False, True])
def test_scalars_give_a_slice(backend, is_bound):
    g = kiln.GraphBuilder()
    x = g.input("x", "i32", ["n"])
    g.output("y", x.slice(0, {"scalar": 1}, div("n", {"scalar": 0})) * 2)
    data = np.arange(20, dtype=np.int32)
    x = backend.put(data)
    kernel = kiln.compile(g, backend.target, inputs=[x] if is_bound else None)
    for parts, start in [(1, 0), (3, 5), (30, 20)]:
        (y,) = kernel(x, scalars=[parts, start])
        assert backend.get(y).tolist() == (data[start:][: 20 // parts] * 2).tolist()
    for scalars, cause in [
        ([0, 0], "divisor is not positive"),
        ([2, 11], "past the end"),
        ([2, -1], "scalar 1 is -1"),
        ([2.5, 0], "scalar 0 is 2.5"),
        ([2], "takes 2 scalars"),
    ]:
        with pytest.raises(kiln.InvalidError, match=cause):
            kernel(x, scalars=scalars)


@pytest.mark.parametrize(
    "extent, cause",
    [
        (div("n", 0), "divisor must be positive"),
        ({"div": ["n"]}, r"expected \[dividend, divisor\]"),
        ({"scalar": -1}, "slot is from 0"),
        (div("m", 2), "nothing binds it"),
    ],
)
def test_bad_extents_are_refused(extent, cause):
    g = kiln.GraphBuilder(check=False)
    g.output("y", g.input("x", "f32", ["n", extent]))
    with pytest.raises(kiln.InvalidError, match=cause):
        kiln.compile(g)


@pytest.fixture
def compiles(monkeypatch):
    """Gains an entry whenever a call compiles for a new layout."""
    layouts, compile_for = [], kiln.Kernel._compile_for
    monkeypatch.setattr(
        kiln.Kernel, "_compile_for", lambda *args: layouts.append(args) or compile_for(*args)
    )
    return layouts


VIEWS = {
    "cropped": lambda x: x[:, :-1],
    "shifted": lambda x: x[:, 1:],
    "every eighth row": lambda x: x[::8],
    "cropped and transposed": lambda x: x[:, 2:].T,
    "fixed width": lambda x: x[:, :7],
    "one column": lambda x: x[:, :1],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_of_any_length_take_a_few_compiles(backend, view, compiles):
    g = kiln.GraphBuilder()
    x = g.input("x", "f32", ["b", "n"])
    g.output("y", x - x.max(1, keepdim=True))
    kernel = kiln.compile(g, backend.target)
    for rows, n in [(16, n) for n in range(47, 70)] + [(1, 90), (0, 91), (33, 4100)]:
        data = np.random.default_rng(n).random((rows, n), np.float32)
        if view(data).shape[1] == 0:
            continue
        (y,) = kernel(view(backend.put(data)))
        np.testing.assert_array_equal(backend.get(y), view(data) - view(data).max(1, keepdims=True))
    assert len(compiles) <= 3


def test_columns_of_events_may_have_any_stride(backend, compiles):
    graph = {
        "inputs": [{"name": "x", "dtype": "f64", "shape": ["events"]}],
        "instructions": [{"op": "cached", "slot": 0}, {"op": "mul", "factors": [0, 0]}],
        "outputs": [{"name": "y", "value": 1}],
    }
    kernel = kiln.compile(graph, backend.target)
    for width in range(2, 12):
        table = np.random.default_rng(width).random((100 + width, width))
        (y,) = kernel(backend.put(table)[:, 1])
        np.testing.assert_array_equal(backend.get(y), table[:, 1] ** 2)
    assert len(compiles) <= 3
