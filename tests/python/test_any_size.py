"""Each kind of kernel at extreme sizes, on views, in place, and twice over."""

import mmap

import numpy as np
import pytest

import kiln


def softmax(x):
    weights = np.exp(x - x.max(1, keepdims=True, initial=-np.inf))
    return weights / weights.sum(1, keepdims=True)


def folded_rows(x):
    """Row i is added to row i // 3."""
    g = x.builder
    return x.index_add(g.iota("m", "i64") // 3, x, axis=0)


def folded_rows_in_numpy(x):
    y = x.copy()
    np.add.at(y, np.arange(len(x)) // 3, x)
    return y


def scattered_rows(x):
    return x.scatter(x.argsort(1) // 2, x, axis=1, kind="add")


def scattered_rows_in_numpy(x):
    y = x.copy()
    np.add.at(y, (np.arange(len(x))[:, None], x.argsort(1, kind="stable") // 2), x)
    return y


def running_maximum(x):
    step = lambda h, row: (h.maximum(row),) * 2  # noqa: E731
    start = x.builder.const(-9, "f32", ["n"])
    return x.builder.scan(step, start, [x], bound="m", carry_shape=["n"], row_shapes=[["n"]])[0]


# Functions of a matrix [m, n], as a graph and in NumPy.
FORMULAS = {
    "map": (lambda x: x * x + 1, lambda x: x * x + 1),
    "flip": (lambda x: x.flip(0).flip(1), np.flip),
    "transpose": (lambda x: x.transpose() * 2, lambda x: x.T * 2),
    "softmax": (lambda x: x.softmax(), softmax),
    "column sums": (lambda x: x + x.sum(0, True), lambda x: x + x.sum(0, keepdims=True)),
    "sum": (lambda x: x.sum(), np.sum),
    "cumsum of rows": (lambda x: x.cumsum(1), lambda x: x.cumsum(1)),
    "cumsum of columns": (lambda x: x.cumsum(0), lambda x: x.cumsum(0)),
    "recurrence": (running_maximum, np.maximum.accumulate),
    "sort": (lambda x: x.sort(1), np.sort),
    "index_add": (folded_rows, folded_rows_in_numpy),
    "scatter": (scattered_rows, scattered_rows_in_numpy),
    "batched product": (
        lambda x: (x.unsqueeze(1) @ x.unsqueeze(2)).squeeze(2),
        lambda x: (x * x).sum(1, keepdims=True),
    ),
}
SHAPES = [(0, 5), (5, 0), (1, 1), (1, 70_001), (70_001, 1), (3, 66_000), (66_000, 3), (67, 132)]

each_formula = pytest.mark.parametrize("name", FORMULAS)
not_simulated = pytest.mark.parametrize("backend", ["host", "cuda"], indirect=True)


def graph_of(name):
    g = kiln.GraphBuilder()
    g.output("y", FORMULAS[name][0](g.input("x", "f32", ["m", "n"])))
    return g


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return np.random.default_rng(0).integers(-8, 9, shape).astype(np.float32)


def assert_right(name, got, x):
    want = FORMULAS[name][1](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(got, want, rtol=1e-4 if name == "softmax" else 0, strict=True)


@each_formula
def test_extents_of_0_and_1_and_past_65535(backend, name):
    arrays = [whole_numbers(*shape) for shape in SHAPES]
    tensors = [backend.put(x) for x in arrays]
    examples = [None, *([x] for x in tensors)]
    general, *bound = kiln.compile_batch([graph_of(name)] * len(examples), backend.target, examples)
    for x, tensor, specialised in zip(arrays, tensors, bound, strict=True):
        for kernel in (general, specialised):
            assert_right(name, backend.get(kernel(tensor)[0]), x)


@each_formula
@pytest.mark.parametrize(("m", "n"), [(300, 3), (5, 200)])
def test_a_hint_changes_no_result(backend, name, m, n):
    g = graph_of(name)
    g.hint("m", m)
    g.hint("n", n)
    assert "near the hints" in kiln.explain(g, backend.target)
    kernel = kiln.compile(g, backend.target)
    for shape in [(m, n), (m + 1, n), (m, n + 1), (2 * m, n + 8), (1, n), (m, 1), (0, n)]:
        x = whole_numbers(*shape)
        assert_right(name, backend.get(kernel(backend.put(x))[0]), x)


@pytest.mark.parametrize("target", ["host", "simulated:sm_90"])
def test_offsets_past_32_bits(target):
    simulator = pytest.importorskip("tests.simulator")  # Its fixture would skip so large a tensor.
    g = kiln.GraphBuilder()
    g.output("y", g.input("x", "u8", ["m", "n"]).slice(1, 0, {"scalar": 0}).max(1))
    assert "needs 64 bits" in kiln.explain(g, "cuda:sm_90")
    kernel = simulator.compile(g, target)
    for pitch in (64, 2**31 + 64):
        # Only the pages that are touched take memory.
        x = np.frombuffer(mmap.mmap(-1, 3 * pitch), np.uint8).reshape(3, pitch)
        x[:, :50] = np.arange(150).reshape(3, 50)
        assert kernel(x, scalars=[50])[0].tolist() == [49, 99, 149]


@each_formula
@pytest.mark.parametrize(
    "view",
    [lambda x: x.ravel()[1:-131].reshape(66, 132), lambda x: x.T, lambda x: x[1:, 3::2]],
    ids=["misaligned", "transposed", "strided"],
)
def test_views(backend, name, view):
    x = whole_numbers(67, 132)
    tensor = view(backend.put(x))
    (y,) = kiln.compile(graph_of(name), backend.target, [tensor])(tensor)
    assert_right(name, backend.get(y), view(x))


@pytest.mark.parametrize(
    "name", [name for name in FORMULAS if name not in ("sum", "batched product")]
)
def test_an_output_may_be_the_input_or_overlap_it(backend, name):
    side = 72 if backend.target.startswith("simulated") else 520
    x = whole_numbers(side + 1, side)
    kernel = kiln.compile(graph_of(name), backend.target)
    for shift in (0, 1, side):
        memory = backend.put(x).ravel()
        source, target = (memory[at : at + side**2].reshape(side, side) for at in (0, shift))
        kernel(source, out=target)
        assert_right(name, backend.get(target), x[:side])


@each_formula
@not_simulated
def test_every_launch_gives_the_same_bits(backend, name):
    kernel = kiln.compile(graph_of(name), backend.target)
    rng = np.random.default_rng(1)
    for shape in [(2, 200_000), (3000, 130)]:
        x = backend.put(rng.standard_normal(shape, np.float32))
        assert len({backend.get(kernel(x)[0]).tobytes() for _ in range(4)}) == 1


@not_simulated
def test_a_thousand_extents_and_scalars_need_one_compile(backend, monkeypatch):
    g = kiln.GraphBuilder()
    g.output("y", (g.input("x", "f32", ["m", "n"]) * g.scalar(0)).cumsum(1).sum(0))
    kernel = kiln.compile(g, backend.target)
    monkeypatch.setattr(kernel, "_compile_for", None)
    ones = backend.put(np.ones(7 * 1000, np.float32))
    for n in range(1, 1001):
        m = n % 7 + 1
        (y,) = kernel(ones[: m * n].reshape(m, n), scalars=[n])
        assert backend.get(y)[-1] == m * n * n


@pytest.mark.parametrize("bound", [False, True])
@not_simulated
def test_tensors_past_2_to_the_32_elements(backend, bound):
    """x[i, j] = rows[i] + columns[j] stays on the device, and its last rows lie past 2^32."""
    side = 65_600
    rng = np.random.default_rng(2)
    rows, columns = rng.integers(0, 100, (2, side), np.uint8)
    rows[-2] = columns[-7] = 120
    picks = np.array([0, 2**31 + 5, 2**32 + 5, side**2 - 1])

    def run(g, *tensors):
        return kiln.compile(g, backend.target, tensors if bound else None)(*tensors)

    g = kiln.GraphBuilder()
    g.output("x", g.input("rows", "u8", ["m"]).unsqueeze(1) + g.input("columns", "u8", ["n"]))
    (x,) = run(g, backend.put(rows), backend.put(columns))

    g = kiln.GraphBuilder()
    matrix = g.input("x", "u8", ["m", "n"])
    flat = matrix.reshape([-1])
    g.output("row_maxima", matrix.max(1))
    g.output("column_maxima", matrix.max(0))
    g.output("peak", flat.argmax(0))
    g.output("picked", flat.flip(0).index_select(g.input("picks", "i64", ["k"]), 0))
    row_maxima, column_maxima, peak, picked = map(backend.get, run(g, x, backend.put(picks)))

    np.testing.assert_array_equal(row_maxima, rows + 120)
    np.testing.assert_array_equal(column_maxima, columns + 120)
    assert peak == (side - 2) * side + side - 7
    np.testing.assert_array_equal(picked, rows[::-1][picks // side] + columns[::-1][picks % side])


@not_simulated
def test_a_small_tensor_joined_after_2_to_the_31_elements(backend):
    g = kiln.GraphBuilder()
    head = g.input("head", "u8", ["m", 1]).broadcast_to(["m", 2**16]).reshape([-1])
    g.output("peak", g.concat([head, g.input("tail", "u8", [8])], 0).argmax(0))
    head, tail = np.zeros((2**15 + 1, 1), np.uint8), np.arange(8, dtype=np.uint8)
    (peak,) = kiln.compile(g, backend.target)(backend.put(head), backend.put(tail))
    assert backend.get(peak) == head.size * 2**16 + 7
