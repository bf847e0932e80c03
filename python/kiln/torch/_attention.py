"""Spells PyTorch's attention ops as products and elementwise ops, which the compiler fuses again.

Their scores are *transient*: a region works them out wherever it needs them, and never stores them.
"""

import functools
import math
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from kiln.torch import _private
from kiln.torch._decompositions import decompositions
from kiln.torch._placement import fake
from kiln.torch._products import ATTENDS, TRANSIENT, is_faster_in_kiln
from kiln.torch._sizes import Size, example, inverse, memory_order, same

aten = torch.ops.aten

type Change = Callable[[Tensor], Tensor]
type Results = Sequence[Tensor | None]

# With fewer, as in decoding, the vendor's kernel is as fast.
_FEWEST_QUERIES = 16
# The side of the one block that `flex_attention` has without a mask.
_WHOLE_BLOCK = 1 << 30
# In a table of blocks, 0 is for an empty one and 1 for one that needs `mask_mod`.
_FULL = 2


def spell_attention(module: fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        if node.op != "call_function" or (entry := _SPELLINGS.get(_name(node.target))) is None:
            continue
        spelling, find_obstacle = entry
        operands = [x for x in node.all_input_nodes if not _is_subgraph(module, x)]
        values = {
            x: getattr(module, str(x.target)) for x in node.all_input_nodes if x not in operands
        }
        args = fx.map_arg(node.args, lambda x, known=values: known.get(x, fake(x)))
        if find_obstacle is _decoding_obstacle and any(x.args[1] for x in node.users if x.users):
            continue  # Only the vendor's backward pass knows what its statistics mean.
        if (obstacle := find_obstacle(*args)) is None:
            _replace(node, operands, values, spelling)
        elif _name(node.target).startswith("flex"):
            warnings.warn(f"flex_attention stores all its scores, since {obstacle}", stacklevel=1)
    for node in module.graph.find_nodes(op="get_attr"):
        if not node.users:
            module.graph.erase_node(node)


def _name(target: Any) -> str:
    return str(getattr(getattr(target, "overloadpacket", target), "__name__", ""))


def _is_subgraph(module: fx.GraphModule, node: fx.Node) -> bool:
    is_attribute = node.op == "get_attr"
    return is_attribute and isinstance(
        operator.attrgetter(str(node.target))(module), fx.GraphModule
    )


def _replace(
    node: fx.Node,
    operands: list[fx.Node],
    subgraphs: dict[fx.Node, Any],
    spelling: Callable[..., Results],
) -> None:
    users = {user: user.args[1] for user in node.users if user.users}
    users = {user: number for user, number in users.items() if isinstance(fake(user), Tensor)}

    def function(*values: Any) -> list[Tensor]:
        known = subgraphs | dict(zip(operands, values, strict=True))
        args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
        results: Any = spelling(*args, **kwargs)
        return [_laid_out_as(fake(user), results[number]) for user, number in users.items()]

    traced = _private.trace_function(function, list(map(fake, operands)), decompositions())
    graph = node.graph
    copies = dict(zip(traced.find_nodes(op="placeholder"), operands, strict=True))
    with graph.inserting_before(node):
        results: Any = graph.graph_copy(traced, copies)
    stored = {result.args[0] for result in results}
    for copy in set(copies.values()) - set(operands) - stored:
        copy.meta[TRANSIENT] = True
    # A GPU's copy engine needs the operands in memory. In decoding a launch matters more.
    if fake(operands[0]).is_cuda and not is_faster_in_kiln(fake(operands[0])):
        for copy in stored:
            copy.meta[ATTENDS] = True
    for user, result in zip(users, results, strict=True):
        user.replace_all_uses_with(result)
    _erase(node)


def _erase(node: fx.Node) -> None:
    for user in list(node.users):
        _erase(user)
    node.graph.erase_node(node)


def _laid_out_as(traced: Tensor, x: Tensor) -> Tensor:
    """A view of a new tensor."""
    order = memory_order(traced) or list(range(x.dim()))
    dense = x.to(traced.dtype).permute(order).clone(memory_format=torch.contiguous_format)
    return dense.permute(inverse(order))


def _wide(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    """Keys or values, repeated for the queries' batches and heads."""
    batch, heads, matrix = q.shape[0], x.shape[1], x.shape[2:]
    spread = x.unsqueeze(2).expand(batch, heads, q.shape[1] // heads, *matrix)
    return _wide(spread.reshape(batch, q.shape[1], *matrix))


def _summed_like(x: Tensor, gradient: Tensor) -> Tensor:
    """Undoes `_for_each_head`."""
    if not same(x.shape[1], gradient.shape[1]):
        gradient = _wide(gradient).unflatten(1, (x.shape[1], -1)).sum(2)
    return gradient if same(x.shape[0], gradient.shape[0]) else gradient.sum(0, keepdim=True)


def _scores(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    return _wide(q) @ _for_each_head(k, q).mT * _scale(q, scale)


def _scale(q: Tensor, scale: float | None) -> Any:
    return 1 / torch.sym_sqrt(q.shape[-1]) if scale is None else scale


def _attend(q: Tensor, v: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the log-sum-exp and the largest score. A row that sees nothing gives 0."""
    largest = scores.amax(-1, keepdim=True)
    each = (scores - largest).exp()
    total = each.sum(-1, keepdim=True)
    result = _wide((each / total).to(q.dtype)) @ _for_each_head(v, q)
    is_blind = largest == -math.inf
    log_sum = torch.where(is_blind, largest, largest + total.log())
    return torch.where(is_blind, 0, result), log_sum.squeeze(-1), largest.squeeze(-1)


def _gradients(
    operands: Sequence[Tensor],
    grad: Tensor,
    offset: Tensor,
    weights: Tensor,
    through: Change,
    scale: float | None,
) -> list[Tensor]:
    """Each row of the weights' gradient loses `offset`, and then goes back `through` score_mod."""
    q, k, v = operands
    grad = _wide(grad)
    of_scores = through(weights * (grad @ _for_each_head(v, q).mT - offset.unsqueeze(-1)))
    of_scores, weights = (_wide(x.to(q.dtype)) for x in (of_scores, weights))
    of_q, of_k = of_scores @ _for_each_head(k, q), of_scores.mT @ _wide(q)
    of_k, of_v = (x.to(q.dtype) for x in (of_k * _scale(q, scale), weights.mT @ grad))
    return [of_q * _scale(q, scale), _summed_like(k, of_k), _summed_like(v, of_v)]


def _weights(scores: Tensor, log_sum: Tensor) -> Tensor:
    return (scores - torch.where(log_sum == -math.inf, 0, log_sum).unsqueeze(-1)).exp()


def _dots(out: Tensor, grad: Tensor) -> Tensor:
    return (_wide(out) * _wide(grad)).sum(-1)


def _masked(scores: Tensor, is_causal: bool, mask: Tensor | None) -> Tensor:
    if is_causal:
        queries, keys = (torch.arange(n, device=scores.device) for n in scores.shape[2:])
        scores = torch.where(keys <= queries.unsqueeze(1), scores, -math.inf)
    if mask is None:
        return scores
    if mask.dtype == torch.bool:
        return torch.where(mask, scores, -math.inf)
    # This shows the compiler what to skip, for one more pass over a mask that the heads share.
    is_shared = mask.dim() < 3 or same(mask.shape[-3], 1) or same(mask.stride(-3), 0)
    return torch.where(mask == -math.inf, -math.inf, scores + mask) if is_shared else scores + mask


def _sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Results:
    return _attend(q, v, _masked(_scores(q, k, scale), is_causal, attn_mask))


def _sdpa_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sum: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> Results:
    weights = _weights(_masked(_scores(q, k, scale), is_causal, attn_mask), log_sum)
    return _gradients((q, k, v), grad, _dots(out, grad), weights, lambda x: x, scale)


def _sdpa_obstacle(q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0, *_: Any) -> str | None:
    if not q.is_cpu:  # `claim_sparse_attention` has chosen it.
        return None
    heads, queries, shared_heads, keys = map(example, (*q.shape[1:3], *k.shape[1:3]))
    # Shared keys get a gradient for each head of queries.
    is_lean = heads == shared_heads or keys <= 2 * queries
    is_faster = is_faster_in_kiln(q) and queries >= _FEWEST_QUERIES
    is_empty = any(same(size, 0) for size in (*q.shape, *v.shape))
    suits = is_faster and is_lean and dropout_p == 0 and not is_empty
    return None if suits else "the vendor's is faster"


def _sdpa_backward_obstacle(_: Tensor, *operands: Any) -> str | None:
    return _sdpa_obstacle(*operands[:3], operands[5])


def _decoding(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *_: Any,
    scale: float | None = None,
) -> Results:
    return _sdpa(q, k, v, attn_mask=mask if isinstance(mask, Tensor) else None, scale=scale)


def _decoding_obstacle(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> str | None:
    """A GPU's kernels differ in their settings, but those that rule this out are the true ones."""
    is_plain = not any(x for x in settings if isinstance(x, bool | float))
    is_empty = any(same(size, 0) for size in (*q.shape, *v.shape))
    suits = is_faster_in_kiln(q) and is_plain and not is_empty and isinstance(v.shape[-1], int)
    return None if suits else "the vendor's is faster"


def _is_listed(counts: Tensor, indices: Tensor, blocks: Size) -> Tensor:
    """For each block of keys, whether it is among the first `counts` of `indices`."""
    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts.unsqueeze(-1)
    listed = torch.where(is_used, indices, -1).unsqueeze(-2)
    return (listed == torch.arange(blocks, device=indices.device).unsqueeze(-1)).any(-1)


def _is_kept(scores: Tensor, block_mask: Sequence[Any], for_mask: Sequence[Any]) -> Tensor:
    _, _, counts, indices, full_counts, full_indices, *_, height, width, mask_mod = block_mask
    is_kept = _private.at_each_score(mask_mod, scores, (), (), for_mask)
    if min(height, width) >= _WHOLE_BLOCK:
        return is_kept
    queries, keys = scores.shape[2:]
    # With a block to spare, their width is never taken for `keys`, which would hide the blocks.
    blocks = keys // width + 1
    table = _is_listed(counts, indices, blocks).to(torch.uint8)
    if full_counts is not None:
        table = torch.where(_is_listed(full_counts, full_indices, blocks), _FULL, table)
    *heads, rows, _ = table.shape
    spread = table[..., None, :, None].expand(*heads, rows, height, blocks, width)
    flat = spread.reshape(*heads, rows * height, blocks * width)
    kind = flat.narrow(-2, 0, queries).narrow(-1, 0, keys)
    is_kept = is_kept & (kind != 0)
    return is_kept if full_counts is None else is_kept | (kind == _FULL)


def _flex_scores(
    scores: Tensor,
    score_mod: Any,
    block_mask: Sequence[Any],
    for_scores: Sequence[Any],
    for_mask: Sequence[Any],
) -> Tensor:
    changed = _private.at_each_score(score_mod, scores, (scores,), (), for_scores)
    return torch.where(_is_kept(scores, block_mask, for_mask), changed.to(scores.dtype), -math.inf)


def _flex(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Any,
    block_mask: Sequence[Any],
    scale: float,
    _: Any,
    for_scores: Sequence[Any] = (),
    for_mask: Sequence[Any] = (),
) -> Results:
    """Its statistics are to base 2."""
    scores = _flex_scores(_scores(q, k, scale), score_mod, block_mask, for_scores, for_mask)
    result, *statistics = _attend(q, v, scores)
    return [result, *(x / math.log(2) for x in statistics)]


def _flex_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    log_sum: Tensor,
    grad: Tensor | None,
    grad_log_sum: Tensor | None,
    score_mod: Any,
    joint: Any,
    block_mask: Sequence[Any],
    scale: float,
    _: Any,
    for_scores: Sequence[Any] = (),
    for_mask: Sequence[Any] = (),
) -> Results:
    grad = torch.zeros_like(out) if grad is None else grad
    offset = (
        _dots(out, grad) if grad_log_sum is None else _dots(out, grad) - grad_log_sum / math.log(2)
    )
    scores = _scores(q, k, scale)
    changed = _flex_scores(scores, score_mod, block_mask, for_scores, for_mask)

    def through(of_changed: Tensor) -> Tensor:
        slope = functools.partial(_first_result, joint)
        is_kept = _is_kept(scores, block_mask, for_mask)
        return torch.where(
            is_kept, _private.at_each_score(slope, scores, (scores,), (of_changed,), for_scores), 0
        )

    return _gradients(
        (q, k, v), grad, offset, _weights(changed, log_sum * math.log(2)), through, scale
    )


def _first_result(function: Any, *args: Any) -> Any:
    return function(*args)[0]


def _flex_obstacle(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> str | None:
    return "a tensor is empty" if any(same(size, 0) for size in (*q.shape, *v.shape)) else None


def _flex_backward_obstacle(*operands: Any) -> str | None:
    of_scores, *of_others = operands[8].graph.output_node().args[0]
    if of_scores is None or any(gradient is not None for gradient in of_others):
        return "score_mod ignores the score, or uses a tensor that needs a gradient"
    return _flex_obstacle(*operands)


# By the op's name: its spelling, and a function of its arguments that says what rules that out.
_SPELLINGS: dict[str, tuple[Callable[..., Results], Callable[..., str | None]]] = {
    "_scaled_dot_product_flash_attention_for_cpu": (_sdpa, _sdpa_obstacle),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (
        _sdpa_backward,
        _sdpa_backward_obstacle,
    ),
    "_scaled_dot_product_cudnn_attention": (_decoding, _decoding_obstacle),
    "_scaled_dot_product_efficient_attention": (_decoding, _decoding_obstacle),
    "_scaled_dot_product_flash_attention": (_decoding, _decoding_obstacle),
    "flex_attention": (_flex, _flex_obstacle),
    "flex_attention_backward": (_flex_backward, _flex_backward_obstacle),
}
