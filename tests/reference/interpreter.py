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
                self.values[name] = self._slots[name][
                    node.get("n_ys", 1) * (node.get("emit") == "final")
                ]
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

    def _step(self, body: list[dict], carries: list, rows: list) -> dict:
        values = dict(self.values)
        for node in body:
            if node["op"] != "scan_placeholder":
                arguments = [values[x] for x in node["inputs"]]
                values[node["name"]] = self.apply(node, arguments, self.launch, True)
            else:
                given = carries if node["role"] == "carry" else rows
                values[node["name"]] = given[node.get("index", 0)]
        return values

    def _scan(self, node: dict) -> list:
        names, count, axis = node["inputs"], node.get("n_carries", 1), node.get("axis", 0)
        carries = [self.values[x] for x in names[:count]]
        xs = [self.values[x] for x in names[count : count + node["n_xs"]]]
        y_count = node.get("n_ys", 1)
        results = names[-(count + y_count + node.get("early_exit", False)) :]
        nexts, ys, stop = results[:count], results[count:][:y_count], results[count + y_count :]
        body, bound = self._body_of(results), self.launch.extent(node["bound"])
        move, taken = carries[0].move, {}
        for step in range(bound)[:: -1 if node.get("reverse") else 1]:
            rows = [move(lambda x, t=step: np.moveaxis(x, axis, 0)[t], x) for x in xs]
            values = self._step(body, carries, rows)
            carries, taken[step] = [values[x] for x in nexts], [values[y] for y in ys]
            if stop and values[stop[0]].data.item():
                break
        if taken:
            samples = next(iter(taken.values()))
        else:  # A step on blank rows tells the ys' types.
            rows = [move(lambda x: np.zeros_like(x, shape=_without(x.shape, axis)), x) for x in xs]
            samples = list(map(self._step(body, carries, rows).get, ys))
        blanks = [move(np.zeros_like, y) for y in samples]
        by_y = zip(*(taken.get(step, blanks) for step in range(bound + 1)), strict=True)
        stacks = [move(lambda *y: np.moveaxis(np.stack(y)[:bound], 0, axis), *y) for y in by_y]
        return stacks + carries


def _without(shape: tuple, axis: int) -> list[int]:
    return np.delete(shape, axis).tolist()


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
