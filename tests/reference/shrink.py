"""Cuts a failing case down to what the failure needs."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from .bounds import Undetermined
from .cases import Case
from .judge import Failure
from .ops import Fault
from .tensors import Tensor, cast

MOST_TRIES = 60


def shrink(case: Case, failure: Failure, check: Callable) -> tuple[Case, Failure]:
    tried = {case.describe()}
    while True:
        for candidate in map(_pruned, _simpler(case)):
            if len(tried) > MOST_TRIES:
                return case, failure
            if candidate.describe() in tried:
                continue
            tried.add(candidate.describe())
            try:
                outcome = check(candidate)
            except (Undetermined, Fault):
                continue
            if outcome and outcome.kind == failure.kind:
                case, failure = candidate, outcome
                break
        else:
            return case, failure


def _edited(case: Case, **parts) -> Case:
    return replace(case, graph=case.graph | parts)


def _simpler(case: Case) -> Iterator[Case]:
    yield replace(case, bind=False, layouts={}, in_place={})
    outputs = case.graph["outputs"]
    values = case.bounds()
    nodes = [node for node in case.graph["nodes"] if node["name"] in values]
    for name in outputs:
        yield _edited(case, outputs=[name])
    for name in outputs if len(outputs) > 1 else []:
        yield _edited(case, outputs=[other for other in outputs if other != name])
    for node in nodes:
        yield _edited(case, outputs=[node["name"]])
    viewed = {node["inputs"][0] for node in nodes if node["op"] == "view"}
    for node in reversed(nodes):
        if node["name"] in case.shapes.keys() - {*outputs, *viewed}:
            yield _frozen(case, node["name"], values[node["name"]])


def _frozen(case: Case, name: str, bounds) -> Case:
    """The node becomes an input."""
    with np.errstate(all="ignore"):
        tensor = Tensor(bounds.dtype, cast(bounds.data, bounds.dtype))
    entry = {"name": name, "dtype": bounds.dtype, "shape": case.shapes[name]}
    nodes = [node for node in case.graph["nodes"] if node["name"] != name]
    case = _edited(case, inputs=[*case.graph["inputs"], entry], nodes=nodes)
    return replace(case, inputs=case.inputs | {name: tensor})


def _symbols(part) -> set[str]:
    return set(re.findall(r'"(n\d+)"', json.dumps(part)))


def _bound_by(entry: dict) -> set[str]:
    return {extent for extent in entry["shape"] if isinstance(extent, str)}


def _pruned(case: Case) -> Case:
    outputs = case.graph["outputs"]
    in_place = {output: name for output, name in case.in_place.items() if output in outputs}
    live = {*outputs, *in_place.values()}
    for node in reversed(case.graph["nodes"]):
        if node["name"] in live:
            live.update(node["inputs"])
    nodes = [node for node in case.graph["nodes"] if node["name"] in live]

    # An unused input stays if it alone binds a symbol.
    inputs = list(case.graph["inputs"])
    for entry in reversed(case.graph["inputs"]):
        others = [other for other in inputs if other is not entry]
        bound = set().union(*map(_bound_by, others))
        if entry["name"] not in live and _symbols([others, nodes]) <= bound:
            inputs = others
    names = [entry["name"] for entry in inputs]
    slots = [node["slot"] + 1 for node in nodes if node["op"] == "runtime_scalar"]
    return replace(
        _edited(case, inputs=inputs, nodes=nodes),
        inputs={name: case.inputs[name] for name in names},
        scalars=case.scalars[: max(slots, default=0)],
        layouts={name: layout for name, layout in case.layouts.items() if name in names},
        in_place=in_place,
    )
