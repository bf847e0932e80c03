"""`scaled_mat_mul`. The cases that reach each CUDA kernel are in `cuda_product_cases.py`."""

import ml_dtypes
import numpy as np
import pytest
from cuda_product_cases import CASES, assert_right

import kiln


def scaled(a, b, a_scales, b_scales, dtypes=("f8e4m3fn", "f8e4m3fn", "f32", "f32")):
    g = kiln.GraphBuilder()
    x, *rest = map(g.input, "abst", dtypes, (a, b, a_scales, b_scales))
    g.output("y", x.scaled_mat_mul(*rest))
    return g


@pytest.mark.parametrize("name", ["scaled_tensors", "scaled_blocks", "scaled_runs", "scaled_small"])
def test_results_on_the_host(name):
    case = CASES[name][1]()
    assert_right(kiln.compile(case.graph, "host")(*case.arrays), case)


@pytest.mark.parametrize("sm", [86, 89, 120])
def test_each_generation_compiles(sm):
    artifact = kiln.compile_artifact(CASES["scaled_small"][1]().graph, target=f"cuda:sm_{sm}")
    assert (b"f32.e4m3.e5m2" in artifact) == (sm >= 89)


@pytest.mark.usefixtures("gpu")
def test_small_terms_beside_a_large_one_stay_within_the_bound():
    """fp8 instructions cut each term off a few bits below the largest. Row i has terms of 2^-i."""
    a, b = np.repeat(2.0 ** -np.arange(10.0)[:, None], 256, 1), np.full((64, 256), 1.875)
    a[:, ::128] = b[:, ::128] = 448
    b[:, 1:128] *= 2.0 ** np.arange(-4, 4).repeat(8)[:, None]
    g = kiln.GraphBuilder()
    x, w = g.input("x", "f8e4m3fn", a.shape), g.input("w", "f8e4m3fn", b.shape)
    g.output("y", x.scaled_mat_mul(w.T, *[g.const(1, "f32", [1, 1])] * 2))
    (got,) = kiln.compile(g, "cuda")(
        *(kiln.to_gpu(y.astype(ml_dtypes.float8_e4m3fn)) for y in (a, b))
    )
    np.testing.assert_allclose(kiln.to_numpy(got), a @ b.T, rtol=2.0**-6)


def test_gradients():
    rng = np.random.default_rng(0)
    shapes = (4, 256), (256, 6), (4, 2), (1, 3)
    a, b, s, t, dy = (rng.integers(1, 3, shape).astype("f") for shape in (*shapes, (4, 6)))
    fp8 = [x.astype(ml_dtypes.float8_e4m3fn) for x in (a, b)]
    got = kiln.compile(kiln.grad(scaled(*shapes), list("abst")))(*fp8, s, t, dy)
    down, across = s.repeat(128, 1), t.repeat(2, 1)
    da, db = dy @ (b * across).T, (a * down).T @ dy
    by_scales = (da * a).reshape(4, 2, 128).sum(2), (db * b).reshape(1, 256, 3, 2).sum((1, 3))
    for x, want in zip(got, (da * down, db * across, *by_scales), strict=True):
        np.testing.assert_array_equal(x.astype("f"), want.astype(x.dtype).astype("f"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([4, 8], [8, 6], [1], [1, 1]), "must have two axes"),
        (([4, 8], [8, 6], [3, 1], [1, 1]), "into equal blocks of a constant size"),
        (([4, 64], [64, 6], [4, 2], [1, 1]), "covers 32 terms .* all or a multiple of 128"),
        (([4, 8], [8, 6], [1, 1], [1, 1], ("f8e5m2", "f16", "f32", "f32")), "must be fp8"),
        (([4, 8], [8, 6], [1, 1], [1, 1], ("f8e5m2", "f8e5m2", "f32", "f16")), "must be f32"),
    ],
)
def test_what_is_refused(arguments, message):
    with pytest.raises(kiln.InvalidError, match=message):
        kiln.explain(scaled(*arguments))
