"""Pooling and padding by edges run in kiln, forward and backward."""

import random

import pytest

torch = pytest.importorskip("torch")

from torch_checks import check, compiled, in_aten, outcome, traces  # noqa: E402

F = torch.nn.functional


def random_ops(rng):
    def pair(low, high):
        return rng.randint(low, high), rng.randint(low, high)

    window, step, rounds_up = pair(1, 4), pair(2, 3), rng.random() < 0.5
    padding = tuple(rng.randint(0, length // 2) for length in window)
    dilation, counts_padding = (1, rng.randint(1, 2)), rng.random() < 0.5
    divisor, margins = rng.choice([None, None, 3]), pair(0, 3) + pair(0, 3)
    return [
        lambda x: [F.max_pool2d(x, 3, 1, 1), F.avg_pool2d(x, (2, 3), 1)],
        lambda x: F.max_pool2d(x, window, step, padding, dilation, rounds_up, return_indices=True),
        lambda x: [F.avg_pool2d(x, window, step, padding, rounds_up, counts_padding, divisor)],
        lambda x: [F.pad(x, margins, "reflect"), F.pad(x, margins, "replicate")],
    ]


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_random_windows(device, layout):
    rng = random.Random(str(layout))
    ops = [op for _ in range(4) for op in random_ops(rng)]
    # Few distinct values make ties.
    images = [torch.randint(4, (2, 3, 9, 11), device=device).float() for _ in ops]
    images = [x.requires_grad_() for x in images]

    def function(*images):
        return tuple(y for op, x in zip(ops, images, strict=True) for y in op(x))

    # ATen's gradient of a padded mean on a GPU is wrong for channels last, so the reference is not.
    laid_out = [x.detach().to(memory_format=layout).requires_grad_() for x in images]
    actual = outcome(compiled(function), laid_out)
    torch.testing.assert_close(actual, outcome(function, images))
    assert [y.stride() for y in actual[0]] == [y.stride() for y in function(*laid_out)]
    assert not {"max_pool2d_with_indices", "avg_pool2d", "avg_pool2d_backward"} & set(in_aten())
    assert device == "cpu" or not in_aten()


def test_padding_keeps_many_channels_last(device):
    def function(x):
        return F.pad(x, (1, 2, 3, 0), "reflect"), F.pad(x, (2, 0, 1, 3), "replicate")

    x = torch.randn(2, 19, 6, 7, device=device).to(memory_format=torch.channels_last)
    torch.testing.assert_close(compiled(function)(x), function(x))
    assert not in_aten()


def test_a_maximum_of_nans_or_infinities_has_eager_modes_index(device):
    x = torch.full((1, 1, 6, 6), -torch.inf, device=device)
    x[..., 3, 2:4] = torch.nan
    check(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), x)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="PyTorch traces a pool for each size")
@pytest.mark.parametrize("padding", [0, 1])
def test_images_of_any_size_share_kernels(device, padding):
    def function(x):
        maxima = F.max_pool2d(F.pad(x, (1, 2, 2, 1), "reflect"), 3, (2, 1), 1)
        return F.avg_pool2d(maxima, 2, padding=padding)

    ours = compiled(function, dynamic=True)
    for shape in [(2, 3, 14, 17), (4, 3, 21, 12), (5, 3, 16, 31)]:
        check(function, torch.randn(shape, device=device, requires_grad=True), using=ours)
    assert traces() == 1
