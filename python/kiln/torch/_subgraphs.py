"""Compiles the bodies of control flow and of nested regions, each as a program of its own."""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx

from kiln.torch import _private
from kiln.torch._program import Program

# These call a body on tensors like those that it was traced with. `associative_scan` does not.
_NAMES = "cond invoke_subgraph map_impl scan while_loop while_loop_stack_output"
_CALLERS = frozenset(f"higher_order.{name}" for name in _NAMES.split())


class Body:
    """Stands where the FX graph did."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def __call__(self, *inputs: Any) -> Any:
        return self._program(list(inputs))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._program.post_compile()  # One from a file of `aot_compile` has no kernels yet.


def compile_bodies(module: fx.GraphModule, plan: Callable[[fx.GraphModule], Program]) -> None:
    bodies: dict[fx.GraphModule, Body] = {}
    for node in module.graph.find_nodes(op="get_attr"):
        graph = operator.attrgetter(node.target)(module)
        if isinstance(graph, fx.GraphModule) and all(map(_calls_a_body, node.users)):
            if graph not in bodies:
                bodies[graph] = Body(plan(graph))
            # Under a new name, since a module takes only another module in a module's place.
            node.target = f"body_of_{node.name}"
            setattr(module, node.target, bodies[graph])


def _calls_a_body(node: fx.Node) -> bool:
    return _private.is_higher_order(node.target) and _private.name_of(node.target) in _CALLERS
