"""Loads that skip, run backwards or pick short rows take whole vectors, and no more than exists."""

import numpy as np
import pytest
from guard_pages import after_a_guard_page, before_a_guard_page
from numpy.lib.stride_tricks import sliding_window_view

import kiln

DTYPES = {"i8": np.int8, "i16": np.int16, "f32": np.float32, "f64": np.float64, "c64": np.complex64}
HOST_LEVELS = [
    "host:x86-64",
    "host:x86-64-v3",
    "host:x86-64-v4",
    "host:aarch64",
    "host:aarch64-sve2",
]


@pytest.fixture(params=[*HOST_LEVELS, "cuda", "simulated:sm_90"])
def check(request, require_target):
    """Runs a formula of some arrays, and compares each of its results."""
    target = request.param
    require_target(target)

    def check(formula, arrays, wanted):
        g = kiln.GraphBuilder()
        names = {np.dtype(dtype): name for name, dtype in (DTYPES | {"i64": np.int64}).items()}
        inputs = [g.input(f"x{i}", names[x.dtype], x.shape) for i, x in enumerate(arrays)]
        g.output("y", formula(*inputs))
        kernel = kiln.compile(g, target=target)
        if target == "cuda":
            results = [kiln.to_numpy(kernel(*map(kiln.to_gpu, arrays))[0])]
        else:
            results = [
                kernel(*map(place, arrays), out=place(np.zeros_like(wanted, order="C")))[0]
                for place in (before_a_guard_page, after_a_guard_page)
            ]
        for result in results:
            np.testing.assert_array_equal(result, wanted)

    return check


def whole_numbers(shape, dtype):
    real, imaginary = np.random.default_rng(0).integers(-9, 9, (2, *shape))
    return (real + 1j * imaginary if dtype == "c64" else real).astype(DTYPES[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("step", "width"), [(2, 141), (3, 211), (3, 210), (8, 529), (12, 240)])
@pytest.mark.parametrize("backwards", [False, True])
def test_a_slice_with_a_step(check, dtype, step, width, backwards):
    x = whole_numbers((5, width), dtype)
    wanted = (x[:, ::-1] if backwards else x)[:, ::step]

    def formula(x):
        source = x.flip(1) if backwards else x
        return source.op("slice", axis=1, start=0, length=wanted.shape[1], step=step)

    check(formula, [x], wanted)


@pytest.mark.parametrize("dtype", ["i8", "f32"])
@pytest.mark.parametrize(("window", "step"), [(3, 1), (3, 2), (3, 3), (7, 2)])
def test_pooling(check, dtype, window, step):
    x = whole_numbers((3, 43, 43), dtype)
    windows = sliding_window_view(x, (window, window), (1, 2))[:, ::step, ::step]

    def formula(x):
        for axis in (1, 2):
            x = x.op("unfold", axis=axis, length=window, step=step)
        return x.op("reduce", kind="add", axes=[3, 4])

    check(formula, [x], windows.sum((3, 4), x.dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [3, 6, 17])
def test_picked_short_rows(check, dtype, width):
    table = whole_numbers((50_001, width), dtype)
    ids = np.random.default_rng(1).integers(0, len(table), 30_011)
    ids[:2] = 0, len(table) - 1
    check(lambda x, ids: x.op("index_select", ids, axis=0), [table, ids], table[ids])


@pytest.mark.parametrize("width", [9, 10, 16])
def test_tiny_rows_with_a_lane_each(check, width):
    x = whole_numbers((2003, width), "f32")
    check(lambda x: x.cumsum(1) - x.max(1, True), [x], x.cumsum(1) - x.max(1, keepdims=True))


def test_a_concat_of_many_short_parts(check):
    parts = [whole_numbers((1001, 66), "f32") + i for i in range(7)]
    check(lambda x, *rest: x.op("concat", *rest, axis=1), parts, np.concatenate(parts, 1))
