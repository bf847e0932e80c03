"""Compares a compiled function with eager mode."""

import copy

import kiln.torch
import torch


def compiled(function, **options):
    return torch.compile(function, backend="kiln", fullgraph=True, **options)


def in_aten():
    """What ran in ATen and why, besides the products, which go wherever they are faster."""
    ops = (entry for graph in kiln.torch.report() for entry in graph.aten_ops)
    return {op: why for op, why in ops if "vendor" not in why}


def outcome(function, inputs):
    """The outputs, the inputs afterwards, the gradients and the next random number."""
    inputs = copy.deepcopy(inputs)
    torch.manual_seed(1)
    outputs = function(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    losses = [(y * y.detach().cos()).sum() for y in outputs if y.requires_grad]
    if losses:
        sum(losses).backward()
    gradients = [getattr(x, "grad", None) for x in inputs]
    return outputs, inputs, gradients, torch.rand(1, device=outputs[0].device)


def check(function, *inputs, aten=(), using=None, **tolerances):
    actual = outcome(using or compiled(function), inputs)
    expected = outcome(function, inputs)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    assert [y.stride() for y in actual[0]] == [y.stride() for y in expected[0]]
    assert set(in_aten()) == set(aten), in_aten()


def traces():
    """How many graphs Dynamo has handed over."""
    return sum(not graph.name.endswith("backward") for graph in kiln.torch.report())


def stories():
    """Where each of their traces came from."""
    return [graph.trace for graph in kiln.torch.report() if graph.trace]
