"""`interpolate` runs in kiln, forward and backward, and neither pass scatters."""

import json
import os
import random
from functools import partial

import pytest

torch = pytest.importorskip("torch")

import kiln.torch  # noqa: E402
from torch._dynamo.backends.common import aot_autograd  # noqa: E402
from torch_checks import check, compiled, in_aten, outcome, traces  # noqa: E402

F = torch.nn.functional

RANKS = {
    "nearest": (1, 2, 2, 3),
    "nearest-exact": (1, 2, 2, 3),
    "linear": (1,),
    "bilinear": (2,),
    "trilinear": (3,),
    "bicubic": (2,),
}
FACTORS = (0.25, 0.3, 0.5, 2 / 3, 0.75, 1, 1.5, 1.5, 1.7, 2, 2, 3, 4, 5.5)
LAYOUTS = {4: torch.channels_last, 5: torch.channels_last_3d}


def image(device, *shape, channels_last=False, dtype=torch.float32):
    x = torch.randn(shape, device=device, dtype=dtype)
    layout = LAYOUTS.get(x.dim()) if channels_last else None
    return x.contiguous(memory_format=layout or torch.contiguous_format).requires_grad_()


def random_resize(rng, device, mode):
    rank, options = rng.choice(RANKS[mode]), {"mode": mode}
    if rng.random() < 0.5:
        sides = [rng.randint(4, 40 // rank) for _ in range(rank)]
        options["scale_factor"] = [rng.choice(FACTORS) for _ in sides]
    else:
        sides = [rng.randint(1, 40 // rank) for _ in range(rank)]
        options["size"] = [rng.choice((1, n, 2 * n - 1, 2 * n, rng.randint(2, 30))) for n in sides]
    if "nearest" not in mode:
        options["align_corners"] = rng.random() < 0.3
    x = image(device, 2, rng.choice((9, 16)), *sides, channels_last=rng.random() < 0.4)
    return partial(F.interpolate, **options), x


def ops_sent():
    graphs = (json.loads(graph) for entry in kiln.torch.report() for graph in entry.graphs)
    return {node["op"] for graph in graphs for node in graph["nodes"]}


def check_resizes(resizes, images, tolerance=1e-5):
    def function(*images):
        return tuple(resize(x) for resize, x in zip(resizes, images, strict=True))

    actual = outcome(compiled(function), images)
    # On a GPU, ATen's gradient of the nearest modes does not always match its own forward pass.
    expected = outcome(function, [x.detach().cpu().requires_grad_() for x in images])
    for part in (0, 2):
        for resize, x, got, want in zip(resizes, images, actual[part], expected[part], strict=True):
            is_close = (got.cpu() - want).abs().max() <= tolerance * want.abs().max().clamp(min=1)
            assert got.shape == want.shape and is_close, (part, resize, x.shape, x.stride())
    for got, want in zip(actual[0], function(*images), strict=True):
        assert want.stride() == got.stride()
    assert not in_aten()
    assert not ops_sent() & {"index_add", "scatter", "scatter_add"}


@pytest.mark.parametrize("seed", range(int(os.environ.get("RESIZING_SEEDS", 1))))
@pytest.mark.parametrize("mode", RANKS)
def test_random_resizes(device, mode, seed):
    rng = random.Random(f"{mode} {seed}")
    check_resizes(*zip(*(random_resize(rng, device, mode) for _ in range(4)), strict=True))


def test_coordinates_on_a_long_axis_are_rounded_as_in_eager_mode(device):
    resizes = [
        partial(F.interpolate, mode="nearest", size=82_000),
        partial(F.interpolate, mode="nearest", scale_factor=1.7),
        partial(F.interpolate, mode="nearest-exact", scale_factor=0.7),
        partial(F.interpolate, mode="nearest-exact", scale_factor=3),
        partial(F.interpolate, mode="linear", size=70_001, align_corners=True),
    ]
    check_resizes(resizes, [image(device, 1, 2, 20_000) for _ in resizes])


def test_a_blend_on_a_long_axis_is_within_the_last_bit_of_its_coordinates(device):
    """Some of ATen's kernels round a coordinate's product before they subtract, and some do not."""
    resizes = [partial(F.interpolate, mode="linear", scale_factor=x) for x in (0.7, 1.5, 3)]
    check_resizes(resizes, [image(device, 1, 2, 4000) for _ in resizes], 4000 * 2**-23)


def test_an_infinite_gradient_reaches_only_the_inputs_that_were_read(device):
    def function(x):
        return F.interpolate(x, size=(13, 17), mode="bilinear")

    x, grad = image(device, 1, 2, 8, 8), torch.ones(1, 2, 13, 17, device=device)
    grad[..., 5, 7] = torch.inf
    ours, theirs = (torch.autograd.grad(f(x), x, grad) for f in (compiled(function), function))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_other_floats(device, dtype):
    def function(x):
        return F.interpolate(x, size=(9, 20), mode="bilinear"), F.interpolate(x, scale_factor=2)

    tolerances = {"rtol": 0.03, "atol": 0.2} if dtype == torch.bfloat16 else {}
    check(function, image(device, 2, 3, 7, 8, dtype=dtype), **tolerances)


def test_what_only_aten_can_match_is_left_to_it(device):
    def function(x, pixels):
        # The size stays, and so some of ATen's kernels ignore the factor.
        same_size = F.interpolate(x, scale_factor=1.1, mode="bicubic")
        blended = F.interpolate(pixels, size=(9, 9), mode="bilinear")
        return same_size, blended, F.interpolate(pixels, size=(9, 9))

    pixels = torch.randint(256, (2, 3, 7, 7), dtype=torch.uint8)
    aten = ["upsample_bicubic2d", "upsample_bicubic2d_backward", "upsample_bilinear2d"]
    check(function, image(device, 2, 3, 7, 12), pixels, aten=aten)


@pytest.mark.parametrize("channels_last", [False, True])
def test_images_of_any_size_share_kernels(device, channels_last):
    def function(x, like):
        return (
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, scale_factor=1.5, mode="bilinear"),
            F.interpolate(x, size=like.shape, mode="bilinear", align_corners=channels_last),
        )

    ours = compiled(function, dynamic=True)
    for shape, size in [((2, 8, 7, 9), (11, 5)), ((4, 8, 12, 6), (5, 31))]:
        x, like = image(device, *shape, channels_last=channels_last), torch.zeros(size)
        check(function, x, like, using=ours, rtol=1e-4, atol=1e-4)
    assert traces() == 1


def test_inference_and_other_backends(device):
    def function(x):
        return F.interpolate(x, scale_factor=3)

    def record(graph, _):
        traced.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    x, traced = image(device, 1, 2, 4, 5).detach(), []
    with torch.inference_mode():
        torch.testing.assert_close(compiled(function)(x), function(x))
    assert "upsample_nearest2d" in kiln.torch.report()[0].kiln_ops
    torch.compile(function, backend=aot_autograd(fw_compiler=record))(x)
    assert traced and not any("upsample" in target for target in traced)
