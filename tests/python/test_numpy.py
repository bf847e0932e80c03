import ml_dtypes
import numpy as np
import pytest
from sample_graphs import axpy, flip, lookup

import kiln

MATRIX = np.arange(48, dtype=np.float32).reshape(6, 8)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("bf16", ml_dtypes.bfloat16),
        ("f8e4m3fn", ml_dtypes.float8_e4m3fn),
        ("f8e5m2", ml_dtypes.float8_e5m2),
        ("f16", np.float16),
        ("i64", np.longlong),
        ("u16", np.uint16),
        ("c128", np.complex128),
    ],
)
def test_dtypes(name, dtype):
    x = np.arange(5).astype(dtype)
    (y,) = kiln.compile(flip(name))(x)
    assert y.dtype == x.dtype
    assert y.tobytes() == x[::-1].tobytes()


def test_bool_is_a_mask():
    assert kiln.compile(flip("u8"))(np.array([True, False]))[0].tolist() == [0, 1]


@pytest.mark.parametrize(
    "x",
    [
        MATRIX.T,
        MATRIX[1:, 2:5],
        MATRIX[::2, ::3],
        MATRIX[::-1],
        np.broadcast_to(MATRIX[0], (3, 8)),
        MATRIX.astype(">f4"),
        np.frombuffer(b"\0" + MATRIX.tobytes(), np.float32, offset=1).reshape(6, 8),
        MATRIX[:0],
    ],
    ids=["transposed", "window", "steps", "reversed", "broadcast", "swapped", "unaligned", "empty"],
)
@pytest.mark.parametrize("bound", [False, True])
def test_any_layout_gives_the_same_result(x, bound):
    y = np.ones(x.shape, np.float32)
    kernel = kiln.compile(axpy(), inputs=[y, y] if bound else None)
    np.testing.assert_array_equal(kernel(x, y, scalars=[2])[0], 2 * x + y)
    np.testing.assert_array_equal(kernel(y, x, scalars=[2])[0], 2 * y + x)


def test_a_layout_is_compiled_once_for_every_size(monkeypatch):
    kernel = kiln.compile(axpy())
    compiles = []
    original = kernel._compile_for
    monkeypatch.setattr(kernel, "_compile_for", lambda x: compiles.append(x) or original(x))
    for n in range(2, 12):
        x = np.arange(n * 26, dtype=np.float32).reshape(13, 2 * n)
        for view in (x, x.T, x[:, n:]):
            np.testing.assert_array_equal(kernel(view, view, scalars=[1])[0], 2 * view)
    assert len(compiles) == 2


def test_out_may_be_an_input():
    x, y = MATRIX.copy(), MATRIX.copy()
    (z,) = kiln.compile(axpy())(x, y, scalars=[np.float32(2)], out=y)
    assert z is y
    np.testing.assert_array_equal(y, 3 * MATRIX)
    row = np.arange(100_000, dtype=np.float32)
    kiln.compile(flip())(row, out=[row])
    np.testing.assert_array_equal(row, np.arange(100_000)[::-1])


def test_integer_scalars_keep_all_their_bits():
    zero = np.zeros((1, 1), np.uint64)
    kernel = kiln.compile(axpy("u64"))
    assert kernel(zero + 1, zero, scalars=[2**64 - 1])[0].item() == 2**64 - 1
    with pytest.raises(kiln.InvalidError, match="scalar 0 is -1"):
        kernel(zero, zero, scalars=[-1])


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ([MATRIX], {}, "takes 2 inputs, but got 1"),
        ([MATRIX, [1.0]], {}, "y. is of type list"),
        ([MATRIX, MATRIX.astype(np.float64)], {}, "y. has dtype f64"),
        ([MATRIX, MATRIX.astype(object)], {}, "y. has dtype .object"),
        ([MATRIX, MATRIX[1:]], {}, r"y. has shape \[5, 8\]"),
        ([MATRIX, MATRIX], {"scalars": None}, "takes 1 scalar, but got 0"),
        ([MATRIX, MATRIX], {"scalars": 2.0}, "sequence of numbers"),
        ([MATRIX, MATRIX], {"scalars": [None]}, "not a real number"),
        ([MATRIX, MATRIX], {"scalars": [np.complex64(1j)]}, "scalar 0 is complex"),
        ([MATRIX, MATRIX], {"scalars": [np.ma.array(3, mask=True)]}, "scalar 0 is a .*Masked"),
        ([MATRIX, MATRIX], {"out": np.broadcast_to(MATRIX, (6, 8))}, "z. is read-only"),
        ([MATRIX, MATRIX], {"out": np.zeros((8, 6), np.float32).T}, "z. has strides"),
        ([MATRIX], {"y": MATRIX}, "by position"),
        ([MATRIX, MATRIX], {"stream": "default"}, "handle as an int"),
        ([MATRIX, MATRIX], {"out": ()}, "takes 1 output, but got 0"),
    ],
)
def test_bad_calls_say_why(arrays, options, message):
    with pytest.raises(kiln.InvalidError, match=message):
        kiln.compile(axpy())(*arrays, **{"scalars": [1], **options})


def test_a_fault_is_raised_and_leaves_the_kernel_usable():
    kernel = kiln.compile(lookup())
    with pytest.raises(kiln.FaultError):
        kernel(MATRIX[0], np.array([0, 8]))
    assert kernel(MATRIX[0], np.array([7]))[0].tolist() == [7]
    kernel._assert_faults("mine")
    with pytest.raises(kiln.FaultError, match="mine: an index"):
        kernel(MATRIX[:, 0], np.array([6]))


def test_a_bare_dlpack_array_gets_dlpack_outputs():
    class Bare:
        def __dlpack__(self):
            return MATRIX[0].__dlpack__()

    (y,) = kiln.compile(flip())(Bare())
    np.testing.assert_array_equal(np.from_dlpack(y), MATRIX[0, ::-1])


def test_jax_arrays_give_jax_arrays():
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.arange(5, dtype=jnp.bfloat16)
    (y,) = kiln.compile(flip("bf16"), inputs=[x])(x)
    assert type(y) is type(x)
    assert y.device == x.device
    assert y.tolist() == [4, 3, 2, 1, 0]


def test_jax_gets_no_output_that_it_would_cut_and_no_write():
    jax = pytest.importorskip("jax")
    g = kiln.GraphBuilder()
    g.output("y", g.input("x", "f32", ["n"]).cast("i64") * 2**33)
    x = jax.numpy.ones(1)
    kernel = kiln.compile(g, inputs=[x])
    with pytest.raises(kiln.InvalidError, match=r"output .y. has 64 bits.*jax_enable_x64"):
        kernel(x)
    with jax.enable_x64():
        assert kernel(x)[0].tolist() == [2**33]
    with pytest.raises(kiln.InvalidError, match="read-only"):
        kiln.compile(flip(), inputs=[x])(x, out=x)


def test_a_subclass_is_refused_if_its_meaning_would_be_lost(tmp_path):
    class Metres(np.ndarray):
        def __array_ufunc__(self, *arguments, **options):
            return NotImplemented

    kernel, row = kiln.compile(flip()), MATRIX[0].copy()
    for x in (np.ma.masked_less(row, 2), row.view(Metres)):
        with pytest.raises(kiln.InvalidError, match=r"input .x. is a .*means more"):
            kernel(x)
        with pytest.raises(kiln.InvalidError, match=r"output .y. is a .*means more"):
            kernel(row, out=x)
    mapped = np.memmap(tmp_path / "row", np.float32, "w+", shape=8)
    kernel(row, out=mapped)
    np.testing.assert_array_equal(kernel(mapped)[0], row)
