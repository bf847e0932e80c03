"""Graphs with many outputs fit every GPU. Writing a kernel's code checks it against the limits."""

import re

import ml_dtypes
import numpy as np
import pytest

import kiln

SMS = [75, 80, 86, 87, 89, 90, 100, 103, 120, 121]


def variance(x, axis):
    centred = x - x.mean(axis, keepdim=True)
    return (centred * centred).mean(axis)


def apart(function, dtype, shape, count=16):
    """Jobs with inputs of their own, which share launches."""
    g = kiln.GraphBuilder()
    for i in range(count):
        g.output(f"y{i}", function(g.input(f"x{i}", dtype, shape)))
    return g


def together(function, dtype, shape, count=32):
    """Stages of one input, which fuse."""
    g = kiln.GraphBuilder()
    x = g.input("x", dtype, shape)
    for i in range(count):
        g.output(f"y{i}", function(x.op("maximum", i)))
    return g


CASES = {
    "transposes": (apart, lambda x: x.permute([1, 0]), "f32", [256, 256]),
    "wide transposes": (apart, lambda x: x.permute([1, 0]), "c128", [256, 256]),
    "long softmaxes": (apart, lambda x: x.softmax(), "bf16", [512, 50257], 3),
    "softmaxes": (apart, lambda x: x.softmax(), "f32", [512, 12000], 4),
    "column sums": (apart, lambda x: x.sum(0), "f64", [4096, 256]),
    "sorts": (apart, lambda x: x.argsort(1), "f64", [64, 8192], 2),
    "products": (apart, lambda x: x @ x, "bf16", [1024, 1024], 2),
    "fused sums": (together, lambda x: x.cast("f64").sum(0), "bf16", [4096, 256]),
    "fused variances": (together, lambda x: variance(x, 0), "f64", [4096, 256]),
    "fused row variances": (together, lambda x: variance(x, 1), "f64", [64, 7000]),
    "fused argmaxes": (together, lambda x: x.argmax(0), "bf16", [64, 7000]),
    "fused scans": (together, lambda x: x.cumsum(0), "f64", [4096, 256]),
}


def build(name):
    shape_of_graph, *arguments = CASES[name]
    return shape_of_graph(*arguments)


def test_every_target_is_swept():
    with pytest.raises(kiln.InvalidError) as refusal:
        kiln.explain(build("transposes"), target="cuda:sm_1")
    assert [int(x) for x in re.findall(r"\d+", str(refusal.value).split("N in")[1])] == SMS


@pytest.mark.parametrize("name", CASES)
def test_every_target_can_launch(name):
    graph = build(name).to_dict()
    for sm in SMS:
        assert "__global__" in kiln.explain(graph, target=f"cuda:sm_{sm}", code=True)


@pytest.mark.parametrize("sm", [75, 90])
def test_jobs_overlay_their_shared_memory_and_keep_one_launch(sm):
    code = kiln.explain(build("transposes"), target=f"cuda:sm_{sm}", code=True)
    assert code.count("__global__") == 1


def test_thousands_of_inputs_and_scalars_stay_within_the_parameters():
    g = kiln.GraphBuilder()
    g.output("y", g.concat([g.input(f"x{i}", "f32", [4]) * g.scalar(i) for i in range(4200)], 0))
    code = kiln.explain(g, target="cuda:sm_75", code=True)
    assert max(line.count("u64 a") for line in code.splitlines()) * 8 <= 32764


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", ["cuda", "cuda:sm_75"])
def test_they_agree_with_the_host(gpu, name, target):
    _, _, dtype, shape, *_ = CASES[name]
    dtype = {"bf16": ml_dtypes.bfloat16, "c128": complex}.get(dtype) or f"float{dtype[1:]}"
    host, device = kiln.compile(build(name)), kiln.compile(build(name), target=target)
    rng = np.random.default_rng(0)
    inputs = [rng.uniform(0, 40, shape).astype(dtype) for _ in host.input_names]
    for got, wanted in zip(device(*map(kiln.to_gpu, inputs)), host(*inputs), strict=True):
        np.testing.assert_allclose(
            kiln.to_numpy(got).astype(complex), wanted.astype(complex), rtol=1e-2, atol=1e-30
        )
