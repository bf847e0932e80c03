"""A few rows of millions, which leave most of a machine idle unless each row is split."""

import torch
import torch.nn.functional as F
from draw import DTYPES, Case, Draw, Function, family
from torch import Tensor

import kiln


def _standardised(x: kiln.Value) -> kiln.Value:
    centred = x - x.mean(1, keepdim=True)
    return centred * (centred.sqr().mean(1, keepdim=True) + 1e-5).rsqrt()


def _logsumexp(x: kiln.Value) -> kiln.Value:
    top = x.max(1, keepdim=True)
    return (x - top).exp().sum(1, keepdim=True).log() + top


# As PyTorch says it, and as a graph does.
_OPS: dict[str, tuple[Function, Function]] = {
    "softmax": (lambda x: x.softmax(1), kiln.Value.softmax),
    "layer_norm": (lambda x: F.layer_norm(x, x.shape[1:]), _standardised),
    "logsumexp": (lambda x: torch.logsumexp(x, 1, keepdim=True), _logsumexp),
    "cumsum": (lambda x: x.abs().cumsum(1), lambda x: x.abs().cumsum(1)),
    "by_maximum": (
        lambda x: x / x.abs().amax(1, keepdim=True),
        lambda x: x / x.abs().max(1, keepdim=True),
    ),
}


@family
def long_rows(d: Draw) -> Case:
    rows = d.extent(24, 1)
    length = d.elements // rows
    length -= length % d.rng.choice((1, 64))
    name, (theirs, ours) = d.rng.choice(list(_OPS.items()))

    def f(x: Tensor) -> Tensor:
        return theirs(x.float()).to(x.dtype)

    g, dtype = kiln.GraphBuilder(), DTYPES[d.dtype]
    g.output("y", ours(g.input("x", dtype, ["rows", "length"]).cast("f32")).cast(dtype))
    return Case(name, f, [d.normal(rows, length)], graph=g)
