import os
import subprocess
import sys

import numpy as np
import pytest
from event_reference import RandomModel, central_differences, random_complex
from numpy.testing import assert_allclose, assert_array_equal

import kiln


@pytest.fixture(params=["host", "host:x86-64", "cuda", "simulated:sm_90"])
def run(request, require_target):
    """Compiles and calls a kernel, with NumPy arrays in and out."""
    on_gpu = request.param == "cuda"
    require_target(request.param)

    def call(builder, *columns, scalars=()):
        kernel = kiln.compile(builder, target=request.param)
        outputs = kernel(*(map(kiln.to_gpu, columns) if on_gpu else columns), scalars=list(scalars))
        kernel.check()
        return [kiln.to_numpy(y) for y in outputs] if on_gpu else outputs

    return call


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("seed", range(int(os.environ.get("KILN_EVENT_SEEDS", 12))))
def test_random_models_and_their_gradients(run, seed):
    model = RandomModel(seed)
    e, weights = model.builder, model.columns[-1]
    intensity = model.result.norm_sqr() + 0.1
    e.output("value", model.result)
    e.output("slopes", model.result, gradient=model.parameters)
    e.output("nll", intensity, "nll", model.weights)
    e.output("nll_slopes", intensity, "nll", model.weights, model.parameters)
    e.output("sum_slopes", model.result, "sum", gradient=model.parameters[::-1])
    got = run(e, *model.columns, scalars=model.values)

    def value(parameters):
        return model.evaluate(model.result, parameters)

    def nll(parameters):
        return -weights @ np.log(model.evaluate(intensity, parameters))

    slopes = central_differences(value, model.values)
    assert_allclose(got[0], value(model.values), rtol=1e-11, atol=1e-11)
    assert_allclose(got[1], slopes, rtol=1e-6, atol=1e-6)
    assert_allclose(got[2], nll(model.values), rtol=1e-11)
    assert_allclose(got[3], central_differences(nll, model.values), rtol=1e-6, atol=1e-5)
    assert_allclose(got[4], slopes.real.sum(0)[::-1], rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("n", [8, 9, 32])
def test_solve_pivots_at_each_event(run, rng, n):
    a, b = random_complex(rng, 300, n, n), random_complex(rng, 300, n)
    a[:, 0, 0] = 0
    e = kiln.EventBuilder()
    matrix, rhs = e.column("a", "c128", [n, n]), e.column("b", "c128", [n])
    e.output("x", e.solve(matrix, rhs))
    e.output("square", matrix @ matrix)
    x, square = run(e, a, b)
    assert_allclose(x, np.linalg.solve(a, b[..., None])[..., 0], rtol=1e-9)
    assert_allclose(square, a @ a, rtol=1e-11)


def test_a_large_matrix_of_parameters_is_factored_once(run, rng):
    n = 18  # More parameters than one CUDA launch is given.
    a, b = rng.standard_normal((n, n)), random_complex(rng, 100, n)
    e = kiln.EventBuilder()
    entries = [e.parameters(n) for _ in range(n)]
    first = e.solve(e.matrix(entries), e.column("b", "c128", [n]))[0]
    e.output("sum", first, "sum")
    e.output("slopes", first, "sum", gradient=entries[3])
    total, slopes = run(e, b, scalars=a.ravel())
    x = np.linalg.solve(a, b.real.sum(0))
    assert_allclose(total, x[0], rtol=1e-9)
    assert_allclose(slopes, -np.linalg.inv(a)[0, 3] * x, rtol=1e-9)
    assert "event invariants" in kiln.explain(e)


@pytest.mark.parametrize("n", [2, 9])
def test_equal_rows_are_singular(run, rng, n):
    e = kiln.EventBuilder()
    e.output("x", e.solve(e.column("a", "c128", [n, n]), e.vector([1] * n))[0], "sum")
    for event in range(11):
        a = random_complex(rng, 11, n, n)
        a[event, 0] = a[event, -1] = 100 * a[event, 0]
        with pytest.raises(kiln.FaultError, match="singular"):
            run(e, a)


@pytest.mark.parametrize("n", [2, 9])
@pytest.mark.parametrize("scale", [1e-160, 1e160])
def test_a_pivot_out_of_range_is_a_fault(run, rng, n, scale):
    e = kiln.EventBuilder()
    e.output("x", e.solve(e.column("a", "c128", [n, n]), e.vector([1] * n)))
    with pytest.raises(kiln.FaultError, match="badly scaled"):
        run(e, random_complex(rng, 3, n, n) * scale)


@pytest.mark.parametrize(("precision", "largest"), [("f64", 300), ("f32", 35)])
def test_a_divisor_may_have_any_magnitude(run, rng, precision, largest):
    e = kiln.EventBuilder(precision)
    a, b, p = e.column("a", "c128"), e.column("b", "c128"), e.parameter()
    e.output("quotient", a / b)
    e.output("root", (a / b).sqrt())  # Here zeros keep their signs.
    e.output("slope", e.atan2(b.imag() * p, b.real()), gradient=[p])
    x, y = random_complex(rng, 2, 41)
    scales = np.logspace(-largest, largest, 41)
    quotient, root, slope = run(e, x * scales, y * scales, scalars=[1])
    tolerance = 1e-13 if precision == "f64" else 1e-5
    assert_allclose(quotient, x / y, rtol=tolerance)
    assert_allclose(root, np.sqrt(x / y), rtol=tolerance)
    assert_allclose(slope[:, 0], y.real * y.imag / abs(y) ** 2, rtol=tolerance)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_the_slope_of_a_quotient_needs_no_square_of_its_divisor(run, rng, scale):
    e = kiln.EventBuilder()
    p, z = e.parameter(), random_complex(rng, 9)
    e.output("slope", scale / (e.column("b", "c128") * p), gradient=[p])
    assert_allclose(run(e, z * scale, scalars=[1])[0][:, 0], -1 / z, rtol=1e-13)


def test_equal_products_cancel(run, rng):
    e = kiln.EventBuilder()
    a, b, c = (e.column(name) for name in "abc")
    u, v, w = (e.column(name, "c128") for name in "uvw")
    e.output("real", a * b - a * c)
    e.output("opposite", b * b + c * -c)
    e.output("complex", u * v - w * u)
    (x, y), (z, t) = rng.normal(size=(2, 99)), random_complex(rng, 2, 99)
    assert not any(residues.any() for residues in run(e, x, y, y, z, t, t))


def test_no_events_sum_to_zero_and_never_fault(run):
    e = kiln.EventBuilder()
    x, p = e.column("x"), e.parameter()
    e.output("nll", p, "nll")
    e.output("slope", x * p.sqrt(), "sum", gradient=[p])
    assert [y.tolist() for y in run(e, np.zeros(0), scalars=[0])] == [0, [0]]
    with pytest.raises(kiln.FaultError, match="output 0"):
        run(e, np.zeros(1), scalars=[0])


@pytest.mark.parametrize("width", [1, 2, 8, 32])
def test_subgroups_have_the_bits_of_a_tree(run, rng, width):
    folds = [("add", np.add, 0), ("mul", np.multiply, 1), ("min", np.fmin, np.inf)]
    folds += [
        ("max", np.fmax, -np.inf),
        ("xor", np.bitwise_xor, 0),
        ("and", np.bitwise_and, 2**32 - 1),
    ]
    x, u = rng.standard_normal(333), rng.integers(0, 2**32, 333, np.uint32)
    x[5] = np.nan
    e = kiln.EventBuilder()
    reals, bits = e.column("x"), e.column("u", "u32")
    for fn, _, _ in folds:
        e.output(fn, (bits if fn in ("xor", "and") else reals).subgroup_reduce(fn, width))
    for got, (fn, combine, identity) in zip(run(e, x, u), folds, strict=True):
        lanes = np.pad(
            u if got.dtype == np.uint32 else x, (0, -333 % width), constant_values=identity
        )
        lanes = (combine(lanes, identity) if fn in ("min", "max") else lanes).reshape(-1, width)
        while lanes.shape[1] > 1:
            lanes = combine(lanes[:, ::2], lanes[:, 1::2])
        assert_array_equal(got, lanes.repeat(width)[:333])


def test_arithmetic_and_comparisons_of_u32s(run, rng):
    u, v = rng.integers(0, 2**32, (2, 101), np.uint32)
    v[:40] = np.arange(40)
    u[40:50] = v[40:50]
    shift = np.minimum(v, 32).astype(np.uint64)
    e = kiln.EventBuilder()
    a, b = e.column("u", "u32"), e.column("v", "u32")
    with np.errstate(divide="ignore"):
        cases = [(a + b, u + v), (7 - a, 7 - u), (a * b, u * v), (a // b, u // v), (a % b, u % v)]
    cases += [(a & b, u & v), (a | b, u | v), (a ^ b, u ^ v), (a.bit_not(), ~u)]
    cases += [(a << b, (u << shift).astype(np.uint32)), (a >> b, u >> shift)]
    cases += [(a.minimum(b), np.minimum(u, v)), (a.maximum(2**31), np.maximum(u, 2**31))]
    cases += [(a == b, u == v), (a != b, u != v), (a < b, u < v), (a <= b, u <= v)]
    cases += [(a > b, u > v), (a >= b, u >= v), (e.where(b, a, 5), np.where(v, u, 5))]
    cases += [(a.popcount(), np.bitwise_count(u)), (b.clz(), 32 - np.frexp(v)[1])]
    cases += [(b.ctz(), np.bitwise_count(~v & (v - 1))), (a / 2 + a, 1.5 * u)]
    for number, (term, _) in enumerate(cases):
        e.output(f"y{number}", term)
    for number, (got, (_, expected)) in enumerate(zip(run(e, u, v), cases, strict=True)):
        assert_array_equal(got, expected, f"y{number}")


def test_a_subgroup_counts_and_averages_the_events_that_pass_a_cut(run, rng):
    x = rng.standard_normal(100)
    x[3] = np.nan
    e = kiln.EventBuilder()
    column, (cut, scale) = e.column("x"), e.parameters(2)
    passes = column > cut
    count = passes.subgroup_reduce("add", 4)
    value = e.where(count >= 2, (scale * e.where(passes, column, 0)) ** 2 / count.maximum(1), scale)
    e.output("count", count)
    e.output("passed", passes, "sum")
    e.output("slopes", value, "sum", gradient=[cut, scale])
    e.output("whole", (column * 3e9).to_u32())
    counts, passed, slopes, whole = run(e, x, scalars=[0.1, 3])
    expected = (x > 0.1).reshape(-1, 4).sum(1).repeat(4)
    assert_array_equal(counts, expected)
    assert passed == (x > 0.1).sum()
    slope = np.where(expected >= 2, 6 * np.where(x > 0.1, x, 0) ** 2 / expected.clip(1), 1)
    assert_allclose(slopes, [0, slope.sum()], rtol=1e-13)
    assert_array_equal(whole, np.nan_to_num(x * 3e9).clip(0, 2**32 - 1).astype(np.uint32))


def test_invariant_u32s_keep_all_their_bits_in_f32(run):
    e = kiln.EventBuilder("f32")
    total, p = e.column("u", "u32"), e.parameter().to_u32()
    keys = [0x7F800001 + 2**24 * i for i in range(40)]  # Enough to be kept in a table.
    for key in keys:
        total = (total ^ (p + key)) * 3
    e.output("y", total)
    expected = u = np.arange(9, dtype=np.uint32)
    for key in keys:
        expected = (expected ^ (2 + key)) * 3
    assert_array_equal(run(e, u, scalars=[2])[0], expected)


def test_a_zero_keeps_its_sign_on_the_way_to_a_cut(run):
    e = kiln.EventBuilder()
    x = e.column("x")
    e.output("above", (x + 0j).sqrt())
    e.output("below", (x + 0j).conj().sqrt())
    e.output("quotient", (1 / (x + 0j)).log())
    above, below, quotient = run(e, np.array([-4.0]))
    assert (above[0], below[0]) == (2j, -2j)
    assert_allclose(quotient.imag, -np.pi)


def test_arithmetic_on_vectors_and_matrices_goes_element_by_element(rng):
    k, p = random_complex(rng, 20, 2, 2), random_complex(rng, 20, 2)
    e = kiln.EventBuilder()
    matrix, vector = e.column("k", "c128", [2, 2]), e.column("p", "c128", [2])
    e.output("f", e.solve(e.matrix(np.eye(2)) - 1j * matrix, 2 / vector.conj()) ** 2)
    expected = np.linalg.solve(np.eye(2) - 1j * k, 2 / p.conj()[..., None])[..., 0] ** 2
    assert_allclose(kiln.compile(e)(k, p)[0], expected, rtol=1e-12)
    with pytest.raises(kiln.InvalidError, match="element by element"):
        matrix + vector


@pytest.mark.parametrize("events", [1, 7, 8, 4096, 4099])
def test_lanes_past_the_last_event_neither_count_nor_fault(run, rng, events):
    x = rng.uniform(1, 2, events)
    e = kiln.EventBuilder()
    p = e.parameter()
    e.output("nll", p * e.column("x"), "nll")
    e.output("count", p, "sum", gradient=p)
    nll, count = run(e, x, scalars=[3])
    assert_allclose(nll, -np.log(3 * x).sum(), rtol=1e-13)
    assert count == [events]


@pytest.mark.parametrize(("precision", "dtype"), [("f32", np.float32), ("f64", np.float64)])
def test_a_complex_divisor_may_have_any_normal_norm(run, rng, precision, dtype):
    limits = np.finfo(dtype)
    sizes = np.geomspace(np.sqrt(float(limits.tiny)) * 1.5, np.sqrt(float(limits.max)) / 1.01, 9999)
    z = (sizes * np.exp(1j * rng.uniform(0, 7, len(sizes)))).astype(np.result_type(dtype, 1j))
    e = kiln.EventBuilder(precision)
    e.output("inverse", 1 / e.column("z", f"c{8 * z.itemsize}"))
    assert_allclose(run(e, z)[0], 1 / z.astype(np.clongdouble), rtol=8 * limits.eps)


def test_strided_columns(rng):
    table, matrices = rng.random((50, 3)), random_complex(rng, 2, 3, 100).T[::2]
    e = kiln.EventBuilder()
    x, m = e.column("x"), e.column("m", "c128", [3, 2])
    e.output("y", m @ e.vector([x, 1]))
    (y,) = kiln.compile(e)(table[:, 1], matrices)
    assert_allclose(y, matrices[..., 0] * table[:, 1:2] + matrices[..., 1], rtol=1e-13)


def test_sums_do_not_depend_on_the_number_of_threads():
    script = """
import kiln, numpy
e = kiln.EventBuilder()
e.output("sum", e.column("x").sin(), "sum")
print(float(kiln.compile(e)(numpy.random.default_rng(0).normal(size=1_000_003))[0]).hex())
"""
    results = {
        subprocess.check_output([sys.executable, "-c", script], env=os.environ | threads)
        for threads in ({"OMP_NUM_THREADS": "1"}, {"OMP_NUM_THREADS": "3"})
    }
    assert len(results) == 1


def test_the_builder_refuses_what_it_cannot_spell():
    e = kiln.EventBuilder()
    x = e.column("x")
    with pytest.raises(kiln.InvalidError, match="whole number"):
        x**0.5
    with pytest.raises(kiln.InvalidError, match="parameter"):
        e.output("y", x, gradient=[x])
    with pytest.raises(kiln.InvalidError, match="this builder"):
        x + kiln.EventBuilder().parameter()
    with pytest.raises(kiln.InvalidError, match="neither a u32 nor an integer"):
        x & 1
    with pytest.raises(kiln.InvalidError, match="cannot hold -1"):
        (x > 0) * -1
    assert len(list(e.vector([x, np.float32(2) * x]))) == 2
