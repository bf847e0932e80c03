"""Matrix products and attention, on both sides of each size at which their algorithm changes."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from guard_pages import before_a_guard_page

import kiln

DTYPES = {
    "bf16": ml_dtypes.bfloat16,
    "f8e4m3fn": ml_dtypes.float8_e4m3fn,
    **{f"f{bits}": np.dtype(f"f{bits // 8}").type for bits in (16, 32, 64)},
    **{
        f"{kind}{8 * size}": np.dtype(f"{kind}{size}").type
        for kind in "iu"
        for size in (1, 2, 4, 8)
    },
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
INF = float("inf")


class Runner:
    """Runs `build(*inputs)`, with the shapes compiled in or as the symbols that `axes` names."""

    def __init__(self, target):
        self.target = target
        self.on_gpu = target == "cuda"
        # What the target's fastest products take.
        self.float = "f32" if target.startswith("host") else "bf16"

    def graph(self, build, arrays, axes=None):
        graph = kiln.GraphBuilder()
        shapes = axes or [array.shape for array in arrays]
        inputs = [
            graph.input(f"x{i}", NAMES[array.dtype.type], list(shape))
            for i, (array, shape) in enumerate(zip(arrays, shapes, strict=True))
        ]
        outputs = build(*inputs)
        for i, output in enumerate(outputs if isinstance(outputs, list) else [outputs]):
            graph.output(f"y{i}", output)
        return graph

    def __call__(self, build, *arrays, axes=None, scalars=None):
        kernel = kiln.compile(self.graph(build, arrays, axes), target=self.target)
        arrays = [np.ascontiguousarray(array) for array in arrays]
        if self.on_gpu:
            outputs = [kiln.to_numpy(y) for y in kernel(*map(kiln.to_gpu, arrays), scalars=scalars)]
        else:
            outputs = kernel(*arrays, scalars=scalars)
        return outputs[0] if len(outputs) == 1 else outputs


SIMULATED = ["simulated:sm_80", "simulated:sm_75"]  # With tensor cores, and without.


@pytest.fixture
def element_cost():
    return 9


def runner(request):
    request.getfixturevalue("require_target")(request.param)
    return Runner(request.param)


@pytest.fixture(params=["host", "cuda", "simulated:sm_90", "simulated:sm_80"])
def run(request):
    return runner(request)


@pytest.fixture(params=["host", "host:x86-64-v3", "host:x86-64-v2", "cuda", *SIMULATED])
def run_at_each_level(request):
    return runner(request)


def whole(dtype, *shape, seed=0):
    """Small whole numbers, whose sums of products are exact in any order."""
    rng = np.random.default_rng([seed, *shape])
    return rng.integers(-3, 4, shape).astype(DTYPES[dtype])


def normal(dtype, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(DTYPES[dtype])


def wide(x):
    return x.astype(np.float64)


def assert_exact(got, want):
    np.testing.assert_array_equal(wide(got), wide(want.astype(got.dtype)), strict=True)


def flipped(x, flips):
    if not flips:
        return x
    return x.swapaxes(-1, -2) if isinstance(x, np.ndarray) else x.transpose()


def check_product(run, dtype, m, k, n, layout, symbolic=False):
    """In `layout`, t marks an operand that is stored transposed."""
    a, b = whole(dtype, m, k), whole(dtype, k, n, seed=1)
    flips = [letter == "t" for letter in layout]
    axes = [names[:: -1 if f else 1] for names, f in zip(["mk", "kn"], flips, strict=True)]
    got = run(
        lambda x, y: flipped(x, flips[0]) @ flipped(y, flips[1]),
        flipped(a, flips[0]),
        flipped(b, flips[1]),
        axes=axes if symbolic else None,
    )
    exact = np.int64 if dtype[0] in "iu" else np.float64
    assert_exact(got, a.astype(exact) @ b.astype(exact))


SHAPES = [
    (1, 300, 70),
    (3, 64, 5),
    (4, 1100, 37),
    (16, 2304, 1072),
    (17, 24, 40),
    (33, 1300, 130),
    (200, 515, 7),
    (256, 128, 256),
    (1100, 40, 72),
    (7, 9001, 19),
    (50, 4200, 24),
]


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_shapes(run, shape, layout):
    check_product(run, run.float, *shape, layout)


@pytest.mark.parametrize("layout", ["nn", "nt", "tn"])
def test_one_kernel_serves_every_shape(run_at_each_level, layout):
    for shape in [*SHAPES, (0, 8, 8), (40, 0, 8), (4, 0, 8), (8, 8, 0), (1, 1, 1)]:
        check_product(run_at_each_level, run_at_each_level.float, *shape, layout, symbolic=True)


@pytest.mark.parametrize("dtype", ["f64", "f32", "f16", "bf16", "i8", "u16", "i32", "i64"])
@pytest.mark.parametrize(
    "case", [(70, 90, 50, "nt"), (5, 200, 33, "nt"), (5, 80, 100, "nn")], ids=str
)
def test_dtypes(run, dtype, case):
    check_product(run, dtype, *case)


@pytest.mark.parametrize(
    ("stored", "multiplied"), [("bf16", "f32"), ("f8e4m3fn", "bf16"), ("i8", "i32"), ("i8", "f16")]
)
@pytest.mark.parametrize("m", [2, 130])
def test_casts_join_the_loads(run, stored, multiplied, m):
    x, w = whole(stored, m, 256), whole(stored, 96, 256, seed=1)
    got = run(lambda x, w: x.cast(multiplied) @ w.cast(multiplied).transpose(), x, w)
    assert_exact(got, wide(x) @ wide(w).T)


def test_f32_keeps_all_its_bits(run):
    x = np.full((128, 64), 1 + 2**-20, np.float32)
    assert_exact(run(lambda x, y: x @ y, x, np.eye(64, dtype=np.float32)), x)


@pytest.mark.parametrize("m", [4, 64])
@pytest.mark.parametrize("layout", ["nn", "nt"])
def test_long_sums_stay_within_the_bound(run, m, layout):
    k = 1 << 15
    x, y = np.full((m, k), 0.1, np.float32), np.ones((k, 48), np.float32)
    got = run(lambda x, y: x @ flipped(y, layout == "nt"), x, flipped(y, layout == "nt"))
    np.testing.assert_allclose(got, wide(x) @ wide(y), rtol=(8 + 2 * k**0.5) * 2**-23)


@pytest.mark.parametrize("m", [3, 45])
def test_infinities_stay_in_their_row_and_column(run, m):
    x, w = whole(run.float, m, 77), whole(run.float, 21, 77, seed=1)
    x[-1, -1], w[-1, -1] = INF, -INF
    with np.errstate(invalid="ignore"):
        want = (wide(x)[:, None] * wide(w)).sum(-1)
    assert_exact(run(lambda x, w: x @ w.transpose(), x, w), want)


def test_padding_is_not_computed_into_the_sums(run):
    x, w = np.ones((3, 77), np.float32), np.full((20, 77), 0.5, np.float32)
    assert_exact(run(lambda x, w: x @ w.recip().transpose(), x, w), x @ (1 / w).T)


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 32, 32), (5, 32, 32)],
        [(2, 3, 20, 72), (72, 40)],
        [(20, 72), (2, 3, 72, 40)],
        [(2, 1, 9, 64), (3, 64, 136)],
        [(2, 3, 1, 128), (2, 1, 128, 48)],
        [(100, 3, 3), (100, 3, 3)],
    ],
    ids=str,
)
def test_batches(run, shapes):
    x, y = (whole(run.float, *shape, seed=i) for i, shape in enumerate(shapes))
    assert_exact(run(lambda x, y: x @ y, x, y), wide(x) @ wide(y))


@pytest.mark.parametrize(
    "shape", [(2, 128, 72), (150, 64, 136), (16, 8192, 32), (300, 256, 4)], ids=str
)
def test_neighbours_join_the_stores(run, shape):
    m, k, n = shape
    arrays = [
        whole(run.float, *size, seed=i) for i, size in enumerate([(m, k), (n, k), (n,), (m, n)])
    ]

    def build(x, w, bias, residual):
        y = x.cast("f32") @ w.cast("f32").transpose()
        return [y, ((y + bias.cast("f32")).relu() + residual.cast("f32")).cast(run.float)]

    x, w, bias, residual = map(wide, arrays)
    plain, fused = run(build, *arrays)
    assert_exact(plain, x @ w.T)
    assert_exact(fused, np.maximum(x @ w.T + bias, 0) + residual)


def test_heads_are_split_by_the_stores(run):
    x, w = whole(run.float, 2, 40, 64), whole(run.float, 64, 96)
    got = run(lambda x, w: (x @ w).reshape([2, 40, 4, 24]).permute([0, 2, 1, 3]), x, w)
    assert_exact(got, (wide(x) @ wide(w)).reshape(2, 40, 4, 24).transpose(0, 2, 1, 3))


@pytest.mark.parametrize("m", [1, 48])
def test_chained_products(run, m):
    x, up, down = whole("f32", m, 64), whole("f32", 64, 136), whole("f32", 40, 136)
    got = run(lambda x, up, down: (x @ up).relu() @ down.transpose(), x, up, down)
    assert_exact(got, np.maximum(x @ up, 0) @ down.T)


def test_convolution(run):
    x, w = whole(run.float, 2, 8, 50), whole(run.float, 24, 8 * 3)

    def build(x, w):
        windows = x.op("pad", pads=[[0, 0], [0, 0], [1, 1]]).op("unfold", axis=2, length=3, step=1)
        return w @ windows.permute([0, 1, 3, 2]).reshape([2, 24, 50])

    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(wide(x), [(0, 0), (0, 0), (1, 1)]), 3, 2
    )
    assert_exact(run(build, x, w), wide(w) @ windows.swapaxes(2, 3).reshape(2, 24, 50))


@pytest.mark.parametrize("m", [2, 70])
def test_gathered_operands(run, m):
    x, table = whole(run.float, m, 64), whole(run.float, 50, 64)
    rows = np.arange(40, dtype=np.int64) * 7 % 50

    def build(x, table, rows, oob="clamp"):
        return x @ table.index_select(rows, 0, oob).transpose()

    assert_exact(run(build, x, table, rows), wide(x) @ wide(table)[rows].T)
    with pytest.raises(kiln.FaultError):
        kernel = kiln.compile(
            run.graph(lambda *x: build(*x, "error"), [x, table, rows]), run.target
        )
        kernel(*map(kiln.to_gpu if run.on_gpu else np.asarray, [x, table, rows + 5]))
        kernel.check()


@pytest.mark.parametrize("carries", [False, True])
def test_products_in_a_scan(run, carries):
    xs, w = whole("f32", 3, 20, 32), whole("f32", 32, 32)

    def build(xs, w):
        def step(carry, x):
            following = (carry + x) @ w if carries else carry + x @ w
            return following, following

        g = xs.builder
        zeros = g.const(0, "f32", [20, 32])
        return g.scan(step, zeros, [xs], bound=3, carry_shape=[20, 32], row_shapes=[[20, 32]])[1]

    want = np.zeros((20, 32))
    for x in xs:
        want = (want + x) @ w if carries else want + x @ w
    assert_exact(run(build, xs, w), want)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("group", [32, 128])
@pytest.mark.parametrize("m", [1, 3, 16, 80])
def test_four_bit_weights(run_at_each_level, m, group, symbolic):
    run, k, n = run_at_each_level, 1280, 72
    rng = np.random.default_rng(0)
    x, q = whole(run.float, m, k), rng.integers(0, 256, (n, k // 2), np.uint8)
    scales = rng.choice([0.5, 1, 2], (n, k // group, 1)).astype(DTYPES[run.float])

    def build(x, q, scales):
        levels = q.builder.concat([(q & 15).unsqueeze(2), (q >> 4).unsqueeze(2)], 2)
        w = (levels.reshape([n, k // group, group]).cast("f32") + -8) * scales.cast("f32")
        return x @ w.cast(run.float).reshape([n, k]).transpose()

    w = (wide(np.stack([q & 15, q >> 4], 2)).reshape(n, -1, group) - 8) * wide(scales)
    axes = [("m", k), q.shape, scales.shape] if symbolic else None
    assert_exact(run(build, x, q, scales, axes=axes), wide(x) @ w.reshape(n, k).T)


@pytest.mark.parametrize("layout", ["nn", "nt"])
@pytest.mark.parametrize("shape", [(297, 300, 2), (3, 77, 21), (45, 77, 21)], ids=str)
def test_nothing_is_read_past_an_operand(shape, layout):
    (m, k, n), flips = shape, layout == "nt"
    x, w = whole("f32", m, k), whole("f32", k, n)
    got = Runner("host")(
        lambda x, w: (x * 2 + 1) @ flipped(w, flips),
        before_a_guard_page(x),
        before_a_guard_page(flipped(w, flips)),
        axes=[(m, "k"), (n, "k") if flips else ("k", n)],
    )
    assert_exact(got, (x * 2 + 1) @ w)


def test_bits_do_not_depend_on_the_threads():
    script = """if True:
        import hashlib, kiln, numpy as np
        g = kiln.GraphBuilder()
        g.output("y", g.input("x", "f32", ["m", 8192]) @ g.input("w", "f32", [8192, 96]))
        rng, kernel = np.random.default_rng(0), kiln.compile(g)
        for m in (4, 60):
            (y,) = kernel(rng.random((m, 8192), np.float32), rng.random((8192, 96), np.float32))
            print(hashlib.sha256(y.tobytes()).hexdigest())
    """
    with pytest.MonkeyPatch.context() as patch:
        digests = set()
        for threads in ("1", "3"):
            patch.setenv("OMP_NUM_THREADS", threads)
            digests.add(subprocess.check_output([sys.executable, "-c", script]))
    assert len(digests) == 1


def softmax(scores):
    with np.errstate(invalid="ignore"):
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-INF))
        return weights / weights.sum(-1, keepdims=True)


def assert_close(got, want):
    tolerance = {"f64": 1e-12, "f32": 2e-5, "f16": 4e-3, "bf16": 3e-2}[NAMES[got.dtype.type]]
    np.testing.assert_allclose(wide(got), want, rtol=tolerance, atol=tolerance, strict=True)


def qkv(dtype, batch, m, n, depth=64, width=64):
    shapes = [(m, depth), (n, depth), (n, width)]
    return [normal(dtype, *batch, *shape, seed=i) for i, shape in enumerate(shapes)]


def attention(q, k, v, change=lambda s: s, normalise=lambda s: s.softmax()):
    dtype = "f64" if q.dtype == "f64" else "f32"
    scores = q.cast(dtype) @ k.cast(dtype).transpose() * 0.125
    return normalise(change(scores)).cast(v.dtype) @ v


def expected(q, k, v, change=lambda s: s):
    return softmax(change(wide(q) @ wide(k).swapaxes(-1, -2) * 0.125)) @ wide(v)


def is_fused(run, build, arrays):
    return "attention" in kiln.explain(run.graph(build, arrays), run.target)


def positions(scores, m, n, dtype="i64"):
    return scores.builder.iota(m, dtype).unsqueeze(1), scores.builder.iota(n, dtype).unsqueeze(0)


def causal(scores, m, n):
    i, j = positions(scores, m, n)
    return scores.masked_fill(j > i, -INF)


def hidden_above_diagonal(scores):
    return np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -INF)


@pytest.mark.parametrize("dtype", ["f64", "f32", "f16", "bf16"])
@pytest.mark.parametrize(
    "shape", [(1, 200, 64, 64), (13, 5, 8, 3), (130, 333, 40, 72), (256, 256, 128, 128)], ids=str
)
def test_attention_shapes(run, dtype, shape):
    arrays = qkv(dtype, (2,), *shape)
    got = run(lambda *x: attention(*x, lambda s: causal(s, *shape[:2])), *arrays)
    assert_close(got, expected(*arrays, hidden_above_diagonal))


def test_one_attention_kernel_serves_every_length(run_at_each_level):
    run, axes = run_at_each_level, [("b", "m", 64), ("b", "n", 64), ("b", "n", 64)]
    for m, n in [(1, 1), (70, 300), (300, 70), (5, 0), (0, 5)]:
        arrays = qkv(run.float, (2,), m, n)
        got = run(lambda *x: attention(*x, lambda s: causal(s, "m", "n")), *arrays, axes=axes)
        assert_close(got, expected(*arrays, hidden_above_diagonal))


def centred(s):
    return s - s.max(-1, keepdim=True)


def divided(s):
    e = centred(s).exp()
    return e / e.sum(-1, keepdim=True)


def scaled(s):
    e = (-s.max(-1).maximum(-INF).unsqueeze(2) + s).exp()
    return e.sum(-1, keepdim=True).recip() * e


def through_log_sum_exp(s):
    highest = s.max(-1, keepdim=True)
    return (s - (highest + (s - highest).exp().sum(-1, keepdim=True).log())).exp()


SOFTMAXES = {
    "divided": divided,
    "scaled": scaled,
    "log_sum_exp": through_log_sum_exp,
    "log_softmax": lambda s: s.log_softmax().exp(),
    "flattened": lambda s: s.reshape([2 * 128, 160]).softmax().reshape([2, 128, 160]),
    "transposed": lambda s: (lambda e: e / e.sum(1, keepdim=True))(
        (lambda t: t - t.max(1, keepdim=True))(s.transpose()).exp()
    ).transpose(),
}


@pytest.mark.parametrize("name", SOFTMAXES)
def test_any_softmax_is_fused(run, name):
    def build(q, k, v):
        return attention(q, k, v, lambda s: causal((s / 5).tanh() * 5, 128, 160), SOFTMAXES[name])

    arrays = qkv(run.float, (2,), 128, 160)
    assert is_fused(run, build, arrays)
    want = expected(*arrays, lambda s: hidden_above_diagonal(np.tanh(s / 5) * 5))
    assert_close(run(build, *arrays), want)


def test_lookalikes_are_not_taken_for_attention(run):
    def along_queries(s):
        e = centred(s).exp()
        return e / e.sum(-2, keepdim=True)

    q, k, v = arrays = qkv("f32", (), 64, 64)
    e = np.exp(wide(q) @ wide(k).T * 0.125)
    e /= e.max(-1, keepdims=True)
    got = run(lambda *x: attention(*x, normalise=along_queries), *arrays)
    assert_close(got, e / e.sum(0) @ wide(v))


def test_weights_that_are_an_output_too(run):
    def build(q, k, v):
        weights = (q @ k.transpose() * 0.125).softmax()
        return [weights @ v, weights]

    q, k, v = qkv("f32", (2,), 48, 80)
    out, weights = run(build, q, k, v)
    assert_close(out, expected(q, k, v))
    assert_close(weights, expected(q, k, np.eye(80)))


M, N = 300, 1000


def constant(s, value, dtype="f32"):
    return s.builder.const(value, dtype, [M, N])


def hiding(condition, dtype="i64"):
    return lambda s: s.masked_fill(condition(*positions(s, M, N, dtype)), -INF)


def offset(x):
    return x.builder.scalar(0, x.dtype)


# Each mask, and where it keeps the score.
MASKS = {
    "iota": (hiding(lambda i, j: j > i), lambda i, j: j <= i),
    "float_iota": (hiding(lambda i, j: j - i > 7, "f32"), lambda i, j: j - i <= 7),
    "added_triu": (lambda s: s + constant(s, -INF).triu(1), lambda i, j: j <= i),
    "tril_of_ones": (
        lambda s: s.masked_fill(constant(s, 1).tril(3).equal(0), -INF),
        lambda i, j: j <= i + 3,
    ),
    "where": (lambda s: s.builder.where(constant(s, 1, "u8").tril(), s, -INF), lambda i, j: j <= i),
    "window": (
        hiding(lambda i, j: (j > i) | (i - j > 70), "i32"),
        lambda i, j: (j <= i) & (i - j <= 70),
    ),
    "band": (hiding(lambda i, j: abs(i - j) > 40), lambda i, j: abs(i - j) <= 40),
    "sinks": (
        hiding(lambda i, j: (j > i) | ((i - j > 20) & (j > 3))),
        lambda i, j: (j <= i) & ((i - j <= 20) | (j <= 3)),
    ),
    "blocks": (hiding(lambda i, j: i // 50 != j // 50), lambda i, j: i // 50 == j // 50),
    "offset": (hiding(lambda i, j: j > i + offset(i)), lambda i, j: j <= i + 100),
    "empty_rows": (hiding(lambda i, j: j >= i - 150), lambda i, j: j < i - 150),
}


@pytest.mark.parametrize("name", MASKS)
def test_masked_tiles_are_skipped(run, name):
    mask, keeps = MASKS[name]
    q, k, v = qkv(run.float, (), M, N)
    want = expected(q, k, v, lambda s: np.where(keeps(*np.indices((M, N))), s, -INF))
    v[-100:] = np.nan  # Any tile that read these would give NaN.
    scalars = [100] if name == "offset" else None
    assert_close(run(lambda *x: attention(*x, mask), q, k, v, scalars=scalars), want)


def test_bias_and_masks_from_data(run):
    m, n = 100, 210
    arrays = qkv(run.float, (2, 3), m, n)
    bias = normal(run.float, 3, m, n)
    hidden = (normal("f32", 2, 1, m, n) > 1).astype(np.uint8)
    lengths = np.array([200, 17], np.int32).reshape(2, 1, 1, 1)

    def build(q, k, v, bias, hidden, lengths):
        def change(s):
            padding = s.builder.iota(n, "i32") >= lengths
            return (s + bias.cast("f32")).masked_fill(hidden | padding, -INF)

        return attention(q, k, v, change)

    kept = (hidden == 0) & (np.arange(n) < lengths)
    want = expected(*arrays, lambda s: np.where(kept, s + wide(bias), -INF))
    assert is_fused(run, build, [*arrays, bias, hidden, lengths])
    assert_close(run(build, *arrays, bias, hidden, lengths), want)


def test_rows_with_special_scores(run):
    arrays = qkv(run.float, (), 64, 300)
    bias = np.zeros((64, 300), np.float32)
    bias[0, 5], bias[1, 299], bias[2], bias[3, :200] = np.nan, INF, -INF, -INF
    bias[4, :100], bias[5, 100:] = -1e30, -1e30
    got = run(lambda q, k, v, bias: attention(q, k, v, lambda s: s + bias), *arrays, bias)
    assert np.isnan(wide(got)).all(-1).tolist() == [True] * 3 + [False] * 61
    assert_close(got, expected(*arrays, lambda s: s + bias))


@pytest.mark.parametrize("m", [1, 4, 70])
def test_grouped_heads_between_layout_ops(run, m):
    n, heads, groups = 150, 8, 2
    q = normal(run.float, 2, m, heads, 64)
    k, v = (normal(run.float, 2, n, groups, 64, seed=seed) for seed in (1, 2))

    def build(q, k, v):
        def repeated(x):
            x = x.permute([0, 2, 1, 3]).unsqueeze(2)
            return x.broadcast_to([2, groups, heads // groups, n, 64]).reshape([2 * heads, n, 64])

        q = q.permute([0, 2, 1, 3]).reshape([2 * heads, m, 64])
        out = attention(q, repeated(k), repeated(v), lambda s: causal(s, m, n))
        return out.reshape([2, heads, m, 64]).permute([0, 2, 1, 3]).reshape([2, m, heads * 64])

    shared = [np.repeat(x.swapaxes(1, 2), heads // groups, 1) for x in (k, v)]
    want = expected(q.swapaxes(1, 2), *shared, hidden_above_diagonal)
    assert_close(run(build, q, k, v), want.swapaxes(1, 2).reshape(2, m, -1))
