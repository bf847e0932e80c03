"""Products and attention at sizes that reach each CUDA kernel, with what NumPy makes of them.

A product's operands are small integers, so its result is exact in any order.
"""

from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np

import kiln

DTYPES = {
    "bf16": ml_dtypes.bfloat16,
    "f16": np.float16,
    "f32": np.float32,
    "f64": np.float64,
    "f8e4m3fn": ml_dtypes.float8_e4m3fn,
    "f8e5m2": ml_dtypes.float8_e5m2,
    "i8": np.int8,
    "u8": np.uint8,
    "i16": np.int16,
    "i32": np.int32,
    "u32": np.uint32,
    "i64": np.int64,
}


@dataclass
class Case:
    """`expects` compute the outputs. `free` names the symbols, by the extents that they take."""

    free: dict

    def __post_init__(self):
        self.graph, self.arrays = kiln.GraphBuilder(), []
        self.rng = np.random.default_rng(0)
        self.tolerance, self.expects = 0, []

    def input(self, dtype, values):
        shape = [self.extent(extent) for extent in values.shape]
        self.arrays.append(np.ascontiguousarray(values).astype(DTYPES[dtype]))
        value = self.graph.input(f"x{len(self.arrays)}", dtype, shape)
        return value, self.arrays[-1].astype(np.float64)

    def extent(self, size):
        return self.free.get(size, size)

    def whole(self, dtype, *shape, low=-3, high=4):
        return self.input(dtype, self.rng.integers(0 if dtype[0] == "u" else low, high, shape))

    def normal(self, dtype, *shape):
        return self.input(dtype, self.rng.standard_normal(shape, np.float32))

    def matrix(self, dtype, batch, rows, columns, transposed):
        if not transposed:
            return self.whole(dtype, *batch, rows, columns)
        value, array = self.whole(dtype, *batch, columns, rows)
        return value.transpose(), array.swapaxes(-1, -2)

    def output(self, value, expect):
        self.graph.output(f"y{len(self.expects)}", value)
        whole = np.int64 if value.dtype[0] in "iu" else np.float64
        self.expects.append(lambda: expect().astype(whole).astype(DTYPES[value.dtype]))


def assert_right(results, case):
    for result, expect in zip(results, case.expects, strict=True):
        got, want = (x.astype(np.float64) for x in (result, expect()))
        largest = np.nanmax(np.abs(want), initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=case.tolerance * largest)


def product(c, m, k, n, dtype="bf16", layout="nt", batch=(), to=None, right=None):
    x, a = c.matrix(dtype, batch, m, k, layout[0] == "t")
    w, b = c.matrix(right or dtype, batch, k, n, layout[1] == "t")
    c.output(x.cast(to) @ w.cast(to) if to else x @ w, lambda: a @ b)


def layer(c, m, k, n, dtype="bf16"):
    (x, a), (w, b) = c.whole(dtype, m, k), c.whole(dtype, n, k)
    (bias, row), (residual, rest) = c.whole(dtype, n), c.whole(dtype, m, n)
    y = (x.cast("f32") @ w.cast("f32").transpose() + bias.cast("f32")).relu()
    c.output((y + residual.cast("f32")).cast(dtype), lambda: np.maximum(a @ b.T + row, 0) + rest)


def transposed_result(c):
    (x, a), (w, b) = c.whole("bf16", 200, 72), c.whole("bf16", 72, 136)
    c.output((x @ w).transpose(), lambda: (a @ b).T)


def gathered_rows(c):
    (table, rows), (w, b) = c.whole("bf16", 50, 128), c.whole("bf16", 128, 72)
    index, picks = c.whole("i64", 90, low=0, high=50)
    c.output(table.index_select(index, 0, "clamp") @ w, lambda: rows[picks.astype(int)] @ b)


def gate(c, m, k, n, layout="nt", to="bf16"):
    x, a = c.matrix("bf16", (), m, k, layout[0] == "t")
    (v, b), (w, d) = (c.matrix("bf16", (), k, n, layout[1] == "t") for _ in range(2))
    g, u = x @ v, x @ w
    c.output(
        (g.relu().cast("f32") * u.cast("f32")).cast(to), lambda: np.maximum(a @ b, 0) * (a @ d)
    )
    c.output(g, lambda: a @ b)
    c.output(u, lambda: a @ d)


def gate_of_halves(c, m, k, n):
    """The gate's two halves also go, side by side, into a second product."""
    (x, a), (w, b) = c.whole("f16", m, k, low=-1, high=2), c.whole("f16", 2 * n, k, low=-1, high=2)
    both, values = x @ w.transpose(), a @ b.T
    (g, u), (gs, us) = ((y[:, :n], y[:, n:]) for y in (both, values))
    c.output(both, lambda: values)
    c.output(c.graph.concat([g + u, g - u], 1) @ w, lambda: np.hstack([gs + us, gs - us]) @ b)


def gathered_epilogue(c, m, k, n):
    """Checked indices pick a scale for each row, and the rows of a residual."""
    (x, a), (w, b) = c.whole("bf16", m, k), c.whole("bf16", k, n)
    (scale, scales), (table, rows) = c.whole("bf16", 50), c.whole("bf16", 50, n)
    index, picks = c.whole("i64", m, low=0, high=50)
    y = (x @ w) * scale.index_select(index, 0).unsqueeze(1) + table.index_select(index, 0)
    c.output(y, lambda: a @ b * scales[picks.astype(int), None] + rows[picks.astype(int)])


def gate_gradient(c, m, k, n):
    """The epilogue loads two matrices and stores three, of which one is a later product's."""
    (dy, a), (w, b) = c.whole("bf16", m, k), c.whole("bf16", k, n)
    (g, gs), (u, us) = c.whole("bf16", m, n), c.whole("bf16", m, n)
    dh = dy @ w
    c.output(dh * u * g.op("step"), lambda: a @ b * us * (gs > 0))
    c.output(dh * g.relu(), lambda: a @ b * np.maximum(gs, 0))
    c.output(((g.relu() * u).transpose() @ dy).transpose(), lambda: a.T @ (np.maximum(gs, 0) * us))


def summed(c, m, k, n, axis, batch=(), to="bf16"):
    """The epilogue stores one matrix, and another is only summed."""
    (x, a), (w, b) = c.whole("bf16", *batch, m, k), c.whole("bf16", *batch, k, n)
    (u, us), y = c.whole("bf16", *batch, m, n), x @ w
    c.output(y.relu().cast(to), lambda: np.maximum(a @ b, 0))
    c.output((y.cast("f32") * u.cast("f32")).sum(axis), lambda: (a @ b * us).sum(axis))


def grouped_and_summed(c, sizes, rows, k, n):
    x, a, groups = _groups(c, sizes, rows, k, "bf16", gathers=False)
    (w, b), (offsets, _) = c.whole("bf16", len(sizes), k, n), c.input("i32", np.cumsum(sizes))
    sums = [(a[group] @ matrix).sum(1) for group, matrix in zip(groups, b, strict=True)]
    y = x.grouped_mat_mul(w, offsets).cast("f32").sum(1)
    c.output(y, lambda: np.concatenate([*sums, np.zeros(rows - sum(sizes))]))


def long_sum(c, k):
    (x, a), (w, b) = (c.whole("bf16", k, n, low=-1, high=2) for n in (16, 16))
    offsets, _ = c.input("i32", np.array([k - 5]))
    c.output(x.transpose().grouped_mat_mul(w, offsets), lambda: (a[:-5].T @ b[:-5])[None])


def _groups(c, sizes, rows, width, dtype, gathers):
    """Rows, with NaN in those past the last group, and each group's slice of them."""
    ends = np.cumsum(sizes)
    values = c.rng.integers(-3, 4, (rows, width)).astype(float)
    values[ends[-1] :] = np.nan
    if gathers:
        order = c.rng.permutation(rows)
        table, _ = c.input(dtype, values[np.argsort(order)])
        x = table.index_select(c.input("i64", order)[0], 0)
    else:
        x, _ = c.input(dtype, values)
    return x, values, [slice(end - size, end) for end, size in zip(ends, sizes, strict=True)]


def grouped_rows(c, sizes, rows, k, n, dtype="bf16", layout="t", gathers=False, gated=False):
    x, a, groups = _groups(c, sizes, rows, k, dtype, gathers)
    offsets, _ = c.input("i32", np.cumsum(sizes))

    def times():
        w, b = c.matrix(dtype, (len(sizes),), k, n, layout == "t")
        parts = [a[group] @ matrix for group, matrix in zip(groups, b, strict=True)]
        return x.grouped_mat_mul(w, offsets), np.concatenate(
            [*parts, np.zeros((rows - sum(sizes), n))]
        )

    (y, ys), (scale, scales) = times(), c.whole(dtype, rows, 1)
    u, us = times() if gated else c.whole(dtype, rows, n)
    c.output(y.relu() * u + scale, lambda: np.maximum(ys, 0) * us + scales)


def grouped_sum(c, sizes, k, m, n, dtype="bf16", gathers=False):
    (x, a, groups), (y, b, _) = (
        _groups(c, sizes, k, *each) for each in ((m, dtype, False), (n, dtype, gathers))
    )
    offsets, _ = c.input("i64", np.cumsum(sizes))
    result = x.transpose().grouped_mat_mul(y, offsets)
    c.output(result, lambda: np.stack([a[group].T @ b[group] for group in groups]))


def scaled(c, m, k, n, left, right, layout="nt", to="bf16"):
    """`left` and `right` are the shapes of the scales, which are powers of two."""
    x, a = c.matrix("f8e4m3fn", (), m, k, layout[0] == "t")
    w, b = c.matrix("f8e5m2", (), k, n, layout[1] == "t")
    (s, sa), (t, sb) = (
        c.input("f32", 2.0 ** c.rng.integers(-1, 2, shape)) for shape in (left, right)
    )
    a, b = (
        y * np.kron(z, np.ones(np.floor_divide(y.shape, z.shape))) for y, z in ((a, sa), (b, sb))
    )
    c.output(x.scaled_mat_mul(w, s, t).cast(to), lambda: a @ b)


def quantized(c, m, k, n, dtype="bf16", packing="u8", bits=4, zero_points=False):
    """Each word of the weights holds several levels, the first in its low bits."""
    g, group, size = c.graph, 64, np.dtype(DTYPES[packing]).itemsize * 8
    x, a = c.whole(dtype, m, k, low=-1, high=2)
    q, words = c.input(packing, c.rng.integers(0, 2**size, (n, k * bits // size)))
    scale, scales = c.input(dtype, c.rng.integers(128, 256, (n, k // group, 1)) / 128)
    shifts = np.arange(0, size, bits)
    levels = words.astype(np.int64)[..., None] >> shifts
    if bits < size:
        q = (q.unsqueeze(2) >> g.iota(len(shifts), packing) * bits) & (2**bits - 1)
        levels &= 2**bits - 1
    zero, zeros = c.whole("u8", n, k // group, 1, high=16) if zero_points else (None, 8)
    centred = q.reshape([n, k // group, group]).cast("f32") - (
        zero.cast("f32") if zero_points else 8
    )
    w = (centred * scale.cast("f32")).cast(dtype).reshape([n, k])
    b = ((levels.reshape(n, -1, group) - zeros) * scales).astype(DTYPES[dtype]).reshape(n, k)
    c.output(x @ w.transpose(), lambda: a @ b.astype(np.float64).T)


def like_terms(c, dtype, k):
    """Errors that all have one sign, held to the bound of a sum."""
    (x, a), (w, b) = (c.input(dtype, np.full((1152, k), value)) for value in (0.1, 0.7))
    c.tolerance = (8 + 2 * k**0.5) * 2.0**-23
    c.output(x.cast("f32") @ w.cast("f32").transpose(), lambda: a @ b.T)


MASKS = {
    "causal": lambda i, j: j > i,
    "window": lambda i, j: (j > i) | (i - j > 150),
    "sinks": lambda i, j: (j > i) | ((i - j > 100) & (j > 3)),
    "late": lambda i, j: j + 140 > i,  # The first rows see nothing, and are NaN.
}


# Each takes a score, and works on graphs and arrays alike.
SCORES = {
    "scaled": lambda s: s * 0.125,
    "divided": lambda s: s / 11,
    "negated": lambda s: s * -0.125,
    "peaked": lambda s: s * 4096,
    "capped": lambda s: tanh(s * 0.0625) * 2,
    "loosely_capped": lambda s: tanh(s * 2**-7) * 16,
}


def tanh(x):
    return x.tanh() if isinstance(x, kiln.Value) else np.tanh(x)


def attention(c, m, n, d, dtype="bf16", heads=3, group=1, width=None, **options):
    """The tensors are [batch, position, head, d]."""
    g, wide = c.graph, "f64" if dtype == "f64" else "f32"
    mask, score_of = MASKS.get(options.get("mask")), SCORES[options.get("score", "scaled")]
    shapes = (m, heads * group, d), (n, heads, d), (n, heads, width or d)
    pairs = [c.normal(dtype, 2, *shape) for shape in shapes]
    q, k, v = (value.permute([0, 2, 1, 3]) for value, _ in pairs)
    qs, ks, vs = (array.transpose(0, 2, 1, 3) for _, array in pairs)
    if group > 1:
        batch, length = c.extent(2), c.extent(n)
        k, v = (x.unsqueeze(2).broadcast_to([batch, heads, group, length, d]) for x in (k, v))
        k, v = (x.reshape([batch, heads * group, length, d]) for x in (k, v))
        ks, vs = ks.repeat(group, 1), vs.repeat(group, 1)
    score, biases = score_of(q.cast(wide) @ k.cast(wide).transpose()), 0
    if options.get("bias"):  # With a row that is all but masked.
        lowest = -3e38 * (np.arange(m) == 1)[:, None]
        bias, biases = c.input(wide, c.rng.normal(size=(m, n)) + lowest)
        score = score + bias
    if mask:
        i, j = g.iota(c.extent(m), "i64").unsqueeze(1), g.iota(c.extent(n), "i64").unsqueeze(0)
        score = score.masked_fill(mask(i, j), -np.inf)

    def expect():
        s = score_of(qs @ ks.swapaxes(-1, -2)) + biases
        if mask:
            s = np.where(mask(np.arange(m)[:, None], np.arange(n)), -np.inf, s)
        with np.errstate(invalid="ignore"):
            p = np.exp(s - s.max(-1, keepdims=True, initial=-np.inf))
            return (p / p.sum(-1, keepdims=True) @ vs).transpose(0, 2, 1, 3)

    weights = options.get("weights", dtype)
    y = (score.softmax().cast(weights) @ v.cast(weights)).cast(dtype)
    c.tolerance = {"bf16": 8e-3, "f16": 1e-3, "f32": 1e-5, "f64": 1e-13}[dtype]
    c.output(y.permute([0, 2, 1, 3]), expect)


def case(schedule, build, *args, free=None, **options):
    """`schedule` is part of what `explain` says for sm_90."""

    def make():
        c = Case(free or {})
        build(c, *args, **options)
        return c

    return schedule, make


wgmma, mma = partial(case, "product, wgmma"), partial(case, "product, mma.sync")
scalar, streamed = partial(case, "product, multiply-add"), partial(case, "streamed")
flash = partial(case, "attention, wgmma", attention)
grouped = partial(case, "in groups")
fp8 = partial(case, "wgmma on f8")
SIZES = (3, 0, 170, 64, 133)

CASES = {
    **{f"layout_{x}": wgmma(product, 200, 328, 264, layout=x) for x in ("nn", "nt", "tn", "tt")},
    "clusters_nt": wgmma(product, 2560, 520, 2440),
    "clusters_tn": wgmma(product, 2296, 512, 1792, "f16", "tn"),
    "batched": wgmma(product, 72, 40, 56, "f16", "nn", batch=(5, 70)),
    "one_row": case("rows", product, 1, 1024, 1032),
    "few_columns": streamed(product, 3000, 256, 5),
    "split": case("parts", product, 16, 9000, 136, layout="tn"),
    "layer": wgmma(layer, 1300, 136, 2104),
    "odd_layer": wgmma(layer, 301, 259, 263),
    "transposed_result": wgmma(transposed_result),
    "widened": wgmma(product, 1200, 2304, 1160, to="f32"),
    "fp8": wgmma(product, 300, 256, 264, "f8e4m3fn", to="bf16", right="f8e5m2"),
    "bytes": wgmma(product, 200, 400, 136, "i8", to="i32", right="u8"),
    "bytes_nn": mma(product, 100, 77, 90, "i8", "nn", to="i32"),
    "bytes_that_wrap": wgmma(product, 100, 1600, 90, "u8"),
    **{f"odd_{x}": mma(product, 67, 131, 45, layout=x, batch=(3,)) for x in ("nn", "tt")},
    "gathered_rows": wgmma(gathered_rows),
    **{f"gate_{x}": case("paired", gate, 300, 72, 328, x) for x in ("nt", "nn")},
    "gate_large": case("paired", gate, 2100, 512, 1960),
    "gate_of_halves": case("paired", gate_of_halves, 200, 72, 136),
    "gathered_epilogue": wgmma(gathered_epilogue, 300, 200, 328),
    "gate_apart": wgmma(gate, 100, 72, 136, to="f32"),
    "gate_gradient": wgmma(gate_gradient, 300, 72, 328),
    "gate_gradient_large": wgmma(gate_gradient, 2104, 512, 3080),
    "sums_of_rows": case("with sums", summed, 300, 24, 336, 1),
    "sums_of_columns": case("with sums", summed, 304, 24, 328, 0),
    "sums_of_batches": case("with sums", summed, 144, 24, 136, (0, 1), batch=(3,)),
    "sums_of_groups": case("with sums", grouped_and_summed, SIZES, 400, 24, 144),
    "sums_afterwards": case("shared memory", summed, 144, 24, 144, 0, to="f32"),
    "scaled_tensors": fp8(scaled, 200, 336, 136, (1, 1), (1, 1)),
    "scaled_rows": fp8(scaled, 2000, 272, 1544, (2000, 1), (1, 1544)),
    "scaled_blocks": fp8(scaled, 200, 384, 256, (200, 3), (3, 2)),
    "scaled_blocks_large": fp8(scaled, 2040, 1024, 1280, (2040, 8), (4, 10)),
    "scaled_runs": fp8(scaled, 300, 256, 263, (300, 2), (2, 263), "tn", to="f32"),
    "scaled_small": case("mma.sync on f8", scaled, 40, 256, 72, (5, 2), (1, 72), "nn"),
    "scaled_free": fp8(scaled, 70, 256, 128, (70, 2), (2, 1), free={70: "m"}),
    "long_sum": grouped(long_sum, 33000),
    **{f"grouped_rows_{x}": grouped(grouped_rows, SIZES, 400, 72, 136, layout=x) for x in "nt"},
    "grouped_rows_gathered": grouped(grouped_rows, SIZES, 384, 136, 200, gathers=True, gated=True),
    "grouped_rows_large": grouped(
        grouped_rows, SIZES * 9, 3400, 512, 768, gathers=True, gated=True
    ),
    "grouped_rows_clusters": grouped(grouped_rows, SIZES * 9, 3400, 512, 1536),
    "grouped_rows_many": grouped(grouped_rows, (1, 0, 2) * 100, 310, 16, 24),
    "grouped_rows_odd": grouped(grouped_rows, SIZES, 384, 35, 21, layout="n"),
    "grouped_rows_f32": grouped(grouped_rows, SIZES, 384, 40, 72, "f32", gathers=True),
    "grouped_rows_free": grouped(grouped_rows, SIZES, 390, 64, 72, free={390: "m", 5: "groups"}),
    "grouped_sum": grouped(grouped_sum, SIZES, 384, 136, 200),
    "grouped_sum_gathered": grouped(grouped_sum, SIZES, 400, 72, 136, gathers=True),
    "grouped_sum_large": grouped(grouped_sum, (900, 0, 1300, 701), 3000, 768, 1024, gathers=True),
    "grouped_sum_clusters": grouped(grouped_sum, (900, 0, 1300, 701), 3000, 768, 1024),
    "grouped_sum_odd": grouped(grouped_sum, SIZES, 384, 35, 21),
    "grouped_sum_f32": grouped(grouped_sum, SIZES, 384, 40, 72, "f32"),
    **{f"rows_{m}": wgmma(layer, m, 512, 520, free={m: "m"}) for m in (0, 3, 700, 1100)},
    **{f"depth_{k}": wgmma(product, 72, k, 88, layout="tn", free={k: "k"}) for k in (0, 333)},
    "all_free": wgmma(product, 33, 51, 47, free={33: "m", 51: "k", 47: "n"}),
    "all_free_aligned": wgmma(product, 33, 56, 48, free={33: "m", 56: "k", 48: "n"}),
    "free_and_empty": wgmma(product, 33, 0, 48, batch=(3,), free={0: "k", 48: "n", 3: "b"}),
    "f32_free": scalar(layer, 33, 56, 48, "f32", free={33: "m", 56: "k", 48: "n"}),
    **{f"f32_{x}": scalar(product, 1500, 200, 1400, "f32", x) for x in ("nt", "tn")},
    "f32_odd_layer": scalar(layer, 131, 77, 93, "f32"),
    "f32_skinny": scalar(product, 4, 3000, 500, "f32", "nn"),
    **{f"f64_{x}": case("product", product, 150, 90, 131, "f64", x) for x in ("nt", "tn")},
    **{dtype: scalar(product, 70, 45, 50, dtype, "nn") for dtype in ("i16", "i32", "i64")},
    "like_terms_f32": scalar(like_terms, "f32", 2048),
    "like_terms_f16": wgmma(like_terms, "f16", 8192),
    "four_bits_1": streamed(quantized, 1, 2048, 1000),
    "four_bits_13": streamed(quantized, 13, 256, 7700, "f16"),
    "four_bits_27": streamed(quantized, 27, 320, 7700),
    "four_bits_short": streamed(quantized, 3, 64, 600),
    "fp8_weights_ragged": streamed(product, 20, 264, 600, to="bf16", right="f8e4m3fn"),
    "four_bits_in_words": streamed(quantized, 5, 512, 600, packing="u32", zero_points=True),
    "two_bits_signed": streamed(quantized, 5, 512, 600, packing="i8", bits=2),
    "eight_bits": streamed(quantized, 5, 256, 600, bits=8),
    "eight_bits_signed": streamed(quantized, 5, 256, 600, packing="i8", bits=8),
    "fp8_weights": streamed(product, 8, 256, 600, to="bf16", right="f8e4m3fn"),
    "four_bits_40": mma(quantized, 40, 320, 200),
    **{
        f"four_bits_free_{m}": streamed(quantized, m, 512, 600, free={m: "m"}) for m in (7, 30, 300)
    },
    "attention": flash(200, 333, 64),
    **{f"attention_{mask}": flash(700, 700, 128, mask=mask) for mask in MASKS},
    "attention_many_tasks": flash(600, 600, 64, "f16", heads=15, mask="causal"),
    "attention_cap": flash(300, 300, 80, mask="window", score="capped"),
    "attention_bias": flash(100, 257, 32, width=48, bias=True),
    **{f"attention_{score}": flash(130, 300, 64, score=score, mask="causal") for score in SCORES},
    "attention_f32_weights": flash(200, 300, 128, weights="f32", mask="causal"),
    "attention_f32_capped": case("attention", attention, 70, 90, 32, "f32", score="capped"),
    "attention_wide": flash(200, 200, 256, mask="causal"),
    "attention_decoding": flash(1, 3000, 128, group=4),
    "attention_decoding_free": flash(1, 1100, 64, group=4, free={1100: "n", 2: "batch"}),
    "attention_free": flash(301, 301, 64, mask="causal", free={301: "t"}),
    "attention_no_keys": flash(70, 0, 64, free={0: "n"}),
    "attention_odd": case("attention, mma.sync", attention, 50, 90, 21, mask="causal"),
    "attention_f32": case("attention", attention, 300, 300, 64, "f32", mask="sinks"),
    "attention_f32_decoding": case("attention", attention, 3, 1000, 40, "f32"),
    "attention_f64": case("attention", attention, 70, 90, 24, "f64", bias=True),
}
