"""A linear layer's cross-entropy holds few of its logits at once."""

import pytest

torch = pytest.importorskip("torch")

import kiln.torch  # noqa: E402
from kiln.torch import _products  # noqa: E402
from torch_checks import check, compiled, outcome, traces  # noqa: E402

F = torch.nn.functional
CLASSES, WIDTH = 1001, 16


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(_products, "_LEAST_CHUNK_BYTES", {"cpu": 100_000, "cuda": 100_000})


def inputs(device, dtype=torch.float32, length=41):
    x, w, b = torch.randn(2, length, WIDTH), torch.randn(CLASSES, WIDTH) / 4, torch.randn(CLASSES)
    target = torch.randint(CLASSES, [2, length], device=device)
    target[0, 3:9] = -100
    return *(each.to(device, dtype).requires_grad_() for each in (x, w, b)), target


def most_saved(function, *arguments):
    sizes = [0]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel()) or x, lambda x: x
    ):
        function(*arguments)
    return max(sizes)


def plain(x, w, b, target):
    return F.cross_entropy(F.linear(x, w, b).float().view(-1, CLASSES), target.view(-1))


def shifted_and_capped(x, w, b, target):
    logits = 3 * torch.tanh(x @ w.T / 3)
    logits = logits[..., :-1, :].contiguous().flatten(0, 1)
    return F.cross_entropy(logits, target[:, 1:].flatten(), reduction="sum") / 7


def smoothed_with_a_frozen_layer(x, w, b, target):
    logits = F.linear(x.flatten(0, 1), w.detach(), b)
    return F.cross_entropy(
        logits, target.flatten().clamp(min=0), None, None, 0, label_smoothing=0.1
    )


def all_ignored(x, w, b, target):
    return plain(x, w, b, torch.full_like(target, -100))


@pytest.mark.parametrize(
    "function", [plain, shifted_and_capped, smoothed_with_a_frozen_layer, all_ignored]
)
def test_no_logits_are_saved(device, function):
    arguments, ours = inputs(device), compiled(function)
    check(function, *arguments, using=ours, rtol=1e-4, atol=1e-5)
    assert most_saved(ours, *arguments) <= (CLASSES + 7) * WIDTH


def test_any_count_of_rows(device):
    ours = compiled(plain, dynamic=True)
    for length in (41, 57):
        x, w, b, target = inputs(device, length=length)
        arguments = x, *map(torch.nn.Parameter, (w, b)), target  # Their sizes stay fixed.
        check(plain, *arguments, using=ours, rtol=1e-4, atol=1e-5)
    assert traces() == 1
    assert most_saved(ours, *arguments) <= (CLASSES + 7) * WIDTH


@pytest.mark.parametrize("is_cast", [False, True])
def test_bf16_is_about_as_accurate_as_in_eager_mode(device, is_cast):
    arguments = inputs(device, torch.float32 if is_cast else torch.bfloat16, length=101)
    exact = outcome(
        plain, [x.detach().double().requires_grad_() for x in arguments[:3]] + [arguments[3]]
    )

    def gradients(function):
        with torch.autocast(device, torch.bfloat16, enabled=is_cast):
            loss = function(*arguments)
        assert loss.item() == pytest.approx(exact[0][0].item(), rel=1e-3)
        return torch.autograd.grad(loss, arguments[:3], exact[0][0].detach().cos().float())

    ours = compiled(plain)
    for actual, eager, wanted in zip(gradients(ours), gradients(plain), exact[2], strict=False):
        assert actual.dtype == eager.dtype
        assert (actual - wanted).norm() <= 2 * (eager - wanted).norm()
    assert kiln.torch.report()[0].aten_ops["addmm", "left to the vendor's library"] > 2


def test_a_second_backward_pass_and_none(device):
    arguments, ours = inputs(device), compiled(plain)
    loss = ours(*arguments)
    first, second = (
        torch.autograd.grad(loss * k, arguments[:3], retain_graph=True) for k in (1, 2)
    )
    torch.testing.assert_close([2 * x for x in first], list(second))
    with torch.no_grad():
        torch.testing.assert_close(ours(*arguments), loss)


def a_layer_that_is_written(x, w, b, target):
    hidden = x.detach() * 2
    logits = F.linear(hidden, w.detach(), b)
    hidden += 1
    return F.cross_entropy(logits.view(-1, CLASSES), target.view(-1)), hidden


def a_layer_that_is_written_unseen(x, w, b, target):
    hidden, weight = x.detach() * 2, w.detach() * 2
    first, second = F.linear(hidden, w.detach(), b), F.linear(x.detach(), weight, b)
    hidden[0] = 0
    weight.data.clamp_(-0.1, 0.1)
    return tuple(F.cross_entropy(y.view(-1, CLASSES), target.view(-1)) for y in (first, second))


def a_layer_without_a_gradient(x, w, b, target):
    with torch.no_grad():
        logits = F.linear(x, w, b)
    return F.cross_entropy(logits.view(-1, CLASSES), target.view(-1)) + b.sum()


def some_of_the_classes(x, w, b, target):
    logits = F.linear(x, w, b)[..., 1:]
    return F.cross_entropy(logits.flatten(0, 1), target.view(-1).clamp(max=CLASSES - 2))


@pytest.mark.parametrize(
    "function",
    [
        a_layer_that_is_written,
        a_layer_that_is_written_unseen,
        a_layer_without_a_gradient,
        some_of_the_classes,
    ],
)
def test_what_only_looks_like_it(device, function):
    check(function, *inputs(device), rtol=1e-4, atol=1e-5)


def returned(x, w, b, target):
    logits = F.linear(x, w, b)
    return F.cross_entropy(logits[:, 1:].float().flatten(0, 1), target[:, 1:].flatten()), logits


def picked(x, w, b, target):
    return (x @ w.T).log_softmax(-1).gather(-1, target.clamp(min=0)[..., None])


@pytest.mark.parametrize("function", [returned, picked])
def test_the_gradient_of_held_logits_is_made_in_slices(device, function):
    check(function, *inputs(device), rtol=1e-4, atol=1e-4)
    backward = kiln.torch.report()[1]
    products = backward.kiln_ops["mm"] + backward.aten_ops["mm", "left to the vendor's library"]
    assert products >= 4


def test_the_vendors_products_write_their_rows_in_place(device):
    def function(a, b, w):
        return torch.cat([a @ w, b.exp() @ w])

    a, b, w = (torch.randn(rows, 24, device=device).double() for rows in (30, 20, 24))
    check(function, a, b, w)
    assert "aten_cat" not in kiln.torch.report()[0].source
