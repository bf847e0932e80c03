"""A GPU's arithmetic on pairs of 16-bit floats gives the bits that rounding an f32 does."""

import ml_dtypes
import numpy as np
import pytest

import kiln


@pytest.mark.parametrize(("dtype", "kind"), [("bf16", ml_dtypes.bfloat16), ("f16", np.float16)])
def test_every_value_beside_drawn_ones(backend, dtype, kind):
    g = kiln.GraphBuilder()
    a, b = (g.input(name, "f32", [4 << 16]).cast(dtype).cast("f32") for name in "ab")
    for name, y in {"sum": a + b, "difference": a - b, "product": a * b, "half": a * 0.5}.items():
        g.output(name, y.cast(dtype).cast("f32"))
    assert f"fma.rn.{dtype}x2" in kiln.explain(g, "cuda:sm_90", code=True)
    with np.errstate(all="ignore"):
        x = np.tile(np.arange(1 << 16, dtype=np.uint16), 4).view(kind).astype(np.float32)
        y = np.random.default_rng(0).permutation(x)
        y[: 1 << 16] = -x[: 1 << 16]  # Sums that cancel.
        exact = [x + y, x - y, x * y, x * np.float32(0.5)]
        expected = [each.astype(kind).astype(np.float32) for each in exact]
    results = kiln.compile(g, backend.target)(backend.put(x), backend.put(y))
    for result, wanted in zip(map(backend.get, results), expected, strict=True):
        np.testing.assert_array_equal(result, wanted)
        assert (np.signbit(result) == np.signbit(wanted))[~np.isnan(wanted)].all()
