import numpy as np
import pytest

import kiln

X = np.random.default_rng(0).normal(size=(3, 5)).astype(np.float32)


@pytest.mark.parametrize(
    ("formula", "wanted"),
    [
        (lambda g, x: (2 - x) / (1 + x**2), (2 - X) / (1 + X**2)),
        (lambda g, x: g.where(x > 0, x, -0.5), np.where(X > 0, X, -0.5)),
        (lambda g, x: x - x.mean([0, 1], keepdim=True), X - X.mean()),
        (lambda g, x: x.max(-1) + x.sum(), X.max(-1) + X.sum()),
        (lambda g, x: x.softmax(), np.exp(X) / np.exp(X).sum(-1, keepdims=True)),
        (lambda g, x: x @ x.transpose(), X @ X.T),
        (lambda g, x: x.argmax(1) * 2 - 1, X.argmax(1) * 2 - 1),
        (lambda g, x: x, X),
        (
            lambda g, x: g.scan(
                lambda carry, row: (carry + row, carry + row),
                g.const(0, "f32", [5]),
                [x],
                bound="rows",
                carry_shape=[5],
                row_shapes=[[5]],
            )[0],
            X.cumsum(0),
        ),
    ],
    ids=["numbers", "where", "mean", "folds", "softmax", "product", "ints", "input", "scan"],
)
def test_formulas_match_numpy(formula, wanted):
    g = kiln.GraphBuilder()
    g.output("y", formula(g, g.input("x", "f32", ["rows", 5])))
    np.testing.assert_allclose(kiln.compile(g)(X)[0], wanted, rtol=1e-5, atol=1e-6)


def test_a_graph_may_be_deeper_than_pythons_stack():
    g = kiln.GraphBuilder()
    x = g.input("x", "i32", [1])
    for _ in range(3000):
        x = x + 1
    g.output("y", x)
    assert kiln.compile(g)(np.int32([0]))[0] == 3000


def test_json_that_holds_itself_is_refused():
    graph = {"inputs": [], "nodes": [], "outputs": []}
    graph["nodes"].append(graph)
    with pytest.raises(kiln.InvalidError, match="nest too deeply"):
        kiln.compile(graph)


def test_values_stay_with_their_builder():
    first, second = (kiln.GraphBuilder().input("x", "f32", []) for _ in range(2))
    with pytest.raises(kiln.InvalidError, match="not a value of this builder"):
        first + second
    with pytest.raises(kiln.InvalidError, match="where"):
        bool(first > 0)


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda g, x: g.input("z", "f32", "rows"), "a shape is a list"),
        (lambda g, x: x + X, "declare an input"),
        (lambda g, x: 0 < x < 1, "&"),
        (lambda g, x: -(x > 0), "~mask"),
        (lambda g, x: (x > 0) - (x > 1), "a & ~b"),
        (lambda g, x: ~g.input("mask", "u8", [5]), "'bool'"),
        (lambda g, x: x.cast("u8") + 300, "u8 cannot hold 300"),
        (lambda g, x: x.cast("u64") + x.cast("i8"), "cast one"),
        (lambda g, x: 2 ** g.iota(5), "1 << n"),
        (lambda g, x: g.output("z", x.cast(np.float16)) or kiln.compile(g), "such as 'f32'"),
        (lambda g, x: g.output("z", x.cast(X.dtype)) or kiln.compile(g), "such as 'f32'"),
        (lambda g, x: kiln.compile(g, [X]), "inputs="),
        (lambda g, x: kiln.compile(g, inputs={"x": X}), "a list of examples"),
        (lambda g, x: kiln.compile(g, server=50051), "HOST:PORT"),
        (lambda g, x: kiln.compile(g)(X, 0.5), "scalars="),
    ],
)
def test_a_usual_mistake_gets_advice(mistake, advice):
    g = kiln.GraphBuilder()
    x = g.input("x", "f32", ["rows", 5])
    g.output("y", -x)
    with pytest.raises(kiln.InvalidError, match=advice):
        mistake(g, x)


def test_a_scalar_with_no_dtype_keeps_its_digits_beside_f64():
    g = kiln.GraphBuilder()
    x, ids = g.input("x", "f64", [1]), g.input("ids", "i64", [1])
    g.output("kept", x * g.scalar(0))
    g.output("rounded", x * g.scalar(0, "f32"))
    g.output("found", ids == g.scalar(1))
    results = kiln.compile(g)(np.ones(1), np.int64([2**24 + 1]), scalars=[0.1, 2**24 + 1])
    assert [y.item() for y in results] == [0.1, np.float32(0.1).item(), 1]
