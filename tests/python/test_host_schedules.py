"""Host schedules that the cost model picks only at sizes too large to test."""

import ml_dtypes
import numpy as np
import pytest
from guard_pages import before_a_guard_page

import kiln
from tests.reference.judge import compile_steered

VECTOR_BYTES = {"host:x86-64-v2": 16, "host:x86-64-v3": 32, "host:x86-64-v4": 64}
VECTOR_BYTES |= {"host:aarch64": 16, "host:aarch64-sve2": 16}
DTYPES = {"f32": np.float32, "f64": np.float64, "bf16": ml_dtypes.bfloat16}


@pytest.fixture(params=VECTOR_BYTES)
def target(request, require_target):
    require_target(request.param)
    return request.param


def whole_numbers(shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-3, 4, shape).astype(dtype)


def run(g, target, schedule, *inputs):
    """Nothing lies after any tensor."""
    kernel = compile_steered(g.to_dict(), target, schedule)
    out = before_a_guard_page(np.zeros_like(kernel(*inputs)[0]))
    kernel(*map(before_a_guard_page, inputs), out=out)
    return out


@pytest.mark.parametrize("registers", [1, 2])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(131, 5), (256, 32), (133, 75)], ids=str)
def test_turned_rows(target, shape, dtype, registers):
    g = kiln.GraphBuilder()
    x = g.input("x", dtype, list(shape)).cast("f64" if dtype == "f64" else "f32")
    sums = (x - x.max(1, True)).prefix_scan(kind="cumsum", axis=1, reverse=True)
    g.output("y", sums.cast(dtype))
    lanes = registers * VECTOR_BYTES[target] // (8 if dtype == "f64" else 4)
    x = whole_numbers(shape, DTYPES[dtype])
    got = run(g, target, f"host_columns lanes={lanes} tile=1024 turn=32", x)
    centred = x.astype(np.float64) - x.max(1, keepdims=True).astype(np.float64)
    np.testing.assert_array_equal(got, centred[:, ::-1].cumsum(1)[:, ::-1].astype(x.dtype))


@pytest.mark.parametrize(
    ("shape", "order"),
    [((3, 101, 70), (2, 1, 0)), ((70, 101, 3), (2, 1, 0)), ((5, 6, 7, 9, 4), (4, 3, 2, 1, 0))],
    ids=str,
)
def test_tiles_over_several_short_axes(target, shape, order):
    g = kiln.GraphBuilder()
    turned = g.input("x", "f32", list(shape)).permute(list(order))
    g.output("y", turned + g.input("bias", "f32", [shape[0]]))
    x, bias = whole_numbers(shape), whole_numbers(shape[0])
    got = run(g, target, f"host_tiles lanes={VECTOR_BYTES[target] // 4} side=64", x, bias)
    np.testing.assert_array_equal(got, x.transpose(order) + bias)


def test_rows_that_lie_whole_pages_apart_are_not_swept_together():
    g = kiln.GraphBuilder()
    x = g.input("x", "f32", [4096, 1024])
    g.output("y", x - x.mean(0, True))
    assert "unrolled_axis" not in kiln.explain(g, "host:x86-64-v3")


@pytest.mark.parametrize("more", ["", " segments=1"])
def test_rows_that_run_past_a_short_axis(target, more):
    g = kiln.GraphBuilder()
    x = g.input("x", "f32", [40, 37, 3])
    g.output("y", x.op("roll", axis=1, shift=5) - x)
    x = whole_numbers((40, 37, 3))
    got = run(g, target, f"host_rows lanes={VECTOR_BYTES[target] // 4} by_rows=2{more}", x)
    np.testing.assert_array_equal(got, np.roll(x, 5, 1) - x)
