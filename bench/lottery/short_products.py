"""Products whose sum is short, so that the work around them counts as much."""

from collections.abc import Callable
from typing import Any

from draw import DTYPES, Case, Draw, family, whole
from torch import Tensor

import kiln

# Each takes the product and a row of biases, both in f32, as tensors or as a graph's values.
_NEIGHBOURS: dict[str, Callable[[Any, Any], Any]] = {
    "gated": lambda p, bias: (p + bias).tanh() * p.sigmoid(),
    "gaussian": lambda p, bias: (-0.5 * (p - bias) * (p - bias)).exp(),
    "cosine": lambda p, bias: (p + bias).cos(),
    "softplus, summed": lambda p, bias: (p + bias).exp().log1p().sum(1),
}


@family
def short_product(d: Draw) -> Case:
    terms, columns = d.extent(64), d.extent(d.elements**0.6, 16)
    rows = max(d.elements // max(columns, terms), 1)
    name, neighbour = d.rng.choice(list(_NEIGHBOURS.items()))

    def f(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
        return neighbour((a @ b).float(), bias.float()).to(a.dtype)

    def as_a_sum(a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
        """Inductor fuses this, where it leaves a product to the vendor's library."""
        return neighbour((a.float().unsqueeze(2) * b.float()).sum(1), bias.float()).to(a.dtype)

    g, dtype = kiln.GraphBuilder(), DTYPES[d.dtype]
    product = g.input("a", dtype, ["m", "k"]) @ g.input("b", dtype, ["k", "n"])
    bias = g.input("bias", dtype, ["n"])
    g.output("y", neighbour(product.cast("f32"), bias.cast("f32")).cast(dtype))
    inputs = [d.normal(rows, terms), d.normal(terms, columns) * terms**-0.5, d.normal(columns)]
    forms = {"inductor": whole(f), "inductor, as a sum": whole(as_a_sum)}
    return Case(f"by {columns} columns, {name}", f, inputs, forms, g)
