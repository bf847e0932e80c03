"""The builder's operators against NumPy's, on every dtype and with numbers on either side."""

import operator
import random

import ml_dtypes
import numpy as np
import pytest

import kiln

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INTEGERS = {
    f"{kind[0]}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}
NARROW = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8e4m3fn": ml_dtypes.float8_e4m3fn,
    "f8e5m2": ml_dtypes.float8_e5m2,
}
WIDE = {"f32": np.float32, "f64": np.float64, "c64": np.complex64, "c128": np.complex128}
DTYPES = {name: np.dtype(x) for name, x in {"bool": bool, **INTEGERS, **NARROW, **WIDE}.items()}
NUMBERS = [True, 0, 1, 3, -2, 300, 100_000, 2**63, 0.5, -2.75, 1001.0, np.inf, np.nan, 2 - 1j]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
NOT_FOR_BOOLS = [operator.floordiv, operator.mod, operator.pow, operator.lshift, operator.rshift]
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.truediv, *NOT_FOR_BOOLS]
BITWISE = [operator.and_, operator.or_, operator.xor]
LENGTH = 300


def sample(rng, name):
    dtype = DTYPES[name]
    if name == "bool":
        return rng.random(LENGTH) < 0.9
    if name in INTEGERS:
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
        x = rng.integers(lowest, highest, LENGTH, dtype, endpoint=True)
        x[:100], x[100:102] = rng.integers(max(lowest, -9), 9, 100), (lowest, highest)
        return rng.permutation(x)
    x = rng.normal(size=LENGTH) * rng.choice([1, 10, 100], LENGTH)
    if dtype.kind == "c":
        return (x / 50 + 1j * rng.normal(size=LENGTH)).astype(dtype)
    x[:40] = [448, 0, 1, 3, -2, 0.5, -2.75, 320] * 5
    return rng.permutation(x.clip(-448, 448)).astype(dtype)


class Graph:
    """One graph that holds many formulas, so that they take one compile."""

    def __init__(self, **arrays):
        self.g, self.arrays, self.wanted = kiln.GraphBuilder(), arrays, {}
        names = {dtype: name for name, dtype in DTYPES.items()}
        self.values = {
            key: self.g.input(key, names[x.dtype], list(x.shape)) for key, x in arrays.items()
        }

    def expect(self, label, value, wanted):
        self.g.output(f"y{len(self.wanted)}", value)
        self.wanted[f"{label} #{len(self.wanted)}"] = value.dtype, np.asarray(wanted)

    def check(self, target):
        put = kiln.to_gpu if target == "cuda" else np.asarray
        results = kiln.compile(self.g, target)(*map(put, self.arrays.values()))
        for (label, (name, wanted)), result in zip(self.wanted.items(), results, strict=True):
            got = kiln.to_numpy(result) if target == "cuda" else result
            if name == "bool" or name in INTEGERS:
                assert wanted.dtype.kind in "biu", label
                assert (name == "bool") == (wanted.dtype == bool), label
                assert got.tolist() == wanted.tolist(), label
                continue
            assert wanted.dtype.kind not in "biu", label
            info, wide = ml_dtypes.finfo(DTYPES[name]), np.complex128
            if name.startswith("f8"):  # Finite values saturate.
                keeps = np.isinf(wanted) & (name == "f8e5m2")
                wanted = np.where(keeps, wanted, wanted.clip(-float(info.max), float(info.max)))
            np.testing.assert_allclose(
                got.astype(wide),
                wanted.astype(DTYPES[name]).astype(wide),
                rtol=float(info.eps) * (1 if name in NARROW else 200),
                atol=float(info.smallest_subnormal if name in NARROW else info.smallest_normal),
                err_msg=label,
            )


@pytest.fixture(params=["host", "cuda"])
def target(request, require_target):
    require_target(request.param)
    return request.param


def as_computed(x, result):
    """An operand in the precision that kiln computes a result of this dtype in."""
    if not isinstance(x, np.ndarray):
        return x
    if result in NARROW or result in WIDE:
        return x.astype(WIDE.get(result, np.float32))
    return x.astype(np.float32) if x.dtype in NARROW.values() else x


def may_be_refused(op, left, right):
    """Where NumPy has an answer that PyTorch lacks, or that kiln has no op for."""
    sides = [x if isinstance(x, np.ndarray) else np.array(x) for x in (left, right)]
    kinds = {x.dtype.kind for x in sides}
    if op in NOT_FOR_BOOLS and kinds == {"b"}:
        return True
    if op is operator.pow and kinds <= set("biu"):
        return sides[1].ndim > 0 or right >= 2**31
    if "c" in kinds:
        return op in COMPARISONS[2:]
    return kinds == {"i", "u"} and any(x.ndim and x.dtype == np.uint64 for x in sides)


def is_refused(formula, arrays):
    graph = Graph(**arrays)
    try:
        graph.g.output("y", formula(graph.values))
        kiln.canonical_hash(graph.g)
    except kiln.InvalidError:
        return True
    return False


def exactly(x, beside):
    """An operand of a comparison as Python's numbers. A number first takes a float's precision."""
    if isinstance(x, int | float) and beside.dtype in NARROW.values():
        x = (
            x
            if abs(x) > float(ml_dtypes.finfo(beside.dtype).max)
            else float(beside.dtype.type(float(x)))
        )
    return np.asarray(as_computed(x, None), object)


def has_answer(op, operands):
    try:
        op(*(as_computed(x, None) for x in operands))
    except (TypeError, OverflowError, ValueError):
        return False
    return True


def add_case(graph, op, sides):
    """Each side is an input's name or a number."""

    def operands(inputs):
        return [inputs[x] if isinstance(x, str) else x for x in sides]

    arrays, label = operands(graph.arrays), f"{op.__name__} of {sides}"
    used = {x: graph.arrays[x] for x in sides if isinstance(x, str)}
    if is_refused(lambda values: op(*operands(values)), used):
        assert not has_answer(op, arrays) or may_be_refused(op, *arrays), label
        return
    value = op(*operands(graph.values))
    if op in COMPARISONS:
        graph.expect(label, value, op(exactly(*arrays), exactly(*arrays[::-1])).astype(bool))
    elif not has_answer(op, arrays):
        assert op is operator.pow, label  # NumPy wants the exponent to fit the base's dtype.
    elif not (value.dtype.startswith("c") and is_special(op, arrays)):
        graph.expect(label, value, op(*(as_computed(x, value.dtype) for x in arrays)))


def is_special(op, operands):
    """NumPy does not follow Annex G at infinities, and a complex power magnifies errors."""
    divides_by_zero = op is operator.truediv and not np.all(operands[1])
    has_infinity = not all(np.isfinite(np.asarray(x).astype(complex)).all() for x in operands)
    return op is operator.pow or divides_by_zero or has_infinity


@pytest.mark.parametrize("name", DTYPES)
def test_binary_operators(target, name):
    rng, picker = np.random.default_rng(list(DTYPES).index(name)), random.Random(name)
    graph = Graph(x=sample(rng, name), **{other: sample(rng, other) for other in DTYPES})
    for op in [*ARITHMETIC, *BITWISE, *COMPARISONS]:
        for other in [name, *picker.sample(list(DTYPES), 5), *picker.sample(NUMBERS, 7)]:
            add_case(graph, op, picker.sample(["x", other], 2))
    graph.check(target)


METHODS = {
    "neg": (operator.neg, operator.neg),
    "invert": (operator.invert, operator.invert),
    "abs": (abs, abs),
    "floor": (lambda x: x.floor(), np.floor),
    "atan": (lambda x: x.atan(), lambda x: np.arctan(x.astype(np.float64))),
    "sum": (lambda x: abs(x).sum(), lambda x: abs(x).sum()),
    "cumsum": (lambda x: abs(x).cumsum(0), lambda x: abs(x).cumsum()),
    "product": (lambda x: x.slice(0, 0, 3).reduce("mul"), lambda x: x[:3].prod()),
    "mean": (lambda x: abs(x).mean(), lambda x: abs(x).mean()),
    "kept mean": (lambda x: abs(x).mean(keepdim=True), lambda x: abs(x).mean(keepdims=True)),
    "min": (lambda x: x.min(), np.min),
    "clamp": (lambda x: x.clamp(0.5, 6), lambda x: x.clip(0.5, 6)),
    "truth": (lambda x: ~x.cast("bool"), lambda x: ~x.astype(bool)),
    "where": (lambda x: x.builder.where(x, x, 0.5), lambda x: np.where(x, x, 0.5)),
    "concat": (lambda x: x.builder.concat([x, x > 0], 0), lambda x: np.concatenate([x, x > 0])),
    "matmul": (
        lambda x: abs(x).reshape([2, -1]) @ abs(x).reshape([-1, 2]),
        lambda x: abs(x).reshape(2, -1) @ abs(x).reshape(-1, 2),
    ),
}
REFUSED = {("neg", "bool"), ("invert", "u8"), *(("invert", name) for name in [*NARROW, *WIDE])}


@pytest.mark.parametrize("name", [name for name in DTYPES if not name.startswith("c")])
def test_methods(target, name):
    graph = Graph(x=sample(np.random.default_rng(1), name))
    for label, (ours, numpys) in METHODS.items():
        if (label, name) in REFUSED:
            assert is_refused(lambda values, ours=ours: ours(values["x"]), graph.arrays)
        else:
            value, wanted = ours(graph.values["x"]), numpys(as_computed(graph.arrays["x"], None))
            graph.expect(label, value, wanted)
    graph.check(target)


def test_masks_and_positions(target):
    x, flags = np.float32([-2, -1, 1, 2]), np.uint8([0, 1, 2, 255])
    graph = Graph(x=x, mask=flags.view(bool), half=np.float16([1000]), count=np.int32([100_000]))
    g, (value, mask, half, count) = graph.g, graph.values.values()
    graph.expect("not", value.masked_fill(~(value > 0), 0), np.maximum(x, 0))
    graph.expect("any byte but 0 is true", (~mask).sum() + 10 * mask.sum(), 31)
    graph.expect(
        "moved", ~g.concat([mask.flip(0), value > 0], 0), np.bool_([0, 0, 0, 1, 1, 1, 0, 0])
    )
    graph.expect("1 - mask", value.masked_fill(1 - mask, 7), np.float32([7, -1, 1, 2]))
    graph.expect("==", value * (value == 2), np.float32([0, 0, 0, 2]))
    graph.expect("all of nothing", mask.slice(0, 0, 0).min(), True)
    graph.expect("two numbers", g.where(mask, 2**24 + 1, 0), (flags != 0) * (2**24 + 1))
    graph.expect("iota", g.iota(2**24 + 2).slice(0, -2, 2), [2**24, 2**24 + 1])
    graph.expect("iota beside floats", value * g.iota(4), x * np.arange(4))
    graph.expect("a count beyond f16", half / count, [0.01])
    graph.expect("a number beyond f16", half / 100_000, [0.01])
    graph.expect("a number between two of bf16", half.cast("bf16") - 1001.0, [-1.0])
    graph.expect("1 // 0.1", value // 0.1, x // np.float32(0.1))
    graph.expect("NumPy's numbers", np.float32(2) ** value * np.int8(3), 2**x * 3)
    states, last = g.scan(
        lambda seen, row: (seen | row, ~seen),
        g.const(False, "bool"),
        [value > 0],
        bound=4,
        carry_shape=[],
        row_shapes=[[]],
    )
    graph.expect("scan", ~states & last, np.bool_([0, 0, 0, 1]))
    graph.check(target)
