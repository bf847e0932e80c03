"""Translations of matrix products, where kiln's are faster than the vendor's library."""

import math

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from kiln.builder import Value
from kiln.torch._sizes import byte_count, example, surely
from kiln.torch._table import CASTS, Call, Operand, Tensor, readers_of, require, translates

aten = torch.ops.aten

PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten._grouped_mm.default)
LEFT_TO_VENDOR = "left to the vendor's library"

# With so few rows, as in decoding, a product takes the time of reading its weights.
FEW_ROWS = 16
# The fast kernels, kiln's and the vendor's, need rows that start on such a boundary.
ALIGNMENT_BYTES = 16

TRANSIENT = "kiln_transient"
"""Marks a node that must not be stored, such as one within attention."""

ATTENDS = "kiln_attends"
"""Marks a result of attention, whose operands are best stored before it, as a product's are."""

_NARROW = (torch.float16, torch.bfloat16)
# A smaller product would not repay its compile.
_LEAST_OPERATIONS = 1e10
# Writing a result and reading it back must take this share of the product's time.
_LEAST_GAIN = 0.1
# Products on a smaller chunk of logits would not keep the machine busy. By the type of device.
_LEAST_CHUNK_BYTES = {"cuda": 256 << 20, "cpu": 16 << 20}
_MOST_CHUNKS = 8


def is_product(node: fx.Node) -> bool:
    """Of its own, and not within attention."""
    return node.target in PRODUCTS and TRANSIENT not in node.meta


def is_faster_in_kiln(a: torch.Tensor) -> bool:
    """Whether any product with this left operand is."""
    if a.is_cpu:
        return bool(a.dtype == torch.float32)
    return a.dtype in _NARROW and surely(a.shape[-2] <= FEW_ROWS)


def operation_count(a: torch.Tensor, b: torch.Tensor) -> int:
    return int(2 * math.prod(map(example, (*a.shape, b.shape[-1]))))


def operations_per_byte(tensor: torch.Tensor) -> int:
    """How many a product does in the time that memory takes to move a byte."""
    if not tensor.is_cuda:
        return 8
    return 230 if tensor.itemsize <= 2 else 20


def chunk_count(logits: torch.Tensor, other_bytes: int) -> int:
    """Into how many to cut them. Chunks far smaller than a tensor beside them gain little."""
    size = byte_count(logits)
    if size <= other_bytes:
        return 1
    least = max(_LEAST_CHUNK_BYTES.get(logits.device.type, size), other_bytes // 2)
    return min(max(size // least, 1), _MOST_CHUNKS)


def joins_products(node: fx.Node) -> bool:
    """Whether it is a `cat` of the vendor's products, which can write their rows in its result."""
    if node.target is not aten.cat.default or node.args[1:] not in ((), (0,)):
        return False
    pieces, whole = node.args[0], node.meta["val"]
    return len(set(pieces)) == len(pieces) and all(
        x.target is aten.mm.default
        and is_product(x)
        and len(x.users) == 1
        and x.meta["val"].dtype == whole.dtype
        and not any(map(has_free_unbacked_symbols, (x.meta["val"], whole)))
        and not is_faster_in_kiln(x.args[0].meta["val"])
        and surely(whole.shape[1] * whole.itemsize % ALIGNMENT_BYTES == 0)
        for x in pieces
    )


def has_pipeline(device: torch.device) -> bool:
    return bool(device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0))


def is_pipelined(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether kiln has its fastest kernel for these, which matches the vendor's."""
    if not has_pipeline(a.device):
        return False
    step = ALIGNMENT_BYTES // a.itemsize
    strides = (*a.stride(), *b.stride())
    is_fixed = all(isinstance(x, int) for x in (*a.shape, *b.shape, *strides))
    is_aligned = is_fixed and all(x == 1 or (x > 0 and x % step == 0) for x in strides)
    return a.dtype in _NARROW and is_aligned and operation_count(a, b) >= _LEAST_OPERATIONS


def suits_epilogue(product: fx.Node) -> bool:
    """Whether its readers are elementwise, and need only narrow matrices loaded and stored."""
    stack = [x for x in readers_of([product]) if x.op != "output"]
    seen = set(stack)
    while stack:
        node = stack.pop()
        if node.target not in CASTS and torch.Tag.pointwise not in getattr(node.target, "tags", ()):
            return False
        if not isinstance(result := node.meta["val"], torch.Tensor):
            return False
        wide = {x for x in node.all_input_nodes if _is_wide(x.meta["val"], result)}
        related = wide.union(readers_of([node]) if result.dtype not in _NARROW else ())
        stack += related - seen
        seen |= related
    return bool(seen)


def _is_wide(operand: object, result: torch.Tensor) -> bool:
    if not isinstance(operand, torch.Tensor):
        return False
    return operand.dtype not in _NARROW and surely(operand.numel() == result.numel())


def _gains_from_epilogue(node: fx.Node, a: torch.Tensor) -> bool:
    gain = a.itemsize * operations_per_byte(a) / a.shape[-1]
    return gain >= _LEAST_GAIN and suits_epilogue(node)


def _unrounded(c: Call, a: Tensor, b: Tensor) -> Value:
    # The vendor's fast kernels cannot store rows that are not aligned.
    is_ragged = not surely(b.shape[-1] * b.fake.itemsize % ALIGNMENT_BYTES == 0)
    gains = is_pipelined(a.fake, b.fake) and (is_ragged or _gains_from_epilogue(c.node, a.fake))
    require(gains or is_faster_in_kiln(a.fake) or not is_product(c.node), LEFT_TO_VENDOR)
    return a.op("mat_mul", b)


@translates(aten.mm.default, aten.bmm.default)
def _product(c: Call, a: Tensor, b: Tensor) -> Value:
    return _unrounded(c, a, b).cast(a.dtype)


@translates(aten.addmm.default)
def _addmm(c: Call, bias: Tensor, a: Tensor, b: Tensor, **factors: Operand) -> Value:
    require(all(isinstance(x, int | float) and x == 1 for x in factors.values()), LEFT_TO_VENDOR)
    return (_unrounded(c, a, b) + bias).cast(a.dtype)


@translates(aten._grouped_mm.default)
def _grouped_product(
    c: Call,
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Value:
    is_plain = a.rank == 2 and bias is None and c.dtype == a.fake.dtype
    require(offs is not None and is_plain and is_pipelined(a.fake, b.fake), LEFT_TO_VENDOR)
    assert offs is not None
    return a.op("grouped_mat_mul", b, offs).cast(a.dtype)
