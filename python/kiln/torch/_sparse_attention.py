"""Gives kiln the attention whose mask is data, as for padded or packed sequences, on a GPU.

The vendors' kernels read such a mask for every score. kiln's skip its empty tiles, and do not read
its full ones.
"""

import torch
from torch import Tensor, fx
from torch.nn import functional

from kiln.torch import _private
from kiln.torch._products import has_pipeline
from kiln.torch._sdpa_calls import Arguments, attention_calls, fused_kernel
from kiln.torch._sizes import example, inverse, memory_order, same

# A shorter sequence has too few tiles to skip, and fewer heads do not repay the search for them.
_FEWEST_POSITIONS = 512
_FEWEST_HEADS = 4
_HEAD_SIZES = (64, 128)
_FUSED = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def claim_sparse_attention(module: fx.GraphModule) -> None:
    for node, given in attention_calls(module):
        result = _private.example_value(node)
        if _suits(given, result) and (order := memory_order(result)) and fused_kernel(node, given):
            operands = (given[name] for name in ("query", "key", "value", "attn_mask"))
            node.target, node.kwargs = _attend, {}
            node.args = *operands, given.get("scale"), result.dtype, order
            module.recompile()


def _suits(given: Arguments, result: Tensor) -> bool:
    if not given.get("attn_mask") or given.get("is_causal") or given.get("dropout_p", 0) != 0:
        return False
    q, k, v, mask = map(
        _private.example_value, map(given.get, ("query", "key", "value", "attn_mask"))
    )
    if not (has_pipeline(q.device) and result.itemsize == 2 and mask.dtype == torch.bool):
        return False
    if any(x.dim() != 4 for x in (q, k, v)) or mask.dim() < 2:
        return False
    is_alike = all(map(same, k.shape, v.shape)) and same(q.shape[0], k.shape[0])
    is_shared = mask.dim() == 2 or same(mask.shape[-3], 1)
    return (
        is_alike
        and is_shared
        and any(same(q.shape[-1], size) for size in _HEAD_SIZES)
        and example(q.shape[1]) >= _FEWEST_HEADS
        and min(map(example, mask.shape[-2:])) >= _FEWEST_POSITIONS
    )


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    scale: float | None,
    dtype: torch.dtype,
    order: list[int],
) -> Tensor:
    """`dtype` and `order` are those of the result that was traced."""
    q, k, v = (x.to(dtype) for x in (q, k, v))
    if not _private.is_fake(q):  # A call that falls back to eager mode.
        result = functional.scaled_dot_product_attention(
            q, k, v, mask, scale=scale, enable_gqa=True
        )
    else:
        # PyTorch can trace and differentiate this op on any device; `spell_attention` replaces it.
        # Eager mode saves a copy of the mask, so the caller may write it.
        result, _ = _FUSED(q, k, v, attn_mask=mask.clone(), scale=scale)
    laid_out: Tensor = result.permute(order).contiguous().permute(inverse(order))
    return laid_out
