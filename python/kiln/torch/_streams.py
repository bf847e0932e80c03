"""Makes the streams and events inside a compiled function barriers.

A trace moves writes to its end, drops switches of stream, and lets kernels gather ops from either
side of an event. So such a graph is cut into pieces that are compiled apart, and the switches and
events run between them as they do in eager mode.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from kiln.torch import _private
from kiln.torch._sizes import SYMBOLIC

_WAITS = (torch.accelerator.synchronize, torch.cuda.synchronize)


class _Piece(NamedTuple):
    run: Callable[..., Any]
    stream: int | None
    inputs: list[fx.Node]
    outputs: list[fx.Node]


def uses_streams(module: fx.GraphModule) -> bool:
    parts = (part for part in module.modules() if isinstance(part, fx.GraphModule))
    nodes = (node for part in parts for node in part.graph.nodes)
    return any(_is_barrier(x) or _private.stream_number(x) is not None for x in nodes)


def split_at_barriers(module: fx.GraphModule, backend: Callable[..., Any]) -> Callable[..., Any]:
    """A function that does what the module does, piece by piece."""
    if any(uses_streams(part) for part in module.children() if isinstance(part, fx.GraphModule)):
        # Such a body may run in the backward pass, when Dynamo no longer knows its streams.
        why = "kiln leaves to eager mode a function with streams in a checkpoint or other subgraph"
        warnings.warn(why, stacklevel=1)
        raise _private.SkipFrame(why)

    def kind_of(node: fx.Node) -> tuple[bool, int | None]:
        return _is_barrier(node) or _is_switch(node), _private.stream_number(node)

    pieces, output = [], module.graph.output_node()
    calls = (node for node in module.graph.nodes if node.op.startswith("call_"))
    for (is_eager, stream), nodes in itertools.groupby(calls, kind_of):
        part, inputs, outputs = _extract(module, list(nodes))
        pieces.append(
            _Piece(part if is_eager else _compiled(part, backend), stream, inputs, outputs)
        )
    last, results, _ = _extract(module, [output])
    placeholders = module.graph.find_nodes(op="placeholder")

    def run_pieces(*arguments: Any) -> Any:
        # Memory that one stream frees may still be in use on another, so all values stay.
        values = dict(zip(placeholders, arguments, strict=True))
        for run, stream, inputs, outputs in pieces:
            with _private.on_stream(stream):
                values.update(zip(outputs, run(*map(values.get, inputs)), strict=True))
        return last(*map(values.get, results))

    return run_pieces


def _compiled(part: fx.GraphModule, backend: Callable[..., Any]) -> Callable[..., Any]:
    @functools.cache
    def at_first_call() -> Any:
        part.recompile()  # Dynamo passes over code that was made while it compiled.
        return torch.compile(part, backend=backend)

    return lambda *arguments: _private.call_nested(at_first_call(), *arguments)


def _extract(
    module: fx.GraphModule, nodes: Sequence[fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """The nodes as a module of their own, with the nodes that it takes and those that it gives."""
    graph, inside = fx.Graph(), set(nodes)
    used = dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in inside)
    inputs = [x for x in used if x.op != "get_attr"]
    copies = {x: graph.placeholder(x.name) for x in inputs}
    for node in (*(x for x in used if x.op == "get_attr"), *nodes):
        copies[node] = graph.node_copy(node, copies.__getitem__)
        copies[node].meta = {}  # Dynamo would carry the stream over into the new trace.
    outputs = [node for node in nodes if not inside.issuperset(node.users)]
    if nodes[-1].op != "output":
        graph.output(tuple(copies[node] for node in outputs))
    return fx.GraphModule(module, graph), inputs, outputs


def _is_barrier(node: fx.Node) -> bool:
    if _private.is_op(node.target):
        return _private.namespace_of(node.target) == "streams"
    operands = map(_private.example_value, node.all_input_nodes if node.op != "output" else ())
    return node.target in _WAITS or any(isinstance(x, torch.Stream | torch.Event) for x in operands)


def _is_switch(node: fx.Node) -> bool:
    """A call that touches no data, such as the start of an autocast, may outlast its piece."""
    values = map(_private.example_value, (node, *node.all_input_nodes))
    return not any(isinstance(x, (torch.Tensor, tuple, list, *SYMBOLIC)) for x in values)
