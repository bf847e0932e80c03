"""Runs CUDA schedules on the CPU, on NumPy arrays. See docs/simulator.md."""

import numpy as np
from _kiln_simulator import Simulation, Unsupported, Violation

import kiln
from kiln import _kiln, _source
from tests.reference.tensors import STORAGE

__all__ = ["Kernel", "Unsupported", "Violation", "compile", "compile_batch", "explain"]

PREFIX = "simulated:"
POISON = 0xFF


class Kernel:
    """What tests use of `kiln.Kernel`. A launch runs to its end, and raises a fault at once.

    With a `seed`, the schedules are drawn at random from the candidates.
    """

    def __init__(self, graph, target, inputs=None, seed=None):
        self.target, self._seed = target, seed
        self._source = _source.read(graph)
        self._bind = inputs is not None
        self._layouts = []
        first = self._schedule(None if inputs is None else [_readable(x) for x in inputs])
        self.input_names, self.output_names = first.input_names, first.output_names
        self.schedules = first.schedules

    def __call__(self, *arrays, scalars=None, out=None):
        arrays = [_readable(x) for x in arrays]
        inputs = _tensors(arrays)
        scalars = [_number(x) for x in (() if scalars is None else scalars)]
        for simulation in self._layouts:
            if types := simulation.output_types(inputs, scalars):
                break
        else:
            simulation = self._schedule(arrays)
            types = simulation.output_types(inputs, scalars)
        if out is None:
            out = [_poisoned(dtype, shape) for dtype, shape in types]
        outputs = tuple(out) if isinstance(out, list | tuple) else (out,)
        self._launch(simulation, arrays, outputs, scalars)
        return outputs

    def check(self):
        """No launch is ever pending."""

    def _launch(self, simulation, inputs, outputs, scalars):
        simulation.launch(_tensors(inputs), _tensors(outputs), scalars)

    def _schedule(self, examples):
        simulation = Simulation(
            self._source.data,
            self._source.is_region,
            None if examples is None else _tensors(examples),
            self._bind,
            _real(self.target),
            self._seed,
        )
        self._layouts.append(simulation)
        return simulation


def compile(graph, target=None, inputs=None, **options):
    """`kiln.compile`, which here also takes a target such as "simulated:sm_90"."""
    if str(target).startswith(PREFIX):
        return Kernel(graph, target, inputs)
    return _compile(graph, target, inputs, **options)


def compile_batch(graphs, target, inputs):
    return [compile(graph, target, x) for graph, x in zip(graphs, inputs, strict=True)]


def explain(graph, target=None, inputs=None, **options):
    return _explain(graph, target and _real(target), inputs, **options)


_compile, _explain = kiln.compile, kiln.explain  # Tests put this module's in their place.


def _real(target):
    return target.replace(PREFIX, "cuda:")


def _readable(x):
    x = np.asarray(x)
    return x.copy() if any(stride < 0 or stride % x.itemsize for stride in x.strides) else x


def _tensors(arrays):
    described = _kiln.describe(tuple(arrays))
    return [
        (x.ctypes.data, about["dtype"], about["shape"], about["strides"])
        for x, about in zip(arrays, described, strict=True)
    ]


def _number(x):
    if isinstance(x, str):
        return int(x) if x.removeprefix("-").isdigit() and x != "-0" else float(x)
    return x.item() if isinstance(x, np.generic) else x


def _poisoned(dtype, shape):
    array = np.empty(shape, STORAGE[dtype])
    array.reshape(-1).view(np.uint8).fill(POISON)
    return array
