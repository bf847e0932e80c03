"""What becomes one kernel, and that no graph makes the compiler explode or recurse."""

import re

import numpy as np
import pytest

import kiln


def rms_norm(x, residual, weight):
    total = x.cast("f32") + residual.cast("f32")
    scale = ((total * total).mean(-1, keepdim=True) + 1e-6).rsqrt()
    return total.cast("bf16"), (total * scale * weight).cast("bf16")


def layer_norm(x, residual, weight):
    centred = (total := (x + residual).cast("f32")) - total.mean(-1, keepdim=True)
    scale = (centred.sqr().mean(-1, keepdim=True) + 1e-5).rsqrt()
    return (centred * scale * weight).gelu().cast("bf16"), scale


def named_softmax(x, mask, weight):
    return [(x.cast("f32") * 0.125).masked_fill(mask > 0, "-inf").softmax() * weight]


def spelled_softmax(x, bias, _):
    logits = (x + bias).cast("f32")
    weights = (logits - logits.max(-1, keepdim=True)).exp()
    return [(weights / weights.sum(-1, keepdim=True)).cast("bf16")]


def cross_entropy(x, targets, _):
    return [(x.cast("f32").log_softmax() * targets.cast("f32")).sum(-1)]


def scan_with_neighbours(x, y, weight):
    return [((x * y).cast("f32").cumsum(-1) * weight).tanh()]


def layout_ops(x, y, weight):
    return [(x.flip(0).roll(1, 3).tril() + y).cast("f32") * weight]


def gather_and_norm(x, y, weight):
    rows = x.index_select(x.builder.iota("rows", "i64") // 2, 0)
    return rms_norm(rows, y, weight)


def kernel_count(graph, target):
    """Of those that a launch with many rows runs."""
    kernels = kiln.explain(graph, target).split("\nkernel ")[1:]
    return sum(not re.search("runs if .*(rows <=|needs 64 bits)", kernel) for kernel in kernels)


@pytest.mark.parametrize("target", ["host:x86-64-v3", "cuda:sm_90"])
@pytest.mark.parametrize(
    "formula",
    [
        rms_norm,
        layer_norm,
        named_softmax,
        spelled_softmax,
        cross_entropy,
        scan_with_neighbours,
        layout_ops,
        gather_and_norm,
    ],
)
def test_a_row_op_and_its_neighbours_are_one_kernel(formula, target):
    g = kiln.GraphBuilder()
    x, y = (g.input(name, "bf16", ["rows", 1536]) for name in "xy")
    for i, output in enumerate(formula(x, y, g.input("weight", "f32", [1536]))):
        g.output(f"y{i}", output)
    assert kernel_count(g, target) == 1


@pytest.mark.parametrize("widths", [[1] * 3, [70, 3, 50], [1] * 6, [5] * 20 + [2, 5], [300] * 5])
def test_concat_of_few_and_many_pieces(backend, widths):
    pieces = [np.arange(700 * n, dtype="f4").reshape(700, n) + i for i, n in enumerate(widths)]
    g = kiln.GraphBuilder()
    inputs = [g.input(f"x{i}", "f32", x.shape) for i, x in enumerate(pieces)]
    g.output("y", g.concat([x * 2 for x in inputs], 1))
    g.output("maxima", g.concat(inputs, 1).max(1))
    y, maxima = map(backend.get, kiln.compile(g, backend.target)(*map(backend.put, pieces)))
    np.testing.assert_array_equal(y, np.hstack(pieces) * 2)
    np.testing.assert_array_equal(maxima, np.hstack(pieces).max(1))


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
def test_pads_and_folds_of_ragged_images(backend, mode):
    x = np.random.default_rng(0).integers(-99, 99, (5, 7, 13, 37), np.int16)
    pads = [[0, 0], [0, 0], [2, 1], [1, 3]]
    g = kiln.GraphBuilder()
    images = g.input("x", "i16", x.shape)
    g.output("y", images.op("pad", pads=pads, mode=mode.replace("edge", "replicate")))
    g.output("sums", images.sum([0, 2, 3]))
    y, sums = map(backend.get, kiln.compile(g, backend.target)(backend.put(x)))
    np.testing.assert_array_equal(y, np.pad(x, pads, mode))
    np.testing.assert_array_equal(sums, x.sum((0, 2, 3), np.int16))


def repeated(step, times, x):
    for _ in range(times):
        x = step(x)
    return x


# A step as a graph and in NumPy. Inlined or expanded naively, forty of any would not fit in memory.
STEPS = {
    "roll": (lambda x: x + x.roll(1, 1), lambda x: x + np.roll(x, 1, 1)),
    "square": (lambda x: x * x + x, lambda x: x * x + x),
    "transpose": (lambda x: x * 3 + x.transpose(), lambda x: x * 3 + x.T),
    "shuffle": (
        lambda x: x.reshape([4, 9]).transpose().reshape([6, 6]),
        lambda x: x.reshape(4, 9).T.reshape(6, 6),
    ),
    "pad": (
        lambda x: x.op("pad", pads=[[1, 0], [0, 1]], mode="reflect").slice(0, 0, 6).slice(1, 1, 6),
        lambda x: np.pad(x, [[1, 0], [0, 1]], mode="reflect")[:6, 1:],
    ),
    "concat": (
        lambda x: x.builder.concat([x, x + 1], 1).slice(1, 1, 6, 2),
        lambda x: np.concatenate([x, x + 1], 1)[:, 1::2],
    ),
    "gather": (
        lambda x: x.gather(x % 6, 1) + x,
        lambda x: np.take_along_axis(x, x % 6, 1) + x,
    ),
    "scatter": (
        lambda x: x.index_add(x.builder.iota(2, "i64"), x.slice(0, 3, 2), 0),
        lambda x: x + np.pad(x[3:5], [[0, 4], [0, 0]]),
    ),
    "fold": (
        lambda x: x - x.sum(0, True) * x.max(1, True),
        lambda x: x - x.sum(0) * x.max(1)[:, None],
    ),
}


@pytest.mark.parametrize("name", STEPS)
def test_forty_rounds_stay_small(name):
    g = kiln.GraphBuilder()
    g.output("y", repeated(STEPS[name][0], 40, g.input("x", "i64", [6, 6])))
    x = np.arange(36).reshape(6, 6)
    assert kiln.explain(g, ir=True).count("\n") < 40 * 500
    np.testing.assert_array_equal(kiln.compile(g)(x)[0], repeated(STEPS[name][1], 40, x))


@pytest.mark.parametrize("side", [3001, 70_001])
def test_shuffles_of_a_large_tensor_do_not_overflow_an_index(side):
    g = kiln.GraphBuilder()
    x = g.input("x", "u8", [6, side, side])
    g.output("y", repeated(lambda x: x.reshape([3, -1]).transpose().reshape([-1, 2]), 8, x))
    assert kernel_count(g, "host") <= 8


def test_extents_that_would_explode_are_refused():
    g = kiln.GraphBuilder(check=False)
    x = g.concat([g.input(name, "u8", [name + "_length"]) for name in "abcd"], 0)
    g.output("y", repeated(lambda x: (x.unsqueeze(1) + x).reshape([-1]), 40, x))
    with pytest.raises(kiln.InvalidError, match="terms"):
        kiln.compile(g)


@pytest.mark.parametrize("step", [lambda x: x + 1, lambda x: x.flip(0) + 1], ids=["map", "layout"])
def test_depth_needs_no_stack(step):
    g = kiln.GraphBuilder()
    g.output("y", repeated(step, 20_000, g.input("x", "i32", ["n"])))
    assert kiln.compile(g)(np.int32([1, 2]))[0].tolist() == [20_001, 20_002]


@pytest.mark.parametrize("target", ["host:x86-64-v3", "cuda:sm_90"])
def test_overlapping_windows_are_not_copied_to_turn_them(target):
    g = kiln.GraphBuilder()
    x = g.input("x", "f32", [100_000, 64]).op("unfold", axis=0, length=1024, step=1)
    z = g.input("z", "f32", [64, 100_000]).op("unfold", axis=1, length=1024, step=1)
    g.output("y", (x * z.permute([1, 0, 2])).sum(2))
    moved = re.findall(r"moves (\d+) bytes", kiln.explain(g, target))
    assert sum(map(int, moved)) < 1 << 28


@pytest.mark.parametrize("target", ["host:x86-64-v3", "cuda:sm_90"])
def test_sums_of_picked_rows_are_one_kernel(target):
    g = kiln.GraphBuilder()
    rows = g.input("table", "f32", [100_000, 32]).index_select(g.input("ids", "i64", [4096, 26]), 0)
    g.output("y", rows.sum(1).sqr() - rows.sqr().sum(1))
    assert kernel_count(g, target) == 1


@pytest.mark.parametrize("classes", [300, "classes"])
def test_a_one_hot_sum_is_one_element(backend, classes):
    g = kiln.GraphBuilder()
    x, target = g.input("x", "f32", [6, classes]), g.input("target", "i64", [6, 1])
    picked = g.where(g.iota(classes, "i64").equal(target), x, 0)
    g.output("y", picked.sum(-1))
    assert "fold.add" not in kiln.explain(g, backend.target, passes=True)
    values = np.random.default_rng(0).standard_normal((6, 300), np.float32)
    values[:, 1] = np.nan
    targets = np.array([[0], [299], [300], [-1], [2**40], [7]])
    (y,) = kiln.compile(g, backend.target)(backend.put(values), backend.put(targets))
    np.testing.assert_array_equal(
        backend.get(y), [values[0, 0], values[1, 299], 0, 0, 0, values[5, 7]]
    )


def test_a_stored_value_keeps_its_channels_last():
    g = kiln.GraphBuilder()
    x = g.input("x", "f32", [32, 28, 28, 64]).permute([0, 3, 1, 2])
    costly = x.lgamma()
    g.output("y", (costly - costly.mean([0, 2, 3], keepdim=True)).permute([0, 2, 3, 1]))
    assert "tiles" not in kiln.explain(g, "cuda:sm_90")


def test_many_tensors_are_clipped_in_a_few_launches(backend):
    sizes = [3000, 40, 70_000] * 12
    g = kiln.GraphBuilder()
    tensors = [g.input(f"x{i}", "f32", [size]) for i, size in enumerate(sizes)]
    scale = g.concat([x.sqr().sum(0, keepdim=True) for x in tensors]).sum().rsqrt()
    for i, x in enumerate(tensors):
        g.output(f"y{i}", x * scale)
    assert kernel_count(g, "cuda:sm_90") <= 12
    values = [np.random.default_rng(i).standard_normal(n, np.float32) for i, n in enumerate(sizes)]
    norm = np.linalg.norm(np.concatenate(values).astype(np.float64))
    placed = list(map(backend.put, values))
    kiln.compile(g, backend.target)(*placed, out=placed)
    for result, value in zip(placed, values, strict=True):
        np.testing.assert_allclose(backend.get(result), value / norm, rtol=1e-5)


def test_a_map_joins_the_epilogue_that_loads_its_operands():
    g = kiln.GraphBuilder()
    dy, w = g.input("dy", "bf16", [1024, 512]), g.input("w", "bf16", [512, 2048])
    gate, up = (g.input(name, "bf16", [1024, 2048]) for name in ("gate", "up"))
    g.output("h", gate.relu() * up)
    g.output("d_gate", (dy @ w) * up * gate.op("step"))
    assert kernel_count(g, "cuda:sm_90") == 1
