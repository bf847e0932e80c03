"""Spares attention the copies that repeat each head of keys and values for a group of queries."""

import operator
from typing import Any

import torch
from torch import fx

from kiln.torch import _private
from kiln.torch._sdpa_calls import add_method, attention_calls, change_call
from kiln.torch._sizes import same

_RESHAPES = ("reshape", "flatten", torch.reshape)
_REPEATS = ("repeat_interleave", torch.repeat_interleave)
_NO_WRITES = (*_RESHAPES, *_REPEATS, "expand", "squeeze", "unsqueeze", "size", operator.getitem)


def group_heads(module: fx.GraphModule) -> None:
    """Models repeat the heads whenever they pass a mask. When decoding, that copies the cache."""
    for node, given in attention_calls(module):
        shared = {name: _unrepeated(given[name], node) for name in ("key", "value")}
        heads = [_shape(x)[1] for x in shared.values() if x is not None]
        if len(heads) == 2 and same(*heads):
            change_call(node, given, shared | {"enable_gqa": True})
            module.recompile()


def _unrepeated(heads: fx.Node, call: fx.Node) -> fx.Node | None:
    """What the node repeats along its second axis, if that is still as it was at the call."""
    if heads.target not in (*_RESHAPES, *_REPEATS) or set(heads.users) != {call}:
        return None
    between = heads
    while (between := between.next) is not call:
        if between.target not in _NO_WRITES:
            return None
    source, after = heads.all_input_nodes[0], _shape(heads)
    if heads.target in _REPEATS:
        given = dict(zip(("input", "repeats", "dim"), heads.args, strict=False)) | heads.kwargs
        is_of_heads = isinstance(given["repeats"], int) and given.get("dim") in (1, -3)
        return source if is_of_heads and len(after) == 4 else None
    if source.target != "expand" or len(after) != 4:
        return None
    base = source.all_input_nodes[0]
    if len(_shape(base)) != 5 or len(_shape(source)) != 5:
        return None
    _, shared, repeats, _, _ = _shape(source)
    wanted = (size for n in (1, repeats) for size in (after[0], shared, n, *after[2:]))
    if not all(map(same, (*_shape(base), *_shape(source)), wanted)):
        return None
    with call.graph.inserting_before(call):
        return add_method(base, "squeeze", 2)


def _shape(node: fx.Node) -> Any:
    return _private.example_value(node).shape
