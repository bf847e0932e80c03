"""Makes the streams and events inside a compiled function barriers.

A trace moves writes to its end, drops switches of stream, and lets kernels gather ops from either
side of an event. So such a graph is cut into pieces that are compiled apart, and the switches and
events run between them as they do in eager mode.
"""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.fx.passes.split_module import split_module

from kiln.torch import _private

_WAITS = (torch.accelerator.synchronize, torch.cuda.synchronize)


def uses_streams(module: fx.GraphModule) -> bool:
    nodes = (node for part in _graphs(module) for node in part.graph.nodes)
    return any(_is_barrier(x) or _private.stream_number(x) is not None for x in nodes)


def split_at_barriers(module: fx.GraphModule, backend: Callable[..., Any]) -> fx.GraphModule:
    subgraphs = {x: part for x, part in module.named_children() if isinstance(part, fx.GraphModule)}
    ordered = {name for name, part in subgraphs.items() if uses_streams(part)}
    for name in ordered:
        setattr(module, name, split_at_barriers(subgraphs[name], backend))

    def kind_of(node: fx.Node) -> tuple[bool, int | None]:
        calls_ordered = any(
            x.op == "get_attr" and x.target in ordered for x in node.all_input_nodes
        )
        is_eager = _is_barrier(node) or _is_handle(node) or calls_ordered
        return is_eager, _private.stream_number(node)

    calls = (node for node in module.graph.nodes if node.op.startswith("call_"))
    runs = [(kind, list(nodes)) for kind, nodes in itertools.groupby(calls, kind_of)]
    numbers = {node: number for number, (_, nodes) in enumerate(runs) for node in nodes}
    whole = split_module(module, module, numbers.__getitem__, keep_original_order=True)
    for number, ((is_eager, stream), _) in enumerate(runs):
        piece = whole.get_submodule(f"submod_{number}").forward
        run = piece if is_eager else torch.compile(piece, backend=backend)
        setattr(whole, f"submod_{number}", _Piece(run, stream))

    # Memory that one stream frees may still be in use on another, so nothing is freed early.
    output = whole.graph.output_node()
    values = [node for node in whole.graph.nodes if node is not output]
    with whole.graph.inserting_before(output):
        whole.graph.call_function(len, (values,))
    whole.recompile()
    return whole


class _Piece(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, run: Callable[..., Any], stream: int | None) -> None:
        super().__init__()
        self._run, self._stream = run, stream

    def forward(self, *arguments: Any) -> Any:
        with _private.on_stream(self._stream), _private.keeping_streams():
            return self._run(*arguments)


def _graphs(module: fx.GraphModule) -> list[fx.GraphModule]:
    return [part for part in module.modules() if isinstance(part, fx.GraphModule)]


def _is_handle(node: fx.Node) -> bool:
    return isinstance(_private.example_value(node), torch.Stream | torch.Event)


def _is_barrier(node: fx.Node) -> bool:
    if _private.is_op(node.target):
        return _private.namespace_of(node.target) == "streams"
    return node.op != "output" and (
        node.target in _WAITS or any(map(_is_handle, node.all_input_nodes))
    )
