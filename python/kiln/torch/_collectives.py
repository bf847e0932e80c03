"""Lets work overlap a collective, as it does in eager mode."""

from torch import fx

from kiln.torch import _private
from kiln.torch._table import is_view


def wait_late(graph: fx.Graph) -> None:
    """A trace may wait at once, where eager mode waits at the first use that is not a view."""
    for wait in [node for node in graph.nodes if _private.is_wait(node)]:
        moved, uses, stack = [], list[fx.Node](), [wait]
        while stack:
            moved.append(node := stack.pop())
            for user in node.users:
                (stack if is_view(user) and user.args[0] is node else uses).append(user)
        # The collective may still be reading what a write would change.
        writes = (node for node in graph.nodes if wait < node and _private.may_write(node))
        first = min([*uses, next(writes, graph.output_node())])
        for node in sorted(x for x in set(moved) if x < first):
            first.prepend(node)
