"""`top_k` gives the first k of a stable sort, by whichever algorithm suits the sizes."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kiln


def top_k(dtype, shape, k, axis=-1, largest=True):
    g = kiln.GraphBuilder()
    values, positions = g.input("x", dtype, shape).top_k(k, axis, largest)
    g.output("values", values)
    g.output("positions", positions)
    return g


def check(backend, kernel, x, k, axis=-1, largest=True, scalars=()):
    order = np.argsort(np.flip(x, axis) if largest else x, axis, kind="stable")
    order = x.shape[axis] - 1 - np.flip(order, axis) if largest else order
    expected = order.take(range(k), axis)
    values, positions = map(backend.get, kernel(backend.put(x), scalars=list(scalars)))
    assert_array_equal(positions, expected)
    assert values.tobytes() == np.take_along_axis(x, expected, axis).tobytes()


def with_ties(shape, dtype):
    random = np.random.default_rng(0)
    x = random.integers(-40, 40, shape).astype(dtype)
    return (
        x
        if x.dtype.kind != "f"
        else np.where(
            x == 39, random.choice([np.inf, -np.inf], shape), np.where(abs(x) < 30, x * 0, x)
        ).astype(dtype)
    )


@pytest.mark.parametrize(
    ("dtype", "shape", "k", "axis", "largest"),
    [
        ("f32", [101, 8], 2, 1, True),
        ("f16", [33, 64], 8, 1, False),
        ("f64", [5, 1003], 20, 1, True),
        ("i8", [300, 7], 30, 0, False),
        ("f32", [2, 40_000], 50, 1, True),
        ("i64", [3, 200], 150, 1, True),
    ],
)
def test_it_is_the_start_of_a_stable_sort(backend, dtype, shape, k, axis, largest):
    x = with_ties(shape, np.dtype(f"{dtype[0]}{int(dtype[1:]) // 8}"))
    kernel = kiln.compile(top_k(dtype, shape, k, axis, largest), backend.target)
    check(backend, kernel, x, k, axis, largest)


@pytest.mark.parametrize("largest", [True, False])
def test_nans_rank_highest_and_zeros_tie(backend, largest):
    x = np.float32([[0.0, np.nan, -0.0, np.inf, np.nan, -np.inf, 0.0], [np.nan] * 7])
    kernel = kiln.compile(top_k("f32", [2, 7], 6, largest=largest), backend.target)
    values, positions = map(backend.get, kernel(backend.put(x)))
    order = [1, 4, 3, 0, 2, 6] if largest else [5, 0, 2, 6, 3, 1]
    assert positions.tolist() == [order, list(range(6))]
    assert_array_equal(values[0], x[0, order])
    assert_array_equal(np.signbit(values[0]), np.signbit(x[0, order]))


def test_one_kernel_takes_any_sizes(backend):
    kernel = kiln.compile(top_k("i32", ["rows", "n"], {"scalar": 0}), backend.target)
    for rows, n, k in [
        (3, 1, 1),
        (0, 5, 2),
        (4, 0, 0),
        (4, 9, 0),
        (40, 257, 9),
        (2, 100, 90),
        (1, 33_001, 5),
    ]:
        check(backend, kernel, with_ties((rows, n), np.int32), k, scalars=[k])
    with pytest.raises(kiln.InvalidError, match="more than its axis holds"):
        kernel(backend.put(np.zeros((2, 3), np.int32)), scalars=[4])


@pytest.mark.parametrize("target", ["host:x86-64-v3", "cuda:sm_90"])
def test_a_small_k_takes_no_sort(target):
    text = kiln.explain(top_k("f32", [4096, 256], 8), target)
    assert "tournament" in text and "radix" not in text and "\nkernel 1:" not in text
