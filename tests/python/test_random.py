"""`random_bits`: the published words, wherever and however they are computed."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kiln
from tests.reference.philox import random_bits

# Random123's known answers for Philox4x32-10: the key, the counter's two halves, and the block.
KNOWN_ANSWERS = [
    (0, 0, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    (2**64 - 1, 2**64 - 1, 2**64 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        0x299F31D0_A4093822,
        0x85A308D3_243F6A88,
        0x03707344_13198A2E,
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


def state(g):
    return [g.scalar(slot, "u64") for slot in range(3)]


def test_the_known_answers(backend):
    g = kiln.GraphBuilder()
    g.output("y", g.random_bits([4], *state(g)).cast("i64") + g.input("x", "i64", [4]))
    kernel = kiln.compile(g, backend.target)
    for *scalars, block in KNOWN_ANSWERS:
        assert random_bits([4], *scalars).tolist() == block
        (y,) = kernel(backend.put(np.zeros(4, np.int64)), scalars=scalars)
        assert backend.get(y).tolist() == block


@pytest.mark.parametrize("shape", [[64, 256], [61, 203], ["rows", "cols"]])
def test_the_words_do_not_depend_on_the_schedule(backend, shape):
    sizes = [61, 203] if shape[0] == "rows" else shape
    g = kiln.GraphBuilder()
    x = g.input("x", "i64", shape)
    draws = [g.random_bits(shape, *state(g)[:2], stream).cast("i64") for stream in range(3)]
    g.output("map", x + draws[0])
    g.output("rows", (x + draws[1]).sum(1))
    g.output("turned", draws[2].transpose().flip(0))
    seed, offset = 2**63 + 12345, 2**32 - 100  # The counter carries into its second word.
    got = kiln.compile(g, backend.target)(
        backend.put(np.zeros(sizes, np.int64)), scalars=[seed, offset, 0]
    )
    words = [random_bits(sizes, seed, offset, stream).astype(np.int64) for stream in range(3)]
    for y, expected in zip(got, [words[0], words[1].sum(1), words[2].T[::-1]], strict=True):
        assert_array_equal(backend.get(y), expected)


def dropout(shape):
    g = kiln.GraphBuilder()
    g.output("y", g.input("x", "f32", shape).dropout(0.25, *state(g)))
    return g


def test_dropout_and_its_gradient_draw_the_same_mask(backend):
    g, x = dropout([100, 1000]), backend.put(np.full((100, 1000), 3, np.float32))
    (y,) = kiln.compile(g, backend.target)(x, scalars=[7, 8, 9])
    (gradient,) = kiln.compile(kiln.grad(g, "x"), backend.target)(x, x, scalars=[7, 8, 9])
    expected = np.where(random_bits((100, 1000), 7, 8, 9) >= 2**30, 4, 0)
    assert_array_equal(backend.get(y), expected)
    np.testing.assert_allclose(backend.get(gradient), expected, rtol=1e-6)
    assert expected.mean() == pytest.approx(3, rel=0.01)


@pytest.mark.parametrize("target", ["host:x86-64-v3", "cuda:sm_90"])
def test_dropout_is_one_kernel_that_stores_no_mask(target):
    text = kiln.explain(dropout([1024, 1024]), target)
    assert f"moves {8 * 1024 * 1024} bytes" in text and "\nkernel 1:" not in text


def test_a_certain_dropout_gives_zeros_and_keeps_the_dtype():
    y = kiln.jit(lambda x: x.dropout(1, 0))(np.ones(9, np.float16))
    assert y.dtype == np.float16 and not y.any()


def test_a_bad_seed_or_probability_is_refused():
    g = kiln.GraphBuilder()
    with pytest.raises(kiln.InvalidError, match="is an integer"):
        g.uniform([4], g.scalar(0))
    with pytest.raises(kiln.InvalidError, match="from 0 to 1"):
        g.const(1, "f32").dropout(1.5, 0)
