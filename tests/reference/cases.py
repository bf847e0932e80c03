"""A random graph with its inputs and a way to launch it. A seed always gives the same case."""

import json
import math
from dataclasses import dataclass, field

from .bounds import Bounds, apply_bounded
from .draft import MOST_ELEMENTS, Draft, to_json
from .interpreter import interpret, launch_of
from .steps import MEDIUM, SMALL, STEPS, some_dtype
from .tensors import Tensor

LARGE = [512, 1023, 1024, 1025, 2048, 4095, 4096, 4097]
HUGE = [16383, 16384, 16385, 32768, 65537, 131072 + 8, 300001]
LAYOUTS = ["transposed", "every_other", "padded_rows", "misaligned", "broadcast"]


@dataclass(frozen=True)
class Case:
    graph: dict
    inputs: dict[str, Tensor]
    scalars: list
    shapes: dict[str, list]  # Of each value, as extents.
    bind: bool = False  # Whether the kernel is specialised to the inputs' extents.
    layouts: dict[str, str] = field(default_factory=dict)  # Of the inputs that are not dense.
    in_place: dict[str, str] = field(default_factory=dict)  # The input that an output overwrites.
    hints: dict[str, int] = field(default_factory=dict)

    def bounds(self) -> dict[str, Bounds]:
        inputs = {name: Bounds.exactly(x) for name, x in self.inputs.items()}
        return interpret(self.graph, inputs, self.scalars, apply_bounded)

    def hinted_graph(self) -> dict:
        extents = [extent for entry in self.graph["inputs"] for extent in entry["shape"]]
        return self.graph | {"hints": {x: n for x, n in self.hints.items() if x in extents}}

    def graph_text(self) -> str:
        lists = {key: ",\n  ".join(map(json.dumps, value)) for key, value in self.graph.items()}
        return "{" + ",\n ".join(f'"{key}": [{text}]' for key, text in lists.items()) + "}"

    def describe(self) -> str:
        symbols = launch_of(self.graph, self.inputs, self.scalars).symbols
        facts = {"symbols": symbols, "scalars": self.scalars, "bind": self.bind}
        facts |= {"layouts": self.layouts, "in place": self.in_place, "hints": self.hints}
        lines = [f"{key}: {value}" for key, value in facts.items() if value]
        return "\n".join([*lines, self.graph_text()])


def _first_sizes(d: Draft) -> list[int]:
    rank = d.pick([0] + [1, 2, 2, 2, 3, 3, 4] * 6)
    pools = d.pick(
        [[]] * 3 + [[MEDIUM]] * 3 + [[MEDIUM, MEDIUM]] * 3 + [[LARGE], [LARGE, MEDIUM], [HUGE]] * 2
    )
    sizes = [d.pick(pool) for pool in (pools + [SMALL] * rank)[:rank]]
    while math.prod(sizes) > MOST_ELEMENTS * 0.7:
        sizes[max(axis for axis, n in enumerate(sizes) if n > 1)] //= 2
    if sizes and d.chance(0.03):
        sizes[-1] = 0
    d.random.shuffle(sizes)
    return sizes


def _grow(d: Draft, count: int, steps: dict) -> None:
    latest = d.values[0]
    for step in d.random.choices(list(steps), list(steps.values()), k=4 * count):
        result = d.attempt(step, latest if d.chance(0.75) else d.pick(d.values))
        if result:
            latest, count = result, count - 1
        if count == 0:
            return


def random_case(seed: int, steps: dict = STEPS) -> Case:
    d = Draft(seed)
    sizes = _first_sizes(d)
    d.input(some_dtype(d), [d.extent(size) for size in sizes])
    _grow(d, d.random.randint(1, 10 if math.prod(sizes) < 50_000 else 5), steps)

    read = {name for node in d.nodes for name in node["inputs"]}
    outputs = [
        v for v in d.values if (v.name not in read and v not in d.inputs) or d.chance(0.07)
    ] or d.values[-1:]
    layouts = {x.name: d.pick(LAYOUTS) for x in d.inputs if d.chance(0.12)}
    free, in_place = [x for x in d.inputs if x.name not in layouts], {}
    for y in outputs if d.chance(0.2) else []:
        if x := next((x for x in free if (x.dtype, x.shape) == (y.dtype, y.shape)), None):
            in_place[y.name] = x.name
            free.remove(x)

    graph = {
        "inputs": [{"name": x.name, "dtype": x.dtype, "shape": to_json(x.shape)} for x in d.inputs],
        "nodes": d.nodes,
        "outputs": [y.name for y in outputs],
    }
    inputs = {x.name: Tensor(x.dtype, d.interpreter.values[x.name].low) for x in d.inputs}
    shapes = {v.name: to_json(v.shape) for v in d.values}
    bind, sizes = d.chance(0.15), d.launch.symbols if d.chance(0.5) else {}
    # Most hints are right, so that their variant runs.
    hints = {x: max(n, 1) if d.chance(0.9) else d.pick([2, 48, 3000]) for x, n in sizes.items()}
    return Case(graph, inputs, d.launch.scalars, shapes, bind, layouts, in_place, hints)
