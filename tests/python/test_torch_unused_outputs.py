"""An output that the loss does not use has no part in the gradients."""

import itertools

import pytest

torch = pytest.importorskip("torch")

from torch_checks import compiled, in_aten  # noqa: E402


def heads(x, a, b):
    shared = x.relu()
    left, right = shared.chunk(2)
    return (shared * a).sum(), (shared * b).log(), None, torch.cat([left.sqrt(), right]), x.exp()


def broken(x, a, b):
    root = x.relu().sqrt() * b
    torch._dynamo.graph_break()
    return (x * a).sum(), root.sin(), None, root * 2, x.exp()


def gradients(function, used, length, device):
    x = torch.linspace(-1, 1, length, device=device).requires_grad_()
    a, b = (torch.ones_like(x, requires_grad=True) for _ in range(2))
    outputs = function(x, a, b)
    sum(outputs[i].sum() for i in used).backward()
    return x.grad, a.grad, b.grad


@pytest.mark.parametrize(("function", "dynamic"), [(heads, False), (heads, True), (broken, False)])
def test_each_choice_of_outputs(device, function, dynamic):
    choices = [used for n in (1, 2, 4) for used in itertools.combinations([0, 1, 3, 4], n)]
    for _ in ("traced", "stored"):
        torch.compiler.reset()
        ours = torch.compile(function, backend="kiln", dynamic=dynamic)
        for used in choices:
            actual, expected = (gradients(f, used, 6, device) for f in (ours, function))
            torch.testing.assert_close(actual, expected, equal_nan=True)
    assert not in_aten()


def test_passes_over_one_graph_may_use_different_outputs(device):
    x = torch.zeros(3, device=device, requires_grad=True)
    line, root = compiled(lambda x: ((x * 3).sum(), x.sqrt().sum()))(x)
    for loss, slope in [(line, 3), (root, torch.inf), (line, 3)]:
        assert torch.autograd.grad(loss, x, retain_graph=True)[0].tolist() == [slope] * 3


class AddLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, loss):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, torch.ones((), device=grad.device)


def test_a_gradient_that_comes_from_no_output_is_kept(device):
    def function(x, a, b):
        balance = (a * b).square().sum()
        return AddLoss.apply(x.sin(), balance), balance

    actual, expected = (gradients(f, [0], 6, device) for f in (compiled(function), function))
    torch.testing.assert_close(actual, expected)


def test_no_zeros_are_filled_for_an_unused_output(device):
    def head(x, w):
        logits = x @ w
        return logits.logsumexp(1).sum(), logits, x @ w.cos()

    x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in ((6, 4), (4, 50)))
    loss = compiled(head)(x, w)[0]
    with torch.profiler.profile(record_shapes=True) as profile:
        actual = torch.autograd.grad(loss, (x, w))
    torch.testing.assert_close(actual, torch.autograd.grad(head(x, w)[0], (x, w)))
    assert not [e for e in profile.events() if e.name == "aten::zero_" and e.input_shapes[0]]
