"""Damages stored traces at random, and has the backend start from them.

python torch_trace_fuzzer.py FIRST:LAST

A damaged trace may be a miss, or give wrong numbers or an error when it runs. It must not fail the
compile, crash, import a module, or get text of its own into generated source.
"""

import contextlib
import copy
import json
import random
import sys
import warnings
import zlib
from collections import Counter
from unittest import mock

import kiln.torch
import torch
import torch.nn.functional as F
from kiln.torch import _trace_cache

# Were any of these run as code, it would import a module that nothing else does.
CANARY = "this"
INTRUDERS = [
    "__import__('this')", "0]; import this #", "x\nimport this", "') or __import__('this') or ('",
    '" + __import__("this") + "', "{0.__class__}", "this", "this.s", "__class__", "lambda",
]  # fmt: skip
ODDITIES = [None, True, 0, 1, -1, 2, 7, 1000, -(2**63), 2**64, 0.5, float("nan"), "", [], {}]


def function(x, count, n):
    count += 1
    y = F.dropout(x[:, 1:].t() * torch.tensor([1.0, 2.0, 3.0]), 0.5).cumprod(0)
    return y[: n // 2].softmax(0), x.t(), y > 0


def arguments():
    x = torch.randn(3, 9, requires_grad=True)
    torch._dynamo.maybe_mark_dynamic(x, 1)
    return x, torch.zeros(2), 6


class FakeStore(contextlib.nullcontext):
    origin, trouble = "disk", ""

    def __init__(self, trace):
        super().__init__(self)
        self.trace = trace

    def put(self, trace):
        self.written = trace


def places(tree):
    """Each value's container and position."""
    for place in tree if isinstance(tree, dict) else range(len(tree)):
        yield tree, place
        if isinstance(tree[place], list | dict):
            yield from places(tree[place])


def damaged(trace, rng):
    if rng.random() < 0.05:
        cut = rng.randrange(len(trace))
        return trace[:cut] + rng.randbytes(rng.randrange(3)) + trace[cut + rng.randrange(1, 99) :]
    tree = json.loads(zlib.decompress(trace))
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        everywhere = list(places(tree))
        (holder, place), (other, there) = rng.choices(everywhere, k=2)
        alike = [x[i] for x, i in everywhere if type(x[i]) is type(holder[place])]
        match rng.randrange(6):
            case 0:
                holder[place] = rng.choice(INTRUDERS)
            case 1:
                holder[place] = copy.deepcopy(rng.choice(ODDITIES))
            case 2:
                holder[place] = copy.deepcopy(other[there])
            case 3 if isinstance(holder, dict):
                holder[rng.choice(INTRUDERS)] = holder.pop(place)
            case 3:
                del holder[place]
            case _:
                holder[place] = copy.deepcopy(rng.choice(alike))
    return zlib.compress(json.dumps(tree).encode())


class Missed(Exception):
    pass


def fuzz(seeds):
    """Counts the outcomes. One compile by Dynamo serves all the seeds."""
    outcomes, loaded = Counter(), []

    def backend(module, inputs):
        store = FakeStore(None)
        with mock.patch.object(kiln._trace_store, "claim", return_value=store):
            compiled = kiln.torch.backend(module, inputs)
        key = _trace_cache.key_of(module, inputs)
        tree = json.loads(zlib.decompress(store.written))
        tree["key"] = _trace_cache.digest([key.parts, 0])
        trace = zlib.compress(json.dumps(tree).encode())
        for seed in seeds:
            stores = [FakeStore(damaged(trace, random.Random(seed))), FakeStore(None)]
            with (
                mock.patch.object(kiln._trace_store, "claim", side_effect=[*stores, stores[1]]),
                mock.patch.object(_trace_cache, "key_of", return_value=key),
                mock.patch.object(_trace_cache, "_trace", side_effect=Missed),
            ):
                try:
                    loaded.append(kiln.torch.backend(module, inputs))
                except Missed:
                    outcomes["missed"] += 1
                except BaseException as error:
                    error.add_note(f"with seed {seed}")
                    raise

        def run(*values):
            for each in loaded:
                try:
                    results = each(*copy.deepcopy(values))
                    results[0].sum().backward()
                    outcomes["ran"] += 1
                except Exception:
                    outcomes["failed as it ran"] += 1
            return compiled(*values)

        return run

    with warnings.catch_warnings(action="ignore"):
        torch.compile(function, backend=backend, fullgraph=True)(*arguments())
    assert CANARY not in sys.modules
    return outcomes


if __name__ == "__main__":
    print(dict(fuzz(range(*map(int, sys.argv[1].split(":"))))))
