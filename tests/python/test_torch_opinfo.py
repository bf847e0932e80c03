"""PyTorch's own samples for each op that the backend translates or decomposes, against eager.

By default an op gets two samples. OPINFO_SAMPLES=100 runs nearly all, in every dtype below.
"""

import os
import random
import sys
import unittest

import pytest

torch = pytest.importorskip("torch")
# PyTorch's test helpers import expecttest only for a base class, which the samples do not use.
sys.modules.setdefault("expecttest", unittest)

import kiln.torch  # noqa: E402
from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402
from torch.utils import _pytree as pytree  # noqa: E402

SAMPLES = int(os.environ.get("OPINFO_SAMPLES", 0))
DTYPES = [torch.float32, torch.bfloat16, torch.int32, torch.bool]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

FAMILIES = {
    "unary": """neg abs sign sgn sqrt rsqrt reciprocal exp expm1 log log1p sin cos tanh erf atan
        lgamma sigmoid floor ceil trunc round frac logical_not bitwise_not isnan isinf isneginf
        isposinf nan_to_num deg2rad rad2deg""",
    "binary": """add sub rsub mul div.no_rounding_mode div.floor_rounding div.trunc_rounding
        floor_divide fmod remainder pow __rpow__ maximum minimum clamp clamp_min clamp_max
        atan2 hypot copysign heaviside logaddexp xlogy addcmul addcdiv lerp""",
    "logic": """eq ne lt le gt ge logical_and logical_or logical_xor bitwise_and bitwise_or
        bitwise_xor bitwise_left_shift bitwise_right_shift where masked_fill""",
    "source": """full full_like new_full zeros zeros_like new_zeros ones ones_like new_ones arange
        scalar_tensor fill clone contiguous bool byte long half double""",
    "reduction": """sum prod amax amin max.reduction_no_dim min.reduction_no_dim any all mean var
        std max.reduction_with_dim min.reduction_with_dim var_mean std_mean linalg.vector_norm
        argmax argmin count_nonzero nansum logsumexp cumsum cumprod sort""",
    "layout": """view reshape squeeze squeeze.multiple unsqueeze permute t transpose expand narrow
        select slice split split_with_sizes chunk unbind slice_scatter select_scatter cat stack
        constant_pad_nd flip roll repeat triu tril nn.pixel_shuffle nn.pixel_unshuffle""",
    "indexing": """nn.embedding index_select gather index_add scatter scatter_add __getitem__
        index_put""",
    "resizing": """nn.interpolate.nearest nn.interpolate.nearest-exact nn.interpolate.linear
        nn.interpolate.bilinear nn.interpolate.trilinear nn.interpolate.bicubic""",
    "window": """nn.max_pool1d nn.max_pool2d nn.avg_pool1d nn.avg_pool2d nn.pad.reflect
        nn.pad.replicate""",
    "product": "mm bmm addmm matmul nn.linear",
    "activation": """nn.relu nn.gelu nn.silu nn.elu nn.celu nn.glu nn.hardshrink nn.hardsigmoid
        nn.hardswish nn.hardtanh nn.leaky_relu nn.logsigmoid nn.mish nn.prelu nn.softplus
        nn.softshrink nn.threshold softmax log_softmax""",
    "layer": """nn.layer_norm native_layer_norm nn.rms_norm nn.group_norm nn.batch_norm nn.nll_loss
        nn.cross_entropy nn.mse_loss nn.huber_loss nn.smooth_l1_loss
        nn.binary_cross_entropy_with_logits""",
}
OPS = {op.full_name.replace("nn.functional.", "nn."): op for op in op_db}


def samples_of(name, dtype, count):
    op = OPS[name]
    if dtype not in op.supported_dtypes(DEVICE):
        return []
    has_gradient = dtype == torch.float32 and op.supports_autograd
    samples = list(op.sample_inputs(DEVICE, dtype, requires_grad=has_gradient))
    if count == 1:  # An empty tensor would only show that ATen takes it.
        samples = [x for x in samples if 0 not in getattr(x.input, "shape", ())]
    chosen = random.Random(name).sample(samples, min(count, len(samples)))
    return [(name, (sample.input, *sample.args), sample.kwargs) for sample in chosen]


def results_of(calls, prepare):
    """Makes all the calls in one function. Returns the outputs and the gradients of each."""
    leaves, structure = pytree.tree_flatten(calls)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    tensors = [leaves[i].detach().clone().requires_grad_(leaves[i].requires_grad) for i in places]

    def run(*tensors):
        given = dict(zip(places, tensors, strict=True))
        filled = pytree.tree_unflatten([given.get(i, x) for i, x in enumerate(leaves)], structure)
        return [pytree.tree_leaves(OPS[name](*args, **kwargs)) for name, args, kwargs in filled]

    outputs = prepare(run)(*tensors)
    losses = [y for ys in outputs for y in ys if y.requires_grad]
    if losses:
        weights = [torch.arange(y.numel(), device=y.device).cos().view(y.shape) for y in losses]
        torch.autograd.backward(losses, [w.to(y) for w, y in zip(weights, losses, strict=True)])
    gradients = iter(torch.zeros_like(x) if x.grad is None else x.grad for x in tensors)
    return [
        (ys, [next(gradients) for x in pytree.tree_leaves(call) if isinstance(x, torch.Tensor)])
        for ys, call in zip(outputs, calls, strict=True)
    ]


def through_kiln(function):
    opaque = torch.compiler.allow_in_graph(function)
    return torch.compile(lambda *xs: opaque(*xs), backend="kiln", fullgraph=True, dynamic=False)


def check(calls, dtype):
    torch.compiler.reset()
    actual, expected = results_of(calls, through_kiln), results_of(calls, lambda run: run)
    tolerance = 0.03 if dtype == torch.bfloat16 else 1e-4
    for call, ours, theirs in zip(calls, actual, expected, strict=True):
        torch.testing.assert_close(
            ours,
            theirs,
            rtol=tolerance if dtype.is_floating_point else None,
            atol=tolerance if dtype.is_floating_point else None,
            equal_nan=True,
            msg=lambda text, call=call: f"{text}\nin {str(call)[:600]}",
        )
    graphs = kiln.torch.report(clear=True)
    assert not [why for graph in graphs for _, why in graph.aten_ops if "refused" in why]
    return sum(graph.regions for graph in graphs)


@pytest.mark.skipif(SAMPLES > 0, reason="the full sweep runs instead")
@pytest.mark.parametrize("family", FAMILIES)
def test_two_samples_of_each_op(family):
    kiln.torch.report(clear=True)
    regions = 0
    for dtype in (torch.float32, torch.int32):
        calls = [call for name in FAMILIES[family].split() for call in samples_of(name, dtype, 1)]
        regions += check(calls, dtype)
    assert regions > 0


@pytest.mark.parametrize("name", " ".join(FAMILIES.values()).split() if SAMPLES else [])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_many_samples(name, dtype):
    calls = samples_of(name, dtype, SAMPLES)
    if not calls:
        pytest.skip("the op lacks this dtype")
    check(calls, dtype)
