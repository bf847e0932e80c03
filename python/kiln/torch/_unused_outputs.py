"""Keeps an output that the loss does not use out of the gradients, as in eager mode.

PyTorch gives the backward pass zeros as such an output's tangent. Zero times an infinite slope is
NaN, and an optimizer tells a gradient of zeros from none. So a term counts only while an output
that it comes from is used.
"""

import torch
from torch import fx

from kiln.torch import _private
from kiln.torch._gates import Gates, Outputs
from kiln.torch._placement import fake, storage_of
from kiln.torch._rewrites import add_node

aten = torch.ops.aten

_OTHER = -1  # Any source of a tangent besides an output. It always counts as used.
_SUMS = (aten.add.Tensor, aten.cat.default)  # How autograd joins the terms of a gradient.
_ZEROS = (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)


def add_gates(graph: fx.Graph) -> Gates:
    """Gates a backward pass wherever terms from different outputs meet."""
    gates, output = Gates(), graph.output_node()
    placeholders = graph.find_nodes(op="placeholder")
    tangents = {x: _private.output_of(x, _OTHER) for x in placeholders if _private.is_tangent(x)}
    gates.outputs = sorted({*tangents.values()} - {_OTHER})
    places = {position: placeholders.index(x) for x, position in tangents.items()}
    if 1 < len(gates.outputs) == len(tangents):
        gates.places = [places[position] for position in gates.outputs]
    zeros = {storage_of(x) for x in graph.nodes if x.target in _ZEROS} - {None}
    zeros_if_unused = {None, *map(storage_of, tangents)}
    sources: dict[fx.Node, Outputs] = {}
    flags: dict[Outputs, fx.Node] = {}

    def gate(term: fx.Node, user: fx.Node) -> None:
        if storage_of(term) in zeros_if_unused:
            return
        if sources[term] not in flags:
            with graph.inserting_after(placeholders[-1]):
                flag = flags[sources[term]] = graph.placeholder(f"is_used_{len(flags)}")
            flag.meta["val"] = fake(term).new_empty((), dtype=torch.bool, device="cpu")
            placeholders.append(flag)
        with graph.inserting_before(user):
            zero = add_node(term, aten.new_zeros.default, term, [])
            gated = add_node(term, aten.where.self, flags[sources[term]], term, zero)
        sources[gated] = sources[term]
        user.replace_input_with(term, gated)

    for node in list(graph.nodes):
        is_size = isinstance(fake(node), torch.SymInt)
        terms = [] if is_size or node is output else node.all_input_nodes
        own = [tangents[node]] if node in tangents else []
        sources[node] = frozenset(own).union(*(sources[x] for x in terms))
        if node.target not in _SUMS or not sources[node]:
            continue
        # A custom function may make a gradient from no tangent, as for an auxiliary loss.
        if not all(sources[x] or storage_of(x) in zeros for x in terms):
            sources[node] |= {_OTHER}
        for term in terms:
            if sources[term] and _OTHER not in sources[term] and sources[term] != sources[node]:
                gate(term, node)
    for position, is_plain in enumerate(_private.are_plain_gradients(graph)):
        gradient = output.args[0][position]
        is_optional = is_plain and gradient is not None and sources[gradient]
        gates.gradients.append(sources[gradient] if is_optional else frozenset([_OTHER]))
    gates.flags = list(flags)
    return gates
