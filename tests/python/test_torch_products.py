"""The products that kiln takes from the vendor's library on a GPU."""

import re

import pytest

torch = pytest.importorskip("torch")

import kiln.torch  # noqa: E402
from kiln.torch import _products  # noqa: E402
from torch_checks import compiled, outcome  # noqa: E402

F = torch.nn.functional

ROWS, WIDTH, HIDDEN = 1000, 256, 328


@pytest.fixture(autouse=True)
def small_products(device, monkeypatch):
    """Plans them as large ones on sm_90 are. The host runs the same graphs."""
    if device == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the GPU is not sm_90")
    monkeypatch.setenv("KILN_TRACES", "off")
    monkeypatch.setattr(_products, "_LEAST_OPERATIONS", 0)
    monkeypatch.setattr(_products, "_LEAST_GAIN", 0)
    if device == "cpu":
        monkeypatch.setattr(_products, "has_pipeline", lambda _: True)


def leaves(device, *shapes):
    made = (
        torch.randn(x, device=device) * (x[-1] ** -0.5 if i else 1) for i, x in enumerate(shapes)
    )
    return [x.bfloat16().requires_grad_() for x in made]


def products_in_kiln(function, inputs):
    """By pass, after a check of the results and gradients."""
    (ours, _, our_gradients, _), (theirs, _, gradients, _) = (
        outcome(each, inputs) for each in (compiled(function), function)
    )
    for got, want in zip(ours + our_gradients, theirs + gradients, strict=True):
        if want is not None:
            assert got.stride() == want.stride()
            assert (got - want).float().norm() < 0.01 * want.float().norm()
    passes = kiln.torch.report()
    return [sum(n for op, n in x.kiln_ops.items() if op.endswith("mm")) for x in passes]


def test_a_gate_joins_its_products(device):
    def mlp(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    shapes = (ROWS, WIDTH), (HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)
    assert products_in_kiln(mlp, leaves(device, *shapes)) == [2, 3]


def test_an_activation_joins_a_product_with_a_bias(device):
    def mlp(x, up, bias, down):
        return F.linear(F.gelu(F.linear(x, up, bias)), down)

    shapes = (ROWS, WIDTH), (HIDDEN, WIDTH), (HIDDEN,), (WIDTH, HIDDEN)
    assert products_in_kiln(mlp, leaves(device, *shapes)) == [1, 1]


def test_a_product_that_nothing_can_join_is_the_vendors(device):
    inputs = leaves(device, (ROWS, WIDTH), (HIDDEN, WIDTH))
    assert products_in_kiln(lambda x, w: F.linear(x, w).mean(1), inputs) == [0, 0]


def test_experts(device):
    def layer(x, gate_up, down, order, ends):
        gate, up = torch._grouped_mm(x[order], gate_up.mT, ends).chunk(2, 1)
        return torch._grouped_mm(F.silu(gate) * up, down.mT, ends)

    inputs = leaves(device, (ROWS, WIDTH), (4, 2 * HIDDEN, WIDTH), (4, WIDTH, HIDDEN))
    order = torch.randperm(ROWS, device=device)
    ends = torch.tensor([131, 131, 700, ROWS], dtype=torch.int32, device=device)
    assert products_in_kiln(layer, [*inputs, order, ends]) == [2, 4]


def test_logits_of_any_width_are_stored_once(device):
    def head(x, w, bias):
        logits = F.linear(x, w, bias)
        return logits, logits.float().logsumexp(1)

    assert products_in_kiln(head, leaves(device, (ROWS, WIDTH), (1001, WIDTH), (1001,)))[0] == 1
    moved = re.search(
        r"product, .*\n +moves (\d+)", kiln.torch.report()[0].explain(0, "cuda:sm_90")
    )
    assert int(moved[1]) < 2 * (1.1 * ROWS * 1001 + (ROWS + 1001) * WIDTH)
