"""The backward pass sees what the forward pass saw."""

import pytest

torch = pytest.importorskip("torch")

from torch_checks import check, compiled, outcome  # noqa: E402

F = torch.nn.functional
BUDGETS = [1.0, 0.3, 0.0]


@pytest.mark.parametrize("budget", BUDGETS)
def test_inputs_that_the_forward_pass_writes(device, budget):
    def function(x, step, scale, activation):
        y = x * (step / 10) * (scale.t() + 1).exp() * (activation * 2).sin()
        step += 1
        with torch.no_grad():
            scale.mul_(3)
        activation += 1
        return y

    def outer(inner):
        return lambda x, step, scale: inner(x, step, scale, x * 1.5)

    x, scale = torch.randn(2, 4, 4, device=device).unbind()
    inputs = (
        x.clone().requires_grad_(),
        torch.tensor(5.0, device=device),
        scale.clone().requires_grad_(),
    )
    with torch._functorch.config.patch(activation_memory_budget=budget):
        check(outer(function), *inputs, using=outer(compiled(function)))


def test_a_buffer_that_is_written_between_the_passes(device):
    class Warmup(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("step", torch.full([4], 5.0, device=device))

        def forward(self, x):
            return x * (self.step / 10)

    def twice(prepare):
        def function(x):
            model = Warmup()
            first = prepare(model)(x)
            model.step += 1
            second = prepare(model)(x)
            model.step.data.zero_()
            return first, second

        return function

    x = torch.randn(4, device=device, requires_grad=True)
    check(twice(lambda model: model), x, using=twice(compiled))


@torch.library.custom_op("kiln_test::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)


@pytest.mark.parametrize("budget", BUDGETS)
def test_random_numbers_are_drawn_once(device, budget):
    def function(a, w):
        h = a @ w
        torch.rand(3, device=device)
        return (
            F.dropout(h, 0.5),
            h * h.new_empty(64, 1).bernoulli_(0.5),
            h * (torch.rand(h.shape, device=device) > 0.5),
            h * torch.randn_like(a) * torch.randn_like(a),
            h * torch.empty_like(a).uniform_() * torch.empty_like(a).exponential_(),
            h * noise(a.detach()) * noise(a.detach()),
        )

    inputs = [torch.randn(64, 64, device=device, requires_grad=True) for _ in range(2)]
    with torch._functorch.config.patch(activation_memory_budget=budget):
        actual = outcome(compiled(function), inputs)
    torch.testing.assert_close(actual, outcome(function, inputs), rtol=1e-3, atol=1e-2)


def test_autocast_does_not_reach_the_backward_pass(device):
    def function(a):
        with torch.autocast(device, enabled=False):
            return (a.sin() @ a.cos()).sum()

    a = torch.randn(8, 8, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(function(a), a)
    ours = compiled(function)
    with torch.autocast(device, torch.bfloat16):
        inside = ours(a)
    torch.testing.assert_close(torch.autograd.grad(inside, a)[0], expected)
    outside = ours(a)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(torch.autograd.grad(outside, a)[0], expected)


@pytest.mark.parametrize("trains", [False, True])
def test_a_parameter_that_is_written_unseen_between_the_passes(device, trains):
    def function(x, scale):
        return x * (scale / 10)

    def then_write(inner):
        def outer(x, scale):
            y = inner(x, scale)
            scale.data.add_(5)
            return y

        return outer

    x, scale = torch.randn(2, 4, device=device).unbind()
    inputs = x.clone().requires_grad_(), torch.nn.Parameter(scale.clone(), trains)
    check(then_write(function), *inputs, using=then_write(compiled(function)))


@pytest.mark.parametrize("written", ["input", "output", "view"])
def test_autograd_sees_a_write_to_memory_that_is_saved_as_a_view(device, written):
    def function(x, w):
        h = x.sin()
        return F.linear(x, w) + F.linear(h, w), h, h[1:]

    x, w = torch.randn(2, 3, 4, device=device), torch.randn(4, 4, device=device).requires_grad_()
    y, h, part = compiled(function)(x, w)
    {"input": x, "output": h, "view": part}[written].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("dynamic", [False, True])
def test_neither_a_norms_output_nor_a_gates_is_saved(device, dynamic):
    def block(x, scale, shift, gate, up, down):
        normed = F.layer_norm(x, [256], scale, shift)
        return (F.silu(normed @ gate) * (normed @ up)) @ down

    shapes = [(2, 48, 256), (256,), (256,), (256, 288), (256, 288), (288, 256)]
    inputs = [(torch.randn(x, device=device) / 16).requires_grad_() for x in shapes]
    function, saved = compiled(block, dynamic=dynamic), []
    check(block, *inputs, using=function, rtol=1e-4, atol=1e-4)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()), id):
        function(*inputs)
    assert (saved.count(96 * 256), saved.count(96 * 288)) == (1, 2)
