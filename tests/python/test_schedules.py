"""Shapes large enough for the schedules that random graphs seldom reach."""

import ml_dtypes
import numpy as np
import pytest
from guard_pages import after_a_guard_page, before_a_guard_page

import kiln


def softmax(x, axis):
    with np.errstate(invalid="ignore"):
        weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def variance(x, axis):
    centred = x - x.mean(axis, True)
    return (centred * centred).mean(axis, True)


def scan(x, kind, axis, **options):
    return x.prefix_scan(kind=kind, axis=axis, **options)


def exclusive_sums(x, axis):
    return x.cumsum(axis) - x


# Functions of a matrix and an axis, as a graph and in NumPy.
FORMULAS = {
    "standardize": (
        lambda x, axis: (x - x.mean(axis, True)) * variance(x, axis).rsqrt(),
        lambda x, axis: (x - x.mean(axis, keepdims=True)) / x.std(axis, keepdims=True),
    ),
    "softmax": (
        lambda x, axis: x.softmax() if axis else x.transpose().softmax().transpose(),
        softmax,
    ),
    "exclusive sums": (lambda x, axis: scan(x, "cumsum", axis, exclusive=True), exclusive_sums),
    "reverse maxima": (
        lambda x, axis: scan(x, "cummax", axis, reverse=True),
        lambda x, axis: np.flip(np.maximum.accumulate(np.flip(x, axis), axis), axis),
    ),
    "sums both ways": (
        lambda x, axis: scan(x, "cumsum", axis, reverse=True) - x.sum(axis, True),
        lambda x, axis: -exclusive_sums(x, axis),
    ),
    "log_cumsum_exp": (
        lambda x, axis: scan(x, "log_cumsum_exp", axis),
        np.logaddexp.accumulate,
    ),
}

SHAPES = {
    "tiny rows": ((40_001, 5), 1),
    "odd rows": ((11_003, 197), 1),
    "long odd rows": ((140, 20_011), 1),
    "split odd rows": ((3, 8192 * 90 - 1), 1),
    "one row": ((1, 8192 * 33 + 1), 1),
    "held columns": ((97, 4099), 0),
    "long columns": ((1501, 640), 0),
    "skinny columns": ((100_003, 3), 0),
}


def run(backend, formula, x, bound=True):
    g = kiln.GraphBuilder()
    dtype = {"float32": "f32", "float64": "f64", "int16": "i16"}[x.dtype.name]
    g.output("y", formula(g.input("x", dtype, list(x.shape) if bound else ["m", "n"])))
    (result,) = kiln.compile(g, target=backend.target)(backend.put(x))
    return backend.get(result)


def normal(shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", FORMULAS)
def test_matches_numpy(backend, name, shape):
    (graph, reference), (extents, axis) = FORMULAS[name], SHAPES[shape]
    x = normal(extents)
    want = reference(x.astype(np.float64), axis)
    got = run(backend, lambda x: graph(x, axis), x)
    assert np.abs(got - want).max() <= 2e-5 * np.abs(want).max()


@pytest.mark.parametrize("extents", [(1100, 2048), (1100, 2049), (5, 4104)])
@pytest.mark.parametrize("name", ["standardize", "softmax", "log_cumsum_exp"])
def test_each_variant_for_a_symbolic_length(backend, name, extents):
    graph, reference = FORMULAS[name]
    x = normal(extents, np.float64)
    got = run(backend, lambda x: graph(x, 1), x, bound=False)
    np.testing.assert_allclose(got, reference(x, 1), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("dtype", [np.int16, np.float64])
def test_a_scan_of_over_a_thousand_parts_is_exact_on_whole_numbers(backend, dtype):
    x = np.random.default_rng(0).integers(-9, 9, (1, 8192 * 1057 + 3)).astype(dtype)
    got = run(backend, lambda x: x.op("cum_sum", axis=1), x)
    np.testing.assert_array_equal(got, x.cumsum(1, dtype))


@pytest.mark.parametrize("bound", [True, False], ids=["constant", "symbolic"])
@pytest.mark.parametrize(
    ("extents", "axis"),
    [
        ((40, 7), 1),
        ((9, 4096), 1),
        ((3, 2**20), 1),
        ((120, 64), 0),
        ((4099, 70), 0),
        ((100_003, 3), 0),
    ],
    ids=str,
)
def test_a_variance_keeps_its_digits_beside_a_large_mean(backend, extents, axis, bound):
    x = normal(extents) * 0.1 + np.float32(100_001.3)
    lines = np.moveaxis(x, axis, 1)
    lines[1] = 100_001.3
    lines[2, 0] = 0  # An outlier, where a running variance starts.
    got = run(backend, lambda x: variance(x, axis), x, bound)
    np.testing.assert_allclose(got.ravel(), x.astype(np.float64).var(axis), rtol=3e-5, atol=1e-9)


@pytest.mark.parametrize("power", [1, 2])
def test_no_deviations_sum_to_zero(backend, power):
    def total(x):
        centred = x - x.mean(0, True)
        return (centred if power == 1 else centred.sqr()).sum(0)

    assert run(backend, total, normal((0, 3)), bound=False).tolist() == [0, 0, 0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_equal_products_cancel(backend, dtype):
    def residues(x):
        a, b, c = (x.slice(0, row, 1) for row in range(3))
        products = (x.slice(0, 3, 1), x.slice(0, 4, 1))
        return x.builder.concat(
            [
                a * b - a * c,
                b * 0.3 - c * 0.3,
                b.sqr() + c * -c,
                (a + 1) * b + (-((a + 1) * c)).flip(0),
                products[0] - products[1] * b,
            ],
            0,
        )

    a, b = normal((2, 1000), dtype)
    assert not run(backend, residues, np.stack([a, b, b, a * b, a])).any()


def test_a_product_and_a_sum_are_still_one_instruction():
    g = kiln.GraphBuilder()
    x, y = (g.input(name, "f32", [64]) for name in "xy")
    g.output("z", ((x * 3 + 2) * x - 1) * x + y)
    assert kiln.explain(g, "host:x86-64-v3", ir=True).count("mul_add") == 3


@pytest.mark.parametrize("name", ["softmax", "log_cumsum_exp"])
def test_long_rows_keep_special_values(backend, name):
    graph, reference = FORMULAS[name]
    x = normal((6, 40_003))
    x[0], x[1, :30_000] = -np.inf, -np.inf
    x[2, 20_000], x[3, 20_000] = np.inf, np.nan
    x[4] += np.linspace(-500, 500, x.shape[1], dtype=np.float32)
    with np.errstate(invalid="ignore"):
        want = reference(x.astype(np.float64), 1)
    np.testing.assert_allclose(run(backend, lambda x: graph(x, 1), x), want, rtol=1e-4, atol=1e-4)


def test_short_rows_of_bytes_read_nothing_past_the_end():
    g = kiln.GraphBuilder()
    x, dividend = g.input("x", "f8e4m3fn", [48, 7]), g.input("dividend", "f8e4m3fn", [])
    g.output("y", (x.abs() + 0.5).log())
    g.output("best", dividend.op("rem", x).argmax(1))
    rows = np.tile([1, 1, 1, 4, 1, 1, 1], (48, 1)).astype(ml_dtypes.float8_e4m3fn)
    _, best = kiln.compile(g)(before_a_guard_page(rows), np.array(3, rows.dtype))
    assert (best == 3).all()


@pytest.mark.parametrize("target", ["host", "host:x86-64-v2"])
@pytest.mark.parametrize("dtype", ["u8", "i16", "f32"])
@pytest.mark.parametrize("guarded", [before_a_guard_page, after_a_guard_page])
def test_partial_vectors_of_every_length_keep_within_their_tensors(target, dtype, guarded):
    g = kiln.GraphBuilder()
    g.output("y", g.input("x", dtype, ["n"]).op("pad", pads=[[5, 2]]))
    kernel = kiln.compile(g, target)
    for n in range(1, 140):
        x = np.arange(1, n + 1, dtype={"u8": np.uint8, "i16": np.int16, "f32": np.float32}[dtype])
        around = np.full(n + 135, 200, x.dtype)
        kernel(guarded(x), out=around[64:-64])
        np.testing.assert_array_equal(around, np.pad(np.pad(x, (5, 2)), 64, constant_values=200))


@pytest.mark.parametrize("guarded", [before_a_guard_page, after_a_guard_page])
def test_avx2_reads_nothing_for_a_register_of_padding(require_target, guarded):
    require_target("host:x86-64-v3")
    g = kiln.GraphBuilder()
    powers = g.input("x", "f64", [8, 255]).op("pow", g.input("exponent", "f64", []))
    g.output("y", powers.op("pad", pads=[[3, 16], [2, 0]], value=3))
    kernel = kiln.compile(g, "host:x86-64-v3")
    x = np.full((8, 255), 2.0)
    (y,) = kernel(guarded(x), np.array(3.0))
    np.testing.assert_allclose(y, np.pad(x**3, [[3, 16], [2, 0]], constant_values=3))


@pytest.mark.parametrize("pixels", [3136, 3137, 3144], ids=["lines", "odd", "half lines"])
def test_a_norm_over_a_middle_axis_too_large_for_the_cache(backend, pixels):
    graph, reference = FORMULAS["standardize"]
    x = normal((12, 96, pixels))
    got = run(backend, lambda x: graph(x, 1), x)
    np.testing.assert_allclose(got, reference(x, 1), atol=2e-5)


@pytest.mark.parametrize("shape", [(20, 24, 7, 7), (3, 32, 7, 7), (17, 8, 9, 11)])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)], ids=["first", "last"])
def test_a_norm_of_channels_with_small_images(backend, shape, order):
    axes, inverse = [0, 2, 3], np.argsort(order).tolist()
    x = normal(shape) + 3
    graph, reference = FORMULAS["standardize"]
    got = run(backend, lambda x: graph(x.permute(inverse), axes), x.transpose(order).copy())
    np.testing.assert_allclose(got, reference(x.astype(np.float64), tuple(axes)), atol=2e-5)


@pytest.mark.parametrize("shape", [(3, 3001, 128), (2, 5603, 96)])
def test_a_norm_of_channels_that_come_last(backend, shape):
    graph, reference = FORMULAS["standardize"]
    x = normal(shape) + 3
    got = run(backend, lambda x: graph(x, 1), x)
    np.testing.assert_allclose(got, reference(x.astype(np.float64), 1), atol=2e-5)


def test_nearest_neighbours(backend):
    def squares(a, b):
        return (a - b) * (a - b)

    x = np.random.default_rng(0).integers(-99, 99, (2, 701, 3)).astype(np.float32)
    got = run(
        backend,
        lambda x: squares(x.slice(0, 0, 1).permute([1, 0, 2]), x.slice(0, 1, 1)).sum(2).min(1),
        x,
    )
    np.testing.assert_array_equal(got, squares(x[0, :, None], x[1]).sum(2).min(1))


def test_division_by_a_value_for_each_row_rounds_correctly(backend):
    random = np.random.default_rng(0)
    x = random.integers(0, 2**32, (2048, 1028), np.uint32).view(np.float32)
    x[:1536] = random.uniform(-2, 2, (1536, 1028)) * 2.0 ** random.integers(-100, 100, (1536, 1))
    x[:1536, 0] = random.uniform(-2, 2, 1536) * 2.0 ** random.integers(-34, 34, 1536)
    x[:512, 0] = (x[:512, 0].view(np.uint32) | 0x7FFFF0).view(np.float32)  # The hardest divisors.
    x[:, 4:6] = 0.0, -0.0
    x[-4:, 0] = 0.0, -0.0, np.inf, np.nan
    got = run(backend, lambda x: x / x.slice(1, 0, 1), x)
    with np.errstate(all="ignore"):
        want = x / x[:, :1]
    np.testing.assert_array_equal(got, want)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


def test_a_fold_of_operands_in_two_orders(backend):
    x = np.random.default_rng(0).integers(-9, 9, (601, 601)).astype(np.float32)

    def formula(x):
        return x.transpose() * 2 - (x * x.transpose()).sum(1, True) + x

    want = x.T * 2 - (x * x.T).sum(1, keepdims=True) + x
    np.testing.assert_array_equal(run(backend, formula, x), want)


@pytest.mark.parametrize("shape", [(40, 49, 49, 48), (40, 2500, 7, 7)])
def test_a_large_map_with_costly_work_for_each_channel(backend, shape):
    def first_pixel(x):
        return x.slice(0, 0, 1).slice(2, 0, 1).slice(3 if shape[3] == 7 else 1, 0, 1)

    x = normal(shape)
    channels = x[:1, :, :1, :1] if shape[3] == 7 else x[:1, :1, :1]
    got = run(backend, lambda x: x * (first_pixel(x).sqr() + 1).rsqrt(), x)
    np.testing.assert_allclose(got, x / np.sqrt(channels**2 + 1), rtol=1e-6)


@pytest.mark.parametrize(("channels", "side"), [(22, 9), (200, 11)])
def test_no_thread_writes_an_odd_image_by_itself(channels, side):
    g = kiln.GraphBuilder()
    x = g.input("x", "bf16", [50_000_000 // (channels * side**2), side, side, channels])
    pads = [[0, 0], [0, 0], [2, 2], [2, 2]]
    g.output("y", x.relu().permute([0, 3, 1, 2]).op("pad", pads=pads, mode="reflect"))
    assert f"copies={side + 4}" not in kiln.explain(g, "cuda:sm_90")
