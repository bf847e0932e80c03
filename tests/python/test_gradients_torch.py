"""Each op's compiled gradient against PyTorch's autograd."""

import functools
import itertools

import pytest

import kiln

torch = pytest.importorskip("torch")
F = torch.nn.functional

X = (3, 4)
ROWS = torch.tensor([2, 0, 2, 1, 2])
CELLS = torch.tensor([[0, 3, 3], [1, 1, 2], [2, 0, 3]])
MASK = torch.tensor([1, 0, 0, 1], dtype=torch.uint8)


def case(op, reference, *operands, domain=(-2, 2), **attributes):
    """An operand is a shape, for a random float, or a tensor that is not differentiated."""
    formula = op if callable(op) else lambda x, *others: x.op(op, *others, **attributes)
    name = "-".join([getattr(op, "__name__", op), *map(str, attributes.values())])
    return pytest.param(formula, reference, operands or [X], domain, id=name)


def prefix_scan(kind, reverse, exclusive):
    inclusive = {
        "cumsum": lambda x: x.cumsum(1),
        "cumprod": lambda x: x.cumprod(1),
        "cummax": lambda x: x.cummax(1).values,
        "cummin": lambda x: x.cummin(1).values,
        "log_cumsum_exp": lambda x: x.logcumsumexp(1),
    }[kind]

    def reference(x):
        y = inclusive(x.flip(1) if reverse else x)
        y = F.pad(y, (1, -1)) if exclusive else y
        return y.flip(1) if reverse else y

    return case("prefix_scan", reference, kind=kind, axis=1, reverse=reverse, exclusive=exclusive)


def scatter(kind, reduce):
    def reference(base, index, src):
        return base.scatter_reduce(1, index, src, reduce)

    return case("scatter", reference, X, CELLS, (3, 3), axis=1, kind=kind)


def assign_in_order(base, index, src):
    for column in range(index.shape[1]):
        base = base.scatter(1, index[:, column, None], src[:, column, None])
    return base


def softmax_backward(y, g):
    return y * (g - (g * y).sum(-1, keepdim=True))


def scan(init, xs, w):
    def step(state, row):
        return (state * w + row).tanh(), state

    shapes = {"bound": 3, "carry_shape": [4], "row_shapes": [[4]]}
    ys, last = init.builder.scan(step, init, [xs], **shapes)
    return ys * last


def scan_by_loop(init, xs, w):
    states = list(itertools.accumulate(xs, lambda s, row: (s * w + row).tanh(), initial=init))
    return torch.stack(states[:-1]) * states[-1]


def through_complex(a, b):
    z = a.op("complex", b)
    return (z.sqrt() * z.exp() / z.log().flip(0) - z**z).abs() + z.real() * (-z).imag()


def through_complex_in_torch(a, b):
    z = torch.complex(a, b.expand_as(a))
    return (z.sqrt() * z.exp() / z.log().flip(0) - z**z).abs() + z.real * (-z).imag


def pad(mode):
    return case(
        "pad", lambda x: F.pad(x[None], (3, 1, 0, 2), mode)[0], pads=[[0, 2], [3, 1]], mode=mode
    )


UNARY = "neg abs exp expm1 sin cos tanh erf atan sigmoid relu sign floor ceil trunc round"
BINARY = "add sub mul div fmod maximum minimum fmax fmin atan2 hypot copysign"
KINDS = "cumsum cumprod cummax cummin log_cumsum_exp"
CASES = [
    *(case(op, getattr(torch, op)) for op in UNARY.split()),
    *(case(op, getattr(torch, op), domain=(0.1, 3)) for op in ("sqrt", "rsqrt", "log", "log1p")),
    case("lgamma", torch.lgamma, (200,), domain=(-6, 30)),
    case("sqr", torch.square),
    case("recip", torch.reciprocal),
    case("silu", F.silu),
    case("gelu", F.gelu),
    case("gelu_tanh", functools.partial(F.gelu, approximate="tanh")),
    case("step", lambda x: x.sign().relu()),
    case("add_scalar", lambda x: x + 3, value=3),
    case("mul_scalar", lambda x: x * 3, value=3),
    *(case("pow_i", lambda x, n=n: x**n, exponent=n) for n in (-2, 0, 1, 3)),
    case("clamp", lambda x: x.clamp(-1, 0.5), min=-1, max=0.5),
    case("cast", lambda x: x.double(), dtype="f64"),
    *(case(op, getattr(torch, op), (3, 1), (2, 1, 4)) for op in BINARY.split()),
    case("rem", torch.remainder, X, (4,)),
    case("pow", torch.pow, X, (4,), domain=(0.1, 3)),
    case("nextafter", lambda a, b: a + 0 * b, X, X),
    case("where", lambda m, a, b: torch.where(m.bool(), a, b), MASK, X, (3, 1)),
    case("masked_fill", lambda x, m: x.masked_fill(m.bool(), 2), X, MASK, value=2),
    case(through_complex, through_complex_in_torch, X, (4,)),
    case("sum_all", torch.sum),
    case("mean_all", torch.mean),
    case("max_all", torch.max),
    case("min_all", torch.min),
    case("sum_dim", lambda x: x.sum(0), axis=0),
    case("mean_dim", lambda x: x.mean(1), axis=1),
    case("max_dim", lambda x: x.amax(1, keepdim=True), axis=1, keepdim=True),
    case("reduce", lambda x: x.prod(2).prod(0), (2, 3, 4), kind="mul", axes=[0, 2]),
    case("reduce", lambda x: x.amin((0, 2)), (2, 3, 4), kind="min", axes=[0, 2]),
    case("reduce_sum_to", lambda x: x.sum_to_size(3, 1), (2, 3, 4), shape=[3, 1]),
    case("reduce_max_to", lambda x: x.amax((0, 2))[:, None], (2, 3, 4), shape=[3, 1]),
    case("cum_sum", lambda x: x.cumsum(0), axis=0),
    *itertools.starmap(prefix_scan, itertools.product(KINDS.split(), *[(False, True)] * 2)),
    case("sort", lambda x: x.sort(0, descending=True).values, axis=0, descending=True),
    case("mat_mul", torch.matmul, (2, 3, 4), (4, 5)),
    case("mat_mul", torch.matmul, (2, 1, 3, 4), (3, 4, 5)),
    case("log_softmax_last_dim", lambda x: x.log_softmax(-1)),
    case("fused", lambda x: x.softmax(-1), kind="softmax_last_dim"),
    case("fused", softmax_backward, X, X, kind="softmax_last_dim_backward"),
    case("transpose", lambda x: x.T),
    case("permute", lambda x: x.permute(1, 2, 0), (2, 3, 4), perm=[1, 2, 0]),
    case("reshape", lambda x: x.reshape(2, 6), shape=[2, -1]),
    case("broadcast_to", lambda x: x.expand(2, 3, 4), (3, 1), shape=[2, 3, 4]),
    case("unsqueeze", lambda x: x[:, None], axis=1),
    case("squeeze", lambda x: x[:, 0], (3, 1), axis=1),
    case("slice", lambda x: x[:, 1:3], axis=1, start=1, length=2),
    case("slice", lambda x: x[4:9:3], (14,), axis=0, start=-10, length=2, step=3),
    case("concat", lambda *xs: torch.cat(xs, 1), X, (3, 1), (3, 2), axis=1),
    case("flip", lambda x: x.flip(1), axis=1),
    case("roll", lambda x: x.roll(5, 1), axis=1, shift=5),
    *map(pad, ("constant", "reflect", "replicate")),
    case("triu", lambda x: x.triu(1), diagonal=1),
    case("tril", lambda x: x.tril(-1), diagonal=-1),
    case(
        "unfold",
        lambda x: x.unfold(0, 5, 2)[..., ::2],
        (10, 2),
        axis=0,
        length=3,
        step=2,
        dilation=2,
    ),
    case("index_select", lambda x, i: x[:, i], X, CELLS, axis=1),
    case("index_select", lambda x, i: x[i.clamp(0, 2)], X, ROWS * 3 - 2, axis=0, oob="clamp"),
    case("gather", lambda x, i: x.gather(1, i), X, CELLS, axis=1),
    case("gather", lambda x, i: F.pad(x, (0, 2)).gather(1, i), X, CELLS + 2, axis=1, oob="zero"),
    case("index_add", lambda x, i, s: x.index_add(0, i, s), X, ROWS, (5, 4), axis=0),
    case(
        "scatter_add", lambda x, i, s: x.scatter_add(1, i, s.expand(3, 3)), X, CELLS, (3,), axis=1
    ),
    case("scatter", assign_in_order, X, CELLS, (3, 3), axis=1, kind="assign"),
    *itertools.starmap(scatter, [("add", "sum"), ("min", "amin"), ("max", "amax")]),
    case(scan, scan_by_loop, (4,), X, (4,)),
]
DTYPES = {
    torch.float64: "f64",
    torch.float32: "f32",
    torch.bfloat16: "bf16",
    torch.int64: "i64",
    torch.uint8: "u8",
}


def check(formula, reference, tensors, tolerance):
    exact = [x.double().clone().requires_grad_() if x.is_floating_point() else x for x in tensors]
    g = kiln.GraphBuilder()
    result = formula(*(g.input(f"x{i}", DTYPES[x.dtype], x.shape) for i, x in enumerate(tensors)))
    g.output("y", result)
    y = reference(*exact)
    cotangent = torch.randn_like(y).to(
        {name: dtype for dtype, name in DTYPES.items()}[result.dtype]
    )
    wrt = {f"x{i}": x for i, x in enumerate(exact) if x.requires_grad}
    expected = torch.autograd.grad(y, list(wrt.values()), cotangent.double())
    gradients = kiln.compile(kiln.grad(g, list(wrt)))(*tensors, cotangent.contiguous())
    for gradient, want in zip(gradients, expected, strict=True):
        torch.testing.assert_close(gradient.double(), want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-4)])
@pytest.mark.parametrize(("formula", "reference", "operands", "domain"), CASES)
def test_op(formula, reference, operands, domain, dtype, tolerance):
    torch.manual_seed(0)
    tensors = [
        x if torch.is_tensor(x) else torch.empty(x, dtype=dtype).uniform_(*domain) for x in operands
    ]
    check(formula, reference, tensors, tolerance)


def test_a_narrow_layer_norm_is_differentiated_in_f32():
    def formula(x, w, b):
        centred = x.cast("f32") - x.cast("f32").mean(-1, keepdim=True)
        normal = centred * (centred.sqr().mean(-1, keepdim=True) + 1e-5).rsqrt()
        return normal.cast("bf16") * w + b

    torch.manual_seed(0)
    tensors = [torch.randn(shape).bfloat16() for shape in ((8, 300), (300,), (300,))]
    check(formula, lambda x, w, b: F.layer_norm(x, [300], w, b), tensors, 3e-2)
