"""Complex folds, prefix scans and matrix products, at the sizes where their schedules change."""

import numpy as np
import pytest
from event_reference import random_complex
from numpy.testing import assert_allclose

import kiln

DTYPES = {"c64": np.complex64, "c128": np.complex128}


def run(backend, g, *inputs):
    outputs = kiln.compile(g, backend.target)(*map(backend.put, inputs))
    return [backend.get(y) for y in outputs]


@pytest.mark.parametrize(("shape", "axis"), [([37, 130], 1), ([130, 37], 0), ([70_001], 0)])
def test_sums_and_products(backend, shape, axis):
    z = np.exp(1e-3 * random_complex(np.random.default_rng(0), *shape))
    g = kiln.GraphBuilder()
    x = g.input("z", "c128", shape)
    g.output("sum", (x * x.conj()).sum(axis))
    g.output("mean", x.mean([axis], keepdim=True))
    g.output("product", x.reduce("mul", axis))
    g.output("sums", x.cumsum(axis))
    g.output("products", x.prefix_scan("cumprod", axis, reverse=True))
    expected = [(abs(z) ** 2).sum(axis), z.mean(axis, keepdims=True), z.prod(axis), z.cumsum(axis)]
    expected.append(np.flip(np.flip(z, axis).cumprod(axis), axis))
    for got, wanted in zip(run(backend, g, z), expected, strict=True):
        assert_allclose(got, wanted, rtol=1e-10)


@pytest.mark.parametrize(
    ("dtype", "batch", "m", "k", "n"),
    [
        ("c64", [], 70, 33, 41),  # The right operand is doubled.
        ("c128", [], 9, 70, 50),  # The result is.
        ("c128", [50], 2, 2, 2),
        ("c64", [3], 20, 40, 1),
    ],
)
@pytest.mark.parametrize("adjoint", [False, True])
def test_matrix_products(backend, dtype, batch, m, k, n, adjoint):
    random = np.random.default_rng(0)
    a, b = (
        (4 * random_complex(random, *batch, *shape)).round().astype(DTYPES[dtype])
        for shape in ((k, m) if adjoint else (m, k), (k, n))
    )
    g = kiln.GraphBuilder()
    left = g.input("a", dtype, a.shape)
    left = left.conj().transpose() if adjoint else left
    g.output("c", left @ g.input("b", dtype, b.shape))
    (c,) = run(backend, g, a, b)
    np.testing.assert_array_equal(c, (a.conj().mT if adjoint else a) @ b)


def test_a_large_product_is_one_real_product_and_a_copy_of_one_operand():
    g = kiln.GraphBuilder()
    g.output("c", g.input("a", "c64", [512, 512]) @ g.input("b", "c64", [512, 512]))
    text = kiln.explain(g, "cuda:sm_90")
    assert "\nkernel 1:" in text and "\nkernel 2:" not in text


@pytest.mark.parametrize(
    "formula",
    [lambda z: z.max(), lambda z: z.prefix_scan("cummin", 0), lambda z: z.top_k(1)[0]],
)
def test_complex_numbers_have_no_order(formula):
    g = kiln.GraphBuilder()
    with pytest.raises(kiln.InvalidError, match="c64"):
        g.output("y", formula(g.input("z", "c64", [4])))
        kiln.compile(g)


def test_a_complex_carry_beside_a_real_one(backend):
    z = np.exp(1j * np.random.default_rng(0).uniform(0, 7, (21, 50)))
    g = kiln.GraphBuilder()

    def step(carries, row):
        state = carries[0] * row + 1
        return (state, carries[1].maximum(state.abs())), state

    inits = [g.const(1j, "c128", [21]), g.const(0, "f64", [21])]
    sizes = {"bound": 50, "carry_shape": [[21], [21]], "row_shapes": [[21]]}
    states, (_, peak) = g.scan(step, inits, [g.input("z", "c128", z.shape)], axis=1, **sizes)
    g.output("states", states)
    g.output("peak", peak)
    state = 1j
    expected = np.stack([state := state * column + 1 for column in z.T], 1)
    states, peak = run(backend, g, z)
    assert_allclose(states, expected, atol=1e-12)
    assert_allclose(peak, abs(expected).max(1), rtol=1e-12)
