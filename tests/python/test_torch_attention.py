"""PyTorch's attention ops, forward and backward, without their scores in memory."""

import json
import math
import re
from functools import partial

import pytest

torch = pytest.importorskip("torch")

import kiln.torch  # noqa: E402
from torch.nn.attention import flex_attention as flex  # noqa: E402

F = torch.nn.functional

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

T = 384


@pytest.fixture(autouse=True)
def flex_gradients_on_the_host(monkeypatch):
    """PyTorch refuses them there, since Inductor has no kernel."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


def operands(device, heads=4, length=T):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    shapes = [(2, length, 4, 64), (2, length, heads, 64), (2, length, heads, 64)]
    return [
        torch.randn(x, device=device, dtype=dtype).transpose(1, 2).requires_grad_() for x in shapes
    ]


def results(function, inputs):
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    torch.manual_seed(1)
    return [
        *outputs,
        *torch.autograd.grad(outputs, inputs, [torch.randn(x.shape).to(x) for x in outputs]),
    ]


def check(function, inputs, compiled=None, reference=None):
    compiled = compiled or torch.compile(function, backend="kiln", fullgraph=True)
    tolerance = 2e-2 if inputs[0].is_cuda else 1e-5
    wide = [x.detach().float().requires_grad_() for x in inputs]
    for got, want in zip(
        results(compiled, inputs), results(reference or function, wide), strict=True
    ):
        finite = want.isfinite()
        assert got.isfinite().equal(finite)
        assert (got - want)[finite].norm() < tolerance * want[finite].norm()


def schedules():
    report = kiln.torch.report()
    assert not any(graph.aten_ops for graph in report), report
    return "".join(kiln.explain(json.loads(x)) for graph in report for x in graph.graphs)


def assert_fused():
    text = schedules()
    assert text.count(": attention") == text.count("2 then 1") == text.count("2 then 2") == 1


@pytest.mark.parametrize("kind", ["plain", "causal", "padding", "bias"])
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_scaled_dot_product_attention(device, kind):
    padding = torch.arange(T) < torch.tensor([0, 200]).view(2, 1, 1, 1)
    mask = {"padding": padding, "bias": torch.randn(1, 4, T, T)}.get(kind)

    def f(q, k, v):
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=kind == "causal", enable_gqa=True
        )

    check(f, operands(device, heads=2 if kind == "causal" else 4))
    assert_fused()


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_lengths_that_vary(device):
    def f(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    compiled = torch.compile(f, backend="kiln", dynamic=True)
    for length in (100, 37):
        check(f, operands(device, length=length), compiled)
    assert "2 then 2" in schedules()


@pytest.mark.parametrize("kind", ["window", "cap", "slopes", "documents"])
def test_flex_attention(device, kind):
    documents = torch.arange(T, device=device) // 100
    slopes = torch.rand(4, device=device) / 50
    score_mod = {
        "cap": lambda s, b, h, i, j: (s / 2).tanh() * 2,
        "slopes": lambda s, b, h, i, j: s + slopes[h] * (j - i),
    }.get(kind, lambda s, *_: s)
    mask_mod = {
        "window": lambda b, h, i, j: (i > j) & (i - j < 70),  # The first query sees nothing.
        "documents": lambda b, h, i, j: (documents[i] == documents[j]) & (i >= j),
    }.get(kind, lambda b, h, i, j: i >= j)
    mask = flex.create_block_mask(mask_mod, None, None, T, T, device=device)

    def f(q, k, v):
        out, extra = flex.flex_attention(
            q, k, v, score_mod, mask, enable_gqa=True, return_aux=flex.AuxRequest(lse=True)
        )
        return out, extra.lse

    def reference(q, k, v):
        h, i, j = (
            torch.arange(4, device=device).view(4, 1, 1),
            documents.new_tensor(range(T)).view(T, 1),
            documents.new_tensor(range(T)),
        )
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        kept = mask_mod(0, h, i, j)
        sees = kept.any(-1, keepdim=True)
        s = score_mod(q @ k.mT / 8, 0, h, i, j).masked_fill(~kept & sees, -math.inf)
        return s.softmax(-1) @ v * sees, s.logsumexp(-1).masked_fill(~sees[:, 0], -math.inf)

    check(f, operands(device, heads=2), reference=reference)
    assert_fused()


def test_a_learned_bias_is_reported(device):
    bias = torch.randn(T, device=device, requires_grad=True)

    def f(q, k, v):
        return flex.flex_attention(q, k, v, lambda s, b, h, i, j: s + bias[j])

    with pytest.warns(UserWarning, match="stores all its scores"):
        torch.compile(f, backend="kiln")(*operands(device)).sum().backward()
    assert bias.grad.abs().sum() > 0


def test_flex_attention_sees_only_listed_blocks(device):
    listed = torch.tensor([[1, 0, 0], [0, 1, 1], [1, 0, 1]], device=device)
    order = listed.argsort(dim=-1, descending=True, stable=True)
    lists = (x.int()[None, None] for x in (listed.sum(-1), order))
    mask = flex.BlockMask.from_kv_blocks(
        *lists, mask_mod=lambda b, h, i, j: i >= j, seq_lengths=(T, T)
    )
    dense = listed.repeat_interleave(128, 0).repeat_interleave(128, 1)[:T, :T].tril().bool()

    def reference(q, k, v):
        return (q @ k.mT / 8).masked_fill(~dense, -math.inf).softmax(-1) @ v

    check(
        lambda q, k, v: flex.flex_attention(q, k, v, block_mask=mask),
        operands(device, heads=4),
        reference=reference,
    )
    assert_fused()


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_many_shared_keys_stay_with_the_vendor(device):
    q, k = torch.randn(1, 8, 16, 32), torch.randn(1, 1, 500, 32)
    kiln.torch.report(clear=True)
    torch.compile(
        lambda: F.scaled_dot_product_attention(q, k, k, enable_gqa=True) + 1, backend="kiln"
    )()
    assert any("flash" in str(graph.aten_ops) for graph in kiln.torch.report(clear=True))


@pytest.mark.parametrize("repeats", [(3, 3), (2, 3)])
def test_decoding_copies_no_repeated_head(repeats):
    def repeated(x):
        return x[:, :, None].expand(-1, -1, 6 // x.shape[1], -1, -1).flatten(1, 2)

    def function(q, k, v, mask):
        return F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask)

    torch.compiler.reset()
    k, v = (torch.randn(2, 40, 6 // count, 8).transpose(1, 2) for count in repeats)
    arguments = torch.randn(2, 6, 1, 8), k, v, torch.randn(2, 6, 1, 40)
    ours = torch.compile(function, backend="kiln")
    torch.testing.assert_close(ours(*arguments), function(*arguments))
    assert kiln.torch.report()[-1].kiln_ops["clone"] == (0 if repeats == (3, 3) else 2)


@pytest.mark.parametrize("is_cast", [False, True])
def test_a_gpu_skips_the_tiles_that_padding_hides(device, is_cast):
    if device != "cuda" or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("kiln takes this only on sm_90")
    positions = torch.arange(700, device=device)
    starts = torch.tensor([0, 290], device=device).view(2, 1, 1, 1)
    mask = (positions <= positions[:, None]) & (positions >= starts)

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)

    def cast(q, k, v):
        with torch.autocast(device, torch.bfloat16, enabled=is_cast):
            k, v = (x.repeat_interleave(2, 1) for x in (k, v))
            return attend(q.float() if is_cast else q, k, v)

    inputs = operands(device, heads=2, length=700)
    check(attend, inputs, torch.compile(cast, backend="kiln", fullgraph=True))
    assert "chained products" in schedules()


def test_documents_of_any_length_store_no_scores_and_no_mask(device):
    def attend(q, k, v, mask):
        return flex.flex_attention(q, k, v, block_mask=mask, enable_gqa=True)

    def inputs(length):
        documents = torch.arange(length, device=device) // 170
        mask = flex.create_block_mask(
            lambda b, h, i, j: (i >= j) & (documents[i] == documents[j]),
            *(None, None, length, length, device),
        )
        return operands(device, heads=2, length=length), mask

    compiled = torch.compile(attend, backend="kiln", fullgraph=True)
    for length in (384, 512):
        kiln.torch.report(clear=True)
        tensors, mask = inputs(length)
        check(partial(attend, mask=mask), tensors, partial(compiled, mask=mask))
    text = schedules()
    assert "chained products, 2 then 2" in text
    assert not re.search(r"kernel \d+: \w* ?product,", text)
