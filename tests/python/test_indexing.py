"""Sorts and scatters, on both sides of each size at which their algorithm changes."""

import numpy as np
import pytest

import kiln

UFUNCS = {"add": np.add, "min": np.minimum, "max": np.maximum}
SPECIALS = [np.nan, np.inf, -np.inf, 0.0, -0.0]


@pytest.fixture(params=["host", "cuda", "simulated:sm_90"])
def run(request, require_target):
    """Runs `build(*inputs)`, with the shapes compiled in or as the symbols that `axes` names."""
    on_gpu = request.param == "cuda"
    require_target(request.param)

    def run_graph(build, *arrays, axes=None):
        graph = kiln.GraphBuilder()
        shapes = axes or [array.shape for array in arrays]
        inputs = [
            graph.input(f"x{i}", f"{array.dtype.kind}{8 * array.itemsize}", list(shape))
            for i, (array, shape) in enumerate(zip(arrays, shapes, strict=True))
        ]
        for i, output in enumerate(build(*inputs)):
            graph.output(f"y{i}", output)
        kernel = kiln.compile(graph, target=request.param)
        if on_gpu:
            return [kiln.to_numpy(y) for y in kernel(*map(kiln.to_gpu, arrays))]
        return kernel(*arrays)

    return run_graph


def numbers(dtype, shape, seed=0):
    """Many ties, and every bit in use."""
    rng = np.random.default_rng(seed)
    size = max(int(np.prod(shape)) // 3, 1)
    if np.dtype(dtype).kind == "f":
        pool = np.append(rng.normal(size=size), SPECIALS * (size // 50 + 1)).astype(dtype)
    else:
        pool = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, size, dtype, endpoint=True)
    return rng.choice(pool, shape)


def small_whole_numbers(dtype, shape, seed):
    """Their sums are exact in any order."""
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(dtype)


def assert_same_bits(got, want):
    np.testing.assert_array_equal(got, want, strict=True)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(want[want == 0]))


def check_sort(run, x, axis, descending, axes=None):
    values, positions = run(
        lambda x: [x.sort(axis, descending), x.argsort(axis, descending)], x, axes=axes
    )
    order = np.argsort(np.flip(x, axis) if descending else x, axis, kind="stable")
    if descending:
        order = x.shape[axis] - 1 - np.flip(order, axis)
    np.testing.assert_array_equal(positions, order)
    assert_same_bits(values, np.take_along_axis(x, order, axis))


@pytest.mark.parametrize("length", [0, 1, 64, 65, 128, 129, 512, 513, 4096, 4097, 65537, 270_000])
def test_sort_of_a_length_known_only_at_launch(run, length):
    check_sort(run, numbers("f4", (2, length)), 1, descending=False, axes=[("rows", "n")])


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "descending"),
    [
        ("f4", (70, 5), 1, True),
        ("f2", (3, 100, 2), 1, True),
        ("f8", (1500, 2), 0, False),
        ("i1", (5000,), 0, True),
        ("u8", (2, 4500), 1, False),
        ("i8", (70_000,), 0, True),
    ],
)
def test_sort_of_a_fixed_shape(run, dtype, shape, axis, descending):
    check_sort(run, numbers(dtype, shape), axis, descending)


def test_sort_takes_its_producer_and_its_consumer(run):
    x = numbers("i2", (3, 700))
    (y,) = run(lambda x: [(x * 3).sort(1).cast("f32") * 0.5], x)
    np.testing.assert_array_equal(y, np.sort(x * np.int16(3), 1) * 0.5)


def scattered(base, index, source, axis, kind):
    result = base.copy()
    where = list(np.indices(index.shape))
    where[axis] = index
    kept = (index >= 0) & (index < base.shape[axis])
    where = tuple(part[kept] for part in where)
    if kind == "assign":
        result[where] = source[kept]
    else:
        with np.errstate(invalid="ignore"):
            UFUNCS[kind].at(result, where, source[kept])
    return result


def indices(shape, extent, skewed=False):
    """A few are out of range."""
    rng = np.random.default_rng(3)
    return rng.zipf(1.5, shape) - 1 if skewed else rng.integers(-1, extent + 1, shape)


@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize(
    ("rows", "count"),
    [(0, 3), (5, 0), (9, 256), (300, 257), (40, 40_000), (70_000, 5000), (700, 263_000)],
)
def test_index_add_of_sizes_known_only_at_launch(run, rows, count, skewed):
    base = small_whole_numbers("f4", (rows, 20), 1)
    source = small_whole_numbers("f4", (count, 20), 2)
    index = indices(count, rows, skewed)
    (y,) = run(
        lambda base, index, source: [base.index_add(index, source, 0, "skip")],
        *(base, index, source),
        axes=[("v", "d"), ("n",), ("n", "d")],
    )
    wide = np.broadcast_to(index[:, None], source.shape)
    np.testing.assert_array_equal(y, scattered(base, wide, source, 0, "add"))


@pytest.mark.parametrize("kind", ["assign", "add", "min", "max"])
@pytest.mark.parametrize(
    ("dtype", "shape", "count", "index_width"),
    [
        ("f4", (3, 9, 2), 4, 2),  # A map.
        ("f4", (5, 9, 1), 40, 1),
        ("i1", (2, 30, 19), 50, 19),
        ("f8", (1, 9000, 1), 30, 1),  # Windows.
        ("f4", (1, 50, 1), 70_000, 1),  # Parts, or global atomics.
        ("i8", (1, 7, 3), 66_000, 3),
        ("f4", (2, 300_000, 1), 17_000, 1),  # Listed windows, or sparse atomics.
        ("i2", (1, 20_000, 35), 2100, 35),  # Slabs.
        ("f4", (2, 6, 530), 300, 1),  # Slices.
        ("i2", (1, 5, 15), 20, 1),
    ],
)
def test_scatter(run, kind, dtype, shape, count, index_width):
    outer, extent, inner = shape
    base = small_whole_numbers(dtype, shape, 1)
    source = small_whole_numbers(dtype, (outer, count, inner), 2)
    if kind != "add":
        source = source * small_whole_numbers(dtype, source.shape, 4)
    index = indices((outer, count, index_width), extent)

    def build(base, index, values):
        wide = index.broadcast_to(source.shape)
        return [base.op("scatter", wide, values, axis=1, kind=kind, oob="skip")]

    (y,) = run(build, base, index, source)
    want = scattered(base, np.broadcast_to(index, source.shape), source, 1, kind)
    np.testing.assert_array_equal(y, want)


@pytest.mark.parametrize(("extent", "count"), [(50, 20_000), (300_000, 9), (300_000, 17_000)])
def test_scatter_of_sizes_known_only_at_launch(run, extent, count):
    base = small_whole_numbers("f4", (2, extent), 1)
    source = small_whole_numbers("f4", (2, count), 2)
    index = indices((2, count), extent)
    (y,) = run(
        lambda base, index, source: [base.scatter(index, source, 1, "add", "skip")],
        *(base, index, source),
        axes=[("m", "e"), ("m", "n"), ("m", "n")],
    )
    np.testing.assert_array_equal(y, scattered(base, index, source, 1, "add"))


def test_a_histogram_larger_than_the_cache(run):
    bins = 2_700_001
    index = indices(bins + 5, bins)
    (y,) = run(
        lambda index: [index.builder.const(0, "i64", [bins]).index_add(index, index, 0, "skip")],
        index,
    )
    counts = np.bincount(index + 1, minlength=bins + 2)[1:-1]
    np.testing.assert_array_equal(y, counts * np.arange(bins))


@pytest.mark.parametrize("skewed", [False, True])
@pytest.mark.parametrize("kind", ["assign", "add", "max"])
@pytest.mark.parametrize(("shape", "count"), [((300, 70, 1), 1001), ((101, 9, 3), 40)])
def test_many_lines_that_share_their_indices(run, kind, shape, count, skewed):
    base = small_whole_numbers("f4", shape, 1)
    source = small_whole_numbers("f4", (shape[0], count, shape[2]), 2)
    index = indices(count, shape[1], skewed).reshape(1, count, 1)

    def build(base, index, values):
        return [base.scatter(index.broadcast_to(source.shape), values, 1, kind, "skip")]

    (y,) = run(build, base, index, source)
    wide = np.broadcast_to(index, source.shape)
    np.testing.assert_array_equal(y, scattered(base, wide, source, 1, kind))


def add_at(base, index, source):
    return [base.index_add(index, source, 0)]


@pytest.mark.parametrize("width", [1, 16])
@pytest.mark.parametrize("count", [200, 20_000])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_long_sum_keeps_its_small_terms(run, dtype, count, width):
    eps = np.finfo(dtype).eps
    source = np.full((count, width), eps / 2, dtype)
    source[0] = 1
    (y,) = run(add_at, np.zeros((2, width), dtype), np.ones(count, np.int32), source)
    assert np.abs((y[1] - 1) / eps - (count - 1) / 2).max() <= 8 + 2 * np.sqrt(count)


@pytest.mark.parametrize("spread", [0, 30, 200])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_each_sum_is_accurate_at_its_own_scale(run, dtype, spread):
    rng = np.random.default_rng(5)
    scales = 2.0 ** np.linspace(-spread / 2, spread / 2, 1000).round()
    terms = rng.uniform(1, 2, (20, 1000)).astype(dtype) * scales.astype(dtype)
    index = np.tile(np.arange(1000), 20)
    (y,) = run(add_at, np.full(1001, -0.0, dtype), index, terms.ravel())
    np.testing.assert_allclose(y[:-1], terms.sum(0, np.longdouble), rtol=4 * np.finfo(dtype).eps)
    assert np.signbit(y[-1])


@pytest.mark.parametrize("padding", [0, 20_000])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_sums_of_special_values(run, dtype, padding):
    limits = np.finfo(dtype)
    values = [*SPECIALS, 1, limits.max, -limits.max, limits.smallest_subnormal]
    pairs = np.array([(a, b) for a in values for b in values], dtype)
    index = np.pad(np.arange(pairs.size) // 2, (0, padding))
    source = np.pad(pairs.ravel(), (0, padding), constant_values=-0.0)
    (y,) = run(add_at, np.full(len(pairs), -0.0, dtype), index, source)
    with np.errstate(all="ignore"):
        assert_same_bits(y, pairs[:, 0] + pairs[:, 1])


@pytest.mark.parametrize(("count", "width"), [(2, 1), (9, 1), (9, 32), (300, 32), (20_000, 1)])
def test_an_index_out_of_range_is_a_fault(run, count, width):
    index = np.zeros(count, np.int64)
    index[-1] = 1 << 32
    with pytest.raises(kiln.Error, match="out of range"):
        run(add_at, np.zeros((4, width), "f4"), index, np.ones((count, width), "f4"))
