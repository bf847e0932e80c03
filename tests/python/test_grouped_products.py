"""`grouped_mat_mul`. The cases that reach each CUDA kernel are in `cuda_product_cases.py`."""

import numpy as np
import pytest
from cuda_product_cases import CASES, assert_right

import kiln

GROUPED = [name for name in CASES if name.startswith("grouped") and "large" not in name]


def grouped(a, b, offsets, dtype="f32", offsets_dtype="i32"):
    g = kiln.GraphBuilder()
    x, w = g.input("a", dtype, a), g.input("b", dtype, b)
    g.output("y", x.grouped_mat_mul(w, g.input("offsets", offsets_dtype, offsets)))
    return g


@pytest.mark.parametrize("name", GROUPED)
def test_results_on_the_host(name):
    case = CASES[name][1]()
    assert_right(kiln.compile(case.graph, "host")(*case.arrays), case)


@pytest.mark.parametrize("flips", [False, True])
@pytest.mark.parametrize("of_rows", [False, True])
def test_long_groups_on_the_host(of_rows, flips):
    """They span several bands of rows, or several packed blocks of the sum."""
    rng = np.random.default_rng(0)
    m, k = (2500, 1100) if of_rows else (20, 4000)
    a, b = (rng.integers(-3, 4, shape).astype("f") for shape in ((m, k), (3, k, 24)))
    b, ends = b if of_rows else b[0], np.array([7, 2301, 2499], np.int32)
    stored = np.ascontiguousarray(b.swapaxes(-1, -2)).swapaxes(-1, -2) if flips else b
    inputs = a, stored, ends
    (got,) = kiln.compile(grouped(a.shape, b.shape, [3]), inputs=inputs)(*inputs)
    groups = list(map(slice, [0, *ends], ends))
    if of_rows:
        want = np.concatenate([*(a[x] @ w for x, w in zip(groups, b, strict=True)), [[0] * 24]])
    else:
        want = np.stack([a[:, x] @ b[x] for x in groups])
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("b", [(3, 40, 24), (40, 24)])
def test_bad_offsets_are_a_fault(backend, b):
    kernel = kiln.compile(grouped([40, 40], b, [3], "f16"), backend.target)
    operands = [backend.put(np.ones(shape, np.float16)) for shape in ((40, 40), b)]

    def run(*offsets):
        (y,) = kernel(*operands, backend.put(np.array(offsets, np.int32)))
        if backend.target == "cuda":
            kernel.check()
        return backend.get(y)

    for offsets in (9, 8, 40), (-1, 8, 40), (0, 8, 41), (2**31 - 1, -(2**31), 2**31 - 1):
        with pytest.raises(kiln.FaultError, match="offsets of grouped_mat_mul must not fall"):
            run(*offsets)
    assert run(0, 8, 40).sum(dtype=np.float64) == 40 * 40 * 24


@pytest.mark.parametrize("b", [(3, 16, 8), (16, 8)])
def test_each_step_of_a_scan_has_its_own_groups(backend, b):
    g = kiln.GraphBuilder()
    xs, w = g.input("xs", "f16", [2, 16, 16]), g.input("w", "f16", b)
    shape = [16, 8] if len(b) == 3 else [3, 16, 8]

    def step(total, x, ends):
        return (total + x.grouped_mat_mul(w, ends),) * 2

    all_ends = g.input("ends", "i32", [2, 3])
    g.output("y", g.scan(step, g.const(0, "f16", shape), [xs, all_ends])[0])
    rng = np.random.default_rng(0)
    x, weights = (rng.integers(-3, 4, s).astype(np.float16) for s in ((2, 16, 16), b))
    ends = np.array([[1, 5, 16], [9, 9, 12]], np.int32)
    (got,) = kiln.compile(g, backend.target)(*map(backend.put, (x, weights, ends)))
    one = kiln.compile(grouped([16, 16], b, [3], "f16"), "host")
    want = np.cumsum([one(x[i], weights, ends[i])[0] for i in range(2)], 0)
    np.testing.assert_array_equal(backend.get(got), want)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([2, 4, 3], [2, 3, 5], [2]), r"takes \[m, k\] by \[groups, k, n\] or by \[k, n\]"),
        (([4, 3], [2, 4, 5], [2]), "inner extents"),
        (([4, 3], [2, 3, 5], [3]), "needs one offset for each of its matrices"),
        (([4, 3], [3, 5], [2, 1]), "must have one axis"),
        (([4, 3], [3, 5], [0]), "needs at least one group"),
        (([4, 3], [3, 5], [2], "f32", "f32"), "the offsets, .* must be i32, i64 or u32"),
        (([4, 3], [3, 5], [2], "i32"), "does not take the dtype i32"),
    ],
)
def test_what_is_refused(arguments, message):
    with pytest.raises(kiln.InvalidError, match=message):
        kiln.explain(grouped(*arguments))


def test_offsets_after_an_early_exit_are_not_checked():
    g = kiln.GraphBuilder()
    w, xs = g.input("w", "f32", [2, 8, 8]), g.input("xs", "f32", [3, 8, 8])
    ends = g.input("ends", "i32", [3, 2])
    x, end, count = (
        g.op("scan_placeholder", role=role, index=index, dtype=dtype, shape=shape)
        for role, index, dtype, shape in [
            ("elem", 0, "f32", [8, 8]),
            ("elem", 1, "i32", [2]),
            ("carry", 0, "i32", []),
        ]
    )
    body = count + 1, x.grouped_mat_mul(w, end), count >= 1
    g.output(
        "y", g.op("scan", g.const(0, "i32"), xs, ends, *body, n_xs=2, bound=3, early_exit=True)
    )
    ones = np.ones((3, 8, 8), np.float32)
    (y,) = kiln.compile(g, "host")(ones[:2], ones, np.int32([[1, 8], [2, 8], [-1, -1]]))
    assert y[:, 0, 0].tolist() == [8, 8, 0]


def test_a_scans_states_as_the_matrices():
    g = kiln.GraphBuilder()
    a, ends = g.input("a", "f32", [1, 8]), g.input("ends", "i32", [4])
    states = g.scan(
        lambda h, x: (h + x, h), g.input("h", "f32", [8, 8]), [g.input("x", "f32", [4, 8, 8])]
    )[0]
    g.output("y", a.grouped_mat_mul(states, ends))
    ones = np.ones((4, 8, 8), np.float32)
    (y,) = kiln.compile(g, "host")(ones[0, :1], np.int32([0, 0, 1, 1]), ones[0], ones)
    assert y.tolist() == [[24] * 8]
