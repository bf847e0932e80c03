"""The steps by which a random graph grows. Each takes a value and gives a new one."""

import math

import numpy as np

from .draft import Draft, Value, need
from .elementwise import COMPARISONS
from .tensors import COMPLEXES, FLOATS, INTEGERS, PART, STORAGE

SMALL = [1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9]
MEDIUM = [15, 16, 17, 24, 31, 32, 33, 63, 64, 65, 96, 127, 128, 129, 255, 256, 257]

STEPS = {}  # Their weights.
# The steps that the seeds of past failures were drawn from. Those need them to stay as they are.
FIRST_STEPS = {}


def step(weight: float, first: bool = True):
    def register(function):
        STEPS[function] = weight
        if first:
            FIRST_STEPS[function] = weight
        return function

    return register


def some_dtype(d: Draft) -> str:
    return d.pick(["f32"] * 16 + ["bf16", "f16", "f64", "i32", "i64"] * 2 + list(STORAGE))


def _axis(d: Draft, x: Value) -> int:
    return d.pick(range(x.rank))


def _with(shape, axis: int, *extents) -> tuple:
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def _broadcast(a, b) -> tuple | None:
    rank = max(len(a), len(b))
    pairs = list(zip(*((1,) * (rank - len(s)) + tuple(s) for s in (a, b)), strict=True))
    if any(m != n and 1 not in (m, n) for m, n in pairs):
        return None
    return tuple(n if m == 1 else m for m, n in pairs)


def _real(d: Draft, x: Value) -> Value:
    return d.add("real", x, gives=PART[x.dtype]) if x.dtype in COMPLEXES else x


def _as(d: Draft, x: Value, dtype: str) -> Value:
    if x.dtype == dtype:
        return x
    return d.add("cast", x if dtype in COMPLEXES else _real(d, x), dtype=dtype)


def _float(d: Draft, x: Value) -> Value:
    return x if x.dtype in FLOATS else _as(d, x, "f32")


def _partner(d: Draft, dtype: str, shape) -> Value:
    """A value that broadcasts to `shape`."""
    known = [v for v in d.values if _broadcast(v.shape, shape) == tuple(shape)]
    if known and d.chance(0.5):
        return _as(d, d.pick(known), dtype)
    if d.chance(0.1):
        return d.add("const", to=(), value=d.number(dtype), dtype=dtype)
    if d.chance(0.1):
        d.launch.scalars.append(d.number(dtype))
        return d.add("runtime_scalar", to=(), slot=len(d.launch.scalars) - 1, dtype=dtype)
    if d.chance(0.5):
        shape = [1 if d.chance(0.4) else n for n in shape][d.random.randint(0, 1) :]
    return d.input(dtype, shape)


def _twin(d: Draft, dtype: str, shape) -> Value:
    x = _partner(d, dtype, shape)
    return x if x.shape == tuple(shape) else d.add("broadcast_to", x, to=shape, shape=shape)


def _combine(d: Draft, op: str, a: Value, b: Value, **options) -> Value:
    return d.add(op, a, b, to=_broadcast(a.shape, b.shape), **options)


def _iota(d: Draft, x: Value, axis: int, dtype: str) -> Value:
    shape = (x.shape[axis],) + (1,) * (x.rank - 1 - axis)
    positions = d.add("iota", to=shape[:1], length=shape[0], dtype=dtype)
    return d.add("reshape", positions, to=shape, shape=shape)


# Elementwise


@step(7)
def unary(d: Draft, x: Value) -> Value:
    if x.dtype in COMPLEXES:
        op = d.pick(["neg", "sqrt", "exp", "log", "abs", "real", "imag"])
        return d.add(op, x, gives=PART[x.dtype] if op in ("abs", "real", "imag") else None)
    ops = "neg abs sqr relu step sign add_scalar mul_scalar mul_scalar clamp pow_i "
    if x.dtype in INTEGERS:
        ops += "bit_not popcount clz ctz"
    else:
        ops += "sqrt rsqrt recip exp log expm1 log1p sin cos tanh erf atan lgamma sigmoid silu "
        ops += "gelu gelu_tanh floor ceil trunc round"
    op = d.pick(ops.split())
    if op in ("sqrt", "rsqrt", "log", "log1p", "recip") and d.chance(0.9):
        x = d.add("add_scalar", d.add("abs", x), value=0.5)
    attributes = {
        "add_scalar": {"value": d.number(x.dtype)},
        "mul_scalar": {"value": d.number(x.dtype)},
        "clamp": {"min": 0 if x.dtype[0] == "u" else -1, "max": d.random.randint(1, 3)},
        "pow_i": {"exponent": d.random.randint(0 if x.dtype in INTEGERS else -2, 4)},
    }
    return d.add(op, x, **attributes.get(op, {}))


@step(10)
def binary(d: Draft, x: Value) -> Value:
    ops = ["add", "sub", "mul"]
    if d.chance(0.35):
        ops = ["div"] + ["pow"] * (x.dtype not in INTEGERS)
        ops += ["maximum", "minimum", "fmod", "rem"] * (x.dtype not in COMPLEXES)
        ops += ["bit_and", "bit_or", "bit_xor", "shl", "shr"] * (x.dtype in INTEGERS)
        ops += ["fmax", "fmin", "atan2", "hypot", "copysign"] * (x.dtype in FLOATS)
        ops += ["nextafter", "complex"] * (x.dtype in PART.values())
    op, operands = d.pick(ops), [x, _partner(d, x.dtype, x.shape)]
    d.random.shuffle(operands)
    gives = {"f32": "c64", "f64": "c128"}[x.dtype] if op == "complex" else None
    return _combine(d, op, *operands, gives=gives)


@step(1)
def outer(d: Draft, x: Value) -> Value:
    others = [v for v in d.values if _broadcast(v.shape, x.shape) not in (None, x.shape)]
    return _combine(d, d.pick(["add", "mul"]), x, _as(d, d.pick(others), x.dtype))


@step(3)
def convert(d: Draft, x: Value) -> Value:
    dtype = some_dtype(d)
    return d.add("cast", x if dtype in COMPLEXES else _real(d, x), dtype=dtype)


@step(3)
def select(d: Draft, x: Value) -> Value:
    if x.rank and d.chance(0.4):
        sides = [_iota(d, x, _axis(d, x), "i32") for _ in range(2)]
    else:
        key = _real(d, _partner(d, x.dtype, x.shape))
        sides = [key, _partner(d, key.dtype, x.shape)]
    mask = _combine(d, d.pick(COMPARISONS), *sides, gives="u8")
    if d.chance(0.4):
        value = "-inf" if x.dtype in FLOATS and d.chance(0.3) else d.number(x.dtype)
        return d.add("masked_fill", x, mask, value=value)
    return d.add("where", mask, x, _partner(d, x.dtype, x.shape), to=x.shape, gives=x.dtype)


@step(1)
def add_position(d: Draft, x: Value) -> Value:
    x = _real(d, x)
    if d.chance(0.2):
        count = d.add("reduced_count", x, to=(), axes=[_axis(d, x)])
        return d.add("add", x, count)
    return _combine(d, "add", x, _iota(d, x, _axis(d, x), x.dtype))


# Layout


@step(4)
def permute(d: Draft, x: Value) -> Value:
    need(x.rank >= 2)
    if d.chance(0.3):
        return d.add("transpose", x, to=(*x.shape[:-2], x.shape[-1], x.shape[-2]))
    perm = d.random.sample(range(x.rank), x.rank)
    return d.add("permute", x, to=[x.shape[axis] for axis in perm], perm=perm)


@step(4)
def reshape(d: Draft, x: Value) -> Value:
    axis = _axis(d, x)
    extent, rest = x.shape[axis], x.shape[axis + 2 :]
    if axis + 1 < x.rank and d.chance(0.6):
        pair = x.shape[axis : axis + 2]
        shape = (*x.shape[:axis], *(pair[::-1] if d.chance(0.3) else [math.prod(pair)]), *rest)
    else:
        need(isinstance(extent, int))
        factor = d.pick(f for f in range(2, 130) if extent % f == 0)
        shape = _with(x.shape, axis, *d.random.sample([factor, extent // factor], 2))
    return d.add("reshape", x, to=shape, shape=shape)


@step(1, first=False)
def stop_gradient(d: Draft, x: Value) -> Value:
    return d.add("stop_gradient", x, to=x.shape)


@step(2)
def stretch(d: Draft, x: Value) -> Value:
    if 1 in x.shape and d.chance(0.5):
        axis = x.shape.index(1)
        return d.add("squeeze", x, to=_with(x.shape, axis), axis=axis)
    axis = d.random.randint(0, x.rank)
    x = d.add("unsqueeze", x, to=(*x.shape[:axis], 1, *x.shape[axis:]), axis=axis)
    shape = _with(x.shape, axis, d.pick(SMALL + MEDIUM[:6]))
    return d.add("broadcast_to", x, to=shape, shape=shape)


@step(3)
def take_slice(d: Draft, x: Value) -> Value:
    axis = _axis(d, x)
    size = d.size(x.shape[axis])
    start = min(size, d.pick([0, 0, 1, 2, 4, 8, size // 2]))
    stride = d.pick([1, 1, 1, 2, 3])
    most = -((start - size) // stride)
    length = d.pick([most, most, min(most, 1), most // 2 + most % 2, d.random.randint(0, most)])
    if stride == 1 and d.chance(0.7):
        length = x.shape[axis] - (size - length)
    if start < size and d.chance(0.2):
        start -= size
    shape = _with(x.shape, axis, length)
    return d.add("slice", x, to=shape, axis=axis, start=start, length=length, step=stride)


@step(3)
def shift(d: Draft, x: Value) -> Value:
    axis = _axis(d, x) - d.pick([0, x.rank])
    if d.chance(0.4):
        moved = d.add("flip", x, axis=axis)
    else:
        moved = d.add("roll", x, axis=axis, shift=d.pick([1, -1, 2, 3, -8, 16, 100, -(2**40) - 1]))
    return d.add("add", x, moved) if d.chance(0.4) else moved


@step(2)
def pad(d: Draft, x: Value) -> Value:
    need(x.rank)
    mode = d.pick(["constant", "constant", "reflect", "replicate"])
    pads = []
    for size in map(d.size, x.shape):
        most = {"constant": 16, "reflect": max(size - 1, 0), "replicate": 16 * (size > 0)}[mode]
        widths = [0, 1, 2, 3, 8, 16] if d.chance(0.6) else [0]
        pads.append([min(most, d.pick(widths)) for _ in range(2)])
    shape = [extent + sum(pair) for extent, pair in zip(x.shape, pads, strict=True)]
    value = {"value": d.number(x.dtype)} if mode == "constant" else {}
    return d.add("pad", x, to=shape, pads=pads, mode=mode, **value)


@step(3)
def concat(d: Draft, x: Value) -> Value:
    axis = _axis(d, x)
    extents = [x.shape[axis], x.shape[axis], 0, 1, 3, 16]
    parts = [x] + [
        _twin(d, x.dtype, _with(x.shape, axis, d.pick(extents)))
        for _ in range(d.pick([1, 1, 2, 4]))
    ]
    d.random.shuffle(parts)
    shape = _with(x.shape, axis, sum(part.shape[axis] for part in parts))
    return d.add("concat", *parts, to=shape, axis=axis)


@step(1)
def triangle(d: Draft, x: Value) -> Value:
    need(x.rank >= 2)
    return d.add(d.pick(["triu", "tril"]), x, diagonal=d.pick([0, 0, 1, -1, 5, -17]))


@step(1.5)
def unfold(d: Draft, x: Value) -> Value:
    axis = _axis(d, x)
    length, stride, dilation = d.pick([1, 2, 3, 4, 8]), d.pick([1, 1, 2, 3]), d.pick([1, 1, 2])
    span = (length - 1) * dilation + 1
    need(isinstance(x.shape[axis], int) and span <= x.shape[axis])
    shape = (*_with(x.shape, axis, (x.shape[axis] - span) // stride + 1), length)
    return d.add("unfold", x, to=shape, axis=axis, length=length, step=stride, dilation=dilation)


# Folds and scans


def _some_axes(d: Draft, x: Value) -> list[int]:
    need(x.rank)
    return d.pick([[x.rank - 1], [0], d.random.sample(range(x.rank), d.random.randint(1, x.rank))])


def _fold(d: Draft, x: Value, axes: list[int], keepdim: bool) -> Value:
    kept = [
        1 if axis in axes else n for axis, n in enumerate(x.shape) if keepdim or axis not in axes
    ]
    is_float = x.dtype in FLOATS
    if len(axes) == 1 and d.chance(0.5):
        op = d.pick(["sum_dim", "max_dim"] + ["mean_dim"] * is_float)
        return d.add(op, x, to=kept, axis=axes[0], keepdim=keepdim)
    if not kept and d.chance(0.7):
        return d.add(d.pick(["sum_all", "max_all", "min_all"] + ["mean_all"] * is_float), x, to=())
    if keepdim and d.chance(0.2):
        return d.add(d.pick(["reduce_sum_to", "reduce_max_to"]), x, to=kept, shape=kept)
    kind = d.pick(["add"] * 4 + ["max", "min", "mul"] + ["and", "or", "xor"] * (not is_float))
    return d.add("reduce", x, to=kept, kind=kind, axes=axes, keepdim=keepdim)


@step(4)
def fold(d: Draft, x: Value) -> Value:
    return _fold(d, _real(d, x), _some_axes(d, x), d.chance(0.4))


@step(5)
def fold_and_broadcast(d: Draft, x: Value) -> Value:
    x, axes = _real(d, x), _some_axes(d, x)
    for _ in range(d.pick([1, 1, 2, 3])):
        terms = d.attempt(binary, x) if d.chance(0.4) else None
        folded = _fold(d, _as(d, terms or x, x.dtype), axes, True)
        x = _combine(d, d.pick(["add", "sub", "mul"]), x, folded)
    return x


@step(2)
def fold_rows_and_columns(d: Draft, x: Value) -> Value:
    need(x.rank >= 2)
    x = _real(d, x)
    split = d.random.randint(1, x.rank - 1)
    rows = _fold(d, x, list(range(split, x.rank)), True)
    centred = _combine(d, "sub", x, rows)
    _fold(d, d.pick([x, centred]), list(range(split)), d.chance(0.5))
    return d.add("neg", centred)


@step(2)
def normalize(d: Draft, x: Value) -> Value:
    x, axis = _float(d, x), _axis(d, x)

    def folded(op, terms):
        return d.add(op, terms, to=_with(x.shape, axis, 1), axis=axis, keepdim=True)

    if d.chance(0.5):
        weights = d.add("exp", d.add("sub", x, folded("max_dim", x)))
        return d.add("div", weights, folded("sum_dim", weights))
    centred = d.add("sub", x, folded("mean_dim", x)) if d.chance(0.5) else x
    variance = folded("mean_dim", d.add("sqr", centred))
    return d.add("mul", centred, d.add("rsqrt", d.add("add_scalar", variance, value=0.01)))


@step(1.5)
def softmax(d: Draft, x: Value) -> Value:
    need(x.rank)
    x = _float(d, x)
    if d.chance(0.3):
        return d.add("fused", x, _twin(d, x.dtype, x.shape), kind="softmax_last_dim_backward")
    if d.chance(0.4):
        return d.add("log_softmax_last_dim", x)
    return d.add("fused", x, kind="softmax_last_dim")


@step(1.5)
def order(d: Draft, x: Value) -> Value:
    x, axis = _real(d, x), _axis(d, x)
    if d.chance(0.5):
        op = d.pick(["sort", "argsort"])
        gives = "i64" if op == "argsort" else None
        return d.add(op, x, gives=gives, axis=axis, descending=d.chance(0.5))
    need(d.size(x.shape[axis]))
    keepdim = d.chance(0.5)
    shape = _with(x.shape, axis, *[1] * keepdim)
    return d.add(d.pick(["argmax", "argmin"]), x, to=shape, gives="i64", axis=axis, keepdim=keepdim)


@step(2, first=False)
def top_k(d: Draft, x: Value) -> Value:
    x, axis = _real(d, x), _axis(d, x)
    size = d.size(x.shape[axis])
    k = min(size, d.pick([1, 2, 3, 8, 9, 20, 70, size // 2]))
    if size < 300 and d.chance(0.2):
        k = x.shape[axis] - (size - k)
    options = {"to": _with(x.shape, axis, k), "axis": axis, "k": k, "largest": d.chance(0.6)}
    ops = d.random.sample(["top_k", "arg_top_k"], d.pick([1, 2]))
    return [d.add(op, x, gives="i64" if "arg" in op else None, **options) for op in ops][-1]


@step(4)
def prefix_scan(d: Draft, x: Value) -> Value:
    x, axis = _real(d, x), _axis(d, x)
    if d.chance(0.2):
        return d.add("cum_sum", x, axis=axis)
    kinds = ["cumsum", "cumsum", "cumprod", "cummax", "cummin"]
    kind = d.pick(kinds + ["log_cumsum_exp"] * (x.dtype in FLOATS))
    if kind == "cumprod" and d.size(x.shape[axis]) > 16:
        # Odd integers never wrap to 0, and factors of 1 and -1 never underflow.
        one = d.add("const", to=(), value=1, dtype=x.dtype)
        x = _combine(d, "copysign", one, x) if x.dtype in FLOATS else d.add("bit_or", x, one)
    options = {"reverse": d.chance(0.3), "exclusive": d.chance(0.3)}
    return d.add("prefix_scan", x, kind=kind, axis=axis, **options)


@step(1.5)
def recurrence(d: Draft, x: Value) -> Value:
    need(x.rank and d.size(x.shape[0]) <= 260)
    x = _real(d, x)
    dtype, row = x.dtype, x.shape[1:]
    bound = x.shape[0] - min(d.size(x.shape[0]), d.pick([0, 0, 0, 1]))
    gates = d.input(dtype, x.shape, lambda sizes: d.numbers.integers(-2, 5, sizes) / 4)
    init, outside = _twin(d, dtype, row), _partner(d, dtype, row)
    carry, term, gate = (
        d.add("scan_placeholder", to=row, role=role, index=index, dtype=dtype, shape=row)
        for role, index in (("carry", 0), ("elem", 0), ("elem", 1))
    )
    state = d.add("mul", carry, gate)
    if row and d.chance(0.25):
        state = d.add("roll", state, axis=_axis(d, state), shift=1)
    elif row and d.chance(0.25):
        state = _combine(d, "minimum", state, _fold(d, carry, _some_axes(d, carry), True))
    following = d.add(d.pick(["add", "add", "sub", "maximum"]), state, term)
    y = d.add("mul", d.pick([following, carry]), outside) if d.chance(0.4) else following
    if row and d.chance(0.2):
        y = _fold(d, y, _some_axes(d, y), False)
    stop = []
    if d.chance(0.2):
        limit = d.add("const", to=(), value=d.pick([2, 3]), dtype=dtype)
        stop = [d.add("ge", d.add("max_all", term, to=()), limit, gives="u8")]
    operands = (init, x, gates, following, y, *stop)
    options = {"n_xs": 2, "bound": bound, "early_exit": bool(stop)}
    if d.chance(0.25):
        return d.add("scan", *operands, emit="final", **options)
    stacked = d.add("scan", *operands, to=(bound, *y.shape), **options)
    if d.chance(0.4):
        d.add("view", stacked, to=row, slot=1)
    return stacked


@step(2.5, first=False)
def recurrence_of_many(d: Draft, x: Value) -> Value:
    x, axis = _real(d, x), _axis(d, x)
    size = d.size(x.shape[axis])
    need(size <= 130)
    dtype, row = x.dtype, _with(x.shape, axis)
    bound = x.shape[axis] - min(size, d.pick([0, 0, 0, 1]))
    gates = d.input(dtype, x.shape, lambda sizes: d.numbers.integers(-2, 3, sizes) / 2)
    shapes = [row] + [d.pick([row, row, row, row[1:], ()]) for _ in range(d.pick([0, 1, 1, 2]))]
    inits = [
        _twin(d, d.pick([dtype, dtype, "i32"]) if i else dtype, s) for i, s in enumerate(shapes)
    ]

    def placeholder(role, index, dtype, shape):
        return d.add("scan_placeholder", to=shape, role=role, index=index, dtype=dtype, shape=shape)

    def like(carry, value):
        if value.rank > carry.rank:
            axes = list(range(value.rank - carry.rank))
            value = d.add("reduce", value, to=carry.shape, kind="max", axes=axes)
        return d.add("broadcast_to", _as(d, value, carry.dtype), to=carry.shape, shape=carry.shape)

    carries = [placeholder("carry", i, init.dtype, init.shape) for i, init in enumerate(inits)]
    term, gate = (placeholder("elem", i, dtype, row) for i in (0, 1))
    nexts = []
    for carry in carries:
        state = like(carry, d.pick([carry, *carries, *nexts]))
        if carry.rank and d.chance(0.15):
            state = d.add("roll", state, axis=_axis(d, state), shift=1)
        if d.chance(0.85):
            state = d.add("mul", state, like(carry, gate))
            state = d.add(d.pick(["add", "sub", "maximum"]), state, like(carry, term))
        nexts.append(state)
    from_end = d.chance(0.3)
    room = x.rank - 1 - axis if from_end else axis
    ys = [y for y in d.random.choices([*carries, *nexts], k=d.pick([0, 1, 2])) if y.rank >= room]
    stop = []
    if d.chance(0.2):
        limit = d.add("const", to=(), value=d.pick([2, 3]), dtype=dtype)
        stop = [d.add("ge", d.add("max_all", term, to=()), limit, gives="u8")]

    def stacked(y):
        place = y.rank - room if from_end else room
        return (*y.shape[:place], bound, *y.shape[place:])

    slots = [{"to": stacked(y), "gives": y.dtype} for y in ys]
    slots += [{"to": init.shape, "gives": init.dtype} for init in inits]
    options = {"n_carries": len(inits), "n_xs": 2, "n_ys": len(ys), "early_exit": bool(stop)}
    options |= {"bound": bound, "axis": axis - from_end * x.rank, "reverse": d.chance(0.4)}
    scan = d.add("scan", *inits, x, gates, *nexts, *ys, *stop, **options, **slots[0])
    views = [d.add("view", scan, slot=i, **slot) for i, slot in enumerate(slots) if d.chance(0.7)]
    return d.pick([scan, *views])


@step(2.5, first=False)
def selective_scan(d: Draft, x: Value) -> Value:
    """Its states have an axis more than x's rows, and only their folds are used."""
    need(x.rank and d.size(x.shape[0]) <= 130)
    x, size = _real(d, x), d.extent(d.pick([2, 4, 16, 16, *SMALL, *MEDIUM]))
    dtype, steps, wide = x.dtype, x.shape[0], (*x.shape, size)
    need(d.size(*wide) <= 200_000)

    def some(sample=None, shape=None):
        shape = shape or (steps, *(n if d.chance(0.6) else 1 for n in wide[1:]))
        return d.input(dtype, shape, sample)

    def halves(sizes):
        return d.numbers.integers(-2, 3, sizes) / 2

    def placeholder(role, index, shape):
        return d.add("scan_placeholder", to=shape, role=role, index=index, dtype=dtype, shape=shape)

    def scan(xs, reverse, results):
        """`results` gives the ys, from the two states and the rows."""
        carry = placeholder("carry", 0, wide[1:])
        gate, term, key, *rest = (placeholder("elem", i, v.shape[1:]) for i, v in enumerate(xs))
        if d.chance(0.25):
            axes = d.pick([[carry.rank - 1], _some_axes(d, carry)])
            term = _combine(d, "minimum", term, _fold(d, carry, axes, True))
        kept, gained = _combine(d, "mul", carry, gate), _combine(d, "mul", term, key)
        following = _combine(d, d.pick(["add", "add", "sub", "maximum"]), kept, gained)
        ys = results([carry, following], rest)
        slots = [(steps, *y.shape) for y in ys] + [wide[1:]]
        options = {"n_xs": len(xs), "n_ys": len(ys), "bound": steps, "reverse": reverse}
        init = _twin(d, dtype, wide[1:])
        node = d.add("scan", init, *xs, following, *ys, to=slots[0], **options)
        for slot in range(1, len(slots) - d.chance(0.6)):
            d.add("view", node, to=slots[slot], slot=slot)
        return node

    def folds(states, rows):
        values = [_combine(d, "mul", d.pick(states), d.pick(rows)) for _ in range(d.pick([1, 2]))]
        axes = [d.pick([[y.rank - 1], _some_axes(d, y)]) for y in values]
        return [_fold(d, y, each, False) for y, each in zip(values, axes, strict=True)]

    keys = some(halves, (steps, *(1 for _ in x.shape[1:]), size))
    xs = [some(halves), d.add("unsqueeze", x, to=(*x.shape, 1), axis=-1), keys]
    if d.chance(0.5):
        return scan([*xs, some()], d.chance(0.3), folds)
    # As in a gradient, another scan reads the states, most often from their far end.
    stack = scan(xs, False, lambda states, _: [d.pick(states)])
    d.values.remove(stack)
    return scan([some(halves), some(), keys, stack], d.chance(0.8), folds)


@step(2.5)
def mat_mul(d: Draft, x: Value) -> Value:
    need(x.rank >= 2)
    return _multiply(d, _real(d, x))


def _multiply(d: Draft, x: Value) -> Value:
    *batch, rows, cols = x.shape
    if d.chance(0.2):
        other = d.add("transpose", x, to=(*batch, cols, rows))
        a, b = d.random.sample([x, other], 2)
    else:
        free = d.extent(d.pick(SMALL + MEDIUM))
        own_batch = d.pick([[], batch, [1 if d.chance(0.5) else n for n in batch]])
        if d.chance(0.7):
            a, b = x, d.input(x.dtype, (*own_batch, cols, free))
        else:
            a, b = d.input(x.dtype, (*own_batch, free, rows)), x
    need(d.size(*batch, *a.shape[-2:], b.shape[-1]) <= 20_000_000)
    return d.add("mat_mul", a, b, to=(*batch, a.shape[-2], b.shape[-1]))


@step(0.7, first=False)
def gate(d: Draft, x: Value) -> Value:
    """Two products of one left operand, or the halves of one, that meet."""
    need(x.rank >= 2)
    x = _as(d, _real(d, x), d.pick(["bf16", "f16"]))
    *rows, cols = x.shape
    width, flips = d.pick([3, 8, 24, 64, 136]), d.chance(0.5)
    need(d.size(*x.shape) * width <= 5_000_000)

    def product(n: int) -> Value:
        w = d.input(x.dtype, (n, cols) if flips else (cols, n))
        return d.add(
            "mat_mul", x, d.add("transpose", w, to=(cols, n)) if flips else w, to=(*rows, n)
        )

    if d.chance(0.5):
        sides = product(width), product(width)
    else:
        both, half = product(2 * width), {"to": (*rows, width), "axis": -1, "length": width}
        sides = (d.add("slice", both, start=start, **half) for start in (0, width))
    return d.add(d.pick(["mul", "sub"]), *sides)


@step(1, first=False)
def grouped_mat_mul(d: Draft, x: Value) -> Value:
    need(x.rank == 2)
    x = _float(d, x)
    (rows, cols), free, groups = x.shape, d.extent(d.pick(SMALL + MEDIUM)), d.extent(d.pick(SMALL))
    need(d.size(groups) > 0 and d.size(groups, rows, cols, free) <= 20_000_000)
    if d.chance(0.5):
        a, b, cut, to = x, d.input(x.dtype, (groups, cols, free)), rows, (rows, free)
    elif d.chance(0.5):
        a, b, cut, to = x, d.input(x.dtype, (cols, free)), cols, (groups, rows, free)
    else:
        a, b, cut, to = d.input(x.dtype, (free, rows)), x, rows, (groups, free, cols)
    ends = d.size(cut) + 1
    offsets = d.input(
        d.pick(["i32", "i64", "u32"]),
        (groups,),
        lambda sizes: np.sort(d.numbers.integers(0, ends, sizes)),
    )
    return d.add("grouped_mat_mul", a, b, offsets, to=to)


@step(0.7, first=False)
def scaled_mat_mul(d: Draft, x: Value) -> Value:
    need(x.rank == 2)
    fp8 = ["f8e4m3fn", "f8e5m2"]
    x = _as(d, _real(d, x), d.pick(fp8))
    (rows, depth), cols = x.shape, d.extent(d.pick(SMALL + MEDIUM))
    need(d.size(rows, depth, cols) <= 20_000_000)

    def scales(*blocks_by_axis) -> Value:
        """Each axis comes with the sizes that its blocks may have."""
        shape = [
            d.pick(
                [1, *(n // size for size in sizes if isinstance(n, int) and n and n % size == 0)]
            )
            for n, sizes in blocks_by_axis
        ]
        return d.input("f32", tuple(shape), lambda sizes: d.numbers.uniform(0.5, 2, sizes))

    outer, summed = (1, 1, 8, 128), (128, 128, 256)
    others = scales((rows, outer), (depth, summed)), scales((depth, summed), (cols, outer))
    w = d.input(d.pick(fp8), (depth, cols))
    return d.add("scaled_mat_mul", x, w, *others, to=(rows, cols), gives="f32")


# Indexing


def _index(d: Draft, shape, extent, policies: list[str]) -> tuple[Value, str]:
    size = d.size(extent)
    oob = d.pick(["error", *policies]) if size else policies[-1]
    low, high = (0, d.pick([size, size, min(size, 2)])) if oob == "error" else (-2, size + 2)
    dtype = d.pick(["i32", "i64", "u32"])
    return d.input(dtype, shape, lambda sizes: np.array(d.numbers.integers(low, high, sizes))), oob


@step(2.5)
def read_indexed(d: Draft, x: Value) -> Value:
    axis, count = _axis(d, x), d.extent(d.pick([0, *SMALL, *MEDIUM]))
    if d.chance(0.5):
        index, oob = _index(d, _with(x.shape, axis, count), x.shape[axis], ["clamp", "zero"])
        return d.add("gather", x, index, to=index.shape, axis=axis, oob=oob)
    index, oob = _index(d, d.pick([[count], [], [2, count]]), x.shape[axis], ["clamp", "zero"])
    return d.add(
        "index_select", x, index, to=_with(x.shape, axis, *index.shape), axis=axis, oob=oob
    )


@step(2)
def write_indexed(d: Draft, x: Value) -> Value:
    return _write(d, _real(d, x), ["assign", "add", "min", "max"])


def _write(d: Draft, x: Value, kinds: list[str]) -> Value:
    axis = _axis(d, x)
    other = _twin(d, x.dtype, _with(x.shape, axis, d.pick([0, *SMALL, *MEDIUM])))
    base, src = d.random.sample([x, other], 2)
    op = d.pick(["index_add", "scatter_add", "scatter"])
    shape = [src.shape[axis]] if op == "index_add" else src.shape
    index, oob = _index(d, shape, base.shape[axis], ["skip"])
    if op != "index_add" and d.chance(0.2):
        src = _partner(d, x.dtype, src.shape)
    kind = {"kind": d.pick(kinds)} if op == "scatter" else {}
    return d.add(op, base, index, src, axis=axis, oob=oob, **kind)


# Complex and random numbers


@step(3, first=False)
def complex_algebra(d: Draft, x: Value) -> Value:
    need(x.rank)
    if x.dtype not in COMPLEXES:
        x = _as(d, x, "f64" if x.dtype == "f64" else "f32")
        dtype = {"f32": "c64", "f64": "c128"}[x.dtype]
        x = d.add("complex", x, _partner(d, x.dtype, x.shape), gives=dtype)
        x = d.input(dtype, x.shape) if d.chance(0.4) else x
    form = d.pick(["fold", "fold", "mean", "prefix_scan", "write"] + ["mat_mul"] * 3 * (x.rank > 1))
    if form == "mat_mul":
        return _multiply(d, x)
    if form == "write":
        return _write(d, x, ["assign", "add"])
    axes, multiplies = _some_axes(d, x), form != "mean" and d.chance(0.5)
    if multiplies and d.size(*x.shape) > 50:  # Factors on the unit circle stay in range.
        x = d.input(x.dtype, x.shape, lambda sizes: np.exp(7j * d.numbers.random(sizes)))
    if form == "prefix_scan":
        options = {"axis": axes[0], "reverse": d.chance(0.3), "exclusive": d.chance(0.3)}
        return d.add(form, x, kind="cumprod" if multiplies else "cumsum", **options)
    if form == "mean":
        return d.add("mean_dim", x, to=_with(x.shape, axes[0]), axis=axes[0])
    kept = [n for axis, n in enumerate(x.shape) if axis not in axes]
    return d.add("reduce", x, to=kept, kind="mul" if multiplies else "add", axes=axes)


@step(1.5, first=False)
def dropout(d: Draft, x: Value) -> Value:
    def word():
        if d.chance(0.25):
            return _partner(d, "u64", x.shape)
        d.launch.scalars.append(d.random.randint(0, 99))
        return d.add("runtime_scalar", to=(), slot=len(d.launch.scalars) - 1, dtype="u64")

    bits = d.add("random_bits", word(), word(), word(), to=x.shape, gives="u32", shape=x.shape)
    if d.chance(0.2):
        return bits
    dropped = d.add("lt", bits, d.add("const", to=(), value=2**30, dtype="u32"), gives="u8")
    return d.add("masked_fill", x, dropped, value=0)
