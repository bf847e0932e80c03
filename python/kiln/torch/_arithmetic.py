"""Checks PyTorch's formulas for the integers that a function works out against Python's values.

A trace uses the formulas, which PyTorch simplifies by rules that do not always hold. It takes
`n * 0.1 * 3` for `n * 0.30000000000000004`, and `n // 2 // -3` for `n // -6`.
"""

import operator

import torch
from torch import fx

from kiln.torch import _private
from kiln.torch._assumptions import Assumption
from kiln.torch._runtime import GLOBALS
from kiln.torch._sizes import SYMBOLIC, expression, surely, symbols_of


def exact_arithmetic(module: fx.GraphModule) -> Assumption | None:
    """Takes Dynamo's graph, which has the function's own arithmetic."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in module.graph.nodes:
        if node.op == "placeholder":
            copies[node] = graph.placeholder(node.name)
        elif _is_number(node) and all(x in copies for x in node.all_input_nodes):
            copies[node] = graph.node_copy(node, copies.__getitem__)
    numbers = {x: _private.example_value(x) for x in copies if _is_number(x)}
    sources = {expression(number): x for x, number in reversed(numbers.items())}
    doubtful = [
        x for x, n in numbers.items() if _is_doubtful(x) and symbols_of([n]) <= sources.keys()
    ]
    if not doubtful:
        return None
    symbols = list(symbols_of(numbers[x] for x in doubtful))
    graph.output(([copies[sources[x]] for x in symbols], [copies[x] for x in doubtful]))
    graph.eliminate_dead_code()
    in_python = fx.GraphModule({}, graph).forward
    formulas = (_private.python_code(expression(numbers[x])) for x in doubtful)
    as_traced = eval(f"lambda {', '.join(map(str, symbols))}: [{', '.join(formulas)}]", {**GLOBALS})

    def holds(*arguments: object) -> bool:
        given, results = in_python(*arguments)
        return bool(results == as_traced(*given))

    return Assumption(holds, "PyTorch's formula for a size or an integer gives another value")


def _is_number(node: fx.Node) -> bool:
    """One that depends on data has no hint, and reading it would wait for the GPU."""
    value = _private.example_value(node)
    return isinstance(value, SYMBOLIC) and value.node.hint is not None


def _is_doubtful(node: fx.Node) -> bool:
    """An integer that comes from a float, or from dividing by what may be negative."""
    operands = fx.map_arg(node.args, _private.example_value)
    if isinstance(_private.example_value(node), torch.SymFloat):
        return False
    if any(isinstance(x, float | torch.SymFloat) for x in operands):
        return True
    return node.target in (operator.floordiv, operator.mod) and not surely(operands[1] > 0)
