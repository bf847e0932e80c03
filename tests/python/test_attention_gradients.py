"""Attention's statistics, dropout, masks from data and gradient, which store no scores."""

import re

import numpy as np
import pytest
import test_products
from test_products import INF, assert_close, causal, normal, qkv, softmax, wide

import kiln

run, element_cost = test_products.run, test_products.element_cost  # Fixtures.


def scores_of(q, k):
    return (q @ k.transpose()).cast("f64" if q.dtype == "f64" else "f32") * 0.125


def schedules(run, graph):
    """Of the kernels that multiply."""
    text = kiln.explain(graph, run.target)
    return re.findall(r"kernel \d+: (attention|chained products, \d then \d|product)", text)


def moved(run, graph):
    return sum(map(int, re.findall(r"moves (\d+) bytes", kiln.explain(graph, run.target))))


@pytest.mark.parametrize(("m", "n"), [(130, 333), (6, 700)])
def test_log_sum_exp_comes_from_the_same_kernel(run, m, n):
    def build(q, k, v, bias):
        s = causal(scores_of(q, k) + bias, m, n)
        largest = s.max(-1, True)
        total = (s - largest).exp().sum(-1, True)
        out = (s.softmax().cast(v.dtype) @ v).cast("f32").masked_fill(largest.equal(-INF), 0)
        return [total.log() + largest, largest, out.cast(v.dtype)]

    bias = np.zeros((m, 1), np.float32)
    bias[3], bias[m // 2 + 1] = -INF, np.nan
    q, k, v = arrays = qkv(run.float, (2,), m, n)
    assert schedules(run, run.graph(build, [*arrays, bias])) == ["attention"]
    s = np.where(np.tri(m, n, dtype=bool), wide(q) @ wide(k).swapaxes(1, 2) * 0.125 + bias, -INF)
    largest = s.max(-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        log_sum = np.log(np.exp(s - largest).sum(-1, keepdims=True)) + largest
    want = [log_sum, largest, np.where(largest == -INF, 0, softmax(s) @ wide(v))]
    for got, each in zip(run(build, *arrays, bias), want, strict=True):
        assert_close(got, each)


def test_the_largest_score_keeps_a_nan_beside_an_infinity(run):
    def build(q, k, v, bias):
        s = scores_of(q, k) + bias
        return [s.max(-1), s.softmax().cast(v.dtype) @ v]

    bias = np.zeros((40, 200), np.float32)
    bias[1:4, 7], bias[2, 150], bias[3, 2] = INF, np.nan, np.nan
    arrays = [*qkv(run.float, (), 40, 200), bias]
    assert schedules(run, run.graph(build, arrays)) == ["attention"]
    np.testing.assert_array_equal(run(build, *arrays)[0][1:4], [INF, np.nan, np.nan])


def test_the_builders_logsumexp_and_dropout_join_the_kernel(run):
    def build(q, k, v):
        s = scores_of(q, k)
        return [s.softmax().dropout(0.25, 7).cast(v.dtype) @ v, s.logsumexp(-1)]

    q, k, _ = arrays = qkv(run.float, (2,), 70, 200)
    assert schedules(run, run.graph(build, arrays)) == ["attention"]
    want = np.log(np.exp(wide(q) @ wide(k).swapaxes(1, 2) * 0.125).sum(-1))
    assert_close(run(build, *arrays)[1], want)


@pytest.mark.parametrize(
    "change",
    [
        lambda p, where: p * p,
        lambda p, where: p * (1 - p),
        lambda p, where: p / (p + 0.1),
        lambda p, where: where(p == p, p, 0),
    ],
    ids=["square", "slope", "quotient", "nan to 0"],
)
def test_weights_that_are_no_multiple_of_the_softmax(run, change):
    def build(q, k, v):
        return change(scores_of(q, k).softmax(), q.builder.where) @ v

    q, k, v = arrays = qkv("f32", (2,), 70, 100)
    p = softmax(wide(q) @ wide(k).swapaxes(1, 2) * 0.125)
    assert_close(run(build, *arrays), change(p, np.where) @ wide(v))


def test_a_second_mask_clears_a_row_that_sees_nothing(run):
    def build(q, k, v, hidden):
        return scores_of(q, k).masked_fill(hidden, -INF).softmax().masked_fill(hidden, 0) @ v

    hidden = np.triu(np.ones((70, 100), np.uint8))
    got = run(build, *qkv("f32", (), 70, 100), hidden)
    assert (got[0] == 0).all() and np.isfinite(got).all()


def test_values_that_need_the_softmaxs_own_maximum(run):
    def build(q, k, v):
        s = scores_of(q, k)
        largest = s.max(-1, True)
        each = (s - largest).exp()
        return (each / each.sum(-1, True)) @ (v + largest)

    q, k, v = qkv("f32", (), 64, 64)
    s = wide(q) @ wide(k).T * 0.125
    assert_close(run(build, q, k, v), softmax(s) @ (v + s.max(-1, keepdims=True)))


@pytest.mark.parametrize("n", [700, 2100])
def test_tiles_that_data_hides_are_skipped(run, n):
    m = 256
    q, k, v = qkv(run.float, (2, 3), m, n)
    of_queries = np.array([np.arange(m) // 90, np.arange(m) // 200], np.int32).reshape(2, 1, m, 1)
    of_keys = np.array([np.arange(n) // 100, np.arange(n) // 130], np.int32).reshape(2, 1, 1, n)
    want = softmax(np.where(of_queries == of_keys, wide(q) @ wide(k).swapaxes(2, 3) * 0.125, -INF))
    want = want @ wide(v)
    v[:, :, 400:] = np.nan  # Any tile that read these would give NaN.

    def build(q, k, v, i, j):
        return scores_of(q, k).masked_fill(i.ne(j), -INF).softmax().cast(v.dtype) @ v

    assert_close(run(build, q, k, v, of_queries, of_keys), want)


def gradients(q, k, v, g, kept, keep=1.0, cap=None):
    q, k, v, g = map(wide, (q, k, v, g))
    s = q @ k.swapaxes(-1, -2) * 0.125
    p = softmax(np.where(kept, cap * np.tanh(s / cap) if cap else s, -INF))
    dp = g @ v.swapaxes(-1, -2) * keep
    ds = p * (dp - (p * dp).sum(-1, keepdims=True)) * 0.125
    ds = ds * (1 - np.tanh(s / cap) ** 2) if cap else ds
    return [ds @ k, ds.swapaxes(-1, -2) @ q, (p * keep).swapaxes(-1, -2) @ g]


def backward(run, build, arrays, axes=None):
    return kiln.grad(run.graph(build, arrays, axes), ["x0", "x1", "x2"])


def check_gradients(run, graph, arrays, want):
    kernel = kiln.compile(graph, run.target)
    got = kernel(*map(kiln.to_gpu, arrays)) if run.on_gpu else kernel(*arrays)
    for result, each in zip(got, want, strict=True):
        assert_close(kiln.to_numpy(result) if run.on_gpu else result, each)


BACKWARD = ["attention", "chained products, 2 then 1", "chained products, 2 then 2"]


@pytest.mark.parametrize(
    ("dtype", "m", "n", "depth", "width"),
    [
        ("bf16", 256, 256, 128, 128),
        ("f16", 130, 333, 64, 64),
        ("f32", 100, 75, 40, 24),
        ("f64", 70, 70, 16, 16),
    ],
)
def test_gradient(run, dtype, m, n, depth, width):
    def build(q, k, v):
        return causal(scores_of(q, k), m, n).softmax().cast(v.dtype) @ v

    arrays, g = qkv(dtype, (2,), m, n, depth, width), normal(dtype, 2, m, width, seed=9)
    graph = backward(run, build, arrays)
    found = schedules(run, graph)
    assert "product" not in found
    assert depth != width or sorted(found) == BACKWARD
    check_gradients(run, graph, [*arrays, g], gradients(*arrays, g, np.tri(m, n, dtype=bool)))


def test_gradient_takes_memory_in_proportion_to_the_length(run):
    def bytes_at(n):
        def build(q, k, v):
            return scores_of(q, k).softmax().cast(v.dtype) @ v

        return moved(run, backward(run, build, qkv(run.float, (2,), n, n)))

    assert 0 < bytes_at(4096) <= 4.1 * bytes_at(1024)


def test_gradient_with_dropout_a_cap_and_documents(run):
    n = 400
    arrays, g = qkv(run.float, (2,), n, n), normal(run.float, 2, n, 64, seed=9)
    keeps = (normal("f32", 2, n, n) > -1).astype(np.uint8)
    documents = np.arange(n, dtype=np.int32) // 150

    def build(q, k, v, keeps, documents):
        s = (scores_of(q, k) / 3).tanh() * 3
        p = s.masked_fill(documents.unsqueeze(1).ne(documents), -INF).softmax()
        return (p * (keeps.cast("f32") * 1.25)).cast(v.dtype) @ v

    inputs = [*arrays, keeps, documents]
    graph = backward(run, build, inputs)
    assert sorted(schedules(run, graph)) == BACKWARD
    want = gradients(*arrays, g, documents[:, None] == documents, keeps * 1.25, cap=3)
    check_gradients(run, graph, [*inputs, g], want)


def test_gradient_at_any_length(run):
    def build(q, k, v):
        return causal(scores_of(q, k), "m", "n").softmax().cast(v.dtype) @ v

    axes = [("b", "m", 32), ("b", "n", 32), ("b", "n", 32)]
    graph = backward(run, build, qkv(run.float, (2,), 1, 1, 32, 32), axes)
    for m, n in [(1, 1), (70, 200), (200, 70), (0, 5), (5, 0)]:
        arrays, g = qkv(run.float, (2,), m, n, 32, 32), normal(run.float, 2, m, 32, seed=9)
        check_gradients(run, graph, [*arrays, g], gradients(*arrays, g, np.tri(m, n, dtype=bool)))


def test_one_tensor_as_keys_and_values(run):
    """Its gradient adds both results of one chain."""
    q, k, _ = qkv(run.float, (2,), 96, 128)
    g = normal(run.float, 2, 96, 64, seed=9)
    forward = run.graph(lambda q, k: scores_of(q, k).softmax().cast(k.dtype) @ k, [q, k])
    of_q, of_k, of_v = gradients(q, k, k, g, kept=True)
    check_gradients(run, kiln.grad(forward, ["x0", "x1"]), [q, k, g], [of_q, of_k + of_v])


def test_checked_indices_join_a_products_loads(run):
    x, table = normal(run.float, 64, 128), normal(run.float, 50, 128, seed=1)
    rows = np.arange(4000) % 50

    def build(x, table, rows):
        return x @ table.index_select(rows, 0).transpose()

    assert_close(
        run(lambda *x: build(*x) * 0.1, x, table, rows), wide(x) @ wide(table[rows]).T * 0.1
    )
    if not run.target.startswith("simulated"):
        rows[77] = 50
        kernel = kiln.compile(run.graph(build, [x, table, rows]), run.target)
        with pytest.raises(kiln.Error, match="out of range"):
            kernel(*(kiln.to_gpu(a) if run.on_gpu else a for a in (x, table, rows)))
            kernel.check()
