"""Which tensors Dynamo's graph may write. Unlike AOTAutograd's, its writes are still in place."""

from torch import fx

from kiln.torch import _private
from kiln.torch._aliasing import dense_storage


class Written:
    """Holds a node if the graph may write its storage, at any point and through any view."""

    def __init__(self, graph: fx.Graph) -> None:
        stored = (node for node in graph.nodes if example_storage(node) is not None)
        self._storages = {example_storage(x) for x in stored if _private.may_be_written(x)}

    def __contains__(self, node: fx.Node) -> bool:
        return example_storage(node) in self._storages


def example_storage(node: fx.Node) -> int | None:
    return dense_storage(_private.unwrapped(_private.example_value(node)))
