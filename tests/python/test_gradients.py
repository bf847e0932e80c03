"""Gradients against central differences and exact values, on the reference interpreter."""

import json
import math
import re

import numpy as np
import pytest

import kiln
from tests.reference.cases import random_case
from tests.reference.interpreter import interpret
from tests.reference.steps import STEPS, stop_gradient
from tests.reference.tensors import Tensor

NAN, INF = math.nan, math.inf
SEEDS = 300
STEP = 1e-7
# Differences see through a stopped gradient.
DIFFERENTIABLE = {step: weight for step, weight in STEPS.items() if step is not stop_gradient}


def evaluate(graph, inputs, scalars=()):
    tensors = {x["name"]: Tensor.of(x["dtype"], inputs[x["name"]]) for x in graph["inputs"]}
    values = interpret(graph, tensors, list(scalars))
    return {name: values[name] for name in graph["outputs"]}


def in_double(graph):
    text = re.sub(r'"(f32|b?f16|f8e\w+)"', '"f64"', json.dumps(graph))
    return json.loads(text.replace('"c64"', '"c128"'))


def compare_with_differences(graph, inputs, scalars, random):
    """Compares along one random direction for each input. Returns how many were smooth enough."""
    wrt = [x["name"] for x in graph["inputs"] if x["dtype"] == "f64"]
    outputs = {name: y for name, y in evaluate(graph, inputs, scalars).items() if y.dtype == "f64"}
    if not wrt or not outputs or not all(np.isfinite(y.data).all() for y in outputs.values()):
        return 0
    # Differences cannot see a step that is lost, on both sides, in an output's rounding.
    cotangents = {
        f"d_{name}": random.standard_normal(y.shape) * (np.spacing(abs(y.data)) < STEP)
        for name, y in outputs.items()
    }
    gradients = evaluate(kiln.grad(graph, wrt), inputs | cotangents, scalars)

    def change(name, step):
        moved = evaluate(graph, inputs | {name: inputs[name] + step}, scalars)
        return sum(
            np.sum((moved[y].data - outputs[y].data) * cotangents[f"d_{y}"]) for y in outputs
        )

    compared = 0
    for name in wrt:
        step = STEP * random.standard_normal(np.shape(inputs[name]))
        ahead, behind = change(name, step), -change(name, -step)
        exact = np.sum(gradients[f"grad_{name}"].data * step)
        # The two sides disagree across a kink or a jump, and where rounding swamps the step.
        if np.isfinite(exact) and abs(ahead - behind) <= 1e-4 * abs(ahead):
            assert exact == pytest.approx((ahead + behind) / 2, rel=2e-4, abs=1e-13), (name, graph)
            compared += ahead != 0
    return compared


def test_random_graphs_agree_with_central_differences():
    compared = 0
    for seed in range(SEEDS):
        case = random_case(seed, DIFFERENTIABLE)
        if max(x.data.size for x in case.inputs.values()) > 5000:
            continue
        random = np.random.default_rng(seed)
        inputs = {name: x.data for name, x in case.inputs.items()}
        for name, x in inputs.items():
            if x.dtype == np.float64:
                inputs[name] = np.nan_to_num(x, posinf=2, neginf=-2) + random.uniform(
                    0, 0.1, x.shape
                )
        with np.errstate(all="ignore"):
            compared += compare_with_differences(
                in_double(case.graph), inputs, case.scalars, random
            )
    assert compared > SEEDS / 4


def recurrence(stop_at=None, body=lambda state, row: (state * row).tanh(), **attributes):
    g = kiln.GraphBuilder()
    init, xs = g.input("init", "f64", [3]), g.input("xs", "f64", ["steps", 3])
    w, ids = g.input("w", "f64", [3, 3]), g.input("ids", "i64", ["steps"])
    state, row, position = (
        g.op("scan_placeholder", role=role, index=index, dtype=dtype, shape=shape)
        for role, index, dtype, shape in [
            ("carry", 0, "f64", [3]),
            ("elem", 0, "f64", [3]),
            ("elem", 1, "i64", []),
        ]
    )
    following = body(state, row) + w.sin().index_select(position, 0)
    results = [following, (following.unsqueeze(0) @ w) * row.sum()]
    if stop_at is not None:
        results.append(position.equal(stop_at))
    scan = g.op(
        "scan", init, xs, ids, *results, n_xs=2, early_exit=stop_at is not None, **attributes
    )
    g.output("named", scan)
    g.output("ys", scan.op("view", slot=0).exp())
    g.output("last", scan.op("view", slot=1).sqr())
    return g.to_dict()


@pytest.mark.parametrize(
    ("graph", "ids"),
    [
        (recurrence(bound="steps"), [0, 1, 1, 2, 0]),
        (recurrence(bound=3, emit="final"), [0, 1, 1, 9, 9]),
        # The steps that are not taken hold indices that would fault.
        (recurrence(stop_at=2, bound="steps"), [0, 1, 2, 9, -1]),
        (recurrence(stop_at=2, bound={"add": ["steps", -1]}), [0, 1, 0, 1, 9]),
        *(
            (recurrence(body=lambda s, r, k=kind: (s * r).prefix_scan(k, 0).sin(), bound=2), [0, 1])
            for kind in ("cumprod", "cummin", "log_cumsum_exp")
        ),
    ],
)
def test_scans_agree_with_central_differences(graph, ids):
    random = np.random.default_rng(0)
    shapes = {"init": 3, "xs": (len(ids), 3), "w": (3, 3)}
    inputs = {name: random.uniform(-1, 1, shape) for name, shape in shapes.items()}
    assert compare_with_differences(graph, inputs | {"ids": np.array(ids)}, [], random) == 3


def two_carries(x, w, **options):
    def step(carries, row):
        h, c, count = carries
        c = c * row.sigmoid() + (h * w).sin() * count
        return (c.tanh(), c, count + 1), (h * row, c.sum(keepdim=True))

    g = x.builder
    sizes = {"bound": 3, "carry_shape": [[4], [4], []], "row_shapes": [[4]]}
    ys, last = g.scan(step, [w, w.cos(), g.const(1, "i32")], [x], **sizes, **options)
    return ys[0].sum() * ys[1].sqr().sum() + last[1].sum()


def cumprod_of_rows(z, w):
    sizes = {"bound": 4, "carry_shape": [4], "row_shapes": [[4]]}
    return z.builder.scan(lambda c, row: (c, (c * row).prefix_scan("cumprod", 0)), w, [z], **sizes)[
        0
    ]


def in_complex(formula):
    def real(x, w):
        y = formula(x.op("complex", x.cos()), w.sin().op("complex", w))
        return y.real() + 2 * y.imag()

    return real


@pytest.mark.parametrize(
    "formula",
    [
        two_carries,
        lambda x, w: two_carries(x, w, axis=-1, reverse=True),
        lambda x, w: (x * w).top_k(2, 0, largest=False)[0],
        lambda x, w: x.grouped_mat_mul(w.reshape([4, 1, 1]) * x.sin(), x.builder.iota(4) // 2 + 2),
        lambda x, w: x.grouped_mat_mul(x.sin() * w, x.builder.iota(3) * 3 // 2),
        in_complex(lambda z, w: (z * w).mean(0) + z.reduce("mul", 1)),
        in_complex(lambda z, w: (z + w).prefix_scan("cumprod", 1, reverse=True).cumsum(0)),
        in_complex(lambda z, w: z @ (z.conj() * w)),
        in_complex(lambda z, w: z.index_add(z.builder.iota(4) // 2, z * w, 0)),
        in_complex(cumprod_of_rows),
    ],
)
def test_carries_selections_and_complex_folds_agree_with_central_differences(formula):
    g = kiln.GraphBuilder()
    g.output("y", formula(g.input("x", "f64", [4, 4]), g.input("w", "f64", [4])))
    random = np.random.default_rng(0)
    inputs = {"x": random.uniform(-1, 1, (4, 4)), "w": random.uniform(-1, 1, 4)}
    assert compare_with_differences(g.to_dict(), inputs, [], random) == 2


def log_sum_exp(x, shift):
    return (x - shift).exp().sum(1, keepdim=True).log()


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, m: log_sum_exp(x, m) + m,
        lambda x, m: x - m - log_sum_exp(x, m),
        lambda x, m: (x - m).exp() / (x - m).exp().sum(1, keepdim=True),
        # In these the maximum does not cancel, or the centred sum is not zero.
        log_sum_exp,
        lambda x, m: (x - m).exp() / (x - m).exp().sum(0, keepdim=True),
        lambda x, m: (x - m).exp() / ((x - m).exp().sum(1, keepdim=True) + 1),
        lambda x, m: ((x - x.mean(0, keepdim=True)) + m).sqr().sum(1),
        lambda x, m: (x - x.mean(0, keepdim=True)).sum(1, keepdim=True) * m,
        lambda x, m: ((x - x.mean(0, keepdim=True)) * m).sum(),
        lambda x, m: (x - x.mean(1, keepdim=True)).sqr().mean(1, keepdim=True).rsqrt() * x,
    ],
)
def test_only_terms_that_cancel_are_left_out(formula):
    g = kiln.GraphBuilder()
    x = g.input("x", "f64", ["rows", "cols"])
    g.output("y", formula(x, x.max(1, keepdim=True)))
    random = np.random.default_rng(1)
    assert compare_with_differences(g.to_dict(), {"x": random.normal(size=(4, 4))}, [], random) == 1


def cumprod_in_a_scan(x):
    g, row = x.builder, x.unsqueeze(0)
    shapes = {"bound": 1, "carry_shape": [], "row_shapes": [["n"]]}
    return g.scan(
        lambda c, r: (c, r.prefix_scan("cumprod", 0)), g.const(0, "f64"), [row], **shapes
    )[0]


@pytest.mark.parametrize(
    ("formula", "at", "expected"),
    [
        (lambda x: x.abs(), [-1, 0, 1], [-1, 0, 1]),
        (lambda x: x.relu(), [-1, 0, 1, NAN], [0, 0, 1, 1]),
        (lambda x: x.clamp(0, 1), [-1, 0, 1, 2, NAN], [0, 1, 1, 0, 0]),
        (lambda x: x.maximum(1), [0, 1, 2], [0, 0.5, 1]),
        (lambda x: x.op("fmin", 1), [0, 1, 2, NAN], [1, 1, 0, 0]),
        (lambda x: x.hypot(0) + x.atan2(0), [0], [0]),
        (lambda x: x**0.0 + 0.0**x, [0, 1], [0, 0]),
        (lambda x: x.round() + x.sign(), [0, 0.5], [0, 0]),
        (lambda x: x.gelu() + x.gelu_tanh() + x.silu(), [-1e200, 1e200], [0, 3]),
        (lambda x: x.max(), [3, 1, 3], [0.5, 0, 0.5]),
        (lambda x: x.min(), [1, NAN, 0], [0, 1, 0]),
        (lambda x: x.reduce("mul"), [2, 0, 3], [0, 6, 0]),
        (lambda x: x.prefix_scan("cumprod", 0), [2, 0, 3, 0, 5], [1, 8, 0, 0, 0]),
        (cumprod_in_a_scan, [2, 0, 3, 0, 5], [1, 8, 0, 0, 0]),
        (lambda x: x.prefix_scan("cumprod", 0), [1e-200, 1e-200], [1, 1e-200]),
        (lambda x: x.builder.where(x > 0, x.sqrt(), 0), [-1, 0, 4], [0, 0, 0.25]),
        (lambda x: (x * x.log()).masked_fill(x <= 0, 0), [-1, 0, 1], [0, 0, 1]),
        (lambda x: x.builder.where(x < 20, x.exp().log1p(), x), [0, 1000], [0.5, 1]),
        (lambda x: x.builder.where(x != 0, x / x.sqr().sum().sqrt(), 0), [0, 0], [0, 0]),
        (lambda x: x.builder.where(x > -INF, x.softmax(), 0), [-INF, -INF], [0, 0]),
        (lambda x: x.builder.where(x >= 0, x.sqrt(), 0), [0, NAN], [INF, 0]),
        (lambda x: x.prefix_scan("cummax", 0), [1, 1, 2, NAN, NAN], [2, 0, 1, 2, 0]),
        (lambda x: x.prefix_scan("cummin", 0, reverse=True), [1, 1], [0, 2]),
        (lambda x: x.prefix_scan("log_cumsum_exp", 0), [-INF, 0, -INF], [0, 2, 0]),
        (lambda x: x.sort(0) * x.builder.iota("n", "f64"), [1, 1, 0], [1, 2, 0]),
        (lambda x: (x.unsqueeze(0) * x.builder.const(1, "f64", [0, 1])).mean(), [1], [0]),
    ],
)
def test_kinks_and_ties(formula, at, expected):
    g = kiln.GraphBuilder()
    g.output("y", formula(g.input("x", "f64", ["n"])))
    inputs = {"x": np.array(at, float)}
    inputs["d_y"] = np.ones(evaluate(g.to_dict(), inputs)["y"].shape)
    gradient = evaluate(kiln.grad(g, "x"), inputs)["grad_x"].data
    np.testing.assert_allclose(gradient, expected, rtol=1e-14)


@pytest.mark.parametrize(
    ("at", "expected"),
    [
        ([1e-200, 1e-200], [1, 1e-200]),
        ([1e-200, -1e-200, 3e200], [-2, 3, 0]),
        ([1e-200, 1e-200, 0, 1e300], [1, 1e-200, 1e-100, 0]),
        ([1e200, -1e150], [-1e150, 1e200]),
    ],
)
def test_a_cumprod_in_a_scan_has_a_gradient_where_its_value_is_out_of_range(backend, at, expected):
    g = kiln.GraphBuilder()
    g.output("y", cumprod_in_a_scan(g.input("x", "f64", ["n"])))
    kernel = kiln.compile(kiln.grad(g, "x"), backend.target)
    (gradient,) = kernel(backend.put(np.array(at)), backend.put(np.ones((1, len(at)))))
    np.testing.assert_allclose(backend.get(gradient), expected, rtol=1e-11)


def test_an_integer_has_no_gradient():
    g = kiln.GraphBuilder()
    g.output("y", g.input("count", "i32", [2]).cast("f32"))
    with pytest.raises(kiln.InvalidError, match="'count': it is i32, an integer"):
        kiln.grad(g, "count")
