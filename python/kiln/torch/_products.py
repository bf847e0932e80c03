"""Translations of matrix products, where kiln's are faster than the vendor's library."""

import torch
from torch import fx

from kiln.builder import Value
from kiln.torch._sizes import surely
from kiln.torch._table import Call, Operand, Tensor, require, translates

aten = torch.ops.aten

PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default)
LEFT_TO_VENDOR = "left to the vendor's library"

# With so few rows, as in decoding, a product takes the time of reading its weights.
FEW_ROWS = 16

TRANSIENT = "kiln_transient"
"""Marks a node within attention, which must not be stored."""


def is_product(node: fx.Node) -> bool:
    """Of its own, and not within attention."""
    return node.target in PRODUCTS and TRANSIENT not in node.meta


def is_faster_in_kiln(a: torch.Tensor) -> bool:
    """Whether a product with this left operand is, once its neighbours have joined it."""
    if a.is_cpu:
        return a.dtype == torch.float32
    return a.dtype in (torch.float16, torch.bfloat16) and surely(a.shape[-2] <= FEW_ROWS)


def _unrounded(c: Call, a: Tensor, b: Tensor) -> Value:
    require(is_faster_in_kiln(a.fake) or not is_product(c.node), LEFT_TO_VENDOR)
    return a.op("mat_mul", b)


@translates(aten.mm.default, aten.bmm.default)
def _product(c: Call, a: Tensor, b: Tensor) -> Value:
    return _unrounded(c, a, b).cast(a.dtype)


@translates(aten.addmm.default)
def _addmm(c: Call, bias: Tensor, a: Tensor, b: Tensor, **factors: Operand) -> Value:
    require(all(isinstance(x, int | float) and x == 1 for x in factors.values()), LEFT_TO_VENDOR)
    return (_unrounded(c, a, b) + bias).cast(a.dtype)
