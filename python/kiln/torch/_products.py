"""Translations of matrix products, where kiln's are faster than the vendor's library."""

import torch
from torch import fx

from kiln.builder import Value
from kiln.torch._table import Call, Operand, Tensor, require, translates

aten = torch.ops.aten

PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default)
LEFT_TO_VENDOR = "left to the vendor's library"

# bench/training.py compares both ways, as kiln-vendor and kiln-products.
FASTER_IN_KILN = {("cpu", torch.float32)}

TRANSIENT = "kiln_transient"
"""Marks a node within attention, which must not be stored."""


def is_product(node: fx.Node) -> bool:
    """Of its own, and not within attention."""
    return node.target in PRODUCTS and TRANSIENT not in node.meta


def _unrounded(c: Call, a: Tensor, b: Tensor) -> Value:
    require((c.device.type, c.dtype) in FASTER_IN_KILN or not is_product(c.node), LEFT_TO_VENDOR)
    return a.op("mat_mul", b)


@translates(aten.mm.default, aten.bmm.default)
def _product(c: Call, a: Tensor, b: Tensor) -> Value:
    return _unrounded(c, a, b).cast(a.dtype)


@translates(aten.addmm.default)
def _addmm(c: Call, bias: Tensor, a: Tensor, b: Tensor, **factors: Operand) -> Value:
    require(all(isinstance(x, int | float) and x == 1 for x in factors.values()), LEFT_TO_VENDOR)
    return (_unrounded(c, a, b) + bias).cast(a.dtype)
