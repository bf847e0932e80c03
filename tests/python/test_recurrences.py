"""The `scan` op: that it stops at an early exit, and follows memory along any axis."""

import re

import numpy as np
import pytest

import kiln

# In a kernel, by rounds of many steps, or by the plan a step at a time.
BODIES = {
    "elementwise": (lambda c, x: c * 3 % 1001 + x, lambda c, x: c * 3 % 1001 + x),
    "affine": (lambda c, x: c + x, lambda c, x: c + x),
    "mixing": (lambda c, x: c.roll(0, 1) + x, lambda c, x: np.roll(c, 1) + x),
}


def stop_at_a_negative_row(body, width, bound):
    g = kiln.GraphBuilder()
    xs = g.input("xs", "i64", [bound, width])
    carry = g.op("scan_placeholder", role="carry", dtype="i64", shape=[width])
    row = g.op("scan_placeholder", role="elem", dtype="i64", shape=[width])
    step = body(carry, row)
    operands = [g.input("init", "i64", [width]), xs, step, step - 1, row.min() < 0]
    scan = g.op("scan", *operands, n_xs=1, bound=bound, early_exit=True)
    g.output("rows", scan)
    g.output("last", g.op("view", scan, slot=1))
    return g


@pytest.mark.parametrize("name", BODIES)
@pytest.mark.parametrize("symbolic", [False, True], ids=["constant", "symbolic"])
def test_an_early_exit_anywhere_in_a_round(backend, name, symbolic):
    body, expected_body = BODIES[name]
    bound, width = (9 if name == "mixing" else 2100), 5
    g = stop_at_a_negative_row(body, *(("width", "bound") if symbolic else (width, bound)))
    kernel = kiln.compile(g, backend.target)
    for stop in [0, 1, 1023 % bound, 1024 % bound, bound - 1, bound]:
        xs = np.random.default_rng(stop).integers(0, 9, (bound, width))
        xs[stop::2, 1] = -1
        carry, expected = np.arange(width), np.zeros_like(xs)
        for t, row in enumerate(xs[: stop + 1]):
            carry = expected_body(carry, row)
            expected[t] = carry - 1
        rows, last = map(backend.get, kernel(backend.put(xs), backend.put(np.arange(width))))
        np.testing.assert_array_equal(rows, expected)
        np.testing.assert_array_equal(last, carry)


@pytest.mark.parametrize("mixes", [False, True])
def test_a_scan_that_stops_takes_no_more_steps(backend, mixes):
    g = kiln.GraphBuilder()
    carry = g.op("scan_placeholder", role="carry", dtype="f32", shape=[8])
    step = (carry.flip(0) if mixes else carry) + 1
    # No machine has the time or the memory for this many.
    options = {"n_xs": 0, "bound": 10**15, "emit": "final", "early_exit": True}
    g.output("y", g.op("scan", g.input("a", "f32", [8]), step, step, step.max() >= 3, **options))
    (y,) = kiln.compile(g, backend.target)(backend.put(np.zeros(8, np.float32)))
    assert backend.get(y).tolist() == [3] * 8


def decaying_sums(shape, axis, backwards, floor=None):
    """h = a * h + b, but at least `floor`, along one axis, with the result in the inputs' order."""
    g = kiln.GraphBuilder()
    order = [axis, *(i for i in range(len(shape)) if i != axis)]
    a, b = (g.input(name, "f32", shape).permute(order) for name in "ab")
    if backwards:
        a, b = a.flip(0), b.flip(0)
    rest = [shape[i] for i in order[1:]]
    h = g.op("scan_placeholder", role="carry", dtype="f32", shape=rest)
    a_t, b_t = (
        g.op("scan_placeholder", role="elem", index=i, dtype="f32", shape=rest) for i in (0, 1)
    )
    step = a_t * h + b_t if floor is None else (a_t * h + b_t).maximum(floor)
    rows = g.op("scan", g.input("h", "f32", rest), a, b, step, step, n_xs=2, bound=shape[axis])
    g.output("y", (rows.flip(0) if backwards else rows).permute(np.argsort(order).tolist()))
    return g


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis", "floor"),
    [
        *(([3, 300, 41], axis, None) for axis in range(3)),
        ([2, 70_001], 1, None),
        ([30_001, 3], 0, None),
        ([900, 301], 1, 0.0),
    ],
)
def test_a_recurrence_along_each_axis(backend, shape, axis, floor, backwards):
    random = np.random.default_rng(0)
    a, b = random.choice(np.float32([-1, 0, 1]), (2, *shape))
    h = first = np.ones(np.delete(shape, axis), np.float32)
    expected = np.empty_like(a)
    for t in range(shape[axis])[:: -1 if backwards else 1]:
        h = a.take(t, axis) * h + b.take(t, axis)
        h = np.moveaxis(expected, axis, 0)[t] = h if floor is None else h.clip(floor)
    kernel = kiln.compile(decaying_sums(shape, axis, backwards, floor), backend.target)
    (y,) = kernel(*map(backend.put, (a, b, first)))
    np.testing.assert_array_equal(backend.get(y), expected)


def test_the_host_turns_the_rows_of_one_that_is_not_affine():
    text = kiln.explain(decaying_sums([900, 301], 1, False, 0.0), "host:x86-64-v3")
    assert re.findall(r"\nkernel \d+: \w+ .*(turn)=", text) == ["turn"]
    assert "\nkernel 1:" not in text


@pytest.mark.parametrize("target", ["host:x86-64-v3", "cuda:sm_90"])
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("axis", range(3))
def test_its_states_never_go_to_memory(target, axis, backwards):
    shape = [128, 128, 128]
    text = kiln.explain(decaying_sums(shape, axis, backwards), target)
    assert max(map(int, re.findall(r"moves (\d+) bytes", text))) < 3.1 * 4 * np.prod(shape)


def gated_cell(g, shape, axis, reverse):
    """Two carries that feed each other, a count that feeds both, and two ys."""
    row = np.delete(shape, axis).tolist()

    def step(carries, x):
        (h, c, count), where = carries, g.where
        c = where(x > count % 3, c + h, c - x) % 97
        return (c - h, c, count + 1), (h, c.max(-1, keepdim=True))

    inits = [g.input("h", "i32", row), g.const(1, "i32", row), g.const(0, "i32")]
    sizes = {"bound": shape[axis], "carry_shape": [row, row, []], "row_shapes": [row]}
    return g.scan(step, inits, [g.input("x", "i32", shape)], axis=axis, reverse=reverse, **sizes)


@pytest.mark.parametrize(("axis", "reverse"), [(0, False), (1, True), (-1, False)])
def test_several_carries_along_an_axis(backend, axis, reverse):
    g, shape = kiln.GraphBuilder(), [5, 40, 33]
    ys, carries = gated_cell(g, shape, axis, reverse)
    for number, value in enumerate(ys + carries):
        g.output(f"y{number}", value)
    x = np.random.default_rng(0).integers(0, 5, shape, np.int32)
    h = first = x.take(0, axis)
    c, steps = np.ones_like(h), {}
    for count, t in enumerate(range(shape[axis])[:: -1 if reverse else 1]):
        c = np.where(x.take(t, axis) > count % 3, c + h, c - x.take(t, axis)) % 97
        h, steps[t] = c - h, (h, c.max(-1, keepdims=True))
    stacks = [np.stack([steps[t][i] for t in sorted(steps)], axis) for i in (0, 1)]
    got = kiln.compile(g, backend.target)(backend.put(first), backend.put(x))
    for y, expected in zip(got, [*stacks, h, c, shape[axis]], strict=True):
        np.testing.assert_array_equal(backend.get(y), expected)


@pytest.mark.parametrize("target", ["host:x86-64-v3", "cuda:sm_90"])
def test_carries_of_two_shapes_still_loop_inside_kernels(target):
    g = kiln.GraphBuilder()
    g.output("y", gated_cell(g, [64, 100, 256], 1, True)[0][0])
    assert "repeat" not in kiln.explain(g, target, passes=True)


def test_carries_that_swap_and_mix_see_the_old_values(backend):
    g = kiln.GraphBuilder()
    inits = [g.input(name, "i64", [50]) for name in "ab"]
    sizes = {"bound": 7, "carry_shape": [[50], [50]], "row_shapes": []}
    _, last = g.scan(lambda c: ((c[1].roll(0, 1), c[0]), ()), inits, [], **sizes)
    g.output("y", last[0] * 100 + last[1])
    a, b = np.arange(100).reshape(2, 50)
    (y,) = kiln.compile(g, backend.target)(backend.put(a), backend.put(b))
    np.testing.assert_array_equal(backend.get(y), np.roll(b, 4) * 100 + np.roll(a, 3))


def test_a_fold_of_an_empty_carry(backend):
    g = kiln.GraphBuilder()
    inits = [g.input("h", "f32", [0]), g.const(1, "f32")]
    _, last = g.scan(lambda c: ((c[0] * c[1], c[0].sum() + c[1] * 2), ()), inits, [], bound=3)
    g.output("y", last[1])
    assert "repeat" in kiln.explain(g, "cuda:sm_90", passes=True)
    (y,) = kiln.compile(g, backend.target)(backend.put(np.zeros(0, np.float32)))
    assert backend.get(y) == 8
