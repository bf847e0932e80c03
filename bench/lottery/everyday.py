"""Twelve families of everyday PyTorch functions, which kiln compiles through its backend."""

import torch
import torch.nn.functional as F
from draw import Case, Draw, Function, family
from torch import Tensor


def _only(shape: list[int], *axes: int) -> list[int]:
    return [n if i in axes else 1 for i, n in enumerate(shape)]


@family
def norm(d: Draw) -> Case:
    shape, axis = d.along()

    def f(x: Tensor, w: Tensor) -> Tensor:
        variance, mean = torch.var_mean(x.float(), axis, keepdim=True, correction=0)
        return ((x - mean) * (variance + 1e-5).rsqrt() * w).to(x.dtype)

    return Case(f"axis {axis}", f, [d.normal(*shape), d.normal(*_only(shape, axis))])


@family
def norm_backward(d: Draw) -> Case:
    shape, axis = d.along()
    others = [i for i in range(len(shape)) if i != axis]

    def f(x: Tensor, g: Tensor, w: Tensor, r: Tensor) -> tuple[Tensor, Tensor]:
        n, h = x.float() * r, g.float() * w
        return ((h - n * (h * n).mean(axis, keepdim=True)) * r).to(x.dtype), (g * n).sum(others)

    shapes = shape, shape, _only(shape, axis), _only(shape, *others)
    return Case(f"axis {axis}", f, [d.normal(*each) for each in shapes])


@family
def softmax(d: Draw) -> Case:
    (shape, axis), op = d.along(), d.rng.choice((torch.softmax, torch.log_softmax))
    detail = f"{op.__name__} axis {axis}"
    return Case(detail, lambda x: op(x.float() * 0.3, axis).to(x.dtype), [d.normal(*shape)])


@family
def fold(d: Draw) -> Case:
    shape, op = d.shape(), d.rng.choice((torch.sum, torch.amax, torch.var, torch.logsumexp))
    axes = sorted(d.rng.sample(range(len(shape)), d.rng.randint(1, len(shape) - 1)))
    detail = f"{op.__name__} axes {axes}"
    return Case(detail, lambda x: op(x.float().abs(), axes), [d.normal(*shape)])


@family
def prefix_scan(d: Draw) -> Case:
    shape, axis = d.along()

    def backwards(x: Tensor) -> Tensor:
        return x.float().abs().flip(axis).cumsum(axis).flip(axis)

    if d.rng.random() < 0.3:
        return Case(f"reversed, axis {axis}", backwards, [d.normal(*shape)])
    return Case(f"axis {axis}", lambda x: x.float().abs().cumsum(axis), [d.normal(*shape)])


@family
def permute(d: Draw) -> Case:
    shape = d.shape()
    order = list(range(len(shape)))
    while order == sorted(order):
        d.rng.shuffle(order)
    return Case(f"{order}", lambda x: (x * 2).permute(order).contiguous(), [d.normal(*shape)])


@family
def broadcast(d: Draw) -> Case:
    shape = d.shape()
    axes = range(len(shape))
    a, b = (_only(shape, *d.rng.sample(axes, d.rng.randint(1, len(shape) - 1))) for _ in "ab")
    inputs = [d.normal(*each) for each in (shape, a, b)]
    return Case(f"{a} {b}", lambda x, a, b: F.silu(x.float() * a + b).to(x.dtype), inputs)


@family
def halves(d: Draw) -> Case:
    shape, axis = d.along()
    shape[axis] += shape[axis] % 2

    def f(x: Tensor) -> Tensor:
        u, v = x.float().chunk(2, axis)
        return torch.cat([u * v.sigmoid(), v - u], axis).to(x.dtype)

    return Case(f"axis {axis}", f, [d.normal(*shape)])


@family
def shift(d: Draw) -> Case:
    (shape, axis), by = d.along(), d.rng.randint(1, 7)
    by += by % shape[axis] == 0
    return Case(f"axis {axis} by {by}", lambda x: x.roll(by, axis) - x, [d.normal(*shape)])


@family
def bags(d: Draw) -> Case:
    width, bag = d.extent(1024, 4), d.extent(40, 1)
    count = max(d.elements // width // bag, 1)

    def f(table: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return (F.embedding(ids, table).float() * weights).sum(1).to(table.dtype)

    inputs = [d.normal(count * bag, width), d.ids(count * bag, count, bag), d.normal(count, bag, 1)]
    return Case(f"{bag} rows each", f, inputs)


@family
def scatter_rows(d: Draw) -> Case:
    width = d.extent(2048)
    rows = d.elements // width
    base = d.normal(d.extent(rows, 16), width).float()
    inputs = [d.normal(rows, width), d.ids(len(base), rows), base]
    return Case(f"into {len(base)}", lambda x, i, b: b.index_add(0, i, x.float()), inputs)


_IMAGE_OPS: dict[str, Function] = {
    "max_pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "avg_pool": lambda x: F.avg_pool2d(x, 2),
    "bilinear": lambda x: F.interpolate(x.float(), scale_factor=1.5, mode="bilinear").to(x.dtype),
    "reflect": lambda x: F.pad(x, (2, 2, 2, 2), "reflect"),
}


@family
def images(d: Draw) -> Case:
    channels, side = d.extent(512, 3), d.extent(256, 7)
    x = d.normal(max(d.elements // (channels * side * side), 1), channels, side, side)
    layout = d.rng.choice((torch.contiguous_format, torch.channels_last))
    name, op = d.rng.choice(list(_IMAGE_OPS.items()))
    return Case(f"{name} {layout}", lambda x: op(x.relu()), [x.contiguous(memory_format=layout)])
