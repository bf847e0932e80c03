"""Walks a graph node by node.

The walk is the same for plain tensors and for bounds on them: `apply` computes one node.
"""

from collections.abc import Callable

import numpy as np

from . import ops
from .ops import Launch
from .tensors import INTEGERS, Tensor, cast


def apply_rounded(node: dict, operands: list[Tensor], launch: Launch, in_scan: bool) -> Tensor:
    result = ops.evaluate(node, operands, launch)
    if result.dtype in INTEGERS:
        return result
    return Tensor(result.dtype, cast(result.data, result.dtype))


class Interpreter:
    def __init__(self, launch: Launch, apply: Callable = apply_rounded) -> None:
        self.launch = launch
        self.apply = apply
        self.values = {}
        self._body = {}  # The nodes that wait for a scan, by name.
        self._slots = {}

    def add(self, node: dict) -> None:
        """Evaluates the next node, unless it belongs to a scan's body."""
        name, operands = node["name"], node.get("inputs", [])
        with np.errstate(all="ignore"):
            if node["op"] == "scan":
                self._slots[name] = self._scan(node)
                self.values[name] = self._slots[name][node.get("emit") == "final"]
            elif node["op"] == "view":
                self.values[name] = self._slots[operands[0]][node["slot"]]
            elif node["op"] == "scan_placeholder" or any(x in self._body for x in operands):
                self._body[name] = node
            else:
                arguments = [self.values[x] for x in operands]
                self.values[name] = self.apply(node, arguments, self.launch, False)

    def _body_of(self, roots: list[str]) -> list[dict]:
        needed = set(roots)
        for node in reversed(self._body.values()):
            if node["name"] in needed:
                needed.update(node.get("inputs", []))
        return [node for node in self._body.values() if node["name"] in needed]

    def _step(self, body: list[dict], carry, rows: list) -> dict:
        values = dict(self.values)
        for node in body:
            if node["op"] != "scan_placeholder":
                arguments = [values[x] for x in node["inputs"]]
                values[node["name"]] = self.apply(node, arguments, self.launch, True)
            elif node["role"] == "carry":
                values[node["name"]] = carry
            else:
                values[node["name"]] = rows[node.get("index", 0)]
        return values

    def _scan(self, node: dict) -> tuple:
        carry, *xs = (self.values[x] for x in node["inputs"][: 1 + node["n_xs"]])
        results = node["inputs"][-3 if node.get("early_exit") else -2 :]
        following, y, *stop = results
        body, bound = self._body_of(results), self.launch.extent(node["bound"])
        move, ys = carry.move, []
        for step in range(bound):
            values = self._step(body, carry, [move(lambda x, t=step: x[t], x) for x in xs])
            carry = values[following]
            ys.append(values[y])
            if stop and values[stop[0]].data.item():
                break
        # With no step at all, one on blank rows tells y's type.
        blanks = [move(lambda x: np.zeros(x.shape[1:], x.dtype), x) for x in xs]
        blank = move(np.zeros_like, ys[0] if ys else self._step(body, carry, blanks)[y])
        ys += [blank] * (bound + 1 - len(ys))
        return move(lambda *rows: np.stack(rows)[:bound], *ys), carry


def launch_of(graph: dict, inputs: dict, scalars: list) -> Launch:
    symbols = {
        extent: size
        for entry in graph["inputs"]
        for extent, size in zip(entry["shape"], inputs[entry["name"]].shape, strict=True)
        if isinstance(extent, str)
    }
    return Launch(symbols, scalars)


def interpret(graph: dict, inputs: dict, scalars: list, apply: Callable = apply_rounded) -> dict:
    """Every value outside a scan's body, by name."""
    interpreter = Interpreter(launch_of(graph, inputs, scalars), apply)
    interpreter.values.update(inputs)
    for node in graph["nodes"]:
        interpreter.add(node)
    return interpreter.values
