"""kiln.jit on NumPy's arrays, against the same functions run by NumPy."""

import collections
import dataclasses
import functools
import pickle
import random
import sys
import types

import ml_dtypes
import numpy as np
import pytest

import kiln

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3, 4, 5)).astype(np.float32)
W = RNG.normal(size=5).astype(np.float32)
SCALE = 2.0


@kiln.jit
def norm(x, w, eps=1e-6):
    return x * ((x * x).mean(axis=-1, keepdims=True) + eps).rsqrt() * w


def assert_like_numpy(functions, *arrays, **options):
    """They share one compile."""
    results = kiln.jit(lambda *xs: [f(*xs) for f in functions], **options)(*arrays)
    for function, result in zip(functions, results, strict=True):
        wanted = np.asarray(function(*arrays))
        np.testing.assert_allclose(
            result, wanted, rtol=1e-5, atol=1e-5, strict=True, err_msg=repr(function)
        )


@pytest.fixture
def compiles(monkeypatch):
    """A list of the compiles that kiln.jit asks for."""
    asked, compile_batch = [], kiln._compiler.compile_batch
    kiln._program.of.cache_clear()
    monkeypatch.setattr(
        kiln._compiler, "compile_batch", lambda *a, **k: asked.append(a) or compile_batch(*a, **k)
    )
    return asked


def test_a_function_follows_its_arguments():
    for x in (X, X[0], X[:, ::2], X[::-1], X.astype(np.float64), X[:0], X):
        w = W.astype(x.dtype)
        wanted = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * w
        np.testing.assert_allclose(norm(x, w), wanted, rtol=1e-5, strict=True)
    np.testing.assert_array_equal(norm(w=W, x=X), norm(X, W))
    assert pickle.loads(pickle.dumps(norm)) is norm
    assert "rsqrt" in kiln.explain(norm.graph(X, W))


def test_arrays_on_a_gpu(gpu):
    x, w = kiln.to_gpu(X), kiln.to_gpu(W)
    np.testing.assert_allclose(kiln.to_numpy(norm(x, w)), norm(X, W), rtol=1e-5)
    np.testing.assert_array_equal(kiln.to_numpy(kiln.jit(lambda x: x > 0)(x)), X > 0)


def random_key(draw, shape, indices):
    """A function of the index arrays, which have the shapes [2, 1] and [3]."""

    def end():
        return draw.choice([None, draw.randint(-7, 7)])

    def item(extent):
        return draw.choice(
            [
                *[slice(end(), end(), draw.choice([None, 1, 2, 3, -1, -2]))] * 3,
                draw.randrange(-extent, extent),
                [draw.randrange(-extent, extent) for _ in range(3)],
                *indices,
            ]
        )

    before = draw.randint(0, len(shape))
    items = [item(extent) for extent in shape[:before]]
    if draw.random() < 0.5:
        items += [..., *map(item, shape[draw.randint(before, len(shape)) :])]
    for _ in range(draw.randint(0, 2)):
        items.insert(draw.randint(0, len(items)), None)
    return items


def indexed(key, x, i, j):
    return x[tuple({"i": i, "j": j}[k] if isinstance(k, str) else k for k in key)]


@pytest.mark.parametrize("seed", range(3))
def test_random_indices_mean_what_they_do_in_numpy(seed):
    draw = random.Random(seed)
    keys = [random_key(draw, X.shape, "ij") for _ in range(60)]
    i, j = np.int32([[-3], [2]]), np.uint8([0, 2, 1])
    assert_like_numpy([functools.partial(indexed, key) for key in keys], X, i, j)


def test_an_index_out_of_range_is_a_fault():
    pick = kiln.jit(lambda x, i, j: x[i, j])
    for i, j in [(0, 4), (1, -5), (3, 0)]:
        with pytest.raises(kiln.FaultError):
            pick(X, np.array([i]), np.array([j]))


def folded(name, options, as_function, x):
    return getattr(np, name)(x, **options) if as_function else getattr(x, name)(**options)


@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.bool_])
def test_random_folds_mean_what_they_do_in_numpy(dtype):
    draw, functions = random.Random(0), []
    names = ["sum", "prod", "max", "min", "mean", "var", "std", "any", "all", "argmax", "argmin"]
    for name in names * 3:
        axes = [None, 0, 1, -1] + [(0, 2), (-1, 1), ()] * (not name.startswith("arg"))
        options = {"axis": draw.choice(axes), "keepdims": draw.random() < 0.5}
        if name in ("var", "std") and options["axis"] != ():
            options["ddof"] = draw.randint(0, 1)
        functions.append(functools.partial(folded, name, options, draw.random() < 0.5))
    assert_like_numpy(
        functions, (X * 1.5).astype(np.int32 if dtype != np.float32 else dtype).astype(dtype)
    )


def test_numpys_functions_take_values():
    assert_like_numpy(
        [
            lambda x, w: np.exp(x) - np.tanh(w) * np.float32(3) + np.float32(2) / (1 + w * w),
            lambda x, w: np.where((x > 0) & ~(w < 0), x, 0) + np.maximum(0.5, w),
            lambda x, w: np.logical_or(x > 1, np.isnan(np.log(abs(w)))) ^ np.isfinite(x),
            lambda x, w: np.concatenate(np.split(x, [1, 3], axis=-1)[::-1], axis=2),
            lambda x, w: np.stack(np.split(x, 2, 1), -1).reshape(3, -1).T,
            lambda x, w: np.moveaxis(np.expand_dims(x, (0, -1)), 1, 3).squeeze().swapaxes(0, -1),
            lambda x, w: np.take_along_axis(x, np.argsort(x[:1], 1)[:, :2] - 4, 1),
            lambda x, w: np.take(x, [2, -1], 1) + np.roll(np.flip(x), 7)[:, 2:],
            lambda x, w: (x @ w) + (w @ w) + (w @ x.mT) + np.tril(np.outer(w, w), -1).sum(),
            lambda x, w: np.clip(x, w, 1) + x.cumsum(1) + np.sort(x) + np.ones_like(w),
            lambda x, w: np.logaddexp(x, w) + np.log2(np.exp2(w)) + x.cumsum()[-1] / x.size,
            lambda x, w: x.transpose(2, 0, 1) * (x.dtype == np.float32) * (w.dtype != np.int8),
            lambda x, w: np.pad(x, [(0, 1), (2, 0), (1, 1)], "edge") + np.pad(w, 1, "reflect"),
            lambda x, w: np.pad(x > 0, 1, constant_values=1) * np.dot(w, w),
            lambda x, w: np.einsum("bik,bjk,k->jb", x, x, w) + np.einsum("ijk->ji", x),
            lambda x, w: np.einsum("...k,j", x, w)[..., 0] + np.einsum("...j,j->...j", x, w),
            lambda x, w: sum(row.astype(np.float64) * len(x) for row in x),
        ],
        X,
        W,
    )


def test_functions_that_numpy_lacks():
    @kiln.jit
    def f(x):
        ramp = kiln.arange(7, -2, -2, dtype=x.dtype) + kiln.full([1, 5], 2)
        return x.softmax(axis=0), x.logsumexp(dim=(0, 1)), ramp, (x - np.inf).logsumexp()

    weights, total, ramp, nothing = f(X)
    np.testing.assert_allclose(weights, np.exp(X) / np.exp(X).sum(0), rtol=1e-5)
    np.testing.assert_allclose(total, np.log(np.exp(X).sum((0, 1))), rtol=1e-5)
    assert (ramp.tolist(), nothing) == ([[9, 7, 5, 3, 1]], -np.inf)


def test_a_scan_knows_its_shapes():
    @kiln.jit
    def smooth(x, decay):
        def step(state, row):
            return (decay * state + row,) * 2

        return kiln.scan(step, np.zeros_like(x[:, 0]), x, axis=1)

    states, last = smooth(X, 1.0)
    np.testing.assert_allclose(states, X.cumsum(1), atol=1e-6)
    np.testing.assert_allclose(last, X.sum(1), atol=1e-6)


def test_bools_stay_bools_beside_bytes():
    double = kiln.jit(lambda x: x + x)
    for x in (np.bool_([0, 1]), np.uint8([0, 1])) * 2:
        np.testing.assert_array_equal(double(x), x + x, strict=True)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
def test_a_float_promotes_as_a_number_and_costs_no_compile(dtype, compiles):
    def blend(x, beta):
        return x * (1 - beta) ** 0.5 + np.clip(x, -beta, beta) / 1e5 * (beta * 1e5)

    jitted, x = kiln.jit(blend), W.astype(dtype)
    for beta in (0.1, np.float32(0.75), 1 - 1e-10):
        result, wanted = jitted(x, beta), blend(x.astype(np.float64), float(beta))
        assert result.dtype == dtype
        np.testing.assert_allclose(
            result.astype(np.float64), wanted, rtol=8 * float(ml_dtypes.finfo(dtype).eps)
        )
    assert len(compiles) == 1


def test_other_arguments_are_compiled_in():
    f = kiln.jit(lambda x, fill, axis=None: kiln.full([], fill) if axis is None else x.sum(axis))
    for _ in range(2):
        assert [f(X, fill).dtype for fill in (1, True, 1.0)] == [np.int64, np.bool_, np.float32]
        shapes = [f(X, 0, axis=axis).shape for axis in (0, (0, 1), np.int64(2), [1])]
        assert shapes == [(4, 5), (5,), (3, 4), (3, 5)]
    cast = kiln.jit(lambda x, dtype: x.astype(dtype))
    dtypes = [cast(W, dtype).dtype for dtype in ("f16", np.int8, np.dtype(bool), float) * 2]
    assert dtypes == [np.float16, np.int8, np.bool_, np.float64] * 2


Pair = collections.namedtuple("Pair", ["a", "b"])


def test_arguments_and_results_may_nest():
    @kiln.jit
    def f(pair, table):
        return {"x": Pair(pair.a - pair.b, None), "y": [table["p"] / table["q"][0], pair.a]}

    for table in ({"p": W, "q": [2.0]}, {"q": [2.0], "p": W}) * 2:
        result = f(Pair(W, W * W), table)
        np.testing.assert_equal(result, {"x": (W - W * W, None), "y": [W / 2, W]})
        assert isinstance(result["x"], Pair)
        assert not np.shares_memory(result["y"][1], W)


def test_one_function_inlines_another(compiles):
    np.testing.assert_allclose(kiln.jit(lambda x, w: -norm(x, w))(X, W), -norm(X, W), rtol=1e-6)
    assert 1 <= len(compiles) <= 2


def scaled(x):
    return x * SCALE


class Layer:
    bias = 1.0

    def __init__(self):
        self.config = types.SimpleNamespace(gains=[1.0], options={"shift": 0.0})

    @property
    def gain(self):
        return sum(self.config.gains)

    @kiln.jit
    def __call__(self, x):
        return scaled(x) * self.gain + self.bias + self.config.options["shift"]


def test_what_a_function_reads_from_outside_is_never_stale(monkeypatch):
    layer, power, one = Layer(), 1, np.ones(1)
    outer = kiln.jit(lambda x: layer(x) ** power)
    changes = [
        (lambda: None, 3),
        (lambda: monkeypatch.setattr(sys.modules[__name__], "SCALE", 3.0), 4),
        (lambda: layer.config.gains.append(1.0), 7),
        (lambda: layer.config.options.update(shift=1.0), 8),
        (lambda: monkeypatch.setattr(Layer, "bias", 2.0), 9),
        (lambda: setattr(layer, "bias", 0.0), 7),
        (lambda: monkeypatch.setattr(sys.modules[__name__], "scaled", lambda x: x), 3),
        (lambda: monkeypatch.setattr(Layer, "gain", property(lambda _: 4.0)), 5),
    ]
    for change, wanted in changes:
        change()
        assert [layer(one), outer(one), layer(one), outer(one)] == [wanted] * 4
    power = 2
    assert (outer(one), Layer()(one)) == (25, 6)


def test_a_trace_is_kept_while_nothing_changes():
    traced, layer = [], Layer()
    f = kiln.jit(lambda x, layer: traced.append(x.shape) or layer(x))
    for n in (1, 1, 2, 1, 2):
        f(np.ones(n), layer)
    assert traced == [(1,), (2,)]


def test_dynamic_axes_share_one_kernel(compiles):
    def f(x, y):
        n = x.shape[0]
        halves = x[: n // 2].sum(0) - x[n // 2 :].sum(0)
        return (x[1:] - y[:-1, None]).sum() / n + halves * n**-0.5 + x[-1] + x[::-2].mean(0)

    jitted = kiln.jit(f, dynamic_axes={"x": {0: "n"}, "y": {0: "n"}})
    for n in (2, 7, 12):
        x = X.reshape(12, 5)[:n]
        np.testing.assert_allclose(jitted(x, x[:, 0].copy()), f(x, x[:, 0]), atol=1e-5, strict=True)
    assert len(compiles) == 1
    with pytest.raises(kiln.InvalidError, match="input 'y' has shape"):
        jitted(X[0], W)
    with pytest.raises(kiln.InvalidError, match="not known until the launch"):
        kiln.jit(lambda x: x if x.shape[0] > 2 else -x, dynamic_axes={"x": {0: "n"}})(W)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x, w: x + w[1:], r"\[3, 4, 5\] and \[4\] do not broadcast"),
        (lambda x, w: x.sum(axis=3), "3 is out of range"),
        (lambda x, w: x @ x, "mat_mul"),
        (lambda x, w: x.reshape(7, -1), "reshape"),
        (lambda x, w: x.transpose(), "T or mT"),
        (lambda x, w: np.einsum("ijk,jik", x, x[:, :3].swapaxes(0, 1)), "broadcast"),
        (lambda x, w: x[3], "index 3 is out of range"),
        (lambda x, w: x[0, 0, 0, 0], "4 indices"),
        (lambda x, w: x[x > 0], "where"),
        (lambda x, w: x[w], "must be an integer"),
        (lambda x, w: x[w.argmax() :], "arange"),
        (lambda x, w: x if w.sum() > 0 else w, "no truth"),
        (lambda x, w: x * float(w[0]), "no elements"),
        (lambda x, w: np.asarray(x), "no elements"),
        (lambda x, w: np.linalg.inv(x), "numpy.linalg.inv"),
        (lambda x, w: np.sum(x, dtype=np.float64), "dtype"),
        (lambda x, w: x + np.ones(5), "holds no arrays"),
    ],
)
def test_a_mistake_is_raised_at_its_line(mistake, message):
    with pytest.raises(kiln.InvalidError, match=message) as raised:
        kiln.jit(mistake)(X, W)
    assert any(entry.frame.code.raw is mistake.__code__ for entry in raised.traceback)


@pytest.mark.parametrize(
    ("function", "argument", "message"),
    [
        (lambda x: x * W[0], X, "reads the array W from outside"),
        (lambda x: (x, Settings(x * 2)), X, "inside a Settings"),
        (lambda x: (x, lambda: x), X, "inside a function"),
        (lambda x: None, X, "must return a value"),
        (lambda x: x, np.array(["a"]), "argument 'x'"),
        (lambda x: x, np.ma.masked_array(W), "means more than its elements"),
    ],
)
def test_a_call_that_would_lose_meaning_is_refused(function, argument, message):
    with pytest.raises(kiln.InvalidError, match=message):
        kiln.jit(function)(argument)


@dataclasses.dataclass
class Settings:
    w0: float = 1.0

    def __float__(self):
        return self.w0

    def __iter__(self):
        yield self.w0


def scale_or_one(settings):
    try:
        return settings.scale
    except AttributeError:
        return 1.0


@pytest.mark.parametrize("kind", [Settings, functools.partial(types.SimpleNamespace, w0=1.0)])
@pytest.mark.parametrize(
    ("read", "name"),
    [
        (lambda s: getattr(s, "scale", 1.0), "scale"),
        (lambda s: 1.0 + hasattr(s, "scale"), "scale"),
        (scale_or_one, "scale"),
        (lambda s: sum(getattr(s, f"w{i}", 0) for i in range(2)), "w0"),
        (lambda s: sum(getattr(s, "w" + str(i), 0) for i in range(2)), "w1"),
        (lambda s: sum(getattr(s, name) for name in ("w0",)), "w0"),
        (lambda s: sum(vars(s).values()), "w0"),
        (lambda s: sum(s.__dict__.values()), "other"),
    ],
)
def test_an_attribute_that_is_added_or_not_named_is_never_stale(kind, read, name):
    settings, f = kind(), kiln.jit(lambda x, settings: x * read(settings))
    before = f(np.ones(1), settings)
    setattr(settings, name, 3.0)
    assert before != f(np.ones(1), settings) == read(settings)


@pytest.mark.parametrize("read", [float, sum, lambda s: dataclasses.astuple(s)[0]])
def test_what_python_reads_for_a_function_is_never_stale(read):
    settings = Settings()
    f = kiln.jit(lambda x: x * read(settings))
    for settings.w0 in (1.0, 3.0):
        assert f(np.ones(1)) == settings.w0


def test_an_array_that_is_not_read_is_not_refused():
    layer = types.SimpleNamespace(weight=W, act="exp")
    assert kiln.jit(lambda x: x * getattr(layer, "w", 2.0))(np.ones(1)) == 2
    assert kiln.jit(lambda x: getattr(x, layer.act)())(np.zeros(1)) == 1


def test_a_read_only_array_is_never_stale():
    table = np.ones(3)
    view = table[:]
    table.flags.writeable = False
    f = kiln.jit(lambda x: x * table[0])
    for view[0] in (1, 3):
        assert f(np.ones(1)) == view[0]
    table = np.broadcast_to(np.ones(1), 3)
    with pytest.raises(kiln.InvalidError, match="reads the array table"):
        f(np.ones(1))


@pytest.mark.parametrize(
    ("dtype", "twos", "tens"), [("f2", 14, 4), ("f4", 127, 37), ("f8", 1023, 307)]
)
def test_the_logarithm_of_a_power_is_whole(dtype, twos, tens):
    for log, base, most in [(np.log2, 2.0, twos), (np.log10, 10.0, tens)]:
        f, powers = (
            kiln.jit(lambda x, log=log: log(x)),
            np.arange(0 if dtype == "f2" else -most, most + 1),
        )
        np.testing.assert_array_equal(f((base**powers).astype(dtype)), powers)
        x = np.array([0, -1, np.inf, np.nan, 0.999, 1.5, 3.2, np.finfo(dtype).max], dtype)
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(f(x), log(x), rtol=4 * np.finfo(dtype).eps, strict=True)


def test_a_negative_extent_counts_from_the_end():
    def f(x):
        half = x.shape[0] // 2
        return x[-half:], x[:-half], x[-half], x[-half::-1]

    jitted = kiln.jit(f, dynamic_axes={"x": {0: "n"}})
    for n in (5, 2, 1):
        np.testing.assert_equal(jitted(W[:n]), f(W[:n]))


def test_a_scan_starts_from_a_number_and_does_not_nest():
    def total(x, start):
        return kiln.scan(lambda c, row: (c + row, c), start, x)[1]

    for x in (W, W.astype(np.float64)):
        for result in kiln.jit(lambda x, zero: (total(x, 0.0), total(x, zero)))(x, 0.0):
            np.testing.assert_allclose(result, x.sum(), rtol=1e-5, strict=True)
    with pytest.raises(kiln.InvalidError, match="cannot nest"):
        kiln.jit(lambda x: kiln.scan(lambda c, row: (total(row, c), c), 0.0, x))(X[0])


def test_numpy_understands_dtypes():
    assert_like_numpy(
        [
            lambda x, h, i: np.square(x * 1j + 1),
            lambda x, h, i: h.astype("f4") + x.astype("f8"),
            lambda x, h, i: x * float(np.finfo(x.dtype).nmant + np.finfo(h.dtype).nmant),
            lambda x, h, i: np.full_like(i, np.iinfo(i.dtype).max, i.dtype),
        ],
        W,
        W.astype(np.float16),
        W.astype(np.int8),
    )
    assert kiln.jit(lambda x, h: x.op("cast", dtype=h.dtype).cast(x.dtype))(W, W).dtype == W.dtype
