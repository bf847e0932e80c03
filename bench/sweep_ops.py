"""The sweep's cases: each op family on each class of dtype, as a graph and as PyTorch eager."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import kiln

DTYPES = {
    "f64": torch.float64,
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f8e4m3fn": torch.float8_e4m3fn,
    "f8e5m2": torch.float8_e5m2,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "c64": torch.complex64,
    "c128": torch.complex128,
}
FP8 = "f8e4m3fn"
FLOATS = ["f64", "f32", "bf16"]
INTEGERS = ["i8", "i32", "i64"]
COMPLEX = ["c64", "c128"]
WIDTHS = [FP8, "bf16", "f32", "i64", "c128"]  # For ops that only move elements.


@dataclass(frozen=True)
class Data:
    """An input. `draw` names its distribution, and an index stays below `bound`."""

    dtype: str
    shape: tuple[int, ...]
    draw: str = "any"
    bound: int = 0

    def make(self) -> torch.Tensor:
        dtype = DTYPES[self.dtype]
        match self.draw:
            case "uniform":
                return torch.randint(self.bound, self.shape, dtype=dtype)
            case "zipf":
                return (self.bound ** torch.rand(self.shape)).to(dtype) - 1
            case "distinct":
                order = torch.rand(*self.shape[:-1], self.bound).argsort()
                return order[..., : self.shape[-1]].contiguous()
        if dtype.is_complex:
            return torch.randn(self.shape, dtype=dtype)
        if not dtype.is_floating_point:
            limits = torch.iinfo(dtype)
            low = 1 if self.draw == "positive" else limits.min
            return torch.randint(low, limits.max, self.shape, dtype=dtype)
        positive = self.draw == "positive"
        return (torch.rand(self.shape) + 0.5 if positive else torch.randn(self.shape)).to(dtype)


@dataclass(frozen=True)
class Case:
    name: str
    inputs: Sequence[Data]
    graph: Callable[..., Any]  # Each gives one result, or a sequence of them.
    eager: Callable[..., Any]
    dtype: str = ""


@dataclass(frozen=True)
class Size:
    rows: int
    columns: int

    @property
    def count(self) -> int:
        return self.rows * self.columns

    def matrix(self, dtype: str, draw: str = "any", columns: int | None = None) -> Data:
        columns = min(columns or self.columns, self.count)
        return Data(dtype, (self.count // columns, columns), draw)

    def vector(self, dtype: str) -> Data:
        return Data(dtype, (self.count,))


def on(
    dtypes: Sequence[str],
    name: str,
    inputs: Sequence[Data],
    graph: Callable[..., Any],
    eager: Callable[..., Any],
) -> Iterator[Case]:
    """The case for each dtype, which fills in the inputs that have none."""
    for dtype in dtypes:
        typed = [replace(data, dtype=data.dtype or dtype) for data in inputs]
        yield Case(name, typed, graph, eager, dtype)


def op(name: str, **attributes: Any) -> Callable[..., kiln.Value]:
    return lambda x, *others: x.op(name, *others, **attributes)


def through_f32(eager: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Eager has no arithmetic in fp8."""
    return lambda *xs: eager(*(x.float() for x in xs)).to(xs[0].dtype)


def index(shape: Sequence[int], bound: int, draw: str = "uniform") -> Data:
    return Data("i64", tuple(shape), draw, bound)


def arithmetic(size: Size) -> Iterator[Case]:
    x, positive = size.matrix(""), size.matrix("", "positive")
    mask = Data("u8", x.shape, "uniform", 2)
    yield from on([*FLOATS, "f16", *INTEGERS, *COMPLEX], "mul", [x, x], op("mul"), torch.mul)
    yield from on([FP8, "f8e5m2"], "mul", [x, x], op("mul"), through_f32(torch.mul))
    yield from on([*FLOATS, *COMPLEX], "div", [x, positive], op("div"), torch.div)
    truncated = partial(torch.div, rounding_mode="trunc")
    yield from on(INTEGERS, "div", [x, positive], op("div"), truncated)
    yield from on(["f64", "f32", *INTEGERS], "rem", [x, positive], op("rem"), torch.remainder)
    yield from on(["f32", "i8", "i64"], "maximum", [x, x], op("maximum"), torch.maximum)
    yield from on(["f64", "bf16", "i8"], "lt", [x, x], op("lt"), torch.lt)
    shift = Data("", x.shape, "uniform", 7)
    yield from on(INTEGERS, "shl", [x, shift], op("shl"), torch.bitwise_left_shift)
    yield from on(["f32", "bf16"], "round", [x], op("round"), torch.round)
    yield from on(
        ["i8", "f32", "c64"],
        "where",
        [mask, x, x],
        lambda mask, a, b: a.builder.where(mask, a, b),
        lambda mask, a, b: torch.where(mask.view(torch.bool), a, b),
    )
    for name, columns in (("", size.columns), (", odd rows", size.columns - 1), (", rows of 3", 3)):
        rows = size.matrix("", columns=columns)
        for side, shape in (("row", (columns,)), ("column", (rows.shape[0], 1))):
            inputs = [rows, Data("", shape)]
            yield from on(["f32", "i8"], f"add a {side}{name}", inputs, op("add"), torch.add)


def casts(size: Size) -> Iterator[Case]:
    for source, dtypes in {
        "f32": ["f64", "f16", "bf16", FP8, "f8e5m2", "i8", "i32", "i64", "c64"],
        "f64": ["bf16", "i64"],
        FP8: ["f32", "bf16"],
        "i64": ["f32", "i8"],
        "u8": ["bf16", "i64"],
    }.items():
        for dtype in dtypes:
            eager = partial(torch.Tensor.to, dtype=DTYPES[dtype])
            cast = op("cast", dtype=dtype)
            yield Case(f"cast from {source}", [size.matrix(source)], cast, eager, dtype)


def functions(size: Size) -> Iterator[Case]:
    x, positive = size.matrix(""), size.matrix("", "positive")
    wide = ["f64", "f32"]
    for name in ("exp", "tanh", "sigmoid", "sin"):
        yield from on(FLOATS, name, [x], op(name), getattr(torch, name))
    for name in ("expm1", "erf", "atan"):
        yield from on(wide, name, [x], op(name), getattr(torch, name))
    for name in ("log", "log1p", "sqrt", "rsqrt", "lgamma"):
        yield from on(wide, name, [positive], op(name), getattr(torch, name))
    yield from on(FLOATS, "gelu", [x], op("gelu"), F.gelu)
    yield from on([FP8], "silu", [x], op("silu"), through_f32(F.silu))
    for name in ("pow", "atan2", "hypot", "nextafter"):
        yield from on(wide, name, [positive, x], op(name), getattr(torch, name))
    for name in ("abs", "exp", "log", "sqrt"):
        yield from on(COMPLEX, name, [x], op(name), getattr(torch, name))
    yield from on(["c64"], "pow", [x, x], op("pow"), torch.pow)


def own_sum(x: torch.Tensor, dim: int | Sequence[int] | None = None) -> torch.Tensor:
    return x.sum(dim, dtype=x.dtype)


def reductions(size: Size) -> Iterator[Case]:
    x = size.matrix("")
    for name, data, axis in (
        ("all", size.vector(""), 0),
        ("rows", x, 1),
        ("columns", x, 0),
        ("odd rows", size.matrix("", columns=size.columns - 1), 1),
        ("rows of 5", size.matrix("", columns=5), 1),
        ("5 columns", size.matrix("", columns=5), 0),
        ("7 rows", size.matrix("", columns=size.count // 7), 1),
    ):
        dtypes = [*FLOATS, "i8", "i64"] if name in ("all", "rows", "columns") else ["f32"]
        for graph, eager in (
            ("sum_dim", own_sum),
            ("max_dim", torch.amax),
            ("argmax", torch.argmax),
        ):
            label = f"{graph.removesuffix('_dim')} of {name}"
            yield from on(dtypes, label, [data], op(graph, axis=axis), partial(eager, dim=axis))
    fp8_sum = through_f32(partial(own_sum, dim=1))
    yield from on([FP8], "sum of rows", [x], op("sum_dim", axis=1), fp8_sum)
    images = Data("", (max(size.count // 9408, 1), 48, 14, 14))
    for name, axes in (("channels", [0, 2, 3]), ("pixels", [1])):
        graph_sum = op("reduce", kind="add", axes=axes)
        yield from on(["f32"], f"sum for {name}", [images], graph_sum, partial(own_sum, dim=axes))


def softmaxes(size: Size) -> Iterator[Case]:
    eager = partial(torch.softmax, dim=-1)
    for columns in (10, 197, 2000, 50257):
        x = size.matrix("", columns=columns)
        yield from on(FLOATS, f"softmax, rows of {columns}", [x], kiln.Value.softmax, eager)
    yield from on(
        ["f32"],
        "softmax of columns",
        [size.matrix("")],
        lambda x: x.transpose().softmax().transpose(),
        partial(torch.softmax, dim=0),
    )


def prefix_scans(size: Size) -> Iterator[Case]:
    def cumsum(x: torch.Tensor, dim: int) -> torch.Tensor:
        return x.cumsum(dim, dtype=x.dtype)

    x = size.matrix("")
    for name, data, axis in (
        ("all", size.vector(""), 0),
        ("rows", x, 1),
        ("columns", x, 0),
        ("rows of 5", size.matrix("", columns=5), 1),
    ):
        graph, eager = op("cum_sum", axis=axis), partial(cumsum, dim=axis)
        yield from on(["f64", "f32", "i8", "i64"], f"cumsum of {name}", [data], graph, eager)
    cummax = op("prefix_scan", kind="cummax", axis=1)
    yield from on(["bf16", "i32"], "cummax", [x], cummax, lambda x: x.cummax(1)[0])
    log_sums = op("prefix_scan", kind="log_cumsum_exp", axis=1)
    yield from on(["f64", "f32"], "log_cumsum_exp", [x], log_sums, lambda x: x.logcumsumexp(1))


def recurrences(size: Size) -> Iterator[Case]:
    steps = min(size.rows, 50)
    shape = (max(size.count // steps // 96, 1), 96)

    def graph(step: Callable[..., Any], h: kiln.Value, xs: kiln.Value) -> kiln.Value:
        both = lambda *values: (step(*values),) * 2  # noqa: E731
        return h.builder.scan(both, h, [xs], bound=steps, carry_shape=shape, row_shapes=[shape])[0]

    def eager(step: Callable[..., Any], h: torch.Tensor, xs: torch.Tensor) -> torch.Tensor:
        return torch.stack([h := step(h, x) for x in xs])

    inputs = [Data("", shape), Data("", (steps, *shape))]
    bodies: list[tuple[str, list[str], Callable[..., Any]]] = [
        ("affine", ["f32", "i32", "c64"], lambda h, x: x - h),
        ("tanh", ["f64", "f32"], lambda h, x: (h * 0.5 + x).tanh()),
        ("with a row's mean", ["f32"], lambda h, x: (h - h.mean(1, True)) * 0.5 + x),
    ]
    for name, dtypes, step in bodies:
        yield from on(dtypes, f"scan, {name}", inputs, partial(graph, step), partial(eager, step))
    yield from on(
        ["f32"],
        "scan, with a roll",
        inputs,
        partial(graph, lambda h, x: h.roll(1, 1) * 0.5 + x),
        partial(eager, lambda h, x: h.roll(1, 1) * 0.5 + x),
    )


def layouts(size: Size) -> Iterator[Case]:
    x = size.matrix("")
    yield from on(WIDTHS, "transpose", [x], op("transpose"), lambda x: x.T.contiguous())
    for name, shape, order in (
        ("to channels last", (max(size.count // 9408, 1), 3, 56, 56), (0, 2, 3, 1)),
        ("to channels first", (max(size.count // 9408, 1), 56, 56, 3), (0, 3, 1, 2)),
        ("heads", (max(size.count // 9600, 1), 20, 12, 40), (0, 2, 1, 3)),
    ):
        eager = partial(lambda order, x: x.permute(order).contiguous(), order)
        graph = op("permute", perm=list(order))
        yield from on(["u8", "f32"], f"permute {name}", [Data("", shape)], graph, eager)
    some = ["i8", "bf16", "f32", "c64"]
    every_third = op("slice", axis=1, start=1, length=size.columns // 3, step=3)
    end = size.columns // 3 * 3
    yield from on(some, "slice by 3", [x], every_third, lambda x: x[:, 1:end:3].contiguous())
    inside = op("slice", axis=1, start=1, length=size.columns - 3)
    yield from on(some, "slice", [x], inside, lambda x: x[:, 1:-2].contiguous())
    for name, axis, inputs in (
        ("rows", 0, [x, x]),
        ("columns", 1, [x, Data("", (size.rows, 7)), x]),
        ("single columns", 1, [Data("", (size.count // 3, 1))] * 3),
        ("30 parts", 1, [Data("", (size.rows, size.columns // 30))] * 30),
    ):
        eager = partial(lambda axis, *xs: torch.cat(xs, axis), axis)
        yield from on(["i8", "f32"], f"concat {name}", inputs, op("concat", axis=axis), eager)
    yield from on(some, "flip", [x], op("flip", axis=1), lambda x: x.flip(1))
    yield from on(some, "roll", [x], op("roll", axis=1, shift=5), lambda x: x.roll(5, 1))
    yield from on(some, "tril", [x], op("tril"), torch.tril)
    stretch = op("broadcast_to", shape=list(x.shape))
    row = Data("", (size.columns,))
    yield from on(["i8", "f32"], "broadcast", [row], stretch, lambda x: x.repeat(size.rows, 1))


def windows(size: Size) -> Iterator[Case]:
    side = 54 if size.count > 54 * 54 * 9 else 12
    images = Data("", (size.count // side**2, side, side))
    for mode in ("constant", "reflect", "replicate"):
        graph = op("pad", pads=[[0, 0], [2, 1], [1, 2]], mode=mode)
        eager = partial(F.pad, pad=(1, 2, 2, 1), mode=mode)
        yield from on(["bf16", "f32"], f"pad, {mode}", [images], graph, eager)
    yield from on(
        ["i8", "f32"],
        "pad long rows",
        [size.matrix("")],
        op("pad", pads=[[0, 0], [3, 5]]),
        partial(F.pad, pad=(3, 5)),
    )

    def taps(x: kiln.Value, length: int, step: int) -> kiln.Value:
        rows = x.op("unfold", axis=1, length=length, step=step)
        return rows.op("unfold", axis=2, length=length, step=step)

    few = replace(images, shape=(max(images.shape[0] // 8, 1), side, side))
    yield from on(
        ["bf16", "f32"],
        "unfold 3x3",
        [few],
        lambda x: taps(x, 3, 1),
        lambda x: x.unfold(1, 3, 1).unfold(2, 3, 1).contiguous(),
    )
    yield from on(
        ["bf16", "f32"],
        "im2col",
        [few],
        lambda x: taps(x, 3, 1).permute([0, 3, 4, 1, 2]).reshape([-1, (side - 2) ** 2]),
        lambda x: F.unfold(x, 3),
    )
    yield from on(
        ["bf16", "f32"],
        "max pool 3x3 by 2",
        [images],
        lambda x: taps(x, 3, 2).max([3, 4]),
        lambda x: F.max_pool2d(x, 3, 2),
    )
    yield from on(
        ["bf16", "f32"],
        "mean pool 2x2",
        [images],
        lambda x: taps(x, 2, 2).mean([3, 4]),
        lambda x: F.avg_pool2d(x, 2),
    )


def gathers(size: Size) -> Iterator[Case]:
    x, thin = size.matrix(""), size.matrix("", columns=6)
    some = ["i8", "bf16", "f32", "c64"]
    for name, data, axis in (
        ("rows", x, 0),
        ("columns", x, 1),
        ("rows of 6", thin, 0),
        ("elements", size.vector(""), 0),
    ):
        ids = index([data.shape[axis]], data.shape[axis])
        eager = partial(lambda axis, x, ids: x.index_select(axis, ids), axis)
        yield from on(some, f"select {name}", [data, ids], op("index_select", axis=axis), eager)
    for axis, name in enumerate(["columns", "rows"]):
        inputs = [x, index(x.shape, x.shape[axis])]
        eager = partial(lambda axis, x, ids: x.gather(axis, ids), axis)
        yield from on(some[:3], f"gather in {name}", inputs, op("gather", axis=axis), eager)


def scatters(size: Size) -> Iterator[Case]:
    n = size.count
    for name, width, draw in (
        ("rows", size.columns, "uniform"),
        ("rows, skewed", size.columns, "zipf"),
        ("rows of 40", 40, "uniform"),
        ("rows of 40, skewed", 40, "zipf"),
        ("rows of 3", 3, "uniform"),
    ):
        rows = max(n // width // 4, 1)
        yield from on(
            ["f32", "i64"] if draw == "uniform" else ["f32"],
            f"index_add {name}",
            [
                Data("", (rows, width)),
                index([n // width], rows, draw),
                size.matrix("", "any", width),
            ],
            op("index_add", axis=0),
            lambda base, ids, x: base.index_add(0, ids, x),
        )
    eagers: dict[str, Callable[..., torch.Tensor]] = {
        "add": torch.scatter_add,
        "max": partial(torch.scatter_reduce, reduce="amax"),
        "assign": torch.scatter,
    }
    every = list(eagers)
    for name, shape, count, axis, kinds in (
        ("to 200 bins", (200,), n, 0, every[:2]),
        ("to many bins", (n // 16,), n, 0, every[:2]),
        ("sparsely", (n,), n // 50, 0, every),
        ("in rows", (size.rows, size.columns), size.columns, 1, every),
        ("sparsely in rows", (size.rows, size.columns), 8, 1, every),
        ("in columns", (size.rows // 4, size.columns), size.rows, 0, every[:2]),
    ):
        updates = (*shape[:axis], count, *shape[axis + 1 :])
        for kind in kinds:
            # Among repeats, eager's winner is unspecified.
            ids = index(updates, shape[axis], "distinct" if kind == "assign" else "uniform")
            yield from on(
                ["f32", "i64"] if kind == "add" else ["f32"],
                f"scatter {kind} {name}",
                [Data("", shape), ids, Data("", updates)],
                op("scatter", axis=axis, kind=kind),
                partial(lambda eager, axis, x, *rest: eager(x, axis, *rest), eagers[kind], axis),
            )


def sorts(size: Size) -> Iterator[Case]:
    size = replace(size, rows=size.rows // 4)
    lengths = (8, 60, 200, 2000, 50257)
    for name, data, axis in (
        *((f"rows of {length}", size.matrix("", columns=length), 1) for length in lengths),
        ("columns", size.matrix(""), 0),
        ("all", size.vector(""), 0),
    ):
        yield from on(
            ["f32", "bf16", "i8", "i64"] if name in ("rows of 2000", "all") else ["f32"],
            f"sort {name}",
            [data],
            partial(lambda axis, x: [x.sort(axis), x.argsort(axis)], axis),
            partial(torch.sort, dim=axis, stable=True),
        )


FAMILIES: dict[str, Callable[[Size], Iterator[Case]]] = {
    "arithmetic": arithmetic,
    "casts": casts,
    "functions": functions,
    "reductions": reductions,
    "softmax": softmaxes,
    "prefix scans": prefix_scans,
    "recurrences": recurrences,
    "layout": layouts,
    "windows": windows,
    "gathers": gathers,
    "scatters": scatters,
    "sorts": sorts,
}
